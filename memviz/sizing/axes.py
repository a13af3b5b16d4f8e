"""How far a graph can go along one axis: its batch, its length or its cards."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.core.sharding import FSDP, NONE
from memviz.simulation.profile import Profile
from memviz.sizing.capacity import Capacity
from memviz.sizing.verdicts import Verdict
from memviz.support.errors import DepartureWarning, ShapeError, UsageError, require_choice
from memviz.support.units import MOST_BYTES

BATCH, LENGTH, CARDS = AXES = ("batch", "length", "cards")
RESOLUTION = "resolution"
MOST_CARDS_TRIED = 1024
_FIRST_STRIDE = 16
"""As a part of the guess."""
_THINNING = 32
"""Shorter lengths are tried in strides of one more than the distance over this."""


@dataclass(frozen=True)
class Axis:
    graph: Graph
    name: str = BATCH
    total_batch: int | None = None
    """Along the cards, it is divided among them."""

    def __post_init__(self) -> None:
        require_choice("axis", self.name, (*AXES, RESOLUTION))
        graph = self.graph
        if self.name == LENGTH and graph.length is None:
            raise UsageError(f"{graph.name} has no length to grow: {graph.fixed_length}.")
        if self.name == CARDS:
            graph.at(sharding=FSDP)

    @property
    def own(self) -> int:
        """The graph's value."""
        return int(getattr(self.graph, self.name))

    @property
    def why_fixed(self) -> str:
        return {BATCH: self.graph.fixed_batch, LENGTH: self.graph.fixed_length}.get(self.name, "")

    @property
    def span(self) -> range:
        """From the value that takes least memory to the one that takes most."""
        graph = self.graph
        if self.name == CARDS:
            return range(min(self.total_batch or MOST_CARDS_TRIED, MOST_CARDS_TRIED), 0, -1)
        if self.name == LENGTH and graph.lengths:
            least, step = graph.lengths.least, graph.length_step
            return range(least + ((graph.length or 0) - least) % step, graph.lengths.most + 1, step)
        return range(1, MOST_BYTES)

    def at(self, value: int) -> Graph:
        """At 0, which stands for none that fits, it is the one that comes closest."""
        graph, value = self.graph, value or self.span[0]
        if self.name != CARDS:
            return graph.at(**{self.name: value})
        engine = FSDP if graph.sharding == NONE else graph.sharding
        engine = engine if value > 1 or graph.setup.policy else NONE
        batch = self.total_batch and -(-self.total_batch // value)
        return graph.at(batch=batch, sharding=engine, cards=value)

    def worded(self, value: int) -> str:
        if self.name == CARDS:
            return f"{value:,} card{'s' * (value > 1)}"
        return f"length {value:,}" if self.name == LENGTH else f"batch {value}"

    def rank(self, value: int) -> int:
        """Higher is better."""
        return self.span.index(value) + 1 if value else 0

    def fits(self, value: int, plan: Plan, capacity: Capacity, *, roughly: bool = False) -> bool:
        """`roughly` leaves out the allocator and the loop, which is quick and errs on the yes."""
        try:
            verdict = self.verdict(self.at(value), plan, capacity)
        except ShapeError:
            if self.name == CARDS:
                raise
            return value < self.own  # too small to exist, or too large
        return verdict.profile.total_bytes <= verdict.room if roughly else verdict.fits

    def furthest(self, plan: Plan, capacity: Capacity, known: int = 0) -> int:
        """A value that fits while the next does not, or 0 if none does. It may be near `known`."""
        span = self.span

        def fits(rank: int, *, roughly: bool = False) -> bool:
            return rank <= len(span) and self.fits(span[rank - 1], plan, capacity, roughly=roughly)

        # The fewest cards come first, since padding makes very many take more again.
        start = len(span) if self.name == CARDS else 1
        start = self.rank(known) or last_true(partial(fits, roughly=True), start, 1)
        stride = 1 if self.name == CARDS else max(start // _FIRST_STRIDE, 1)
        rank = start and last_true(fits, start, stride)
        return span[rank - 1] if rank else 0

    def before_any_failure(self, value: int, plan: Plan, capacity: Capacity) -> int:
        """From a length that fits, down to one below which none was found to fail.

        A shorter one can, where the allocator's segments happen to be cut up worse. Failures come
        in runs, which are longer the further down they lie, so the strides grow.
        """
        span, rank = self.span, self.rank(value)
        if self.name != LENGTH or self.graph.device != "cuda":
            return value
        trusted, worst_waste = rank, 0
        while (rank := rank - 1 - max(trusted - rank, 0) // _THINNING) > 0:
            verdict = self.verdict(self.at(span[rank - 1]), plan, capacity)
            if not verdict.fits:
                trusted = rank - 1
                continue
            used = verdict.iteration.allocated_bytes
            worst_waste = max(worst_waste, verdict.needed_bytes - used)
            if used + 2 * worst_waste <= verdict.room and trusted - rank >= _THINNING:
                break
        return span[trusted - 1] if trusted else 0

    @staticmethod
    def verdict(graph: Graph, plan: Plan, capacity: Capacity) -> Verdict:
        with warnings.catch_warnings(action="ignore", category=DepartureWarning):  # as at batch 1
            return capacity.verdict(Profile(graph, plan, graph.allocator, staged=False))


def last_true(holds: Callable[[int], bool], start: int, stride: int) -> int:
    """A number from 1 that holds while the next does not, or 0. Strides double from `start`."""
    if holds(start):
        low = start
        while holds(high := low + stride):
            low, stride = high, 2 * stride
    else:
        high = start
        while (low := max(high - stride, int(high > 1))) and not holds(low):
            high, stride = low, 2 * stride
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low
