"""Predictions for four cards against rehearsals of the same loop, plain and planned."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

import memviz as mv
from benchmarks import torch_hooks, torch_subjects
from benchmarks.common import heading, row
from benchmarks.torch_accuracy import FULL_SIZE, NETWORKS
from memviz.frameworks import worker
from memviz.frameworks.torch import rehearsal
from memviz.support.cards import card_named

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from torch_networks import Case, peaks_on_the_card

CARDS = ("T4", "A100-80GB", "RTX 4090", "H100")
OPTIMIZERS = {"adamw": torch.optim.AdamW, "adafactor": torch.optim.Adafactor}


def _of_subject(build: Callable[[], Any]) -> Any:
    return Case(*build()[:3])


def _of_the_zoo(name: str) -> Any:
    workload = mv.zoo.workload(name)
    return Case(workload.model, workload.inputs, lambda output: output.loss)


BUILDERS: dict[str, Callable[[], Any]] = {
    **{name: partial(build, 32, 224) for name, build in FULL_SIZE.items()},
    **{name: partial(build, 16) for name, build in NETWORKS.items()},
    "peers' GPT-2": partial(_of_subject, partial(torch_subjects.gpt2, "cpu")),
    "peers' Llama": partial(_of_subject, partial(torch_subjects.llama, "cpu")),
    "hooks' Llama": partial(_of_subject, torch_hooks.llama),
    "hooks' ResNet": partial(_of_subject, torch_hooks.resnet),
    "Llama 3 8B": partial(_of_the_zoo, "torch:llama-3-8b"),
    "Llama 3 8B, LoRA": partial(_of_the_zoo, "torch:llama-3-8b-lora"),
}


def rehearsed(name: str, plans: list[mv.Plan], optimizer: str, autocast: Any) -> Iterator[Any]:
    rehearsal.begin()
    case = BUILDERS[name]()
    for plan in plans:
        prepare = partial(mv.apply, plan=plan) if plan.recomputed else None
        yield peaks_on_the_card(case, OPTIMIZERS[optimizer], prepare, autocast=autocast)


def main(
    names: Annotated[list[str] | None, typer.Argument(help="Of networks.")] = None,
    gpu: Annotated[list[str] | None, typer.Option()] = None,
    optimizer: str = "adamw",
    autocast: str | None = None,
) -> None:
    cards, dtype = gpu or CARDS, autocast and getattr(torch, autocast)
    options = {"optimizer": OPTIMIZERS[optimizer], "autocast": dtype, "keep_output": True}
    cells: dict[str, list[str]] = {name: [] for name in names or BUILDERS}
    for card in cards:
        for name, own in cells.items():
            case = BUILDERS[name]()
            graph = mv.trace(case.module, case.inputs, loss=case.loss, gpu=card, **options)
            plans = [mv.Plan(), mv.search_plan(graph, effort="quick", progress=False)]
            job = partial(rehearsed, name, plans, optimizer, dtype)
            found = worker.stream(
                job, rehearsal.environment(card_named(card).endless), 600, shared=True
            )
            pairs = zip(
                (mv.simulate(graph, each).iteration_within(None) for each in plans),
                found,
                strict=True,
            )
            own += [
                f"{ours.allocated_bytes / allocated - 1:+z.1%}, "
                f"{ours.reserved_bytes / reserved - 1:+z.1%}"
                for ours, (allocated, reserved) in pairs
            ]
            print(card, name, *own[-2:], sep="  ", file=sys.stderr)
    kinds = (f"{card}, {kind}" for card in cards for kind in ("plain", "planned"))
    heading("Predicted against rehearsed: allocated, reserved", *kinds)
    for name, own in cells.items():
        row(name, *own)


if __name__ == "__main__":
    typer.run(main)
