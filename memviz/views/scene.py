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
from memviz.sizing.verdicts import IterationVerdict, Verdict, verdict_for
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
    resident: int = 0
    """What the card holds beside a timeline of the step alone."""
    noun: str = "live"
    """What the next two figures are."""
    plain_bytes: int = 0
    pinned_bytes: int = 0

    @property
    def room_label(self) -> str:
        if self.capacity is None or self.room is None:
            return ""
        whole = f"{self.capacity.label}: room for {format_size(max(self.room + self.resident, 0))}"
        return whole + f", less {format_size(self.resident)} resident" * bool(self.resident)

    @property
    def fits(self) -> bool | None:
        """For the colour of the card's line."""
        if verdict := self.timeline.verdict:
            return verdict.fits
        if self.verdict:
            return self.verdict.fits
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
        return Scene(
            timeline,
            _possible(view, timeline),
            pinned=front,
            pinned_bytes=front.allocated_bytes if front else 0,
            room=room,
            capacity=limit,
        )

    profile = _as_assumed(profile_of(subject), limit)
    verdict = verdict_on(profile, limit) if limit else None
    is_whole = verdict.is_of_iteration if verdict else view == "pool" and has_segments(profile)
    is_whole |= iteration

    def shown(each: Profile) -> tuple[Timeline, int]:
        """With the figure by which it is compared."""
        if not verdict:
            own = each.iteration if is_whole else each.timeline
            return own, own.reserved_bytes
        alike = _verdict(each, type(verdict), verdict.room)
        return alike.iteration if is_whole else each.timeline, alike.needed_bytes

    behind, plain_bytes = shown(without_plan(profile.given)) if plain else (None, 0)
    front, pinned_bytes, label = None, 0, "pinned"
    if isinstance(pinned, Planned):
        pinned = profile_of(pinned)
        front, pinned_bytes = shown(_as_assumed(pinned, limit))
        label = ", ".join([label, *differences(pinned.graph, profile.graph)])
    elif pinned is not None:
        pinned_bytes = (front := timeline_of(pinned)).reserved_bytes
    timeline, resident = shown(profile)[0], profile.graph.resident_bytes * (not is_whole)
    is_total = verdict and not verdict.is_of_iteration
    return Scene(
        timeline=timeline,
        view=_possible(view, timeline),
        plain=behind,
        pinned=front,
        pinned_label=label,
        room=verdict.room - resident if verdict else None,
        capacity=limit,
        verdict=verdict,
        is_iteration=is_whole,
        resident=resident,
        noun="in total" if is_total else "reserved" if is_whole else "peak",
        plain_bytes=plain_bytes,
        pinned_bytes=pinned_bytes,
    )


def has_segments(profile: Profile) -> bool:
    """Whether its whole iteration has a pool, which its step alone has not."""
    return profile.graph.device == "cuda" and profile.allocator == profile.graph.allocator


def verdict_on(profile: Profile, limit: Capacity) -> Verdict:
    """An allocator that is there for comparison has no cache, and is judged by its total."""
    own = verdict_for(profile.graph)
    kind = own if profile.allocator == profile.graph.allocator else Verdict
    return _verdict(profile, kind, limit.room(own))


def deciding_bytes(profile: Profile, capacity: Size | None) -> int:
    """What must fit in the capacity or, without one, the step's peak."""
    if capacity is None:
        return profile.peak_bytes
    return verdict_on(profile, Capacity.of(capacity)).needed_bytes


def _verdict(profile: Profile, kind: type[Verdict], room: int) -> Verdict:
    return _verdicts(profile).setdefault((kind, room), kind(profile, room))


@remembered
def _verdicts(_: Profile) -> dict[object, Verdict]:
    return {}


def _possible(view: str, timeline: Timeline) -> str:
    return view if view == "stack" or geometry.has_pool(timeline) else "stack"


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
