"""Real training steps in a child process."""

import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from memviz.core.devices import Device, held_bytes
from memviz.core.errors import DeviceError
from memviz.core.topology import Role
from memviz.core.workload import Workload
from memviz.frameworks import worker
from memviz.frameworks.torch import planned
from memviz.frameworks.torch.meters import peak_bytes
from memviz.frameworks.torch.operators import tensors_in, tensors_within, traits_of
from memviz.frameworks.torch.scope import Scope, inner_plans_off
from memviz.frameworks.torch.step import StandIns, Step, checked_loss, real_on
from memviz.frameworks.trial import STEP, WORKSPACE, Observation, OutOfMemoryError, Trial

_OPTIMIZERS: dict[str, Callable[..., Any]] = {
    "sgd": torch.optim.SGD,
    "momentum": partial(torch.optim.SGD, momentum=0.9),
    "adam": partial(torch.optim.Adam, eps=1e-4),  # the usual epsilon is zero in float16
}


def run(workload: Workload, trial: Trial) -> Generator[Observation | None, None, None]:
    """Yield None after each step, then what was observed."""
    return worker.stream(partial(_train, workload, trial), environment={}, timeout=trial.timeout)


def forward_seconds(workload: Workload, keys: list[str], trial: Trial) -> list[float]:
    job = partial(_time_operators, workload, trial)
    [seconds] = worker.stream(job, environment={}, timeout=trial.timeout)
    usual = statistics.median(seconds.values())  # for one that only fake tensors run
    return [seconds.get(key, usual) for key in keys]


class _Trainer:
    def __init__(self, stand_ins: StandIns, trial: Trial) -> None:
        self._stand_ins, self._workload = stand_ins, stand_ins.step.workload
        self.model = stand_ins.step.module
        if trial.plan.recomputed:
            self.model = planned.apply(self.model, trial.plan)
        self._is_planned = bool(trial.plan.recomputed)
        self.weights = [each for each in self.model.parameters() if each.requires_grad]
        copies = self._workload.master_weights
        self._masters = [
            w.float().detach() if copies and w.itemsize < 4 else w for w in self.weights
        ]
        # One weight at a time, or fused: the default on CUDA takes a copy of all weights at once.
        fused = trial.device.is_cuda and all(each.is_floating_point() for each in self.weights)
        make = partial(_OPTIMIZERS[self._workload.optimizer], lr=1e-3, fused=fused or None)
        self._optimizer = make(self._masters) if self._workload.training and self.weights else None
        self.losses: list[Any] = []

    def clear_gradients(self) -> None:
        self.model.zero_grad(set_to_none=not self._workload.accumulate)
        for tensor in self._stand_ins.with_role(Role.INPUT):
            tensor.grad = None

    def forward_and_backward(self) -> None:
        with nullcontext() if self._is_planned else inner_plans_off():
            loss = self._stand_ins.loss(self._stand_ins.step.entry(self.model))
        if self._workload.training:
            checked_loss(loss).backward()
        self.losses += map(_as_array, tensors_within(loss))

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def update(self) -> None:
        if self._optimizer is None:
            return
        torch.nn.utils.clip_grad_value_(self.weights, 1.0)
        pairs = [(w, m) for w, m in zip(self.weights, self._masters, strict=True) if w is not m]
        for weight, master in pairs:
            master.grad = None if weight.grad is None else weight.grad.float()
        self._optimizer.step()
        for weight, master in pairs:
            weight.copy_(master)
            master.grad = None

    def resident(self, device: Any) -> dict[str, int]:
        states = self._optimizer.state.values() if self._optimizer else ()
        parts = {
            "inputs": self._stand_ins.with_role(Role.INPUT),
            "weights": self._stand_ins.with_role(Role.PARAMETER, Role.STATISTIC),
            "gradients": [each.grad for each in self.weights],
            "optimizer state": [
                *(value for state in states for value in state.values()),
                *(m for w, m in zip(self.weights, self._masters, strict=True) if w is not m),
            ],
        }
        return {part: _storage_bytes(tensors, device) for part, tensors in parts.items()}


