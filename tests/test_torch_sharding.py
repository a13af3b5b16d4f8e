"""Several cards: one rank's iteration against real DDP and FSDP2, and plans under them."""

import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest
import ranks
import torch
from ranks import MIXED, Decoder, Setup, fake_group
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import memviz as mv
from memviz.frameworks import worker
from memviz.frameworks.torch import rehearsal
from memviz.support.cards import card_named

WIDE = {"width": 512}
"""Beside a narrower model, the buffers of oneDNN's own bfloat16 products would show."""
REDUCING = MixedPrecisionPolicy(reduce_dtype=torch.float32)
SETUPS = {
    "mostly weights": (8, Setup()),
    "mostly feature maps": (3, Setup(batch=8, model={"tied": True})),
    "one card": (1, Setup()),
    "frozen": (8, Setup(model={"frozen": True})),
    "mixed precision": (64, Setup(policy=MIXED, model=WIDE)),
    "reduced as computed": (4, Setup(policy=MixedPrecisionPolicy(torch.bfloat16), model=WIDE)),
    "only reduced in float32": (8, Setup(policy=REDUCING, dtype=torch.bfloat16, model=WIDE)),
    "accumulating": (8, Setup(accumulate=True, model={"tied": True, "twice": True})),
    "accumulating under a plan": (8, Setup(accumulate=True, batch=8, plan="applied", policy=MIXED)),
    "ddp under no_sync": (8, Setup("ddp", accumulate=True)),
    "applied": (8, Setup(batch=8, plan="applied")),
    "applied and frozen": (8, Setup(batch=8, plan="applied", policy=MIXED, model={"frozen": True})),
    "exported": (8, Setup(batch=8, plan="exported")),
    "ddp": (8, Setup("ddp", batch=8, plan="applied")),
}


@pytest.mark.parametrize("name", SETUPS)
def test_one_ranks_iteration_is_the_real_one(name):
    cards, setup = SETUPS[name]
    with fake_group(cards):
        predicted, real = setup.peaks()
    assert predicted == pytest.approx(real, rel=0.02)


