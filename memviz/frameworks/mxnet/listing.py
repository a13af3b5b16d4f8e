"""The engine's own account of a step: bind it without memory, and read what the engine prints."""

import re
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from memviz.frameworks.mxnet.engine_log import logged
from memviz.frameworks.mxnet.library import import_mxnet
from memviz.frameworks.mxnet.step import SymbolStep
from memviz.support.errors import EngineError, ModelError
from memviz.support.units import Shape

LOG_SETTINGS = {
    "MXNET_MEM_PLAN_VERBOSE_LOGGING": "1",  # read once, when a process first binds
    "TZ": "UTC0",  # else each line's time stamp looks up the zone on disk
}

_LOGGED = re.compile(r": (?:node \d+ \S+$|\t\t(in|out)put (\d+): (\S+) \((\d+) KB\))", re.M)
_SHAPES = re.compile(r"put (\d+): (\S+) \(\d+ KB\)")
_PRINTED = re.compile(r"^(?:Variable:(.*)|Op:(\S+), Name=(.*)|\tcdep\[\d+\]=(.*))$", re.M)


class Listed(NamedTuple):
    """A node of the bound graph. Entry numbers identify tensors."""

    kind: str | None
    """None for a variable."""
    name: str
    inputs: list[int]
    outputs: list[int]
    waits_for: list[str]


class Listing(NamedTuple):
    nodes: list[Listed]
    shapes: dict[int, Shape]
    kibibytes: dict[int, int]
    results: list[tuple[str, int]]
    """The node's name and the output's index: the model's outputs, then the gradients."""
    pool_mib: int
    wiring: str
    """As the engine prints it."""


def read_listing(step: SymbolStep, batch: int) -> Listing:
    """`debug_str` has the names and the control dependencies, the log the entries and shapes."""
    executor, log = _bind(step, batch)
    printed = executor.debug_str()
    nodes: list[Listed] = []
    for variable, kind, name, dependency in (
        match.groups() for match in _PRINTED.finditer(printed)
    ):
        if dependency is None:
            nodes.append(Listed(kind, name if kind else variable, [], [], []))
        else:
            nodes[-1].waits_for.append(dependency)

    shapes, kibibytes = {}, {}
    position, next_entry = -1, 0
    for direction, entry, shape, size in _LOGGED.findall(log):
        if not direction:
            position += 1
            if position < len(nodes) and nodes[position].kind is None:
                nodes[position].outputs.append(next_entry)
                next_entry += 1
            continue
        number = int(entry)
        shapes[number], kibibytes[number] = _parse_shape(shape), int(size)
        (nodes[position].inputs if direction == "in" else nodes[position].outputs).append(number)
        next_entry += direction == "out"
    if position + 1 != len(nodes):
        raise EngineError("MXNet did not log its memory plan as 1.9.1 does. Install mxnet==1.9.1.")
    results = re.findall(r"^\toutput\[\d+\]=(.*)\((\d+)\)$", printed, re.M)
    named = [(name, int(index)) for name, index in results]
    return Listing(nodes, shapes, kibibytes, named, _pool_mib(printed), _wiring(printed))


def shapes_at(step: SymbolStep, batch: int, listing: Listing) -> dict[int, Shape]:
    """Of the same entries at another batch. Most listings are word for word alike."""
    executor, log = _bind(step, batch)
    is_alike = _wiring(executor.debug_str()) == listing.wiring
    if not is_alike and read_listing(step, batch).nodes != listing.nodes:
        raise ModelError("its operators change with the batch")
    return {int(entry): _parse_shape(shape) for entry, shape in dict(_SHAPES.findall(log)).items()}


def _wiring(printed: str) -> str:
    return printed[: printed.rindex(" MB allocated")].rstrip("0123456789")


def engine_pool_mib(step: SymbolStep, batch: int) -> int:
    return _pool_mib(_bind(step, batch)[0].debug_str())


def _pool_mib(printed: str) -> int:
    return int(re.findall(r"^Total (\d+) MB allocated$", printed, re.M)[-1])


@cache
def _parse_shape(text: str) -> Shape:
    return (-1,) if text == "None" else tuple(map(int, re.findall(r"-?\d+", text)))


def _bind(step: SymbolStep, batch: int) -> tuple[Any, str]:
    mx = import_mxnet()
    shapes = step.variable_shapes(batch)

    @cache  # nothing runs, so arrays may stand for each other
    def placeholder(shape: Shape, dtype: str, _is_gradient: bool) -> Any:
        delayed = mx.nd.ndarray._new_alloc_handle(shape, mx.cpu(), True, np.dtype(dtype).type)
        return mx.nd.NDArray(delayed)

    try:
        arrays = {at: placeholder(shapes[at], step.dtypes[at], False) for at in shapes}
        gradients = {at: placeholder(shapes[at], step.dtypes[at], True) for at in step.trained}
        return logged(lambda: step.bind(mx.cpu(), arrays, gradients))
    except (mx.MXNetError, ValueError, TypeError) as error:
        cause = step.network.explain(error)
        if match := re.search(r"Operator (\S+) is non-differentiable", cause):
            layer = next(node.name for node in step.network.nodes if node.op == match[1])
            raise ModelError(
                f"Layer {layer!r} ({match[1]}) has no gradient, so the model cannot train. End "
                "it before that layer (until=, --until), or ask for inference (training=False, "
                "--inference)."
            ) from None
        raise ModelError(f"MXNet cannot bind the model: {cause}.") from None
