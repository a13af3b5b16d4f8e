"""Plots of one step: layer sizes, lifetimes, and the memory curve."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.patches import Patch

from memviz.core.plan import Plan
from memviz.core.timeline import Timeline, Use
from memviz.core.topology import Integers
from memviz.models import several
from memviz.structure.stages import stages
from memviz.support.errors import UsageError
from memviz.support.units import Size, format_size, parse_size
from memviz.views import geometry
from memviz.views.palette import FAILS, FITS, PINNED, USE_COLOURS
from memviz.views.plot.frame import axes_for, bytes_axis, legend, mark_bands
from memviz.views.plot.style import FAINT, INK, MUTED, STRATEGY_LOOKS, looks_for, styled
from memviz.views.scene import Scene, scene_of, without_plan
from memviz.views.subjects import Planned, Timed, profile_of, timeline_of
from memviz.views.tables import layers

_MOST_COLUMNS = 1500
_THINNEST_OUTLINED = 1 / 120
_MOST_VECTOR_BARS, _MOST_BARS = 3000, 30_000
_BAND_ROOM = 1.1


@styled()
def sizes(graph: Planned, plan: Plan | None = None, *, ax: Axes | None = None) -> Axes:
    """Each layer's output, with the part that is kept for the backward pass."""
    table = layers(profile := profile_of(graph, plan))
    ax = axes_for(ax, table)
    scale = bytes_axis(ax.yaxis, "Output size", table["bytes"].max())
    for column, use, label in (
        ("bytes", Use.SHORT_LIVED, "not kept"),
        ("kept_bytes", Use.KEPT, "kept for backward"),
    ):
        ax.stairs(
            table[column] / scale, fill=True, color=USE_COLOURS[use], label=label, snap=False, lw=0
        )
    bands = [(s.name, s.operators.start, s.operators.stop) for s in stages(profile.graph)]
    highest = table["bytes"].max() / scale
    mark_bands(ax, highest, [geometry.Band(*each) for each in bands])
    ax.set(xlim=(0, len(table)), ylim=(0, 1.12 * highest))
    ax.set_xlabel("Layer (in order of execution)")
    legend(ax)
    return ax


@styled()
def timeline(
    profile: Timed,
    ax: Axes | None = None,
    *,
    view: str = "stack",
    plain: bool = False,
    pinned: Timed | None = None,
    capacity: Size | None = None,
    iteration: bool = False,
    steps: tuple[int, int] | None = None,
    memory: tuple[Size, Size] | None = None,
) -> Axes:
    """Every tensor's lifetime: stacked up to the memory curve, or in its block of the `pool`.

    `plain` puts the shape without a plan behind it, and `pinned` another profile's curve in front.
    `capacity` draws a card's line, and `iteration` includes the weights and the optimizer, as a
    capacity does for PyTorch. A snapshot's failed request and its verdict stand above the plot.
    `steps` and `memory` are ranges to zoom to.
    """
    scene = scene_of(
        profile, view=view, capacity=capacity, plain=plain, pinned=pinned, iteration=iteration
    )
    shown, peak = scene.timeline, scene.timeline.reserved_bytes
    first, end = steps or (0, len(shown.steps))
    ceiling = scene.ceiling()
    bottom, top = (parse_size(e, least=0) for e in memory) if memory else (0, _BAND_ROOM * ceiling)
    if not (0 <= first < end <= len(shown.steps) and bottom < top):
        raise UsageError(f"A range must rise, and the steps lie from 0 to {len(shown.steps)}.")
    ax = axes_for(ax, shown.tensors(), above=shown.findings())
    scale = bytes_axis(ax.yaxis, f"{shown.origin.heading} memory", top / 1.2)
    present = geometry.roles_in(shown)
    keys: list[Artist] = [Patch(color=USE_COLOURS[use], label=use.label, lw=0) for use in present]
    window = range(int(first), int(end))
    if scene.view == "pool":
        keys.append(Patch(color=FAINT, lw=0, label="idle"))
        _draw_pool(ax, shown, scale, window)
    else:
        _draw_stack(ax, shown, scale, window)
        keys += _draw_others(ax, scene, scale, window)
    levels = [(peak, f"{geometry.peak_label(shown)} {format_size(peak)}", INK, "--")]
    if scene.room is not None:
        colour = {True: FITS, False: FAILS, None: MUTED}[scene.fits]
        levels.append((scene.room, scene.room_label, colour, "-"))
    for nbytes, label, colour, line in levels:
        if bottom <= nbytes <= top:
            keys.append(ax.axhline(nbytes / scale, color=colour, ls=line, lw=0.8, label=label))
        else:
            keys.append(
                Patch(color="none", label=f"{label} ({'above' if nbytes > top else 'below'})")
            )
    style: dict[str, Any] = {"color": FAILS, "ls": ":", "lw": 1, "label": "out of memory"}
    keys += [ax.axvline(each.step + 0.5, **style) for each in shown.failures][:1]
    floor = min(ceiling / 1.1, top if memory is None else bottom + 0.82 * (top - bottom))
    mark_bands(ax, floor / scale, geometry.stage_bands(shown), geometry.phase_bands(shown))
    ax.set(xlim=(first, end), ylim=(bottom / scale, top / scale), xlabel=shown.origin.step_label)
    legend(ax, keys)
    return ax


