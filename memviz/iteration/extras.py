"""What an iteration holds beside its step: the model, libraries' workspaces, the optimizer's."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np

from memviz.core.graph import Graph
from memviz.core.kinds import PRODUCTS
from memviz.core.sharding import FSDP
from memviz.core.step import remembered
from memviz.core.timeline import Coded, Timeline, Use
from memviz.core.topology import NOBODY, Role, Tensor, Topology
from memviz.core.versions import ONE_CUBLAS_WORKSPACE, release_of
from memviz.support.units import MIB

_RESIDENT = {
    Role.PARAMETER: Use.WEIGHT,
    Role.STATISTIC: Use.WEIGHT,
    Role.PARAMETER_GRADIENT: Use.WEIGHT_GRADIENT,
    Role.INPUT: Use.INPUT,
}
_STAYS, HELD, _UPDATE = REASONS = (
    "stays between iterations",
    "the loop holds it until its step ends",
    "needed for the update",
)
_OF_AN_RNN = re.compile(r"(.*?)(weight|bias)_[ih][hr]_l\d+(_reverse)?")
WORKSPACE_SIZES = _CUBLAS_BYTES, _LARGE_CUBLAS_BYTES, _CUBLAS_LT_BYTES = 8_519_680, 32 * MIB, MIB
_WITH_LARGE_CUBLAS = (9, 10, 12)
"""Major compute capabilities: Hopper and Blackwell."""


class Extra(NamedTuple):
    """A buffer that is no part of the step. Steps count from the start of loading."""

    name: str
    nbytes: int
    start: int
    end: int
    role: Use
    reason: str = _STAYS
    type: int = NOBODY


class Clock(NamedTuple):
    """The steps at which each run, each update and the evaluation begin."""

    first: int
    first_update: int
    second: int
    second_update: int
    evaluation: int
    end: int


def loading(graph: Graph, *, flattens_rnns: bool) -> list[Extra]:
    """What stays has no end yet. On a card an RNN moves its weights into one buffer, for cuDNN."""
    elsewhere = [Role.PARAMETER_GRADIENT] * (graph.sharding == FSDP)  # in its micro-steps
    elsewhere += [Role.INPUT] * graph.setup.slices_inputs
    sizes, tensors = graph.storage.nbytes, []
    for at, tensor in _resident(graph.topology):
        is_a_view = graph.setup.labels_are_inputs and tensor.name == "label"
        if tensor.role not in elsewhere and not is_a_view:
            own = int(sizes[at])
            kind = tensor.type if own == graph.types[tensor.type].nbytes else NOBODY
            tensors.append(Extra(tensor.name, own, 0, 0, _RESIDENT[tensor.role], _STAYS, kind))
    if graph.storage.bucket_bytes:
        tensors.append(
            Extra("DDP's buckets", graph.storage.bucket_bytes, 0, 0, Use.WEIGHT_GRADIENT)
        )

    if not (flattens_rnns and _has_an_rnn(graph.topology)):
        return tensors

    def rnn_of(each: Extra) -> str | None:
        return match[1] if (match := _OF_AN_RNN.fullmatch(each.name)) else None

    loaded, step = list[Extra](), 0
    for rnn, run in groupby(tensors, rnn_of):
        group = [each._replace(start=step, end=0 if rnn is None else step + 1) for each in run]
        loaded += group
        if rnn is not None:
            nbytes = sum(each.nbytes for each in group)
            loaded.append(Extra(f"{rnn}flat weights", nbytes, step, 0, Use.WEIGHT))
            step += 1
    return loaded


@remembered
def _resident(topology: Topology) -> list[tuple[int, Tensor]]:
    return [(at, each) for at, each in enumerate(topology.tensors) if each.role in _RESIDENT]


@remembered
def _has_an_rnn(topology: Topology) -> bool:
    return any(_OF_AN_RNN.fullmatch(each.name) for _, each in _resident(topology))


@remembered
def _kinds(topology: Topology) -> Coded[str]:
    return Coded.of(each.kind for each in topology.operators)


def workspaces(graph: Graph, step: Timeline, clock: Clock) -> Iterator[Extra]:
    """cuBLAS takes one for each thread at its first product. Backward has a thread of its own."""
    if graph.device != "cuda":
        return
    is_large = (
        graph.setup.capability is not None and graph.setup.capability[0] in _WITH_LARGE_CUBLAS
    )
    libraries = [
        ("cuBLAS", PRODUCTS | {"gemm_4bit"}, _LARGE_CUBLAS_BYTES if is_large else _CUBLAS_BYTES)
    ]
    if release_of(graph.setup.version) < ONE_CUBLAS_WORKSPACE:
        libraries.append(("cuBLASLt", frozenset({"addmm"}), _CUBLAS_LT_BYTES))
    kinds, phases = _kinds(graph.topology), step.steps.phases
    for code, phase in enumerate(phases.values):
        for library, users, nbytes in libraries:
            uses_it = np.flatnonzero(np.array([e in users for e in kinds.values])[kinds.codes])
            is_user = np.isin(step.steps.names.codes, uses_it) & (phases.codes == code)
            for at in np.flatnonzero(is_user)[:1].tolist():
                name = f"{library} workspace of the {phase} thread"
                yield Extra(name, nbytes, clock.first + at, clock.end, Use.WORKSPACE)


def forward_steps(step: Timeline) -> int:
    codes = step.steps.phases.codes
    return int(np.count_nonzero(codes == codes[0]))


def _model_steps(graph: Graph, step: Timeline) -> int:
    """Those of the forward pass, up to the model's last output."""
    writers = [graph.topology.producers[each] for each in graph.topology.outputs or ()]
    forward = step.steps.names.codes[: forward_steps(step)]
    return int(max(np.flatnonzero(np.isin(forward, writers)) + 1, default=len(forward)))


