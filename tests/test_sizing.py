"""What fits, and sweeps."""

import pytest

import memviz as mv

MIB = 1 << 20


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
    for column, plan, batch in (
        ("plain_bytes", mv.Plan(), fit.batch),
        ("planned_bytes", fit.plan, fit.planned_batch),
    ):
        spare, next_spare = (
            (15360 - 768 - 1024) * MIB - 1.01 * total(resnet50, plan, n) for n in (batch, batch + 1)
        )
        assert bill.loc["spare", column] == pytest.approx(spare, abs=2)
        assert spare >= 0 > next_spare
    assert bill.loc["allowance: workspace", "plain_bytes"] == 1 << 30
    assert fit.batch < mv.fit(resnet50, "t4", allowance=0, plan=fit.plan).batch
    with pytest.raises(mv.UsageError, match="V100-16GB or V100-32GB"):
        mv.fit(resnet50, "V100")


def test_too_small_a_capacity_says_so(resnet50):
    fit = mv.fit(resnet50, "100MiB", effort="quick")
    assert (fit.batch, fit.planned_batch) == (0, 0)
    assert "not even batch 1" in repr(fit)
    assert f"weights {mv.format_size(resnet50.resident['weights'])}" in repr(fit)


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


def test_the_threshold_sweep_is_a_u():
    peaks = mv.sweep.threshold(mv.zoo.graph("resnet-200"))["peak_bytes"]
    assert peaks.min() < 0.8 * min(peaks.iloc[0], peaks.iloc[-1])


def test_gaps_in_the_allocator_under_the_least_plan_do_not_end_the_search():
    graph = mv.zoo.graph("torch:gpt2", batch=16)
    least = mv.simulate(graph, mv.search_plan(graph, effort="quick", progress=False)).budget_bytes
    near = mv.search_plan(graph, int(1.01 * least), "quick", progress=False)
    found = mv.fit(graph.at(batch=8), "T4", effort="quick", progress=False)
    assert found.planned_batch >= mv.fit(graph, "T4", plan=near).planned_batch >= 16


def test_where_whole_blocks_fit_a_plan_does_too():
    ways = mv.ways_out(mv.zoo.graph("torch:gpt2", batch=16), "T4")
    assert ways["a checkpoint on every block"].fits
    assert ways["a plan"].fits
    assert any("needs PyTorch" in each.problem for each in ways)
