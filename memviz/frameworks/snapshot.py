"""What `torch.cuda.memory._snapshot` gives, as a Timeline. It needs no PyTorch.

A snapshot is the allocator's final state and the events that led there. The first events may be
missing, so the state at the start is found by undoing them.
"""

from bisect import bisect_right, insort
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from itertools import count
from operator import sub
from typing import Any

import msgspec
import numpy as np

from memviz.core.allocator_conf import AllocatorConf
from memviz.core.failures import EXPANDABLE, Failure
from memviz.core.timeline import Asked, Timeline
from memviz.frameworks.recording import BEFORE, GAP, Recording, Site, with_failures
from memviz.frameworks.snapshot_parts import Event, Piece, Segment, SnapshotError, parts_of
from memviz.frameworks.stacks import Stacks
from memviz.iteration.caching import granted
from memviz.support.units import MIB, format_size

OUT_OF_MEMORY = "out of memory"

_STAND_IN_ADDRESSES = 1 << 52
"""No real card has any as high, so a snapshot shows by itself that it was rehearsed."""
_MOST_FAILURES = 100
"""Each takes a look at every buffer, so only the last are explained."""
_EARLIER = Site("made before the recording")
_LARGEST_SMALL = MIB
_SLACK = MIB + 512
"""A buffer may be so much larger than its request."""
_RESERVES = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


_Taken = dict[int, tuple[int, bool]]
"""By address: the bytes of a stretch, and whether it is expandable."""
_Live = dict[int, tuple[int, Site, int]]
"""By address: the bytes of a buffer, what made it, and its stream."""


@dataclass
class _Stretch:
    """A segment or, of an expandable one, all that is ever mapped."""

    block: int
    end: int
    is_expandable: bool
    live: list[int] = field(default_factory=list)
    pool: tuple[int, bool] | None = None
    """The stream of its requests, and whether they are small."""


def timeline_of(
    snapshot: Any, name: str, device: int | None, known: Mapping[int, Site] | None = None
) -> Timeline:
    """`known` says, by address, what some of the memory that was there at the start holds."""
    replay = Replay()
    replay.play(snapshot, device, known or {})
    return replay.timeline(name)


def whole_timeline_of(snapshot: Any, name: str, device: int | None) -> Timeline:
    """With its requests and those that failed."""
    replay = Replay()
    replay.play(snapshot, device, {})
    if replay.recording.is_empty and replay.failures:
        raise SnapshotError(f"shows no memory in use. {replay.failures[-1]}".removesuffix("."))
    return replay.timeline(name, with_requests=True)


