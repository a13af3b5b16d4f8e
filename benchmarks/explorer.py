"""From a key press on a slider to the painted timeline, against an empty round trip."""

import statistics
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import Locator, expect

from benchmarks.common import heading, row
from tools.browser import close, jupyterlab, slider

ECHO = """
import ipywidgets as w
ping, pong = w.IntSlider(), w.HTML()
w.dlink((ping, "value"), (pong, "value"), str)
w.VBox([ping, pong]).add_class("echo")
"""
# From the key press, through the first change that the kernel's answer makes, to the next frame.
WATCH = """element => {
  window.latency = new Promise(done => {
    let start;
    const pressed = () => (start = performance.now());
    window.addEventListener("keydown", pressed, {capture: true, once: true});
    const watcher = new MutationObserver(() => {
      watcher.disconnect();
      requestAnimationFrame(() => done(performance.now() - start));
    });
    watcher.observe(element, {attributeFilter: ["data-peak"], childList: true, subtree: true});
  });
}"""
ROUNDS = 20


def milliseconds(handle: Locator, watched: Locator, key: str) -> float:
    handle.focus()
    handle.page.wait_for_timeout(400)
    watched.evaluate(WATCH)
    handle.press(key)
    return handle.page.evaluate("window.latency")


def main(names: list[str]) -> None:
    heading("Network", "Slider to paint", "Empty round trip", "Ratio")
    with tempfile.TemporaryDirectory() as home, jupyterlab(Path(home)) as lab:
        for name in names or ("resnet-200", "resnet-1000", "lstm-1000"):
            page = lab.run(ECHO, f"import memviz as mv\nmv.explore({name!r})", height=1400)
            explorer = page.locator(".memviz")
            # The frontier's search would compete for the cores.
            expect(slider(explorer, "budget")).to_contain_text("no limit", timeout=900_000)
            sides = [
                (slider(explorer, "stage3").locator(".noUi-handle"), explorer.locator("canvas")),
                (page.locator(".echo .noUi-handle"), page.locator(".echo .widget-html")),
            ]
            keys = ["ArrowRight"] * (ROUNDS // 2) + ["ArrowLeft"] * (ROUNDS // 2)
            rounds = [[milliseconds(*side, key) for side in sides] for key in keys]
            ours, empty = map(statistics.median, zip(*rounds, strict=True))
            row(Path(name).name, f"{ours:.0f} ms", f"{empty:.0f} ms", f"{ours / empty:.1f}")
            close(page)


main(sys.argv[1:])
