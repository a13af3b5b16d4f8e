"""What a PyTorch user gets without options, against real loops."""

import gc
import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch_networks import measured_peak

import memviz as mv

SIZES = {"hidden_size": 64, "intermediate_size": 256, "num_attention_heads": 4}
CONFIG = transformers.LlamaConfig(vocab_size=2000, num_hidden_layers=3, use_cache=False, **SIZES)


def peak_of_all(work):
    """From nothing, so with the model that the work builds."""
    gc.collect()
    return measured_peak(work)


def tokens(batch, length):
    ids = torch.randint(CONFIG.vocab_size, (batch, length))
    return {"input_ids": ids, "labels": ids}


def test_without_options_it_is_the_loop_that_people_write():
    def train():
        model, batch = transformers.LlamaForCausalLM(CONFIG), tokens(4, 128)
        optimizer = torch.optim.AdamW(model.parameters())

        def step():
            output = model(**batch)
            output.loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        step()
        step()

    graph = mv.trace(transformers.LlamaForCausalLM(CONFIG), tokens(4, 128))
    assert mv.simulate(graph).iteration.allocated_bytes == pytest.approx(peak_of_all(train), 0.01)


def test_a_model_by_its_config_is_what_trainer_makes_of_it(tmp_path):
    transformers.LlamaForCausalLM(CONFIG).save_pretrained(tmp_path)
    rows = [
        {"input_ids": [1] * (256 - row % 8), "labels": [1] * (256 - row % 8)} for row in range(16)
    ]

    def padded(rows):
        ids = nn.utils.rnn.pad_sequence([torch.tensor(e["input_ids"]) for e in rows], True)
        ids = nn.functional.pad(ids, (0, 256 - ids.shape[1]))
        return {"input_ids": ids, "attention_mask": ids.clone(), "labels": ids.clone()}

    def train():
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        for weight in model.parameters():  # or they stay mapped from the file, and uncounted
            weight.data = weight.data.clone()
        arguments = transformers.TrainingArguments(
            tmp_path / "out", max_steps=2, save_strategy="no", dataloader_pin_memory=False
        )
        transformers.Trainer(model, arguments, train_dataset=rows, data_collator=padded).train()

    predicted = mv.simulate(mv.trace(tmp_path, length=256)).iteration.allocated_bytes
    assert predicted == pytest.approx(peak_of_all(train), 0.01)


@pytest.mark.parametrize("planner", ["search", "modules"])
def test_a_budget_covers_the_output_that_the_loop_keeps(planner):
    model, batch = transformers.LlamaForCausalLM(CONFIG), tokens(4, 256)
    graph = mv.trace(model, batch)
    least = mv.simulate(graph, mv.module_plan(graph))
    budget = (least.budget_bytes + mv.simulate(graph).budget_bytes) // 2
    if planner == "search":
        planned = mv.apply(model, mv.search_plan(graph, budget, "quick"))
    else:
        exec(mv.to_checkpoint_code(graph, mv.module_plan(graph, budget=budget)), code := {})
        planned = code["add_checkpoints"](model)

    def step():
        output = planned(**batch)
        output.loss.backward()

    assert 0.9 * budget < measured_peak(step) <= 1.005 * budget
    with pytest.raises(mv.BudgetError, match="keep_output"):
        mv.search_plan(graph, least.peak_bytes, "quick")


def test_a_model_is_traced_for_the_card_that_is_asked_about():
    model, batch = transformers.LlamaForCausalLM(CONFIG).bfloat16(), tokens(2, 256)
    on_cpu, right = mv.trace(model, batch), mv.trace(model, batch, gpu="T4")
    with pytest.raises(mv.UsageError, match=r"traced for the CPU.*gpu='T4'"):
        mv.fit(on_cpu, "T4")
    expected = mv.simulate(right).iteration.reserved_bytes
    assert mv.sweep.batch(model, [2], inputs=batch, capacity="T4")["reserved_bytes"][0] == expected
    explorer = mv.explore(model, batch)
    explorer.controls.capacity.value = "T4"
    assert explorer.exploration.scene.verdict.needed_bytes == expected


def test_cards_of_one_generation_share_a_trace():
    model, batch = transformers.LlamaForCausalLM(CONFIG).bfloat16(), tokens(8, 512)
    moved, own = (
        mv.trace(model, batch, gpu="A100-80GB").at(gpu="4090"),
        mv.trace(model, batch, gpu="4090"),
    )
    figures = [mv.simulate(each).iteration.allocated_bytes for each in (moved, own)]
    assert figures[0] == pytest.approx(figures[1], 0.002)


def test_other_inputs_come_before_a_plans_batch_and_measure_follows_the_rest():
    model = nn.Sequential(*[nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(4)])
    x = torch.randn(8, 32)
    plan = mv.module_plan(mv.trace(model, (x,), autocast="bf16").at(batch=64, optimizer="sgd"))
    other = mv.simulate(mv.trace(model, (x[:3],), autocast="bf16"), plan).graph
    assert (other.batch, other.setup.optimizer) == (3, "sgd")
    result = mv.measure(model, (x,), plan, steps=1)
    assert (result.status, result.batch) == ("ok", 64)
    assert "plain SGD" in repr(result) and "bfloat16 autocast" in repr(result)
    assert not result.planned.measured["optimizer state"]


