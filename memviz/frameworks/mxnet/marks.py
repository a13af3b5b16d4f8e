"""Plans as MXNet knows them: a `__force_mirroring__` attribute on each recomputed node."""

import math
import re
from dataclasses import dataclass

from memviz.core.plan import Fingerprint, Plan, operator_keys, unsafe_to_recompute
from memviz.frameworks.conventions import DRAWS_RANDOM_NUMBERS
from memviz.frameworks.mxnet.document import Document, Node

RECOMPUTE = "__force_mirroring__"
STAGE_MARK = "__mirror_stage__"
_OWN_MOMENTUM = "__own_momentum__"

_RANDOM = re.compile(
    r"_random_(?!pdf)|_sample_|_shuffle|_image_random|_contrib_dgl_csr_neighbor|Dropout|_npi_("
    r"bernoulli|choice|exponential|gamma|gumbel|logistic|multinomial|normal|pareto|powerd|rayleigh"
    r"|uniform|weibull)"
)
_PINNED = {
    "Custom": "runs Python code that may have effects",
    "RNN": "holds state between forward and backward",
    "_contrib_SyncBatchNorm": "waits for the other devices",
}


def why_pinned(node: Node) -> str:
    if _RANDOM.match(node.op) or (node.op == "LeakyReLU" and node.attrs.get("act_type") == "rrelu"):
        return DRAWS_RANDOM_NUMBERS
    if node.subgraphs:
        return "runs a subgraph that holds state"
    if node.op.endswith("_update"):
        return "changes its inputs"
    return _PINNED.get(node.op, "")


@dataclass(frozen=True)
class Outline:
    """The keys and the fingerprint of a model. Both follow from its JSON alone."""

    document: Document
    keys: dict[int, str]
    fingerprint: Fingerprint

    @classmethod
    def of(cls, document: Document) -> "Outline":
        """The engine merges equal nodes only if their marks agree, so equal nodes share a key."""
        first_equal: dict[int, int] = {}
        seen: dict[object, int] = {}
        for position, node in enumerate(document.nodes):
            inputs = tuple((first_equal[source], index) for source, index in node.inputs)
            attrs = frozenset(item for item in node.attrs.items() if item[0] != RECOMPUTE)
            mergeable = inputs and not why_pinned(node)
            identity = (node.op, attrs, inputs) if mergeable else position
            first_equal[position] = seen.setdefault(identity, position)

        operators = {at: node for at, node in enumerate(document.nodes) if not node.is_variable}
        own_keys = operator_keys((node.name, node.op) for node in operators.values())
        rank = {position: count for count, position in enumerate(operators)}
        wiring = [
            (node.op, [rank[source] for source, _ in node.inputs if source in rank])
            for node in operators.values()
        ]
        keys = {position: own_keys[rank[first_equal[position]]] for position in operators}
        return cls(document, keys, Fingerprint.of(wiring))

    @property
    def own_plan(self) -> frozenset[str]:
        nodes = self.document.nodes
        return frozenset(
            key
            for position, key in self.keys.items()
            # Of all that must not run twice, the engine itself refuses only Dropout.
            if nodes[position].flag(RECOMPUTE) and nodes[position].op != "Dropout"
        )

    def marked(self, document: Document, plan: Plan, *, cuda: bool) -> Document:
        """A document that begins with the model's nodes, carrying this plan and no other."""
        plan.check(self.fingerprint, self.keys.values())
        own_plan, nodes = self.own_plan, []
        for position, node in enumerate(document.nodes):
            key = self.keys.get(position)
            recomputed = key in plan.recomputed
            if recomputed and key not in own_plan and (reason := why_pinned(node)):
                raise unsafe_to_recompute(node.name, reason)
            node = _with_momentum(node, updated_twice=recomputed and cuda)
            nodes.append(node.with_attrs({RECOMPUTE: "True" if recomputed else None}))
        return document.with_nodes(nodes)


def _with_momentum(node: Node, *, updated_twice: bool) -> Node:
    """On a GPU, BatchNorm updates its statistics in the forward pass, and so again in its twin.

    Two updates with the root of the momentum equal one with the momentum itself.
    """
    if node.op != "BatchNorm" or not (updated_twice or _OWN_MOMENTUM in node.attrs):
        return node
    own = node.attrs.get(_OWN_MOMENTUM) or node.attrs.get("momentum", "0.9")
    if updated_twice:
        return node.with_attrs({"momentum": repr(math.sqrt(float(own))), _OWN_MOMENTUM: own})
    return node.with_attrs({"momentum": own, _OWN_MOMENTUM: None})
