"""A script's own process: when it is stopped, and how its Report leaves."""

import atexit
import concurrent.futures.thread
import gc
import io
import multiprocessing
import multiprocessing.util
import os
import pickle
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from memviz.core.formats import encoded
from memviz.frameworks.script.frames import whole_line
from memviz.frameworks.script.reports import REPORT, REQUEST, STEADY, STOPPED, Report, Request
from memviz.frameworks.torch.script import planning, rehearsing, trainers
from memviz.frameworks.torch.script.account import Account
from memviz.frameworks.torch.script.watch import Watch
from memviz.support.units import format_size

_MOST_SHORTAGES = 50
"""In a row. A script that searches for its batch needs fewer."""
_MOST_CALLS_PAST_A_SHORTAGE = 200
_LONGEST_WRITE = 120
"""In seconds."""


def begin(folder: Path) -> None:
    request: Request = pickle.loads((folder / REQUEST).read_bytes())
    # Loaders' workers leave their sockets behind when they are stopped.
    if not request.gpu:
        multiprocessing.current_process()._config.setdefault("tempdir", str(folder))  # type: ignore[attr-defined]
    watch = Watch(account := Account(request))
    process = _Process(folder, account)
    if request.gpu:
        rehearsing.begin(watch)
    if request.plan:
        process.planned = planning.Planning(request.plan, watch)


class _Process:
    def __init__(self, folder: Path, account: Account) -> None:
        self._folder, self._account, self._report = folder, account, account.report
        self.planned: planning.Planning | None = None
        self._id, self._calls_past_a_shortage = os.getpid(), 0
        self._has_called = self._is_stopping = False
        self._evaluation = trainers.Evaluation(account)
        account.listener = self._on
        atexit.register(self._end)
        os.register_at_fork(after_in_child=account.abandon) if os.name == "posix" else None

    def _on(self, event: str) -> None:
        account, report, wanted = self._account, self._report, self._account.request.steps
        if not self._has_called:  # to come before the libraries' own, which a trace needs
            self._has_called = True
            atexit.register(self._end)
        self._calls_past_a_shortage += report.went_on and event == "call"
        if self._is_stopping:
            self._evaluation.on(event, is_hopeless=self._is_hopeless)
        elif self._is_hopeless:
            self._stop()
        elif event == "step" and self.planned and (refusal := self.planned.refusal()):
            report.refusal = refusal
            self._stop()
        elif event == "step" and self._has_enough(wanted):
            self._is_stopping, line = True, whole_line()
            if not trainers.schedule(account, self._evaluation, lambda: self._stop(line)):
                self._stop()

    @property
    def _is_hopeless(self) -> bool:
        too_many_calls = self._calls_past_a_shortage > _MOST_CALLS_PAST_A_SHORTAGE
        return too_many_calls or self._account.shortages >= _MOST_SHORTAGES

    def _has_enough(self, wanted: int | str | None) -> bool:
        account, steps = self._account, self._report.steps
        if isinstance(wanted, int) and steps >= wanted:
            return True
        if self._report.went_on and steps > 1:
            return True
        if wanted == STEADY and trainers.has_real_peers(account):  # they must all stop at one step
            return steps >= 3
        return wanted == STEADY and not account.is_early

    def _stop(self, line: str = "") -> None:
        """Without unwinding: a `finally` might save a model of three steps over a trained one."""
        report, account = self._report, self._account
        steps = f"{report.steps} step{'s' * (report.steps != 1)}"
        stopped = f"Stopped after {steps}, at {(line or whole_line()).rpartition(' ')[2]}"
        later = "evaluation, saving" if not self._evaluation.has_run else "saving"
        report.remarks.insert(0, f"{stopped}. Not reached: {later} and all that comes later.")
        self._doubt_the_rest()
        is_first = not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0
        self._end()
        _finish_writing(is_real=not account.request.gpu)
        if is_first:
            (self._folder / STOPPED).touch()
        account.is_paused = True
        threading.Event().wait()

    def _doubt_the_rest(self) -> None:
        account, report = self._account, self._report
        counts = list(account.networks.optimizers.values())
        if growth := (account.laps.leak or account.laps.rise) if account.laps else 0:
            report.doubt(f"Its memory was still growing, by {format_size(growth)} a step.")
        elif report.steps < 2:
            report.doubt("A first step is smaller than those that follow.")
        if 0 in counts:
            report.remark("Not reached: the first step of one of its optimizers.")
        if account.networks.vary and not self._evaluation.has_tried_the_longest:
            report.remark(
                "Its batches differ in size, and a larger one may come: steps=None (--steps all) "
                "sees them all."
            )

    def _end(self) -> None:
        atexit.unregister(self._end)
        if os.getpid() != self._id:
            return
        report: Report = self._account.close()
        if self.planned and self._account.networks.all and not report.refusal:
            report.refusal = self.planned.refusal()
        if worker := sys.modules.get("memviz.frameworks.worker"):
            worker.end_idle()
        with suppress(FileNotFoundError):  # memviz has gone
            (draft := self._folder / f"draft-{self._id}").write_bytes(encoded(report))
            draft.rename(self._folder / f"{REPORT}-{self._id}")


def _finish_writing(*, is_real: bool) -> None:
    """A thread may be in the midst of a checkpoint."""
    deadline = time.monotonic() + _LONGEST_WRITE
    if is_real:  # it lets the threads of pools end once they are idle
        threading.Thread(target=concurrent.futures.thread._python_exit, daemon=True).start()
    while is_real and time.monotonic() < deadline:
        before = _sizes_of_written_files()
        time.sleep(0.3 * bool(before))
        others = (e for e in threading.enumerate() if e is not threading.main_thread())
        is_awaited = any(not each.daemon for each in others)
        if not before or (not is_awaited and before == _sizes_of_written_files()):
            break
    for each in gc.get_objects():
        if issubclass(type(each), io.TextIOWrapper | io.BufferedWriter):
            with suppress(OSError, ValueError):
                each.flush()
    if is_real:  # the semaphores of spawned workers
        multiprocessing.util._run_finalizers(0)  # type: ignore[attr-defined]


def _sizes_of_written_files() -> dict[str, int]:
    files = (each for each in psutil.Process().open_files() if each.fd not in (1, 2))
    written = (each.path for each in files if getattr(each, "mode", "w") != "r")
    with suppress(OSError):
        return {path: os.path.getsize(path) for path in written}
    return {"one has just been moved": 0}
