"""One forward pass under a plan: dropped outputs are saved as recipes instead of tensors."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from memviz.frameworks.torch.operators import (
    Traits,
    left_custom_function,
    overwritten,
    tensors_in,
    traits_of,
    updated_statistics,
    why_pinned,
)
from memviz.frameworks.torch.scope import Scope
from memviz.frameworks.torch.values import Layout, Recipe, Source, Value, require_version

_PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class _Cell:
    """A storage that the plan drops. Saved tensors refer to it, and so see its last value."""

    __slots__ = ("value", "watch")

    def __init__(self, value: Value, watch: Any) -> None:
        self.value, self.watch = value, watch


class _Saved:
    """What autograd holds in place of a tensor."""

    __slots__ = ("cell", "layout", "version", "witness")

    def __init__(self, tensor: Any, cell: _Cell | None) -> None:
        self.cell, self.version, self.witness = cell, tensor._version, tensor.detach()
        if cell is not None:
            self.layout = Layout.of(tensor)
            self.witness.data = tensor.new_empty(0)  # keeps the version counter, not the bytes

    def unpack(self) -> Any:
        require_version(self.witness, self.version, "a saved tensor")
        if self.cell is None:
            return self.witness
        # Some kernels look at the gradient mode. No graph is built: no argument asks for one.
        with torch.enable_grad(), torch._C._DisableAutocast():
            return self.layout.over(self.cell.value.materialize())


class Replay(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, root: Any, recomputed: frozenset[str]) -> None:
        super().__init__()
        self.scope = Scope(root)
        self._root, self._recomputed = root, recomputed
        self._dropped: dict[int, _Cell] = {}
        self._kept: weakref.WeakValueDictionary[int, Value] = weakref.WeakValueDictionary()
        """The storages that recipes read, by address as the others."""
        self._written: set[int] = set()

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the whole pass is kept from the compiler, which is cheaper than each call

    @contextmanager
    def running(self) -> Iterator[None]:
        hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, _Saved.unpack)
        try:
            with self.scope.following(), hooks, self:
                yield
            self._seal()
        finally:
            for cell in list(self._dropped.values()):
                cell.watch = None
            self._dropped.clear()

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        traits, kwargs = traits_of(operator), kwargs or {}
        if traits.is_view:
            if args and self._dropped:
                self._keep_if_unseen(args[0], is_read=False)
            return operator(*args, **kwargs)

        tensors = list(tensors_in((args, tuple(kwargs.values())) if kwargs else args))
        key = self.scope.next_key(traits, tensors)
        targets = overwritten(traits, args, kwargs) if traits.written else []
        if self._dropped:
            for tensor in traits.read_among(tensors):
                self._keep_if_unseen(tensor, is_read=not any(tensor is each for each in targets))
        statistics = updated_statistics(traits, args)
        for at in statistics:
            self._before_write(args[at], None)

        replays = key in self._recomputed and not why_pinned(traits)
        if replays and all(map(_address, targets)) and all(map(_is_plain, tensors)):
            recipe = self._recipe(operator, key, traits, args, kwargs, tensors)
            return self._run_dropping(recipe, traits, args, kwargs, tensors, targets)
        for target in targets:
            self._before_write(target, None)
        return operator(*args, **kwargs)

    def _recipe(
        self, operator: Any, key: str, traits: Traits, args: Any, kwargs: Any, tensors: list[Any]
    ) -> Recipe:
        recipe, args = Recipe(operator, key), list(args)
        recipe.kwargs = {name: self._described(each, recipe) for name, each in kwargs.items()}
        device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
        own = {at: torch.ones_like(args[at]) for at in updated_statistics(traits, args)}
        if traits.reads_shape_only:
            like = args[0]
            own[0] = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
            recipe.kwargs["device"] = device
        recipe.args = [
            own[at] if at in own else self._described(each, recipe) for at, each in enumerate(args)
        ]
        if traits.is_random:
            given = (each for each in (*args, *kwargs.values()) if type(each) is torch.Generator)
            generator = next(given, None) or _default_generator(device)
            recipe.randomness = generator, generator.get_state()
        return recipe

    def _described(self, argument: Any, recipe: Recipe) -> Any:
        if isinstance(argument, list | tuple):
            return [self._described(each, recipe) for each in argument]
        if not isinstance(argument, torch.Tensor):
            return argument
        if (value := self._value_of(argument)) not in recipe.sources:
            recipe.sources.append(value)
        return Source(recipe.sources.index(value), Layout.of(argument))

    def _value_of(self, tensor: Any) -> Value:
        storage = tensor.untyped_storage()
        if (cell := self._dropped.get(storage._cdata)) is not None:
            return cell.value
        if (value := self._kept.get(storage._cdata)) is None:
            value = self._kept[storage._cdata] = Value(storage, _witness_of(tensor))
        return value

    def _run_dropping(
        self,
        recipe: Recipe,
        traits: Traits,
        args: Any,
        kwargs: Any,
        tensors: list[Any],
        targets: list[Any],
    ) -> Any:
        replaced = {recipe.sources.index(self._value_of(each)): each for each in targets}
        for at, target in replaced.items():
            recipe.overwrites[at] = weakref.ref(value := _value_from(recipe))
            self._before_write(target, value)
        results = recipe.operator(*args, **kwargs)
        known = {None, *map(_address, tensors)}
        for at, result in enumerate(tensors_in(results)):
            if (address := _address(result)) not in known:
                known.add(address)
                recipe.made[at] = weakref.ref(value := _value_from(recipe))
                value.is_blank = traits.leaves_blank
                self._drop(result.untyped_storage(), value)
        return results

    def _before_write(self, tensor: Any, successor: Value | None) -> None:
        """Recipes go on with the old contents. Without a successor, the new ones are kept."""
        if (address := _address(tensor)) is None:
            return
        self._written.add(address)
        if (old := self._kept.pop(address, None)) is not None:
            old.detach_from_user()
        if successor is None:
            self._keep(tensor)
        elif (cell := self._dropped.get(address)) is not None:
            cell.value = successor
        else:
            self._drop(tensor.untyped_storage(), successor)

    def _drop(self, storage: Any, value: Value) -> None:
        address, dropped = storage._cdata, self._dropped
        dropped[address] = _Cell(value, weakref.ref(storage, lambda _: dropped.pop(address, None)))

    def _keep(self, tensor: Any) -> None:
        if (cell := self._dropped.pop(tensor.untyped_storage()._cdata, None)) is not None:
            cell.value, cell.watch = Value(tensor.untyped_storage()), None

    def _keep_if_unseen(self, tensor: Any, *, is_read: bool) -> _Cell | None:
        """The tensor's cell, unless something that is no operator may have written to it."""
        if (cell := self._dropped.get(_address(tensor) or 0)) is None:
            return None
        if (is_read and cell.value.is_blank) or left_custom_function(tensor):
            self._keep(tensor)
            return None
        return cell

    def _pack(self, tensor: Any) -> _Saved:
        if not _is_plain(tensor):
            return _Saved(tensor, None)
        with torch._C._DisableTorchDispatch():
            return _Saved(tensor, self._keep_if_unseen(tensor, is_read=True))

    def _seal(self) -> None:
        """From now on writes are unseen, so each input of a recipe must stay as it is."""
        if rewritten := self._written.intersection(self._kept):
            # A buffer that this pass changed will be changed by the next, perhaps before backward.
            state = chain(self._root.buffers(), self._root.parameters())
            for address in rewritten.intersection(map(_address, state)):
                self._kept.pop(address).detach_from_user()
        for value in list(self._kept.values()):
            if value.witness is not None:
                value.version = value.witness._version


def _value_from(recipe: Recipe) -> Value:
    value = Value()
    value.recipe = recipe
    return value


def _is_plain(tensor: Any) -> bool:
    """Whether a storage and a layout are all there is to it."""
    return (
        type(tensor) in _PLAIN_TYPES
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


def _address(tensor: Any) -> int | None:
    if type(tensor) not in _PLAIN_TYPES or tensor.layout is not torch.strided:
        return None
    storage = tensor.untyped_storage()
    return int(storage._cdata) if storage.nbytes() else None


def _witness_of(tensor: Any) -> Any:
    """Holding the tensor itself could tie its graph into a cycle that nothing collects."""
    if tensor.is_inference():
        return None
    with torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.ADInplaceOrView, False):
        return tensor.detach()


def _default_generator(device: Any) -> Any:
    if device.type == "cpu":
        return torch.default_generator
    backend = torch.get_device_module(device)
    if device.type == "mps":
        return backend._get_default_mps_generator()
    backend.init()
    index = backend.current_device() if device.index is None else device.index
    return backend.default_generators[index]
