"""A graph as flat arrays, for the compiled loops.

Only transient tensors appear. A list of lists is one array of items and one of starts: node `n`
reads `reads[read_starts[n]:read_starts[n + 1]]`.
"""

from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memviz.core.graph import Graph
from memviz.core.step import remembered
from memviz.core.topology import NOBODY, Integers, Mask, Topology

Indices = NDArray[np.uint32]
"""Unsigned, so that compiled code need not allow for negative indices."""

ALWAYS = -1


class Wiring(NamedTuple):
    """What the schedule needs. It is the same at every batch size."""

    forward_count: int
    tensor_count: int
    event_operators: Indices
    event_conditions: NDArray[np.int32]
    """The order of the step under every plan. An event that is `ALWAYS` runs its operator. Any
    other calls for that operator's twin, if the operator named here is recomputed."""
    owners: Indices
    """The forward operator that each backward one serves; `forward_count` for none."""
    first_replaying: int
    """Operators from this one on read twins, whether or not their owner is recomputed."""
    parent_starts: Indices
    parents: Indices
    read_starts: Indices
    reads: Indices
    """By node. What an operator merely holds counts as read; its twin reads its copies instead."""
    producers: Indices
    """The forward operator that writes each tensor; `forward_count` for none, and for a copy."""
    results: Indices


class Sizes(NamedTuple):
    """What the allocation needs."""

    write_starts: Indices
    writes: Indices
    """Each operator's outputs, in the order in which they are given memory: largest first."""
    reuse_starts: Indices
    reuse_sources: Indices
    reuse_targets: Indices
    reuse_is_view: Mask
    nbytes: Integers
    is_copy: Mask
    """Such a tensor is made only if something reads it."""


class Program(NamedTuple):
    wiring: Wiring
    sizes: Sizes


@remembered
def program(graph: Graph) -> Program:
    return Program(_wiring(graph.topology), _sizes(graph))


def flatten(lists: Sequence[Sequence[int]]) -> tuple[Indices, Indices]:
    starts = np.cumsum([0, *map(len, lists)]).astype(np.uint32)
    return starts, np.fromiter(chain.from_iterable(lists), np.uint32)


@remembered
def _wiring(topology: Topology) -> Wiring:
    forward_count, transient = topology.forward_count, topology.transient
    parents = [_parents(topology, position) for position in range(len(topology.operators))]
    replays = topology.recomputation == "replay"
    events = np.array(list(_replays(topology) if replays else _mirrors(topology, parents))).T
    reads = [each.reads + each.holds for each in topology.operators]
    reads += [each.reads + each.copies for each in topology.forward]

    def forward_only(positions: Sequence[int]) -> Indices:
        array = np.array(positions)
        return np.where(array == NOBODY, forward_count, array.clip(max=forward_count)).astype("u4")

    parent_starts, all_parents = flatten(parents[:forward_count])
    read_starts, all_reads = flatten([[t for t in each if transient[t]] for each in reads])
    return Wiring(
        forward_count=forward_count,
        tensor_count=len(topology.tensors),
        event_operators=events[0].astype(np.uint32),
        event_conditions=events[1].astype(np.int32),
        owners=forward_only([operator.gradient_of for operator in topology.operators]),
        first_replaying=forward_count if replays else len(topology.operators),
        parent_starts=parent_starts,
        parents=all_parents,
        read_starts=read_starts,
        reads=all_reads,
        producers=forward_only(np.where(_is_copy(topology), NOBODY, topology.producers).tolist()),
        results=np.array([each for each in topology.results if transient[each]], dtype=np.uint32),
    )


@remembered
def _is_copy(topology: Topology) -> Mask:
    is_copy = np.zeros(len(topology.tensors), dtype=np.bool_)
    is_copy[[tensor for operator in topology.forward for tensor in operator.copies]] = True
    return is_copy


def _parents(topology: Topology, position: int) -> list[int]:
    operator, producers = topology.operators[position], topology.producers
    feeding = [producers[tensor] for tensor in operator.inputs if producers[tensor] != NOBODY]
    return list(dict.fromkeys([*feeding, *operator.after]))


def _replays(topology: Topology) -> Iterator[tuple[int, int]]:
    """Operators in their own order. A backward one first calls for the twins that it reads."""
    for position, operator in enumerate(topology.operators):
        if position >= topology.forward_count:
            called_for = dict.fromkeys(operator.unpacks + operator.reads + operator.holds)
            writers = (topology.producers[tensor] for tensor in called_for)
            yield from ((each, each) for each in writers if 0 <= each < topology.forward_count)
        yield position, ALWAYS


def _mirrors(topology: Topology, parents: list[list[int]]) -> Iterator[tuple[int, int]]:
    """Walk depth first from the results, noting where a twin would be called for.

    Twins depend on no backward operator, so no plan changes the order of anything but twins.
    """
    visited = [False] * len(parents)
    roots = [*range(topology.forward_count), *(topology.producers[t] for t in topology.results)]
    path = [(NOBODY, iter([root for root in roots if root != NOBODY]))]
    while path:
        position, unexplored = path[-1]
        owner = NOBODY if position == NOBODY else topology.operators[position].gradient_of
        for parent in unexplored:
            if not visited[parent]:
                visited[parent] = True
                path.append((parent, iter(parents[parent])))
                break
            if owner != NOBODY and parent < topology.forward_count:
                yield parent, owner
        else:
            path.pop()
            if position != NOBODY:
                yield position, ALWAYS


@remembered
def _writes(topology: Topology) -> tuple[Indices, Indices]:
    transient = topology.transient
    return flatten([[t for t in each.writes if transient[t]] for each in topology.operators])


@remembered
def _possible_reuses(topology: Topology) -> Integers:
    """Rows of operator, source tensor, target tensor and whether it is a view."""
    rows = [
        (position, operator.inputs[reuse.input], operator.outputs[reuse.output], reuse.view)
        for position, operator in enumerate(topology.operators)
        for reuse in operator.reuses
    ]
    table = np.array(rows, dtype=np.int64).reshape(-1, 4)
    return np.asarray(table[np.array(topology.transient)[table[:, 1:3]].all(axis=1)])


def _sizes(graph: Graph) -> Sizes:
    elements, nbytes = graph.elements, graph.nbytes
    write_starts, writes = _writes(graph.topology)
    writers = np.repeat(np.arange(len(graph.operators)), np.diff(write_starts))
    largest_first = np.lexsort((-np.arange(len(writes)), -elements[writes], writers))

    reuses = _possible_reuses(graph.topology)
    sources, targets = reuses[:, 1], reuses[:, 2]
    reuses = reuses[(elements[sources] == elements[targets]) & (nbytes[sources] == nbytes[targets])]
    operators, sources, targets, is_view = reuses.T
    dtypes = np.array([kind.dtype for kind in graph.types])[graph.topology.tensor_types]
    return Sizes(
        write_starts=write_starts,
        writes=writes[largest_first],
        reuse_starts=np.searchsorted(operators, np.arange(len(write_starts))).astype(np.uint32),
        reuse_sources=sources.astype(np.uint32),
        reuse_targets=targets.astype(np.uint32),
        reuse_is_view=is_view.astype(np.bool_) & (dtypes[sources] == dtypes[targets]),
        nbytes=nbytes,
        is_copy=_is_copy(graph.topology),
    )
