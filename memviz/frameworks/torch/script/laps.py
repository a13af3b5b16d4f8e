"""Which stretches of a run are kept, and when its memory is steady.

A lap ends with an optimizer's step, or when it has lasted long. The first laps are kept, and the
first evaluation. Of the rest, only the one with the highest peak is, so that a run of any length
takes bounded memory.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

from memviz.core.timeline import Timeline
from memviz.frameworks.torch.script.meters import CardMeter, Figures, HostMeter, Known

_MOST_STEPS, _MOST_BEFORE_TRAINING = 400_000, 50_000
"""Of the Timeline, beyond which no lap is kept for being early."""
_BUSY = 5000
"""Allocations in a short lap."""
_NOTABLE_RISE = 1.001
_NOTABLE_GROWTH = 64 << 10
_STEPS_OF_A_LEAK = 8


class Laps:
    def __init__(self, meter: CardMeter | HostMeter, known: Callable[[], Known]) -> None:
        self.meter, self._known = meter, known
        self.is_early, self.keeps_this_one = True, False
        self.after_steps: list[Figures] = []
        """The last few."""
        self._highest: tuple[Any, Known] | None = None
        self._kept, self._made = 0, meter.end().made
        meter.begin()

    def end_lap(
        self, *, is_step: bool = False, is_busy: bool = False, meanwhile: Any = None
    ) -> Figures:
        """A script that `is_busy` prepares its data. What is done `meanwhile` is not recorded."""
        figures = self._end(_NOTABLE_RISE, _MOST_BEFORE_TRAINING if is_busy else _MOST_STEPS)
        if isinstance(self.meter, HostMeter) and is_busy:  # the profiler would slow it tenfold
            self.meter.is_resting |= figures.made - self._made > _BUSY
        self._made = figures.made
        if is_step:
            self.after_steps = [*self.after_steps[-_STEPS_OF_A_LEAK:], figures]
        if meanwhile:
            meanwhile()
        self.meter.begin()
        return figures

    def close(self, name: str) -> Timeline | None:
        self._end(1, _MOST_STEPS)
        self._play_highest()
        self.meter.close()
        return None if self.meter.recording.is_empty else self.meter.timeline(name)

    def has_stopped_growing(self, steps: int) -> bool:
        """Over so many steps."""
        last = self.after_steps[-steps - 1 :]
        return len(last) > steps and last[-1].live - last[0].live <= _NOTABLE_GROWTH

    def has_same_peak(self, steps: int) -> bool:
        first, last = self.after_steps[-steps - 1 :][0], self.after_steps[-1]
        return last.allocated <= first.allocated * _NOTABLE_RISE and last.reserved == first.reserved

    @property
    def leak(self) -> int:
        """The bytes that each of the last steps has left behind, if each has."""
        growth = [after.live - before.live for before, after in pairwise(self.after_steps)]
        is_leak = len(growth) == _STEPS_OF_A_LEAK and min(growth) >= 0
        is_leak = is_leak and sum(each > _NOTABLE_GROWTH for each in growth) >= len(growth) // 2
        return sum(growth) // len(growth) if is_leak else 0

    @property
    def rise(self) -> int:
        """The bytes that each of the last steps has added to the peak, if nearly each has."""
        rises = [after.allocated - before.allocated for before, after in pairwise(self.after_steps)]
        is_rising = sum(each > _NOTABLE_GROWTH for each in rises) >= _STEPS_OF_A_LEAK - 1
        return sum(rises) // len(rises) if is_rising else 0

    def _end(self, rise: float, most_steps: int) -> Figures:
        figures = self.meter.end()
        has_room = len(self.meter.recording) + figures.made - self._made < most_steps
        if (self.is_early or self.keeps_this_one) and has_room:
            self.keeps_this_one = False
            self._play_highest()
            self.meter.play(self.meter.lap(), self._known())
        elif figures.allocated > self._kept * rise:
            self._highest = self.meter.lap(), self._known()
        else:
            return figures
        self._kept = figures.allocated
        return figures

    def _play_highest(self) -> None:
        if self._highest:
            self.meter.play(*self._highest)
        self._highest = None
