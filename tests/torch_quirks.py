"""Layers and loops that do what a second run could get wrong. Each keeps its input's shape."""

import random
from collections import deque

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils._pytree import tree_map_only

WIDTH = 64
ROWS = 1024


class Quirk(nn.Module):
    """`act(self, x)` between two ordinary layers. Tensors among `parts` become buffers."""

    def __init__(self, act, **parts):
        super().__init__()
        self.first, self.act, self.last = nn.Linear(WIDTH, WIDTH), act, nn.Linear(WIDTH, WIDTH)
        for name, part in parts.items():
            is_buffer = type(part) is torch.Tensor and name != "attribute"
            self.register_buffer(name, part) if is_buffer else setattr(self, name, part)

    def _apply(self, move, recurse=True):
        if hasattr(self, "attribute"):
            self.attribute = move(self.attribute)
        return super()._apply(move, recurse)

    def forward(self, x):
        return self.last(self.act(self, self.first(x).tanh()).sin())


class Tagged(torch.Tensor):
    pass


class Wrapped(torch.Tensor):
    """Holds another tensor, as quantized and distributed ones do."""

    @staticmethod
    def __new__(cls, inner):
        made = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device
        )
        made.inner = inner
        return made

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        results = operator(*tree_map_only(cls, lambda each: each.inner, args), **kwargs or {})
        return tree_map_only(torch.Tensor, cls, results)


def mean_through_data(quirk, x):
    quirk.mean.data.mul_(0.5).add_(x.data.mean(0), alpha=0.5)
    return x - quirk.mean


def mean_updated_after_use(quirk, x):
    y = x - quirk.attribute
    quirk.attribute.data.lerp_(x.data.mean(0), 0.5)
    return y


def mean_rebound(quirk, x):
    quirk.mean = 0.5 * quirk.mean + 0.5 * x.detach().mean(0)
    return x - quirk.mean


def codebook(quirk, x):
    nearest = (x.detach() @ quirk.codes.T).argmax(1)
    chosen = functional.one_hot(nearest, len(quirk.codes)).to(x.dtype)
    quantized = chosen @ quirk.codes
    quirk.codes.data.lerp_(chosen.T @ x.detach() / len(x), 0.3)
    return x + (quantized - x).detach()


def clipped_weight(quirk, x):
    y = quirk.inner(x)
    quirk.inner.weight.data.mul_(0.9)
    return y


def binarized_weight(quirk, x):
    weight = quirk.scale.data
    quirk.scale.data = weight.sign()
    y = x * quirk.scale
    quirk.scale.data = weight
    return y


def binarized_after_saving(quirk, x):
    h = x + 1
    y = h.cos()
    h.data = h.data.round()
    return y + h


def written_through_numpy(quirk, x):
    h = x + 1
    before = (h + 1).cos()
    array = h.detach().numpy()
    array *= 0.5
    after = (h + 1).cos()
    array *= 0.5
    return before + after + h.cos()


def written_through_a_wrapper(quirk, x):
    h = x + 1
    Wrapped(h.detach()).mul_(2)
    return h


def in_another_default_dtype(quirk, x):
    torch.set_default_dtype(torch.float64)
    try:
        scale = torch.linspace(0, 1, x.numel()).view_as(x) + torch.arange(WIDTH) / 7
    finally:
        torch.set_default_dtype(torch.float32)
    return (x * scale.to(x.device)).float()


def without_onednn(quirk, x):
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
        return quirk.conv(x.view(-1, 4, 4, 4)).flatten(1)


def slope_inside(quirk, x):
    [slope] = torch.autograd.grad(quirk.inner(x).tanh().sum(), x, create_graph=True)
    return x + slope


def complex_numbers(quirk, x):
    z = torch.view_as_complex(x.view(len(x), -1, 2)).exp()
    return torch.view_as_real((z * z.conj().sin()).conj().cos()).flatten(1)


def filled_in_pieces(quirk, x):
    whole = torch.empty_like(x)
    whole[:, :8], whole[:, 8:] = x[:, -8:].cos(), x[:, :-8].exp()
    return whole


def remembering(quirk, x):
    h = x + 1
    y = (2 * h).cos()
    quirk.last_seen = h.detach()
    return y


def many_small_dropouts(quirk, x):
    return torch.cat([functional.dropout(each, 0.5) for each in x.chunk(64, 1)], 1)


def stochastic_depth(quirk, x):
    return x.cos() * random.random() * np.random.rand()


class Schedule:
    def __init__(self):
        self.past, self.dice = deque([1.0], 3), np.random.default_rng(0)

    def step(self):
        self.past.append(self.dice.random())
        return sum(self.past)


