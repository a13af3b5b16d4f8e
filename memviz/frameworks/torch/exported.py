"""Checkpointing with PyTorch alone: call `add_checkpoints(model)` once, then train as before.

Each segment runs again during backward, so it must have no side effects. Buffers are seen to, but
a cache is not: give a transformers model `use_cache=False`.
"""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

SEGMENTS: list[list[str]] = []


def add_checkpoints(model: Any) -> Any:
    """Change the model in place. Its `state_dict` keeps its keys."""
    for paths in SEGMENTS:
        parent = model.get_submodule(paths[0].rpartition(".")[0])
        if len(paths) > 1 and not isinstance(parent, torch.nn.Sequential):
            raise TypeError(f"Only a Sequential can run {', '.join(paths)} as one segment.")
        first, *rest = modules = [model.get_submodule(path) for path in paths]
        first.forward = _Segment(modules)
        for module in rest:
            module.forward = _passed_on
    return model


class _Segment:
    def __init__(self, modules: list[Any]) -> None:
        self.modules, self.forwards = modules, [module.forward for module in modules]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return checkpoint(
            self._run, *args, use_reentrant=False, context_fn=self._contexts, **kwargs
        )

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        output = self.forwards[0](*args, **kwargs)
        for forward in self.forwards[1:]:
            output = forward(output)
        return output

    def _contexts(self) -> tuple[Any, Any]:
        return nullcontext(), self._buffers_restored()

    @contextmanager
    def _buffers_restored(self) -> Iterator[None]:
        """Or BatchNorm would count each batch twice."""
        before = [(each, each.clone()) for module in self.modules for each in module.buffers()]
        try:
            yield
        finally:
            for buffer, value in before:
                buffer.data.copy_(value)


def _passed_on(output: Any) -> Any:
    return output
