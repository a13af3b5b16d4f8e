"""Starting a script, and seeing that nothing of a rehearsal outlives it."""

import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from memviz.core.formats import decoded
from memviz.frameworks import standin
from memviz.frameworks.script.reports import REPORT, REQUEST, STOPPED, Report, Request
from memviz.frameworks.script.start import FAILURE
from memviz.support.cards import card_named
from memviz.support.scratch import scratch_folder

_SITE = Path(__file__).with_name("site")
_JANITOR = 'read line || { kill -s "$1" -- "-$2"; sleep 1; rm -rf "$3"; }'
"""Its input ends without a line only if memviz itself was killed."""


class Ending(NamedTuple):
    report: Report | None
    """Of the process that trained most. None if none got so far."""
    status: int
    where: str
    error: str


def launch(
    command: Sequence[str], request: Request, settings: Mapping[str, str], output: Any = None
) -> Ending:
    """`command` follows `python`. What it prints goes to `output`, or else where ours does."""
    with scratch_folder() as scratch:
        (shared := scratch / "shared").mkdir()
        (shared / REQUEST).write_bytes(pickle.dumps(request))
        environment = {**os.environ, **settings, **_environment(request, scratch, shared)}
        sys.stdout.flush()
        # In a session of its own, so that all that it starts can be ended with it.
        script = subprocess.Popen(
            [sys.executable, *command], env=environment, stdout=output, start_new_session=True
        )
        with _janitor(script, scratch, "KILL" if request.gpu else "TERM"):
            is_stopped = _wait(script, shared / STOPPED, is_real=not request.gpu)
        reports = [decoded(each.read_bytes(), Report) for each in shared.glob(f"{REPORT}-*")]
        fullest = max(reports, key=_fullness, default=None)
        failure = (shared / FAILURE).read_text("utf-8") if (shared / FAILURE).exists() else ""
        where, _, error = failure.partition("\n")
        return Ending(fullest, 0 if is_stopped else script.returncode, where, error)


def _fullness(report: Report) -> tuple[int, ...]:
    allocated = report.timeline.allocated_bytes if report.timeline else 0
    return bool(report.refusal), bool(report.shortage), report.steps, allocated


def _environment(request: Request, scratch: Path, shared: Path) -> dict[str, str]:
    own = {
        "MEMVIZ_RUN": str(shared),
        "MEMVIZ_RUN_PREFIX": sys.prefix,
        "PYTHONPATH": os.pathsep.join(filter(None, (str(_SITE), os.environ.get("PYTHONPATH")))),
    }
    if not request.gpu:
        return own
    cuda = standin.cuda_of_pytorch()
    own |= standin.environment(card_named(request.gpu), cuda, request.cards)
    own |= standin.shadowed(scratch, [shared, standin.built(cuda)])
    own["TORCH_EXTENSIONS_DIR"] = str(standin.built(cuda) / "extensions")
    own["TORCH_CPP_LOG_LEVEL"] = "ERROR"  # or a card that grows is warned of at every request
    if request.cards > 1:  # as torchrun sets them for its first rank
        own |= dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "TORCHELASTIC_RUN_ID"), "0")
        own |= dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(request.cards))
        own |= {"MASTER_ADDR": "localhost", "MASTER_PORT": "29500"}
    return own


def _wait(script: "subprocess.Popen[bytes]", stopped: Path, *, is_real: bool) -> bool:
    """Whether it has asked to be stopped."""
    try:
        while not stopped.exists():
            with suppress(subprocess.TimeoutExpired):
                script.wait(0.05)
                return False
        return True
    except KeyboardInterrupt:
        if is_real and os.name == "posix":  # it may save its work. A second Ctrl-C ends it
            os.killpg(script.pid, signal.SIGINT)
            script.wait()
        raise
    finally:
        if script.returncode != 0 or not is_real:
            _kill_all(script)


def _kill_all(script: "subprocess.Popen[bytes]") -> None:
    family = []
    with suppress(psutil.Error):
        family = psutil.Process(script.pid).children(True) if script.returncode is None else []
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(script.pid, signal.SIGKILL) if os.name == "posix" else script.kill()
    for member in family:
        with suppress(psutil.Error):
            member.kill()
    script.wait()


@contextmanager
def _janitor(script: "subprocess.Popen[bytes]", scratch: Path, ending: str) -> Iterator[None]:
    if os.name != "posix":
        yield
        return
    command = ["/bin/sh", "-c", _JANITOR, "janitor", ending, str(script.pid), str(scratch)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as janitor:
        try:
            yield
        finally:
            janitor.communicate(b"\n")
