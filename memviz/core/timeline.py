"""`Timeline`: what is in memory when, as plain data. Whatever shows lifetimes reads only this."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cached_property, lru_cache
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from msgspec import Struct, structs

from memviz.core.allocator_conf import AllocatorConf, tuning_of
from memviz.core.failures import Failure, SnapshotVerdict
from memviz.core.formats import encoded, open_record, save_record
from memviz.core.topology import NOBODY, Integers
from memviz.support.errors import FileError
from memviz.support.files import FilePath, read_json
from memviz.support.table import Table
from memviz.support.units import MOST_BYTES, Shape, format_size

T = TypeVar("T")

FORWARD, BACKWARD, OPTIMIZER = "forward", "backward", "optimizer"
LOADING, EVALUATION = "loading", "evaluation"
_BLOCK_NUMBER = re.compile(r"(?<![^.])\d+(?=[.:]|$)")


class Use(IntEnum):
    """The role of a buffer. The numbers are saved, so new ones go last."""

    KEPT = 0
    RECOMPUTED = 1
    GRADIENT = 2
    SHORT_LIVED = 3
    WEIGHT = 4
    WEIGHT_GRADIENT = 5
    OPTIMIZER_STATE = 6
    INPUT = 7
    WORKSPACE = 8
    OTHER = 9

    @property
    def label(self) -> str:
        return "short-lived" if self is Use.SHORT_LIVED else self.name.lower().replace("_", " ")


_PARTS = {
    "inputs": [Use.INPUT],
    "weights": [Use.WEIGHT],
    "gradients": [Use.WEIGHT_GRADIENT],
    "optimizer state": [Use.OPTIMIZER_STATE],
    "feature maps": [Use.KEPT, Use.RECOMPUTED, Use.GRADIENT, Use.SHORT_LIVED],
    "workspace": [Use.WORKSPACE],
    "other": [Use.OTHER],
}


class Origin(Struct, frozen=True):
    """What kind of figures these are."""

    recorded: bool = False
    device: str = ""
    """`cpu` or `cuda`, where that matters."""
    what_if: bool = False
    """They are of a plan that cannot be applied."""
    unconfirmed: str = ""
    """What in them has never been held against a real run."""
    rehearsed: bool = False
    """They were recorded on the stand-in for a card."""
    assumed: str = ""
    """Of a prediction: its Setup, in words."""

    @property
    def label(self) -> str:
        remark = "what-if" if self.what_if else self.device.upper()
        remark += f", {self.unconfirmed} unconfirmed" if self.unconfirmed else ""
        return self.kind + (f" ({remark})" if remark else "")

    @property
    def kind(self) -> str:
        return "rehearsed" if self.rehearsed else "recorded" if self.recorded else "predicted"

    @property
    def heading(self) -> str:
        return self.label[0].upper() + self.label[1:]

    @property
    def step_label(self) -> str:
        return "Step (allocations made)" if self.recorded else "Step (operators run)"


class Coded(Struct, Generic[T], frozen=True):
    """A column whose rows share their values: row `n` is `values[codes[n]]`."""

    values: Sequence[T]
    codes: Integers

    @classmethod
    def of(cls, column: Iterable[T]) -> "Coded[T]":
        numbers: dict[T, int] = {}
        codes = [numbers.setdefault(each, len(numbers)) for each in column]
        return cls(list(numbers), np.array(codes, dtype=np.int64))

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, row: int) -> T:
        return self.values[int(self.codes[row])]

    def take(self, rows: Integers) -> list[T]:
        return [self.values[code] for code in self.codes[rows].tolist()]


class Steps(Struct, frozen=True):
    """Columns, with a row for each thing that the device does, in order."""

    names: Coded[str]
    phases: Coded[str]
    stages: Coded[str]
    again: Integers
    """1 where the step repeats an earlier one, and else 0."""

    def __len__(self) -> int:
        return len(self.names)

    def name(self, step: int) -> str:
        return self.names[step] + " (again)" * int(self.again[step])


class Buffers(Struct, frozen=True):
    """Columns, with a row for each tensor that has memory of its own, in the order of birth.

    A buffer lives over the half-open steps [start, end). One that is overwritten ends where its
    successor starts. A view has no row: it lengthens the life of the tensor that it shows.
    """

    names: Coded[str]
    types: Coded[tuple[Shape | None, str]]
    """The shape and dtype, where they are known."""
    nbytes: Integers
    starts: Integers
    ends: Integers
    roles: Integers
    """Each is a `Use`."""
    reasons: Coded[str]
    """Why it lasts as long as it does. `{}` stands for the step that reads it last."""
    last_readers: Integers
    """That step, or `NOBODY`."""
    overwritten: Integers
    """The buffer whose memory it took over in place, or `NOBODY`."""
    blocks: Integers
    offsets: Integers
    """Its place in memory: so many bytes into that block."""

    def __len__(self) -> int:
        return len(self.names)

    def take(self, rows: Integers) -> "Buffers":
        """A copy of those. What refers to other buffers is left as it is."""
        columns: list[Any] = [
            Coded(each.values, each.codes[rows]) if isinstance(each, Coded) else each[rows]
            for each in structs.astuple(self)
        ]
        return Buffers(*columns)


class Blocks(Struct, frozen=True):
    """Columns, with a row for each stretch of memory that the allocator takes from the device."""

    nbytes: Integers
    starts: Integers
    ends: Integers

    @classmethod
    def lasting(cls, nbytes: Integers, steps: int) -> "Blocks":
        return cls(nbytes, np.zeros_like(nbytes), np.full_like(nbytes, steps))

    def __len__(self) -> int:
        return len(self.nbytes)


class Asked(Struct, frozen=True):
    """For each buffer of a snapshot, its request before any rounding. Streams count from 0."""

    nbytes: Integers
    streams: Integers
    allocator: AllocatorConf


class Holder(NamedTuple):
    """Buffers that are alike, and alive at the peak."""

    name: str
    role: Use
    buffers: int
    nbytes: int


class _Same(NamedTuple):
    """A key that stands for this very list, which may be too long to hash at every move."""

    values: Sequence[str]

    def __hash__(self) -> int:
        return id(self.values)


def _totals(groups: Integers, nbytes: Integers, count: int) -> Integers:
    """`bincount` sums in floating point, which is exact for each half of a size."""
    high, low = (np.bincount(groups, half, count) for half in (nbytes >> 28, nbytes & 0xFFF_FFFF))
    return np.asarray((high.astype(np.int64) << 28) + low.astype(np.int64))


@lru_cache(maxsize=4)  # the plans of one graph share their names
def _patterns(names: _Same) -> Coded[str]:
    """Each name with a star for the number of its block."""
    return Coded.of(_BLOCK_NUMBER.sub("*", name) for name in names.values)


@dataclass(frozen=True, repr=False, eq=False)
class Timeline:
    """Steps, and the buffers that live through them."""

    name: str
    origin: Origin
    steps: Steps
    buffers: Buffers
    blocks: Blocks
    reserved_bytes: int
    """The most that the allocator takes from the device."""
    asked: Asked | None = None
    failures: tuple[Failure, ...] = ()
    verdict: SnapshotVerdict | None = None
    """Only a snapshot has these three. A Run has its own words for them."""

    def __repr__(self) -> str:
        figures = (
            f"<Timeline of {self.name}, {self.origin.label}: {self.figures_text}, "
            f"{len(self.buffers):,} buffers over {len(self.steps):,} steps>"
        )
        return "\n".join([*self.findings(), figures, self.origin.assumed]).rstrip()

    def findings(self) -> list[str]:
        """What every view says first: the last request that failed, and the verdict."""
        return [*map(str, self.failures[-1:]), *([self.verdict.words] if self.verdict else [])]

    @property
    def figures_text(self) -> str:
        allocated, reserved = map(format_size, (self.allocated_bytes, self.reserved_bytes))
        return f"{allocated} allocated" + f", {reserved} reserved" * (reserved != allocated)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Timeline) and encoded(self._figures) == encoded(other._figures)

    @property
    def _figures(self) -> "Timeline":
        return replace(self, origin=structs.replace(self.origin, assumed=""))

    @cached_property
    def curve(self) -> Integers:
        """The bytes in use at each step."""
        return self.curve_of(np.arange(len(self.buffers)))

    def curve_of(self, rows: Integers) -> Integers:
        """The bytes that these buffers take at each step."""
        nbytes, count = self.buffers.nbytes[rows], len(self.steps) + 1
        born, dead = (
            _totals(e[rows], nbytes, count) for e in (self.buffers.starts, self.buffers.ends)
        )
        return np.asarray(np.cumsum(born - dead)[:-1])

    @property
    def peak_step(self) -> int:
        return int(self.curve.argmax())

    @property
    def allocated_bytes(self) -> int:
        """The most that is in use at one moment."""
        return int(self.curve.max())

    @cached_property
    def peak_rows(self) -> Integers:
        """The buffers that are alive at that moment, largest first."""
        buffers, step = self.buffers, self.peak_step
        alive = np.flatnonzero((buffers.starts <= step) & (step < buffers.ends))
        return alive.take(np.argsort(-buffers.nbytes[alive], kind="stable"))

    def tensors(self) -> Table:
        """One row for each tensor with memory of its own. It lives over the steps [start, end)."""
        return self._table(np.arange(len(self.buffers)))

    def at_peak(self) -> Table:
        """What is alive when most is, largest first."""
        return self._table(self.peak_rows)

    def holder_groups(self, most: int | None = None) -> list[Holder]:
        """The largest first."""
        rows, names = self.peak_rows, self.buffers.names
        patterns = _patterns(_Same(names.values))
        keys = patterns.codes[names.codes[rows]] * len(Use) + self.buffers.roles[rows]
        _, firsts, groups, counts = np.unique(
            keys, return_index=True, return_inverse=True, return_counts=True
        )
        totals = _totals(groups, self.buffers.nbytes[rows], len(counts))
        return [
            Holder(
                patterns[names.codes[row]] if counts[group] > 1 else names[row],
                Use(self.buffers.roles[row]),
                int(counts[group]),
                int(totals[group]),
            )
            for group in np.lexsort((firsts, -totals))[:most]
            for row in [rows[firsts[group]]]
        ]

    def holders(self) -> Table:
        """`at_peak` in groups: by the line that made them, or by their name in a repeated block."""
        rows = [(name, role.label, *figures) for name, role, *figures in self.holder_groups()]
        table = Table(rows, columns=["tensor", "role", "count", "bytes"])
        return Table(table.assign(share=table["bytes"] / self.allocated_bytes))

    def breakdown(self) -> Table:
        """The parts of `reserved_bytes` at the peak. Feature maps include their gradients."""
        roles, nbytes = self.buffers.roles[self.peak_rows], self.buffers.nbytes[self.peak_rows]
        parts = {part: int(nbytes[np.isin(roles, uses)].sum()) for part, uses in _PARTS.items()}
        parts["allocator waste"] = self.reserved_bytes - self.allocated_bytes
        table = Table({"bytes": parts}).rename_axis("part")
        return Table(table.assign(share=table["bytes"] / self.reserved_bytes))

    def save(self, path: FilePath) -> None:
        """Write the timeline as JSON, gzipped if the name ends in `.gz`."""
        save_record(path, "timeline", self)

    @classmethod
    def load(cls, path: FilePath) -> "Timeline":
        timeline = open_record(read_json(path), path, "timeline", cls)
        if fault := timeline.fault():
            raise FileError(f"{path} is a damaged timeline: {fault}.")
        return timeline

    def _table(self, rows: Integers) -> Table:
        buffers, types = self.buffers, self.buffers.types.take(rows)
        readers, overwritten = buffers.last_readers[rows], buffers.overwritten[rows]
        return Table(
            {
                "tensor": buffers.names.take(rows),
                "stage": self.steps.stages.take(buffers.starts[rows]),
                "role": Coded([use.label for use in Use], buffers.roles).take(rows),
                "shape": [shape for shape, _ in types],
                "dtype": [dtype for _, dtype in types],
                "bytes": buffers.nbytes[rows],
                "start": buffers.starts[rows],
                "end": buffers.ends[rows],
                "needed_by": ["" if step == NOBODY else self.steps.name(step) for step in readers],
                "block": buffers.blocks[rows],
                "overwrites": ["" if row == NOBODY else buffers.names[row] for row in overwritten],
            }
        )

    def fault(self) -> str:
        """The first inconsistency, if there is one."""
        steps, buffers, blocks = self.steps, self.buffers, self.blocks
        columns = [
            [getattr(rows, name) for name in rows.__struct_fields__]
            for rows in (steps, buffers, blocks)
        ]
        if not (steps and buffers) or any(len(set(map(len, each))) > 1 for each in columns):
            return "its columns are empty or differ in length"
        coded = [each for each in columns[0] + columns[1] if isinstance(each, Coded)]
        ranges: list[tuple[Integers, int, int | Integers]] = [
            *((each.codes, 0, len(each.values)) for each in coded),
            (steps.again, 0, 2),
            (buffers.starts, 0, buffers.ends),
            (buffers.ends, 1, len(steps) + 1),
            (buffers.roles, 0, len(Use)),
            (buffers.last_readers, NOBODY, len(steps)),
            (buffers.overwritten, NOBODY, len(buffers)),
            (buffers.blocks, 0, len(blocks)),
            (blocks.starts, 0, blocks.ends),
            (blocks.ends, 1, len(steps) + 1),
            *((each, 0, MOST_BYTES) for each in (buffers.nbytes, buffers.offsets, blocks.nbytes)),
        ]
        if not all(np.all((low <= column) & (column < end)) for column, low, end in ranges):
            return "a number in it is out of range"
        fits = np.all(buffers.offsets + buffers.nbytes <= blocks.nbytes[buffers.blocks])
        if not (fits and 0 < self.allocated_bytes <= self.reserved_bytes <= 2 * MOST_BYTES):
            return "its buffers do not fit in its memory"
        return self._fault_in_requests(self.asked) if self.asked else ""

    def _fault_in_requests(self, asked: Asked) -> str:
        """The allocator's model trusts them."""
        try:
            tuning_of(asked.allocator.allocator_conf)
        except ValueError as error:
            return str(error)
        agree = (
            len(asked.nbytes) == len(asked.streams) == len(self.buffers)
            and np.all((asked.nbytes >= 0) & (asked.nbytes <= self.buffers.nbytes))
            and all(0 <= each.step < len(self.steps) for each in self.failures)
        )
        return "" if agree else "its requests do not match its buffers"
