"""The explorer's logic and controls, without a browser."""

import re
import threading

import pytest
from graphs import random_graph, renamed
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import pyplot

import memviz as mv
from memviz.views.explorer.canvas import Canvas
from memviz.views.explorer.exploration import STRATEGIES


def test_sliders_run_from_keeping_everything_to_one_segment(resnet50):
    explorer = mv.explore(resnet50)
    assert list(explorer.sliders) == ["stage1", "stage2", "stage3", "stage4"]
    assert explorer.plan == mv.Plan()
    slider = explorer.sliders["stage3"]
    slider.value = slider.max
    stage = mv.stages(resnet50)[2]
    assert resnet50.mask(explorer.plan).nonzero()[0].tolist() == list(stage.operators[:-1])
    assert explorer.profile.peak_bytes == mv.simulate(resnet50, explorer.plan).peak_bytes


def test_a_plan_moves_the_sliders_or_shows_as_custom(resnet50):
    explorer = mv.explore(resnet50, plan=mv.stage_plan(resnet50, [2, 0, 3, 0]))
    assert dict(explorer.exploration.state.segments) == {
        "stage1": 2,
        "stage2": 0,
        "stage3": 3,
        "stage4": 0,
    }
    explorer.plan = mv.classics.drop_bn_relu(resnet50)
    assert explorer.controls.strategy.value == "custom"
    assert set(explorer.exploration.state.segments.values()) == {None}


def test_a_drag_is_one_step_to_undo(resnet50):
    explorer = mv.explore(resnet50)
    for value in (1, 2, 3):
        explorer.sliders["stage2"].value = value
    dragged = explorer.plan
    explorer._on_canvas(explorer.canvas, {"kind": "gesture"}, None)
    explorer.sliders["stage2"].value = 1
    explorer.exploration.undo()
    assert explorer.plan == dragged
    explorer.exploration.undo()
    assert explorer.plan == mv.Plan()
    assert not explorer.exploration.can_undo


def test_the_budgets_plans_are_searched_again_for_other_sizes():
    graph = mv.zoo.graph("torch:gpt2").at(batch=1)
    explorer = mv.explore(graph, capacity="T4")
    exploration, controls = explorer.exploration, explorer.controls
    controls.strategy.value = "memviz"
    explorer._on_canvas(explorer.canvas, {"kind": "shown"}, None)
    stale, others = explorer.plan, set(threading.enumerate())
    controls.batch.value = 48
    for search in set(threading.enumerate()) - others:
        search.join()
    assert explorer.plan in list(mv.frontier(graph.at(batch=48), "quick")["plan"])
    by_hand = mv.stage_plan(graph, [3, 3, 3, 3])
    others = (mv.simulate(graph.at(batch=48), each).iteration for each in (stale, by_hand))
    takes = exploration.scene.verdict.needed_bytes
    assert takes <= min(each.reserved_bytes for each in others)
    assert controls.budget._caption.value == f"{mv.format_size(takes)} reserved"
    assert ran(explorer.python(), graph=graph)["plan"] == explorer.plan
    exploration.undo()
    assert (explorer.profile.graph.batch, explorer.plan) == (1, stale)


def test_on_a_card_each_stop_of_the_budget_reserves_less_than_the_last():
    explorer = mv.explore(graph := mv.zoo.graph("torch:gpt2").at(batch=48), capacity="T4")
    explorer.controls.strategy.value, slider, reserved = (
        "memviz",
        explorer.controls.budget.slider,
        [],
    )
    for stop in range(1, slider.max + 1):
        slider.value = stop
        reserved.append(mv.simulate(graph, explorer.plan).iteration.reserved_bytes)
    assert reserved == sorted(set(reserved), reverse=True)
    assert 10 < len(reserved) < len(explorer.exploration.frontier)


@pytest.fixture(scope="module")
def explorer(resnet50):
    explorer = mv.explore(resnet50)
    assert len(explorer.exploration.frontier) > 10
    return explorer


