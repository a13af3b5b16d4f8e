"""All that MXNet needs to bind one step of a workload. This is built in the child process."""

from dataclasses import dataclass, replace
from typing import Any

from memviz.core.plan import Plan
from memviz.frameworks.mxnet.document import Document
from memviz.frameworks.mxnet.dtypes import cast, own_dtypes
from memviz.frameworks.mxnet.inputs import (
    SymbolInputs,
    complete_shapes,
    find_batch,
    given_shapes,
    is_label,
)
from memviz.frameworks.mxnet.library import import_mxnet, is_instance
from memviz.frameworks.mxnet.loading import load, with_loss
from memviz.frameworks.mxnet.marks import Outline
from memviz.frameworks.mxnet.network import Network, alias
from memviz.frameworks.mxnet.portable import LABEL, UNNAMED, PortableSymbol
from memviz.support.errors import ModelError
from memviz.support.patterns import select
from memviz.support.units import Shape


@dataclass(frozen=True)
class SymbolStep:
    outline: Outline
    """Of the model alone. Its nodes come first in the network, then those of the loss."""
    network: Network
    inputs: SymbolInputs
    fed: frozenset[int]
    """The variables that hold data, labels or initial states."""
    trained: frozenset[int]
    precision: str
    dtypes: dict[int, str]

    @classmethod
    def of(cls, source: PortableSymbol) -> "SymbolStep":
        settings, symbol = source.settings, load(source)
        model = Document.of(symbol)
        if all(node.is_variable for node in model.nodes):
            raise ModelError("The model has no operators.")
        network, named = Network(model), source.shapes
        if settings.loss is not None and settings.training:
            named = named | _label_shape(network, named, settings.loss)
            both = Document.of(import_mxnet().sym.Group([symbol, with_loss(symbol, settings.loss)]))
            network = Network(replace(both, heads=both.heads[len(model.heads) :]))
        elif settings.loss is not None:
            named = {name: shape for name, shape in named.items() if name != LABEL}

        inputs = find_batch(network, given_shapes(network, named), settings.batch_axis)
        inputs = inputs.at(settings.batch or inputs.batch)
        names = {position: network.nodes[position].name for position in network.arguments}
        labels = {position for position, name in names.items() if is_label(name)}
        fed = frozenset({*inputs.shapes, *inputs.inferred, *labels})
        stated = {at: source.dtypes[name] for at, name in names.items() if name in source.dtypes}
        if UNNAMED in source.dtypes:
            stated[min(inputs.shapes)] = source.dtypes[UNNAMED]

        precision, dtypes = own_dtypes(network, sorted(fed), stated)
        if settings.dtype is not None:
            precision = settings.dtype
            network, dtypes = cast(network, sorted(fed), dtypes, precision)
        trained = _trained(network, fed, source) if settings.training else frozenset()
        return cls(
            outline=Outline.of(model),
            network=network,
            inputs=inputs,
            fed=fed,
            trained=trained,
            precision=precision,
            dtypes=dtypes,
        )

    def under(self, plan: Plan) -> "SymbolStep":
        float64 = self.precision == "float64"
        document = self.outline.marked(self.network.document, plan, float64=float64)
        return replace(self, network=self.network.with_document(document))

    def variable_shapes(self, batch: int) -> dict[int, Shape]:
        shapes = complete_shapes(self.network, self.inputs.at(batch).shapes)
        return {at: shapes[at, 0] for at in self.network.arguments + self.network.statistics}

    def bind(
        self, context: Any, arrays: dict[int, Any], gradients: dict[int, Any], shared: Any = None
    ) -> Any:
        """An executor over these arrays, with the pool of the executor `shared` if there is one."""
        network = self.network
        return network.symbol.bind(
            context,
            args=[arrays[position] for position in network.arguments],
            args_grad={alias(position): array for position, array in gradients.items()},
            grad_req=["write" if at in gradients else "null" for at in network.arguments],
            aux_states=[arrays[position] for position in network.statistics],
            shared_exec=shared,
        )


def _trained(network: Network, fed: frozenset[int], source: PortableSymbol) -> frozenset[int]:
    weights = [position for position in network.arguments if position not in fed]
    readers = network.document.readers
    names = [[network.nodes[at].name, *(layer.name for layer, _ in readers[at])] for at in weights]
    frozen = set(select(names, source.settings.frozen, "weight or layer with weights"))
    return frozenset(
        position
        for rank, position in enumerate(weights)
        if rank not in frozen and network.nodes[position].name not in source.constants
    )


def _label_shape(model: Network, named: dict[str, Shape], loss: Any) -> dict[str, Shape]:
    """The label that one of Gluon's losses expects, where the user gave none."""
    if LABEL in named or not is_instance(loss, "gluon.loss.Loss"):
        return {}
    label = list(complete_shapes(model, given_shapes(model, named))[model.document.heads[0]])
    if getattr(loss, "_sparse_label", False):
        del label[loss._axis]
    return {LABEL: tuple(label)}
