"""The modules of a graph, and what a checkpoint around each would recompute or could keep."""

import math
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from functools import cached_property
from itertools import accumulate

import numpy as np

from memviz.core.graph import Graph
from memviz.core.kinds import KEEPABLE
from memviz.core.plan import Plan
from memviz.core.topology import Mask, ModuleCall
from memviz.simulation.clock import costs
from memviz.simulation.segments import second_run_end
from memviz.structure.calls import Segment, calls_of, module_calls
from memviz.support.errors import PlanError, UsageError
from memviz.support.patterns import Patterns, select

_GRADES = 4
"""Within a factor of two in time for each byte. Of one grade, the largest result goes first."""


def _is_numbered(path: str) -> bool:
    return path.rpartition(".")[2].isdigit()


def _next_in_list(path: str) -> str:
    parent, dot, number = path.rpartition(".")
    return f"{parent}{dot}{int(number) + 1}" if number.isdigit() else ""


def ancestors(path: str) -> list[str]:
    parts = path.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts))]


def outermost(paths: list[str]) -> list[str]:
    among = set(paths)
    return [path for path in paths if among.isdisjoint(ancestors(path))]


class ModuleTree:
    def __init__(self, graph: Graph) -> None:
        if graph.framework != "torch":
            raise UsageError(f"Only PyTorch graphs have modules, and {graph.name} is not one.")
        self._graph, self._topology = graph, graph.topology
        self._calls = module_calls(topology := graph.topology)
        self.called = list(dict.fromkeys(call.path for call in self._calls))
        backward = topology.operators[topology.forward_count :]
        self._saved = {tensor for each in backward for tensor in each.reads + each.holds}
        self._last_readers = {tensor: reader for _, tensor, reader in topology.links.tolist()}
        self._overwriters = {
            operator.inputs[reuse.input]: position
            for position, operator in enumerate(topology.forward)
            for reuse in operator.reuses
        }

    @cached_property
    def saved_by(self) -> dict[str, int]:
        """For each module that is called, the most bytes that one call makes for backward."""
        before = self._saved_before
        return {
            path: max(before[e.stop] - before[e.start] for e in calls_of(self._graph, (path,)))
            for path in self.called
        }

    @property
    def saved_bytes(self) -> int:
        return self._saved_before[-1]

    @cached_property
    def _saved_before(self) -> list[int]:
        nbytes, forward = self._graph.nbytes.tolist(), self._topology.forward
        made = (sum(nbytes[t] for t in each.outputs if t in self._saved) for each in forward)
        return list(accumulate(made, initial=0))

    def matching(self, patterns: Patterns) -> tuple[Segment, ...]:
        """The outermost that have something to drop; without patterns, of the numbered ones.

        A list stands for its items.
        """
        paths = list(dict.fromkeys(e for path in self.called for e in (*ancestors(path), path)))
        chosen = {paths[at] for at in select([(path,) for path in paths], patterns, "module")}
        chosen = chosen or set(filter(_is_numbered, paths))
        inside = [path for path in self.called if not chosen.isdisjoint((*ancestors(path), path))]
        return tuple((path,) for path in outermost(inside) if self.drops_something((path,)))

    def drops_something(self, segment: Segment) -> bool:
        return any(map(self._dropped, calls_of(self._graph, segment)))

    def follows(self, first: str, second: str) -> bool:
        """Whether a Sequential always runs one straight after the other, and both may run twice."""
        own, following = calls_of(self._graph, (first,)), calls_of(self._graph, (second,))
        return (
            second == _next_in_list(first)
            and [each.stop for each in own] == [each.start for each in following]
            and all(each.in_sequence and not each.hazard for each in own + following)
        )

    def hands_on(self, first: Segment, second: Segment) -> bool:
        """Whether each runs once, and the second alone takes up what the first gives."""
        match calls_of(self._graph, first), calls_of(self._graph, second):
            case [own], [following] if own.stop == following.start and len(following.inputs) == 1:
                made = [t for e in self._topology.forward[own.start : own.stop] for t in e.outputs]
                is_alone = all(self._last_readers.get(t, 0) < following.stop for t in made)
                takers = self._topology.forward[following.start : following.stop]
                return is_alone and any(t in made for each in takers for t in each.inputs)
        return False

    def stem_of(self, block: Segment) -> Segment:
        """The modules that lead up to it, one after the other."""
        start = calls_of(self._graph, block)[0].start
        before = outermost(
            [each.path for each in self._calls if each.length and each.stop <= start]
        )
        stem: Segment = ()
        while before and self.hands_on((before[-1],), stem[:1] or block):
            stem = (before.pop(), *stem)
        return stem

    def hazard(self, segment: Segment) -> str:
        for call in calls_of(self._graph, segment):
            operators = self._topology.operators[call.start : call.stop]
            read = {*call.inputs, *(tensor for each in operators for tensor in each.reads)}
            given = (each for each in read if self._topology.producers[each] < call.start)
            if any(self._overwriters.get(tensor, -1) >= call.start for tensor in given):
                return "has an input that is overwritten in place"
            if call.hazard:
                return call.hazard
        return ""

    def require_safe(self, segment: Segment) -> None:
        if hazard := self.hazard(segment):
            raise PlanError(
                f"A checkpoint cannot run {segment[0]} twice: it {hazard}. Give `module_plan` "
                "other modules, or train with `apply`, which needs no checkpoint."
            )

    def dropped(self, segment: Segment) -> list[int]:
        """The operators that it runs again, if it keeps nothing."""
        return [at for call in calls_of(self._graph, segment) for at in self._replayed(call)]

    def mask(self, segments: Iterable[Segment], kept: Iterable[int] = ()) -> Mask:
        allowed = self._graph.recomputable.copy()
        allowed[list(kept)] = False
        mask = np.zeros(self._topology.forward_count, dtype=np.bool_)
        for segment in segments:
            for call in calls_of(self._graph, segment):
                mask[self._dropped(call, allowed)] = True
        return mask

    def keepable(self, segment: Segment) -> list[int]:
        """The operators whose results a selective policy may keep, the least worth it first."""
        graph, operators = self._graph, self._topology.operators
        if len(calls := calls_of(graph, segment)) != 1:  # one policy would serve every call
            return []
        found = [
            at
            for at in range(calls[0].start, second_run_end(self._topology, calls[0]))
            if (each := operators[at]).kind in KEEPABLE
            and not (each.pinned or each.caveat or each.draws or each.reuses)
            and self._overwriters.keys().isdisjoint(each.outputs)
        ]
        nbytes = {at: int(graph.nbytes[list(operators[at].outputs)].sum()) for at in found}
        worth = {at: round(_GRADES * math.log2(costs(graph)[at] / nbytes[at])) for at in found}
        return sorted(found, key=lambda at: (worth[at], -nbytes[at]))

    def policies(self, plan: Plan) -> dict[str, tuple[str, ...]]:
        """By segment, what it keeps as the exported code names it: by kind, and counted within."""
        return {each[0]: self._policy(each, plan.kept) for each in plan.segments}

    def _policy(self, segment: Segment, kept: Container[str]) -> tuple[str, ...]:
        seen: Counter[str] = Counter()
        names = []
        for call in calls_of(self._graph, segment)[:1]:
            for operator in self._topology.operators[call.start : call.stop]:
                names += [f"{operator.kind}#{seen[operator.kind]}"] * (operator.key in kept)
                seen[operator.kind] += 1
        return tuple(names)

    def segments(self, rerun: Mask) -> tuple[Segment, ...] | None:
        """The smallest modules, or runs of them, that are what runs again, if there are such."""
        chosen: dict[Segment, ModuleCall] = {}
        for segment, call in sorted(self._candidates(rerun), key=lambda each: each[1].length):
            inside = [at for at in range(call.start, call.stop) if rerun[at]]
            if inside == self._replayed(call) and not self.mask(chosen)[inside].all():
                chosen = {
                    other: each
                    for other, each in chosen.items()
                    if each.stop <= call.start or call.stop <= each.start
                } | {segment: call}
        if len(astray := np.flatnonzero(self.mask(chosen) != rerun)):
            for call in self._calls:
                if call.hazard and call.start <= astray[0] < call.stop and _is_numbered(call.path):
                    self.require_safe((call.path,))
            return None
        return tuple(sorted(chosen, key=lambda segment: chosen[segment].start))

    def _candidates(self, rerun: Mask) -> Iterator[tuple[Segment, ModuleCall]]:
        in_sequence = {call.path for call in self._calls if call.in_sequence}
        for first in (each for each in self._calls if rerun[each.start : each.stop].any()):
            segment: Segment = (first.path,)
            while calls := [c for c in calls_of(self._graph, segment) if c.start == first.start]:
                yield segment, calls[0]
                following = _next_in_list(segment[-1])
                if not {first.path, following} <= in_sequence:
                    break
                segment = (*segment, following)

    def _replayed(self, call: ModuleCall) -> list[int]:
        """What `apply` runs again, if the call keeps only its inputs and outputs."""
        return self._dropped(call, self._graph.recomputable)

    def _dropped(self, call: ModuleCall, allowed: Mask | None = None) -> list[int]:
        needed, dropped = set[int](), []
        for at in reversed(range(call.start, call.stop)):
            operator = self._topology.operators[at]
            leaves = any(self._last_readers.get(t, at) >= call.stop for t in operator.outputs)
            is_needed = any(t in needed or t in self._saved for t in operator.outputs)
            if is_needed and not leaves and (allowed is None or allowed[at]):
                dropped.append(at)
                needed.update(operator.reads)
        return dropped[::-1]
