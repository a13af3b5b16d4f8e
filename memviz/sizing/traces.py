"""A model's graph under other options: by `at` where that serves, and else by a new trace."""

import warnings
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from memviz import sources, zoo
from memviz.core.graph import Graph
from memviz.core.workload import Workload, as_workload
from memviz.models import trace_for
from memviz.sizing.images import sides_of, with_sides
from memviz.support.errors import MemvizError, NeedsTraceError, ShapeError

Retrace = Callable[[Mapping[str, Any]], Graph]
"""Traces the same model again, with these options too. `sides` are those of its images."""
UNTRACED = "give `ways_out` the model itself, or run its script with ways=True"
_SIZES = ("batch", "length")


class Traces:
    """No trace is made twice, even one that fails."""

    def __init__(self, graph: Graph, retrace: Retrace | None = None) -> None:
        self.graph, self._retrace = graph, retrace
        self._made: dict[frozenset[Any], Graph | MemvizError] = {frozenset(): graph}

    @classmethod
    def of(
        cls,
        graph: Graph,
        model: Any,
        inputs: Any,
        options: Mapping[str, Any],
        *,
        named: bool = False,
    ) -> "Traces":
        """`graph` was traced from the next three. A real run takes only sizes that were `named`."""

        @cache
        def opened() -> Workload:
            workload = sources.opened(as_workload(model, inputs, options))
            if not isinstance(workload.model, Graph):
                return workload
            if not zoo.is_preset(graph):
                raise NeedsTraceError(UNTRACED)
            return zoo.workload(graph.name)

        def retrace(changed: Mapping[str, Any]) -> Graph:
            workload, changed = opened(), dict(changed)
            if changed.keys() & _SIZES and workload.real and not named:
                raise NeedsTraceError("A real run at another size may not fit this machine.")
            if "batch" in changed and graph.fixed_batch and workload.batch_axis is None:
                raise NeedsTraceError("An axis that does not grow may not be the batch.")
            if sides := changed.pop("sides", None):
                changed["inputs"] = with_sides(workload.inputs, sides_of(workload.inputs), sides)
            carried = {name: each for name, each in graph.chosen.items() if each is not None}
            own = {"length": graph.length, "gpu": graph.setup.gpu or None}
            return trace_for(workload.changed(**carried | own | changed), None, {})

        return cls(graph, retrace)

    def at(self, **options: Any) -> Graph:
        key = self._needing_a_trace(options)
        rest = {name: each for name, each in options.items() if (name, each) not in key}
        try:
            return self._traced(key).at(**rest)
        except ShapeError as error:
            refusal = error
        resized = (each for each in self._made if key < each and _are_sizes(each - key))
        for graph in (each for each in map(self._made.get, resized) if isinstance(each, Graph)):
            if graph.holds_at(rest.get("batch"), rest.get("length")):
                return graph.at(**rest)
        try:
            return self._traced(key | {e for e in rest.items() if e[0] in _SIZES}).at(**rest)
        except NeedsTraceError:
            raise refusal from None

    def has(self, options: Mapping[str, Any]) -> bool:
        """Whether these have been traced, if they need to be."""
        return self._needing_a_trace(options) in self._made

    def let_go(self) -> None:
        """Of the model. Its graphs stay."""
        self._retrace = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_retrace": None}

    def _needing_a_trace(self, options: Mapping[str, Any]) -> frozenset[Any]:
        return frozenset(
            (name, each)
            for name, each in options.items()
            if name == "sides" or not self.graph.takes(**{name: each})
        )

    def _spared(self, key: frozenset[Any]) -> dict[str, Any]:
        """Under other options a model is only asked about smaller batches."""
        if _are_sizes(key) or "sides" in dict(key):
            return {}
        return {"fixed": _SIZES if self.graph.batch == 1 else "length"}

    def _traced(self, key: frozenset[Any]) -> Graph:
        if key not in self._made:
            if self._retrace is None:
                raise NeedsTraceError(UNTRACED)
            try:
                with warnings.catch_warnings(action="ignore"):  # the first trace has given them
                    self._made[key] = self._retrace(dict(key) | self._spared(key))
            except MemvizError as error:
                self._made[key] = type(error)(*error.args)  # its frames would hold the model
        if isinstance(found := self._made[key], MemvizError):
            raise type(found)(*found.args)
        return found


def _are_sizes(options: frozenset[Any]) -> bool:
    return all(name in _SIZES for name, _ in options)
