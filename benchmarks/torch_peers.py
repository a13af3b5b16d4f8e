"""PyTorch's own ways to save memory, each beside memviz's plan for the same measured peak."""

import copy
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Annotated, Any, NamedTuple

import torch
import torchvision
import transformers
import typer
from torch._functorch import config as partitioner
from torch.utils.checkpoint import checkpoint, checkpoint_sequential
from torch.utils.flop_counter import FlopCounterMode

import memviz as mv
from benchmarks.common import heading, row, timed
from memviz.frameworks.torch.meters import peak_bytes

MIB = 1 << 20
COMPILE_BUDGETS = (0.5, 0.0)
ROUNDS = 5


class Subject(NamedTuple):
    module: Any
    inputs: dict[str, Any]
    loss: Callable[[Any], Any]
    blocks: list[str]
    targets: tuple[int, ...]
    """Budgets in MiB, for the CPU."""

    @property
    def device(self) -> Any:
        return next(self.module.parameters()).device

    def step(self, model: Any) -> None:
        self.loss(model(**self.inputs)).backward()
        model.zero_grad()
        if self.device.type == "cuda":
            torch.cuda.synchronize()

    def peak(self, model: Any) -> int:
        self.step(model)
        return peak_bytes(partial(self.step, model), self.device)

    def backward_flops(self, model: Any) -> int:
        """Of matrix products and convolutions, with all that is recomputed."""
        loss = self.loss(model(**self.inputs))
        with FlopCounterMode(display=False) as counter:
            loss.backward()
        model.zero_grad()
        return counter.get_total_flops()

    def slowdown(self, model: Any) -> float:
        """Against the plain step, the two taking turns."""
        pairs = [
            [timed(partial(self.step, each))[1] for each in (model, self.module)]
            for _ in range(ROUNDS)
        ]
        return statistics.median(ours / plain for ours, plain in pairs) - 1


def resnet50(device: str) -> Subject:
    batch, module = 8 if device == "cpu" else 128, torchvision.models.resnet50().to(device)
    labels = torch.randint(1000, (batch,), device=device)
    return Subject(
        module,
        {"x": torch.randn(batch, 3, 224, 224, device=device)},
        partial(torch.nn.functional.cross_entropy, target=labels),
        [path for path, each in module.named_modules() if type(each).__name__ == "Bottleneck"],
        (316, 280),
    )


def gpt2(device: str) -> Subject:
    module = transformers.GPT2LMHeadModel(transformers.GPT2Config()).to(device)
    tokens = torch.randint(50257, (2, 256) if device == "cpu" else (8, 1024), device=device)
    inputs = {"input_ids": tokens, "labels": tokens, "use_cache": False}
    blocks = [f"transformer.h.{number}" for number in range(12)]
    return Subject(module, inputs, lambda output: output.loss, blocks, (770,))


class InSegments(torch.nn.Module):
    def __init__(self, subject: Subject, segments: int) -> None:
        super().__init__()
        net, self.segments = subject.module, segments
        stem = torch.nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool)
        head = torch.nn.Sequential(net.avgpool, torch.nn.Flatten(), net.fc)
        self.layers = torch.nn.Sequential(stem, *map(net.get_submodule, subject.blocks), head)

    def forward(self, x: Any) -> Any:
        return checkpoint_sequential(self.layers, self.segments, x, use_reentrant=False)


def peers(subject: Subject, backend: str) -> Iterator[tuple[str, Any]]:
    model = copy.deepcopy(subject.module)
    for block in map(model.get_submodule, subject.blocks):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)
    yield "Every block checkpointed", model

    if hasattr(model := copy.deepcopy(subject.module), "gradient_checkpointing_enable"):
        model.gradient_checkpointing_enable()
        yield "`gradient_checkpointing_enable`", model
    else:
        counts = range(2, len(subject.blocks) + 3)
        best = min((InSegments(subject, count) for count in counts), key=subject.peak)
        yield f"`checkpoint_sequential`, best count ({best.segments})", best

    for budget in COMPILE_BUDGETS if backend != "none" else ():
        torch.compiler.reset()
        with partitioner.patch(activation_memory_budget=budget):
            yield (
                f"`torch.compile`, budget {budget:g}",
                torch.compile(subject.module, backend=backend),
            )


def compare(subject: Subject, backend: str) -> None:
    graph = mv.trace(subject.module, subject.inputs, loss=subject.loss)
    plain_flops = subject.backward_flops(subject.module)
    with FlopCounterMode(display=False) as counter:
        subject.step(subject.module)

    def cells(model: Any, peak: int) -> list[str]:
        extra = (subject.backward_flops(model) - plain_flops) / counter.get_total_flops()
        return [f"{peak / MIB:,.1f}", f"{extra:+.1%}", f"{subject.slowdown(model):+.0%}"]

    def ours(plan: mv.Plan) -> list[str]:
        model, predicted = mv.apply(subject.module, plan), mv.simulate(graph, plan).peak_bytes
        return [f"{predicted / MIB:,.1f}", *cells(model, subject.peak(model))]

    least = mv.search_plan(graph, progress=False)

    def within(budget: int) -> list[str]:
        budget = max(budget, mv.simulate(graph, least).peak_bytes)
        return ours(mv.search_plan(graph, budget, start=[least], progress=False))

    where = torch.cuda.get_device_name() if subject.device.type == "cuda" else "the CPU"
    heading(
        f"{graph.name}, batch {graph.batch}, on {where}",
        *("Peak", "FLOPs", "Time", "memviz: predicted", "Peak", "FLOPs", "Time"),
    )
    plain = subject.peak(subject.module)
    row("Plain, and memviz's hooks alone", f"{plain / MIB:,.1f}", "", "", *ours(mv.Plan()))
    for name, model in peers(subject, backend):
        peak = subject.peak(model)
        row(name, *cells(model, peak), *within(peak))
    for target in subject.targets if subject.device.type == "cpu" else ():
        row(f"A budget of {target} MiB", "", "", "", *within(target * MIB))
    row("The least memory", "", "", "", *ours(least))


def main(
    names: Annotated[list[str] | None, typer.Argument(help="resnet50, gpt2")] = None,
    device: str = "cpu",
    backend: Annotated[str, typer.Option(help="Of torch.compile, or none.")] = "inductor",
) -> None:
    for name in names or ("resnet50", "gpt2"):
        compare({"resnet50": resnet50, "gpt2": gpt2}[name](device), backend)


if __name__ == "__main__":
    typer.run(main)
