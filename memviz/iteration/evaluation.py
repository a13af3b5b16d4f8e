"""An evaluation after the update: one forward pass after another, and the outputs that they gather.

As in transformers' `Trainer`, each batch's outputs are joined to the earlier ones in a new tensor.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from memviz.core.graph import Graph
from memviz.core.setup import Setup
from memviz.core.timeline import Timeline, Use
from memviz.core.topology import Role
from memviz.iteration.extras import Extra
from memviz.iteration.fsdp import RankStep
from memviz.iteration.kernels import with_kernel_steps
from memviz.support.errors import ShapeError
from memviz.support.units import MOST_BYTES, format_size

_WHOLE = 2
"""So many passes at each end have all their steps. The others only give their outputs."""
_MOST_BATCHES = 500
_REASON = "needed for the evaluation"


@dataclass(frozen=True)
class Evaluation:
    steps: tuple[str, ...] = ()
    extras: tuple[Extra, ...] = ()

    def extras_from(self, start: int) -> Iterator[Extra]:
        last = len(self.steps)
        return (
            e._replace(start=start + e.start, end=start + min(e.end, last)) for e in self.extras
        )


def evaluation_of(graph: Graph, step: Timeline, setup: Setup) -> Evaluation:
    """`graph` and `step` are of one batch without training."""
    if graph.device == "cuda":
        nothing = np.zeros(len(step.buffers), dtype=np.int64)
        step = with_kernel_steps(graph, RankStep(step, nothing > 0, nothing)).timeline
    own, names = step.buffers, step.steps.names.take(np.arange(len(step.steps)))
    outputs = [at for at in graph.topology.outputs or () if graph.elements[at] > 1]
    is_output = np.isin(own.names.codes, outputs)
    # accelerate hands out float32 where autocast has computed in less.
    sizes = 4 * graph.elements[outputs] if setup.autocast else graph.nbytes[outputs]
    if int(sizes.sum()) * setup.eval_samples // graph.batch > MOST_BYTES:
        raise ShapeError(f"The gathered outputs would pass the limit of {format_size(MOST_BYTES)}.")
    is_widened = setup.eval_samples and sizes.sum() > graph.nbytes[outputs].sum()
    inputs = graph.topology.by_role[Role.INPUT].tolist()
    count = math.ceil(setup.eval_samples / graph.batch) or 1 + setup.keep_output
    shown = np.unique(np.linspace(0, count - 1, min(count, _MOST_BATCHES)).astype(int)).tolist()
    shown = sorted({*shown, *range(max(count - _WHOLE, 0), count)})
    lengths = [len(names) + 1 if n < _WHOLE or n >= count - _WHOLE else 2 for n in shown]
    starts = np.cumsum([0, *lengths, lengths[-1]]).tolist()

    steps, extras = list[str](), list[Extra]()

    def add(name: str, nbytes: float, start: int, end: int, role: Use) -> None:
        extras.extend(
            [Extra(name, int(nbytes), int(start), int(end), role, _REASON)] * (int(nbytes) > 0)
        )

    for number, start, end, next_end in zip(shown, starts, starts[1:], starts[2:], strict=False):
        is_whole, last = end - start > 2, end - 1
        steps += [*(names if is_whole else ["a batch's forward pass"]), "gathering"]
        samples = min((number + 1) * graph.batch, setup.eval_samples)
        share = samples / graph.batch - number if samples else 1  # the last batch may be smaller
        for at in inputs:
            add(graph.tensors[at].name, share * graph.nbytes[at], start, end, Use.INPUT)
        # A variable holds the outputs until the next pass replaces them.
        held = next_end - 1 if setup.eval_samples or setup.keep_output else end
        held += bool(setup.eval_samples) and number == 0  # they are all that is gathered so far
        for row in range(len(own)) if is_whole else np.flatnonzero(is_output).tolist():
            born = start + own.starts[row] * is_whole
            until = (last if is_widened else held) if is_output[row] else start + own.ends[row]
            add(own.names[row], share * own.nbytes[row], born, until, Use.SHORT_LIVED)
        for at, nbytes in zip(outputs, sizes.tolist(), strict=True):
            name = graph.tensors[at].name
            add(f"{name} in float32", share * nbytes * is_widened, last - 1, held, Use.SHORT_LIVED)
            gathered = nbytes * samples // graph.batch * (number > 0)
            add(f"{name}, gathered", gathered, last, next_end, Use.OTHER)
    return Evaluation(tuple(steps), tuple(sorted(extras, key=lambda each: each.start)))
