"""What the tracer and the replay both need to know of an operator, so that they agree."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.autograd.function import BackwardCFunction

_UNDECLARED_VIEWS = {"_unsafe_view", "unsafe_split", "unsafe_split_with_sizes", "lift_fresh"}
_BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
_RUNNING_STATISTICS = (3, 4)
_IS_TRAINING = 5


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
    is_random: bool
    is_batch_norm: bool
    pinned: str

    def read_among(self, tensors: list[Any]) -> list[Any]:
        return tensors[1:] if self.reads_shape_only else tensors


class Call(NamedTuple):
    """An operator that has just run."""

    operator: Any
    traits: Traits
    args: Any
    kwargs: dict[str, Any]
    results: Any


@cache
def traits_of(operator: Any) -> Traits:
    name = operator.overloadpacket.__name__
    arguments = enumerate(operator._schema.arguments)
    resizes = name.startswith("resize")
    return Traits(
        kind=_kind(name),
        is_view=operator.is_view
        or operator.namespace == "prim"
        or name in _UNDECLARED_VIEWS
        or (torch.Tag.inplace_view in operator.tags and not resizes),
        written=tuple((at, each.name) for at, each in arguments if each.is_write),
        reads_shape_only=name.endswith("_like") or name.startswith("new_"),
        leaves_blank="empty" in name,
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
    if namespace != "aten":
        return "is not one of PyTorch's own operators, and may have side effects"
    if name in ("_cudnn_rnn", "miopen_rnn"):
        return "draws on cuDNN's own random state"
    if name.startswith("resize") or "legit" in name or "with_update" in name:
        return "changes a tensor in a way that cannot be repeated"
    return ""


def why_pinned(traits: Traits) -> str:
    """Why the operator that is running now must not run twice, if it must not."""
    if not torch.is_grad_enabled():
        return "runs without gradients or in a custom function, where not every write is seen"
    return traits.pinned


def tensors_in(values: Any) -> Iterator[Any]:
    """Among an operator's arguments or results."""
    if isinstance(values, torch.Tensor):
        yield values
    elif isinstance(values, list | tuple):
        for value in values:
            if isinstance(value, torch.Tensor):
                yield value
            elif isinstance(value, list | tuple):
                yield from tensors_in(value)


def overwritten(traits: Traits, args: Any, kwargs: dict[str, Any]) -> list[Any]:
    found = [args[at] if at < len(args) else kwargs.get(name) for at, name in traits.written]
    return list(tensors_in(found))


def updated_statistics(traits: Traits, args: Any) -> tuple[int, ...]:
    """The positions of running statistics, which BatchNorm changes without declaring it."""
    if traits.is_batch_norm and args[_IS_TRAINING]:
        return tuple(at for at in _RUNNING_STATISTICS if args[at] is not None)
    return ()


def left_custom_function(tensor: Any) -> bool:
    """Such a function may have written to the tensor through a raw pointer."""
    return isinstance(tensor.grad_fn, BackwardCFunction)
