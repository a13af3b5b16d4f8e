"""What a trace cannot follow and so refuses, and what a user should know of one that it can."""

import pickle
import random
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from memviz.core.graph import Graph
from memviz.core.growth import Lengths, Point
from memviz.core.topology import Operator
from memviz.frameworks.sketch import Sketch
from memviz.frameworks.torch import private
from memviz.frameworks.torch.kernels.scratch import is_unknown
from memviz.frameworks.torch.model.inputs import GIVE_THE_AXIS
from memviz.frameworks.torch.model.step import ModuleStep
from memviz.frameworks.torch.model.wrappers import compiled_part
from memviz.frameworks.torch.operators import OperatorCall, tensors_in
from memviz.frameworks.torch.storages import address_of, inner_tensors
from memviz.simulation.profile import simulate
from memviz.support.errors import ModelError
from memviz.support.units import ITEM_BYTES

_DECIDE = {"local_scalar_dense", "is_nonzero", "nonzero", "masked_select", "equal"}
"""Operators whose result steers Python, or has a shape that depends on values."""
_MOST_TOSSES = 10_000
_GREEDY = re.compile("svd|eig|trilinear")
"""Kernels without a rule that were seen to take several times their operands as scratch."""
_NOTABLE_SHARE = 0.05
_CHUNKED, _FAR = "linear_cross_entropy", 32
_MEASURE = "`measure` gives the real figure."


class Doubts:
    """Watches one run of the step."""

    def __init__(self, step: ModuleStep, toss: bool | None = None) -> None:
        """A toss is one truth value that comes of random numbers. All give `toss`, if it is set."""
        self._step, self._toss, self._python_draws = step, toss, _python_draws()
        self._drawn: set[int] = set()
        """The addresses of what comes of random numbers and of no feature map."""
        self.follows_a_draw = self._has_sparse = self._has_sparse_gradients = False
        self.tosses, self._in_forward, self.saves_a_wrapper = 0, True, False
        self._unknown_kinds: set[str] = set()

    def note(self, call: OperatorCall, tensors: list[Any]) -> None:
        results = tensors_in(call.results)
        if any(each.layout is not torch.strided for each in tensors + results):
            self._has_sparse |= self._in_forward
            self._has_sparse_gradients = True
        if is_unknown(call):
            self._unknown_kinds.add(call.traits.kind)
        if self._drawn or call.traits.is_random:
            drawn = [each for each in tensors if address_of(each) in self._drawn]
            is_masking = call.traits.kind == "index" and any(e.dtype == torch.bool for e in drawn)
            self.follows_a_draw |= is_masking or (bool(drawn) and call.traits.kind in _DECIDE)
            spreads = (drawn or call.traits.is_random) and not any(e.requires_grad for e in tensors)
            made = set(map(address_of, results)) - {0}
            self._drawn = self._drawn | made if spreads else self._drawn - made
            if spreads and [(e.dtype, e.numel()) for e in results] == [(torch.bool, 1)]:
                self._tossed(results[0])

    def _tossed(self, outcome: Any) -> None:
        self.tosses += 1
        if self._toss is not None:
            if self.tosses > _MOST_TOSSES:
                raise ModelError("It draws until it succeeds.")
            outcome.fill_(self._toss)

    def end(self) -> None:
        """Of the forward pass."""
        self._in_forward = False
        self.follows_a_draw |= _python_draws() != self._python_draws

    def refusals(self, graph: Graph) -> Iterator[str]:
        module = self._step.module
        if unusual := self._step.sharded and self._step.sharded.unusual:
            yield (
                f"it is sharded with {', '.join(unusual)}. For the figures of the "
                'default settings, trace it before `fully_shard`, with sharding="fsdp" and cards=. '
                "For those of yours, open one rank's memory snapshot with `read_snapshot`."
            )
        method = getattr(getattr(module, "config", None), "quantization_config", None)
        method = (
            method.get("quant_method")
            if type(method) is dict
            else getattr(method, "quant_method", None)
        )
        if method and method not in ("bitsandbytes", "torchao"):
            yield (
                f"its weights are quantized by {getattr(method, 'value', method)}, whose kernels "
                "memviz does not follow. Trace the model that it was made from, or give its "
                "script to `run`."
            )
        weights = () if self._step.sharded else module.named_parameters()
        dense = ((name, each) for name, each in weights if not self._step.follows_inside(name))
        if wrapping := next((name for name, e in dense if _held_bytes(e) != _own_bytes(e)), ""):
            yield (
                f"{wrapping} wraps other tensors, as a quantized one does. Such a weight is "
                "followed only if it is frozen and keeps its dtype."
            )
        if self.saves_a_wrapper:
            yield f"its feature maps wrap other tensors, as its weights do. {_MEASURE}"
        if compiled := self._compiled():
            yield (
                f"{compiled} is under `torch.compile`, which fuses and frees in its own way. For "
                "the figures of the eager step, give the model before it is compiled, or call "
                'this inside `with torch.compiler.set_stance("force_eager")`.'
            )
        if self._has_sparse:
            yield f"it computes with sparse tensors. {_MEASURE}"

        def guessed_scratch(operator: Operator) -> int:
            own = [*operator.inputs, *operator.outputs] if _GREEDY.search(operator.kind) else []
            return 2 * int(graph.nbytes[own].sum())

        has_greedy = any(map(_GREEDY.search, self._unknown_kinds))
        if has_greedy and (kernel := _lifting_the_peak(graph, guessed_scratch)):
            yield (
                f"the scratch of {kernel.name} ({kernel.kind}) is not known, and may "
                f"make its peak. {_MEASURE}"
            )

    def _compiled(self) -> str:
        return "" if private.compiler_is_off() else compiled_part(self._step.workload)

    def notes(self, graph: Graph) -> Iterator[str]:
        name, module = graph.name, self._step.module
        if graph.training and not module.training and any(map(_drops_out, module.modules())):
            yield (
                f"{name} is in eval mode, so its dropout is off and takes no memory. If you train "
                "it after `model.train()`, call that before tracing."
            )
        if compiled_part(self._step.workload):
            yield f"These figures are of {name} run eagerly, and not of what `torch.compile` makes."
        if self._has_sparse_gradients and not self._has_sparse:
            yield f"{name} has sparse gradients, which are counted only while they are computed."
        if self._unknown_kinds:
            plain = simulate(graph)
            peak = graph.operators[plain.operators[plain.timeline.peak_step]]
            if peak.kind in self._unknown_kinds:
                yield (
                    f"The peak of {name} is in {peak.name} ({peak.kind}), a kernel whose scratch "
                    "memory is not known and may add to it. `measure` counts it."
                )


