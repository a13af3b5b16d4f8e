"""Awkward models and loops: the same training as plain PyTorch gives, within the predicted peak."""

import copy
import warnings
from functools import cache

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_networks import measured_peak
from torch_quirks import (
    LOOPS,
    NEED_A_REAL_RUN,
    ON_THE_CPU_ONLY,
    QUIRKS,
    ROWS,
    WIDTH,
    network,
    offloading,
    once,
    outcome,
    rows,
    with_passing_hooks,
)

import memviz as mv

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")

ROUGH = {"backend flags", "grad"}
"""Predicted up to 10% high: scratch for a kernel that is off, and what `torch.func.grad` saves."""


@cache
def graph_of(names, device="cpu"):
    module = network(names).to(device)
    return mv.trace(module, (rows(module),), real=not NEED_A_REAL_RUN.isdisjoint(names))


def random_plan(graph, seed):
    random = np.random.default_rng(seed)
    return graph.plan_for(random.random(graph.topology.forward_count) < random.uniform(0.4, 1.1))


def assert_trains_alike(names, prepare, loop, device="cpu"):
    if loop is offloading and "grad" in names:
        return  # PyTorch refuses that by itself
    with warnings.catch_warnings():
        if loop is with_passing_hooks:  # they add operators
            warnings.simplefilter("ignore", mv.DepartureWarning)
        plain, planned = (outcome(names, each, loop, device) for each in (lambda x: x, prepare))
    tolerance = 1e-4 if device == "cuda" else 0  # some CUDA kernels sum in any order
    torch.testing.assert_close(planned, plain, rtol=tolerance, atol=tolerance)


@pytest.fixture(params=QUIRKS)
def quirk(request, device):
    """Three of it in a row, and their graph."""
    if device == "cuda" and request.param in ON_THE_CPU_ONLY:
        pytest.skip("it has no meaning on a GPU")
    return (names := (request.param,) * 3), graph_of(names, device)


@pytest.mark.values
def test_each_quirk_trains_the_same_in_every_loop(quirk, device):
    names, graph = quirk
    plan = graph.plan_for(graph.recomputable)
    for loop in LOOPS:
        assert_trains_alike(names, lambda module: mv.apply(module, plan), loop, device)


@pytest.mark.any_card
def test_each_quirk_keeps_its_promise(quirk, device):
    names, graph = quirk
    for plan in graph.plan_for(graph.recomputable), random_plan(graph, 0):
        model = mv.apply(network(names).to(device), plan)
        x = rows(model)
        measured = measured_peak(lambda: model(x).sum().backward(), device)  # noqa: B023
        tolerance = 0.1 if names[0] in ROUGH else 0.02
        assert mv.simulate(graph, plan).peak_bytes == pytest.approx(measured, rel=tolerance)


@settings(max_examples=30)
@given(
    st.lists(st.sampled_from(list(QUIRKS)), min_size=2, max_size=3).map(tuple),
    st.integers(0, 1 << 30),
    st.sampled_from(LOOPS),
)
def test_any_quirks_under_any_plan_in_any_loop_train_the_same(names, seed, loop):
    plan = random_plan(graph_of(names), seed)
    assert_trains_alike(names, lambda module: mv.apply(module, plan), loop)


class Shifted(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("shift", torch.randn(16, WIDTH))
        self.scale = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x):
        return ((x * self.scale).sin().view(-1, 16, WIDTH) + self.shift).sin()


def test_the_smaller_of_a_copy_and_the_result_is_held_at_each_size():
    model = Shifted()
    graph = mv.trace(model, (torch.randn(64, 16, WIDTH),))
    planned = mv.apply(model, plan := graph.plan_for(graph.select("add")))
    for batch, is_copied in ((64, True), (1, False)):
        profile, x = mv.simulate(graph.at(batch=batch), plan), torch.randn(batch, 16, WIDTH)
        model.zero_grad()
        assert profile.rerun.any() == is_copied
        assert ("add: copy of shift" in set(profile.tensors()["tensor"])) == is_copied
        measured = measured_peak(lambda: planned(x).sum().backward())  # noqa: B023
        assert profile.peak_bytes == pytest.approx(measured, rel=0.01)
    with pytest.raises(mv.PlanError, match="copy of what it reads from outside"):
        mv.edit_plan(graph.at(batch=1), mv.Plan(), drop="add")


