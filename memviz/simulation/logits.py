"""Telling when the scores over a vocabulary hold the peak, which no plan can help."""

import numpy as np

from memviz.core.graph import Graph
from memviz.core.tensor_types import TensorType
from memviz.core.timeline import Use
from memviz.simulation.profile import Profile
from memviz.support.units import format_size

_LEAST_SHARE = 0.4
_LEAST_CLASSES = 256
_LOSSES = ("nll_loss_forward", "nll_loss2d_forward")


def scores_over_many_classes(graph: Graph) -> TensorType | None:
    scores = (graph.type_of(e.inputs[0]) for e in graph.topology.forward if e.kind in _LOSSES)
    wide = (each for each in scores if len(each.shape) > 1 and each.shape[1] >= _LEAST_CLASSES)
    return max(wide, key=lambda kind: kind.elements, default=None)


def remark_on_logits(profile: Profile) -> list[str]:
    """One sentence with the way out, or none."""
    graph, timeline = profile.graph, profile.timeline
    if not (widest := scores_over_many_classes(graph)):
        return []
    classes, buffers, rows = widest.shape[1], timeline.buffers, timeline.peak_rows
    rows = rows[~np.isin(buffers.names.codes[rows], graph.topology.gradients)]
    nbytes = sum(
        int(buffers.nbytes[row])
        for row, (shape, _) in zip(rows.tolist(), buffers.types.take(rows), strict=True)
        if shape and classes in shape and 0.5 < np.prod(shape) / widest.elements < 2
    )
    others = int(buffers.nbytes[rows[buffers.roles[rows] != Use.WEIGHT_GRADIENT]].sum())
    if nbytes < _LEAST_SHARE * max(others, 1):
        return []
    return [
        f"The logits and their gradients hold {format_size(nbytes)} of the step's peak of "
        f"{format_size(profile.peak_bytes)}, and no plan can lower that. A chunked loss can, such "
        "as `F.linear_cross_entropy` with `options=`: it never has all the logits at once."
    ]
