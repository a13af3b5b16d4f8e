"""The scratch of CUDA's kernels: each distinct call of a step is rehearsed on the stand-in.

While a step is sketched, each such call gets a tensor with two phases: its scratch, and the
elements of its first operand. `settled` keeps the one that tells better how the scratch grows.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from msgspec import structs

from memviz.core.graph import Graph
from memviz.core.step import Variant
from memviz.core.tensor_types import TensorType
from memviz.core.topology import NOBODY, Operator, Request, Tensor
from memviz.frameworks.sketch import Sketch
from memviz.frameworks.torch import quantized
from memviz.frameworks.torch.kernels.card_kernels import CardKernels
from memviz.frameworks.torch.kernels.kernel_probe import (
    Growing,
    KernelCall,
    Operand,
    requests_of,
    scratch_bytes,
    scratch_curve,
)
from memviz.frameworks.torch.operators import OperatorCall, tensors_in
from memviz.frameworks.torch.storages import is_on_card, is_plain
from memviz.support.units import ITEM_BYTES, MOST_BYTES, Shape

Place = tuple[str, str, int]
"""An operator's name and kind, and how many with both have come before it."""

_NEEDS_MUCH = re.compile("attention_backward|convolution.*|ctc_loss_backward|rnn.*|.*softmax.*|sum")
"""Where nothing can be rehearsed, these are taken to need as much again as their operands."""
_NEGLIGIBLE_BYTES = 4096
"""A scan over one row takes a little more than one over several."""


class Sketched(NamedTuple):
    operator: Operator
    output_shape: Shape
    call: KernelCall


def may_need_scratch(call: OperatorCall) -> bool:
    tensors, operator = tensors_in(call.args), call.operator
    return (
        operator.namespace in ("aten", quantized.LIBRARY)
        and not (torch.Tag.pointwise in operator.tags or call.traits.reads_shape_only)
        and any(isinstance(each, torch.Tensor) and is_on_card(each) for each in call.args)
        and all(map(is_plain, tensors))
    )


