"""Language models: their length, their configs, their losses and selective checkpoints."""

import copy
import json
import re
from functools import partial

import huggingface_hub
import pytest
import torch
import transformers
from ranks import Decoder
from torch import nn
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode
from torch_networks import Case
from typer.testing import CliRunner

import memviz as mv
from memviz.cli import app

SMALL = {"vocab_size": 512, "hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2}
LLAMA = SMALL | {"model_type": "llama", "intermediate_size": 256, "num_key_value_heads": 2}


def built(settings, **options):
    config = transformers.AutoConfig.for_model(**settings, use_cache=False)
    return transformers.AutoModelForCausalLM.from_config(config, **options).train()


def tokens(batch, length):
    ids = torch.randint(1, 60, (batch, length))
    return {"input_ids": ids, "labels": ids}


def figures(graph):
    plan = mv.module_plan(graph).as_applied()
    return [graph.forward_flops, *(mv.simulate(graph, each).peak_bytes for each in (None, plan))]


@pytest.mark.parametrize(
    ("options", "device", "batch"),
    [({"dtype": torch.bfloat16}, "cuda", 1), ({"attn_implementation": "eager"}, "cpu", 2)],
    ids=["fused", "eager"],
)
def test_another_length_equals_a_new_trace(options, device, batch):
    """Its heads are as wide as it is long at first, so that shapes alone cannot tell them apart."""
    model = built(LLAMA | {"num_hidden_layers": 3, "head_dim": 32}, **options)
    graph = mv.trace(model, tokens(batch, 32), device=device)
    plan = mv.search_plan(graph, effort="quick", progress=False)
    for size in ((1, 4096), (3, 1001)):
        fresh, resized = mv.trace(model, tokens(*size), device=device), graph.at(**named(size))
        assert figures(resized) == pytest.approx(figures(fresh), rel=1e-3)
        assert mv.simulate(resized, plan).recompute > 0
        assert resized.at(batch=batch, length=32).nbytes.tolist() == graph.nbytes.tolist()


def named(size):
    return dict(zip(("batch", "length"), size, strict=True))


def test_a_plan_from_one_size_keeps_its_promise_at_another():
    model = built(LLAMA, attn_implementation="eager")
    graph = mv.trace(model, tokens(2, 64))
    plan = mv.search_plan(graph, effort="quick", progress=False)
    measured = Case(model, tokens(1, 900), lambda output: output.loss).peak(mv.apply(model, plan))
    predicted = mv.simulate(graph.at(batch=1, length=900), plan).peak_bytes
    assert predicted == pytest.approx(measured, rel=0.01)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.cell = nn.Embedding(64, 8), nn.GRUCell(8, 8)

    def forward(self, ids, state=None):
        for word in self.words(ids).unbind(1):
            state = self.cell(word, state)
        return state


def test_where_the_length_cannot_go_the_graph_says_why(capfd):
    learned = mv.trace(built(SMALL | {"model_type": "gpt2", "n_positions": 256}), tokens(2, 100))
    assert learned.at(length=256).length == 256
    with pytest.raises(mv.ShapeError, match=r"to 256: .* past the 256 rows of an embedding"):
        learned.at(length=257)
    assert "Nothing longer was tried" in repr(
        mv.fit(learned, "1GiB", grow="length", plan=mv.Plan())
    )

    windowed = built(LLAMA | {"model_type": "mistral", "sliding_window": 256})
    for length, other in ((64, 256), (512, 255)):
        with pytest.raises(mv.ShapeError, match=r"it runs other operators. .* trace it there"):
            mv.trace(windowed, tokens(2, length)).at(length=other)

    stepwise = mv.trace(Recurrent(), (torch.randint(64, (2, 20)),))
    assert "runs other operators" in stepwise.fixed_length
    assert stepwise.at(batch=5).inputs == {"ids": (5, 20)}
    with pytest.raises(mv.ShapeError, match=r"has no length to change.*length_axis"):
        mv.trace(nn.Linear(8, 8), {"x": (2, 9, 8)}).at(length=4)
    assert "Traceback" not in capfd.readouterr().err


def test_a_length_axis_masks_and_labels_in_the_loss_follow():
    def traced(length):
        labels = torch.randint(8, (4 * (length - 1),))
        return mv.trace(
            nn.TransformerEncoderLayer(8, 2, 16, dropout=0),
            {"src": torch.randn(length, 4, 8), "src_mask": torch.zeros(length, length)},
            loss=lambda out: functional.cross_entropy(out[1:].flatten(0, 1), labels),
            batch_axis=1,
            length_axis=0,
        )

    resized, fresh = traced(40).at(length=300), traced(300)
    assert resized.inputs == fresh.inputs
    assert resized.nbytes.tolist() == fresh.nbytes.tolist()


class Folded(nn.Module):
    """Its reshape is a copy, except at batch 1."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return self.second(self.first(x).transpose(0, 1).reshape(-1, 16)).sin()


def test_batch_1_is_its_own_step_from_either_side(tmp_path):
    one, five = (mv.trace(Folded(), {"x": (n, 9, 16)}, stages=["first", "second"]) for n in (1, 5))
    assert len(one.operators) < len(five.operators)
    five.save(tmp_path / "graph.json")
    for graph, fresh in ((one, five), (mv.Graph.load(tmp_path / "graph.json"), one)):
        resized = graph.at(batch=fresh.batch)
        assert resized.nbytes.tolist() == fresh.nbytes.tolist()
        assert resized.stage_starts == fresh.stage_starts


def config_in(folder, **changes):
    (folder / "config.json").write_text(json.dumps(LLAMA | {"dtype": "bfloat16"} | changes))
    return folder


def test_a_folder_gives_the_model_that_its_config_describes(tmp_path):
    import peft

    graph = mv.trace(config_in(tmp_path), length=256, lora=4)
    model = peft.get_peft_model(built(LLAMA, dtype=torch.bfloat16), peft.LoraConfig(r=4))
    assert (graph.name, graph.dtype) == (f"{tmp_path.name} with LoRA", "bfloat16")
    trained = graph.elements[list(graph.topology.trained)].sum()
    assert (trained, graph.parameters) == model.get_nb_trainable_parameters()
    mask = (torch.arange(256) < torch.arange(249, 257)[:, None]).long()
    case = Case(model, tokens(8, 256) | {"attention_mask": mask}, lambda output: output.loss)
    plan = mv.search_plan(graph, effort="quick", progress=False)
    measured = case.peak(planned := mv.apply(model, plan))
    mask.fill_(1)  # a batch that needs no mask is no departure, which would be an error here
    assert case.peak(planned) <= measured
    assert mv.simulate(graph, plan).peak_bytes == pytest.approx(measured, rel=0.03)


def test_a_name_fetches_the_config_alone_and_says_when_it_cannot(tmp_path, monkeypatch):
    def download(name, file):
        asked.append(file)
        if name == "some/model":
            return config_in(tmp_path, model_type="bert") / file
        gated = huggingface_hub.errors.GatedRepoError
        raise gated.__new__(gated) if name == "gated/model" else OSError("No route to host")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    asked = []
    done = CliRunner().invoke(app, "report hf:some/model --shape input_ids=2,64 --length 96")
    assert done.stdout.startswith("model, batch 2, length 96, bfloat16")
    for name, cause in (("gated/model", "is gated"), ("far/model", r"reached \(No route to host")):
        with pytest.raises(mv.ModelError, match=f"{cause}.* Give a folder with its config.json"):
            mv.trace(f"hf:{name}")
    assert asked == ["config.json"] * 3


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"quantization_config": {"bits": 4}}, "quantized weights"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}, "runs no code"),
        ({"hidden_act": "none"}, "cannot be built"),
        ({"model_type": None}, "has no model_type"),
        ({"hidden_size": "wide"}, "makes no sense"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(tmp_path, changes, cause):
    with pytest.raises(mv.ModelError, match=cause):
        mv.trace(config_in(tmp_path, **changes))


class Scored(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.words, self.loss = nn.Embedding(4000, 32), loss
        self.body = nn.Sequential(*(nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(3)))

    def forward(self, ids):
        return self.loss(self.body(self.words(ids)).flatten(0, 1), self.words.weight, ids.flatten())


def test_logits_that_hold_the_peak_are_named_with_the_way_out():
    def whole(hidden, weight, ids):
        return functional.cross_entropy(hidden @ weight.T, ids)

    graph = mv.trace(Scored(whole), (torch.randint(4000, (2, 256)),))
    held = mv.format_size(3 * 512 * 4000 * 4)
    advice = re.escape(f"logits and their gradients hold {held}") + ".*linear_cross_entropy"
    for planner in (partial(mv.search_plan, effort="quick"), mv.module_plan):
        with pytest.raises(mv.BudgetError, match=advice):
            planner(graph, budget="1MiB")
    assert "linear_cross_entropy" in repr(mv.fit(graph, "1GiB", grow="length", effort="quick"))


@pytest.mark.skipif(not hasattr(functional, "linear_cross_entropy"), reason="an older PyTorch")
@pytest.mark.parametrize("settings", [{}, {"batch_chunk_size": 100}])
def test_a_chunked_loss_takes_what_is_predicted(settings):
    options = nn.LinearCrossEntropyOptions(**settings)
    model = Scored(partial(functional.linear_cross_entropy, options=options))
    case = Case(model, (torch.randint(4000, (2, 512)),), lambda loss: loss)
    graph = mv.trace(model, case.inputs)
    assert mv.simulate(graph).peak_bytes == pytest.approx(case.peak(), rel=0.02)
    assert graph.forward_flops > 2 * 1024 * 32 * 4000
    with pytest.raises(mv.BudgetError, match="smaller batch"):
        mv.search_plan(graph, "1KiB", "quick")


def exported(model, graph, plan):
    exec(mv.to_checkpoint_code(graph, plan), code := {})
    return code["add_checkpoints"](copy.deepcopy(model))


def products(model, inputs):
    with FlopCounterMode(display=False) as counter:
        model(*inputs).backward()
    return counter.get_total_flops()


def test_a_budget_keeps_products_within_blocks_and_is_met():
    case = Case(Decoder(64), (torch.randint(1001, (8, 128)),), lambda loss: loss)
    graph = mv.trace(case.module, case.inputs)
    plain, flops = mv.simulate(graph).peak_bytes, products(case.module, case.inputs)
    for share in (0.9, 0.7, 0.55):
        plan = mv.module_plan(graph, budget=share * plain, compiled=True)
        whole = mv.module_plan(graph, budget=share * plain, whole=True)
        profile, model = mv.simulate(graph, plan), exported(case.module, graph, plan)
        assert profile.peak_bytes <= share * plain
        assert profile.peak_bytes == pytest.approx(case._replace(module=model).peak(), rel=0.01)
        assert profile.recompute < mv.simulate(graph, whole).recompute
        again = graph.flops[profile.rerun & graph.select("addmm")].sum()
        assert products(model, case.inputs) - flops == again


def test_a_plan_by_operators_is_exported_where_checkpoints_can_follow_it():
    graph = mv.trace(Decoder(64), (torch.randint(1001, (8, 128)),))
    code = mv.to_checkpoint_code(graph, mv.stage_plan(graph, parts=["norms", "activations"]))
    assert "'layers.0': ('addmm#0', 'attention#0', 'addmm#1', 'addmm#2')" in code
    assert "for the eager step at length 128" in code


def gradients(model, loop):
    torch.manual_seed(1)
    loop(model, torch.randint(1001, (2, 32)))
    return [weight.grad for weight in model.parameters()], torch.get_rng_state()


def twice_under_autocast(model, ids):
    with torch.autocast("cpu"):
        loss = model(ids) + model(ids.flip(1))
    loss.backward(retain_graph=True)
    loss.backward()


def test_selective_checkpoints_train_the_same_and_compile_whole():
    model = Decoder(32, dropout=0.3)
    graph = mv.trace(model, (torch.randint(1001, (2, 32)),))
    plan = mv.module_plan(graph, keep=["addmm", "attention"])
    for loop in (lambda each, ids: each(ids).backward(), twice_under_autocast):
        plain, planned = copy.deepcopy(model), exported(model, graph, plan)
        torch.testing.assert_close(gradients(planned, loop), gradients(plain, loop), rtol=0, atol=0)

    def compiled(each, ids):
        torch.compile(each.eval(), backend="aot_eager", fullgraph=True)(ids).backward()

    plain, planned = copy.deepcopy(model).eval(), exported(model, graph, plan)
    expected = gradients(plain, lambda each, ids: each(ids).backward())
    torch.testing.assert_close(gradients(planned, compiled), expected)


def test_the_saved_llama_is_fresh_and_the_published_network():
    saved = mv.zoo.graph("torch:llama-3-8b")
    assert saved.parameters == 8_030_261_248
    peaks = [
        mv.simulate(each).iteration.allocated_bytes
        for each in (saved, mv.trace(mv.zoo.workload("torch:llama-3-8b")))
    ]
    assert peaks[0] == pytest.approx(peaks[1], rel=0.01), "run `make data`"
