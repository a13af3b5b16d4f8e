"""Real training under three plans: memory and time, predicted against measured."""

import sys

import memviz as mv
from benchmarks.common import heading, row

BATCHES = {"resnet-50": 8, "aognet-cifar": 64}

for name in sys.argv[1:] or BATCHES:
    batch = BATCHES[name]
    graph = mv.zoo.graph(name, batch=batch)
    plain = mv.simulate(graph).peak_bytes
    plans = {
        f"{share:.0%} of plain": mv.search_plan(graph, int(share * plain), "quick")
        for share in (0.6, 0.35)
    }
    plans["least"] = mv.search_plan(graph, effort="quick")
    results = mv.measure_each(name, plans=plans, batch=batch, calibrate=True, progress=False)
    first = results["least"]
    heading(
        f"{name}, batch {batch}, on {first.device} ({first.device_name})",
        *(
            "Predicted",
            "Measured",
            "Workspace",
            "Process",
            "Step",
            "Extra time predicted",
            "measured",
        ),
    )
    for label, run in {
        "plain": first.plain,
        **{each: results[each].planned for each in plans},
    }.items():
        sizes = (run.predicted_bytes, run.measured_bytes, run.workspace_bytes, run.process_bytes)
        step = f"{run.step_seconds:.2f} s (spread {run.spread_seconds:.2f})"
        extra = (
            (f"{run.predicted_slowdown:.0%}", f"{results[label].slowdown:.0%}")
            if label in plans
            else ("", "")
        )
        row(label, *(f"{size / 2**20:,.1f}" for size in sizes), step, *extra)
