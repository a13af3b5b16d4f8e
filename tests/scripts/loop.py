"""A small language model's loop, with its own loss. Its arguments are the batch and the steps."""

import hashlib
import os
import sys

import torch
from torch import nn

batch, steps = map(int, sys.argv[1:3])
device = "cuda" if torch.cuda.is_available() else "cpu"
width, length, words = (256, 256, 4096) if device == "cuda" else (32, 64, 64)
torch.manual_seed(0)


def block():
    layers = nn.Linear(width, 4 * width), nn.GELU(), nn.Dropout(), nn.Linear(4 * width, width)
    return nn.Sequential(nn.LayerNorm(width), *layers)


blocks = [block() for _ in range(6)]
net = nn.Sequential(nn.Embedding(words, width), *blocks, nn.Linear(width, words)).to(device)
if "WORLD_SIZE" in os.environ:
    torch.distributed.init_process_group("nccl")
    if "ddp" in sys.argv:
        net = nn.parallel.DistributedDataParallel(net)
    elif "fsdp1" in sys.argv:
        from torch.distributed.fsdp import FullyShardedDataParallel

        net = FullyShardedDataParallel(net, use_orig_params=True)
    else:
        from torch.distributed.fsdp import fully_shard

        for each in (*blocks, net):
            fully_shard(each)
optimizer = torch.optim.AdamW(net.parameters())
data = torch.randint(words, (batch * min(steps, 4), length))
loader = torch.utils.data.DataLoader(data, batch, shuffle=True, num_workers=device == "cpu")
batches = (each for _ in range(steps) for each in loader)
for _, tokens in zip(range(steps), batches, strict=False):
    tokens = tokens.to(device)
    with torch.autocast(device, torch.float16, enabled=device == "cuda"):
        logits = net(tokens)  # forward
    loss = nn.functional.cross_entropy(logits.float().view(batch * length, words), tokens.view(-1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print("loss", loss.item().hex(), flush=True)
if device == "cuda":
    print("peak", torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())
else:
    weights = torch.cat([each.detach().flatten() for each in net.parameters()])
    print("weights", hashlib.sha256(weights.numpy()).hexdigest())