ACTIONS = st.one_of(
    st.tuples(
        st.sampled_from(["stage1", "stage2", "stage3", "stage4", "budget"]), st.integers(0, 40)
    ),
    st.tuples(st.just("strategy"), st.sampled_from(STRATEGIES)),
    st.tuples(st.just("batch"), st.integers(-1, 64)),
    st.tuples(st.just("dtype"), st.sampled_from(["float16", "float32"])),
    st.tuples(st.just("optimizer"), st.sampled_from(["sgd", "adam"])),
    st.tuples(st.just("capacity"), st.sampled_from(["none", "T4"])),
    st.tuples(st.just("look"), st.sampled_from([{"view": "pool"}, {"left": 0.3, "top": 0.5}])),
    st.tuples(st.just("click"), st.integers(0, 170)),
    st.tuples(st.sampled_from(["undo", "toggle_pin", "reset"]), st.none()),
)


@settings(max_examples=30)
@given(st.lists(ACTIONS, max_size=8))
def test_controls_and_code_always_agree_with_the_plan_shown(explorer, resnet50, actions):
    controls, exploration = explorer.controls, explorer.exploration
    explorer._change(exploration.reset)
    pyplot.close("all")
    for name, value in actions:
        if name in (sliders := explorer.sliders | {"budget": controls.budget.slider}):
            sliders[name].value = min(value, sliders[name].max)
        elif name == "click":
            explorer._change(lambda value=value: exploration.toggle(value, keep=value % 2 == 0))
        elif name == "look":
            explorer.canvas.look = explorer.canvas.look | value
        elif value is None:
            explorer._change(getattr(exploration, name))
        else:
            getattr(controls, name).value = value

    shown = explorer.profile
    assert (controls.batch.value, controls.dtype.value) == (shown.graph.batch, shown.graph.dtype)
    for stage in mv.stages(resnet50):
        if (segments := exploration.state.segments[stage.name]) is not None:
            assert mv.stage_plan(resnet50, {stage.name: segments}, explorer.plan) == explorer.plan
    code = re.sub(r'mv.frontier\(\w+, "quick"\)', "frontier", explorer.python())
    names = ran(code, frontier=exploration.search(frozenset()))
    assert (names["plan"], names["profile"].peak_bytes) == (explorer.plan, shown.peak_bytes)
    assert mv.simulate(shown.graph, explorer.plan).peak_bytes == shown.peak_bytes
    frame, labels = explorer.canvas.frame, [e.get_text() for e in names["ax"].get_legend().texts]
    assert any(mv.format_size(frame["peak"]) in each for each in labels)
    assert any(each.startswith(frame["roomLabel"]) for each in labels)


def ran(code, **names):
    """With the Axes that its last line draws."""
    start, _, last = code.rpartition("\n")
    exec(f"{start}\nax = {last}", names)
    return names


def test_the_saved_figure_is_the_one_that_the_code_draws(resnet50, tmp_path):
    explorer = mv.explore(resnet50, capacity="4GiB")
    explorer._change(explorer.exploration.toggle_pin)
    explorer.controls.batch.value, explorer.sliders["stage1"].value = 16, 1
    explorer.canvas.look = explorer.canvas.look | {"left": 0.25, "right": 0.75}
    saved = explorer.save_figure(tmp_path / "button.svg").read_text()
    ax = ran(explorer.python(), resnet50=resnet50)["ax"]
    steps = explorer.profile.steps
    assert ax.get_xlim() == pytest.approx((steps / 4, 3 * steps / 4), abs=0.5)
    drawn = mv.plot.save(ax, tmp_path / "code.svg").read_text()
    assert re.findall("<!--.*-->", drawn) == re.findall("<!--.*-->", saved)  # all their text
    for words in (
        f"no plan: {mv.format_size(mv.simulate(resnet50.at(batch=16)).total_bytes)} in total",
        f"pinned, batch 32: {(pinned := mv.format_size(mv.simulate(resnet50).total_bytes))}",
        "4.00 GiB: room for 4.00 GiB, less",
    ):
        assert words in saved
    assert f"{pinned}</b><span>pinned, batch 32" in explorer.canvas.frame["above"]


