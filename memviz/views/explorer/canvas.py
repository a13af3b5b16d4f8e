"""The timeline's canvas. Python sends each frame as binary columns; `canvas.js` does the rest."""

from pathlib import Path
from typing import Any

import anywidget
import numpy as np
import traitlets

from memviz.core.graph import Graph
from memviz.core.topology import NOBODY
from memviz.core.units import format_shape
from memviz.views import geometry
from memviz.views.explorer.exploration import Exploration
from memviz.views.palette import USE_COLOURS

_HERE = Path(__file__).parent


class Canvas(anywidget.AnyWidget):  # type: ignore[misc]
    # A widget is one module, and this one needs no build step: its two files are simply joined.
    _esm = "\n".join(
        (_HERE / name).read_text(encoding="utf-8") for name in ("paint.js", "canvas.js")
    )
    _css = (_HERE / "explorer.css").read_text(encoding="utf-8")

    names = traitlets.Dict().tag(sync=True)
    frame = traitlets.Dict().tag(sync=True)
    view = traitlets.Enum(["stack", "pool"], "stack").tag(sync=True)

    def __init__(self, graph: Graph) -> None:
        super().__init__(
            names={
                "tensors": [tensor.name for tensor in graph.tensors],
                "operators": [operator.name for operator in graph.operators],
                "types": _column(graph.topology.tensor_types, "i4"),
                "uses": [
                    {"label": use.label, "colour": colour} for use, colour in USE_COLOURS.items()
                ],
            }
        )

    def show(self, exploration: Exploration) -> None:
        profile, pinned = exploration.profile, exploration.pinned
        lives, order = profile.lifetimes, geometry.stacking_order(profile)
        traced = len(exploration.graph.tensors)
        # Twins count from the end of the operators, as in the schedule.
        nodes = profile.operators + profile.is_rerun * len(profile.graph.operators)
        readers = np.where(lives.last_readers == NOBODY, NOBODY, nodes[lives.last_readers])
        self.frame = {
            "steps": profile.steps,
            "peak": profile.peak_bytes,
            "peakStep": profile.peak_step,
            "plainPeak": exploration.plain.peak_bytes,
            "blocksBytes": int(profile.block_bytes.sum()),
            "room": exploration.room,
            "capacity": str(exploration.state.capacity),
            "types": [f"{format_shape(kind.shape)} {kind.dtype}" for kind in profile.graph.types],
            "copies": [(each.name, each.type) for each in profile.graph.tensors[traced:]],
            "stages": [band._asdict() for band in geometry.stage_bands(profile)],
            "phases": [band._asdict() for band in geometry.phase_bands(profile)],
            "tensors": _column(lives.tensors[order], "i4"),
            "starts": _column(lives.starts[order], "i4"),
            "ends": _column(lives.ends[order], "i4"),
            "uses": _column(lives.uses[order], "i4"),
            "readers": _column(readers[order], "i4"),
            "bytes": _column(lives.nbytes[order], "f8"),
            "floors": _column(geometry.block_floors(profile)[lives.blocks[order]], "f8"),
            "curve": _column(profile.curve, "f8"),
            "plain": _column(geometry.aligned_curve(profile, exploration.plain), "f8"),
            "pinned": pinned and _column(geometry.aligned_curve(profile, pinned), "f8"),
        }


def _column(values: Any, dtype: str) -> dict[str, Any]:
    return {"dtype": dtype, "data": np.asarray(values, dtype=f"<{dtype}").tobytes()}
