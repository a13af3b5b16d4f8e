"""The calls of submodules in a traced step, as a checkpoint around each would find them."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from memviz.core.fingerprint import may_be_absent
from memviz.core.topology import NOBODY, ModuleCall
from memviz.frameworks.torch import private
from memviz.frameworks.torch.export.exported import is_copied, tensors_of
from memviz.frameworks.torch.operators import tensors_within
from memviz.frameworks.torch.trace.foresight import GENERATOR_STATE_BYTES
from memviz.frameworks.torch.trace.ledger import Ledger


@dataclass
class _Entry:
    module: Any
    call: ModuleCall
    state: set[int]
    """The tensors that a checkpoint would copy."""
    written: set[int]
    """The tensors from outside the step that it changes."""


class CallLog:
    def __init__(
        self,
        paths: Mapping[int, str],
        ledger: Ledger,
        value_of: Callable[[Any], int],
        alive: Callable[[], list[int]],
    ) -> None:
        self._paths, self._ledger, self._value_of, self._alive = paths, ledger, value_of, alive
        self._entries: list[_Entry] = []
        self._open: list[_Entry] = []
        self._written: set[int] = set()
        self._thread = threading.get_ident()

    @contextmanager
    def following(self) -> Iterator[None]:
        with (
            register_module_forward_pre_hook(self._enter),
            register_module_forward_hook(self._leave, with_kwargs=True) as handle,
        ):
            try:
                yield
            finally:  # PyTorch leaves this behind, and torch.compile would take it for a hook
                private.HOOKS_WITH_KEYWORDS.pop(handle.id, None)

    def note_written(self, value: int) -> None:
        self._written.add(value)
        for entry in self._open:
            entry.written.add(value)

    def forbid(self, reason: str) -> None:
        """For the calls that are under way."""
        for entry in self._open:
            _forbid(entry, reason)

    def forbid_around(self, value: int, reason: str) -> None:
        """For the calls that made this tensor."""
        writer = self._ledger.writer(value)
        for entry in self._entries:
            if entry.call.start <= writer < entry.call.stop:
                _forbid(entry, reason)
        self.forbid(reason)

    def finished(self) -> tuple[ModuleCall, ...]:
        for entry in self._entries if self._written else ():
            operators = map(self._ledger.operator, range(entry.call.start, entry.call.stop))
            touched = entry.written.union(*(each.inputs for each in operators))
            for value in sorted(touched & self._written - entry.state)[:1]:
                name = self._ledger.name_of(value)
                _forbid(entry, f"uses {name}, which the step changes and is not its own buffer")
        return tuple(entry.call for entry in self._entries if entry.call.path)

    def _enter(self, module: Any, _: Any) -> None:
        if not self._is_followed(module):
            return
        caller = type(self._open[-1].module) if self._open else torch.nn.Module
        with private.without_torch_function():
            state = [each for each in tensors_of(module) if is_copied(each)]
            nbytes = sum(each.nbytes() for each in {each.untyped_storage() for each in state})
            values = set(map(self._value_of, state))
        call = ModuleCall(
            self._paths[id(module)],
            start=len(self._ledger),
            stop=len(self._ledger),
            state_bytes=nbytes + GENERATOR_STATE_BYTES * self._ledger.is_on_cpu,
            in_sequence=caller.forward is torch.nn.Sequential.forward,
        )
        self._open.append(_Entry(module, call, values, set()))
        self._entries.append(self._open[-1])

    def _leave(self, module: Any, args: Any, kwargs: Any, output: Any) -> None:
        while self._is_followed(module) and self._open:  # a call that raised is left here too
            if (entry := self._open.pop()).module is module:
                with private.without_torch_function():
                    self._finish(entry, tensors_within((args, kwargs)), output)
                return

    def _is_followed(self, module: Any) -> bool:
        is_here = threading.get_ident() == self._thread
        return is_here and self._ledger.in_forward and id(module) in self._paths

    def _finish(self, entry: _Entry, given: list[Any], output: Any) -> None:
        ledger = self._ledger
        inputs = {self._value_of(each): each for each in given}
        inputs.pop(NOBODY, None)
        data = [value for value, each in inputs.items() if not isinstance(each, torch.nn.Parameter)]
        copied = [value for value in data if inputs[value].grad_fn is None]
        entry.call = replace(
            entry.call,
            stop=len(ledger),
            inputs=tuple(inputs),
            copied_inputs=() if all(map(ledger.is_made, copied)) else tuple(copied),
        )
        left = {value for value in self._alive() if ledger.writer(value) >= entry.call.start}
        left -= {*map(self._value_of, tensors_within(output)), *inputs}
        left = {
            each for each in left if not may_be_absent(ledger.operator(ledger.writer(each)).key)
        }
        if left and left - set(map(self._value_of, tensors_of(entry.module))):
            _forbid(
                entry,
                "leaves tensors in an argument, a cache, a hook or an 8-bit layer (give a "
                "transformers model use_cache=False)",
            )


def _forbid(entry: _Entry, reason: str) -> None:
    entry.call = replace(entry.call, hazard=entry.call.hazard or reason)
