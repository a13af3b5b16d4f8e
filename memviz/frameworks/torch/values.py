"""The contents of a storage, which are either at hand or can be made again from a recipe.

Nothing is scheduled here. A value lives as long as a saved tensor or a recipe refers to it, and
that gives the lifetimes that the simulation predicts.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from memviz.frameworks.torch.operators import tensors_in


class Layout(NamedTuple):
    """How a tensor lies in its storage."""

    dtype: Any
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @classmethod
    def of(cls, tensor: Any) -> "Layout":
        return cls(tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride())

    def over(self, storage: Any) -> Any:
        blank = torch.empty(0, dtype=self.dtype, device=storage.device)
        return blank.set_(storage, self.offset, self.shape, self.strides)


class Value:
    """What one storage holds between two writes."""

    __slots__ = ("__weakref__", "is_blank", "recipe", "storage", "version", "witness")

    def __init__(self, storage: Any = None, witness: Any = None) -> None:
        self.storage = storage
        self.recipe: Recipe | None = None
        self.is_blank = False
        self.witness = witness
        """Shares a version counter with the tensor that the user could still change."""
        self.version: int | None = None

    def detach_from_user(self) -> None:
        """Go on with a private copy."""
        self.storage, self.witness = self.storage.clone(), None

    def unchanged(self, what: str) -> Any:
        """The storage, unless it was written to after the forward pass."""
        if self.witness is not None and self.version is not None:
            require_version(self.witness, self.version, what)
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
        "sources",
    )

    def __init__(self, operator: Any, key: str) -> None:
        self.operator, self.key = operator, key
        self.args: list[Any] = []
        self.kwargs: dict[str, Any] = {}
        self.sources: list[Value] = []
        self.randomness: tuple[Any, Any] | None = None
        """A generator and its state before the call."""
        self.made: dict[int, weakref.ref[Value]] = {}
        """By position among the results."""
        self.overwrites: dict[int, weakref.ref[Value]] = {}
        """By the position of the source that it replaces."""

    def run(self) -> None:
        storages = self._take_sources()
        args = [_filled(each, storages) for each in self.args]
        kwargs = {name: _filled(each, storages) for name, each in self.kwargs.items()}
        with _rewound(*self.randomness) if self.randomness else nullcontext():
            results = list(tensors_in(self.operator(*args, **kwargs)))
        for at, reference in self.made.items():
            _fill(reference(), results[at].untyped_storage())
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


def require_version(witness: Any, version: int, what: str) -> None:
    """Saved-tensor hooks bypass autograd's own check. The error begins as autograd's does."""
    if witness._version != version:
        raise RuntimeError(
            "one of the variables needed for gradient computation has been modified by an inplace "
            f"operation: {what} is at version {witness._version}; expected version {version} "
            "instead. Call backward before changing weights or inputs."
        )


def _fill(value: Value | None, storage: Any) -> None:
    if value is not None and value.recipe is not None:
        value.storage, value.recipe = storage, None


def _filled(argument: Any, storages: list[Any]) -> Any:
    if isinstance(argument, Source):
        return argument.layout.over(storages[argument.position])
    if isinstance(argument, list):
        return [_filled(each, storages) for each in argument]
    return argument


@contextmanager
def _rewound(generator: Any, state: Any) -> Iterator[None]:
    present = generator.get_state()
    generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(present)