def _draw_others(ax: Axes, scene: Scene, scale: int, window: range) -> Iterator[Artist]:
    behind: dict[str, Any] = {"fill": True, "color": FAINT, "lw": 0, "zorder": 0}
    in_front: dict[str, Any] = {"baseline": None, "color": PINNED, "lw": 0.8}
    for other, name, nbytes, style in (
        (scene.plain, "no plan", scene.plain_bytes, behind),
        (scene.pinned, scene.pinned_label, scene.pinned_bytes, in_front),
    ):
        if other is not None and (other is scene.pinned or other != scene.timeline):
            curve = geometry.aligned_curve(scene.timeline, other)
            edges, steps = geometry.sample_steps(curve, _MOST_COLUMNS, window)
            label = f"{name}: {format_size(nbytes)} {scene.noun}"
            yield ax.stairs(curve[steps] / scale, edges, label=label, snap=False, **style)


def _draw_stack(ax: Axes, shown: Timeline, scale: int, window: range) -> None:
    edges, steps = geometry.sample_steps(shown.curve, _MOST_COLUMNS, window)
    tops = np.cumsum(geometry.role_curves(shown)[:, steps], axis=0) / scale
    for use, top in zip(geometry.roles_in(shown)[::-1], tops[::-1], strict=True):
        ax.stairs(top, edges, fill=True, color=USE_COLOURS[use], lw=0, snap=False)
    outlines = [np.column_stack([x, y / scale]) for x, y in _outlines(shown, edges, steps)]
    ax.add_collection(LineCollection(outlines, colors="white", linewidths=0.25, alpha=0.75))


def _outlines(
    shown: Timeline, edges: Integers, steps: Integers
) -> Iterator[tuple[Integers, Integers]]:
    """The upper edge of each tensor that is thick and long enough to be told from the next."""
    buffers, tops = shown.buffers, np.zeros(len(steps), dtype=np.int64)
    firsts, ends = np.searchsorted(steps, buffers.starts), np.searchsorted(steps, buffers.ends)
    is_thick = buffers.nbytes > _THINNEST_OUTLINED * shown.reserved_bytes
    order = geometry.stacking_order(shown)
    for row in order[(ends > firsts)[order]]:
        first, end = firsts[row], ends[row]
        tops[first:end] += buffers.nbytes[row]
        if is_thick[row] and end - first > len(steps) / 300:
            changes = first + np.flatnonzero(np.diff(tops[first:end], prepend=-1))
            yield np.repeat(edges[[*changes, end]], 2)[1:-1], np.repeat(tops[changes], 2)


