"""A planned block against the original, in the loops that people write."""

import itertools
import random
import subprocess
import sys
from itertools import pairwise
from types import SimpleNamespace

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon
from mxnet.gluon import nn

import memviz as mv
from memviz.frameworks import worker
from memviz.frameworks.mxnet.profiler import MemoryMeter
from tools.gluon_memory import training_peaks

SHAPE = (4, 3, 16, 16)


def network():
    net = nn.HybridSequential()
    with net.name_scope():
        for _ in range(3):
            net.add(
                nn.Conv2D(8, 3, padding=1, use_bias=False), nn.BatchNorm(), nn.Activation("tanh")
            )
        net.add(nn.GlobalAvgPool2D(), nn.Dense(5))
    return net


def images(seed, context, shape=SHAPE):
    return mx.nd.array(np.random.default_rng(seed).normal(size=shape), context)


def one_call(net, context, step):
    return gluon.loss.SoftmaxCrossEntropyLoss()(
        net(images(step, context)), mx.nd.arange(4, ctx=context)
    )


def two_calls(net, context, step):
    return (net(images(step, context)) - net(images(step + 9, context))).square()


def changing_shapes(net, context, step):
    return net(images(step, context, (4 - step % 3, 3, 12 + 5 * step % 7, 9 + step))).square()


def with_a_penalty(net, context, step):
    weight = next(iter(net.collect_params().values())).data(context)
    return one_call(net, context, step).sum() + weight.square().sum()


def with_a_prediction_before_backward(net, context, step):
    loss = one_call(net, context, step)
    with autograd.pause():
        net(images(99, context)).wait_to_read()
    return loss


@pytest.fixture(scope="module")
def plan():
    graph = mv.trace(network(), {"data": SHAPE}, loss=gluon.loss.L2Loss())
    return mv.classics.sqrt_segments(graph)


@pytest.fixture
def context(device):
    return mx.cpu() if device == "cpu" else mx.gpu()


def pair(plan, contexts, tmp_path):
    """A plain network, and a planned one that has loaded its weights."""
    plain, planned = network(), mv.apply(network(), plan)
    plain.initialize(ctx=contexts)
    plain(images(0, contexts[0]))
    plain.save_parameters(str(tmp_path / "weights"))
    planned.load_parameters(str(tmp_path / "weights"), ctx=contexts)
    return plain, planned


def assert_same_state(plain, planned):
    for ours, theirs in zip(
        planned.collect_params().values(), plain.collect_params().values(), strict=True
    ):
        for one, other in zip(ours.list_data(), theirs.list_data(), strict=True):
            np.testing.assert_allclose(
                one.asnumpy(), other.asnumpy(), rtol=1e-4, atol=1e-5, err_msg=ours.name
            )


@pytest.mark.parametrize(
    "losses",
    [one_call, two_calls, changing_shapes, with_a_penalty, with_a_prediction_before_backward],
)
def test_an_ordinary_loop_learns_the_same(plan, context, losses, tmp_path):
    nets = pair(plan, [context], tmp_path)
    before = nets[1](images(50, context)).asnumpy()
    predictions = []
    for net in nets:
        trainer = gluon.Trainer(
            net.collect_params(), "sgd", {"learning_rate": 0.1, "momentum": 0.9}
        )
        for step in range(5):
            with autograd.record():
                loss = losses(net, context, step)
            loss.backward()
            trainer.step(4)
            predictions.append(net(images(50, context)))
    assert_same_state(*nets)
    np.testing.assert_allclose(predictions[-1].asnumpy(), predictions[4].asnumpy(), atol=1e-4)
    assert abs(predictions[-1].asnumpy() - before).max() > 5e-4


def test_accumulation_over_two_devices_with_a_frozen_layer(plan, tmp_path):
    contexts = [mx.cpu(0), mx.cpu(1)]
    nets = pair(plan, contexts, tmp_path)
    for net in nets:
        trained = list(net.collect_params(".*(weight|bias|gamma|beta)").values())
        for parameter in trained:
            parameter.grad_req = "null" if parameter is trained[0] else "add"
        trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})
        for step in range(4):
            with autograd.record():
                losses = [one_call(net, each, 2 * step + each.device_id) for each in contexts]
            autograd.backward(losses)
            if step % 2:
                trainer.step(16)
                net.collect_params().zero_grad()
    assert_same_state(*nets)


