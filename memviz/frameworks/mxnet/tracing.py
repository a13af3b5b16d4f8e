"""Tracing: a Graph from the engine's listings of a step at three batch sizes."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from memviz.core.errors import MismatchWarning, ModelError, ShapeError, TrainingWarning, warn
from memviz.core.graph import Graph, Precision, TensorType
from memviz.core.plan import Plan
from memviz.core.units import ITEM_BYTES, MIB, Shape
from memviz.core.workload import Workload
from memviz.frameworks import worker
from memviz.frameworks.mxnet.assembly import Assembly
from memviz.frameworks.mxnet.dtypes import cast
from memviz.frameworks.mxnet.flops import forward_flops
from memviz.frameworks.mxnet.inputs import MOST_ELEMENTS
from memviz.frameworks.mxnet.library import ENGINE_SETTINGS
from memviz.frameworks.mxnet.listing import LOG_SETTINGS, Listing, engine_pool_mib, read_listing
from memviz.frameworks.mxnet.network import Network, is_alias, position_of
from memviz.frameworks.mxnet.source import Source
from memviz.frameworks.mxnet.step import Step

SECONDS_A_TRACE = 600

_PRECISIONS = ("float16", "float32", "float64")
_PRECISION_RULES: dict[tuple[str | None, ...], Precision] = {
    _PRECISIONS: "model",
    ("float32", "float32", "float64"): "at least float32",
}
_DTYPE_OF_SIZE = {1: "uint8", 2: "float16", 4: "float32", 8: "float64"}


class _Trace(NamedTuple):
    graph: Graph
    """At the batch at which it was bound."""
    batch: int
    engine_mib: list[tuple[Plan, int]]
    unsafe_marks: str


def trace_all(workloads: Sequence[Workload]) -> Iterator[Graph]:
    """Trace workloads in one child process, and hold each graph against the engine's figure."""
    from memviz.simulation.profile import simulate  # the child has no use for the compiler

    job = partial(_trace_each, [Source.of(workload) for workload in workloads])
    settings, timeout = ENGINE_SETTINGS | LOG_SETTINGS, SECONDS_A_TRACE * len(workloads)
    for traced in worker.stream(job, environment=settings, timeout=timeout):
        graph, batch, engine_mib, unsafe_marks = traced
        if unsafe_marks:
            warn(
                f"{graph.name} is marked to recompute {unsafe_marks}. As it is, it fails or trains "
                "wrongly. `apply` with a plan from this graph replaces its marks.",
                TrainingWarning,
            )
        for plan, theirs in engine_mib:
            if (ours := simulate(graph, plan).engine_bytes // MIB) != theirs:
                warn(
                    f"For {graph.name} at batch {graph.batch}, memviz counts {ours:,} MiB and "
                    f"MXNet {theirs:,} MiB, so figures for this model are approximate.",
                    MismatchWarning,
                )
        yield graph.at(batch=batch)


def _trace_each(sources: list[Source]) -> Iterator[_Trace]:
    return map(_trace, sources)


def _trace(source: Source) -> _Trace:
    own = Step.of(source)
    step, inputs = own.under(Plan()), own.inputs
    fits_engine = inputs.fixed_batch or inputs.largest_sample * (inputs.batch + 1) < MOST_ELEMENTS
    batch = inputs.batch if fits_engine else min(inputs.batch, 3)
    listing = read_listing(step, batch)
    assembly = Assembly(step, listing)
    shapes = _tensor_shapes(step, listing, assembly, batch)
    growth, fixed_batch = _growth(step, listing, batch, shapes)
    if fixed_batch and batch != inputs.batch:
        raise ShapeError(f"The batch is too large for MXNet, and cannot be scaled: {fixed_batch}.")

    kinds = list(zip(shapes, growth, *_dtypes(assembly), strict=True))
    numbers = {kind: number for number, kind in enumerate(dict.fromkeys(kinds))}
    topology = assembly.topology(
        [numbers[kind] for kind in kinds], _flops(assembly, shapes, growth, batch)
    )
    graph = Graph(
        name=source.settings.name or "model",
        framework="mxnet",
        topology=topology,
        types=tuple(TensorType(*kind) for kind in numbers),
        batch=batch,
        dtype=step.precision,
        fixed_batch=fixed_batch,
        own_plan=step.outline.own_plan & set(topology.keys),
    )
    engine_mib, unsafe_marks = [(Plan(), listing.pool_mib)], ""
    if graph.own_plan:
        unsafe_marks = own.outline.unsafe_marks() if own.trained else ""
    if graph.own_plan and graph.mask(graph.plan).sum() == len(graph.own_plan):
        engine_mib.append((graph.plan, engine_pool_mib(own, batch)))
    return _Trace(graph, inputs.batch, engine_mib, unsafe_marks)


def _tensor_shapes(step: Step, listing: Listing, assembly: Assembly, batch: int) -> list[Shape]:
    for node in assembly.listed:
        if any(min(listing.shapes[tensor], default=1) < 1 for tensor in node.outputs):
            position = position_of(node.name)
            layer = node.name if position is None else step.network.nodes[position].name
            raise ShapeError(
                f"MXNet cannot tell the shapes of {node.kind} at layer {layer!r} without running "
                "it. End the model before that layer (until=, --until)."
            )
    count = sum(len(node.outputs) for node in listing.nodes)
    unread = {} if len(listing.shapes) == count else step.variable_shapes(batch)
    return [
        listing.shapes[tensor] if tensor in listing.shapes else unread[assembly.origins[tensor][0]]
        for tensor in range(count)
    ]


def _growth(
    step: Step, listing: Listing, batch: int, shapes: list[Shape]
) -> tuple[list[Shape], str]:
    """How each dimension grows with the batch: from a second listing, checked by a third."""
    still = [(0,) * len(shape) for shape in shapes]
    if step.inputs.fixed_batch:
        return still, step.inputs.fixed_batch
    far = 2 if batch > 2 else batch + 4
    try:
        second, third = (read_listing(step, other) for other in (batch + 1, far))
    except ModelError as error:
        return still, str(error).rstrip(".")
    if not listing.nodes == second.nodes == third.nodes:
        return still, "its operators change with the batch"
    triples = [(s, second.shapes.get(t, s), third.shapes.get(t, s)) for t, s in enumerate(shapes)]
    slopes = {}
    for here, above, check in set(triples):
        slope = tuple(more - n for n, more in zip(here, above, strict=False))
        expected = tuple(n + a * (far - batch) for n, a in zip(here, slope, strict=False))
        if len(here) != len(above) or expected != check or min(slope, default=0) < 0:
            return still, "not every shape grows evenly with the batch"
        slopes[here, above, check] = slope
    return [slopes[triple] for triple in triples], ""


def _dtypes(assembly: Assembly) -> tuple[list[str], list[Precision]]:
    """Each tensor's dtype, and its rule: found by casting the network to every precision."""
    step, origins, listing = assembly.step, assembly.origins, assembly.listing

    def inferred(network: Network, variables: dict[int, str]) -> list[str | None]:
        return network.infer_dtypes(variables, network.symbol_of(list(origins.values())))[1]

    def cast_to(precision: str) -> list[str | None]:
        try:
            return inferred(*cast(step.network, sorted(step.fed), step.dtypes, precision))
        except ModelError:
            return [None] * len(origins)

    own = dict(zip(origins, inferred(step.network, step.dtypes), strict=True))
    casts = zip(*map(cast_to, _PRECISIONS), strict=True)
    rules = {
        t: _PRECISION_RULES.get(found, "fixed") for t, found in zip(origins, casts, strict=True)
    }
    dtypes: list[str] = []
    precisions: list[Precision] = []
    for tensor in range(sum(len(node.outputs) for node in listing.nodes)):
        like = assembly.counterparts[tensor]
        dtype, rule = own[like] or "float32", rules[like]
        # The log has no dtypes, but its sizes overrule a gradient's counterpart where they differ.
        elements = math.prod(listing.shapes.get(tensor, ()))
        if tensor not in origins and 1024 <= elements < MOST_ELEMENTS:
            item_bytes = math.ceil(listing.kibibytes[tensor] * 1024 / elements)
            if item_bytes != ITEM_BYTES[dtype]:
                dtype, rule = _DTYPE_OF_SIZE[item_bytes], "fixed"
        dtypes.append(dtype)
        precisions.append(rule)
    return dtypes, precisions


def _flops(
    assembly: Assembly, shapes: list[Shape], growth: list[Shape], batch: int
) -> list[tuple[int, int]]:
    grown = [tuple(map(sum, zip(*pair, strict=True))) for pair in zip(shapes, growth, strict=True)]
    terms = []
    for listed in assembly.listed[: assembly.forward_count]:
        position = position_of(listed.name)
        if position is None or not is_alias(listed.name):
            terms.append((0, 0))
            continue
        here, above = (
            forward_flops(
                assembly.nodes[position],
                [each[tensor] for tensor in listed.inputs],
                [each[tensor] for tensor in listed.outputs],
            )
            for each in (shapes, grown)
        )
        terms.append((above - here, here - (above - here) * batch))
    return terms
