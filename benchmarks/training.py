"""Real training under three plans: memory and time, predicted against measured."""

import statistics
import sys

import memviz as mv
from benchmarks.common import heading, row
from memviz.measuring.harness import Bench

BATCHES = {"resnet-50": 8, "aognet-cifar": 32}
ROUNDS = 7

for name in sys.argv[1:] or BATCHES:
    bench = Bench(name, None, None, batch=BATCHES[name], steps=2, calibrate=True, progress=False)
    estimated, plain = bench.graph, mv.simulate(bench.graph).peak_bytes
    plans = {
        f"{share:.0%} of plain": mv.search_plan(estimated, int(share * plain), "quick")
        for share in (0.6, 0.35)
    }
    plans = {"plain": mv.Plan(), **plans, "least": mv.search_plan(estimated, effort="quick")}
    runs = {label: each.planned for label, each in bench.compare(plans)}
    times = bench.step_times(plans.values(), ROUNDS)
    heading(
        f"{name}, batch {estimated.batch}, on {bench.trial.device.name}",
        *("Predicted", "Measured", "Workspace", "Process", "Step"),
        *("Extra time", "Estimated", "Calibrated"),
    )
    for label, run in runs.items():
        sizes = (run.predicted_bytes, run.measured_bytes, run.workspace_bytes, run.process_bytes)
        own = times[plans[label]]
        ratios = [each / base for each, base in zip(own, times[mv.Plan()], strict=True)]
        guesses = (mv.simulate(each, plans[label]).slowdown for each in (estimated, bench.graph))
        extra = (f"{each:+z.0%}" for each in (statistics.median(ratios) - 1, *guesses))
        step = f"{statistics.median(own):.2f} s"
        row(label, *(f"{size / 2**20:,.1f}" for size in sizes), step, *extra)
