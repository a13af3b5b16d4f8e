"""`confirm`: one saving as it is predicted, rehearsed and measured on the card at hand."""

from typing import Any

import pandas as pd

from memviz.core.plan import Plan, as_plan
from memviz.core.setup import TORCH
from memviz.core.timeline import OPTIMIZER, Timeline
from memviz.frameworks import dispatch
from memviz.measuring.harness import measure
from memviz.models import open_workload, trace_for
from memviz.planning.search import search_plan
from memviz.simulation.profile import simulate
from memviz.support.cards import card_named, known_cards
from memviz.support.errors import DeviceError, UsageError
from memviz.support.files import FilePath
from memviz.support.table import Table

_WITHOUT_A_CARD = "T4"
_FIGURES = ("allocated", "reserved")


def confirm(
    model: Any,
    inputs: Any = None,
    plan: Plan | FilePath | None = None,
    *,
    progress: bool = True,
    **options: Any,
) -> Table:
    """A PyTorch iteration with and without the plan, in each of the three ways that can be had.

    It is for `gpu=`, or else this machine's card, or else a T4. Without a plan, a quick search
    finds the least memory. The lines under the table say what is missing, and why.
    """
    workload = open_workload(model, inputs, options, plan)
    if (framework := dispatch.framework_of(workload)).name != TORCH:
        raise UsageError(f"Only PyTorch can be rehearsed. For {framework.title}, use `measure`.")
    here, why_not = framework.choose_device("auto")
    is_real = here.is_cuda and not here.is_stand_in
    own = next((each.name for each in known_cards() if is_real and here.is_a(each)), None)
    gpu = workload.gpu or (own if is_real else _WITHOUT_A_CARD)
    workload = workload.changed(gpu=gpu, device="cuda").usually(fixed="length")
    graph = trace_for(workload, None, {})
    plan = search_plan(graph, effort="quick", progress=progress) if plan is None else as_plan(plan)
    plans = {"no plan": Plan(), "planned": plan.as_applied()}
    plain, planned = (simulate(graph, each).iteration for each in plans.values())
    found: dict[str, list[Timeline | None]] = {"predicted": [plain, planned]}
    said = [f"{', '.join([graph.name, *graph.sizes_in_words])}."]
    if plain.steps.phases[plain.peak_step] == OPTIMIZER:
        said.append(
            "The peak is in the optimizer's step, which no plan lowers. Try a larger batch=."
        )
    has_card = is_real and (gpu is None or here.is_a(card_named(gpu)))
    obstacles = {
        "rehearsed": "" if gpu else f"memviz does not know the {here.name}.",
        "measured": "" if has_card else why_not or f"this machine has no {gpu}.",
    }
    for origin, obstacle in obstacles.items():
        try:
            if obstacle:
                raise DeviceError(obstacle)
            settings = {"rehearse": True, "steps": 1} if origin == "rehearsed" else {}
            result = measure(workload, None, plan, progress=progress, **settings)
        except DeviceError as error:
            said.append(f"Not {origin}: {error}")
            continue
        found[origin] = [result.plain.timeline, result.planned.timeline]
        said += [f"{origin.capitalize()} on {result.device_name}.", result.plain.problem]
        said.append(result.problem)
        if result.slowdown is not None and result.status == "ok":
            said.append(f"It trains the same, and a step takes {result.slowdown:+.0%} time.")
    columns = {
        f"{origin}_bytes": [e and getattr(e, f"{n}_bytes") for n in _FIGURES for e in timelines]
        for origin, timelines in found.items()
    }
    rows = pd.MultiIndex.from_product([_FIGURES, list(plans)], names=["peak", "run"])
    return Table(columns, index=rows, dtype="Int64").assuming(*said, graph.assumed)
