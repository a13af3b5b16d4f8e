"""Checkpoints around the segments that `header.py` names, and their second runs."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from typing import Any

import torch
from torch._dynamo.utils import (
    _disable_side_effect_safety_checks_for_current_subtracer as _once_for_its_effects,
)
from torch.autograd.grad_mode import _unsafe_preserve_version_counter as _preserving_versions
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint
from torch.utils.checkpoint import create_selective_checkpoint_contexts as _selective_contexts

from memviz.frameworks.python_state import noted, reachable
from memviz.frameworks.torch.checksums import require_zero
from memviz.frameworks.torch.export.header import (
    COMPARES_RUNS,
    KEPT,
    LARGE_FROZEN_BYTES,
    READ_FROM_OUTSIDE,
    SEGMENTS,
)
from memviz.frameworks.torch.export.segment_weights import Weight, guarded, has_own_bytes, is_weight


def add_checkpoints(model: Any) -> Any:
    """Change the model in place. Its `state_dict` keeps its keys."""
    for paths in SEGMENTS:
        if len(paths) == 1:
            _Forward.of(model.get_submodule(paths[0])).name = paths[0]
            continue
        parent = model.get_submodule(paths[0].rpartition(".")[0])
        if type(parent).forward is not torch.nn.Sequential.forward:
            raise TypeError(f"Only a Sequential can run {', '.join(paths)} as one segment.")
        names = list(parent._modules)
        first, last = (names.index(path.rpartition(".")[2]) for path in (paths[0], paths[-1]))
        _Forward.of(parent).runs[first] = paths[0], last + 1
    return model


class _Forward:
    """In place of a module's own: the module as a segment, or a Sequential that has some."""

    def __init__(self, module: Any, own: Any) -> None:
        self.module, self.own, self.name = module, own, ""
        self.runs: dict[int, tuple[str, int]] = {}
        """By the position of a run's first module, its name and its end."""
        module.forward, module._replicate_for_data_parallel = self, self._replica

    @classmethod
    def of(cls, module: Any) -> "_Forward":
        return module.forward if isinstance(module.forward, cls) else cls(module, module.forward)

    def _replica(self) -> Any:
        kind = type(self.module)
        replica = kind._replicate_for_data_parallel(self.module)
        twin = _Forward(replica, partial(kind.forward, replica))
        twin.name, twin.runs = self.name, self.runs
        return replica

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.name:
            return _checkpointed(self.name, [self.module], [self.own], args, kwargs)
        modules, at, [value] = list(self.module), 0, (*args, *kwargs.values())
        while at < len(modules):
            name, end = self.runs.get(at, ("", at + 1))
            run = modules[at:end]
            value = _checkpointed(name, run, run, (value,), {}) if name else run[0](value)
            at = end
        return value


def _checkpointed(name: str, roots: list[Any], calls: list[Any], args: Any, kwargs: Any) -> Any:
    is_transformed = torch._C._are_functorch_transforms_active() or torch.jit.is_tracing()
    if is_transformed or not torch.is_grad_enabled():
        return in_turn(calls, args, kwargs)
    leaves, nesting = pytree.tree_flatten((args, kwargs))
    if name in READ_FROM_OUTSIDE:
        leaves = [each.clone() if _is_data(each) else each for each in leaves]
    pasts: list[_Past] = []
    first_arguments = [(args, kwargs)]

    def run(*leaves: Any) -> Any:
        if torch.compiler.is_compiling():  # then only its operators run again, and not its code
            return _once_for_its_effects(in_turn, calls, *pytree.tree_unflatten(leaves, nesting))
        if first_arguments:
            pasts.append(_Past(name, roots, leaves))
            with _sampling(pasts[0].samples):
                return in_turn(calls, *first_arguments.pop())
        with pasts[0].again():
            return in_turn(calls, *pytree.tree_unflatten(leaves, nesting))

    policy = {"context_fn": partial(_keeping, KEPT[name])} if name in KEPT else {}
    output = checkpoint(run, *leaves, use_reentrant=False, **policy)
    is_compiled = torch.compiler.is_compiling() and not torch.compiler.is_exporting()
    return guarded(output, name, roots) if is_compiled else output


