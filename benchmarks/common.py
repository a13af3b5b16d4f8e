"""Timing, binding and printing."""

import ctypes
import re
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from memviz.frameworks.mxnet.library import import_mxnet

T = TypeVar("T")

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_freed_memory() -> None:
    """As a GPU's allocator does. Otherwise page faults add up to a tenth to a step, at random."""
    if sys.platform == "linux":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, -1)
        mallopt(_M_MMAP_MAX, 0)


def timed(work: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return work(), time.perf_counter() - start


def interleaved(
    works: Sequence[Callable[[], object]], rounds: int, between: Callable[[], object] = int
) -> list[float]:
    """The median seconds of each. They take turns, after one round to warm up."""
    times: list[list[float]] = [[] for _ in works]
    for _ in range(rounds + 1):
        for own, work in zip(times, works, strict=True):
            between()
            own.append(timed(work)[1])
    return [statistics.median(each[1:]) for each in times]


def simple_bind(symbol: Any, inputs: Mapping[str, Sequence[int]]) -> Any:
    fed = {*inputs, "softmax_label"}
    requests = {name: "null" if name in fed else "write" for name in symbol.list_arguments()}
    return symbol.simple_bind(import_mxnet().cpu(), grad_req=requests, **inputs)


def engine_mib(symbol: Any, inputs: Mapping[str, Sequence[int]]) -> int:
    return int(re.findall(r"Total (\d+) MB", simple_bind(symbol, inputs).debug_str())[0])


def heading(*columns: str) -> None:
    print()
    row(*columns)
    print("|---" * len(columns) + "|")


def row(*cells: object) -> None:
    print(
        "|", " | ".join(f"{c:,}" if isinstance(c, int) else str(c) for c in cells), "|", flush=True
    )
