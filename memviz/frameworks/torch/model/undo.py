"""Taking back what a traced step does to things that have no stand-ins.

Those are inputs that are no tensors, the loss's state, and all that code reaches through closures,
classes and globals.
"""

import gc
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch

from memviz.frameworks.python_state import is_from_library, noted, parts_of, reachable, walk
from memviz.frameworks.torch import private
from memviz.frameworks.torch.storages import address_of
from memviz.support.units import MIB

Step = Callable[[], object]

_DEEPEST = 12
_LARGEST_ARRAY = 16 * MIB
"""A larger one is data. It is made read-only instead of being copied."""
_PLAIN = (bool, int, float, str, type(None))
_ABSENT = object()
_Cache = type(cache(len))


class _Globals(NamedTuple):
    """Those that one function names."""

    namespace: dict[str, Any]
    names: frozenset[str]


@contextmanager
def objects_put_back(roots: Iterable[Any], replaced: Iterable[Any]) -> Iterator[None]:
    """All that can be reached from the roots, apart from the modules whose state is `replaced`."""
    passed = set(map(id, replaced))

    def parts(thing: Any) -> Iterable[Any]:
        return () if id(thing) in passed else filter(_may_be_read, _parts(thing))

    things = walk(filter(_may_be_read, roots), parts, _DEEPEST)
    steps = [noted(things), *(step for each in things for step in _steps(each))]
    try:
        yield
    finally:
        for step in steps:
            step()


def _may_be_read(thing: Any) -> bool:
    """Not a lazy registry or a proxy, which would run code of its own."""
    if issubclass(kind := type(thing), dict):
        return kind.items in (dict.items, OrderedDict.items)
    return kind not in (*weakref.ProxyTypes, *_PLAIN)


def _parts(thing: Any) -> Iterable[Any]:
    if isinstance(thing, _Globals):
        values = [thing.namespace.get(name) for name in thing.names]
        files = (vars(each) for each in values if type(each) is ModuleType)
        return *values, *(_Globals(each, thing.names) for each in files if _is_users(each))
    if isinstance(thing, torch.nn.Module):
        return vars(thing), type(thing)
    if isinstance(thing, staticmethod | classmethod | _Cache):
        return (thing.__wrapped__,)
    if isinstance(thing, property):
        return (thing.fget,)
    if isinstance(thing, CellType):
        return (_content_of(thing),)
    if isinstance(thing, FunctionType):
        return _used_by(thing)
    if _is_closed(kind := thing if isinstance(thing, type) else type(thing)):
        return () if isinstance(thing, type | ModuleType) else parts_of(thing, through_objects=True)
    if isinstance(thing, type):
        return *vars(thing).values(), *thing.__bases__
    slots = (_value_in(slot, thing) for slot in _slots_of(kind))
    items = parts_of(thing, through_objects=False)
    return getattr(thing, "__dict__", None), kind, *slots, *items


def _is_closed(kind: Any) -> bool:
    """Tensors are put back as operators meet them."""
    is_ours = str(kind.__module__).startswith("memviz.")
    return is_from_library(kind) or is_ours or issubclass(kind, torch.Tensor | ModuleType)


def _is_users(namespace: dict[str, Any]) -> bool:
    """Whether these are the globals of a script, a notebook or a file that is not installed."""
    package = str(namespace.get("__name__")).partition(".")[0]
    is_installed = "-packages" in str(namespace.get("__file__"))
    return not (is_installed or package == "memviz" or package in sys.stdlib_module_names)


def _used_by(function: FunctionType) -> Iterable[Any]:
    """A package's globals stay: it may fill them only once, as it imports something."""
    named = _Globals(function.__globals__, _names_in(function.__code__))
    if _is_users(function.__globals__):
        defaults = function.__defaults__, function.__kwdefaults__
        return named, vars(function), *defaults, *(function.__closure__ or ())
    called = [function, *map(named.namespace.get, named.names)]
    cells = (cell for e in called if type(e) is FunctionType for cell in e.__closure__ or ())
    caches = (each for each in (*called, *map(_content_of, cells)) if type(each) is _Cache)
    return vars(function).get("__wrapped__"), *caches


@cache
def _names_in(code: CodeType) -> frozenset[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*map(_names_in, inner))


