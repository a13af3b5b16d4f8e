"""Weights that change before backward, ordinary loops, and what a trace leaves of its model."""

import copy
import gc
import pickle
import threading
import weakref
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cache, partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_networks import measured_peak
from torch_quirks import Quirk, binarized_after_saving, rows, written_through_numpy

import memviz as mv
from memviz.frameworks.torch import checksums


def blocks(count=4, width=32):
    return nn.Sequential(
        *(
            nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
            for _ in range(count)
        )
    )


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters()}


def applied(model, x, **options):
    return mv.apply(model, mv.module_plan(mv.trace(model, (x,), **options)).as_applied())


def exported(model, x, **options):
    graph = mv.trace(model, (x,), **options)
    exec(mv.to_checkpoint_code(graph, mv.module_plan(graph)), names := {})
    return names["add_checkpoints"](model)


STOPS = {
    applied: partial(pytest.raises, mv.MemvizError, match=r"weight of \d\.0:addmm#0 has changed"),
    exported: partial(pytest.raises, RuntimeError, match=r"inplace operation: a weight of \d"),
}


def fused_step(model):
    for weight in model.parameters():
        weight.grad = torch.ones_like(weight)
    torch.optim.AdamW(model.parameters(), fused=True).step()


def one_value_through_numpy(model):
    model[1][0].weight.detach().numpy()[5, 7] *= -1


def two_rows_exchanged(model):
    weight = model[1][0].weight.data
    weight[[0, 64]] = weight[[64, 0]]


@pytest.mark.parametrize("prepare", STOPS)
@pytest.mark.parametrize(
    "change",
    [
        fused_step,
        one_value_through_numpy,
        two_rows_exchanged,
        lambda model: model[2][0].bias.data.clamp_(-0.1, 0.1),
        lambda model: model[0][0].weight.data.neg_(),
    ],
)
def test_a_weight_that_changes_unseen_before_backward_stops_the_step(change, prepare):
    planned = prepare(model := blocks(), x := torch.randn(256, 32))
    loss = planned(x).square().sum()
    change(model)
    with STOPS[prepare]() as caught:
        loss.backward()
    assert isinstance(caught.value, RuntimeError)
    planned(x).square().sum().backward()


@pytest.mark.parametrize("prepare", STOPS)
def test_a_large_frozen_teachers_moving_average_stops_the_step(prepare):
    model = blocks(3, 288)
    planned = prepare(model, x := torch.randn(64, 288).requires_grad_())
    model[1].requires_grad_(False)
    loss = planned(x).square().sum()
    model[1][0].weight.data.lerp_(model[0][0].weight.data, 0.01)
    with STOPS[prepare]():
        loss.backward()


def test_compiled_checkpoints_train_the_same_and_stop_for_a_changed_weight():
    plain, x = blocks(), torch.randn(256, 32)
    model = exported(copy.deepcopy(plain), x)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    for each in (plain, compiled):
        each(x).relu_().square().sum().backward()
    torch.testing.assert_close(gradients(model), gradients(plain), rtol=0, atol=0)
    loss = compiled(x).sum()
    fused_step(model)
    with STOPS[exported]():
        loss.backward()


class Scaled(nn.Linear):
    """Autograd saves a view of `weight`, and `scale` itself."""

    def __init__(self):
        super().__init__(32, 32)
        self.scale = nn.Parameter(torch.randn(32))

    def forward(self, x):
        return (super().forward(x).sin() * self.scale).sin()


@pytest.mark.parametrize("prepare", STOPS)
@pytest.mark.parametrize("frozen", [False, True])
def test_swapped_data_gives_the_plain_gradients_or_stops_the_step(prepare, frozen):
    plain, x = nn.Sequential(Scaled(), Scaled(), Scaled()), torch.randn(256, 32)
    plain[1].requires_grad_(not frozen)
    models = plain, prepare(copy.deepcopy(plain), x)
    losses = [model(x).sum() for model in models]
    for weight in (weight for model in models for weight in model[1].parameters()):
        weight.data = weight.data / 2
    losses[0].backward()
    if prepare is exported and not frozen:
        with STOPS[prepare]():
            losses[1].backward()
    else:
        losses[1].backward()
        torch.testing.assert_close(*map(gradients, models), rtol=0, atol=0)


def test_weights_that_share_a_buffer_change_apart():
    models = blocks(), blocks()
    weights = [weight for model in models for weight in model.parameters()]
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(weights).detach(), weights)
    plain, x = copy.deepcopy(models[0]), torch.randn(256, 32)
    loss = applied(models[0], x)(x).sum()
    fused_step(models[1])
    loss.backward(), plain(x).sum().backward()
    torch.testing.assert_close(gradients(models[0]), gradients(plain))


def test_a_device_that_is_slow_to_read_is_read_once_as_backward_ends(monkeypatch):
    reads, read = [], checksums._read
    monkeypatch.setattr(checksums, "_is_slow_to_read", lambda _: True)
    monkeypatch.setattr(checksums, "_read", lambda found: (reads.append(len(found)), read(found)))
    planned = applied(model := blocks(), x := torch.randn(256, 32))
    planned(x).sum().backward()
    assert reads == [8]  # the weight and the bias of each block's first layer
    loss = planned(x).sum()
    one_value_through_numpy(model)
    with pytest.raises(mv.MemvizError, match=r"weight of 1\.0:addmm#0 has changed"):
        loss.backward()


