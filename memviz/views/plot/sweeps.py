"""Plots of the tables that `mv.sweep` and `mv.across` return."""

import math
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import LogNorm
from matplotlib.ticker import MaxNLocator

from memviz.sizing.capacity import Capacity
from memviz.sizing.shapes import Across
from memviz.sizing.verdicts import IterationVerdict, Verdict
from memviz.support.errors import UsageError
from memviz.support.units import Size, format_size
from memviz.views.plot.frame import SpacedCells, axes_for, bytes_axis, legend, plain_log_ticks
from memviz.views.plot.style import INK, MUTED, OURS, STRATEGY_LOOKS, looks_for, styled
from memviz.views.subjects import table_with, unexpected

_LABELS = {
    "batch": "Batch (samples)",
    "length": "Sequence length (tokens)",
    "cards": "Cards (count)",
    "resolution": "Image side (pixels)",
}


@styled()
def sweep(table: pd.DataFrame, *, capacity: Size | None = None, ax: Axes | None = None) -> Axes:
    """Memory against the one thing that was swept. With a capacity, the total that must fit."""
    [swept] = _swept(table, 1)
    ax = axes_for(ax, table)
    figure = _figure(table, capacity)
    scale = bytes_axis(ax.yaxis, f"Predicted {figure.removesuffix('_bytes')}", table[figure].max())
    look = STRATEGY_LOOKS["sublinear"] if swept == "threshold_bytes" else OURS
    if swept.endswith("segments"):  # 0 keeps everything, which is no point on this curve
        plain, table = table[table[swept] == 0], table[table[swept] > 0]
        ax.axhline(
            plain[figure].iloc[0] / scale, color=MUTED, ls="--", lw=0.8, label="keep everything"
        )
    along = table[swept].map(_side)
    ax.set_xlabel(_label(swept))
    if swept == "threshold_bytes":
        along = along / bytes_axis(ax.xaxis, "Threshold", along.median())
        ax.set_xscale("log")
    else:
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    heights, name = table[figure] / scale, "total" if figure == "total_bytes" else "reserved"
    ax.plot(along, heights, color=look.colour, marker=look.marker, ms=2.5, label=name)
    if capacity is None:
        used = "live" if figure == "peak_bytes" else "allocated"
        ax.plot(along, table[f"{used}_bytes"] / scale, color=look.colour, ls=":", label=used)
    else:
        ax.axhline(
            _room(table, capacity) / scale, color=INK, ls="--", lw=0.8, label=_room_label(capacity)
        )
    if swept == "threshold_bytes":
        plain_log_ticks(ax.xaxis)
    ax.set_ylim(0, 1.05 * ax.get_ylim()[1])
    ax.grid(axis="y")
    legend(ax)
    return ax


@styled()
def heatmap(table: pd.DataFrame, *, capacity: Size | None = None, ax: Axes | None = None) -> Axes:
    """Memory against two things. With a capacity, the total and the boundary of what fits."""
    rows, columns = _swept(table, 2)
    figure = _figure(table, capacity)
    grid = table.pivot_table(figure, rows, columns)
    ax = axes_for(ax, table, (6.9, 3.1))
    scale = bytes_axis(ax.yaxis, "", grid.to_numpy().max())
    unit, values = ax.get_ylabel(), grid.to_numpy() / scale
    cells = ax.pcolormesh(values, cmap="cividis", norm=LogNorm(), edgecolors="face", linewidth=0.7)
    label = f"Predicted {figure.removesuffix('_bytes')}{unit}"
    bar = ax.figure.colorbar(cells, cax=ax.inset_axes((1.03, 0, 0.035, 1)), label=label)
    plain_log_ticks(bar.ax.yaxis)
    for axis, name, ticks in ((ax.xaxis, columns, grid.columns), (ax.yaxis, rows, grid.index)):
        spaced = SpacedCells(["keep" if tick == 0 else str(_side(tick)) for tick in ticks])
        axis.set_major_locator(spaced)
        axis.set_major_formatter(spaced.label)
        axis.set_label_text(_label(name))
    if capacity is None:
        row, column = np.unravel_index(values.argmin(), values.shape)
        least = f"least: {format_size(grid.to_numpy().min())}"
        ax.plot(column + 0.5, row + 0.5, "o", mfc="white", mec=INK, ms=5, label=least)
    elif not (edges := _boundary(fits := grid.to_numpy() <= _room(table, capacity))):
        verdict = f"{'every' if fits.all() else 'no'} cell {_room_label(capacity)}"
        ax.plot([], ls="none", label=verdict)
    else:
        ax.add_collection(
            LineCollection(edges, colors="white", linewidths=2.6, capstyle="projecting")
        )
        ax.add_collection(
            LineCollection(edges, colors=INK, linewidths=1.2, label=_room_label(capacity))
        )
    legend(ax)
    return ax


