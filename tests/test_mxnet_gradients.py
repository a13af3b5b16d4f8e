"""A planned symbol's gradients against the plain one's: for each operator, and in random graphs."""

import os
import re
import warnings
from functools import partial
from itertools import product

import engine
import mxnet as mx
import numpy as np
import pytest
from graphs import random_plan
from networks import mlp, random_network, small_resnet, sym, trace_many
from recipes import LABEL_SLOTS, SPECIAL, check_each, every_operator, small_variants

import memviz as mv
from memviz.frameworks.mxnet import hazards
from memviz.frameworks.mxnet.document import Document, Node
from memviz.frameworks.mxnet.marks import Outline

ROWS = {"data": (16, 8)}
DTYPE_CODES = {"float32": "0", "float64": "1"}
"""MKL-DNN has most kernels for the first, and MXNet's own serve the second."""


def around(op, attrs, shapes, dtype):
    """The operator between producers and readers: with each output read alone, and with all."""
    nodes, entries = [], []
    for index, shape in enumerate(shapes):
        stated = {"__shape__": str(shape), "__dtype__": DTYPE_CODES[dtype]} if shape else {}
        is_label = LABEL_SLOTS.get(op) == index
        nodes.append(Node("null", "label" if is_label else f"x{index}", (), stated))
        if shape and not is_label:
            nodes.append(Node("sin", f"make{index}", ((len(nodes) - 1, 0),)))
        entries.append((len(nodes) - 1, 0))
    nodes.append(Node(op, "tested", tuple(entries), attrs))
    document = Document(tuple(nodes), ((len(nodes) - 1, 0),), {"mxnet_version": ["int", 10901]})
    internals = mx.sym.load_json(document.text()).get_internals()
    outputs = [each for each in internals if each.name == "tested"]
    readers = [sym.cos(each, name=f"reader{n}") for n, each in enumerate(outputs)]
    if op == "_npi_eigh" or "output_mean_var" in attrs:  # the first output must be read anyway
        return [readers[0], sym.Group(readers)]
    return readers + [sym.Group(readers)] * (len(readers) > 1)


def marking(symbol, *prefixes):
    """A plan made by hand, as an earlier release might have saved it."""
    outline = Outline.of(Document.of(symbol))
    nodes = outline.document.nodes
    return mv.Plan(frozenset(k for at, k in outline.keys.items() if nodes[at].name[0] in prefixes))


def check(op):
    """Whether the operator trained, and where a plan or our tables were wrong about it."""
    mx.set_np_shape(op.startswith("_np"))
    warnings.simplefilter("ignore", mv.DepartureWarning)
    has_trained, faults = False, []
    for attrs, shapes in small_variants(op):
        node = Node(op, "tested", (), attrs)
        if hazards.why_pinned(node) or (has_trained and op not in {*SPECIAL, "topk"}):
            continue
        for dtype in DTYPE_CODES:
            try:
                symbols = around(op, attrs, shapes, dtype)
                plain = [engine.trained(symbol, {}) for symbol in symbols]
            except (mx.MXNetError, RuntimeError, ValueError, TypeError, IndexError):
                continue
            has_trained = True
            for symbol, expected in zip(symbols, plain, strict=True):
                faults += [f"{op} {attrs} {dtype}: {f}" for f in planned(symbol, expected)]
            faults += [f"{op} {attrs}: {f}" for f in claims(node, shapes, symbols[-1])]
    return has_trained, faults


def planned(symbol, expected):
    for before, after in product(("", "m"), ("", "r")):
        try:
            found = engine.trained(mv.apply(symbol, marking(symbol, "t", before, after)), {})
            wrong = engine.differences(found, expected)
        except (mx.MXNetError, RuntimeError) as error:
            wrong = [str(error)[-120:]]
        if wrong:
            yield f"{wrong} with {before}, tested and {after} recomputed"


def claims(node, shapes, symbol):
    """What the tables take for sure, against the engine's listing."""
    document = Document.of(symbol)
    marked = [
        n.with_attrs({"__force_mirroring__": str(n.name == "tested")}) for n in document.nodes
    ]
    marked = [n.with_attrs({"__force_mirroring__": None}) if n.is_variable else n for n in marked]
    listing = engine.bind(mx.sym.load_json(document.with_nodes(marked).text()), {}).debug_str()
    for slot in (
        slot for slot, shape in enumerate(shapes) if shape and LABEL_SLOTS.get(node.op) != slot
    ):
        if hazards.passes_gradient(node, slot):
            if f"Op:_backward_sin, Name=make{slot}_backward" not in listing:
                yield f"no gradient passes to input {slot}"
            if hazards.waits_for_second_run(node) and "Name=tested_mirror" not in listing:
                yield "its backward does not wait for its second run"


