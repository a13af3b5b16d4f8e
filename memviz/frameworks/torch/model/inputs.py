"""A workload's example inputs, and where each carries the batch and the length."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from memviz.core.workload import Workload
from memviz.frameworks.input_shapes import with_batch
from memviz.frameworks.torch.model.nesting import Replacing, arrays_within
from memviz.support.errors import ModelError, ShapeError, UsageError, listing, suggestion
from memviz.support.units import parse_shape

LABEL = "label"
GIVE_THE_AXIS = " (batch_axis= says where its inputs have their batch)"
_NO_TOKENS = re.compile("label|target|grid|_sizes|_shapes|features?_.*mask|pixel")
_ONLY_A_TENSOR = re.compile(r"(?i)(?!.*\b(int|tuple|list|sequence|size)\b).*tensor.*")
"""An annotation that leaves no room for a tuple of numbers."""


class Arguments(NamedTuple):
    """Of a call as it was seen."""

    positional: tuple[Any, ...]
    keywords: dict[str, Any]


class ExampleInputs:
    """Arguments by name. Those in `positional` are passed in order, the rest by keyword."""

    def __init__(self, workload: Workload, module: Any, method: str, fixed_batch: str) -> None:
        parameters = inspect.signature(getattr(module, method)).parameters
        given = workload.inputs
        if given is None:
            raise ShapeError(
                f"Give example inputs for {type(module).__name__}: a tuple or a dictionary of "
                "tensors, as in trace(module, (x,))."
            )
        if isinstance(given, Mapping):
            self.values = _by_name(given, workload.input_dtypes or {}, parameters)
            self.has_label = bool(workload.loss and LABEL in given and LABEL not in parameters)
            names = [name for name in given if not (self.has_label and name == LABEL)]
            # A shape named `data` means the first argument, whatever the model calls that.
            unnamed = all(name not in parameters and _is_shape(given[name]) for name in names)
            takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
            self.positional = names if unnamed and not takes_any else []
        else:
            given, keywords = given if isinstance(given, Arguments) else (given, {})
            is_list = type(given) in (tuple, list)
            arguments = list(given) if is_list else [given]
            if is_list and _is_shape(given):
                raise ShapeError(
                    f"{given} is a shape. Give a tensor, or name it: {{'x': {tuple(given)}}}."
                )
            named = [n for n, p in parameters.items() if p.kind <= p.POSITIONAL_OR_KEYWORD]
            named += [f"input{n}" for n in range(len(arguments))]
            self.positional = named[: len(arguments)]
            self.values, self.has_label = dict(zip(self.positional, arguments, strict=True)), False
            self.values |= keywords
        self._require_fit(module, method)
        finder = Replacing(lambda _: None)
        rest = {name: finder.within(value, name) for name, value in self.values.items()}
        self.tensors = finder.met
        first = next(iter(self.values.values()), None)
        is_listed = workload.batch_axis is None and _is_list_of_images(first)
        self._axes = {} if is_listed else _batch_axes(self.tensors, workload.batch_axis, module)
        lengths = (self.tensors[name].shape[at] for name, at in self._axes.items())
        self.batch: int = len(first or ()) if is_listed else next(lengths, 1)
        self.batch_axis = next(iter(self._axes.values()), 0)
        """Of the first input."""
        listed = "it takes a list of images, whose length is its batch" * is_listed
        self.fixed_batch = listed or fixed_batch or self._why_fixed(rest)
        if self.fixed_batch and workload.batch not in (None, self.batch):
            raise ShapeError(f"The batch is {self.batch}: {self.fixed_batch}. Give other inputs.")
        self.length, self._length_axes = _lengths(self.tensors, self._axes, workload.length_axis)
        """It is 0 where there is none."""

    def shape_at(self, name: str, batch: int, length: int) -> list[int]:
        own, axis = self.tensors[name].shape, self._axes.get(name)
        shape = with_batch(own, axis, batch * own[axis] // self.batch if name in self._axes else 0)
        return [length if (name, at) in self._length_axes else n for at, n in enumerate(shape)]

    def arguments(self, stand_in: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any], Any]:
        """Positional and keyword arguments, then what the loss takes beside the output."""
        replacing = Replacing(stand_in)
        values = {name: replacing.within(value, name) for name, value in self.values.items()}
        labels = [values.pop(LABEL)] if self.has_label else []
        return [values.pop(name) for name in self.positional], values, labels

    def _why_fixed(self, rest: dict[str, Any]) -> str:
        """`rest` is what is left of the arguments without the tensors that can be replaced."""
        if not self._axes:
            return "none of its inputs is a tensor that carries one"
        for name, value in rest.items():
            for array in arrays_within(value):
                # A NumPy vector is more likely the samples' numbers than data.
                is_data = torch.is_tensor(array) or array.ndim > 1
                if is_data and self.batch in array.shape[: self.batch_axis + 1]:
                    return (
                        f"part of it is in {name}, where memviz cannot resize it (give that part "
                        "as a tensor, in a dictionary or a dataclass)"
                    )
        return ""

    def _require_fit(self, module: Any, method: str) -> None:
        args, kwargs, _ = self.arguments(lambda tensor: tensor)
        signature = inspect.signature(getattr(module, method))
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise ModelError(
                f"{type(module).__name__}.{method}({listing(signature.parameters)}) does not take "
                f"these inputs: {error}. A dictionary is passed as keywords; to pass it as one "
                "argument, put it in a tuple."
            ) from None


def _is_shape(value: Any) -> bool:
    return isinstance(value, tuple | list) and bool(value) and all(type(n) is int for n in value)


def _is_list_of_images(value: Any) -> bool:
    """As detection models take them: each of one, three or four channels, and no batch axis."""
    shapes: list[Any] = (
        [getattr(each, "shape", ()) for each in value] if type(value) is list else []
    )
    return bool(shapes) and all(len(each) == 3 and each[0] in (1, 3, 4) for each in shapes)


def _by_name(
    given: Mapping[str, Any], dtypes: Mapping[str, Any], parameters: Mapping[str, inspect.Parameter]
) -> dict[str, Any]:
    """Where no input is a tensor, shapes stand for tensors that have no data."""
    if unknown := dtypes.keys() - given.keys():
        raise UsageError(f"There is no input {listing(unknown)} to give a dtype.")
    annotated = {name: str(parameters[name].annotation) for name in given if name in parameters}
    if any(map(torch.is_tensor, arrays_within(dict(given)))):
        for name, kind in annotated.items():
            if _is_shape(given[name]) and _ONLY_A_TENSOR.fullmatch(kind):
                raise ShapeError(f"{name} is a shape among tensors. Give all as one or the other.")
        return dict(given)

    def blank(name: str) -> Any:
        is_whole = name == LABEL or "LongTensor" in annotated.get(name, "")
        dtype = dtypes.get(name, "int64" if is_whole else "float32")
        return torch.empty(parse_shape(given[name], name), dtype=dtype_named(dtype), device="meta")

    return {name: blank(name) if _is_shape(value) else value for name, value in given.items()}


def dtype_named(name: Any) -> Any:
    dtype = getattr(torch, getattr(name, "__name__", str(name)).removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise UsageError(f"PyTorch has no dtype {name!r}.")
    return dtype


def _batch_axes(
    tensors: dict[str, Any], stated: int | Mapping[str, int] | None, module: Any
) -> dict[str, int]:
    """The first input sets the batch. Another carries it if it has that length on the axis.

    One that is named may have several rows for each sample, as an image's patches are.
    Beside sequences that have their length first, labels and padding masks have their batch first.
    """
    by_name = _checked_axes(tensors, stated)
    usual = stated if isinstance(stated, int) else int(not getattr(module, "batch_first", True))
    axes = {name: by_name.get(name, usual) for name in tensors}
    lengths = {n: tensors[n].shape[at] for n, at in axes.items() if tensors[n].ndim > at}
    if isinstance(stated, int) and not lengths:
        raise UsageError(f"No input has an axis {stated} to carry the batch.")
    batch = next(iter(lengths.values()), None)
    found = {
        name: axes[name] % tensors[name].ndim
        for name, length in lengths.items()
        if length == batch or (name in by_name and batch and length % batch == 0)
    }
    others = [name for name in tensors if name not in found and name not in by_name]
    is_length_first = next(iter(found.values()), 0) == 1
    return found | {n: 0 for n in others if is_length_first and tensors[n].shape[:1] == (batch,)}


def _checked_axes(
    tensors: dict[str, Any], stated: int | Mapping[str, int] | None
) -> dict[str, int]:
    by_name = dict(stated) if isinstance(stated, Mapping) else {}
    for name, axis in by_name.items():
        if name not in tensors:
            raise UsageError(f"There is no input {name!r}.{suggestion(name, tensors)}")
        if not -tensors[name].ndim <= axis < tensors[name].ndim:
            raise UsageError(f"Input {name!r} has no axis {axis}.")
    return by_name


def _lengths(
    tensors: dict[str, Any], batch_axes: dict[str, int], stated: int | Mapping[str, int] | None
) -> tuple[int, set[tuple[str, int]]]:
    """The first token input sets the length. Another carries it if it is as long there.

    A mask may have it on several axes.
    """
    by_name = _checked_axes(tensors, stated)
    axes = by_name | {
        name: stated if isinstance(stated, int) else int(batch_axes.get(name) != 1)
        for name in tensors
        if name not in by_name
    }
    axes = {
        name: axis % rank
        for name, axis in axes.items()
        if -(rank := tensors[name].ndim) <= axis < rank and axis % rank != batch_axes.get(name)
    }
    setters = [name for name in axes if stated is not None or _holds_tokens(name, tensors[name])]
    if stated is not None and not setters:
        raise UsageError(f"No input has an axis {stated} to carry the length, beside its batch.")
    length = tensors[setters[0]].shape[axes[setters[0]]] if setters else 0
    return length, {
        (name, at)
        for name, tensor in tensors.items()
        for at, own in enumerate(tensor.shape)
        if own == length and at != batch_axes.get(name) and (at == axes.get(name) or "mask" in name)
    }


def _holds_tokens(name: str, tensor: Any) -> bool:
    is_whole = tensor.dtype in (torch.int64, torch.int32)
    return is_whole and tensor.ndim == 2 and not _NO_TOKENS.search(name)
