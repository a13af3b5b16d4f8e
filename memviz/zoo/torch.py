"""Networks built as PyTorch modules."""

import importlib
from typing import Any

from memviz.core.workload import Workload
from memviz.frameworks import dispatch
from memviz.frameworks.messages import imported

_LLAMA_3_8B = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
"""The sizes in Meta's "The Llama 3 Herd of Models" (2024)."""


def llama(
    layers: int = 32,
    *,
    batch: int = 1,
    length: int = 4096,
    lora: int | None = None,
    gpu: str | None = "A100-80GB",
) -> Workload:
    """Llama 3 8B in bfloat16, as transformers builds it, on whole rows of tokens."""
    imported("torch", "PyTorch")
    building = importlib.import_module("memviz.frameworks.torch.named.building")
    config, inputs = _LLAMA_3_8B | {"num_hidden_layers": layers}, {"input_ids": (batch, length)}
    built = dispatch.varied(building.from_config(config, "", inputs).changed(lora=lora))
    unpadded = {name: each for name, each in built.inputs.items() if name != "attention_mask"}
    return Workload(built.model, unpadded, gpu=gpu)


def gpt2(
    layers: int = 12,
    *,
    width: int = 768,
    vocabulary: int = 50257,
    batch: int = 8,
    length: int = 1024,
    gpu: str | None = "T4",
) -> Workload:
    """GPT-2 without dropout or weights' values. On a `gpu` it runs under float16 autocast."""
    torch = imported("torch", "PyTorch")
    nn, functional = torch.nn, torch.nn.functional
    module: Any = nn.Module

    class Attention(module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.norm = nn.LayerNorm(width)
            self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

        def forward(self, x: Any) -> Any:
            heads = self.qkv(self.norm(x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
            return self.out(mixed.transpose(1, 2).flatten(2))

    class Layer(module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.attention, self.mlp = Attention(), nn.Sequential()
            self.mlp.norm, self.mlp.up = nn.LayerNorm(width), nn.Linear(width, 4 * width)
            self.mlp.gelu, self.mlp.down = nn.GELU("tanh"), nn.Linear(4 * width, width)

        def forward(self, x: Any) -> Any:
            x = x + self.attention(x)
            return x + self.mlp(x)

    class GPT2(module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.words, self.places = nn.Embedding(vocabulary, width), nn.Embedding(length, width)
            self.layers = nn.Sequential(*(Layer() for _ in range(layers)))
            self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)
            self.head.weight = self.words.weight

        def forward(self, tokens: Any) -> Any:
            places = torch.arange(tokens.shape[1], device=tokens.device)
            return self.head(self.norm(self.layers(self.words(tokens) + self.places(places))))

    def loss(logits: Any, label: Any) -> Any:
        return functional.cross_entropy(logits.flatten(0, 1), label.flatten())

    with torch.device("meta"):
        inputs = {
            name: torch.empty(batch, length, dtype=torch.int64) for name in ("tokens", "label")
        }
        return Workload(GPT2(), inputs, loss=loss, gpu=gpu, autocast=gpu and "float16")
