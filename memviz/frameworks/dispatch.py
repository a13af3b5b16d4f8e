"""Handing a workload to the framework that its model belongs to."""

import importlib
import inspect
from collections.abc import Generator, Sequence
from dataclasses import replace
from itertools import groupby

from memviz.core.graph import Graph
from memviz.core.workload import VARIANTS, Workload, choices_among
from memviz.frameworks.framework import Framework
from memviz.support.errors import ModelError, PredictionWarning, require_choice, warn

_PACKAGES = {
    "mxnet": ("mxnet",),
    "torch": ("torch",),
    "paddle": ("paddle",),
    "tensorflow": ("tensorflow", "keras", "tf_keras"),
}
"""For each folder here, the packages from whose classes its models derive."""


def named(name: str) -> Framework:
    require_choice("framework", name, _PACKAGES)
    framework: Framework = importlib.import_module(f"memviz.frameworks.{name}.adapter").FRAMEWORK
    return framework


def framework_of(workload: Workload) -> Framework:
    """Told from the model's classes, so that no framework is imported to find out."""
    model = workload.model
    if isinstance(model, Graph):
        if model.what_if and model.framework in _PACKAGES:
            remark = f" {named(model.framework).cannot_apply()}"
        else:
            remark = ""
        raise ModelError(
            f"{model.name} is a traced graph, and this needs the model itself.{remark}"
        )
    for kind in type(model.__self__ if inspect.ismethod(model) else model).__mro__:
        package = kind.__module__.removeprefix("memviz.frameworks.").partition(".")[0]
        for name in (name for name, packages in _PACKAGES.items() if package in packages):
            if (framework := named(name)).accepts(model):
                framework.require_options(workload)
                return framework
    raise ModelError(
        f"A {type(model).__name__} is not a model that memviz reads. Give an MXNet Symbol or Gluon "
        "HybridBlock, a PyTorch Module, a Paddle Program, a TensorFlow Graph, a Keras Model, "
        "a symbol file, a saved graph or a name from the zoo."
    )


def varied(workload: Workload) -> Workload:
    """A graph keeps such options, and will say that it cannot take them."""
    is_asked = any(
        (own := workload.options.get(name)) is not None and own is not False for name in VARIANTS
    )
    is_model = not isinstance(workload.model, Graph)
    return framework_of(workload).varied(workload) if is_asked and is_model else workload


def trace_all(
    workloads: Sequence[Workload], *, to_measure: bool = False
) -> Generator[Graph, None, None]:
    """A model that cannot be predicted is refused, unless its graph is only to be measured."""
    pairs = [(framework_of(workload), workload) for workload in workloads]
    for framework, run in groupby(pairs, key=lambda pair: pair[0]):
        asked = [workload for _, workload in run]
        own = [framework.settled(each) for each in asked]
        for graph, workload, settled in zip(framework.trace_all(own), asked, own, strict=True):
            if graph.refusal and not to_measure:
                raise ModelError(graph.refusal)
            for doubt in filter(None, (graph.refusal, *graph.doubts)):
                warn(doubt, PredictionWarning)
            graph = graph.under_options(settled.options)
            yield replace(graph, chosen=choices_among(workload.given), example=workload.example)
