"""A Gluon block that trains under a plan. Importing this module imports MXNet.

Gluon ignores recomputation marks, and only MXNet's executor honours them. So while autograd records,
the whole block runs as one Custom operator with an executor inside. The engine then orders it
against the optimizer like any other operator, and gradients reach weights and inputs as usual.
"""

import itertools
import warnings
import weakref
from typing import Any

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

mx = import_mxnet()

_OPERATOR = "memviz_planned_block"
_KEYS = itertools.count()
_EXECUTORS: "weakref.WeakValueDictionary[str, Executors]" = weakref.WeakValueDictionary()
"""A Custom operator takes only text, so it finds its executors by a key."""


class PlannedBlock(mx.gluon.HybridBlock):  # type: ignore[misc, name-defined]
    """Shares the parameters of `block`, and saves and loads them under the same names."""

    def __init__(self, block: Any, plan: Plan) -> None:
        super().__init__(prefix="")
        self.block, self.plan = block, plan
        self._known: dict[Any, tuple[str, Executors, Any]] = {}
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
        if not (mx.autograd.is_recording() and mx.autograd.is_training()):
            return self.block(*inputs)

        context, weights = arrays[0].context, self.block.collect_params()
        if any(each._deferred_init for each in weights.values()):
            with mx.autograd.pause():  # only a forward pass completes Gluon's deferred shapes
                self.block(*inputs)
        identity = (repr(layout), context)
        if identity not in self._known:
            document, nesting = self.document(layout, cuda=context.device_type == "gpu")
            key, executors = str(next(_KEYS)), Executors(document, len(arrays), context)
            _EXECUTORS[key], self._known[identity] = executors, (key, executors, nesting)
        key, executors, nesting = self._known[identity]

        fed = [arrays[index] for index in executors.used_inputs]
        trained = [
            *map(_is_recorded, fed),
            *(weights[name].grad_req != "null" for name in executors.weights),
        ]
        operands = [
            *fed,
            *(weights[name].data(context) for name in executors.weights + executors.statistics),
        ]
        outputs = mx.nd.Custom(
            *(each.as_nd_ndarray() for each in operands),
            executors.turn,
            op_type=_OPERATOR,
            key=key,
            trained="".join("01"[each] for each in trained),
        )
        outputs = outputs if isinstance(outputs, list) else [outputs]
        outputs = [each.as_np_ndarray() for each in outputs] if mx.is_np_array() else outputs
        return mx.gluon.block._regroup(outputs, nesting)

    def export(self, *arguments: Any, **options: Any) -> Any:
        return self.block.export(*arguments, **options)

    def _collect_params_with_prefix(self, prefix: str = "") -> Any:
        return self.block._collect_params_with_prefix(prefix)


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

    def forward(self, is_train: bool, req: Any, in_data: Any, out_data: Any, aux: Any) -> None:
        self._lease = self._executors.forward(in_data, aux[:-1], self._trained)
        self._deliver(self._lease.executor.outputs, out_data, req)

    def backward(
        self, req: Any, out_grad: Any, in_data: Any, out_data: Any, in_grad: Any, aux: Any
    ) -> None:
        lease, self._lease = self._lease, None
        if lease is None:
            raise PlanError(
                "A planned block frees its feature maps in backward: retain_graph cannot work."
            )
        lease.executor.backward(out_grad)
        self._deliver(lease.gradients, in_grad, req)
        for statistic in lease.executor.aux_arrays:
            statistic.wait_to_read()

    def _deliver(self, sources: list[Any], targets: list[Any], requests: list[str]) -> None:
        for source, target, request in zip(sources, targets, requests, strict=True):
            self.assign(target, request, 0 if source is None else source)
        for target in targets:  # the engine does not see the executor's work, so it must be over
            target.wait_to_read()


@mx.operator.register(_OPERATOR)
class _Description(mx.operator.CustomOpProp):  # type: ignore[misc, name-defined]
    def __init__(self, key: str, trained: str) -> None:
        super().__init__(need_top_grad=True)
        self._executors, self._trained = _EXECUTORS[key], [each == "1" for each in trained]

    def list_arguments(self) -> list[str]:
        return [f"argument{index}" for index in range(len(self._trained))]

    def list_auxiliary_states(self) -> list[str]:
        return [f"state{index}" for index in range(len(self._executors.statistics) + 1)]

    def list_outputs(self) -> list[str]:
        return [f"output{index}" for index in range(len(self._executors.symbol))]

    def infer_shape(self, in_shape: list[Any]) -> tuple[Any, Any, Any]:
        outputs, statistics = self._executors.infer("shape", map(tuple, in_shape))
        return in_shape, outputs, [*statistics, (1,)]

    def infer_type(self, in_type: list[Any]) -> tuple[Any, Any, Any]:
        outputs, statistics = self._executors.infer("type", in_type)
        return in_type, outputs, [*statistics, self._executors.turn.dtype]

    def declare_backward_dependency(self, out_grad: Any, in_data: Any, out_data: Any) -> Any:
        return out_grad + in_data  # so that the optimizer waits until the weights have been read

    def create_operator(self, *_: Any) -> _Call:
        return _Call(self._executors, self._trained)
