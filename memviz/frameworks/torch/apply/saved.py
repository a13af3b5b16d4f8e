"""What autograd holds in place of a tensor while a plan is at work."""

import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, Protocol

import torch

from memviz.frameworks.torch import private
from memviz.frameworks.torch.apply.values import Content, duplicates_of, require_version
from memviz.frameworks.torch.hooks import Hooks
from memviz.frameworks.torch.operators import left_custom_function
from memviz.frameworks.torch.storages import Layout

_set_data = private.TensorBase.data.__set__
"""Past the watch that a plan keeps on `tensor.data = ...`."""


class Cell:
    """A storage that the pass has made. Saved tensors refer to it, and so see its last value."""

    __slots__ = ("is_exposed", "is_saved", "storage", "value")

    def __init__(self, storage: "weakref.ref[Any]", value: Content | None) -> None:
        self.storage, self.is_saved = storage, False
        self.is_exposed = False
        """Whether its bytes were handed to other code, which may write to them at any time."""
        self.value = value
        """None where the storage is kept."""


class Saved(Protocol):
    def unpack(self) -> Any: ...


def unpack(saved: Saved) -> Any:
    with private.without_torch_function():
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
    __slots__ = ("__weakref__", "cell", "drops", "layout", "original", "version", "witness")

    def __init__(self, tensor: Any, cell: Cell, drops: "Drops") -> None:
        self.cell, self.layout, self.version = cell, Layout.of(tensor), tensor._version
        self.original: Callable[[], Any] | None = None if is_output(tensor) else weakref.ref(tensor)
        """Autograd would hold an input itself, and so see a later `tensor.data = ...`."""
        self.drops = drops
        drops.add(self)
        self.witness = tensor.detach()
        _set_data(self.witness, _nothing(tensor.dtype, tensor.device))  # keeps the version counter

    def unpack(self) -> Any:
        require_version(self.witness, self.version, "a saved tensor")
        # A backward pass may run inside a planned forward one, which must not see a replay.
        if getattr(private.current_mode(), "follows_plan", False):
            with private.without_current_mode():
                return self._tensor()
        return self._tensor()

    def _tensor(self) -> Any:
        value = self.drops.value_of(self)
        if self.original and (original := self.original()) is not None:
            return original.detach()
        if (storage := self.cell.storage()) is None:  # or else someone holds it still
            # Some kernels look at the gradient mode. No graph is built: no argument asks for one.
            with torch.enable_grad(), private.without_autocast():
                storage = value.materialize() if value.recipe else value.storage
            self.cell.storage = weakref.ref(storage)
        return self.layout.over(storage)


class _Duplicates(dict[int, Content]):
    """By the identity of the dropped tensor that has yet to be unpacked."""


class Drops:
    """The dropped tensors that one forward pass has saved.

    Under `retain_graph` they outlive a backward pass, and would hold all that it recomputes. Such
    a pass fills duplicates of their values instead, and lets go of each as autograd would.
    """

    def __init__(self) -> None:
        self._all: list[weakref.ref[Dropped]] = []
        self._duplicates = weakref.WeakValueDictionary[int, _Duplicates]()
        """By backward pass, which holds them until it ends."""

    def add(self, dropped: Dropped) -> None:
        self._all.append(weakref.ref(dropped))

    def hold(self, tensor: Any) -> None:
        """It is about to be given other data."""
        for dropped in self._alive():
            if dropped.original and dropped.original() is tensor:
                dropped.original = lambda: tensor

    def value_of(self, dropped: Dropped) -> Content:
        value = dropped.cell.value
        assert value is not None
        if not (value.recipe and private.backward_keeps_graph()):
            return value
        if (backward_pass := private.current_backward()) < 0:
            return duplicates_of([value])[value]
        if (duplicates := self._duplicates.get(backward_pass)) is None:
            values = {id(each): each.cell.value for each in self._alive() if each.cell.value}
            twins = duplicates_of(values.values())
            duplicates = _Duplicates({at: twins.get(each, each) for at, each in values.items()})
            self._duplicates[backward_pass] = duplicates
            private.after_backward(duplicates.clear)
        return duplicates.pop(id(dropped), None) or duplicates_of([value])[value]

    def _alive(self) -> list[Dropped]:
        return [dropped for each in self._all if (dropped := each()) is not None]


@cache
def _nothing(dtype: Any, device: Any) -> Any:
    return torch.empty(0, dtype=dtype, device=device)


def is_output(tensor: Any) -> bool:
    """Of the node that saves it. Holding it would tie that node into a cycle."""
    if (node := tensor.grad_fn) is None:
        return False
    is_latest = node._sequence_nr() == private.next_node_number() - 1
    return bool(is_latest or left_custom_function(tensor))
