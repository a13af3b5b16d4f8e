"""A workload made ready to travel to a child process, whatever form its model came in."""

import gc
import inspect
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from memviz.core.errors import MemvizError, ModelError, ShapeError
from memviz.core.units import Shape, parse_shape
from memviz.core.workload import Workload
from memviz.frameworks.mxnet.document import Document
from memviz.frameworks.mxnet.library import complaint, import_mxnet, is_instance

LABEL = "label"
UNNAMED = ""
"""Stands for the model's only input, where a shape was given without a name."""


@dataclass(frozen=True)
class Source:
    document: Document
    shapes: dict[str, Shape]
    dtypes: dict[str, str]
    """Of the inputs that were given as arrays."""
    constants: frozenset[str]
    """Weights that the model itself keeps from training."""
    custom_operators: dict[str, type]
    settings: Workload
    """The workload, less its model and inputs."""

    @classmethod
    def of(cls, workload: Workload) -> "Source":
        model = workload.model
        given = _named_inputs(workload.inputs)
        constants: frozenset[str] = frozenset()
        if is_instance(model, "gluon.Block"):
            given = {name or "data": value for name, value in given.items()}
            names = [name for name in given if name != LABEL or workload.loss is None]
            document = Document.of(block_symbol(model, names or input_names(model)))
            weights = model.collect_params().items()
            constants = frozenset(name for name, each in weights if each.grad_req == "null")
        else:
            document = model if isinstance(model, Document) else Document.of(model)
        if workload.until is not None:
            whole, document = document, document.until(workload.until)
            cut_off = _variable_names(whole) - _variable_names(document)
            given = {name: value for name, value in given.items() if name not in cut_off}
        used = {node.attrs.get("op_type") for node in document.every_node() if node.op == "Custom"}
        return cls(
            document,
            {
                name: parse_shape(getattr(v, "shape", v), name or "data")
                for name, v in given.items()
            },
            {name: np.dtype(v.dtype).name for name, v in given.items() if hasattr(v, "dtype")},
            constants,
            {name: prop for name, prop in _custom_operators().items() if name in used},
            replace(workload, model=None, inputs=None),
        )


def accepts(model: object) -> bool:
    return isinstance(model, Document) or any(
        is_instance(model, kind) for kind in ("symbol.Symbol", "gluon.Block")
    )


def input_names(block: Any) -> list[str]:
    """Names for a block's inputs, as Gluon's `export` gives them."""
    if is_instance(block, "gluon.SymbolBlock"):
        count = len(block._cached_graph[0])
    elif is_instance(block, "gluon.HybridBlock"):
        own = block._reg_params
        arguments = list(inspect.signature(block.hybrid_forward).parameters.values())[1:]
        count = sum(
            each.name not in own and each.default is each.empty and each.kind < each.VAR_POSITIONAL
            for each in arguments
        )
    else:
        count = 1
    return ["data"] if count <= 1 else [f"data{index}" for index in range(count)]


def block_symbol(block: Any, names: Sequence[str]) -> Any:
    """A Gluon block's outputs as one Symbol. The block stays as it is."""
    mx = import_mxnet()
    return mx.sym.Group([each.as_nd_ndarray() for each in flatten(call_block(block, names))])


def call_block(block: Any, names: Sequence[str]) -> Any:
    mx = import_mxnet()
    kind = type(block).__name__
    if not isinstance(block, mx.gluon.HybridBlock):
        raise ModelError(f"{kind} is not a HybridBlock, so it has no graph. Derive it from one.")
    variables = [mx.sym.var(name) for name in names]
    try:
        return block(*(each.as_np_ndarray() if mx.is_np_array() else each for each in variables))
    except MemvizError:
        raise
    except Exception as error:
        raise ModelError(
            f"{kind} cannot be hybridized with the inputs {', '.join(names)}: "
            f"{type(error).__name__}: {complaint(error)}."
        ) from error


def flatten(nested: Any) -> list[Any]:
    if isinstance(nested, list | tuple):
        return [leaf for each in nested for leaf in flatten(each)]
    return [] if nested is None else [nested]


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
