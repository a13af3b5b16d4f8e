"""From a step to its Graph."""

from collections.abc import Iterable
from functools import partial

from memviz.core.errors import ModelError
from memviz.core.graph import Graph, Precision
from memviz.core.plan import operator_keys
from memviz.core.topology import NOBODY, Operator, Reuse, Role
from memviz.core.units import PRECISIONS
from memviz.frameworks.sketch import Sketch, Value, graph_from
from memviz.frameworks.tensorflow import kernels
from memviz.frameworks.tensorflow.backward import Backward
from memviz.frameworks.tensorflow.flowing import Array, Call
from memviz.frameworks.tensorflow.passes import passes_of
from memviz.frameworks.tensorflow.step import Step
from memviz.frameworks.tensorflow.walk import Walker


def trace(step: Step, name: str) -> Graph:
    walker = Walker(step)
    dtype = next(step.variables[each].dtype for each in step.gradients)
    return graph_from(
        partial(_sketch, walker, Backward(walker.nodes), dtype),
        step.batch,
        fixed_batch=step.fixed_batch,
        name=name,
        framework="tensorflow",
        dtype=dtype,
        allocator="last-use",
        device="cpu",
        what_if=True,
    )


class _Tensors:
    """Numbers the arrays that take memory."""

    def __init__(self) -> None:
        self.values: list[Value] = []
        self.positions: dict[Array, int] = {}

    def add(self, arrays: Iterable[Array], role: Role) -> tuple[int, ...]:
        first = len(self.values)
        for array in (each for each in arrays if each.takes_memory):
            self.positions[array] = len(self.values)
            self.values.append(Value(array.name, array.role or role, array.shape, array.dtype))
        return tuple(range(first, len(self.values)))

    def find(self, arrays: Iterable[Array]) -> tuple[int, ...]:
        return tuple(self.positions[each.shows or each] for each in arrays if each.takes_memory)


def _sketch(walker: Walker, backward: Backward, dtype: str, batch: int) -> Sketch:
    walked = walker.walk(batch)
    results = [*walked.losses, *walked.gradients.values()]
    forward, later, owners = passes_of(walked.calls, results, backward)
    if not forward:
        raise ModelError("The loss is a constant, so there is no step to follow.")
    tensors = _Tensors()
    tensors.add(walked.residents, Role.INPUT)
    keys = operator_keys((call.name, call.node.op) for call in forward)
    positions = {call: position for position, call in enumerate(forward)}
    operators = [
        _operator(call, tensors, Role.FEATURE_MAP, key=key)
        for call, key in zip(forward, keys, strict=True)
    ]
    for call in later:
        owner = positions[owners[call]] if call in owners else NOBODY
        operators.append(_operator(call, tensors, Role.GRADIENT, gradient_of=owner))
    return Sketch(
        operators,
        _with_precisions(tensors.values, operators, dtype),
        len(forward),
        tuple(dict.fromkeys(tensors.find(results))),
        tensors.find(walked.variables[name] for name in walked.gradients),
    )


def _operator(
    call: Call, tensors: _Tensors, role: Role, *, key: str = "", gradient_of: int = NOBODY
) -> Operator:
    read = [at for at, each in enumerate(call.inputs) if each.takes_memory]
    written = [at for at, each in enumerate(call.outputs) if each.takes_memory]
    reuses = tuple(
        Reuse(read.index(source), written.index(target), kernels.is_view(call))
        for source, target in kernels.reuses(call)
        if source in read and target in written
    )
    return Operator(
        call.name,
        call.node.op,
        tensors.find(call.inputs),
        tensors.add(call.outputs, role),
        gradient_of=gradient_of,
        key=key,
        flops=(0, kernels.flops(call) if key else 0),
        reuses=reuses,
        pinned=kernels.pinned(call) if key else "",
    )


def _with_precisions(values: list[Value], operators: list[Operator], dtype: str) -> list[Value]:
    """A model that mixes floating-point types has chosen them itself, so none can be cast."""
    is_mixed = len({value.dtype for value in values} & set(PRECISIONS)) > 1
    per_channel = {
        tensor
        for operator in operators
        if operator.kind.startswith("FusedBatchNorm")
        for tensor in operator.inputs + operator.outputs
        if len(values[tensor].shape) == 1
    }

    def precision(position: int) -> Precision:
        if is_mixed or values[position].dtype != dtype:
            return "fixed"
        return "at least float32" if position in per_channel else "model"

    return [value._replace(precision=precision(at)) for at, value in enumerate(values)]
