"""A symbol inside the child process, with its nodes named by position so that no name repeats."""

import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, lru_cache
from typing import Any

import msgspec
import numpy as np

from memviz.frameworks.mxnet.document import Document, Entry, Node
from memviz.frameworks.mxnet.library import error_text, import_mxnet
from memviz.support.errors import ModelError, ShapeError
from memviz.support.units import Shape

_ALIAS = re.compile(r"node(\d+)_")


def alias(position: int) -> str:
    return f"node{position}_"


@lru_cache(maxsize=1 << 16)
def position_of(name: str) -> int | None:
    """The node that an engine's name is derived from, as `node7__backward` is from node 7."""
    match = _ALIAS.match(name)
    return int(match[1]) if match else None


def is_alias(name: str) -> bool:
    return _ALIAS.fullmatch(name) is not None


@dataclass(frozen=True)
class Network:
    """Every node of a document. Nodes that its heads do not reach are left out of its symbol."""

    document: Document
    _relatives: list["Network"] = field(default_factory=list, compare=False)
    _symbols: dict[tuple[Entry, ...], Any] = field(default_factory=dict, compare=False)

    def with_document(self, document: Document) -> "Network":
        """Loading a symbol is slow, so a network that is asked for again is the same object."""
        for known in (self, *self._relatives):
            if known.document == document:
                return known
        self._relatives.append(network := Network(document))
        return network

    @property
    def nodes(self) -> tuple[Node, ...]:
        return self.document.nodes

    @cached_property
    def symbol(self) -> Any:
        return self.symbol_of(self.document.heads)

    def symbol_of(self, heads: Sequence[Entry]) -> Any:
        if (heads := tuple(heads)) not in self._symbols:
            nodes = tuple(_aliased(node, position) for position, node in enumerate(self.nodes))
            aliased = replace(self.document, nodes=nodes, heads=heads)
            self._symbols[heads] = import_mxnet().sym.load_json(aliased.text())
        return self._symbols[heads]

    @cached_property
    def arguments(self) -> list[int]:
        return _positions(self.symbol.list_arguments())

    @cached_property
    def statistics(self) -> list[int]:
        return _positions(self.symbol.list_auxiliary_states())

    @cached_property
    def _internals(self) -> tuple[Any, list[Entry]]:
        internals = self.symbol.get_internals()
        entries: list[Entry] = []
        for position in _positions(internals.list_outputs()):
            follows = bool(entries) and entries[-1][0] == position
            entries.append((position, entries[-1][1] + 1 if follows else 0))
        return internals, entries

    @property
    def visible(self) -> list[Entry]:
        """Every variable and every output that a user could read."""
        return self._internals[1]

    def infer_shapes(self, given: Mapping[int, Shape]) -> dict[Entry, Shape | None]:
        """The shape of each visible entry, or None where it does not follow from those given."""
        internals, entries = self._internals
        known = {alias(position): shape for position, shape in given.items()}
        try:
            with warnings.catch_warnings(action="ignore"):
                shapes = internals.infer_shape_partial(**known)[1]
        except (import_mxnet().MXNetError, ValueError) as error:
            raise ShapeError(self.explain(error)) from None
        scalars_exist = self.document.numpy_shapes
        return {
            entry: shape if shape is not None and min(shape, default=scalars_exist) > 0 else None
            for entry, shape in zip(entries, shapes, strict=True)
        }

    def infer_dtypes(
        self, given: Mapping[int, str], symbol: Any = None
    ) -> tuple[dict[int, str], list[str | None]]:
        """The dtypes that follow for the variables, and for the outputs of `symbol`."""
        symbol = self.symbol if symbol is None else symbol
        known = {alias(position): np.dtype(dtype) for position, dtype in given.items()}
        try:
            arguments, outputs, statistics = symbol.infer_type_partial(**known)
        except (import_mxnet().MXNetError, ValueError, KeyError) as error:
            raise ModelError(self.explain(error)) from None
        variables = _positions(symbol.list_arguments() + symbol.list_auxiliary_states())
        found = zip(variables, map(_dtype_name, arguments + statistics), strict=True)
        return {at: dtype for at, dtype in found if dtype}, list(map(_dtype_name, outputs))

    def explain(self, error: BaseException) -> str:
        """An engine error with the user's names in it."""

        def layer(match: re.Match[str]) -> str:
            node = self.nodes[int(match[1])]
            return f"layer {node.name!r} ({node.op}) fails: "

        text = re.sub(r"Error in operator node(\d+)_\w*: ?", layer, error_text(error), count=1)
        return _ALIAS.sub(lambda match: self.nodes[int(match[1])].name, text)


def _aliased(node: Node, position: int) -> Node:
    # The engine's listing prints attributes as they are, and it is read line by line.
    attrs = {key: value.replace("\n", " ") for key, value in node.attrs.items()}
    return msgspec.structs.replace(node, name=alias(position), attrs=attrs)


def _positions(names: Iterable[str]) -> list[int]:
    return [position for position in map(position_of, names) if position is not None]


@cache
def _dtype_name(dtype: Any) -> str | None:
    if dtype is None:
        return None
    described = np.dtype(dtype)
    return described.names[0] if described.names else described.name  # bfloat16 is a record
