"""One training step of a workload, run on stand-ins so that the user's objects stay as they are."""

import copy
import math
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils.weak import WeakIdKeyDictionary

from memviz.core.devices import device_kind
from memviz.core.errors import ModelError
from memviz.core.patterns import select
from memviz.core.topology import Role
from memviz.core.workload import Workload
from memviz.frameworks.torch.inputs import Inputs, dtype_named
from memviz.frameworks.torch.operators import tensors_within
from memviz.frameworks.torch.planned import module_and_method, unwrapped

Maker = Callable[[Any, list[int], Any], Any]
"""Makes the stand-in for a tensor, given the shape and dtype that it is to have."""


class Step:
    def __init__(self, workload: Workload) -> None:
        module, self.method = module_and_method(workload.model)
        self.workload, self.module = workload, unwrapped(module)
        self.name = workload.name or type(self.module).__name__
        if workload.loss is not None and not callable(workload.loss):
            raise ModelError("The loss must be a function that takes the model's output.")
        self.inputs = Inputs(workload, self.module, self.method or "forward")
        self.batch = workload.batch or self.inputs.batch
        self.weights = dict(self.module.named_parameters())
        if any(map(torch.nn.parameter.is_lazy, self.module.state_dict(keep_vars=True).values())):
            raise ModelError(f"{self.name} has lazy layers. Run it once, so that they get shapes.")
        names = [(name, *_ancestors(name)) for name in self.weights]
        self.frozen = {names[at][0] for at in select(names, workload.frozen, "weight or module")}
        tensors = [*self.weights.values(), *self.inputs.tensors.values()]
        floats = (str(each.dtype) for each in tensors if each.is_floating_point())
        self.dtype: str = workload.dtype or next(floats, "float32").removeprefix("torch.")
        placed = (each.device for each in tensors if not each.is_meta)
        self.device: str = workload.device or device_kind(next(placed, "cpu"))

    def entry(self, module: Any) -> Any:
        """What the step calls on the module, or on a planned form of it."""
        return getattr(module, self.method) if self.method else module


class StandIns:
    """A stand-in for each tensor that the step meets, and the step run on those."""

    def __init__(self, step: Step, batch: int, make: Maker) -> None:
        self.step, self._batch, self._make = step, batch, make
        self.entries: list[tuple[str, Role, Any]] = []
        self.on_entry: Callable[[str, Role, Any], object] = lambda *_: None
        self._known: dict[int, tuple[Any, Any]] = {}
        self._in_loss = False
        for name, weight in step.weights.items():
            self._add(name, Role.PARAMETER, weight, list(weight.shape))
        for name, buffer in step.module.named_buffers():
            self._add(name, Role.STATISTIC, buffer, list(buffer.shape))
        for name, tensor in step.inputs.tensors.items():
            if id(tensor) not in self._known:
                self._add(name, Role.INPUT, tensor, step.inputs.shape_at(name, batch))
        self._args, self._kwargs, self._labels = step.inputs.arguments(self.of)

    def with_role(self, *roles: Role) -> list[Any]:
        return [tensor for _, role, tensor in self.entries if role in roles]

    def of(self, tensor: Any) -> Any:
        """Of a tensor that is met only now: a module's attribute, or one that the loss holds."""
        if id(tensor) not in self._known:
            shape, given = list(tensor.shape), self.step.inputs.batch
            name, role = "constant", Role.STATISTIC
            if isinstance(tensor, torch.nn.Parameter):
                name, role = "loss weight", Role.PARAMETER
            elif self._in_loss and shape and _follows_batch(tensor, given):
                name, role, shape[0] = "label", Role.INPUT, shape[0] // given * self._batch
            self._add(name, role, tensor, shape)
        return self._known[id(tensor)][1]

    def _add(self, name: str, role: Role, tensor: Any, shape: list[int]) -> None:
        cast = self.step.workload.dtype and tensor.is_floating_point()
        with torch.no_grad(), _disable_current_modes():
            made = self._make(tensor, shape, dtype_named(self.step.dtype) if cast else tensor.dtype)
            learns = tensor.requires_grad and name not in self.step.frozen
            if role is Role.PARAMETER:
                made = torch.nn.Parameter(made, learns)
            made.requires_grad_(learns and (tensor.is_leaf or role is Role.INPUT))
        self._known[id(tensor)] = tensor, made
        self._known[id(made)] = made, made
        self.entries.append((name, role, made))
        self.on_entry(name, role, made)

    @contextmanager
    def in_place(self) -> Iterator[None]:
        """Give each module a copy of its state that holds stand-ins, then its own state back.

        Copying the modules instead would leave closures and bound methods on the originals.
        """
        modules = list(self.step.module.modules())
        if isinstance(self.step.workload.loss, torch.nn.Module):
            modules += self.step.workload.loss.modules()
        states = [vars(module) for module in modules]
        memo = {id(module): module for module in modules}
        memo |= {id(each): self.of(each) for module in modules for each in module.parameters(False)}
        with _InCopy(self.of):
            copies = [{n: _copied(value, memo) for n, value in each.items()} for each in states]
        try:
            for module, state in zip(modules, copies, strict=True):
                object.__setattr__(module, "__dict__", state)
                state.pop("_compiled_call_impl", None)
                module.training &= self.step.workload.training
                if isinstance(module, torch.nn.RNNBase):
                    module._init_flat_weights()
            yield
        finally:
            for module, state in zip(modules, states, strict=True):
                object.__setattr__(module, "__dict__", state)

    def loss(self, model: Callable[..., Any]) -> Any:
        """The forward pass, whose outputs are let go of once the loss is known."""
        workload = self.step.workload
        with (
            torch.set_grad_enabled(workload.training),
            autocast(self.step.device, workload.autocast),
        ):
            output = model(*self._args, **self._kwargs)
            if workload.loss is None:
                return _default_loss(output) if workload.training else output
            self._in_loss = True
            with _InLoss(self.of, output):
                return workload.loss(output, *self._labels)


