"""Where a Timeline's buffers are drawn. The plots and the canvas both draw from this."""

import heapq
from collections import defaultdict
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from memviz.core.timeline import Coded, Timeline, Use
from memviz.core.topology import Integers
from memviz.views.palette import USE_COLOURS

_RANKS = np.argsort(list(USE_COLOURS))
_MOST_BANDS = 50
_MOST_OVER_RESERVED = 1.05


class Band(NamedTuple):
    """A run of steps, [start, end)."""

    label: str
    start: int
    end: int


def stacking_order(timeline: Timeline) -> Integers:
    """The buffers from the bottom up. The longest lived lie lowest, and so still."""
    buffers = timeline.buffers
    return np.asarray(np.lexsort((buffers.starts, -buffers.ends, _RANKS[buffers.roles])))


def block_floors(timeline: Timeline) -> Integers:
    """Blocks are laid one on another as they were made, or where one of their size has been."""
    blocks = timeline.blocks
    if np.all(blocks.ends == len(timeline.steps)):
        return np.cumsum(blocks.nbytes) - blocks.nbytes
    floors, height = np.zeros_like(blocks.nbytes), 0
    places: dict[int, list[tuple[int, int]]] = defaultdict(list)
    """By size, a heap of the step at which each is free again, and its floor."""
    for row in np.argsort(blocks.starts, kind="stable").tolist():
        alike = places[nbytes := int(blocks.nbytes[row])]
        if alike and alike[0][0] <= blocks.starts[row]:
            floors[row] = heapq.heappop(alike)[1]
        else:
            floors[row], height = height, height + nbytes
        heapq.heappush(alike, (int(blocks.ends[row]), int(floors[row])))
    return floors


def has_pool(timeline: Timeline) -> bool:
    """An allocator that gives every tensor back has a block for each, and no pool to draw."""
    blocks = timeline.blocks
    lasting = blocks.nbytes[(blocks.starts == 0) & (blocks.ends == len(timeline.steps))]
    return bool(lasting.sum() <= _MOST_OVER_RESERVED * timeline.reserved_bytes)


def pool_height(timeline: Timeline) -> int:
    return int((block_floors(timeline) + timeline.blocks.nbytes).max())


def buffer_floors(timeline: Timeline) -> Integers:
    return block_floors(timeline).take(timeline.buffers.blocks) + timeline.buffers.offsets


def roles_in(timeline: Timeline) -> list[Use]:
    """From the bottom up."""
    counts = np.bincount(timeline.buffers.roles, minlength=len(Use))
    return [use for use in USE_COLOURS if counts[use]]


def role_curves(timeline: Timeline) -> Integers:
    """Live bytes by step, for each of `roles_in`."""
    roles = timeline.buffers.roles
    return np.array([timeline.curve_of(np.flatnonzero(roles == r)) for r in roles_in(timeline)])


def peak_label(timeline: Timeline) -> str:
    return "peak reserved" if timeline.reserved_bytes > timeline.allocated_bytes else "peak"


def aligned_curve(timeline: Timeline, other: Timeline) -> Integers:
    """Another plan's curve on the steps of `timeline`, matched where neither runs a step again."""

    def originals_before(each: Timeline) -> Integers:
        return np.append(0, np.cumsum(1 - each.steps.again[:-1]))

    starts = np.flatnonzero(np.diff(originals_before(other), prepend=-1))
    return np.maximum.reduceat(other.curve, starts).take(originals_before(timeline), mode="clip")


def sample_steps(
    curve: Integers, most: int, window: range | None = None
) -> tuple[Integers, Integers]:
    """Edges of at most so many runs of steps, and the fullest step of each, so no peak is lost."""
    window = window or range(len(curve))
    edges = np.linspace(window.start, window.stop, min(most, len(window)) + 1).astype(np.int64)
    return edges, np.array([a + curve[a:b].argmax() for a, b in pairwise(edges)])


def phase_bands(timeline: Timeline) -> list[Band]:
    """Without those that are too many and too narrow to show."""
    bands, narrowest = _runs(timeline.steps.phases, 0), len(timeline.steps) / _MOST_BANDS
    return [b for b in bands if len(bands) <= _MOST_BANDS or b.end - b.start > narrowest]


def stage_bands(timeline: Timeline) -> list[Band]:
    """Within a phase the stages only rise or only fall: a step out of that order goes unmarked."""
    stages, bands = timeline.steps.stages, []
    for phase in phase_bands(timeline):
        codes = stages.codes[phase.start : phase.end]
        if np.any(np.diff(codes) < 0):
            codes = np.maximum.accumulate(codes[::-1])[::-1]
        bands += _runs(Coded(stages.values, codes), phase.start)
    return [band for band in bands if band.label]


def _runs(column: Coded[str], first: int) -> list[Band]:
    edges = np.flatnonzero(np.diff(column.codes, prepend=-1, append=-1)).tolist()
    return [Band(column[a], first + a, first + b) for a, b in pairwise(edges)]
