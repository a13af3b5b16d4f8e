"""The explorer in a real JupyterLab, in Chromium, with every other host blocked."""

import re

import pytest
from graphs import renamed
from playwright.sync_api import expect

import memviz as mv
from tools.browser import close, command, drag, jupyterlab, slider

pytestmark = pytest.mark.xdist_group("browser")
expect.set_options(timeout=60_000)

START = 'import memviz as mv\ngraph = mv.zoo.graph("resnet-50")'


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with jupyterlab(tmp_path_factory.mktemp("lab")) as running:
        yield running


@pytest.fixture(scope="module")
def page(lab):
    tiny = "mv.zoo.resnet((1, 2), width=8, batch=2, image=32)"
    page = lab.run(f"{START}\nmv.explore(graph)", f"mv.explore(*{tiny})", height=1700)
    page.failures = []
    page.on("pageerror", lambda error: page.failures.append(error))
    expect(page.locator(".memviz canvas[data-peak]")).to_have_count(2)
    yield page
    close(page)


@pytest.fixture
def explorer(page, resnet50):
    first = page.locator(".memviz").first
    first.get_by_role("button", name="Reset").click()
    shows(first, mv.simulate(resnet50))
    expect(first.locator("canvas")).to_have_attribute("data-window", "0 1")
    yield first
    assert page.failures == []


def shows(explorer, profile):
    expect(explorer.locator("canvas")).to_have_attribute("data-peak", str(profile.peak_bytes))
    expect(explorer.locator(".memviz-peak b")).to_have_text(mv.format_size(profile.peak_bytes))


def type_in(field, text):
    """Key by key, over what is there."""
    field.click()
    field.page.keyboard.press("ControlOrMeta+a")
    field.page.keyboard.press("Backspace")
    field.page.keyboard.type(text)


def point_at(explorer, right, down):
    box = explorer.locator("canvas").bounding_box()
    return {"x": right * box["width"], "y": down * box["height"]}


def test_a_large_graph_gets_its_tensors_back_under_the_pointer_and_a_length_is_typed(lab):
    llama = mv.zoo.graph("torch:llama-3-8b-lora")
    page = lab.run(
        f"{START}\nmv.explore('resnet-1000')", f"mv.explore({llama.name!r})", height=1700
    )
    large, language = (page.locator(".memviz").nth(number) for number in range(2))
    type_in(language.locator(".memviz-row input[type=number]"), "8192\n")
    shows(language, mv.simulate(llama.at(length=8192)))

    slider(large, "stage3").locator(".noUi-handle").press("End")
    shows(
        large,
        mv.simulate(graph := mv.zoo.graph("resnet-1000"), mv.stage_plan(graph, {"stage3": 1})),
    )
    for nudge in range(60):
        large.locator("canvas").hover(position=point_at(large, 0.3 + nudge / 1000, 0.85))
        if large.locator(".memviz-tip").is_visible():
            break
        page.wait_for_timeout(500)
    expect(large.locator(".memviz-tip")).to_contain_text("kept: needed until")
    close(page)


def test_dragging_a_slider_in_the_first_notebook_lowers_the_peak(lab):
    page, graph = lab.open("01-tour.ipynb"), mv.zoo.graph("resnet-200")
    for _ in range(7):  # down to the explorer
        command(page, "notebook:run-cell-and-select-next")
    explorer = page.locator(".memviz")
    shows(explorer, mv.simulate(graph))
    drag(slider(explorer, "stage3"), 0.5)
    expect(slider(explorer, "stage3")).to_contain_text("segments")
    page.wait_for_timeout(1500)  # frames may still be on their way
    segments = int(re.search(r"(\d+) segments", slider(explorer, "stage3").inner_text())[1])
    planned = mv.simulate(graph, mv.stage_plan(graph, {"stage3": segments}))
    shows(explorer, planned)
    assert planned.peak_bytes < 0.8 * mv.simulate(graph).peak_bytes
    close(page)


