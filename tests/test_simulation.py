"""The simulation against MXNet's engine, and against checks that share none of its code."""

import engine
import numpy as np
import pytest
from engine import MIB
from networks import random_network, random_plan, trace_many

import memviz as mv
from memviz.core.topology import NOBODY

SEEDS = range(60)


@pytest.fixture(scope="module")
def cases():
    models = [random_network(seed) for seed in SEEDS]
    return [(*model, graph) for model, graph in zip(models, trace_many(models), strict=True)]


pytestmark = pytest.mark.xdist_group("simulation")


@pytest.mark.parametrize("seed", SEEDS)
def test_pool_and_order_equal_the_engines_under_random_plans(cases, seed):
    symbol, inputs, graph = cases[seed]
    for plan in [mv.Plan(), *(random_plan(graph, seed * 10 + n) for n in range(4))]:
        planned, profile = mv.apply(symbol, plan), mv.simulate(graph, plan)
        kinds = [graph.operators[position].kind for position in profile.operators]
        assert list(zip(kinds, profile.is_rerun, strict=True)) == engine.order(planned, inputs)
        assert profile.engine_bytes // MIB == engine.pool_mib(planned, inputs)


@pytest.mark.parametrize("seed", SEEDS[:15])
def test_in_place_only_equals_the_engine_without_sharing(cases, seed):
    symbol, inputs, graph = cases[seed]
    ours = mv.simulate(graph, allocator="in-place").engine_bytes // MIB
    assert ours == engine.pool_mib(symbol, inputs, NNVM_EXEC_MATCH_RANGE="0")


@pytest.mark.parametrize("seed", SEEDS[:15])
def test_another_batch_equals_binding_at_it(cases, seed):
    symbol, _, graph = cases[seed]
    ours = mv.simulate(graph.at(batch=333)).engine_bytes // MIB
    assert ours == engine.pool_mib(symbol, {"data": (333, 8, 16, 16)})


@pytest.mark.parametrize("allocator", ["pool", "last-use", "in-place", "never-free", "none"])
def test_every_read_finds_its_value_in_memory(cases, allocator):
    """Replay the step, value by value. If two live tensors shared a block, one would be lost."""
    for seed, (_, _, graph) in enumerate(cases):
        profile = mv.simulate(graph, random_plan(graph, seed), allocator=allocator)
        topology, recomputed = graph.topology, graph.mask(profile.plan)
        born = {
            (row.start, tensor): row.block
            for row, tensor in zip(
                profile.tensors().itertuples(), profile.lifetimes.tensors, strict=True
            )
        }
        memory, homes = {}, {}
        for step, (position, again) in enumerate(
            zip(profile.operators, profile.is_rerun, strict=True)
        ):
            operator = graph.operators[position]
            twins = again or (operator.gradient_of != NOBODY and recomputed[operator.gradient_of])

            def version(tensor, twins=twins, topology=topology, recomputed=recomputed):
                writer = topology.producers[tensor]
                return tensor, bool(twins and 0 <= writer < len(recomputed) and recomputed[writer])

            for tensor in (each for each in operator.reads if topology.transient[each]):
                block, value = homes[version(tensor)]
                assert memory[block] == value
            for index, tensor in enumerate(operator.outputs):
                if (step, tensor) in born:
                    block = born[step, tensor]
                    assert graph.nbytes[tensor] <= profile.block_bytes[block]
                    memory[block], homes[tensor, again] = (step, tensor), (block, (step, tensor))
                elif topology.transient[tensor]:
                    [view] = [
                        each for each in operator.reuses if each.view and each.output == index
                    ]
                    homes[tensor, again] = homes[version(operator.inputs[view.input])]
        for tensor in (each for each in topology.results if topology.transient[each]):
            block, value = homes[tensor, False]
            assert memory[block] == value


def test_lifetimes_never_overlap_in_a_block_and_add_up_to_the_curve(cases):
    for seed, (_, _, graph) in enumerate(cases):
        profile = mv.simulate(graph, random_plan(graph, seed))
        curve = np.zeros(profile.steps, dtype=np.int64)
        for _, rows in profile.tensors().groupby("block"):
            assert (rows["start"].to_numpy()[1:] >= rows["end"].to_numpy()[:-1]).all()
            for start, end, nbytes in rows[["start", "end", "bytes"]].to_numpy():
                curve[start:end] += nbytes
        assert (curve == profile.curve).all()
        assert profile.at_peak()["bytes"].sum() == profile.live_bytes == curve.max()
        assert profile.breakdown()["bytes"].sum() == profile.total_bytes
        assert mv.lower_bound(graph) <= profile.live_bytes <= profile.peak_bytes


def test_no_optimization_gives_every_tensor_its_own_memory(resnet50):
    transient = np.array(resnet50.topology.transient)
    assert mv.simulate(resnet50, allocator="none").peak_bytes == resnet50.nbytes[transient].sum()


def test_detail_waits_until_it_is_asked_for(resnet50):
    profile = mv.simulate(resnet50)
    assert profile.total_bytes > profile.peak_bytes > 0
    assert "lifetimes" not in vars(profile)
