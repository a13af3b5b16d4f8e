"""A Gluon block that trains under a plan. Importing this module imports MXNet.

Gluon ignores recomputation marks, and only the executor honours them. So while autograd records,
the whole block runs as one Custom operator with an executor inside. The engine then orders it
against the optimizer like any other operator, and gradients reach weights and inputs as usual.
"""

import itertools
import json
import threading
import weakref
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import replace

from memviz.core.plan import Plan
from memviz.frameworks.mxnet import following
from memviz.frameworks.mxnet.document import Document
from memviz.frameworks.mxnet.executors import Executors, Lease
from memviz.frameworks.mxnet.fence import DTYPE
from memviz.frameworks.mxnet.library import import_mxnet
from memviz.frameworks.mxnet.marks import Outline
from memviz.frameworks.mxnet.portable import (
    call_block,
    input_name,
    input_names,
    takes_optional_inputs,
)
from memviz.support.errors import ModelError, PlanError, warn_once

mx = import_mxnet()
# Calls that are still queued need Python's threads, which end before `atexit` has its turn.
threading._register_atexit(mx.nd.waitall)  # type: ignore[attr-defined]

_OPERATOR = "memviz_planned_block"
_TOKEN = ((1, 1), DTYPE)
"""The last output, which only the fence reads."""
_KEYS = itertools.count()
_EXECUTORS: "weakref.WeakValueDictionary[str, Executors]" = weakref.WeakValueDictionary()
"""A Custom operator takes only text, so it finds its executors by a key."""


class _Known(NamedTuple):
    """One graph of the block, on one device and for one nesting of its inputs."""

    key: str
    executors: Executors
    context: Any
    output_nesting: Any
    outline: object
    """What the graph computes. Operators' names are left out: Gluon numbers them afresh."""
    cached_graph: Any
    """Gluon's own at the time, which it drops when a hybridized block is cast or set anew."""
    model: Outline
    frozen: set[str]
    """The BatchNorms that are kept, because they had no backward pass."""


class PlannedBlock(mx.gluon.HybridBlock):  # type: ignore[misc, name-defined]
    """Shares the parameters of `block`, and saves and loads them under the same names."""

    def __init__(self, block: Any, plan: Plan) -> None:
        super().__init__(prefix="")
        self.block, self.plan = block, plan
        self._latest: dict[object, _Known] = {}
        self._known: list[_Known] = []
        """The latest, and those whose backward pass is still to come."""
        self._say = partial(warn_once, set())
        self._is_unfollowable = False
        if not following.obstacle_before(block):
            with following.undone(block), mx.autograd.record():
                outline = Outline.of(call_block(block, input_names(block))[0])
            if not takes_optional_inputs(block):  # else only a call can tell
                plan.check(outline.fingerprint, outline.keys.values())

    def forward(self, *inputs: Any) -> Any:
        arrays, layout = mx.gluon.block._flatten(list(inputs), "input")
        arrays = [each for each in arrays if each is not None]
        if isinstance(arrays[0], mx.sym.Symbol):
            self._say("Inside a hybridized block the plan has no effect. Plan the outer block.")
            return self.block(*inputs)
        if mx.autograd.is_recording() and not mx.autograd.is_training():
            self._say("With train_mode=False the plan has no effect.")
        elif mx.autograd.is_recording() and (known := self._follow(inputs, arrays, layout)):
            return self._train(known, arrays)
        outputs = self.block(*inputs)
        for known in self._known:
            if known.executors.open_calls:  # their executors read the weights again
                _restore_layouts(_held(self.block.collect_params(), known.executors, known.context))
        return outputs

    def _follow(self, inputs: tuple[Any, ...], arrays: list[Any], layout: Any) -> _Known | None:
        """The graph that the block would run now, unless it has to run as it is."""
        block, context = self.block, arrays[0].context
        if self._is_unfollowable:
            return None
        if obstacle := following.obstacle_before(block):
            self._stand_aside(obstacle)
            return None
        weights = block.collect_params()
        if any(each._deferred_init for each in weights.values()):
            with following.undone(block), mx.autograd.pause():  # completes the deferred shapes
                block(*inputs)
        trained = _trained(weights, arrays)
        known = self._latest.get(identity := (repr(layout), context))
        if known and known.frozen != known.model.frozen_batch_norms(trained):
            known = None
        if known and following.is_hybridized(block) and known.cached_graph is block._cached_graph:
            return known

        undo = following.undoing(block)
        try:
            with following.as_gluon_runs(block):
                document, nesting = call_block(block, _named(layout, itertools.count()))
            obstacle = following.obstacle_after(block, document)
        except ModelError as error:
            obstacle = str(error).rstrip(".")
        if obstacle:
            undo()
            self._is_unfollowable = True
            self._stand_aside(obstacle)
            return None

        nodes = [node if node.is_variable else replace(node, name="") for node in document.nodes]
        outline = nodes, document.heads, nesting
        cached = block._cached_graph if following.is_hybridized(block) else None
        if known is None or known.outline != outline:
            frozen = (model := Outline.of(document)).frozen_batch_norms(trained)
            executors = Executors(self._planned(model, frozen, arrays), len(arrays), context)
            _EXECUTORS[key := str(next(_KEYS))] = executors
            known = _Known(key, executors, context, nesting, outline, None, model, frozen)
        self._latest[identity] = known = known._replace(cached_graph=cached)
        awaited = (each for each in self._known if each.executors.open_calls)
        self._known = list({each.key: each for each in (*awaited, *self._latest.values())}.values())
        return known

    def _stand_aside(self, obstacle: str) -> None:
        self._say(f"The plan has no effect, and the block trains as it is: {obstacle}.")

    def _planned(self, outline: Outline, frozen: set[str], arrays: list[Any]) -> Document:
        plan = self.plan
        try:
            plan.check(outline.fingerprint, outline.keys.values())
        except PlanError as error:
            self._say(f"{error} For now, operators that the plan does not name are kept.")
            plan = outline.adapted(plan)
        if plan.recomputed & frozen:
            plan = outline.adapted(Plan(plan.recomputed - frozen))
        float64 = any(each.dtype == np.float64 for each in arrays)
        return outline.for_training(plan, float64=float64)

    def _train(self, known: _Known, arrays: list[Any]) -> Any:
        key, executors, context, nesting, *_ = known
        weights = self.block.collect_params()
        fed = [_plainly_laid_out(arrays[index].as_nd_ndarray()) for index in executors.used_inputs]
        held = _held(weights, executors, context)
        _restore_layouts(held)
        trained = [
            *map(_is_recorded, fed),
            *(weights[name].grad_req != "null" for name in executors.weights),
        ]
        arguments, statistics = [*fed, *held][: len(trained)], held[len(executors.weights) :]
        # MXNet allocates a gradient for every argument, so what needs none goes as a state.
        untrained = itertools.compress(arguments, (not each for each in trained))
        fence = executors.fence
        states = (*untrained, *statistics, fence.turn)
        kinds = [(each.shape, np.dtype(each.dtype).name) for each in states]
        # Inferred here, because inferring within the operator's own inference corrupts that.
        results = [*executors.results(arguments), _TOKEN]
        described = json.dumps([trained, results, kinds, executors.next_seed()])
        entrance = fence.entrance(dict(zip(executors.statistics, statistics, strict=True)))
        operands = (*itertools.compress(arguments, trained), entrance, *states)
        *outputs, token = mx.nd.Custom(*operands, op_type=_OPERATOR, key=key, described=described)
        outputs = fence.exit(outputs, token)
        outputs = [each.as_np_ndarray() for each in outputs] if mx.is_np_array() else outputs
        return mx.gluon.block._regroup(outputs, nesting)

    def export(self, *arguments: Any, **options: Any) -> Any:
        return self.block.export(*arguments, **options)

    def _collect_params_with_prefix(self, prefix: str = "") -> Any:
        return self.block._collect_params_with_prefix(prefix)