def test_two_real_ranks_take_what_is_predicted_and_train_the_same(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    commands = ([sys.executable, ranks.__file__, rank, tmp_path] for rank in "01")
    started = [subprocess.Popen(each, stdout=subprocess.PIPE, env=environment) for each in commands]
    try:
        answers = [json.loads(each.communicate(timeout=400)[0]) for each in started]
    finally:
        for each in started:
            each.kill()
    assert answers[0]["ddp weight"] == answers[1]["ddp weight"]
    for found in answers:
        assert list(found["same"].values()) == [True] * 4, found["same"]
        for name, (predicted, real) in found["peaks"].items():
            assert predicted == pytest.approx(real, rel=0.05), name


def test_a_loop_that_accumulates_takes_on_the_stand_in_what_is_predicted():
    setups = [
        Setup(accumulate=True, model={"width": 256}, policy=e)
        for e in (MIXED, MixedPrecisionPolicy())
    ]
    environment = rehearsal.environment(card_named("A100-80GB"))
    for setup in setups:  # each in a process of its own, since FSDP's shards may outlast a run
        [(allocated, reserved)] = worker.stream(lambda s=setup: [s.rehearsed()], environment, 300)
        with fake_group(8):
            profile = mv.simulate(graph := setup.graph(gpu="A100-80GB"))
        assert profile.iteration.allocated_bytes == pytest.approx(allocated, rel=0.02)
        assert profile.iteration.reserved_bytes == pytest.approx(reserved, rel=0.05)
        assert graph.resident["gradients"] == 4 * graph.parameters
        assert profile.total_bytes < allocated and not profile.iteration.fault()


def test_a_policy_that_only_reduces_and_gradient_sync_are_read_from_a_sharded_model(tmp_path):
    with fake_group(4):
        setup = Setup(policy=REDUCING, dtype=torch.bfloat16, accumulate=True, model={"width": 32})
        expected, model = setup.graph(), setup.wrapped()
        model.set_requires_gradient_sync(False)
        assert mv.trace(model, (setup.tokens(),)).resident == expected.resident
        assert expected.resident["gradients"] == 4 * expected.parameters
        model.set_reshard_after_backward(False)
        with pytest.raises(mv.ModelError, match="sharded with set_reshard_after_backward"):
            mv.trace(model, (setup.tokens(),))
    expected.plan_for(expected.select("layers.*")).save(path := tmp_path / "plan.json")
    fitted = mv.fit(setup.decoder(), "8MiB", inputs=(setup.tokens(),), plan=path, progress=False)
    assert fitted.graph.setup == expected.setup


class Widening(nn.Linear):
    def forward(self, x):
        return super().forward(x.to(self.weight.dtype)).float()


def test_what_a_policy_casts_is_counted_or_refused():
    x, options = torch.randn(512, 64), {"cards": 2, "mixed_precision": MIXED}
    graph = mv.trace(nn.Linear(64, 64), (x,), **options)
    assert graph.resident["inputs"] == x.nbytes + x.bfloat16().nbytes
    with pytest.raises(mv.ModelError, match="float32 tensor, of which FSDP's cast_forward_inputs"):
        mv.trace(nn.Sequential(*(Widening(64, 64) for _ in range(4))), (x,), **options)
    widened = MixedPrecisionPolicy(torch.bfloat16, output_dtype=torch.float32)
    with pytest.raises(mv.UsageError, match="output_dtype"):
        mv.trace(nn.Linear(64, 64), (x,), cards=2, mixed_precision=widened)


def test_a_sharded_model_is_traced_with_its_own_settings_and_takes_a_plan():
    with fake_group(4):
        setup = Setup(batch=8, policy=MIXED)
        expected, model = setup.graph(), setup.wrapped()
        graph = mv.trace(model, (tokens := setup.tokens(),), optimizer="adamw")
        assert graph == replace(expected, chosen=graph.chosen)
        planned = mv.apply(model, mv.search_plan(graph, effort="quick", progress=False))
        planned.set_reshard_after_backward(True)
        planned(tokens).backward()
        assert all(weight.grad is not None for weight in model.parameters())
        assert mv.trace(planned, (tokens,)).own_plan
        with pytest.raises(mv.UsageError, match="before `fully_shard`"):
            mv.measure(model, (tokens,), progress=False)


@pytest.mark.parametrize("how", ["applied", "exported"])
def test_gathering_weights_again_is_no_change_but_writing_to_a_shard_is(how):
    with fake_group(4):
        setup = Setup(batch=8, plan=how, model={"width": 32})
        model = setup.wrapped(graph := setup.graph(), setup.plan_for(graph))
        first, second, third = (model(setup.tokens()) for _ in range(3))
        first.backward(retain_graph=True), first.backward(), second.backward()
        for weight in model.layers[1].parameters():
            weight.detach().to_local().data.mul_(0.5)
        with pytest.raises(RuntimeError, match=r"weight of layers\.1"):
            third.backward()


def test_other_settings_and_a_plan_for_one_card_are_said():
    with fake_group(4):
        model, tokens = Decoder(), Setup(batch=8).tokens()
        whole = mv.trace(model, (tokens,))
        plan = whole.plan_for(whole.select("layers.*"))
        model = mv.apply(model, plan)
        for unit in (*model.layers, model):
            fully_shard(unit, reshard_after_forward=unit is model.layers[0])
        with pytest.raises(mv.ModelError, match="sharded with reshard_after_forward"):
            mv.trace(model, (tokens,))
        with pytest.warns(mv.DepartureWarning, match="not made for its sharding"):
            model(tokens).backward()


def test_replicas_of_the_shards_change_nothing_on_one_card():
    with fake_group(8):
        model, tokens = Decoder(), (Setup().tokens(),)
        expected = mv.trace(model, tokens, sharding="fsdp", cards=4)
        mesh = ranks.init_device_mesh("cpu", (2, 4), mesh_dim_names=("replicas", "shards"))
        for unit in (*model.layers, model):
            fully_shard(unit, mesh=mesh)
        assert mv.simulate(mv.trace(model, tokens)).total_bytes == mv.simulate(expected).total_bytes


def test_an_optimizers_own_step_is_sharded_as_a_named_one_is():
    options = {"cards": 7, "mixed_precision": "bf16", "device": "cuda"}
    named, traced = (
        mv.trace(Decoder(), (Setup().tokens(),), optimizer=each, **options).resident_bytes
        for each in ("adamw", torch.optim.AdamW)
    )
    assert traced == pytest.approx(named, rel=0.001)
    with pytest.raises(mv.UsageError, match="one device"):
        mv.measure(Decoder(), (Setup().tokens(),), cards=2)
