"""A real JupyterLab in a real Chromium, with no network beyond it. For tests and benchmarks."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nbformat
from playwright.sync_api import Browser, Locator, Page, sync_playwright

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
_NO_OTHER_HOST = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
_SETTINGS = {
    "@jupyterlab/notebook-extension/tracker": {"windowingMode": "none"},
}


@dataclass
class Lab:
    browser: Browser
    address: str
    token: str
    folder: Path

    def open(self, notebook: str, width: int = 1400, height: int = 1100, scale: float = 1) -> Page:
        """The notebook in a fresh workspace, with its kernel idle."""
        page = self.browser.new_page(
            viewport={"width": width, "height": height}, device_scale_factor=scale
        )
        page.set_default_timeout(180_000)
        page.goto(
            f"{self.address}/lab/workspaces/w{secrets.token_hex(3)}/tree/{notebook}?token={self.token}"
        )
        kernel = "jupyterapp.shell.currentWidget?.sessionContext?.session?.kernel"
        page.wait_for_function(
            f"window.{kernel.replace('jupyterapp', 'jupyterapp?')}?.status === 'idle'"
        )
        command(page, "application:toggle-left-area")
        return page

    def run(self, *cells: str, before: str = "", **window: Any) -> Page:
        """A new notebook of these cells, running. The JavaScript `before` goes first."""
        notebook = nbformat.v4.new_notebook(
            cells=[nbformat.v4.new_code_cell(each) for each in cells]
        )
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.folder / (name := f"{secrets.token_hex(3)}.ipynb"))
        page = self.open(name, **window)
        page.evaluate(f"() => {{ {before} }}")
        command(page, "notebook:run-all-cells")
        return page


def command(page: Page, name: str, **arguments: Any) -> None:
    page.evaluate(
        "([name, given]) => void jupyterapp.commands.execute(name, given)", [name, arguments]
    )


def close(page: Page) -> None:
    page.evaluate("jupyterapp.shell.currentWidget.sessionContext.shutdown()")
    page.close()


def slider(explorer: Locator, name: str) -> Locator:
    return explorer.locator(".memviz-row", has=explorer.page.locator(f"label:text-is('{name}')"))


def drag(row: Locator, share: float) -> None:
    """Drag a slider's handle to this share of its track."""
    row.scroll_into_view_if_needed()
    track, mouse = row.locator(".noUi-base").bounding_box(), row.page.mouse
    assert track
    row.locator(".noUi-handle").hover()
    mouse.down()
    mouse.move(track["x"] + share * track["width"], track["y"], steps=8)
    mouse.up()


@contextmanager
def jupyterlab(home: Path, python: str = sys.executable) -> Iterator[Lab]:
    """Started as a user would, by `memviz lab`, on the loopback address."""
    for plugin, values in _SETTINGS.items():
        path = home / "settings" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(values))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    token, folder = secrets.token_hex(8), home / "notebooks"
    options = [
        f"--port={port}",
        "--ip=127.0.0.1",
        f"--IdentityProvider.token={token}",
        "--no-browser",
    ]
    options += ["--LabApp.expose_app_in_browser=True", "--LabApp.extension_manager=readonly"]
    places = {"JUPYTERLAB_SETTINGS_DIR": "settings", "JUPYTERLAB_WORKSPACES_DIR": "workspaces"}
    places["JUPYTER_DATA_DIR"] = "data"  # which has the signatures of trusted notebooks
    environment = os.environ | {name: str(home / place) for name, place in places.items()}
    environment.pop("MPLBACKEND", None)
    with (home / "server.log").open("w") as log:
        server = subprocess.Popen(
            [python, "-m", "memviz", "lab", "--folder", folder, *options],
            stderr=log,
            env=environment,
            cwd=home,
        )
    try:
        _await_port(port, server, home / "server.log")
        with sync_playwright() as playwright:
            names = ("chromium", "chromium-browser", "google-chrome")
            program = next(filter(None, map(shutil.which, names)), None)
            browser = playwright.chromium.launch(
                executable_path=program, args=[*_QUIET, _NO_OTHER_HOST]
            )
            yield Lab(browser, f"http://127.0.0.1:{port}", token, folder)
    finally:
        server.terminate()
        server.wait()


def _await_port(port: int, server: "subprocess.Popen[bytes]", log: Path) -> None:
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.2)
    raise RuntimeError(f"JupyterLab did not start:\n{log.read_text()}")
