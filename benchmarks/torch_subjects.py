"""The models on which PyTorch's benchmarks train."""

import copy
import importlib.util
import sys
from collections.abc import Callable
from functools import partial
from itertools import pairwise, starmap
from typing import Any, NamedTuple

import torch
import torchvision
import transformers
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import memviz as mv
from memviz.frameworks.torch.measure.meters import peak_bytes
from memviz.support.scratch import scratch_folder

aten = torch.ops.aten
PRODUCTS = [
    aten.mm.default,
    aten.addmm.default,
    aten.bmm.default,
    aten.convolution.default,
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
]


class Subject(NamedTuple):
    module: Any
    inputs: dict[str, Any]
    loss: Callable[[Any], Any]
    blocks: list[str]

    @property
    def device(self) -> Any:
        return next(self.module.parameters()).device

    def graph(self) -> mv.Graph:
        return mv.trace(
            self.module, self.inputs, loss=self.loss, keep_output=False, optimizer="sgd"
        )

    def checkpointed(self, *, selective: bool = False) -> Any:
        model, keeping = (
            copy.deepcopy(self.module),
            partial(create_selective_checkpoint_contexts, PRODUCTS),
        )
        policy = {"context_fn": keeping} if selective else {}
        for block in map(model.get_submodule, self.blocks):
            block.forward = partial(checkpoint, block.forward, use_reentrant=False, **policy)
        return model

    def exported(self, graph: mv.Graph, plan: mv.Plan) -> Any:
        """Imported from a file, as the compiler needs it."""
        with scratch_folder() as folder:
            name = f"checkpoints{len(sys.modules)}"
            mv.to_checkpoint_code(graph, plan, path := folder / f"{name}.py")
            spec: Any = importlib.util.spec_from_file_location(name, path)
            code = sys.modules[name] = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(code)
        return code.add_checkpoints(copy.deepcopy(self.module))

    def step(self, model: Any) -> None:
        self.loss(model(**self.inputs)).backward()
        torch.optim.SGD(model.parameters(), lr=0).step()
        model.zero_grad()
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def peak(self, model: Any) -> int:
        return peak_bytes(partial(self.step, model), self.device)


def resnet50(device: str) -> Subject:
    batch, module = 8 if device == "cpu" else 128, torchvision.models.resnet50().to(device)
    labels = torch.randint(1000, (batch,), device=device)
    return Subject(
        module,
        {"x": torch.randn(batch, 3, 224, 224, device=device)},
        partial(torch.nn.functional.cross_entropy, target=labels),
        [path for path, each in module.named_modules() if type(each).__name__ == "Bottleneck"],
    )


def gpt2(device: str) -> Subject:
    module = transformers.GPT2LMHeadModel(transformers.GPT2Config()).to(device)
    tokens = torch.randint(50257, (2, 256) if device == "cpu" else (8, 1024), device=device)
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    blocks = [f"transformer.h.{number}" for number in range(12)]
    return Subject(module, inputs, lambda output: output.loss, blocks)


def small_llama() -> Any:
    sizes = {"hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=2048, use_cache=False, **sizes, **heads)
    return transformers.LlamaForCausalLM(config)


def llama(device: str) -> Subject:
    tokens = torch.randint(2048, (4, 512) if device == "cpu" else (32, 2048), device=device)
    inputs, blocks = (
        {"input_ids": tokens, "labels": tokens},
        [f"model.layers.{n}" for n in range(8)],
    )
    return Subject(small_llama().to(device), inputs, lambda output: output.loss, blocks)


def vit(device: str) -> Subject:
    module = torchvision.models.VisionTransformer(224, 16, 8, 6, 384, 1536).to(device)
    labels = torch.randint(1000, (8 if device == "cpu" else 256,), device=device)
    return Subject(
        module,
        {"x": torch.randn(len(labels), 3, 224, 224, device=device)},
        partial(torch.nn.functional.cross_entropy, target=labels),
        [f"encoder.layers.encoder_layer_{number}" for number in range(8)],
    )


class UNet(torch.nn.Module):
    def __init__(self, widths: tuple[int, ...] = (32, 64, 128, 256)) -> None:
        super().__init__()
        joined = [(wide + narrow, narrow) for narrow, wide in pairwise(widths)]
        self.down = torch.nn.ModuleList(starmap(self._block, pairwise((3, *widths))))
        self.up = torch.nn.ModuleList(starmap(self._block, reversed(joined)))
        self.head = torch.nn.Conv2d(widths[0], 2, 1)

    @staticmethod
    def _block(given: int, made: int) -> Any:
        def layers(channels: int) -> list[Any]:
            convolution = torch.nn.Conv2d(channels, made, 3, padding=1, bias=False)
            return [convolution, torch.nn.BatchNorm2d(made), torch.nn.ReLU()]

        return torch.nn.Sequential(*layers(given), *layers(made))

    def forward(self, x: Any) -> Any:
        skips = []
        for block in self.down[:-1]:
            skips.append(block(x))
            x = torch.nn.functional.max_pool2d(skips[-1], 2)
        x = self.down[-1](x)
        for block in self.up:
            x = torch.nn.functional.interpolate(x, scale_factor=2)
            x = block(torch.cat([skips.pop(), x], 1))
        return self.head(x)


def unet(device: str) -> Subject:
    batch, side = (4, 128) if device == "cpu" else (16, 512)
    labels = torch.randint(2, (batch, side, side), device=device)
    return Subject(
        UNet().to(device),
        {"x": torch.randn(batch, 3, side, side, device=device)},
        partial(torch.nn.functional.cross_entropy, target=labels),
        [*(f"down.{number}" for number in range(4)), *(f"up.{number}" for number in range(3))],
    )
