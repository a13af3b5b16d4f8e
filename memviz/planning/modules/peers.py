"""PyTorch's own ways to checkpoint, as plans."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise, product, starmap

from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.planning.modules.choosing import default_blocks
from memviz.planning.modules.tree import ModuleTree
from memviz.simulation.profile import simulate
from memviz.structure.calls import Segment, calls_of

NO_CHECKPOINTS, EVERY_BLOCK, SEQUENTIAL, SELECTIVE = (
    "no checkpoints",
    "every block",
    "checkpoint_sequential",
    "selective",
)


def peer_plans(graph: Graph) -> dict[str, Plan]:
    """Those that suit the model. Each is of bare `torch.utils.checkpoint`, as people write it."""
    tree, plans = ModuleTree(graph), {NO_CHECKPOINTS: Plan()}
    blocks = default_blocks(graph, tree, graph.select(()))[0]
    if not (segments := blocks.segments) or not blocks.whole.segments:
        return plans
    kept = [at for each in blocks.keepable.values() for at in each]
    chains = [blocks.plan_keeping(each, []) for each in _sequential(graph, tree, segments)]
    found = {
        EVERY_BLOCK: blocks.whole,
        SEQUENTIAL: min(chains, key=lambda each: simulate(graph, each).peak_bytes, default=None),
        SELECTIVE: blocks.plan_keeping(segments, kept) if kept else None,
    }
    return plans | {n: replace(e, strategy=n, is_bare=True) for n, e in found.items() if e}


def _sequential(
    graph: Graph, tree: ModuleTree, blocks: Sequence[Segment]
) -> Iterator[list[Segment]]:
    """For each count of even segments up to twice the root, with the stem and without.

    The last segment has no checkpoint.
    """
    in_sequence = all(call.in_sequence for each in blocks for call in calls_of(graph, each))
    if not in_sequence or not all(starmap(tree.hands_on, pairwise(blocks))):
        return
    stem = tree.stem_of(blocks[0])
    for parts, count in product(
        dict.fromkeys([(*blocks,), (*[stem] * bool(stem), *blocks)]),
        range(2, min(2 * math.isqrt(len(blocks)), len(blocks)) + 1),
    ):
        size = len(parts) // count
        segments = [sum(parts[at * size : (at + 1) * size], ()) for at in range(count - 1)]
        if not any(map(tree.hazard, segments)):
            yield segments
