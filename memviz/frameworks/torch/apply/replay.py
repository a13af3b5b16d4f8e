"""One forward pass under a plan: dropped outputs are saved as recipes instead of tensors.

The recorder foresees each refusal here, so that what is kept is counted.
"""

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch

from memviz.core.fingerprint import may_be_absent
from memviz.frameworks.torch import operators, private
from memviz.frameworks.torch.apply import saved
from memviz.frameworks.torch.apply.saved import Cell
from memviz.frameworks.torch.apply.values import Content, Recipe, Spare, TensorArgument
from memviz.frameworks.torch.checksums import span_of
from memviz.frameworks.torch.hooks import (
    Hooks,
    QuickMode,
    never_compiled,
    present_hooks,
    saving_through,
    watching_python,
)
from memviz.frameworks.torch.model import fsdp
from memviz.frameworks.torch.model.scope import Scope
from memviz.frameworks.torch.operators import (
    OperatorCall,
    Traits,
    left_custom_function,
    tensors_in,
    tensors_within,
    updated_statistics,
)
from memviz.frameworks.torch.storages import (
    Layout,
    Trusted,
    address_of,
    dispatches_itself,
    extent,
    is_plain,
    private_copy,
)

_PYTHON_AND_WITNESS = 2
"""The references to a storage that only a recipe holds."""


class _Operands(NamedTuple):
    """The tensors of one call."""

    tensors: list[Any]
    read: list[Any]
    targets: list[Any]
    addresses: dict[int, int]
    """By identity, as they were before the call."""

    def fresh(self, results: Any) -> list[tuple[int, Any]]:
        """The results with storages of their own, each with its position."""
        if type(results) is torch.Tensor and not self.targets:
            address = address_of(results)
            return [(0, results)] if address and address not in self.addresses.values() else []
        known, fresh = {0, *self.addresses.values(), *map(address_of, self.targets)}, []
        for at, result in enumerate(tensors_in(results)):
            if (address := address_of(result)) not in known:
                known.add(address)
                fresh.append((at, result))
        return fresh


