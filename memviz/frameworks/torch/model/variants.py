"""A model as it would be with adapters, quantized weights or a chunked loss, built without data."""

import copy
import re
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from memviz.core.workload import VARIANTS, Workload
from memviz.frameworks.torch.model import fsdp
from memviz.frameworks.torch.model.chunking import chunk_loss
from memviz.frameworks.torch.model.inputs import dtype_named
from memviz.frameworks.torch.model.libraries import imported
from memviz.frameworks.torch.model.nesting import Replacing
from memviz.frameworks.torch.model.wrappers import module_and_method, unwrapped
from memviz.frameworks.torch.operators import tensors_held_by
from memviz.frameworks.torch.storages import packed_parts
from memviz.support.errors import ModelError, UsageError
from memviz.support.units import parse_count

_NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
"""As in the QLoRA paper."""
_SETTINGS: dict[str, Any] = {"nf4": _NF4, "int8": {"load_in_8bit": True}}


def varied(workload: Workload) -> Workload:
    """The user's module stays as it is."""
    module, method = module_and_method(workload.model)
    module, lora = unwrapped(module), workload.lora
    name = workload.name or type(module).__name__
    if fsdp.settings_of(module):
        raise UsageError(f"{name} is sharded already. Give it before `fully_shard`.")
    module, dtype = _without_data(module), workload.dtype
    if hasattr(module, "peft_config") and (workload.quantize or lora):
        if not hasattr(module, "unload"):
            raise UsageError(f"{name} has prompts from peft. Give the model that is inside it.")
        lora, module = lora or module.peft_config[module.active_adapter], module.unload()
        vars(module).pop("peft_config", None)
    if dtype and (workload.quantize or lora):  # adapters and scales stay in float32
        if any(map(_is_quantized, module.parameters())):
            raise UsageError(f"{name} is quantized already, and so keeps its dtype.")
        inputs = Replacing(partial(_cast, dtype_named(dtype))).within(workload.inputs, "")
        workload = workload.changed(inputs=inputs)
        module, dtype = module.to(dtype_named(dtype)), None
    if workload.quantize:
        _quantize(module, name, workload.quantize)
    if workload.chunked_loss:
        chunk_loss(module)
    if lora:
        adapted = _with_adapters(module, lora)
        module = module if method else adapted  # the adapters are inside it too
    kind = " in " + workload.quantize if isinstance(workload.quantize, str) else ""
    name += kind + " with LoRA" * bool(workload.lora)
    model = getattr(module, method) if method else module
    changed = workload.changed(model=model, name=workload.given.get("name"), dtype=dtype)
    return changed.changed(**dict.fromkeys(VARIANTS)).usually(name=name)


def _is_quantized(weight: Any) -> bool:
    return bool(packed_parts(weight)) and not weight.requires_grad


def _cast(dtype: Any, tensor: Any) -> Any:
    """One number that is expanded to a shape stays so."""
    if not tensor.is_floating_point():
        return tensor
    own = tensor if any(tensor.stride()) else tensor.as_strided((), ())
    return own.to(dtype).expand(tensor.shape)


def _without_data(module: Any) -> Any:
    """Quantized weights are shared. So are buffers, whose values may choose the model's path."""
    memo: dict[int, Any] = {id(each): each for each in module.buffers()}
    for weight in module.parameters():
        if not _is_quantized(weight):
            blank = torch.empty_strided(
                weight.shape, weight.stride(), dtype=weight.dtype, device="meta"
            )
            memo[id(weight)] = torch.nn.Parameter(blank, weight.requires_grad)
        else:
            memo |= {id(each): each for each in (weight, *tensors_held_by(vars(weight)))}
    memo |= {id(e): e for part in module.modules() for e in [vars(part).get("_trainer")]}
    try:
        return copy.deepcopy(module, memo)
    except Exception as error:
        raise ModelError(f"{type(module).__name__} cannot be copied: {error}.") from error


