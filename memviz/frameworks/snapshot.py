"""What `torch.cuda.memory._snapshot` gives, as a Timeline. It needs no PyTorch.

A snapshot is the allocator's final state and the events that led there. The first events may be
missing, so the state at the start is found by undoing them.
"""

from bisect import bisect_right, insort
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import msgspec

from memviz.core.allocator_conf import AllocatorConf
from memviz.core.timeline import Timeline
from memviz.frameworks.recording import BEFORE, GAP, Recording, Site
from memviz.frameworks.stacks import Stacks
from memviz.iteration.caching import granted
from memviz.support.units import MIB, format_size

MOST_EVENTS = 4_000_000
OUT_OF_MEMORY = "out of memory"

Address = Annotated[int, msgspec.Meta(ge=0)]
Bytes = Annotated[int, msgspec.Meta(ge=0, le=1 << 42)]

_STAND_IN_ADDRESSES = 1 << 52
"""No real card has any as high, so a snapshot shows by itself that it was rehearsed."""
_EARLIER = Site("made before the recording")
_SLACK = MIB + 512
"""A buffer may be so much larger than its request."""
_RESERVES = {"segment_alloc": 1, "segment_map": 1, "segment_free": -1, "segment_unmap": -1}


_Taken = dict[int, tuple[int, bool]]
"""By address: the bytes of a stretch, and whether it is expandable."""
_Live = dict[int, tuple[int, Site]]


class SnapshotError(Exception):
    """Worded to follow the file's name."""


class _Piece(msgspec.Struct):
    size: Bytes
    state: str
    frames: Any = ()


class _Segment(msgspec.Struct):
    address: Address
    total_size: Bytes
    blocks: list[Any]
    device: int = 0
    is_expandable: bool = False


class _Event(msgspec.Struct, gc=False):
    action: str
    size: Bytes = 0
    addr: Address = 0
    frames: Any = ()
    user_metadata: Any = ""


class _Snapshot(msgspec.Struct):
    segments: list[Any]
    device_traces: list[Any] = []
    allocator_settings: dict[str, Any] = {}


@dataclass
class _Stretch:
    """A segment or, of an expandable one, all that is ever mapped."""

    block: int
    end: int
    is_expandable: bool
    live: list[int] = field(default_factory=list)


def timeline_of(
    snapshot: Any, name: str, device: int | None, known: Mapping[int, Site] | None = None
) -> Timeline:
    """`known` says, by address, what some of the memory that was there at the start holds."""
    replay = Replay()
    replay.play(snapshot, device, known or {})
    return replay.timeline(name)


def _conf_of(whole: _Snapshot) -> str:
    """The settings that decide how much a request was granted, if they can be read."""
    with suppress(ValueError):
        if type(text := whole.allocator_settings.get("PYTORCH_CUDA_ALLOC_CONF")) is str:
            return AllocatorConf.of_text(text).allocator_conf
    return ""


def _of_device(whole: _Snapshot, device: int | None) -> tuple[list[_Segment], list[_Event]]:
    traces = [each if type(each) is list else [] for each in whole.device_traces]
    listed = (each.get("blocks") for each in whole.segments if type(each) is dict)
    pieces = sum(len(each) for each in listed if type(each) is list)
    if pieces + max(map(len, traces), default=0) > MOST_EVENTS:
        raise SnapshotError(f"has more than the limit of {MOST_EVENTS:,} events and blocks")
    segments = msgspec.convert(whole.segments, list[_Segment])
    busy = {each.device: 0 for each in segments} | {at: len(t) for at, t in enumerate(traces) if t}
    device = max(busy, key=busy.__getitem__, default=0) if device is None else device
    if device not in busy:
        others = f", only for {', '.join(f'cuda:{each}' for each in busy)}" if busy else ""
        raise SnapshotError(f"has no memory for cuda:{device}{others}")
    events = msgspec.convert(traces[device] if busy[device] else [], list[_Event])
    return [each for each in segments if each.device == device], events


