"""Checkpointed QLoRA in float16, with the memory-efficient attention kernel."""

from typing import Any

import peft
import torch
import transformers
import typer
from torch.nn.attention import SDPBackend, sdpa_kernel

attend = torch.nn.functional.scaled_dot_product_attention


def attend_ungrouped(query: Any, key: Any, value: Any, **options: Any) -> Any:
    """That kernel takes no grouped heads."""
    if (group := query.shape[1] // key.shape[1]) > 1:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    return attend(query, key, value, **options | {"enable_gqa": False})


def main(folder: str, batch: int) -> None:
    torch.nn.functional.scaled_dot_product_attention = attend_ungrouped
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.float16
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float16, quantization_config=nf4, device_map={"": 0}, use_cache=False
    )
    model = peft.prepare_model_for_kbit_training(model)
    layers = ["q_proj", "k_proj", "v_proj", "o_proj"]
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules=layers)
    model = peft.get_peft_model(model, adapters)
    model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
    model.enable_input_require_grads()
    model.train()
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    ids = torch.randint(1000, (batch, 1024), device="cuda")

    def step() -> None:
        optimizer.zero_grad()
        output = model(input_ids=ids, labels=ids)
        output.loss.backward()
        optimizer.step()

    with sdpa_kernel(SDPBackend.EFFICIENT_ATTENTION):
        step()
        torch.cuda.reset_peak_memory_stats()
        step()
        step()
    print("peaks", torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())


if __name__ == "__main__":
    typer.run(main)
