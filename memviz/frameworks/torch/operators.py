"""What the tracer and the replay both need to know of an operator, so that they agree."""

import re
from collections.abc import Mapping
from dataclasses import is_dataclass
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

from memviz.frameworks.torch import quantized
from memviz.frameworks.torch.private import FakeTensor, pytree

_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift_fresh"}
_MAY_COPY = {"to", "contiguous", "reshape", "reshape_as", "flatten", "ravel"}
"""Declared as views. They come whole only from a subclass's dispatch, or in inference mode."""
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_RUNNING_STATISTICS = (3, 4)
_IS_TRAINING = 5
_DEVICE, _SEQUENCES = torch.ops.prim.device.default, (list, tuple)
_FILLS = re.compile("(bernoulli|cauchy|copy|exponential|fill|normal|random|uniform|zero)_?")


class Traits(NamedTuple):
    kind: str
    """The same on every device, and in place or not."""
    is_view: bool
    """It makes and changes no bytes."""
    written: tuple[tuple[int, str], ...]
    """The position and name of each argument that it declares to overwrite."""
    reads_shape_only: bool
    """Of its first argument."""
    leaves_blank: bool
    fills: bool
    """It does not read what it overwrites."""
    is_random: bool
    is_batch_norm: bool
    pinned: str


class OperatorCall(NamedTuple):
    """An operator with its arguments and, once it has run, its results."""

    operator: Any
    traits: Traits
    args: Any
    kwargs: dict[str, Any]
    results: Any


@cache
def traits_of(operator: Any) -> Traits:
    name = operator.overloadpacket.__name__
    arguments = list(enumerate(operator._schema.arguments))
    written = [(at, each.name) for at, each in arguments if each.is_write]
    if not written and operator.namespace != "aten" and name.endswith("_"):
        written = [(at, each.name) for at, each in arguments]  # collectives do not declare theirs
    resizes = name.startswith("resize")
    return Traits(
        kind=_kind(name),
        is_view=(operator.is_view and name not in _MAY_COPY)
        or operator.namespace == "prim"
        or name in _UNDECLARED_VIEWS
        or (torch.Tag.inplace_view in operator.tags and not resizes),
        written=tuple(written),
        reads_shape_only=name.endswith("_like") or name.startswith("new_"),
        leaves_blank="empty" in name,
        fills=bool(_FILLS.fullmatch(name)) or any(each.is_out for _, each in arguments),
        is_random=torch.Tag.nondeterministic_seeded in operator.tags,
        is_batch_norm=name in _BATCH_NORMS,
        pinned=_pinned(operator.namespace, name),
    )


def _kind(name: str) -> str:
    if name.startswith("_scaled_dot_product"):
        name = "attention_backward" if name.endswith("backward") else "attention"
    for prefix in ("native_", "cudnn_", "miopen_", "mkldnn_", "fused_"):
        name = name.strip("_").removeprefix(prefix)
    return name


def _pinned(namespace: str, name: str) -> str:
    if namespace not in ("aten", quantized.LIBRARY):
        return "is not one of PyTorch's own operators, and may have side effects"
    if name in ("_cudnn_rnn", "miopen_rnn"):
        return "draws on cuDNN's own random state"
    if name.startswith("resize") or "legit" in name or "with_update" in name:
        return "changes a tensor in a way that cannot be repeated"
    return ""


def why_pinned(traits: Traits) -> str:
    """Why the operator that is running now must not run twice, if it must not."""
    if not (torch.is_grad_enabled() or quantized.is_in_its_function()):
        return "runs without gradients or in a custom function, where not every write is seen"
    return traits.pinned


def asked(operator: Any, args: Any) -> Any:
    """A tensor's own property. A fake one's device is asked for at nearly every operator."""
    tensor = args[0]
    if operator is _DEVICE and type(tensor) is FakeTensor:
        return tensor.device
    return operator(*args)


