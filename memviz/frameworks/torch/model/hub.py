"""A language model of Hugging Face's, built without weights from its config alone."""

import importlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from memviz.core.optimizers import FUSED_ADAMW
from memviz.core.workload import Workload
from memviz.support.errors import MissingFrameworkError, ModelError, UsageError
from memviz.support.files import read_json
from memviz.support.units import parse_count, parse_shape

USUAL_LENGTH = 2048
MOST_LAYERS = 2000
"""So many come close to the limit on a step's operators, and take minutes to build."""
_TRAINER_BATCH = 8
_TRAINER_LOOP = {"optimizer": FUSED_ADAMW, "keep_output": False, "loop": "trainer"}
"""With the default `TrainingArguments`. `Trainer` takes only the loss from the output."""
_OTHER_TASK = re.compile(r"For(\w*Classification|QuestionAnswering\w*|MultipleChoice)$")
_COUNTS_LAYERS = re.compile("(layers?|blocks|depths?|experts)$")
_GIVE_THE_CONFIG = "Give a folder with its config.json in place of the name."


def config_of(name: str) -> Any:
    _imported("transformers")
    hub = _imported("huggingface_hub")
    try:
        path = hub.hf_hub_download(name, "config.json")
    except Exception as error:  # it has many kinds, and so has the network below it
        is_gated = isinstance(error, hub.errors.GatedRepoError)
        said = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")[:200]
        cause = (
            "is gated, and no token here opens it" if is_gated else f"cannot be reached ({said})"
        )
        raise ModelError(f"hf:{name} {cause}. {_GIVE_THE_CONFIG}") from None
    return read_json(path)


def from_config(
    settings: Any, name: str, inputs: Any, lora: Any, *, training: bool = True
) -> Workload:
    """As transformers' `Trainer` trains it by default: in the config's dtype, on a padded batch."""
    transformers = _imported("transformers")
    config = _config(transformers, settings, name)
    try:
        with torch.device("meta"):
            model = _task(transformers, config).from_config(config, trust_remote_code=False)
    except Exception as error:
        said = str(error).strip().partition("\n")[0].rstrip(".")[:200]
        raise ModelError(
            f"{name} cannot be built as a language model ({said}). Build it yourself, under "
            '`torch.device("meta")`, and give that with its inputs.'
        ) from error
    if lora is not None:
        model, name = _with_adapters(model, lora), f"{name} with LoRA"
    token = int(getattr(config, "pad_token_id", None) != 1)  # padding takes no position in RoBERTa
    inputs = _inputs(
        inputs, min(USUAL_LENGTH, most_positions(model) or USUAL_LENGTH), token, training
    )
    return Workload(model.train(), inputs).usually(name=name, **_TRAINER_LOOP)


def most_positions(model: Any) -> int:
    """The length that a model's config says it was made for, or 0."""
    config: Any = getattr(model, "config", None)
    config = config.get_text_config() if hasattr(config, "get_text_config") else config
    count = getattr(config, "max_position_embeddings", 0)
    tables = (getattr(each, "position_embeddings", None) for each in model.modules())
    rows = (getattr(each, "padding_idx", None) for each in tables)
    unused = next((row + 1 for row in rows if row is not None), 0)  # RoBERTa counts from there
    return max(count - unused, 0) if type(count) is int else 0


def _config(transformers: Any, settings: Any, name: str) -> Any:
    kind = settings.get("model_type") if isinstance(settings, dict) else None
    if not isinstance(kind, str):
        raise ModelError(f"The config of {name} has no model_type, so it is not transformers'.")
    for key, count in _counts_of_layers(settings):
        if count > MOST_LAYERS:
            raise ModelError(
                f"The config of {name} has {key}={count:,}, which is past the limit of "
                f"{MOST_LAYERS:,}."
            )
    if kind not in transformers.CONFIG_MAPPING:
        raise ModelError(
            f"transformers {transformers.__version__} has no model of the type {kind!r}, and "
            f"memviz runs no code from a model's own repository. Build {name} yourself, and give "
            "that."
        )
    # A kernel that is named here may be fetched from the hub.
    own = {key: each for key, each in settings.items() if "_implementation" not in key}
    own.pop("quantization_config", None)
    try:
        config = transformers.CONFIG_MAPPING[kind].from_dict(own)
    except Exception as error:
        said = " ".join(str(error).split()).rstrip(".")[:200]
        raise ModelError(f"The config of {name} makes no sense to transformers: {said}.") from None
    for named in filter(_OTHER_TASK.search, map(str, config.architectures or ())):
        raise ModelError(
            f"{name} is a {named}, and by name memviz builds only language models. Build it "
            'yourself, under `torch.device("meta")`, and give that with its inputs.'
        )
    for each in (config, config.get_text_config()):
        each.use_cache = False
    return config


def _counts_of_layers(settings: dict[str, Any]) -> Iterator[tuple[str, int]]:
    """In the configs of its parts too."""
    for key, value in settings.items():
        if isinstance(value, dict):
            yield from _counts_of_layers(value)
        elif _COUNTS_LAYERS.search(key):
            values = value if isinstance(value, list) else [value]
            yield from ((key, each) for each in values if type(each) is int)


def _task(transformers: Any, config: Any) -> Any:
    if config.is_encoder_decoder:
        return transformers.AutoModelForSeq2SeqLM
    fills_in = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if fills_in and not getattr(config, "is_decoder", False):
        return transformers.AutoModelForMaskedLM
    return transformers.AutoModelForCausalLM


def _with_adapters(model: Any, lora: Any) -> Any:
    """On the layers that peft chooses for this kind of model, or else on all linear ones."""
    peft = _imported("peft")
    if not isinstance(lora, peft.PeftConfig):
        usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        targets = usual.get(model.config.model_type, "all-linear")
        is_transposed = any(type(each).__name__ == "Conv1D" for each in model.modules())
        rank = parse_count(lora, "LoRA's rank")
        lora = peft.LoraConfig(r=rank, target_modules=targets, fan_in_fan_out=is_transposed)
    try:
        with torch.device("meta"):
            return peft.get_peft_model(model, lora)
    except ValueError as error:
        raise UsageError(f"peft cannot add these adapters: {str(error).rstrip('.')}.") from None


def _inputs(given: Any, length: int, token: int, training: bool) -> Any:
    """Shapes become tokens, since models look at their values. In training they are the labels."""
    given = {"input_ids": (_TRAINER_BATCH, length)} if given is None else given
    if not isinstance(given, Mapping) or any(map(torch.is_tensor, given.values())):
        return given
    tokens = {
        name or "input_ids": torch.tensor(token).expand(parse_shape(shape, name))
        for name, shape in given.items()
    }
    if (ids := tokens.get("input_ids")) is None:
        return tokens
    # At the start of each row, so that a batch of any size has some.
    mask = torch.arange(ids.shape[-1]).clamp(max=1).expand(ids.shape)
    return ({"labels": ids} if training else {}) | tokens | {"attention_mask": mask}


def _imported(package: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise MissingFrameworkError(
            f"This model needs {package}, which cannot be imported ({error}). "
            f"Install it with `pip install {package}`."
        ) from None
