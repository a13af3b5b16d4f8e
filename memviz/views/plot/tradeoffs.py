"""Plots that compare plans: the frontier, the strategies, and prediction against a real run."""

import textwrap

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from memviz.core.timeline import Origin
from memviz.measuring.comparing import AT_THE_SAME_PEAK, compare
from memviz.measuring.measurement import Measurement
from memviz.planning.frontier import frontier as frontier_of
from memviz.planning.search import STRATEGY
from memviz.simulation.profile import Profile
from memviz.support.errors import UsageError
from memviz.support.table import visible
from memviz.support.units import format_size
from memviz.views.plot.frame import SIZE, axes_for, bytes_axis, legend
from memviz.views.plot.style import FAINT, INK, MUTED, OURS, STRATEGY_LOOKS, looks_for, styled
from memviz.views.subjects import Planned, profile_of, table_with, unexpected

_OURS = [STRATEGY, AT_THE_SAME_PEAK]
_ESTIMATED_TIME = "Estimated extra time (%)"


@styled()
def frontier(
    points: pd.DataFrame | Planned,
    others: pd.DataFrame | None = None,
    *,
    profile: Profile | None = None,
    ax: Axes | None = None,
) -> Axes:
    """`mv.frontier`'s curve and lower bound, with `mv.compare`'s strategies and one profile.

    Given a graph or a profile, it makes a quick search.
    """
    if isinstance(points, Planned):
        own = profile_of(points)
        points = frontier_of(own.given, "quick")
        profile = profile or (own if own.plan.recomputed else None)
    points = table_with(points, "`mv.frontier`", "peak_bytes", "slowdown", "plan")
    if others is not None and table_with(others, "`mv.compare`", "peak_bytes").index.nlevels > 1:
        raise UsageError("A frontier is of one model. Give its rows alone: table.loc[name].")
    rivals = points[:0] if others is None else others.drop(index=_OURS, errors="ignore")
    rivals = rivals[rivals["peak_bytes"] <= 1.5 * points["peak_bytes"].max()]
    shown = [
        visible(points).assign(strategy="memviz"),
        *([rivals.reset_index()] if len(rivals) else []),
    ]
    numbers = pd.concat(shown, ignore_index=True).drop(columns="plan")
    ax = axes_for(ax, numbers)
    scale = bytes_axis(ax.yaxis, _peak_label(points), numbers["peak_bytes"].max())
    heights = points["peak_bytes"] / scale
    ax.step(points["slowdown"], heights, where="post", color=OURS.colour, label="memviz")
    ax.plot(points["slowdown"].iloc[-1], heights.iloc[-1], color=OURS.colour, marker=OURS.marker)
    for (name, row), look in zip(rivals.iterrows(), looks_for(rivals.index), strict=True):
        ax.plot(
            row["slowdown"],
            row["peak_bytes"] / scale,
            look.marker,
            color=look.colour,
            ms=5,
            label=name,
        )
    if profile is not None:
        here = (profile.slowdown, profile.peak_bytes / scale)
        ax.plot(*here, "o", color=INK, mfc="none", ms=7, label="this plan")
    if "lower_bound_bytes" in numbers:
        bound = points["lower_bound_bytes"].iloc[0] / scale
        ax.axhline(bound, color=MUTED, ls=":", lw=0.8, label="lower bound")
    ax.set(xlabel=_ESTIMATED_TIME, ylim=(0, None))
    ax.xaxis.set_major_formatter(lambda share, _: f"{100 * share:g}")
    ax.grid(axis="y")
    legend(ax)
    return ax


@styled()
def strategies(table: pd.DataFrame | Planned, *, ax: Axes | None = None) -> Axes:
    """`mv.compare`'s table: each strategy's peak, with its extra time. A graph is compared."""
    table = compare(profile_of(table).given, "quick") if isinstance(table, Planned) else table
    table = table_with(table, "`mv.compare`", "peak_bytes", "slowdown", "plan")
    names = list(table.index.get_level_values(-1))
    models = table.index.get_level_values(0) if table.index.nlevels > 1 else [""] * len(table)
    numbers, models = pd.factorize(pd.Index(models))
    size = (SIZE[0], max(SIZE[1], 0.6 + 0.15 * (len(table) + len(models))))
    ax = axes_for(ax, table.drop(columns="plan").reset_index(), size)
    scale = bytes_axis(ax.xaxis, _peak_label(table), table["peak_bytes"].max())
    rows, peaks = np.arange(len(table)) + 1.2 * numbers, table["peak_bytes"] / scale
    bars = ax.barh(rows, peaks, 0.72, color=[look.colour for look in looks_for(names)])
    labels = [
        format_size(peak) + (f", +{slowdown:.0%}" if slowdown >= 0.005 else "")
        for peak, slowdown in zip(table["peak_bytes"], table["slowdown"], strict=True)
    ]
    ax.bar_label(bars, labels, padding=3, size=7)
    ax.set_yticks(rows, names)
    for number, model in enumerate(models):
        ax.text(
            0, rows[numbers == number][0] - 0.55, f" {model}", va="bottom", weight="bold", size=7
        )
    ax.set(xlim=(0, 1.35 * peaks.max()), ylim=(rows[-1] + 0.6, -1.6 if models[0] else -0.6))
    ax.tick_params(axis="y", length=0)
    legend(ax, ax.plot([], ls="none", label="+: extra time, estimated"))
    return ax


