"""The time of an iteration under a plan: its kernels, its Python, and what a GPU hides of that."""

import math
from typing import NamedTuple

import numpy as np

from memviz.core.graph import Graph
from memviz.core.optimizers import ADAMW_8_BIT, FUSED_ADAMW
from memviz.core.plan import Plan
from memviz.core.rates import Work
from memviz.core.setup import TORCH
from memviz.core.step import remembered
from memviz.core.topology import Integers, Mask
from memviz.structure.calls import calls_of
from memviz.structure.work import Seconds, kernel_seconds, weights_read

# What a plan adds on the host, in the time of one plain operator. `benchmarks.torch_hooks` has it.
_WATCHING = 4.5
"""Each forward operator, under `apply`."""
_RECIPE, _REPLAY = 4.0, 3.0
"""One that it recomputes, in each of the passes."""
_CHECKSUM = 7.0
"""Of a weight, in each of the passes."""
_CHECKPOINT, _STATE = 12.0, 40.0
"""Each call of one, in each of the passes; and what exported code adds to that."""
_SAVING, _POLICY, _SAMPLING = 0.7, 3.5, 2.5
"""Each operator in each of its runs; more if it is selective; and more in exported code."""

_COLD, _EVICTING_SECONDS = 0.9, 2e-4
"""Python takes so much longer on a CPU whose caches a kernel of that length has just filled."""

_UNFUSED_PASSES = 3
"""An optimizer that is not fused goes over its tensors about so many times."""


class _Times(NamedTuple):
    """In seconds."""

    kernels: Seconds
    host: float
    """For each operator, without a plan."""
    update: float
    checks: Seconds
    """For each forward operator: the device's time to sum its weights, in both passes."""
    weights: Seconds
    """How many those are."""


@remembered
def _times(graph: Graph) -> _Times:
    rates, count = graph.rates, graph.topology.forward_count
    kernels, update = kernel_seconds(graph), _update_seconds(graph)
    host = rates.python * (graph.framework == TORCH)
    if not rates.launch:
        host *= 1 + _COLD * float(np.mean(np.minimum(kernels / _EVICTING_SECONDS, 1)))
    if timing := graph.timing:  # it includes each operator's time on the host
        scale = graph.batch / timing.batch
        forward = np.maximum(scale * np.array(timing.forward) - host, 0)
        on_the_host = host * len(kernels) * (not rates.launch)
        rest = max(scale * timing.step - math.fsum(forward) - on_the_host, 0)
        scale = rest / (math.fsum(kernels[count:]) + update or 1)
        kernels, update = np.concatenate([forward, scale * kernels[count:]]), scale * update
    weights, nbytes = (each * bool(host) for each in weights_read(graph))
    checks = 2 * (nbytes / rates.of(Work.COPY) + 4 * weights * rates.launch)
    return _Times(kernels, host, update, checks, weights)


def _update_seconds(graph: Graph) -> float:
    """With accumulation an update is rare, and left out."""
    if graph.setup.accumulate or not graph.training:
        return 0
    trained = graph.storage.nbytes[list(graph.topology.trained)].sum()
    gradients, state = (
        int(trained) or graph.resident["gradients"],
        graph.resident["optimizer state"],
    )
    is_fused = graph.framework != TORCH or graph.setup.optimizer in (FUSED_ADAMW, ADAMW_8_BIT)
    passes = _UNFUSED_PASSES if state and not is_fused else 1
    return passes * (3 * gradients + 2 * state) / graph.rates.of(Work.COPY)


def _elapsed(graph: Graph, kernels: Seconds, host: Seconds) -> float:
    """A GPU's kernel starts once the host has launched it, and the one before it has ended."""
    if not graph.rates.launch:
        return math.fsum(kernels) + math.fsum(host) + _times(graph).update
    still_to_run = np.cumsum(kernels[::-1])[::-1]
    return float((np.cumsum(host + graph.rates.launch) + still_to_run).max()) + _times(graph).update


@remembered
def plain_seconds(graph: Graph) -> float:
    times = _times(graph)
    return _elapsed(graph, times.kernels, np.full(len(times.kernels), times.host))


@remembered
def costs(graph: Graph) -> Seconds:
    """What recomputing each forward operator adds, as a share of what all of them would.

    A GPU's Python counts as far as the host is what the step waits for.
    """
    times, count = _times(graph), graph.topology.forward_count
    python = times.host * (_RECIPE + _REPLAY + 2 * _CHECKSUM * times.weights)
    device = times.kernels[:count] + times.checks
    if graph.rates.launch:
        on_the_host = times.host * (len(times.kernels) + _WATCHING * count) + math.fsum(python) / 2
        python = python * min(on_the_host / math.fsum(times.kernels), 1) ** 2
    return np.asarray((device + python) / (math.fsum(device + python) or 1))


def applied_seconds(graph: Graph, operators: Integers, is_rerun: Mask) -> float:
    """Of a schedule: the operator of each step, and whether that is its second run."""
    times, count, again = _times(graph), graph.topology.forward_count, operators[is_rerun]
    if not len(again):
        return plain_seconds(graph)
    kernels, host = times.kernels[operators], np.ones(len(operators))
    host[:count] += _WATCHING
    host[again] += _RECIPE + _CHECKSUM * times.weights[again]
    host[is_rerun] = _REPLAY + _CHECKSUM * times.weights[again]
    for steps in again, is_rerun:
        kernels[steps] += times.checks[again] / 2
    return _elapsed(graph, kernels, times.host * host)


def checkpointed_seconds(graph: Graph, plan: Plan, operators: Integers, is_rerun: Mask) -> float:
    """As `applied_seconds`, for a plan of modules."""
    times, is_checked = _times(graph), not plan.is_bare
    kernels, host = times.kernels[operators], np.ones(len(operators))
    kept = graph.named(plan.kept)
    second_runs = np.full(graph.topology.forward_count, len(operators) - 1)
    second_runs[operators[is_rerun]] = np.flatnonzero(is_rerun)
    for call in (each for segment in plan.segments for each in calls_of(graph, segment)):
        own = slice(call.start, call.stop)
        python = _CHECKPOINT + call.length * (_SAVING + _POLICY * kept[own].any())
        checks = _STATE + call.length * _SAMPLING + _CHECKSUM * times.weights[own].sum()
        for step in (call.start, second_runs[own].min()) if call.length else ():
            host[step] += python + checks * is_checked
            kernels[step] += times.checks[own].sum() / 2 * is_checked
    return _elapsed(graph, kernels, times.host * host)
