"""A symbol's JSON as plain data, in any generation of the format. It needs no MXNet."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import msgspec

from memviz.support.errors import FileError, ModelError, suggestion
from memviz.support.units import Shape

Entry = tuple[int, int]
"""A node's position and the index of one of its outputs."""

MOST_NODES = 300_000
MOST_OUTPUTS = 65_536
MOST_SUBGRAPH_DEPTH = 16


class Node(msgspec.Struct, frozen=True):
    op: str
    name: str
    inputs: tuple[Entry, ...] = ()
    attrs: dict[str, str] = {}
    control_deps: tuple[int, ...] = ()
    subgraphs: tuple[Any, ...] = ()

    @property
    def is_variable(self) -> bool:
        return self.op == "null"

    @property
    def sources(self) -> list[int]:
        return [*(source for source, _ in self.inputs), *self.control_deps]

    @property
    def stored_shape(self) -> Shape | None:
        """The shape saved with a variable, if all of it is known."""
        shape = tuple(map(int, re.findall(r"-?\d{1,24}", self.attrs.get("__shape__", ""))))
        return shape if shape and min(shape) > 0 else None

    def flag(self, key: str) -> bool:
        return self.attrs.get(key, "").strip().lower() in ("true", "1")

    def with_attrs(self, changes: Mapping[str, str | None]) -> "Node":
        """A copy with these attributes set, or removed where the value is None."""
        merged = {**self.attrs, **changes}
        attrs = {key: value for key, value in merged.items() if value is not None}
        return msgspec.structs.replace(self, attrs=attrs)


class _SavedNode(msgspec.Struct):
    op: str
    inputs: list[list[int]]
    name: str = ""
    # Releases up to 0.8 wrote "param" and "attr", up to 0.12 "attr", and since then "attrs".
    param: dict[str, Any] | None = None
    attr: dict[str, Any] | None = None
    attrs: dict[str, Any] | None = None
    control_deps: list[int] = []
    subgraphs: list[dict[str, Any]] = []


class _SavedSymbol(msgspec.Struct):
    nodes: list[_SavedNode]
    heads: list[list[int]]
    attrs: dict[str, Any] = {}


