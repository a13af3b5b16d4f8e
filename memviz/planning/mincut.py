"""Which operators are worth keeping at a given price of recomputation, as a minimum cut.

A tensor is held through the turn from forward to backward if it is saved and its writer is kept,
if an operator that would hold it is kept, or if its writer is kept and a reader is recomputed.
Those bytes plus the price of all that is recomputed is a submodular energy, so a maximum flow finds
its exact minimum. This ignores what recomputation itself holds, which segments then limit.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csgraph, csr_array

from memviz.core.graph import Graph
from memviz.core.topology import Integers, Mask
from memviz.simulation.clock import costs

_RESOLUTION = 1 << 27
"""All tensors together count this many units: SciPy's capacities have 32 bits."""
_UNCUTTABLE = 1 << 29


class Choice(NamedTuple):
    recomputed: Mask
    held_bytes: Integers
    """For each forward operator, the bytes of its outputs that are held."""


class KeepingProblem:
    """Nodes are the forward operators, then their tensors. Kept ones end on the source's side."""

    def __init__(self, graph: Graph, allowed: Mask) -> None:
        topology, self._costs, self._allowed = graph.topology, costs(graph), allowed
        self._count = count = topology.forward_count
        saved: dict[int, list[int]] = {t: [] for each in topology.saved_for for t in each}
        readers: dict[int, list[int]] = {}
        for position, operator in enumerate(topology.forward):
            for tensor in topology.held_if_kept[position]:
                saved[tensor].append(position)
            for tensor in operator.reads:
                if topology.transient[tensor]:
                    readers.setdefault(tensor, []).append(position)
        tensors = list(saved | readers)
        self._writers = np.array([topology.producers[t] for t in tensors], dtype=np.int64)
        self._nbytes = graph.nbytes[tensors]
        self._saved = np.array([tensor in saved for tensor in tensors], dtype=np.bool_)
        self._unit = max(int(self._nbytes.sum()), 1) / _RESOLUTION
        self._source, self._sink = count + len(tensors), count + len(tensors) + 1

        edges: list[tuple[int, int, int]] = []
        units = np.ceil(self._nbytes / self._unit).astype(int).tolist()
        for node, (tensor, size) in enumerate(zip(tensors, units, strict=True), count):
            writer = topology.producers[tensor]
            if tensor in saved:
                edges += [(each, node, _UNCUTTABLE) for each in {writer, *saved[tensor]}]
                edges.append((node, self._sink, size))
            else:
                edges += [(node, each, _UNCUTTABLE) for each in set(readers[tensor])]
                edges.append((writer, node, size))
        self._edges = np.array(edges, dtype=np.int64).reshape(-1, 3)

    def solve(self, price: float) -> Choice:
        """`price` is in bytes for a whole forward pass."""
        wish = np.minimum(np.floor(self._costs * price / self._unit), _UNCUTTABLE).astype(np.int64)
        operators = np.arange(self._count)
        from_source = [np.full_like(operators, self._source), operators]
        wishes = np.column_stack([*from_source, np.where(self._allowed, wish, _UNCUTTABLE)])
        tails, heads, units = np.concatenate([self._edges, wishes]).astype(np.int32).T
        capacities = csr_array((units, (tails, heads)), shape=(self._sink + 1,) * 2)
        spare = capacities - csgraph.maximum_flow(capacities, self._source, self._sink).flow
        kept = np.zeros(self._sink + 1, dtype=np.bool_)
        kept[csgraph.breadth_first_order(spare > 0, self._source, return_predecessors=False)] = True

        on_source_side = kept[self._count : self._source]
        held = np.where(self._saved, on_source_side, kept[self._writers] & ~on_source_side)
        held_bytes = np.zeros(self._count, dtype=np.int64)
        np.add.at(held_bytes, self._writers[held], self._nbytes[held])
        return Choice(~kept[: self._count], held_bytes)