def test_every_operator_gives_the_same_gradients_under_any_plan():
    operators = [op for op in every_operator() if "quantize" not in op]
    results, crashed = check_each(check, operators)
    assert [fault for _, faults in results.values() for fault in faults] == []
    assert crashed == set()
    assert sum(has_trained for has_trained, _ in results.values()) > 370


def _second_output(x, _):
    mean, variance = sym.moments(x, axes=(2, 3), keepdims=True)
    return sym.broadcast_mul(x, variance) + sym.zeros_like(sym.broadcast_like(mean, x))


def _conv(x, **options):
    return sym.Convolution(x, num_filter=16, kernel=(3, 3), pad=(1, 1), **options)


# Sixteen channels fill MKL-DNN's blocks. With fewer, some of its kernels crash without any plan.
PIECES = [
    *[lambda x, y: _conv(x), lambda x, y: x + y, lambda x, y: sym.add_n(x, y, sym.tanh(x))] * 2,
    *[lambda x, y: sym.LayerNorm(x + y), lambda x, y: sym.GroupNorm(x, num_groups=2) + y] * 2,
    *[lambda x, y: sym.BatchNorm(x, fix_gamma=False) + y, lambda x, y: sym.BatchNorm(x)] * 2,
    lambda x, y: sym.Activation(x, "relu") * sym.sigmoid(y),
    lambda x, y: sym.InstanceNorm(x) - sym.L2Normalization(y),
    lambda x, y: sym.Dropout(sym.LayerNorm(x)),
    lambda x, y: sym.LeakyReLU(_conv(x, num_group=16), act_type="gelu"),
    lambda x, y: sym.where(x > 0, sym.softmax(x, axis=1), y),
    lambda x, y: sym.tanh(x) + sym.tanh(x),
    lambda x, y: sym.reshape_like(sym.flatten(x), y),
    lambda x, y: sym.split(sym.concat(x, y), 2)[1],
    lambda x, y: sym.Pooling(x, kernel=(3, 3), pad=(1, 1), pool_type="max"),
    lambda x, y: sym.hard_sigmoid(x) * sym.BlockGrad(y),
    lambda x, y: sym.Crop(x, h_w=(8, 8)) + sym.zeros((0, 16, 8, 8)) * 2,
    lambda x, y: sym.broadcast_mul(x, sym.pick(y, sym.argmax(x, 1), axis=1, keepdims=True)),
    _second_output,
]
SHAPES = {"data": (3, 16, 8, 8)}
SEEDS = range(24)


@pytest.fixture(scope="module")
def cases():
    symbols = [random_network(seed, PIECES, stem=_conv)[0] for seed in SEEDS]
    return list(zip(symbols, trace_many([(each, SHAPES) for each in symbols]), strict=True))


