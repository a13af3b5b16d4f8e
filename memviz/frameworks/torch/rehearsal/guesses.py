"""On the stand-in, plausible answers for the values that were never computed.

A script must get on: a loss of zero may be divided by, and one that is not finite ends it. So an
unknown tensor is taken to hold one ordinary number throughout, and a mask to select everything.
"""

import math
import weakref
from contextlib import suppress
from enum import Enum, auto
from typing import Any

import torch

from memviz.frameworks.standin import Log
from memviz.frameworks.torch import private
from memviz.frameworks.torch.operators import OperatorCall, tensors_in
from memviz.frameworks.torch.private import pytree
from memviz.frameworks.torch.rehearsal.host_values import HostValues, reading_line
from memviz.frameworks.torch.storages import Layout, is_plain

_MOST_ELEMENTS = 1 << 22
"""In a tensor that is filled in on the host. A larger one reads as zeros."""
_MOST_EXPERTS = 1024
_CHOOSERS = {"topk", "argmax", "max", "sort", "multinomial"}
_address = private.storage_address


class Read(Enum):
    VALUE = auto()
    SIZE = auto()
    """A result's size follows from values, and has no plain worst case."""
    SELECTS = auto()
    """By a mask, which is taken to select everything."""
    ROUTES = auto()
    GENERATES = auto()


