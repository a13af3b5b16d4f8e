"""Two passes of a language model that keep their gradients and their last output."""

import peft
import torch
import transformers
import typer


def main(folder: str, attention: str, method: str = "full", checkpointing: bool = False) -> None:
    options = {"torch_dtype": torch.bfloat16, "attn_implementation": attention}
    if method == "qlora":
        options["device_map"] = {"": 0}
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=torch.bfloat16,
        )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, **options).cuda()
    if method != "full":
        adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)
    if checkpointing:
        model.gradient_checkpointing_enable()
    model.train()
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    ids = torch.randint(1000, (2, 1024), device="cuda")
    for _ in range(2):
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.empty_cache()
        output = model(ids, labels=ids)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        print("peaks", torch.cuda.max_memory_allocated(), torch.cuda.memory_reserved())


if __name__ == "__main__":
    typer.run(main)
