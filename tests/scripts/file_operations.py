"""Does seeded file operations in each of the numbered folders here, and prints how they end."""

import ctypes
import json
import os
import random
import shutil
import signal
import subprocess
import sys
from pathlib import Path

NAMES = ["a", "b", "d", "d/a", "d/e", "d/e/a", "f", "f/a", "link", "link/a", "d/../b"]
RENAME = 82  # the system call's number


def write(path, mode, text):
    with open(path, mode) as file:
        file.write(text)


def rename_directly(source, target):
    library = ctypes.CDLL(None, use_errno=True)
    if library.syscall(RENAME, source.encode(), target.encode()):
        raise OSError(ctypes.get_errno(), "")


OPERATIONS = [
    *(lambda p, q, mode=mode: write(p, mode, q) for mode in ("w", "a", "x", "r+")),
    lambda p, _: Path(p).read_text(),
    lambda p, _: sorted(os.listdir(p)),
    lambda p, _: (os.path.isdir(p), os.path.isfile(p), os.path.islink(p)),
    lambda p, _: os.truncate(p, 1),
    lambda p, _: os.mkdir(p),
    lambda p, _: os.unlink(p),
    lambda p, _: os.rmdir(p),
    lambda p, _: shutil.rmtree(p),
    lambda p, _: os.utime(p),
    lambda p, q: os.replace(p, q),
    rename_directly,
    lambda p, q: os.symlink(os.path.basename(p), q),
    lambda p, q: shutil.copy2(p, q) and None,
]


def contents(folder="."):
    def of(entry):
        if entry.is_symlink():
            return os.readlink(entry)
        return contents(entry.path) if entry.is_dir() else Path(entry).read_text()

    return sorted((entry.name, of(entry)) for entry in os.scandir(folder))


def outcomes(seed):
    choose = random.Random(seed).choice
    for _ in range(25):
        try:
            yield choose(OPERATIONS)(choose(NAMES), choose(NAMES))
        except OSError:
            yield "an error"
    yield contents()


if __name__ == "__main__":
    signal.signal(signal.SIGSYS, signal.SIG_DFL)  # as libraries do
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    found, root = {}, Path.cwd()
    for seed in range(int(sys.argv[1])):
        os.chdir(str(seed))
        found[seed] = list(outcomes(seed))
        os.chdir("..")
    shell = "echo more >> old; mv old new; mkdir -p x/y; cp new x/y; rm -r 0; cat x/y/new; ls"
    found["shell"] = subprocess.check_output(shell, shell=True, text=True)
    os.chdir("x/y")
    found["here"] = Path.cwd().is_relative_to(root)
    print(json.dumps(found))
