import random
import threading

import pytest
import torch
import transformers
from oracle import assert_memory_serves
from torch import nn
from torch.utils.flop_counter import FlopCounterMode
from torch_networks import NETWORKS, Case, energy, measured_peak, residual, tied

import memviz as mv


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def trace(case, **options):
    return mv.trace(case.module, case.inputs, loss=case.loss, **options)


def assert_predicted(case, tolerance=0.05, *, autocast=None, accumulate=False):
    graph = trace(case, autocast=autocast, accumulate=accumulate)
    plan = mv.search_plan(graph, effort="quick", progress=False)
    for each in (mv.Plan(), plan):
        model = mv.apply(case.module, each) if each.recomputed else case.module
        measured = case.peak(model, autocast, accumulate)
        assert mv.simulate(graph, each).peak_bytes == pytest.approx(measured, rel=tolerance)
        assert_memory_serves(graph, graph.mask(each), mv.simulate(graph, each).timeline)
    return graph


@pytest.mark.parametrize("name", NETWORKS)
def test_the_peak_is_predicted_plain_and_planned(name):
    graph = assert_predicted(NETWORKS[name](1), 0.005)
    assert (graph.fixed_batch, graph.device) == ("", "cpu")


@pytest.mark.parametrize(
    "options",
    [{"autocast": torch.bfloat16}, pytest.param({"accumulate": True}, marks=pytest.mark.any_card)],
    ids=str,
)
def test_the_peak_is_predicted_with_options(options, device):
    graph = assert_predicted(tied(16).on(device), 0.01 if device == "cuda" else 0.05, **options)
    assert graph.device == device


def test_a_cuda_step_is_predicted_with_cuda_kernels_and_labelled():
    graph = trace(tied(), device="cuda", autocast="float16")
    kinds = {operator.kind for operator in graph.operators}
    assert {"attention", "attention_backward", "dropout"} <= kinds
    assert "predicted (CUDA)" in repr(mv.simulate(graph))
    assert "float16" in set(mv.simulate(graph).tensors()["dtype"])
    lstm = trace(NETWORKS["lstm"](1), device="cuda", autocast="float16")
    assert [each.kind for each in lstm.operators].count("rnn") == 1


@pytest.mark.parametrize(
    "more",
    [
        {"use_cache": False},
        {"attention_mask": torch.ones(2, 512).long()},
        {"position_ids": torch.arange(512).repeat(2, 1), "use_cache": False},
    ],
    ids=lambda more: next(iter(more)),
)
def test_a_mask_that_a_real_step_skips_is_not_counted(more):
    tokens = torch.randint(2000, (2, 512))
    inputs = {"input_ids": tokens, "labels": tokens} | more
    case = NETWORKS["llama"](1)._replace(inputs=inputs)
    assert mv.simulate(trace(case)).peak_bytes == pytest.approx(case.peak(), rel=0.01)


def test_frozen_weights_save_what_they_really_save():
    case = residual(8, 32)
    graph = trace(case, frozen=["0", "1", "2.*"], optimizer="adam")
    case.module[:3].requires_grad_(False)
    assert mv.simulate(graph).peak_bytes == pytest.approx(case.peak(), rel=0.02)
    trained = sum(each.nbytes for each in case.module.parameters() if each.grad is not None)
    assert graph.resident["optimizer state"] == 2 * trained


def test_inference_is_predicted():
    case = residual(8, 32)
    graph = trace(case._replace(loss=None), training=False)
    assert case.module.training
    with torch.no_grad():
        measured = measured_peak(lambda: case.module.eval()(*case.inputs))
    assert mv.simulate(graph).peak_bytes == pytest.approx(measured, rel=0.02)


