"""A script's loss as a function: the calls that lead from a network's output to `backward`."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from memviz.frameworks.torch import private
from memviz.frameworks.torch.model.modes import autocast
from memviz.frameworks.torch.model.nesting import Replacing
from memviz.frameworks.torch.operators import tensors_held_by
from memviz.frameworks.torch.storages import address_of

_MOST_CALLS = 20_000
_MOST_VALUES = 1 << 23
_TAKE_A_SHAPE = (torch.Tensor.view, torch.Tensor.reshape, torch.reshape)


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Any
    """Positional and by keyword, with a blank for each tensor."""
    sources: dict[int, int]
    """By the blank's identity, the number of the earlier result that it stands for."""
    results: list[int]
    autocast: str
    are_inputs: set[bool]
    """Whether each array that it takes from outside the loss lies in the network's inputs."""


def blank_of(tensor: Any) -> Any:
    """Whole numbers keep their values, which may choose a model's path. Nothing is allocated."""
    if tensor.is_floating_point() or tensor.is_complex() or tensor.numel() > _MOST_VALUES:
        blank = torch.empty_permuted(
            tensor.shape, tensor.dim_order(), dtype=tensor.dtype, device="meta"
        )
        return blank.requires_grad_(tensor.requires_grad)
    return torch.from_numpy(tensor.cpu().numpy().copy())


def autocast_of(device: str) -> str:
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else ""
    return str(dtype).removeprefix("torch.")


class Tape:
    """It holds no tensor of the script's alive, but for weights."""

    def __init__(self, output: Any, device: str, inputs: Iterable[Any]) -> None:
        self._device, self._calls = device, list[_Call]()
        self._inputs = weakref.WeakSet(e.untyped_storage() for e in inputs if address_of(e))
        self._numbers, self._count = WeakIdKeyDictionary(), 0
        self._outputs = self._numbered(output)
        self._loss = -1

    @property
    def is_open(self) -> bool:
        return self._loss < 0 and bool(self._numbers) and len(self._calls) < _MOST_CALLS

    @property
    def labels_are_inputs(self) -> bool:
        return set().union(*(each.are_inputs for each in self._calls)) == {True}

    def note(self, function: Any, args: Any, kwargs: Any, result: Any) -> None:
        result = args[0] if function is torch.Tensor.__setitem__ else result
        given = tensors_held_by((args, kwargs))
        is_module = isinstance(function, torch.nn.Module)
        if not (is_module or any(each in self._numbers for each in given)):
            return
        if not any(each.requires_grad for each in tensors_held_by(result)):
            return
        sources, are_inputs = {}, set()

        def blank(tensor: Any) -> Any:
            if isinstance(tensor, torch.nn.Parameter):
                return tensor
            made = torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")
            if tensor in self._numbers:
                sources[id(made)] = self._numbers[tensor]
            elif tensor.ndim and address_of(tensor):
                are_inputs.add(tensor.untyped_storage() in self._inputs)
            return made

        try:
            arguments = Replacing(blank).within((_for_any_batch(function, args), kwargs), "")
        except (RuntimeError, TypeError):  # a nested tensor has no shape: the loss is lost here
            return
        results, casts = self._numbered(result), autocast_of(self._device)
        self._calls.append(_Call(function, arguments, sources, results, casts, are_inputs))

    def ends_in(self, loss: Any) -> bool:
        """If so, only the calls that it needs are kept."""
        if not torch.is_tensor(loss) or loss not in self._numbers:
            return False
        wanted, needed = {self._numbers[loss]}, list[_Call]()
        for call in reversed(self._calls):
            if wanted.intersection(call.results):
                wanted.update(call.sources.values())
                needed.append(call)
        if wanted.isdisjoint(self._outputs):  # as a critic's loss of a detached image
            return False
        self._loss, self._calls = self._numbers[loss], needed[::-1]
        return True

    def __call__(self, output: Any) -> Any:
        values = dict(zip(self._outputs, _differentiable(output), strict=True))
        last = {each: at for at, call in enumerate(self._calls) for each in call.sources.values()}
        for at, call in enumerate(self._calls):
            values.update(zip(call.results, self._again(call, values), strict=True))
            for number in [n for n in values if last.get(n, -1) <= at and n != self._loss]:
                del values[number]
        return values[self._loss] if values[self._loss].numel() == 1 else values[self._loss].sum()

    def _again(self, call: _Call, values: dict[int, Any]) -> list[Any]:
        filled = Replacing(lambda blank: values.get(call.sources.get(id(blank), -1), blank))
        args, kwargs = filled.within(call.arguments, "")
        is_as_it_was = call.autocast == autocast_of(self._device)
        with torch.enable_grad() if is_as_it_was else autocast(self._device, call.autocast):
            result = call.function(*args, **kwargs)
        return _differentiable(args[0] if call.function is torch.Tensor.__setitem__ else result)

    def _numbered(self, result: Any) -> list[int]:
        tensors = _differentiable(result)
        numbers = list(range(self._count, self._count + len(tensors)))
        self._numbers.update(zip(tensors, numbers, strict=True))
        self._count += len(tensors)
        return numbers


def _differentiable(result: Any) -> list[Any]:
    return [each for each in tensors_held_by(result) if each.requires_grad]


def _for_any_batch(function: Any, args: Any) -> Any:
    """`logits.view(B * T, C)` has the batch in it as a number."""
    if function not in _TAKE_A_SHAPE or len(args) < 2:
        return args
    shape = args[1] if isinstance(args[1], tuple | list) else args[1:]
    is_plain = all(type(each) is int and each > 0 for each in shape)
    return (args[0], (-1, *shape[1:])) if shape and is_plain else args


class Taping(TorchFunctionMode):  # type: ignore[misc]
    """Shows PyTorch's functions to the open tapes. Under any such mode a few layers take another
    path, so it is off within modules."""

    def __init__(self, before_a_call: Callable[[], None]) -> None:
        super().__init__()
        self._before_a_call, self.tapes = before_a_call, list[Tape]()

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_compiling():
            self._before_a_call()
        result = call(*args, **kwargs or {})
        if not torch.compiler.is_compiling():
            self.note(call, args, kwargs or {}, result)
        return result

    def note(self, call: Any, args: Any, kwargs: Any, result: Any) -> None:
        with private.without_torch_function():
            for tape in self.tapes if torch.is_grad_enabled() else ():
                tape.note(call, args, kwargs, result)

    def switch(self, *, on: bool) -> None:
        """It lies beneath the script's own modes, which must find themselves on top."""
        self.tapes = [each for each in self.tapes if each.is_open]
        modes = private.function_modes()
        wanted = [self] * (on and bool(self.tapes)) + [each for each in modes if each is not self]
        if len(wanted) != len(modes):
            for _ in modes:
                private.pop_function_mode()
            for mode in wanted:
                private.push_function_mode(mode)
