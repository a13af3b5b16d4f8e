"""What a snapshot says about running out: the requests that failed, and a verdict for a card."""

from typing import Annotated

from msgspec import Meta, Struct

from memviz.support.units import MIB, Size, format_size

EXPANDABLE = "expandable_segments:True"

Count = Annotated[int, Meta(ge=0, le=1 << 60)]

_UNUSABLE = 64 * MIB
"""A full card may show so much beyond a request: it gives whole segments, and keeps a little."""
_SLIGHT_SHARE = 0.02


class Failure(Struct, frozen=True):
    """A request that the allocator could not serve, and the memory at that moment."""

    number: Count
    """Among the failures of its snapshot, from 1."""
    step: Count
    where: str
    """The line and the phase, as far as they were recorded."""
    stream: Count
    asked_bytes: Count
    allocated_bytes: Count
    card_free_bytes: Count
    idle_bytes: Count
    """Reserved, and not allocated."""
    elsewhere_bytes: Count
    """Of those, what belongs to other pools than the request's."""
    largest_piece_bytes: Count | None
    """In its own pool. None with expandable segments, where pages count and pieces do not."""
    setting: str
    """The allocator's setting against fragmentation, unless that is on already."""
    later_allocations: Count

    def __str__(self) -> str:
        asked, used = format_size(self.asked_bytes), format_size(self.allocated_bytes)
        free, idle = format_size(self.card_free_bytes), format_size(self.idle_bytes)
        where = self.where and f" in {self.where}"
        said = [
            f"Out of memory{where}: it asked for {asked}, with {used} in use.",
            f"{free} was free on the card, and {idle} inside reserved segments.",
            self._cause,
            f"It is the last of {self.number:,} requests that failed." * (self.number > 1),
            f"The program went on (later allocations: {self.later_allocations:,})."
            * (self.later_allocations > 0),
        ]
        return " ".join(filter(None, said))

    @property
    def _cause(self) -> str:
        spare = self.card_free_bytes + self.idle_bytes - self.asked_bytes
        if self.card_free_bytes > self.asked_bytes + _UNUSABLE:
            return "The card had room, so look for a limit such as set_per_process_memory_fraction."
        if spare < 0:
            return f"That is a true shortage: together they are {format_size(-spare)} too little."
        if spare < _SLIGHT_SHARE * self.allocated_bytes:
            return f"The card was all but full: at best, {format_size(spare)} would have been left."
        if self.largest_piece_bytes is None:
            why = "it lay in pages that were partly in use"
        else:
            why = f"the largest free piece in its pool was {format_size(self.largest_piece_bytes)}"
        if self.elsewhere_bytes > _SLIGHT_SHARE * self.idle_bytes:
            elsewhere = format_size(self.elsewhere_bytes)
            why += f", and {elsewhere} was in the pools of other sizes, streams or CUDA graphs"
        remedy = f"Try {self.setting} in PYTORCH_CUDA_ALLOC_CONF."
        return f"That is fragmentation: {why}. " + (
            remedy if self.setting else "Expandable segments are on already."
        )


class SnapshotVerdict(Struct, frozen=True):
    capacity: Size
    fits: bool | None
    """None where that cannot be told."""
    words: str
