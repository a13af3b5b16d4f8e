"""Real values for a fake step's constants: positions, and integers or booleans that are all alike.

Models look at positions, counters and masks of all ones to choose their path. On fake tensors some
fail, and transformers silently builds masks that a real step would not.
"""

from contextlib import suppress
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

from memviz.frameworks.torch.operators import overwritten, tensors_in, traits_of

_MOST_ELEMENTS = 1 << 20
NEEDS_VALUES = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)


class FakeStep(TorchDispatchMode):  # type: ignore[misc]
    """Runs above `mode`. An operator on constants alone is real, if its results are constants."""

    def __init__(self, device: str) -> None:
        super().__init__()
        self.mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)
        self._device, self._constant = device, WeakIdKeyDictionary()
        self._real_devices = {"cpu", device} if torch.cuda.is_initialized() else {"cpu"}

    def stand_in(self, tensor: Any, shape: list[int], dtype: Any) -> Any:
        order, device = tensor.dim_order(), self._device if tensor.ndim else "cpu"
        if _is_small_and_discrete(tensor) and not tensor.is_meta and device in self._real_devices:
            values = tensor.flatten()
            if len(values) and (values == values[0]).all():
                return self._adopt(torch.full(shape, values[0].item(), dtype=dtype, device=device))
        with self.mode:
            return torch.empty_permuted(shape, order, dtype=dtype, device=self._device)

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        traits, kwargs = traits_of(operator), kwargs or {}
        tensors = tensors_in((args, tuple(kwargs.values())))
        if traits.is_random or traits.leaves_blank or not all(map(self._is_constant, tensors)):
            targets = overwritten(traits, args, kwargs)
            for target in filter(self._is_constant, targets):
                self._constant.pop(target.untyped_storage())
            results = operator(*args, **kwargs)
            # For a real target the fake mode would return its own stand-in, as if that were new.
            is_in_place = len(targets) == 1 and operator.overloadpacket.__name__.endswith("_")
            return targets[0] if is_in_place and torch.is_tensor(results) else results
        if not (traits.is_view or traits.written):
            with suppress(*NEEDS_VALUES):
                results = operator(*args, **kwargs)
                is_mask = traits.kind == "ones" and results.ndim == 2
                if not all(self._may_be_real(each, is_mask) for each in tensors_in(results)):
                    return results
        with fake_tensor.unset_fake_temporarily():
            return self._adopt(operator(*args, **kwargs))

    def _adopt(self, results: Any) -> Any:
        self._constant.update((each.untyped_storage(), None) for each in tensors_in(results))
        return results

    def _is_constant(self, tensor: Any) -> bool:
        is_real = type(tensor) is torch.Tensor and tensor.layout is torch.strided
        return is_real and tensor.untyped_storage() in self._constant

    def _may_be_real(self, tensor: Any, is_mask: bool) -> bool:
        is_small_mask = is_mask and tensor.numel() <= _MOST_ELEMENTS
        return (
            is_small_mask or _is_small_and_discrete(tensor)
        ) and tensor.device.type in self._real_devices


def _is_small_and_discrete(tensor: Any) -> bool:
    is_discrete = not (tensor.is_floating_point() or tensor.is_complex())
    return is_discrete and tensor.numel() <= _MOST_ELEMENTS
