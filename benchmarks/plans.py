"""Our plans against mxnet-memonger's figures in `data/`. The least is confirmed by binding."""

import sys

import numpy as np

import memviz as mv
from benchmarks.common import engine_mib, heading, row, timed
from memviz.core.files import bundled, read_json

memonger = read_json(bundled("data") / "memonger.json")["mib"]
heading(
    "Network",
    "Plain",
    "memonger",
    "memviz",
    "Lower bound",
    "Search",
    "Recomputed in memonger's memory",
)
for name in sys.argv[1:] or memonger:
    graph, (symbol, inputs) = mv.zoo.graph(name), mv.zoo.build(name)
    least, seconds = timed(lambda graph=graph: mv.search_plan(graph, progress=False))
    ours, plain = (
        engine_mib(mv.apply(symbol, least, device="cpu"), inputs),
        mv.simulate(graph).peak_bytes >> 20,
    )
    within = mv.simulate(graph, mv.search_plan(graph, (memonger[name] + 1) << 20, progress=False))
    products = graph.flops * np.isin(
        [each.kind for each in graph.topology.forward], ["Convolution", "FullyConnected"]
    )
    share = products[within.rerun].sum() / products.sum()
    row(
        name,
        plain,
        memonger[name],
        ours,
        mv.lower_bound(graph) >> 20,
        f"{seconds:.0f} s",
        f"{share:.1%}",
    )
