"""The calls of a PyTorch graph's modules."""

from collections import defaultdict
from itertools import groupby

import msgspec

from memviz.core.graph import Graph
from memviz.core.step import remembered
from memviz.core.topology import ModuleCall, Topology

Segment = tuple[str, ...]
"""The path of a module, or of several that follow each other in a Sequential."""
_RANDOM_STATE_BYTES = 5056
"""Of PyTorch's generator for the CPU. Each checkpoint copies it once."""


@remembered
def module_calls(topology: Topology) -> tuple[ModuleCall, ...]:
    """A graph of format 1 has none, so they are told from its keys, as far as they can be."""
    if topology.calls:
        return topology.calls
    owners = [key.rpartition(":")[0].split(".") for key in topology.keys]
    calls = []
    for depth in range(1, max(map(len, owners)) + 1):
        ancestors = [each[:depth] for each in owners]
        for parts, run in groupby(range(len(owners)), ancestors.__getitem__):
            positions = list(run)
            below = [owners[at][depth:] for at in positions]
            may_be_a_list = all(each and each[0].isdigit() for each in below)
            if len(parts) == depth and parts[0] and (parts[-1].isdigit() or not may_be_a_list):
                span = positions[0], positions[-1] + 1
                calls.append(ModuleCall(".".join(parts), *span, in_sequence=parts[-1].isdigit()))
    return tuple(sorted(calls, key=lambda call: call.start))


@remembered
def _calls_by_path(topology: Topology) -> dict[str, list[ModuleCall]]:
    by_path = defaultdict(list)
    for call in module_calls(topology):
        by_path[call.path].append(call)
    return dict(by_path)


def calls_of(graph: Graph, segment: Segment) -> list[ModuleCall]:
    """Each time that the segment runs, as one call."""
    by_path = _calls_by_path(graph.topology)
    calls = by_path.get(segment[0], []) if segment else []
    for path in segment[1:]:
        following = {each.start: each for each in by_path.get(path, [])}
        calls = [
            _joined(graph, call, following[call.stop]) for call in calls if call.stop in following
        ]
    return calls


def _joined(graph: Graph, first: ModuleCall, second: ModuleCall) -> ModuleCall:
    counted_twice = min(second.state_bytes, _RANDOM_STATE_BYTES) if graph.device == "cpu" else 0
    return msgspec.structs.replace(
        first,
        stop=second.stop,
        state_bytes=first.state_bytes + second.state_bytes - counted_twice,
        hazard=first.hazard or second.hazard,
    )
