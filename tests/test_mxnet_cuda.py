"""MXNet's CUDA build, on a card or on the stand-in for one. Nothing here depends on values."""

import re

import mxnet as mx
import pytest
from mxnet.gluon import nn

import memviz as mv
from memviz.frameworks import standin

pytestmark = pytest.mark.cuda
NETWORKS = ["resnet-50", "aognet-cifar"]


@pytest.fixture(autouse=True)
def _every_call_is_known():
    yield
    if log := standin.log():
        log.require_known_calls()


@pytest.mark.parametrize("name", NETWORKS)
def test_the_pool_is_as_predicted_to_the_byte(name):
    plan = mv.search_plan(mv.zoo.graph(name), effort="quick")
    result = mv.measure(name, plan=plan, device="cuda", steps=1, progress=False)
    for run in (result.plain, result.planned):
        assert (run.status, run.measured_bytes) == ("ok", run.predicted_bytes)
    assert result.planned.measured_bytes < 0.3 * result.plain.measured_bytes


def pool_mib_of_a_step(symbol, shapes):
    weights = [name for name in symbol.list_arguments() if name not in (*shapes, "softmax_label")]
    executor = symbol.simple_bind(mx.gpu(), dict.fromkeys(weights, "write"), **shapes)
    executor.forward(is_train=True)
    executor.backward()
    mx.nd.waitall()
    return int(re.search(r"Total (\d+) MB", executor.debug_str())[1])


@pytest.mark.parametrize("name", NETWORKS)
def test_a_memonger_plan_keeps_its_cost_where_its_marks_alone_fail_in_cudnn(name, monkeypatch):
    monkeypatch.delenv("MXNET_USE_FUSION", raising=False)
    symbol, shapes = mv.zoo.build(name, batch=4)
    planned = mv.memonger.search_plan(symbol, ntrial=1, **shapes)
    assert pool_mib_of_a_step(planned, shapes) == mv.memonger.get_cost(planned, **shapes)
    on_cudnn = planned.tojson().replace('"cudnn_off": "True"', '"cudnn_off": "False"')
    with pytest.raises(mx.MXNetError, match=r"(?s)cudnn_batch_norm.*kOut\] == kWriteTo"):
        pool_mib_of_a_step(mx.sym.load_json(on_cudnn), shapes)


def test_a_planned_block_takes_less_of_the_card():
    def taken(model):
        mx.gpu().empty_cache()
        free, _ = mx.context.gpu_memory_info()
        with mx.autograd.record():
            loss = model(mx.nd.ones(shape, mx.gpu()))
        loss.backward()
        mx.nd.waitall()
        return free - mx.context.gpu_memory_info()[0]

    net, shape = nn.HybridSequential(), (32, 32, 64, 64)
    for _ in range(24):
        net.add(
            nn.Conv2D(32, 1, in_channels=32), nn.BatchNorm(in_channels=32), nn.Activation("relu")
        )
    net.add(nn.GlobalAvgPool2D(), nn.Dropout(0.5))
    net.initialize(ctx=mx.gpu())
    plan = mv.search_plan(mv.trace(net, {"data": shape}), effort="quick")
    plain = taken(net)
    assert 0 < taken(mv.apply(net, plan)) < 0.5 * plain
