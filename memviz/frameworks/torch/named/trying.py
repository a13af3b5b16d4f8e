"""Asking a model which inputs it takes, by running it on fake tensors."""

import inspect
import warnings
from collections.abc import Iterable, Mapping
from contextlib import suppress
from itertools import chain
from typing import Any
from unittest.mock import patch

from memviz.core.workload import Workload
from memviz.frameworks.torch import private
from memviz.frameworks.torch.hooks import QuickMode
from memviz.frameworks.torch.kernels.fakes import KERNELS
from memviz.frameworks.torch.model.modes import randomness_restored
from memviz.frameworks.torch.model.stand_ins import StandIns
from memviz.frameworks.torch.model.step import ModuleStep
from memviz.frameworks.torch.trace.constants import FakeStep
from memviz.support.errors import ShapeError, listing, suggestion
from memviz.support.units import Shape

Inputs = dict[str, Any]


def parameters_of(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def by_argument(model: Any, main: str, shapes: dict[str, Shape]) -> dict[str, Shape]:
    """A lone shape is the main input, whatever it is called. `**kwargs` would swallow a slip."""
    taken = parameters_of(model.forward)
    if len(shapes) == 1 and not shapes.keys() & taken.keys():
        return {main: next(iter(shapes.values()))}
    shapes = {key or main: shape for key, shape in shapes.items()}
    for key in shapes:
        if key not in taken:
            known = suggestion(key, list(taken)) or f" It takes {listing(taken)}."
            raise ShapeError(f"{type(model).__name__} has no input {key!r}.{known}")
    return shapes


def unknown_inputs(model: Any, name: str, arguments: Iterable[str]) -> ShapeError:
    return ShapeError(
        f"memviz cannot make up the inputs of {name}: its {type(model).__name__} takes "
        f"{listing(arguments)}. Give their shapes or examples, by name."
    )


def first_that_runs(model: Any, name: str, offers: Iterable[Inputs]) -> Inputs:
    """Where none does, the trace of the first will say why."""
    taken = parameters_of(model.forward)
    needed = [n for n, e in taken.items() if e.default is e.empty and e.kind < e.VAR_POSITIONAL]
    whole = (each for each in offers if each and each.keys() >= set(needed))
    if (first := next(whole, None)) is None:
        raise unknown_inputs(model, name, needed or taken)
    if (second := next(whole, None)) is None:
        return first
    running = (e for e in chain([first, second], whole) if output_of(model, e) is not None)
    return next(running, first)


def output_of(entry: Any, inputs: Inputs) -> Any:
    """Of a module or its method, in eval mode. None if it fails."""
    with (
        suppress(Exception),
        patch.object(private.FAKE_LOG, "disabled", True),
        warnings.catch_warnings(action="ignore"),
        randomness_restored("cpu"),
    ):
        step = ModuleStep(Workload(entry, inputs, training=False, device="cpu"))
        fake = FakeStep(step, step.size)
        stand_ins = StandIns(step, step.size, fake.stand_in)
        with stand_ins.in_place(), fake.running(), _TrueKernels():
            return stand_ins.loss(step.entry(step.module))
    return None


class _TrueKernels(QuickMode):
    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return KERNELS.get(operator, operator)(*args, **kwargs or {})
