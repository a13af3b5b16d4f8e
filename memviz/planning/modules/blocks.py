"""The blocks that a plan may recompute, and the search among them for a budget."""

import sys
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.core.topology import Mask
from memviz.planning.modules.tree import ModuleTree
from memviz.simulation.clock import costs
from memviz.simulation.profile import simulate
from memviz.simulation.segments import Checkpoints
from memviz.structure.calls import Segment

STRATEGY = "modules"
_ALL, _MOST_STEPS, _DEEPER = sys.maxsize, 12, 3

Depths = Mapping[Segment, int]
"""For each block that is recomputed, how many of its costly operators run again too."""


def _steps_to(most: int) -> list[int]:
    return sorted({round(most * step / _MOST_STEPS) for step in range(_MOST_STEPS + 1)})


class Blocks:
    """A search takes a few even steps and then bisects, so it tries few plans at any depth."""

    def __init__(
        self, graph: Graph, tree: ModuleTree, segments: Sequence[Segment], always_kept: Mask
    ) -> None:
        self._graph, self._tree, self._always_kept = graph, tree, always_kept
        self.segments, self._is_exportable = segments, not any(map(tree.hazard, segments))
        self._tried: dict[tuple[tuple[Segment, int], ...], int] = {}

    @cached_property
    def keepable(self) -> dict[Segment, list[int]]:
        return {each: self._tree.keepable(each) for each in self.segments}

    @cached_property
    def costs(self) -> dict[Segment, float]:
        return {each: costs(self._graph)[self._tree.dropped(each)].sum() for each in self.segments}

    @property
    def whole(self) -> Plan:
        return self._plan(dict.fromkeys(self.segments, _ALL))

    @property
    def whole_peak(self) -> int:
        return self._peak(dict.fromkeys(self.segments, _ALL))

    @property
    def least(self) -> Plan:
        """Of the plans that have been tried, the one with the lowest peak."""
        return self._plan(dict(min(self._tried, key=self._tried.__getitem__)))

    def plan_keeping(self, segments: Iterable[Segment], kept: list[int]) -> Plan:
        graph, segments = self._graph, tuple(segments)
        plan = graph.plan_for(self._tree.mask(segments, kept), STRATEGY)
        keys = frozenset(graph.topology.keys[at] for at in kept)
        return replace(plan, segments=segments, kept=keys) if self._is_exportable else plan

    def selectively_within(self, limit: int) -> Iterator[Plan]:
        """All go deeper, step by step, and the last step is taken by as few as will do.

        A block costs time even if it keeps every product, so fewer and deeper ones may be quicker.
        """
        depths = _steps_to(max(map(len, self.keepable.values()), default=0))
        fitting = (n for n in depths if self._peak(dict.fromkeys(self.segments, n)) <= limit)
        if (least := next(fitting, None)) is None:
            return
        if at := depths.index(least):
            before = dict.fromkeys(self.segments, depths[at - 1])
            yield self._plan(self._fewest(before, self.segments, least, limit))
        for depth in depths[at:-1][:_DEEPER] or [least]:
            if self._peak(dict.fromkeys(self.segments, depth)) <= limit:
                yield self._plan(self._fewest({}, self.segments, depth, limit))

    def wholly_within(self, limit: int) -> Plan | None:
        """As few of the first blocks as will do. Then what can be is spared, costliest first."""
        firsts = (self.segments[:count] for count in _steps_to(len(self.segments)))
        fitting = (each for each in firsts if self._peak(dict.fromkeys(each, _ALL)) <= limit)
        if (enough := next(fitting, None)) is None:
            return None
        needed, alike = self._fewest({}, enough, _ALL, limit), defaultdict(list)
        for each in needed:
            alike[self.costs[each], self._tree.saved_by[each[0]]].append(each)
        for _, group in sorted(alike.items(), key=lambda each: each[0][0], reverse=True):
            others = {each: _ALL for each in needed if each not in group}
            needed = self._fewest(others, group, _ALL, limit)
        return self._plan({each: _ALL for each in self.segments if each in needed})

    def _fewest(self, given: Depths, blocks: Sequence[Segment], depth: int, limit: int) -> Depths:
        """`given`, and at that depth as few of the first blocks as fit. All of them do."""

        def first(count: int) -> Depths:
            return {**given, **dict.fromkeys(blocks[:count], depth)}

        counts = range(len(blocks))
        return first(bisect_left(counts, True, key=lambda each: self._peak(first(each)) <= limit))

    def _kept(self, depths: Depths) -> list[int]:
        kept = []
        for segment, depth in depths.items():
            free = [at for at in self.keepable[segment] if not self._always_kept[at]]
            kept += [at for at in self.keepable[segment] if at not in free[:depth]]
        return kept

    def _plan(self, depths: Depths) -> Plan:
        return self.plan_keeping(depths, self._kept(depths))

    def _peak(self, depths: Depths) -> int:
        if (key := tuple(depths.items())) in self._tried:
            return self._tried[key]
        if self._is_exportable:
            peak = self._checkpoints.peak_with(depths, self._kept(depths))
        else:
            peak = simulate(self._graph, self._plan(depths)).peak_bytes
        self._tried[key] = peak
        return peak

    @cached_property
    def _checkpoints(self) -> Checkpoints:
        return Checkpoints(self._graph, self.segments, kept=())
