"""From a config to a workload: first the model without weights, and then its inputs."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from memviz.core.optimizers import FUSED_ADAMW
from memviz.core.workload import Workload
from memviz.frameworks.torch.model.nesting import arrays_within
from memviz.frameworks.torch.named import diffusers_models, tasks, timm_models, transformers_models
from memviz.frameworks.torch.named.hub import building
from memviz.support.errors import ModelError
from memviz.support.units import parse_shape

MOST_LAYERS = 2000
"""So many come close to the limit on a step's operators, and take minutes to build."""
_TRAINER_LOOP = {"optimizer": FUSED_ADAMW, "keep_output": False, "loop": "trainer"}
"""With the default `TrainingArguments`. `Trainer` takes only the loss from the output."""
_COUNTS_LAYERS = re.compile("(layers?|blocks?|depths?|experts)$")
_LIBRARIES = {
    "model_type": (transformers_models.model_of, tasks.example_for),
    "_class_name": (diffusers_models.model_of, diffusers_models.example_for),
    "architecture": (timm_models.model_of, timm_models.example_for),
}
"""By the key that tells each one's configs."""


def from_config(settings: Any, name: str, inputs: Any, *, training: bool = True) -> Workload:
    """As transformers' `Trainer` trains it by default: in the config's dtype, on a padded batch."""
    model_of, example_for = _LIBRARIES[_checked_key(settings, name)]
    model = model_of(settings, name).train()
    if inputs is None or _are_shapes(inputs):
        shapes = {key: parse_shape(shape, key) for key, shape in (inputs or {}).items()}
        with building(name):
            workload = example_for(model, name, shapes, training)
    else:
        workload = Workload(model, inputs).usually(name=name)
    if not transformers_models.is_unpacked(settings):
        workload = workload.usually(quantize=settings.get("quantization_config"))
    return workload.usually(**_TRAINER_LOOP)


def _checked_key(settings: Any, name: str) -> str:
    keys = [key for key in _LIBRARIES if isinstance(settings, dict) and key in settings]
    if not keys or not isinstance(settings[keys[0]], str):
        raise ModelError(
            f"The config of {name} has no model_type, so it is not transformers'. Nor is it "
            "diffusers' or timm's."
        )
    for key, count in _counts_of_layers(settings):
        if count > MOST_LAYERS:
            raise ModelError(
                f"The config of {name} has {key}={count:,}, which is past the limit of "
                f"{MOST_LAYERS:,}."
            )
    return keys[0]


def _counts_of_layers(settings: dict[str, Any]) -> Iterator[tuple[str, int]]:
    """In the configs of its parts too."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _counts_of_layers(value)
        elif _COUNTS_LAYERS.search(key):
            values = value if isinstance(value, list) else [value]
            yield from ((key, each) for each in values if type(each) is int)


def _are_shapes(inputs: Any) -> bool:
    return isinstance(inputs, Mapping) and not any(map(torch.is_tensor, arrays_within({**inputs})))
