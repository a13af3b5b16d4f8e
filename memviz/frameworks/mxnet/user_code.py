"""The user's own Python within a Gluon block: what it names, and so what it may do."""

import dis
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from memviz.frameworks.python_state import is_from_library, reachable

_ENTRIES = ("__call__", "forward", "hybrid_forward")


def functions_of(block: Any) -> list[FunctionType]:
    """Those that a call of this block alone may run, as far as they are reached by name."""
    found: dict[FunctionType, None] = {}
    waiting = [getattr(type(block), name, None) for name in _ENTRIES]
    while waiting:
        function = getattr(each := waiting.pop(), "__func__", each)
        if not isinstance(function, FunctionType) or function in found:
            continue
        if not (is_from_library(function) or str(function.__module__).startswith("memviz.")):
            found[function] = None
            names = names_in(function.__code__)
            waiting += [vars(block).get(name, getattr(type(block), name, None)) for name in names]
            waiting += _named_by(function)
    return list(found)


@cache
def names_in(code: CodeType) -> frozenset[str]:
    """Of globals and attributes, also where they are spelled as strings."""
    inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    texts = (each for each in code.co_consts if isinstance(each, str))
    return frozenset(code.co_names).union(texts, *inner)


def advances_an_iterator(block: Any) -> bool:
    """Unlike a list or a counter, an iterator cannot be put back."""
    functions = functions_of(block)
    if not any(names_in(each.__code__) & {"next", "__next__", "send"} for each in functions):
        return False
    named = (value for each in functions for value in _named_by(each))
    return any(isinstance(each, Iterator) for each in reachable([vars(block), *named]))


def noted_variables(functions: Iterable[FunctionType]) -> Callable[[], None]:
    """A function that puts back the global and nonlocal variables that these assign to."""
    variables, cells = [], []
    for function in functions:
        scope, assigned = function.__globals__, _assigned_in(function.__code__)
        variables += [(scope, name, scope[name]) for name in assigned if name in scope]
        cells += [each for name, each in _cells_of(function).items() if name in assigned]

    def put_back() -> None:
        for scope, name, value in variables:
            scope[name] = value
        for cell, value in cells:
            cell.cell_contents = value

    return put_back


@cache
def _assigned_in(code: CodeType) -> frozenset[str]:
    stores = ("STORE_GLOBAL", "STORE_DEREF")
    return frozenset(each.argval for each in dis.get_instructions(code) if each.opname in stores)


def _named_by(function: FunctionType) -> list[Any]:
    named = (function.__globals__.get(name) for name in names_in(function.__code__))
    return [*named, *(value for _, value in _cells_of(function).values())]


def _cells_of(function: FunctionType) -> dict[str, tuple[Any, Any]]:
    """Each nonlocal variable's cell and value."""
    found = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # it has no value yet
            found[name] = cell, cell.cell_contents
    return found
