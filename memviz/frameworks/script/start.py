"""What happens in a script's process before its first line."""

import atexit
import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from types import TracebackType

import wrapt

from memviz.frameworks.script import uploads
from memviz.frameworks.script.frames import is_ours, line_among

FAILURE = "failure"
"""The file with the last error that nothing caught."""
_HAND_ON = {"_run", "_launched", "wrapped", "_backward", "_method", "__torch_function__", "call"}
"""Our functions between a script and PyTorch, which its traceback would not have without us."""


def begin(folder: Path) -> None:
    """`folder` is the one that this process shares with memviz's own."""
    if "MEMVIZ_SHADOW" in os.environ:
        uploads.withhold()
    sys.excepthook = partial(_show, sys.excepthook)
    atexit.register(_note_failure, folder)  # a script may replace that hook
    wrapt.register_post_import_hook(
        lambda _: import_module("memviz.frameworks.torch.script.process").begin(folder), "torch"
    )


def _note_failure(folder: Path) -> None:
    if (error := getattr(sys, "last_value", None)) is None:
        return
    said = str(error).strip().replace(":\n", ": ").partition("\n")[0][:300]
    where = line_among(reversed(list(traceback.walk_tb(error.__traceback__))))
    if not str(type(error).__module__).startswith("memviz."):
        said = f"{type(error).__name__}: {said}"
    with suppress(FileNotFoundError):  # memviz has gone
        (folder / FAILURE).write_text(f"{where}\n{said}", "utf-8", "backslashreplace")


def _show(
    show: Callable[..., object], kind: type, error: BaseException, trace: TracebackType | None
) -> None:
    if kind.__name__ != "OutOfMemoryError":
        own = None
        for frame, line in reversed(list(traceback.walk_tb(trace))):
            if not (is_ours(frame) and frame.f_code.co_name in _HAND_ON):
                own = TracebackType(own, frame, frame.f_lasti, line)
        show(kind, error.with_traceback(own), own)
