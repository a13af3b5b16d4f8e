"""A whole training iteration, built around the simulated step.

The loop is `zero_grad()`, forward, backward, `optimizer.step()`. An allocator's state depends on
all that went before, so the model is loaded and the loop runs twice. The second run is shown.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from memviz.core.graph import Graph
from memviz.core.sharding import NONE
from memviz.core.timeline import OPTIMIZER, Blocks, Buffers, Coded, Steps, Timeline, Use
from memviz.core.topology import NOBODY, Integers, Mask, Role
from memviz.simulation.allocators import caching
from memviz.simulation.fsdp import rank_step
from memviz.simulation.mkldnn import held_outside_the_pool
from memviz.support.units import MIB

_RESIDENT = {
    Role.PARAMETER: Use.WEIGHT,
    Role.STATISTIC: Use.WEIGHT,
    Role.PARAMETER_GRADIENT: Use.WEIGHT_GRADIENT,
    Role.INPUT: Use.INPUT,
}
_STAYS, _HELD, _UPDATE = _REASONS = (
    "stays between iterations",
    "the loop holds it until its step ends",
    "needed for the update",
)
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot", "grouped_mm", "rnn"}
_CUBLAS_BYTES, _LARGE_CUBLAS_BYTES, _CUBLAS_LT_BYTES = 8_519_680, 32 * MIB, MIB
_WITH_LARGE_CUBLAS = (9, 10, 12)
"""Major compute capabilities: Hopper and Blackwell."""


class _Extra(NamedTuple):
    """A buffer that is no part of the step. Steps count from loading, which is step 0."""

    name: str
    nbytes: int
    start: int
    end: int
    role: Use
    reason: str = _STAYS
    type: int = NOBODY


class _Clock(NamedTuple):
    """The steps at which each run and each update begins."""

    first: int
    first_update: int
    second: int
    second_update: int
    end: int


def iteration(graph: Graph, step: Timeline, is_result: Mask, room: int | None) -> Timeline | None:
    """None if it does not fit in `room`."""
    step, is_result, streams = rank_step(graph, step, is_result)
    updates, passes = graph.updates, len(step.steps)
    names = updates.steps[updates.first_steps :] * graph.training
    lengths = [1, passes, updates.first_steps * graph.training, passes, len(names)]
    clock = _Clock(*np.cumsum(lengths).tolist())
    on_the_cpu = held_outside_the_pool(graph, step.steps.names.codes)
    extras = [
        *_resident(graph, clock),
        *_workspaces(graph, step, clock),
        *(_Extra(*part, 0, clock.end, Use.WORKSPACE) for part in on_the_cpu.items()),
        *_of_updates(graph, clock),
    ]
    held = _held_by_the_loop(graph, step.buffers)
    own = replace(
        step.buffers,
        roles=np.where(
            is_result & (step.buffers.roles == Use.GRADIENT),
            Use.WEIGHT_GRADIENT,
            np.where(held, Use.KEPT, step.buffers.roles),
        ),
        reasons=Coded(
            (*step.buffers.reasons.values, *_REASONS),
            np.where(
                held,
                len(step.buffers.reasons.values) + _REASONS.index(_HELD),
                step.buffers.reasons.codes,
            ),
        ),
    )
    both = _joined(own, is_result | held, extras, clock)

    if graph.is_eager and graph.device == "cuda":
        streams = np.concatenate([streams, streams, np.zeros(len(extras), dtype=np.int64)])
        requests = caching.Requests(both.nbytes, both.starts, both.ends, both.overwritten, streams)
        if not (placed := caching.place(requests, room, is_expandable=graph.expandable_segments)):
            return None
    else:
        placed = _as_in_the_step(step, both, clock)
    both = replace(both, nbytes=placed.nbytes, blocks=placed.blocks, offsets=placed.offsets)
    buffers, blocks = _second_run(both, placed.segments, clock.second)
    untried = {"expandable segments": graph.expandable_segments, "sharding": graph.sharding != NONE}
    unconfirmed = (name for name, is_on in untried.items() if is_on and graph.device == "cuda")
    device = "cpu" if on_the_cpu else step.origin.device
    origin = replace(step.origin, device=device, unconfirmed=" and ".join(unconfirmed))
    timeline = Timeline(
        graph.name, origin, _steps(step.steps, names), buffers, blocks, placed.reserved_bytes
    )
    if timeline.allocated_bytes > timeline.reserved_bytes:  # nothing is cached
        timeline = Timeline(
            graph.name, origin, timeline.steps, buffers, blocks, timeline.allocated_bytes
        )
    return timeline if room is None or timeline.reserved_bytes <= room else None


def _resident(graph: Graph, clock: _Clock) -> Iterator[_Extra]:
    for tensor, nbytes in zip(graph.tensors, graph.stored_bytes.tolist(), strict=True):
        if role := _RESIDENT.get(tensor.role):
            yield _Extra(
                tensor.name,
                nbytes,
                0,
                clock.end,
                role,
                type=tensor.type if nbytes == graph.types[tensor.type].nbytes else NOBODY,
            )
    if graph.bucket_bytes:
        yield _Extra("DDP's buckets", graph.bucket_bytes, 0, clock.end, Use.WEIGHT_GRADIENT)


def _workspaces(graph: Graph, step: Timeline, clock: _Clock) -> Iterator[_Extra]:
    """cuBLAS takes one for each thread at its first product. Backward has a thread of its own."""
    if not (graph.is_eager and graph.device == "cuda"):
        return
    is_large = graph.capability is not None and graph.capability[0] in _WITH_LARGE_CUBLAS
    libraries = (
        ("cuBLAS", _PRODUCTS, _LARGE_CUBLAS_BYTES if is_large else _CUBLAS_BYTES),
        ("cuBLASLt", {"addmm"}, _CUBLAS_LT_BYTES),
    )
    by_code = dict(enumerate(operator.kind for operator in graph.operators))
    kinds = [by_code.get(code) for code in step.steps.names.codes.tolist()]
    for code, phase in enumerate(step.steps.phases.values):
        own = np.flatnonzero(step.steps.phases.codes == code).tolist()
        for library, users, nbytes in libraries:
            if (at := next((at for at in own if kinds[at] in users), None)) is not None:
                name = f"{library} workspace of the {phase} thread"
                yield _Extra(name, nbytes, clock.first + at, clock.end, Use.WORKSPACE)


def _of_updates(graph: Graph, clock: _Clock) -> Iterator[_Extra]:
    updates = graph.updates
    later = clock.second_update - updates.first_steps
    for each in updates.allocations if graph.training else ():
        start = each.start + (clock.first_update if each.start < updates.first_steps else later)
        end = min(
            each.end + (clock.first_update if each.end <= updates.first_steps else later), clock.end
        )
        role, reason = (
            (Use.OPTIMIZER_STATE, _STAYS) if updates.is_state(each) else (Use.WORKSPACE, _UPDATE)
        )
        yield _Extra(each.name, each.nbytes, start, end, role, reason)


def _held_by_the_loop(graph: Graph, buffers: Buffers) -> Mask:
    """The model's outputs or, where the loss overwrites one, what it leaves in its place."""
    outputs = (graph.topology.outputs or ()) if graph.keep_output else ()
    held = np.isin(buffers.names.codes, outputs) & (buffers.roles != Use.RECOMPUTED)
    while len(heirs := np.flatnonzero(np.isin(buffers.overwritten, np.flatnonzero(held)))):
        held[buffers.overwritten[heirs]], held[heirs] = False, True
    return np.asarray(held)


