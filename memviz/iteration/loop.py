"""A whole training iteration, built around the simulated step.

The loop is `zero_grad()`, forward, backward, `optimizer.step()`. An allocator's state depends on
all that went before, so the model is loaded and the loop runs twice. The second run is shown.
A loop that carries its results over runs further, for its reserved peak alone.
"""

import dataclasses
from functools import cache, partial

import numpy as np
from msgspec.structs import replace

from memviz.core.graph import Graph
from memviz.core.setup import LIGHTNING, TRAINER
from memviz.core.sharding import FSDP
from memviz.core.timeline import EVALUATION, OPTIMIZER, Blocks, Buffers, Coded, Steps, Timeline, Use
from memviz.core.topology import NOBODY, Integers, Mask
from memviz.core.versions import OLD_SEGMENTS_FIRST, release_of
from memviz.iteration import caching
from memviz.iteration.carrying import inheriting, with_further_runs
from memviz.iteration.evaluation import Evaluation
from memviz.iteration.extras import (
    HELD,
    REASONS,
    Clock,
    Extra,
    forward_steps,
    loading,
    of_a_planned_block,
    of_the_script,
    of_updates,
    workspaces,
)
from memviz.iteration.fsdp import RankStep, rank_step
from memviz.iteration.kernels import with_kernel_steps
from memviz.iteration.mkldnn import held_outside_the_pool
from memviz.iteration.overwrites import with_old_contents_moved
from memviz.support.cards import cards_named
from memviz.support.collector import without_collecting


@without_collecting()
def iteration(
    graph: Graph, step: Timeline, is_result: Mask, evaluation: Evaluation, room: int | None
) -> Timeline | None:
    """None if it does not fit in `room`."""
    is_cached = graph.device == "cuda"
    own_step = RankStep(step, is_result, np.zeros(len(is_result), dtype=np.int64))
    own_step = with_old_contents_moved(graph, own_step) if is_cached else own_step
    own_step = rank_step(graph, _with_what_the_loop_holds(graph, own_step))
    step, lasts, streams = with_kernel_steps(graph, own_step) if is_cached else own_step
    updates, passes = graph.storage.updates, len(step.steps)
    names = updates.steps[updates.first_steps :] * graph.training
    loaded = loading(graph, flattens_rnns=is_cached and graph.sharding != FSDP)
    load_steps = max(max(each.start + 1, each.end) for each in loaded)
    lengths = [load_steps, passes, updates.first_steps * graph.training, passes, len(names)]
    clock = Clock(*np.cumsum([*lengths, len(evaluation.steps)]).tolist())
    on_the_cpu = held_outside_the_pool(graph, step.steps.names.codes)
    extras = [
        *(each._replace(end=each.end or clock.end) for each in loaded),
        *workspaces(graph, step, clock),
        *(Extra(*part, 0, clock.end, Use.WORKSPACE) for part in on_the_cpu.items()),
        *of_a_planned_block(graph, step, clock),
        *of_the_script(graph, step, clock),
        *of_updates(graph, clock),
        *evaluation.extras_from(clock.evaluation),
    ]
    both = _joined(step.buffers, _ends(graph, step, lasts, clock), extras, clock)

    if is_cached:
        streams = np.concatenate([streams, streams, np.zeros(len(extras), dtype=np.int64)])
        placed = _in_the_cache(graph, both, streams, len(step.buffers), clock, room)
        if not placed:
            return None
    else:
        placed = _as_in_the_step(step, both, clock)
    both = replace(both, nbytes=placed.nbytes, blocks=placed.blocks, offsets=placed.offsets)
    buffers, blocks = _second_run(both, placed.segments, clock.second)
    origin = replace(step.origin, device="cpu") if on_the_cpu else step.origin
    steps = _followed(_followed(step.steps, names, OPTIMIZER), evaluation.steps, EVALUATION)
    timeline = Timeline(graph.name, origin, steps, buffers, blocks, placed.reserved_bytes)
    if timeline.allocated_bytes > timeline.reserved_bytes:  # nothing is cached
        timeline = Timeline(
            graph.name, origin, timeline.steps, buffers, blocks, timeline.allocated_bytes
        )
    return timeline if room is None or timeline.reserved_bytes <= room else None


def _in_the_cache(
    graph: Graph, both: Buffers, streams: Integers, count: int, clock: Clock, room: int | None
) -> caching.Placement | None:
    place = partial(
        caching.place,
        room=room,
        conf=graph.setup.allocator,
        card_bytes=_bytes_of_card(graph.setup.gpu),
        prefers_old=release_of(graph.setup.version) >= OLD_SEGMENTS_FIRST,
    )
    requests = caching.Requests(both.nbytes, both.starts, both.ends, both.overwritten, streams)
    if not any(each.ends_with_forward for each in graph.setup.held):
        return place(requests)
    requests = requests._replace(overwritten=inheriting(both, count, clock))
    shown = place(requests)
    later = shown and place(with_further_runs(requests, count, clock))
    if not (shown and later):
        return None
    return shown._replace(reserved_bytes=max(shown.reserved_bytes, later.reserved_bytes))


@cache
def _bytes_of_card(gpu: str) -> int:
    """0 if it is not known."""
    return max((each.usable_bytes for each in cards_named(gpu)), default=0) if gpu else 0


def _with_what_the_loop_holds(graph: Graph, step: RankStep) -> RankStep:
    own = step.timeline.buffers
    held, reasons = _held_by_the_loop(graph, own), (*own.reasons.values, *REASONS)
    is_of_a_weight = step.lasts & (own.roles == Use.GRADIENT)
    buffers = replace(
        own,
        roles=np.where(is_of_a_weight, Use.WEIGHT_GRADIENT, np.where(held, Use.KEPT, own.roles)),
        reasons=Coded(reasons, np.where(held, reasons.index(HELD), own.reasons.codes)),
    )
    timeline = dataclasses.replace(step.timeline, buffers=buffers)
    return RankStep(timeline, step.lasts | held, step.streams)


