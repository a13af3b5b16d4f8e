"""From a config to a workload, in stages: the model without weights, its inputs, its adapters."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from memviz.core.optimizers import FUSED_ADAMW
from memviz.core.workload import Workload
from memviz.frameworks.torch.model.nesting import arrays_within
from memviz.frameworks.torch.named import diffusers_models, tasks, timm_models, transformers_models
from memviz.frameworks.torch.named.hub import imported
from memviz.support.errors import ModelError, UsageError
from memviz.support.units import parse_count, parse_shape

MOST_LAYERS = 2000
"""So many come close to the limit on a step's operators, and take minutes to build."""
_TRAINER_LOOP = {"optimizer": FUSED_ADAMW, "keep_output": False}
"""With the default `TrainingArguments`. `Trainer` takes only the loss from the output."""
_COUNTS_LAYERS = re.compile("(layers?|blocks?|depths?|experts)$")
_LIBRARIES = {
    "model_type": (transformers_models.model_of, tasks.example_for),
    "_class_name": (diffusers_models.model_of, diffusers_models.example_for),
    "architecture": (timm_models.model_of, timm_models.example_for),
}
"""By the key that tells each one's configs."""


def from_config(
    settings: Any, name: str, inputs: Any, lora: Any, *, training: bool = True
) -> Workload:
    """As transformers' `Trainer` trains it by default: in the config's dtype, on a padded batch."""
    model_of, example_for = _LIBRARIES[_checked_key(settings, name)]
    _refuse_quantized(settings, name)
    model = model_of(settings, name).train()
    if inputs is None or _are_shapes(inputs):
        shapes = {key: parse_shape(shape, key) for key, shape in (inputs or {}).items()}
        workload = example_for(model, name, shapes, training)
    else:
        workload = Workload(model, inputs).usually(name=name)
    if lora is not None:
        adapted = _with_adapters(model, lora).train()
        workload = workload.changed(model=adapted, name=None).usually(
            name=f"{name} with LoRA{str(workload.name).removeprefix(name)}"
        )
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


def _refuse_quantized(settings: dict[str, Any], name: str) -> None:
    if settings.get("quantization_config") and not transformers_models.is_unpacked(settings):
        raise ModelError(
            f"{name} has quantized weights, which memviz does not follow. Give the model that it "
            "was made from, for the figures of that one."
        )


def _are_shapes(inputs: Any) -> bool:
    return isinstance(inputs, Mapping) and not any(map(torch.is_tensor, arrays_within({**inputs})))


def _with_adapters(model: Any, lora: Any) -> Any:
    """On the layers that peft chooses for this kind of model, or else on all linear ones."""
    peft = imported("peft")
    if not isinstance(lora, peft.PeftConfig):
        usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        kind = getattr(getattr(model, "config", None), "model_type", None)
        lora = peft.LoraConfig(
            r=parse_count(lora, "LoRA's rank"),
            target_modules=usual.get(kind, "all-linear"),
            fan_in_fan_out=any(type(each).__name__ == "Conv1D" for each in model.modules()),
            modules_to_save=tasks.new_heads(model) or None,
        )
    try:
        with torch.device("meta"):
            return peft.get_peft_model(model, lora)
    except ValueError as error:
        raise UsageError(f"peft cannot add these adapters: {str(error).rstrip('.')}.") from None
