"""Noticing that a tensor has changed, without a copy of it.

Version counters miss fused optimizers, `.data` and NumPy, so its bytes are summed. Exported code
includes this file, which therefore needs only PyTorch.
"""

import itertools
import math
import weakref
from functools import partial
from typing import Any

import torch

Span = tuple[int, int]
"""The bytes [start, end) of a storage."""

_WORDS = {8: torch.int64, 4: torch.int32, 2: torch.int16, 1: torch.uint8}
_PAIRS_IN_A_PAGE = 32


def span_of(tensor: Any) -> Span:
    """A tensor with gaps, such as a column, is given its whole storage."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    length = 1 + sum((count - 1) * stride for count, stride in steps)
    if length > tensor.numel():
        return 0, tensor.untyped_storage().nbytes()
    start = tensor.storage_offset() * tensor.itemsize
    return start, start + max(length, 0) * tensor.itemsize


class Checksum:
    """It stays on the device, so taking it waits for nothing."""

    def __init__(self, storage: Any, span: Span) -> None:
        self._page = None
        if _can_be_read(storage, span):
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                self._page, self._at = _free_pair(storage.device)
                _add_up(storage, span, self._page.pairs[self._at, 0])

    def require_same(self, storage: Any, span: Span, error: Exception) -> None:
        if self._page is None or not _can_be_read(storage, span):
            return
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            then, now = self._page.pairs[self._at]
            _add_up(storage, span, now)
            require_zero(now.sub_(then), error)


def checksums_of(tensors: list[Any]) -> Any:
    """As one tensor, for a compiled graph to save. All are on one device."""
    totals = torch.zeros(len(tensors), dtype=torch.int64, device=tensors[0].device)
    for tensor, total in zip(tensors, totals, strict=True):
        if _can_be_read(storage := tensor.untyped_storage(), span := span_of(tensor)):
            _add_up(storage, span, total)
    return totals


def _can_be_read(storage: Any, span: Span) -> bool:
    """Not a fake tensor's, nor one that FSDP has emptied."""
    return bool(storage.device.type != "meta" and span[0] < span[1] <= storage.nbytes())


def _add_up(storage: Any, span: Span, total: Any) -> None:
    """Each stretch of the bytes has its own odd factor, so that moved values count too."""
    size = math.gcd(*span, max(_WORDS))
    count = (span[1] - span[0]) // size
    stretches = math.gcd(count, 1 << count.bit_length() // 2)
    words = torch.empty(0, dtype=_WORDS[size], device=storage.device)
    words.set_(storage, span[0] // size, (stretches, count // stretches))
    factors = torch.arange(1, 2 * stretches, 2, device=storage.device)
    torch.sum(factors.mul_(words.sum(1, dtype=words.dtype)), 0, out=total)


class _Page:
    """Room for many sums, since on a GPU every tensor takes 512 bytes or more."""

    def __init__(self, device: Any) -> None:
        self.pairs = torch.empty(_PAIRS_IN_A_PAGE, 2, dtype=torch.int64, device=device)
        self.positions = itertools.count()


_open_pages: weakref.WeakValueDictionary[Any, _Page] = weakref.WeakValueDictionary()


def _free_pair(device: Any) -> tuple[_Page, int]:
    place = torch.cuda.current_stream(device) if device.type == "cuda" else device
    page = _open_pages.get(place)
    while page is None or (at := next(page.positions)) >= _PAIRS_IN_A_PAGE:
        page = _open_pages[place] = _Page(device)
    return page, at


class _Findings(list[tuple[Any, Exception]]):
    """Those of one backward pass, which holds them until it ends."""


_unread: weakref.WeakValueDictionary[int, _Findings] = weakref.WeakValueDictionary()


def require_zero(finding: Any, error: Exception) -> None:
    """A GPU is waited for only once, as the backward pass ends."""
    if finding.is_cuda and torch.cuda.is_current_stream_capturing():
        return  # a CUDA graph cannot wait. The steps that warm it up are checked
    backward_pass = torch._C._current_graph_task_id()
    if backward_pass < 0 or not _is_slow_to_read(finding):
        if finding.item():
            raise error
        return
    if (findings := _unread.get(backward_pass)) is None:
        findings = _unread[backward_pass] = _Findings()
        torch.autograd.Variable._execution_engine.queue_callback(partial(_read, findings))
    findings.append((finding, error))


def _is_slow_to_read(finding: Any) -> bool:
    return not finding.is_cpu


def _read(findings: _Findings) -> None:
    device = findings[0][0].device
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        # Zeros are copied in, so that where no kernel runs, as in a rehearsal, nothing is found.
        found = torch.zeros(len(findings), dtype=torch.int64, device="cpu").to(device)
        values = torch.stack([each.to(device) for each, _ in findings], out=found).tolist()
    for value, (_, error) in zip(values, findings, strict=True):
        if value:
            raise error