def policy_contexts(kept: tuple[str, ...]) -> tuple[Any, Any]:
    """What draws random numbers always runs again, or later draws would differ."""
    seen: Counter[tuple[bool, str]] = Counter()
    kinds = {name.partition("#")[0] for name in kept}

    def policy(context: Any, operator: Any, *args: Any, **_: Any) -> Any:
        kind = _kind_of(operator)
        if kind not in kinds:
            return CheckpointPolicy.PREFER_RECOMPUTE
        is_kept = f"{kind}#{seen[context.is_recompute, kind]}" in kept and not draws(operator, args)
        seen[context.is_recompute, kind] += 1
        return CheckpointPolicy.MUST_SAVE if is_kept else CheckpointPolicy.PREFER_RECOMPUTE

    return _selective_contexts(policy)  # type: ignore[no-any-return]


def _keeping(kept: tuple[str, ...]) -> tuple[Any, Any]:
    first, second = policy_contexts(kept)
    first.respect_saved_tensors_hooks = False
    if torch.compiler.is_compiling():
        return first, second
    return _Once(first, kept), _Once(second, kept)


class _Once(TorchDispatchMode):  # type: ignore[misc]
    """Shows a policy's mode one run's operators of the kinds that are kept, and nothing else.

    The mode itself fails where a cast comes from autocast's cache, and in a second backward pass.
    """

    def __init__(self, mode: Any, kept: tuple[str, ...]) -> None:
        super().__init__()
        self.mode, self.runs = mode, 0
        self.kinds = {name.partition("#")[0] for name in kept}

    def __enter__(self) -> Any:
        self.runs += 1
        return super().__enter__()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if self.runs == 1 and _kind_of(operator) in self.kinds:
            return self.mode.__torch_dispatch__(operator, types, args, kwargs)
        return operator(*args, **kwargs or {})


@cache
def _kind_of(operator: Any) -> str:
    name: str = operator.__name__.partition(".")[0].strip("_")
    return "attention" if name.startswith("scaled_dot_product") else name


def draws(operator: Any, args: Any) -> bool:
    """Whether this call uses up random numbers. Attention does only with dropout."""
    if torch.Tag.nondeterministic_seeded not in getattr(operator, "tags", ()):
        return False
    names = [each.name for each in operator._schema.arguments]
    return "dropout_p" not in names or any(args[names.index("dropout_p") :][:1])


def _is_data(value: Any) -> bool:
    if not isinstance(value, torch.Tensor) or isinstance(value, torch.nn.Parameter):
        return False
    return not value.requires_grad if torch.compiler.is_compiling() else value.grad_fn is None


def in_turn(calls: list[Any], args: Any, kwargs: Any) -> Any:
    output = calls[0](*args, **kwargs)
    for call in calls[1:]:
        output = call(output)
    return output


class _Past:
    """All that a segment's first run depends on, beside the tensors that it is given."""

    def __init__(self, name: str, roots: list[Any], arguments: tuple[Any, ...]) -> None:
        objects = (each for each in arguments if not isinstance(each, torch.Tensor))
        things = reachable([*_attributes(roots), *objects])
        own = tensors_of(*roots)
        self.name, self.tensors = name, list(filter(is_copied, own))
        self.things = [each for each in things if not isinstance(each, torch.Tensor | tuple)]
        self.samples: list[Any] = []
        self.put_back = self._now(_without_graph)
        weights = [each for root in roots for each in root.parameters()]
        weights += filter(is_weight, (*own, *arguments))
        uncopied = {id(each): each for each in weights if not is_copied(each)}
        self.weights = [Weight(each) for each in uncopied.values()]

    def _now(self, held: Callable[[Any], Any] = lambda item: item) -> list[Callable[[], object]]:
        storages = dict.fromkeys(each.untyped_storage() for each in self.tensors)
        return [
            noted(self.things, held),
            *(partial(_overwrite, each, each.clone()) for each in storages),
            *(partial(setattr, each, "data", each.data) for each in self.tensors),
            *(partial(setter, getter()) for getter, setter in _SETTINGS),
        ]

    @contextmanager
    def again(self) -> Iterator[None]:
        for weight in self.weights:
            weight.require_same(self.name)
        present, samples = self._now(), list[Any]()
        for step in self.put_back:
            step()
        try:
            with _preserving_versions(tuple(self.tensors)), _sampling(samples):
                yield
        finally:
            for step in present:
                step()
            differs = RuntimeError(
                f"{self.name} gave other values when it ran again, so this step's gradients are "
                "not to be used. It depends on state that is not put back. Take it out of SEGMENTS."
            )
            with torch._C._DisableTorchDispatch():  # a policy costs Python for each operator
                _require_agreement(self.samples, samples, differs)


