"""`compare`: the usual strategies beside ours, predicted or also run, on one model or several."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import pandas as pd

from memviz.core.graph import Graph
from memviz.core.plan import Plan, as_plan
from memviz.core.setup import TORCH
from memviz.measuring.harness import Bench
from memviz.measuring.measurement import Measurement, Training
from memviz.models import graph_of, several, trace_for
from memviz.planning.frontier import classic_profiles, profile_table
from memviz.planning.modules.peers import EVERY_BLOCK, peer_plans
from memviz.planning.search import STRATEGY, search_plan
from memviz.simulation.profile import Profile, simulate
from memviz.sources import as_pair
from memviz.support.errors import UsageError
from memviz.support.files import FilePath
from memviz.support.table import Table
from memviz.support.units import parse_count

AT_THE_SAME_PEAK = f"{STRATEGY}, at every block's peak"
_TIMED_STEPS = 5


def compare(
    graph: Any,
    effort: str = "normal",
    *,
    plans: Mapping[str, Plan | FilePath] | None = None,
    measure: bool = False,
    progress: bool = True,
    **options: Any,
) -> Table:
    """The framework's usual strategies, the model's own plan, your `plans` by name, and ours.

    `graph` is a graph, a model, or a (model, inputs) pair. Given a list or a dictionary of those,
    the rows are by model and then by strategy. `options` are those of `trace`.

    With `measure`, each plan is also run as `mv.measure` does it, whose settings are then taken.
    """
    if models := several(graph):
        options |= {"plans": plans, "measure": measure, "progress": progress}
        tables = {name: compare(each, effort, **options) for name, each in models.items()}
        said = (line for each in tables.values() for line in each.assumed.splitlines())
        return Table(pd.concat(tables, names=["model"])).assuming(*said)
    model, inputs = as_pair(graph)
    inputs = options.pop("inputs", inputs)
    if measure:
        steps = parse_count(options.pop("steps", _TIMED_STEPS), "steps")
        bench = Bench(model, inputs, None, steps=1, progress=progress, **options)
        profiles = _profiles(bench.graph, plans or {}, effort, progress)
        return _with_runs(_table(profiles), profiles, bench, steps)
    own = trace_for(model, inputs, options) if options or inputs is not None else graph_of(model)
    return _table(_profiles(own, plans or {}, effort, progress))


def _profiles(
    graph: Graph, given: Mapping[str, Plan | FilePath], effort: str, progress: bool
) -> dict[str, Profile]:
    if graph.framework == TORCH:
        profiles = {name: simulate(graph, plan) for name, plan in peer_plans(graph).items()}
    else:
        profiles = classic_profiles(graph)
    if graph.plan.recomputed:
        profiles[graph.plan.strategy] = simulate(graph)
    if taken := given.keys() & {*profiles, STRATEGY, AT_THE_SAME_PEAK}:
        raise UsageError(f"{min(taken)!r} names a row already. Give your plan another name.")
    for name, plan in given.items():  # at this graph's sizes, whatever they were made for
        profiles[name] = Profile(graph, as_plan(plan), graph.allocator)
    least = simulate(graph, search_plan(graph, effort=effort, progress=progress))
    if (peer := profiles.get(EVERY_BLOCK)) and peer.budget_bytes >= least.budget_bytes:
        found = search_plan(graph, peer.budget_bytes, effort, start=[least.plan], progress=progress)
        profiles[AT_THE_SAME_PEAK] = simulate(graph, found)
    return profiles | {STRATEGY: least}


def _table(profiles: dict[str, Profile]) -> Table:
    table, graph = profile_table(profiles.values()), profiles[STRATEGY].given
    table.insert(1, "saving", 1 - table["peak_bytes"] / max(simulate(graph, Plan()).peak_bytes, 1))
    return Table(table.set_axis(list(profiles)).rename_axis("strategy")).assuming(table.assumed)


def _with_runs(table: Table, profiles: dict[str, Profile], bench: Bench, steps: int) -> Table:
    """Another allocator than the framework's cannot be run, and nor can a what-if plan."""
    graph = bench.graph
    plans = {
        name: each.plan
        for name, each in profiles.items()
        if each.allocator == graph.allocator and not (graph.what_if and each.plan.recomputed)
    }
    results = dict(bench.compare(plans, as_checkpoints=True))
    first = next(iter(results.values()))
    said = [f"{first.origin.capitalize()} on {first.device_name}."]
    if not first.planned.rehearsed:
        results = _timed_in_turns(results, bench, steps)
        said[0] += (
            f" A time is the median of {steps} steps, taken in turns, and its spread their range."
        )
    said += _problems(results)
    runs = pd.DataFrame.from_dict({n: _figures(each) for n, each in results.items()}, "index")
    joined = table.drop(columns=["live_bytes", "total_bytes", "plan"]).join(runs)
    return Table(joined.assign(plan=table["plan"])).assuming(*table.assumed.splitlines(), *said)


def _timed_in_turns(
    results: dict[str, Measurement], bench: Bench, steps: int
) -> dict[str, Measurement]:
    runs = (run for each in results.values() for run in (each.plain, each.planned))
    plans = [run.plan for run in runs if run.status == "ok"]
    times = bench.step_times(plans, steps) if plans else {}

    def timed(run: Training) -> Training:
        return replace(run, step_times=tuple(times.get(run.plan, ())))

    return {
        name: replace(each, plain=timed(each.plain), planned=timed(each.planned))
        for name, each in results.items()
    }


def _problems(results: Mapping[str, Measurement]) -> Iterator[str]:
    counting_twice = []
    for name, each in results.items():
        is_in_statistics = replace(each, statistics_error=0.0).status == "ok"
        if each.problem and each.planned.plan.is_bare and is_in_statistics:
            counting_twice.append(name)
        elif each.problem:
            yield f"{name}: {each.problem}"
    if counting_twice:
        yield (
            f"{', '.join(counting_twice)}: PyTorch's own checkpoints update moving statistics "
            "a second time, so those differ. The loss and the gradients are the same."
        )


def _figures(result: Measurement) -> dict[str, Any]:
    run, figures = result.planned, {f"{result.origin}_bytes": result.measured_bytes}
    if run.rehearsed:
        return figures
    return figures | {
        "measured_slowdown": result.slowdown,
        "step_seconds": run.step_seconds,
        "spread_seconds": run.spread_seconds,
        "status": result.status,
    }
