"""PyTorch's own ways to save memory, each beside memviz's plan for the same measured peak."""

import copy
import statistics
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from typing import Annotated, Any, NamedTuple

import torch
import typer
from torch._functorch import config as partitioner
from torch.utils.checkpoint import checkpoint_sequential

import memviz as mv
from benchmarks.common import heading, keep_freed_memory, row, timed
from benchmarks.torch_subjects import Subject, gpt2, llama, resnet50, small_llama, unet, vit
from benchmarks.torch_trackers import compare_trackers

MIB = 1 << 20
COMPILE_BUDGET, EXPORTED_SHARE, NOTABLE_SPARE = 0.5, 0.7, 0.03
TOLERANCE, STEADY, MOST_TURNS = 0.05, 0.06, 2


class Entry(NamedTuple):
    model: Any
    peak: int
    estimate: float | None = None


class InSegments(torch.nn.Module):
    def __init__(self, subject: Subject, segments: int) -> None:
        super().__init__()
        net, self.segments = subject.module, segments
        stem = torch.nn.Sequential(net.conv1, net.bn1, net.relu, net.maxpool)
        head = torch.nn.Sequential(net.avgpool, torch.nn.Flatten(), net.fc)
        self.layers = torch.nn.Sequential(stem, *map(net.get_submodule, subject.blocks), head)

    def forward(self, x: Any) -> Any:
        return checkpoint_sequential(self.layers, self.segments, x, use_reentrant=False)


def peers(subject: Subject) -> Iterator[tuple[str, Any]]:
    yield "Every block", subject.checkpointed()
    yield "Selective, keeping products", subject.checkpointed(selective=True)
    if hasattr(subject.module, "gradient_checkpointing_enable"):
        (model := copy.deepcopy(subject.module)).gradient_checkpointing_enable()
        yield "`gradient_checkpointing_enable`", model
    elif hasattr(subject.module, "maxpool"):
        counts = range(2, len(subject.blocks) // 2 + 2)
        best = min((InSegments(subject, count) for count in counts), key=subject.peak)
        yield f"`checkpoint_sequential`, best count ({best.segments})", best


def contests(
    subject: Subject, backend: str, effort: str
) -> Iterator[tuple[str, Entry | None, Entry]]:
    """A peer, if there is one, and ours."""
    graph = subject.graph()
    least = mv.search_plan(graph, effort=effort, progress=False)

    def entry(model: Any, plan: mv.Plan | None = None) -> Entry:
        subject.step(model)  # it may have to compile
        return Entry(model, subject.peak(model), plan and mv.simulate(graph, plan).slowdown)

    @cache
    def applied(plan: mv.Plan) -> Entry:
        return entry(mv.apply(subject.module, plan), plan)

    @cache
    def within(mib: float) -> mv.Plan:
        budget = max(int(mib * MIB), mv.simulate(graph, least).peak_bytes)
        return mv.search_plan(graph, budget, effort, start=[least], progress=False)

    def compiled(budget: int) -> Entry:
        plan = mv.module_plan(graph, budget=budget, compiled=True)
        return entry(torch.compile(subject.exported(graph, plan), backend=backend))

    for name, peer in peers(subject):
        yield name, (theirs := entry(peer)), applied(within(round(theirs.peak / MIB, 1)))
    if backend != "none":
        torch.compiler.reset()
        with partitioner.patch(activation_memory_budget=COMPILE_BUDGET):
            theirs = entry(torch.compile(copy.deepcopy(subject.module), backend=backend))
        eager_least = mv.simulate(graph, mv.module_plan(graph)).peak_bytes
        ours = compiled(budget := max(theirs.peak, eager_least))
        # A budget is for the eager step, so what the compiler leaves of it goes to a second try.
        if (spare := theirs.peak - ours.peak) > NOTABLE_SPARE * theirs.peak:
            ours = looser if (looser := compiled(budget + spare)).peak <= theirs.peak else ours
        yield f"Both compiled: budget {COMPILE_BUDGET}, and our export", theirs, ours
    yield "The least memory", None, applied(least)
    with suppress(mv.BudgetError):
        plan = mv.module_plan(graph, budget=int(EXPORTED_SHARE * mv.simulate(graph).peak_bytes))
        ours = subject.exported(graph, plan)
        yield f"Exported for {EXPORTED_SHARE:.0%} of the peak", None, entry(ours, plan)


def slowdowns_of(subject: Subject, models: list[Any], rounds: int) -> tuple[float, list[float]]:
    """The machine's speed drifts, so each step is held against the two plain ones around it.

    Those count whose plain steps agree best. A model gets further turns until enough of them do.
    """

    def seconds(model: Any) -> float:
        return timed(partial(subject.step, model))[1]

    plain, samples = [seconds(subject.module)], [[] for _ in models]
    for _ in range(MOST_TURNS * rounds):
        steady = (sum(drift <= STEADY for drift, _ in own) for own in samples)
        pending = [at for at, count in enumerate(steady) if count < rounds]
        for pair in (pending[at : at + 2] for at in range(0, len(pending), 2)):
            own = {at: seconds(models[at]) for at in pair}
            plain.append(seconds(subject.module))
            around = statistics.mean(plain[-2:])
            for at, each in own.items():
                samples[at].append((abs(plain[-1] - plain[-2]) / around, each / around))
    ratios = (statistics.median(ratio for _, ratio in sorted(own)[:rounds]) for own in samples)
    return statistics.median(plain), [each - 1 for each in ratios]


def compare(name: str, subject: Subject, backend: str, effort: str, rounds: int) -> list[float]:
    """Returns the error of each estimate."""
    rows = list(contests(subject, backend, effort))
    entries = {id(each): each for _, *both in rows for each in both if each}
    plain, measured = slowdowns_of(subject, [each.model for each in entries.values()], rounds)
    slowdowns = dict(zip(entries, measured, strict=True))

    def cells(each: Entry | None) -> list[str]:
        return [f"{each.peak / MIB:,.1f}", f"{slowdowns[id(each)]:+z.0%}"] if each else ["", ""]

    title = f"{name}: {subject.peak(subject.module) / MIB:,.1f} MiB, {plain:.2f} s"
    heading(title, "Peak", "Time", "memviz: peak", "Time", "Estimated")
    for label, theirs, ours in rows:
        estimate = "" if ours.estimate is None else f"{ours.estimate:+z.0%}"
        row(label, *cells(theirs), *cells(ours), estimate)
    return [e.estimate - slowdowns[key] for key, e in entries.items() if e.estimate is not None]


def main(
    names: Annotated[
        list[str] | None, typer.Argument(help="resnet50, gpt2, llama, vit, unet, trackers")
    ] = None,
    device: str = "cpu",
    backend: Annotated[str, typer.Option(help="Of torch.compile, or none.")] = "inductor",
    effort: str = "quick",
    rounds: int = 5,
) -> None:
    keep_freed_memory()
    subjects, errors = {each.__name__: each for each in (resnet50, gpt2, llama, vit, unet)}, []
    for name in names or (*subjects, "trackers"):
        if name == "trackers":
            compare_trackers(small_llama, [(2, 128), (4, 512)])
        else:
            errors += compare(name, subjects[name](device), backend, effort, rounds)
    close = sum(abs(each) <= TOLERANCE for each in errors)
    print(f"\n{close} of {len(errors)} estimates are within {100 * TOLERANCE:.0f} points.")


if __name__ == "__main__":
    typer.run(main)
