"""Following a Gluon block's Python: the graph that it would run now, or why no graph can stand in.

A block that is not hybridized runs its Python at every call, so a planned one does too, on symbols.
"""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import numpy as np

from memviz.frameworks.mxnet.document import Document
from memviz.frameworks.mxnet.library import import_mxnet, is_instance

_MODE = "__autograd__"
"""On each operator that Gluon would run by itself, outside any graph."""
_TELL_ARRAYS_FROM_SYMBOLS = {"NDArray", "Symbol", "ndarray", "nd", "symbol", "sym"}


def is_hybridized(block: Any) -> bool:
    """Whether Gluon itself runs the block's Python only once."""
    is_plain = type(block).forward is import_mxnet().gluon.HybridBlock.forward
    return is_instance(block, "gluon.SymbolBlock") or (is_plain and bool(block._active))


def running_blocks(block: Any) -> Iterator[Any]:
    """Those that are called at every step: all but what lies inside a hybridized one."""
    yield block
    if not is_hybridized(block):
        for child in block._children.values():
            yield from running_blocks(child)


def undoing(block: Any) -> Callable[[], None]:
    """A function that takes back what a call from now on does to attributes and random states."""
    undo: list[Callable[[], object]] = [
        partial(random.setstate, random.getstate()),
        partial(np.random.set_state, np.random.get_state()),
    ]
    for each in running_blocks(block):
        for value in (vars(each), *vars(each).values()):
            if isinstance(value, list | dict | set):
                undo.append(partial(_refill, value, value.copy()))
            elif isinstance(value, np.random.Generator):
                undo.append(
                    partial(setattr, value.bit_generator, "state", value.bit_generator.state)
                )
            elif isinstance(value, random.Random):
                undo.append(partial(value.setstate, value.getstate()))
            elif isinstance(value, np.random.RandomState):
                undo.append(partial(value.set_state, value.get_state()))

    def undo_all() -> None:
        for each in undo:
            each()

    return undo_all


@contextmanager
def undone(block: Any) -> Iterator[None]:
    """Around a call that the user did not ask for."""
    undo = undoing(block)
    try:
        yield
    finally:
        undo()


def _refill(container: Any, content: Any) -> None:
    container.clear()
    container.extend(content) if isinstance(container, list) else container.update(content)


@contextmanager
def as_gluon_runs(block: Any) -> Iterator[None]:
    """Hybridized blocks give the graph that Gluon has cached, and other operators are marked."""
    mx = import_mxnet()

    # Each weight caches its variable, which must not be made with a mark on it.
    weights = {name: each.var() for name, each in block.collect_params().items()}

    class Watch(mx.AttrScope):  # type: ignore[misc, name-defined]
        is_on = True

        def get(self, attr: Any) -> Any:
            is_paused = not (mx.autograd.is_recording() and mx.autograd.is_training())
            mode = {_MODE: "paused" if is_paused else "recorded"}
            return super().get(attr) | (mode if self.is_on else {})

    def cached(inner: Any, *inputs: Any) -> Any:
        symbols, layout = mx.gluon.block._flatten(list(inputs), "input")
        example = mx.np.zeros(1) if mx.is_np_array() else mx.nd.zeros(1)
        examples = [None if each is None else example for each in symbols]
        with patch.object(watch, "is_on", False):
            variables, graph = inner._get_graph(*mx.gluon.block._regroup(examples, layout))
        given = (each for each in symbols if each is not None)
        known = weights | {
            variable.name: each for variable, each in zip(variables, given, strict=True)
        }
        graph = copy.copy(graph)
        graph._compose(**{name: known[name] for name in graph.list_inputs()})
        for output in graph if watch.get(None)[_MODE] == "paused" else ():
            output._set_attr(**{_MODE: "paused"})
        return mx.gluon.block._regroup(list(graph), inner._out_format)

    with Watch() as watch, ExitStack() as patches:
        for each in dict.fromkeys(filter(is_hybridized, running_blocks(block))):
            if not is_instance(each, "gluon.SymbolBlock"):
                vars(each)["forward"] = partial(cached, each)
                patches.callback(vars(each).pop, "forward")
        yield


def obstacle_before(block: Any) -> str:
    """Why the block cannot even be called on symbols without harm, if it cannot."""
    for each in running_blocks(block):
        if each._forward_hooks or each._forward_pre_hooks:
            return f"{each.name!r} has a forward hook, which needs real arrays"
    return ""


def obstacle_after(block: Any, document: Document) -> str:
    """Why the graph that the block has just given would train otherwise, if it would."""
    for node in document.nodes:
        if node.attrs.get(_MODE) == "recorded" and node.attrs.get("act_type") == "prelu":
            return (
                f"in a graph, MXNet gets the gradient of the PReLU slope in {node.name!r} wrong "
                "(written with relu and broadcast_mul, it is right)"
            )
        if node.attrs.get(_MODE) == "paused" and not node.is_variable:
            return (
                f"{node.name!r} runs under autograd.pause or in another mode, which a graph cannot "
                "(F.BlockGrad stops a gradient in both)"
            )
    for each in running_blocks(block):
        if is_hybridized(each):
            continue
        for name, value in vars(each).items():
            if name != "_cached_graph" and _holds_symbol(value):
                return f"{each.name!r} leaves a result in `{name}`, where a graph has no arrays"
    return ""


def unmarked(document: Document) -> Document:
    return document.with_nodes(node.with_attrs({_MODE: None}) for node in document.nodes)


def doubt(block: Any) -> str:
    """A block whose Python may do one thing with arrays and another with symbols."""
    for each in running_blocks(block):
        method = getattr(each, "hybrid_forward", None)
        is_users = method and not method.__module__.startswith("mxnet.")
        names = set(getattr(getattr(method, "__code__", None), "co_names", ()))
        if is_users and not is_hybridized(each) and names & _TELL_ARRAYS_FROM_SYMBOLS:
            return str(each.name)
    return ""


def _holds_symbol(value: Any) -> bool:
    parts = value.values() if isinstance(value, dict) else value
    parts = parts if isinstance(value, list | tuple | dict) else [value]
    return any(is_instance(each, "symbol.Symbol") for each in parts)
