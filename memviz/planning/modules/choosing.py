"""Plans that recompute PyTorch modules as `torch.utils.checkpoint` does, whole or selectively."""

from collections.abc import Iterator
from dataclasses import replace

from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.core.topology import Mask
from memviz.planning.modules.blocks import Blocks
from memviz.planning.modules.divisions import divisions
from memviz.planning.modules.tree import ModuleTree
from memviz.simulation.logits import remark_on_logits
from memviz.simulation.profile import Profile, budget_in_words, simulate
from memviz.support.collector import without_collecting
from memviz.support.errors import BudgetError
from memviz.support.patterns import Patterns
from memviz.support.units import Size, format_size, parse_size

CLOSE = 1.05
"""Two peaks within this factor are the same promise."""


@without_collecting()  # a deep model's short lists would set off a pass over PyTorch's objects
def module_plan(
    graph: Graph,
    modules: Patterns = (),
    budget: Size | None = None,
    *,
    keep: Patterns = (),
    whole: bool = False,
    compiled: bool = False,
) -> Plan:
    """Recompute each of these modules from its inputs; by default, the model's blocks.

    Within them, the matrix products, convolutions and attention that `keep` matches are kept. With
    a `budget` it is the quickest such plan that fits, or the quickest that recomputes modules
    `whole`. The figures are those of the exported checkpoints, unless a module cannot have one.

    A model that will be `compiled` has no Python and fuses its small operators, so for that the
    plan has the fewest FLOPs instead.
    """
    given, graph = graph, graph if budget is None else graph.as_budgeted
    tree, always_kept = ModuleTree(graph), graph.select(keep)
    if modules:
        choices = [Blocks(graph, tree, tree.matching(modules), always_kept)]
    else:
        choices = default_blocks(graph, tree, always_kept)
    if budget is None:
        return _with_shortfall(simulate(graph, choices[-1].whole))
    limit = parse_size(budget)
    found = [each for blocks in choices for each in _within(graph, blocks, limit, whole)]
    if not found:
        least = min((simulate(graph, each.least) for each in choices), key=lambda e: e.peak_bytes)
        advice = remark_on_logits(least) or ["Name other modules, or use `search_plan`."]
        raise BudgetError(
            f"Recomputing whole modules reaches {budget_in_words(least)}, not "
            f"{format_size(limit)}. {advice[0]}"
        )
    best = min(found, key=lambda e: (e.recompute if compiled else e.seconds, len(e.plan.kept)))
    return _with_shortfall(best if graph is given else simulate(given, best.plan))


def default_blocks(graph: Graph, tree: ModuleTree, always_kept: Mask) -> list[Blocks]:
    """The numbered modules, then the best division of the model if its peak is clearly lower."""
    numbered = tree.matching(())
    safe = tuple(each for each in numbered if not tree.hazard(each))
    ways = dict.fromkeys([safe or numbered, *divisions(graph, tree)])
    choices = [Blocks(graph, tree, segments, always_kept) for segments in ways]
    peaks = [each.whole_peak for each in choices]
    if peaks[0] <= CLOSE * min(peaks):
        return choices[:1]
    return [choices[0], choices[peaks.index(min(peaks))]]


def _within(graph: Graph, blocks: Blocks, limit: int, whole: bool) -> Iterator[Profile]:
    if not whole:
        yield from (
            simulate(graph, each) for each in dict.fromkeys(blocks.selectively_within(limit))
        )
    if (plan := blocks.wholly_within(limit)) is not None:
        yield simulate(graph, plan)


def _with_shortfall(profile: Profile) -> Plan:
    graph, plan, exported = profile.given, profile.plan, profile.peak_bytes
    applied = simulate(graph, plan.as_applied()).peak_bytes
    if applied <= CLOSE * exported:
        return plan
    return replace(
        plan,
        shortfall=f"Applied, this plan for {graph.name} keeps operators that only a checkpoint can "
        f"run again, and so takes {format_size(applied)} at batch {graph.batch}. The code from "
        f"`to_checkpoint_code` takes the {format_size(exported)} that is predicted for it.",
    )