@styled()
def comparison(table: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """The runs of `mv.compare(..., measure=True)`: peak against step time, with its spread."""
    columns = "measured_bytes", "step_seconds", "spread_seconds"
    table = table_with(table, "`mv.compare` with measure=True, on a real device", *columns)
    if table.index.nlevels > 1:
        raise UsageError("A comparison is of one model. Give its rows alone: table.loc[name].")
    runs = table.dropna(subset=list(columns))
    if runs.empty:
        raise UsageError("No run finished, so there is nothing to draw.")
    ax = axes_for(ax, runs.drop(columns="plan", errors="ignore").reset_index())
    scale = bytes_axis(ax.yaxis, "Measured peak", runs["measured_bytes"].max())
    for (name, run), look in zip(runs.iterrows(), looks_for(runs.index), strict=True):
        peak, seconds, spread = run[list(columns)]
        label = f"{name}" + f" ({run['status']})" * (run.get("status", "ok") != "ok")
        ax.plot(seconds, peak / scale, look.marker, color=look.colour, ms=5, label=label)
        ax.errorbar(seconds, peak / scale, xerr=spread / 2, ecolor=look.colour, lw=0.8, capsize=2)
    ax.set(xlabel="Measured step (s): median, and the width of its range", ylim=(0, None))
    ax.grid(axis="y")
    legend(ax)
    return ax


@styled()
def measurement(result: Measurement, *, ax: Axes | None = None) -> Axes:
    """Each run's predicted peak beside the measured one and the kernels' workspace."""
    if not isinstance(result, Measurement):
        raise unexpected(result, "the result of `mv.measure`")
    runs = {name: run for name, run in result.runs.items() if run.status == "ok"}
    if not runs:
        raise UsageError(f"No run finished, so there is nothing to draw. {result.planned.problem}")
    table, seen = result.table().loc[list(runs)].astype(float), result.origin
    ax = axes_for(ax, table.assign(device=result.device).reset_index(names="run"), (6.9, 2.0))
    if not (apart := "workspace_bytes" in table):
        table["workspace_bytes"] = 0.0
    highest = np.fmax(table["predicted_bytes"], table[f"{seen}_bytes"] + table["workspace_bytes"])
    scale = bytes_axis(ax.xaxis, f"Peak at batch {result.batch}", highest.max())
    rows, where = np.arange(len(table)), "CPU" if result.device == "cpu" else result.device_name
    predicted, measured, workspace = (
        table[f"{column}_bytes"] / scale for column in ("predicted", seen, "workspace")
    )
    bars = ax.barh(
        rows - 0.19, predicted, 0.36, color=STRATEGY_LOOKS["sharing"].colour, label="predicted"
    )
    sizes = ["" if np.isnan(n) else format_size(n) for n in table["predicted_bytes"]]
    ax.bar_label(bars, sizes, padding=3, size=7)
    bars = ax.barh(rows + 0.19, measured, 0.36, color=OURS.colour, label=f"{seen}: {where}")
    if apart:
        bars = ax.barh(
            rows + 0.19, workspace, 0.36, measured, color=FAINT, label="kernels' workspace"
        )
    parts = table[[f"{seen}_bytes", "workspace_bytes"]].to_numpy()
    labels = [format_size(peak) + f"\n+ {format_size(rest)}" * apart for peak, rest in parts]
    ax.bar_label(bars, labels, padding=3, size=7)
    ax.set_yticks(rows, table.index)
    ax.set(xlim=(0, 1.3 * highest.max() / scale), ylim=(len(table) - 0.5, -0.5))
    ax.tick_params(axis="y", length=0)
    if result.status in ("differs", "not finite"):
        headline = textwrap.fill(result.problem, 100)
        ax.set_title(headline, size=8, weight="bold", loc="left")
    legend(ax)
    return ax


def _peak_label(table: pd.DataFrame) -> str:
    what_if = any(getattr(plan, "checkpoints", None) is not None for plan in table["plan"])
    return f"{Origin(what_if=what_if).heading} peak"
