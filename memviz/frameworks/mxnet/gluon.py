"""A Gluon block that trains under a plan. Importing this module imports MXNet.

Gluon ignores recomputation marks, and only the executor honours them. So while autograd records,
the whole block runs as one Custom operator with an executor inside. The engine then orders it
against the optimizer like any other operator, and gradients reach weights and inputs as usual.
"""

import itertools
import json
import warnings
import weakref
from typing import Any, NamedTuple

import numpy as np

from memviz.core.errors import PlanError
from memviz.core.plan import Plan
from memviz.frameworks.mxnet.document import Document
from memviz.frameworks.mxnet.executors import Executors, Lease
from memviz.frameworks.mxnet.library import import_mxnet
from memviz.frameworks.mxnet.marks import Outline
from memviz.frameworks.mxnet.source import (
    call_block,
    input_name,
    input_names,
    takes_optional_inputs,
)
from memviz.frameworks.mxnet.turnstile import DTYPE

mx = import_mxnet()

_OPERATOR = "memviz_planned_block"
_TOKEN = ((1, 1), DTYPE)
"""The last output, which only the turnstile reads."""
_KEYS = itertools.count()
_EXECUTORS: "weakref.WeakValueDictionary[str, Executors]" = weakref.WeakValueDictionary()
"""A Custom operator takes only text, so it finds its executors by a key."""


class _Known(NamedTuple):
    """The block on one device, for one nesting of its inputs."""

    key: str
    executors: Executors
    context: Any
    output_nesting: Any


class PlannedBlock(mx.gluon.HybridBlock):  # type: ignore[misc, name-defined]
    """Shares the parameters of `block`, and saves and loads them under the same names."""

    def __init__(self, block: Any, plan: Plan) -> None:
        super().__init__(prefix="")
        self.block, self.plan = block, plan
        self._known: dict[Any, _Known] = {}
        try:
            self.document([0] * len(input_names(block)), cuda=False)
        except PlanError:
            if not takes_optional_inputs(block):  # else only the first call can tell
                raise

    def document(self, layout: Any, *, cuda: bool) -> tuple[Document, Any]:
        """The planned graph for inputs nested like `layout`, and how its outputs are nested."""
        names = map(input_name, itertools.count())

        def named(part: Any) -> Any:
            return (
                [*map(named, part)] if isinstance(part, list) else None if part < 0 else next(names)
            )

        document, nesting = call_block(self.block, named(layout))
        return Outline.of(document).marked(document, self.plan, cuda=cuda), nesting

    def forward(self, *inputs: Any) -> Any:
        arrays, layout = mx.gluon.block._flatten(list(inputs), "input")
        arrays = [each for each in arrays if each is not None]
        if isinstance(arrays[0], mx.sym.Symbol):
            warnings.warn(
                "Inside a hybridized block the plan has no effect. Plan the outer block.",
                stacklevel=3,
            )
            return self.block(*inputs)
        if mx.autograd.is_recording() and mx.autograd.is_training():
            return self._train(inputs, arrays, layout)
        outputs = self.block(*inputs)
        for known in self._known.values():
            if known.executors.open_calls:  # their executors read the weights again
                _restore_layouts(_held(self.block.collect_params(), known.executors, known.context))
        return outputs

    def _train(self, inputs: tuple[Any, ...], arrays: list[Any], layout: Any) -> Any:
        context, weights = arrays[0].context, self.block.collect_params()
        if any(each._deferred_init for each in weights.values()):
            with mx.autograd.pause():  # only a forward pass completes Gluon's deferred shapes
                self.block(*inputs)
        if (identity := (repr(layout), context)) not in self._known:
            document, nesting = self.document(layout, cuda=context.device_type == "gpu")
            executors = _EXECUTORS[key := str(next(_KEYS))] = Executors(
                document, len(arrays), context
            )
            self._known[identity] = _Known(key, executors, context, nesting)
        key, executors, _, nesting = self._known[identity]

        fed = [_plainly_laid_out(arrays[index].as_nd_ndarray()) for index in executors.used_inputs]
        held = _held(weights, executors, context)
        _restore_layouts(held)
        trained = [
            *map(_is_recorded, fed),
            *(weights[name].grad_req != "null" for name in executors.weights),
        ]
        arguments, statistics = [*fed, *held][: len(trained)], held[len(executors.weights) :]
        turnstile = executors.turnstile
        states = [(each.shape, np.dtype(each.dtype).name) for each in (*statistics, turnstile.turn)]
        # Inferred here, because inferring within the operator's own inference corrupts that.
        described = json.dumps([trained, [*executors.results(arguments), _TOKEN], states])
        entrance = turnstile.entrance(dict(zip(executors.statistics, statistics, strict=True)))
        *outputs, token = mx.nd.Custom(
            *arguments,
            entrance,
            *statistics,
            turnstile.turn,
            op_type=_OPERATOR,
            key=key,
            described=described,
        )
        outputs = turnstile.exit(outputs, token)
        outputs = [each.as_np_ndarray() for each in outputs] if mx.is_np_array() else outputs
        return mx.gluon.block._regroup(outputs, nesting)

    def export(self, *arguments: Any, **options: Any) -> Any:
        return self.block.export(*arguments, **options)

    def _collect_params_with_prefix(self, prefix: str = "") -> Any:
        return self.block._collect_params_with_prefix(prefix)


