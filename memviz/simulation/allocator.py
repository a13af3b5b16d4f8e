"""Which block of memory holds each tensor: the rules of MXNet's static pool, and simpler ones."""

from typing import NamedTuple

import numpy as np

from memviz.core.compiled import compiled, inlined
from memviz.core.topology import Integers
from memviz.simulation.program import Indices, Program, Sizes
from memviz.simulation.schedule import Schedule, decode, is_made, slot_of

NO_BLOCK = 0xFFFF_FFFF
UNLIMITED = 1 << 62


class Allocator(NamedTuple):
    views: bool = True
    """A reshape or a copy shares its input's memory."""
    overwrites: bool = True
    """An output may be written over an input that nothing else needs."""
    shares: bool = True
    """A released block serves later tensors."""
    returns: bool = False
    """A released block goes back to the device, so only live bytes count."""


ALLOCATORS = {
    "pool": Allocator(),
    "last-use": Allocator(shares=False, returns=True),
    "in-place": Allocator(shares=False),
    "never-free": Allocator(overwrites=False, shares=False),
    "none": Allocator(views=False, overwrites=False, shares=False),
}


class Pool(NamedTuple):
    """Working space that `allocate` fills, and may fill again for another schedule."""

    blocks: Indices
    """The block of each slot that the schedule writes."""
    live: Integers
    """Bytes in use during each step."""
    capacity: Integers
    """For each block, the bytes of the largest tensor that it has held."""
    content: Integers
    block_class: Indices
    pending: Indices
    """For each block, the reads still to come."""
    newer: Indices
    older: Indices
    """Free blocks form a ring for each size class. The first entries are the rings' heads."""

    @classmethod
    def empty(cls, program: Program) -> "Pool":
        wiring, sizes = program.wiring, program.sizes
        most_blocks = len(sizes.class_elements) + 2 * len(sizes.writes)
        return cls(
            np.empty(2 * wiring.tensor_count, np.uint32),
            np.empty(len(wiring.owners) + wiring.forward_count, np.int64),
            *np.empty((2, most_blocks), np.int64),
            *np.empty((4, most_blocks), np.uint32),
        )


@compiled
def allocate(
    program: Program, schedule: Schedule, steps: int, rules: Allocator, pool: Pool, limit: int
) -> tuple[int, int, int]:
    """Give every tensor a block. Return the peak bytes, the most live bytes and the last block + 1.

    It stops early once the peak is past `limit`.
    """
    wiring, sizes = program.wiring, program.sizes
    block_count = len(sizes.class_elements)
    for head in range(block_count):
        pool.newer[head] = pool.older[head] = head

    reserved = live = most_live = 0
    for step in range(steps):
        operator, offset, reads_twins = decode(wiring, schedule, schedule.nodes[step])
        writes = sizes.writes[sizes.write_starts[operator] : sizes.write_starts[operator + 1]]
        for tensor in writes:
            pool.blocks[tensor + offset] = NO_BLOCK

        for reuse in range(sizes.reuse_starts[operator], sizes.reuse_starts[operator + 1]):
            source = slot_of(wiring, schedule, sizes.reuse_sources[reuse], reads_twins)
            target = sizes.reuse_targets[reuse] + offset
            _try_in_place(schedule, rules, pool, source, target, sizes.reuse_is_view[reuse])

        for tensor in writes:
            if pool.blocks[tensor + offset] == NO_BLOCK and is_made(
                sizes, schedule, tensor, offset
            ):
                size_class, nbytes = sizes.classes[tensor], sizes.nbytes[tensor]
                block = _take_free(sizes, pool, size_class) if rules.shares else np.uint32(NO_BLOCK)
                if block == NO_BLOCK:
                    block = np.uint32(block_count)
                    block_count += 1
                    pool.capacity[block] = pool.block_class[block] = 0
                reserved += _occupy(pool, block, size_class, nbytes)
                live += nbytes
                pool.blocks[tensor + offset] = block
                pool.pending[block] = schedule.readers[tensor + offset]

        pool.live[step] = live
        most_live = max(most_live, live)
        if (most_live if rules.returns else reserved) > limit:
            break

        for read in range(schedule.input_starts[step], schedule.input_starts[step + 1]):
            block = pool.blocks[schedule.inputs[read]]
            pool.pending[block] -= 1
            if pool.pending[block] == 0:
                live -= _release(pool, block)
        for tensor in writes[::-1]:
            if schedule.readers[tensor + offset] == 0 and not sizes.is_copy[tensor]:
                live -= _release(pool, pool.blocks[tensor + offset])
    return most_live if rules.returns else reserved, most_live, block_count


@inlined
def _try_in_place(
    schedule: Schedule, rules: Allocator, pool: Pool, source: np.uint32, target: int, is_view: bool
) -> None:
    block = pool.blocks[source]
    allowed = (is_view & rules.views) | (rules.overwrites & (pool.pending[block] == 1))
    if allowed and pool.blocks[target] == NO_BLOCK and schedule.readers[target] > 0:
        pool.blocks[target] = block
        pool.pending[block] += schedule.readers[target]


@inlined
def _take_free(sizes: Sizes, pool: Pool, wanted: int) -> np.uint32:
    """The smallest free block that is large enough, else the largest smaller one, within range."""
    head = np.uint32(wanted)
    while head <= sizes.largest_match[wanted]:
        if pool.newer[head] != head:
            return _unlink(pool, pool.newer[head])  # of equals, the first released
        head = np.uint32(head + 1)
    head = np.uint32(wanted)
    while head > sizes.smallest_match[wanted]:
        head = np.uint32(head - 1)
        if pool.older[head] != head:
            return _unlink(pool, pool.older[head])  # of equals, the last released
    return np.uint32(NO_BLOCK)


@inlined
def _unlink(pool: Pool, block: np.uint32) -> np.uint32:
    pool.newer[pool.older[block]] = pool.newer[block]
    pool.older[pool.newer[block]] = pool.older[block]
    return block


@inlined
def _occupy(pool: Pool, block: np.uint32, size_class: int, nbytes: int) -> int:
    """Put a tensor in a block, and return how many bytes the block had to grow."""
    growth: int = max(nbytes - pool.capacity[block], 0)
    pool.capacity[block] += growth
    pool.content[block] = nbytes
    pool.block_class[block] = max(pool.block_class[block], size_class)
    return growth


@inlined
def _release(pool: Pool, block: np.uint32) -> int:
    head = pool.block_class[block]
    last = pool.older[head]
    pool.newer[last] = pool.older[head] = block
    pool.older[block], pool.newer[block] = last, head
    freed: int = pool.content[block]
    return freed