def test_inputs_get_their_gradients(plan, context, tmp_path):
    gradients = []
    for net in pair(plan, [context], tmp_path):
        x = images(1, context)
        x.attach_grad()
        with autograd.record():
            loss = net(2 * x).square() + net(x)
        loss.backward()
        gradients.append(x.grad.asnumpy())
    assert abs(gradients[0]).max() > 0
    np.testing.assert_allclose(*gradients, rtol=1e-4, atol=1e-6)


def test_it_shares_parameters_completes_deferred_shapes_and_saves_for_the_original(plan, tmp_path):
    net = network()
    planned = mv.apply(net, plan)
    planned.initialize()
    with autograd.record():
        planned(images(0, mx.cpu())).backward()
    assert list(planned.collect_params().values()) == list(net.collect_params().values())
    assert abs(net[0].weight.grad().asnumpy()).max() > 0
    planned.save_parameters(str(tmp_path / "weights"))
    (fresh := network()).load_parameters(str(tmp_path / "weights"))
    assert_same_state(fresh, planned)
    assert mv.trace(planned, {"data": SHAPE}).plan == plan
    assert mv.apply(planned, mv.Plan()).block is net


def test_several_inputs_and_outputs():
    class Two(gluon.HybridBlock):
        def __init__(self):
            super().__init__()
            self.embed, self.dense = nn.Embedding(9, 4), nn.Dense(3)

        def hybrid_forward(self, _, tokens, scale):
            hidden = (self.embed(tokens).sum(axis=1) * scale).tanh()
            return self.dense(hidden), [hidden, hidden.exp()]

    (net := Two()).initialize()
    graph = mv.trace(net, {"tokens": (2, 5), "scale": (2, 4)})
    results = []
    for block in (net, mv.apply(net, graph.plan_for(graph.select("*")))):
        with autograd.record():
            scores, (_, grown) = block(
                mx.nd.arange(10, dtype="int32").reshape(2, 5) % 9, mx.nd.ones((2, 4))
            )
            loss = scores.sum() + grown.sum()
        loss.backward()
        results.append(net.embed.weight.grad().asnumpy())
    np.testing.assert_allclose(*results, rtol=1e-5)


def test_two_planned_blocks_of_different_sizes_train_in_one_step():
    (small := nn.Conv2D(3, 1)).initialize(), (large := network()).initialize()
    gradients = []
    for first, second in ((small, large), (mv.apply(small, mv.Plan()), mv.apply(large, mv.Plan()))):
        with autograd.record():
            loss = second(first(images(0, mx.cpu()))).square()
        loss.backward()
        gradients.append(small.weight.grad().asnumpy())
    np.testing.assert_allclose(*gradients, rtol=1e-3, atol=1e-6)


def test_a_script_may_end_while_its_steps_are_still_queued():
    script = """if True:
        import memviz as mv, mxnet as mx
        (block := mx.gluon.nn.Conv2D(32, 3, in_channels=32)).initialize()
        planned = mv.apply(block, mv.Plan())
        for _ in range(20):
            with mx.autograd.record():
                planned(mx.nd.ones((16, 32, 64, 64))).backward()
    """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, "Error" in done.stderr) == (0, False)


def dropping_in_a_loop(_, f, x):
    return f.contrib.foreach(lambda row, states: (f.Dropout(row), states), x, [])[0]


@pytest.mark.parametrize(
    "middle",
    [
        lambda _, f, x: f.Dropout(x),
        lambda _, f, x: x + f.random.normal(shape=(4, 4, 16, 16)),
        dropping_in_a_loop,
    ],
)
def test_random_operators_follow_the_seed_at_every_call_and_on_every_device(middle):
    contexts = [mx.cpu(0), mx.cpu(1)]
    (block := Scripted(middle)).initialize(mx.init.Xavier(), contexts)
    block(images(0, contexts[0]))  # draws the weights
    planned = mv.apply(block, mv.Plan())

    def outputs(seed):
        mx.random.seed(seed)
        with autograd.record():
            found = [planned(images(0, each)) for each in contexts * 2]
        return [each.asnumpy().tobytes() for each in found]

    first, other, again = map(outputs, (1, 2, 1))
    assert first == again
    assert len({*first, *other}) == 8


