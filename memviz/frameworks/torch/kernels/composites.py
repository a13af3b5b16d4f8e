"""The scratch of PyTorch's own operators that are written in Python, such as its chunked loss."""

import weakref
from contextlib import suppress
from typing import Any

import torch

from memviz.frameworks.torch import private
from memviz.frameworks.torch.hooks import QuickMode
from memviz.frameworks.torch.operators import OperatorCall, tensors_in
from memviz.frameworks.torch.storages import address_of

_SETTLED_AFTER = 400
"""Operators without a new peak. By then it is in a loop that only repeats itself."""


class _SettledError(Exception):
    pass


class _Scales(QuickMode):
    def __init__(self) -> None:
        super().__init__()
        self.peak = self._since_peak = 0
        self._live: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        results = operator(*args, **kwargs or {})
        given = {0, *map(address_of, tensors_in((args, tuple((kwargs or {}).values()))))}
        for made in (each for each in tensors_in(results) if address_of(each) not in given):
            self._live[made.untyped_storage()] = made.untyped_storage().nbytes()
        self._since_peak += 1
        if (live := sum(self._live.values())) > self.peak:
            self.peak, self._since_peak = live, 0
        if self._since_peak > _SETTLED_AFTER:
            raise _SettledError
        return results


def is_composite(call: OperatorCall) -> bool:
    return bool(call.operator.namespace == "torch_nn")


def composite_scratch(call: OperatorCall) -> tuple[int, ...]:
    """Its code runs once more, on the step's own stand-ins."""
    with suppress(_SettledError), torch.no_grad(), _Scales() as scales:
        private.CUSTOM_OPERATORS[call.operator.name()]._init_fn(*call.args, **call.kwargs)
    return (max(scales.peak - sum(each.nbytes for each in tensors_in(call.results)), 0),)
