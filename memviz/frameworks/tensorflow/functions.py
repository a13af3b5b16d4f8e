"""The functions that a graph calls, loops over or branches to."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from memviz.frameworks.tensorflow.library import import_tensorflow
from memviz.frameworks.tensorflow.nodes import Node, by_name, in_running_order


class Body(NamedTuple):
    nodes: list[Node]
    arguments: list[str]
    results: list[str]


class Functions:
    def __init__(self, library: Any) -> None:
        self._definitions = {each.signature.name: each for each in library.function}
        self._bodies: dict[str, Body] = {}
        self._registry = import_tensorflow().Graph()

    def __contains__(self, name: str) -> bool:
        return name in self._definitions

    def body(self, name: str) -> Body:
        if name not in self._bodies:
            self._bodies[name] = self._read(self._definitions[name])
        return self._bodies[name]

    def _read(self, function: Any) -> Body:
        """A function says `node:argument:position` where a graph says `node:position`."""
        arguments = [each.name for each in function.signature.input_arg]
        nodes = by_name(function.node_def)
        flat = {f"{name}:0": f"{name}:0" for name in arguments}
        for node in nodes.values():
            flat |= {own: f"{node.name}:{at}" for at, own in enumerate(self._output_names(node))}
        renamed = {name: Node(name, "Placeholder", (), (), None) for name in arguments} | {
            name: replace(node, inputs=tuple(flat[each] for each in node.inputs))
            for name, node in nodes.items()
        }
        returned = (function.ret[each.name] for each in function.signature.output_arg)
        results = [flat.get(name, f"{name}:0") for name in returned]
        return Body(in_running_order(renamed), arguments, results)

    def _output_names(self, node: Node) -> Iterator[str]:
        if node.op in self:
            signature = self._definitions[node.op].signature
        else:
            signature = self._registry.op_def_for_type(node.op)
        for argument in signature.output_arg:
            count = 1
            if argument.number_attr:
                count = node.attributes[argument.number_attr].i
            elif argument.type_list_attr:
                count = len(node.attributes[argument.type_list_attr].list.type)
            yield from (f"{node.name}:{argument.name}:{at}" for at in range(count))
