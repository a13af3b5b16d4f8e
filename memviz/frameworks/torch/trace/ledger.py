"""The operators and tensors of a step, as the recorder reports them."""

from collections import defaultdict
from typing import Any, NamedTuple

from msgspec.structs import replace

from memviz.core.topology import NOBODY, Operator, Reuse, Role
from memviz.frameworks.sketch import Sketch, Value
from memviz.frameworks.torch.export.exported import draws
from memviz.frameworks.torch.growth.probes import Watch
from memviz.frameworks.torch.kernels.card_scratch import Sketched, may_need_scratch
from memviz.frameworks.torch.kernels.flops import flops_of, is_causal
from memviz.frameworks.torch.kernels.kernel_probe import KernelCall
from memviz.frameworks.torch.kernels.scratch import scratch_of
from memviz.frameworks.torch.model.step import ModuleStep
from memviz.frameworks.torch.operators import OperatorCall
from memviz.frameworks.torch.storages import address_of
from memviz.support.units import ITEM_BYTES


class Operands(NamedTuple):
    read: list[int]
    changed: list[int]
    made: list[Any]


class Ledger:
    def __init__(self, step: ModuleStep, watch: Watch) -> None:
        self._step, self._watch = step, watch
        self._operators: list[Operator] = []
        self._values: list[Value] = []
        self._writers: dict[int, int] = {}
        self._readers: dict[int, list[int]] = defaultdict(list)
        """The forward operators that read each tensor."""
        self._forward_count: int | None = None
        self._unpacked: list[int] = []
        """By the autograd node that is running. It has them from its first operator to its last."""
        self._announced = 0
        """How many of those an operator has held already."""
        self._kernel_calls: dict[int, KernelCall] = {}
        """By position, those on the card whose scratch is still to be found."""

    @property
    def in_forward(self) -> bool:
        return self._forward_count is None

    @property
    def is_on_cpu(self) -> bool:
        return self._step.device == "cpu"

    def __len__(self) -> int:
        return len(self._operators)

    def writer(self, value: int) -> int:
        return self._writers.get(value, NOBODY)

    def operator(self, position: int) -> Operator:
        return self._operators[position]

    def is_made(self, value: int) -> bool:
        return value in self._writers

    def resident(self, name: str, role: Role, tensor: Any) -> int:
        return self._add(self._value(name, role, tensor))

    def forward(
        self, call: OperatorCall, name: str, key: str, pinned: str, operands: Operands
    ) -> list[int]:
        """Return the new tensors: first those that replace `changed`, then those of `made`."""
        operator = Operator(name, call.traits.kind, (), (), key=key, pinned=pinned)
        operator = replace(
            operator,
            flops=(0, flops_of(call)),
            draws=draws(call.operator, call.args),
            is_causal=is_causal(call),
        )
        for value in operands.read:
            self._readers[value].append(len(self))
        return self._append(operator, call, Role.FEATURE_MAP, operands)

    def backward(self, call: OperatorCall, owner: int, operands: Operands, again: str) -> list[int]:
        """`again` names the layer, if this is part of a checkpoint's second run."""
        name = f"{again} (again)" if again else f"{self._operators[owner].name} backward"
        holds, self._announced = tuple(self._unpacked[self._announced :]), len(self._unpacked)
        operator = Operator(name, call.traits.kind, (), (), gradient_of=owner, holds=holds)
        operator = replace(operator, unpacks=holds) if len(set(holds)) > 1 else operator
        operator = replace(operator, again=True, flops=(0, flops_of(call))) if again else operator
        return self._append(operator, call, Role.GRADIENT, operands)

    def end_forward(self) -> None:
        self._forward_count = len(self._operators)
        self._unpacked.clear()

    def unpack(self, value: int) -> None:
        self._unpacked.append(value)

    def end_node(self) -> None:
        for value in self._unpacked:
            self.hold(value)
        self._unpacked.clear()
        self._announced = 0

    def hold(self, value: int) -> None:
        """The tensor was in memory until now."""
        last = self._operators[-1]
        if value not in (*last.inputs, *last.outputs, *last.holds):
            self._operators[-1] = replace(last, holds=(*last.holds, value))

    def pin(self, value: int, reason: str) -> None:
        at = self.writer(value)
        if at != NOBODY and self.in_forward and not self._operators[at].pinned:
            self._operators[at] = replace(self._operators[at], pinned=reason)

    def keep(self, position: int, reason: str) -> None:
        """Unlike a pin, this lets a plan that names the operator stand."""
        if position != NOBODY and position < (self._forward_count or len(self)):
            operator = self._operators[position]
            if not operator.caveat or operator.companions:
                self._operators[position] = replace(operator, caveat=reason, companions=())

    def keep_writer(self, value: int, reason: str) -> None:
        self.keep(self.writer(value), reason)

    def keep_readers(self, value: int, reason: str) -> None:
        for position in self._readers[value]:
            self.keep(position, reason)

    def tie_readers(self, value: int, reason: str) -> None:
        """They may be recomputed only together with its writer."""
        for position in self._readers[value]:
            if (operator := self._operators[position]).companions or not operator.caveat:
                group = (*(at for each in operator.companions for at in each), self._writers[value])
                self._operators[position] = replace(operator, caveat=reason, companions=(group,))

    def count_copy(self, what: str, length: int, dtype: Any, device: Any) -> None:
        """The last operator would need it to run again."""
        if device.type == self._step.device and length:
            last, name = self._operators[-1], str(dtype).removeprefix("torch.")
            shown = f"{last.name}: copy of {what}"
            copy = self._add(Value(shown, Role.WORKSPACE, (), name, "fixed", (length,)))
            self._operators[-1] = replace(last, copies=(*last.copies, copy))

    def rename(self, value: int, name: str) -> None:
        self._values[value] = self._values[value]._replace(name=name)

    def name_of(self, value: int) -> str:
        return self._values[value].name

    def sketch(self, **parts: Any) -> Sketch:
        """`parts` are the fields that the ledger does not know."""
        self._add_scratch_on_the_card()
        # Holding what it also reads would look like a second reader, and forbid overwriting it.
        operators = [
            replace(each, holds=tuple(dict.fromkeys(t for t in each.holds if t not in each.inputs)))
            for each in self._operators
        ]
        count = len(operators) if self._forward_count is None else self._forward_count
        # Autocast's cache dies in an order that differs from run to run.
        operators[:count] = [replace(op, holds=tuple(sorted(op.holds))) for op in operators[:count]]
        return Sketch(operators, self._values, count, **parts)

    def _append(
        self, operator: Operator, call: OperatorCall, role: Role, operands: Operands
    ) -> list[int]:
        self._watch(len(self), operator.kind)
        inputs, changed, made = list(dict.fromkeys(operands.read)), operands.changed, operands.made
        values = [self._values[value]._replace(role=role) for value in changed]
        values += [self._value("", role, tensor) for tensor in made]
        outputs = []
        for at, value in enumerate(values):
            outputs.append(
                self._add(value._replace(name=f"{operator.name}:{at}".removesuffix(":0")))
            )
            self._writers[outputs[-1]] = len(self._operators)
        self._operators.append(
            replace(
                operator,
                inputs=tuple(inputs),
                outputs=tuple(outputs),
                reuses=tuple(Reuse(inputs.index(value), at) for at, value in enumerate(changed)),
                scratch=self._scratch(operator.name, call),
            )
        )
        return outputs

    def _scratch(self, name: str, call: OperatorCall) -> tuple[int, ...]:
        if not self.is_on_cpu and may_need_scratch(call):
            self._kernel_calls[len(self)] = KernelCall.of(call.operator, call.args, call.kwargs)
        elif phases := scratch_of(call):
            return self._new_scratch(name, tuple(n // ITEM_BYTES[self._step.dtype] for n in phases))
        return ()

    def _add_scratch_on_the_card(self) -> None:
        sketched = [
            Sketched(operator := self._operators[at], self._values[operator.outputs[0]].shape, call)
            for at, call in self._kernel_calls.items()
        ]
        found = self._step.scratch.phases(sketched, self._step.dtype) if sketched else []
        for at, lengths in zip(self._kernel_calls, found, strict=True):
            scratch = self._new_scratch((operator := self._operators[at]).name, lengths)
            self._operators[at] = replace(operator, scratch=scratch)

    def _new_scratch(self, name: str, lengths: tuple[int, ...]) -> tuple[int, ...]:
        dtype = self._step.dtype
        value = Value(f"{name} scratch", Role.WORKSPACE, (), dtype, "fixed", lengths)
        return (self._add(value),)

    def _add(self, value: Value) -> int:
        self._values.append(value)
        return len(self._values) - 1

    def _value(self, name: str, role: Role, tensor: Any) -> Value:
        shape, dtype = tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")
        length = address_of(tensor) and tensor.untyped_storage().nbytes() // tensor.element_size()
        if tensor.device.type != self._step.device or not length:
            shape = ()  # it takes none of this device's memory
        elif length != tensor.numel():
            shape = (length,)
        return Value(name, role, shape, dtype, "fixed")