def aliased(quirk, x):
    if not hasattr(quirk, "half_of_it"):
        quirk.half_of_it = quirk.mean[: WIDTH // 2]
    quirk.half_of_it.data.add_(0.1)
    return x - quirk.mean


def side_result(quirk, x):
    quirk.unused = (h := x + 1).square().mean()
    return h


def vector():
    return torch.randn(WIDTH)


def linear():
    return nn.Linear(WIDTH, WIDTH)


def calling(inner):
    return Quirk(lambda quirk, x: quirk.inner(x), inner=inner)


QUIRKS = {
    "mean through data": lambda: Quirk(mean_through_data, mean=vector()),
    "mean updated after use": lambda: Quirk(mean_updated_after_use, attribute=vector()),
    "mean rebound": lambda: Quirk(mean_rebound, mean=vector()),
    "codebook": lambda: Quirk(codebook, codes=torch.randn(128, WIDTH)),
    "table": lambda: Quirk(lambda q, x: x + q.table[: len(x)], table=torch.randn(8 * ROWS, WIDTH)),
    "batch norm": lambda: calling(nn.BatchNorm1d(WIDTH)),
    "spectral norm": lambda: calling(nn.utils.spectral_norm(linear())),
    "parametrized": lambda: calling(nn.utils.parametrizations.spectral_norm(linear())),
    "frozen": lambda: calling(linear().requires_grad_(False)),
    "rrelu": lambda: calling(nn.RReLU()),
    "dropout": lambda: calling(nn.Dropout()),
    "small dropouts": lambda: Quirk(many_small_dropouts),
    "renormalised": lambda: Quirk(
        lambda q, x: x + q.inner(x.argmax(1)) + q.inner(x.argmin(1)),
        inner=nn.Embedding(4 * ROWS, WIDTH, max_norm=1.0),
    ),
    "clipped weight": lambda: Quirk(clipped_weight, inner=linear()),
    "binarized weight": lambda: Quirk(binarized_weight, scale=nn.Parameter(vector())),
    "binarized after saving": lambda: Quirk(binarized_after_saving),
    "numpy": lambda: Quirk(written_through_numpy),
    "subclass": lambda: Quirk(lambda q, x: (x + 1).as_subclass(Tagged).clamp_(max=1.5).cos()),
    "wrapper": lambda: Quirk(written_through_a_wrapper),
    "default dtype": lambda: Quirk(in_another_default_dtype),
    "backend flags": lambda: Quirk(without_onednn, conv=nn.Conv2d(4, 4, 3, padding=1)),
    "jvp": lambda: Quirk(lambda q, x: sum(torch.func.jvp(q.inner, (x,), (x,))), inner=linear()),
    "vmap": lambda: Quirk(lambda q, x: torch.func.vmap(q.inner)(x).cos(), inner=linear()),
    "grad": lambda: Quirk(lambda q, x: torch.func.grad(lambda y: y.exp().sin().sum())(x)),
    "slope inside": lambda: Quirk(slope_inside, inner=linear()),
    "complex": lambda: Quirk(complex_numbers),
    "fourier": lambda: Quirk(lambda q, x: torch.fft.irfft(torch.fft.rfft(x).conj().sin() / 99)),
    "pieces": lambda: Quirk(filled_in_pieces),
    "remembering": lambda: Quirk(remembering),
    "schedule": lambda: Quirk(lambda q, x: x * q.schedule.step(), schedule=Schedule()),
    "aliased": lambda: Quirk(aliased, mean=vector()),
    "side result": lambda: Quirk(side_result),
    "python random": lambda: Quirk(stochastic_depth),
}
NEED_A_REAL_RUN = {"numpy", "subclass"}
ON_THE_CPU_ONLY = {"numpy", "backend flags"}


class Network(nn.Sequential):
    def forward(self, x):
        return super().forward(x / 2 + 0.1).as_subclass(torch.Tensor)


def network(names):
    """The same weights each time."""
    torch.manual_seed(0)
    return Network(nn.Sequential(nn.SiLU(), nn.SiLU(), linear()), *(QUIRKS[n]() for n in names))


def rows(module, count=ROWS):
    return torch.randn(count, WIDTH, device=next(module.parameters()).device)


def once(module, model):
    model(rows(module)).square().sum().backward()


def twice(module, model):
    loss = model(rows(module)).square().sum() + model(3 * rows(module, 300)).square().sum()
    loss.backward(retain_graph=True)
    loss.backward()


def evaluating_first(module, model):
    norms = [each for each in module.modules() if isinstance(each, nn.BatchNorm1d)]
    loss = 0
    for training in (False, True):
        for norm in norms:
            norm.train(training)
        loss = loss + model(rows(module) + training).square().sum()
    loss.backward()


def refilling_the_input(module, model):
    x, loss = rows(module), 0
    for _ in range(2):
        x.data.normal_()
        loss = loss + model(x).square().sum()
    loss.backward()


def changing_state_before_backward(module, model):
    loss = model(rows(module)).square().sum()
    for each in module.modules():
        for name in ("mean", "table", "last_seen"):
            if hasattr(each, name):
                getattr(each, name).add_(1)
    for weight in (each for each in module.parameters() if not each.requires_grad):
        weight.data.mul_(0.5)
    loss.backward()


def on_a_subclass(module, model):
    model(rows(module).as_subclass(Tagged)).square().sum().backward()


def offloading(module, model):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach(), lambda x: x):
        loss = model(rows(module)).square().sum()
    loss.backward()


def in_double_by_default(module, model):
    loss = model(rows(module)).square().sum()
    torch.set_default_dtype(torch.float64)
    try:
        loss.backward()
    finally:
        torch.set_default_dtype(torch.float32)


def with_passing_hooks(module, model):
    """One changes a result and is gone before backward. The other collects results."""
    layer, features = module[-1].first, []
    with (
        layer.register_forward_hook(lambda *given: features.append(given[2])),
        layer.register_forward_hook(lambda *given: 2 * given[2]),
    ):
        loss = model(rows(module)).square().sum()
    (loss + sum(features).sum()).backward(retain_graph=True)
    sum(features).square().sum().backward()


LOOPS = [
    with_passing_hooks,
    once,
    twice,
    evaluating_first,
    refilling_the_input,
    changing_state_before_backward,
    on_a_subclass,
    offloading,
    in_double_by_default,
]


def outcome(names, prepare, loop, device="cpu"):
    """All that two rounds of the loop change."""
    module = network(names).to(device)
    model = prepare(module)
    random.seed(1), np.random.seed(1), torch.manual_seed(1)
    loop(module, model), loop(module, model)
    gradients = {f"{n}.grad": each.grad for n, each in module.named_parameters()}
    draws = torch.tensor([random.random(), np.random.rand(), torch.rand((), device=device)])
    return {**module.state_dict(), **gradients, "draws": draws}
