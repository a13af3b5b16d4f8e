"""The planner against exhaustive search, the classics and the engine."""

import itertools
import json

import engine
import numpy as np
import pytest
from engine import MIB
from networks import PLAIN_PIECES, mlp, random_network, small_resnet, sym, trace_many

import memviz as mv
from memviz import memonger
from memviz.planning import population, search
from memviz.planning.frontier import classic_profiles

pytestmark = pytest.mark.xdist_group("planning")


@pytest.fixture(scope="module")
def exhausted():
    """Small graphs, each with the peak and the recomputation of every plan there is."""
    graphs = trace_many(random_network(seed, PLAIN_PIECES, length=6) for seed in range(30))
    found = []
    for graph in [each for each in graphs if 8 <= each.topology.forward_count <= 12][:12]:
        masks = itertools.product([False, True], repeat=graph.topology.forward_count)
        profiles = (mv.simulate(graph, graph.plan_for(np.array(mask))) for mask in masks)
        found.append(
            (graph, {(p.peak_bytes, round(p.recompute, 9), p.live_bytes) for p in profiles})
        )
    assert len(found) == 12
    return found


def figures(graph, plan):
    profile = mv.simulate(graph, plan)
    return profile.peak_bytes, round(profile.recompute, 9)


def test_least_memory_then_least_recomputation_is_the_optimum(exhausted):
    for graph, everything in exhausted:
        assert figures(graph, mv.search_plan(graph)) == min(everything)[:2]


def test_least_recomputation_within_every_budget_is_the_optimum(exhausted):
    for graph, everything in exhausted:
        for budget in sorted({peak for peak, _, _ in everything})[:4]:
            peak, recompute = figures(graph, mv.search_plan(graph, budget))
            assert peak <= budget
            assert recompute == min(cost for each, cost, _ in everything if each <= budget)


def test_no_plan_goes_below_the_bound_and_the_best_come_near_it(exhausted):
    ratios = [
        mv.lower_bound(graph) / min(live for _, _, live in everything)
        for graph, everything in exhausted
    ]
    assert 0.6 < min(ratios) <= max(ratios) <= 1


@pytest.mark.parametrize(
    "name", [n for n in mv.zoo.names() if n != "resnet-1000" and not mv.zoo.graph(n).what_if]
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


def test_resnet_200_passes_the_best_plans_known_before():
    graph = mv.zoo.graph("resnet-200")
    assert figures(graph, mv.search_plan(graph, effort="quick"))[0] // MIB <= 2268
    assert figures(graph, mv.search_plan(graph))[0] // MIB <= 1845


def test_the_plan_does_not_depend_on_the_cores(small, monkeypatch):
    monkeypatch.setitem(
        search.EFFORTS, "normal", search.EFFORTS["normal"]._replace(candidates=20_000)
    )
    plans = set()
    for cores in (1, 7):
        monkeypatch.setattr(search, "core_count", lambda cores=cores: cores)
        plans.add(mv.search_plan(small[2]))
    assert len(plans) == 1


def test_an_interrupt_returns_the_best_so_far(resnet50, monkeypatch):
    rounds, real = itertools.count(), population.Population._round

    def interrupted(*arguments):
        if next(rounds) == 3:
            raise KeyboardInterrupt
        return real(*arguments)

    monkeypatch.setattr(population.Population, "_round", interrupted)
    with pytest.warns(UserWarning, match="best found so far"):
        plan = mv.search_plan(resnet50, effort="thorough")
    assert figures(resnet50, plan) <= figures(resnet50, mv.classics.sublinear(resnet50))


def test_an_interrupt_among_the_seeds_returns_the_best_of_those_before(resnet50, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(search, "seed_plans", interrupted)
    with pytest.warns(UserWarning, match="best found so far"):
        plan = mv.search_plan(resnet50)
    assert figures(resnet50, plan) <= figures(resnet50, mv.classics.sublinear(resnet50))
    with pytest.warns(UserWarning, match="best found so far"):
        assert len(mv.frontier(resnet50)) > 1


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


def test_an_unmet_budget_gives_the_least_reached_which_can_be_asked_for(resnet50):
    least = figures(resnet50, mv.search_plan(resnet50, effort="quick"))[0]
    with pytest.raises(
        mv.BudgetError, match=f"{least:,} bytes.*holds.*recomputed.*No plan can go below"
    ):
        mv.search_plan(resnet50, "100MiB", "quick")
    assert figures(resnet50, mv.search_plan(resnet50, least, "quick"))[0] <= least
    assert mv.search_plan(resnet50, "5GiB") == mv.Plan()


def test_the_frontier_falls_and_each_point_is_a_plan(resnet50):
    curve = mv.frontier(resnet50, "quick")
    assert len(curve) > 20
    assert curve["recompute"].iloc[0] == 0
    assert (curve["recompute"].diff()[1:] >= 0).all()
    assert (curve["peak_bytes"].diff()[1:] < 0).all()
    assert [figures(resnet50, plan)[0] for plan in curve["plan"]] == curve["peak_bytes"].tolist()
    assert (curve["gap"] >= 0).all()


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