def of_the_script(graph: Graph, step: Timeline, clock: Clock) -> Iterator[Extra]:
    """What grows with the batch is left by the last iteration, as is all that ends with forward."""
    for each in graph.setup.held:
        start = clock.second if each.tokens or each.ends_with_forward else 0
        steps = _model_steps(graph, step) if each.ends_before_loss else forward_steps(step)
        end = clock.second + steps if each.ends_with_forward else clock.end
        if nbytes := each.bytes_at(graph.batch, graph.length):
            yield Extra(each.name, nbytes, start, end, Use.OTHER, HELD)


def of_a_planned_block(graph: Graph, step: Timeline, clock: Clock) -> Iterator[Extra]:
    """It hands its inputs to an executor, and that one's results to autograd, in copies."""
    if not (graph.is_block and step.steps.again.any()):
        return
    topology, count = graph.topology, graph.topology.forward_count
    read = {tensor for operator in topology.forward for tensor in operator.inputs}
    inputs = [each for each in topology.by_role[Role.INPUT] if each in read]
    outputs = [each for each in topology.results if topology.producers[each] < count]
    gradients = topology.by_role[Role.PARAMETER_GRADIENT].tolist()
    of_convolutions = [each for each in gradients if len(graph.type_of(each).shape) > 2]
    parts = {  # as MXNet's profiler counts them. MKL-DNN's layout doubles a gradient's
        "inputs": 2 * int(graph.nbytes[inputs].sum()),
        "outputs": 5 * int(graph.nbytes[outputs].sum()),  # two are the last loss's
        "gradients": 2 * int(graph.nbytes[gradients + of_convolutions].sum()),
    }
    for part, nbytes in parts.items():
        yield Extra(f"the planned block's copies of {part}", nbytes, 0, clock.end, Use.WORKSPACE)


def of_updates(graph: Graph, clock: Clock) -> Iterator[Extra]:
    updates = graph.storage.updates
    later = clock.second_update - updates.first_steps
    for each in updates.allocations if graph.training else ():
        start = each.start + (clock.first_update if each.start < updates.first_steps else later)
        end = each.end + (clock.first_update if each.end <= updates.first_steps else later)
        end = end if each.end <= len(updates.steps) else clock.end
        role, reason = (
            (Use.OPTIMIZER_STATE, _STAYS) if updates.is_state(each) else (Use.WORKSPACE, _UPDATE)
        )
        yield Extra(each.name, each.nbytes, start, end, role, reason)
