"""A Llama written by hand, in bfloat16, whose width, depth and heads grow with `scale`."""

import math

import torch
import typer
from torch import Tensor, nn
from torch.nn import functional

LENGTH, VOCABULARY, HEAD, KEY_HEADS = 4096, 131072, 32, 8


class Norm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.ones(width))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return (wide * (wide.pow(2).mean(-1, keepdim=True) + 1e-5).rsqrt()).type_as(x) * self.gain


def rotated(heads: Tensor, turns: Tensor) -> Tensor:
    pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(3).type_as(heads)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        inner = 256 * math.ceil(1.3 * 8 / 3 * width / 256)
        sizes = width, KEY_HEADS * HEAD, KEY_HEADS * HEAD
        self.projections = nn.ModuleList(nn.Linear(width, size, bias=False) for size in sizes)
        self.merge = nn.Linear(width, width, bias=False)
        self.gate = nn.Linear(width, inner, bias=False)
        self.down = nn.Linear(inner, width, bias=False)
        self.up = nn.Linear(width, inner, bias=False)
        self.first_norm, self.second_norm = Norm(width), Norm(width)

    def attend(self, x: Tensor, turns: Tensor) -> Tensor:
        query, key, value = (each(x).unflatten(-1, (-1, HEAD)) for each in self.projections)
        query, key = rotated(query, turns), rotated(key, turns)
        group = query.shape[2] // KEY_HEADS
        key, value = (each.repeat_interleave(group, 2) for each in (key, value))
        heads = (each.transpose(1, 2) for each in (query, key, value))
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        return self.merge(mixed.transpose(1, 2).contiguous().flatten(2))

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.down(functional.silu(self.gate(x)) * self.up(x))

    def forward(self, x: Tensor, turns: Tensor) -> Tensor:
        x = x + self.attend(self.first_norm(x), turns)
        return x + self.feed_forward(self.second_norm(x))


class Llama(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(depth))
        self.norm, self.head = Norm(width), nn.Linear(width, VOCABULARY, bias=False)
        rates = 500_000 ** -(torch.arange(0, HEAD, 2).float() / HEAD)
        self.register_buffer("turns", torch.exp(1j * (torch.arange(LENGTH).view(-1, 1, 1) * rates)))

    def forward(self, ids: Tensor) -> Tensor:
        x = self.embedding(ids)
        for block in self.blocks:
            x = block(x, self.turns)
        return self.head(self.norm(x))


def main(scale: int) -> None:
    torch.set_default_dtype(torch.bfloat16)
    model = Llama(256 * scale, 8 * scale).cuda()
    torch.set_default_dtype(torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), fused=False)
    for _ in range(3):
        ids, labels = torch.randint(VOCABULARY, (2, 1, LENGTH))
        ids, labels = ids.cuda(), labels.cuda()
        optimizer.zero_grad()
        logits = model(ids)
        loss = functional.cross_entropy(logits.flatten(0, 1).float(), labels[0], reduction="sum")
        loss = loss / LENGTH
        del logits
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        print("peaks", torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved())


if __name__ == "__main__":
    typer.run(main)
