"""Checkpointing with PyTorch alone: call `add_checkpoints(model)` once, then train as before.

Each segment runs again during backward. It then finds its modules' attributes, buffers and modes,
and the random states, as they were the first time, and what it does to them is thrown away.
"""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import deepcopy
from functools import partial
from itertools import count
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

SEGMENTS: list[list[str]] = []
"""Each is a module, or several that follow each other in a Sequential."""
READ_FROM_OUTSIDE: list[str] = []
"""Segments that are given the model's inputs or buffers, which may change before backward."""
LARGE_FROZEN_BYTES = 1 << 20
"""Larger frozen weights are taken as unchanged until backward, as trainable ones are."""


def add_checkpoints(model: Any) -> Any:
    """Change the model in place. Its `state_dict` keeps its keys."""
    for paths in SEGMENTS:
        copies_inputs = paths[0] in READ_FROM_OUTSIDE
        if len(paths) == 1:
            module = model.get_submodule(paths[0])
            module.forward = _Segment(paths[0], [module], [module.forward], copies_inputs)
            continue
        parent = model.get_submodule(paths[0].rpartition(".")[0])
        if type(parent).forward is not torch.nn.Sequential.forward:
            raise TypeError(f"Only a Sequential can run {', '.join(paths)} as one segment.")
        if not isinstance(parent.forward, _Sequence):
            parent.forward = _Sequence(parent)
        names = list(parent._modules)
        first, last = (names.index(path.rpartition(".")[2]) for path in (paths[0], paths[-1]))
        modules = list(parent)[first : last + 1]
        parent.forward.segments[first] = _Segment(paths[0], modules, modules, copies_inputs)
    return model


class _Segment:
    def __init__(
        self, name: str, modules: list[Any], calls: list[Any], copies_inputs: bool
    ) -> None:
        self.name, self.modules, self.calls, self.copies_inputs = (
            name,
            modules,
            calls,
            copies_inputs,
        )

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return _in_turn(self.calls, args, kwargs)
        if self.copies_inputs:
            args, kwargs = pytree.tree_map_only(torch.Tensor, _own, (args, kwargs))
        # Containers are copied, in case the caller changes them. Tensors pass through checkpoint.
        leaves, nesting = pytree.tree_flatten((args, kwargs))
        before, runs = _Moment(self.name, self.modules), count()

        def run(*leaves: Any) -> Any:
            given = pytree.tree_unflatten(leaves, nesting)
            if next(runs) == 0:
                return _in_turn(self.calls, *given)
            with before.again():
                return _in_turn(self.calls, *given)

        return checkpoint(run, *leaves, use_reentrant=False)


class _Sequence:
    """A Sequential's `forward`, with segments in place of some of its modules."""

    def __init__(self, sequential: Any) -> None:
        self.sequential = sequential
        self.segments: dict[int, _Segment] = {}

    def __call__(self, input: Any) -> Any:
        modules, at = list(self.sequential), 0
        while at < len(modules):
            segment = self.segments.get(at)
            input = (segment or modules[at])(input)
            at += len(segment.modules) if segment else 1
        return input


class _Moment:
    """All that some modules' next call depends on, beside its arguments."""

    def __init__(self, name: str, roots: list[Any]) -> None:
        self.name = name
        self.modules = list(dict.fromkeys(each for root in roots for each in root.modules()))
        self.versions = [(each, each._version) for root in roots for each in root.parameters()]
        self.copies: dict[Any, Any] = {}
        """By the tensor itself."""
        self.states = _mapped([vars(each) for each in self.modules], self._noted)
        self.settings = _settings()

    def _noted(self, tensor: Any) -> Any:
        if is_copied(tensor) and tensor not in self.copies:
            self.copies[tensor] = tensor.detach().clone()
        return tensor

    @contextmanager
    def again(self) -> Iterator[None]:
        if any(each._version != then and each not in self.copies for each, then in self.versions):
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a weight of {self.name}. Call backward before changing it."
            )
        working = {tensor: copy.clone() for tensor, copy in self.copies.items()}
        present, settings = [vars(each) for each in self.modules], _settings()
        try:
            self._enter(_mapped(self.states, lambda each: working.get(each, each)), self.settings)
            yield
        finally:
            self._enter(present, settings)
            for (
                tensor,
                copy,
            ) in working.items():  # where autograd saves one, it sees it as it is now
                if copy.shape == tensor.shape:
                    copy.data.copy_(tensor.detach())

    def _enter(self, states: list[Any], settings: list[Callable[[], object]]) -> None:
        for module, state in zip(self.modules, states, strict=True):
            object.__setattr__(module, "__dict__", state)
        for restore in settings:
            restore()


def is_copied(tensor: Any) -> bool:
    if type(tensor) is torch.nn.Parameter or getattr(tensor, "_is_param", False):
        return not tensor.requires_grad and tensor.nbytes <= LARGE_FROZEN_BYTES
    return not (tensor.requires_grad or isinstance(tensor, torch.nn.Parameter))


def tensors_of(root: Any) -> list[Any]:
    """Those in the attributes of a module and of its submodules."""
    found: dict[Any, None] = {}
    _mapped([vars(each) for each in root.modules()], found.setdefault)
    return list(found)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested containers, with their tensors changed."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (list, tuple):
        return type(value)(_mapped(each, change) for each in value)
    if type(value) is dict:
        return {name: _mapped(each, change) for name, each in value.items()}
    if isinstance(value, random.Random | np.random.Generator | np.random.RandomState):
        return deepcopy(value)
    return value


def _settings() -> list[Callable[[], object]]:
    """Calls that bring back what PyTorch's own checkpoint does not."""
    return [
        partial(random.setstate, random.getstate()),
        partial(np.random.set_state, np.random.get_state()),
        partial(torch.set_default_dtype, torch.get_default_dtype()),
    ]


def _own(tensor: Any) -> Any:
    is_data = tensor.grad_fn is None and not isinstance(tensor, torch.nn.Parameter)
    return tensor.clone() if is_data else tensor


def _in_turn(calls: list[Any], args: Any, kwargs: Any) -> Any:
    output = calls[0](*args, **kwargs)
    for call in calls[1:]:
        output = call(output)
    return output
