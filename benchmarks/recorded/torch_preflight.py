"""The second step of GPT-2 or ResNet-50 under autocast, in a process that has used cuBLAS."""

import torch
import torchvision
import transformers
import typer


def main(name: str, batch: int, length: int = 0) -> None:
    torch.nn.Linear(256, 256).cuda()(torch.ones(256, 256, device="cuda")).sum().backward()
    torch.cuda.empty_cache()
    if name == "gpt2":
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config()).cuda()
        inputs = torch.randint(1000, (batch, length), device="cuda")
    else:
        model = torchvision.models.get_model(name).cuda()
        inputs = torch.randn(batch, 3, 224, 224, device="cuda")
        targets = torch.randint(1000, (batch,), device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    dtype = torch.bfloat16 if torch.cuda.is_bf16_supported() else torch.float16

    def step() -> None:
        optimizer.zero_grad()
        with torch.autocast("cuda", dtype):
            if name == "gpt2":
                output = model(inputs, labels=inputs)
                loss = output.loss
            else:
                loss = torch.nn.functional.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()

    step()
    torch.cuda.reset_peak_memory_stats()
    step()
    print("peaks", torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())


if __name__ == "__main__":
    typer.run(main)
