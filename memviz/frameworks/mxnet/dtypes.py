"""The dtypes of a network's variables: as the model states them, or cast to one precision."""

import itertools
from collections.abc import Collection, Mapping

from memviz.frameworks.mxnet.document import Node
from memviz.frameworks.mxnet.inputs import is_label
from memviz.frameworks.mxnet.network import Network
from memviz.support.errors import ModelError

_DTYPE = "__dtype__"
_FLOAT_CODES = {"0", "1", "2"}
_INDEX_SLOTS = {"Embedding": 0, "one_hot": 0, "take": 1, "pick": 1, "gather_nd": 1}


def own_dtypes(
    network: Network, inputs: Collection[int], stated: Mapping[int, str]
) -> tuple[str, dict[int, str]]:
    """The precision that the model's inputs have, and the dtype of every variable."""
    open_inputs = [at for at in inputs if _DTYPE not in network.nodes[at].attrs]
    failures = []
    for precision in ("float32", "float16", "float64"):  # weights may demand another than float32
        try:
            given = {**_data_dtypes(network, open_inputs, precision), **stated}
            dtypes = _completed(network, given)
        except ModelError as error:
            failures.append(error)
        else:
            floats = (dtypes[at] for at in inputs if dtypes[at].startswith("float"))
            return next(floats, precision), dtypes
    raise ModelError(f"The model's dtypes do not agree: {failures[0]}.")


def cast(
    network: Network, inputs: Collection[int], dtypes: Mapping[int, str], precision: str
) -> tuple[Network, dict[int, str]]:
    """The network with its floating-point inputs and weights in `precision`.

    Indices stay as they are, and BatchNorm chooses its own weights' dtype, as in Gluon's `cast`.
    """
    recast = network.document.with_nodes(_recast(node, precision) for node in network.nodes)
    untyped = network.with_document(recast)
    integers = {at: dtype for at, dtype in dtypes.items() if not dtype.startswith("float")}
    weights = {
        position: precision
        for position in network.arguments
        if position not in inputs and not _is_normalized_with(network, position)
    }
    data = _data_dtypes(network, inputs, precision)
    try:
        return untyped, _completed(untyped, {**weights, **data, **integers})
    except ModelError as error:
        try:  # the model's own Cast operators decide the weights' dtypes
            return untyped, _completed(untyped, {**data, **integers})
        except ModelError:
            raise ModelError(f"The model cannot be cast to {precision}: {error}.") from None


def _data_dtypes(network: Network, inputs: Collection[int], precision: str) -> dict[int, str]:
    def is_index(position: int) -> bool:
        readers = network.document.readers[position]
        return any(_INDEX_SLOTS.get(reader.op) == slot for reader, slot in readers)

    return {
        position: "float32" if is_index(position) else precision
        for position in inputs
        if not is_label(network.nodes[position].name) or len(inputs) == 1
    }


def _completed(network: Network, given: Mapping[int, str]) -> dict[int, str]:
    """Infer the other variables, assuming as few dtypes as it takes: the labels', then any."""
    variables = network.arguments + network.statistics
    unstated = [at for at in variables if _DTYPE not in network.nodes[at].attrs]
    labels = [at for at in unstated if is_label(network.nodes[at].name)]
    others = [at for at in unstated if not _is_normalized_with(network, at)]
    fallbacks = dict.fromkeys([*given.values(), "float32"])
    failures = []
    for assumed, fallback in itertools.product(([], labels, others), fallbacks):
        try:
            found = network.infer_dtypes({**dict.fromkeys(assumed, fallback), **given})[0]
        except ModelError as error:
            failures.append(error)
        else:
            if len(found) == len(variables):
                return found
    unsettled = ModelError("a variable's dtype does not follow from the others")
    raise next(iter(failures), unsettled)


def _is_normalized_with(network: Network, position: int) -> bool:
    return any(
        "BatchNorm" in reader.op and slot for reader, slot in network.document.readers[position]
    )


def _recast(node: Node, precision: str) -> Node:
    if node.is_variable and node.attrs.get(_DTYPE) in _FLOAT_CODES:
        return node.with_attrs({_DTYPE: None})
    if not node.is_variable and not node.inputs and node.attrs.get("dtype", "").startswith("float"):
        return node.with_attrs({"dtype": precision})  # zeros for an initial state, and the like
    return node
