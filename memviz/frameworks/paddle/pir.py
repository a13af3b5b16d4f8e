"""Reading a PIR program. A value without a name goes by its number in `print(program)`."""

import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from typing import Any

from memviz.frameworks.paddle.library import error_text, import_paddle
from memviz.frameworks.paddle.listing import (
    Instruction,
    Listing,
    Slots,
    Variable,
    control_flow,
    dtype_name,
    held_shape,
    not_dense,
)
from memviz.support.errors import ModelError
from memviz.support.scratch import scratch_folder

_SOURCES = {"builtin.parameter": "parameter_name", "pd_op.data": "name", "pd_op.feed": "name"}
_GROUPING = ("builtin.combine", "builtin.split", "builtin.slice")
_NEVER_IN_PLACE = ("add_grad", "subtract_grad", "transpose", "batch_norm")
"""They have in-place twins, which the executor does not use for their first output."""


def serialized(program: Any) -> bytes:
    with scratch_folder() as folder:
        path = folder / "program.json"
        try:
            import_paddle().base.core.serialize_pir_program(program, str(path))
        except (ValueError, RuntimeError, OSError) as error:
            raise ModelError(f"Paddle cannot save the program: {error_text(error)}.") from None
        return path.read_bytes()


def read(program: Any) -> Listing:
    reader = _Reader(program)
    return Listing(reader.calls, reader.variables, _forward_count(reader.calls), pir=True)


def runnable(content: bytes, watched: list[str]) -> tuple[Any, list[Any]]:
    """The program, and what to fetch for the shapes of `watched`."""
    paddle = import_paddle()
    program = paddle.static.Program()
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "program.json")).write_bytes(content)
        paddle.base.core.deserialize_pir_program(str(path), program)
    values = _Reader(program).values
    for operator in program.global_block().ops:
        if operator.name() in _SOURCES and operator.result(0).use_empty():
            operator.erase()  # the executor would ask for it
        elif operator.name() == "builtin.parameter":  # even an empty one must be in the scope
            paddle.static.global_scope().var(operator.result(0).name).get_tensor()
    with paddle.static.program_guard(program):
        return program, [paddle.shape(values[name]) for name in watched]


