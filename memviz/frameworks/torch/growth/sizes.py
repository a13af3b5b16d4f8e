"""From sketches of a step to its graph at every size, batch 1 included."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from memviz.core.graph import Graph
from memviz.core.growth import Point
from memviz.core.step import Variant
from memviz.core.topology import Operator
from memviz.frameworks.sketch import Sketch
from memviz.frameworks.torch.growth.probes import Probes, Watch
from memviz.frameworks.torch.growth.thinning import Twins, filled, twins_in
from memviz.frameworks.torch.kernels.card_scratch import CardScratch
from memviz.support.errors import ModelError

ThinSketchAt = Callable[[Twins, int, int, Watch], Sketch]


_ALONE = "larger batches have a graph of their own"


class Sizing:
    """Reads the whole step once, and other sizes with as few of its blocks as it can."""

    def __init__(
        self,
        sketch_at: ThinSketchAt,
        here: Sketch,
        size: Point,
        fixed: tuple[str, str],
        scratch: CardScratch | None,
        **fields: Any,
    ) -> None:
        """`here` is at `size`, where a length of 0 is none. `fixed` says why each cannot change."""
        self._sketch_at, (self._batch, self._length) = sketch_at, size
        (self._fixed_batch, self._fixed_length), self._fields = fixed, fields
        self._wholes, self._scratch = {self._batch: here}, scratch

    def graph(self, root: Any) -> Graph:
        is_fixed = self._fixed_batch and (self._fixed_length or not self._length)
        if not is_fixed and (twins := twins_in(self._wholes[self._batch], root)):
            with suppress(ModelError):
                if not (graph := self._graph(twins)).fixed_batch or self._fixed_batch:
                    return graph
        return self._graph({})

    def _graph(self, twins: Twins) -> Graph:
        """Batch 1 may be a step of its own: there a reshape needs no copy, and the CPU has other
        convolutions.
        """
        batch, own = self._batch, self._probes(twins, self._batch)
        if self._fixed_batch:
            return self._filled(twins, self._grown(own, self._fixed_batch))
        if batch > 1:
            graph = self._filled(twins, thin := self._grown(own, ""))
            changing = {"clone", *["convolution"] * (graph.device == "cpu")}
            if graph.fixed_batch or not any(e.kind in changing for e in graph.operators):
                return graph
            try:
                alone = self._probes(twins, 1)
            except ModelError:
                return graph
            if self._serves(thin, alone.here):
                return graph
            return replace(graph, other=Variant.of(self._filled(twins, self._grown(alone, _ALONE))))
        try:
            reason = (thin := self._grown(self._probes(twins, 2), "")).fixed_batch
        except ModelError as error:
            reason = str(error).rstrip(".")
        if not reason and self._serves(thin, own.here):
            return filled(self._wholes[1], thin.resized(1), twins)
        graph = self._filled(twins, self._grown(own, reason or _ALONE))
        if reason:
            return graph
        return replace(graph, fixed_batch="", other=Variant.of(self._filled(twins, thin)))

    def _whole(self, twins: Twins, batch: int) -> Sketch:
        return self._sketch_at(twins, batch, self._length, lambda *_: None)

    def _probes(self, twins: Twins, batch: int) -> Probes:
        here = (not twins and self._wholes.get(batch)) or self._whole(twins, batch)
        return Probes(partial(self._sketch_at, twins), batch, self._length, here)

    def _grown(self, probes: Probes, fixed_batch: str) -> Graph:
        return probes.graph(fixed_batch, self._fixed_length, self._fields)

    def _filled(self, twins: Twins, thin: Graph) -> Graph:
        if not twins:
            return thin
        return filled(self._wholes.get(thin.batch) or self._whole({}, thin.batch), thin, twins)

    def _serves(self, graph: Graph, alone: Sketch) -> bool:
        """Whether at batch 1 it is that step, but for copies of labels and the like."""
        own = _kinds(graph.operators, [graph.types[each.type].dtype for each in graph.tensors])
        if own != _kinds(alone.operators, [each.dtype for each in alone.values]):
            return False
        try:
            served = filled(alone, graph.resized(1), {})
        except ModelError:
            return False
        if self._scratch:
            return self._scratch.is_predicted(served, alone)
        predicted = (tuple(n for n, _ in served.types[e.type].phases) for e in served.tensors)
        return list(predicted) == [each.phases for each in alone.values]


def _kinds(operators: Sequence[Operator], dtypes: list[str]) -> list[str]:
    return [e.kind for e in operators if e.kind != "clone" or dtypes[e.outputs[0]] != "int64"]
