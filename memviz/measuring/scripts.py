"""`run` and `record`: the user's own training code, unchanged, and the verdict on it."""

import os
import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from memviz.core.plan import Plan, as_plan
from memviz.core.run import Run
from memviz.core.sharding import parse_cards
from memviz.core.timeline import BACKWARD, FORWARD, OPTIMIZER
from memviz.frameworks import dispatch
from memviz.frameworks.script.launch import Ending, launch
from memviz.frameworks.script.reports import STEADY, Report, Request, Shortage
from memviz.measuring.advice import advice_for, predicted_for, ways_within
from memviz.simulation.profile import simulate
from memviz.support.cards import card_named
from memviz.support.errors import (
    DeviceError,
    FileError,
    PlanError,
    PredictionWarning,
    UsageError,
    listing,
    require_choice,
    warn,
)
from memviz.support.files import FilePath
from memviz.support.units import format_size, parse_count

_PHASES = {FORWARD: "the forward pass", BACKWARD: "the backward pass", OPTIMIZER: "the update"}
_NEARLY_FULL = 0.98
_NO_MEMORY = ("can't allocate memory", "OutOfMemoryError", "out of memory", "MemoryError")
_WITHOUT_A_REHEARSAL = (
    'Or add device="cpu" (--device cpu): the script then really trains on the CPU, at a batch that '
    "fits there, and its `graph` predicts any batch for that card."
)


def run(
    script: FilePath,
    args: Sequence[object] = (),
    *,
    gpu: str | None = None,
    device: str = "auto",
    steps: int | str | None = STEADY,
    plan: Plan | FilePath | None = None,
    cards: int = 1,
    graphs: bool = True,
    ways: bool = False,
    output: Any = None,
) -> Run:
    """Run a PyTorch script as `python` would, and say whether it fits and what holds its memory.

    With `gpu` it is rehearsed on a stand-in for that card, as the first of so many `cards`, and
    changes no file. Without, it really trains on the device at hand. It is stopped once its memory
    is steady, or after so many optimizer `steps`; None runs it to its end. A `plan` is put on its
    model. For a module, give `"-m"` as the script and its name as the first of the `args`.

    With `device="cpu"` it really trains there, and `gpu` is the card that its graph is for.
    Without `graphs`, a script that fits is not traced, which saves time. One that does not
    fit is traced with LoRA and other such changes only where nothing else helps, or with `ways`.
    What it prints goes to the open file `output`, or else where this process's output does.
    """
    command = _command(script, args)
    card = None if gpu is None else card_named(gpu).name
    on_the_cpu = require_choice("device", device, ("auto", "cpu")) == "cpu"
    request = Request(
        name=command[1] if script == "-m" else Path(command[0]).name,
        steps=steps if steps in (None, STEADY) else parse_count(steps, "The number of steps"),
        plan=None if plan is None else as_plan(plan).as_applied(),
        gpu=None if on_the_cpu else card,
        traced_for=card if on_the_cpu else None,
        cards=parse_cards(cards),
        wants_graphs=graphs or bool(on_the_cpu and card),
        find_ways=partial(ways_within, whole=ways),
    )
    if request.cards > 1 and not request.gpu:
        raise UsageError(
            "cards= goes with gpu=. For a real run on several, give the launcher as the script: "
            "memviz run -m torch.distributed.run --nproc-per-node 2 train.py"
        )
    settings = {"CUDA_VISIBLE_DEVICES": "-1"} if on_the_cpu else {}
    ending = _launched(command, request, settings, output)
    report = ending.report or Report()
    if report.refusal:
        raise PlanError(report.refusal)
    if request.gpu and ending.status and report.is_compiled and not report.shortage:
        eager = _launched(command, request, {"TORCHDYNAMO_DISABLE": "1"}, output)
        if eager.report and (not eager.status or eager.report.shortage):
            ending, report = eager, eager.report
            report.doubt(
                "It could not be rehearsed under torch.compile. These figures are of the eager run."
            )
    return _judged(Run(request.name), report, ending, request)


@contextmanager
def record(name: str = "training") -> Iterator[Run]:
    """Watch the PyTorch code in a `with` block, on the device at hand. The Run is filled in last.

    If the card runs out of memory the block ends there, with a warning in place of the error.
    """
    result = Run(name, problem="Its block has not ended.")
    request = Request(name, find_ways=partial(ways_within, whole=False))
    with dispatch.named("torch").watching(request) as report:
        yield result
    _judged(result, report, Ending(report, 0, "", ""), request)
    if result.fits is False:
        warn(f"{result.problem} The rest of the block has not run.", PredictionWarning)