class Guesses(HostValues):
    def __init__(self, log: Log) -> None:
        super().__init__(log)
        self._guesses: dict[int, tuple[Any, Any]] = {}
        """By address, a watch on the storage and the number, where that is not the usual one."""

    def _on_read(self, read: Read) -> None:
        raise NotImplementedError

    def _is_routing(self) -> bool:
        raise NotImplementedError

    def _is_generating(self) -> bool:
        raise NotImplementedError

    def _without_values(self, call: OperatorCall, written: list[Any], reads: int) -> Any:
        given = [each for each in tensors_in(call.args) if each.is_cuda]
        if not all(map(is_plain, given + written)):
            return call.results
        with private.without_autocast(), torch.no_grad():
            if self._log.reads != reads and (self._depth == 1 or call.traits.kind == "nonzero"):
                self._log.reads = reads  # no outer kernel is to answer them again
                is_ours = not reading_line()  # a plan's own checks expect zeros
                return call.results if is_ours else self._answered(call, given)
            if call.traits.kind in _CHOOSERS and given and self._is_routing():
                self._route(given[0], written[-1])
            elif (truth := self._certain(call, given)) is not None:
                self._fill(written[0], truth)
            elif call.traits.kind.startswith("amp_foreach_non_finite"):
                self._set(call.args[1], 0)
            else:
                numbers = [self._result(call, given, each) for each in written]
                for tensor, number in zip(written, numbers, strict=True):
                    self._set(tensor, number)
        return call.results

    def _answered(self, call: OperatorCall, given: list[Any]) -> Any:
        """The kernel has read the card's memory, and found zeros."""
        on_card = [each for each in tensors_in(call.results) if each.is_cuda]
        if call.traits.kind == "nonzero":
            count = given[0].numel() * bool(self._guess(given[0]))
            self._on_read(Read.SELECTS) if count else None
            return call.results.resize_(count, given[0].ndim)
        has_a_length = call.traits.kind == "bincount" and len(call.args) > 2 and call.args[2] > 1
        if not on_card:
            self._on_read(Read.VALUE)
        elif torch.Tag.dynamic_output_shape not in call.operator.tags:
            return call.results
        elif not has_a_length:
            self._on_read(Read.SIZE)
        if sum(map(torch.numel, given)) > _MOST_ELEMENTS:
            return call.results
        try:
            found = self._on_host(call)
        except (RuntimeError, IndexError):
            return call.results
        for result, values in zip(tensors_in(call.results), tensors_in(found), strict=True):
            result.resize_(values.shape) if result.shape != values.shape else None
            result.copy_(values) if not result.is_cuda else None
        return call.results if tensors_in(call.results) else found

    def _certain(self, call: OperatorCall, given: list[Any]) -> bool | None:
        """What a logical operator gives whatever the rest is. So a text is generated in full."""
        kind = call.traits.kind.removeprefix("bitwise_").removeprefix("logical_")
        if kind == "isin" and self._is_generating():
            self._on_read(Read.GENERATES)
            return False
        for tensor in given if kind in ("and", "or") else ():
            if known := self._contents.get(_address(tensor)):
                values = Layout.of(tensor).over(known.on_host)
                is_boolean = call.results.dtype == torch.bool
                if (is_boolean and values.all()) if kind == "or" else not values.any():
                    return kind == "or"
        return None

    def _fill(self, tensor: Any, truth: bool) -> None:
        if tensor.numel() <= _MOST_ELEMENTS and tensor.nbytes == tensor.untyped_storage().nbytes():
            filled = torch.full_like(tensor, truth, device="cpu")
            self._remember(tensor, filled.untyped_storage(), is_fill=False)

    def _result(self, call: OperatorCall, given: list[Any], result: Any) -> Any:
        """None for the usual number."""
        kind, is_single = call.traits.kind, result.numel() == 1
        if result.dtype == torch.bool and not is_single:
            is_nan = kind == "isnan" or (kind == "ne" and call.args[0] is call.args[1])
            is_infinite = kind == "eq" and _is_infinity(call.args[-1])
            is_of_masks = kind in ("logical_or", "bitwise_or", "to_copy", "copy")
            is_of_none = is_of_masks and not any(map(self._guess, given[kind == "copy" :]))
            return False if is_nan or is_infinite or is_of_none else None
        if not (is_single and given):
            return self._guess(given[-1]) if kind in ("to_copy", "copy") and given else None
        if all(each.numel() == 1 for each in given):
            with suppress(RuntimeError, IndexError, TypeError):
                found = tensors_in(self._on_host(call))
                return found[0].item() if len(found) == 1 and not call.traits.is_random else None
        elif kind == "any":  # as a check for something unusual
            return False
        elif kind in ("sum", "count_nonzero") and not result.is_floating_point():
            return int(self._guess(given[0])) * given[0].numel()
        return None

    def _on_host(self, call: OperatorCall) -> Any:
        def filled(value: Any) -> Any:
            if not (isinstance(value, torch.Tensor) and value.is_cuda):
                is_place = isinstance(value, torch.device)
                return torch.device("cpu") if is_place else value
            if known := self._contents.get(_address(value)):
                return Layout.of(value).over(known.on_host).clone()
            return torch.full(value.shape, self._guess(value), dtype=value.dtype, device="cpu")

        args, kwargs = pytree.tree_map(filled, (call.args, call.kwargs))
        return call.operator(*args, **kwargs)

    def _route(self, scores: Any, chosen: Any) -> None:
        """Each token goes to the next experts in turn."""
        if chosen.dtype == torch.int64 and scores.ndim > 1 and scores.shape[-1] <= _MOST_EXPERTS:
            turns = torch.arange(chosen.numel(), device="cpu") % scores.shape[-1]
            self._remember(chosen, turns.untyped_storage(), is_fill=False)
            self._on_read(Read.ROUTES)

    def _guess(self, tensor: Any) -> Any:
        number = self._guesses.get(_address(tensor), (None, None))[1]
        return (0.5 if tensor.is_floating_point() else 1) if number is None else number

    def _set(self, tensor: Any, number: Any) -> None:
        address, guesses = _address(tensor), self._guesses
        if number is None:
            guesses.pop(address, None)
        else:
            watch = weakref.ref(tensor.untyped_storage(), lambda _: guesses.pop(address, None))
            guesses[address] = watch, number


def _is_infinity(value: Any) -> bool:
    return isinstance(value, float) and math.isinf(value)