def _held(weights: Any, executors: Executors, context: Any) -> list[Any]:
    names = executors.weights + executors.statistics
    return [weights[name].data(context).as_nd_ndarray() for name in names]


def _may_be_reordered(array: Any) -> bool:
    """MKL-DNN leaves arrays in layouts of its own, and prediction does so to weights.

    A Custom operator would get a converted copy that is freed before it runs. Arithmetic writes
    the plain layout.
    """
    return bool(array.context.device_type == "cpu" and array.ndim > 1 and array.dtype == np.float32)


def _plainly_laid_out(array: Any) -> Any:
    return array * 1 if _may_be_reordered(array) else array


def _restore_layouts(weights: list[Any]) -> None:
    with mx.autograd.pause():
        for weight in filter(_may_be_reordered, weights):
            mx.nd.negative(mx.nd.negative(weight), out=weight)


def _is_recorded(array: Any) -> bool:
    """Whether autograd wants this array's gradient."""
    try:
        mx.autograd.get_symbol(array)
    except mx.MXNetError:
        return False
    return True


class _Call(mx.operator.CustomOp):  # type: ignore[misc, name-defined]
    """One call of the block. It holds an executor from its forward pass to its backward pass."""

    def __init__(self, executors: Executors, trained: list[bool]) -> None:
        self._executors, self._trained = executors, trained
        self._lease: Lease | None = None
        executors.open_calls.add(self)

    def forward(self, is_train: bool, req: Any, in_data: Any, out_data: Any, aux: Any) -> None:
        self._lease = self._executors.forward(in_data[:-1], aux[:-1], self._trained)
        self._deliver([*self._lease.executor.outputs, None], out_data, req)

    def backward(
        self, req: Any, out_grad: Any, in_data: Any, out_data: Any, in_grad: Any, aux: Any
    ) -> None:
        lease, self._lease = self._lease, None
        self._executors.open_calls.discard(self)
        if lease is None:
            raise PlanError(
                "A planned block frees its feature maps in backward: retain_graph cannot work."
            )
        lease.executor.backward(out_grad[:-1])
        self._deliver([*lease.gradients, None], in_grad, req)
        for statistic in lease.executor.aux_arrays:
            statistic.wait_to_read()

    def _deliver(self, sources: list[Any], targets: list[Any], requests: list[str]) -> None:
        for source, target, request in zip(sources, targets, requests, strict=True):
            self.assign(target, request, 0 if source is None else source)
        for target in targets:  # the engine does not see the executor's work, so it must be over
            target.wait_to_read()


@mx.operator.register(_OPERATOR)
class _Description(mx.operator.CustomOpProp):  # type: ignore[misc, name-defined]
    def __init__(self, key: str, described: str) -> None:
        super().__init__(need_top_grad=True)
        self._executors = _EXECUTORS[key]
        self._trained, self._results, self._states = json.loads(described)

    def list_arguments(self) -> list[str]:
        return [f"argument{index}" for index in range(len(self._trained) + 1)]

    def list_auxiliary_states(self) -> list[str]:
        return [f"state{index}" for index in range(len(self._states))]

    def list_outputs(self) -> list[str]:
        return [f"output{index}" for index in range(len(self._results))]

    def infer_shape(self, in_shape: list[Any]) -> tuple[Any, ...]:
        return in_shape, *([shape for shape, _ in each] for each in (self._results, self._states))

    def infer_type(self, in_type: list[Any]) -> tuple[Any, ...]:
        return in_type, *(
            [np.dtype(name).type for _, name in each] for each in (self._results, self._states)
        )

    def declare_backward_dependency(self, out_grad: Any, in_data: Any, out_data: Any) -> Any:
        return out_grad + in_data  # so that the optimizer waits until the weights have been read

    def create_operator(self, *_: Any) -> _Call:
        return _Call(self._executors, self._trained)
