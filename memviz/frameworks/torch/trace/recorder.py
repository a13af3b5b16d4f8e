"""Watching a step's operators and storages, and writing them down as a Sketch.

A tensor of the graph is one storage between two writes: a view is none, and an in-place operator
makes a new one. Autograd is given tickets in place of the tensors that it saves, so a storage dies
when the model's own code lets go of it, and what backward reads is seen apart from that.
"""

import weakref
from bisect import bisect_left
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from memviz.core.topology import IN_THE_LOSS, NOBODY, Role
from memviz.frameworks.torch import operators, private
from memviz.frameworks.torch.apply.saved import is_output
from memviz.frameworks.torch.hooks import (
    Hooks,
    QuickMode,
    is_checkpoints,
    present_hooks,
    saving_through,
    watching_python,
)
from memviz.frameworks.torch.model.scope import Scope
from memviz.frameworks.torch.model.undo import TensorsPutBack
from memviz.frameworks.torch.operators import OperatorCall, Traits, overwritten, tensors_in
from memviz.frameworks.torch.private import FakeTensor
from memviz.frameworks.torch.storages import Layout, address_of, dispatches_itself, inner_tensors
from memviz.frameworks.torch.trace.calls import CallLog
from memviz.frameworks.torch.trace.copies import Copies
from memviz.frameworks.torch.trace.doubts import Doubts
from memviz.frameworks.torch.trace.foresight import Foresight
from memviz.frameworks.torch.trace.ledger import Ledger, Operands

Kernels = Mapping[Any, Callable[..., Any]]

_LOSS = "loss"
_IN_PLACE_ON_ZEROS = {
    torch.ops.aten.scatter_add.default: torch.ops.aten.scatter_add_.default,
    torch.ops.aten.scatter.src: torch.ops.aten.scatter_.src,
    torch.ops.aten.index_add.default: torch.ops.aten.index_add_.default,
    torch.ops.aten.index_put.default: torch.ops.aten.index_put_.default,
}
"""The backward passes of `gather` and its kin work in place, except under a dispatch mode."""


@dataclass
class _Cell:
    """A storage, and the tensor of the graph that it holds now."""

    value: int
    copies: weakref.WeakValueDictionary[Any, Any] = field(
        default_factory=weakref.WeakValueDictionary
    )


class _Ticket:
    """A saved tensor. It holds a copy, so that the original can die."""

    def __init__(self, cell: _Cell | None, content: Any, layout: Layout | None = None) -> None:
        self.cell, self.content, self.layout = cell, content, layout
        self.original: weakref.ref[Any] | None = None
        """Of an input, which autograd would hold itself."""
        self.is_unpacked = False
        self.made_after = self.freed_by = private.next_node_number() - 1
        """The numbers of autograd nodes."""


