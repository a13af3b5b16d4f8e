"""What is predicted from a run: what would help it, and what it would take on a card."""

from memviz.core.plan import Plan
from memviz.core.run import Run
from memviz.core.timeline import EVALUATION, LOADING
from memviz.planning.search import search_plan
from memviz.simulation.profile import simulate
from memviz.sizing.axes import Axis
from memviz.sizing.capacity import Capacity
from memviz.support.units import format_size

_BY_PHASE = {
    LOADING: "narrower or quantized weights, less data on the card, or sharding over more cards",
    EVALUATION: (
        "a smaller batch in evaluation, under `torch.no_grad()`, and moving its outputs to the CPU "
        "as they come (for `Trainer`: eval_accumulation_steps)"
    ),
}


def advice_for(run: Run, phase: str, *, has_plan: bool) -> str:
    if phase in _BY_PHASE:
        return f"What would help: {_BY_PHASE[phase]}."
    if not (run.graphs and run.room_bytes):
        return "What would help: a smaller batch, with more accumulation."
    graph, capacity = run.graph, Capacity.of(run.room_bytes)
    verdict = capacity.verdict(simulate(graph, Plan()))
    if verdict.fits:
        return "What would help: a smaller batch, or freeing what the holders above do not need."
    least = search_plan(graph, effort="quick")
    ways = []
    if capacity.verdict(simulate(graph, least)).fits:
        finder = "`memviz plan`" if graph.fixed_batch else "`mv.fit`"
        kind = "a stronger" if has_plan else "a"
        ways.append(f"{kind} plan ({finder}, `mv.explore`), with which it fits")
    if not graph.fixed_batch and (batch := Axis(graph).furthest(Plan(), capacity)):
        ways.append(f"batch {batch:,} in place of {graph.batch:,}")
    others = [each for each in verdict.remedies() if not (ways and "recomputation" in each)]
    return f"What would help, as predicted: {'; '.join([*ways, *others])}."


def predicted_for(run: Run, gpu: str) -> str:
    """Of a run on the CPU, whose graphs have that card's kernels."""
    if not run.graphs:
        return f"It ran on the CPU, and has no step to predict. {' '.join(run.untraced.values())}"
    verdict = Capacity.of(gpu).verdict(simulate(run.graph))
    return (
        f"It ran on the CPU. On one {gpu} its step is predicted to take "
        f"{format_size(verdict.needed_bytes)} of {format_size(verdict.room)}, and `mv.fit` gives "
        f"the largest batch. {run.graph.assumed}"
    )
