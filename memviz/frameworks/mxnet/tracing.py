"""Tracing: a Graph from the engine's listings of a step at three batch sizes."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.core.tensor_types import Precision
from memviz.core.workload import Workload
from memviz.frameworks import worker
from memviz.frameworks.mxnet.assembly import Assembly
from memviz.frameworks.mxnet.dtypes import cast
from memviz.frameworks.mxnet.flops import forward_flops
from memviz.frameworks.mxnet.inputs import MOST_ELEMENTS, channels_hint
from memviz.frameworks.mxnet.library import ENGINE_SETTINGS
from memviz.frameworks.mxnet.listing import LOG_SETTINGS, engine_pool_mib, read_listing, shapes_at
from memviz.frameworks.mxnet.network import Network, is_alias, position_of
from memviz.frameworks.mxnet.portable import PortableSymbol
from memviz.frameworks.mxnet.step import SymbolStep
from memviz.frameworks.sketch import Sketch, Value, graph_from
from memviz.support.collector import without_collecting
from memviz.support.errors import ModelError, ShapeError, TrainingWarning, warn
from memviz.support.units import ITEM_BYTES, MIB, Shape

T = TypeVar("T")

_SECONDS_A_TRACE = 600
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


def trace_all(workloads: Sequence[Workload], *, resizable: bool = True) -> Iterator[Graph]:
    """Trace workloads in one child process, and hold each graph against the engine's figure.

    It takes half the time if the graphs need no other batch or dtype.
    """
    from memviz.simulation.profile import Profile  # the child has no use for the compiler

    with without_collecting():
        sources = [PortableSymbol.of(each) for each in workloads]
    for traced in read_in_child(partial(_trace, resizable=resizable), sources):
        graph, batch, engine_mib, unsafe_marks = traced
        if unsafe_marks:
            warn(
                f"{graph.name} is marked to recompute {unsafe_marks}. As it is, it fails or trains "
                "wrongly. `apply` with a new plan from this graph replaces its marks.",
                TrainingWarning,
            )
        for plan, theirs in engine_mib:
            if (
                ours := Profile(graph, plan, graph.allocator, staged=False).engine_bytes // MIB
            ) != theirs:
                raise ModelError(
                    f"For {graph.name} at batch {graph.batch}, memviz counts {ours:,} MiB and "
                    f"MXNet {theirs:,} MiB, so its figures would be wrong. An operator may reuse "
                    "memory in a way that memviz does not know: end the model before an unusual "
                    "layer (until=, --until)."
                )
        yield graph.resized(batch)


def read_in_child(
    read: Callable[[PortableSymbol], T], sources: list[PortableSymbol]
) -> Iterator[T]:
    shared = not any(each.custom_operators or each.settings.loss is not None for each in sources)
    settings, timeout = ENGINE_SETTINGS | LOG_SETTINGS, _SECONDS_A_TRACE * len(sources)
    return worker.stream(partial(map, read, sources), settings, timeout, shared=shared)


@without_collecting()
def _trace(source: PortableSymbol, *, resizable: bool = True) -> _Trace:
    own = SymbolStep.of(source)
    hint = channels_hint(own.network, own.inputs.shapes)
    try:
        found = _trace_step(
            own, source.settings.name or "model", (hint,) if hint else (), resizable
        )
    except ShapeError as error:
        raise ShapeError(f"{error} {hint}".strip()) from None
    return found._replace(graph=dataclasses.replace(found.graph, is_block=source.is_block))


def _trace_step(own: SymbolStep, name: str, doubts: tuple[str, ...], resizable: bool) -> _Trace:
    step, inputs = own.under(Plan()), own.inputs
    fits_engine = inputs.fixed_batch or inputs.largest_sample * (inputs.batch + 1) < MOST_ELEMENTS
    batch = inputs.batch if fits_engine else min(inputs.batch, 3)
    listing = read_listing(step, batch)
    assembly = Assembly(step, listing)
    shapes, dtypes = _tensor_shapes(assembly, batch), _dtypes(assembly, resizable)
    is_wanted = resizable or not fits_engine

    def sketch_at(other: int) -> Sketch:
        if other == batch:
            return _sketch(assembly, shapes, dtypes)
        resized = shapes_at(step, other, listing)
        return _sketch(assembly, [resized.get(t, s) for t, s in enumerate(shapes)], dtypes)

    graph = graph_from(
        sketch_at,
        batch,
        fixed_batch=inputs.fixed_batch or ("" if is_wanted else "no other was asked for"),
        name=name,
        doubts=doubts,
        framework="mxnet",
        dtype=step.precision,
        own_plan=step.outline.own_plan & {each.key for each in assembly.operators},
    )
    if graph.fixed_batch and batch != inputs.batch:
        raise ShapeError(
            f"The batch is too large for MXNet, and cannot be scaled: {graph.fixed_batch}."
        )
    engine_mib, unsafe_marks = [(Plan(), listing.pool_mib)], ""
    if graph.own_plan:
        unsafe_marks = own.outline.unsafe_marks() if own.trained else ""
    if graph.own_plan and graph.mask(graph.plan).sum() == len(graph.own_plan):
        engine_mib.append((graph.plan, engine_pool_mib(own, batch)))
    return _Trace(graph, inputs.batch, engine_mib, unsafe_marks)


def _sketch(assembly: Assembly, shapes: list[Shape], dtypes: list[tuple[str, Precision]]) -> Sketch:
    operators = list(assembly.operators)
    for at, listed in enumerate(assembly.listed[: assembly.forward_count]):
        if (position := position_of(listed.name)) is not None and is_alias(listed.name):
            read, written = ([shapes[t] for t in each] for each in (listed.inputs, listed.outputs))
            flops = forward_flops(assembly.nodes[position], read, written)
            operators[at] = replace(operators[at], flops=(0, flops))
    parts = zip(assembly.names_and_roles, shapes, dtypes, strict=True)
    return Sketch(
        operators=operators,
        values=[Value(*identity, shape, *dtype) for identity, shape, dtype in parts],
        forward_count=assembly.forward_count,
        results=(*assembly.outputs, *assembly.parameter_gradients),
        fingerprint=assembly.step.outline.fingerprint,
        recomputation="mirror",
    )


def _tensor_shapes(assembly: Assembly, batch: int) -> list[Shape]:
    step, listing, count = assembly.step, assembly.listing, assembly.tensor_count
    for node in assembly.listed:
        if any(min(listing.shapes[tensor], default=1) < 1 for tensor in node.outputs):
            position = position_of(node.name)
            layer = node.name if position is None else step.network.nodes[position].name
            raise ShapeError(
                f"MXNet cannot tell the shapes of {node.kind} at layer {layer!r} without running "
                "it. End the model before that layer (until=, --until)."
            )
    unread = {} if len(listing.shapes) == count else step.variable_shapes(batch)
    return [
        listing.shapes[tensor] if tensor in listing.shapes else unread[assembly.origins[tensor][0]]
        for tensor in range(count)
    ]


def _dtypes(assembly: Assembly, resizable: bool) -> list[tuple[str, Precision]]:
    """Each tensor's dtype, and its rule: found by casting the network to every precision."""
    step, origins, listing = assembly.step, assembly.origins, assembly.listing

    def inferred(network: Network, variables: dict[int, str]) -> list[str | None]:
        return network.infer_dtypes(variables, network.symbol_of(list(origins.values())))[1]

    def cast_to(precision: str) -> list[str | None]:
        if {*own.values()} == {precision} == {"float32"}:
            return list(own.values())
        try:
            return inferred(*cast(step.network, sorted(step.fed), step.dtypes, precision))
        except ModelError:
            return [None] * len(origins)

    own = dict(zip(origins, inferred(step.network, step.dtypes), strict=True))
    casts = zip(*map(cast_to, _PRECISIONS), strict=True) if resizable else [()] * len(origins)
    rules = {
        t: _PRECISION_RULES.get(found, "fixed") for t, found in zip(origins, casts, strict=True)
    }
    dtypes: list[tuple[str, Precision]] = []
    for tensor in range(assembly.tensor_count):
        like = assembly.counterparts[tensor]
        dtype, rule = own[like] or "float32", rules[like]
        # The log has no dtypes, but its sizes overrule a gradient's counterpart where they differ.
        elements = math.prod(listing.shapes.get(tensor, ()))
        if tensor not in origins and 1024 <= elements < MOST_ELEMENTS:
            item_bytes = math.ceil(listing.kibibytes[tensor] * 1024 / elements)
            if item_bytes != ITEM_BYTES[dtype]:
                dtype, rule = _DTYPE_OF_SIZE[item_bytes], "fixed"
        dtypes.append((dtype, rule))
    return dtypes