def test_hover_describes_a_tensor_and_a_click_drops_it(explorer, resnet50):
    canvas, spot = explorer.locator("canvas"), point_at(explorer, 0.5, 0.6)
    canvas.hover(position=spot)
    expect(explorer.locator(".memviz-tip")).to_contain_text(
        re.compile(r"float32, [\d.]+ MiB.*kept: needed until")
    )
    name = explorer.locator(".memviz-tip div").first.inner_text()
    canvas.click(position=spot)
    expect(explorer).to_contain_text("custom")
    shows(explorer, mv.simulate(resnet50, mv.edit_plan(resnet50, mv.Plan(), drop=name)))
    explorer.get_by_role("button", name="Undo").click()
    expect(slider(explorer, "stage1")).to_contain_text("keep everything")
    shows(explorer, mv.simulate(resnet50))


def test_the_budget_slider_ends_at_the_least_plan_and_the_code_says_so(explorer, resnet50):
    expect(slider(explorer, "budget")).to_contain_text("no limit")
    drag(slider(explorer, "budget"), 1.05)
    least = mv.simulate(resnet50, mv.frontier(resnet50, "quick")["plan"].iloc[-1])
    shows(explorer, least)
    explorer.get_by_role("button", name="Python").click()
    names = {"graph": resnet50}
    exec(explorer.locator("pre").inner_text(), names)
    assert names["profile"].peak_bytes == least.peak_bytes
    explorer.get_by_role("button", name="Python").click()


def test_buttons_save_the_figure_and_the_plan(lab, explorer, resnet50):
    drag(slider(explorer, "stage2"), 1.05)
    plan = mv.stage_plan(resnet50, {"stage2": 1})
    shows(explorer, mv.simulate(resnet50, plan))
    explorer.get_by_role("button", name="Save figure").click()
    expect(explorer).to_contain_text("Saved figures/resnet-50-timeline.pdf")
    explorer.get_by_role("button", name="Save plan").click()
    expect(explorer).to_contain_text("Saved figures/resnet-50-plan.json")
    assert (lab.folder / "figures/resnet-50-timeline.pdf").read_bytes().startswith(b"%PDF")
    assert mv.Plan.load(lab.folder / "figures/resnet-50-plan.json") == plan


def test_zoom_pan_search_and_sliders_work_from_the_keyboard(explorer, resnet50):
    canvas = explorer.locator("canvas")
    keyboard, cells = canvas.page.keyboard, canvas.page.locator(".jp-Cell")
    canvas.click(position=point_at(explorer, 0.1, 0.15))
    for key, window in (("+", "0.25 0.75"), ("ArrowRight", r"0\.3[45]\d* 0\.8"), ("Escape", "0 1")):
        keyboard.press(key)
        expect(canvas).to_have_attribute("data-window", re.compile(f"^{window}"))
    keyboard.type("dd")
    type_in(explorer.get_by_label("Find a layer"), "stem_pool\n")
    expect(explorer.locator(".memviz-tip")).to_contain_text("stem_pool")
    type_in(explorer.get_by_label("Find a layer"), "")
    expect(cells).to_have_count(2)
    slider(explorer, "stage2").locator(".noUi-handle").press("ArrowRight")
    shows(explorer, mv.simulate(resnet50, mv.stage_plan(resnet50, {"stage2": 4})))


def test_an_error_appears_in_the_widget_and_the_control_springs_back(explorer):
    batch = explorer.get_by_label("batch", exact=True)
    type_in(batch, "0\n")
    expect(error := explorer.locator(".memviz-bad")).to_contain_text("must be a whole number")
    assert 0 < error.bounding_box()["y"] - batch.bounding_box()["y"] < 50
    expect(batch).to_have_value("32")


def test_the_sliders_stay_in_place_when_the_verdict_changes(explorer):
    explorer.get_by_label("GPU").select_option("T4")
    expect(explorer.locator(".memviz-good")).to_contain_text("fits")
    expect(slider(explorer, "budget")).to_contain_text("no limit")
    place = slider(explorer, "stage1").bounding_box()
    type_in(explorer.get_by_label("batch", exact=True), "512\n")
    expect(explorer.locator(".memviz-why")).to_contain_text("where there is room for")
    assert slider(explorer, "stage1").bounding_box() == place
    type_in(explorer.get_by_label("batch", exact=True), "8")
    expect(explorer.locator(".memviz-why")).to_have_css("opacity", "0.4")