def test_the_code_stands_alone_or_names_what_the_user_has(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mine = random_graph(0, length=20)
    mine.save("mine.json")
    (odd := mv.classics.drop_bn_relu(mv.zoo.graph("resnet-50"))).save("odd.json")
    for call, mention in {
        'mv.explore("resnet-50", batch=64)': "batch=64",
        'mv.explore("resnet-50", dtype="float16", optimizer="adam")': "mv.trace('resnet-50', ",
        'mv.explore("mine.json", batch=3)': "'mine.json'",
        "mv.explore(mine)": "mv.simulate(mine, plan)",
        "mv.explore(mine.at(batch=5))": "mv.Graph.load('figures/",
        'mv.explore("resnet-50", plan="odd.json")': "mv.Plan.load('odd.json')",
        'mv.explore("resnet-50", plan=odd)': "plan = odd",
        'mv.explore("resnet-50", plan=mv.Plan.load("odd.json"))': "mv.Plan.load('figures/",
    }.items():
        own = {"mv": mv, "mine": mine, "odd": odd, "graph": mv.zoo.graph("vgg-fcn")}
        explorer = eval(call, own)
        assert mention in explorer.python()
        names = ran(explorer.python(), **own)
        assert names["profile"].figures() == explorer.profile.figures()
        assert all(names[name] is each for name, each in own.items())


def test_a_saved_plan_opens_as_it_was_shown(resnet50, tmp_path):
    explorer = mv.explore("resnet-50", batch=128, capacity="T4")
    explorer.controls.strategy.value = "no optimization"
    path = explorer.save_plan(tmp_path / "plan.json")
    reopened = mv.explore(resnet50, plan=path)
    assert reopened.canvas.frame["above"] == explorer.canvas.frame["above"]
    assert (reopened.controls.batch.value, reopened.controls.capacity.value) == (128, "T4")
    assert mv.simulate(resnet50.at(batch=128), path).peak_bytes == explorer.profile.peak_bytes
    assert mv.explore(resnet50, plan=path, batch=8).profile.graph.batch == 8
    assert mv.explore(resnet50.at(batch=8), plan=explorer.plan).profile.graph.batch == 8


def test_switches_recompute_the_same_part_of_every_block():
    graph = mv.zoo.graph("torch:gpt2")
    explorer = mv.explore(graph)
    assert list(explorer.sliders) == ["layers.0–2", "layers.3–5", "layers.6–8", "layers.9–11"]
    assert list(explorer.controls.parts) == ["norms", "activations", "attention", "mlp"]
    plain = explorer.profile
    explorer.controls.parts["mlp"].value = True
    again = mv.layers(graph)["layer"][explorer.profile.rerun]
    assert again.str.fullmatch(r"layers\.\d+\.mlp\.\w+").all()
    assert sum(again.str.endswith("gelu")) == 12
    assert explorer.profile.peak_bytes < 0.85 * plain.peak_bytes
    explorer.sliders["layers.0–2"].value = 1
    reopened = mv.explore(graph, plan=explorer.plan)
    assert reopened.exploration.state.segments == explorer.exploration.state.segments
    assert reopened.controls.parts["mlp"].value


def test_the_first_frame_comes_with_the_widget(resnet50, monkeypatch):
    opened, real = [], Canvas.open
    monkeypatch.setattr(Canvas, "open", lambda self: (opened.append(self.get_state()), real(self)))
    assert mv.explore(resnet50).profile.peak_bytes == opened[0]["frame"]["peak"]


def test_a_layer_that_must_not_run_twice_says_why_and_names_stay_text():
    graph = renamed(random_graph(0), 1, "<img src=x>", pinned="draws random numbers")
    explorer = mv.explore(graph, name="<script>")
    explorer._change(lambda: explorer.exploration.toggle(1, keep=False))
    shown = (
        explorer._message.value + explorer.canvas.frame["above"] + explorer.canvas.frame["beside"]
    )
    assert "draws random numbers" in shown
    assert "<img" not in shown
    assert "<script" not in shown


def headline_of(explorer):
    return re.findall("<b>(.*?)</b><span>(.*?)</span>", explorer.canvas.frame["above"])


@pytest.mark.parametrize("name", ["torch:gpt2", "resnet-50"])
def test_the_headline_is_what_must_fit_and_the_verdict_agrees_with_it(name):
    explorer, verdicts = mv.explore(name, capacity="T4"), set()
    for strategy in ("stage sliders", "no optimization", "in-place only", "sublinear"):
        for batch in (4, 10, 96):
            explorer.controls.strategy.value, explorer.controls.batch.value = strategy, batch
            (takes, of), (verdict, margin), (peak, _), *_ = headline_of(explorer)
            room = re.search(r"of (.*) on T4", of)[1]
            spare = mv.parse_size(room) - mv.parse_size(takes)
            assert (verdict == "fits") == (spare >= 0) == explorer.canvas.frame["fits"]
            shown = mv.parse_size(re.match(r"\S+ \S+", margin)[0])
            assert shown == pytest.approx(abs(spare), rel=0.01, abs=2**25)
            assert peak == mv.format_size(explorer.profile.peak_bytes)
            assert f"room for {room}" in explorer.canvas.frame["roomLabel"]
            verdicts.add(verdict)
    assert verdicts == {"fits", "too large"}


def test_a_switch_leaves_the_sliders_and_a_click_as_they_are():
    explorer = mv.explore(graph := mv.zoo.graph("torch:gpt2"))
    exploration = explorer.exploration
    explorer.sliders["layers.0–2"].value = 1
    exploration.toggle(
        list(mv.layers(graph)["layer"]).index("layers.10.attention.norm"), keep=False
    )
    segments, clicked = exploration.state.segments, explorer.plan
    assert list(segments.values()) == [8, 0, 0, None]
    explorer.controls.parts["activations"].value = True
    assert exploration.state.segments == segments
    assert explorer.plan.recomputed > clicked.recomputed
    assert ran(explorer.python(), graph=graph)["plan"] == explorer.plan
    explorer.controls.parts["activations"].value = False
    assert explorer.plan == clicked


def test_a_click_that_frees_nothing_says_why(resnet50):
    assert mv.explore(resnet50).exploration.toggle(20, keep=False) == ""
    planned = mv.simulate(resnet50, mv.stage_plan(resnet50, [1, 1, 1, 0]))
    exploration, late = mv.explore(planned).exploration, mv.stages(resnet50)[3].operators[5]
    assert "not alive at the peak, which is at stage1" in exploration.toggle(late, keep=False)
    assert exploration.profile.peak_bytes >= planned.peak_bytes


def test_only_an_allocator_with_a_pool_is_drawn_as_one():
    on_a_card, on_the_cpu = mv.zoo.graph("torch:llama-3-8b"), mv.zoo.graph("paddle:se-resnext-50")
    for graph in (on_a_card, on_the_cpu):
        top = mv.plot.timeline(graph, view="pool").get_ylim()[1]
        assert top < 1.6 * mv.simulate(graph).iteration.reserved_bytes / 2 ** (
            30 if graph is on_a_card else 20
        )
    assert not mv.explore(on_the_cpu).canvas.frame["hasPool"]


def test_what_would_make_it_fit_is_offered_only_where_it_does_not():
    explorer = mv.explore("resnet-50", capacity="4GiB")
    explorer._fit.click()
    assert "The cheapest that fits" in explorer._ways.value
    explorer.controls.batch.value = 8
    assert (explorer._ways.value, explorer._fit.layout.display) == ("", "none")


def test_mxnet_is_not_sized_for_a_card_that_it_cannot_use_without_a_word(resnet50):
    with pytest.warns(mv.PredictionWarning, match="too new for MXNet"):
        assert "too new for MXNet" in repr(mv.fit(resnet50, "H100", plan=mv.Plan()))
