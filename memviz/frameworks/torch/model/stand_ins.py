"""Running a step on stand-ins for its tensors, so that the user's objects stay as they are."""

import copy
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from memviz.core.growth import Point
from memviz.core.topology import Role
from memviz.frameworks.torch import private
from memviz.frameworks.torch.model import fsdp
from memviz.frameworks.torch.model.inputs import dtype_named
from memviz.frameworks.torch.model.losses import InLoss, default_loss, follows_batch, label_shape
from memviz.frameworks.torch.model.modes import autocast
from memviz.frameworks.torch.model.step import ModuleStep
from memviz.frameworks.torch.model.undo import objects_put_back
from memviz.frameworks.torch.storages import address_of, dispatches_itself, inner_tensors, scales_of

Maker = Callable[[Any, list[int], Any], Any]
"""Makes the stand-in for a tensor, given the shape and dtype that it is to have."""


class StandIns:
    """A stand-in for each tensor that the step meets, and the step run on those."""

    def __init__(self, step: ModuleStep, size: Point, make: Maker) -> None:
        self.step, self._size, self._make = step, size, make
        self.entries: list[tuple[str, Role, Any]] = []
        self.on_entry: Callable[[str, Role, Any], object] = lambda *_: None
        self._known: dict[int, tuple[Any, Any]] = {}
        self._in_loss = False
        self._packed = {address_of(e): e for e in step.weights.values() if e.dtype == torch.int8}
        """An 8-bit layer has a second tensor over its weight's bytes."""
        self._packed.pop(0, None)
        weights = {id(each): name for name, each in step.weights.items()}
        buffers = {id(each): name for name, each in step.module.named_buffers()}
        for tensor in dict.fromkeys(_in_loading_order(step.module)):
            name = weights.get(id(tensor)) or buffers[id(tensor)]
            role = Role.PARAMETER if id(tensor) in weights else Role.STATISTIC
            if role is Role.PARAMETER and step.follows_inside(name):
                self._know(tensor, torch.nn.Parameter(self._rebuilt(name, tensor), False))
            else:
                self._add(name, role, tensor, list(tensor.shape))
                self._add_scales(name, tensor)
        for name, tensor in step.inputs.tensors.items():
            if id(tensor) not in self._known:
                self._add(name, Role.INPUT, tensor, step.inputs.shape_at(name, *size))
        self._args, self._kwargs, self._labels = step.inputs.arguments(self.of)

    def with_role(self, *roles: Role) -> list[Any]:
        return [tensor for _, role, tensor in self.entries if role in roles]

    def of(self, tensor: Any) -> Any:
        """Of a tensor that is met only now: a module's attribute, or one that the loss holds."""
        if id(tensor) not in self._known and address_of(tensor) in self._packed:
            with private.without_modes():
                self._know(tensor, self.of(self._packed[address_of(tensor)]).detach())
        elif id(tensor) not in self._known:
            shape, given = list(tensor.shape), self.step.inputs
            name, role = "constant", Role.STATISTIC
            if isinstance(tensor, torch.nn.Parameter):
                name, role = "loss weight", Role.PARAMETER
            elif self._in_loss and given.batch_axis == 1 and shape[1:2] == [given.batch]:
                name, role = "label", Role.INPUT
                shape[1::-1] = label_shape(shape[1::-1], (given.batch, given.length), self._size)
            elif self._in_loss and shape and follows_batch(tensor, given.batch):
                name, role = "label", Role.INPUT
                shape = label_shape(shape, (given.batch, given.length), self._size)
            self._add(name, role, tensor, shape)
        return self._known[id(tensor)][1]

    def _add(self, name: str, role: Role, tensor: Any, shape: list[int]) -> None:
        dtype = self.step.workload.dtype
        if role is not Role.STATISTIC:  # FSDP leaves buffers as they are
            dtype = self.step.gathered_dtype or dtype
        dtype = dtype_named(dtype) if dtype and tensor.is_floating_point() else tensor.dtype
        with torch.no_grad(), private.without_modes():
            made = self._make(_bare(fsdp.whole(tensor)), shape, dtype)
            learns = tensor.requires_grad and name not in self.step.frozen
            if role is Role.PARAMETER:
                made = private.as_parameter(made, learns)
            made.requires_grad_(learns and (tensor.is_leaf or role is Role.INPUT))
        self._know(tensor, made)
        self.entries.append((name, role, made))
        self.on_entry(name, role, made)

    def _add_scales(self, name: str, weight: Any) -> None:
        """They keep their dtype."""
        if (alias := vars(weight).get("CB")) is not None:  # a pickle may have parted the two
            self._packed[address_of(alias)] = weight
        for key, each in scales_of(weight).items():
            with private.without_modes():
                self._know(each, made := self._make(each, list(each.shape), each.dtype))
            self.entries.append((f"{name}.{key}", Role.STATISTIC, made))

    def _know(self, tensor: Any, made: Any) -> None:
        self._known[id(tensor)] = tensor, made
        self._known[id(made)] = made, made

    def _rebuilt(self, name: str, tensor: Any) -> Any:
        """A wrapper of the same class around stand-ins, so that its own code runs the operators."""
        if parts := inner_tensors(tensor):
            parts = {key: self._rebuilt(f"{name}.{key}", each) for key, each in parts.items()}
            layout = tensor.__tensor_flatten__()[1], tensor.shape, tensor.stride()
            return type(tensor).__tensor_unflatten__(parts, *layout)
        if id(tensor) not in self._known:
            self._know(tensor, made := self._make(tensor, list(tensor.shape), tensor.dtype))
            self.entries.append((name, Role.PARAMETER, made))
        return self.of(tensor)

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
        for module in modules:  # a subclass may copy itself in its own way
            own = (*module.parameters(False), *module.buffers(False))
            memo |= {id(each): self.of(each) for each in own}
        with _InCopy(self.of):
            given = (fsdp.without_fsdp(vars(e)) if fsdp.is_unit(e) else vars(e) for e in modules)
            copies = [{n: _copied(value, memo) for n, value in each.items()} for each in given]
            for weight in (
                e for e in self.step.weights.values() if _is_subclass(e) or e.itemsize < 2
            ):
                vars(self.of(weight)).update({n: _copied(e, memo) for n, e in vars(weight).items()})
        shared = [self._args, self._kwargs, self._labels, self.step.workload.loss]
        shared += {*map(type, modules)}
        shared += (value for each in copies for value in _may_share(each))
        try:
            for module, state in zip(modules, copies, strict=True):
                object.__setattr__(module, "__dict__", state)
                state.pop("_compiled_call_impl", None)
                module.training &= self.step.workload.training
                if isinstance(module, torch.nn.RNNBase):
                    module._init_flat_weights()
            with objects_put_back(shared, replaced=modules):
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
                return default_loss(output) if workload.training else output
            self._in_loss = True
            with InLoss(self.of, output):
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


