"""Real training steps, weighed by PyTorch's own count of its allocations."""

import random
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, nullcontext
from typing import Any

import numpy as np
import torch

from memviz.core.allocator_conf import AllocatorConf
from memviz.core.setup import LIGHTNING
from memviz.core.timeline import Use
from memviz.core.topology import Role
from memviz.core.workload import Workload
from memviz.frameworks.messages import as_clause
from memviz.frameworks.recording import Site
from memviz.frameworks.torch import planned, private, rehearsal
from memviz.frameworks.torch.measure import checkpoints
from memviz.frameworks.torch.measure.meters import peak_bytes, recorded
from memviz.frameworks.torch.model.libraries import TRANSFORMERS, register_again
from memviz.frameworks.torch.model.losses import checked_loss
from memviz.frameworks.torch.model.optimizers import OF_PYTORCH, optimizers_for
from memviz.frameworks.torch.model.scope import inner_plans_off
from memviz.frameworks.torch.model.stand_ins import StandIns, real_on
from memviz.frameworks.torch.model.step import ModuleStep
from memviz.frameworks.torch.operators import tensors_in, tensors_within
from memviz.frameworks.torch.trace.tracing import step_for
from memviz.frameworks.trial import STEP, WORKSPACE, Observation, Trainer, Trial
from memviz.support.devices import Device
from memviz.support.errors import DeviceError, UsageError

_PARTS = {
    Use.INPUT: "inputs",
    Use.WEIGHT: "weights",
    Use.WEIGHT_GRADIENT: "gradients",
    Use.OPTIMIZER_STATE: "optimizer state",
}


class ModuleTrainer(Trainer):
    def __init__(self, workload: Workload, trial: Trial) -> None:
        super().__init__(trial, _environment(workload, trial.device), _error_text)
        if (step := step_for(workload)).sharded:
            raise UsageError("`measure` trains on one device. Give the model before `fully_shard`.")
        self._workload, self._losses = step.workload, list[Any]()
        self._threads = torch.get_num_threads()  # the kernels' scratch was predicted for these
        self._output: Any = None
        # A fork cannot use a driver that an import has woken.
        if sys.platform == "linux" and (trial.device.is_stand_in or not torch.cuda.is_available()):
            self.preloaded = (__name__, private.COMPILER, *sys.modules.keys() & {TRANSFORMERS})

    def prepare(self) -> None:
        self._device, self._step = _chosen(self.trial.device), ModuleStep(self._workload)
        self._values = rehearsal.begin()
        register_again(self._step.module)
        torch.set_num_threads(self._threads)
        for seed in (torch.manual_seed, random.seed, np.random.seed):
            seed(self.trial.seed)

    def allocate(self) -> None:
        step, workload = self._step, self._workload
        if self._device.type == "cuda":
            _clear_the_card(
                [*step.module.parameters(), *step.module.buffers(), *step.inputs.tensors.values()]
            )
        self._stand_ins = StandIns(step, step.size, real_on(self._device))
        self._until_exit = ExitStack()
        self._until_exit.enter_context(self._stand_ins.in_place())
        self._checkpoints = self._until_exit.enter_context(ExitStack())
        self.follow(self.trial)
        self._weights = weights = [each for each in self.model.parameters() if each.requires_grad]
        narrow = (each for each in weights if workload.master_weights and each.itemsize < 4)
        self._masters = {weight: weight.float().detach() for weight in narrow}
        self._optimizers = self._new_optimizers() if workload.training and weights else []

    def follow(self, trial: Trial) -> None:
        self.trial, self.model = trial, self._step.module
        self._checkpoints.close()
        if trial.plan.segments:
            self._checkpoints.enter_context(checkpoints.added(self.model, trial))
        elif trial.plan.recomputed:
            self.model = planned.apply(self.model, trial.plan)

    def step(self) -> None:
        if self._workload.loop != LIGHTNING:
            self._clear_gradients()
        self._forward_and_backward(keep_output=bool(self._workload.keep_output))
        if self._optimizers:
            torch.nn.utils.clip_grad_value_(self._weights, 1.0)
        for optimizer in self._optimizers:
            optimizer.step()
        self._output = None
        self.wait()

    def forward(self, *, keep_output: bool = False) -> Any:
        def model(*args: Any, **kwargs: Any) -> Any:
            output = self._step.entry(self.model)(*args, **kwargs)
            self._output = output if keep_output else None
            return output

        return self._stand_ins.loss(model)

    def wait(self) -> None:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)

    def observe(self) -> Observation:
        """In steps apart, because the profiler slows them. Kernels have their workspaces by now."""
        if self._workload.optimizer not in OF_PYTORCH:  # the profiler frees only what it saw made
            peak_bytes(self.step, self._device)
        self._clear_gradients()
        timeline = recorded(self.step, self.model, self._device, self._step.name, self._resident())
        self._clear_gradients()
        allocated, reserved = dict.fromkeys(_PARTS.values(), 0), None
        for nbytes, site in self._resident().values():
            allocated[_PARTS[site.role or Use.WEIGHT]] += nbytes
        if self._device.type == "cuda":
            workspace = torch.cuda.memory_allocated() - sum(allocated.values())
            reserved = torch.cuda.max_memory_reserved()
        allocated[STEP] = peak_bytes(self._forward_and_backward, self._device)
        if reserved is not None:
            allocated[WORKSPACE] = workspace
            reserved = max(reserved, torch.cuda.max_memory_reserved())
        versions = {"torch": str(torch.__version__)}
        reads = tuple(self._values.unknown_reads) if self._values else ()
        return Observation(allocated, versions, reserved, timeline, unknown_reads=reads)

    def compared(self) -> Mapping[str, Iterable[tuple[str, Any]]]:
        weights = [(n, each) for n, each in self.model.named_parameters() if each.requires_grad]
        return {
            "loss": (("", each) for each in self._losses),
            "gradient": ((n, _as_array(each.grad)) for n, each in weights if each.grad is not None),
            "weight": ((name, _as_array(each)) for name, each in weights),
            "statistics": ((name, _as_array(each)) for name, each in self.model.named_buffers()),
        }

    def _clear_gradients(self) -> None:
        self.model.zero_grad(set_to_none=not self._workload.accumulate)
        for tensor in self._stand_ins.with_role(Role.INPUT):
            tensor.grad = None

    def _forward_and_backward(self, *, keep_output: bool = False) -> None:
        is_applied = self.trial.plan.recomputed and not self.trial.plan.segments
        with nullcontext() if is_applied else inner_plans_off():
            loss = self.forward(keep_output=keep_output)
        if self._workload.loop == LIGHTNING:
            self._clear_gradients()
        if self._workload.training:
            checked_loss(loss).backward()
        self._losses += map(_as_array, tensors_within(loss))

    def _new_optimizers(self) -> list[Any]:
        """In PyTorch's default implementation, unless a function says otherwise."""
        if (optimizer := self._workload.optimizer or "") not in OF_PYTORCH:
            return optimizers_for(self.model, optimizer)
        weights = [self._masters.get(each, each) for each in self._weights]
        made = OF_PYTORCH[str(optimizer)](weights, lr=1e-3)
        made.register_step_pre_hook(self._to_masters)
        made.register_step_post_hook(self._from_masters)
        return [made]

    def _to_masters(self, *_: Any) -> None:
        for weight, master in self._masters.items():
            master.grad = None if weight.grad is None else weight.grad.float()

    def _from_masters(self, *_: Any) -> None:
        for weight, master in self._masters.items():
            weight.detach().copy_(master)
            master.grad = None

    def _resident(self) -> dict[int, tuple[int, Site]]:
        """The bytes and meaning of each storage on the device, by its address."""
        states, named = {w: state for e in self._optimizers for w, state in e.state.items()}, []
        for name, role, tensor in self._stand_ins.entries:
            named.append((name, Use.INPUT if role is Role.INPUT else Use.WEIGHT, tensor))
            if role is Role.PARAMETER:
                master = self._masters.get(tensor)
                state = states.get(tensor if master is None else master, {}) | {"master": master}
                named.append((f"{name}.grad", Use.WEIGHT_GRADIENT, tensor.grad))
                named += [(f"{name}.{key}", Use.OPTIMIZER_STATE, x) for key, x in state.items()]
        return {
            storage.data_ptr(): (storage.nbytes(), Site(name, role=use))
            for name, use, value in named
            for storage in _storages(value, self._device)
        }


