"""Reading what the engine logs, in the child process."""

import ctypes
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

T = TypeVar("T")

_BUFFERED, _UNBUFFERED = 0, 2
_BUFFER = ctypes.create_string_buffer(1 << 16)
_COPY_FORMAT = "_ZNSt9basic_iosIcSt11char_traitsIcEE7copyfmtERKS2_"


def logged(work: Callable[[], T]) -> tuple[T, str]:
    original = os.dup(2)
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        os.dup2(log.fileno(), 2)
        try:
            with _buffered():
                result = work()
        finally:
            os.dup2(original, 2)
            os.close(original)
        log.seek(0)
        return result, log.read()


@contextmanager
def _buffered() -> Iterator[None]:
    """`std::cerr` makes a system call for each word, which takes four fifths of a logged bind."""
    if sys.platform != "linux":
        yield
        return
    c, cpp = ctypes.CDLL(None), ctypes.CDLL("libstdc++.so.6")
    # cerr.copyfmt(clog). A stream's format follows its one pointer.
    formats = (ctypes.byref(ctypes.c_char.in_dll(cpp, n), 8) for n in ("_ZSt4cerr", "_ZSt4clog"))
    getattr(cpp, _COPY_FORMAT)(*formats)
    stream = ctypes.c_void_p.in_dll(c, "stderr")
    c.setvbuf(stream, _BUFFER, _BUFFERED, len(_BUFFER))
    try:
        yield
    finally:
        c.fflush(stream)
        c.setvbuf(stream, None, _UNBUFFERED, 0)
