"""What is predicted from a run: what would help it, and what it would take on a card."""

from memviz.core.graph import Graph
from memviz.core.run import Run
from memviz.core.timeline import EVALUATION, LOADING
from memviz.core.ways import Ways
from memviz.simulation.profile import simulate
from memviz.sizing.capacity import Capacity
from memviz.sizing.traces import Retrace, Traces
from memviz.sizing.ways_out import ways_for
from memviz.support.units import format_size

_BY_PHASE = {
    LOADING: "narrower or quantized weights, less data on the card, or sharding over more cards",
    EVALUATION: (
        "a smaller batch in evaluation, under `torch.no_grad()`, and moving its outputs to the CPU "
        "as they come (for `Trainer`: eval_accumulation_steps)"
    ),
}


def ways_within(graph: Graph, room: int, retrace: Retrace, *, whole: bool) -> Ways:
    """Runs in the script's process, which has the model."""
    return ways_for(Traces(graph, retrace), Capacity.of(room), whole=whole)


def advice_for(run: Run, phase: str) -> str:
    """A step that would fit by itself is not what has failed."""
    if run.ways and run.ways.cheapest in (None, *run.ways.rows) and run.ways.top():
        return run.ways.top()
    usual = "a smaller batch, or freeing what the holders above do not need"
    return f"What would help: {_BY_PHASE.get(phase, usual)}."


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
