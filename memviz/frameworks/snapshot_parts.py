"""The parts of what `torch.cuda.memory._snapshot` gives, with their types checked."""

from contextlib import suppress
from typing import Annotated, Any

import msgspec

from memviz.core.allocator_conf import AllocatorConf
from memviz.core.failures import Count

MOST_EVENTS = 4_000_000

Address = Annotated[int, msgspec.Meta(ge=0)]
_MOST_BYTES = 1 << 42
Bytes = Annotated[int, msgspec.Meta(ge=0, le=_MOST_BYTES)]


class SnapshotError(Exception):
    """Worded to follow the file's name."""


class _Origin(msgspec.Struct):
    frames: Any = ()


class Piece(msgspec.Struct):
    size: Bytes
    state: str
    frames: Any = ()
    history: list[_Origin] = []
    """Before PyTorch 2.1 it has the frames. The first entry is the piece's present tensor."""


class Segment(msgspec.Struct):
    address: Address
    total_size: Bytes
    blocks: list[Any]
    device: int = 0
    stream: int = 0
    is_expandable: bool | None = None
    """None before PyTorch 2.1, which has no such segments."""


class Event(msgspec.Struct, gc=False):
    action: str
    size: Count = 0
    """A request that failed may be larger than any card."""
    addr: Address = 0
    stream: int = 0
    device_free: Count = 0
    frames: Any = ()
    user_metadata: Any = ""


class _Snapshot(msgspec.Struct):
    segments: list[Any]
    device_traces: list[Any] = []
    allocator_settings: dict[str, Any] = {}


def parts_of(snapshot: Any, device: int | None) -> tuple[list[Segment], list[Event], str]:
    """One card's final segments and its events, and the allocator's settings."""
    parts = {"segments": snapshot} if type(snapshot) is list else snapshot
    whole = msgspec.convert(parts, _Snapshot)
    return *_of_device(whole, device), _conf_of(whole)


def _conf_of(whole: _Snapshot) -> str:
    """The settings that decide how much a request was granted, if they can be read."""
    with suppress(ValueError):
        if type(text := whole.allocator_settings.get("PYTORCH_CUDA_ALLOC_CONF")) is str:
            return AllocatorConf.of_text(text).allocator_conf
    return ""


def _of_device(whole: _Snapshot, device: int | None) -> tuple[list[Segment], list[Event]]:
    traces = [each if type(each) is list else [] for each in whole.device_traces]
    listed = (each.get("blocks") for each in whole.segments if type(each) is dict)
    pieces = sum(len(each) for each in listed if type(each) is list)
    if pieces + max(map(len, traces), default=0) > MOST_EVENTS:
        raise SnapshotError(f"has more than the limit of {MOST_EVENTS:,} events and blocks")
    segments = msgspec.convert(whole.segments, list[Segment])
    busy = {each.device: 0 for each in segments} | {at: len(t) for at, t in enumerate(traces) if t}
    if device is None:
        distinct = {
            id(each): at for at, each in enumerate(traces)
        }.values()  # a file may repeat one
        failed = [at for at in distinct if _ran_out(traces[at])]
        device = max(failed or busy, key=busy.__getitem__, default=0)
    if device not in busy:
        others = f", only for {', '.join(f'cuda:{each}' for each in busy)}" if busy else ""
        raise SnapshotError(f"has no memory for cuda:{device}{others}")
    events = msgspec.convert(traces[device] if busy[device] else [], list[Event])
    if any(each.size > _MOST_BYTES and each.action != "oom" for each in events):
        raise SnapshotError("is a damaged snapshot: an event is larger than any card")
    return [each for each in segments if each.device == device], events


def _ran_out(events: list[Any]) -> bool:
    return any(type(each) is dict and each.get("action") == "oom" for each in events)