def test_a_block_that_draws_nothing_leaves_the_random_numbers_to_its_caller(plan, tmp_path):
    drawn = []
    for net in pair(plan, [mx.cpu()], tmp_path):
        mx.random.seed(0)
        with autograd.record():
            net(images(0, mx.cpu())).backward()
        drawn.append(
            [mx.nd.random.randint(0, 1000, 4).asnumpy(), mx.nd.random.normal(shape=4).asnumpy()]
        )
    np.testing.assert_array_equal(*drawn)


def test_a_batch_norm_that_is_frozen_after_planning_stays_with_cudnn():
    graph = mv.trace(net := network(), {"data": SHAPE})
    net.initialize()
    planned = mv.apply(net, graph.plan_for(graph.select("*")))

    def leaving_cudnn():
        with autograd.record():
            planned(images(0, mx.cpu())).backward()
        attributes = planned._known[-1].executors.symbol.attr_dict()
        return [attributes[f"{net[at].name}_fwd"].get("cudnn_off") for at in (1, 4, 7)]

    assert leaving_cudnn() == ["True"] * 3
    for layer in (net[0], net[1]):
        layer.collect_params().setattr("grad_req", "null")
    assert leaving_cudnn() == [None, "True", "True"]


class Scripted(gluon.HybridBlock):
    """Never hybridized, so `middle(block, F, x)` runs at every step."""

    def __init__(self, middle, inner=None):
        super().__init__()
        self.middle, self.inner, self.scale, self.calls = middle, inner, 1.0, []
        self.helper, self.dice = SimpleNamespace(), np.random.default_rng(0)
        self.first, self.last = nn.Conv2D(4, 1), nn.Conv2D(4, 1)

    def hybrid_forward(self, F, x):  # noqa: N803
        return F.tanh(self.last(self.middle(self, F, F.tanh(self.first(x)))))


def scaled():
    return Scripted(lambda block, _, x: x * block.scale)


def hybridized(block):
    block.hybridize()
    return block


def counting(block, _, x):
    block.calls.append(None)
    return x / len(block.calls)


def pausing(block, _, x):
    with autograd.pause():
        target = x.exp()
    return x * target


def stashing(block, _, x):
    block.helper.features = x
    return x


def hooked():
    block = scaled()
    block.first.register_forward_hook(
        lambda _, __, out: block.calls.append(float(out.max().asscalar()))
    )
    return block


def inner(block, _, x):
    return block.inner(block.inner(x)) * block.scale


def two_steps_at_once(build, is_planned):
    """The gradients and the log of five steps, with attributes changed between calls."""
    random.seed(0), np.random.seed(0), mx.random.seed(0)
    (block := build()).initialize(mx.init.Xavier())
    model, seen = block, []
    if is_planned:
        hooks, block.first._forward_hooks = block.first._forward_hooks, {}
        graph = mv.trace(block, {"data": SHAPE})
        block.first._forward_hooks = hooks
        model = mv.apply(block, graph.plan_for(graph.select("*")))
    for step in range(5):
        with autograd.record():
            loss = 0
            for call in range(2):
                loss = loss + model(images(step + call, mx.cpu())).square().sum()
                for each in filter(None, (block, block.inner)):
                    each.scale = getattr(each, "scale", 1) * 0.9
        loss.backward()
        seen += [each.grad().asnumpy().ravel() for each in block.collect_params().values()]
    return np.concatenate([*seen, [len(block.calls), random.random()]])


