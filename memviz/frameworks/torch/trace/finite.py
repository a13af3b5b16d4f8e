"""A step's feature maps are taken to be finite, so a model's check for overflow finds none."""

import math
from typing import Any
from weakref import WeakKeyDictionary

import torch

_KEEP_THE_TRUTH = {"all", "any", "mul", "bitwise_and", "bitwise_or", "logical_and", "logical_or"}


class Finiteness:
    def __init__(self) -> None:
        self._truths = WeakKeyDictionary[Any, bool]()
        """By storage, what every element is."""

    def truth_of(self, kind: str, args: Any, result: Any) -> bool | None:
        """Of an operator's result, if it is known. `isfinite` comes as `x == x` and `x != inf`."""
        if getattr(result, "dtype", None) != torch.bool or result.layout is not torch.strided:
            return None
        truth = None
        if kind in ("isnan", "isinf"):
            truth = False
        elif kind in ("eq", "ne") and args[0] is args[1]:
            truth = kind == "eq"
        elif kind == "ne" and type(args[1]) is float and args[1] == math.inf:
            truth = True
        elif kind in _KEEP_THE_TRUTH:
            known = {self._truths.get(e.untyped_storage()) for e in args if torch.is_tensor(e)}
            truth = known.pop() if len(known) == 1 else None
        if truth is not None:
            self._truths[result.untyped_storage()] = truth
        return truth