def _draw_pool(ax: Axes, shown: Timeline, scale: int, window: range) -> None:
    buffers, blocks, rows = shown.buffers, shown.blocks, np.arange(len(shown.buffers))
    starts, ends = buffers.starts, buffers.ends
    if len(rows) > _MOST_BARS:  # only those that the fullest step of some column shows
        edges, steps = geometry.sample_steps(shown.curve, _MOST_COLUMNS, window)
        starts, ends = (edges[np.searchsorted(steps, each)] for each in (starts, ends))
        rows = rows[ends > starts]
    colours = [USE_COLOURS[Use(role)] for role in buffers.roles[rows]]
    floors, block_floors = geometry.buffer_floors(shown)[rows], geometry.block_floors(shown) / scale
    _draw_bars(ax, starts[rows], ends[rows], floors / scale, buffers.nbytes[rows] / scale, colours)
    idle = _draw_bars(ax, blocks.starts, blocks.ends, block_floors, blocks.nbytes / scale, FAINT)
    idle.set_zorder(0)
    thick = blocks.nbytes > 2 * _THINNEST_OUTLINED * geometry.pool_height(shown)
    ax.hlines(block_floors[thick], blocks.starts[thick], blocks.ends[thick], colors="white", lw=0.3)


def _draw_bars(
    ax: Axes, starts: Integers, ends: Integers, floors: Any, heights: Any, colours: Any
) -> PolyCollection:
    tops = floors + heights
    corners = [(starts, floors), (ends, floors), (ends, tops), (starts, tops)]
    shapes: Any = np.transpose(corners, (2, 0, 1))
    bars = PolyCollection(shapes, facecolors=colours, linewidths=0, snap=False)
    is_dense = len(starts) > _MOST_VECTOR_BARS
    bars.set(rasterized=is_dense, antialiased=not is_dense)  # or thin bars would look idle
    ax.add_collection(bars)
    return bars


@styled()
def curve(
    profiles: Timed | Sequence[Timed] | Mapping[str, Timed], *, ax: Axes | None = None
) -> Axes:
    """Live bytes through the step, of one or several. One plan is drawn against having none."""
    shown = {name: timeline_of(each) for name, each in _by_name(profiles).items()}
    curves = [
        pd.DataFrame({"plan": name, "step": np.arange(len(each.steps)), "live_bytes": each.curve})
        for name, each in shown.items()
    ]
    ax = axes_for(ax, pd.concat(curves, ignore_index=True))
    highest = max(each.reserved_bytes for each in shown.values())
    origin = max((each.origin for each in shown.values()), key=lambda origin: len(origin.label))
    is_mixed = len({each.origin.recorded for each in shown.values()}) > 1
    heading = "Predicted and recorded" if is_mixed else origin.heading
    scale = bytes_axis(ax.yaxis, f"{heading} memory", highest)
    looks = looks_for(shown, {"no plan": STRATEGY_LOOKS["sharing"]._replace(colour=MUTED)})
    for (name, each), look in zip(shown.items(), looks, strict=True):
        _, steps = geometry.sample_steps(each.curve, _MOST_COLUMNS // 2)
        heights, label = (
            each.curve[steps] / scale,
            f"{name}: {format_size(each.allocated_bytes)} live",
        )
        ax.fill_between(steps, heights, color=look.colour, alpha=0.1, lw=0)
        ax.plot(steps, heights, color=look.colour, ls=look.line, lw=0.9, label=label)
        if (reserved := each.reserved_bytes) > each.allocated_bytes:
            label = f"{name}: {format_size(reserved)} reserved"
            ax.axhline(reserved / scale, color=look.colour, ls=":", lw=0.7, label=label)
    longest = max(len(each.steps) for each in shown.values())
    ax.set(xlim=(0, longest), ylim=(0, 1.05 * highest / scale), xlabel=origin.step_label)
    legend(ax)
    return ax


def _by_name(subject: Any) -> Mapping[str, Timed]:
    if named := several(subject):
        return named
    if not isinstance(subject, Planned):
        return {timeline_of(subject).name: subject}
    profile = profile_of(subject)
    planned = {profile.plan.strategy or "planned": profile} if profile.plan.recomputed else {}
    return {"no plan": without_plan(profile.given)} | planned