def test_a_second_explorer_measures_while_the_first_goes_on(page, explorer, resnet50):
    second = page.locator(".memviz").last
    drag(slider(second, "stage2"), 1.05)
    expect(slider(second, "stage2")).to_contain_text("one segment")
    shows(explorer, mv.simulate(resnet50))
    second.get_by_role("button", name="Measure").click()
    second.get_by_role("button", name="Cancel").click()
    expect(second.locator(".memviz-result")).to_have_text("Cancelled.")
    second.get_by_role("button", name="Measure").click()
    drag(slider(explorer, "stage1"), 1.05)
    shows(explorer, mv.simulate(resnet50, mv.stage_plan(resnet50, {"stage1": 1})))
    expect(second.locator(".memviz-result")).to_contain_text(
        re.compile("measured on the .*Step time.*gradients 0,", re.S)
    )
    expect(second).not_to_contain_text("an earlier plan")
    drag(slider(second, "stage2"), -0.05)
    expect(second).to_contain_text("an earlier plan")


def test_a_click_on_the_frontier_chooses_its_plan(explorer, resnet50):
    explorer.locator("[data-point]").last.click()
    shows(explorer, mv.simulate(resnet50, mv.frontier(resnet50, "quick")["plan"].iloc[-1]))


def test_the_canvas_follows_the_theme_and_no_prompt_covers_it(page, explorer):
    picture = "canvas => canvas.toDataURL()"
    page.mouse.move(0, 0)
    light = explorer.locator("canvas").evaluate(picture)
    for theme, comparison in (("Dark", "!=="), ("Light", "===")):
        command(page, "apputils:change-theme", theme=f"JupyterLab {theme}")
        now = "document.querySelector('.memviz canvas').toDataURL()"
        page.wait_for_function(f"light => {now} {comparison} light", arg=light)
    expect(page.locator("#jupyterlab-splash")).to_have_count(0)
    expect(page.get_by_text("Would you like")).to_have_count(0)


def test_the_page_works_offline_and_names_stay_text(lab, resnet50, tmp_path):
    name = '</script><img src=x onerror="document.title=1">'
    graph = mv.trace(renamed(resnet50, 0, name), name=name)
    mv.explore(graph, plan=(saved := mv.stage_plan(graph, [2, 2, 0, 0]))).save_html(
        tmp_path / "page.html"
    )
    page = lab.browser.new_context(offline=True).new_page()
    page.goto((tmp_path / "page.html").as_uri())
    shows(page.locator("main"), mv.simulate(graph, saved))
    expect(page.locator("output")).to_contain_text("as saved")
    page.get_by_role("slider").press("Home")
    shows(page.locator("main"), mv.simulate(graph))
    page.get_by_role("slider").press("End")
    least = mv.frontier(graph, "quick")["plan"].iloc[-1]
    shows(page.locator("main"), mv.simulate(graph, least))
    kept = page.locator("tbody td:nth-child(8)").all_inner_texts()
    assert kept == list(map(mv.format_size, mv.layers(graph, least)["kept_bytes"]))
    page.get_by_label("strategy").select_option("sublinear")
    shows(page.locator("main"), mv.simulate(graph, mv.classics.sublinear(graph)))
    type_in(page.get_by_label("Find a layer"), "stem_pool\n")
    expect(page.locator(".memviz-tip")).to_contain_text("stem_pool")
    expect(page.locator("img")).to_have_count(0)
    expect(page.locator("h1")).to_have_text(name)
    page.close()


