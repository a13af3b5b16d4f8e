"""Real training under a plan. Tests with a `device` run on the GPU under `make test-cuda`."""

import os
import random
import re
import signal
import subprocess
import sys
import time

import mxnet as mx
import psutil
import pytest
from networks import mlp, sym

import memviz as mv
from memviz.frameworks import worker
from memviz.frameworks.mxnet import marks
from memviz.frameworks.mxnet.profiler import MemoryMeter
from memviz.measuring import harness

ROWS = {"data": (64, 16)}
QUICK = {"device": "cpu", "steps": 1, "progress": False}


def errors(result):
    return [result.loss_error, result.gradient_error, result.weight_error, result.statistics_error]


def assert_same_training(result):
    assert (result.status, result.planned.recompute > 0) == ("ok", True)
    # cuDNN's sums are not ordered, so a GPU repeats itself only closely.
    assert max(errors(result)) <= (0 if result.device == "cpu" else 1e-3)


@pytest.mark.parametrize(("name", "batch"), [("resnet-50", 4), ("aognet-cifar", 24)])
def test_prediction_and_measurement_agree(name, batch, device):
    plan = mv.search_plan(mv.zoo.graph(name, batch=batch), effort="quick")
    result = mv.measure(name, plan=plan, batch=batch, **QUICK | {"device": device, "warmup": 0})
    for run in (result.plain, result.planned):
        assert run.measured_bytes == pytest.approx(run.predicted_bytes, rel=0.05)
        assert run.process_bytes >= 0.9 * run.allocator_bytes
    assert result.planned.allocator_bytes < 0.5 * result.plain.allocator_bytes
    assert result.planned.process_bytes < result.plain.process_bytes
    assert result.device.startswith(device)
    assert_same_training(result)


def test_the_meter_is_exact_whichever_thread_allocates_or_frees_last():
    def readings():
        meter, kept = MemoryMeter(mx.cpu()), []
        for _ in range(40):
            kept.append(mx.nd.empty(100) + 1)  # this thread allocates one, and the engine the other
            mx.nd.waitall()
            kept.append(mx.nd.empty(50))
            yield meter.growth()

    assert set(worker.stream(readings, {}, timeout=60)) == {600}


def _recurrent(x):
    steps = sym.reshape(x, (4, -1, 32))
    outputs, _ = mx.rnn.FusedRNNCell(32, 2, dropout=0.3).unroll(
        4, steps, layout="TNC", merge_outputs=True
    )
    return sym.tanh(sym.reshape(outputs, (-1, 32)))


def _shared(x):
    weight = sym.var("shared_weight")
    for _ in range(10):
        x = sym.tanh(sym.FullyConnected(x, weight, num_hidden=32, no_bias=True))
    return x


@pytest.mark.parametrize(
    "symbol",
    [
        pytest.param(
            mlp(lambda x: sym.relu(sym.Dropout(sym.BatchNorm(x, fix_gamma=False)))),
            id="BatchNorm, Dropout",
        ),
        pytest.param(
            mlp(
                lambda x: sym.tanh(
                    x * sym.random.normal_like(x) + sym.random.uniform(shape=(64, 32))
                )
            ),
            id="sampling",
        ),
        pytest.param(mlp(_recurrent), id="fused RNN with dropout"),
        pytest.param(mlp(_shared), id="shared weights"),
        pytest.param(
            mlp(sym.relu)(data=sym.sigmoid(sym.BatchNorm(sym.tanh(sym.var("data"))))),
            id="first layer",
        ),
    ],
)
def test_training_is_the_same_with_all_recomputed_that_may_be(symbol, device):
    graph = mv.trace(symbol, ROWS)
    result = mv.measure(
        symbol, ROWS, graph.plan_for(graph.select("*")), device=device, optimizer="adam"
    )
    assert_same_training(result)
    for run in (result.plain, result.planned):
        lines = run.reconcile()["difference_bytes"]
        assert lines[["inputs", "weights", "gradients", "optimizer state"]].eq(0).all()
        assert lines["pool"] == pytest.approx(
            -run.unallocated_bytes, abs=0.01 * run.predicted_bytes
        )


def test_the_comparison_notices_a_wrong_plan(monkeypatch):
    symbol = mlp(lambda x: x * sym.random.normal_like(x, name="noise"))
    with monkeypatch.context() as unguarded:  # as mxnet-memonger marks it
        unguarded.setattr(marks, "why_pinned", lambda _: "")
        keys = marks.Outline.of(marks.Document.of(symbol)).keys.values()
        marked = mv.apply(symbol, mv.Plan(frozenset(keys)))
    with pytest.warns(mv.TrainingWarning, match="'noise', which draws random numbers"):
        result = mv.measure(marked, ROWS, **QUICK)
    assert (result.status, result.noise, result.gradient_error > 0.01) == ("differs", 0, True)
    assert re.match(r"The plan changes training.* the gradient of \w+_(weight|bias)", repr(result))
    assert result._repr_html_().index("changes training") < result._repr_html_().index("<table")
    assert "changes training" in mv.plot.measurement(result).get_title("left")


