"""The estimates of time, on graphs that need no framework."""

from dataclasses import replace

import numpy as np
import pytest
from graphs import random_graph
from hypothesis import given
from hypothesis import strategies as st
from msgspec import structs

import memviz as mv
from memviz.core.rates import Work
from memviz.simulation import clock


@given(st.lists(st.tuples(st.floats(0, 1e-3), st.floats(0, 1e-3)), min_size=1, max_size=30))
def test_a_gpu_hides_the_host_as_a_queue_does(steps):
    graph, launched, ended = mv.zoo.graph("torch:gpt2").at(accumulate=True), 0.0, 0.0
    for kernel, host in steps:
        launched += host + graph.rates.launch
        ended = max(ended, launched) + kernel
    assert clock._elapsed(graph, *np.array(steps).T) == pytest.approx(ended)


def test_a_plans_python_shows_on_small_kernels_and_not_on_large_ones():
    def slowdown(**sizes):
        graph = mv.zoo.graph("torch:gpt2").at(accumulate=True, **sizes)
        return mv.simulate(graph, graph.plan_for(graph.select("gelu"))).slowdown

    assert slowdown(batch=2, length=16) > 0.5
    assert 0 < slowdown(batch=16, length=1024) < 0.05


def test_the_search_turns_away_from_what_is_slow_on_this_device(resnet50):
    def on(work):
        rates = resnet50.rates
        slowed = rates.per_second | {work: rates.per_second[work] / 30}
        return replace(resnet50, own_rates=structs.replace(rates, per_second=slowed))

    graphs, budget = [on(Work.BATCH_NORM), on(Work.CONVOLUTION)], "2.5GiB"
    plans = [mv.search_plan(each, budget, "quick") for each in graphs]
    for graph, own, other in zip(graphs, plans, plans[::-1], strict=True):
        assert mv.simulate(graph, own).slowdown < 0.8 * mv.simulate(graph, other).slowdown
    assert mv.simulate(resnet50, plans[0]).recompute > mv.simulate(resnet50, plans[1]).recompute


def test_times_are_for_the_card_that_is_named(resnet50):
    on_t4, on_a100 = (mv.explore(resnet50, capacity=e).profile for e in ("T4", "A100-40GB"))
    assert on_t4.seconds > 2 * on_a100.seconds
    assert on_t4.graph.timed == "Times are estimates for one T4."


@pytest.mark.parametrize("seed", range(5))
def test_more_recomputation_never_takes_less_time(seed):
    graph, dice = random_graph(seed), np.random.default_rng(seed)
    chosen = dice.random(graph.topology.forward_count)
    profiles = [mv.simulate(graph, graph.plan_for(chosen < share)) for share in (0, 0.3, 0.6, 1)]
    slowdowns = [each.slowdown for each in profiles]
    assert slowdowns == sorted(slowdowns)
    assert slowdowns[0] == 0 < slowdowns[-1]
