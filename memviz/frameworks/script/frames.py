"""Telling a user's own code from that of libraries, on a live stack."""

import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from types import FrameType
from typing import Any

_LIBRARIES = re.compile(r"[/\\]((site|dist)-packages|torchinductor_\w+|inductor)[/\\]")
_OURS = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_PYTHONS = sysconfig.get_path("stdlib") + os.sep


@cache
def is_users(path: str) -> bool:
    if path == getattr(sys.modules["__main__"], "__file__", None):
        return not path.startswith(_OURS)
    is_typed = path.startswith(("<stdin", "<ipython"))
    return is_typed or not (path.startswith((_OURS, _PYTHONS, "<")) or _LIBRARIES.search(path))


def is_ours(frame: FrameType) -> bool:
    return frame.f_code.co_filename.startswith(_OURS)


def stack(frame: FrameType | None = None) -> Iterator[FrameType]:
    """From the innermost outwards."""
    frame = frame or sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def line_named(path: str, line: int) -> str:
    return f"{os.path.basename(path)}:{line}"


def line_among(calls: Iterable[tuple[FrameType, int]]) -> str:
    """The innermost that is the user's, and the script's own if that is another."""
    own = [(frame, line) for frame, line in calls if is_users(frame.f_code.co_filename)]
    of_script = [each for each in own if each[0].f_globals.get("__name__") == "__main__"]
    lines = (line_named(frame.f_code.co_filename, line) for frame, line in own[:1] + of_script[:1])
    return ", from ".join(dict.fromkeys(lines))


def whole_line() -> str:
    """As `model.py:12, from train.py:41`."""
    return line_among((each, each.f_lineno) for each in stack())


def users_line() -> str:
    for each in stack():
        if is_users(path := each.f_code.co_filename):
            return line_named(path, each.f_lineno)
    return ""


@contextmanager
def variables_of(frame: FrameType) -> Iterator[dict[str, Any]]:
    """Before 3.13, Python keeps its copy of a function's variables, and so their tensors."""
    own = frame.f_locals
    is_only_ours = type(own) is dict and sys.getrefcount(own) == 3
    try:
        yield dict(own)
    finally:
        if is_only_ours and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            own.clear()
