"""A steady step of ViT-B/16 with Adam, alone or under FSDP 1."""

from functools import partial

import torch
import torchvision
import typer
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper
from torchvision.models.vision_transformer import EncoderBlock


def main(batch: int, sharded: bool = False, mixed: bool = False, recompute: bool = False) -> None:
    model = torchvision.models.vit_b_16().cuda()
    if sharded:
        torch.distributed.init_process_group("nccl")
        half = fsdp.MixedPrecision(torch.float16, torch.float32, torch.float32)
        model = fsdp.FullyShardedDataParallel(
            model,
            auto_wrap_policy=partial(fsdp.wrap.size_based_auto_wrap_policy, min_num_params=10**6),
            mixed_precision=half if mixed else None,
            use_orig_params=True,
        )
    if recompute:
        checkpoint_wrapper.apply_activation_checkpointing(
            model, check_fn=lambda module: isinstance(module, EncoderBlock)
        )
    optimizer = torch.optim.Adam(model.parameters())
    images = torch.randn(batch, 3, 224, 224, device="cuda")
    targets = torch.randint(1000, (batch,), device="cuda")
    for _ in range(3):
        torch.cuda.reset_peak_memory_stats()
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(images), targets)
        loss.backward()
        optimizer.step()
        print("peaks", torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())


if __name__ == "__main__":
    typer.run(main)
