"""What a script needs on the stand-in beyond a step of ours: values, room, weights and ranks."""

import inspect
import re
import sys
import threading
from collections.abc import Callable
from itertools import dropwhile
from types import FrameType
from typing import Any

import torch
import wrapt
from torch.distributed import GradBucket
from torch.futures import Future

from memviz.frameworks import standin
from memviz.frameworks.script import dependence
from memviz.frameworks.script.frames import (
    is_ours,
    is_users,
    line_named,
    stack,
    users_line,
    whole_line,
)
from memviz.frameworks.torch import private
from memviz.frameworks.torch.rehearsal.guesses import Guesses, Read
from memviz.frameworks.torch.rehearsal.hollow import HollowWeights
from memviz.frameworks.torch.script.watch import Watch

_ROUTES = re.compile(r"(?i)moe|expert|rout(er|ing)")
_BOOKKEEPERS = ("torch", "torchmetrics", "contextlib")
"""Packages whose own branches only check, count or report."""
_CHECKS_ARGUMENTS = "torch.distributions.distribution"


def begin(watch: Watch) -> None:
    private.when_cuda_starts(lambda: _Rehearsal(watch))
    private.with_fake_process_groups()
    wrapt.wrap_function_wrapper(torch.nn.parallel.DistributedDataParallel, "forward", _summing)
    hollow, account = HollowWeights(), watch.account
    if account.request.cards > 1:
        wrapt.wrap_function_wrapper("torch.multiprocessing.spawn", "start_processes", _first_only)

    def doubt(module: Any, _: Any) -> None:
        if not (torch.compiler.is_compiling() or account.is_paused) and hollow.runs_on_host(module):
            said = f"{users_line()} runs a large model on the CPU, whose weights a rehearsal lacks."
            account.report.doubt(said)

    torch.nn.modules.module.register_module_forward_pre_hook(doubt)


def _first_only(start: Any, _: Any, args: Any, kwargs: Any) -> Any:
    """Of the ranks that a script spawns by itself."""
    return start(**inspect.signature(start).bind(*args, **kwargs).arguments | {"nprocs": 1})


def _summing(forward: Any, model: Any, args: Any, kwargs: Any) -> Any:
    """DDP waits for its sums, and a fake group gives none back. They are made in place."""

    def at_once(_: object, bucket: GradBucket) -> Future[torch.Tensor]:
        (done := Future()).set_result(bucket.buffer())
        return done

    if not model._comm_hooks:
        model.register_comm_hook(None, at_once)
    return forward(*args, **kwargs)


def _callers_in_main_thread() -> list[FrameType]:
    """Not ours: a frame that held itself would keep its callers' tensors until a collection."""
    frames = stack(sys._current_frames()[threading.main_thread().ident or 0])
    return [each for each in frames if not is_ours(each)]


class _Rehearsal(Guesses):
    def __init__(self, watch: Watch) -> None:
        log = standin.log()
        assert log is not None
        super().__init__(log)
        self._watch, self._report = watch, watch.account.report
        self._judged: set[tuple[Any, ...]] = set()

    def _launched(self, kernel: Callable[[], Any]) -> Any:
        """Past a shortage the card grows, to show the whole need, unless the script is prepared."""
        try:
            return kernel()
        except torch.OutOfMemoryError:
            if self._log.stretches or dependence.expects_a_shortage(_callers_in_main_thread()):
                self._watch.account.listener("shortage")
                raise
        self._log.stretches = self._report.went_on = True
        return kernel()

    def _is_routing(self) -> bool:
        names = (type(module).__name__ + path for module, path in self._watch.here.calls[-2:])
        return any(map(_ROUTES.search, names))

    def _is_generating(self) -> bool:
        return any(each.f_code.co_name == "generate" for each in stack())

    def _on_read(self, read: Read) -> None:
        if self._watch.account.is_paused:
            return
        modules = [
            type(module).__module__.partition(".")[0] for module, _ in self._watch.here.calls
        ]
        if "torchmetrics" in modules:
            return
        frames = [each for each in stack() if not is_ours(each)]
        if frames and frames[0].f_globals.get("__name__") == _CHECKS_ARGUMENTS:
            return
        in_model = bool(modules) or self._is_generating()

        def is_idle(frame: Any) -> bool:
            package = frame.f_globals.get("__name__", "").partition(".")[0]
            return package in _BOOKKEEPERS if in_model else not is_users(frame.f_code.co_filename)

        frames = list(dropwhile(is_idle, frames))
        place = read, *((each.f_code, each.f_lasti) for each in frames[:3])
        if not frames or place in self._judged:
            return
        self._judged.add(place)
        line = line_named(frames[0].f_code.co_filename, frames[0].f_lineno)
        line = ", from ".join(dict.fromkeys(filter(None, (line, *whole_line().split(", from ")))))
        if read is Read.ROUTES:
            self._report.remark("Assumed: its tokens go to all experts evenly.")
        elif read is Read.GENERATES:
            self._report.remark("Assumed: no generated text ends before its longest length.")
        elif read is Read.SELECTS:
            if in_model or dependence.steers(frames, dependence.SIZE, in_model=False):
                self._report.worst_cases += [line] * (line not in self._report.worst_cases)
        else:
            level = dependence.SIZE if read is Read.SIZE else dependence.VALUE
            if (in_model and read is Read.SIZE) or dependence.steers(
                frames, level, in_model=in_model
            ):
                said = f"What runs after {line} hangs on values that a rehearsal does not compute."
                self._report.doubt(said)
