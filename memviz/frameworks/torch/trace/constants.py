"""Real values for a fake step's constants: positions, masks and what is made of them alone.

Models look at these to choose their path. On fake tensors some fail, and transformers silently
builds masks that a real step would not. On the CPU a constant of whole numbers is a real tensor.
One of floats, or on a card, is a fake one whose values are kept aside.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial, partialmethod
from typing import Any
from unittest.mock import patch
from weakref import WeakKeyDictionary, WeakSet

import torch

from memviz.core.growth import Point
from memviz.frameworks.torch import private
from memviz.frameworks.torch.hooks import QuickMode
from memviz.frameworks.torch.model.stand_ins import real_on
from memviz.frameworks.torch.model.step import ModuleStep
from memviz.frameworks.torch.operators import Traits, asked, overwritten, tensors_in, traits_of
from memviz.frameworks.torch.private import FakeTensor, pytree
from memviz.frameworks.torch.storages import (
    Layout,
    address_of,
    dispatches_itself,
    is_plain,
    packed_parts,
)
from memviz.frameworks.torch.trace.copies import FakeCopies
from memviz.frameworks.torch.trace.finite import Finiteness
from memviz.frameworks.torch.trace.shortcuts import Shortcuts
from memviz.support.errors import ModelError

_MOST_ELEMENTS = 1 << 20
"""In a constant, unless the batch has more tokens."""
_MOST_TOKENS = 1 << 23
"""At a length that the user has not asked for."""
_MOST_INPUT = 1 << 26
"""In an image whose values matter, or a waveform that gets a mask."""
_LOOKUPS = {"embedding", "gather", "index", "index_select"}
_ADD_IN_PLACE = torch.ops.aten.add_.Tensor
"""With which gradients are summed."""
_OWN_TYPES = (torch.Tensor, FakeTensor)
NEEDS_VALUES = (private.NeedsAValue, private.NeedsValuesForAShape)


class FakeStep(QuickMode):
    """Runs above `mode`. An operator on constants alone is real, if its results are constants."""

    def __init__(self, step: ModuleStep, size: Point) -> None:
        super().__init__()
        inputs = step.inputs.tensors
        tokens = math.prod(size) * any(_is_discrete(e) and not e.is_meta for e in inputs.values())
        if size[1] > step.length and tokens > _MOST_TOKENS:
            raise ModelError(f"at length {size[1]:,} it has too many tokens to follow their values")
        samples = (math.prod(step.inputs.shape_at(n, *size)) for n in inputs if inputs[n].ndim == 2)
        self._most = max(_MOST_ELEMENTS, 2 * tokens, min(max(samples, default=0), _MOST_INPUT))
        self._uniform = {id(e) for e in inputs.values() if not (e.is_meta or any(e.stride()))}
        """One number that is expanded to a shape has been chosen for its value."""
        named = (*inputs.items(), *step.module.named_buffers())
        self._masks = {id(each) for name, each in named if "mask" in name}
        self._packed = {address_of(e) for own in step.weights.values() for e in packed_parts(own)}
        self._with_scalars, self._given = False, WeakSet[Any]()
        """The storages of stand-ins."""
        self.mode = private.FakeTensorMode(allow_non_fake_inputs=True)
        self._fake = private.FakeMaker(self.mode)
        self._shortcuts, self._finiteness = Shortcuts(self._fake, step.fake_results), Finiteness()
        self.copies = FakeCopies(self._fake, self._is_constant)
        self._device, self._values = step.device, WeakKeyDictionary[Any, Any]()
        """By a constant's storage, that of its values. None where they are the same."""

    @contextmanager
    def running(self, *, with_scalars: bool = False) -> Iterator[None]:
        """`with_scalars` makes single floats constants too, as an optimizer's counters must be.

        Libraries do not look at a fake tensor's values, so a constant does not pass for one.
        """
        is_constant, self._with_scalars = self._is_constant, with_scalars

        class Judge(type):
            def __instancecheck__(cls, thing: Any) -> bool:
                return isinstance(thing, FakeTensor) and not is_constant(thing)

        judge = Judge("FakeTensor", (), {})
        with (
            private.posing_as_fake_tensor(judge),
            patch.object(torch, "tensor", partial(self._from_numbers, torch.tensor)),
            patch.object(FakeTensor, "tolist", partialmethod(_listed, self, FakeTensor.tolist)),
            self.mode,
            self,
        ):
            yield

    def _from_numbers(self, make: Any, /, data: Any, *args: Any, **kwargs: Any) -> Any:
        """PyTorch would ask the driver for those of a list that are on a card."""
        if type(data) is list and any(type(e) is FakeTensor and self._is_constant(e) for e in data):
            with private.without_modes():
                data = [self._real(each) if self._is_constant(each) else each for each in data]
        return make(data, *args, **kwargs)

    def stand_in(self, tensor: Any, shape: list[int], dtype: Any) -> Any:
        if tensor.layout is not torch.strided:
            with self.mode:
                return self.mode.from_tensor(tensor.detach()).to(self._device, dtype)
        has_values = not tensor.is_meta and tensor.numel()
        matters = (_is_discrete(tensor) and address_of(tensor) not in self._packed) or id(
            tensor
        ) in self._masks
        if id(tensor) in self._uniform and not _is_discrete(tensor) and tensor.ndim > 2:
            matters = math.prod(shape) <= _MOST_INPUT
            self._most = max(self._most, math.prod(shape) * matters)
        if has_values and matters and math.prod(shape) <= self._most:
            device = self._device if tensor.ndim else "cpu"
            made = self._placed(real_on("cpu")(tensor, shape, dtype), torch.device(device))
            self._given.add(made.untyped_storage())
            return made
        order = [*range(tensor.ndim)] if tensor.ndim < 3 and tensor.is_contiguous() else None
        blank = torch.empty_permuted(shape, order or tensor.dim_order(), dtype=dtype, device="meta")
        return self._fake(blank, torch.device(self._device))

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        traits, kwargs = traits_of(operator), kwargs or {}
        if operator.namespace == "prim":
            return asked(operator, args)
        if any(map(dispatches_itself, types)):
            return NotImplemented  # the subclass goes first, and what it runs comes here
        tensors = tensors_in((args, tuple(kwargs.values())) if kwargs else args)
        if traits.kind == "lift_fresh" and type(literal := args[0]) is torch.Tensor:
            if literal.is_cpu and _is_discrete(literal) and literal.numel() <= self._most:
                return self._placed(literal, literal.device)
        elif traits.kind == "is_all_true" and not self._is_constant(args[0]):
            return self._truth(True, args[0])  # a distribution checks its arguments so
        elif traits.kind in _LOOKUPS:
            self._require_rows(traits.kind, *args)
            if traits.kind == "index" and not self._is_constant(args[0]):
                args = args[0], [part for each in args[1] for part in self._as_positions(each)]
                tensors = tensors_in(args)
        elif traits.kind == "ones_like" and kwargs.get("dtype") in (torch.int64, torch.bool):
            options = {"dtype": kwargs["dtype"], "device": kwargs.get("device") or args[0].device}
            return self.__torch_dispatch__(
                torch.ops.aten.ones.default, (), (args[0].shape,), options
            )
        if traits.is_random or traits.leaves_blank or not all(map(self._is_constant, tensors)):
            if not traits.written and not traits.pinned:
                results = self._shortcuts.call(operator, args, kwargs, tensors)
                truth = self._finiteness.truth_of(traits.kind, args, results)
                return results if truth is None or results.ndim else self._truth(truth, results)
            for target in filter(self._is_constant, overwritten(traits, args, kwargs)):
                self._values.pop(target.untyped_storage())
            if operator is _ADD_IN_PLACE and type(args[0]) is FakeTensor:
                return self._shortcuts.call(operator, args, kwargs, tensors)
            return _in_place(operator, args, kwargs)

        on_card = next((each.device for each in tensors if each.is_cuda), None)
        device = torch.device(kwargs.get("device") or on_card or "cpu")
        is_aside = any(type(each) is FakeTensor for each in tensors)
        if traits.is_view and is_aside:
            return operator(*args, **kwargs)
        if not (traits.is_view or traits.written):
            with suppress(*NEEDS_VALUES):
                # Given real tensors alone, the fake mode would do their arithmetic, however large.
                results = operator(*pytree.tree_map_only(torch.Tensor, self._blank, args), **kwargs)
                if not all(self._may_have_values(traits, each) for each in tensors_in(results)):
                    return results
        with private.without_fake_mode():
            real_args, real_kwargs = pytree.tree_map_only(torch.Tensor, self._real, (args, kwargs))
            real_kwargs |= {"device": torch.device("cpu")} if "device" in kwargs else {}
            results = operator(*real_args, **real_kwargs)
        if traits.written and is_aside:
            return _in_place(operator, args, kwargs)
        return pytree.tree_map_only(torch.Tensor, lambda each: self._placed(each, device), results)

    def _truth(self, truth: bool, beside: Any) -> Any:
        with private.without_fake_mode():
            real = torch.full((), truth, device="cpu")
        return self._placed(real, beside.device)

    def _as_positions(self, index: Any) -> Any:
        """A mask with values, as one of the labels has, selects a known number of rows."""
        if index is None or index.dtype != torch.bool or not self._is_constant(index):
            return [index]
        with private.without_fake_mode():
            positions = [each.contiguous() for each in self._real(index).nonzero(as_tuple=True)]
        return [self._placed(each, index.device) for each in positions]

    def _blank(self, constant: Any) -> Any:
        if type(constant) is FakeTensor or not constant.ndim:
            return constant
        return torch.empty_strided(constant.shape, constant.stride(), dtype=constant.dtype)

    def _require_rows(self, kind: str, table: Any, *rest: Any) -> None:
        """A position past the end of a table fails, as in a real step. Tokens may be made up."""
        if kind == "index":
            is_masking = any(e.dtype in (torch.bool, torch.uint8) for e in tensors_in(rest[0]))
            lookups = [] if is_masking else list(enumerate(rest[0]))
        else:
            lookups = [(0, rest[0]) if kind == "embedding" else rest[:2]]
        for axis, indices in lookups if table.ndim else ():
            if self._is_constant(indices) and indices.untyped_storage() not in self._given:
                with private.without_fake_mode():
                    if indices.numel() and self._real(indices).max() >= (rows := table.shape[axis]):
                        what = "an embedding" if kind == "embedding" else "a table"
                        raise IndexError(f"it looks past the {rows:,} rows of {what}")

    def _placed(self, real: Any, device: Any) -> Any:
        is_counter = self._with_scalars and not real.ndim
        if device.type == "cpu" and (_is_discrete(real) or is_counter):
            self._values[real.untyped_storage()] = None
            return real
        with self.mode:
            fake = torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device=device)
        self._values[fake.untyped_storage()] = real.untyped_storage()
        return fake

    def _real(self, constant: Any) -> Any:
        storage = self._values[constant.untyped_storage()]
        return constant if storage is None else Layout.of(constant).over(storage)

    def _is_constant(self, tensor: Any) -> bool:
        is_ours = type(tensor) in _OWN_TYPES and is_plain(tensor)
        return is_ours and tensor.untyped_storage() in self._values

    def _may_have_values(self, traits: Traits, tensor: Any) -> bool:
        """Floats of more axes are feature maps, unless they begin a mask.

        Another's operator must not really run.
        """
        is_flat = tensor.ndim - tensor.shape[1:].count(1) <= 2 or traits.kind == "ones"
        may_steer = _is_discrete(tensor) or (is_flat and not traits.pinned)
        is_small = tensor.numel() <= self._most
        return may_steer and is_small and is_plain(tensor) and not tensor.is_meta


def _listed(tensor: Any, step: FakeStep, by_element: Any) -> Any:
    """A fake tensor's own `tolist` runs two operators for each element."""
    if not step._is_constant(tensor):
        return by_element(tensor)
    with private.without_modes():
        return step._real(tensor).tolist()


def _in_place(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """For a real target the fake mode would return its own stand-in, as if that were new."""
    targets, results = overwritten(traits_of(operator), args, kwargs), operator(*args, **kwargs)
    is_in_place = len(targets) == 1 and operator.overloadpacket.__name__.endswith("_")
    return targets[0] if is_in_place and torch.is_tensor(results) else results


def _is_discrete(tensor: Any) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())
