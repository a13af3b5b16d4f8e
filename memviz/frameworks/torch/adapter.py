"""PyTorch, as the rest of memviz sees it."""

from collections.abc import Generator
from dataclasses import replace
from typing import Any

import torch

from memviz.core.devices import Device
from memviz.core.errors import DeviceError
from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.core.workload import Workload
from memviz.frameworks.framework import Framework
from memviz.frameworks.torch import planned, tracing, training
from memviz.frameworks.torch.step import Step
from memviz.frameworks.trial import Observation, Trial


class PyTorch(Framework):
    title = "PyTorch"
    options = frozenset(
        {"loss", "batch", "batch_axis", "dtype", "input_dtypes", "frozen", "training"}
        | {"accumulate", "autocast", "real"}
    )

    def accepts(self, model: object) -> bool:
        return isinstance(planned.module_and_method(model)[0], torch.nn.Module)

    def settled(self, workload: Workload) -> Workload:
        device = Step(workload).device
        if workload.autocast is None and torch.is_autocast_enabled(device):
            return replace(workload, device=device, autocast=torch.get_autocast_dtype(device))
        return replace(workload, device=device)

    def trace(self, workload: Workload) -> Graph:
        return tracing.trace(workload)

    def apply(self, workload: Workload, plan: Plan, device: str) -> Any:
        return planned.apply(workload.model, plan)

    def run(self, workload: Workload, trial: Trial) -> Generator[Observation | None, None, None]:
        return training.run(workload, trial)

    def forward_seconds(self, workload: Workload, graph: Graph, trial: Trial) -> list[float]:
        return training.forward_seconds(workload, graph.topology.keys, trial)

    def require_support(self, card: Device) -> None:
        if not torch.cuda.is_available():
            raise DeviceError(
                f"PyTorch {torch.__version__} cannot use the {card.name}: it is built without "
                'CUDA, or for a newer driver. Install another build, or use device="cpu".'
            )


FRAMEWORK = PyTorch()
