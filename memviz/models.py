"""`trace` and `apply`, on a model in any form: an object, a file, a function or a name."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from typing import Any

from msgspec import structs

from memviz import sources, zoo
from memviz.core.graph import Graph
from memviz.core.plan import Plan, as_plan
from memviz.core.workload import OPTIONS, Workload, as_workload, parse_options
from memviz.frameworks import dispatch
from memviz.support.cards import Card
from memviz.support.errors import NeedsTraceError, UsageError
from memviz.support.files import FilePath
from memviz.support.progress import progress_bar


def trace(model: Any, inputs: Any = None, **options: Any) -> Graph:
    """Read one training step of a model from its framework, without running it.

    `model` is a framework's model, a symbol file, a checkpoint prefix, a saved graph,
    `file.py:function`, `hf:NAME`, `timm:NAME`, a folder with a `config.json`, a name from the zoo
    or a `Workload`. `inputs` gives each input's shape by name or, for PyTorch, example tensors.
    The options are those of `Workload`.
    """
    return trace_for(model, inputs, options)


def trace_for(
    model: Any,
    inputs: Any,
    options: Mapping[str, Any],
    *,
    plan: Plan | FilePath | None = None,
    card: Card | None = None,
) -> Graph:
    """As `trace`, for that card and with what the plan brings. Every call gets its graph here."""
    asked, plan = as_workload(model, inputs, options), Plan() if plan is None else as_plan(plan)
    if sources.is_preset_name(asked.model) and asked.inputs is None:
        with suppress(NeedsTraceError):  # else it needs no framework
            graph = _adjusted(zoo.graph(asked.model), asked, plan, card)
            if graph.takes(**plan.setting.carried(graph.chosen | asked.given, graph.example)):
                return graph
    workload = sources.opened(asked)
    if isinstance(workload.model, Graph):
        return _adjusted(workload.model, workload, plan, card)
    is_open = workload.device != "cpu"
    if card and is_open and OPTIONS["gpu"].is_for(dispatch.framework_of(workload).name):
        workload = workload.changed(gpu=workload.given.get("gpu", card.name))
    [graph] = trace_each([_as_planned(workload, plan)], progress=False)
    return graph.as_planned(plan)


def on_card(graph: Graph, gpu: str) -> Graph:
    """A network of the zoo is traced again where that card runs other kernels."""
    if not OPTIONS["gpu"].is_for(graph.framework) or graph.chosen.get("gpu") == gpu:
        return graph
    try:
        return graph.at(gpu=gpu)
    except NeedsTraceError:
        if not zoo.is_preset(graph):
            raise
    traced = zoo.graph(graph.name, gpu=gpu)
    setup = structs.replace(traced.setup, **graph.setup.allocator._asdict())
    return replace(traced, setup=setup).at(**graph.chosen | {"gpu": gpu})


def trace_each(workloads: Sequence[Workload], *, progress: bool = True) -> Iterator[Graph]:
    """The graphs of opened workloads, from one child process, which is quicker than one each."""
    untraced = [each for each in workloads if not isinstance(each.model, Graph)]
    traced = dispatch.trace_all(untraced)
    with closing(traced), progress_bar("Tracing", len(workloads), "graph", show=progress) as bar:
        for workload in workloads:
            yield (trace(workload) if isinstance(workload.model, Graph) else next(traced))
            bar.update()
        next(traced, None)  # the child gets to finish, and may serve again


def apply(model: Any, plan: Plan | FilePath, *, device: str = "auto") -> Any:
    """The same kind of model, training under this plan alone. The original is untouched.

    A file gives a Symbol. The result trains on any device, so `device` changes nothing.
    """
    workload = open_workload(model, None, {})
    return dispatch.framework_of(workload).apply(workload, as_plan(plan))


def chunk_loss(model: Any) -> Any:
    """Make a causal language model of transformers' train without holding all its logits at once.

    The model is changed in place, and returned. While it trains on `labels`, its output has no
    `logits`. Its loss and gradients are the same up to rounding.
    """
    return dispatch.framework_of(Workload(model)).chunk_loss(model)


def open_workload(
    model: Any, inputs: Any, options: Mapping[str, Any], plan: Plan | FilePath | None = None
) -> Workload:
    """The workload of these parts, with a model in place of a name, and what the plan brings."""
    workload = sources.opened(as_workload(model, inputs, options))
    return workload if plan is None else _as_planned(workload, as_plan(plan))


def open_case(case: Any, options: Mapping[str, Any]) -> Workload:
    """From a model, a (model, inputs) pair or a Workload."""
    return open_workload(*sources.as_pair(case), options)


def several(models: Any) -> dict[str, Any] | None:
    """By name, if these are a list or a dictionary of them. A pair is one model with its inputs."""
    if isinstance(models, Mapping):
        named = {str(name): each for name, each in models.items()}
    elif isinstance(models, list) or (isinstance(models, tuple) and not _is_pair(models)):
        names = [_name_of(each) for each in models]
        named = {
            name if names.count(name) == 1 else f"{name} ({number})": each
            for number, (name, each) in enumerate(zip(names, models, strict=True), 1)
        }
    else:
        return None
    if not named:
        raise UsageError("Give at least one model.")
    return named


def _is_pair(case: tuple[Any, ...]) -> bool:
    return len(case) == 2 and isinstance(case[1], Mapping | tuple)


def _name_of(model: Any) -> str:
    model = model[0] if isinstance(model, tuple) else getattr(model, "graph", model)
    name = model if isinstance(model, str) else getattr(model, "name", None)
    return name if isinstance(name, str) else type(model).__name__


def graph_of(case: Any) -> Graph:
    """From anything that `trace` takes, a (model, inputs) pair, or a result that has a graph."""
    if isinstance(own := getattr(case, "graph", case), Graph):
        return own
    return trace(*case) if isinstance(case, tuple) else trace(case)


def _as_planned(workload: Workload, plan: Plan) -> Workload:
    carried = plan.setting.carried(workload.given, workload.example)
    return workload.changed(**parse_options(carried))


def _adjusted(graph: Graph, asked: Workload, plan: Plan, card: Card | None) -> Graph:
    if asked.inputs is not None:
        raise NeedsTraceError(f"{graph.name} is already traced, and inputs need the model itself.")
    if gpu := asked.gpu or (card.name if card else None):
        graph = on_card(graph, gpu)
    return graph.at(**asked.options).as_planned(plan)
