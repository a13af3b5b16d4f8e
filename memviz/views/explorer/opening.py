"""`explore`: from whatever it is given to an explorer."""

import inspect
import itertools
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from memviz import zoo
from memviz.core.graph import Graph
from memviz.core.plan import Plan, as_plan
from memviz.core.run import Run
from memviz.core.timeline import Timeline
from memviz.core.workload import Workload, parse_options
from memviz.models import open_workload, trace_for
from memviz.simulation.profile import Profile
from memviz.sizing.capacity import Capacity
from memviz.sizing.fitting import Fit
from memviz.sources import saved_run
from memviz.support.cards import cards_named
from memviz.support.errors import UsageError
from memviz.support.files import FilePath
from memviz.support.units import Size
from memviz.views.explorer.code import Sources
from memviz.views.explorer.exploration import Exploration, Inspection
from memviz.views.explorer.state import VARIANTS
from memviz.views.explorer.widget import Explorer, Opened, Viewer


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
    return Explorer(_of_step(model, inputs, plan, capacity, folder, options, variables))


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
    explorer = Explorer(_of_step(run.graph, None, plan, capacity, folder, options, variables))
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
) -> Opened:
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
    stated = (model.given if isinstance(model, Workload) else {}) | options

    def again(changes: dict[str, Any], capacity: Size | None) -> Opened:
        source = graph.name if isinstance(model, Graph) else model
        changed = parse_options(graph.chosen) | options | changes
        return _of_step(source, inputs, None, capacity, folder, changed, variables)

    exploration = Exploration(graph, given, capacity, trace_again)
    variants = {name: stated.get(name) for name in VARIANTS}
    return Opened(exploration, workload, sources, variants, again if workload else None)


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
