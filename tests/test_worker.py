"""Child processes: which are shared, and that none is left behind."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from types import SimpleNamespace

import cloudpickle
import psutil
import pytest

import memviz as mv
from memviz.frameworks import worker
from memviz.support import devices


def process_of(job=lambda: None, **options):
    [pid] = worker.stream(lambda: [job() or os.getpid()], {"FOR": "tests"}, 60, **options)
    return pid


def raising(error):
    def job():
        raise error

    return job


def test_a_process_is_shared_only_when_asked_and_only_while_it_is_sound():
    first = process_of(shared=True)
    assert not psutil.pid_exists(process_of())
    with pytest.raises(mv.ModelError):
        process_of(raising(mv.ModelError("No shape.")), shared=True)
    assert process_of(shared=True) == first

    for job in (raising(KeyError("x")), lambda: os.kill(os.getpid(), signal.SIGABRT)):
        before = process_of(shared=True)
        with pytest.raises(mv.EngineError):
            process_of(job, shared=True)
        assert not psutil.pid_exists(before)

    killed = psutil.Process(process_of(shared=True))
    killed.kill()
    os.waitid(os.P_PID, killed.pid, os.WEXITED | os.WNOWAIT)
    assert process_of(shared=True) != killed.pid


def test_a_fork_is_fresh_has_todays_settings_and_fails_as_a_process_does(monkeypatch, tmp_path):
    def job():
        import wave

        seen, wave.mark = hasattr(wave, "mark"), True
        return os.getppid(), seen, os.environ.get("TODAY"), os.getcwd()

    parent, *_ = process_of(job, preloaded=["wave"])
    monkeypatch.setenv("TODAY", "new")
    monkeypatch.chdir(tmp_path)
    assert process_of(job, preloaded=["wave"]) == (parent, False, "new", str(tmp_path))
    with pytest.raises(worker.WorkerCrashError, match="killed"):
        process_of(lambda: os.kill(os.getpid(), signal.SIGKILL), preloaded=["wave"])
    assert not psutil.pid_exists(parent)


def test_running_out_of_memory_is_told_from_other_errors():
    with pytest.raises(worker.OutOfMemoryError):
        process_of(lambda: bytearray(1 << 60))


def test_an_idle_process_ends_with_its_parent_and_leaves_no_folder(tmp_path):
    program = (
        "import os; from memviz.frameworks import worker\n"
        "print(*worker.stream(lambda: [os.getpid()], {}, 60, shared=True))"
    )
    elsewhere = os.environ | {"TMPDIR": str(tmp_path)}
    pid = subprocess.check_output([sys.executable, "-c", program], env=elsewhere)
    assert not psutil.pid_exists(int(pid))
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_its_parent_and_no_folder_an_interrupt(tmp_path, ending):
    def job():
        yield (
            os.getpid(),
            subprocess.Popen([sys.executable, "-c", "import time; time.sleep(99)"]).pid,
        )
        time.sleep(99)

    program = (
        "import pickle, signal, sys; from memviz.frameworks import worker\n"
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "with worker.scratch_folder() as folder:\n"
        "    (folder / 'arrays').touch()\n"
        "    for pids in worker.stream(pickle.load(sys.stdin.buffer), {}, 99):\n"
        "        print(*pids, flush=True)"
    )
    elsewhere, pipes = (
        os.environ | {"TMPDIR": str(tmp_path)},
        dict.fromkeys(["stdin", "stdout"], -1),
    )
    with subprocess.Popen([sys.executable, "-c", program], env=elsewhere, **pipes) as parent:
        parent.stdin.write(cloudpickle.dumps(job))
        parent.stdin.close()
        family = [psutil.Process(int(pid)) for pid in parent.stdout.readline().split()]
        assert len(family) == 2
        assert list(tmp_path.rglob("arrays"))
        parent.send_signal(ending)

    def remains():
        with suppress(psutil.NoSuchProcess):
            return any(each.status() != "zombie" for each in family)

    deadline = time.monotonic() + 30
    while remains() and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not remains()
    assert ending == signal.SIGKILL or not os.listdir(tmp_path)


def test_work_needs_nothing_that_windows_lacks(monkeypatch):
    monkeypatch.delattr(os, "killpg")
    monkeypatch.setattr(worker, "signal", SimpleNamespace())
    monkeypatch.setitem(sys.modules, "resource", None)
    with pytest.raises(worker.WorkerTimeoutError):
        list(worker.stream(lambda: [time.sleep(99)], {}, timeout=0.5))
    with pytest.raises(worker.WorkerCrashError, match="exit status 3"):
        process_of(lambda: os._exit(3))
    monkeypatch.setattr(sys, "platform", "win32")
    assert devices.held_bytes(devices.processor()) > 1 << 20


def test_cancelling_ends_a_child_in_the_middle_of_its_job():
    def job():
        yield os.getpid()
        time.sleep(600)

    with (work := worker.Cancellable()).watching():
        answers = worker.stream(job, {}, timeout=600)
        child = psutil.Process(next(answers))
        threading.Timer(0.1, work.cancel).start()
        with pytest.raises(worker.CancelledError):
            next(answers)
    assert not child.is_running()
