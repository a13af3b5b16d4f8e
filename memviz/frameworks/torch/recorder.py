"""Watching a step's operators and storages, and writing them down as a Sketch.

A tensor of the graph is one storage between two writes: a view is none, and an in-place operator
makes a new one. Autograd is given tickets in place of the tensors that it saves, so a storage dies
when the model's own code lets go of it, and what backward reads is seen apart from that.
"""

import weakref
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from memviz.core.topology import NOBODY, Role
from memviz.frameworks.torch.ledger import Ledger
from memviz.frameworks.torch.operators import (
    Call,
    Traits,
    left_custom_function,
    overwritten,
    tensors_in,
    traits_of,
    why_pinned,
)
from memviz.frameworks.torch.scope import Scope
from memviz.frameworks.torch.values import Layout

Kernels = Mapping[Any, Callable[..., Any]]

_LOSS = "loss"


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
        self.made_after = self.freed_by = torch.autograd._get_sequence_nr() - 1
        """The numbers of autograd nodes."""


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self, root: Any, ledger: Ledger, kernels: Kernels) -> None:
        """`kernels` replace operators whose fake results have the wrong sizes."""
        super().__init__()
        self.scope, self._ledger, self._kernels = Scope(root), ledger, kernels
        self._leaves = {path for path, each in root.named_modules() if not any(each.children())}
        self._cells: dict[int, _Cell] = {}
        self._watches: dict[int, Any] = {}
        self._originals: set[int] = set()
        """The addresses of what the step made, without the tickets' copies."""
        self._saved: list[weakref.ref[_Ticket]] = []
        self._node_numbers: list[int] = []
        """For each forward operator, that of the last autograd node made by then."""
        self._owner = self._node = self._last_forward_node = NOBODY
        self._paused = self.in_loss = False
        self.execution = ""

    @contextmanager
    def recording(self) -> Iterator[None]:
        hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)
        try:
            with self.scope.following(), hooks, self:
                yield
        finally:
            self._watches.clear()
            self._saved.clear()

    def declare(self, name: str, role: Role, tensor: Any) -> int:
        """A tensor that is there before the step."""
        if (cell := self._cell_of(tensor)) is None:
            cell = self._follow(tensor, _Cell(self._ledger.resident(name, role, tensor)))
        return cell.value

    def end_model(self) -> None:
        self.in_loss, self.execution = True, self.scope.execution

    def end_forward(self) -> None:
        for value in self.alive():
            self._ledger.pin(value, "gives a tensor that is still in use when backward begins")
        self._ledger.end_forward()
        self._last_forward_node = torch.autograd._get_sequence_nr() - 1

    def alive(self) -> list[int]:
        return sorted(self._cells[address].value for address in self._originals)

    def begin_node(self, number: int) -> None:
        self._node = number
        self._release_from(number + 1)
        if number <= self._last_forward_node:  # a later one belongs to a checkpoint's second run
            self._owner = min(bisect_left(self._node_numbers, number), len(self._node_numbers) - 1)

    def end_node(self, number: int) -> None:
        self._ledger.end_node()
        self._release_from(number)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        traits, kwargs = traits_of(operator), kwargs or {}
        if self._paused or operator.namespace == "prim":
            return operator(*args, **kwargs)
        tensors = list(tensors_in((args, tuple(kwargs.values()))))
        for tensor in tensors:
            self._note_unseen_write(tensor)
        results = self._kernels.get(operator, operator)(*args, **kwargs)
        if not traits.is_view:
            self._record(Call(operator, traits, args, kwargs, results), tensors)
        return results

    def _record(self, call: Call, tensors: list[Any]) -> None:
        ledger, traits = self._ledger, call.traits
        key = self.scope.next_key(traits, tensors) if ledger.in_forward else ""
        inputs = [
            self.declare("constant", Role.STATISTIC, tensor)
            for tensor in traits.read_among(tensors)
            if _address(tensor)
        ]
        targets = {
            cell.value: cell
            for cell in map(self._cell_of, overwritten(traits, call.args, call.kwargs))
            if cell is not None
        }
        changed = [cell for value, cell in targets.items() if ledger.is_made(value)]
        fresh = {_address(each): each for each in tensors_in(call.results)}
        made = [each for at, each in fresh.items() if at and at not in self._cells]
        if not changed and not made:
            return

        if not ledger.in_forward:
            outputs = ledger.backward(call, self._owner, inputs, _values(changed), made)
        else:
            pinned = "belongs to the loss" if self.in_loss else why_pinned(traits)
            if len(changed) < len(targets):
                pinned = pinned or "changes a buffer or a weight"
            name = self._name(traits)
            outputs = ledger.forward(call, name, key, pinned, inputs, _values(changed), made)
            self._node_numbers.append(torch.autograd._get_sequence_nr() - 1)
        for cell, value in zip(changed, outputs, strict=False):
            cell.value = value
        for tensor, value in zip(made, outputs[len(changed) :], strict=True):
            self._follow(tensor, _Cell(value))
            self._originals.add(_address(tensor))

    def _name(self, traits: Traits) -> str:
        path = self.scope.path or (_LOSS if self.in_loss else "")
        return path if path and path in self._leaves else f"{path}.{traits.kind}".lstrip(".")

    def _cell_of(self, tensor: Any) -> _Cell | None:
        return self._cells.get(_address(tensor))

    def _follow(self, tensor: Any, cell: _Cell) -> _Cell:
        address = _address(tensor)

        def died(_: object) -> None:
            del self._cells[address], self._watches[address]
            if address in self._originals:
                self._originals.remove(address)
                self._ledger.hold(cell.value)

        self._cells[address] = cell
        self._watches[address] = weakref.ref(tensor.untyped_storage(), died)
        return cell

    def _note_unseen_write(self, tensor: Any) -> None:
        cell = self._cell_of(tensor)
        if cell and self._ledger.in_forward and left_custom_function(tensor):
            self._ledger.pin(cell.value, "gives a tensor that a custom function may write to")

    def _pack(self, tensor: Any) -> _Ticket:
        with self._pause():
            self._note_unseen_write(tensor)
            if (cell := self._cell_of(tensor)) is None or not self._ledger.is_made(cell.value):
                return _Ticket(None, tensor.detach())
            if (copy := cell.copies.get((cell.value, tensor.dtype))) is None:
                length = tensor.untyped_storage().nbytes() // tensor.element_size()
                copy = tensor.detach().as_strided((length,), (1,), 0).clone()
                cell.copies[cell.value, tensor.dtype] = copy
        ticket = _Ticket(cell, copy, Layout.of(tensor))
        if self.in_loss:
            self._ledger.pin(cell.value, "gives a tensor that the loss saves")
        # A ticket that dies early was saved for a branch that never reaches the loss.
        self._saved.append(weakref.ref(ticket, lambda _: self._ledger.hold(cell.value)))
        return ticket

    def _unpack(self, ticket: _Ticket) -> Any:
        if ticket.cell is None or ticket.layout is None:
            return ticket.content
        with self._pause():
            _, offset, shape, strides = ticket.layout
            tensor = ticket.content.as_strided(shape, strides, offset)
        # A checkpoint saves its inputs before its first node, and they last until that has run.
        ticket.freed_by = ticket.made_after + (self._node > ticket.made_after)
        self._follow(tensor, ticket.cell)
        self._ledger.unpack(ticket.cell.value)
        return tensor

    def _release_from(self, number: int) -> None:
        """Nodes run in falling order of their numbers, and free what they saved."""
        while self._saved:
            if (ticket := self._saved[-1]()) is not None and ticket.cell is not None:
                if ticket.freed_by < number:
                    return
                self._ledger.hold(ticket.cell.value)
            self._saved.pop()

    @contextmanager
    def _pause(self) -> Iterator[None]:
        before, self._paused = self._paused, True
        try:
            yield
        finally:
            self._paused = before


def _values(cells: list[_Cell]) -> list[int]:
    return [cell.value for cell in cells]


def _address(tensor: Any) -> int:
    """Zero for a tensor without bytes of its own to follow."""
    if tensor.layout is not torch.strided or not (storage := tensor.untyped_storage()).nbytes():
        return 0
    return int(storage._cdata)
