"""One training step: a topology with sizes, and how those sizes grow."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Self, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from memviz.core.growth import Law, Lengths, value_of
from memviz.core.tensor_types import TensorType
from memviz.core.topology import Integers, Operator, Role, Tensor, Topology
from memviz.support.errors import ShapeError, UsageError
from memviz.support.units import MOST_BYTES, Shape, format_size

Owner = TypeVar("Owner")
T = TypeVar("T")


class Timing(msgspec.Struct, frozen=True):
    """Seconds measured on one device at one batch size."""

    device: str
    batch: int
    step: float
    """Of a whole step without recomputation."""
    forward: tuple[float, ...]
    """Of each forward operator."""


class Variant(msgspec.Struct, frozen=True):
    """What a step consists of, under the names that a Step has for it."""

    topology: Topology
    types: tuple[TensorType, ...]
    batch: int
    length: int | None
    lengths: Lengths | None

    @classmethod
    def of(cls, step: "Step") -> "Variant":
        return cls(*(getattr(step, name) for name in cls.__struct_fields__))


@dataclass(frozen=True, repr=False)
class Step:
    """The forward and backward operators, as the framework would run them."""

    name: str
    framework: str
    topology: Topology
    types: tuple[TensorType, ...]
    """Tensors share these few entries, so a new batch or dtype rewrites little."""
    batch: int
    dtype: str = "float32"
    length: int | None = None
    """Of its sequences, if its inputs are tokens."""
    fixed_batch: str = ""
    """Why the batch cannot change, if it cannot."""
    lengths: Lengths | None = None
    other: Variant | None = None
    """PyTorch may run other operators at batch 1. Then this is the step that is not in use."""
    own_plan: frozenset[str] = frozenset()
    """Keys of the operators that the model already recomputes."""
    stage_starts: dict[str, int] = field(default_factory=dict)
    """The first operator of each stage that the user named."""
    timing: Timing | None = None
    blocks: tuple[str, ...] = ()
    """The modules that FSDP shards, beside the root."""
    packed_parameters: int = 0
    """How many more its quantized weights stand for than they have elements."""

    @property
    def operators(self) -> tuple[Operator, ...]:
        return self.topology.operators

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.topology.tensors

    @property
    def training(self) -> bool:
        return len(self.operators) > self.topology.forward_count

    @property
    def inputs(self) -> dict[str, Shape]:
        positions = self.topology.by_role[Role.INPUT]
        return {self.tensors[at].name: self.type_of(at).shape for at in positions}

    @property
    def fixed_length(self) -> str:
        """Why the length cannot change, if it cannot."""
        if self.lengths is None:
            return (
                "it was traced without one. A PyTorch trace takes axis 1 of token inputs for the "
                "length, or else the `length_axis` that it is given"
            )
        return self.lengths.above * (self.lengths.least == self.lengths.most)

    def type_of(self, tensor: int) -> TensorType:
        return self.types[self.tensors[tensor].type]

    @cached_property
    def elements(self) -> Integers:
        """Each tensor's element count."""
        return self._per_tensor([kind.elements for kind in self.types])

    @cached_property
    def nbytes(self) -> Integers:
        """Each tensor's bytes."""
        return self._per_tensor([kind.nbytes for kind in self.types])

    @cached_property
    def flops(self) -> NDArray[np.float64]:
        """Each forward operator's floating-point operations; a multiply-add is two."""
        return self._counted_flops[: self.topology.forward_count]

    @cached_property
    def repeated_flops(self) -> NDArray[np.float64]:
        """Of each operator that the model's own checkpoints run again, under any plan."""
        return self._counted_flops[self.topology.forward_count :]

    @cached_property
    def _counted_flops(self) -> NDArray[np.float64]:
        if self.length and not self.fixed_length:
            laws, codes = _flop_laws(self.topology)
            values = [max(value_of(law, self.batch, self.length), 0) for law in laws]
            return np.array(values, dtype=np.float64).take(codes)
        per_sample, constant = _flop_terms(self.topology)
        return np.asarray(np.maximum(per_sample * self.batch + constant, 0.0))

    @cached_property
    def forward_flops(self) -> float:
        return math.fsum(self.flops)

    @property
    def parameters(self) -> int:
        """The weights' element count, moving statistics left out."""
        return (
            int(self.elements[self.topology.by_role[Role.PARAMETER]].sum()) + self.packed_parameters
        )

    @property
    def accumulates(self) -> bool:
        """Whether the gradients are there before the step."""
        return bool(len(self.topology.by_role[Role.PARAMETER_GRADIENT]))

    def resized(self, batch: int | None = None, length: int | None = None) -> Self:
        batch, length = batch or self.batch, length or self.length
        if (batch, length) == (self.batch, self.length):
            return self
        if batch != self.batch and self.fixed_batch:
            raise ShapeError(
                f"The batch of {self.name} is fixed at {self.batch}: {self.fixed_batch}. "
                "Build the model for the new batch and trace that."
            )
        step = self.as_other() if self.other and (batch == 1) != (self.batch == 1) else self
        if length is not None and length != step.length:
            step._require_length(length)
        types = tuple(
            kind.at(batch, length) if kind.laws and length else kind.grown(batch - step.batch)
            for kind in step.types
        )
        return replace(step, batch=batch, length=length, types=types)._checked()

    def cast(self, dtype: str) -> Self:
        if all(kind.precision == "fixed" for kind in self.types):
            raise UsageError(f"{self.name} sets its own dtypes and cannot be cast to {dtype}.")
        types = tuple(kind.cast(dtype) for kind in self.types)
        return replace(self, dtype=dtype, types=types)._checked()

    def as_other(self) -> Self:
        """What names operators by position finds them again by their keys."""
        assert self.other is not None
        own, keys, timing = self.topology.keys, self.other.topology.keys, self.timing
        positions = {key: at for at, key in enumerate(keys)}
        starts = {
            name: next((positions[key] for key in own[start:] if key in positions), 0)
            for name, start in self.stage_starts.items()
        }
        if timing:
            seconds = dict(zip(own, timing.forward, strict=True))
            timing = msgspec.structs.replace(timing, forward=tuple(seconds.get(k, 0) for k in keys))
        return replace(
            self,
            **msgspec.structs.asdict(self.other),
            other=Variant.of(self),
            own_plan=self.own_plan.intersection(keys),
            stage_starts=starts,
            timing=timing,
        )

    def size_fault(self) -> str | None:
        if any(dimension < 1 for kind in self.types for dimension in kind.shape):
            return "a tensor would be empty"
        counts = np.bincount(self.topology.tensor_types, minlength=len(self.types)).tolist()
        total = sum(kind.nbytes * max(n, 1) for kind, n in zip(self.types, counts, strict=True))
        if total > MOST_BYTES:
            return f"its tensors would pass the limit of {format_size(MOST_BYTES)}"
        return None

    def _checked(self) -> Self:
        if fault := self.size_fault():
            length = f", length {self.length:,}" if self.length else ""
            raise ShapeError(f"{self.name} cannot run at batch {self.batch}{length}: {fault}.")
        return self

    def _require_length(self, length: int) -> None:
        if (lengths := self.lengths) is None:
            raise ShapeError(f"{self.name} has no length to change: {self.fixed_length}.")
        if not lengths.least <= length <= lengths.most:
            span = f"holds for lengths from {lengths.least:,} to {lengths.most:,}"
            span = f"has its length fixed at {self.length:,}" if self.fixed_length else span
            raise ShapeError(
                f"The graph of {self.name} {span}: "
                f"{lengths.below if length < lengths.least else lengths.above}. "
                f"If the model runs at length {length:,}, trace it there."
            )

    def _per_tensor(self, per_type: list[int]) -> Integers:
        return np.array(per_type, dtype=np.int64).take(self.topology.tensor_types)


def remembered(function: Callable[[Owner], T]) -> Callable[[Owner], T]:
    """Compute something once for each graph or topology, and keep it only as long as that."""
    name = f"{function.__module__}.{function.__qualname__}"

    @wraps(function)
    def recall(owner: Owner) -> T:
        known = vars(owner)
        if name not in known:
            known[name] = function(owner)
        result: T = known[name]
        return result

    return recall


def _counted(topology: Topology) -> list[Operator]:
    return [*topology.forward, *(topology.operators[at] for at in topology.repeated)]


@remembered
def _flop_terms(topology: Topology) -> NDArray[np.float64]:
    return np.array([operator.flops for operator in _counted(topology)], dtype=np.float64).T


@remembered
def _flop_laws(topology: Topology) -> tuple[list[Law], Integers]:
    numbers: dict[Law, int] = {}
    codes = [numbers.setdefault(each.flop_law, len(numbers)) for each in _counted(topology)]
    return list(numbers), np.array(codes, dtype=np.int64)
