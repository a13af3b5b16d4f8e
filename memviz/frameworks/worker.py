"""Work in a child process, where an engine may crash, leak or log without harming the caller.

The child starts with `python -m`: multiprocessing would run a user's unguarded script again.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Generator, Iterable, Mapping
from contextlib import suppress
from typing import IO, Any, TypeVar

import cloudpickle

from memviz.core.errors import EngineError, MemvizError, ModelError

T = TypeVar("T")


class WorkerTimeoutError(EngineError):
    """The child took too long and was ended."""


class WorkerCrashError(EngineError):
    """The child ended without an answer."""

    def __init__(self, status: int, last_words: str) -> None:
        self.killed = status == -signal.SIGKILL
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        if self.killed:
            cause = "killed, as the system does when memory runs out"
        super().__init__(
            f"The framework crashed in its child process ({cause}). {last_words}".strip()
        )


def stream(
    job: Callable[[], Iterable[T]], *, environment: Mapping[str, str], timeout: float
) -> Generator[T, None, None]:
    """Run `job` in a fresh process and yield what it yields. No process outlives the iteration."""
    try:
        request = cloudpickle.dumps(job)
    except (pickle.PicklingError, TypeError, ValueError) as error:
        raise ModelError(f"The workload cannot be sent to a child process: {error}.") from None
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    with (
        tempfile.TemporaryFile() as log,
        tempfile.TemporaryDirectory(prefix="memviz-") as scratch,
        subprocess.Popen(
            [sys.executable, "-P", "-m", "memviz.frameworks.worker"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            env={**os.environ, **environment, "PYTHONPATH": search_path, "TMPDIR": scratch},
            start_new_session=True,  # an interrupt reaches only the parent, which then cleans up
        ) as child,
    ):
        deadline = time.monotonic() + timeout
        alarm = threading.Timer(timeout, _end, [child])
        alarm.daemon = True
        alarm.start()
        try:
            yield from _converse(child, request)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            status = child.wait()
            if time.monotonic() >= deadline:
                raise WorkerTimeoutError(f"No result came within {timeout:g} seconds.") from None
            raise WorkerCrashError(status, _last_words(log)) from None
        finally:
            alarm.cancel()
            _end(child)


def _converse(child: "subprocess.Popen[bytes]", request: bytes) -> Iterable[Any]:
    assert child.stdin and child.stdout
    child.stdin.write(pickle.dumps(request))
    child.stdin.flush()
    while True:
        kind, content = pickle.load(child.stdout)
        if kind == "error":
            raise content
        if kind == "end":
            return
        yield content


def _end(child: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)


def _last_words(log: IO[bytes]) -> str:
    log.seek(max(log.seek(0, os.SEEK_END) - 4000, 0))
    lines = log.read().decode(errors="replace").splitlines()
    said = [line.strip() for line in lines if any(word in line for word in ("what()", "rror"))]
    return said[-1][:300] if said else ""


def _serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the job prints must not mix with its answers

    def send(kind: str, content: object = None) -> None:
        answers.write(pickle.dumps((kind, content)))
        answers.flush()

    request = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_leave_with_parent, daemon=True).start()
    try:
        for item in pickle.loads(request)():
            send("item", item)
        send("end")
    except MemvizError as error:
        send("error", error)
    except Exception as error:
        failure = EngineError(f"{type(error).__name__} in the child process: {str(error)[:600]}")
        failure.add_note(traceback.format_exc())
        send("error", failure)
    os._exit(0)  # engines can hang in their destructors


def _leave_with_parent() -> None:
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    _serve()
