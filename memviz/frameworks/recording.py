"""From allocations and releases, in the order that they happened, to a Timeline.

Each allocation is a step. A run does not say what a buffer is for, so its role is inferred from the
phases in which it is made and freed.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from msgspec import structs

from memviz.core.failures import Failure
from memviz.core.timeline import (
    BACKWARD,
    EVALUATION,
    FORWARD,
    OPTIMIZER,
    Blocks,
    Buffers,
    Coded,
    Origin,
    Steps,
    Timeline,
    Use,
)
from memviz.core.topology import NOBODY, Integers

BEFORE = "before"
"""The phase of the first step, which holds all that was there already."""
_REASONS = ("freed after {}", "still there at the end")
_OPEN = -1


class Site(NamedTuple):
    """What made an allocation."""

    name: str
    phase: str = BEFORE
    role: Use | None = None
    """Where it is known."""


GAP = Site("steps that are left out")


class Recording:
    def __init__(self) -> None:
        self._steps, self._sites = [Site("the start")], list[Site]()
        self._buffers: list[list[int]] = []
        """Bytes, block, offset, start and end."""
        self._blocks: list[list[int]] = []
        """Bytes, start and end."""
        self._live: dict[int, int] = {}
        """By address, the row of each buffer that is there now."""

    @property
    def is_empty(self) -> bool:
        return not self._buffers

    def __len__(self) -> int:
        return len(self._steps)

    def live(self, before: float = math.inf) -> dict[int, tuple[int, Site]]:
        """By address, the bytes and the meaning of what is there now and was `before` that step."""
        rows = ((at, row) for at, row in self._live.items() if self._buffers[row][-2] < before)
        return {at: (self._buffers[row][0], self._sites[row]) for at, row in rows}

    def rename(self, known: Mapping[int, Site]) -> None:
        """What is at those addresses now."""
        for address in known.keys() & self._live.keys():
            self._sites[self._live[address]] = known[address]

    def step(self, site: Site) -> None:
        """What follows happens in a new step."""
        self._steps.append(site)

    def take_block(self, nbytes: int) -> int:
        self._blocks.append([nbytes, len(self._steps) - 1, _OPEN])
        return len(self._blocks) - 1

    def release_block(self, block: int) -> None:
        self._blocks[block][-1] = len(self._steps)

    def allocate(self, site: Site, address: int, nbytes: int, block: int, offset: int = 0) -> None:
        self.free(address)
        self._live[address] = len(self._buffers)
        self._buffers.append([nbytes, block, offset, len(self._steps) - 1, _OPEN])
        self._sites.append(site)

    def free(self, address: int) -> int | None:
        """Return its block, if it was there."""
        if (row := self._live.pop(address, None)) is None:
            return None
        self._buffers[row][-1] = len(self._steps)
        return self._buffers[row][1]

    def allocate_alone(self, site: Site, address: int, nbytes: int) -> None:
        """In a block of its own, as on the CPU."""
        self.allocate(site, address, nbytes, self.take_block(nbytes))

    def free_alone(self, address: int) -> None:
        if (block := self.free(address)) is not None:
            self.release_block(block)

    def timeline(self, name: str, device: str, reserved_bytes: int | None = None) -> Timeline:
        """Without `reserved_bytes`, nothing is cached."""
        count, phases = len(self._steps), Coded.of(each.phase for each in self._steps)
        nbytes, blocks, offsets, starts, ends = np.array(self._buffers, dtype=np.int64).T
        block_bytes, block_starts, block_ends = np.array(self._blocks, dtype=np.int64).T
        stays, zeros = ends == _OPEN, np.zeros_like(nbytes)
        ends = np.where(stays, count, ends)
        known = np.array([NOBODY if each.role is None else each.role for each in self._sites])
        steps = Steps(
            names=Coded.of(each.name for each in self._steps),
            phases=phases,
            stages=Coded([""], np.zeros(count, dtype=np.int64)),
            again=np.zeros(count, dtype=np.int64),
        )
        buffers = Buffers(
            names=Coded.of(each.name for each in self._sites),
            types=Coded([(None, "")], zeros),
            nbytes=nbytes,
            starts=starts,
            ends=ends,
            roles=np.where(known == NOBODY, _roles(phases, starts, ends + stays), known),
            reasons=Coded(_REASONS, stays.astype(np.int64)),
            last_readers=np.where(stays, NOBODY, ends - 1),
            overwritten=zeros + NOBODY,
            blocks=blocks,
            offsets=offsets,
        )
        taken = Blocks(block_bytes, block_starts, np.where(block_ends == _OPEN, count, block_ends))
        origin = Origin(recorded=True, device=device)
        timeline = Timeline(name, origin, steps, buffers, taken, reserved_bytes or 0)
        return (
            timeline
            if reserved_bytes
            else replace(timeline, reserved_bytes=timeline.allocated_bytes)
        )


def with_failures(timeline: Timeline, failures: tuple[Failure, ...]) -> Timeline:
    """What a forward pass held when it was cut short is taken to be kept for backward."""
    buffers, phases = timeline.buffers, timeline.steps.phases
    runs, roles = np.cumsum(np.diff(phases.codes, prepend=0) != 0), buffers.roles.copy()
    for step in (each.step for each in failures if phases[each.step] == FORWARD):
        was_held = (buffers.ends == step + 1) & (runs[buffers.starts] == runs[step])
        roles[was_held & np.isin(roles, (Use.SHORT_LIVED, Use.OTHER))] = Use.KEPT
    return replace(timeline, buffers=structs.replace(buffers, roles=roles), failures=failures)


def _roles(phases: Coded[str], starts: Integers, ends: Integers) -> Integers:
    """What is never freed ends one beyond the steps."""
    runs = np.cumsum(np.diff(phases.codes, prepend=0, append=-1) != 0)
    names = np.array([*phases.values, ""])[np.append(phases.codes, -1)]
    backward_so_far = np.cumsum(names == BACKWARD)
    born, outlasts = names[starts], runs[ends - 1] != runs[starts]
    is_kept = backward_so_far[ends - 1] > backward_so_far[starts]
    passes = np.cumsum(np.diff((names == BACKWARD).astype(np.int64), prepend=0) > 0)
    lasts = (ends > len(phases)) & (passes[ends - 1] > passes[starts] + 1)  # as DDP's buckets do
    by_phase = {
        FORWARD: np.select([is_kept & ~lasts, outlasts], [Use.KEPT, Use.OTHER], Use.SHORT_LIVED),
        EVALUATION: np.where(outlasts, Use.OTHER, Use.SHORT_LIVED),
        BACKWARD: np.where(outlasts, Use.WEIGHT_GRADIENT, Use.GRADIENT),
        OPTIMIZER: np.where(outlasts, Use.OPTIMIZER_STATE, Use.WORKSPACE),
    }
    return np.select([born == each for each in by_phase], list(by_phase.values()), Use.OTHER)
