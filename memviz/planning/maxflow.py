"""A minimum cut, by Dinic's maximum flow."""

from typing import NamedTuple

import numpy as np

from memviz.core.compiled import compiled, inlined
from memviz.core.topology import Integers, Mask

_UNREACHED = -1


class _Network(NamedTuple):
    """Edge `n ^ 1` is the way back along edge `n`."""

    heads: Integers
    spare: Integers
    starts: Integers
    leaving: Integers
    """The edges that leave node `n` are `leaving[starts[n]:starts[n + 1]]`."""
    levels: Integers
    cursors: Integers
    trail: Integers
    """The queue of the breadth-first search, and then the edges of the path being tried."""


def source_side(edges: Integers, source: int, sink: int) -> Mask:
    """The fewest nodes on the source's side of a minimum cut, from rows of tail, head, capacity."""
    nodes = max(source, sink) + 1
    tails, heads = edges[:, :2].ravel(), edges[:, 1::-1].ravel()
    spare = np.column_stack([edges[:, 2], np.zeros_like(edges[:, 2])]).ravel()
    leaving = np.argsort(tails, kind="stable")
    starts = np.searchsorted(tails[leaving], np.arange(nodes + 1))
    network = _Network(heads, spare, starts, leaving, *np.empty((3, nodes), np.int64))
    _saturate(network, source, sink)
    return np.asarray(network.levels != _UNREACHED)


@compiled
def _saturate(network: _Network, source: int, sink: int) -> None:
    while _find_levels(network, source, sink):
        node, depth = source, 0
        while node != source or network.cursors[node] < network.starts[node + 1]:
            if node == sink:
                _augment(network, depth)
                node, depth = source, 0
            elif network.cursors[node] == network.starts[node + 1]:  # a dead end
                depth -= 1
                node = network.heads[network.trail[depth] ^ 1]
                network.cursors[node] += 1
            else:
                edge = network.leaving[network.cursors[node]]
                head = network.heads[edge]
                if network.spare[edge] and network.levels[head] == network.levels[node] + 1:
                    network.trail[depth] = edge
                    node, depth = head, depth + 1
                else:
                    network.cursors[node] += 1


@inlined
def _find_levels(network: _Network, source: int, sink: int) -> bool:
    """Each node's distance from the source over edges with room. True if the sink is reached."""
    for node in range(len(network.levels)):
        network.levels[node], network.cursors[node] = _UNREACHED, network.starts[node]
    network.levels[source], network.trail[0] = 0, source
    visited, queued = 0, 1
    while visited < queued:
        node = network.trail[visited]
        visited += 1
        for edge in network.leaving[network.starts[node] : network.starts[node + 1]]:
            head = network.heads[edge]
            if network.spare[edge] and network.levels[head] == _UNREACHED:
                network.levels[head], network.trail[queued] = network.levels[node] + 1, head
                queued += 1
    return bool(network.levels[sink] != _UNREACHED)


@inlined
def _augment(network: _Network, depth: int) -> None:
    amount = network.spare[network.trail[0]]
    for edge in network.trail[:depth]:
        amount = min(amount, network.spare[edge])
    for edge in network.trail[:depth]:
        network.spare[edge] -= amount
        network.spare[edge ^ 1] += amount
