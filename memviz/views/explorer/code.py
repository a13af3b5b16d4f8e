"""The Python that gives what an explorer shows. It stands alone, or names what the user has."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from memviz import zoo
from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.core.timeline import Timeline
from memviz.views.explorer.exploration import Exploration, Inspection, allocator_of
from memviz.views.explorer.state import State

_DEFAULTS = ("stack", None, False)
_GRAPH = "explored"
_ASSIGNED = {_GRAPH, "retraced", "plan", "pinned", "profile"}
"""No code reads these from the user, so that one explorer's never spoils another's."""


@dataclass
class Sources:
    """Where the explorer's model and plan came from."""

    variables: Mapping[str, Any]
    """The caller's own, as they are now."""
    new_file: Callable[[str, str], Path]
    arguments: tuple[Any, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict)
    """With which `trace` gives the graph."""
    files: list[tuple[object, Path]] = field(default_factory=list)
    """Things that are known to be saved."""

    def of_graph(self, graph: Graph) -> str:
        if name := self._variable(graph):
            return name
        is_named = graph.name in zoo.names() and graph.chosen.keys() <= {"batch"}
        if is_named and graph == zoo.graph(graph.name).at(**graph.chosen):
            return f"mv.zoo.graph({graph.name!r}, batch={graph.batch})"
        arguments = [self._expression(each) for each in self.arguments]
        options = {name: self._expression(each) for name, each in self.options.items()}
        if arguments and all([*arguments, *options.values()]):
            return _call("mv.trace", *arguments, **options)
        return self.of_saved(graph)

    def of_saved(self, thing: Graph | Plan | Timeline) -> str:
        """What has neither a name nor a file is saved, so that the code can open it."""
        if name := self._variable(thing):
            return name
        kind = type(thing).__name__
        path = next((p for each, p in self.files if each is thing and p.is_file()), None)
        if path is None:
            thing.save(path := self.new_file(kind.lower(), "json" if kind == "Plan" else "json.gz"))
            self.files.append((thing, path))
        return f"mv.{kind}.load({str(shown_path(path))!r})"

    def _variable(self, value: object) -> str:
        names = (name for name, each in list(self.variables.items()) if each is value)
        return next((name for name in names if name[0] != "_" and name not in _ASSIGNED), "")

    def _expression(self, value: Any) -> str:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if isinstance(value, str | int | float | None):
            return repr(value)
        if name := self._variable(value):
            return name
        if type(value) not in (dict, tuple, list):
            return ""
        items = list(map(self._expression, value.values() if isinstance(value, dict) else value))
        if not all(items):
            return ""
        if isinstance(value, dict):
            return f"{{{', '.join(f'{k!r}: {e}' for k, e in zip(value, items, strict=True))}}}"
        return (
            f"[{', '.join(items)}]"
            if isinstance(value, list)
            else f"({', '.join(items)}{',' * (len(items) == 1)})"
        )


def python_of(shown: Exploration | Inspection, sources: Sources) -> str:
    drawn = shown.drawn_with() | shown.look.ranges(shown.scene)
    options = {
        name: "pinned" if name == "pinned" else repr(value)
        for name, value in drawn.items()
        if value not in _DEFAULTS
    }
    if isinstance(shown, Inspection):
        lines = [_call("mv.plot.timeline", sources.of_saved(shown.subject), **options)]
    else:
        states = {"pinned": shown.state.pinned, "profile": shown.state}
        graph, lines = sources.of_graph(shown.graph), []
        if not graph.isidentifier():
            graph, lines = _GRAPH, [f"{_GRAPH} = {graph}"]
        for name, state in states.items():
            if state is None:
                continue
            lines += [f"plan = {sources.of_saved(state.given)}"] if state.given else []
            lines += [re.sub(r"\bgraph\b", graph, each, count=1) for each in state.recipe]
            traced = shown.traced_for(state.changes, shown.state.capacity)
            source = graph if traced is shown.graph else "retraced"
            lines += [f"{source} = {sources.of_saved(traced)}"] if source != graph else []
            lines.append(f"{name} = {_simulation(state, source, shown)}")
        lines.append(_call("mv.plot.timeline", "profile", **options))
    return "\n".join(["import memviz as mv", "", *lines])


def _simulation(state: State, source: str, shown: Exploration) -> str:
    """`source` names the graph, or its trace for other kernels."""
    changed = {key: repr(value) for key, value in sorted(state.changes)}
    sized = _call(f"{source}.at", **changed) if changed else source
    options = {"allocator": repr(rule)} if (rule := allocator_of(state)) else {}
    is_other = shown.runs_other_operators(state.changes, shown.state.capacity)
    plan = f"{source}.adopt(plan)" if is_other else "plan"
    return _call("mv.simulate", sized, plan, **options)


def _call(function: str, /, *arguments: str, **options: str) -> str:
    return f"{function}({', '.join([*arguments, *(f'{n}={v}' for n, v in options.items())])})"


def shown_path(path: Path) -> Path:
    return path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
