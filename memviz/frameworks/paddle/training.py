"""Real training steps on made-up data, weighed by Paddle's own counter of allocated bytes."""

import time
from collections.abc import Generator, Iterator
from functools import partial

from memviz.core.devices import held_bytes
from memviz.core.workload import Workload
from memviz.frameworks.paddle.library import import_paddle
from memviz.frameworks.paddle.session import Session, in_child
from memviz.frameworks.paddle.sketching import further_state
from memviz.frameworks.paddle.source import Source
from memviz.frameworks.trial import STEP, Observation, Trial

REORDERING = "reordering and late frees"
"""What the executor's threads add to a step in the program's order, or save."""


def run(workload: Workload, trial: Trial) -> Generator[Observation | None, None, None]:
    """Yield None after each step, then what was observed."""
    flags = {"eager_delete_tensor_gb": "0" if workload.eager_deletion else "-1"}
    job = partial(_train, trial=trial, frees=workload.eager_deletion)
    return in_child(job, Source.of(workload), flags=flags, timeout=trial.timeout)


class _Counter:
    def __init__(self) -> None:
        self._core = import_paddle().base.core
        self._weighed = self._core.host_memory_stat_current_value("Allocated", 0)

    def growth(self) -> int:
        before = self._weighed
        self._weighed = self._core.host_memory_stat_current_value("Allocated", 0)
        return int(self._weighed - before)

    def peak(self) -> int:
        """The most on top of what has been weighed, since the last call."""
        peak = self._core.host_memory_stat_peak_value("Allocated", 0)
        self._core.host_memory_stat_reset_peak_value("Allocated", 0)
        return int(peak - self._weighed)


def _train(source: Source, trial: Trial, frees: bool) -> Iterator[Observation | None]:
    paddle, listing = import_paddle(), source.listing
    session = Session(source, trial.seed)
    idle, counter = held_bytes(trial.device), _Counter()
    weights = dict.fromkeys(listing.weights + further_state(listing))
    session.feed(source.inputs.at(source.inputs.batch))
    allocated = {"inputs": counter.growth()}
    session.allocate(weights)
    allocated |= {"weights": counter.growth(), "gradients": 0}  # they come and go with the step
    session.allocate(name for name in listing.resident if name not in weights)
    allocated["optimizer state"] = counter.growth()

    if not listing.pir and not frees and trial.warmup + trial.steps < 2:
        session.step()  # the legacy executor frees in its first step, whatever it is told
    times, peaks = [], []
    for _ in range(trial.warmup + trial.steps):
        start = time.perf_counter()
        session.step()
        times.append(time.perf_counter() - start)
        peaks.append(counter.peak())
        yield None
    allocated[STEP] = max(peaks)
    process_bytes = held_bytes(trial.device) - idle

    if frees:  # the legacy executor runs its first step in the program's order; PIR's must be told
        in_order = _peaks_in_order(session, counter, trial.steps) if listing.pir else peaks[:1]
        allocated[STEP] = min(in_order)  # another thread does the freeing, and may fall behind
        allocated[REORDERING] = max(peaks) - allocated[STEP]
    versions = {"paddle": f"{paddle.__version__} ({'PIR' if listing.pir else 'legacy'} executor)"}
    yield Observation(allocated, process_bytes, times[trial.warmup :], versions)


def _peaks_in_order(session: Session, counter: _Counter, steps: int) -> Iterator[int]:
    import_paddle().set_flags({"FLAGS_new_executor_sequential_run": True})
    session.renew_executor()
    for _ in range(steps):
        session.step()
        yield counter.peak()
