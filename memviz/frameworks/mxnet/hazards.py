"""What goes wrong when an operator of MXNet 1.9.1 runs twice, from its CPU and GPU kernels.

A backward operator waits for the second run of its forward one, even if it reads none of it. An
output that nothing reads is requested as `kNullOp`, and some kernels take that badly. All here
follows from the symbol's JSON, so a graph and `apply` always agree. The tests hold it against the
engine's gradients and listings.
"""

import re
from collections import Counter
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from memviz.frameworks.messages import DRAWS_RANDOM_NUMBERS
from memviz.frameworks.mxnet.document import Document, Entry, Node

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

_SKIP_STATISTICS = {"LayerNorm", "GroupNorm"}
_INSIST_ON_A_READER = re.compile(
    r"BatchNorm_v1|BilinearSampler|Convolution_v1|Crop|CuDNNBatchNorm|Embedding|GridGenerator|diag"
    r"|amp_cast|hard_sigmoid|pick|_image_to_tensor|_np_(diag.*|moveaxis)|_npi_(bincount|diag_.*|pad)"
    r"|_contrib_(.*DeformableConvolution|SparseEmbedding|boolean_mask|intgemm_.*)"
)
_CONVOLUTIONS = {"Convolution", "Deconvolution"}
"""These insist too, in the kernels that serve where MKL-DNN and cuDNN do not."""
_NEED_EVERY_OUTPUT = re.compile(
    r"CTCLoss|moments|topk|_histogram|_contrib_(hawkesll|.*Proposal)"
    r"|_npi_(average|boolean_mask_assign.*|eigh?|norm|std|unique|var)"
)
_KEEP_LAYOUT = {"BatchNorm", "Concat", "add_n", "elemwise_add", "_copy"}
"""Of those whose backward pass leaves their output free to be overwritten."""

_ADD_POSITIONS = re.compile(
    r"Reshape|reshape_like|_np.?_reshape|Deconvolution|UpSampling|(_np.?_)?(broadcast_(to|like|axis)"
    r"|tile|repeat|stack)|_contrib_BilinearResize2D"
)
"""These may make an image or a sequence of one vector for each sample."""

_HAND_GRADIENTS_ON = {"add_n", "elemwise_add", "_contrib_round_ste", "_contrib_sign_ste"}
"""Their backward pass does not wait for their second run."""
_LONGEST_HANDING_ON = 3
_WITHOUT_GRADIENT = re.compile(
    r"BlockGrad|(_npi_)?(arg(max|min|sort).*|a?round|ceil|fix|floor|rint|trunc)|one_hot|topk"
    r"|(shape|size)_array|.*(equal|greater|less|logical_|bitwise_|quantize|ravel_|_sg_).*"
    r"|.*(arange|full|ones|zeros)_like|_np_(all|any|atleast_.d)|_npx_(constraint_check|nonzero)"
    r"|_contrib_(box_..code|index_array|intgemm_.*)|_npi_(bincount|boolean_mask_assign.*|diag_.*"
    r"|eig.*|is.*|lcm.*|percentile|pinv.*|std|unique|var|where_scalar2)"
)
_INPUT_WITHOUT_GRADIENT = {
    **dict.fromkeys(["where", "_npi_where", "_npi_where_lscalar", "_npi_where_rscalar"], 0),
    **dict.fromkeys(["broadcast_like", "gather_nd", "pick", "reshape_like", "scatter_nd"], 1),
    **dict.fromkeys(["_identity_with_attr_like_rhs", "_sparse_retain", "softmax"], 1),
}


class Caveat(NamedTuple):
    reason: str
    """Worded to follow "it"."""
    companions: tuple[tuple[str, ...], ...] = ()
    """Groups of keys. One that is recomputed whole makes it safe."""


