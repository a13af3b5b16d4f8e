"""Work in a child process, where an engine may crash, leak or log without harming the caller.

The child is a plain interpreter: multiprocessing would run a user's unguarded script again.
"""

import gc
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from importlib import import_module, invalidate_caches
from typing import IO, Any, NamedTuple, TypeVar

import cloudpickle
import psutil

from memviz.frameworks.messages import as_clause
from memviz.support.errors import EngineError, MemvizError, ModelError
from memviz.support.scratch import scratch_folder

T = TypeVar("T")
Explain = Callable[[Exception], str]
"""Words a framework's error as a clause that a user can read."""

_KILLED = -9
"""The status after SIGKILL, which Windows has no name for."""
_MOST_IDLE_BYTES = 512 << 20
"""Beside its libraries. MXNet grows with every bind."""
_MOST_IDLE_CHILDREN = 4
_OUT_OF_MEMORY = re.compile(
    r"(?i)out of memory|MemoryError|Exhausted|(fail(ed)? to|can't) alloc|bad_alloc|ALLOC_FAILED"
)


class OutOfMemoryError(EngineError):
    """The device refused an allocation."""


class WorkerTimeoutError(EngineError):
    """The child took too long and was ended."""


class WorkerCrashError(EngineError):
    """The child ended without an answer."""

    def __init__(self, status: int, last_words: str) -> None:
        self.killed = status == _KILLED
        if self.killed:
            cause = "killed, as the system does when memory runs out"
        else:
            cause = f"{signal.strsignal(-status)}" if status < 0 else f"exit status {status}"
        super().__init__(
            f"The framework crashed in its child process ({cause}). {last_words}".strip()
        )


class CancelledError(MemvizError):
    """The work was ended on request."""


class Cancellable:
    """Lets another thread end the children that are started within `watching`."""

    def __init__(self) -> None:
        self._is_cancelled = False
        self._process: subprocess.Popen[bytes] | None = None

    @contextmanager
    def watching(self) -> Iterator[None]:
        token = _watcher.set(self)
        try:
            yield
        finally:
            _watcher.reset(token)

    def cancel(self) -> None:
        self._is_cancelled = True
        if process := self._process:
            _kill(process)

    @contextmanager
    def _over(self, process: "subprocess.Popen[bytes]") -> Iterator[None]:
        self._process = process
        try:
            if self._is_cancelled:
                _kill(process)
            yield
        finally:
            self._process = None
            if self._is_cancelled:
                raise CancelledError("Cancelled.") from None


_watcher: ContextVar[Cancellable | None] = ContextVar("watcher", default=None)


def _as_it_is(error: Exception) -> str:
    return as_clause(f"{type(error).__name__} in the child process: {error}")


