"""Fake results without the fake mode, for a call like one that it has answered before.

Repeated blocks make the same few hundred calls. The mode's own cache is several times slower.
"""

from contextlib import suppress
from typing import Any, NamedTuple

import torch

from memviz.frameworks.torch import private
from memviz.frameworks.torch.private import FakeTensor
from memviz.frameworks.torch.storages import Layout, is_plain

_VALUES = (int, float, bool, str, type(None), torch.dtype, torch.device)
_OPTIONS = (torch.layout, torch.memory_format)
_SIMPLE = frozenset(_VALUES + _OPTIONS)
_ITS_FIRST = object()
"""Stands for the result of an operator that works in place."""


class _Fresh(NamedTuple):
    layout: Layout
    device: Any


class _View(NamedTuple):
    layout: Layout
    source: int


class _UnknownError(Exception):
    """It cannot be described, so the fake mode must answer."""


class Shortcuts:
    def __init__(self, fake: private.FakeMaker, known: dict[object, Any]) -> None:
        """What is `known` holds no tensor, and so serves every sketch of a step."""
        self._fake, self._known = fake, known

    def call(self, operator: Any, args: Any, kwargs: dict[str, Any], tensors: list[Any]) -> Any:
        """`tensors` are those among the arguments. The operator must change no layout."""
        try:
            call = _described(args), _described(tuple(kwargs.items())) if kwargs else ()
        except _UnknownError:
            return operator(*args, **kwargs)
        key = id(operator), call, torch.is_grad_enabled(), torch.get_default_dtype()
        if (recipe := self._known.get(key)) is not None:
            with private.without_dispatch():
                return self._made(recipe, tensors)
        results = operator(*args, **kwargs)
        with suppress(_UnknownError):
            addresses = [each.untyped_storage()._cdata for each in tensors]
            is_first = bool(tensors) and results is tensors[0]
            self._known[key] = (
                _ITS_FIRST if is_first else _recipe(results, tensors, addresses, set())
            )
        return results

    def _made(self, recipe: Any, tensors: list[Any]) -> Any:
        if type(recipe) is _Fresh:
            (dtype, _, shape, strides, _, _), device = recipe
            blank = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
            return self._fake(blank, device)
        if recipe is _ITS_FIRST:
            return tensors[0]
        if type(recipe) is _View:
            source = tensors[recipe.source]
            blank = recipe.layout.over(source.untyped_storage())
            return self._fake(blank, source.fake_device)
        return recipe and type(recipe)(self._made(each, tensors) for each in recipe)


def _described(value: Any) -> object:
    if (kind := type(value)) is FakeTensor:
        if value.constant is not None or not is_plain(value):
            raise _UnknownError
        return Layout.of(value), value.fake_device
    if kind in _SIMPLE:
        return kind, value
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    raise _UnknownError


def _recipe(result: Any, tensors: list[Any], addresses: list[int], seen: set[int]) -> Any:
    if result is None:
        return None
    if type(result) in (list, tuple):
        return type(result)(_recipe(each, tensors, addresses, seen) for each in result)
    if type(result) is not FakeTensor or any(result is each for each in tensors):
        raise _UnknownError
    _described(result)
    layout, storage = Layout.of(result), result.untyped_storage()
    if layout.is_conj or layout.is_neg or addresses.count(storage._cdata) > 1:
        raise _UnknownError
    if storage._cdata in addresses:
        return _View(layout, addresses.index(storage._cdata))
    if storage._cdata in seen or layout.offset or storage.nbytes() != result.nbytes:
        raise _UnknownError
    seen.add(storage._cdata)
    return _Fresh(layout, result.fake_device)