class Replay:
    """Plays one snapshot or, of a long run, several with gaps between them."""

    def __init__(self, site_of: Callable[[Any, str], Site] | None = None) -> None:
        """`site_of` is given the frames of an allocation, and the note that was set for it."""
        self.recording, self.most_reserved = Recording(), 0
        self._site_of, self._conf, self._stacks, self._has_stacks = site_of, "", Stacks(), False
        self._stretches: dict[int, _Stretch] = {}
        self._addresses: list[int] = []
        self._is_rehearsed = False

    def play(self, snapshot: Any, device: int | None, known: Mapping[int, Site]) -> None:
        try:
            parts = {"segments": snapshot} if type(snapshot) is list else snapshot
            whole = msgspec.convert(parts, _Snapshot)
            segments, events = _of_device(whole, device)
            self._conf, self._stacks = _conf_of(whole), Stacks()
            self._has_stacks = any(event.frames for event in events)
            self._resume(*self._start_of(segments, events), known)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise SnapshotError(
                f"is no PyTorch memory snapshot, or a damaged one: {error}"
            ) from None
        changes = (_RESERVES.get(event.action, 0) * event.size for event in events)
        self._follow(events, sum(each.total_size for each in segments) - sum(changes))

    def timeline(self, name: str) -> Timeline:
        if self.recording.is_empty:
            raise SnapshotError("shows no memory in use. Dump it while the model is on the card")
        timeline = self.recording.timeline(name, "cuda", self.most_reserved)
        origin = msgspec.structs.replace(timeline.origin, rehearsed=self._is_rehearsed)
        if fault := timeline.fault():
            raise SnapshotError(f"is a damaged snapshot: {fault}")
        return replace(timeline, origin=origin)

    def _start_of(self, segments: list[_Segment], events: list[_Event]) -> tuple[_Taken, _Live]:
        taken = {each.address: each.total_size for each in segments if not each.is_expandable}
        live = self._final_pieces(segments)
        for event in reversed(events):
            match event.action:
                case "alloc":
                    live.pop(event.addr, None)
                case "free_completed":
                    live[event.addr] = event.size, _EARLIER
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
            self._allocate(at, live[at][0], site)

    def _follow(self, events: list[_Event], reserved: int) -> None:
        most, phase, pending = reserved, BEFORE, list[_Event]()
        for event in events:
            reserved += _RESERVES.get(event.action, 0) * event.size
            most = max(most, reserved)
            match event.action:
                case "alloc":
                    self.recording.step(site := self._site(event))
                    while pending:
                        self._take(pending[-1].addr, pending.pop().size)
                    self._allocate(event.addr, event.size, site)
                    phase = site.phase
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
        self.most_reserved = max(self.most_reserved, most)

    def _final_pieces(self, segments: list[_Segment]) -> _Live:
        live = {}
        for segment in segments:
            address = segment.address
            for piece in msgspec.convert(segment.blocks, list[_Piece]):
                if piece.state != "inactive":
                    live[address] = piece.size, self._earlier(piece.frames)
                address += piece.size
        return live

    def _site(self, event: _Event) -> Site:
        if self._site_of:
            return self._site_of(event.frames, event.user_metadata)
        if not self._has_stacks:
            return Site("no stack was recorded", "")
        return self._stacks.site(event.frames if type(event.frames) is list else ())

    def _earlier(self, frames: Any) -> Site:
        """The final state may know what made it."""
        site = self._stacks.site(frames) if type(frames) is list else _EARLIER
        return _EARLIER if site.name == site.phase else site

    def _take(self, address: int, nbytes: int, *, is_expandable: bool = False) -> None:
        if address not in self._stretches:
            insort(self._addresses, address)
        self._is_rehearsed |= address >= _STAND_IN_ADDRESSES
        block = self.recording.take_block(nbytes)
        self._stretches[address] = _Stretch(block, address + nbytes, is_expandable)

    def _around(self, address: int) -> tuple[int, _Stretch]:
        at = bisect_right(self._addresses, address) - 1
        if at < 0 or address >= self._stretches[self._addresses[at]].end:
            raise SnapshotError("is a damaged snapshot: a tensor lies outside every segment")
        return self._addresses[at], self._stretches[self._addresses[at]]

    def _allocate(self, address: int, requested: int, site: Site) -> None:
        """Events give the request. What it was granted follows from the free piece that it met."""
        start, stretch = self._around(address)
        at = bisect_right(stretch.live, address)
        free = (stretch.live[at] if at < len(stretch.live) else stretch.end) - address
        stretch.live.insert(at, address)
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
