"""Checkpointing with PyTorch alone: call `add_checkpoints(model)` once, then train as before.

Each segment runs again during backward. It then finds its arguments, its modules' attributes,
buffers, hooks and modes, and the random states, as they were the first time, and what it does to
them is taken back. If its weights have changed, or it gives other values, an error names it.

It works under `torch.compile`, with `fullgraph=True` too, and before or after `fully_shard`.

$prediction
"""

# ruff: noqa: F401, RUF100
import itertools
import math
import random
import sys
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache, partial
from types import CellType, FunctionType, MethodType
from typing import Any

import torch
from torch._dynamo.utils import (
    _disable_side_effect_safety_checks_for_current_subtracer as _once_for_its_effects,
)
from torch.autograd.grad_mode import _unsafe_preserve_version_counter as _preserving_versions
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy, checkpoint
from torch.utils.checkpoint import create_selective_checkpoint_contexts as _selective_contexts

SEGMENTS: list[list[str]] = [
    # Each is a module, or several that follow each other in a Sequential.$segments
]
KEPT: dict[str, tuple[str, ...]] = {
    # By a segment's first module, the results that it keeps: mm#0 is its first product's.$kept
}
READ_FROM_OUTSIDE: list[str] = [
    # Segments given the model's inputs or buffers, which may change before backward.$reading
]
LARGE_FROZEN_BYTES = 1 << 20
"""Larger frozen weights are not copied. Like trainable ones, they are checked for changes."""
COMPARES_RUNS = True
"""Whether a few values of each saved tensor are compared between a segment's two runs."""