@dataclass(frozen=True)
class Document:
    """Nodes in execution order: depth first from the heads."""

    nodes: tuple[Node, ...]
    heads: tuple[Entry, ...]
    attrs: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, symbol: Any) -> "Document":
        return cls.parse(json.loads(symbol.tojson(remove_amp_cast=False)), "The symbol")

    @classmethod
    def parse(cls, content: Any, source: object, depth: int = 0) -> "Document":
        if not (isinstance(content, dict) and {"nodes", "heads"} <= content.keys()):
            raise FileError(f"{source} is JSON, but not an MXNet symbol: {_describe(content)}.")
        try:
            saved = msgspec.convert(content, _SavedSymbol)
            if len(saved.nodes) > MOST_NODES:
                raise ModelError(f"{source} has more than the limit of {MOST_NODES:,} nodes.")
            nodes = tuple(_node(each, len(saved.nodes), source, depth) for each in saved.nodes)
            heads = tuple(_entry(head, len(nodes)) for head in saved.heads)
            if not heads:
                raise msgspec.ValidationError("it has no outputs")
            return cls(nodes, heads, saved.attrs).ending_at(heads)
        except (msgspec.ValidationError, UnicodeError) as error:
            raise FileError(f"{source} is a damaged MXNet symbol: {error}.") from None

    def text(self) -> str:
        nodes = [
            {
                "op": node.op,
                "name": node.name,
                "attrs": node.attrs,
                "inputs": node.inputs,
                **({"control_deps": node.control_deps} if node.control_deps else {}),
                **({"subgraphs": node.subgraphs} if node.subgraphs else {}),
            }
            for node in self.nodes
        ]
        content = {"nodes": nodes, "arg_nodes": self.variables, "heads": self.heads}
        # MXNet reads UTF-8 but not \u escapes.
        return msgspec.json.encode({**content, "attrs": self.attrs}).decode()

    @cached_property
    def variables(self) -> list[int]:
        return [position for position, node in enumerate(self.nodes) if node.is_variable]

    @cached_property
    def readers(self) -> list[list[tuple[Node, int]]]:
        """For each node, the nodes that read it, and as which of their inputs."""
        readers: list[list[tuple[Node, int]]] = [[] for _ in self.nodes]
        for node in self.nodes:
            for slot, (source, _) in enumerate(node.inputs):
                readers[source].append((node, slot))
        return readers

    @property
    def numpy_shapes(self) -> bool:
        """Whether it was saved under NumPy semantics, where () is a scalar and -1 unknown."""
        return self.attrs.get("is_np_shape") in (["int", 1], ["int", 2])

    def with_nodes(self, nodes: Iterable[Node]) -> "Document":
        return replace(self, nodes=tuple(nodes))

    def every_node(self) -> Iterator[Node]:
        """Its own nodes and those of its subgraphs."""
        for node in self.nodes:
            yield node
            for subgraph in node.subgraphs:
                yield from Document.parse(subgraph, node.name).every_node()

    def until(self, layer: str) -> "Document":
        """The network up to the last node of that name."""
        names = {node.name: at for at, node in enumerate(self.nodes) if not node.is_variable}
        position = names.get(layer, names.get(layer.removesuffix("_output")))
        if position is None:
            raise ModelError(f"The model has no layer {layer!r}.{suggestion(layer, names)}")
        return self.ending_at(((position, 0),))

    def ending_at(self, heads: tuple[Entry, ...]) -> "Document":
        order = self.ancestry(heads)
        if order == list(range(len(self.nodes))):
            return replace(self, heads=heads)
        moved = {old: new for new, old in enumerate(order)}
        nodes = tuple(
            msgspec.structs.replace(
                node,
                inputs=tuple((moved[source], index) for source, index in node.inputs),
                control_deps=tuple(moved[source] for source in node.control_deps),
            )
            for node in (self.nodes[old] for old in order)
        )
        return Document(nodes, tuple((moved[head], index) for head, index in heads), self.attrs)

    def ancestry(self, heads: Iterable[Entry]) -> list[int]:
        """The nodes that these entries depend on, in execution order."""
        finished: dict[int, None] = {}
        path = {-1: iter([head for head, _ in heads])}
        while path:
            position = next(reversed(path))
            source = next((each for each in path[position] if each not in finished), None)
            if source is None:
                finished[path.popitem()[0]] = None
            elif source in path:
                raise ModelError(f"The symbol has a cycle through {self.nodes[source].name!r}.")
            else:
                path[source] = iter(self.nodes[source].sources)
        return list(finished)[:-1]


def _node(saved: _SavedNode, node_count: int, source: object, depth: int) -> Node:
    given = {**(saved.param or {}), **(saved.attr or {}), **(saved.attrs or {})}
    attrs = {key: str(value) for key, value in given.items()}
    for key in ("num_outputs", "num_args"):
        if re.fullmatch(r"\d{6,}", attrs.get(key, "").strip()):
            raise ModelError(f"Layer {saved.name!r} has a {key} beyond the limit of 99,999.")
    if saved.subgraphs and depth >= MOST_SUBGRAPH_DEPTH:
        raise ModelError(f"{source} nests subgraphs deeper than {MOST_SUBGRAPH_DEPTH} levels.")
    for subgraph in saved.subgraphs:
        Document.parse(subgraph, source, depth + 1)
    return Node(
        saved.op,
        saved.name,
        tuple(_entry(entry, node_count) for entry in saved.inputs),
        attrs,
        tuple(_entry([earlier, 0], node_count)[0] for earlier in saved.control_deps),
        tuple(saved.subgraphs),
    )


def _entry(entry: list[int], node_count: int) -> Entry:
    if len(entry) < 2 or not (0 <= entry[0] < node_count and 0 <= entry[1] < MOST_OUTPUTS):
        raise msgspec.ValidationError(f"{entry[:3]} refers to no output of any node")
    return entry[0], entry[1]


def _describe(content: Any) -> str:
    if not isinstance(content, dict):
        return f"it holds a {type(content).__name__}"
    if "class_name" in content or "keras_version" in content:
        return "it is a Keras model"
    if "cells" in content:
        return "it is a Jupyter notebook"
    return f"its keys are {', '.join(list(content)[:6]):.200}" if content else "it is empty"
