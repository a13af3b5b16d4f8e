"""The planner against exhaustive search and the engine."""

import json

import engine
import numpy as np
import pytest
from engine import MIB
from graphs import every_plan, figures
from networks import PLAIN_PIECES, mlp, random_network, small_resnet, sym, trace_many

import memviz as mv
from memviz import memonger
from memviz.planning.frontier import classic_profiles

pytestmark = pytest.mark.xdist_group("planning")


@pytest.fixture(scope="module")
def exhausted():
    """Small graphs, each with the peak and the extra time of every plan there is."""
    graphs = trace_many(random_network(seed, PLAIN_PIECES, length=6) for seed in range(30))
    small = [each for each in graphs if 8 <= each.topology.forward_count <= 12][:12]
    assert len(small) == 12
    return [(graph, every_plan(graph)) for graph in small]


def test_least_memory_then_least_time_is_the_optimum(exhausted):
    for graph, everything in exhausted:
        assert figures(graph, mv.search_plan(graph)) == min(everything)[:2]


def test_least_time_within_every_budget_is_the_optimum(exhausted):
    for graph, everything in exhausted:
        for budget in sorted({peak for peak, _, _ in everything})[:4]:
            peak, slowdown = figures(graph, mv.search_plan(graph, budget))
            assert peak <= budget
            assert slowdown == min(cost for each, cost, _ in everything if each <= budget)


def test_no_plan_goes_below_the_bound_and_the_best_come_near_it(exhausted):
    ratios = [
        mv.lower_bound(graph) / min(live for _, _, live in everything)
        for graph, everything in exhausted
    ]
    assert 0.6 < min(ratios) <= max(ratios) <= 1


@pytest.mark.parametrize(
    "name",
    [n for n in mv.zoo.names() if n != "resnet-1000" and mv.zoo.graph(n).framework == "mxnet"],
)
def test_a_quick_plan_beats_every_classic_and_the_engine_confirms_it(name):
    graph, (symbol, inputs) = mv.zoo.graph(name), mv.zoo.build(name)
    profile = mv.simulate(graph, mv.search_plan(graph, effort="quick"))
    assert (
        mv.lower_bound(graph)
        <= profile.peak_bytes
        <= min(p.peak_bytes for p in classic_profiles(graph).values())
    )
    assert profile.peak_bytes // MIB == engine.pool_mib(mv.apply(symbol, profile.plan), inputs)


def test_what_must_not_run_twice_and_what_is_pinned_is_never_chosen():
    def noisy(x):
        return sym.LeakyReLU(sym.Dropout(x) + sym.random.normal_like(x), act_type="rrelu")[0]

    symbol = mlp(*[noisy, sym.tanh, sym.relu] * 4)
    graph = mv.trace(symbol, {"data": (256, 32)})
    chosen = graph.mask(mv.search_plan(graph, effort="quick", keep=["dense1", "tanh*"]))
    assert chosen.any()
    assert not (chosen & graph.select(["Dropout", "_random*", "LeakyReLU", "dense1", "tanh"])).any()
    forced = mv.Plan(
        frozenset(op.key for op in graph.operators if op.kind == "_random_normal_like")
    )
    for use in (lambda: mv.simulate(graph, forced), lambda: mv.apply(symbol, forced)):
        with pytest.raises(mv.PlanError, match="draws random numbers"):
            use()


def test_the_do_mirror_rule_is_the_engines():
    symbol, inputs = small_resnet(batch=1024)
    table = mv.compare(mv.trace(symbol, inputs), "quick")["peak_bytes"] // MIB
    assert table["DO_MIRROR"] == engine.pool_mib(symbol, inputs, MXNET_BACKWARD_DO_MIRROR="1")
    assert table["in-place only"] == engine.pool_mib(symbol, inputs, NNVM_EXEC_MATCH_RANGE="0")
    assert (
        table["no optimization"]
        >= table["never freeing"]
        > table["in-place only"]
        > table["sharing"]
    )
    assert table.idxmin() == "memviz"


def test_make_mirror_plan_is_algorithm_3():
    x = sym.var("data")
    for index in range(9):  # each layer writes 1 MiB, and may be kept
        x = sym.FullyConnected(x, num_hidden=1024, name=f"dense{index}")
        x._set_attr(mirror_stage="True")
    info = {}
    planned = memonger.make_mirror_plan(x, 2, info, data=(256, 1024))
    layers = [node for node in json.loads(planned.tojson())["nodes"] if node["op"] != "null"]
    kept = [node["name"] for node in layers if "__force_mirroring__" not in node["attrs"]]
    assert (kept, info) == (
        ["dense2", "dense5", "dense8"],
        {"max_size": 3 * MIB, "save_size": 3 * MIB},
    )


def test_a_memonger_script_runs_and_its_batch_1_plan_serves_any_batch():
    symbol, large = small_resnet()[0], {"data": (1024, 3, 64, 64)}
    planned = memonger.search_plan(symbol, ntrial=1, data=(1, 3, 64, 64))
    assert (
        memonger.get_cost(planned, **large)
        == engine.pool_mib(planned, large)
        < 0.5 * engine.pool_mib(symbol, large)
    )
    halved = memonger.get_cost(symbol, {"data": np.float16}, **large)
    assert halved == pytest.approx(engine.pool_mib(symbol, large) / 2, rel=0.05)


def test_a_plan_survives_rebuilding_and_resizing_its_model(tmp_path):
    def build(batch):  # automatic names count on from one build to the next
        return mv.trace(mlp(sym.relu, sym.tanh, sym.relu), {"data": (batch, 8)})

    first = build(1)
    first.plan_for(first.select(["relu", "tanh"])).save(tmp_path / "plan.json")
    second = build(64)
    assert first.operators[1].name != second.operators[1].name
    assert (second.mask(tmp_path / "plan.json") == second.select(["relu", "tanh"])).all()


def test_a_plan_for_another_model_says_what_differs(small, resnet50):
    plan = mv.classics.sublinear(resnet50)
    with pytest.raises(mv.PlanError, match="53 Convolution where this one has 24"):
        mv.simulate(small[2], plan)
    with pytest.raises(mv.PlanError, match="wired differently"):
        mv.apply(small_resnet(depths=(4, 3))[0], mv.classics.sublinear(small[2]))
