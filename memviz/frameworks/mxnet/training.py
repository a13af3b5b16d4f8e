"""Real training steps on made-up data, in a child process."""

import gc
import math
import re
import time
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import Any

import numpy as np

from memviz.core.devices import Device, held_bytes
from memviz.core.errors import EngineError
from memviz.core.units import Shape
from memviz.core.workload import Workload
from memviz.frameworks import worker
from memviz.frameworks.mxnet.inputs import is_label
from memviz.frameworks.mxnet.library import ENGINE_SETTINGS, complaint, import_mxnet
from memviz.frameworks.mxnet.profiler import MemoryMeter
from memviz.frameworks.mxnet.source import Source
from memviz.frameworks.mxnet.step import Step
from memviz.frameworks.trial import POOL, WORKSPACE, Observation, OutOfMemoryError, Trial

_OPTIMIZERS: dict[str, tuple[str, dict[str, float]]] = {
    "sgd": ("sgd", {}),
    "momentum": ("sgd", {"momentum": 0.9}),
    "adam": ("adam", {"epsilon": 1e-4}),  # the usual epsilon is zero in float16
}
_OUT_OF_MEMORY = re.compile(r"out of memory|failed to allocate|bad_alloc|ALLOC_FAILED", re.I)


def run(workload: Workload, trial: Trial) -> Generator[Observation | None, None, None]:
    """Yield None after each step, then what was observed."""
    job = partial(guarded, partial(_train, Source.of(workload), trial))
    return worker.stream(job, environment=run_settings(trial.device), timeout=trial.timeout)


def run_settings(device: Device) -> dict[str, str]:
    # Autotuning tries every algorithm with the largest workspace allowed, which would be the peak.
    return ENGINE_SETTINGS | {
        "MXNET_CUDNN_AUTOTUNE_DEFAULT": "0",
        "CUDA_VISIBLE_DEVICES": device.uuid,
    }


def context_of(device: Device) -> Any:
    """The child sees one card alone."""
    return import_mxnet().gpu(0) if device.is_cuda else import_mxnet().cpu()


def guarded(job: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    try:
        yield from job()
    except (import_mxnet().MXNetError, MemoryError) as error:
        exhausted = isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error))
        raise (OutOfMemoryError if exhausted else EngineError)(f"{complaint(error)}.") from None


class Trainer:
    """A step's arrays on a device. Each part is allocated apart, so that each can be weighed."""

    def __init__(self, step: Step, workload: Workload, context: Any, seed: int) -> None:
        self._mx, self._step, self._context = import_mxnet(), step, context
        self._shapes = step.variable_shapes(step.inputs.batch)
        self._random = np.random.default_rng(seed)
        self._mx.random.seed(seed, context)
        name, settings = _OPTIMIZERS[workload.optimizer]
        self._optimizer = self._mx.optimizer.create(
            name,
            learning_rate=1e-3,
            clip_gradient=1.0,
            multi_precision=workload.master_weights,
            **settings,
        )
        self.arrays: dict[int, Any] = {}
        self.gradients: dict[int, Any] = {}
        self._states: dict[int, Any] = {}
        self._head_gradients: list[Any] = []
        self.executor: Any = None

    def allocate_inputs(self) -> None:
        self.arrays |= {position: self._made_up(position) for position in sorted(self._step.fed)}

    def allocate_weights(self) -> None:
        self.arrays |= {at: self._made_up(at) for at in self._shapes if at not in self._step.fed}

    def allocate_gradients(self) -> None:
        self.gradients = {at: self.arrays[at].zeros_like() for at in sorted(self._step.trained)}

    def allocate_optimizer_state(self) -> None:
        create = self._optimizer.create_state_multi_precision
        self._states = {at: create(at, self.arrays[at]) for at in self.gradients}

    def bind(self) -> None:
        """An executor that is there already hands over its pool, and frees all else it holds."""
        self.executor = self._step.bind(self._context, self.arrays, self.gradients, self.executor)
        gc.collect()

    def train(self) -> None:
        outputs = self.executor.forward(is_train=bool(self.gradients))
        if self.gradients:
            self._head_gradients = self._head_gradients or list(map(self._head_gradient, outputs))
            self.executor.backward(self._head_gradients)
        for at, gradient in self.gradients.items():
            self._optimizer.update_multi_precision(at, self.arrays[at], gradient, self._states[at])
        self._mx.nd.waitall()

    def unbind(self) -> None:
        self.executor = None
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


def _train(source: Source, trial: Trial) -> Iterator[Observation | None]:
    mx, context = import_mxnet(), context_of(trial.device)
    step = Step.of(source).under(trial.plan, cuda=trial.device.is_cuda)
    idle = held_bytes(trial.device)
    trainer = Trainer(step, source.settings, context, trial.seed)
    meter, allocated = MemoryMeter(context), {}
    for part, allocate in {
        "inputs": trainer.allocate_inputs,
        "weights": trainer.allocate_weights,
        "gradients": trainer.allocate_gradients,
        "optimizer state": trainer.allocate_optimizer_state,
    }.items():
        allocate()
        allocated[part] = meter.growth()
    trainer.bind()
    head_gradients = meter.growth()  # all that binding allocates: the pool waits for its first use
    allocated["inputs"] += head_gradients

    times, losses = [], []
    for _ in range(trial.warmup + trial.steps):
        start = time.perf_counter()
        trainer.train()
        times.append(time.perf_counter() - start)
        losses += [output.asnumpy() for output in trainer.executor.outputs]
        yield None
    process_bytes = held_bytes(trial.device) - idle
    meter.now()
    peak = meter.peak - sum(allocated.values())
    trainer.bind()  # drops the private copies that kernels keep in their own layouts
    meter.now()
    trainer.unbind()
    allocated[POOL] = -meter.growth() - head_gradients
    allocated[WORKSPACE] = peak - allocated[POOL]

    trial.leave("loss", (("", each) for each in losses))
    for kind, arrays, positions in (
        ("gradient", trainer.gradients, list(trainer.gradients)),
        ("weight", trainer.arrays, list(trainer.gradients)),
        ("statistics", trainer.arrays, step.network.statistics),
    ):
        trial.leave(kind, ((step.network.nodes[at].name, arrays[at].asnumpy()) for at in positions))
    yield Observation(allocated, process_bytes, times[trial.warmup :], {"mxnet": mx.__version__})
