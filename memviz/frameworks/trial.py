"""A real run: what the harness asks, the loop that every framework trains in, and its answer."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from memviz.core.plan import Plan
from memviz.core.timeline import Timeline
from memviz.frameworks import standin, worker
from memviz.support.devices import Device, held_bytes
from memviz.support.units import parse_count

T = TypeVar("T")

COMPARED = {
    "loss": "the loss",
    "gradient": "the gradient of {}",
    "weight": "the weight {}",
    "statistics": "the statistic {}",
}
"""What a run leaves to be held against another run's, and how one of its arrays is called."""

KEEPING_FREED = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}
"""glibc then caches as a GPU's allocator does. Else page faults add up to a tenth, at random."""

POOL, STEP, WORKSPACE = "pool", "step", "workspace"
"""Parts of a run. `peak_bytes` is the pool where there is one, and else the step."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    device: Device
    warmup: int = 1
    steps: int = 3
    seed: int = 0
    timeout: float = 3600
    plan: Plan = field(default_factory=Plan)
    code: str = ""
    """The exported form of a plan of modules, unless its checkpoints are bare."""
    policies: dict[str, tuple[str, ...]] = field(default_factory=dict)
    """What each of those keeps."""
    folder: Path = Path()
    """Where the run leaves its arrays."""

    def __post_init__(self) -> None:
        for name, least in (("warmup", 0), ("steps", 1), ("seed", 0)):
            parse_count(getattr(self, name), name, least)


@dataclass(frozen=True)
class Observation:
    allocated: dict[str, int]
    """The allocator's bytes for each resident part, then `POOL` or `STEP`, then any others."""
    versions: dict[str, str]
    reserved_bytes: int | None = None
    """The most that a caching allocator took from the device."""
    timeline: Timeline | None = None
    """Of a whole iteration."""
    process_bytes: int | None = None
    """How much the process's resident set, or the memory in use on the card, grew."""
    step_times: tuple[float, ...] = ()
    assumed_sizes: tuple[str, ...] = ()
    unknown_reads: tuple[str, ...] = ()
    """Of a rehearsal: what the stand-in cannot know, and the lines that read other values."""


class Trainer(ABC):
    """A framework's part in a real run. It is made here, and works in a fresh process."""

    preloaded: tuple[str, ...] = ()
    """Modules that one process may import for all runs, each of which is then a fork of it."""

    def __init__(
        self, trial: Trial, environment: Mapping[str, str], explain: worker.Explain
    ) -> None:
        self.trial, self._environment, self._explain = trial, dict(environment), explain

    @abstractmethod
    def prepare(self) -> None:
        """Load the framework and the model, but nothing that is to be weighed."""

    @abstractmethod
    def allocate(self) -> None:
        """Fill what stays resident."""

    @abstractmethod
    def step(self) -> None:
        """Train once, and wait for the device to finish."""

    @abstractmethod
    def observe(self) -> Observation:
        """After the timed steps, read the framework's own counter. It may train some more."""

    def follow(self, trial: Trial) -> None:
        """Go on under that trial's plan."""
        self.trial = trial

    def compared(self) -> Mapping[str, Iterable[tuple[str, Any]]]:
        """Named arrays for each kind of `COMPARED`. Names may repeat, and None is no array."""
        return {}

    def run(self) -> Generator[Observation | None, None, None]:
        """Yield None after each step, then what was observed."""
        device = self.trial.device  # a card is read now, before the model arrives on it
        return self.in_child(partial(self._train, held_bytes(device) if device.is_cuda else None))

    def in_turns(self, trials: Sequence[Trial]) -> Generator[float, None, None]:
        """Yield the seconds of one step under each plan, round after round, the warmup's too.

        One process runs them all, since a machine's speed drifts from one run to the next.
        """
        job, timeout = partial(self._take_turns, trials), len(trials) * self.trial.timeout
        return worker.stream(job, self._environment | KEEPING_FREED, timeout, self._explain)

    def in_child(self, job: Callable[[], Iterable[T]]) -> Generator[T, None, None]:
        settings = self._environment, self.trial.timeout, self._explain
        return worker.stream(job, *settings, preloaded=self.preloaded)

    def _take_turns(self, trials: Sequence[Trial]) -> Iterator[float]:
        self.prepare()
        self.allocate()
        for trial in [*trials] * (self.trial.warmup + self.trial.steps):
            self.follow(trial)
            yield self._timed_step()

    def _timed_step(self) -> float:
        start = time.perf_counter()
        self.step()
        return time.perf_counter() - start

    def _train(self, idle: int | None) -> Iterator[Observation | None]:
        trial, times = self.trial, []
        self.prepare()
        idle = idle if trial.device.is_cuda else held_bytes(trial.device)
        self.allocate()
        for _ in range(trial.warmup + trial.steps):
            times.append(self._timed_step())
            yield None
        if trial.device.is_stand_in and (log := standin.log()):  # no clock, and no values
            log.require_known_calls()
            yield replace(self.observe(), assumed_sizes=log.assumed_sizes())
            return
        held = held_bytes(trial.device)
        grown = None if held is None or idle is None else held - idle
        seen = replace(self.observe(), process_bytes=grown, step_times=tuple(times[trial.warmup :]))
        for kind, arrays in self.compared().items():
            keyed = {f"{at} {name}": x for at, (name, x) in enumerate(arrays) if x is not None}
            np.savez(trial.folder / kind, **keyed)
        yield seen
