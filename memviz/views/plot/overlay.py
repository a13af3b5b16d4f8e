"""A recorded iteration over a predicted one.

Their steps are not the same, so each phase is laid out by the share of its bytes allocated so far.
"""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import NDArray

from memviz.core.timeline import BACKWARD, FORWARD, OPTIMIZER, Timeline
from memviz.core.topology import NOBODY, Integers
from memviz.measuring.measurement import Measurement, Training
from memviz.simulation.profile import Profile
from memviz.support.errors import UsageError
from memviz.support.units import format_size
from memviz.views.geometry import Band
from memviz.views.plot.frame import axes_for, bytes_axis, legend, mark_bands
from memviz.views.plot.style import INK, MUTED, STRATEGY_LOOKS, styled

_BANDS = (Band(FORWARD, 0, 35), Band(BACKWARD, 35, 85), Band(OPTIMIZER, 85, 100))


@styled()
def overlay(
    measured: Measurement | Training | Timeline,
    predicted: Profile | Timeline | None = None,
    *,
    ax: Axes | None = None,
) -> Axes:
    """The allocated bytes of a real iteration, over those predicted for it.

    A measurement has both, and its planned run is drawn. Give a snapshot with its profile: of its
    iterations, the one with the peak is drawn.
    """
    real, expected = _pair(measured, predicted)
    seen = "rehearsed" if real.origin.rehearsed else "measured"
    curves = {"predicted": _by_phase(expected), seen: _by_phase(real)}
    rows = [
        pd.DataFrame({"source": name, "position": along, "allocated_bytes": heights})
        for name, (along, heights) in curves.items()
    ]
    ax = axes_for(ax, pd.concat(rows, ignore_index=True), above=real.findings())
    peaks = {name: int(heights.max()) for name, (_, heights) in curves.items()}
    highest = max(real.reserved_bytes, expected.reserved_bytes)
    scale = bytes_axis(ax.yaxis, "Allocated memory", highest)

    def label(name: str, timeline: Timeline) -> str:
        return f"{name} ({timeline.origin.device.upper()}): {format_size(peaks[name])}"

    (along, heights), colour = curves["predicted"], STRATEGY_LOOKS["sharing"].colour
    style: dict[str, Any] = {"color": colour, "alpha": 0.6, "lw": 0, "step": "pre"}
    ax.fill_between(along, heights / scale, label=label("predicted", expected), **style)
    along, heights = curves[seen]
    ax.step(along, heights / scale, where="pre", color=INK, lw=0.6, label=label(seen, real))
    for name, timeline, ink in (("predicted", expected, colour), (seen, real, MUTED)):
        if (reserved := timeline.reserved_bytes) > timeline.allocated_bytes:
            words = f"reserved, {name}: {format_size(reserved)}"
            ax.axhline(reserved / scale, color=ink, ls="--", lw=0.7, label=words)
    end = max(along.max() for along, _ in curves.values())
    mark_bands(ax, highest / scale, [band for band in _BANDS if band.start < end])
    ax.set(xlim=(0, end), ylim=(0, 1.15 * highest / scale), xticks=[])
    ax.set_xlabel("Progress of each phase (by bytes allocated)")
    legend(ax)
    return ax


def _pair(measured: object, predicted: object) -> tuple[Timeline, Timeline]:
    if isinstance(run := getattr(measured, "planned", measured), Training):
        if run.timeline is None:
            raise UsageError(
                f"This run has no timeline. {run.problem or 'Only PyTorch runs record one.'}"
            )
        measured, predicted = run.timeline, predicted or run.predicted_timeline
    predicted = predicted.iteration if isinstance(predicted, Profile) else predicted
    if not (isinstance(measured, Timeline) and isinstance(predicted, Timeline)):
        raise UsageError("Give a measurement, or a snapshot's timeline and then a profile.")
    if not measured.origin.recorded or predicted.origin.recorded:
        raise UsageError("Give the recorded timeline first, and the predicted one second.")
    return measured, predicted


def _by_phase(timeline: Timeline) -> tuple[NDArray[np.float64], Integers]:
    """Positions and bytes. An iteration begins with the first forward step after another pass."""
    buffers, phases = timeline.buffers, timeline.steps.phases
    names = np.array(phases.values)[phases.codes]
    is_late = np.isin(names, (BACKWARD, OPTIMIZER))
    iterations = np.cumsum(np.append(False, is_late[:-1] & ~is_late[1:]))
    is_shown = iterations == iterations[timeline.peak_step]
    is_new = (buffers.overwritten == NOBODY) & (buffers.starts > 0)
    made = np.bincount(buffers.starts[is_new], buffers.nbytes[is_new], len(names)) + 1
    along, heights = [], []
    for phase, start, end in _BANDS:
        if len(steps := np.flatnonzero(is_shown & (names == phase))):
            steps = np.append(steps[0], steps)  # the first also stands at the band's start
            so_far = np.append(0, np.cumsum(made[steps[1:]]))
            along.append(start + (end - start) * so_far / so_far[-1])
            heights.append(timeline.curve[steps])
    if not along:
        raise UsageError(f"{timeline.name} shows no phases. Record it with stacks.")
    return np.concatenate(along), np.concatenate(heights)
