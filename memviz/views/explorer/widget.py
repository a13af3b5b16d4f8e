"""The canvas, the controls and the buttons, put together."""

import threading
import warnings
from collections.abc import Callable
from functools import partial
from html import escape
from pathlib import Path
from typing import Any, Generic, NamedTuple, TypeVar

import ipywidgets as widgets
from matplotlib.figure import Figure

from memviz.core.plan import Plan, as_plan
from memviz.core.timeline import Timeline
from memviz.core.workload import Workload
from memviz.measuring.measurement import Measurement
from memviz.simulation.profile import Profile
from memviz.sizing.traces import Traces
from memviz.sizing.ways_out import ways_for
from memviz.support.errors import LayoutWarning
from memviz.support.files import FilePath, write_file
from memviz.support.progress import Progress
from memviz.support.units import Size
from memviz.views import plot
from memviz.views.explorer import panels
from memviz.views.explorer.canvas import Canvas, CanvasView
from memviz.views.explorer.code import Sources, python_of, shown_path
from memviz.views.explorer.controls import Controls, box, note
from memviz.views.explorer.exploration import Exploration, Inspection
from memviz.views.explorer.measuring import Measuring
from memviz.views.explorer.page import page_of
from memviz.views.explorer.state import Look
from memviz.views.plot.frame import SIZE
from memviz.views.plot.style import styled

_TABS = ("Plan its step", "The whole run")
Shown = TypeVar("Shown", Exploration, Inspection)


class Opened(NamedTuple):
    exploration: Exploration
    workload: Workload | None
    sources: Sources
    variants: dict[str, Any]
    """The adapters and the quantization that it was traced with."""
    again: Callable[[dict[str, Any], Size | None], "Opened"] | None
    """Traces the model with those options too, for that capacity."""


class _Shell(widgets.VBox, Generic[Shown]):  # type: ignore[misc]
    """The canvas, and the ways to take away what it shows."""

    children: Any

    def __init__(self, shown: Shown, sources: Sources) -> None:
        self._shown: Shown = shown
        self._sources, self._lock, self._code_shown = sources, threading.RLock(), False
        self._message, self._code = widgets.HTML(), widgets.HTML()
        self.canvas = Canvas(panels.frame_with_text(shown), shown.look)
        self.canvas.observe(self._on_look, "look")
        self._view = CanvasView(canvas=self.canvas)
        super().__init__(self._rows())
        self.add_class("memviz")

    def __repr__(self) -> str:
        return f"<Explorer of {self._shown.name}: run this cell in a notebook to use it>"

    def python(self) -> str:
        """The code that reproduces what is shown. A model that has no name is saved for it."""
        return python_of(self._shown, self._sources)

    def save_figure(
        self, path: FilePath, *, width: str | float = "two", height: float | None = None
    ) -> Path:
        """The timeline as it is shown, through `plot.save`."""
        shown = self._shown
        with styled():  # a figure that pyplot does not know of, so that no cell shows it
            ax = Figure(SIZE, layout="constrained").add_subplot()
        plot.timeline(shown.subject, ax, **shown.drawn_with() | shown.look.ranges(shown.scene))
        return plot.save(ax, path, width=width, height=height)

    def save_html(self, path: FilePath, *, progress: Progress = True) -> Path:
        """One page that needs neither Jupyter nor a network."""
        with self._lock:
            write_file(path, page_of(self._shown, progress).encode())
        return Path(path)

    def _rows(self) -> list[Any]:
        return [self._view, box(self._savers(), "memviz-wrap"), self._message, self._code]

    def _button(self, label: str, action: Callable[[], object], tooltip: str) -> Any:
        made = widgets.Button(description=label, tooltip=tooltip)
        made.on_click(lambda _: self._change(action))
        return made

    def _saver(self, what: str, suffix: Callable[[], str], save: Callable[[Path], object]) -> Any:
        def saved() -> str:
            path = self._sources.new_file(what.replace("figure", "timeline"), suffix())
            said = [f"Saved {shown_path(path)}."]
            with warnings.catch_warnings(action="always", category=LayoutWarning):
                warnings.showwarning = lambda message, *_, **__: said.append(str(message))
                save(path)
            return " ".join(said)

        return self._button(f"Save {what}", saved, f"Write the {what} to a new file")

    def _savers(self) -> list[Any]:
        kind = widgets.Dropdown(options=["pdf", "svg", "png"], tooltip="The figure's format")
        widths = {"two columns": "two", "one column": "one"}
        width = widgets.Dropdown(options=widths, tooltip="The figure's width")
        kind.layout.width = width.layout.width = "auto"
        return [
            self._button("Python", self._toggle_code, "Show the code that reproduces this"),
            self._saver("page", lambda: "html", partial(self.save_html, progress=self._report)),
            self._saver(
                "figure", lambda: kind.value, lambda p: self.save_figure(p, width=width.value)
            ),
            kind,
            width,
        ]

    def _report(self, done: int, total: int) -> None:
        self._message.value = panels.progress(done, total, "plan")

    def _notes(self) -> list[Any]:
        return [self._message]

    def _change(self, edit: Callable[[], object], beside: Any = None) -> None:
        """An edit may return a sentence for the user. After an error the controls spring back."""
        with self._lock:
            try:
                said = edit()
                html = panels.text(said) if said and isinstance(said, str) else ""
            except Exception as error:  # JupyterLab would hide it in its log console
                html = panels.error_text(error)
            notes = self._notes()
            beside = beside if beside in notes else self._message
            for each in notes:
                each.value = html if each is beside else ""
            self._show()

    def _on_look(self, event: dict[str, Any]) -> None:
        look, before = Look(**event["new"]), self._shown.look
        if look.view != before.view:
            self._change(partial(self._shown.set_look, look))
        elif look != before:  # the canvas has zoomed on its own
            with self._lock:
                self._shown.set_look(look)
                self._show_code()

    def _show(self, *, preview: bool = False) -> None:
        look = self._shown.look
        frame = panels.frame_with_text(self._shown, preview=preview and look.right - look.left == 1)
        self.canvas.show(frame, look)
        self._show_code()

    def _show_code(self) -> None:
        try:
            code = escape(self.python()) if self._code_shown else ""
            self._code.value = code and f'<pre class="tex2jax_ignore">{code}</pre>'
        except Exception as error:
            self._code.value = panels.error_text(error)

    def _toggle_code(self) -> None:
        self._code_shown = not self._code_shown


