"""What fits, and sweeps."""

import engine
import pytest
from engine import MIB
from networks import small_resnet

import memviz as mv


def total(graph, plan, batch):
    return mv.simulate(graph.at(batch=batch), plan).total_bytes


@pytest.mark.parametrize(
    ("name", "capacity"), [("resnet-50", "11GiB"), ("lstm-64", "2GB"), ("vgg-fcn", "900TiB")]
)
def test_the_batch_fits_and_the_next_does_not(name, capacity):
    graph = mv.zoo.graph(name)
    fit = mv.fit(graph, capacity, effort="quick")
    assert fit.planned_batch > fit.batch > 0
    for plan, batch in ((mv.Plan(), fit.batch), (fit.plan, fit.planned_batch)):
        assert total(graph, plan, batch) <= mv.parse_size(capacity) < total(graph, plan, batch + 1)


def test_a_named_gpu_sets_a_labelled_allowance_aside(resnet50):
    fit = mv.fit(resnet50, "NVIDIA Tesla T4", effort="quick")
    bill = fit.bill()
    assert (bill.sum() == 15360 * MIB).all()
    assert (bill.loc["spare"] >= 0).all()
    assert bill.loc["allowance: workspace", "plain_bytes"] == 1 << 30
    assert fit.batch < mv.fit(resnet50, "t4", allowance=0, plan=fit.plan).batch
    with pytest.raises(mv.UsageError, match="V100-16GB or V100-32GB"):
        mv.fit(resnet50, "V100")
    assert mv.gpus()["source"].str.startswith("https://").all()


def test_too_small_a_capacity_says_so(resnet50):
    fit = mv.fit(resnet50, "100MiB", effort="quick")
    assert (fit.batch, fit.planned_batch) == (0, 0)
    assert "not even batch 1" in repr(fit)


def test_a_total_batch_over_towers():
    fit = mv.fit("resnet-50-tensorpack", "12GiB", total_batch=512, effort="quick")
    towers = fit.towers()
    assert towers["shares"].map(sum).eq(512).all()
    assert towers.loc[3, "shares"] == (171, 171, 170)
    assert (fit.devices, fit.planned_devices) == (
        towers["fits"].idxmax(),
        towers["fits_planned"].idxmax(),
    )
    assert fit.planned_devices < fit.devices


def test_one_plan_holds_across_a_range_on_the_engine():
    symbol, side, budget = small_resnet()[0], range(40, 65, 3), 330 * MIB
    cases = mv.across(symbol, {"data": (512, 3, side, side)}, budget=budget, effort="quick")
    assert cases.worst == "512×3×64×64"
    assert "512×3×40×64" in cases.graphs
    assert cases.peak_bytes <= budget < cases.table()["plain_bytes"].max()
    planned = mv.apply(symbol, cases.plan)
    for case, graph in cases.graphs.items():
        assert cases.table()["peak_bytes"][case] // MIB == engine.pool_mib(
            planned, {"data": graph.inputs["data"]}
        )


def test_buckets_get_a_plan_each_under_one_budget():
    buckets = {
        steps: mv.zoo.lstm(steps, layers=1, hidden=64, classes=64, batch=512)
        for steps in (4, 16, 32)
    }
    cases = mv.across(buckets, effort="quick")
    table = cases.table()
    assert table["recompute"]["4"] == 0 < table["recompute"]["16"] < table["recompute"]["32"]
    assert table["peak_bytes"].max() < table["plain_bytes"]["32"] / 2
    with pytest.raises(mv.UsageError, match="a plan each"):
        _ = cases.plan


def test_batch_resolution_and_depth_sweeps_equal_the_engine():
    symbol, inputs = small_resnet(batch=256)

    def expected(batch, side, symbol=symbol):
        return engine.pool_mib(symbol, {"data": (batch, 3, side, side)})

    batches = mv.sweep.batch(symbol, [64, 100], inputs=inputs)["peak_bytes"] // MIB
    assert batches.tolist() == [expected(64, 64), expected(100, 64)]
    sides = mv.sweep.resolution(symbol, [48, 96], inputs=inputs)["peak_bytes"] // MIB
    assert sides.tolist() == [expected(256, 48), expected(256, 96)]
    depths = mv.sweep.depth(lambda n: small_resnet(depths=(n, n), batch=256), [2, 5]).query(
        "strategy == 'sharing'"
    )
    assert (depths["peak_bytes"] // MIB).tolist() == [
        expected(256, 64, small_resnet(depths=(n, n))[0]) for n in (2, 5)
    ]


def test_the_threshold_sweep_is_a_u():
    peaks = mv.sweep.threshold(mv.zoo.graph("resnet-200"))["peak_bytes"]
    assert peaks.min() < 0.8 * min(peaks.iloc[0], peaks.iloc[-1])