def test_large_frozen_weights_that_autograd_saves_are_not_copied():
    frozen = (each for _ in range(6) for each in (nn.Linear(1024, 1024), nn.Tanh()))
    model = nn.Sequential(nn.Linear(8, 1024), nn.Sequential(*frozen).requires_grad_(False))
    graph = mv.trace(model, (x := torch.randn(256, 8),))
    plan = mv.search_plan(graph, effort="quick", progress=False)
    measured = measured_peak(lambda: mv.apply(model, plan)(x).sum().backward())
    assert mv.simulate(graph, plan).peak_bytes == pytest.approx(measured, rel=0.01)
    assert measured < 0.8 * mv.simulate(graph).peak_bytes


def test_a_gradient_penalty_keeps_what_it_differentiates():
    model = network(("dropout", "batch norm"))
    x = rows(model).requires_grad_()

    def penalty(output):
        return torch.autograd.grad(output.sum(), x, create_graph=True)[0].square().mean()

    graph = mv.trace(model, (x,), loss=penalty)
    planned = mv.apply(model, plan := graph.plan_for(graph.recomputable))
    measured = measured_peak(lambda: penalty(planned(x)).backward())
    assert mv.simulate(graph, plan).peak_bytes == pytest.approx(measured, rel=0.05)


ORDINARY = ("dropout", "frozen", "batch norm", "table")


def test_outer_hooks_are_offered_all_that_the_plan_keeps():
    """They move it out of PyTorch's count, so nothing may be left there but the output."""
    model, graph = network(ORDINARY), graph_of(ORDINARY)
    plan, x = mv.search_plan(graph, effort="quick", progress=False), rows(model)
    away = torch.autograd.graph.saved_tensors_hooks(
        lambda each: each.detach().numpy().copy(), torch.tensor
    )

    def kept_by_ten_passes():
        with away:
            return [mv.apply(model, plan)(x).sum() for _ in range(10)]

    def offloaded(module, model):
        with away:
            once(module, model)

    assert measured_peak(kept_by_ten_passes) < 8 * x.nbytes
    assert_trains_alike(ORDINARY, lambda module: mv.apply(module, plan), offloaded)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_planned_model_trains_the_same_inside_a_checkpoint(reentrant):
    def checkpointed(module, model):
        x = rows(module).requires_grad_()
        checkpoint(model, x, use_reentrant=reentrant).square().sum().backward()

    module = network(ORDINARY)
    plan = random_plan(mv.trace(module, (rows(module).requires_grad_(),)), 1)
    assert_trains_alike(ORDINARY, lambda module: mv.apply(module, plan), checkpointed)


def test_torch_func_around_the_model_gives_the_same_and_says_that_the_plan_is_off():
    model, graph = network(("frozen",)), graph_of(("frozen",))
    weights, x = dict(model.named_parameters()), torch.randn(4, 8, WIDTH)

    def for_each_sample(model):
        def loss(weights, x):
            return torch.func.functional_call(model, weights, (x,)).square().sum()

        return torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, x)

    planned = mv.apply(model, graph.plan_for(graph.recomputable))
    with pytest.warns(mv.DepartureWarning, match="torch.func.*no effect") as caught:
        found = [for_each_sample(planned) for _ in range(2)]
    assert len(caught) == 1
    torch.testing.assert_close(found[1], for_each_sample(model), rtol=0, atol=0)


def test_a_subclass_that_fake_tensors_cannot_become_names_the_way_out():
    with pytest.raises(mv.ModelError, match=r"tensor subclass at .*torch_quirks.*real=True"):
        mv.trace(network(("subclass",)), (torch.randn(ROWS, WIDTH),))


def test_tracing_and_training_leave_pytorch_as_it_was():
    before = copy.copy(dict(vars(torch.Tensor))), torch.autograd.graph.disable_saved_tensors_hooks
    model = network(("grad",))
    graph = mv.trace(model, (rows(model),))
    once(model, mv.apply(model, graph.plan_for(graph.recomputable)))
    assert (dict(vars(torch.Tensor)), torch.autograd.graph.disable_saved_tensors_hooks) == before