@styled()
def scaling(table: pd.DataFrame, *, label: str = "Depth (layers)", ax: Axes | None = None) -> Axes:
    """`mv.sweep.depth` on logarithmic axes, with the exponent fitted to each strategy."""
    table = table_with(table, "`mv.sweep.depth`", "depth", "strategy", "peak_bytes")
    exponents = {
        str(name): np.polyfit(np.log(rows["depth"].astype(float)), np.log(rows["peak_bytes"]), 1)[0]
        for name, rows in table.groupby("strategy", sort=False)
    }
    ax = axes_for(ax, table.assign(exponent=table["strategy"].map(exponents)), (6.9, 3.2))
    scale = bytes_axis(ax.yaxis, "Predicted peak", table["peak_bytes"].max())
    for (name, exponent), look in zip(exponents.items(), looks_for(exponents), strict=True):
        rows = table[table["strategy"] == name]
        style = {"color": look.colour, "marker": look.marker, "ls": look.line}
        ax.loglog(
            rows["depth"], rows["peak_bytes"] / scale, label=f"{name} ({exponent:.2f})", **style
        )
    plain_log_ticks(ax.xaxis)
    plain_log_ticks(ax.yaxis)
    ax.set_xlabel(f"{label}; fitted exponents in brackets")
    ax.grid()
    legend(ax)
    return ax


@styled()
def across(result: Across, *, ax: Axes | None = None) -> Axes:
    """Each case's peak with and without its plan, against the size of its inputs."""
    if not isinstance(result, Across):
        raise unexpected(result, "the result of `mv.across`")
    inputs = [graph.resident["inputs"] for graph in result.graphs.values()]
    table = result.table().assign(input_bytes=inputs).sort_values("input_bytes", kind="stable")
    ax = axes_for(ax, table.reset_index())
    along = table["input_bytes"] / bytes_axis(ax.xaxis, "Size of the inputs", max(inputs))
    scale = bytes_axis(ax.yaxis, "Predicted peak", table["plain_bytes"].max())
    for column, name, look in (
        ("plain_bytes", "no plan", STRATEGY_LOOKS["sharing"]),
        ("peak_bytes", "planned", OURS),
    ):
        label = f"{name}: at worst {format_size(table[column].max())}"
        style = {"color": look.colour, "marker": look.marker, "ls": look.line}
        ax.plot(
            along, table[column] / scale, markevery=max(len(table) // 12, 1), label=label, **style
        )
    ax.set_ylim(0, None)
    ax.grid(axis="y")
    legend(ax)
    return ax


def _swept(table: pd.DataFrame, count: int) -> list[str]:
    columns = list(table_with(table, "`mv.sweep`").columns)
    swept = columns[: columns.index("peak_bytes")] if "peak_bytes" in columns else []
    if len(swept) != count:
        raise UsageError(
            f"This plot needs a sweep of {count} things, and the table has {len(swept)}: "
            "`sweep` draws one, `heatmap` two and `scaling` a depth sweep."
        )
    return swept


def _label(column: str) -> str:
    if column.endswith(" segments"):
        return f"Segments in {column.removesuffix(' segments')} (count)"
    return _LABELS.get(column, column)


def _side(value: Any) -> Any:
    return round(math.prod(value) ** (1 / len(value))) if isinstance(value, tuple) else value


def _figure(table: pd.DataFrame, capacity: Size | None) -> str:
    must_fit = "reserved_bytes" if "reserved_bytes" in table else "total_bytes"
    return "peak_bytes" if capacity is None and "cards" not in table else must_fit


def _room(table: pd.DataFrame, capacity: Size) -> int:
    limit = Capacity.of(capacity)
    if "reserved_bytes" not in table:
        return limit.room(Verdict)
    own = table.attrs.get("capability", limit.card and limit.card.capability)
    if limit.card and (own is None or own[0] != limit.card.capability[0]):
        raise UsageError(
            f"The sweep was not traced for the kernels of the {limit.card.name}. Sweep the model "
            f"itself, with gpu={limit.card.name!r}."
        )
    return limit.room(IterationVerdict)


def _room_label(capacity: Size) -> str:
    return f"fits {Capacity.of(capacity).label}"


def _boundary(fits: np.typing.NDArray[np.bool_]) -> list[list[tuple[int, int]]]:
    upright = [[(x + 1, y), (x + 1, y + 1)] for y, x in np.argwhere(fits[:, 1:] != fits[:, :-1])]
    return upright + [[(x, y + 1), (x + 1, y + 1)] for y, x in np.argwhere(fits[1:] != fits[:-1])]
