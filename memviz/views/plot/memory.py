"""Plots of one step: layer sizes, lifetimes, and the memory curve."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection, PolyCollection
from matplotlib.patches import Patch

from memviz.core.errors import UsageError, require_choice
from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.core.stages import stages
from memviz.core.topology import Integers
from memviz.core.units import format_size
from memviz.simulation.lifetimes import Use
from memviz.simulation.profile import Profile, simulate
from memviz.views import geometry
from memviz.views.palette import USE_COLOURS
from memviz.views.plot.frame import axes_for, bytes_axis, legend, mark_bands
from memviz.views.plot.style import FAINT, INK, MUTED, STRATEGY_LOOKS, looks_for, styled
from memviz.views.tables import layers

_MOST_COLUMNS = 1500
_THINNEST_OUTLINED = 1 / 120
_MOST_VECTOR_BARS = 3000
_HEADROOM = 1.2
_STEP_LABEL = "Step (operators run)"


@styled()
def sizes(graph: Graph, plan: Plan | None = None, *, ax: Axes | None = None) -> Axes:
    """Each layer's output, with the part that is kept for the backward pass."""
    table = layers(graph, plan)
    ax = axes_for(ax, table)
    scale = bytes_axis(ax.yaxis, "Output size", table["bytes"].max())
    for column, use, label in (
        ("bytes", Use.SHORT_LIVED, "not kept"),
        ("kept_bytes", Use.KEPT, "kept for backward"),
    ):
        ax.stairs(
            table[column] / scale, fill=True, color=USE_COLOURS[use], label=label, snap=False, lw=0
        )
    mark_bands(
        ax, [geometry.Band(s.name, s.operators.start, s.operators.stop) for s in stages(graph)]
    )
    ax.set(xlim=(0, len(table)), ylim=(0, 1.1 * table["bytes"].max() / scale))
    ax.set_xlabel("Layer (in order of execution)")
    legend(ax)
    return ax


@styled()
def timeline(profile: Profile | Graph, ax: Axes | None = None, *, view: str = "stack") -> Axes:
    """Every tensor's lifetime: stacked up to the memory curve, or in its block of the `pool`."""
    require_choice("view", view, ("stack", "pool"))
    profile = _as_profile(profile)
    ax = axes_for(ax, profile.tensors())
    reserved = int(profile.block_bytes.sum()) if view == "pool" else profile.peak_bytes
    scale = bytes_axis(ax.yaxis, f"{profile.heading} memory", reserved)
    present = np.unique(profile.lifetimes.uses)
    handles = [Patch(color=USE_COLOURS[Use(use)], label=Use(use).label, lw=0) for use in present]
    if view == "pool":
        handles.append(ax.axhspan(0, reserved / scale, color=FAINT, lw=0, zorder=0, label="idle"))
        _draw_pool(ax, profile, scale)
    else:
        _draw_stack(ax, profile, scale)
    peak = "peak reserved" if profile.allocator == "pool" else "peak"
    label = f"{peak} {format_size(profile.peak_bytes)}"
    line = ax.axhline(profile.peak_bytes / scale, color=INK, ls="--", lw=0.7, label=label)
    mark_bands(ax, geometry.stage_bands(profile), geometry.phase_bands(profile))
    ax.set(xlim=(0, profile.steps), ylim=(0, _HEADROOM * reserved / scale), xlabel=_STEP_LABEL)
    legend(ax, [*handles, line])
    return ax


def _draw_stack(ax: Axes, profile: Profile, scale: int) -> None:
    edges, steps = geometry.sample_steps(profile, _MOST_COLUMNS)
    tops = np.cumsum(geometry.use_curves(profile)[:, steps], axis=0) / scale
    for use in reversed(Use):
        ax.stairs(tops[use], edges, fill=True, color=USE_COLOURS[use], lw=0, snap=False)
    outlines = [np.column_stack([x, y / scale]) for x, y in _outlines(profile, edges, steps)]
    ax.add_collection(LineCollection(outlines, colors="white", linewidths=0.25, alpha=0.75))


