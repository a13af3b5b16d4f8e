"""The copies that a trace holds in place of what autograd saves."""

from collections.abc import Callable
from typing import Any

import torch

from memviz.frameworks.torch import private
from memviz.frameworks.torch.private import FakeTensor
from memviz.frameworks.torch.storages import Layout


class Copies:
    def flat(self, tensor: Any, length: int) -> Any:
        """Of its whole storage, which has so many elements."""
        bare = Layout.of(tensor).flagged(tensor.detach())  # flags undo themselves
        return bare.as_strided((length,), (1,), 0).clone()

    def view(self, flat: Any, layout: Layout) -> Any:
        return layout.flagged(flat.as_strided(layout.shape, layout.strides, layout.offset))


class FakeCopies(Copies):
    """One without values needs no operator. Those would be half of all that a step dispatches."""

    def __init__(self, fake: private.FakeMaker, has_values: Callable[[Any], bool]) -> None:
        self._fake, self._has_values = fake, has_values

    def flat(self, tensor: Any, length: int) -> Any:
        if not self._is_blank(tensor):
            return super().flat(tensor, length)
        with private.without_dispatch():
            return self._fake(torch.empty(length, dtype=tensor.dtype, device="meta"), tensor.device)

    def view(self, flat: Any, layout: Layout) -> Any:
        if not self._is_blank(flat) or layout.is_conj or layout.is_neg:
            return super().view(flat, layout)
        with private.without_dispatch():
            return self._fake(layout.over(flat.untyped_storage()), flat.device)

    def _is_blank(self, tensor: Any) -> bool:
        return (
            type(tensor) is FakeTensor and tensor.constant is None and not self._has_values(tensor)
        )