def test_values_that_are_not_finite_are_the_headline_and_fail_the_command(tmp_path):
    mlp(lambda x: sym.log(-sym.square(x) - 1)).save(str(path := tmp_path / "net-symbol.json"))
    words = ["measure", path, "--shape", "data=4,4", "--steps", "1", "--out", tmp_path / "run.json"]
    done = subprocess.run([sys.executable, "-m", "memviz", *words], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stdout.startswith("Even without a plan, the loss is not finite")
    assert mv.Measurement.load(tmp_path / "run.json").status == "not finite"


def test_a_model_that_never_repeats_itself_is_not_blamed_on_its_plan():
    symbol = mlp(custom("restless", factor=lambda: 1 + random.SystemRandom().random()))
    graph = mv.trace(symbol, ROWS)
    result = mv.measure(symbol, ROWS, graph.plan_for(graph.select("*")), **QUICK | {"steps": 9})
    assert min(result.loss_error, result.noise) > 1e-4
    assert result.status == "ok"


def test_a_b_a_gives_the_same_a_and_each_result_is_saved(small, tmp_path):
    symbol, inputs, graph = small
    a, b = mv.stage_plan(graph, [3, 2]), mv.stage_plan(graph, [0, 1])
    results = mv.measure_each(
        symbol, inputs, {"a": a, "b": b, "a/again": a}, folder=tmp_path, **QUICK
    )
    assert (
        results["a"].planned.measured
        == results["a/again"].planned.measured
        != results["b"].planned.measured
    )
    assert mv.Measurement.load(tmp_path / "b.json") == results["b"]
    assert len(list(tmp_path.iterdir())) == 3


def custom(name, misbehave=lambda: None, factor=lambda: 2):
    """Defined on the spot, as in a notebook's cell."""

    class Double(mx.operator.CustomOp):
        def forward(self, is_train, req, in_data, out_data, aux):
            misbehave()
            self.assign(out_data[0], req[0], factor() * in_data[0])

        def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
            self.assign(in_grad[0], req[0], 2 * out_grad[0])

    @mx.operator.register(name)
    class Prop(mx.operator.CustomOpProp):
        def create_operator(self, *_):
            return Double()

    return lambda x: sym.tanh(sym.Custom(x, op_type=name))


def test_a_block_a_loss_and_an_operator_from_a_cell():
    layer = custom("double")

    class Net(mx.gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.first, self.second = mx.gluon.nn.Dense(8), mx.gluon.nn.Dense(1)

        def hybrid_forward(self, _, x):
            return self.second(layer(self.first(x)))

    workload = mv.Workload(
        Net(), ROWS | {"label": (64, 1)}, loss=lambda out, label: (out - label).square().mean()
    )
    graph = mv.trace(workload)
    assert_same_training(mv.measure(workload, plan=graph.plan_for(graph.select("*")), **QUICK))


@pytest.mark.parametrize(
    ("status", "misbehave"),
    [
        ("crashed", lambda: os.kill(os.getpid(), signal.SIGABRT)),
        ("out of memory", lambda: os.kill(os.getpid(), signal.SIGKILL)),
        ("timed out", lambda: time.sleep(600)),
    ],
)
def test_a_failure_is_a_result_and_leaves_no_process(status, misbehave):
    timeout = 8 if status == "timed out" else 600
    before = set(psutil.Process().children())
    result = mv.measure(mlp(custom(status.split()[0], misbehave)), ROWS, timeout=timeout, **QUICK)
    assert (result.status, result.measured_bytes, result.gradient_error) == (status, None, None)
    assert status in repr(result)
    assert set(psutil.Process().children()) <= before


def test_a_run_that_cannot_fit_is_refused_with_the_batch_that_would(small, monkeypatch):
    symbol, inputs, graph = small
    plan = mv.search_plan(graph, effort="quick")
    room = mv.simulate(graph.at(batch=6), plan).total_bytes
    monkeypatch.setattr(harness.Allowance, "room", lambda *_: room)
    with pytest.raises(mv.DeviceError, match="Batch 6 would fit"):
        mv.measure(symbol, inputs, plan, batch=64, **QUICK)
    result = mv.measure(symbol, inputs, plan, batch=6, **QUICK)
    assert (result.status, result.plain.status, result.gradient_error) == ("ok", "refused", None)


def test_a_calibrated_planner_lowers_time(small, device, tmp_path):
    symbol, inputs, graph = small
    timed = mv.calibrate(symbol, inputs, device=device)
    assert len(timed.timing.forward) == graph.topology.forward_count
    timed.save(tmp_path / "timed.json")
    assert mv.Graph.load(tmp_path / "timed.json") == timed
    assert mv.frontier(timed, "quick")["slowdown"].is_monotonic_increasing

    # Where activations are what takes the time, the plan turns away from them.
    seconds = tuple(1.0 if each.kind == "LeakyReLU" else 1e-3 for each in graph.topology.forward)
    skewed = graph.calibrated(type(timed.timing)("cpu", graph.batch, 100.0, seconds))
    budget = int(0.7 * mv.simulate(graph).peak_bytes)
    by_time, by_estimate = (
        mv.simulate(skewed, mv.search_plan(each, budget, "quick")) for each in (skewed, graph)
    )
    assert by_time.slowdown < by_estimate.slowdown
    assert by_time.recompute > by_estimate.recompute
