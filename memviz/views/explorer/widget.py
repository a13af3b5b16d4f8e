"""`explore`: the canvas, the controls and the buttons, put together."""

import inspect
import itertools
import re
import threading
import warnings
from collections.abc import Callable
from functools import partial
from html import escape
from pathlib import Path
from typing import Any, Generic, TypeVar

import ipywidgets as widgets
from matplotlib.figure import Figure

from memviz import zoo
from memviz.core.graph import Graph
from memviz.core.plan import Plan, as_plan
from memviz.core.run import Run
from memviz.core.timeline import Timeline
from memviz.core.workload import Workload, parse_options
from memviz.measuring.measurement import Measurement
from memviz.models import open_workload, trace_for
from memviz.simulation.profile import Profile
from memviz.sizing.capacity import Capacity
from memviz.sizing.fitting import Fit
from memviz.sources import saved_run
from memviz.support.cards import cards_named
from memviz.support.errors import LayoutWarning, UsageError
from memviz.support.files import FilePath, write_file
from memviz.support.progress import Progress
from memviz.support.units import Size
from memviz.views import plot
from memviz.views.explorer import panels
from memviz.views.explorer.canvas import Canvas
from memviz.views.explorer.code import Sources, python_of, shown_path
from memviz.views.explorer.controls import Controls, box
from memviz.views.explorer.exploration import Exploration, Inspection
from memviz.views.explorer.measuring import Measuring
from memviz.views.explorer.page import page_of
from memviz.views.explorer.state import Changes, Look
from memviz.views.plot.frame import SIZE
from memviz.views.plot.style import styled

_TABS = ("Plan its step", "The whole run")
Shown = TypeVar("Shown", Exploration, Inspection)


def explore(
    model: Any,
    inputs: Any = None,
    plan: Plan | FilePath | None = None,
    *,
    capacity: Size | None = None,
    folder: FilePath = "figures",
    **options: Any,
) -> "Explorer | Viewer":
    """Sliders and a timeline for a graph, a profile, a fit, or anything that `trace` takes.

    A `Timeline`, such as a snapshot, has no plan to change, and so comes without the sliders.
    A `capacity` gives a snapshot its verdict.
    A `Run`, or its file, gives both: the sliders for its step, and its own timeline.

    Its buttons save to `folder`. Only a model, or a graph of the zoo, can be measured from it.
    """
    if isinstance(inputs, Plan):
        inputs, plan = None, inputs
    if isinstance(model, Fit):
        model, capacity = model.profile, capacity or model.capacity.as_typed
    if isinstance(model, Profile):
        model, plan = model.given, plan or model.plan
    caller = inspect.currentframe()
    variables = caller.f_back.f_globals if caller and caller.f_back else {}
    if isinstance(model := saved_run(model) or model, Run):
        return _of_run(model, plan, capacity, folder, options, variables)
    if isinstance(model, Timeline):
        return Viewer(Inspection(model, capacity), Sources(variables, _namer(model.name, folder)))
    return _of_step(model, inputs, plan, capacity, folder, options, variables)


def _of_run(
    run: Run,
    plan: Plan | FilePath | None,
    capacity: Size | None,
    folder: FilePath,
    options: dict[str, Any],
    variables: dict[str, Any],
) -> "Explorer | Viewer":
    """The sliders for its step, with the whole run behind a tab."""
    if run.timeline is None:
        raise UsageError(f"There is nothing to show of {run.name}. {run.problem}")
    is_known = len(cards_named(run.gpu)) == 1
    capacity = capacity or (run.gpu if is_known else run.room_bytes)
    shown = Inspection(run.timeline, capacity, repr(run))
    whole = Viewer(shown, Sources(variables, _namer(run.name, folder)))
    if not run.graphs:
        return whole
    capacity = capacity or run.graph.setup.gpu or None
    explorer = _of_step(run.graph, None, plan, capacity, folder, options, variables)
    explorer.show_beside(whole)
    return explorer


def _of_step(
    model: Any,
    inputs: Any,
    plan: Plan | FilePath | None,
    capacity: Size | None,
    folder: FilePath,
    options: dict[str, Any],
    variables: dict[str, Any],
) -> "Explorer":
    given = None if plan is None else as_plan(plan)
    card = Capacity.of(capacity).card if capacity else None
    graph = trace_for(model, inputs, options, plan=given, card=card)
    own = model.chosen if isinstance(model, Graph) else {}
    brought = {
        name: each for name, each in graph.chosen.items() if each not in (None, own.get(name))
    }
    arguments = (model,) if inputs is None else (model, inputs)
    sources = Sources(variables, _namer(graph.name, folder), arguments, brought | options)
    if not isinstance(plan, Plan | None):
        sources.files.append((given, Path(plan).expanduser().absolute()))
    workload = _workload(graph, model, inputs, options)
    trace_again = partial(_traced_again, workload, given) if workload else None
    return Explorer(Exploration(graph, given, capacity, trace_again), workload, sources)


def _traced_again(workload: Workload, plan: Plan | None, **changes: Any) -> Graph:
    given = parse_options(changes) | ({"device": "cuda"} if changes["gpu"] else {})
    return trace_for(workload, None, given, plan=plan)


