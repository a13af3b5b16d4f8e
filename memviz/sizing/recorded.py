"""Whether what a snapshot recorded fits in another room."""

from dataclasses import replace

import numpy as np

from memviz.core.allocator_conf import AllocatorConf
from memviz.core.failures import EXPANDABLE, SnapshotVerdict
from memviz.core.timeline import Asked, Timeline
from memviz.core.topology import NOBODY, Integers
from memviz.iteration.caching import Requests, place
from memviz.sizing.capacity import Capacity
from memviz.sizing.verdicts import IterationVerdict
from memviz.support.units import Size, format_size

_HEADS = {True: "It fits in", False: "It does not fit in", None: "There is no verdict for"}


def judged(timeline: Timeline, capacity: Size | None) -> Timeline:
    """A snapshot's timeline with its `verdict`. Any other comes back as it is."""
    if capacity is None or timeline.asked is None:
        return timeline
    limit = Capacity.of(capacity)
    if timeline.verdict and timeline.verdict.capacity == limit.as_typed:
        return timeline
    room = limit.room(IterationVerdict)
    fits, why = _verdict(timeline, timeline.asked, room)
    where = f"{limit.label}, with nothing set aside for a CUDA context"
    if limit.card:
        where = f"the {limit.label}, which leaves PyTorch {format_size(room)}"
    words = f"{_HEADS[fits]} {where}: {why}."
    if timeline.failures and timeline.failures[-1].later_allocations:
        words += " A program that survives running out may do otherwise on another card."
    return replace(timeline, verdict=SnapshotVerdict(limit.as_typed, fits, words))


def _verdict(timeline: Timeline, asked: Asked, room: int) -> tuple[bool | None, str]:
    buffers, least, reserved = timeline.buffers, timeline.allocated_bytes, timeline.reserved_bytes
    nobody = np.full_like(asked.nbytes, NOBODY)
    rows = np.array([asked.nbytes, buffers.starts, buffers.ends, nobody, asked.streams])
    # A program that goes on may do without what it was refused.
    if fatal := next((each for each in timeline.failures[-1:] if not each.later_allocations), None):
        last = fatal.asked_bytes, fatal.step, fatal.step + 1, NOBODY, fatal.stream
        rows = np.column_stack([rows, last])
        least = max(least, fatal.allocated_bytes + fatal.asked_bytes)
    takes = "with the one that failed, " * (least > timeline.allocated_bytes)
    takes += f"its tensors take {format_size(least)} at once"
    if least > room:
        return False, f"{takes}, which is {format_size(least - room)} too much"
    if len(timeline.steps) == 1:
        return None, "the snapshot shows one moment, and no allocations"
    placed = _reserved_in(room, rows, asked.allocator) if reserved > room or fatal else [reserved]
    if placed and timeline.failures:
        return None, f"{takes}, but that is a lower bound, since it ran out of memory"
    if placed and reserved <= room:
        return True, f"what was recorded leaves {format_size(room - reserved)} to spare"
    if placed:
        why = (
            f"it reserved {format_size(reserved)} where there was room, but the allocator's model "
            f"gives back its cache and serves the same requests in {format_size(max(placed))}"
        )
    else:
        expands = _reserved_in(room, rows, asked.allocator._replace(expandable_segments=True))
        why = f"{takes}, but the allocator's model runs out by fragmentation"
        why += f". With {EXPANDABLE} it serves these requests" * bool(expands)
    if len(placed) == 1:
        return None, f"{why}. In some releases of PyTorch it runs out"
    if buffers.starts[0] == 0 and not fatal:
        return None, f"{why}. That is a guess, since the recording began with tensors on the card"
    return bool(placed), why


def _reserved_in(room: int, rows: Integers, conf: AllocatorConf) -> list[int]:
    """For each way of breaking ties that serves them all. A snapshot does not name its release."""
    placements = (
        place(Requests(*np.ascontiguousarray(rows)), room, conf, prefers_old=each)
        for each in (False, True)
    )
    return [each.reserved_bytes for each in placements if each]