class Replay(QuickMode):
    follows_plan = True

    def __init__(self, root: Any, scope: Scope, recomputed: frozenset[str]) -> None:
        super().__init__()
        self.scope, self._root, self._recomputed = scope, root, recomputed
        self._trusted, self._outer_hooks = Trusted(scope.modules), present_hooks()
        self._is_part = bool(scope.path)
        """Its inputs may then be feature maps, which the prediction does not count twice."""
        self._cells: dict[int, Cell] = {}
        self._read: dict[int, weakref.ref[Content]] = {}
        """The kept storages and the weights that recipes read, by address as the cells."""
        self._drops, self._is_aside = saved.Drops(), False
        self._units: list[set[Cell]] = []
        """For each sharded module that is running, the cells that were there before it."""
        self.held_between_units = 0
        """The bytes that the plan drops, but that had to be kept for FSDP."""
        self.escaped = 0
        """How many dropped storages the caller was given, and so could keep."""

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with (
                self.scope.following(),
                fsdp.around_hooks(self._root, self._enter_unit, self._leave_unit),
                saving_through(Hooks(self._pack, saved.unpack)),
                watching_python(self._note_exposed, self._note_replaced),
                self,
            ):
                yield
            self._seal()
        finally:
            self._cells.clear()

    @never_compiled
    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._is_aside:
            return operator(*args, **kwargs)
        if types and any(map(dispatches_itself, types)):
            return NotImplemented  # the subclass goes first, and what it runs comes here
        with private.without_torch_function():
            if not (traits := operators.traits_of(operator)).is_view:
                return self._run(OperatorCall(operator, traits, args, kwargs, None))
            if args and isinstance(args[0], torch.Tensor) and left_custom_function(args[0]):
                self._keep_if_unseen(args[0], address_of(args[0]), is_read=False)
            return operator._op(*args, **kwargs)

    def _note_exposed(self, tensor: Any, *_: Any) -> None:
        """Its bytes go to NumPy or a pointer, as the trace may not have seen."""
        address = address_of(tensor)
        if self._is_aside or self not in private.current_modes():
            return  # inside an operator, which declares what it writes
        if address in self._cells:
            self._aside(partial(self._before_write, tensor, None))
            self._cells[address].is_exposed = True

    def _note_replaced(self, tensor: Any, _: Any) -> None:
        if not self._is_aside and (cell := self._cells.get(address_of(tensor))) and cell.is_saved:
            self._drops.hold(tensor)

    def _enter_unit(self, unit: Any, hook: partial[Any]) -> Any:
        """FSDP frees a unit's weights outside its turn, so no recipe reaches in or out of one."""
        self._keep_for_fsdp(
            self._cells.get(address_of(each)) for each in tensors_within(hook.args[1:])
        )
        arguments = self._aside(hook)
        self._trusted.add(unit.modules())
        self._units.append(set(self._cells.values()))
        return arguments

    def _leave_unit(self, unit: Any, hook: partial[Any]) -> Any:
        earlier = self._units.pop() if self._units else set()
        if unit is not self._root:
            self._keep_for_fsdp([each for each in self._cells.values() if each not in earlier])
        return self._aside(hook)

    def _keep_for_fsdp(self, cells: Iterable[Cell | None]) -> None:
        for cell in cells:
            if cell and cell.value and (storage := cell.storage()) is not None:
                self.held_between_units += storage.nbytes()
                self._keep(cell)

    def _aside(self, work: Callable[[], Any]) -> Any:
        self._is_aside = True
        try:
            return work()
        finally:
            self._is_aside = False

    def _run(self, call: OperatorCall) -> Any:
        operator, traits, args, kwargs, _ = call
        tensors = tensors_in((args, tuple(kwargs.values())) if kwargs else args)
        key = self.scope.next_key(traits, tensors)
        targets = operators.overwritten(traits, args, kwargs) if traits.written else []
        read = operators.read_by(call, tensors)
        addresses = {id(each): address_of(each) for each in tensors}
        for tensor in read:
            if (address := addresses[id(tensor)]) in self._cells:
                is_read = not (targets and operators.only_fills(traits, tensor, targets))
                self._keep_if_unseen(tensor, address, is_read=is_read)
        for at in updated_statistics(traits, args) if traits.is_batch_norm else ():
            self._before_write(args[at], None)

        operands = _Operands(tensors, read, targets, addresses)
        if key in self._recomputed and self._may_replay(traits, operands):
            return self._run_planned(call, key, operands)
        for target in targets:
            self._before_write(target, None)
        results = operator(*args, **kwargs)
        for _, result in operands.fresh(results):
            self._follow(result.untyped_storage(), None)
        return results

    def _may_replay(self, traits: Traits, operands: _Operands) -> bool:
        tensors, _, targets, addresses = operands
        if operators.why_pinned(traits):
            return False
        if not (all(addresses.values()) or all(map(is_plain, tensors))):
            return False
        cells = (self._own(addresses[id(each)]) for each in targets)
        return not targets or all(cell and not cell.is_saved for cell in cells)

    def _run_planned(self, call: OperatorCall, key: str, operands: _Operands) -> Any:
        """What it reads from outside is copied, unless its results are no larger than that."""
        (operator, traits, args, kwargs, _), (tensors, read, targets, addresses) = call, operands
        generator = operators.generator_of(call, tensors) if traits.is_random else None
        randomness = generator and (generator, generator.get_state())
        copied: int = randomness[1].nbytes if randomness else 0
        for each in read:
            if self._is_outside(addresses[id(each)]):
                copied += extent(each) * each.itemsize

        recipe = None
        if targets:
            if copied < _storage_bytes(targets):
                recipe = self._recipe(call, key, randomness, addresses)
            for target in {addresses[id(each)]: each for each in targets}.values():
                self._before_write(target, self._successor(recipe, target) if recipe else None)
        results = operator._op(*args, **kwargs)
        fresh = operands.fresh(results)
        if fresh and not targets and (not copied or copied < _storage_bytes(dict(fresh).values())):
            recipe = self._recipe(call, key, randomness, addresses)
        for at, result in fresh:
            value = None
            if recipe:
                value = Content(recipe=recipe, is_blank=traits.leaves_blank)
                recipe.made[at] = weakref.ref(value), Layout.of(result)
            self._follow(result.untyped_storage(), value)
        return results

    def _recipe(
        self,
        call: OperatorCall,
        key: str,
        randomness: tuple[Any, Any] | None,
        addresses: dict[int, int],
    ) -> Recipe:
        operator, traits, args, kwargs, _ = call
        recipe, known = Recipe(operator._op, key, randomness), dict[int, Any]()
        unread: dict[int, Any] = {}
        for at in updated_statistics(traits, args):
            unread[at] = Spare(args[at].shape, args[at].dtype, args[at].device)
        for name, each in kwargs.items():
            recipe.kwargs[name] = self._described(each, recipe, known, addresses)
        if traits.reads_shape_only:
            like = args[0]
            unread[0] = torch.empty_strided(
                like.shape, like.stride(), dtype=like.dtype, device="meta"
            )
            recipe.kwargs["device"] = kwargs.get("device") or like.device
        for at, each in enumerate(args):
            described = (
                unread[at] if at in unread else self._described(each, recipe, known, addresses)
            )
            recipe.args.append(described)
        return recipe

    def _described(
        self, argument: Any, recipe: Recipe, known: dict[int, Any], addresses: dict[int, int]
    ) -> Any:
        if (identity := id(argument)) in addresses:
            if identity not in known:
                known[identity] = self._source(argument, addresses[identity], recipe)
            return known[identity]
        if isinstance(argument, (list, tuple)):
            return [self._described(each, recipe, known, addresses) for each in argument]
        return argument

    def _source(self, tensor: Any, address: int, recipe: Recipe) -> TensorArgument:
        if self._is_outside(address):
            storage, layout = private_copy(tensor)
            value = self._offered(Content(storage), tensor.dtype)
        else:
            value, layout = self._value_of(tensor, address), Layout.of(tensor)
            if address in self._trusted:
                value.watch(span_of(tensor))
        if value not in recipe.sources:
            recipe.sources.append(value)
        return TensorArgument(recipe.sources.index(value), layout)

    def _successor(self, recipe: Recipe, target: Any) -> Content:
        value, replaced = Content(recipe=recipe), self._value_of(target, address_of(target))
        recipe.overwrites[recipe.sources.index(replaced)] = weakref.ref(value)
        return value

    def _own(self, address: int) -> Cell | None:
        """The cell of a storage that this pass has made, unless other code may write to it."""
        cell = self._cells.get(address)
        return cell if cell and not cell.is_exposed else None

    def _is_outside(self, address: int) -> bool:
        return self._own(address) is None and address not in self._trusted

    def _value_of(self, tensor: Any, address: int) -> Content:
        if (cell := self._cells.get(address)) and cell.value:
            return cell.value
        if (value := _alive(self._read.get(address))) is None:
            value = Content(tensor.untyped_storage(), _witness_of(tensor))
            self._read[address] = weakref.ref(value)
            if cell:
                self._offered(value, tensor.dtype)
        return value

    def _offered(self, value: Content, dtype: Any) -> Content:
        if self._outer_hooks and value.storage.nbytes():
            value.hand_to(self._outer_hooks, dtype)
        return value

    def _follow(self, storage: Any, value: Content | None) -> Cell:
        address, cells, read = storage._cdata, self._cells, self._read

        def died(_: object) -> None:
            cells.pop(address, None)
            read.pop(address, None)

        cell = cells[address] = Cell(weakref.ref(storage, died), value)
        return cell

    def _before_write(self, tensor: Any, successor: Content | None) -> None:
        """Recipes go on with the old contents. Without a successor, the new ones are kept."""
        self._trusted.note_written(address := address_of(tensor))
        if (old := _alive(self._read.pop(address, None))) is not None:
            old.detach_from(tensor.untyped_storage())
        if cell := self._cells.get(address):
            if successor:
                cell.value = successor
            elif cell.value:
                self._keep(cell)

    def _keep(self, cell: Cell) -> Cell:
        """The old cell goes to the tensors that were saved from it, and holds the storage."""
        cell.value = Content(storage := cell.storage())
        kept = self._follow(storage, None)
        kept.is_saved = cell.is_saved
        return kept

    def _keep_if_unseen(self, tensor: Any, address: int, *, is_read: bool) -> Cell | None:
        """The tensor's cell. It is kept if something that is no operator may have written to it."""
        if (cell := self._cells.get(address)) is None or cell.value is None:
            return cell
        is_unseen = left_custom_function(tensor)
        return self._keep(cell) if is_unseen or (is_read and cell.value.is_blank) else cell

    def _pack(self, tensor: Any) -> saved.Saved:
        self._is_aside = True
        try:
            with private.without_torch_function():
                self._trusted.note_saved(address := address_of(tensor))
                if cell := self._keep_if_unseen(tensor, address, is_read=True):
                    cell.is_saved = True
                    if cell.value:
                        with private.without_dispatch():
                            return saved.Dropped(tensor, cell, self._drops)
                if self._outer_hooks is None:
                    if cell is None and self._is_part:
                        self._trusted.add_if_feature_map(tensor)
                    return saved.Kept(tensor)
            return saved.HandedOn(tensor, self._outer_hooks)
        finally:
            self._is_aside = False

    def _seal(self) -> None:
        """From now on writes are unseen. The user may change what autograd has not saved."""
        recipes = (each.value.recipe for each in self._cells.values() if each.value)
        self.escaped = sum(not may_be_absent(each.key) for each in recipes if each)
        for address, reference in list(self._read.items()):
            if (value := reference()) is None:
                continue
            if (cell := self._cells.get(address)) and not cell.is_saved:
                storage = cell.storage()
                if value.unpack or private.storage_use_count(address) > _PYTHON_AND_WITNESS:
                    value.detach_from(storage)
            if value.witness is not None:
                value.version = value.witness._version


def _alive(reference: "weakref.ref[Content] | None") -> Content | None:
    return None if reference is None else reference()


def _storage_bytes(tensors: Iterable[Any]) -> int:
    return sum(each.untyped_storage().nbytes() for each in tensors)


def _witness_of(tensor: Any) -> Any:
    """Holding the tensor itself could tie its graph into a cycle that nothing collects."""
    if tensor.is_inference():
        return None
    with private.counting_versions():
        return tensor.detach()