class Recorder(QuickMode):
    def __init__(
        self, root: Any, ledger: Ledger, kernels: Kernels, doubts: Doubts, copies: Copies
    ) -> None:
        """`root` holds its stand-ins. `kernels` replace operators whose fake results are wrong."""
        super().__init__()
        self.scope, self._ledger, self._kernels = Scope(root), ledger, kernels
        self._copies = copies
        self._doubts, self._zeros = doubts, NOBODY
        """The address of what the last operator filled with zeros, if it did."""
        childless = (each for each in self.scope.modules if not [*each.children()])
        self._leaves = {self.scope.paths[id(each)] for each in childless}
        self._cells: dict[int, _Cell] = {}
        self._watches: dict[int, Any] = {}
        self._originals: set[int] = set()
        """The addresses of what the step made, without the tickets' copies."""
        self._saved: list[weakref.ref[_Ticket]] = []
        self._tickets: weakref.WeakSet[_Ticket] = weakref.WeakSet()
        self._node_numbers: list[int] = []
        """For each forward operator, that of the last autograd node made by then."""
        self._owner = self._node = self._last_forward_node = NOBODY
        self._paused = self.in_loss = False
        self.gradients: dict[Any, int] = {}
        """By leaf, the tensor of the graph that the step makes for it."""
        self._stand_ins: set[int] = set()
        self._users_own = TensorsPutBack()
        self._foresight = Foresight(root, ledger, self._value_of)
        self.calls = CallLog(self.scope.paths, ledger, self._value_of, self.alive)

    @contextmanager
    def recording(self, *, with_calls: bool) -> Iterator[None]:
        try:
            with (
                self.scope.following(),
                self.calls.following() if with_calls else nullcontext(),
                saving_through(Hooks(self._pack, self._unpack)),
                watching_python(self._note_exposed, self._note_replaced),
                self,
            ):
                yield
        finally:
            self._watches.clear()
            self._saved.clear()
            self._users_own.put_back()

    def declare(self, name: str, role: Role, tensor: Any) -> int:
        """A stand-in, which is there before the step."""
        self._stand_ins.add(value := self._resident(name, role, tensor))
        return value

    def _resident(self, name: str, role: Role, tensor: Any) -> int:
        if (cell := self._cell_of(tensor)) is None:
            cell = _Cell(self._ledger.resident(name, role, tensor))
            if tensor.layout is torch.strided:
                self._follow(tensor, cell)
        return cell.value

    def end_model(self, output: Any) -> list[int]:
        """Return what the model has handed out."""
        self.in_loss = True
        self._foresight.note_returned(alive := self.alive())
        return sorted(
            set(alive).intersection(map(self._value_of, operators.tensors_held_by(output)))
        )

    def note_gradient(self, leaf: Any, gradient: Any) -> None:
        if self._ledger.is_made(value := self._value_of(gradient)):
            self.gradients[leaf] = value

    def end_forward(self) -> None:
        for value in self.alive():
            self._ledger.pin(value, "gives a tensor that is still in use when backward begins")
        self._ledger.end_forward()
        self._last_forward_node = private.next_node_number() - 1

    def end_backward(self, reached: Container[int]) -> None:
        """What was saved for a result that the loss does not use lasts as long as that result."""
        left = (each for each in self._tickets if not each.is_unpacked)
        values = {each.cell.value for each in left if each.cell and each.made_after not in reached}
        for value in sorted(values):
            self._ledger.hold(value)
            reason = "a result that the loss does not use, and that outlasts the step"
            self._ledger.keep_writer(value, f"is saved for {reason}")
            self.calls.forbid_around(value, f"computes {reason}")

    def alive(self) -> list[int]:
        return sorted(self._cells[address].value for address in self._originals)

    def begin_node(self, number: int) -> None:
        self._node = number
        self._release_from(number + 1, if_unpacked=True)
        if number <= self._last_forward_node:  # a later one belongs to a checkpoint's second run
            self._owner = min(bisect_left(self._node_numbers, number), len(self._node_numbers) - 1)

    def end_node(self, number: int) -> None:
        self._ledger.end_node()
        self._release_from(number)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        traits, kwargs = operators.traits_of(operator), kwargs or {}
        if operator.namespace == "prim":
            return operators.asked(operator, args)
        if self._paused:
            return operator(*args, **kwargs)
        if any(map(dispatches_itself, types)):
            return NotImplemented  # the subclass goes first, and what it runs comes here
        with private.without_torch_function():
            tensors = tensors_in((args, tuple(kwargs.values())))
            for tensor in tensors:
                self._note_unseen_write(tensor)
            if users_own := [
                e for e in tensors if type(e) is not FakeTensor and self._is_users_own(e)
            ]:
                self._protect(users_own, OperatorCall(operator, traits, args, kwargs, None))
            if operator in _IN_PLACE_ON_ZEROS and address_of(args[0]) == self._zeros:
                traits = operators.traits_of(operator := _IN_PLACE_ON_ZEROS[operator])
            results = self._kernels.get(operator, operator)(*args, **kwargs)
            if not traits.is_view:
                self._record(call := OperatorCall(operator, traits, args, kwargs, results), tensors)
                self._doubts.note(call, tensors)
                gives_zeros = traits.kind in ("zeros", "new_zeros") and not self._ledger.in_forward
                self._zeros = address_of(results) if gives_zeros else NOBODY
        return results

    def _is_users_own(self, tensor: Any) -> bool:
        """It has no stand-in, as one in a closure or in an input's attribute."""
        if isinstance(tensor, FakeTensor) or not address_of(tensor):
            return False
        value = self._value_of(tensor)
        return not (value in self._stand_ins or self._ledger.is_made(value))

    def _protect(self, tensors: list[Any], call: OperatorCall) -> None:
        for tensor in tensors:
            self._users_own.note_met(tensor)
        for tensor in filter(self._is_users_own, operators.changed_by(call)):
            self._users_own.note_written(tensor)

    def _record(self, call: OperatorCall, tensors: list[Any]) -> None:
        ledger, traits = self._ledger, call.traits
        key = self.scope.next_key(traits, tensors) if ledger.in_forward else ""
        inputs = [
            self._resident("constant", Role.STATISTIC, tensor)
            for tensor in tensors[traits.reads_shape_only :]
            if address_of(tensor)
        ]
        targets = {
            cell.value: cell
            for cell in map(self._cell_of, overwritten(traits, call.args, call.kwargs))
            if cell is not None
        }
        changed = [cell for value, cell in targets.items() if ledger.is_made(value)]
        fresh = {address_of(each): each for each in tensors_in(call.results)}
        made = [each for at, each in fresh.items() if at and at not in self._cells]
        if ledger.in_forward:
            self._note_effects(call)
        if not changed and not made:
            return

        operands = Operands(inputs, [cell.value for cell in changed], made)
        if not ledger.in_forward:
            outputs = ledger.backward(call, self._owner, operands, self._running_again())
        else:
            pinned = IN_THE_LOSS if self.in_loss else operators.why_pinned(traits)
            if len(changed) < len(targets):
                pinned = pinned or "changes a buffer or a weight"
            outputs = ledger.forward(call, self._name(traits), key, pinned, operands)
            self._foresight.note_operator(call, tensors, outputs)
            self._node_numbers.append(private.next_node_number() - 1)
        for cell, value in zip(changed, outputs, strict=False):
            cell.value = value
        for tensor, value in zip(made, outputs[len(changed) :], strict=True):
            self._follow(tensor, _Cell(value))
            self._originals.add(address_of(tensor))

    def _running_again(self) -> str:
        """The layer, in a checkpoint's second run. Other backward code has gradients off."""
        is_again = torch.is_grad_enabled() or is_checkpoints(present_hooks())
        return self.scope.path or self._ledger.operator(self._owner).name * is_again

    def _note_effects(self, call: OperatorCall) -> None:
        for tensor in operators.changed_by(call):
            if (value := self._value_of(tensor)) != NOBODY and not self._ledger.is_made(value):
                self._foresight.note_written(tensor)
                self.calls.note_written(value)
        if not private.saving_hooks_are_allowed():
            self.calls.forbid("calls torch.func, which refuses a checkpoint's hooks")
        if operators.own_generator(call) is not None:
            self.calls.forbid("draws from a generator of its own")

    def _note_exposed(self, tensor: Any, *_: Any) -> None:
        if self._is_users_own(tensor):
            self._users_own.note_written(tensor)
        self._foresight.distrust(tensor, "can be changed through NumPy or a pointer")

    def _note_replaced(self, tensor: Any, data: Any) -> None:
        """Where autograd has saved the tensor itself, it now holds the new data."""
        if self._paused:
            return
        if self._is_users_own(tensor):
            self._users_own.note_met(tensor)
        if tensor.requires_grad or self._ledger.is_made(self._value_of(tensor)):
            self.calls.forbid("replaces the `.data` of a weight or a feature map")
        for ticket in [each() for each in self._saved]:
            if ticket and ticket.original and ticket.original() is tensor:
                self._foresight.note_replaced(tensor, data)
                new = self._pack(data)
                ticket.cell, ticket.content, ticket.layout = new.cell, new.content, new.layout

    def _value_of(self, tensor: Any) -> int:
        return cell.value if (cell := self._cell_of(tensor)) else NOBODY

    def _name(self, traits: Traits) -> str:
        path = self.scope.path or (_LOSS if self.in_loss else "")
        return path if path and path in self._leaves else f"{path}.{traits.kind}".lstrip(".")

    def _cell_of(self, tensor: Any) -> _Cell | None:
        return self._cells.get(address_of(tensor))

    def _follow(self, tensor: Any, cell: _Cell) -> _Cell:
        address = address_of(tensor)

        def died(_: object) -> None:
            del self._cells[address], self._watches[address]
            if address in self._originals:
                self._originals.remove(address)
                self._ledger.hold(cell.value)

        self._cells[address] = cell
        self._watches[address] = weakref.ref(tensor.untyped_storage(), died)
        return cell

    def _note_unseen_write(self, tensor: Any) -> None:
        is_unseen = self._ledger.in_forward and operators.left_custom_function(tensor)
        if is_unseen and (cell := self._cell_of(tensor)):
            self._ledger.pin(cell.value, "gives a tensor that a custom function may write to")
            self._foresight.note_custom_function(cell.value)

    def _pack(self, tensor: Any) -> _Ticket:
        with self._pause():
            self._note_unseen_write(tensor)
            self._foresight.note_saved(tensor)
            inner = map(self._value_of, inner_tensors(tensor).values())
            self._doubts.saves_a_wrapper |= any(map(self._ledger.is_made, inner))
            if (cell := self._cell_of(tensor)) is None or not self._ledger.is_made(cell.value):
                return _Ticket(None, tensor.detach())
            if (copy := cell.copies.get((cell.value, tensor.dtype))) is None:
                length = tensor.untyped_storage().nbytes() // tensor.element_size()
                copy = cell.copies[cell.value, tensor.dtype] = self._copies.flat(tensor, length)
            ticket = _Ticket(cell, copy, Layout.of(tensor))
            ticket.original = None if is_output(tensor) else weakref.ref(tensor)
        if self.in_loss:
            self._ledger.pin(cell.value, "gives a tensor that the loss saves")
        # A ticket that dies early was saved for a branch that never reaches the loss.
        self._tickets.add(ticket)
        self._saved.append(weakref.ref(ticket, lambda _: self._ledger.hold(cell.value)))
        return ticket

    def _unpack(self, ticket: _Ticket) -> Any:
        if ticket.cell is None or ticket.layout is None:
            return ticket.content
        with self._pause():
            tensor = self._copies.view(ticket.content, ticket.layout)
        if self._ledger.in_forward:
            self._foresight.note_unpacked(ticket.cell.value)
            self.calls.forbid_around(ticket.cell.value, "is differentiated within the step")
        # A checkpoint saves its inputs before its first node, and they last until that has run.
        ticket.freed_by = ticket.made_after + (self._node > ticket.made_after)
        ticket.is_unpacked = True
        self._follow(tensor, ticket.cell)
        self._ledger.unpack(ticket.cell.value)
        return tensor

    def _release_from(self, number: int, *, if_unpacked: bool = False) -> None:
        """Nodes run in falling order of their numbers, and free what they saved.

        The copy that an in-place operator saves of its input is numbered after that operator.
        """
        while self._saved:
            if (ticket := self._saved[-1]()) is not None and ticket.cell is not None:
                if ticket.freed_by < number or (if_unpacked and not ticket.is_unpacked):
                    return
                self._ledger.hold(ticket.cell.value)
            self._saved.pop()

    @contextmanager
    def _pause(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            with private.without_torch_function():
                yield
        finally:
            self._paused = before
