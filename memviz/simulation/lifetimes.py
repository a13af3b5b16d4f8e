"""From a schedule and its blocks, when each tensor holds its memory."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from memviz.core.compiled import compiled
from memviz.core.topology import NOBODY, Integers
from memviz.simulation.allocator import Allocator, Pool
from memviz.simulation.program import Program
from memviz.simulation.schedule import Schedule, decode, is_made, slot_of


class Use(IntEnum):
    """Why a tensor is in memory."""

    KEPT = 0
    RECOMPUTED = 1
    GRADIENT = 2
    SHORT_LIVED = 3

    @property
    def label(self) -> str:
        return self.name.lower().replace("_", "-")


class Lifetimes(NamedTuple):
    """One entry for each tensor that has memory of its own, in the order of their birth.

    A tensor lives over the half-open steps [start, end). One that is overwritten ends where its
    successor starts. A view has no entry: it lengthens the life of the tensor that it shows.
    """

    tensors: Integers
    starts: Integers
    ends: Integers
    nbytes: Integers
    blocks: Integers
    uses: Integers
    last_readers: Integers
    """The step that reads it last, or `NOBODY`."""
    overwritten: Integers
    """The entry whose memory it took over in place, or `NOBODY`."""


class _Slots(NamedTuple):
    holders: Integers
    starts: Integers
    ends: Integers
    last_readers: Integers
    overwritten: Integers


def find_lifetimes(
    program: Program, schedule: Schedule, steps: int, rules: Allocator, pool: Pool
) -> Lifetimes:
    wiring = program.wiring
    slots = _Slots(*np.full((5, 2 * wiring.tensor_count), NOBODY))
    _follow(program, schedule, steps, rules, pool, slots)
    slots.ends[slots.holders[wiring.results]] = steps

    own = np.flatnonzero(slots.holders == np.arange(len(slots.holders)))
    own = own[np.argsort(slots.starts[own], kind="stable")]
    entry_of = np.full(len(slots.holders) + 1, NOBODY)  # the extra one maps NOBODY to itself
    entry_of[own] = np.arange(len(own))
    tensors, starts = own % wiring.tensor_count, slots.starts[own]
    ends = slots.ends[own]
    uses = np.select(
        [
            own >= wiring.tensor_count,
            starts >= wiring.forward_count,
            np.maximum(ends - 1, slots.last_readers[own]) >= wiring.forward_count,
        ],
        [Use.RECOMPUTED, Use.GRADIENT, Use.KEPT],
        Use.SHORT_LIVED,
    )
    blocks = pool.blocks[own].astype(np.int64) - len(program.sizes.class_elements)
    return Lifetimes(
        tensors,
        starts,
        ends,
        program.sizes.nbytes[tensors],
        blocks,
        uses,
        slots.last_readers[own],
        entry_of[slots.overwritten[own]],
    )


@compiled
def _follow(
    program: Program, schedule: Schedule, steps: int, rules: Allocator, pool: Pool, slots: _Slots
) -> None:
    wiring, sizes = program.wiring, program.sizes
    for step in range(steps):
        for read in range(schedule.input_starts[step], schedule.input_starts[step + 1]):
            holder = slots.holders[schedule.inputs[read]]
            slots.ends[holder], slots.last_readers[holder] = step + 1, step

        operator, offset, reads_twins = decode(wiring, schedule, schedule.nodes[step])
        for write in range(sizes.write_starts[operator], sizes.write_starts[operator + 1]):
            if not is_made(sizes, schedule, sizes.writes[write], offset):
                continue
            slot = sizes.writes[write] + offset
            slots.holders[slot], slots.starts[slot], slots.ends[slot] = slot, step, step + 1

        for reuse in range(sizes.reuse_starts[operator], sizes.reuse_starts[operator + 1]):
            source = slot_of(wiring, schedule, sizes.reuse_sources[reuse], reads_twins)
            target = sizes.reuse_targets[reuse] + offset
            if pool.blocks[source] == pool.blocks[target]:
                holder = slots.holders[source]
                if sizes.reuse_is_view[reuse] and rules.views:
                    slots.holders[target] = holder
                else:
                    slots.ends[holder], slots.overwritten[target] = step, holder