class _Reader:
    def __init__(self, program: Any) -> None:
        self.calls: list[Instruction] = []
        self.variables: dict[str, Variable] = {}
        self.values: dict[str, Any] = {}
        self._library = import_paddle().base.libpaddle.pir
        self._names: dict[str, list[str]] = {}
        """By a value's id: the variables that it stands for. A list of tensors has several."""
        self._seen: Counter[str] = Counter()
        operators = program.global_block().ops
        results = (value for each in operators for value in each.results())
        self._numbers = dict(zip((value.id for value in results), count()))
        paths = {each.attrs()["struct_name"] for each in operators if each.has_attr("struct_name")}
        self._containers = {_parent(path) for path in paths}
        for operator in operators:
            self._add(operator)

    def _add(self, operator: Any) -> None:
        dialect, _, kind = operator.name().partition(".")
        if operator.num_regions():
            raise control_flow(kind)
        if operator.name() in _SOURCES:
            name = operator.attrs()[_SOURCES[operator.name()]]
            self._names[operator.result(0).id] = self._declare(operator.result(0), kind, "", name)
        elif operator.name() in _GROUPING:
            self._regroup(kind, operator)
        elif dialect != "builtin" and kind != "fetch" and not _is_attribute(kind, operator):
            self.calls.append(self._call(kind, operator))

    def _regroup(self, kind: str, operator: Any) -> None:
        names = [name for value in operator.operands_source() for name in self._named(value)]
        if kind == "combine":
            self._names[operator.result(0).id] = names
        elif kind == "slice":
            self._names[operator.result(0).id] = names[operator.attrs()["index"] :][:1]

    def _call(self, kind: str, operator: Any) -> Instruction:
        operands = operator.operands_source()
        inputs = dict(zip(operator.get_input_names(), map(self._named, operands), strict=False))
        needed = {
            name
            for value in operands
            if self._named(value) and not operator.is_no_need_buffer(value)
            for name in self._named(value)
        }
        in_place = self._library.get_op_inplace_info(operator)
        outputs: Slots = {}
        for at, slot in enumerate(operator.get_output_names()):
            value = operator.result(at)
            written_over = self._named(operands[in_place[at]]) if at in in_place else []
            if written_over and all(self.variables[name].persistable for name in written_over):
                outputs[slot] = written_over
            else:
                outputs[slot] = [n for v in _members(value) for n in self._own(v, kind, slot)]
            self._names[value.id] = outputs[slot]

        attributes, family = operator.attrs(), kind.removesuffix("_")
        name = f"{self._scope(attributes.get('struct_name', ''))}{family}_{self._seen[family]}"
        self._seen[family] += 1
        inputs = {slot: names for slot, names in inputs.items() if names}
        return Instruction(
            family,
            name,
            inputs,
            {slot: names for slot, names in outputs.items() if names},
            attributes,
            frozenset(name for names in inputs.values() for name in names) - needed,
            self._overwritable(family, inputs),
        )

    def _scope(self, path: str) -> str:
        """The layers that contain others. Paddle leaves the first of each class unnumbered."""
        layers = (path if path in self._containers else _parent(path)).split("/")
        return "".join(f"{n}/" if re.search(r"_\d+$", n) else f"{n}_0/" for n in layers if n)

    def _overwritable(self, kind: str, inputs: Slots) -> str:
        """The executor swaps in an operator's in-place twin, where it has one, if it safely can."""
        if not inputs or not hasattr(self._library.ops, f"{kind}_") or kind in _NEVER_IN_PLACE:
            return ""
        if kind == "cross_entropy_with_softmax_grad":
            return inputs["softmax"][0]
        gradients = (names[0] for slot, names in inputs.items() if slot.endswith("_grad"))
        return next(gradients, next(iter(inputs.values()))[0])

    def _named(self, value: Any) -> list[str]:
        return self._names.get(value.id, []) if value.initialized() else []

    def _own(self, value: Any, kind: str, slot: str) -> list[str]:
        name = value.name if value.has_name else f"%{self._numbers[value.id]}"
        self._names[value.id] = self._declare(value, kind, slot, name)
        return self._names[value.id]

    def _declare(self, value: Any, kind: str, slot: str, name: str) -> list[str]:
        if not value.is_dense_tensor_type():
            raise not_dense(name, kind)
        if (shape := held_shape(kind, slot, tuple(value.shape))) is None:
            return []
        is_parameter = kind == "parameter"
        persistable = is_parameter or value.persistable
        self.variables[name] = Variable(shape, dtype_name(value.dtype), persistable, is_parameter)
        self.values[name] = value
        return [name]


def _parent(path: str) -> str:
    return re.sub(r"[^/]+/$", "", path)


def _is_attribute(kind: str, operator: Any) -> bool:
    """PIR passes axes, shapes and factors as tiny constant tensors."""
    return kind == "full_int_array" or (kind == "full" and operator.result(0).shape == [1])


def _members(value: Any) -> Iterator[Any]:
    """The tensors of a result. Those of a list are the results of the operator that splits it."""
    if not value.initialized():
        return
    if value.type().as_vec_type() is None:
        yield value
        return
    for user in value.all_used_ops():
        if user.name() == "builtin.split":
            yield from (member for member in user.results() if member.initialized())
            return


def _forward_count(calls: list[Instruction]) -> int:
    """PIR does not mark the backward pass. It begins with the loss's gradient: a tensor of ones."""
    first = next((at for at, call in enumerate(calls) if call.kind.endswith("_grad")), None)
    if first is None:
        return len(calls)
    writers = {name: at for at, call in enumerate(calls[:first]) for name in call.results}
    gradients = (names[0] for slot, names in calls[first].inputs.items() if "grad" in slot)
    name = next(gradients, "")
    while name in writers and calls[writers[name]].kind != "full_like":  # through casts and scales
        call = calls[writers.pop(name)]
        name = call.arguments[0] if call.arguments else ""
    return writers.get(name, first)