class _Child:
    """A process that does one job after another. It ends with this object, or with its parent."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        with ExitStack() as owned:
            self._log = owned.enter_context(tempfile.TemporaryFile())
            scratch = owned.enter_context(scratch_folder())
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as worker; worker._serve()"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._log,
                env={**environment, "TMPDIR": str(scratch)},
                start_new_session=True,  # an interrupt reaches only the parent, which cleans up
            )
            owned.push(suppress(OSError))  # from closing the pipe to a child that died
            owned.callback(_kill, owned.enter_context(self._process))
            self.end = weakref.finalize(self, owned.pop_all().close)
        self.is_sound = True
        """It has finished every job, or refused it in our own words."""

    def is_alive(self) -> bool:
        return self._process.poll() is None

    def answers(self, request: bytes, timeout: float) -> Iterator[Any]:
        process, deadline, self.is_sound = self._process, time.monotonic() + timeout, False
        assert process.stdin and process.stdout
        alarm = threading.Timer(timeout, _kill, [process])
        alarm.daemon = True
        alarm.start()
        try:
            process.stdin.write(request)
            process.stdin.flush()
            while (answer := pickle.load(process.stdout))[0] == "item":
                yield answer[1]
            memory = psutil.Process(process.pid).memory_info()
            is_small = memory.rss - getattr(memory, "shared", 0) < _MOST_IDLE_BYTES
        except (EOFError, OSError, pickle.UnpicklingError, psutil.Error):
            status = process.wait()
            if time.monotonic() >= deadline:
                raise WorkerTimeoutError(f"No result came within {timeout:g} seconds.") from None
            raise WorkerCrashError(status, _last_words(self._log)) from None
        finally:
            alarm.cancel()
        self.is_sound = is_small and not isinstance(answer[1], EngineError)
        if answer[0] == "error":
            raise answer[1]


class _Fork(NamedTuple):
    preloaded: tuple[str, ...]
    environment: dict[str, str]
    folder: str

    def is_the_copy(self) -> bool:
        """In the original this returns once the copy has ended, and ends as it did if it failed."""
        for name in self.preloaded:
            import_module(name)
        gc.freeze()
        if not (copy := os.fork()):
            own = {"TMPDIR": os.environ["TMPDIR"]}
            os.environ.clear()
            os.environ.update(self.environment | own)
            os.chdir(self.folder)
            sys.path[:] = self.environment["PYTHONPATH"].split(os.pathsep)
            invalidate_caches()
            return True
        if (status := os.waitstatus_to_exitcode(os.waitpid(copy, 0)[1])) < 0:
            signal.raise_signal(-status)
        if status:
            os._exit(status)
        return False


_idle: dict[object, _Child] = {}
"""By the process and the environment that each was started for."""


def stream(
    job: Callable[[], Iterable[T]],
    environment: Mapping[str, str],
    timeout: float,
    explain: Explain = _as_it_is,
    *,
    shared: bool = False,
    preloaded: Sequence[str] = (),
) -> Generator[T, None, None]:
    """Run `job` in a fresh process, and yield what it yields.

    A `shared` job runs none of the user's code, so its process may serve the next such job too.
    With `preloaded` modules, the fresh process is a fork of one that has only imported those.
    """
    try:
        sent = cloudpickle.dumps(job)
    except (pickle.PicklingError, TypeError, ValueError) as error:
        raise ModelError(f"The workload cannot be sent to a child process: {error}.") from None
    search_path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
    whole = {**os.environ, **environment, "PYTHONPATH": search_path}
    fork = _Fork(tuple(preloaded), whole, os.getcwd()) if preloaded else None
    request, is_reused = pickle.dumps((sent, explain, fork)), shared or bool(preloaded)
    purpose = os.getpid(), frozenset(environment.items()), *preloaded
    child = _idle.pop(purpose, None) if is_reused else None
    child = child if child and child.is_alive() else _Child(whole)
    try:
        with (_watcher.get() or Cancellable())._over(child._process):
            yield from child.answers(request, timeout)
    finally:
        if is_reused and child.is_sound:
            _idle[purpose] = child
            for oldest in list(_idle)[:-_MOST_IDLE_CHILDREN]:
                _idle.pop(oldest, None)
        else:
            child.end()


def end_idle() -> None:
    _idle.clear()


def _kill(process: "subprocess.Popen[bytes]") -> None:
    if process.returncode is None:  # else its number may be another's by now
        _kill_family(process.pid)


def _kill_family(pid: int) -> None:
    with suppress(psutil.Error):
        head = psutil.Process(pid)
        for member in (*head.children(recursive=True), head):
            with suppress(psutil.Error):
                member.kill()


def _last_words(log: IO[bytes]) -> str:
    log.seek(max(log.seek(0, os.SEEK_END) - 4000, 0))
    lines = log.read().decode(errors="replace").splitlines()
    said = [line.strip() for line in lines if any(word in line for word in ("what()", "rror"))]
    return said[-1][:300] if said else ""


def _serve() -> None:
    gc.set_threshold(100_000)  # a job makes many objects, and few cycles
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever the job prints must not mix with its answers

    def send(kind: str, content: object = None) -> None:
        answers.write(pickle.dumps((kind, content)))
        answers.flush()

    requests: queue.SimpleQueue[tuple[bytes, Explain, _Fork | None]] = queue.SimpleQueue()

    def listen() -> None:
        with suppress(EOFError, pickle.UnpicklingError):
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        _kill_family(os.getpid())  # the parent has gone

    threading.Thread(target=listen, daemon=True).start()
    for job, explain, fork in iter(requests.get, None):
        if fork and not fork.is_the_copy():
            continue
        try:
            for item in pickle.loads(job)():
                send("item", item)
            send("end")
        except MemvizError as error:
            send("error", error)
        except Exception as error:
            exhausted = _OUT_OF_MEMORY.search(f"{type(error).__name__}: {error}")
            failure = (OutOfMemoryError if exhausted else EngineError)(f"{explain(error)}.")
            failure.add_note(traceback.format_exc())
            send("error", failure)
        except SystemExit:
            os._exit(1)  # engines can hang in their destructors
        if fork:
            for started in psutil.Process().children():
                _kill_family(started.pid)
            os._exit(0)
