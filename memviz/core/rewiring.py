"""What a loop makes of a topology. Each result is remembered, since every size shares it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from memviz.core import sharding as shards
from memviz.core.step import remembered
from memviz.core.topology import Integers, Role, Tensor, Topology

T = TypeVar("T")


@remembered
def holding_outputs(topology: Topology) -> Topology:
    made = (each for each in topology.outputs or () if topology.transient[each])
    return replace(topology, results=tuple(sorted({*topology.results, *made})), outputs=())


@remembered
def accumulating(topology: Topology) -> Topology:
    """Each gradient is added to one that was there before, and so does not last."""
    topology = shards.with_gradients_released(topology, None)
    weights = (topology.tensors[at] for at in topology.trained)
    sums = (Tensor(f"{each.name}.grad", Role.PARAMETER_GRADIENT, each.type) for each in weights)
    results = tuple(sorted(set(topology.results).difference(topology.gradients)))
    return replace(topology, tensors=(*topology.tensors, *sums), results=results)


@remembered
def _by_blocks(_: Topology) -> dict[object, Any]:
    return {}


def for_blocks(work: Callable[[Topology, Any], T], topology: Topology, blocks: object) -> T:
    """Remembered with the topology, in a form that can be pickled with it."""
    if (key := (work.__name__, blocks)) not in (known := _by_blocks(topology)):
        known[key] = work(topology, blocks)
    result: T = known[key]
    return result


@remembered
def copy_terms(topology: Topology) -> Integers:
    """Rows of operator, tensor and sign: outputs count for recomputing, and copies against."""
    terms = [
        (position, tensor, -1 if tensor in operator.copies else 1)
        for position, operator in enumerate(topology.forward)
        if operator.copies
        for tensor in operator.outputs + operator.copies
    ]
    return np.array(terms, dtype=np.int64).reshape(-1, 3).T