class CardScratch:
    """Of one trace."""

    def __init__(self, kernels: CardKernels) -> None:
        self._kernels = kernels
        self._calls: dict[Place, dict[object, KernelCall]] = defaultdict(dict)
        """Those of every sketch, by their first output's shape and first operand's elements."""

    def nbytes(self, calls: list[tuple[str, KernelCall]]) -> list[int]:
        """Of the scratch of each call, which comes with its operator's kind."""
        answers = self._kernels.ask(scratch_bytes, (call for _, call in calls))
        return [_guess(*each) if n is None else n for each, n in zip(calls, answers, strict=True)]

    def phases(self, sketched: list[Sketched], dtype: str) -> list[tuple[int, int]]:
        """For all such calls of one sketch."""
        found, sizes = [], self.nbytes([(each.operator.kind, each.call) for each in sketched])
        places = _places(each.operator for each in sketched)
        for place, (_, shape, call), nbytes in zip(places, sketched, sizes, strict=True):
            found.append((nbytes // ITEM_BYTES[dtype], call.first.elements))
            self._calls[place][shape, call.first.elements] = call
        return found

    def is_predicted(self, graph: Graph, sketch: Sketch) -> bool:
        """Whether a graph with the sketch's operators, once settled, has its scratch too."""
        graph = self.settled(graph)
        for own, read in zip(graph.operators, sketch.operators, strict=True):
            real = sum(
                ITEM_BYTES[value.dtype] * max(value.phases[: 1 if len(value.phases) == 2 else None])
                for value in map(sketch.values.__getitem__, read.scratch)
            )
            if abs(sum(graph.nbytes[at] for at in own.scratch) - real) > _NEGLIGIBLE_BYTES:
                return False
        return True

    def settled(self, graph: Graph) -> Graph:
        other = graph.other and structs.replace(graph.other, **self._settled(graph.other))
        doubt = (
            f"The scratch of {graph.name}'s CUDA kernels is only estimated, on the high side, "
            f"since they cannot be rehearsed here. {self._kernels.obstacle}"
        )
        doubts = (doubt,) if self._kernels.obstacle else ()
        return replace(graph, other=other, doubts=doubts, **self._settled(graph))

    def _settled(self, step: Graph | Variant) -> dict[str, Any]:
        """The new topology and types. Such tensors come last, so no other gets a new number."""
        topology, operators = step.topology, list(step.topology.operators)
        types = [step.types[each.type] for each in topology.tensors]
        sizes = {
            at: (types[each.outputs[0]].shape, types[tensor].phases[1][0])
            for at, each in enumerate(operators)
            for tensor in each.scratch
            if len(types[tensor].phases) == 2
        }
        places = _places(operators[at] for at in sizes)
        calls = {at: self._calls[e].get(sizes[at]) for at, e in zip(sizes, places, strict=True)}
        known = list(dict.fromkeys(filter(None, calls.values())))
        requests = dict(zip(known, self._kernels.ask(requests_of, known), strict=True))
        curves = self._curves(set(known))
        tensors = list(zip(topology.tensors, types, strict=True))[: len(types) - len(calls)]
        for at, call in calls.items():
            [tensor], outputs = operators[at].scratch, [types[t] for t in operators[at].outputs]
            if kind := _growing(types[tensor], call and curves.get(call)):
                tensors.append((topology.tensors[tensor], kind))
            operators[at] = structs.replace(
                operators[at],
                scratch=(len(tensors) - 1,) if kind else (),
                requests=_matched((call and requests[call]) or [], outputs),
            )
        numbers: dict[TensorType, int] = {}
        renumbered = tuple(
            Tensor(each.name, each.role, numbers.setdefault(kind, len(numbers)))
            for each, kind in tensors
        )
        topology = replace(topology, operators=tuple(operators), tensors=renumbered)
        return {"topology": topology, "types": tuple(numbers)}

    def _curves(self, calls: set[KernelCall]) -> dict[KernelCall, list[tuple[int, int]] | None]:
        """The same call in the other sketches shows which of its operands grow."""
        growing = {
            call: Growing(call, positions)
            for alike in self._calls.values()
            for call in calls.intersection(alike.values())
            for other in alike.values()
            if (positions := _grown_between(call, other))
        }
        return dict(zip(growing, self._kernels.ask(scratch_curve, growing.values()), strict=True))


def _places(operators: Iterable[Operator]) -> Iterator[Place]:
    seen: Counter[tuple[str, str]] = Counter()
    for each in operators:
        yield each.name, each.kind, seen[each.name, each.kind]
        seen[each.name, each.kind] += 1


def _grown_between(call: KernelCall, other: KernelCall) -> frozenset[int]:
    """Nothing, unless the first operand has grown along the axis that is outermost in memory."""
    first = call.first
    is_same = not first.shape or not first.elements or first.shape[:1] == other.first.shape[:1]
    if is_same or 0 < first.strides[0] < max(first.strides):
        return frozenset()
    return frozenset(
        at
        for at, (own, theirs) in enumerate(zip(call.args, other.args, strict=False))
        if isinstance(own, Operand) and isinstance(theirs, Operand)
        if own.shape[:1] == first.shape[:1] != theirs.shape[:1]
    )


def _guess(kind: str, call: KernelCall) -> int:
    operands = (each for each in call.args if isinstance(each, Operand))
    return (
        sum(e.elements * e.dtype.itemsize for e in operands) if _NEEDS_MUCH.fullmatch(kind) else 0
    )


def _matched(found: list[tuple[int, int | None]], outputs: list[TensorType]) -> tuple[Request, ...]:
    """What a kernel does not give back is the output of that size."""
    unmatched, requests = dict(enumerate(each.nbytes for each in outputs)), []
    for nbytes, end in found:
        output = next((at for at, own in unmatched.items() if own == nbytes and not end), NOBODY)
        unmatched.pop(output, None)
        requests.append(Request(nbytes, output, end or len(found)))
    is_simple = all(each.output == at for at, each in enumerate(requests))
    return () if is_simple else tuple(requests)


def _growing(kind: TensorType, curve: list[tuple[int, int]] | None) -> TensorType | None:
    """None where there is no scratch at any size."""
    if curve:
        (x, y), (last_x, last_y) = curve[-2:]
        far = last_y + max(last_y - y, 0) * (MOST_BYTES - last_x) // (last_x - x)
        far = min(far, MOST_BYTES)
        steps = tuple((x, y // ITEM_BYTES[kind.dtype]) for x, y in (*curve, (MOST_BYTES, far)))
        uneven = structs.replace(kind, phases=kind.phases[1:], laws=kind.laws[1:], curve=steps)
        return uneven.grown(0)
    has_law = any(term.factor for law in kind.laws[:1] for term in law)
    if has_law or any(kind.phases[0]):
        return structs.replace(kind, phases=kind.phases[:1], laws=kind.laws[:1]).grown(0)
    return None
