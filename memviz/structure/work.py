"""The seconds of each operator's kernel, from its FLOPs and the bytes that it moves."""

import math
import re
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memviz.core.graph import Graph
from memviz.core.rates import ARITHMETIC, Work
from memviz.core.step import remembered
from memviz.core.topology import NOBODY, Integers, Mask, Role, Topology
from memviz.support.units import ITEM_BYTES

Seconds = NDArray[np.float64]

_FORWARD = "^(?!.*(backward|grad)).*"
_WORK = {
    Work.ATTENTION: "attention",
    Work.CONVOLUTION: "conv",
    Work.PRODUCT: "mm$|mv$|gemm|matmul|dot|fullyconnected|rnn|lstm|linear_cross",
    Work.BATCH_NORM: f"{_FORWARD}batch_?norm",
    Work.NORM: "norm|lrn",
    Work.POOL: f"{_FORWARD}(pool|upsampl|grid_sampl)",
    Work.DRAW: "bernoulli|dropout$|rand|uniform",
    Work.FUNCTION: "softmax|gelu|silu|elu$(?<!relu)|mish|^(tanh|sigmoid|exp|log|erf|sin|cos)$",
}
"""By the kind of operator, in any framework. The first that matches holds, and else `COPY`."""
_MOVES_NOTHING = re.compile("empty|reshape|flatten|expand|identity|blockgrad", re.IGNORECASE)
_LOOKS_UP = re.compile("embedding|index|gather|take|slice|nll_loss_forward", re.IGNORECASE)
_REDUCES = 4
"""An operand is taken for a part of a larger tensor, unless it is so many times the result."""
_MOST_GRADIENTS = 2.5
"""Times the forward FLOPs. Attention makes three gradients, and they share some work."""
_SETTING_UP = 12
"""Each call of a convolution on the CPU, in the time of one small operator."""
_TILE_ON_A_GPU, _TILE_ON_A_CPU = 128, 512
"""A causal attention skips only whole tiles of its scores."""


@cache
def work_of(kind: str) -> Work:
    return next((work for work, each in _WORK.items() if re.search(each, kind.lower())), Work.COPY)


class _Operands(NamedTuple):
    """What is the same at every size."""

    works: Integers
    """Positions in `Work`."""
    owners: Integers
    """Whose FLOPs each operator has. A forward one is its own owner."""
    is_arithmetic: Mask
    is_causal: Mask
    reads: Integers
    writes: Integers
    """Rows of operator and tensor."""
    looks_up: Mask


@remembered
def _operands(topology: Topology) -> _Operands:
    operators, count = topology.operators, topology.forward_count
    moving = [(at, e) for at, e in enumerate(operators) if not _MOVES_NOTHING.search(e.kind)]
    positions = {work: at for at, work in enumerate(Work)}
    owners = [at if at < count else each.gradient_of for at, each in enumerate(operators)]

    def rows(pairs: list[tuple[int, int]]) -> Integers:
        return np.array(pairs, dtype=np.int64).reshape(-1, 2).T

    works = np.array([positions[work_of(each.kind)] for each in operators])
    return _Operands(
        works,
        np.array(owners).clip(min=0),
        (works < len(ARITHMETIC)) & (np.array(owners) != NOBODY),
        np.array([operators[owner].is_causal for owner in owners]),
        rows([(at, tensor) for at, each in moving for tensor in each.reads]),
        rows([(at, tensor) for at, each in moving for tensor in each.outputs]),
        np.array([bool(_LOOKS_UP.search(each.kind)) for each in operators]),
    )


def _flops(graph: Graph, operands: _Operands) -> Seconds:
    """Backward, a product runs once for each gradient that is not a bias's."""
    writers, written = operands.writes
    is_matrix = np.array([len(each.shape) > 1 for each in graph.types])
    gradients = np.bincount(
        writers, is_matrix[graph.topology.tensor_types[written]], len(operands.works)
    ).clip(1, _MOST_GRADIENTS)
    gradients[: graph.topology.forward_count] = 1
    flops = graph.flops[operands.owners] * gradients
    flops[graph.topology.repeated] = graph.repeated_flops
    tile = _TILE_ON_A_GPU if graph.rates.launch else _TILE_ON_A_CPU
    flops[operands.is_causal] *= min((1 + tile / (graph.length or math.inf)) / 2, 1)
    return np.asarray(flops * operands.is_arithmetic)


def _bytes_moved(graph: Graph, operands: _Operands) -> Seconds:
    (readers, read), (writers, written), count = (
        operands.reads,
        operands.writes,
        len(operands.works),
    )
    made = np.bincount(writers, graph.nbytes[written], count)
    sizes, results = graph.nbytes[read], made[readers]
    is_part = operands.looks_up[readers] | (
        (sizes < _REDUCES * results) & (operands.works[readers] == list(Work).index(Work.COPY))
    )
    sizes = np.where(is_part, np.minimum(sizes, results), sizes)
    return np.asarray(made + np.bincount(readers, sizes, count))


@remembered
def kernel_seconds(graph: Graph) -> Seconds:
    """For every operator, backward ones too."""
    operands, rates, works = _operands(graph.topology), graph.rates, list(Work)
    writers, written = operands.writes
    is_narrow = np.zeros(len(operands.works), dtype=np.int64)
    of_types = np.array([ITEM_BYTES[each.dtype] < 4 for each in graph.types])
    is_narrow[writers[of_types[graph.topology.tensor_types[written]]]] = 1
    arithmetic = np.array([[rates.of(e, is_narrow=n) for e in works] for n in (False, True)])
    by_bytes = dict.fromkeys(ARITHMETIC, Work.COPY) | {Work.CONVOLUTION: Work.LAYOUT}
    moving = np.array([rates.of(by_bytes.get(each, each)) for each in works])
    seconds = _flops(graph, operands) / arithmetic[is_narrow, operands.works]
    seconds += _bytes_moved(graph, operands) / moving[operands.works]
    is_convolution = operands.works == works.index(Work.CONVOLUTION)
    return np.asarray(seconds + (rates.launch or _SETTING_UP * rates.python * is_convolution))


@remembered
def weights_read(graph: Graph) -> tuple[Seconds, Seconds]:
    """For each forward operator: how many weights it reads, and their bytes."""
    count, (readers, read) = graph.topology.forward_count, _operands(graph.topology).reads
    is_weight = np.zeros(len(graph.tensors), dtype=np.bool_)
    is_weight[graph.topology.by_role[Role.PARAMETER]] = True
    own = is_weight[read] & (readers < count)
    return (
        np.bincount(readers[own], minlength=count).astype(np.float64),
        np.bincount(readers[own], graph.nbytes[read[own]], count).astype(np.float64),
    )
