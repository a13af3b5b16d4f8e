"""`read_snapshot`: the file that PyTorch's memory recorder writes."""

import io
import pickle
import re
from pathlib import Path
from typing import Any

from memviz.core.timeline import Timeline
from memviz.frameworks.snapshot import whole_timeline_of
from memviz.frameworks.snapshot_parts import MOST_EVENTS, SnapshotError
from memviz.sizing.recorded import judged
from memviz.support.errors import FileError
from memviz.support.files import PICKLE_START, FilePath, read_bytes
from memviz.support.units import MIB, Size, card_index

MOST_SNAPSHOT_BYTES = 1024 * MIB

_DAMAGED = "is a truncated or damaged pickle, or holds more than a snapshot's lists and dicts"
_MOST_CONTAINERS = 8 * MOST_EVENTS
"""A list or a dict takes one byte in the file, and 60 in memory."""
_COUNTED = b"(?:%b)" % b"|".join(b"\\x%02x.{%d}" % (n, n) for n in range(256))
"""A byte, and so many more."""
_HARMLESS = re.compile(
    rb"""(?: [\]}(aesuN)\x88\x89\x94] | [hq]. | j.{4}   # containers, constants and the memo
    | (?: %(number)b (?:\x95.{8})? ){2} \x86           # the one kind of tuple: a pool's id
    | %(number)b | \x8c %(counted)b | [G\x95].{8} | \x80. ){0,4096}"""
    % {b"counted": _COUNTED, b"number": rb"(?: K. | M.. | J.{4} | \x8a %b )" % _COUNTED},
    re.DOTALL | re.VERBOSE,
)
"""A run of opcodes, as `pickletools` lists them."""
_ENDS = (pickle.STOP, pickle.GLOBAL, pickle.STACK_GLOBAL)


class _Whole(io.BytesIO):
    """Given a frame at a time, the unpickler would skip bytes where a frame's length is wrong."""

    def peek(self, _: int) -> bytes:
        return self.getvalue()[self.tell() :]


class _PlainData(pickle.Unpickler):
    """Without a global, a pickle can call nothing."""

    def find_class(self, module: str, name: str) -> Any:
        raise SnapshotError(
            f"would run {f'{module}.{name}'!r:.80} when opened. A memory snapshot is plain data, "
            "so this is none"
        )


def read_snapshot(
    path: FilePath, device: int | str | None = None, *, capacity: Size | None = None
) -> Timeline:
    """Open what `torch.cuda.memory._dump_snapshot` wrote. It needs no PyTorch and runs no code.

    `device` chooses among several cards. By default it is one that ran out of memory, or else the
    one with most events. With a `capacity`, a size or a card's name, the timeline has a `verdict`.
    """
    index = device if device is None or isinstance(device, int) else card_index(str(device))
    try:
        snapshot = _unpickled(read_bytes(path, MOST_SNAPSHOT_BYTES, expected=PICKLE_START))
        timeline = whole_timeline_of(
            snapshot, Path(Path(path).name.removesuffix(".gz")).stem, index
        )
    except SnapshotError as error:
        raise FileError(f"{path} {error}.") from None
    return judged(timeline, capacity)


def _unpickled(content: bytes) -> Any:
    if not content.startswith(PICKLE_START):
        raise SnapshotError("is no pickle, as a snapshot is" if content else "is empty")
    _require_harmless(content)
    try:
        return _PlainData(_Whole(content)).load()
    except SnapshotError:
        raise
    except MemoryError:
        raise SnapshotError("takes more memory to open than there is") from None
    except Exception:  # a damaged pickle may raise anything
        raise SnapshotError(_DAMAGED) from None


def _require_harmless(content: bytes) -> None:
    """The unpickler trusts any length or memo index, and hashing nested tuples can crash it."""
    if sum(map(content.count, (pickle.EMPTY_DICT, pickle.EMPTY_LIST))) > _MOST_CONTAINERS:
        raise SnapshotError(f"has more than the limit of {_MOST_CONTAINERS:,} lists and dicts")
    at = 0
    while (opcode := content[at : at + 1]) not in _ENDS:
        argument = int.from_bytes(content[at + 1 : at + 5], "little")
        if opcode == pickle.BINUNICODE:
            at += 5 + argument
        elif opcode == pickle.LONG_BINPUT and argument < at:
            at += 5
        elif (run := _HARMLESS.match(content, at)) and run.end() > at:
            at = run.end()
        else:
            raise SnapshotError(_DAMAGED)
