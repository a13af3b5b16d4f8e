"""What happens in a script's process before its first line."""

import os
import sys
import traceback
from collections.abc import Callable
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
    show = sys.excepthook
    sys.excepthook = lambda kind, error, trace: _fail(folder, show, error, trace)
    wrapt.register_post_import_hook(
        lambda _: import_module("memviz.frameworks.torch.script.process").begin(folder), "torch"
    )


def _fail(
    folder: Path, show: Callable[..., object], error: BaseException, trace: TracebackType | None
) -> None:
    calls = list(traceback.walk_tb(trace))
    said = str(error).strip().replace(":\n", ": ").partition("\n")[0][:300]
    where = line_among(reversed(calls))
    if not str(type(error).__module__).startswith("memviz."):
        said = f"{type(error).__name__}: {said}"
    (folder / FAILURE).write_text(f"{where}\n{said}", "utf-8", "backslashreplace")
    if type(error).__name__ != "OutOfMemoryError":
        own = None
        for frame, line in reversed(calls):
            if not (is_ours(frame) and frame.f_code.co_name in _HAND_ON):
                own = TracebackType(own, frame, frame.f_lasti, line)
        show(type(error), error.with_traceback(own), own)
