"""Tracing the real step of an optimizer that the user makes."""

import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from memviz.core.optimizers import Allocation, Optimizer, TrainersOptimizer, Updates
from memviz.frameworks.torch import private
from memviz.frameworks.torch.kernels.card_scratch import may_need_scratch
from memviz.frameworks.torch.kernels.kernel_probe import KernelCall
from memviz.frameworks.torch.model.optimizers import optimizers_for
from memviz.frameworks.torch.model.step import ModuleStep
from memviz.frameworks.torch.operators import OperatorCall, tensors_in, traits_of
from memviz.frameworks.torch.private import FakeTensor, TorchDispatchMode
from memviz.frameworks.torch.storages import address_of
from memviz.support.units import format_size

_LEAST_PAGED = 100_000
_COMPARISONS = ("gt", "ge", "lt", "le")


class _Log(TorchDispatchMode):  # type: ignore[misc]
    """A step for each operator that allocates on the device."""

    def __init__(self, device: str, names: dict[int, str]) -> None:
        super().__init__()
        self._device, self._names = device, names
        """By address: the weight that a tensor has to do with."""
        self.steps: list[str] = []
        self.made: list[tuple[str, int, int]] = []
        self.ends: dict[int, int] = {}
        self.kernel_calls: dict[int, KernelCall] = {}
        """By step, those on the card that may need scratch."""
        self._watches: dict[int, Any] = {}
        self._paged_bytes, self._is_paging, self._has_foreign_kernels = 0, False, False
        self._last_kind = ""

    def paged(self, weight: Any, dtype: Any = torch.float32) -> Any:
        """bitsandbytes takes a large weight's state from the driver, past PyTorch's allocator."""
        self._is_paging = weight.numel() >= _LEAST_PAGED
        self._paged_bytes += weight.numel() * dtype.itemsize * self._is_paging
        state, self._is_paging = torch.zeros_like(weight, dtype=dtype), False
        return state

    def doubts(self, name: str) -> Iterator[str]:
        if self._paged_bytes:
            yield (
                f"{name} keeps {format_size(self._paged_bytes)} more of state outside PyTorch's "
                "allocator, which is not counted. The driver moves it off a full card, slowly."
            )
        if self._has_foreign_kernels and self._device == "cpu":
            yield f"What the CPU kernels of {name} take for themselves is not counted."

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        try:
            results = operator(*args, **kwargs or {})
        except private.NeedsAValue:
            if args[0].is_floating_point():
                return 1.0  # a norm, which scales the update and takes no memory
            if self._last_kind in _COMPARISONS:
                return True  # of a norm with its limit
            raise
        if operator.namespace != "prim":
            self._last_kind = traits_of(operator).kind
            self._has_foreign_kernels |= operator.namespace not in ("aten", "profiler")
        given = [address_of(each) for each in tensors_in((args, tuple((kwargs or {}).values())))]
        known = {0, *given, *self._names.keys() & map(address_of, tensors_in(results))}
        fresh = [
            e
            for e in tensors_in(results)
            if address_of(e) not in known and e.device.type == self._device
        ]
        if fresh and not self._is_paging:
            call = OperatorCall(operator, traits_of(operator), args, kwargs or {}, results)
            if may_need_scratch(call):
                self.kernel_calls[len(self.steps)] = KernelCall.of(operator, args, call.kwargs)
            self.steps.append(kind := call.traits.kind)
            for at, tensor in enumerate(fresh):  # the results of a foreach operator go by position
                weight = self._names.get(given[at % len(given)], "") if given else ""
                self._follow(tensor, weight, kind)
        return results

    def _follow(self, tensor: Any, weight: str, kind: str) -> None:
        address, row, storage = address_of(tensor), len(self.made), tensor.untyped_storage()

        def died(_: object) -> None:
            self.ends[row] = len(self.steps)
            self._names.pop(address, None)

        self.made.append((f"{weight}: {kind}".lstrip(": "), storage.nbytes(), len(self.steps) - 1))
        self._names[address], self._watches[row] = weight, weakref.ref(storage, died)


class Traced(NamedTuple):
    name: str
    updates: Updates
    doubts: tuple[str, ...]


def traced(
    make: Optimizer, weights: dict[str, Any], trained: list[Any], step: ModuleStep
) -> Traced:
    """The optimizers' first two updates, on the stand-ins of a step."""
    names = {address_of(weight): name for name, weight in weights.items()}
    for weight in trained:
        weight.grad = (
            torch.empty_like(weight) if isinstance(weight, FakeTensor) else torch.zeros_like(weight)
        )
        names[address_of(weight.grad)] = names.get(address_of(weight), "")
    log = _Log(step.device, names)
    with private.with_fake_foreach(), patch.object(torch.cuda, "synchronize"), log:
        optimizers, counts = optimizers_for(step.module, make), []
        for each in optimizers:
            if getattr(each, "is_paged", False) and step.device == "cuda":
                each.is_paged, each.get_state_buffer = False, log.paged
        for _ in range(2):
            for each in optimizers:
                each.step()
            log.steps.append("end of the update")
            counts.append(len(log.steps))
    allocations = [
        Allocation(name, nbytes, start, log.ends.get(row, counts[1] + 1))
        for row, (name, nbytes, start) in enumerate(log.made)
    ]
    if calls := [(log.steps[at], call) for at, call in log.kernel_calls.items()]:
        found = zip(log.kernel_calls, step.scratch.nbytes(calls), strict=True)
        allocations += [
            Allocation(f"{log.steps[at]} scratch", n, at, at + 1) for at, n in found if n
        ]
    kinds = dict.fromkeys(type(each).__name__ for each in optimizers)
    name = str(make) if isinstance(make, TrainersOptimizer) else " and ".join(kinds)
    updates = Updates(tuple(log.steps), counts[0], tuple(allocations))
    own = filter(None, (getattr(each, "doubt", "") for each in optimizers))
    return Traced(name, updates, (*own, *log.doubts(name)))