def _quantize(module: Any, name: str, how: str | Mapping[str, Any]) -> None:
    """`how` may be the `quantization_config` of a checkpoint."""
    transformers = imported("transformers")
    if any(map(_is_quantized, module.parameters())):
        raise UsageError(f"{name} is quantized already.")
    if isinstance(how, str):
        floats = (each.dtype for each in module.parameters() if each.is_floating_point())
        how = _SETTINGS[how] | {"bnb_4bit_compute_dtype": next(floats, None)}
    is_theirs = how.get("load_in_4bit") or how.get("load_in_8bit")  # older configs name no method
    method = how.get("quant_method", "bitsandbytes" if is_theirs else "an unnamed method")
    if method not in _QUANTIZERS:
        raise ModelError(
            f"{name} has quantized weights, whose kernels memviz does not follow ({method}). Give "
            'the model that it was made from; quantize="nf4" then asks for 4 bits.'
        )
    is_theirs = isinstance(module, transformers.PreTrainedModel)
    skipped = transformers.quantizers.base.get_keys_to_not_convert(module) if is_theirs else []
    _QUANTIZERS[method](module, dict(how), skipped)


def _with_bitsandbytes(module: Any, settings: dict[str, Any], skipped: list[str]) -> None:
    library, transformers = imported("bitsandbytes"), imported("transformers")
    config = transformers.BitsAndBytesConfig.from_dict(settings)
    before = dict(module.named_modules())
    skipped = config.llm_int8_skip_modules or skipped
    transformers.integrations.replace_with_bnb_linear(module, skipped, config)
    layers = {path: each for path, each in module.named_modules() if each is not before[path]}
    if not layers:
        raise UsageError(f"{type(module).__name__} has no linear layer to quantize.")
    for path, layer in layers.items():
        old = before[path]
        layer.train(old.training)
        layer.weight.data = torch.empty_like(layer.weight, dtype=old.weight.dtype)
        with patch.dict(library.functional.name2qmap):  # or real weights would get a table of none
            layer.weight._quantize("meta")
        layer.bias = None if old.bias is None else old.bias.requires_grad_(False)
    bits = 8 if isinstance(layer, library.nn.Linear8bitLt) else 4
    setattr(module, f"is_loaded_in_{bits}bit", True)  # by which peft chooses its layers


def _with_torchao(module: Any, settings: dict[str, Any], skipped: list[str]) -> None:
    quantize = partial(imported("torchao.quantization").quantize_, module)
    config = imported("transformers").TorchAoConfig.from_dict(settings)
    skipped = config.modules_to_not_convert or skipped

    def is_chosen(layer: Any, path: str) -> bool:
        return isinstance(layer, torch.nn.Linear) and not any(each in path for each in skipped)

    quantize(config.get_apply_tensor_subclass(), is_chosen)


_QUANTIZERS = {"bitsandbytes": _with_bitsandbytes, "torchao": _with_torchao}


def _with_adapters(module: Any, lora: Any) -> Any:
    """On the layers that peft chooses for this kind of model, or else on all linear ones."""
    peft = imported("peft")
    if not isinstance(lora, peft.PeftConfig):
        usual = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        kind = getattr(getattr(module, "config", None), "model_type", None)
        is_transposed = any(type(each).__name__ == "Conv1D" for each in module.modules())
        lora = peft.LoraConfig(
            r=parse_count(lora, "LoRA's rank"),
            target_modules=usual.get(kind, "all-linear"),
            fan_in_fan_out=is_transposed,
            modules_to_save=_new_heads(module) or None,
        )
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):  # about merging
            return peft.get_peft_model(module, copy.deepcopy(lora))
    except ValueError as error:
        raise UsageError(f"peft cannot add these adapters: {str(error).rstrip('.')}.") from None


def _new_heads(module: Any) -> list[str]:
    """What a task adds to the body of a model of transformers' is trained whole."""
    body = getattr(module, "base_model", module)
    is_task = re.search("Classification$|QuestionAnswering|MultipleChoice$", type(module).__name__)
    parts = module.named_children() if is_task and body is not module else ()
    return [name for name, each in parts if each is not body and [*each.parameters()]]
