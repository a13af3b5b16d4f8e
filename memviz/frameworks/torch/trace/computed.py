"""A step for a card that is not here, whose shapes or branches hang on its values.

Fake tensors follow the card's kernels, and the CPU computes their values beside them. A kernel that
only a card has gives random numbers instead.
"""

from contextlib import suppress
from typing import Any

import torch

from memviz.frameworks.torch import private
from memviz.frameworks.torch.model.stand_ins import real_on
from memviz.frameworks.torch.operators import asked, overwritten, tensors_in, traits_of
from memviz.frameworks.torch.private import FakeTensor, pytree
from memviz.frameworks.torch.storages import Layout, is_plain
from memviz.frameworks.torch.trace.constants import NEEDS_VALUES, FakeStep


class ComputedStep(FakeStep):
    def stand_in(self, tensor: Any, shape: list[int], dtype: Any) -> Any:
        return self._placed(real_on("cpu")(tensor, shape, dtype), torch.device(self._device))

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        traits, kwargs = traits_of(operator), kwargs or {}
        if operator.namespace == "prim":
            return asked(operator, args)
        tensors = tensors_in((args, tuple(kwargs.values())))
        on_card = next((each.device for each in tensors if each.is_cuda), None)
        device = torch.device(kwargs.get("device") or on_card or "cpu")
        if (
            traits.kind == "pack_padded_sequence"
        ):  # the lengths go in, and the batch's sizes come out, on the CPU
            data, sizes = self._on_the_cpu(operator, args, kwargs)
            return self._placed(data, device), sizes
        if device.type == "cpu":
            return self._on_the_cpu(operator, args, kwargs)
        try:
            results = operator(*args, **kwargs)
        except (*NEEDS_VALUES, private.HasNoFakeKernel):
            real = self._on_the_cpu(operator, args, kwargs)
            return pytree.tree_map_only(torch.Tensor, lambda e: self._placed(e, device), real)
        if not (traits.is_view or "backward" in traits.kind):
            self._compute(operator, args, kwargs, results)
        return results

    def _compute(self, operator: Any, args: Any, kwargs: dict[str, Any], results: Any) -> None:
        real = []
        with suppress(NotImplementedError, RuntimeError):
            real = tensors_in(self._on_the_cpu(operator, args, kwargs))
        if overwritten(traits_of(operator), args, kwargs):
            return
        with private.without_fake_mode():
            for fake, own in zip(tensors_in(results), real, strict=False):
                if is_plain(fake) and own.shape == fake.shape and not self._is_constant(fake):
                    self._real(fake).copy_(own)

    def _real(self, tensor: Any) -> Any:
        if type(tensor) is not FakeTensor:
            return tensor
        if (storage := tensor.untyped_storage()) not in self._values:
            made = torch.zeros(
                storage.nbytes() // tensor.itemsize, dtype=tensor.dtype, device="cpu"
            )
            self._values[storage] = (
                made.normal_() if made.is_floating_point() else made
            ).untyped_storage()
        return Layout.of(tensor).over(self._values[storage])

    def _on_the_cpu(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        with private.without_fake_mode():
            args, kwargs = pytree.tree_map_only(torch.Tensor, self._real, (args, kwargs))
            kwargs |= {"device": torch.device("cpu")} if "device" in kwargs else {}
            return operator(*args, **kwargs)