def _command(script: FilePath, args: Sequence[object]) -> list[str]:
    if isinstance(args, str):
        raise UsageError(f"Give the arguments as a list, such as {args.split()}.")
    words = [os.fspath(each) if isinstance(each, os.PathLike) else str(each) for each in args]
    if script == "-m":
        if not words:
            raise UsageError("-m needs the name of a module.")
        return ["-m", *words]
    if not os.path.exists(path := os.path.expanduser(script)):
        raise FileError(f"There is no script {script}.")
    if path.endswith(".ipynb"):
        raise FileError(f"{script} is a notebook. Put its training in `with mv.record() as run:`.")
    return [os.path.join(os.curdir, path) if path.startswith("-") else path, *words]


def _launched(
    command: list[str], request: Request, settings: dict[str, str], output: Any
) -> Ending:
    try:
        return launch(command, request, settings, output)
    except DeviceError as error:
        raise DeviceError(f"{error} {_WITHOUT_A_REHEARSAL}") from None


def _judged(result: Run, report: Report, ending: Ending, request: Request) -> Run:
    result.gpu, result.room_bytes, result.steps = report.gpu, report.room_bytes, report.steps
    peaks = {n: simulate(each).iteration.allocated_bytes for n, each in report.graphs.items()}
    result.graphs, result.main = report.graphs, max(peaks, key=peaks.__getitem__, default="")
    result.untraced, result.exit_status = report.untraced, ending.status
    if not (request.wants_graphs or report.graphs):
        result.untraced = {"": "It was run without graphs."}
    result.fits, result.problem = _verdict(report, ending, request)
    if request.traced_for and result.fits:
        result.fits, result.problem = None, predicted_for(result, request.traced_for)
    remarks = list(report.remarks)
    if report.worst_cases and result.fits:
        remarks.append(f"Assumed: the masks at {listing(report.worst_cases, 3)} select everything.")
    reserved = report.timeline.reserved_bytes if report.timeline else 0
    if request.gpu and result.fits and reserved > _NEARLY_FULL * (report.room_bytes or 0):
        remarks.append("So near the limit, what the driver and other programs take may decide.")
    if request.cards > 1:
        remarks.append(f"This is the first of {request.cards} ranks, without NCCL's own buffers.")
    result.remarks = tuple(remarks)
    result.timeline = report.timeline
    if result.fits is False and report.shortage:
        result.ways = report.ways
        result.advice = advice_for(result, report.shortage.phase)
    return result


def _verdict(report: Report, ending: Ending, request: Request) -> tuple[bool | None, str]:
    guessed = f"The masks at {listing(report.worst_cases, 3)} hang on values"
    if doubt := next(iter(report.doubts), ""):
        failure = f" {_failure(ending, request)}" if ending.status else ""
        return None, doubt + failure
    if report.shortage and report.worst_cases:
        return None, f"{guessed}. If they select everything: {_in_words(report.shortage)}"
    if report.shortage:
        return False, _in_words(report.shortage)
    if ending.status:
        is_short = not request.gpu and any(each in ending.error for each in _NO_MEMORY)
        cause = f" {guessed}, and were taken to select everything." * bool(report.worst_cases)
        return False if is_short else None, _failure(ending, request) + cause
    if ending.report is None:
        return None, "It ended without importing PyTorch, or without letting Python shut down."
    if report.timeline is None or (report.timeline.origin.rehearsed and not report.has_worked):
        return None, f"It computed nothing on the {'card' if request.gpu else 'device'}."
    return True, ""


def _in_words(shortage: Shortage) -> str:
    when = _PHASES.get(shortage.phase, shortage.phase)
    when += f" of step {shortage.step}" * (shortage.phase in _PHASES)
    idle = format_size(shortage.reserved_bytes - shortage.allocated_bytes)
    return (
        f"It runs out of memory at {shortage.where}, in {when}: it asks for "
        f"{format_size(shortage.asked_bytes)}, with {format_size(shortage.allocated_bytes)} in use "
        f"and {idle} more reserved."
    )


def _failure(ending: Ending, request: Request) -> str:
    if ending.status < 0:
        is_killed = -ending.status == getattr(signal, "SIGKILL", None)
        cause = ", as the system does when memory runs out" * is_killed
        return f"It was ended by a signal ({signal.strsignal(-ending.status)}){cause}."
    if not ending.error:
        return f"It ended with exit status {ending.status}."
    needs_ranks = request.gpu and request.cards == 1 and "RANK" in ending.error
    hint = " If it is made for torchrun, give cards= (--cards)." * bool(needs_ranks)
    return (
        f"It failed{f' at {ending.where}' * bool(ending.where)}: {ending.error.rstrip('.')}.{hint}"
    )
