"""The contents of a storage, which are either at hand or can be made again from a recipe.

Nothing is scheduled here. A value lives as long as a saved tensor or a recipe refers to it, and
that gives the lifetimes that the simulation predicts.
"""

import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from memviz.core.errors import PlanError
from memviz.frameworks.torch.hooks import Hooks
from memviz.frameworks.torch.operators import tensors_in
from memviz.frameworks.torch.storages import Layout

_GETTERS, _SETTERS = zip(
    (torch.get_default_dtype, torch.set_default_dtype),
    *(
        (getattr(torch._C, f"_get_{flag}"), getattr(torch._C, f"_set_{flag}"))
        for flag in ("mkldnn_enabled", "cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic")
    ),
    *(
        (
            partial(torch._C._get_fp32_precision_getter, *kernel),
            partial(torch._C._set_fp32_precision_setter, *kernel),
        )
        for kernel in (("cuda", "matmul"), ("cuda", "conv"), ("mkldnn", "matmul"))
    ),
    strict=True,
)
"""Of the global settings that change what an operator gives."""


class Value:
    """What one storage holds between two writes."""

    __slots__ = ("__weakref__", "is_blank", "recipe", "storage", "unpack", "version", "witness")

    def __init__(self, storage: Any = None, witness: Any = None) -> None:
        self.storage = storage
        self.recipe: Recipe | None = None
        self.unpack: Callable[[], Any] | None = None
        """In place of the storage, while the user's hooks have it."""
        self.is_blank = False
        self.witness = witness
        """Shares a version counter with the tensor that the user could still change."""
        self.version: int | None = None

    def hand_to(self, hooks: Hooks, dtype: Any) -> None:
        length = self.storage.nbytes() // dtype.itemsize
        packed = hooks.pack(Layout(dtype, 0, (length,), (1,)).over(self.storage))
        self.storage, self.witness, self.unpack = None, None, partial(hooks.unpack, packed)

    def detach_from(self, storage: Any) -> None:
        """Go on with a private copy of it."""
        self.storage, self.witness, self.unpack = storage.clone(), None, None

    def unchanged(self, what: str) -> Any:
        """The storage, unless it was written to after the forward pass."""
        if self.witness is not None and self.version is not None:
            require_version(self.witness, self.version, what)
        if self.unpack is not None:
            flat, self.unpack = self.unpack().contiguous(), None
            self.storage = (flat.clone() if flat.storage_offset() else flat).untyped_storage()
        return self.storage

    def materialize(self) -> Any:
        """Replay what is missing, depth first. A chain can be deeper than Python's stack."""
        pending = [self.recipe] if self.recipe else []
        while pending:
            if missing := next((each.recipe for each in pending[-1].sources if each.recipe), None):
                pending.append(missing)
            else:
                pending.pop().run()
        return self.storage


class Source(NamedTuple):
    """Stands among a recipe's arguments for a tensor that lies in one of its sources."""

    position: int
    layout: Layout


class Spare(NamedTuple):
    """Stands for a tensor that the operator only updates, such as BatchNorm's statistics."""

    shape: tuple[int, ...]
    dtype: Any
    device: Any


class Recipe:
    """One call of an operator, to be made at most once more."""

    __slots__ = (
        "args",
        "key",
        "kwargs",
        "made",
        "operator",
        "overwrites",
        "randomness",
        "settings",
        "sources",
    )

    def __init__(self, operator: Any, key: str, randomness: tuple[Any, Any] | None) -> None:
        self.operator, self.key = operator, key
        self.args: list[Any] = []
        self.kwargs: dict[str, Any] = {}
        self.sources: list[Value] = []
        self.randomness = randomness
        """A generator and its state before the call."""
        self.settings = _settings()
        self.made: dict[int, tuple[weakref.ref[Value], Layout]] = {}
        """By position among the results."""
        self.overwrites: dict[int, weakref.ref[Value]] = {}
        """By the position of the source that it replaces."""

    def run(self) -> None:
        storages = self._take_sources()
        args = [_filled(each, storages) for each in self.args]
        kwargs = {name: _filled(each, storages) for name, each in self.kwargs.items()}
        with self._as_at_first():
            results = list(tensors_in(self.operator(*args, **kwargs)))
        for at, (reference, layout) in self.made.items():
            if (value := reference()) is not None and Layout.of(results[at]) != layout:
                raise PlanError(
                    f"{self.key} gave another shape, dtype or layout when it ran again. "
                    "Plan with `keep=` for that layer."
                )
            _fill(value, results[at].untyped_storage())
        for at, reference in self.overwrites.items():
            _fill(reference(), storages[at])

    def _take_sources(self) -> list[Any]:
        """Let go of the sources. One to be overwritten is copied if anything else needs it."""
        storages = [value.unchanged(f"an input of {self.key}") for value in self.sources]
        others = {at: weakref.ref(self.sources[at]) for at in self.overwrites}
        self.sources = []
        for at, needed in others.items():
            if needed() is not None or torch._C._storage_Use_Count(storages[at]._cdata) > 1:
                storages[at] = storages[at].clone()
        return storages

    @contextmanager
    def _as_at_first(self) -> Iterator[None]:
        changes = [
            (setter, then, now)
            for setter, then, now in zip(_SETTERS, self.settings, _settings(), strict=True)
            if then != now
        ]
        if self.randomness:
            generator, state = self.randomness
            changes.append((generator.set_state, state, generator.get_state()))
        for setter, then, _ in changes:
            setter(then)
        try:
            yield
        finally:
            for setter, _, now in changes:
                setter(now)


def require_version(witness: Any, version: int, what: str) -> None:
    """Saved-tensor hooks bypass autograd's own check. The error begins as autograd's does."""
    if witness._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: {what} is at version {witness._version}; expected version {version} "
            "instead. Call backward before changing weights or inputs."
        )


def _settings() -> list[Any]:
    return [getter() for getter in _GETTERS]


def _fill(value: Value | None, storage: Any) -> None:
    if value is not None and value.recipe is not None:
        value.storage, value.recipe = storage, None


def _filled(argument: Any, storages: list[Any]) -> Any:
    if isinstance(argument, Source):
        return argument.layout.over(storages[argument.position])
    if isinstance(argument, Spare):
        return torch.ones(argument.shape, dtype=argument.dtype, device=argument.device)
    if isinstance(argument, list):
        return [_filled(each, storages) for each in argument]
    return argument