def test_figures_turn_grey_while_a_value_is_typed_and_the_notebook_keeps_its_keys(explorer):
    timeline, batch = (
        explorer.locator(".memviz-timeline"),
        explorer.get_by_label("batch", exact=True),
    )
    type_in(batch, "64")
    expect(explorer.get_by_text("not taken yet")).to_be_visible()
    batch.press("Enter")
    expect(timeline).to_have_attribute("data-doubt", "")
    page = explorer.page
    page.evaluate(
        "window.ran = []; jupyterapp.commands.commandExecuted.connect((_, e) => ran.push(e.id))"
    )
    batch.press("ControlOrMeta+s")
    page.wait_for_function("ran.includes('docmanager:save')", timeout=20_000)
    batch.press("Escape")
    page.keyboard.press("j")
    page.wait_for_function("ran.includes('notebook:move-cursor-down')", timeout=20_000)
    clipped = "all => all.filter(e => e.scrollWidth > e.clientWidth + 1).map(e => e.textContent)"
    assert explorer.locator(".widget-label").evaluate_all(clipped) == []


SLOW_TO_LOAD = (
    "AbortSignal.timeout = ((real) => () => real(0))(AbortSignal.timeout.bind(AbortSignal))"
)


def test_a_widget_that_is_slow_to_load_follows_the_sliders_until_its_kernel_is_gone(lab, resnet50):
    page = lab.run(f"{START}\nmv.explore(graph)", before=SLOW_TO_LOAD)
    explorer = page.locator(".memviz")
    slider(explorer, "stage2").locator(".noUi-handle").press("End")
    shows(explorer, mv.simulate(resnet50, mv.stage_plan(resnet50, {"stage2": 1})))
    kernel = "jupyterapp.shell.currentWidget.sessionContext.session.kernel"
    page.evaluate(f"void {kernel}.requestExecute({{code: 'import time; time.sleep(3)'}})")
    expect(explorer.get_by_text("The kernel is busy")).to_be_visible()
    expect(explorer.locator(".memviz-doubt")).to_be_hidden()
    page.evaluate(f"void {kernel}.restart()")
    expect(explorer.get_by_text("stopped or restarted")).to_be_visible()
    page.wait_for_function(f"{kernel}.status === 'idle'")
    close(page)


def test_a_finished_progress_bar_leaves_nothing_in_the_notebook(lab):
    page = lab.run(SLOW_WORK)
    expect(page.locator(".jp-OutputArea")).to_contain_text(re.compile(r"Work: +\d+%"))
    expect(page.locator(".jp-OutputArea")).to_have_text(re.compile(r"^(\[1\]:)?\s*'done'$"))
    saved = page.evaluate("JSON.stringify(jupyterapp.shell.currentWidget.model.toJSON())")
    assert "widget-view" not in saved
    close(page)


SLOW_WORK = """
import time
from memviz.support.progress import progress_bar
with progress_bar("Work", 35, "step") as bar:
    for _ in range(35):
        time.sleep(0.1)
        bar.update()
"done"
"""


UNSEEN_WRITE = """
import torch, memviz as mv

class Block(torch.nn.Linear):
    def forward(self, x):
        y = (saved := super().forward(x)).sin().cos()
        y.register_hook(lambda _: saved.data.add_(1).shape and None)
        return y

model, inputs = torch.nn.Sequential(*(Block(64, 64) for _ in range(4))), (torch.randn(256, 64),)
mv.explore(model, inputs, mv.module_plan(mv.trace(model, inputs)), batch=256)
"""


@pytest.fixture(scope="module")
def torch_explorers(lab):
    """Without the write and with it, in one kernel, which imports PyTorch once."""
    harmless = UNSEEN_WRITE.replace("y.register_hook", "# y.register_hook")
    page = lab.run(harmless, UNSEEN_WRITE, height=2400)
    expect(page.locator(".memviz canvas[data-peak]")).to_have_count(2)
    yield page.locator(".memviz")
    close(page)


def test_a_plan_of_modules_is_shown_with_its_checkpoints_copies(torch_explorers):
    explorer = torch_explorers.first
    type_in(explorer.get_by_label("Find a layer"), "2: copy of\n")
    expect(explorer.locator(".memviz-tip")).to_contain_text("2: copy of its state")


def test_a_plan_that_changes_training_is_the_headline_of_its_measurement(torch_explorers):
    explorer = torch_explorers.last
    explorer.get_by_role("button", name="Measure").click()
    headline = explorer.locator(".memviz-result p").first
    expect(headline).to_contain_text("The plan changes training", timeout=180_000)
    expect(headline).to_have_attribute("role", "alert")