def tensors_in(values: Any) -> list[Any]:
    """Among an operator's arguments or results."""
    if isinstance(values, torch.Tensor):
        return [values]
    found = []
    for value in values if isinstance(values, _SEQUENCES) else ():
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, _SEQUENCES):
            found += tensors_in(value)
    return found


def tensors_within(output: Any) -> list[Any]:
    """In containers and dataclasses, however nested."""
    found = []
    for leaf in pytree.tree_leaves(output):
        if isinstance(leaf, torch.Tensor):
            found.append(leaf)
        elif is_dataclass(leaf) or isinstance(leaf, Mapping):
            parts = leaf if isinstance(leaf, Mapping) else getattr(leaf, "__dict__", {})
            found += tensors_within(list(parts.values()))
    return found


def tensors_held_by(output: Any) -> list[Any]:
    """Through objects of any class too, such as a cache of keys and values."""
    pending, seen = [output], {}
    while pending:
        for leaf in pytree.tree_leaves(pending.pop()):
            if id(leaf) not in seen and not (callable(leaf) or isinstance(leaf, ModuleType)):
                seen[id(leaf)] = leaf
                pending += getattr(leaf, "__dict__", {}).values()
                pending += leaf.values() if isinstance(leaf, Mapping) else ()
    return [each for each in seen.values() if isinstance(each, torch.Tensor)]


def overwritten(traits: Traits, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    found = [args[at] if at < len(args) else kwargs.get(name) for at, name in traits.written]
    return tensors_in(found)


def updated_statistics(traits: Traits, args: Any) -> tuple[int, ...]:
    """The positions of running statistics, which BatchNorm changes without declaring it."""
    if traits.is_batch_norm and args[_IS_TRAINING]:
        return tuple(at for at in _RUNNING_STATISTICS if args[at] is not None)
    return ()


def read_by(call: OperatorCall, tensors: list[Any]) -> list[Any]:
    """Of its tensors, each whose contents a second run would need, once."""
    if len(tensors) == 1 and not call.traits.reads_shape_only:
        return tensors
    if not (call.traits.is_batch_norm or call.traits.reads_shape_only):
        return list({id(each): each for each in tensors}.values())
    unread = {id(call.args[at]) for at in updated_statistics(call.traits, call.args)}
    read = {id(each): each for each in tensors[call.traits.reads_shape_only :]}
    return [tensor for identity, tensor in read.items() if identity not in unread]


def only_fills(traits: Traits, tensor: Any, targets: list[Any]) -> bool:
    """Whether the operator writes to that argument without reading it."""
    return traits.fills and any(tensor is each for each in targets)


def own_generator(call: OperatorCall) -> Any:
    """The generator that the call names, if it names one."""
    given = (*call.args, *call.kwargs.values())
    return next((each for each in given if type(each) is torch.Generator), None)


def device_of(call: OperatorCall, tensors: list[Any]) -> Any:
    return call.kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))


def generator_of(call: OperatorCall, tensors: list[Any]) -> Any:
    """The one that it draws from, if it draws."""
    if not call.traits.is_random:
        return None
    if (generator := own_generator(call)) is not None:
        return generator
    if (device := device_of(call, tensors)).type == "cpu":
        return torch.default_generator
    backend = torch.get_device_module(device)
    if device.type == "mps":
        return backend._get_default_mps_generator()
    backend.init()
    index = backend.current_device() if device.index is None else device.index
    return backend.default_generators[index]


def left_custom_function(tensor: Any) -> bool:
    """Such a function may have written to the tensor through a raw pointer."""
    node = tensor.grad_fn
    return isinstance(node, BackwardCFunction) and not quantized.is_its_function(node)


def changed_by(call: OperatorCall) -> list[Any]:
    """What it overwrites, and the statistics that it updates."""
    statistics = (call.args[at] for at in updated_statistics(call.traits, call.args))
    return [*overwritten(call.traits, call.args, call.kwargs), *statistics]