def with_batch_checked(graph: Graph, step: ModuleStep) -> Graph:
    """An axis that the model does not take well, or at all, may not be its batch."""
    reason = graph.fixed_batch
    many = graph.as_other() if graph.other and graph.batch == 1 else graph
    made = (many.type_of(at) for each in many.topology.forward for at in each.outputs)
    if not reason and not any(any(kind.per_sample) for kind in made):
        reason = f"nothing that it computes grows with axis {step.inputs.batch_axis} of its inputs"
    is_guess = reason and step.workload.batch_axis is None
    return replace(graph, fixed_batch=reason + GIVE_THE_AXIS * bool(is_guess))


def fixed_by_its_loss(graph: Graph, sketch_at: Callable[[Point], Sketch]) -> Graph:
    """A chunked loss may choose its chunks in jumps, which no law of growth follows.

    They matter only to a model of very few layers. A sketch at a far size tells if this is one.
    """
    is_chunked = any(_CHUNKED in each.kind for each in graph.operators)
    if not is_chunked or (graph.fixed_batch and graph.fixed_length):
        return graph
    longer = min(_FAR * (graph.length or 0), graph.lengths.most) if graph.lengths else None
    with suppress(ModelError):
        far = (
            graph.resized(length=longer) if graph.fixed_batch else graph.resized(_FAR * graph.batch)
        )
        real = sketch_at((far.batch, far.length or 0))
        scratch = {each.name: each for each in real.values if each.phases}

        def missed(operator: Operator) -> int:
            own = operator.scratch if _CHUNKED in operator.kind else ()
            pairs = ((scratch[far.tensors[at].name], far.nbytes[at]) for at in own)
            return sum(max(e.phases) * ITEM_BYTES[e.dtype] - nbytes for e, nbytes in pairs)

        if not _lifting_the_peak(far, missed):
            return graph
    reason = "its peak is in a loss whose chunks change in jumps, unless batch_chunk_size is set"
    lengths = Lengths(graph.length, graph.length, reason, reason) if graph.length else None
    return replace(graph, fixed_batch=graph.fixed_batch or reason, lengths=lengths)


def _lifting_the_peak(graph: Graph, more_bytes: Callable[[Operator], int]) -> Operator | None:
    """An operator that would notably lift the peak, if it took so much more."""
    plain = simulate(graph)
    curve = plain.timeline.curve
    limit = curve.max() + _NOTABLE_SHARE * plain.total_bytes
    steps = zip((graph.operators[at] for at in plain.operators), curve, strict=True)
    return next((each for each, live in steps if live + more_bytes(each) > limit), None)


def _own_bytes(tensor: Any) -> int:
    return int(tensor.numel() * tensor.element_size())


def _held_bytes(tensor: Any) -> int:
    return sum(map(_held_bytes, inner_tensors(tensor).values())) or _own_bytes(tensor)


def _python_draws() -> object:
    return random.getstate(), pickle.dumps(np.random.get_state())


def _drops_out(module: Any) -> bool:
    rates = [getattr(module, "p", 0)] if "Drop" in type(module).__name__ else []
    rates += [value for name, value in vars(module).items() if "drop" in name]
    return any(type(rate) is float and rate > 0 for rate in rates)
