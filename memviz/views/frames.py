"""A Timeline as the canvas takes it: a few figures, and binary columns in stacking order."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from memviz.core.timeline import Timeline, Use
from memviz.core.topology import Integers
from memviz.support.units import format_shape
from memviz.views import geometry
from memviz.views.palette import USE_COLOURS
from memviz.views.scene import VIEWS, Scene

_MOST_DRAWN_AT_ONCE = 8_000
_PREVIEW_STEPS = 1_000


class Frame(NamedTuple):
    names: dict[str, Any]
    """Long lists, which few changes of plan touch. The columns of `drawing` point into them."""
    drawing: dict[str, Any]


def frame_of(scene: Scene, *, editable: bool = False, preview: bool = False) -> Frame:
    """A `preview` of a large timeline has its roles' bands in place of its tensors."""
    timeline, steps, buffers = scene.timeline, scene.timeline.steps, scene.timeline.buffers
    preview = preview and scene.view == "stack" and len(buffers) > _MOST_DRAWN_AT_ONCE
    drawing = {
        "heading": timeline.origin.heading,
        "stepLabel": timeline.origin.step_label,
        "steps": len(steps),
        "peak": timeline.reserved_bytes,
        "peakStep": timeline.peak_step,
        "peakLabel": geometry.peak_label(timeline),
        "ceilings": {
            view: [each.ceiling(), each.ceiling(fitted=True)]
            for view in VIEWS
            for each in [replace(scene, view=view)]
        },
        "hasPool": geometry.has_pool(timeline),
        "editable": editable,
        "preview": preview,
        "room": scene.room,
        "roomLabel": scene.room_label,
        "fits": scene.fits,
        "failures": [each.step for each in timeline.failures],
        "pinnedLabel": scene.pinned_label,
        "stages": [band._asdict() for band in geometry.stage_bands(timeline)],
        "phases": [band._asdict() for band in geometry.phase_bands(timeline)],
        "roleKeys": [{"label": use.label, "colour": USE_COLOURS[use]} for use in Use],
        "legend": [int(use) for use in geometry.roles_in(timeline)],
        "typeTexts": [
            "" if s is None else f"{format_shape(s)} {d}" for s, d in buffers.types.values
        ],
        "reasonTexts": list(buffers.reasons.values),
    }
    columns = _bands(scene) if preview else _curves(scene) | _tensors(timeline)
    drawing["columns"] = _packed(columns)
    return Frame({"steps": steps.names.values, "buffers": buffers.names.values}, drawing)


def _curves(scene: Scene) -> dict[str, Integers]:
    others = {"plain": scene.plain, "pinned": scene.pinned}
    return {"curve": scene.timeline.curve} | {
        name: geometry.aligned_curve(scene.timeline, each) for name, each in others.items() if each
    }


def _tensors(timeline: Timeline) -> dict[str, Integers]:
    buffers, blocks, order = timeline.buffers, timeline.blocks, geometry.stacking_order(timeline)
    by_tensor = {
        "names": buffers.names.codes,
        "types": buffers.types.codes,
        "reasons": buffers.reasons.codes,
        "roles": buffers.roles,
        "starts": buffers.starts,
        "ends": buffers.ends,
        "readers": buffers.last_readers,
        "bytes": buffers.nbytes,
        "floors": geometry.buffer_floors(timeline),
    }
    return {name: column[order] for name, column in by_tensor.items()} | {
        "stepNames": timeline.steps.names.codes,
        "again": timeline.steps.again,
        "blockFloors": geometry.block_floors(timeline),
        "blockBytes": blocks.nbytes,
        "blockStarts": blocks.starts,
        "blockEnds": blocks.ends,
    }


def _bands(scene: Scene) -> dict[str, Integers]:
    """A made-up tensor for each role in each run of steps. Its steps are those of its curves."""
    edges, fullest = geometry.sample_steps(scene.timeline.curve, _PREVIEW_STEPS)
    roles, runs = geometry.roles_in(scene.timeline), np.arange(len(fullest))
    curves = {name: np.maximum.reduceat(each, edges[:-1]) for name, each in _curves(scene).items()}
    return curves | {
        "roles": np.repeat(roles, len(runs)),
        "starts": np.tile(runs, len(roles)),
        "ends": np.tile(runs + 1, len(roles)),
        "bytes": geometry.role_curves(scene.timeline)[:, fullest].ravel(),
    }


def _packed(columns: dict[str, Integers]) -> dict[str, Any]:
    """In one buffer, each in the narrowest type that holds it."""
    narrow = {name: each.astype(f"<{_narrowest(each)}") for name, each in columns.items()}
    return {
        "layout": [[name, each.dtype.str[1:], len(each)] for name, each in narrow.items()],
        "data": b"".join(each.tobytes() for each in narrow.values()),
    }


def _narrowest(column: Integers) -> str:
    largest = column.max(initial=0)
    return next((kind for kind in ("i1", "i2", "i4") if largest <= np.iinfo(kind).max), "f8")
