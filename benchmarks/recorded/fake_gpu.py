"""The first step of Qwen3.5, alone or under either FSDP."""

import peft
import torch
import transformers
import typer
from torch.distributed import fsdp


def main(folder: str, lora: bool = False, fsdp_version: int = 0) -> None:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    layers = list(model.model.layers)
    if lora:
        adapters = peft.LoraConfig(task_type="CAUSAL_LM", r=8, target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)
    model.train()
    if fsdp_version:
        torch.distributed.init_process_group("nccl")
    if fsdp_version == 1:
        units = fsdp.wrap.ModuleWrapPolicy({type(layers[0])})
        model = fsdp.FullyShardedDataParallel(
            model, auto_wrap_policy=units, device_id=0, backward_prefetch=None
        )
    else:
        model.cuda()
    if fsdp_version == 2:
        for unit in (*layers, model):
            fsdp.fully_shard(unit, reshard_after_forward=True)
    ids = torch.randint(1000, (1, 128))
    labels = ids.masked_fill(torch.arange(128) < 64, -100).cuda()
    ids, positions = ids.cuda(), torch.arange(128).repeat(3, 1, 1).cuda()
    trained = [each for each in model.parameters() if each.requires_grad]
    optimizer = torch.optim.AdamW(trained, foreach=False)
    torch.cuda.reset_peak_memory_stats()
    output = model(input_ids=ids, labels=labels, position_ids=positions, use_cache=False)
    output.loss.backward()
    optimizer.step()
    print("peaks", torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())


if __name__ == "__main__":
    typer.run(main)