def _workload(graph: Graph, model: Any, inputs: Any, options: dict[str, Any]) -> Workload | None:
    """The graph's own, if its model is at hand."""
    chosen = parse_options(graph.chosen)
    if isinstance(model, Graph):
        return Workload(graph.name, **chosen) if zoo.is_preset(graph) else None
    if isinstance(model, str) and zoo.has(model):
        return Workload(model, inputs, **chosen | options)
    workload = open_workload(model, inputs, chosen | options)
    if isinstance(workload.model, Graph):
        return None
    return workload.changed(autocast=graph.setup.autocast or None)  # one around this call ends


def _namer(model: str, folder: FilePath) -> Callable[[str, str], Path]:
    folder = Path(folder).expanduser().absolute()

    def new_file(what: str, suffix: str) -> Path:
        """A name that no earlier save has."""
        stem = re.sub(r"[^\w-]+", "-", model).strip("-")[:80] + f"-{what}"
        names = (f"{stem}-{number}" if number > 1 else stem for number in itertools.count(1))
        free = next(name for name in names if not any(folder.glob(f"{name}.*")))
        return folder / f"{free}.{suffix}"

    return new_file


class _Shell(widgets.VBox, Generic[Shown]):  # type: ignore[misc]
    """The canvas, and the ways to take away what it shows."""

    children: Any

    def __init__(self, shown: Shown, sources: Sources) -> None:
        self._shown: Shown = shown
        self._sources, self._lock, self._code_shown = sources, threading.RLock(), False
        self._message, self._code = widgets.HTML(), widgets.HTML()
        self.canvas = Canvas(panels.frame_with_text(shown), shown.look)
        self.canvas.observe(self._on_look, "look")
        super().__init__(self._rows())
        self.add_class("memviz")

    def __repr__(self) -> str:
        return f"<Explorer of {self._shown.name}: run this cell in JupyterLab to use it>"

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
        return [self.canvas, box(self._savers(), "memviz-wrap"), self._message, self._code]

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

    def _change(self, edit: Callable[[], object]) -> None:
        """An edit may return a sentence for the user. After an error the controls spring back."""
        with self._lock:
            try:
                said = edit()
                self._message.value = (
                    panels.text(said, "memviz-good") if isinstance(said, str) else ""
                )
            except Exception as error:  # JupyterLab would hide it in its log console
                self._message.value = panels.error_text(error)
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

    def __init__(
        self, exploration: Exploration, workload: Workload | None, sources: Sources
    ) -> None:
        self.exploration, self._is_seen, self._is_searching = exploration, False, False
        self.controls = Controls(exploration, self._change)
        self.measuring = workload and Measuring(exploration, workload)
        self.sliders = {name: row.slider for name, row in self.controls.stages.items()}
        super().__init__(exploration, sources)
        self.canvas.on_msg(self._on_canvas)
        self._show_controls()
        self.run: Viewer | None = None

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
        self._undo = self._button("Undo", exploration.undo, "Take back the last change")
        self._pin = self._button("Pin", exploration.toggle_pin, "Keep this plan's curve in view")
        python, *savers = self._savers()
        buttons = [
            self._undo,
            self._button("Reset", exploration.reset, "Go back to the start"),
            self._pin,
            python,
            self._saver("plan", lambda: "json", self.save_plan),
            *savers,
            *([measuring.button, measuring.batch] if measuring else []),
        ]
        rows = [self.canvas, self.controls.widget, box(buttons, "memviz-wrap")]
        return [*rows, self._message, self._code, *([measuring.widget] if measuring else [])]

    def _show(self, *, preview: bool = True) -> None:
        """The canvas asks for the details of a preview once someone points at it."""
        self.exploration.follow_frontier()
        super()._show(preview=preview)
        self._show_controls()
        self._search_if_stale()

    def _show_controls(self) -> None:
        self.controls.show()
        self._undo.disabled = not self.exploration.can_undo
        self._pin.description = "Unpin" if self.exploration.pinned else "Pin"
        if self.measuring:
            self.measuring.show()

    def _on_canvas(self, _canvas: Canvas, message: dict[str, Any], _buffers: object) -> None:
        if message["kind"] == "toggle":
            self._change(lambda: self.exploration.toggle(message["layer"], keep=message["keep"]))
        elif message["kind"] == "point":
            self._change(lambda: self.exploration.set_point(message["row"]))
        elif message["kind"] == "details":
            with self._lock:
                self._show(preview=False)
        else:  # the frontier is only worth its time once someone is looking
            with self._lock:
                self._is_seen = True
                self._search_if_stale()

    def _search_if_stale(self) -> None:
        if self._is_seen and not (self._is_searching or self.exploration.has_frontier):
            self._is_searching, sizes = True, self.exploration.searched_at
            threading.Thread(target=self._search, args=(sizes,), daemon=True).start()

    def _search(self, sizes: Changes) -> None:
        """One at a time, so a drag over many sizes is searched only where it has got to."""
        try:
            self.exploration.search(sizes)
        except Exception as error:
            self._message.value, self._is_seen = panels.error_text(error), False
        with self._lock:
            self._is_searching = False
            self._show()