class Replay:
    """Plays one snapshot or, of a long run, several with gaps between them."""

    def __init__(self, site_of: Callable[[Any, str], Site] | None = None) -> None:
        """`site_of` is given the frames of an allocation, and the note that was set for it."""
        self.recording, self.most_reserved = Recording(), 0
        self._site_of, self._conf, self._stacks, self._has_stacks = site_of, "", Stacks(), False
        self._stretches: dict[int, _Stretch] = {}
        self._addresses: list[int] = []
        self._is_rehearsed = self._expands = self._can_expand = False
        self._requests: list[tuple[int, int]] = []
        """For each buffer, the bytes that were asked for and the stream."""
        self._streams: defaultdict[int, int] = defaultdict(count().__next__)
        """A number for each of CUDA's handles."""
        self.failures: list[Failure] = []

    def play(self, snapshot: Any, device: int | None, known: Mapping[int, Site]) -> None:
        try:
            segments, events, self._conf = parts_of(snapshot, device)
            self._stacks, self._has_stacks = Stacks(), any(event.frames for event in events)
            self._can_expand = all(each.is_expandable is not None for each in segments)
            final = self._final_pieces(segments)
            self._resume(*self._start_of(segments, events, dict(final)), known)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise SnapshotError(
                f"is no PyTorch memory snapshot, or a damaged one: {error}"
            ) from None
        changes = (_RESERVES.get(event.action, 0) * event.size for event in events)
        self._follow(events, sum(each.total_size for each in segments) - sum(changes))
        if not (self._has_stacks or self._site_of):  # as PyTorch 2.0 records by default
            self.recording.rename({at: s for at, (_, s, _) in final.items() if s != _EARLIER})

    def timeline(self, name: str, *, with_requests: bool = False) -> Timeline:
        if self.recording.is_empty:
            raise SnapshotError("shows no memory in use. Dump it while the model is on the card")
        timeline = self.recording.timeline(name, "cuda", self.most_reserved)
        origin = msgspec.structs.replace(timeline.origin, rehearsed=self._is_rehearsed)
        if with_requests:
            nbytes, streams = np.array(self._requests, dtype=np.int64).T
            asked = Asked(nbytes, streams, AllocatorConf(self._expands, self._conf))
            timeline = with_failures(replace(timeline, asked=asked), tuple(self.failures))
        if fault := timeline.fault():
            raise SnapshotError(f"is a damaged snapshot: {fault}")
        return replace(timeline, origin=origin)

    def _start_of(
        self, segments: list[Segment], events: list[Event], live: _Live
    ) -> tuple[_Taken, _Live]:
        taken = {each.address: each.total_size for each in segments if not each.is_expandable}
        for event in reversed(events):
            match event.action:
                case "alloc":
                    live.pop(event.addr, None)
                case "free_completed":
                    live[event.addr] = event.size, _EARLIER, event.stream
                case "segment_alloc":
                    taken.pop(event.addr, None)
                case "segment_free":
                    taken[event.addr] = event.size
        mapped = [(each.address, each.total_size) for each in segments if each.is_expandable]
        mapped += [(e.addr, e.size) for e in events if e.action.endswith("map")]
        stretches = {address: (nbytes, True) for address, nbytes in _joined(mapped)}
        return stretches | {address: (nbytes, False) for address, nbytes in taken.items()}, live

    def _resume(self, taken: _Taken, live: _Live, known: Mapping[int, Site]) -> None:
        """What is still where it was at the end of the last snapshot stays one buffer."""
        before = self.recording.live()
        same = {at for at in before.keys() & live if 0 <= before[at][0] - live[at][0] <= _SLACK}
        for address, stretch in list(self._stretches.items()):
            stays = taken.get(address) == (stretch.end - address, stretch.is_expandable)
            for at in [at for at in stretch.live if not (stays and at in same)]:
                self._free(at)
            if not stays:
                self._release(address)
        new = sorted(live.keys() - self.recording.live(), reverse=True)  # each ends by the next
        if before and (new or taken.keys() - self._stretches):
            self.recording.step(GAP)
        for address, (nbytes, is_expandable) in taken.items():
            if address not in self._stretches:
                self._take(address, nbytes, is_expandable=is_expandable)
        for at in new:
            site = before[at][1] if at in same else known.get(at, live[at][1])
            self._allocate(at, live[at][0], site, live[at][2])

    def _follow(self, events: list[Event], reserved: int) -> None:
        most, phase, pending = reserved, BEFORE, list[Event]()
        left, number = Counter(event.action for event in events), 0
        for event in events:
            reserved += _RESERVES.get(event.action, 0) * event.size
            most = max(most, reserved)
            match event.action:
                case "alloc":
                    self.recording.step(site := self._site(event))
                    while pending:
                        self._take(pending[-1].addr, pending.pop().size)
                    self._allocate(event.addr, event.size, site, event.stream)
                    phase, left["alloc"] = site.phase, left["alloc"] - 1
                case "free_completed":
                    self._free(event.addr)
                case "segment_alloc":
                    pending.append(event)
                case "segment_free" if event.addr in self._stretches:
                    self._release(event.addr)
                case "oom":
                    self.recording.step(
                        Site(f"{OUT_OF_MEMORY} for {format_size(event.size)}", phase)
                    )
                    if (number := number + 1) > left["oom"] - _MOST_FAILURES:
                        self.failures.append(self._failure(event, number, reserved, left["alloc"]))
        self.most_reserved = max(self.most_reserved, most)

    def _failure(self, event: Event, number: int, reserved: int, later: int) -> Failure:
        live, own, site = self.recording.live(), list[int](), self._site(event)
        for address, stretch in self._stretches.items():
            if stretch.pool == (event.stream, event.size <= _LARGEST_SMALL):
                starts = sorted(live.keys() & stretch.live)
                ends = [address, *(at + live[at][0] for at in starts)]
                own += map(sub, [*starts, stretch.end], ends)
        own = [each for each in own if each < event.size]  # a larger one is a CUDA graph's
        allocated = sum(nbytes for nbytes, _ in live.values())
        idle = max(reserved - allocated, 0)
        setting = EXPANDABLE if self._can_expand else "max_split_size_mb:128"
        return Failure(
            number=number,
            step=len(self.recording) - 1,
            where=" at ".join(dict.fromkeys((site.phase, site.name))) if site.phase else "",
            stream=self._streams[event.stream],
            asked_bytes=event.size,
            allocated_bytes=allocated,
            card_free_bytes=event.device_free,
            idle_bytes=idle,
            elsewhere_bytes=0 if self._expands else max(idle - sum(own), 0),
            largest_piece_bytes=None if self._expands else max([0, *own]),
            setting="" if self._expands else setting,
            later_allocations=later,
        )

    def _final_pieces(self, segments: list[Segment]) -> _Live:
        live = {}
        for segment in segments:
            address = segment.address
            for piece in msgspec.convert(segment.blocks, list[Piece]):
                if piece.state != "inactive":
                    live[address] = piece.size, self._earlier(piece), segment.stream
                address += piece.size
        return live

    def _site(self, event: Event) -> Site:
        if self._site_of:
            return self._site_of(event.frames, event.user_metadata)
        if not self._has_stacks:
            return Site("no stack was recorded", "")
        return self._stacks.site(event.frames if type(event.frames) is list else ())

    def _earlier(self, piece: Piece) -> Site:
        """The final state may know what made it."""
        frames = piece.history[0].frames if piece.history else piece.frames
        site = self._stacks.site(frames) if type(frames) is list else _EARLIER
        # A history is kept only while recording, so there an empty stack is backward's thread.
        return _EARLIER if site.name == site.phase and not piece.history else site

    def _take(self, address: int, nbytes: int, *, is_expandable: bool = False) -> None:
        if address not in self._stretches:
            insort(self._addresses, address)
        self._is_rehearsed |= address >= _STAND_IN_ADDRESSES
        self._expands |= is_expandable
        block = self.recording.take_block(nbytes)
        self._stretches[address] = _Stretch(block, address + nbytes, is_expandable)

    def _around(self, address: int) -> tuple[int, _Stretch]:
        at = bisect_right(self._addresses, address) - 1
        if at < 0 or address >= self._stretches[self._addresses[at]].end:
            raise SnapshotError("is a damaged snapshot: a tensor lies outside every segment")
        return self._addresses[at], self._stretches[self._addresses[at]]

    def _allocate(self, address: int, requested: int, site: Site, stream: int) -> None:
        """Events give the request. What it was granted follows from the free piece that it met."""
        start, stretch = self._around(address)
        at = bisect_right(stretch.live, address)
        free = (stretch.live[at] if at < len(stretch.live) else stretch.end) - address
        stretch.live.insert(at, address)
        stretch.pool = stream, requested <= _LARGEST_SMALL
        self._requests.append((requested, self._streams[stream]))
        nbytes = granted(requested, free, is_expandable=stretch.is_expandable, conf=self._conf)
        self.recording.allocate(site, address, nbytes, stretch.block, address - start)

    def _free(self, address: int) -> None:
        if self.recording.free(address) is not None and (live := self._around(address)[1].live):
            del live[bisect_right(live, address) - 1]

    def _release(self, address: int) -> None:
        self._addresses.remove(address)
        self.recording.release_block(self._stretches.pop(address).block)


def _joined(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    """Addresses and sizes, with those that touch made one."""
    joined: list[tuple[int, int]] = []
    for address, nbytes in sorted(ranges):
        if joined and address <= sum(joined[-1]):
            start, before = joined.pop()
            address, nbytes = start, max(before, address + nbytes - start)
        joined.append((address, nbytes))
    return joined
