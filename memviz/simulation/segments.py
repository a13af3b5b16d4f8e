"""The schedule of checkpoints around whole modules, as `torch.utils.checkpoint` runs them.

It differs from a replay. A segment runs again all at once, as far as the last tensor that it saves;
it makes a second copy of an output that it saves itself; and it holds its inputs, and a copy of
its buffers, until its backward pass ends. A selective policy keeps the results of some operators,
which the second run then takes up in their turn.
"""

import copy
from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import msgspec
import numpy as np

from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.core.step import remembered
from memviz.core.tensor_types import TensorType
from memviz.core.topology import NOBODY, Integers, ModuleCall, Role, Tensor, Topology
from memviz.simulation.allocation import Memory, allocate
from memviz.simulation.allocators import ALLOCATORS
from memviz.simulation.program import Indices, program
from memviz.simulation.schedule import Schedule
from memviz.structure.calls import Segment, calls_of
from memviz.support.units import UNLIMITED

_NodeRun = tuple[int, list[int]]
"""A node, and the slots that it reads or holds."""


class _Steps(NamedTuple):
    """Steps as columns, so that those of many calls are quick to merge."""

    places: Integers
    """The position of the operator that each runs as, or just before."""
    nodes: Indices
    slot_counts: Integers
    slots: Indices

    def changed_by(self, changes: list["_Steps"]) -> "_Steps":
        """With these steps instead of its own at their places."""
        places, nodes, counts, slots = map(np.concatenate, zip(self, *changes, strict=True))
        own = len(self.places)
        places[:own][np.isin(self.places, places[own:])] = NOBODY

        def in_order(at: Integers) -> Integers:
            return np.argsort(at, kind="stable")[np.count_nonzero(at == NOBODY) :]

        order, slot_order = in_order(places), in_order(np.repeat(places, counts))
        return _Steps(places[order], nodes[order], counts[order], slots[slot_order])


def _unpacking(topology: Topology, call: ModuleCall) -> list[int]:
    """The backward operators that need what the call has saved."""
    return sorted(
        position
        for owner in range(call.start, call.stop)
        for position in topology.backward_of[owner]
        for each in [topology.operators[position]]
        if any(topology.producers[t] < topology.forward_count for t in each.reads + each.holds)
    )


def second_run_end(topology: Topology, call: ModuleCall) -> int:
    """An operator saves its inputs before it runs, so the last one may not have to.

    A custom function, whose operators are pinned, saves them only after it has run.
    """
    backward = [topology.operators[position] for position in _unpacking(topology, call)]
    saved = [topology.producers[t] for each in backward for t in each.reads + each.holds]
    if not backward:
        return call.start
    end = max(each.gradient_of for each in backward)
    reason = topology.forward[end].pinned
    while reason and end < call.stop and topology.forward[end].pinned == reason:
        end += 1
    return max([end, *(at + 1 for at in saved if at < call.stop)])


def _outer_first(call: ModuleCall) -> tuple[int, int]:
    return call.start, -call.stop


@remembered
def _latest(_: Topology) -> dict[object, "Checkpoints"]:
    return {}


