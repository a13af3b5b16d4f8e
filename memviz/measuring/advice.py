"""What would help a run that does not fit."""

from memviz.core.plan import Plan
from memviz.core.run import Run
from memviz.core.timeline import EVALUATION, LOADING
from memviz.planning.search import search_plan
from memviz.simulation.profile import simulate
from memviz.sizing.axes import Axis
from memviz.sizing.capacity import Capacity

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
        ways.append(
            f"{'a stronger' if has_plan else 'a'} plan (`mv.fit`, `mv.explore`), with which it fits"
        )
    if not graph.fixed_batch and (batch := Axis(graph).furthest(Plan(), capacity)):
        ways.append(f"batch {batch:,} in place of {graph.batch:,}")
    others = [each for each in verdict.remedies() if not (ways and "recomputation" in each)]
    return f"What would help, as predicted: {'; '.join([*ways, *others])}."
