"""Axes along which one graph does not grow, so that each size is a new trace."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.sizing.axes import BATCH, RESOLUTION, Axis, last_true
from memviz.sizing.capacity import Capacity
from memviz.sizing.traces import Traces
from memviz.support.errors import MemvizError, ShapeError
from memviz.support.progress import progress_bar
from memviz.support.units import Shape, format_shape

Planner = Callable[[Graph], Plan]

_MOST = 1 << 24
_SIDE_STEPS = (16, 32, 64, 128)
"""A model that halves its images and joins them again takes only multiples of one of these."""
_LENGTH_STEPS = 16
"""The graph's own length has no more of them than this."""


@dataclass(frozen=True, kw_only=True)
class Retraced(Axis):
    """The batch or the length of a model that loops over it. Each size needs its own plan."""

    traces: Traces

    @cached_property
    def step(self) -> int:
        """0 if it takes no other size."""
        return next((n for n in self._steps if not self._refusal(self.own + n, n)), 0)

    @property
    def why_fixed(self) -> str:
        first = self._steps[0]
        return "" if self.step else super().why_fixed or self._refusal(self.own + first, first)

    @property
    def span(self) -> range:
        return range(self.own % self.step or self.step, _MOST, self.step)

    def at(self, value: int) -> Graph:
        if not (refusal := self._refusal(value or self.span[0], self.step)):
            return self._graph(value or self.span[0], self.step)
        if value:
            raise ShapeError(refusal)
        return self._graph(self.own, self.step)

    def why_no_further(self, value: int) -> str:
        """If the next size has no graph."""
        return self._refusal(value + self.step, self.step)

    def furthest(self, plan: Plan, capacity: Capacity, known: int = 0) -> int:
        return self.furthest_under(lambda _: plan, capacity)

    def furthest_under(self, planner: Planner, capacity: Capacity) -> int:
        """From a guess that the graph's own size gives, so that few sizes are traced."""
        span, own = self.span, self.at(self.own)
        verdict = self.verdict(own, planner(own), capacity)
        grows = max(verdict.needed_bytes - own.resident_bytes, 1)
        share = max(verdict.room - own.resident_bytes, 0) / grows
        guess = (self.own * share ** (1 / self._dimensions) - span[0]) // span.step + 1

        def fits(rank: int) -> bool:
            bar.update()
            if rank > len(span) or self._refusal(span[rank - 1], self.step):
                return rank < self.rank(self.own)  # too small to exist, or too large
            graph = self.at(span[rank - 1])
            return self.verdict(graph, planner(graph), capacity).fits

        start = min(max(int(guess), 1), len(span))
        with progress_bar("Tracing other sizes", 0, "size") as bar:
            rank = last_true(fits, start, max(start // 16, 1))
        is_real = rank and not self._refusal(span[rank - 1], self.step)
        return span[rank - 1] if is_real else 0

    def before_any_failure(self, value: int, plan: Plan, capacity: Capacity) -> int:
        return value

    @property
    def _dimensions(self) -> int:
        """Feature maps grow with this power of the value."""
        return 1

    @property
    def _steps(self) -> tuple[int, ...]:
        return (1 if self.name == BATCH else 1 << (self.own // _LENGTH_STEPS).bit_length(),)

    def _options(self, value: int, step: int) -> dict[str, Any]:
        return {self.name: value}

    def _graph(self, value: int, step: int) -> Graph:
        return self.traces.at(**self._options(value, step))

    def _refusal(self, value: int, step: int) -> str:
        try:
            self._graph(value, step)
        except MemvizError as error:
            return f"at {self._worded(value, step)}, {str(error).rstrip('.')}"
        return ""

    def _worded(self, value: int, step: int) -> str:
        return Axis.worded(self, value)


@dataclass(frozen=True, kw_only=True)
class Resolution(Retraced):
    """Its value is the shortest side of an image or a volume. The others keep their proportions."""

    name: str = RESOLUTION
    sides: Shape

    @property
    def own(self) -> int:
        return min(self.sides)

    def worded(self, value: int) -> str:
        return f"resolution {self._worded(value, self.step)}"

    @property
    def _dimensions(self) -> int:
        return len(self.sides)

    @property
    def _steps(self) -> tuple[int, ...]:
        return _SIDE_STEPS

    def _options(self, value: int, step: int) -> dict[str, Any]:
        return {} if value == self.own else {"sides": self._scaled(value, step)}

    def _worded(self, value: int, step: int) -> str:
        return format_shape(self._scaled(value, step))

    def _scaled(self, value: int, step: int) -> Shape:
        more = (value - self.own) / self.own / step
        return tuple(side + round(side * more) * step for side in self.sides)
