"""What autograd holds in place of a tensor while a plan is at work."""

import weakref
from functools import cache
from typing import Any, Protocol

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode, _pop_mode_temporarily

from memviz.frameworks.torch.hooks import Hooks
from memviz.frameworks.torch.operators import left_custom_function
from memviz.frameworks.torch.storages import Layout
from memviz.frameworks.torch.values import Content, require_version


class Cell:
    """A storage that the pass has made. Saved tensors refer to it, and so see its last value."""

    __slots__ = ("is_saved", "storage", "value")

    def __init__(self, storage: "weakref.ref[Any]", value: Content | None) -> None:
        self.storage, self.is_saved = storage, False
        self.value = value
        """None where the storage is kept."""


class Saved(Protocol):
    def unpack(self) -> Any: ...


def unpack(saved: Saved) -> Any:
    with torch._C.DisableTorchFunction():
        return saved.unpack()


class Kept:
    """As autograd does, this holds an input itself, and so sees a later `tensor.data = ...`."""

    __slots__ = ("tensor", "version")

    def __init__(self, tensor: Any) -> None:
        self.tensor = tensor.detach() if is_output(tensor) else tensor
        self.version = tensor._version

    def unpack(self) -> Any:
        require_version(self.tensor, self.version, "a saved tensor")
        return self.tensor.detach()


class HandedOn:
    """To the hooks that were there before the plan's, such as those of `save_on_cpu`."""

    __slots__ = ("hooks", "packed")

    def __init__(self, tensor: Any, hooks: Hooks) -> None:
        self.hooks, self.packed = hooks, hooks.pack(tensor)

    def unpack(self) -> Any:
        return self.hooks.unpack(self.packed)


class Dropped:
    __slots__ = ("cell", "layout", "version", "witness")

    def __init__(self, tensor: Any, cell: Cell) -> None:
        self.cell, self.layout, self.version = cell, Layout.of(tensor), tensor._version
        self.witness = tensor.detach()
        self.witness.data = _nothing(tensor.dtype, tensor.device)  # keeps the version counter alone

    def unpack(self) -> Any:
        require_version(self.witness, self.version, "a saved tensor")
        # A backward pass may run inside a planned forward one, which must not see a replay.
        if getattr(_get_current_dispatch_mode(), "follows_plan", False):
            with _pop_mode_temporarily():
                return self.layout.over(self._storage())
        return self.layout.over(self._storage())

    def _storage(self) -> Any:
        if (storage := self.cell.storage()) is not None:  # the user holds it still
            return storage
        assert self.cell.value is not None
        if self.cell.value.recipe is None:
            return self.cell.value.storage
        # Some kernels look at the gradient mode. No graph is built: no argument asks for one.
        with torch.enable_grad(), torch._C._DisableAutocast():
            return self.cell.value.materialize()


@cache
def _nothing(dtype: Any, device: Any) -> Any:
    return torch.empty(0, dtype=dtype, device=device)


def is_output(tensor: Any) -> bool:
    """Of the node that saves it. Holding it would tie that node into a cycle."""
    if (node := tensor.grad_fn) is None:
        return False
    is_latest = node._sequence_nr() == torch.autograd._get_sequence_nr() - 1
    return bool(is_latest or left_custom_function(tensor))