def _train(workload: Workload, trial: Trial) -> Iterator[Observation | None]:
    idle = held_bytes(trial.device)
    with _prepared(workload, trial) as (stand_ins, device):
        trainer, times = _Trainer(stand_ins, trial), []
        for _ in range(trial.warmup + trial.steps):
            start = _clock(device)
            trainer.clear_gradients()
            trainer.forward_and_backward()
            trainer.update()
            times.append(_clock(device) - start)
            yield None

        # A step apart, because the profiler slows it. Kernels have their workspaces by now.
        trainer.clear_gradients()
        allocated, reserved = trainer.resident(device), None
        if device.type == "cuda":
            workspace = torch.cuda.memory_allocated() - sum(allocated.values())
            reserved = torch.cuda.max_memory_reserved()
        allocated[STEP] = peak_bytes(trainer.forward_and_backward, device)
        if reserved is not None:
            allocated[WORKSPACE] = workspace
            reserved = max(reserved, torch.cuda.max_memory_reserved())
        process_bytes = held_bytes(trial.device) - idle

        trial.leave("loss", (("", each) for each in trainer.losses))
        weights = [(n, each) for n, each in trainer.model.named_parameters() if each.requires_grad]
        for kind, tensors in {
            "gradient": [(name, each.grad) for name, each in weights],
            "weight": weights,
            "statistics": trainer.model.named_buffers(),
        }.items():
            trial.leave(kind, ((n, x if x is None else _as_array(x)) for n, x in tensors))
    versions = {"torch": str(torch.__version__)}
    yield Observation(allocated, process_bytes, times[trial.warmup :], versions, reserved)


class _Stopwatch(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, scope: Scope, device: Any, seconds: dict[str, list[float]]) -> None:
        super().__init__()
        self._scope, self._device, self._seconds = scope, device, seconds

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        start = _clock(self._device)
        results = operator(*args, **kwargs or {})
        if not (traits := traits_of(operator)).is_view:
            elapsed = _clock(self._device) - start
            self._seconds[self._scope.next_key(traits, list(tensors_in(args)))].append(elapsed)
        return results


def _time_operators(workload: Workload, trial: Trial) -> Iterator[dict[str, float]]:
    seconds: dict[str, list[float]] = defaultdict(list)
    with _prepared(workload, trial) as (stand_ins, device):
        for _ in range(1 + trial.steps):
            scope = Scope(stand_ins.step.module)
            with scope.following(), _Stopwatch(scope, device, seconds):
                stand_ins.loss(stand_ins.step.entry(stand_ins.step.module))
    yield {key: statistics.median(times[1:] or times) for key, times in seconds.items()}


@contextmanager
def _prepared(workload: Workload, trial: Trial) -> Iterator[tuple[StandIns, Any]]:
    device, step = _chosen(trial.device), Step(workload)
    torch.manual_seed(trial.seed)
    random.seed(trial.seed)
    np.random.seed(trial.seed)
    try:
        stand_ins = StandIns(step, step.batch, real_on(device))
        for original in (*step.weights.values(), *step.inputs.tensors.values()):
            if original.is_cuda:  # it came with the workload, and would count as workspace
                original.data = original.data.cpu()
        with stand_ins.in_place():
            yield stand_ins, device
    except (torch.OutOfMemoryError, MemoryError) as error:
        raise OutOfMemoryError(". ".join(str(error).split(". ")[:2]) + ".") from None


def _chosen(device: Device) -> Any:
    """PyTorch may number the cards in another order than the driver."""
    if not device.is_cuda:
        return torch.device("cpu")
    for index in range(torch.cuda.device_count()):
        if str(torch.cuda.get_device_properties(index).uuid) in device.uuid:
            torch.cuda.set_device(index)
            return torch.device("cuda", index)
    raise DeviceError(f"PyTorch does not see {device.label} ({device.name}).")


def _clock(device: Any) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _storage_bytes(values: Iterable[Any], device: Any) -> int:
    on_device = (each for each in tensors_in(list(values)) if each.device == device)
    storages = (each.untyped_storage() for each in on_device if not each.is_sparse)
    return sum({each.data_ptr(): each.nbytes() for each in storages}.values())


def _as_array(tensor: Any) -> Any:
    tensor = tensor.detach().to_dense().cpu()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return (tensor.float() if tensor.itemsize < 4 else tensor).numpy().copy()
