"""All that one picture of lifetimes shows. The canvas and the figure both draw a Scene."""

from dataclasses import dataclass
from functools import cached_property

from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.core.step import remembered
from memviz.core.timeline import Timeline
from memviz.simulation.profile import Profile, simulate
from memviz.sizing.capacity import Capacity
from memviz.sizing.recorded import judged
from memviz.sizing.verdicts import IterationVerdict, Verdict
from memviz.support.errors import require_choice
from memviz.support.units import Size, format_size
from memviz.views import geometry
from memviz.views.subjects import Planned, Timed, profile_of, timeline_of

VIEWS = ("stack", "pool")
_HEADROOM = 1.1
_NEAR = 1.6
"""A card's line that lies further above the memory than this is only pointed to."""


@dataclass(frozen=True)
class Scene:
    timeline: Timeline
    view: str = "stack"
    plain: Timeline | None = None
    """The shape behind."""
    pinned: Timeline | None = None
    """A curve in front."""
    pinned_label: str = "pinned"
    room: int | None = None
    """What the capacity leaves for this timeline."""
    capacity: Capacity | None = None
    verdict: Verdict | None = None
    is_iteration: bool = False

    @property
    def room_label(self) -> str:
        if self.capacity is None or self.room is None:
            return ""
        return f"{self.capacity.label}: room for {format_size(max(self.room, 0))}"

    @property
    def fits(self) -> bool | None:
        """For the colour of the card's line."""
        if verdict := self.timeline.verdict:
            return verdict.fits
        return None if self.room is None else self.timeline.reserved_bytes <= self.room

    @cached_property
    def height(self) -> int:
        shown = self.timeline
        return geometry.pool_height(shown) if self.view == "pool" else shown.reserved_bytes

    def ceiling(self, *, fitted: bool = False) -> float:
        """The top of the picture. `fitted` is to the timeline alone."""
        others = () if fitted or self.view == "pool" else (self.plain, self.pinned)
        highest = max([self.height, 1, *(each.allocated_bytes for each in others if each)])
        is_near = self.room is not None and self.room < _NEAR * highest
        return _HEADROOM * max(highest, self.room or 0 if is_near else 0)


def scene_of(
    subject: Timed,
    *,
    view: str = "stack",
    capacity: Size | None = None,
    plain: bool = False,
    pinned: Timed | None = None,
    iteration: bool = False,
) -> Scene:
    """A PyTorch model is shown as its whole iteration where a card is to judge it."""
    require_choice("view", view, VIEWS)
    limit = None if capacity is None else Capacity.of(capacity)
    if not isinstance(subject, Planned):
        timeline = judged(timeline_of(subject), capacity)
        limit = Capacity.of(timeline.verdict.capacity) if timeline.verdict else limit
        room = limit.room(IterationVerdict) if limit else None
        front = None if pinned is None else timeline_of(pinned)
        return Scene(timeline, view, pinned=front, room=room, capacity=limit)

    profile = _as_assumed(profile_of(subject), limit)
    verdict = limit.verdict(profile) if limit else None
    is_whole = iteration or bool(verdict and verdict.is_of_iteration)

    def shown(each: Profile) -> Timeline:
        if not is_whole:
            return each.timeline
        return verdict.iteration if verdict and each is profile else each.iteration

    other, label = pinned, "pinned"
    if isinstance(pinned, Planned):
        pinned = profile_of(pinned)
        other = shown(_as_assumed(pinned, limit))
        label = ", ".join([label, *differences(pinned.graph, profile.graph)])
    return Scene(
        timeline=shown(profile),
        view=view,
        plain=shown(without_plan(profile.given)) if plain else None,
        pinned=None if other is None else timeline_of(other),
        pinned_label=label,
        room=verdict.room - profile.graph.resident_bytes * (not is_whole) if verdict else None,
        capacity=limit,
        verdict=verdict,
        is_iteration=is_whole,
    )


@remembered
def without_plan(graph: Graph) -> Profile:
    return simulate(graph, Plan())


def differences(graph: Graph, other: Graph) -> list[str]:
    """The sizes of `graph` that the other does not share."""
    return [each for each in graph.sizes_in_words if each not in other.sizes_in_words]


def _as_assumed(profile: Profile, limit: Capacity | None) -> Profile:
    graph = limit.graph_for(profile.given) if limit else profile.given
    if graph is profile.given:
        return profile
    return simulate(graph, profile.plan, allocator=profile.allocator)
