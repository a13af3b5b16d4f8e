"""The shape and dtype of a tensor, and how they follow a graph's sizes."""

import math
from collections.abc import Iterable
from typing import Literal

import msgspec
import numpy as np

from memviz.core.growth import Law, value_of
from memviz.support.units import ITEM_BYTES, Shape

Precision = Literal["fixed", "model", "at least float32"]


class TensorType(msgspec.Struct, frozen=True):
    """A shape and a dtype, and how they follow the graph's batch, length and dtype."""

    shape: Shape
    per_sample: Shape
    """How much each dimension grows with one more sample in the batch."""
    dtype: str
    precision: Precision = "model"
    phases: tuple[tuple[int, int], ...] = ()
    """Of a flat buffer as long as the longest of several: each one's length and its growth."""
    laws: tuple[Law, ...] = ()
    """Of a tensor that follows the sequence length: one for each dimension, or for each phase."""
    curve: tuple[tuple[int, int], ...] = ()
    """Of a buffer that grows unevenly: its own length at some lengths of its one phase."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.elements * ITEM_BYTES[self.dtype]

    def grown(self, samples: int) -> "TensorType":
        return self._with([(n + step * samples, step) for n, step in self._numbers])

    def at(self, batch: int, length: int) -> "TensorType":
        """Of a type that has `laws`."""
        values = [(value_of(e, batch, length), value_of(e, batch + 1, length)) for e in self.laws]
        return self._with([(own, more - own) for own, more in values])

    @property
    def _numbers(self) -> Iterable[tuple[int, int]]:
        return self.phases or zip(self.shape, self.per_sample, strict=True)

    def _with(self, numbers: list[tuple[int, int]]) -> "TensorType":
        if self.phases:
            length = max(numbers)[0]
            if self.curve:
                length = int(np.rint(np.interp(length, *np.array(self.curve, dtype=np.float64).T)))
            return msgspec.structs.replace(self, shape=(max(length, 1),), phases=tuple(numbers))
        shape, per_sample = (tuple(each[side] for each in numbers) for side in (0, 1))
        return msgspec.structs.replace(self, shape=shape, per_sample=per_sample)

    def cast(self, dtype: str) -> "TensorType":
        if self.precision == "fixed":
            return self
        too_narrow = self.precision == "at least float32" and ITEM_BYTES[dtype] < 4
        return msgspec.structs.replace(self, dtype="float32" if too_narrow else dtype)