class Viewer(_Shell[Inspection]):
    def _rows(self) -> list[Any]:
        said = self._shown.summary
        return [widgets.HTML(panels.summary(said))] * bool(said) + super()._rows()

    @property
    def timeline(self) -> Timeline:
        return self._shown.subject


class Explorer(_Shell[Exploration]):
    """`plan` and `profile` are always what is shown. `sliders` holds one for each stage."""

    def __init__(self, opened: Opened) -> None:
        self._is_seen = self._is_searching = False
        self._earlier: list[Opened] = []
        """As it was before each change of adapters or quantization."""
        self._note, self._ways = note(), widgets.HTML().add_class("memviz-ways")
        self._why = widgets.HTML().add_class("memviz-why")
        self._ways_of: object = None
        self._take(opened)
        super().__init__(opened.exploration, opened.sources)
        self.canvas.on_msg(self._on_canvas)
        self._show_controls()
        self.run: Viewer | None = None

    def _take(self, opened: Opened) -> None:
        self._opened, self._sources = opened, opened.sources
        self._shown = self.exploration = exploration = opened.exploration
        vary = self._vary if opened.again else None
        self.controls = Controls(exploration, self._change, opened.variants, vary)
        self.measuring = opened.workload and Measuring(exploration, opened.workload)
        self.sliders = {name: row.slider for name, row in self.controls.stages.items()}

    def _open(self, opened: Opened) -> None:
        if self.measuring:
            self.measuring.cancel()
        self._take(opened)
        self.children = self._rows()

    def _vary(self, name: str, value: Any) -> str:
        """That is another model, with stages and plans of its own."""
        before, state = self._opened, self.exploration.state
        assert before.again
        self.controls.note_under(self.controls.lora).value = panels.text("Tracing…")
        self._open(before.again(dict(state.changes) | {name: value or None}, state.capacity))
        self._earlier.append(before)
        return "That is another model, so its plan starts afresh." * bool(state.plan.recomputed)

    def _take_back(self) -> None:
        if self.exploration.can_undo:
            self.exploration.undo()
        elif self._earlier:
            self._open(self._earlier.pop())

    def _reset(self) -> None:
        if self._earlier:
            self._open(self._earlier[0])
            self._earlier.clear()
        self.exploration.reset()

    def _find_ways(self) -> None:
        graph, capacity = self.profile.given, self.exploration.scene.capacity
        assert capacity
        self._message.value = panels.text("Trying each way out. Some trace the model again…")
        traces = Traces.of(graph, self._opened.workload or graph, None, {})
        self._ways.value, self._ways_of = ways_for(traces, capacity)._repr_html_(), self._asked()

    def _asked(self) -> object:
        return self.exploration, self.exploration.state.changes, self.exploration.state.capacity

    def _notes(self) -> list[Any]:
        return [self._message, self._note, *self.controls.notes]

    def show_beside(self, run: Viewer) -> None:
        """The run that the step was taken from. Its summary stands above both."""
        tabs = widgets.Tab([widgets.VBox(self.children), run], titles=_TABS)
        self.run, self.children, run.children = run, [run.children[0], tabs], run.children[1:]

    @property
    def plan(self) -> Plan:
        return self.exploration.plan()

    @plan.setter
    def plan(self, plan: Plan | FilePath) -> None:
        with self._lock:
            self.exploration.set_plan(as_plan(plan))
            self._show()

    @property
    def profile(self) -> Profile:
        return self.exploration.profile

    @property
    def measurement(self) -> Measurement | None:
        """The last real run."""
        return self.measuring.measurement if self.measuring else None

    def save_plan(self, path: FilePath) -> Path:
        """With its sizes and its card, at which an explorer opens it again."""
        self.plan.save(path)
        return Path(path)

    def _rows(self) -> list[Any]:
        exploration, measuring = self.exploration, self.measuring
        self._undo = self._button("Undo", self._take_back, "Take back the last change")
        self._pin = self._button("Pin", exploration.toggle_pin, "Keep this plan's curve in view")
        self._fit = self._button("What would make it fit?", self._find_ways, "Rank the ways out")
        python, *savers = self._savers()
        buttons = [
            self._undo,
            self._button("Reset", self._reset, "Go back to the start"),
            self._pin,
            python,
            self._saver("plan", lambda: "json", self.save_plan),
            *savers,
            *([measuring.button, measuring.batch] if measuring else []),
            self._fit,
        ]
        rows = [self._view, self._note, self.controls.widget, box(buttons, "memviz-wrap")]
        results = [self._why, self._ways, *([measuring.widget] if measuring else [])]
        return [*rows, self._message, self._code, *results]

    def _show(self, *, preview: bool = True) -> None:
        """The canvas asks for the details of a preview once someone points at it."""
        self.exploration.follow_frontier()
        super()._show(preview=preview)
        self._show_controls()
        self._search_if_stale()

    def _show_controls(self) -> None:
        self.controls.show()
        self._undo.disabled = not (self.exploration.can_undo or self._earlier)
        verdict = self.exploration.scene.verdict
        self._fit.layout.display = None if verdict and not verdict.fits else "none"
        self._why.value = panels.why_too_large(self.exploration)
        if self._ways_of != self._asked():
            self._ways.value = ""
        self._pin.description = "Unpin" if self.exploration.pinned else "Pin"
        if self.measuring:
            self.measuring.show()

    def _on_canvas(self, _canvas: Canvas, message: dict[str, Any], _buffers: object) -> None:
        if message["kind"] == "toggle":
            toggle = partial(self.exploration.toggle, message["layer"], keep=message["keep"])
            self._change(toggle, self._note)
        elif message["kind"] == "gesture":
            self.exploration.begin_gesture()
        elif message["kind"] == "point":
            self._change(lambda: self.exploration.set_point(message["row"]), self._note)
        elif message["kind"] == "details":
            with self._lock:
                self._show(preview=False)
        else:  # the frontier is only worth its time once someone is looking
            with self._lock:
                self._is_seen = True
                self._search_if_stale()

    def _search_if_stale(self) -> None:
        if self._is_seen and not (self._is_searching or self.exploration.has_curve):
            self._is_searching = True
            search = partial(self.exploration.curve_at, *self.exploration.state.question)
            threading.Thread(target=self._search, args=(search,), daemon=True).start()

    def _search(self, search: Callable[[], object]) -> None:
        """One at a time, so a drag over many sizes is searched only where it has got to."""
        try:
            search()
        except Exception as error:
            self._message.value, self._is_seen = panels.error_text(error), False
        with self._lock:
            self._is_searching = False
            self._show()