def draws(node: Node) -> bool:
    """Whether it uses up random numbers."""
    if node.op == "RNN":
        return float(node.attrs.get("p", 0)) > 0
    is_rrelu = node.op == "LeakyReLU" and node.attrs.get("act_type") == "rrelu"
    return is_rrelu or bool(_RANDOM.match(node.op))


def why_pinned(node: Node) -> str:
    if draws(node):
        return DRAWS_RANDOM_NUMBERS
    if node.subgraphs:
        return "runs a subgraph that holds state"
    if node.op.endswith("_update"):
        return "changes its inputs"
    return _PINNED.get(node.op, "")


def uses_cudnn_statistics(node: Node) -> bool:
    """Whether, on a GPU, it is cuDNN's BatchNorm."""
    return node.op == "BatchNorm" and not (node.flag("use_global_stats") or node.flag("cudnn_off"))


def passes_gradient(node: Node, slot: int) -> bool:
    """Whether that input's gradient is an operator's result, rather than known to be zero."""
    if _WITHOUT_GRADIENT.fullmatch(node.op) or (_RANDOM.match(node.op) and node.op != "Dropout"):
        return False
    return _INPUT_WITHOUT_GRADIENT.get(node.op) != slot


def waits_for_second_run(node: Node) -> bool:
    return node.op not in _HAND_GRADIENTS_ON and not why_pinned(node)


