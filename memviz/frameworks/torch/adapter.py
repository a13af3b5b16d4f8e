"""PyTorch, as the rest of memviz sees it."""

import re
from contextlib import AbstractContextManager
from typing import Any

import torch

from memviz.core.graph import Graph
from memviz.core.optimizers import OwnOptimizers
from memviz.core.plan import Plan
from memviz.core.setup import LIGHTNING
from memviz.core.workload import Workload
from memviz.frameworks.framework import Framework
from memviz.frameworks.script.reports import Report, Request
from memviz.frameworks.torch import planned
from memviz.frameworks.torch.measure import timing, training
from memviz.frameworks.torch.model import chunking, variants
from memviz.frameworks.torch.model.step import ModuleStep
from memviz.frameworks.torch.model.wrappers import module_and_method
from memviz.frameworks.torch.script import recording
from memviz.frameworks.torch.trace import tracing
from memviz.frameworks.trial import Trainer, Trial
from memviz.support.devices import Device
from memviz.support.errors import DeviceError, UsageError


class PyTorch(Framework):
    name = "torch"
    traces_optimizers = True

    def accepts(self, model: object) -> bool:
        return isinstance(module_and_method(model)[0], torch.nn.Module)

    def settled(self, workload: Workload) -> Workload:
        unsized = workload.changed(batch=None, length=None, length_axis=None)  # no axis is known
        device, autocast = ModuleStep(unsized).device, workload.autocast
        if autocast is None and torch.is_autocast_enabled(device):
            autocast = torch.get_autocast_dtype(device)
        elif autocast is None and _lacks_its_card(device):
            raise UsageError(
                "Without a GPU, the torch.autocast around this call does not show whether it is "
                'enabled. Give autocast="float16" or "bfloat16", or call this outside it.'
            )
        kinds = type(module_and_method(workload.model)[0]).__mro__
        if any(each.__name__ == "LightningModule" for each in kinds):
            own = None if workload.master_weights else OwnOptimizers()
            workload = workload.usually(loop=LIGHTNING, optimizer=own)
        return workload.changed(device=workload.device or device, autocast=autocast)

    def varied(self, workload: Workload) -> Workload:
        return variants.varied(workload)

    def chunk_loss(self, model: Any) -> Any:
        return chunking.chunk_loss(model)

    def trace(self, workload: Workload) -> Graph:
        return tracing.trace(workload)

    def apply(self, workload: Workload, plan: Plan) -> Any:
        return planned.apply(workload.model, plan)

    def trainer(self, workload: Workload, trial: Trial) -> Trainer:
        return training.ModuleTrainer(workload, trial)

    def forward_seconds(self, workload: Workload, graph: Graph, trial: Trial) -> list[float]:
        return timing.forward_seconds(workload, graph.topology.keys, trial)

    def watching(self, request: Request) -> AbstractContextManager[Report]:
        return recording.watching(request)

    def require_support(self, card: Device) -> None:
        if not torch.cuda.is_available():
            raise DeviceError(
                f"PyTorch {torch.__version__} cannot use the {card.name}: it is built without "
                'CUDA, or for a newer driver. Install another build, or use device="cpu".'
            )
        built_for = [int(re.sub(r"\D", "", each)) for each in torch.cuda.get_arch_list()]
        if 10 * card.capability[0] + card.capability[1] < min(built_for, default=0):
            raise DeviceError(
                f"PyTorch {torch.__version__} has no code for the {card.name}: it needs sm_"
                f"{min(built_for)} or later. Install a build for an older CUDA, or use "
                'device="cpu".'
            )


def _lacks_its_card(device: str) -> bool:
    """Whether the call is inside a `torch.autocast("cuda")` that has turned itself off."""
    depth = torch.autocast_increment_nesting()
    torch.autocast_decrement_nesting()
    is_absent = device == "cuda" and not torch.cuda.is_available()
    return is_absent and depth > 1 and not torch.is_autocast_enabled("cpu")


FRAMEWORK = PyTorch()
