"""The ways to divide a model into blocks, whatever its modules are called."""

from collections.abc import Iterator

from memviz.core.graph import Graph
from memviz.core.kinds import COSTLY
from memviz.core.sharding import FSDP
from memviz.planning.modules.tree import ModuleTree, ancestors, outermost
from memviz.structure.calls import Segment, calls_of
from memviz.structure.repeats import repeats

_SHARES = [0.75**step for step in range(1, 15)]
"""The most that a block may save, of all that the step saves: from three quarters to a fiftieth."""


def divisions(graph: Graph, tree: ModuleTree) -> Iterator[tuple[Segment, ...]]:
    """From coarse to fine. Each has the largest modules, or runs of them, that are small enough."""
    fixed = _fixed_blocks(graph)
    holders = {each for path in fixed for each in ancestors(path)}
    paths = [path for path in tree.called if fixed.isdisjoint(ancestors(path))]
    divisible = {each for path in paths for each in ancestors(path)}
    paths = [e for e in paths if not (e in holders or (e in divisible and tree.hazard((e,))))]

    def division(most: float) -> tuple[Segment, ...]:
        small = [path for path in paths if path not in divisible or tree.saved_by[path] <= most]
        return _joined(tree, outermost(small), most, fixed)

    for runs in dict.fromkeys(division(share * tree.saved_bytes) for share in _SHARES):
        yield tuple(each for each in runs if tree.drops_something(each) and not tree.hazard(each))


def _fixed_blocks(graph: Graph) -> set[str]:
    """Never divided or joined: the repeated blocks of several layers, or those that FSDP shards."""
    if graph.sharding == FSDP:
        return set(graph.blocks)
    is_costly = [each.kind in COSTLY for each in graph.topology.forward]
    calls = (call for each in repeats(graph) for call in calls_of(graph, (each.path,)))
    return {call.path for call in calls if sum(is_costly[call.start : call.stop]) > 1}


def _joined(
    tree: ModuleTree, paths: list[str], most: float, fixed: set[str]
) -> tuple[Segment, ...]:
    """Neighbours in a Sequential share a checkpoint. One that works in place cannot begin one."""
    runs: list[Segment] = []
    saved, last = 0, ""
    for path in paths:
        saved += tree.saved_by[path]
        may_join = fixed.isdisjoint((last, path)) and tree.follows(last, path)
        if may_join and (saved <= most or tree.hazard((path,))):
            runs[-1] += (path,)
        else:
            runs.append((path,))
            saved = tree.saved_by[path]
        last = path
    return tuple(runs)
