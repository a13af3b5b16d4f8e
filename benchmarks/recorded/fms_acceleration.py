"""Checkpointed fine-tuning on packed text, with `Trainer` at its defaults of early 2025.

The source has TRL's subclass of it and flash-attn. Here SDPA's flash kernel takes that place.
"""

import tempfile

import peft
import torch
import transformers
import typer

SHARDING = {
    "fsdp": "full_shard auto_wrap",
    "fsdp_config": {"version": 1, "backward_prefetch": "backward_pre", "use_orig_params": False},
}


def main(folder: str, batch: int, lora: bool = False, sharded: bool = False) -> None:
    settings = transformers.TrainingArguments(
        tempfile.mkdtemp(),
        per_device_train_batch_size=batch,
        max_steps=3,
        optim="adamw_torch",
        weight_decay=0.01,
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": True},
        save_strategy="no",
        report_to=[],
        **SHARDING if sharded else {},
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        torch_dtype=torch.bfloat16,
        sliding_window=None,  # as long as the text, it would only bring a mask
    )
    if lora:
        model.enable_input_require_grads()
        layers = ["q_proj", "k_proj", "v_proj", "o_proj"]
        adapters = peft.LoraConfig(
            task_type="CAUSAL_LM", r=16, lora_alpha=16, lora_dropout=0.1, target_modules=layers
        )
        model = peft.get_peft_model(model, adapters)
    texts = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1000, (64, 4096))]
    trainer = transformers.Trainer(model, settings, train_dataset=texts)
    torch.cuda.reset_peak_memory_stats()
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
        trainer.train()
    print("peaks", torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())


if __name__ == "__main__":
    typer.run(main)