def _environment(workload: Workload, device: Device) -> dict[str, str]:
    """The child's allocator has the settings for which the workload is predicted."""
    if not device.is_cuda:
        return {}
    conf = AllocatorConf.of_environment()
    if workload.expandable_segments is not None:
        conf = conf._replace(expandable_segments=bool(workload.expandable_segments))
    return conf.environment | (rehearsal.environment(device.absent) if device.absent else {})


def _error_text(error: Exception) -> str:
    return as_clause(f"{type(error).__name__}: " + ". ".join(str(error).split(". ")[:2]))


def _chosen(device: Device) -> Any:
    """PyTorch may number the cards in another order than the driver. It sees one slice at most."""
    if not device.is_cuda:
        return torch.device("cpu")
    for index in range(torch.cuda.device_count()):
        is_alone = device.is_slice or device.is_stand_in
        if is_alone or str(torch.cuda.get_device_properties(index).uuid) in device.uuid:
            torch.cuda.set_device(index)
            return torch.device("cuda", index)
    raise DeviceError(f"PyTorch does not see {device.label} ({device.name}).")


def _clear_the_card(originals: Iterable[Any]) -> None:
    """Tensors that came on the card with the workload are no part of the run."""
    for original in tensors_in(list(originals)):
        if original.is_cuda:
            original.data, original.grad = original.data.cpu(), None
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def _storages(value: Any, device: Any) -> Iterator[Any]:
    for tensor in tensors_in([value]):
        parts = (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,)
        for part in parts:
            if part.device == device and part.layout is torch.strided and part.numel():
                yield part.untyped_storage()


def _as_array(tensor: Any) -> Any:
    tensor = tensor.detach().to_dense().cpu()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return (tensor.float() if tensor.itemsize < 4 else tensor).numpy().copy()
