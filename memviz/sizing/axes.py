"""How far a graph can go along one axis: its batch, its length or its cards."""

from dataclasses import dataclass

from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.core.sharding import FSDP, NONE
from memviz.simulation.profile import simulate
from memviz.sizing.capacity import Capacity
from memviz.support.errors import ShapeError, UsageError, require_choice
from memviz.support.units import MOST_BYTES

BATCH, LENGTH, CARDS = AXES = ("batch", "length", "cards")
MOST_CARDS_TRIED = 1024


@dataclass(frozen=True)
class Axis:
    graph: Graph
    name: str = BATCH
    total_batch: int | None = None
    """Along the cards, it is divided among them."""

    def __post_init__(self) -> None:
        require_choice("axis", self.name, AXES)
        if self.name == LENGTH and self.graph.length is None:
            raise UsageError(f"{self.graph.name} has no length to grow: {self.graph.fixed_length}.")
        if self.name == CARDS:
            self.graph.resized(sharding=FSDP)

    @property
    def span(self) -> range:
        """From the value that takes least memory to the one that takes most."""
        graph = self.graph
        if self.name == CARDS:
            return range(min(self.total_batch or MOST_CARDS_TRIED, MOST_CARDS_TRIED), 0, -1)
        if self.name == LENGTH and graph.lengths:
            return range(graph.lengths.least, graph.lengths.most + 1)
        return range(graph.batch, graph.batch + 1) if graph.fixed_batch else range(1, MOST_BYTES)

    def at(self, value: int) -> Graph:
        """At 0, which stands for none that fits, it is the one that comes closest."""
        graph, value = self.graph, value or self.span[0]
        if self.name != CARDS:
            return graph.resized(length=value) if self.name == LENGTH else graph.resized(value)
        engine = FSDP if graph.sharding == NONE else graph.sharding
        engine = engine if value > 1 or graph.policy else NONE
        batch = self.total_batch and -(-self.total_batch // value)
        return graph.resized(batch, sharding=engine, cards=value)

    def rank(self, value: int) -> int:
        """Higher is better."""
        return self.span.index(value) + 1 if value else 0

    def furthest(self, plan: Plan, capacity: Capacity) -> int:
        """A value that fits while the next does not, or 0 if none does."""
        span = self.span

        def fits(rank: int) -> bool:
            if rank > len(span):
                return False
            try:
                sized = self.at(span[rank - 1])
            except ShapeError:
                if self.name == CARDS:
                    raise
                return span[rank - 1] < int(getattr(self.graph, self.name))  # too small to exist
            return capacity.verdict(simulate(sized, plan)).fits

        if self.name == CARDS:  # the few are tried first, as padding makes very many take more
            failing, fitting = len(span) + 1, len(span)
            while not fits(fitting):
                if fitting == 1:
                    return 0
                failing, fitting = fitting, max(2 * fitting - len(span) - 1, 1)
        else:
            fitting, failing = 0, 1
            while fits(failing):
                fitting, failing = failing, 2 * failing
        while failing - fitting > 1:
            middle = (fitting + failing) // 2
            fitting, failing = (middle, failing) if fits(middle) else (fitting, middle)
        return span[fitting - 1] if fitting else 0
