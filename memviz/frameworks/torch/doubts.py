"""Why a traced step may not be the user's real one. Each reason is a sentence, with the way out."""

import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from memviz.core.graph import Graph
from memviz.frameworks.torch.operators import OperatorCall, tensors_in
from memviz.frameworks.torch.scratch import is_unknown
from memviz.frameworks.torch.step import ModuleStep
from memviz.frameworks.torch.storages import address_of
from memviz.simulation.profile import simulate

_DECIDE = {"local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal"}
"""Operators whose result steers Python, or has a shape that depends on values."""


class Doubts:
    """Watches one run of the step."""

    def __init__(self, step: ModuleStep) -> None:
        self._step, self._python_draws = step, _python_draws()
        self._drawn: set[int] = set()
        """The addresses of what comes of random numbers and of no feature map."""
        self._follows_a_draw = self._has_sparse = False
        self._unknown_kinds: set[str] = set()

    def note(self, call: OperatorCall, tensors: list[Any]) -> None:
        results = tensors_in(call.results)
        self._has_sparse |= any(each.layout is not torch.strided for each in tensors + results)
        if is_unknown(call):
            self._unknown_kinds.add(call.traits.kind)
        if self._drawn or call.traits.is_random:
            drawn = [each for each in tensors if address_of(each) in self._drawn]
            is_masking = call.traits.kind == "index" and any(e.dtype == torch.bool for e in drawn)
            self._follows_a_draw |= is_masking or (bool(drawn) and call.traits.kind in _DECIDE)
            spreads = (drawn or call.traits.is_random) and not any(e.requires_grad for e in tensors)
            made = set(map(address_of, results)) - {0}
            self._drawn = self._drawn | made if spreads else self._drawn - made

    def end(self) -> None:
        self._follows_a_draw |= _python_draws() != self._python_draws

    def sentences(self, graph: Graph) -> Iterator[str]:
        name, module = graph.name, self._step.module
        if self._follows_a_draw:
            yield (
                f"{name} draws random numbers that may choose its path, so the figures are those "
                "of one draw. Trace it with its random skipping turned off for the worst case."
            )
        if graph.training and not module.training and any(map(_drops_out, module.modules())):
            yield (
                f"{name} is in eval mode, so its dropout is off and takes no memory. If you train "
                "it after `model.train()`, call that before tracing."
            )
        if (sharded := self._step.sharded) and sharded.unusual:
            yield (
                f"{name} is sharded with {', '.join(sharded.unusual)}. The figures are those of "
                "`fully_shard` with its default settings, and may be far from yours."
            )
        if getattr(getattr(module, "config", None), "quantization_config", None):
            yield (
                f"{name} has quantized weights, which memviz does not follow: the figures leave "
                "out what unpacking them takes. `measure` counts it."
            )
        if self._has_sparse:
            yield f"{name} uses sparse tensors, which are not counted. `measure` counts them."
        if self._unknown_kinds:
            plain = simulate(graph)
            peak = graph.operators[plain.operators[plain.peak_step]]
            if peak.kind in self._unknown_kinds:
                yield (
                    f"The peak of {name} is in {peak.name} ({peak.kind}), a kernel whose scratch "
                    "memory is not known and may add to it. `measure` counts it."
                )


def doubts_if(graph: Graph) -> dict[str, str]:
    """For `Graph.doubts_if`."""
    found = {
        "another dtype": f"{graph.name} was traced in {graph.dtype} and is only rescaled. In "
        "another dtype PyTorch may run other kernels and casts: trace it with dtype= for those."
    }
    kinds = {operator.kind for operator in graph.operators}
    if graph.batch > 1 and not graph.other and graph.device == "cpu" and "convolution" in kinds:
        found["batch of 1"] = (
            f"{graph.name} was traced at batch {graph.batch}. At batch 1 PyTorch runs other "
            "convolution kernels: trace it with batch=1 for those."
        )
    if any(kind.startswith("linear_cross_entropy") for kind in kinds):
        found["another size"] = (
            f"The chunks of {graph.name}'s loss change with the number of tokens, and are only "
            "estimated at this size. Trace it at this size to count them."
        )
    is_masked = any(each.kind == "attention" and len(each.inputs) > 3 for each in graph.operators)
    if graph.length and graph.device == "cuda" and is_masked:
        found["aligned length" if graph.length % 8 else "unaligned length"] = (
            f"{graph.name} was traced at length {graph.length:,}. PyTorch pads an attention mask "
            "unless the length is a multiple of 8: trace it at the new length to count that."
        )
    return found


def _python_draws() -> object:
    return random.getstate(), pickle.dumps(np.random.get_state())


def _drops_out(module: Any) -> bool:
    rates = [getattr(module, "p", 0)] if "Drop" in type(module).__name__ else []
    rates += [value for name, value in vars(module).items() if "drop" in name]
    return any(type(rate) is float and rate > 0 for rate in rates)
