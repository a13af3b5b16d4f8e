"""The explorer in a real JupyterLab, in Chromium, with every other host blocked."""

import re

import pytest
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
    first.locator("canvas").press("0")
    yield first
    assert page.failures == []


def shows(explorer, profile):
    expect(explorer.locator("canvas")).to_have_attribute("data-peak", str(profile.peak_bytes))
    expect(explorer.locator(".memviz-peak b")).to_have_text(mv.format_size(profile.peak_bytes))


def point_at(explorer, right, down):
    box = explorer.locator("canvas").bounding_box()
    return {"x": right * box["width"], "y": down * box["height"]}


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
    names = {"mv": mv}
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
    canvas.press("+")
    expect(canvas).to_have_attribute("data-window", "0.25 0.75")
    canvas.press("ArrowRight")
    expect(canvas).to_have_attribute("data-window", re.compile(r"^0\.3[45]\d* 0\.8"))
    explorer.get_by_label("Find a layer").fill("stem_pool")
    explorer.get_by_label("Find a layer").press("Enter")
    expect(explorer.locator(".memviz-tip")).to_contain_text("stem_pool")
    explorer.get_by_label("Find a layer").fill("")
    slider(explorer, "stage2").locator(".noUi-handle").press("ArrowRight")
    shows(explorer, mv.simulate(resnet50, mv.stage_plan(resnet50, {"stage2": 4})))


def test_an_error_appears_in_the_widget_and_the_control_springs_back(explorer):
    batch = explorer.get_by_label("batch", exact=True)
    batch.fill("0")
    batch.press("Enter")
    expect(explorer.locator(".memviz-bad")).to_contain_text("The batch must be a whole number")
    expect(batch).to_have_value("32")


def test_a_second_explorer_measures_while_the_first_goes_on(page, explorer, resnet50):
    second = page.locator(".memviz").last
    drag(slider(second, "stage2"), 1.05)
    expect(slider(second, "stage2")).to_contain_text("one segment")
    shows(explorer, mv.simulate(resnet50))
    second.get_by_role("button", name="Measure").click()
    drag(slider(explorer, "stage1"), 1.05)
    shows(explorer, mv.simulate(resnet50, mv.stage_plan(resnet50, {"stage1": 1})))
    expect(second.locator(".memviz-result")).to_contain_text(
        re.compile("measured on the .*gradients 0,", re.S)
    )


UNSEEN_WRITE = """
import torch, memviz as mv

class Block(torch.nn.Linear):
    def forward(self, x):
        y = super().forward(x).sin().cos()
        y.register_hook(lambda _: self.bias.data.add_(1).shape and None)
        return y

model, inputs = torch.nn.Sequential(*(Block(64, 64) for _ in range(4))), (torch.randn(256, 64),)
mv.explore(model, inputs, mv.module_plan(mv.trace(model, inputs)), batch=256)
"""


def test_a_plan_that_changes_training_is_the_headline_of_its_measurement(lab):
    page = lab.run(UNSEEN_WRITE)
    explorer = page.locator(".memviz")
    expect(explorer.locator("canvas[data-peak]")).to_have_count(1)
    explorer.get_by_label("Find a layer").fill("2: copy of")  # only the checkpoints have it
    explorer.get_by_label("Find a layer").press("Enter")
    expect(explorer.locator(".memviz-tip")).to_contain_text("2: copy of its state")
    explorer.get_by_role("button", name="Measure").click()
    headline = explorer.locator(".memviz-result p").first
    expect(headline).to_contain_text("The plan changes training", timeout=180_000)
    expect(headline).to_have_attribute("role", "alert")
    close(page)
