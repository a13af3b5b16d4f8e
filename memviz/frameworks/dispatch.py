"""Handing a workload to the framework that its model belongs to."""

from collections.abc import Generator, Sequence
from typing import Any

from memviz.core.devices import Device, card, card_index, processor
from memviz.core.errors import DeviceError, ModelError
from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.core.workload import Workload
from memviz.frameworks.mxnet import applying, cuda, source, timing, tracing, training
from memviz.frameworks.trial import Observation, Trial


def trace_all(workloads: Sequence[Workload]) -> Generator[Graph, None, None]:
    for workload in workloads:
        require_model(workload)
    for graph, workload in zip(tracing.trace_all(workloads), workloads, strict=True):
        graph = graph.at(optimizer=workload.optimizer, master_weights=workload.master_weights)
        yield graph.staged(workload.stages) if workload.stages else graph


def apply(workload: Workload, plan: Plan, device: str) -> Any:
    require_model(workload)
    return applying.planned_model(workload, plan, cuda=_means_cuda(device))


def planned_text(workload: Workload, plan: Plan, device: str) -> str:
    """The planned model as a symbol file."""
    require_model(workload)
    return applying.planned_document(workload, plan, cuda=_means_cuda(device)).text()


def _means_cuda(device: str) -> bool:
    """The card need not be on this machine."""
    if device == "auto":
        return choose_device(device)[0].is_cuda
    return device != "cpu" and card_index(device) >= 0


def forward_seconds(workload: Workload, graph: Graph, trial: Trial) -> list[float]:
    return timing.forward_seconds(workload, [each.kind for each in graph.topology.forward], trial)


def run(workload: Workload, trial: Trial) -> Generator[Observation | None, None, None]:
    """Train in a fresh process. Yield None after each step, then what was observed."""
    return training.run(workload, trial)


def choose_device(device: str) -> tuple[Device, str]:
    """The device to run on and, where `auto` passes over a card, the reason."""
    if device == "cpu":
        return processor(), ""
    found = None
    try:
        found = card("cuda" if device == "auto" else device)
        cuda.require_support(found)
    except DeviceError as error:
        if device != "auto":
            raise
        return processor(), str(error) if found else ""
    return found, ""


def require_model(workload: Workload) -> None:
    if isinstance(workload.model, Graph):
        raise ModelError(
            f"{workload.model.name} is a traced graph, and this needs the model itself: "
            "a Symbol, a Gluon block, a symbol file or a name from the zoo."
        )
    if not source.accepts(workload.model):
        raise ModelError(
            f"A {type(workload.model).__name__} is not a model that memviz reads. Give an MXNet "
            "Symbol, a Gluon HybridBlock, a symbol file, a saved graph or a name from the zoo."
        )