class _InCopy(TorchFunctionMode):  # type: ignore[misc]
    """Makes `deepcopy` give a tensor's stand-in."""

    def __init__(self, stand_in: Callable[[Any], Any]) -> None:
        super().__init__()
        self._stand_in = stand_in

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call is torch.Tensor.__deepcopy__:
            return self._stand_in(args[0])
        return call(*args, **kwargs or {})


class _InLoss(TorchFunctionMode):  # type: ignore[misc]
    """Replaces the tensors that a loss brings with it, such as the labels in its closure."""

    def __init__(self, stand_in: Callable[[Any], Any], output: Any) -> None:
        super().__init__()
        self._stand_in, self._own = stand_in, WeakIdKeyDictionary()
        self._adopt(output)

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = pytree.tree_map_only(torch.Tensor, self._replaced, (args, kwargs or {}))
        return self._adopt(call(*args, **kwargs))

    def _adopt(self, results: Any) -> Any:
        self._own.update((each, None) for each in tensors_within(results))
        return results

    def _replaced(self, tensor: Any) -> Any:
        is_own = isinstance(tensor, FakeTensor) or tensor in self._own or tensor.grad_fn is not None
        return tensor if is_own else self._stand_in(tensor)


def checked_loss(loss: Any) -> Any:
    if loss is not None and not (isinstance(loss, torch.Tensor) and loss.numel() == 1):
        given = f"shape {tuple(loss.shape)}" if torch.is_tensor(loss) else type(loss).__name__
        raise ModelError(f"The loss must be a tensor of one number, not of {given}.")
    if loss is None or not loss.requires_grad:
        raise ModelError(
            "The loss depends on nothing that has a gradient. Unfreeze a weight or, for inference, "
            "give training=False."
        )
    return loss


@contextmanager
def randomness_restored(device: str) -> Iterator[None]:
    """A model may also draw from Python and NumPy, even on fake tensors."""
    in_use = device == "cuda" and torch.cuda.is_initialized()
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([torch.cuda.current_device()] if in_use else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def autocast(device: str, dtype: str | None) -> Iterator[None]:
    """Unlike `torch.autocast`, this works for CUDA where there is no GPU."""
    before = torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)
    torch.set_autocast_enabled(device, dtype is not None)
    torch.set_autocast_dtype(device, dtype_named(dtype) if dtype else before[1])
    torch.autocast_increment_nesting()
    try:
        yield
    finally:
        torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()
        torch.set_autocast_enabled(device, before[0])
        torch.set_autocast_dtype(device, before[1])


def _default_loss(output: Any) -> Any:
    """The output's own `loss`, or else the sum of all that has a gradient."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    terms = [each for each in tensors_within(output if own is None else own) if each.requires_grad]
    sums = [term.sum() if term.ndim else term for term in terms]
    return sum(sums[1:], sums[0]) if sums else None


def _follows_batch(tensor: Any, batch: int) -> bool:
    """Labels may be flattened. A mistake shows as an error at another batch, which fixes it."""
    length = int(tensor.shape[0])
    return length == batch or (length % batch == 0 and not tensor.is_floating_point())


def _ancestors(name: str) -> list[str]:
    return [name[:at] for at, letter in enumerate(name) if letter == "."]


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # a lock, a file or a process group is shared instead
        return value


def real_on(device: Any) -> Maker:
    """Stand-ins with the originals' values, repeated to fill a larger batch, or made-up ones."""

    def make(tensor: Any, shape: list[int], dtype: Any) -> Any:
        made = torch.empty_permuted(shape, tensor.dim_order(), dtype=dtype, device=device)
        if tensor.is_meta and not made.is_floating_point():
            return made.zero_()
        if tensor.is_meta:  # a vector may be a variance, so it stays positive
            spread = math.prod(shape[1:]) ** -0.5
            return made.normal_(0, spread) if len(shape) > 1 else made.uniform_(0.5, 1)
        for axis, length in enumerate(shape):
            if length != tensor.shape[axis]:
                repeated = torch.arange(length, device=tensor.device) % tensor.shape[axis]
                tensor = tensor.index_select(axis, repeated)
        return made.copy_(tensor)

    return make