def test_a_plan_brings_an_optimizer_that_was_traced():
    model, x = nn.Linear(32, 32), (torch.randn(8, 32),)
    graph = mv.trace(model, x, optimizer=torch.optim.Adagrad)
    plan = mv.search_plan(graph, effort="quick")
    assert mv.simulate(mv.trace(model, x), plan).total_bytes == mv.simulate(graph, plan).total_bytes
    with pytest.raises(mv.PlanError, match="Give optimizer="):
        mv.measure(model, x, plan)


def test_a_plans_accumulation_is_followed_or_refused_and_never_dropped():
    model, x = nn.Linear(32, 32), (torch.randn(8, 32),)
    graph = mv.trace(model, x, accumulate=True)
    plan = mv.search_plan(graph, effort="quick")
    assert mv.explore(model, x, plan).profile.graph.setup.accumulate
    (later := mv.explore(model, x)).plan = plan
    assert later.profile.graph.setup.accumulate
    with pytest.raises(mv.UsageError, match="needs the model itself"):
        graph.at(accumulate=False)
    other = mv.search_plan(mv.trace(model, x, batch=2, optimizer="sgd"), effort="quick")
    with pytest.raises(mv.PlanError, match="Give accumulate="):
        mv.measure_each(model, x, {"one": plan, "other": other})


def test_fit_says_so_where_the_batch_cannot_grow():
    class Baked(nn.Linear):
        def forward(self, x):
            return super().forward(x.view(8, 32))

    with pytest.raises(mv.ShapeError, match=r"cannot grow from 8.*room for 1.00 GiB"):
        mv.fit(Baked(32, 4), "1GiB", inputs=(torch.randn(8, 32),))


def test_a_resolution_scales_every_side_of_a_volume_and_asks_about_a_video():
    model = nn.Sequential(nn.Conv3d(1, 4, 3, padding=1), nn.ReLU())

    def swept(size, given):
        return mv.sweep.resolution(model, [size], inputs={"x": (2, 1, *given)})["peak_bytes"][0]

    def traced(sides):
        return mv.simulate(mv.trace(model, {"x": (2, 1, *sides)})).peak_bytes

    assert swept(24, (8, 8, 8)) == traced((24, 24, 24))
    assert swept(24, np.array([8, 8, 8])) == traced((24, 24, 24))
    assert swept((24, 20), (4, 8, 8)) == traced((4, 24, 20))
    with pytest.raises(mv.UsageError, match="as a tuple"):
        swept(24, (4, 8, 8))


def test_compare_has_a_row_for_the_models_own_plan():
    model, x = (
        nn.Sequential(*[nn.Sequential(nn.Linear(32, 32), nn.GELU()) for _ in range(6)]),
        (torch.randn(256, 32),),
    )
    plan = mv.module_plan(plain := mv.trace(model, x), "[024]").as_applied()
    table = mv.compare(mv.trace(mv.apply(model, plan), x), "quick")
    assert table.loc["as it is", "peak_bytes"] == mv.simulate(plain, plan).peak_bytes


def test_mixed_precision_alone_asks_what_is_meant():
    with pytest.raises(mv.UsageError, match=r'sharding="fsdp".*autocast='):
        mv.trace(nn.Linear(4, 4), {"x": (2, 4)}, mixed_precision="bf16")
    graph = mv.trace(nn.Linear(4, 4), {"x": (2, 4)}, mixed_precision="bf16", cards=2)
    with pytest.raises(mv.UsageError, match="traced with FSDP's mixed_precision"):
        graph.at(sharding="ddp")


def test_a_config_opens_under_any_name_and_too_many_layers_are_refused(tmp_path):
    (path := tmp_path / "config (1).json").write_text(CONFIG.to_json_string())
    model = transformers.LlamaForCausalLM(CONFIG)
    assert mv.trace(path, length=16).parameters == sum(e.numel() for e in model.parameters())
    assert "labels" not in mv.trace(path, length=16, training=False).inputs
    path.write_text(
        json.dumps({"model_type": "llava", "text_config": {"num_hidden_layers": 10**9}})
    )
    with pytest.raises(mv.ModelError, match="num_hidden_layers=1,000,000,000"):
        mv.trace(path)


def test_a_planned_model_that_the_last_release_pickled_still_trains():
    planned = torch.load(Path(__file__).parent / "samples" / "planned-1.pt", weights_only=False)
    plain, x = nn.Sequential(*planned._modules.values()), torch.randn(512, 8)
    peaks, gradients = [], []
    for model in (plain, planned):
        model.zero_grad()
        peaks.append(measured_peak(lambda model=model: model(x).sum().backward()))
        gradients.append([each.grad.clone() for each in model.parameters()])
    assert all(map(torch.equal, *gradients)) and peaks[1] < 0.7 * peaks[0]