class Hazards:
    """Of one model, whose operators have these keys by position."""

    def __init__(self, document: Document, keys: Mapping[int, str]) -> None:
        self._document, self._nodes, self._keys = document, document.nodes, keys
        self._equals = Counter(keys.values())
        self._heads = {position for position, _ in document.heads}
        self._reach = [0] * len(self._nodes)
        """For each node, a bit for each of the model's outputs that sends it a gradient."""
        self._senders: list[list[int]] = [[] for _ in self._nodes]
        """For each node, the readers that send a gradient to its first output."""
        for bit, (position, _) in enumerate(document.heads):
            self._reach[position] |= 1 << bit
        for position, node in reversed(list(enumerate(self._nodes))):
            for slot, (source, index) in enumerate(node.inputs if self._reach[position] else ()):
                if passes_gradient(node, slot):
                    self._reach[source] |= self._reach[position]
                    self._senders[source] += [position] * (index == 0)

    def caveats(self, *, float64: bool) -> dict[str, Caveat]:
        float64 = float64 or any(map(_mentions_float64, self._nodes))
        found = ((key, self._caveat(position, float64)) for position, key in self._keys.items())
        return {key: caveat for key, caveat in found if caveat}

    def _readers(self, position: int) -> tuple[tuple[str, ...], ...]:
        """Groups of keys. If one is recomputed whole, the node's second run surely has a reader.

        That holds whichever weights are frozen, and whichever of the model's outputs are used.
        """
        if self._equals[self._keys[position]] > 1:
            return ()
        groups = self._reader_groups(position, _LONGEST_HANDING_ON)
        return tuple(tuple(self._keys[each] for each in group) for group in groups)

    def _reader_groups(self, position: int, depth: int) -> list[tuple[int, ...]]:
        if position in self._heads:
            return []
        through: dict[int, list[tuple[int, ...]]] = {}
        for reader in reversed(self._senders[position]):
            through[reader] = [(reader,)] if waits_for_second_run(self._nodes[reader]) else []
            if depth and self._nodes[reader].op in _HAND_GRADIENTS_ON:
                through[reader] = [(reader, *g) for g in self._reader_groups(reader, depth - 1)]
        enough = (each for each in through if self._reach[each] == self._reach[position])
        if groups := [group for reader in enough for group in through[reader]]:
            return groups
        if through and all(through.values()):  # each serves some of the outputs
            return [tuple(each for groups in through.values() for each in groups[0])]
        return []

    def _caveat(self, position: int, float64: bool) -> Caveat | None:
        node = self._nodes[position]
        if why_pinned(node):
            return None
        if not node.inputs and _is_left_open(node):
            return Caveat("may take its shape from later layers, which a second run cannot")
        if _NEED_EVERY_OUTPUT.fullmatch(node.op) or node.flag("output_mean_var"):
            return Caveat("has several outputs, and may go wrong when one of them is not read")
        if self._reads_changing_statistics(node):
            return Caveat("reads moving statistics that another layer updates")
        if uses_cudnn_statistics(node) and len(self._document.readers[node.inputs[3][0]]) > 1:
            return Caveat("shares moving statistics, which a GPU would update in another order")
        if uses_cudnn_statistics(node) and position in self._vectors:
            return Caveat(
                "has one value for each sample and channel, so a GPU would give it a smaller "
                "moving variance (with cudnn_off=True it may be recomputed)"
            )
        if self._blocked_softmax_inputs.intersection(node.inputs):
            return Caveat("would make MKL-DNN's softmax crash, which must overwrite its input here")
        if node.op in _SKIP_STATISTICS:  # a reader is no help: `get_internals` may cut it off
            return Caveat("skips its statistics, in silence, if nothing reads its second run")
        if _INSIST_ON_A_READER.fullmatch(node.op) or (
            node.op in _CONVOLUTIONS and (float64 or node.flag("cudnn_off"))
        ):
            reason = "fails unless a recomputed layer reads its output"
            return Caveat(reason, self._readers(position))
        return None

    @cached_property
    def _blocked_softmax_inputs(self) -> set[Entry]:
        """What a softmax over the last axis may get in a convolution's own layout."""
        blocked: set[int] = set()
        for position, node in enumerate(self._nodes):
            inherits = node.op in _KEEP_LAYOUT and any(at in blocked for at, _ in node.inputs)
            if inherits or node.op in _CONVOLUTIONS:
                blocked.add(position)
        return {
            node.inputs[0]
            for node in self._nodes
            if node.op in ("softmax", "log_softmax")
            and node.attrs.get("axis") != "1"
            and node.inputs[0][0] in blocked
        }

    @cached_property
    def _vectors(self) -> set[int]:
        """Operators that give one vector for each sample, as inputs do without a convolution.

        Over N values, cuDNN's moving variance is larger than MXNet's own by N/(N-1). That is
        nothing over a batch of images, but 3% over 32 vectors.
        """
        has_images = any(node.op in _CONVOLUTIONS for node in self._nodes)
        vectors: set[int] = set()
        for position, node in enumerate(self._nodes):
            sources = [at for at, _ in node.inputs if not self._nodes[at].is_variable]
            inherits = vectors.issuperset(sources) if sources else not has_images
            if _flattens(node) or (inherits and not _ADD_POSITIONS.fullmatch(node.op)):
                vectors.add(position)
        return vectors

    def _reads_changing_statistics(self, node: Node) -> bool:
        return not _updates_statistics(node) and any(
            slot > 2 and _updates_statistics(reader)
            for source, _ in node.inputs
            if self._nodes[source].is_variable
            for reader, slot in self._document.readers[source]
        )


def _is_left_open(node: Node) -> bool:
    """For an operator without inputs, whether its attributes leave its shape or dtype unsaid."""
    if node.op in ("_arange", "_npi_arange"):
        return node.flag("infer_range")
    lengths = [int(each) for each in re.findall(r"-?\d{1,24}", node.attrs.get("shape", ""))]
    return min(lengths, default=0) < 1 or node.op == "_zeros_without_dtype"


def _flattens(node: Node) -> bool:
    is_dense = node.op == "FullyConnected" and ("flatten" not in node.attrs or node.flag("flatten"))
    return is_dense or node.op == "Flatten" or node.flag("global_pool")


def _updates_statistics(node: Node) -> bool:
    return "BatchNorm" in node.op and not node.flag("use_global_stats")


def _mentions_float64(node: Node) -> bool:
    return node.attrs.get("__dtype__") == "1" or node.attrs.get("dtype") == "float64"
