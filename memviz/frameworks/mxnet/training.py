"""Real training steps on made-up data."""

import gc
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from memviz.core.plan import Plan
from memviz.core.workload import Workload
from memviz.frameworks.mxnet.inputs import is_label
from memviz.frameworks.mxnet.library import ENGINE_SETTINGS, error_text, import_mxnet
from memviz.frameworks.mxnet.portable import PortableSymbol
from memviz.frameworks.mxnet.profiler import MemoryMeter
from memviz.frameworks.mxnet.step import SymbolStep
from memviz.frameworks.trial import POOL, WORKSPACE, Observation, Trainer, Trial
from memviz.support.devices import Device
from memviz.support.units import Shape

_OPTIMIZERS: dict[str, tuple[str, dict[str, float]]] = {
    "sgd": ("sgd", {}),
    "momentum": ("sgd", {"momentum": 0.9}),
    "adam": ("adam", {"epsilon": 1e-4}),  # the usual epsilon is zero in float16
}


class SymbolTrainer(Trainer):
    """A step's arrays on a device. Each part is allocated apart, so that each can be weighed."""

    def __init__(self, workload: Workload, trial: Trial, **settings: str) -> None:
        super().__init__(trial, run_settings(trial.device) | settings, error_text)
        self._source = PortableSymbol.of(workload)
        self._arrays: dict[int, Any] = {}
        self._gradients: dict[int, Any] = {}
        self._head_gradients: list[Any] = []
        self._losses: list[Any] = []
        self.executor: Any = None
        self._executors: dict[Plan, Any] = {}

    def prepare(self) -> None:
        mx, trial, workload = import_mxnet(), self.trial, self._source.settings
        self._mx = mx
        self._context = mx.gpu(0) if trial.device.is_cuda else mx.cpu()  # it sees one card alone
        self._step = SymbolStep.of(self._source).under(trial.plan)
        self._shapes = self._step.variable_shapes(self._step.inputs.batch)
        self._random = np.random.default_rng(trial.seed)
        name, settings = _OPTIMIZERS[str(workload.optimizer).removesuffix("w")]
        self._optimizer = mx.optimizer.create(
            name,
            learning_rate=1e-3,
            clip_gradient=1.0,
            multi_precision=workload.master_weights,
            **settings,
        )

    def allocate(self) -> None:
        self._mx.random.seed(self.trial.seed, self._context)
        step, arrays, create = (
            self._step,
            self._arrays,
            self._optimizer.create_state_multi_precision,
        )
        self._meter = meter = MemoryMeter(self._context)
        arrays |= {position: self._made_up(position) for position in sorted(step.fed)}
        self._allocated = {"inputs": meter.growth()}
        arrays |= {at: self._made_up(at) for at in self._shapes if at not in step.fed}
        self._allocated["weights"] = meter.growth()
        self._gradients = {at: arrays[at].zeros_like() for at in sorted(step.trained)}
        self._allocated["gradients"] = meter.growth()
        self._states = {at: create(at, arrays[at]) for at in self._gradients}
        self._allocated["optimizer state"] = meter.growth()
        self._bind()
        self._head_bytes = meter.growth()  # all that binding allocates: the pool waits for its use
        self._allocated["inputs"] += self._head_bytes

    def follow(self, trial: Trial) -> None:
        """Each plan has an executor, and all share the first one's pool."""
        self._executors.setdefault(self.trial.plan, self.executor)
        if trial.plan not in self._executors:
            step, first = SymbolStep.of(self._source), next(iter(self._executors.values()))
            self._executors[trial.plan] = step.under(trial.plan).bind(
                self._context, self._arrays, self._gradients, first
            )
        self.trial, self.executor = trial, self._executors[trial.plan]

    def step(self) -> None:
        outputs = self.executor.forward(is_train=bool(self._gradients))
        if self._gradients:
            self._head_gradients = self._head_gradients or list(map(self._head_gradient, outputs))
            self.executor.backward(self._head_gradients)
        for at, gradient in self._gradients.items():
            self._optimizer.update_multi_precision(at, self._arrays[at], gradient, self._states[at])
        self._mx.nd.waitall()
        self._losses += [output.asnumpy() for output in outputs]

    def observe(self) -> Observation:
        meter = self._meter
        meter.now()
        peak = meter.peak - sum(self._allocated.values())
        self._bind()  # drops the private copies that kernels keep in their own layouts
        meter.now()
        self.executor = None
        gc.collect()
        pool = -meter.growth() - self._head_bytes
        allocated = self._allocated | {POOL: pool, WORKSPACE: peak - pool}
        return Observation(allocated, {"mxnet": self._mx.__version__})

    def compared(self) -> Mapping[str, Iterable[tuple[str, Any]]]:
        def named(arrays: dict[int, Any], positions: Iterable[int]) -> Iterable[tuple[str, Any]]:
            return ((self._step.network.nodes[at].name, arrays[at].asnumpy()) for at in positions)

        return {
            "loss": (("", each) for each in self._losses),
            "gradient": named(self._gradients, self._gradients),
            "weight": named(self._arrays, self._gradients),
            "statistics": named(self._arrays, self._step.network.statistics),
        }

    def _bind(self) -> None:
        """An executor that is there already hands over its pool, and frees all else it holds."""
        self.executor = self._step.bind(self._context, self._arrays, self._gradients, self.executor)
        gc.collect()

    def _head_gradient(self, output: Any) -> Any:
        """It waits in host memory that MXNet counts apart; the executor has a copy of its own."""
        values = self._random.uniform(0, 2 / math.sqrt(output.size), output.shape)
        return self._mx.nd.array(values, self._mx.cpu(1), output.dtype)

    def _made_up(self, position: int) -> Any:
        name, shape = self._step.network.nodes[position].name, self._shapes[position]
        readers = self._step.network.document.readers[position]
        if is_label(name) or not self._step.dtypes[position].startswith("float"):
            values = self._random.integers(0, 2, shape).astype(np.float32)
        elif position in self._step.fed and "length" in name:
            values = np.ones(shape, np.float32)
        elif position in self._step.fed:
            values = self._random.random(shape, np.float32)
        elif any("Norm" in reader.op and slot in (1, 4) for reader, slot in readers):
            values = np.ones(shape, np.float32)  # a scale, or a moving variance
        else:
            values = self._random.standard_normal(shape, np.float32)
            values *= _spread(shape)
        return self._mx.nd.array(values, self._context, self._step.dtypes[position])


def _spread(shape: Shape) -> float:
    return 1 / math.sqrt(math.prod(shape[1:])) if len(shape) > 1 else 0.02


def run_settings(device: Device) -> dict[str, str]:
    # Autotuning tries every algorithm with the largest workspace allowed, which would be the peak.
    return ENGINE_SETTINGS | {
        "MXNET_CUDNN_AUTOTUNE_DEFAULT": "0",
        "CUDA_VISIBLE_DEVICES": device.uuid,
    }
