"""All that an explorer shows. The screen, the figure, the plan, the page and the code follow it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from memviz.core.plan import Plan
from memviz.support.units import Size
from memviz.views.scene import Scene


class Look(NamedTuple):
    """How a scene is looked at. The window is in shares of the whole, and so outlasts a change."""

    view: str = "stack"
    fitted: bool = False
    left: float = 0
    right: float = 1
    bottom: float = 0
    top: float = 1

    def ranges(self, scene: Scene) -> dict[str, Any]:
        """As `plot.timeline` takes them."""
        count, ceiling, ranges = len(scene.timeline.steps), scene.ceiling(fitted=self.fitted), {}
        if self.right - self.left < 1:
            first = min(round(self.left * count), count - 1)
            ranges["steps"] = first, max(round(self.right * count), first + 1)
        if self.top - self.bottom < 1 or ceiling < scene.ceiling():
            ranges["memory"] = int(self.bottom * ceiling), int(self.top * ceiling) + 1
        return ranges


SIZES = ("batch", "length", "dtype", "sharding", "cards")
"""Those that have a control."""
VARIANTS = ("lora", "quantize")
"""Those that make another model of it."""

Changes = frozenset[tuple[str, Any]]
"""To the graph as it was given, by the names that `Graph.at` takes."""


def changed(changes: Changes, **more: Any) -> Changes:
    return frozenset((dict(changes) | more).items())


class Point(NamedTuple):
    """A plan's place on the curve of some sizes and a card."""

    among: tuple[Changes, Size | None]
    row: int
    slowdown: float
    is_least: bool


@dataclass(frozen=True)
class State:
    """A slider's plan is made on the graph as it was given, and a budget's at the sizes shown."""

    changes: Changes = frozenset()
    plan: Plan = field(default_factory=Plan)
    recipe: tuple[str, ...] = ()
    """The lines of Python that make the plan."""
    given: Plan | None = None
    """The plan from outside that the recipe starts from, if it does."""
    strategy: str = ""
    segments: Mapping[str, int | None] = field(default_factory=dict)
    """For each stage, its slider's stop, or None if the plan is at none."""
    parts: tuple[str, ...] = ()
    threshold: int = 0
    """A position in `thresholds`, under the sublinear strategy."""
    point: Point | None = None
    capacity: Size | None = None
    look: Look = field(default_factory=Look)
    pinned: "State | None" = field(default=None, repr=False)

    @property
    def question(self) -> tuple[Changes, Size | None]:
        """All that the best plans depend on."""
        return self.changes, self.capacity
