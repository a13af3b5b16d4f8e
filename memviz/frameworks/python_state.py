"""Noting the state of Python objects, and putting it back in place, so that aliases hold.

Exported code includes this file, which therefore imports only Python's own library.
"""

import random
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from types import CellType, FunctionType, MethodType
from typing import Any

_CONTAINERS = (dict, OrderedDict, list, set)
_DEEPEST = 6
_LONGEST = 1000
"""A longer container is data, and is not looked into."""
_LIBRARIES = (sys.stdlib_module_names - {"argparse", "types"}) | {"mxnet", "numpy", "torch"}
"""Their objects, such as queues and loggers, are shared with other threads or hold no settings."""


def reachable(roots: Iterable[Any], *, through_objects: bool = True) -> list[Any]:
    """All within these containers and, if asked, within users' objects, methods and closures."""
    return walk(roots, partial(parts_of, through_objects=through_objects), _DEEPEST)


def walk(roots: Iterable[Any], parts: Callable[[Any], Iterable[Any]], depth: int) -> list[Any]:
    found: dict[int, Any] = {}
    level = list(roots)
    for _ in range(depth):
        new = {id(each): each for each in level if id(each) not in found}
        found |= new
        filled = (each for each in new.values() if type(each) not in _CONTAINERS or each)
        level = [part for each in filled for part in parts(each)]
    return list(found.values())


def parts_of(thing: Any, *, through_objects: bool) -> Iterable[Any]:
    if isinstance(thing, dict | list | tuple | deque):
        parts = thing.values() if isinstance(thing, dict) else thing
        return parts if len(parts) <= _LONGEST else ()
    if not through_objects:
        return ()
    if isinstance(thing, MethodType):
        return thing.__self__, thing.__func__
    if isinstance(thing, partial):
        return thing.func, thing.args, thing.keywords
    if isinstance(thing, FunctionType):
        return () if is_from_library(thing) else _captured_by(thing)
    if is_from_library(type(thing)) or isinstance(thing, type):
        return ()
    is_layer_or_array = hasattr(type(thing), "forward") or hasattr(type(thing), "shape")
    return () if is_layer_or_array or not hasattr(thing, "__dict__") else (vars(thing),)


def is_from_library(definition: Any) -> bool:
    return str(definition.__module__).partition(".")[0] in _LIBRARIES


def _captured_by(function: FunctionType) -> Iterator[Any]:
    """The containers into which a hook may collect."""
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    cells = [each.cell_contents for each in function.__closure__ or () if _is_filled(each)]
    return (each for each in (*named, *cells) if isinstance(each, dict | list | deque))


def _is_filled(cell: CellType) -> bool:
    try:
        return cell.cell_contents is not None
    except ValueError:
        return False


def noted(
    things: Iterable[Any], held: Callable[[Any], Any] = lambda item: item
) -> Callable[[], None]:
    """A function that puts these back as they are now, with Python's and NumPy's random states.

    `held` gives what is to stand for each item of a container.
    """
    numpy = sys.modules.get("numpy")  # it has no state unless someone has imported it
    generators = (random, numpy.random) if numpy else (random,)
    empty, steps = list[Any](), []
    for each in (*generators, *things):
        if type(each) in _CONTAINERS and not each:  # as most of a module's are
            empty.append(each)
        elif step := _noted(each, held, numpy):
            steps.append(step)

    def put_back() -> None:
        for each in filter(None, empty):
            each.clear()
        for step in steps:
            step()

    return put_back


def _noted(thing: Any, held: Callable[[Any], Any], numpy: Any) -> Callable[[], object] | None:
    if isinstance(thing, dict):
        return partial(_refill_dict, thing, [(key, held(item)) for key, item in thing.items()])
    if isinstance(thing, list | deque | set):
        return partial(_refill, thing, list(map(held, thing)))
    if thing is random or type(thing) is random.Random:
        return partial(thing.setstate, thing.getstate())
    if numpy and (thing is numpy.random or isinstance(thing, numpy.random.RandomState)):
        return partial(thing.set_state, thing.get_state())
    if numpy and isinstance(thing, numpy.random.Generator):
        return partial(setattr, thing.bit_generator, "state", thing.bit_generator.state)
    return None


def _refill_dict(container: dict[Any, Any], items: list[tuple[Any, Any]]) -> None:
    if len(container) != len(items) or any(container.get(k, items) is not v for k, v in items):
        container.clear()
        for key, value in items:
            container[key] = value


def _refill(container: Any, items: list[Any]) -> None:
    if len(container) != len(items) or any(
        a is not b for a, b in zip(container, items, strict=True)
    ):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)