@pytest.mark.parametrize(
    "build",
    [
        scaled,
        lambda: hybridized(scaled()),
        lambda: Scripted(inner, hybridized(scaled())),
        lambda: Scripted(counting),
        lambda: Scripted(lambda block, _, x: x * random.choice([0.5, 1]) + np.random.rand()),
        lambda: Scripted(lambda block, _, x: x * block.dice.random()),
        lambda: Scripted(lambda block, _, x: x.sin() if autograd.is_training() else x),
        lambda: hybridized(Scripted(pausing)),
    ],
    ids=["attribute", "hybridized", "inner", "count", "random", "generator", "mode", "paused"],
)
def test_a_planned_block_follows_its_python_as_gluon_does(build):
    np.testing.assert_allclose(*(two_steps_at_once(build, p) for p in (True, False)), 1e-3, 1e-4)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: Scripted(pausing), r"exp\d+' runs under autograd.pause"),
        (lambda: Scripted(inner, nn.PReLU()), r"PReLU slope in 'prelu\d+_fwd'"),
        (
            lambda: Scripted(lambda _, f, x: f.SoftmaxOutput(x, f.ones_like(x), out_grad=True)),
            "another gradient with out_grad",
        ),
        (lambda: Scripted(inner, hybridized(nn.PReLU())), "PReLU slope"),
        (lambda: Scripted(lambda _, f, x: f.broadcast_mul(x, x[0:1])), "is indexed"),
        (lambda: Scripted(stashing), "leaves a result in `helper`"),
        (lambda: Scripted(asking_a_helper), "arrays and symbols differently"),
        (lambda: Scripted(lambda _, f, x: x.exp() if hasattr(x, "shape") else x), "for its shape"),
        (hooked, r"conv\d+' has a forward hook"),
        (
            lambda: Scripted(lambda block, _, x: x.exp() if random.random() < 0.5 else x),
            "0 exp where this one has 1",
        ),
    ],
    ids=[
        *("pause", "prelu", "softmax", "hybridized prelu", "index", "stash"),
        *("isinstance", "hasattr", "hook", "depth"),
    ],
)
def test_a_block_that_cannot_be_followed_trains_the_same_and_says_why_once(build, cause):
    with pytest.warns(mv.DepartureWarning, match=cause) as caught:
        planned = two_steps_at_once(build, True)
    assert [each.filename for each in caught if each.category is mv.DepartureWarning] == [__file__]
    np.testing.assert_allclose(planned, two_steps_at_once(build, False), 1e-3, 1e-4)


def test_a_block_that_is_cast_to_float64_keeps_what_would_fail_in_that_precision():
    (block := scaled()).initialize()
    graph = mv.trace(block, {"data": SHAPE})
    planned = mv.apply(block, graph.plan_for(graph.select("Convolution")))
    block.cast("float64")
    x, gradients = images(0, mx.cpu()).astype("float64"), []
    with pytest.warns(mv.DepartureWarning, match="fails unless a recomputed layer reads"):
        for model in (block, planned):
            with autograd.record():
                model(x).backward()
            gradients.append(block.first.weight.grad().asnumpy())
    np.testing.assert_allclose(*gradients, rtol=1e-9)


def test_hybridizing_later_freezes_the_block_as_it_is_then():
    (block := scaled()).initialize()
    planned, x = mv.apply(block, mv.Plan()), images(0, mx.cpu())
    with autograd.record():
        planned(x).backward()
        block.scale = 3.0
        planned.hybridize()
        np.testing.assert_allclose(planned(x).asnumpy(), block(x).asnumpy(), atol=1e-6)


def is_array(x):
    return isinstance(x, mx.nd.NDArray)


def asking_a_helper(_, f, x):
    return x.exp() if is_array(x) else x.sin()


def test_a_block_that_tells_arrays_from_symbols_is_followed_once_it_is_hybridized():
    (block := hybridized(Scripted(asking_a_helper))).initialize()
    planned, x = mv.apply(block, mv.Plan()), images(0, mx.cpu())
    with autograd.record():
        np.testing.assert_allclose(planned(x).asnumpy(), block(x).asnumpy(), atol=1e-6)


CALLS = 0


def test_tracing_and_applying_put_back_global_and_nonlocal_variables():
    calls, log = 0, []

    def middle(_, f, x):
        global CALLS
        nonlocal calls
        CALLS, calls = CALLS + 1, calls + 1
        log.append(calls)
        return x

    graph = mv.trace(block := Scripted(middle), {"data": SHAPE})
    mv.apply(block, graph.plan)
    assert (CALLS, calls, log) == (0, 0, [])


def test_an_iterator_is_advanced_by_training_alone():
    steps = itertools.count()
    (block := Scripted(lambda _, f, x: x * next(steps))).initialize()
    with pytest.raises(mv.ModelError, match="advances an iterator"):
        mv.trace(block, {"data": SHAPE})
    with pytest.warns(mv.DepartureWarning, match="advances an iterator"), autograd.record():
        mv.apply(block, mv.Plan())(images(0, mx.cpu()))
    assert next(steps) == 1


