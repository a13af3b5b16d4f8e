"""The allocator's peak while a Gluon model trains in each of its modes."""

from collections.abc import Iterator, Sequence
from functools import partial

import mxnet as mx

import memviz as mv
from memviz.frameworks import worker
from memviz.frameworks.mxnet.profiler import MemoryMeter

Shape = tuple[int, ...]
MODES = ("imperative", "hybridized", "static_alloc", "planned")


def training_peaks(
    name: str, shapes: Sequence[Shape], modes: Sequence[str] = MODES
) -> dict[str, int]:
    """Bytes on top of weights and gradients, workspace included, with a step at each shape."""
    graph = mv.trace(mx.gluon.model_zoo.vision.get_model(name), {"data": max(shapes)})
    plan = mv.search_plan(graph, effort="quick")
    peaks = {}
    for mode in modes:
        job = partial(_train, name, shapes, mode, plan)
        [peaks[mode]] = worker.stream(job, environment={}, timeout=900)
    return peaks


def _train(name: str, shapes: Sequence[Shape], mode: str, plan: mv.Plan) -> Iterator[int]:
    meter, net = MemoryMeter(mx.cpu()), mx.gluon.model_zoo.vision.get_model(name)
    net.infer_shape(mx.nd.empty(shapes[0]))
    net.initialize()
    resident = meter.now()
    if mode == "planned":
        net = mv.apply(net, plan)
    elif mode != "imperative":
        net.hybridize(static_alloc=mode == "static_alloc")
    trainer = mx.gluon.Trainer(net.collect_params(), "sgd")
    for shape in shapes:
        with mx.autograd.record():
            loss = net(mx.nd.random.uniform(shape=shape)).square().mean()
        loss.backward()
        trainer.step(shape[0])
        meter.now()
    yield meter.peak - resident
