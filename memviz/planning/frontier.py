"""Memory against time: the whole curve, and the classic strategies beside it."""

from collections.abc import Iterable

from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.planning.bound import is_close, lower_bound
from memviz.planning.classics import CLASSIC_PLANS
from memviz.planning.search import Search
from memviz.simulation.profile import Profile, simulate
from memviz.support.patterns import Patterns
from memviz.support.table import Table

_BUDGETS = 10

ALLOCATOR_STRATEGIES = {
    "no optimization": "none",
    "never freeing": "never-free",
    "in-place only": "in-place",
    "sharing": None,
}
"""Strategies that recompute nothing, with their allocators. None is the framework's own."""


def frontier(
    graph: Graph,
    effort: str = "normal",
    *,
    keep: Patterns = (),
    seed: int = 0,
    progress: bool = True,
) -> Table:
    """The plans found that none beats on both counts: memory falls as `slowdown` grows.

    `gap` is how far a plan's peak lies above `lower_bound_bytes`, which no plan can pass. Where the
    loop keeps the output, `budget_bytes` is the peak with that.
    """
    table = best_plans(graph, effort, keep, seed, progress=progress)
    bound, plans = lower_bound(graph), table.pop("plan")
    gap = table["peak_bytes"] / max(bound, 1) - 1
    if graph.as_budgeted is not graph:
        table["budget_bytes"] = [simulate(graph, each).budget_bytes for each in plans]
    whole = Table(table.assign(lower_bound_bytes=bound, gap=gap, plan=plans))
    whole.attrs = table.attrs | {"hidden": [] if is_close(graph) else ["lower_bound_bytes", "gap"]}
    return whole


def best_plans(
    graph: Graph, effort: str, keep: Patterns = (), seed: int = 0, *, progress: bool
) -> Table:
    """The frontier without its bound, which can take seconds."""
    search, plain = Search(graph, effort, keep, (), seed), simulate(graph, Plan()).peak_bytes
    with search.running(progress):
        search.begin()
        search.find_least()
        least = search.best(0).peak
        for rung in range(1, _BUDGETS + 1):
            share = rung / (_BUDGETS + 1)  # squared, since the curve bends most near the least
            budget = least + int((plain - least) * share * share)
            search.anneal(budget, 0.5 if effort == "quick" else 0.15)
    # The search adds costs up, which on a GPU is not quite the time.
    unbeaten: list[Profile] = []
    for profile in (simulate(graph, search.plan_of(found)) for found in search.unbeaten()):
        while len(unbeaten) > 1 and unbeaten[-1].seconds >= profile.seconds:
            unbeaten.pop()
        unbeaten.append(profile)
    return profile_table(unbeaten)


def classic_profiles(graph: Graph) -> dict[str, Profile]:
    return {
        name: simulate(graph, Plan(), allocator=allocator)
        for name, allocator in ALLOCATOR_STRATEGIES.items()
    } | {name: simulate(graph, classic(graph)) for name, classic in CLASSIC_PLANS.items()}


def profile_table(profiles: Iterable[Profile]) -> Table:
    profiles = list(profiles)
    table = Table([profile.figures() | {"plan": profile.plan} for profile in profiles])
    return table.assuming(*(each.graph.assumed for each in profiles), profiles[0].graph.timed)