def test_a_generated_hybrid_forward_belongs_to_no_package():
    exec("def hybrid_forward(self, _, x): return x.exp()", members := {})
    block, x = type("Generated", (gluon.HybridBlock,), members)(), mx.nd.ones(SHAPE)
    with autograd.record():
        np.testing.assert_array_equal(mv.apply(block, mv.Plan())(x).asnumpy(), x.exp().asnumpy())


def test_a_plan_for_another_block_is_refused_at_once(plan):
    with pytest.raises(mv.PlanError, match="3 Convolution where this one has 0"):
        mv.apply(nn.Dense(3), plan)


def test_densenet_trains_in_under_half_its_plain_peak():
    peaks = training_peaks("densenet121", [(4, 3, 224, 224)] * 2, ["imperative", "planned"])
    assert peaks["planned"] < 0.5 * peaks["imperative"]


def convolutions(activation):
    net = nn.HybridSequential()
    for channels in (3, *[16] * 5):
        net.add(nn.Conv2D(16, 3, padding=1, in_channels=channels), nn.HybridLambda(activation))
    net.add(nn.GlobalAvgPool2D())
    return net


@pytest.mark.parametrize(
    "activation",
    [lambda f, x: f.Activation(x, "relu"), lambda f, x: f.clip(x, 0, 6)],
    ids=["in any layout", "in the plain layout"],
)
def test_the_iteration_has_what_convolutions_take_outside_the_pool(activation):
    shape = (8, 3, 64, 64)
    graph = mv.trace(convolutions(activation), {"data": shape})
    profile = mv.simulate(graph, plan := mv.search_plan(graph, effort="quick", progress=False))

    def train():
        meter, planned = MemoryMeter(mx.cpu()), mv.apply(convolutions(activation), plan)
        planned.initialize()
        for _ in range(3):
            with autograd.record():
                planned(mx.nd.ones(shape)).backward()
            meter.now()
        yield meter.peak

    [real] = worker.stream(train, {}, timeout=300)
    assert real > 1.25 * profile.total_bytes
    assert real == pytest.approx(profile.iteration.reserved_bytes, rel=0.15)


@pytest.mark.parametrize(("rows", "widths"), [(1024, (4096, 64, 2048)), (16, (1024,) * 3)])
def test_the_iteration_has_a_planned_blocks_own_copies(rows, widths):
    def dense():
        block, (first, middle, last) = nn.HybridSequential(), widths
        for inputs, outputs in pairwise((first, *[middle] * 6, last)):
            block.add(nn.Dense(outputs, "tanh", in_units=inputs))
        return block

    graph = mv.trace(dense(), {"data": (rows, widths[0])})
    profile = mv.simulate(graph, plan := mv.search_plan(graph, effort="quick", progress=False))

    def train():
        meter, planned = MemoryMeter(mx.cpu()), mv.apply(dense(), plan)
        planned.initialize()
        x = mx.nd.ones((rows, widths[0]))
        for _ in range(3):
            with autograd.record():
                loss = planned(x).sum()
            loss.backward()
            meter.now()
        yield meter.peak

    [real] = worker.stream(train, {}, timeout=300)
    assert (
        1.4 * profile.total_bytes < real == pytest.approx(profile.iteration.reserved_bytes, rel=0.1)
    )


def test_memory_stays_bounded_by_the_largest_shape():
    rising = [(2, 3, side, side) for side in range(64, 161, 12)]
    [varied], [largest] = (
        training_peaks("resnet18_v1", each, ["planned"]).values()
        for each in (rising, rising[-1:] * 2)
    )
    assert varied < 1.1 * largest


def test_a_block_whose_weights_have_shapes_refuses_inputs_that_do_not_suit_them():
    net = mx.gluon.nn.HybridSequential()
    net.add(mx.gluon.nn.Conv2D(4, 3), mx.gluon.nn.GlobalAvgPool2D(), mx.gluon.nn.Dense(2))
    assert mv.trace(net, {"data": (2, 5, 8, 8)}).parameters == 194
    net.initialize()
    net(mx.nd.ones((2, 3, 8, 8)))
    assert mv.trace(net, {"data": (4, 3, 16, 16)}).parameters == 122
    with pytest.raises(mv.ShapeError, match="conv"):
        mv.trace(net, {"data": (2, 5, 8, 8)})