class Checkpoints:
    """Some segments of a graph. `graph` becomes the same with the copies that they hold."""

    def __init__(
        self, graph: Graph, segments: Iterable[Segment], kept: Container[str], *, bare: bool = False
    ) -> None:
        """Only exported code makes copies. PyTorch's `bare` checkpoints make none."""
        uncopied: dict[str, Any] = {"copied_inputs": (), "state_bytes": 0} if bare else {}
        self._calls = {
            segment: [
                msgspec.structs.replace(e, **uncopied) for e in calls_of(graph, segment) if e.length
            ]
            for segment in segments
        }
        self._kept = {at for at, key in enumerate(graph.topology.keys) if key in kept}
        self._copies: dict[ModuleCall, tuple[int, ...]] = {}
        self._state_types: list[TensorType] = []
        self.graph = self._with_copies(graph)
        self._plain = self._as_steps(
            (at, (at, [*each.reads, *each.holds])) for at, each in enumerate(graph.operators)
        )
        self._changes: dict[tuple[ModuleCall, frozenset[int]], _Steps] = {}

    @classmethod
    def of(cls, graph: Graph, plan: Plan) -> "Checkpoints":
        """A sweep asks for the same ones at many sizes, so the latest are remembered."""
        latest, key = _latest(graph.topology), (plan.segments, plan.kept, plan.is_bare)
        if (known := latest.get(key)) is None:
            latest.clear()
            known = latest[key] = cls(graph, plan.segments, plan.kept, bare=plan.is_bare)
        resized, types = copy.copy(known), (*graph.types, *known._state_types)
        resized.graph = replace(graph, topology=known.graph.topology, types=types)
        return resized

    def _with_copies(self, graph: Graph) -> Graph:
        """Each call's first operator makes them: of its state, then of its inputs."""
        operators, tensors, types = list(graph.operators), list(graph.tensors), self._state_types
        for call in sorted(chain(*self._calls.values()), key=_outer_first):
            copies = [("its state", len(graph.types) + len(types))]
            copies += [(tensors[each].name, tensors[each].type) for each in call.copied_inputs]
            types.append(TensorType((max(call.state_bytes, 1),), (0,), "uint8", "fixed"))
            made = self._copies[call] = tuple(range(len(tensors), len(tensors) + len(copies)))
            tensors += [Tensor(f"{call.path}: copy of {n}", Role.WORKSPACE, t) for n, t in copies]
            first = operators[call.start]
            operators[call.start] = msgspec.structs.replace(first, copies=first.copies + made)
        topology = replace(graph.topology, operators=tuple(operators), tensors=tuple(tensors))
        return replace(graph, topology=topology, types=(*graph.types, *types))

    def scheduled(self, empty: Schedule) -> tuple[Schedule, int]:
        """The schedule, and how many steps it has."""
        return self._scheduled(empty, self._calls, self._kept)

    def peak_with(self, segments: Iterable[Segment], kept: Iterable[int]) -> int:
        """The peak with only these of the segments, and these operators kept. It suits a search."""
        step, rules = program(self.graph), ALLOCATORS[self.graph.allocator]
        schedule, steps = self._scheduled(Schedule.empty(step), segments, set(kept))
        return allocate(step, schedule, steps, rules, Memory.empty(self.graph), UNLIMITED)[0]

    def _scheduled(
        self, empty: Schedule, segments: Iterable[Segment], kept: set[int]
    ) -> tuple[Schedule, int]:
        topology = self.graph.topology
        _, nodes, counts, inputs = self._plain.changed_by(list(self._changes_for(segments, kept)))
        starts = np.append(0, np.cumsum(counts)).astype(np.uint32)
        empty.twinned[:] = False
        empty.twinned[nodes[nodes >= len(topology.operators)] - len(topology.operators)] = True
        empty.recomputed[:-1] = empty.twinned
        read = np.append(inputs, program(self.graph).wiring.results)
        readers = np.bincount(read, minlength=len(empty.readers)).astype(np.uint32)
        filled = empty._replace(nodes=nodes, input_starts=starts, inputs=inputs, readers=readers)
        return filled, len(nodes)

    def _changes_for(self, segments: Iterable[Segment], kept: set[int]) -> Iterator[_Steps]:
        stop = 0
        for call in sorted((c for each in segments for c in self._calls[each]), key=_outer_first):
            if call.start >= stop:  # else it is inside another
                stop = call.stop
                key = call, frozenset(kept.intersection(range(call.start, stop)))
                if key not in self._changes:
                    self._changes[key] = self._as_steps(self._backward_steps(*key))
                yield self._changes[key]

    def _as_steps(self, placed: Iterable[tuple[int, _NodeRun]]) -> _Steps:
        is_transient = self.graph.topology.transient
        places, nodes, counts, slots = [], [], [], []
        for place, (node, read) in placed:
            transient = [each for each in read if is_transient[each % len(is_transient)]]
            places.append(place)
            nodes.append(node)
            counts.append(len(transient))
            slots += transient
        signed, unsigned = partial(np.array, dtype=np.int64), partial(np.array, dtype=np.uint32)
        return _Steps(signed(places), unsigned(nodes), signed(counts), unsigned(slots))

    def _backward_steps(
        self, call: ModuleCall, kept: Container[int]
    ) -> Iterator[tuple[int, _NodeRun]]:
        """The second run, and the backward operators that need what the call has saved."""
        topology = self.graph.topology
        unpacking = _unpacking(topology, call)
        for position in unpacking:
            if position == unpacking[0]:
                yield from ((position, each) for each in self._second_run(call, kept))
            operator = topology.operators[position]
            slots = self._second_slots(call, kept, operator.reads + operator.holds)
            if position == unpacking[-1]:
                slots += self._held(call)
            yield position, (position, slots)

    def _second_slots(
        self, call: ModuleCall, kept: Container[int], tensors: Iterable[int]
    ) -> list[int]:
        topology = self.graph.topology
        return [
            each + len(topology.tensors) * (call.start <= at < call.stop and at not in kept)
            for each in tensors
            for at in [topology.producers[each]]
        ]

    def _second_run(self, call: ModuleCall, kept: Container[int]) -> list[_NodeRun]:
        topology, runs = self.graph.topology, list[_NodeRun]()
        forward, stop = topology.forward, second_run_end(topology, call)

        def own(operators: Iterable[int], before: int) -> list[int]:
            used = (t for at in operators for t in forward[at].reads + forward[at].holds)
            return [t for t in used if call.start <= topology.producers[t] < before]

        for position in range(call.start, stop):
            tensors = [*forward[position].reads, *own([position], position + 1)]
            if position in kept:
                tensors += forward[position].outputs
            else:
                runs.append((position + len(topology.operators), []))
            if position == stop - 1:  # the module's variables last until it is cut short
                tensors += own(range(stop, call.stop), stop)
            for _, slots in runs[-1:]:
                slots += self._second_slots(call, kept, dict.fromkeys(tensors))
        if runs and call.start not in kept:  # and so does the copy of its state
            runs[-1][1].append(self._copies[call][0] + len(topology.tensors))
        return runs

    def _held(self, call: ModuleCall) -> list[int]:
        topology = self.graph.topology
        read = (t for each in topology.forward[call.start : call.stop] for t in each.reads)
        given = (t for t in (*call.inputs, *read) if NOBODY < topology.producers[t] < call.start)
        return [*dict.fromkeys(given), *self._copies[call]]
