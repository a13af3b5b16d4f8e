"""Real training steps on made-up data, in a session of a child process."""

import math
import time
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any

import numpy as np

from memviz.core.devices import held_bytes
from memviz.core.errors import EngineError
from memviz.core.graph import OPTIMIZER_STATES
from memviz.core.units import Shape
from memviz.frameworks import worker
from memviz.frameworks.tensorflow import counter
from memviz.frameworks.tensorflow.library import complaint, import_tensorflow
from memviz.frameworks.tensorflow.step import Step
from memviz.frameworks.trial import Observation, OutOfMemoryError, Trial

_RATE = 1e-3


def run(step: Step, optimizer: str, trial: Trial) -> Generator[Observation | None, None, None]:
    """Yield None after each step, then what was observed."""
    job = partial(_guarded, step, optimizer, trial)
    return worker.stream(job, environment=counter.SETTINGS, timeout=trial.timeout)


class Trainer:
    """The step in a session. Each resident part is filled apart, so that each can be weighed."""

    def __init__(self, step: Step, optimizer: str, seed: int) -> None:
        self._tf = tf = import_tensorflow()
        self._step, self._random = step, np.random.default_rng(seed)
        self._fills: dict[str, list[tuple[Any, Any, partial[Any]]]] = {
            part: [] for part in ("inputs", "weights", "gradients", "optimizer state")
        }
        with tf.Graph().as_default() as self._graph:
            tf.graph_util.import_graph_def(step.definition, self._resident_inputs(), name="")
            for name, variable in step.variables.items():
                values = partial(self._made_up, variable.shape, variable.dtype, variable.is_weight)
                self._fill("weights", self._tensor(f"{name}:0"), variable.dtype, values)
            gradients = [self._tensor(name) for name in step.gradients.values()]
            with tf.control_dependencies(gradients):
                updates = [self._update(name, optimizer) for name in step.gradients]
            statistics = map(self._graph.get_operation_by_name, step.updates)
            self._train = [tf.group(*updates, *statistics), *map(self._tensor, step.losses)]
        self._session = tf.compat.v1.Session(graph=self._graph)

    def allocate(self) -> Iterator[str]:
        """Fill each resident part in turn, and yield its name."""
        for part, fills in self._fills.items():
            feed = {source: values() for _, source, values in fills}
            self._session.run([assignment for assignment, _, _ in fills], feed)
            yield part

    def train(self, **tracing: Any) -> None:
        self._session.run(self._train, **tracing)

    def _tensor(self, name: str) -> Any:
        return self._graph.get_tensor_by_name(name)

    def _resident_inputs(self) -> dict[str, Any]:
        """A fed array would stay in NumPy's memory, where the counter does not see it."""
        raw, reads = self._tf.raw_ops, {}
        for name, feed in self._step.feeds.items():
            handle = self._new_variable(feed.dtype, feed.declared)
            values = partial(self._made_up, feed.at(self._step.batch), feed.dtype, False)
            self._fill("inputs", handle, feed.dtype, values)
            with self._tf.name_scope("memviz/"):
                reads[f"{name}:0"] = raw.ReadVariableOp(resource=handle, dtype=feed.dtype)
        return reads

    def _new_variable(self, dtype: str, shape: Any) -> Any:
        name = self._graph.unique_name("memviz/variable")
        return self._tf.raw_ops.VarHandleOp(
            dtype=dtype, shape=shape, shared_name=name, name=f"{name}/"
        )

    def _fill(self, part: str, variable: Any, dtype: str, values: partial[Any]) -> None:
        tf = self._tf
        with tf.control_dependencies(None), tf.name_scope("memviz/"):
            source = tf.compat.v1.placeholder(dtype)
            if variable.dtype == tf.resource:
                copy = tf.raw_ops.DeepCopy(x=source)
                assignment = tf.raw_ops.AssignVariableOp(resource=variable, value=copy)
            else:
                assignment = tf.raw_ops.Assign(ref=variable, value=source).op
        self._fills[part].append((assignment, source, values))

    def _update(self, name: str, optimizer: str) -> Any:
        tf, variable = self._tf, self._step.variables[name]
        weight, gradient = self._tensor(f"{name}:0"), self._tensor(self._step.gradients[name])
        is_resource, states = weight.dtype == tf.resource, []
        dtype = tf.as_dtype(variable.dtype)
        for _ in range(OPTIMIZER_STATES[optimizer]):
            with tf.control_dependencies(None):
                if is_resource:
                    states.append(self._new_variable(variable.dtype, variable.shape))
                else:
                    states.append(tf.raw_ops.VariableV2(shape=variable.shape, dtype=dtype))
            zeros = partial(np.zeros, variable.shape, dtype.as_numpy_dtype)
            self._fill("optimizer state", states[-1], variable.dtype, zeros)
        if not gradient.shape.is_fully_defined() or gradient.shape != variable.shape:
            return tf.group(gradient)  # rows of an embedding, whose update is left out
        kind, arguments = {
            "sgd": ("ApplyGradientDescent", {"alpha": _RATE, "delta": gradient}),
            "momentum": ("ApplyMomentum", {"lr": _RATE, "grad": gradient, "momentum": 0.9}),
            "adam": (
                "ApplyAdam",
                {"lr": _RATE, "grad": gradient, "epsilon": 1e-4}
                | dict.fromkeys(("beta1", "beta2", "beta1_power", "beta2_power"), 0.9),
            ),
        }[optimizer]
        arguments |= zip(("m", "v") if optimizer == "adam" else ("accum",), states, strict=False)
        return getattr(tf.raw_ops, "Resource" * is_resource + kind)(var=weight, **arguments)

    def _made_up(self, shape: Shape, dtype: str, is_weight: bool) -> Any:
        kind = self._tf.as_dtype(dtype)
        # Ones are valid ids and lengths, and they set a switch to "training".
        if not kind.is_floating:
            return np.ones(shape, kind.as_numpy_dtype)
        values = self._random.random(shape, np.float32)
        if is_weight and len(shape) > 1:
            values = (values - 0.5) / math.sqrt(math.prod(shape[:-1]))
        return np.asarray(values, kind.as_numpy_dtype)


def _guarded(step: Step, optimizer: str, trial: Trial) -> Iterator[Observation | None]:
    errors = import_tensorflow().errors
    try:
        yield from _train(step, optimizer, trial)
    except (errors.ResourceExhaustedError, MemoryError) as error:
        raise OutOfMemoryError(f"{complaint(error)}.") from None
    except errors.OpError as error:
        raise EngineError(f"{complaint(error)}.") from None


def _train(step: Step, optimizer: str, trial: Trial) -> Iterator[Observation | None]:
    idle = held_bytes(trial.device)
    trainer = Trainer(step, optimizer, trial.seed)
    allocated: dict[str, int] = {}
    for part in trainer.allocate():
        allocated[part] = counter.in_use() - sum(allocated.values())
    times = []
    for _ in range(trial.warmup + trial.steps):
        start = time.perf_counter()
        trainer.train()
        times.append(time.perf_counter() - start)
        yield None
    process_bytes = held_bytes(trial.device) - idle
    allocated |= counter.weigh(trainer.train, sum(allocated.values()))
    versions = {"tensorflow": import_tensorflow().__version__}
    yield Observation(allocated, process_bytes, times[trial.warmup :], versions)