def _outlines(
    profile: Profile, edges: Integers, steps: Integers
) -> Iterator[tuple[Integers, Integers]]:
    """The upper edge of each tensor that is thick and long enough to be told from the next."""
    lives, tops = profile.lifetimes, np.zeros(len(steps), dtype=np.int64)
    firsts, ends = np.searchsorted(steps, lives.starts), np.searchsorted(steps, lives.ends)
    for entry in geometry.stacking_order(profile):
        first, end = firsts[entry], ends[entry]
        tops[first:end] += lives.nbytes[entry]
        if (
            lives.nbytes[entry] > _THINNEST_OUTLINED * profile.peak_bytes
            and end - first > len(steps) / 300
        ):
            changes = first + np.flatnonzero(np.diff(tops[first:end], prepend=-1))
            yield np.repeat(edges[[*changes, end]], 2)[1:-1], np.repeat(tops[changes], 2)


def _draw_pool(ax: Axes, profile: Profile, scale: int) -> None:
    lives, floors = profile.lifetimes, geometry.block_floors(profile)
    bottoms = floors[lives.blocks] / scale
    tops = bottoms + lives.nbytes / scale
    corners = [
        (lives.starts, bottoms),
        (lives.ends, bottoms),
        (lives.ends, tops),
        (lives.starts, tops),
    ]
    colours = [USE_COLOURS[Use(use)] for use in lives.uses]
    many = len(colours) > _MOST_VECTOR_BARS
    bars = PolyCollection(
        list(np.transpose(corners, (2, 0, 1))),
        facecolors=colours,
        linewidths=0,
        snap=False,
    )
    bars.set_rasterized(many)
    ax.add_collection(bars)
    thick = profile.block_bytes > _THINNEST_OUTLINED * profile.block_bytes.sum()
    ax.hlines(floors[thick] / scale, 0, profile.steps, colors="white", linewidths=0.3)


@styled()
def curve(profiles: Profile | Graph | Mapping[str, Profile], *, ax: Axes | None = None) -> Axes:
    """Live bytes through the step. One planned profile is drawn against the step without a plan."""
    if not isinstance(profiles, Mapping):
        profile = _as_profile(profiles)
        profiles = {"no plan": simulate(profile.graph, Plan())}
        if profile.plan.recomputed:
            profiles[profile.plan.strategy or "planned"] = profile
    curves = [
        pd.DataFrame({"plan": name, "step": np.arange(each.steps), "live_bytes": each.curve})
        for name, each in profiles.items()
    ]
    ax = axes_for(ax, pd.concat(curves, ignore_index=True))
    highest = max(each.peak_bytes for each in profiles.values())
    heading = max((each.heading for each in profiles.values()), key=len)
    scale = bytes_axis(ax.yaxis, f"{heading} live memory", highest)
    looks = looks_for(profiles, {"no plan": STRATEGY_LOOKS["sharing"]._replace(colour=MUTED)})
    for (name, each), look in zip(profiles.items(), looks, strict=True):
        _, steps = geometry.sample_steps(each, _MOST_COLUMNS // 2)
        heights, label = each.curve[steps] / scale, f"{name}: peak {format_size(each.peak_bytes)}"
        ax.fill_between(steps, heights, color=look.colour, alpha=0.1, lw=0)
        ax.plot(steps, heights, color=look.colour, ls=look.line, lw=0.9, label=label)
        ax.axhline(each.peak_bytes / scale, color=look.colour, ls=":", lw=0.6)
    longest = max(each.steps for each in profiles.values())
    ax.set(xlim=(0, longest), ylim=(0, 1.05 * highest / scale), xlabel=_STEP_LABEL)
    legend(ax)
    return ax


def _as_profile(subject: object) -> Profile:
    if isinstance(subject, Graph):
        return simulate(subject)
    if not isinstance(subject, Profile):
        raise UsageError(f"Expected a Profile from `simulate`, not a {type(subject).__name__}.")
    return subject