def _joined(own: Buffers, lasts: Mask, extras: list[_Extra], clock: _Clock) -> Buffers:
    """The step's buffers in the first run, then in the second, then the extras."""
    names, nbytes, starts, ends, roles, reasons, types = zip(*extras, strict=True)
    nobody, count = np.full(len(extras), NOBODY), len(own)

    def column(first: Integers, second: Integers, others: object) -> Integers:
        return np.concatenate([first, second, np.asarray(others, dtype=np.int64)])

    def shifted(rows: Integers, by: int) -> Integers:
        return np.where(rows == NOBODY, NOBODY, rows + by)

    name_codes = len(own.names.values) + np.arange(len(extras))
    type_codes = np.array(types) % (len(own.types.values) + 1)  # the last is for none
    reason_codes = [own.reasons.values.index(each) for each in reasons]
    return Buffers(
        names=Coded(
            [*own.names.values, *names], column(own.names.codes, own.names.codes, name_codes)
        ),
        types=Coded(
            [*own.types.values, (None, "")], column(own.types.codes, own.types.codes, type_codes)
        ),
        reasons=Coded(
            own.reasons.values, column(own.reasons.codes, own.reasons.codes, reason_codes)
        ),
        nbytes=column(own.nbytes, own.nbytes, nbytes),
        roles=column(own.roles, own.roles, roles),
        starts=column(own.starts + clock.first, own.starts + clock.second, starts),
        ends=column(
            np.where(lasts, clock.second, own.ends + clock.first),
            np.where(lasts, clock.end, own.ends + clock.second),
            ends,
        ),
        last_readers=column(own.last_readers, own.last_readers, nobody),
        overwritten=column(own.overwritten, shifted(own.overwritten, count), nobody),
        blocks=column(own.blocks, own.blocks, own.blocks.max() + 1 + np.arange(len(extras))),
        offsets=np.zeros(2 * count + len(extras), dtype=np.int64),
    )


def _as_in_the_step(step: Timeline, both: Buffers, clock: _Clock) -> caching.Placement:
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
    buffers = Buffers(
        names=Coded(both.names.values, both.names.codes[rows]),
        types=Coded(both.types.values, both.types.codes[rows]),
        reasons=Coded(both.reasons.values, both.reasons.codes[rows]),
        nbytes=both.nbytes[rows],
        roles=both.roles[rows],
        starts=np.maximum(both.starts[rows] - start, 0),
        ends=both.ends[rows] - start,
        last_readers=both.last_readers[rows],
        overwritten=row_of[both.overwritten[rows]],
        blocks=np.cumsum(is_there)[both.blocks[rows]] - 1,
        offsets=both.offsets[rows],
    )
    starts, ends = np.maximum(segments.starts - start, 0), segments.ends - start
    return buffers, Blocks(segments.nbytes[is_there], starts[is_there], ends[is_there])


def _steps(passes: Steps, update: tuple[str, ...]) -> Steps:
    def extended(column: Coded[str], values: tuple[str, ...]) -> Coded[str]:
        codes = len(column.values) + np.arange(len(update)) % max(len(values), 1)
        return Coded([*column.values, *values], np.append(column.codes, codes))

    return Steps(
        names=extended(passes.names, update),
        phases=extended(passes.phases, (OPTIMIZER,)),
        stages=extended(passes.stages, ("",)),
        again=np.append(passes.again, np.zeros(len(update), dtype=np.int64)),
    )