def test_the_fused_encoder_of_inference_is_predicted():
    layer = nn.TransformerEncoderLayer(64, 8, 128, batch_first=True).eval()
    for inputs in [(x := torch.randn(2, 256, 64),), (x, None, torch.rand(2, 256) > 0.9)]:
        measured = measured_peak(torch.no_grad()(lambda inputs=inputs: layer(*inputs)))
        graph = mv.trace(layer, inputs, training=False)
        assert mv.simulate(graph).peak_bytes == pytest.approx(measured, rel=0.02)


def test_gradients_are_called_gradients():
    profile = mv.simulate(mv.trace(nn.Linear(512, 512, bias=False), {"x": (2, 512)}))
    assert profile.at_peak()["tensor"][0] == "weight.grad"
    assert profile.breakdown().loc["gradients", "bytes"] == 512 * 512 * 4


def test_another_batch_equals_a_new_trace():
    resized, traced = trace(tied(3)).at(batch=11), trace(tied(11))
    assert resized.nbytes.tolist() == traced.nbytes.tolist()
    assert resized.resident == traced.resident
    assert trace(tied(3), batch=11).nbytes.tolist() == traced.nbytes.tolist()


def test_rows_carry_module_paths_and_counts_are_pytorchs():
    case = NETWORKS["resnet18"](1)
    graph = trace(case)
    assert {"conv1", "layer2.0.downsample.1", "layer4.1.add"} <= set(mv.layers(graph)["layer"])
    assert [stage.name for stage in mv.stages(graph)] == [f"layer{n}" for n in (1, 2, 3, 4)]
    assert graph.parameters == sum(each.numel() for each in case.module.parameters())
    with FlopCounterMode(display=False) as counter:
        case.module(*case.inputs)
    assert graph.flops[graph.select(["convolution", "addmm"])].sum() == counter.get_total_flops()


