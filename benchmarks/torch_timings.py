"""The estimates of time for GPUs, against timings that others have published."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torchvision
import transformers

import memviz as mv
from benchmarks.common import heading, row
from memviz.planning.modules.peers import EVERY_BLOCK, peer_plans

TIMM_ON_A_3090 = {
    "resnet18": (512, 184.9),
    "resnet50": (512, 619.0),
    "vgg11": (512, 619.7),
    "densenet121": (256, 348.8),
    "mobilenetv2_100": (512, 278.6),
    "efficientnet_b0": (384, 262.1),
    "convnext_tiny": (256, 313.9),
    "mixer_b32_224": (512, 286.1),
    "vit_base_patch32_224": (512, 299.7),
}
"""Batch and ms, from timm's results/benchmark-train-amp-nchw-pt112-cu113-rtx3090.csv."""


class Published(NamedTuple):
    title: str
    graph: Callable[[], mv.Graph]
    plan: Callable[[mv.Graph], mv.Plan]
    plain_ms: float
    checkpointed_ms: float


def tokens(batch: int, length: int) -> Any:
    return torch.ones(batch, length, dtype=torch.int64)


def bert_large() -> mv.Graph:
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24}
    config = transformers.BertConfig(num_attention_heads=16, attn_implementation="eager", **sizes)
    with torch.device("meta"):
        model = transformers.BertForSequenceClassification(config)
    inputs = {"input_ids": tokens(1, 512), "labels": tokens(1, 1)[0]}
    return mv.trace(model, inputs, gpu="V100-16GB", accumulate=True)


def llama_3b() -> mv.Graph:
    sizes = {"hidden_size": 3072, "intermediate_size": 8192, "num_hidden_layers": 28}
    heads = {"num_attention_heads": 24, "num_key_value_heads": 8, "use_cache": False}
    config = transformers.LlamaConfig(vocab_size=128256, tie_word_embeddings=True, **sizes, **heads)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config).bfloat16()
    inputs = dict.fromkeys(["input_ids", "labels"], tokens(2, 4096))
    return mv.trace(model, inputs, gpu="A100-80GB", optimizer="adamw_torch_fused")


def densenet_bc() -> mv.Graph:
    model = torchvision.models.DenseNet(12, (16, 16, 16), 24, num_classes=10)
    model.features.conv0 = torch.nn.Conv2d(3, 24, 3, padding=1, bias=False)
    del model.features.norm0, model.features.relu0, model.features.pool0
    return mv.trace(model, {"x": (64, 3, 32, 32)}, gpu="TITAN X", optimizer="momentum")


def every_block(graph: mv.Graph) -> mv.Plan:
    return peer_plans(graph)[EVERY_BLOCK]


def joins_and_norms(graph: mv.Graph) -> mv.Plan:
    return graph.plan_for(graph.select(["cat", "*.norm1", "*.relu1"]))


CHECKPOINTED = [
    # transformers' guide to training on one GPU: 66.03 and 85.47 s for 512 samples.
    Published("BERT-large, 1×512, float32, V100", bert_large, every_block, 129, 167),
    # torchtune's README: 9,174 and 7,210 tokens a second. Both are compiled.
    Published("Llama 3.2 3B, 2×4,096, bfloat16, A100", llama_3b, every_block, 893, 1136),
    # The README of gpleiss/efficient_densenet_pytorch.
    Published("DenseNet-BC-100, 64, float32, TITAN X", densenet_bc, joins_and_norms, 165, 207),
]


def main() -> None:
    heading("With checkpoints", "Published step", "Estimated", "Published extra time", "Estimated")
    for each in CHECKPOINTED:
        graph = each.graph()
        plain, planned = mv.simulate(graph), mv.simulate(graph, each.plan(graph))
        steps = (f"{ms:,.0f} ms" for ms in (each.plain_ms, 1000 * plain.seconds))
        extra = each.checkpointed_ms / each.plain_ms - 1
        row(each.title, *steps, f"{extra:+.0%}", f"{planned.slowdown:+.0%}")
    heading("Without, under autocast on an RTX 3090", "Published step", "Estimated", "Error")
    for name, (batch, ms) in TIMM_ON_A_3090.items():
        graph = mv.trace(f"timm:{name}", batch=batch, gpu="RTX 3090", autocast="float16")
        estimated = 1000 * mv.simulate(graph.at(optimizer="momentum")).seconds
        row(f"{name}, {batch}", f"{ms:.0f} ms", f"{estimated:.0f} ms", f"{estimated / ms - 1:+.0%}")


if __name__ == "__main__":
    main()