@pytest.mark.any_card
@pytest.mark.parametrize("prepare", STOPS)
def test_checking_large_weights_takes_no_memory_to_speak_of(prepare, device):
    model, x = blocks(6, 256).to(device), torch.randn(64, 256, device=device)
    graph = mv.trace(model, (x,), accumulate=True)
    plan = mv.module_plan(graph) if prepare is exported else mv.module_plan(graph).as_applied()
    planned = prepare(model, x, accumulate=True)
    planned(x).sum().backward()
    measured = measured_peak(lambda: planned(x).sum().backward(), device)
    assert mv.simulate(graph, plan).peak_bytes == pytest.approx(measured, rel=0.01)


def test_hooks_that_lose_precision_stop_the_step():
    planned = applied(blocks(), x := torch.randn(256, 32))
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float):
        loss = planned(x).sum()
    with pytest.raises(mv.MemvizError, match="hooks around the model gave back other values"):
        loss.backward()


def untouched_by_numpy(quirk, x):
    h = x + 1
    return (h + 1).cos() + (h + 1).cos() + h.cos()


def never_swapped(quirk, x):
    h = x + 1
    return h.cos() + h


@pytest.mark.filterwarnings("ignore::memviz.support.errors.DepartureWarning")
@pytest.mark.parametrize("dropped", ["*", "add#1"])
@pytest.mark.parametrize(
    ("traced", "run"),
    [(untouched_by_numpy, written_through_numpy), (never_swapped, binarized_after_saving)],
)
def test_writes_that_the_trace_did_not_meet_give_the_plain_gradients(traced, run, dropped):
    graph = mv.trace(model := Quirk(traced), (x := rows(model),))
    chosen = [dropped in ("*", key.lstrip(":")) for key in graph.topology.keys]
    model.act = run
    models = copy.deepcopy(model), mv.apply(model, graph.plan_for(graph.recomputable & chosen))
    for each in models:
        each(x).square().sum().backward()
    torch.testing.assert_close(*map(gradients, models), rtol=0, atol=0)


def test_a_retained_graph_takes_what_pytorchs_checkpoints_take():
    model, x = blocks(8), torch.randn(2048, 32)

    def checkpointed(h):
        for block in model:
            h = checkpoint(block, h, use_reentrant=False)
        return h

    def peak_and_gradients(forward):
        def step():
            y = forward(x)
            y.sum().backward(retain_graph=True)
            y.square().mean().backward(retain_graph=True)
            y.mean().backward()

        model.zero_grad()
        return measured_peak(step), gradients(model)

    plain, stock, planned = map(peak_and_gradients, (model, checkpointed, applied(model, x)))
    assert planned[0] < 1.1 * stock[0] < 0.5 * plain[0]
    torch.testing.assert_close(planned[1], plain[1], rtol=0, atol=0)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = blocks(6)

    def forward(self, x):
        return self.layers(x)

    def encode(self, x):
        return self.layers(x)


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts, self.head = nn.ModuleDict({"encoder": Encoder()}), nn.Linear(32, 2)

    def forward(self, x):
        return self.head(self.parts.encoder(x))

    def get_encoder(self):
        return self.parts["encoder"]


def in_turn(layers, x):
    for layer in layers:
        x = layer(x)
    return x


WAYS = {
    "attribute": lambda model, x: model.parts.encoder(x),
    "forward": lambda model, x: model.parts["encoder"].forward(x),
    "its method": lambda model, x: model.parts.encoder.encode(x),
    "a getter": lambda model, x: model.get_encoder()(x),
    "path": lambda model, x: model.get_submodule("parts.encoder.layers")(x),
    "values": lambda model, x: in_turn(model.parts.values(), x),
    "iteration": lambda model, x: in_turn(model.parts.encoder.layers, x),
    "children": lambda model, x: in_turn(model.parts.encoder.layers.children(), x),
    "slices": lambda model, x: model.parts.encoder.layers[2:](model.parts.encoder.layers[:2](x)),
}


@pytest.fixture(scope="module")
def classifier():
    graph = mv.trace(model := Classifier(), (x := torch.randn(2048, 32),))
    return model, x, graph, mv.module_plan(graph, "parts.encoder.layers.*").as_applied()


@pytest.mark.parametrize("way", WAYS)
def test_a_submodule_follows_the_plan_if_it_is_reached_through_the_planned_model(classifier, way):
    model, x, graph, plan = classifier

    def peak_and_gradients(each):
        model.zero_grad()
        return measured_peak(lambda: each.head(WAYS[way](each, x)).sum().backward()), gradients(
            each
        )

    planned, plain = map(peak_and_gradients, (mv.apply(model, plan), model))
    assert planned[0] == pytest.approx(mv.simulate(graph, plan).peak_bytes, rel=0.01)
    assert plain[0] == pytest.approx(mv.simulate(graph).peak_bytes, rel=0.01)
    torch.testing.assert_close(planned[1], plain[1], rtol=0, atol=0)


