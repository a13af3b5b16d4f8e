"""A bound on memory that no plan can pass.

Under mirroring, follow one path through the forward pass. An operator runs again at most once, so
when the backward pass reaches an operator of the path, it holds all that the run of recomputed
operators ending there saves, all that the kept operators before it save, and the gradients on their
way. The best division of the path into such runs is found exactly. What lies off the path is not
counted, so the bound is close on chains and residual networks, and loose on wide ones.

Under replay, the quick bound is the fullest single step: what it reads and writes, with the
gradients on their way and those that are finished. `replay_bound` has the close one.
"""

from typing import NamedTuple

import numpy as np

from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.core.step import remembered
from memviz.core.timeline import Use
from memviz.core.topology import NOBODY, Integers
from memviz.planning.replay_bound import least_peak
from memviz.planning.seeds import seed_plans
from memviz.simulation.profile import Profile, simulate
from memviz.simulation.program import program
from memviz.structure.cuts import flow
from memviz.support.compiled import compiled
from memviz.support.units import UNLIMITED

_RUNGS = 4


class _Path(NamedTuple):
    """Bytes for each operator of the path. Entry 0 stands for the inputs."""

    own: Integers
    """Its outputs that its own backward reads."""
    handed_on: Integers
    """Its output that the next operator's backward reads."""
    saved: Integers
    """The two together, counted once."""
    unavoidable: Integers
    """What any plan holds besides, when its backward begins."""


def is_close(graph: Graph) -> bool:
    """A pool wastes much that the bound does not see, so there it says nothing of a plan."""
    return graph.allocator != "pool"


@remembered
def lower_bound(graph: Graph) -> int:
    """Bytes that every plan's `live_bytes`, and so its `peak_bytes`, must reach."""
    if graph.topology.recomputation == "mirror":
        return quick_bound(graph)
    seeds = (graph.plan_for(each) for each in seed_plans(graph, graph.recomputable, _RUNGS))
    reached = min(simulate(graph, plan, allocator="last-use").live_bytes for plan in seeds)
    if reached <= quick_bound(graph):
        return reached
    plain = simulate(graph, Plan(), allocator="last-use")
    return max(quick_bound(graph), least_peak(plain, reached))


@remembered
def quick_bound(graph: Graph) -> int:
    plain = simulate(graph, Plan(), allocator="last-use")
    own_bytes = np.zeros_like(graph.nbytes)  # a view has none
    own_bytes[plain.lifetimes.tensors] = plain.lifetimes.nbytes
    unavoidable = _unavoidable(plain, own_bytes)
    largest_step = _largest_step(plain, own_bytes.tolist(), unavoidable)
    if not any(graph.topology.held_if_kept):
        return min(largest_step, plain.live_bytes)
    path = _heaviest_path(plain, own_bytes.tolist(), unavoidable)

    least_kept = np.empty(len(path.own), dtype=np.int64)
    too_low, enough = largest_step - 1, plain.live_bytes
    while enough - too_low > 1:
        middle = (too_low + enough) // 2
        too_low, enough = (too_low, middle) if _fits(path, middle, least_kept) else (middle, enough)
    return enough


def _unavoidable(plain: Profile, own_bytes: Integers) -> Integers:
    """At each step: values on their way to a later step of the same pass, and fresh outputs."""
    lives, forward = plain.lifetimes, flow(plain.graph)
    travelling = (lives.uses == Use.GRADIENT) & (lives.last_readers != NOBODY)
    finished = (lives.uses == Use.GRADIENT) & (lives.last_readers == NOBODY)
    change = np.zeros(plain.steps + 1, dtype=np.int64)
    for born, last_read, nbytes in (
        (lives.starts[travelling], lives.last_readers[travelling], lives.nbytes[travelling]),
        (lives.starts[finished], lives.ends[finished] - 1, lives.nbytes[finished]),
        (forward.born, forward.last_read, own_bytes[forward.tensors]),
    ):
        np.add.at(change, born + 1, nbytes)
        np.subtract.at(change, last_read + 1, nbytes)
    held = np.cumsum(change)[:-1]
    fresh = ~np.isin(lives.tensors, program(plain.graph).sizes.reuse_targets)
    np.add.at(held, lives.starts[fresh], lives.nbytes[fresh])
    return held


def _largest_step(plain: Profile, own_bytes: list[int], unavoidable: Integers) -> int:
    topology, held = plain.graph.topology, unavoidable.tolist()
    for step, position in enumerate(plain.operators.tolist()):
        if position >= topology.forward_count:
            reads = set(topology.operators[position].reads)
            held[step] += sum(
                own_bytes[t] for t in reads if topology.producers[t] < topology.forward_count
            )
    return int(max(held))


def _heaviest_path(plain: Profile, own_bytes: list[int], unavoidable: Integers) -> _Path:
    topology = plain.graph.topology
    begins: dict[int, int] = {}  # the step at which an operator's backward first needs its twin
    saves: list[set[int]] = [set() for _ in topology.forward]
    for step, position in enumerate(plain.operators.tolist()):
        operator = topology.operators[position]
        if (owner := operator.gradient_of) != NOBODY:
            if owner in operator.after or owner in (topology.producers[t] for t in operator.inputs):
                begins.setdefault(owner, step)
            if owner in begins:
                saves[owner].update(operator.reads)

    own = [
        sum(own_bytes[tensor] for tensor in saved.intersection(operator.outputs))
        for saved, operator in zip(saves, topology.forward, strict=True)
    ]
    # Along a path each backward must begin earlier than the one before it. An addition has no
    # backward of its own, so it passes on the deadline of what feeds it.
    weights, deadlines = list(own), [begins.get(at, plain.steps) for at in range(len(own))]
    links: dict[int, tuple[int, int, int]] = {}
    for position, operator in enumerate(topology.forward):
        for tensor in operator.reads:
            parent = topology.producers[tensor]
            if parent != NOBODY and deadlines[parent] > begins.get(position, NOBODY):
                handed_on = own_bytes[tensor] * (tensor in saves[position])
                extra = handed_on * (tensor not in saves[parent])
                if weights[parent] + extra + own[position] >= weights[position]:
                    weights[position] = weights[parent] + extra + own[position]
                    deadlines[position] = begins.get(position, deadlines[parent])
                    links[position] = (parent, handed_on, extra)

    rows = []
    position, handed_on, extra = int(np.argmax(weights)), 0, 0
    while position != NOBODY:
        besides = unavoidable[begins[position]] if position in begins else -UNLIMITED
        rows.append((own[position], handed_on, own[position] + extra, besides))
        position, handed_on, extra = links.get(position, (NOBODY, 0, 0))
    return _Path(*np.array([(0, 0, 0, 0), *reversed(rows)], dtype=np.int64).T.copy())


@compiled
def _fits(path: _Path, limit: int, least_kept: Integers) -> bool:
    """`least_kept[n]` becomes the least held by kept operators, where operator `n` is the last."""
    count = len(path.own)
    for position in range(count):
        least_kept[position] = UNLIMITED if position else 0
    for last_kept in range(count):
        kept, run = least_kept[last_kept], 0
        if kept == UNLIMITED:
            continue
        for position in range(last_kept + 1, count):
            needed = kept + path.own[position] + path.unavoidable[position]
            original_input = path.handed_on[position - 1] if position > last_kept + 1 else 0
            if needed + original_input <= limit:
                if_kept = kept + original_input + path.saved[position]
                least_kept[position] = min(least_kept[position], if_kept)
            if needed + run > limit:
                break
            run += path.saved[position]
        else:
            return True
    return False
