"""What a plan costs for each operator, on steps so small that Python is all there is to time.

A GPU that waits for its next kernel feels this cost in full.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torchvision.models.resnet import BasicBlock

import memviz as mv
from benchmarks.common import heading, interleaved, row
from benchmarks.torch_subjects import Subject
from memviz.frameworks.torch.hooks import QuickMode
from memviz.frameworks.torch.model.scope import following_calls

ROUNDS = 40


def llama() -> Subject:
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=32, num_hidden_layers=8, use_cache=False, **sizes)
    tokens, blocks = torch.randint(32, (2, 8)), [f"model.layers.{n}" for n in range(8)]
    inputs = {"input_ids": tokens, "labels": tokens}
    return Subject(transformers.LlamaForCausalLM(config), inputs, lambda out: out.loss, blocks)


def resnet() -> Subject:
    module = torch.nn.Sequential(*(BasicBlock(4, 4) for _ in range(24)))
    for block in module:
        block.relu.inplace = False  # a selective policy refuses writes to what it keeps
        block.__class__ = _WithoutWrites
    return Subject(module, {"input": torch.randn(2, 4, 4, 4)}, torch.sum, list(module._modules))


class _WithoutWrites(BasicBlock):
    def forward(self, x: Any) -> Any:
        return self.relu(x + self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))))


class _HandingOn(QuickMode):
    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return operator._op(*args, **kwargs or {})


class WithIdleHooks(torch.nn.Module):
    def __init__(self, module: Any) -> None:
        super().__init__()
        self.module = module

    def forward(self, **inputs: Any) -> Any:
        saving = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda each: each)
        with following_calls(lambda _: None, lambda: None), saving, _HandingOn():
            return self.module(**inputs)


def contenders(subject: Subject, graph: mv.Graph) -> dict[str, tuple[Any, mv.Plan]]:
    products = {"mm", "convolution", "attention"} & {each.kind for each in graph.topology.forward}
    whole = mv.module_plan(graph, subject.blocks)
    same = mv.module_plan(graph, subject.blocks, keep=sorted(products))
    return {
        "`checkpoint`": (subject.checkpointed(), replace(whole, is_bare=True)),
        "Selective, keeping products": (
            subject.checkpointed(selective=True),
            replace(same, is_bare=True),
        ),
        "memviz: that plan, applied": (mv.apply(subject.module, same), same.as_applied()),
        "memviz: that plan, exported": (subject.exported(graph, same), same),
        "memviz: whole blocks, exported": (subject.exported(graph, whole), whole),
    }


def main() -> None:
    torch.set_num_threads(1)
    for build in (llama, resnet):
        subject = build()
        graph = subject.graph()
        models, count = contenders(subject, graph), graph.topology.forward_count
        heading(
            f"{build.__name__}: extra µs for each of {count} operators", "Measured", "Estimated"
        )
        steps = [partial(subject.step, each) for each, _ in [(subject.module, 0), *models.values()]]
        idle = partial(subject.step, WithIdleHooks(subject.module))
        plain, *others, floor = interleaved([*steps, idle], ROUNDS)
        for (name, (_, plan)), seconds in zip(models.items(), others, strict=True):
            extra = mv.simulate(graph, plan).seconds - mv.simulate(graph).seconds
            row(name, f"{1e6 * (seconds - plain) / count:.0f}", f"{1e6 * extra / count:.0f}")
        row(
            "The hooks that `apply` needs, doing nothing",
            f"{1e6 * (floor - plain) / count:.0f}",
            "",
        )


if __name__ == "__main__":
    main()
