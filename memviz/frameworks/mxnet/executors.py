"""The executors behind a planned block, on one device."""

import ctypes
import gc
import os
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np

from memviz.frameworks.mxnet.document import Document
from memviz.frameworks.mxnet.fence import WriteFence
from memviz.frameworks.mxnet.hazards import draws
from memviz.frameworks.mxnet.library import import_mxnet
from memviz.frameworks.mxnet.portable import input_name
from memviz.support.units import Shape

_WORKSPACES = "MXNET_CPU_TEMP_COPY"
_BINDER = ThreadPoolExecutor(1, "memviz-bind")
"""MXNet keeps workspaces and random generators for each thread, and an executor gets those of the
thread that binds it. The caller's would deadlock, and a Custom operator's thread is anyone's."""


@dataclass
class Bound:
    executor: Any
    inputs: list[Any]
    gradients: list[Any]
    """Of the inputs and weights that get one."""
    signature: object
    lease: "weakref.ref[Lease] | None" = None

    @property
    def is_free(self) -> bool:
        return self.lease is None or self.lease() is None


@dataclass(eq=False)
class Lease:
    """The sole use of an executor, for as long as this object lives."""

    executor: Any
    gradients: list[Any]


class Executors:
    """An executor holds one forward pass, so each call that awaits its backward has one."""

    def __init__(self, document: Document, input_count: int, context: Any) -> None:
        self._mx, self._context = import_mxnet(), context
        os.environ.setdefault("MXNET_SUBGRAPH_VERBOSE", "0")
        # The arrays decide shapes and dtypes: the block may be cast after its symbol is made.
        open_ended = {"__dtype__": None, "__shape__": None}
        self.symbol = self._mx.sym.load_json(
            document.with_nodes(n.with_attrs(open_ended) for n in document.nodes).text()
        )
        arguments = dict.fromkeys(self.symbol.list_arguments())
        self.used_inputs = [index for index in range(input_count) if input_name(index) in arguments]
        self._inputs = [input_name(index) for index in self.used_inputs]
        self.weights = [name for name in arguments if name not in self._inputs]
        self.statistics = self.symbol.list_auxiliary_states()
        self._draws = any(map(draws, document.every_node()))
        _BINDER.submit(_prepare_thread).result()
        self.fence = WriteFence(document, context)
        self._bound: list[Bound] = []
        self._weight_gradients: dict[str, Any] = {}
        self._inferred: tuple[object, list[tuple[Shape, str]]] = (None, [])
        self.open_calls: weakref.WeakSet[Any] = weakref.WeakSet()
        """Those whose backward pass has not run."""

    def results(self, arguments: list[Any]) -> list[tuple[Shape, str]]:
        """The shape and dtype of each output."""
        named = dict(zip(self._inputs + self.weights, arguments, strict=True))
        given = [(array.shape, array.dtype) for array in arguments]
        if self._inferred[0] != given:
            shapes = self.symbol.infer_shape(**{name: named[name].shape for name in named})[1]
            dtypes = self.symbol.infer_type(**{name: named[name].dtype for name in named})[1]
            names = (np.dtype(each).name for each in dtypes)
            self._inferred = given, list(zip(shapes, names, strict=True))
        return self._inferred[1]

    def next_seed(self) -> int | None:
        """For one call, from the caller's generator, which is the one that the user seeds."""
        if not self._draws:
            return None
        return int(self._mx.nd.random.randint(0, 1 << 30, ctx=self._mx.cpu()).asscalar())

    def forward(
        self, arguments: list[Any], statistics: list[Any], trained: list[bool], seed: int | None
    ) -> Lease:
        inputs, weights = arguments[: len(self._inputs)], arguments[len(self._inputs) :]
        signature = (
            [(each.shape, each.dtype) for each in arguments],
            trained,
            [*map(self._data_pointer, weights + statistics)],
        )
        if not any(each.is_free for each in self._bound):
            gc.collect()  # a call whose result was dropped still holds its lease, in a cycle
        bound = next(
            (each for each in self._bound if each.is_free and each.signature == signature), None
        )
        if bound is None:
            # Free first, then bind: memory follows the present shape, not all that went before.
            self._bound = [each for each in self._bound if not each.is_free]
            self._context.empty_cache()
            self._bound.append(bound := self._bind(inputs, weights, statistics, trained, signature))
        for source, target in zip(inputs, bound.inputs, strict=True):
            source.copyto(target)
        _BINDER.submit(self._start, bound.executor, seed).result()
        lease = Lease(bound.executor, bound.gradients)
        bound.lease = weakref.ref(lease)
        return lease

    def _start(self, executor: Any, seed: int | None) -> None:
        """As one job of the binder's, so that no other call comes between a seed and its use."""
        if seed is not None:
            self._mx.random.seed(seed, self._context)
        with self._mx.autograd.train_mode():  # control flow asks its thread for the mode
            executor.forward(is_train=True)

    def _bind(
        self,
        inputs: list[Any],
        weights: list[Any],
        statistics: list[Any],
        trained: list[bool],
        signature: object,
    ) -> Bound:
        own_inputs = [self._like(each) for each in inputs]
        arrays = dict(zip(self._inputs + self.weights, own_inputs + weights, strict=True))
        gradients = {
            name: self._gradient(name, array)
            for (name, array), wanted in zip(arrays.items(), trained, strict=True)
            if wanted
        }
        requests = {name: "write" if name in gradients else "null" for name in arrays}
        # A Custom operator's arrays all claim to be on the first CPU, so theirs is the context.
        operands = (own_inputs[0].context, arrays, gradients, requests, statistics)
        executor = _BINDER.submit(self.symbol.bind, *operands).result()
        return Bound(executor, own_inputs, list(gradients.values()), signature)

    def _gradient(self, name: str, array: Any) -> Any:
        """Backward passes take turns, so all executors can share the weights' gradients."""
        if name in self._inputs:
            return self._like(array)
        held = self._weight_gradients.get(name)
        if held is None or held.dtype != array.dtype:
            self._weight_gradients[name] = self._like(array)
        return self._weight_gradients[name]

    def _like(self, array: Any) -> Any:
        return self._mx.nd.empty(array.shape, array.context, array.dtype)

    def _data_pointer(self, array: Any) -> int | None:
        pointer = ctypes.c_void_p()
        self._mx.base.check_call(
            self._mx.base._LIB.MXNDArrayGetData(array.handle, ctypes.byref(pointer))
        )
        return pointer.value


def _prepare_thread() -> None:
    """A thread's first use of MXNet reads this setting: one workspace instead of four."""
    chosen_by_user = _WORKSPACES in os.environ
    os.environ.setdefault(_WORKSPACES, "1")
    try:
        import_mxnet().random.seed(0)
    finally:
        if not chosen_by_user:
            del os.environ[_WORKSPACES]