def test_such_a_submodule_passes_for_the_original_and_leaves_it_unplanned(classifier):
    model, x, plan = copy.deepcopy(classifier[0]), classifier[1], classifier[3]
    planned = mv.apply(model, plan)
    encoder, original = planned.parts.encoder, model.parts.encoder
    assert encoder is planned.parts.encoder
    assert {original: "found"}[encoder] == "found"
    assert type(encoder.layers[0][0]) is nn.Linear
    assert not encoder.eval().training and not original.training
    planned.parts.encoder = encoder
    assert model.parts.encoder is original
    for twin in (copy.deepcopy(encoder), pickle.loads(pickle.dumps(encoder))):
        assert type(twin) is Encoder and twin(x).equal(original(x))
    assert mv.trace(encoder, (x,)) == mv.trace(original, (x,))
    with torch.no_grad():
        compiled = torch.compile(
            lambda x: planned.parts.encoder(x), backend="eager", fullgraph=True
        )
        assert compiled(x).equal(original(x))


def test_such_submodules_die_with_their_model(classifier):
    planned = mv.apply(copy.deepcopy(classifier[0]), classifier[3])
    weight = weakref.ref(planned.parts.encoder.layers[0][0].weight)
    gc.disable()
    try:
        del planned
        assert weight() is None
    finally:
        gc.enable()


def test_submodules_that_hand_out_what_the_plan_drops_say_so(classifier):
    model, x, graph, _ = classifier
    planned = mv.apply(model, graph.plan_for(graph.select("parts.encoder.layers.*.2")))
    with pytest.warns(mv.DepartureWarning, match="called one by one"):
        in_turn(planned.parts.encoder.layers, x)


class Packed(nn.Parameter):
    """As a 4-bit weight, it moves its scales in place when it is moved itself."""

    def __new__(cls, data, scales):
        made = torch.Tensor._make_subclass(cls, data, False)
        made.scales = scales
        return made

    def to(self, *args, **kwargs):
        self.scales["each"] = self.scales["each"].to(*args, **kwargs)
        return Packed(super().to(*args, **kwargs), self.scales)


class Quantized(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.scales = {"each": torch.rand(8)}
        self.codes = Packed(torch.randint(16, (8, 8), dtype=torch.uint8), self.scales)

    def forward(self, x):
        return super().forward(x) @ (self.codes * self.scales["each"])


def test_a_weight_with_state_of_its_own_is_as_it_was_after_a_trace():
    model, x = Quantized(), torch.randn(4, 8)
    before = model(x)
    mv.trace(model, (x,))
    assert model(x).equal(before)


@dataclass(slots=True)
class Batch:
    noise: torch.Tensor
    seen: int = 0


class Meter:
    """Its lock keeps it from being copied."""

    def __init__(self):
        self.lock, self.values, self.count = threading.Lock(), [], torch.zeros(())

    def __call__(self, output):
        self.values.append(output)
        self.count.add_(1)
        return output.sum()


CALLS = 0


@cache
def ramp(length):
    return torch.linspace(0, 1, length)


@pytest.mark.parametrize("real", [False, True])
@pytest.mark.parametrize("fails", [False, True])
def test_a_trace_leaves_all_that_it_is_given_as_it_was(real, fails):
    counts, dice, norm, last = np.zeros(3), torch.Generator(), nn.BatchNorm1d(8), None
    average, features = torch.zeros(8), []

    class Busy(nn.Linear):
        masks = {}

        def forward(self, x, batch):
            global CALLS
            nonlocal last
            CALLS, Busy.depth, last = CALLS + 1, 1, x
            batch.seen += 1
            counts[0] += 1
            y = norm(super().forward(x + batch.noise.mul_(2))) * ramp(8)
            y = y * self.masks.setdefault("all", torch.ones(8)) + torch.rand(8, generator=dice)
            average.add_(y.mean(0))
            self.meter(y)
            return y

    def loss(output):
        return meter(output) if not fails else meter(output).no_such_method()

    model, batch, meter = Busy(8, 8), Batch(torch.ones(8)), Meter()
    model.meter = Meter()
    model.register_forward_hook(lambda *given: features.append(given[2]))
    ramp.cache_clear()
    state = dice.get_state()
    with pytest.raises(mv.ModelError, match="no_such_method") if fails else nullcontext():
        mv.trace(model, (torch.randn(4, 8), batch), loss=loss, real=real)

    assert (CALLS, last, batch.seen, Busy.masks, features) == (0, None, 0, {}, [])
    assert not hasattr(Busy, "depth") and not counts.any() and dice.get_state().equal(state)
    assert batch.noise.equal(torch.ones(8)) and batch.noise._version == 0
    assert not average.any() and not average.requires_grad
    assert all(each.values == [] and each.count == 0 for each in (meter, model.meter))
    torch.testing.assert_close(norm.state_dict(), nn.BatchNorm1d(8).state_dict(), rtol=0, atol=0)
    assert norm.weight.grad is None and type(ramp(8)) is torch.Tensor
