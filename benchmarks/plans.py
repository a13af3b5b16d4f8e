"""Our plans against mxnet-memonger's figures in `data/`. The least is confirmed by binding."""

import sys

import numpy as np

import memviz as mv
from benchmarks.common import engine_mib, heading, row, timed
from memviz.support.files import bundled, read_json


def products_recomputed(graph: mv.Graph, mib: int) -> str:
    """The share of convolution and dense FLOPs that run twice within that memory."""
    if mv.simulate(graph).peak_bytes >> 20 <= mib:
        return "0%"
    within = mv.simulate(graph, mv.search_plan(graph, (mib + 1) << 20, progress=False))
    kinds = [each.kind for each in graph.topology.forward]
    products = graph.flops * np.isin(kinds, ["Convolution", "FullyConnected"])
    return f"{products[within.rerun].sum() / products.sum():.0%}"


memonger = read_json(bundled("data") / "memonger.json")["mib"]
heading(
    "Network",
    "Plain",
    "memonger",
    "memviz",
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
    row(
        name,
        plain,
        memonger[name],
        ours,
        f"{seconds:.0f} s",
        products_recomputed(graph, memonger[name]),
    )
