"""Following a Gluon block's Python: the graph that it would run now, or why no graph can stand in.

A block that is not hybridized runs its Python at every call, so a planned one does too, on symbols.
"""

import copy
import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

from memviz.frameworks.mxnet import user_code
from memviz.frameworks.mxnet.document import Document
from memviz.frameworks.mxnet.library import import_mxnet, is_instance
from memviz.frameworks.mxnet.reuse import is_view
from memviz.frameworks.python_state import noted, reachable

_PAUSED = "__paused__"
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
    """A function that takes back what a call from now on does to variables and random states."""
    blocks = list(running_blocks(block))
    functions = [function for each in blocks for function in user_code.functions_of(each)]
    put_back = ExitStack()
    put_back.callback(noted(reachable([*map(vars, blocks), *functions])))
    put_back.callback(user_code.noted_variables(functions))
    return put_back.close


@contextmanager
def undone(block: Any) -> Iterator[None]:
    """Around a call that the user did not ask for."""
    undo = undoing(block)
    try:
        yield
    finally:
        undo()


@contextmanager
def as_gluon_runs(block: Any) -> Iterator[None]:
    """Hybridized blocks give the graph that Gluon has cached, and paused operators are marked."""
    mx = import_mxnet()

    # Each weight caches its variable, which must not be made with a mark on it.
    weights = {name: each.var() for name, each in block.collect_params().items()}

    class Watch(mx.AttrScope):  # type: ignore[misc, name-defined]
        is_on = True

        def get(self, attr: Any) -> Any:
            is_paused = not (mx.autograd.is_recording() and mx.autograd.is_training())
            return super().get(attr) | ({_PAUSED: "True"} if is_paused and self.is_on else {})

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
        for output in graph if watch.get(None).get(_PAUSED) else ():
            output._set_attr(**{_PAUSED: "True"})
        return mx.gluon.block._regroup(list(graph), inner._out_format)

    pick = mx.sym.Symbol.__getitem__

    def picked(symbol: Any, index: Any) -> Any:
        caller = inspect.currentframe().f_back.f_globals["__name__"]  # type: ignore[union-attr]
        if watch.is_on and not caller.startswith("mxnet.") and len(symbol) == 1:
            raise IndexError(f"{symbol.name} is indexed, which picks an output instead of a row")
        return pick(symbol, index)

    def lacking(symbol: Any, name: str) -> None:
        """`hasattr` would hide an AttributeError, and the block would go another way."""
        caller = inspect.currentframe().f_back.f_globals["__name__"]  # type: ignore[union-attr]
        if watch.is_on and not caller.startswith("mxnet.") and hasattr(mx.nd.NDArray, name):
            raise TypeError(f"{symbol.name} is asked for its {name}, which only an array has")
        raise AttributeError(name)

    with Watch() as watch, ExitStack() as patches:
        patches.enter_context(patch.object(mx.sym.Symbol, "__getattr__", lacking, create=True))
        patches.enter_context(patch.object(mx.sym.Symbol, "__getitem__", picked))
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
        if not is_hybridized(each) and _tells_arrays_from_symbols(each):
            return (
                f"{each.name!r} may treat arrays and symbols differently (once it is hybridized, "
                "the plan is followed)"
            )
    return why_unrepeatable(block)


def why_unrepeatable(block: Any) -> str:
    """Why a call that the user did not ask for could not be taken back, if it could not."""
    for each in filter(user_code.advances_an_iterator, running_blocks(block)):
        return f"{each.name!r} advances an iterator, which cannot be put back (a counter can)"
    return ""


def _tells_arrays_from_symbols(block: Any) -> bool:
    codes = (each.__code__ for each in user_code.functions_of(block))
    return any(user_code.names_in(code) & _TELL_ARRAYS_FROM_SYMBOLS for code in codes)


def obstacle_after(block: Any, document: Document) -> str:
    """Why the graph that the block has just given would train otherwise, if it would."""
    at_the_end = _given_head_gradients(document)
    for position, node in enumerate(document.nodes):
        # Within one whole graph Gluon has the same faults, unless the gradient is its caller's.
        if position in at_the_end or not is_hybridized(block):
            if node.attrs.get("act_type") == "prelu" and not node.is_variable:
                return (
                    f"in a graph, MXNet gets the gradient of the PReLU slope in {node.name!r} "
                    "wrong (written with relu and broadcast_mul, it is right)"
                )
            if node.op == "SoftmaxOutput" and node.flag("out_grad"):
                return f"in a graph, MXNet gives {node.name!r} another gradient with out_grad=True"
        if node.flag(_PAUSED) and not node.is_variable:
            return (
                f"{node.name!r} runs under autograd.pause or in another mode, which a graph cannot "
                "(F.BlockGrad stops a gradient in both)"
            )
    for each in (each for each in running_blocks(block) if not is_hybridized(each)):
        for name, value in vars(each).items():
            held = reachable([value]) if name != "_cached_graph" else ()
            if any(is_instance(part, "symbol.Symbol") for part in held):
                return f"{each.name!r} leaves a result in `{name}`, where a graph has no arrays"
    return ""


def _given_head_gradients(document: Document) -> set[int]:
    found = {position for position, _ in document.heads}
    for position, node in reversed(list(enumerate(document.nodes))):
        if position in found and (is_view(node.op) or node.op == "elemwise_add"):
            found.update(node.sources)
    return found
