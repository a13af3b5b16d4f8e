"""Simulating, tracing and searching, against binding."""

import sys
from functools import partial

import mxnet as mx

import memviz as mv
from benchmarks.common import engine_mib, heading, interleaved, row, simple_bind, timed
from memviz import memonger

ROUNDS = 5
graph, (symbol, inputs) = mv.zoo.graph("resnet-200"), mv.zoo.build("resnet-200")
plans = [mv.stage_plan(graph, [2, a, b, 1]) for a in range(1, 11) for b in range(1, 11)]


def by_binding(plan: mv.Plan) -> int:
    return engine_mib(mv.apply(symbol, plan, device="cpu"), inputs)


def papers_search() -> mv.Plan:
    return mv.classics.sublinear(graph, mv.classics.search_threshold(graph, by_binding))


def bind() -> None:
    simple_bind(symbol, inputs)


def simulate() -> None:
    for plan in plans:
        mv.simulate(graph, plan)


def resize() -> None:
    for batch in range(1, len(plans) + 1):
        mv.simulate(graph.at(batch=batch))


works = {
    "One `simple_bind`": bind,
    "`simulate`, a new plan each time": simulate,
    "`graph.at(batch=)` and `simulate`": resize,
    "`memonger.get_cost`": lambda: memonger.get_cost(symbol, **inputs) and None,
    "`trace`, after the first": lambda: mv.trace(symbol, inputs) and None,
    "`search_plan`, quick": partial(mv.search_plan, graph, effort="quick"),
    "`memonger.search_plan`": partial(memonger.search_plan, symbol, **inputs),
    "The paper's search, scored by binding": papers_search,
}
# Waiting, so that a bind's zero-filling is not charged to what comes next.
times = interleaved(list(works.values()), ROUNDS, between=mx.nd.waitall)
heading("On resnet-200", "Time", "In binds", "Peak (MiB)")
for (name, work), total in zip(works.items(), times, strict=True):
    seconds, found = total / (len(plans) if work in (simulate, resize) else 1), work()
    ratio = f"{seconds / times[0]:.1f}" if seconds >= times[0] else f"1/{times[0] / seconds:.0f}"
    found = mv.apply(symbol, found, device="cpu") if isinstance(found, mv.Plan) else found
    peak = "" if found is None else engine_mib(found, inputs)
    row(name, f"{1000 * seconds:,.{2 if seconds < 0.01 else 0}f} ms", ratio, peak)

heading("Network", "Operators", "Trace", "Quick search", "Plain (MiB)", "Planned (MiB)")
for model in sys.argv[1:] or ("lstm-64", "lstm-1000"):
    long, tracing = timed(partial(mv.trace, mv.zoo.workload(model)))
    plan, searching = timed(partial(mv.search_plan, long, effort="quick", progress=False))
    peaks = (mv.simulate(long, each).peak_bytes >> 20 for each in (mv.Plan(), plan))
    row(long.name, len(long.operators), f"{tracing:.1f} s", f"{searching:.1f} s", *peaks)
