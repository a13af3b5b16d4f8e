"""The shapes of a program's inputs, and where they carry the batch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from memviz.core.errors import ShapeError, UsageError
from memviz.core.units import Shape, format_shape, parse_shape
from memviz.core.workload import Workload
from memviz.frameworks.complaints import unknown_input
from memviz.frameworks.paddle.listing import OPEN, Listing


@dataclass(frozen=True)
class Inputs:
    shapes: dict[str, Shape]
    axes: dict[str, int]
    """The axis of each input that carries the batch."""
    batch: int

    def at(self, batch: int) -> dict[str, Shape]:
        return {
            name: tuple(batch if axis == self.axes.get(name) else n for axis, n in enumerate(shape))
            for name, shape in self.shapes.items()
        }


def find_inputs(program: Listing, workload: Workload) -> Inputs:
    """The declared shapes, with what they leave open taken from the workload."""
    declared = {name: program.variables[name].shape for name in program.fed}
    shapes = declared | _given(declared, workload.inputs)
    axes = _batch_axes(declared, shapes, workload.batch_axis)
    lengths = {name: shapes[name][axis] for name, axis in axes.items()}
    own = next((length for length in lengths.values() if length != OPEN), OPEN if axes else 1)
    axes = {name: axis for name, axis in axes.items() if lengths[name] in (own, OPEN)}
    inputs = Inputs(shapes, axes, workload.batch or own)
    for name, shape in inputs.at(inputs.batch).items():
        if OPEN in shape:
            raise ShapeError(
                f"Input {name!r} is declared as {list(declared[name])}, which leaves its size "
                f"open. Give batch= (--batch), or its shape like inputs={{{name!r}: (32, ...)}}."
            )
    return inputs


def _given(declared: dict[str, Shape], given: Any) -> dict[str, Shape]:
    if given is None:
        return {}
    shapes = {}
    named: Mapping[str, Any] = given if isinstance(given, Mapping) else {"": given}
    for name, value in named.items():
        name = name or next(iter(declared))
        if name not in declared:
            raise unknown_input("program", name, declared)
        is_example = getattr(value, "ndim", 0) > 1 or (
            hasattr(value, "shape") and len(declared[name]) == 1
        )
        shape = shapes[name] = parse_shape(value.shape if is_example else value, name)
        pairs = zip(declared[name], shape, strict=False)
        if len(shape) != len(declared[name]) or any(a not in (OPEN, b) for a, b in pairs):
            raise ShapeError(
                f"Input {name!r} is declared as {list(declared[name])}, so it cannot be "
                f"{format_shape(shape)}. Build the program for that shape."
            )
    return shapes


def _batch_axes(
    declared: dict[str, Shape], shapes: dict[str, Shape], stated: int | Mapping[str, int] | None
) -> dict[str, int]:
    """By default the first axis. Where some inputs leave theirs open, the others have no batch."""
    if stated is None:
        leading = [name for name, shape in declared.items() if shape[:1] == (OPEN,)]
        return dict.fromkeys(leading or (name for name in shapes if shapes[name]), 0)
    if isinstance(stated, Mapping):
        axes = dict(stated)
    else:
        lead, *others = shapes
        axes = {lead: stated}
        for name in (name for name in others if shapes[name]):
            axes[name] = stated if stated in range(len(shapes[name])) else 0
    if any(axis not in range(len(shapes.get(name, ()))) for name, axis in axes.items()):
        raise UsageError(f"The inputs have no axis {stated!r} to carry the batch.")
    return axes
