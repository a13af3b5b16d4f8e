"""Hooks on what autograd saves, and on what Python does to tensors, that get along with others."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import wraps
from typing import Any, NamedTuple, TypeVar
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

Function = TypeVar("Function", bound=Callable[..., Any])

_autograd = torch._C._autograd
_disable_hooks = torch.autograd.graph.disable_saved_tensors_hooks


class QuickMode(TorchDispatchMode):  # type: ignore[misc]
    """Its calls are not hidden from the compiler: it runs none, or is `never_compiled`."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def never_compiled(function: Function) -> Function:
    """As `torch.compiler.disable`, which would cost two more calls for every operator."""
    from torch._dynamo import eval_frame
    from torch._dynamo.types import FrameAction, FrameExecStrategy

    with_all_it_calls = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)
    eval_frame.set_code_exec_strategy(function.__code__, with_all_it_calls)
    return function


class Hooks(NamedTuple):
    pack: Callable[[Any], Any]
    unpack: Callable[[Any], Any]


def present_hooks() -> Hooks | None:
    found = _autograd._top_saved_tensors_default_hooks(False)
    return Hooks(*found) if found else None


def is_checkpoints(hooks: Hooks | None) -> bool:
    return bool(hooks and getattr(hooks.pack, "__module__", "") == "torch.utils.checkpoint")


def inside_transform() -> bool:
    """Whether this is a call from `torch.func`, or from elsewhere that forbids hooks."""
    is_wrapped = torch._C._functorch.peek_interpreter_stack() is not None
    return is_wrapped or not _autograd._saved_tensors_hooks_is_enabled()


_ours: list[Hooks] = []
_lock = threading.Lock()


@contextmanager
def saving_through(hooks: Hooks) -> Iterator[None]:
    """`torch.func.grad` refuses to run under any hooks, so these step aside while it does."""
    with _lock:
        _ours.append(hooks)
        torch.autograd.graph.disable_saved_tensors_hooks = _stepping_aside
    try:
        with torch.autograd.graph.saved_tensors_hooks(*hooks):
            yield
    finally:
        with _lock:
            _ours.remove(hooks)
            if not _ours:
                torch.autograd.graph.disable_saved_tensors_hooks = _disable_hooks


@contextmanager
def _stepping_aside(message: str) -> Iterator[None]:
    if is_ours := (hooks := present_hooks()) in _ours:
        _autograd._pop_saved_tensors_default_hooks()
    try:
        with _disable_hooks(message):
            yield
    finally:
        if hooks and is_ours:
            _autograd._push_saved_tensors_default_hooks(*hooks)


Report = Callable[..., None]


class _Watcher(NamedTuple):
    thread: int
    exposed: Report
    replaced: Report


_watchers: list[_Watcher] = []


def _reporting(method: Callable[..., Any], event: str) -> Callable[..., Any]:
    @wraps(method)
    def reported(*args: Any, **kwargs: Any) -> Any:
        with torch._C.DisableTorchFunction():
            for watcher in tuple(_watchers):
                if watcher.thread == threading.get_ident():
                    getattr(watcher, event)(*args)
        return method(*args, **kwargs)

    return reported


_DATA = torch._C.TensorBase.data
_WATCHED: dict[str, Any] = {
    "data": property(_DATA.__get__, _reporting(_DATA.__set__, "replaced")),
    **{
        name: _reporting(getattr(torch.Tensor, name), "exposed")
        for name in ("numpy", "data_ptr", "__dlpack__")
    },
}
_patches = ExitStack()


@contextmanager
def watching_python(exposed: Report, replaced: Report) -> Iterator[None]:
    """Report what no operator shows: bytes handed to other code, and `tensor.data = ...`.

    A function mode would see these too, but PyTorch's own layers take other paths under one.
    """
    with _lock:
        if not _watchers:
            _patches.enter_context(patch.multiple(torch.Tensor, **_WATCHED))
        _watchers.append(watcher := _Watcher(threading.get_ident(), exposed, replaced))
    try:
        yield
    finally:
        with _lock:
            _watchers.remove(watcher)
            if not _watchers:
                _patches.close()