def _slots_of(kind: Any) -> list[Any]:
    members = (
        each for base in kind.__mro__ if "__slots__" in vars(base) for each in vars(base).values()
    )
    return [each for each in members if isinstance(each, MemberDescriptorType)]


def _value_in(slot: Any, owner: Any) -> Any:
    with suppress(AttributeError, ValueError):
        return slot.__get__(owner)
    return _ABSENT


_CONTENT = vars(CellType)["cell_contents"]
_content_of = partial(_value_in, _CONTENT)


def _steps(thing: Any) -> Iterable[Step]:
    """For what `noted` does not know."""
    if isinstance(thing, _Globals):
        values = {name: thing.namespace.get(name, _ABSENT) for name in thing.names}
        return (partial(_put_globals, thing.namespace, values),)
    if isinstance(thing, torch.Generator):
        return (partial(thing.set_state, thing.get_state()),)
    if isinstance(thing, _Cache):
        return (partial(_clear_of_tensors, thing, thing.cache_info().misses),)
    if isinstance(thing, np.ndarray) and thing.flags.writeable:
        if thing.nbytes <= _LARGEST_ARRAY:
            return (partial(_put_values, thing, np.array(thing)),)
        if thing.base is None:
            thing.setflags(write=False)
            return (partial(thing.setflags, write=True),)
    if isinstance(thing, type):
        return () if _is_closed(thing) else (partial(_put_members, thing, dict(vars(thing))),)
    is_cell = isinstance(thing, CellType)
    slots = [_CONTENT] if is_cell else () if _is_closed(type(thing)) else _slots_of(type(thing))
    return [partial(_put_in, slot, thing, _value_in(slot, thing)) for slot in slots]


def _put_values(array: Any, copy: Any) -> None:
    if array.tobytes() != copy.tobytes():  # it may be a mapped file
        np.copyto(array, copy)


def _put_globals(namespace: dict[str, Any], values: dict[str, Any]) -> None:
    for name, value in values.items():
        if value is _ABSENT:
            namespace.pop(name, None)
        else:
            namespace[name] = value


def _put_members(kind: Any, members: dict[str, Any]) -> None:
    for name in vars(kind).keys() - members.keys():
        delattr(kind, name)
    for name, value in members.items():
        if vars(kind).get(name, _ABSENT) is not value:
            setattr(kind, name, value)


def _put_in(slot: Any, owner: Any, value: Any) -> None:
    if _value_in(slot, owner) is not value:
        slot.__delete__(owner) if value is _ABSENT else slot.__set__(owner, value)


def _clear_of_tensors(function: Any, misses: int) -> None:
    """A real step would be given the fake ones."""
    if function.cache_info().misses != misses:
        held = reachable(gc.get_referents(function), through_objects=False)
        if any(isinstance(each, torch.Tensor) for each in held):
            function.cache_clear()


class TensorsPutBack:
    """The user's own tensors, each noted as the step first meets it."""

    def __init__(self) -> None:
        self._tensors: dict[int, tuple[Any, Any, int, bool, Any]] = {}
        self._storages: dict[int, tuple[Any, Any]] = {}

    def note_met(self, tensor: Any) -> None:
        tensor = tensor if tensor._base is None else tensor._base
        if id(tensor) not in self._tensors and not tensor.is_inference():
            with _unseen():
                gradient = tensor.grad if tensor.is_leaf else None
                state = tensor.data, tensor._version, tensor.requires_grad, gradient
                self._tensors[id(tensor)] = tensor, *state

    def note_written(self, tensor: Any) -> None:
        """Before the write."""
        if (address := address_of(tensor)) and address not in self._storages:
            with _unseen():
                self._storages[address] = (storage := tensor.untyped_storage()), storage.clone()

    def put_back(self) -> None:
        with _unseen():
            for storage, copy in self._storages.values():
                if storage.nbytes() != copy.nbytes():
                    storage.resize_(copy.nbytes())
                storage.copy_(copy)
            for tensor, data, version, requires_grad, gradient in reversed(self._tensors.values()):
                tensor.data = data
                if not requires_grad and tensor.requires_grad:
                    tensor.detach_()
                if tensor.is_leaf:
                    tensor.requires_grad, tensor.grad = requires_grad, gradient
                private.set_versions((tensor,), (version,))


@contextmanager
def _unseen() -> Iterator[None]:
    with private.without_dispatch(), private.without_torch_function():
        yield
