"""Folders for work in progress, which go even if this process is killed."""

import atexit
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

_SWEEPER = """
import shutil, signal, sys, time
signal.signal(signal.SIGTERM, signal.SIG_IGN)
signal.signal(signal.SIGINT, signal.SIG_IGN)
print(flush=True)
sys.stdin.read()
for _ in range(20):  # a worker may write until it learns that its parent has gone
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    time.sleep(0.05)
"""


@contextmanager
def scratch_folder() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=lasting_folder(), ignore_cleanup_errors=True) as folder:
        yield Path(folder)


def lasting_folder() -> Path:
    """One that stays for as long as this process."""
    (root := _root(os.getpid())).mkdir(mode=0o700, exist_ok=True)  # old ones get cleared away
    return root


@cache
def _root(_process: int) -> Path:
    """A library must not handle signals, so a small process waits for this one to end."""
    root = tempfile.TemporaryDirectory(prefix="memviz-", ignore_cleanup_errors=True)
    sweeper = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", _SWEEPER, root.name],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )
    assert sweeper.stdout
    sweeper.stdout.readline()

    @atexit.register
    def end() -> None:
        if os.getpid() == _process:
            with sweeper:
                sweeper.kill()
            root.cleanup()

    return Path(root.name)
