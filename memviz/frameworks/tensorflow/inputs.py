"""The shapes of a step's inputs: what the graph declares, completed by what the user gives."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from memviz.core.errors import ShapeError, listing
from memviz.core.units import Shape, parse_shape
from memviz.frameworks.complaints import unknown_input

Declared = tuple[int | None, ...] | None
"""A shape with None for each dimension that is left open, or None if even its rank is."""


class Feed(NamedTuple):
    name: str
    dtype: str
    declared: Declared
    shape: Shape = ()
    batch_axis: int | None = None

    def at(self, batch: int) -> Shape:
        return tuple(batch if at == self.batch_axis else n for at, n in enumerate(self.shape))


class Feeding(NamedTuple):
    feeds: dict[str, Feed]
    batch: int
    fixed_batch: str


def declared_shape(shape: Any) -> Declared:
    """Of a TensorShape."""
    return None if shape.rank is None else tuple(shape.as_list())


def given_shapes(inputs: Any, names: list[str]) -> dict[str, Shape]:
    """By name. A shape without a name is the first input's."""
    if inputs is None:
        return {}
    shapes = {}
    for key, value in (inputs if isinstance(inputs, Mapping) else {names[0]: inputs}).items():
        name = str(key if isinstance(key, str) else getattr(key, "name", key)).removesuffix(":0")
        shape = getattr(value, "shape", value)
        shapes[name] = () if isinstance(shape, tuple) and not shape else parse_shape(shape, name)
    return shapes


def require_known(given: Mapping[str, Shape], names: list[str]) -> None:
    for name in given:
        if name not in names:
            raise unknown_input("step", name, names)


def complete(feeds: Mapping[str, Feed], given: Mapping[str, Shape], batch: int | None) -> Feeding:
    """The batch is each input's first open dimension. Other open ones must be given."""
    axes = {key: _batch_axis(feed, given.get(feed.name)) for key, feed in feeds.items()}
    stated = {
        feed.name: given[feed.name][axis]
        for key, feed in feeds.items()
        if (axis := axes[key]) is not None and feed.name in given
    }
    if batch is None and len(set(stated.values())) > 1:
        batches = listing(f"{size} in {name}" for name, size in stated.items())
        raise ShapeError(f"The inputs differ in their batch: {batches}. Give all the same.")
    batch = batch or next(iter(stated.values()), None)

    fixed_batch = ""
    closed = [feed for key, feed in feeds.items() if axes[key] is None and feed.declared]
    if set(axes.values()) <= {None}:
        own = (closed[0].declared or (1,))[0] if closed else 1
        fixed_batch = "its graph leaves no dimension of an input open"
        if batch not in (None, own):
            raise ShapeError(
                f"The batch is fixed at {own}: {fixed_batch}. Build it with None for the batch."
            )
        batch = own
    if batch is None:
        example = next(feed for key, feed in feeds.items() if axes[key] is not None)
        raise ShapeError(
            f"The batch size is open. Give `batch`, or the shape of {example.name!r} "
            f"(declared as {example.declared})."
        )
    shaped = {
        key: feed._replace(shape=_shape(feed, given, axes[key], batch), batch_axis=axes[key])
        for key, feed in feeds.items()
    }
    return Feeding(shaped, batch, fixed_batch)


def require_match(name: str, declared: Declared, given: Shape) -> None:
    if declared is not None and (
        len(declared) != len(given)
        or any(own not in (None, length) for own, length in zip(declared, given, strict=True))
    ):
        raise ShapeError(
            f"Input {name!r} is declared as {declared}, so it cannot have the shape {given}."
        )


def _batch_axis(feed: Feed, given: Shape | None) -> int | None:
    if given is not None:
        require_match(feed.name, feed.declared, given)
    if feed.declared is None:
        return 0 if given else None
    return feed.declared.index(None) if None in feed.declared else None


def _shape(feed: Feed, given: Mapping[str, Shape], axis: int | None, batch: int) -> Shape:
    if feed.name in given:
        return given[feed.name]
    if feed.declared is None and feed.dtype == "bool":
        return ()
    lengths = [batch if at == axis else n for at, n in enumerate(feed.declared or ())]
    if feed.declared is None or None in lengths:
        declared = feed.declared or "having any shape, where () is a scalar"
        raise ShapeError(f"Give the whole shape of {feed.name!r}. It is declared as {declared}.")
    return tuple(length for length in lengths if length is not None)
