"""A workload made ready to travel to a child process, whatever form its model came in."""

import gc
import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from memviz.core.plan import Plan
from memviz.core.workload import Workload
from memviz.frameworks.mxnet.document import Document
from memviz.frameworks.mxnet.following import undone, why_unrepeatable
from memviz.frameworks.mxnet.library import error_text, import_mxnet, is_instance
from memviz.frameworks.mxnet.marks import Outline
from memviz.support.errors import ModelError, ShapeError
from memviz.support.units import Shape, parse_shape

LABEL = "label"
UNNAMED = ""
"""Stands for the model's only input, where a shape was given without a name."""


@dataclass(frozen=True)
class PortableSymbol:
    document: Document
    shapes: dict[str, Shape]
    dtypes: dict[str, str]
    """Of the inputs for which the user gave one."""
    constants: frozenset[str]
    """Weights that the model itself keeps from training."""
    custom_operators: dict[str, type]
    settings: Workload
    """The workload, less its model and inputs."""
    is_block: bool = False

    @classmethod
    def of(cls, workload: Workload) -> "PortableSymbol":
        model = workload.model
        given = _named_inputs(workload.inputs)
        constants: frozenset[str] = frozenset()
        if is_instance(model, "gluon.Block"):
            given = {name or "data": value for name, value in given.items()}
            names = [name for name in given if name != LABEL or workload.loss is None]
            document = _block_document(model, names, training=workload.training)
            weights = model.collect_params().items()
            constants = frozenset(name for name, each in weights if each.grad_req == "null")
            document = _with_shapes(document, {name: each.shape for name, each in weights})
        else:
            document = model if isinstance(model, Document) else Document.of(model)
        if workload.until is not None:
            whole, document = document, document.until(workload.until)
            cut_off = _variable_names(whole) - _variable_names(document)
            given = {name: value for name, value in given.items() if name not in cut_off}
        dtypes = {name: value.dtype for name, value in given.items() if _is_array(value)}
        # NumPy's default is float64, which MXNet reads as float32.
        dtypes = {name: dtype for name, dtype in dtypes.items() if dtype != np.float64}
        dtypes |= workload.input_dtypes or {}
        used = {node.attrs.get("op_type") for node in document.every_node() if node.op == "Custom"}
        shapes = {name: v.shape if _is_array(v) else v for name, v in given.items()}
        return cls(
            document=document,
            shapes={name: parse_shape(shape, name or "data") for name, shape in shapes.items()},
            dtypes={name: np.dtype(dtype).name for name, dtype in dtypes.items()},
            constants=constants,
            custom_operators={n: prop for n, prop in _custom_operators().items() if n in used},
            settings=workload.changed(model=None, inputs=None),
            is_block=is_instance(model, "gluon.Block") and workload.until is None,
        )


def accepts(model: object) -> bool:
    return isinstance(model, Document) or any(
        is_instance(model, kind) for kind in ("symbol.Symbol", "gluon.Block")
    )


def input_name(index: int) -> str:
    return f"data{index}"


def input_names(block: Any) -> list[str]:
    """Names for a block's inputs, as Gluon's `export` gives them."""
    if is_instance(block, "gluon.SymbolBlock"):
        count = len(block._cached_graph[0])
    else:
        count = sum(map(_is_required, _forward_inputs(block)))
    return ["data"] if count <= 1 else [*map(input_name, range(count))]


def takes_optional_inputs(block: Any) -> bool:
    return not all(map(_is_required, _forward_inputs(block)))


def _forward_inputs(block: Any) -> list[inspect.Parameter]:
    if not hasattr(block, "hybrid_forward"):
        return []
    parameters = list(inspect.signature(block.hybrid_forward).parameters.values())[1:]
    return [each for each in parameters if each.name not in block._reg_params]


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind < parameter.VAR_POSITIONAL


def unplanned(block: Any) -> Any:
    """The block that `apply` was given, if this is one that it returned."""
    return block.block if isinstance(getattr(block, "plan", None), Plan) else block


def _block_document(block: Any, names: list[str], *, training: bool) -> Document:
    original, autograd = unplanned(block), import_mxnet().autograd
    if reason := why_unrepeatable(original):
        raise ModelError(f"Tracing would change the block: {reason}.")
    with undone(original), autograd.record() if training else autograd.pause():
        document, _ = call_block(original, names or input_names(original))
    if block is original:
        return document
    return Outline.of(document).marked(document, block.plan)


def _with_shapes(document: Document, shapes: Mapping[str, Shape | None]) -> Document:
    """A weight's variable keeps the shape that it first had, when part of it may have been open."""
    known = {name: str(each) for name, each in shapes.items() if each and min(each) > 0}
    return document.with_nodes(
        node.with_attrs({"__shape__": known[node.name]})
        if node.is_variable and node.name in known
        else node
        for node in document.nodes
    )


def call_block(block: Any, names: list[Any]) -> tuple[Document, Any]:
    """A block's graph on variables of these (maybe nested) names, and its outputs' nesting."""
    mx, kind = import_mxnet(), type(block).__name__
    if not isinstance(block, mx.gluon.HybridBlock):
        raise ModelError(f"{kind} is not a HybridBlock, so it has no graph. Derive it from one.")

    def variables(part: Any) -> Any:
        if isinstance(part, str):
            return mx.sym.var(part).as_np_ndarray() if mx.is_np_array() else mx.sym.var(part)
        return part and [*map(variables, part)]

    try:
        outputs, nesting = mx.gluon.block._flatten(block(*variables(names)), "output")
        symbol = mx.sym.Group([each.as_nd_ndarray() for each in outputs if each is not None])
    except Exception as error:
        raise ModelError(
            f"{kind} cannot be hybridized with the inputs {', '.join(flatten(names))}: "
            f"{type(error).__name__}: {error_text(error)}."
        ) from error
    return Document.of(symbol), nesting


def flatten(nested: Any) -> list[Any]:
    if isinstance(nested, list | tuple):
        return [leaf for each in nested for leaf in flatten(each)]
    return [] if nested is None else [nested]


def _is_array(value: Any) -> bool:
    return hasattr(value, "dtype") and not np.isscalar(value)


def _variable_names(document: Document) -> set[str]:
    return {document.nodes[position].name for position in document.variables}


def _named_inputs(inputs: Any) -> dict[str, Any]:
    """Shapes or arrays by name, from a dictionary, an iterator's `provide_data` or one shape."""
    if inputs is None or isinstance(inputs, Mapping):
        return dict(inputs or {})
    if isinstance(inputs, list | tuple) and not all(map(np.isscalar, inputs)):
        if all(isinstance(each, tuple) and each and isinstance(each[0], str) for each in inputs):
            return {each[0]: each[1] for each in inputs}
        if len(inputs) > 1:
            raise ShapeError('Give several inputs by name: {"data": (32, 100), "mask": (32,)}.')
        [inputs] = inputs
    return {UNNAMED: inputs}


def _custom_operators() -> dict[str, type]:
    """Registered Custom operators. MXNet holds their classes only inside its C callbacks."""
    if "mxnet" not in sys.modules:
        return {}
    found = {}
    for callback in list(import_mxnet().operator._registry.ref_holder.values()):
        for held in gc.get_referents(*(getattr(callback, "_objects", None) or {}).values()):
            if inspect.isfunction(held):
                captured = inspect.getclosurevars(held).nonlocals
                found[captured["reg_name"]] = captured["prop_cls"]
    return found