def _held_by_the_loop(graph: Graph, buffers: Buffers) -> Mask:
    """The model's outputs or, where the loss overwrites one, what it leaves in its place."""
    outputs = (graph.topology.outputs or ()) if graph.setup.keep_output else ()
    held = np.isin(buffers.names.codes, outputs) & (buffers.roles != Use.RECOMPUTED)
    while len(heirs := np.flatnonzero(np.isin(buffers.overwritten, np.flatnonzero(held)))):
        held[buffers.overwritten[heirs]], held[heirs] = False, True
    return np.asarray(held)


def _ends(graph: Graph, step: Timeline, lasts: Mask, clock: Clock) -> tuple[Integers, Integers]:
    """Of the step's buffers in each run. When the gradients go is up to the loop."""
    own, loop = step.buffers, graph.setup.loop
    is_gradient = lasts & (own.roles == Use.WEIGHT_GRADIENT)
    first = clock.second + (is_gradient & (loop == LIGHTNING)) * forward_steps(step)
    second = np.where(is_gradient & (loop == TRAINER), clock.evaluation, clock.end)
    return (
        np.where(lasts, first, own.ends + clock.first),
        np.where(lasts, second, own.ends + clock.second),
    )


def _joined(
    own: Buffers, own_ends: tuple[Integers, Integers], extras: list[Extra], clock: Clock
) -> Buffers:
    """The step's buffers in the first run, then in the second, then the extras."""
    names, nbytes, starts, ends, roles, reasons, types = zip(*extras, strict=True)
    nobody, count = np.full(len(extras), NOBODY), len(own)

    def column(first: Integers, second: Integers, others: object) -> Integers:
        return np.concatenate([first, second, np.asarray(others, dtype=np.int64)])

    def shifted(rows: Integers, by: int) -> Integers:
        return np.where(rows == NOBODY, NOBODY, rows + by)

    name_codes = len(own.names.values) + np.arange(len(extras))
    type_codes = np.array(types) % (len(own.types.values) + 1)  # the last is for none
    wordings = [*own.reasons.values, *sorted(set(reasons).difference(own.reasons.values))]
    reason_codes = [wordings.index(each) for each in reasons]
    return Buffers(
        names=Coded(
            [*own.names.values, *names], column(own.names.codes, own.names.codes, name_codes)
        ),
        types=Coded(
            [*own.types.values, (None, "")], column(own.types.codes, own.types.codes, type_codes)
        ),
        reasons=Coded(wordings, column(own.reasons.codes, own.reasons.codes, reason_codes)),
        nbytes=column(own.nbytes, own.nbytes, nbytes),
        roles=column(own.roles, own.roles, roles),
        starts=column(own.starts + clock.first, own.starts + clock.second, starts),
        ends=column(*own_ends, ends),
        last_readers=column(own.last_readers, own.last_readers, nobody),
        overwritten=column(own.overwritten, shifted(own.overwritten, count), nobody),
        blocks=column(own.blocks, own.blocks, own.blocks.max() + 1 + np.arange(len(extras))),
        offsets=np.zeros(2 * count + len(extras), dtype=np.int64),
    )


def _as_in_the_step(step: Timeline, both: Buffers, clock: Clock) -> caching.Placement:
    """Without a cache, each extra has a block of its own for as long as it lives."""
    extras, own = slice(2 * len(step.buffers), None), Blocks.lasting(step.blocks.nbytes, clock.end)
    blocks = Blocks(
        nbytes=np.append(own.nbytes, both.nbytes[extras]),
        starts=np.append(own.starts, both.starts[extras]),
        ends=np.append(own.ends, both.ends[extras]),
    )
    is_there = (both.starts[extras] <= clock.second) & (clock.second < both.ends[extras])
    reserved = step.reserved_bytes + int(both.nbytes[extras][is_there].sum())
    return caching.Placement(both.nbytes, both.blocks, both.offsets, blocks, reserved)


def _second_run(both: Buffers, segments: Blocks, start: int) -> tuple[Buffers, Blocks]:
    rows = np.flatnonzero(both.ends > start)
    rows = rows[np.argsort(both.starts[rows], kind="stable")]
    row_of = np.full(len(both) + 1, NOBODY)
    row_of[rows] = np.arange(len(rows))
    is_there = segments.ends > start
    buffers = replace(
        both.take(rows),
        starts=np.maximum(both.starts[rows] - start, 0),
        ends=both.ends[rows] - start,
        overwritten=row_of[both.overwritten[rows]],
        blocks=np.cumsum(is_there)[both.blocks[rows]] - 1,
    )
    starts, ends = np.maximum(segments.starts - start, 0), segments.ends - start
    return buffers, Blocks(segments.nbytes[is_there], starts[is_there], ends[is_there])


def _followed(passes: Steps, update: tuple[str, ...], phase: str) -> Steps:
    if not update and phase == EVALUATION:
        return passes

    def extended(column: Coded[str], values: tuple[str, ...]) -> Coded[str]:
        codes = len(column.values) + np.arange(len(update)) % max(len(values), 1)
        return Coded([*column.values, *values], np.append(column.codes, codes))

    return Steps(
        names=extended(passes.names, update),
        phases=extended(passes.phases, (phase,)),
        stages=extended(passes.stages, ("",)),
        again=np.append(passes.again, np.zeros(len(update), dtype=np.int64)),
    )