_SETTINGS = [
    (torch.get_default_dtype, torch.set_default_dtype),
    *(
        (
            getattr(torch._C, f"_get_{kernel}_sdp_enabled"),
            getattr(torch._C, f"_set_sdp_use_{kernel}"),
        )
        for kernel in ("cudnn", "flash", "math", "mem_efficient")
    ),
]
"""Those that PyTorch's own checkpoint does not bring back."""


def _without_graph(item: Any) -> Any:
    """A result that a module keeps from its last call must not tie each call to the one before."""
    has_graph = isinstance(item, torch.Tensor) and item.grad_fn is not None
    return item.detach().requires_grad_() if has_graph else item


def _overwrite(storage: Any, copy: Any) -> None:
    if storage.nbytes() != copy.nbytes():  # observers of quantization grow their buffers
        storage.resize_(copy.nbytes())
    storage.copy_(copy)


def _attributes(roots: Iterable[Any]) -> list[dict[str, Any]]:
    return [vars(each) for root in roots for each in root.modules()]


_SIMPLE = {bool, int, float, str, set, type(None)}


def tensors_of(*roots: Any) -> list[Any]:
    """Those in the attributes of these modules and of their submodules."""
    values = (e for own in _attributes(roots) for e in own.values() if type(e) not in _SIMPLE)
    found = reachable((e for e in values if not isinstance(e, dict) or e), through_objects=False)
    return [each for each in found if isinstance(each, torch.Tensor)]


def is_copied(tensor: Any) -> bool:
    if tensor.requires_grad or tensor.layout is not torch.strided or tensor.is_inference():
        return False
    if hasattr(tensor, "__tensor_flatten__"):  # its bytes are in other tensors
        return False
    return not isinstance(tensor, torch.nn.Parameter) or tensor.nbytes <= LARGE_FROZEN_BYTES


@contextmanager
def _sampling(samples: list[Any]) -> Iterator[None]:
    """Take a few values of each feature map on its way to the checkpoint's own hooks."""
    pack, unpack = torch._C._autograd._top_saved_tensors_default_hooks(False)

    def sampled(tensor: Any) -> Any:
        with torch._C.DisableTorchFunction():  # a second run may not get the subclass again
            if COMPARES_RUNS and tensor.grad_fn is not None and has_own_bytes(tensor):
                places = _places(tensor.shape, tensor.stride(), tensor.storage_offset())
                with torch._C._DisableTorchDispatch():
                    samples.append(tensor.detach().as_strided(*places).clone())
        return pack(tensor)

    with torch.autograd.graph.saved_tensors_hooks(sampled, unpack):
        yield


@lru_cache(1024)
def _places(shape: Any, strides: Any, offset: int) -> tuple[list[int], list[int], int]:
    """A quarter and three quarters along each axis."""
    axes = list(zip(shape, strides, strict=True))
    first = offset + sum(n // 4 * stride for n, stride in axes)
    return [min(n, 2) for n in shape], [n // 2 * stride for n, stride in axes], first


def _require_agreement(first: list[Any], second: list[Any], error: Exception) -> None:
    """Within rounding, since some kernels sum in any order."""
    pairs = list(zip(first, second, strict=False))
    if any(one.shape != other.shape or one.dtype != other.dtype for one, other in pairs):
        raise error
    for device, dtype in {(one.device, one.dtype) for one, _ in pairs if one.numel()}:
        alike = [e for e in pairs if e[0].numel() and (e[0].device, e[0].dtype) == (device, dtype)]
        ones, others = map(list, zip(*alike, strict=True))
        sizes = torch._foreach_norm([*ones, *torch._foreach_sub(ones, others)], math.inf)
        largest, differences = torch.stack(sizes).view(2, -1)
        allowed = max(1e-4, 8 * torch.finfo(dtype).eps) * largest
        require_zero((differences > allowed).sum(), error)
