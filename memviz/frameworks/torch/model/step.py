"""What a PyTorch workload comes to: its module, inputs, frozen weights, dtype and device."""

import math
from functools import cached_property
from typing import Any

import torch

from memviz.core.sharding import FSDP, Policy, parse_mixed_precision
from memviz.core.workload import Workload
from memviz.frameworks.torch.kernels.absent_card import card_for
from memviz.frameworks.torch.kernels.card_kernels import kernels_of
from memviz.frameworks.torch.kernels.card_scratch import CardScratch
from memviz.frameworks.torch.model import fsdp
from memviz.frameworks.torch.model.inputs import ExampleInputs, dtype_named
from memviz.frameworks.torch.model.wrappers import module_and_method, unwrapped
from memviz.frameworks.torch.storages import inner_tensors
from memviz.support.cards import Card
from memviz.support.errors import ModelError, ShapeError, UsageError
from memviz.support.patterns import select
from memviz.support.units import device_kind


class ModuleStep:
    def __init__(self, workload: Workload, fixed_batch: str = "") -> None:
        module, self.method = module_and_method(workload.model)
        self.workload, self.module = workload, unwrapped(module)
        self.name = workload.name or fsdp.own_class(self.module).__name__
        if workload.loss is not None and not callable(workload.loss):
            raise ModelError("The loss must be a function that takes the model's output.")
        self.inputs = ExampleInputs(workload, self.module, self.method or "forward", fixed_batch)
        self.batch = workload.batch or self.inputs.batch
        if workload.length and not self.inputs.length:
            raise ShapeError(
                f"{self.name} has no token inputs, and so no length. Give length_axis=, which says "
                "where its inputs have it."
            )
        self.length = workload.length or self.inputs.length
        self.size = self.batch, self.length
        self.fake_results: dict[object, Any] = {}
        self.weights = dict(self.module.named_parameters())
        if any(map(torch.nn.parameter.is_lazy, (*self.weights.values(), *self.module.buffers()))):
            raise ModelError(f"{self.name} has lazy layers. Run it once, so that they get shapes.")
        names = [(name, *_ancestors(name)) for name in self.weights]
        self.frozen = {names[at][0] for at in select(names, workload.frozen, "weight or module")}
        tensors = [*self.weights.values(), *self.inputs.tensors.values()]
        floats = (str(each.dtype) for each in tensors if each.is_floating_point())
        self.sharded = fsdp.settings_of(self.module)
        if self.sharded and self.sharded.accumulates:
            self.workload = workload.usually(accumulate=True)
        self.gathered_dtype, self._reduced_dtype = (
            workload.mixed_precision
            or (self.sharded and parse_mixed_precision(self.sharded.mixed_precision))
            or ("", "")
        )
        engine = workload.sharding or (FSDP if self.sharded or (workload.cards or 1) > 1 else "")
        if workload.mixed_precision and engine != FSDP:
            raise UsageError(
                'mixed_precision is FSDP\'s policy, and goes with sharding="fsdp". For what '
                "accelerate and `Trainer` call so, give autocast=."
            )
        if self.sharded and workload.real:
            raise UsageError("A real run needs whole weights. Give the model before `fully_shard`.")
        self.dtype: str = (
            self.gathered_dtype or workload.dtype or next(floats, "float32").removeprefix("torch.")
        )
        placed = (each.device for each in tensors if not each.is_meta)
        self.device: str = device_kind(
            workload.device or ("cuda" if workload.gpu else next(placed, "cpu"))
        )
        if workload.gpu and self.device == "cpu":
            raise UsageError(f"gpu={workload.gpu!r} means device='cuda'. Leave one of them out.")

    @property
    def is_padded(self) -> bool:
        return "attention_mask" in self.inputs.tensors

    @property
    def is_really_run(self) -> bool:
        """A named card may not be the one in this machine."""
        is_here = self.device == "cpu" or (torch.cuda.is_available() and not self.workload.gpu)
        return self.workload.real and is_here

    @cached_property
    def card(self) -> Card:
        """Of a step on CUDA."""
        return card_for(self.workload.gpu)

    @cached_property
    def scratch(self) -> CardScratch:
        return CardScratch(kernels_of(self.card))

    @property
    def policy(self) -> Policy | None:
        """FSDP's mixed precision, if it has any."""
        if not (self.gathered_dtype or self._reduced_dtype):
            return None
        if not self.gathered_dtype:
            return Policy(self.dtype, self.dtype, self._reduced_dtype)

        def given_dtype(tensors: list[Any]) -> str:
            return self.workload.dtype or fsdp.usual_dtype(tensors) or self.dtype

        learning = [w for n, w in self.weights.items() if w.requires_grad and n not in self.frozen]
        others = [w for n, w in self.weights.items() if not w.requires_grad or n in self.frozen]
        inputs = given_dtype(list(self.inputs.tensors.values()))
        cast = "" if inputs == self.dtype else inputs
        return Policy(given_dtype(learning), given_dtype(others), self._reduced_dtype, cast)

    @property
    def packed_parameters(self) -> int:
        """Two weights of 4 bits share a byte, and a wrapper holds scales beside its weights."""

        def elements(tensor: Any) -> int:
            return sum(map(elements, inner_tensors(tensor).values())) or int(tensor.numel())

        return sum(
            math.prod((getattr(each, "quant_state", None) or each).shape) - elements(each)
            for name, each in self.weights.items()
            if self.follows_inside(name) or not inner_tensors(each)
        )

    def follows_inside(self, name: str) -> bool:
        """Whether that weight wraps tensors that get stand-ins. It would cast them its own way."""
        weight, dtype = self.weights[name], self.gathered_dtype or self.workload.dtype
        is_cast = dtype and weight.is_floating_point() and weight.dtype != dtype_named(dtype)
        is_trained = weight.requires_grad and name not in self.frozen and self.workload.training
        return bool(inner_tensors(weight)) and not (is_cast or is_trained or self.sharded)

    def entry(self, module: Any) -> Any:
        """What the step calls on the module, or on a planned form of it."""
        return getattr(module, self.method) if self.method else module


def _ancestors(name: str) -> list[str]:
    return [name[:at] for at, letter in enumerate(name) if letter == "."]
