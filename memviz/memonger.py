"""The interface of mxnet-memonger: write `from memviz import memonger` for `import memonger`."""

from collections.abc import Mapping, MutableMapping
from typing import Any

import numpy as np

from memviz.core.graph import Graph
from memviz.frameworks.mxnet.tracing import trace_all
from memviz.models import apply, open_workload
from memviz.planning import search
from memviz.planning.classics import greedy_segments
from memviz.simulation.profile import simulate
from memviz.support.errors import PredictionWarning, warn
from memviz.support.units import MIB, Shape

_EFFORTS: dict[int, str | search.Effort] = {
    60: "thorough",
    12: "normal",
    6: search.Effort(12_000, pairs=4, rounds=8, rungs=32),  # no longer than the original takes
}
"""By the fewest trials that ask for each."""


def search_plan(
    sym: Any, ntrial: int = 6, type_dict: Mapping[str, Any] | None = None, **shapes: Shape
) -> Any:
    """A copy of the symbol under the least-memory plan found. It needs no `mirror_stage` marks.

    Fewer trials than the usual 6 search quickly, 12 or more as `mv.search_plan` does, and 60 or
    more thoroughly.
    """
    effort = next((each for fewest, each in _EFFORTS.items() if ntrial >= fewest), "quick")
    return apply(sym, search.search_plan(_trace(sym, type_dict, shapes), effort=effort))


def get_cost(sym: Any, type_dict: Mapping[str, Any] | None = None, **shapes: Shape) -> int:
    """The whole MiB of feature maps that training the symbol reserves. It needs no GPU."""
    return simulate(_trace(sym, type_dict, shapes)).peak_bytes // MIB


def make_mirror_plan(
    sym: Any, threshold: float, plan_info: MutableMapping[str, int] | None = None, **shapes: Shape
) -> Any:
    """Algorithm 3 of Chen et al. 2016, with the threshold in MiB.

    `plan_info` receives `max_size`, the bytes of the largest segment, and `save_size`, those kept.
    """
    found = greedy_segments(_trace(sym, None, shapes), int(threshold * MIB))
    if plan_info is not None:
        plan_info.update(max_size=found.segment_bytes, save_size=found.kept_bytes)
    return apply(sym, found.plan)


def _trace(sym: Any, type_dict: Mapping[str, Any] | None, shapes: Mapping[str, Shape]) -> Graph:
    dtypes = {name: np.dtype(dtype).name for name, dtype in (type_dict or {}).items()}
    [graph] = trace_all([open_workload(sym, shapes, {"input_dtypes": dtypes})], resizable=False)
    for doubt in graph.doubts:
        warn(doubt, PredictionWarning)
    return graph
