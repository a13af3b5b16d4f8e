"""The side of an image or a volume as an axis to grow along. Each size is a new trace."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.simulation.profile import simulate
from memviz.sizing.axes import RESOLUTION, Axis
from memviz.sizing.capacity import Capacity
from memviz.support.errors import ModelError, ShapeError
from memviz.support.units import Shape, format_shape

_STEPS = (16, 32, 64, 128)
"""A model that halves its images and joins them again takes only multiples of one of these."""
_MOST = 1 << 16


@dataclass(frozen=True, kw_only=True)
class Resolution(Axis):
    """Its value is the shortest side. The others keep their proportions."""

    name: str = RESOLUTION
    sides: Shape
    trace_at: Callable[[Shape], Graph]
    _graphs: dict[Shape, Graph | str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._graphs[self.sides] = self.graph

    @property
    def own(self) -> int:
        return min(self.sides)

    @cached_property
    def step(self) -> int:
        """0 if it takes no other size."""
        grows = (
            n for n in _STEPS if isinstance(self._traced(self._scaled(self.own + n, n)), Graph)
        )
        return next(grows, 0)

    @property
    def why_fixed(self) -> str:
        return "" if self.step else str(self._traced(self._scaled(self.own + _STEPS[0], _STEPS[0])))

    @property
    def span(self) -> range:
        return range(self.own % self.step or self.step, _MOST, self.step)

    def at(self, value: int) -> Graph:
        if isinstance(graph := self._traced(self._scaled(value or self.span[0], self.step)), str):
            if not value:
                return self.graph
            raise ShapeError(graph)
        return graph

    def worded(self, value: int) -> str:
        return f"resolution {format_shape(self._scaled(value, self.step))}"

    def furthest(self, plan: Plan, capacity: Capacity, known: int = 0) -> int:
        """Feature maps grow with the area or the volume, which gives a close first guess."""
        verdict = capacity.verdict(profile := simulate(self.at(known or self.own), plan))
        grows = max(verdict.needed_bytes - profile.graph.resident_bytes, 1)
        share = max(verdict.room - profile.graph.resident_bytes, 0) / grows
        guess = (known or self.own) * share ** (1 / len(self.sides))
        return super().furthest(plan, capacity, min(self.span, key=lambda side: abs(side - guess)))

    def _scaled(self, value: int, step: int) -> Shape:
        more = (value - self.own) / self.own / step
        return tuple(side + round(side * more) * step for side in self.sides)

    def _traced(self, sides: Shape) -> Graph | str:
        if sides not in self._graphs:
            try:
                with warnings.catch_warnings(action="ignore"):  # the first trace has given them
                    self._graphs[sides] = self.trace_at(sides)
            except (ModelError, ShapeError) as error:
                self._graphs[sides] = f"at {format_shape(sides)}, {str(error).rstrip('.')}"
        return self._graphs[sides]