class Restless(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.lock = residual().module, threading.Lock()
        self.body[1].norm.momentum = None
        self.calls, self.run = [], self.body.forward

    def forward(self, x):
        self.calls.append(random.random())
        self.last = self.run(x)
        return self.last


@pytest.mark.parametrize("real", [False, True])
def test_the_module_and_the_random_state_are_left_untouched(real):
    module, x = Restless(), torch.randn(2, 3, 8, 8)
    before = {
        name: (id(each), each.clone()) for name, each in module.state_dict(keep_vars=True).items()
    }
    states = torch.get_rng_state(), random.getstate()
    mv.trace(module, (x,), loss=lambda out: out.sum() + module.body[0].weight.norm(), real=real)
    for name, tensor in module.state_dict(keep_vars=True).items():
        assert (id(tensor), tensor.grad) == (before[name][0], None)
        assert torch.equal(tensor, before[name][1])
    assert torch.equal(states[0], torch.get_rng_state())
    assert (module.calls, hasattr(module, "last"), random.getstate()) == ([], False, states[1])


def test_a_model_larger_than_any_machine_allocates_nothing():
    with torch.device("meta"):
        module = nn.Sequential(*(nn.Linear(1 << 18, 1 << 18) for _ in range(8)))
    graphs = []
    allocated = measured_peak(lambda: graphs.append(mv.trace(module, {"x": (4096, 1 << 18)})))
    assert graphs[0].resident["weights"] > 2 << 40
    assert allocated < 1 << 20


class Branching(nn.Linear):
    def forward(self, x):
        return super().forward(x[x.sum(1) > 0]).tanh()


def test_values_that_decide_shapes_name_their_line_and_can_be_traced_for_real():
    case = Case(Branching(256, 256), (torch.randn(2048, 256),), energy)
    with pytest.raises(mv.ModelError, match=r"test_torch_tracing.py, line \d+.*x.sum.*real=True"):
        trace(case)
    graph = trace(case, real=True)
    assert mv.simulate(graph).peak_bytes == pytest.approx(case.peak(), rel=0.01)
    with pytest.raises(mv.ShapeError, match="real run"):
        graph.at(batch=2)


def test_a_planned_module_is_traced_with_its_plan(tmp_path):
    case = residual()
    plan = mv.module_plan(trace(case))
    planned = trace(case._replace(module=mv.apply(case.module, plan)))
    planned.save(tmp_path / "graph.json")
    assert mv.Graph.load(tmp_path / "graph.json").plan == plan.as_applied() != mv.Plan()


def test_autocast_around_the_call_counts():
    case = tied()
    with torch.autocast("cpu", torch.bfloat16):
        inside = trace(case)
    assert inside == trace(case, autocast="bf16") != trace(case)


X = torch.randn(2, 4)


@pytest.mark.parametrize(
    ("workload", "message"),
    [
        (mv.Workload(nn.Linear(4, 4)), "Give example inputs"),
        (mv.Workload(nn.Linear(4, 4), (2, 4)), "is a shape"),
        (mv.Workload(nn.Linear(4, 4), {"z": X}), r"forward\(input\) does not take"),
        (mv.Workload(nn.Linear(5, 4), (X,)), "Linear fails.*reduction dim"),
        (mv.Workload(nn.LazyLinear(4), (X,)), "lazy layers"),
        (mv.Workload(nn.Identity(), (X,)), "computes nothing"),
        (mv.Workload(nn.Linear(4, 4), (X,), loss=lambda out: out), r"shape \(2, 4\)"),
        (mv.Workload(nn.Linear(4, 4), (X,), loss="mse"), "must be a function"),
        (mv.Workload(nn.Linear(4, 4), (X,), frozen="*"), "Unfreeze a weight"),
        (mv.Workload(nn.Linear(4, 4), (X,), frozen="wieght"), "Did you mean 'weight'"),
        (mv.Workload(nn.Linear(4, 4), (X,), until="a"), "no meaning for a model from PyTorch"),
    ],
)
def test_mistakes_name_their_cause(workload, message):
    with pytest.raises(mv.MemvizError, match=message):
        mv.trace(workload)


def test_a_transformers_stages_are_whole_layers_and_its_parts_are_its_own():
    sizes = {"hidden_size": 32, "intermediate_size": 128, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=10, vocab_size=64, use_cache=False, **sizes)
    tokens = torch.randint(64, (4, 128))
    graph = mv.trace(transformers.LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens})
    table = mv.layers(graph)
    numbers = table["layer"].str.extract(r"layers\.(\d+)")[0].dropna().astype(int)
    spans = numbers.groupby(table["stage"]).agg(lambda own: f"layers.{own.min()}–{own.max()}")
    assert list(spans) == list(spans.index) == [f"layers.{e}" for e in ("0–2", "3–5", "6–7", "8–9")]
    assert mv.stage_plan(graph, {"stage2": 1}) == mv.stage_plan(graph, {"layers.3-5": 1})
    assert list(mv.explore(graph).controls.parts) == ["norms", "activations", "self_attn", "mlp"]
    cheap = mv.simulate(graph, mv.stage_plan(graph, parts=["norms", "activations"]))
    assert cheap.recompute < 0.05
    assert cheap.peak_bytes < 0.7 * mv.simulate(graph).peak_bytes


def test_shapes_take_the_dtype_that_the_model_asks_for_and_do_not_mix_with_tensors():
    class Words(nn.Embedding):
        def forward(self, words: torch.LongTensor, scale: torch.Tensor, size: tuple[int] = ()):
            return super().forward(words) * scale

    tensors = {"words": torch.ones(2, 8, dtype=torch.int64), "scale": torch.ones(2, 8, 4)}
    from_shapes = mv.trace(Words(9, 4), {"words": (2, 8), "scale": (2, 8, 4)})
    assert from_shapes.resident == mv.trace(Words(9, 4), tensors | {"size": (3,)}).resident
    with pytest.raises(mv.ShapeError, match="words is a shape among tensors"):
        mv.trace(Words(9, 4), tensors | {"words": (2, 8)})