@pytest.mark.xdist_group("gradients")
@pytest.mark.filterwarnings("ignore::memviz.DepartureWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs_train_the_same_under_random_plans(cases, seed):
    symbol, graph = cases[seed]
    weights = symbol.list_arguments()[1:]
    frozen = weights[: len(weights) // 2 * (seed % 3 == 0)]
    plain, random = engine.trained(symbol, SHAPES, frozen=frozen), np.random.default_rng(seed)
    allowed = [each.key for each in graph.topology.forward if not each.pinned]
    for share in (0.3, 0.5, 0.7, 0.9):
        plan = mv.Plan(frozenset(key for key in allowed if random.random() < share))
        planned, profile = mv.apply(symbol, plan), mv.simulate(graph, plan)
        assert engine.differences(engine.trained(planned, SHAPES, frozen=frozen), plain) == []
        kinds = [graph.operators[position].kind for position in profile.operators]
        assert list(zip(kinds, profile.is_rerun, strict=True)) == engine.order(planned, SHAPES)


@pytest.mark.xdist_group("gradients")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_batch_norm_that_runs_twice_leaves_cudnn_and_keeps_its_momentum(cases, seed):
    symbol, graph = cases[seed]
    planned = mv.apply(symbol, random_plan(graph, seed))
    listing = engine.bind(planned, SHAPES).debug_str()
    for node in (each for each in Document.of(planned).nodes if each.op == "BatchNorm"):
        assert node.flag("cudnn_off") or f"Name={node.name}_mirror" not in listing
        assert "momentum" not in node.attrs
    again = Document.of(mv.apply(planned, mv.Plan())).nodes
    assert not any(each.flag("cudnn_off") for each in again)


def test_one_planned_symbol_serves_every_device():
    symbol, inputs = small_resnet()
    plan = mv.search_plan(mv.trace(symbol, inputs), effort="quick", progress=False)
    assert len({mv.apply(symbol, plan, device=d).tojson() for d in ("auto", "cpu", "cuda")}) == 1
    planned = mv.memonger.search_plan(symbol, ntrial=1, **inputs)
    twice = re.findall(r"Op:BatchNorm, Name=(\S+)_mirror", engine.bind(planned, inputs).debug_str())
    assert {planned.attr_dict()[name]["cudnn_off"] for name in twice} == {"True"}
    plain = engine.trained(symbol, inputs)
    assert engine.differences(engine.trained(planned, inputs), plain) == []


def test_a_symbol_saved_with_the_root_of_its_momentum_gets_its_own_back():
    marks = {"__force_mirroring__": "True", "__own_momentum__": "0.81"}
    symbol = sym.BatchNorm(_conv(sym.var("data")), momentum=0.9, name="norm", attr=marks)
    assert mv.apply(symbol, mv.Plan()).attr_dict()["norm"] == {"momentum": "0.81"}


def transformer():
    x = sym.FullyConnected(sym.var("data"), num_hidden=16, name="stem")
    for n in range(6):
        wide = sym.relu(sym.FullyConnected(x, num_hidden=64, name=f"block{n}_up"))
        narrow = sym.FullyConnected(wide, num_hidden=16, name=f"block{n}_down")
        x = sym.LayerNorm(x + narrow, name=f"block{n}_norm")
    return sym.SoftmaxOutput(sym.FullyConnected(x, num_hidden=10), name="softmax")


def unrolled():
    cell = mx.rnn.LSTMCell(16)
    steps = sym.split(sym.var("data"), 4)
    outputs, _ = cell.unroll(4, list(steps), merge_outputs=True)
    return sym.SoftmaxOutput(sym.FullyConnected(outputs, num_hidden=3), name="softmax")


@pytest.mark.parametrize("build", [transformer, unrolled])
def test_every_way_to_plan_trains_the_same_at_any_batch(build):
    symbol = build()
    graph = mv.trace(symbol, ROWS)
    plans = [
        mv.search_plan(graph, effort="quick", progress=False),
        mv.stage_plan(graph, [2] * len(mv.stages(graph))),
        *(classic(graph) for classic in mv.classics.CLASSIC_PLANS.values()),
    ]
    assert mv.simulate(graph, plans[0]).peak_bytes < mv.simulate(graph).peak_bytes
    symbols = [mv.apply(symbol, plan) for plan in plans]
    symbols.append(mv.memonger.make_mirror_plan(symbol, 0.01, **ROWS))
    for shapes in (ROWS, {"data": (5, 8)}):
        plain = engine.trained(symbol, shapes)
        assert [engine.differences(engine.trained(s, shapes), plain) for s in symbols] == [[]] * 7


@pytest.mark.parametrize("softmax", ["softmax", "log_softmax"])
def test_a_softmax_after_a_convolution_still_overwrites_its_input(softmax):
    symbol = sym.cos(getattr(sym, softmax)(sym.BatchNorm(_conv(sym.var("data")))))
    graph = mv.trace(symbol, SHAPES)
    planned = mv.apply(symbol, graph.plan_for(graph.select([softmax, "cos"])))
    assert engine.differences(engine.trained(planned, SHAPES), engine.trained(symbol, SHAPES)) == []


def test_an_unsafe_plan_from_before_is_mended_and_says_so():
    symbol = transformer()
    graph = mv.trace(symbol, ROWS)
    keys = np.array(graph.topology.keys)[graph.select(["block2_norm", "block2_down"])]
    with pytest.warns(mv.DepartureWarning, match="block2_norm skips its statistics"):
        planned = mv.apply(symbol, mv.Plan(frozenset(keys.tolist())))
    assert engine.differences(engine.trained(planned, ROWS), engine.trained(symbol, ROWS)) == []


def test_a_symbol_that_was_marked_unsafely_says_so_when_it_is_traced():
    symbol = mlp(lambda x: sym.LayerNorm(x, name="norm", attr={"__force_mirroring__": "True"}))
    with pytest.warns(mv.TrainingWarning, match="'norm', which skips its statistics"):
        mv.trace(symbol, ROWS)


def test_dropping_a_layer_brings_its_reader_along_or_names_the_cause():
    first = partial(sym.hard_sigmoid, name="a")
    graph = mv.trace(mlp(lambda x: sym.Dropout(first(x)), sym.hard_sigmoid), ROWS)
    [_, second] = np.flatnonzero(graph.select("hard_sigmoid")).tolist()
    assert mv.simulate(graph, mv.edit_plan(graph, mv.Plan(), drop=second)).rerun[second]
    with pytest.raises(mv.PlanError, match=r"'a'.*fails unless a recomputed layer reads"):
        mv.edit_plan(graph, mv.Plan(), drop="a")


def test_a_part_that_is_cut_from_a_planned_symbol_trains_the_same():
    graph = mv.trace(symbol := transformer(), ROWS)
    planned = mv.apply(symbol, graph.plan_for(graph.select("*")))
    ours, plain = (
        sym.SoftmaxOutput(each.get_internals()["block3_norm_output"], name="softmax")
        for each in (planned, symbol)
    )
    assert engine.differences(engine.trained(ours, ROWS), engine.trained(plain, ROWS)) == []


def test_a_models_own_unsafe_marks_are_not_handed_on():
    symbol = mlp(lambda x: sym.random.normal_like(x, attr={"__force_mirroring__": "True"}) * x)
    with pytest.warns(mv.TrainingWarning):
        graph = mv.trace(symbol, ROWS)
    with pytest.raises(mv.PlanError, match="draws random numbers"):
        mv.apply(symbol, graph.plan)
    planned = mv.apply(symbol, mv.search_plan(graph, effort="quick", progress=False))
    plain = engine.trained(mv.apply(symbol, mv.Plan()), ROWS)
    assert engine.differences(engine.trained(planned, ROWS), plain) == []


@pytest.mark.parametrize("setting", ["MXNET_BACKWARD_DO_MIRROR", "MXNET_USE_FUSION"])
def test_a_setting_that_spoils_plans_is_turned_off_unless_the_user_chose_it(monkeypatch, setting):
    symbol = transformer()
    monkeypatch.setenv(setting, "1")
    with pytest.raises(mv.PlanError, match=f"With {setting}=1"):
        mv.apply(symbol, marking(symbol, "s"))
    monkeypatch.delenv(setting)
    mv.apply(symbol, marking(symbol, "s"))
    assert os.environ[setting] == "0"


def _pooled(x):
    return sym.Pooling(x, global_pool=True)


@pytest.mark.parametrize(
    "before",
    [
        _conv,
        lambda x: x,
        lambda x: sym.relu(sym.FullyConnected(x, num_hidden=4)),
        lambda x: _conv(_pooled(x)),
        lambda x: sym.broadcast_mul(_pooled(y := _conv(x)), y),
        lambda x: sym.reshape(sym.FullyConnected(x, num_hidden=64), (0, 4, 4, 4)),
    ],
)
@pytest.mark.parametrize("cudnn_off", [False, True])
def test_a_batch_norm_over_one_value_a_sample_does_not_leave_cudnn(before, cudnn_off):
    norm = sym.BatchNorm(before(sym.var("data")), name="norm", cudnn_off=cudnn_off)
    outline = Outline.of(Document.of(sym.Group([norm, _conv(sym.var("other"))])))
    [shape] = norm.infer_shape(**SHAPES)[1]
    is_kept = "norm:BatchNorm#0" in outline.caveats()
    assert is_kept == (np.prod(shape[2:]) == 1 and not cudnn_off)


def test_batch_norms_that_share_their_statistics_are_kept():
    shared = {name: sym.var(f"norm_{name}") for name in ("moving_mean", "moving_var")}
    symbol = _conv(sym.var("data"), no_bias=True)
    for name, is_fixed in (("first", False), ("second", False), ("fixed", True)):
        symbol = sym.tanh(sym.BatchNorm(symbol, use_global_stats=is_fixed, name=name, **shared))
    graph = mv.trace(symbol, SHAPES)
    plan = graph.plan_for(graph.select("*"))
    assert not graph.mask(plan)[graph.select("BatchNorm")].any()
    planned = mv.apply(symbol, plan)
    assert engine.differences(engine.trained(planned, SHAPES), engine.trained(symbol, SHAPES)) == []
