"""The class that a config of transformers' names, with the parameters that its checkpoint has."""

import re
from collections.abc import Iterator
from typing import Any

import torch

from memviz.frameworks.torch.model.libraries import imported
from memviz.frameworks.torch.named.hub import BUILD_IT_YOURSELF, building
from memviz.frameworks.torch.named.media import setting
from memviz.support.errors import ModelError, PredictionWarning, warn

_LANGUAGE_HEAD = re.compile("LMHead|For(CausalLM|MaskedLM|ConditionalGeneration|PreTraining)$")
_SKIPS_LAYERS = re.compile("layer_?drop$")
"""The chance of it. The step that has to fit is the one that skips none."""


def model_of(settings: dict[str, Any], name: str) -> Any:
    transformers = imported("transformers")
    config = _config(transformers, settings, name)
    with building(name), torch.device("meta"):
        kind = _class(transformers, config, name)
        own = next((each for each in parts_of(config) if type(each) is kind.config_class), config)
        # Some configs have it only in their parts, and loading then finds it in the weights.
        dtype = setting([config, own.get_text_config(), *parts_of(config)], "dtype")
        model = kind._from_config(own, dtype=dtype)
        if "SequenceClassification" in kind.__name__:  # a decoder finds its last token by this
            text = own.get_text_config()
            text.pad_token_id = getattr(text, "pad_token_id", None) or 0
        for key in ("pad_token_id", "decoder_start_token_id") if own.is_encoder_decoder else ():
            if getattr(own, key, None) is None:  # labels are shifted with these; a script sets them
                setattr(own, key, getattr(own.get_text_config(), key, None) or 0)
        if settings.get("tie_word_embeddings") is False and not config.sub_configs:
            _untie(model)
        # Loading keeps some weights in float32.
        wide = "|".join(model._get_dtype_plan(dtype)).replace("*", ".*")
        for path, weight in model.named_parameters() if wide else ():
            weight.data = weight.data.float() if re.search(wide, path) else weight.data
    _warn_of_own_code(settings, kind.__name__, name)
    return model


def _warn_of_own_code(settings: dict[str, Any], built: str, name: str) -> None:
    """A class of the repository's own that is named like one of transformers' is that one."""
    named = str(next(iter(settings.get("architectures") or ()), built))
    is_known = hasattr(imported("transformers"), named) or named.lower() == built.lower()
    if not is_known and f".{named}" in str(settings.get("auto_map")):
        warn(
            f"{name} names {named}, which is code in its own repository, and memviz runs none. "
            f"It is traced as {built}, whose layers may differ. {BUILD_IT_YOURSELF}",
            PredictionWarning,
        )


def is_unpacked(settings: dict[str, Any]) -> bool:
    """MXFP4 has no backward pass, so such weights are unpacked to be trained."""
    how = settings.get("quantization_config")
    return isinstance(how, dict) and how.get("quant_method") == "mxfp4"


def _config(transformers: Any, settings: dict[str, Any], name: str) -> Any:
    if (kind := settings["model_type"]) not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"transformers {transformers.__version__} has no model of the type {kind!r}, and "
            f"memviz runs no code from a model's own repository. Build {name} yourself, and give "
            "that."
        )
    own = _without_kernels(settings)
    own.pop("quantization_config", None)
    if is_unpacked(settings):
        own["dtype"] = own.get("dtype") or own.get("torch_dtype") or "bfloat16"
    try:
        own = transformers.PreTrainedConfig._decode_special_floats(own)
        config = transformers.CONFIG_MAPPING[kind].from_dict(own)
    except Exception as error:
        said = " ".join(str(error).split()).rstrip(".")[:200]
        raise ModelError(f"The config of {name} makes no sense to transformers: {said}.") from None
    for each in parts_of(config):
        each.use_cache = False
        for key in filter(_SKIPS_LAYERS.search, list(vars(each))):
            setattr(each, key, 0.0)
    return config


def _without_kernels(settings: dict[str, Any]) -> dict[str, Any]:
    """One that is named here may be fetched from the hub."""
    return {
        key: _without_kernels(each) if isinstance(each, dict) else each
        for key, each in settings.items()
        if "_implementation" not in str(key)
    }


def parts_of(config: Any) -> Iterator[Any]:
    yield config
    for key in config.sub_configs:
        if hasattr(part := getattr(config, key, None), "sub_configs"):
            yield from parts_of(part)


def _class(transformers: Any, config: Any, name: str) -> Any:
    """A language model is trained with its language head, if the config names no class."""
    named = str(next(iter(config.architectures or ()), ""))
    bare = transformers.MODEL_MAPPING.get(type(config), ())
    bare = list(bare) if isinstance(bare, tuple | list) else [bare]
    own = getattr(transformers, named, None)
    is_own = getattr(own, "config_class", None) in [*map(type, parts_of(config))]
    if not named:
        found = [*_language_models(transformers, config), *bare]
    elif is_own or own in bare:
        found = [own]
    elif _LANGUAGE_HEAD.search(named) or re.fullmatch("((?!For[A-Z]).)*Model", named):
        found = [*_language_models(transformers, config)]
    else:  # as a RobertaForTokenClassification whose type is xlm-roberta
        twin = f"{type(config).__name__.removesuffix('Config')}For{named.rpartition('For')[2]}"
        found = [getattr(transformers, twin)] if hasattr(transformers, twin) else []
    if not found:
        raise ModelError(
            f"transformers {transformers.__version__} has no {named or 'model'} for the type "
            f"{config.model_type!r}, which {name} has. {BUILD_IT_YOURSELF}"
        )
    return found[0]


def _language_models(transformers: Any, config: Any) -> Iterator[Any]:
    tasks = ["MASKED_LM"] * (not getattr(config, "is_decoder", False)) + ["CAUSAL_LM"]
    tasks = ["SEQ_TO_SEQ_CAUSAL_LM"] if config.is_encoder_decoder else tasks
    for task in (*tasks, "IMAGE_TEXT_TO_TEXT", "SPEECH_SEQ_2_SEQ"):
        if type(config) in (classes := getattr(transformers, f"MODEL_FOR_{task}_MAPPING")):
            yield classes[type(config)]


def _untie(model: Any) -> None:
    """T5's config ties the head whatever it is told, and loading the checkpoint unties it."""
    head = model.get_output_embeddings()
    if hasattr(head, "weight") and head.weight is model.get_input_embeddings().weight:
        head.weight = torch.nn.Parameter(torch.empty_like(head.weight))
