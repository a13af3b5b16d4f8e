"""Memory as one thing varies. Every sweep is a DataFrame of predictions."""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.core.sharding import parse_cards
from memviz.models import open_case, open_workload, trace_each, trace_for
from memviz.planning.classics import best_threshold, greedy_segments
from memviz.planning.frontier import classic_profiles
from memviz.planning.placement import stage_plan, stops
from memviz.planning.search import STRATEGY, search_plan
from memviz.simulation.profile import simulate
from memviz.sizing.axes import CARDS, Axis
from memviz.sizing.capacity import Capacity
from memviz.sizing.images import sides_of, with_sides
from memviz.sizing.traces import Traces
from memviz.structure.stages import stage_named
from memviz.structure.stages import stages as stages_of
from memviz.support.errors import UsageError
from memviz.support.table import Table
from memviz.support.units import UNLIMITED, Size, format_shape, parse_size

Image = int | tuple[int, ...]
Row = tuple[dict[str, Any], Graph, Plan | None]
"""What is swept, with the graph and the plan there."""


def batch(
    model: Any,
    batches: Iterable[int],
    plan: Plan | None = None,
    *,
    capacity: Size | None = None,
    **options: Any,
) -> Table:
    """One trace, or none for a graph, then milliseconds for each batch size.

    A model is traced again for a size that no graph so far holds for.
    Within a `capacity` PyTorch's allocator gives back its cache when it must, as `fit` has it.
    """
    traces = _traces(model, options, plan, capacity)
    return _table((({"batch": n}, traces.at(batch=n), plan) for n in batches), capacity)


def length(
    model: Any,
    lengths: Iterable[int],
    plan: Plan | None = None,
    *,
    batches: Iterable[int] | None = None,
    capacity: Size | None = None,
    **options: Any,
) -> Table:
    """As `batch`, for the length. With `batches`, a row for every batch at every length."""
    traces, lengths = _traces(model, options, plan, capacity), list(lengths)
    points: list[dict[str, Any]] = [{"length": each} for each in lengths]
    if batches is not None:
        points = [{"batch": batch, "length": each} for batch in batches for each in lengths]
    return _table(((point, traces.at(**point), plan) for point in points), capacity)


def cards(
    model: Any,
    counts: Iterable[int],
    plan: Plan | None = None,
    *,
    capacity: Size | None = None,
    **options: Any,
) -> Table:
    """One card's memory among so many, under FSDP unless the graph or `sharding` says DDP."""
    axis = Axis(_traces(model, options, plan, capacity).graph, CARDS)
    counts = [parse_cards(count) for count in counts]
    return _table((({"cards": count}, axis.at(count), plan) for count in counts), capacity)


def resolution(
    model: Any,
    sizes: Iterable[Image],
    plan: Plan | None = None,
    *,
    inputs: Any = None,
    batches: Iterable[int] | None = None,
    **options: Any,
) -> Table:
    """Each size is traced anew. With `batches`, a row for every batch at every size.

    A number is the side of an image or of a volume. The first such input says which axes those are.
    """
    workload = open_workload(model, inputs, options, plan)
    own = sides_of(workload.inputs)

    def resized(size: Image) -> Any:
        """A tuple gives the last axes, so that a video can keep its frames."""
        sides = size if isinstance(size, tuple) else (size,) * len(own)
        if not 1 < len(sides) <= len(own):
            raise UsageError(f"The size {size} does not suit images of {format_shape(own)}.")
        if not isinstance(size, tuple) and len(own) > 2 and len(set(own)) > 1:
            raise UsageError(
                f"One side cannot stand for {format_shape(own)}. Give each size as a tuple: of all "
                "sides for a volume, or of the last two for a video."
            )
        return with_sides(workload.inputs, own[-len(sides) :], sides)

    sizes, batches = list(sizes), None if batches is None else list(batches)
    graphs = trace_each([workload.changed(inputs=resized(size)) for size in sizes])
    return _table(
        ({"resolution": size} | ({"batch": each} if batches else {}), graph.at(batch=each), plan)
        for size, graph in zip(sizes, graphs, strict=True)
        for each in batches or [graph.batch]
    )


def depth(build: Callable[[Any], Any], depths: Iterable[Any], effort: str = "quick") -> Table:
    """Every strategy at every depth. `build` gives a (model, inputs) pair, workload or graph."""
    depths = list(depths)
    workloads = [open_case(build(each), {}) for each in depths]
    rows, assumed = [], list[str]()
    for each, graph in zip(depths, trace_each(workloads), strict=True):
        profiles = classic_profiles(graph)
        profiles[STRATEGY] = simulate(graph, search_plan(graph, effort=effort))
        rows += [{"depth": each, "strategy": name} | p.figures() for name, p in profiles.items()]
        assumed += graph.assumed, graph.timed
    return Table(rows).assuming(*assumed)


def stages(graph: Graph, *names: str, others: Mapping[str, int] | None = None) -> Table:
    """Every stop of one or two stages' sliders, with the other stages at `others` segments."""
    by_name = {stage.name: stage for stage in stages_of(graph)}
    if len(set(names)) not in (1, 2) or len(set(names)) != len(names):
        raise UsageError(f"Name one or two of the stages {', '.join(by_name)}.")
    rows = []
    for counts in itertools.product(*(sorted(stops(stage_named(graph, name))) for name in names)):
        segments = dict(zip(names, counts, strict=True))
        point = {f"{name} segments": count for name, count in segments.items()}
        rows.append((point, graph, stage_plan(graph, {**(others or {}), **segments})))
    return _table(rows)


def threshold(graph: Graph, thresholds: Iterable[Size] | None = None) -> Table:
    """The sublinear plan's threshold: a low one keeps much, a high one reruns much at once."""
    rows = []
    for each in usual_thresholds(graph) if thresholds is None else thresholds:
        nbytes = parse_size(each, least=0)
        rows.append(({"threshold_bytes": nbytes}, graph, greedy_segments(graph, nbytes).plan))
    return _table(rows)


def usual_thresholds(graph: Graph, count: int = 48) -> list[int]:
    """From well under the best threshold up to the whole forward pass, the best among them."""
    best, everything = best_threshold(graph), max(simulate(graph, Plan()).peak_bytes, 16)
    spread = np.geomspace(max((best or everything // 8) // 16, 1), 1.5 * everything, count)
    return sorted({best or int(spread[0]), *map(int, spread)})


def _traces(
    model: Any, options: Mapping[str, Any], plan: Plan | None, capacity: Size | None
) -> Traces:
    card, rest = None if capacity is None else Capacity.of(capacity).card, dict(options)
    inputs = rest.pop("inputs", None)
    graph = trace_for(model, inputs, rest, plan=plan, card=card)
    return Traces.of(graph, model, inputs, rest, named=True)


def _table(rows: Iterable[Row], capacity: Size | None = None) -> Table:
    """It notes the card's capability, so that a plot can tell which cards it holds for."""
    limit, figures, last = Capacity.of(UNLIMITED if capacity is None else capacity), [], None
    for point, graph, plan in rows:
        profile = simulate(limit.graph_for(graph), plan)
        figures.append(point | limit.verdict(profile).figures())
        last = profile.graph
    if last is None:
        raise UsageError("There is nothing to sweep over.")
    table = Table(figures).assuming(last.assumed, last.timed)
    table.attrs["capability"] = last.setup.capability
    return table