def _named(layout: Any, numbers: Iterator[int]) -> Any:
    """A name for each input, nested as they are."""
    if isinstance(layout, list):
        return [_named(part, numbers) for part in layout]
    return None if layout < 0 else input_name(next(numbers))


def _trained(weights: Any, inputs: list[Any]) -> set[str]:
    """The names of the variables that get a gradient."""
    recorded = {input_name(index) for index, each in enumerate(inputs) if _is_recorded(each)}
    return recorded | {name for name, each in weights.items() if each.grad_req != "null"}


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


class _BlockCall(mx.operator.CustomOp):  # type: ignore[misc, name-defined]
    """One call of the block. It holds an executor from its forward pass to its backward pass."""

    def __init__(self, executors: Executors, trained: list[bool], seed: int | None) -> None:
        self._executors, self._trained, self._seed = executors, trained, seed
        self._lease: Lease | None = None
        executors.open_calls.add(self)

    def forward(self, is_train: bool, req: Any, in_data: Any, out_data: Any, aux: Any) -> None:
        given, states = iter(in_data), iter(aux[:-1])
        arguments = [next(given if is_trained else states) for is_trained in self._trained]
        self._lease = self._executors.forward(arguments, list(states), self._trained, self._seed)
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


class _Unremembered(list[int]):
    """Dependencies that the engine gets, but not MXNet's Python, which reads them by iterating.

    It remembers those of the latest Custom operator for all, and then fails in a smaller one.
    """

    def __iter__(self) -> Iterator[int]:
        return iter(())


@mx.operator.register(_OPERATOR)
class _Description(mx.operator.CustomOpProp):  # type: ignore[misc, name-defined]
    def __init__(self, key: str, described: str) -> None:
        super().__init__(need_top_grad=True)
        self._executors = _EXECUTORS[key]
        self._trained, self._results, self._states, self._seed = json.loads(described)

    def list_arguments(self) -> list[str]:
        return [f"argument{index}" for index in range(sum(self._trained) + 1)]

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
        """With the weights, so that the optimizer waits until they have been read."""
        return _Unremembered(out_grad + in_data)

    def create_operator(self, *_: Any) -> _BlockCall:
        return _BlockCall(self._executors, self._trained, self._seed)
