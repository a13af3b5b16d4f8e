"""The optimizers of a module: by a name, from a function, or from the module itself."""

import copy
import dataclasses
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from memviz.core.optimizers import FUSED_ADAMW, Optimizer, OwnOptimizers, TrainersOptimizer
from memviz.frameworks.torch.model.libraries import imported
from memviz.frameworks.torch.private import pytree
from memviz.support.errors import MissingFrameworkError, ModelError

OF_PYTORCH: dict[str, Callable[..., Any]] = {
    "sgd": torch.optim.SGD,
    "momentum": partial(torch.optim.SGD, momentum=0.9),
    "adam": partial(torch.optim.Adam, eps=1e-4),  # the usual epsilon is zero in float16
    "adamw": partial(torch.optim.AdamW, eps=1e-4),
    FUSED_ADAMW: partial(torch.optim.AdamW, eps=1e-4, fused=True),
}
_EXAMPLE = "as `lambda p: torch.optim.AdamW(p)` does"


def optimizers_for(module: Any, optimizer: Optimizer) -> list[Any]:
    """For a function, or a name that only `Trainer` knows. They step in this order."""
    if isinstance(optimizer, OwnOptimizers):
        return _configured_by(module)
    if isinstance(optimizer, str | TrainersOptimizer):
        return [_as_trainer_makes(str(optimizer), module)]
    made = optimizer(weights := list(module.parameters()))
    optimizers = list(made) if isinstance(made, list | tuple) and made else [made]
    for each in optimizers:
        if not isinstance(each, torch.optim.Optimizer):
            raise ModelError(
                f"The optimizer's function gave a {type(each).__name__}. It must take the "
                f"parameters and return an optimizer, {_EXAMPLE}, or a list of them."
            )
        updated = {id(weight) for group in each.param_groups for weight in group["params"]}
        if updated.isdisjoint(map(id, weights)):
            raise ModelError(
                "The optimizer's function must make a new optimizer from the parameters that it "
                f"is given, {_EXAMPLE}."
            )
    return optimizers


def _configured_by(module: Any) -> list[Any]:
    """Lightning's method may need its trainer, and then the usual optimizer stands in."""
    try:
        given = pytree.tree_leaves(module.configure_optimizers())
        if found := [each for each in given if isinstance(each, torch.optim.Optimizer)]:
            return found
        cause = "gives no optimizer"
    except Exception as error:
        cause = f"fails ({str(error).rstrip('.')})"
    usual = OF_PYTORCH["adamw"](module.parameters())
    usual.doubt = f"configure_optimizers {cause}, so AdamW stands in. Give optimizer= for yours."
    return [usual]


def _as_trainer_makes(name: str, module: Any) -> Any:
    """Real `TrainingArguments` would set up accelerate for the whole process."""
    transformers = imported("transformers")
    fields = dataclasses.fields(transformers.TrainingArguments)
    trainer = object.__new__(transformers.Trainer)
    trainer.args = SimpleNamespace(**{each.name: each.default for each in fields} | {"optim": name})
    trainer.model = trainer.model_wrapped = module
    trainer.optimizer = trainer.optimizer_cls_and_kwargs = None
    try:
        with suppress(ImportError):  # so that its settings are set aside before they are made
            import bitsandbytes  # noqa: F401
        with _own_overrides():
            made = trainer.create_optimizer()
    except ImportError as error:
        raise MissingFrameworkError(f"The optimizer {name}: {str(error).strip()}") from None
    getattr(made, "train", lambda: None)()  # as a schedule-free one wants
    return made


@contextmanager
def _own_overrides() -> Iterator[None]:
    """bitsandbytes keeps single weights' settings for the whole process."""
    if (library := sys.modules.get("bitsandbytes")) is None:
        yield
        return
    own = copy.copy(library.optim.GlobalOptimManager.get_instance())
    own.initialize()
    with patch.object(type(own), "_instance", own):
        yield