def _is_subclass(tensor: Any) -> bool:
    """One that leaves its operators to PyTorch."""
    kind = type(tensor)
    return not (kind in (torch.Tensor, torch.nn.Parameter) or dispatches_itself(kind))


def _bare(tensor: Any) -> Any:
    """Without a subclass's methods: `to` on a 4-bit weight moves its scales too, in place."""
    if not _is_subclass(tensor):
        return tensor
    with private.without_torch_function():
        return torch.Tensor.detach(tensor)


def _may_share(state: dict[str, Any]) -> Iterator[Any]:
    """The copied attributes that may lead to originals, as functions and what has a lock do."""
    for name, value in state.items():
        if name not in ("_parameters", "_buffers", "_modules") and not _is_empty(value):
            yield value


def _is_empty(value: Any) -> bool:
    """As most of a module's containers are."""
    return type(value) in (dict, OrderedDict, set) and not value


def _in_loading_order(module: Any) -> Iterator[Any]:
    """As `module.to` moves them, which decides where they lie on a card."""
    for child in module.children():
        yield from _in_loading_order(child)
    yield from (*module.parameters(False), *module.buffers(False))


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    if _is_empty(value):
        return memo.setdefault(id(value), type(value)())
    try:
        return copy.deepcopy(value, memo)
    except Exception:  # a lock, a file or a process group is shared instead
        return value


def real_on(device: Any) -> Maker:
    """Stand-ins with the originals' values, repeated to fill a larger batch, or made-up ones."""

    def make(tensor: Any, shape: list[int], dtype: Any) -> Any:
        if tensor.layout is not torch.strided:
            return tensor.to(device, dtype, copy=True)
        made = torch.empty_permuted(shape, tensor.dim_order(), dtype=dtype, device=device)
        if tensor.is_meta and not made.is_floating_point():
            return made.zero_()
        if tensor.is_meta:  # a vector may be a variance, so it stays positive
            spread = math.prod(shape[1:]) ** -0.5
            return made.normal_(0, spread) if len(shape) > 1 else made.uniform_(0.5, 1)
        for axis, length in enumerate(shape):
            if length != tensor.shape[axis]:
                places, own = torch.arange(length, device=tensor.device), tensor.shape[axis]
                # A row that ends in a run goes on with it, so that an image's tokens come once.
                ends_evenly = own > 1 and tensor.select(axis, -1).equal(tensor.select(axis, -2))
                places = places.clamp(max=own - 1) if axis and ends_evenly else places % own
                tensor = tensor.index_select(axis, places)
        return made.copy_(tensor)

    return make
