"""The simulation and the quick search, against binding."""

import resource
import sys

import mxnet as mx

import memviz as mv
from benchmarks.common import engine_mib, heading, median_seconds, row, simple_bind, timed

graph, (symbol, inputs) = mv.zoo.graph("resnet-200"), mv.zoo.build("resnet-200")
mv.search_plan(mv.zoo.graph("vgg-fcn"), effort="quick")  # loads the compiled code
binds = []
for _ in range(9):
    binds.append(timed(lambda: simple_bind(symbol, inputs))[1])
    mx.nd.waitall()  # so that one bind's zero-filling is not charged to the next
bind = sorted(binds)[4]

quick, searching = timed(lambda: mv.search_plan(graph, effort="quick"))
plans = [mv.stage_plan(graph, [2, a, b, 1]) for a in range(1, 13) for b in range(1, 13)]
simulating = median_seconds(lambda plan: mv.simulate(graph, plan).peak_bytes, plans)
resizing = median_seconds(lambda batch: mv.simulate(graph.at(batch=batch)), range(1, 32))


def by_binding(plan: mv.Plan) -> int:
    return engine_mib(mv.apply(symbol, plan, device="cpu"), inputs)


threshold, classic = timed(lambda: mv.classics.search_threshold(graph, by_binding))
heading("On resnet-200", "Time", "In binds", "Peak (MiB)")
for name, seconds, plan in (
    ("One `simple_bind`", bind, None),
    ("`simulate`, a new plan each time", simulating, None),
    ("`graph.at(batch=)` and `simulate`", resizing, None),
    ("`search_plan`, quick", searching, quick),
    ("The paper's search, scored by binding", classic, mv.classics.sublinear(graph, threshold)),
):
    ratio = f"{seconds / bind:.1f}" if seconds >= bind else f"1/{bind / seconds:.0f}"
    row(name, f"{1000 * seconds:,.2f} ms", ratio, "" if plan is None else by_binding(plan))

heading("Network", "Operators", "Quick search", "Plain (MiB)", "Planned (MiB)")
for model in sys.argv[1:] or ("lstm-64", "lstm-1000"):
    long = mv.trace(model)
    plan, searching = timed(lambda long=long: mv.search_plan(long, effort="quick", progress=False))
    peaks = (mv.simulate(long, each).peak_bytes >> 20 for each in (mv.Plan(), plan))
    row(long.name, len(long.operators), f"{searching:.1f} s", *peaks)
print(
    f"\nThis process held at most {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10:,} MiB."
)
