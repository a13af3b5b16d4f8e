"""A workload's inputs at another size of image or volume."""

from collections.abc import Iterator, Mapping
from numbers import Integral
from typing import Any

from memviz.support.errors import UsageError
from memviz.support.units import Shape


def sides_of(inputs: Any) -> Shape:
    """Of the first input that has any beyond its batch and channels."""
    if sides := next((each[2:] for each in _shapes(inputs) if len(each) > 3), ()):
        return sides
    raise UsageError(
        'Another resolution needs the model and images as its inputs, as in {"data": (N, C, H, W)}.'
    )


def with_sides(inputs: Any, old: Shape, new: Shape) -> Any:
    """Every input whose last axes are the old ones, as a mask's are, gets the new ones."""
    if (shape := _shape(inputs)) is not None:
        if shape[-len(old) :] != old:
            return inputs
        shape = (*shape[: -len(old)], *new)
        return inputs.new_empty(shape, device="meta") if hasattr(inputs, "new_empty") else shape
    if isinstance(inputs, Mapping):
        return {name: with_sides(each, old, new) for name, each in inputs.items()}
    if type(inputs) in (tuple, list):
        return type(inputs)(with_sides(each, old, new) for each in inputs)
    return inputs


def _shape(value: Any) -> Shape | None:
    shape = value.shape if hasattr(value, "new_empty") else value
    is_shape = isinstance(shape, tuple | list) and all(isinstance(e, Integral) for e in shape)
    return tuple(shape) if is_shape else None


def _shapes(inputs: Any) -> Iterator[Shape]:
    if (shape := _shape(inputs)) is not None:
        yield shape
    elif isinstance(inputs, Mapping | tuple | list):
        for each in inputs.values() if isinstance(inputs, Mapping) else inputs:
            yield from _shapes(each)
