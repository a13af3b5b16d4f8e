"""What an optimizer holds between its steps, and takes during one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from memviz.support.errors import require_choice

_MOMENTS = ["exp_avg", "exp_avg_sq"]
FUSED_ADAMW = "adamw_torch_fused"
"""By the name that transformers' `Trainer` has for it."""
ADAMW_8_BIT = "adamw_bnb_8bit"
"""bitsandbytes', as `Trainer` sets it up: embeddings keep their state in float32."""
_STATES = {
    "sgd": [],
    "momentum": ["momentum"],
    "adam": _MOMENTS,
    "adamw": _MOMENTS,
    FUSED_ADAMW: _MOMENTS,
    ADAMW_8_BIT: ["state1", "state2"],
}
_ALIASES = {"adamw_torch": "adamw", "adamw_8bit": ADAMW_8_BIT}
OF_TRAINER = (
    *("adafactor", "adagrad", "adamw_anyprecision", "adamw_torch_4bit", "adamw_torch_8bit"),
    *("ademamix", "ademamix_8bit", "grokadamw", "lion_32bit", "lion_8bit", "stable_adamw"),
    *(f"paged_{name}_{bits}bit" for name in ("adamw", "ademamix", "lion") for bits in (32, 8)),
    *("rmsprop", "rmsprop_bnb", "rmsprop_bnb_32bit", "rmsprop_bnb_8bit"),
    *(f"schedule_free_{name}" for name in ("adamw", "radam", "sgd")),
)
"""Its other names that need no further settings. They are traced."""
_LEAST_IN_8_BITS, _BLOCK = 4096, 256
_UNPACKED = ("state1", "state2", "gradient", "root", "denominator")
"""What the 8-bit kernel makes of each weight on the CPU, in float32."""
OPTIMIZER_TITLES = {
    "sgd": "plain SGD",
    "momentum": "SGD with momentum",
    "adam": "Adam",
    "adamw": "AdamW",
    FUSED_ADAMW: "fused AdamW",
    ADAMW_8_BIT: "8-bit AdamW",
}
OPTIMIZER_STATES = {name: len(states) for name, states in _STATES.items()}
"""How many arrays of a weight's shape each holds."""

Optimizer = str | Callable[[Any], Any]
"""A name or, for PyTorch, a function that makes one or several from the parameters."""


@dataclass(frozen=True)
class OwnOptimizers:
    """Stands for those that a module configures itself. Like a function, it must be traced."""

    def __call__(self, _: Any) -> Any:
        raise TypeError("It needs the whole module.")


@dataclass(frozen=True)
class TrainersOptimizer:
    """Stands for the one that `Trainer` makes by this name."""

    name: str
    __call__ = OwnOptimizers.__call__

    def __str__(self) -> str:
        return self.name


class Allocation(Struct, frozen=True, array_like=True):
    name: str
    nbytes: int
    start: int
    end: int


class Updates(Struct, frozen=True):
    """An optimizer's first two updates, as one run of steps. The first makes its state."""

    steps: tuple[str, ...]
    first_steps: int
    allocations: tuple[Allocation, ...]
    """Each lives over the steps [start, end), or for good if it ends after the last."""

    def is_state(self, each: Allocation) -> bool:
        """Whether it outlasts the update that made it."""
        return each.end > (self.first_steps if each.start < self.first_steps else len(self.steps))

    def scaled(self, share: float) -> "Updates":
        """For a shard of the weights."""
        allocations = (replace(e, nbytes=math.ceil(e.nbytes * share)) for e in self.allocations)
        return replace(self, allocations=tuple(allocations))

    @property
    def state_bytes(self) -> int:
        return sum(
            each.nbytes for each in self.allocations if each.start < self.first_steps < each.end
        )


class Weight(NamedTuple):
    name: str
    nbytes: int
    master_bytes: int
    """Of its float32 copy, if it has one."""
    elements: int
    is_embedding: bool


def parse_optimizer(optimizer: Any) -> Optimizer:
    if callable(optimizer):
        return optimizer  # type: ignore[no-any-return]
    name = require_choice("optimizer", str(optimizer).lower(), [*_STATES, *_ALIASES, *OF_TRAINER])
    return TrainersOptimizer(name) if name in OF_TRAINER else _ALIASES.get(name, name)


def updates_of(optimizer: str, weights: Sequence[Weight], device: str) -> Updates:
    """On a `device`, PyTorch's Adam makes denominators: all at once on CUDA, else one by one."""
    states, divides = _STATES[optimizer], bool(weights) and optimizer in ("adam", "adamw")
    one_by_one = (divides or optimizer == ADAMW_8_BIT) and bool(weights) and device == "cpu"
    steps = (
        [f"update of {each.name}" for each in weights] if one_by_one else [f"{optimizer} update"]
    )
    count, sizes = len(steps), [each.master_bytes or each.nbytes for each in weights]
    for_good = 2 * count + 1

    masters = [(each.name, each.master_bytes) for each in weights if each.master_bytes]
    found = [Allocation(f"{name}.master", size, 0, for_good) for name, size in masters]
    for weight, size in zip(weights, sizes, strict=True):
        parts = _in_8_bits(weight) if optimizer == ADAMW_8_BIT else dict.fromkeys(states, size)
        found += [Allocation(f"{weight.name}.{n}", each, 0, for_good) for n, each in parts.items()]
        if optimizer == FUSED_ADAMW:  # the others count their steps on the host
            found.append(Allocation(f"{weight.name}.step", 4, 0, for_good))
    for first, end in ((0, count), (count, 2 * count)):
        found += [Allocation(f"{name}.master.grad", size, first, end) for name, size in masters]
        for at, (weight, size) in enumerate(zip(weights, sizes, strict=True), first):
            name = f"{weight.name}.denominator"
            if one_by_one and not divides:
                names = (f"{weight.name}.{each}" for each in _UNPACKED)
                found += [Allocation(each, 4 * weight.elements, at, at + 1) for each in names]
            elif one_by_one:  # a root, then its quotient, which lasts until the next replaces it
                found += [Allocation(name, size, at, min(at + n, end)) for n in (1, 2)]
            elif divides and device == "cuda":
                found.append(Allocation(name, size, first, end))
    return Updates(tuple(steps * 2), count, tuple(found))


def _in_8_bits(weight: Weight) -> dict[str, int]:
    if weight.is_embedding or weight.elements < _LEAST_IN_8_BITS:
        return dict.fromkeys(_STATES[ADAMW_8_BIT], 4 * weight.elements)
    scales = dict.fromkeys(("absmax1", "absmax2"), 4 * math.ceil(weight.elements / _BLOCK))
    return dict.fromkeys(_STATES[ADAMW_8_BIT], weight.elements) | scales
