"""The bytes behind tensors: which of them can be followed, and which need no copy."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

from memviz.frameworks.torch import private
from memviz.frameworks.torch.private import FakeTensor
from memviz.support.units import MIB

LARGE_FROZEN_BYTES = MIB
"""Copying frozen weights larger than this would double a fine-tuned model."""
_ALIGNMENT = 64
_LAYOUT_OF = torch.Tensor.layout.__get__
"""A fake tensor has a property of that name, which is slow."""
_NO_DISPATCH = torch.Tensor.__torch_dispatch__
_ORDINARY = {torch.Tensor, torch.nn.Parameter, FakeTensor}
_is_wrapped = private.is_functorch_wrapped
_new_tuple = tuple.__new__
"""Calling a NamedTuple's class takes twice as long."""


class Layout(NamedTuple):
    """How a tensor lies in its storage."""

    dtype: Any
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    is_conj: bool = False
    is_neg: bool = False

    @classmethod
    def of(cls, tensor: Any) -> "Layout":
        place = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
        return _new_tuple(cls, (*place, tensor.is_conj(), tensor.is_neg()))

    def over(self, storage: Any) -> Any:
        blank = torch.empty(0, dtype=self.dtype, device=storage.device)
        blank.set_(storage, self.offset, self.shape, self.strides)
        return self.flagged(blank) if self.is_conj or self.is_neg else blank

    def flagged(self, tensor: Any) -> Any:
        tensor = tensor.conj() if self.is_conj else tensor
        return tensor._neg_view() if self.is_neg else tensor


def dispatches_itself(kind: Any) -> bool:
    """Whether a subclass runs operators in its own way, on tensors that it holds."""
    if kind in _ORDINARY:
        return False
    return kind.__torch_dispatch__ is not _NO_DISPATCH and not issubclass(kind, FakeTensor)


def inner_tensors(tensor: Any) -> dict[str, Any]:
    """By attribute, those that a wrapper such as a quantized weight says that it holds."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    return {name: getattr(tensor, name) for name in names}


def scales_of(weight: Any) -> dict[str, Any]:
    """By name, those that bitsandbytes keeps beside a weight's bytes."""
    state, found = getattr(weight, "quant_state", None), {"SCB": getattr(weight, "SCB", None)}
    for prefix, holder in (("", state), ("nested_", getattr(state, "state2", None))):
        found |= {prefix + n: getattr(holder, n, None) for n in ("absmax", "code", "offset")}
    return {name: each for name, each in found.items() if torch.is_tensor(each)}


def packed_parts(weight: Any) -> list[Any]:
    """Of a quantized weight. They may be whole numbers, but choose no model's path."""
    own = [weight] * (weight.dtype in (torch.uint8, torch.int8))
    inner = filter(torch.is_tensor, inner_tensors(weight).values())  # a shard also names its mesh
    return [*own, *inner, *scales_of(weight).values()]


def is_plain(tensor: Any) -> bool:
    """Whether a storage and a layout are all there is to it."""
    return bool(
        (type(tensor) in _ORDINARY or not dispatches_itself(type(tensor)))
        and _LAYOUT_OF(tensor) is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())
        and not _is_wrapped(tensor)
    )


def is_on_card(tensor: Any) -> bool:
    """A fake tensor's `is_cuda` goes through every dispatch mode."""
    return bool(tensor.device.type == "cuda")


def address_of(tensor: Any) -> int:
    """Zero for a tensor without bytes of its own to follow."""
    if not is_plain(tensor) or not (storage := tensor.untyped_storage()).nbytes():
        return 0
    return int(storage._cdata)


def extent(tensor: Any) -> int:
    """The elements from its first to its last, which is what a copy with its strides takes."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((length - 1) * stride for length, stride in steps) if tensor.numel() else 0


def private_copy(tensor: Any) -> tuple[Any, Layout]:
    """A storage and a layout. Strides and alignment stay, since kernels are chosen by them."""
    layout = Layout.of(tensor)
    lead = layout.offset % max(_ALIGNMENT // tensor.itemsize, 1)
    flat = Layout(tensor.dtype, layout.offset - lead, (lead + extent(tensor),), (1,))
    copy = flat.over(tensor.untyped_storage()).clone()
    return copy.untyped_storage(), layout._replace(offset=lead)


class Trusted:
    """The storages from outside a pass that are not copied: a change to one stops the step.

    They are trainable and quantized weights, and large frozen ones that autograd itself has saved.
    The rest, such as inputs and buffers, may change before backward in an ordinary loop.
    """

    def __init__(self, modules: Iterable[Any]) -> None:
        self._storages: list[Any] = []
        """Held, so that no address comes to mean another storage."""
        self._trusted: set[int] = set()
        self._once_saved: set[int] = set()
        self.add(modules)

    def add(self, modules: Iterable[Any]) -> None:
        for module in modules:
            # A replica of DataParallel keeps its weights under the second name.
            for weight in vars(module).get("_former_parameters", module._parameters).values():
                for part in () if weight is None or weight.requires_grad else packed_parts(weight):
                    if address := address_of(part):
                        self._storages.append(part.untyped_storage())
                        self._trusted.add(address)
                if weight is not None and (address := address_of(weight)):
                    self._storages.append(weight.untyped_storage())
                    if weight.requires_grad:
                        self._trusted.add(address)
                    elif weight.nbytes > LARGE_FROZEN_BYTES:
                        self._once_saved.add(address)

    def __contains__(self, address: int) -> bool:
        return address in self._trusted

    def note_saved(self, address: int) -> None:
        if address in self._once_saved:
            self._trusted.add(address)

    def add_if_feature_map(self, tensor: Any) -> None:
        """One that an earlier call has made, and that autograd holds now anyway."""
        whole = tensor if tensor._base is None else tensor._base
        if whole.grad_fn is not None and (address := address_of(tensor)):
            self._storages.append(tensor.untyped_storage())
            self._trusted.add(address)

    def note_written(self, address: int) -> None:
        """What this pass changes, the next will change too, and perhaps before backward."""
        self._trusted.discard(address)
        self._once_saved.discard(address)
