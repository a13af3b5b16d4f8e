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
    assert explorer.plan == mv.frontier(graph.at(batch=48), "quick")["plan"].iloc[-1]
    assert explorer.profile.peak_bytes < mv.simulate(graph.at(batch=48), stale).peak_bytes
    assert controls.budget.slider.value == controls.budget.slider.max
    assert ran(explorer.python(), graph=graph)["plan"] == explorer.plan
    exploration.undo()
    assert (explorer.profile.graph.batch, explorer.plan) == (1, stale)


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
    code = explorer.python().replace('mv.frontier(graph, "quick")', "frontier")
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
    for words in ("no plan: 2.31 GiB", "pinned, batch 32: 4.62 GiB", "4.00 GiB: room for"):
        assert words in saved
    assert "pinned, batch 32" in explorer.canvas.frame["above"]


def test_the_code_stands_alone_or_names_what_the_user_has(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mine = random_graph(0, length=20)
    mine.save("mine.json")
    (odd := mv.classics.drop_bn_relu(mv.zoo.graph("resnet-50"))).save("odd.json")
    for call, mention in {
        'mv.explore("resnet-50", batch=64)': "batch=64",
        'mv.explore("resnet-50", dtype="float16", optimizer="adam")': "mv.trace('resnet-50', ",
        'mv.explore("mine.json", batch=3)': "'mine.json'",
        "mv.explore(mine)": "graph = mine",
        "mv.explore(mine.at(batch=5))": "mv.Graph.load('figures/",
        'mv.explore("resnet-50", plan="odd.json")': "mv.Plan.load('odd.json')",
        'mv.explore("resnet-50", plan=odd)': "plan = odd",
        'mv.explore("resnet-50", plan=mv.Plan.load("odd.json"))': "mv.Plan.load('figures/",
    }.items():
        own = {"mv": mv, "mine": mine, "odd": odd, "graph": mv.zoo.graph("vgg-fcn")}
        explorer = eval(call, own)
        assert mention in explorer.python()
        assert ran(explorer.python(), **own)["profile"].figures() == explorer.profile.figures()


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
