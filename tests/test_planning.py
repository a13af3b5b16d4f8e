"""The planner against exhaustive search and the classics."""

import itertools
import statistics
from functools import cache

import pytest
from graphs import every_plan, figures, random_graph

import memviz as mv
from memviz.planning import population, replay_bound, search

MIB = 1 << 20


@pytest.mark.parametrize("recomputation", ["mirror", "replay"])
@pytest.mark.parametrize("seed", range(4))
def test_the_search_finds_the_optimum_and_the_bound_lies_below_it(seed, recomputation):
    graph = random_graph(seed, recomputation, length=9)
    everything = every_plan(graph)
    assert figures(graph, mv.search_plan(graph)) == min(everything)[:2]
    assert 0.5 < mv.lower_bound(graph) / min(live for _, _, live in everything) <= 1


@pytest.mark.parametrize("most_rows", [2, 2000])
def test_the_bound_of_a_replay_is_never_above_the_optimum_and_mostly_on_it(monkeypatch, most_rows):
    monkeypatch.setattr(replay_bound, "_MOST_ROWS", most_rows)
    shares = [mv.lower_bound(random_graph(n, length=9)) / least_live(n) for n in range(30)]
    assert max(shares) == 1
    assert statistics.median(shares) > 0.95


@cache
def least_live(seed):
    return min(live for _, _, live in every_plan(random_graph(seed, length=9)))


@pytest.mark.parametrize("name", ["torch:gpt2", "torch:llama-3-8b-lora", "paddle:se-resnext-50"])
def test_quick_plans_of_replays_are_proven_within_5_percent(name):
    graph = mv.zoo.graph(name)
    assert (
        1 <= figures(graph, mv.search_plan(graph, effort="quick"))[0] / mv.lower_bound(graph) < 1.05
    )


@pytest.mark.slow
def test_resnet_200_passes_the_best_plans_known_before():
    graph = mv.zoo.graph("resnet-200")
    assert figures(graph, mv.search_plan(graph, effort="quick"))[0] // MIB <= 2268
    assert figures(graph, mv.search_plan(graph))[0] // MIB <= 1845


def test_the_plan_does_not_depend_on_the_cores(resnet50, monkeypatch):
    monkeypatch.setitem(
        search.EFFORTS, "normal", search.EFFORTS["normal"]._replace(candidates=8_000)
    )
    plans = set()
    for cores in (1, 7):
        monkeypatch.setattr(search, "core_count", lambda cores=cores: cores)
        plans.add(mv.search_plan(resnet50))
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
    assert (curve["slowdown"].diff()[1:] > 0).all()
    assert (curve["peak_bytes"].diff()[1:] < 0).all()
    assert [figures(resnet50, plan)[0] for plan in curve["plan"]] == curve["peak_bytes"].tolist()
    assert (curve["gap"] >= 0).all()


def test_views_show_the_bound_only_where_it_is_close(resnet50):
    for graph, is_shown in ((resnet50, False), (mv.zoo.graph("torch:gpt2"), True)):
        curve = mv.frontier(graph, "quick")
        legend = [each.get_text() for each in mv.plot.frontier(curve).get_legend().texts]
        shown = ["lower_bound" in repr(curve), "Gap" in mv.to_latex(curve), "lower bound" in legend]
        assert shown == [is_shown] * 3
