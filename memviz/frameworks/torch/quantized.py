"""bitsandbytes' operators, which memviz knows well enough to size and to run again."""

import sys
from collections.abc import Callable
from typing import Any

import torch

LIBRARY = "bitsandbytes"
_ITS_FUNCTIONS = f"{LIBRARY}.autograd"


def is_its_function(node: Any) -> bool:
    """Its custom functions write only through operators, where others may use a pointer."""
    return bool(node._forward_cls.__module__.startswith(_ITS_FUNCTIONS))


def is_in_its_function() -> bool:
    frame: Any = sys._getframe(1) if LIBRARY in sys.modules else None
    while frame and not frame.f_globals.get("__name__", "").startswith(_ITS_FUNCTIONS):
        frame = frame.f_back
    return frame is not None


def kernels() -> dict[Any, Callable[..., Any]]:
    """LLM.int8 sets a few columns of outliers apart. They are taken to be none."""
    if LIBRARY not in sys.modules:
        return {}
    own = torch.ops.bitsandbytes
    return {own.int8_vectorwise_quant.default: _rounded, own.int8_mixed_scaled_mm.default: _product}


def _rounded(rows: Any, threshold: float = 0) -> Any:
    rounded, scales, _ = torch.ops.bitsandbytes.int8_vectorwise_quant(rows)
    return rounded, scales, rows.new_empty(0, dtype=torch.int64) if threshold else None


def _product(rows: Any, _: Any, weight: Any, *__: Any) -> Any:
    return rows.new_empty(*rows.shape[:-1], len(weight)), rows.new_empty(0)
