"""DataFrames that hold exact figures and show readable ones."""

from collections.abc import Callable
from html import escape
from typing import Any

import pandas as pd

from memviz.support.units import format_count, format_shape, format_size

SHARES = ("share", "recompute", "saving", "gap", "slowdown")
_HEADINGS = {
    "bytes": "Size",
    "kept": "Is kept",
    "flops": "FLOPs",
    "gpu": "GPU",
    "dtype": "Type",
    "recompute": "Recomputed",
    "slowdown": "Estimated extra time",
    "measured_slowdown": "Measured extra time",
    "step_seconds": "Step time",
    "plain_bytes": "No plan",
    "fits_planned": "Fits if planned",
}


def heading(column: object) -> str:
    """A column's name in words."""
    name = "" if column is None else str(column)
    words = name.removesuffix("_bytes").removesuffix("_seconds").replace("_", " ")
    return _HEADINGS.get(name, words[:1].upper() + words[1:])


def _formatter(column: str) -> Callable[[Any], str] | None:
    last_word = column.rsplit("_", 1)[-1]
    if last_word == "bytes":
        return format_size
    if last_word in SHARES:
        return "{:.1%}".format
    formatters: dict[str, Callable[[Any], str]] = {
        "flops": format_count,
        "parameters": "{:,.0f}".format,
        "seconds": "{:.3g} s".format,
        "shape": format_shape,
    }
    return formatters.get(last_word)


def visible(table: pd.DataFrame) -> pd.DataFrame:
    """Without the columns that are there only for programs, unless they are all that it has."""
    shown = table.drop(columns=table.attrs.get("hidden", []), errors="ignore")
    return shown if len(shown.columns) else table


class Table(pd.DataFrame):
    """A DataFrame whose bytes, FLOPs and shares are displayed with units."""

    @property
    def _constructor(self) -> type["Table"]:
        return Table

    def assuming(self, *lines: str) -> "Table":
        """The same, with these under it wherever it is displayed."""
        table = Table(self)
        table.attrs = self.attrs | {"assumed": "\n".join(dict.fromkeys(filter(None, lines)))}
        return table

    @property
    def assumed(self) -> str:
        return str(self.attrs.get("assumed", ""))

    def readable(self) -> pd.DataFrame:
        """The table as it is displayed."""
        shown = pd.DataFrame(visible(self), copy=True)
        for position, column in enumerate(shown.columns):
            if formatter := _formatter(str(column)):
                cells = [_show(formatter, cell) for cell in shown.iloc[:, position]]
                shown.isetitem(position, pd.Series(cells, dtype=object).to_numpy())
        return shown

    def __repr__(self) -> str:
        with pd.option_context("display.max_columns", None, "display.width", 160):
            return f"{self.readable()!r}\n{self.assumed}".rstrip("\n")

    def _repr_html_(self) -> str | None:
        page: str | None = self.readable()._repr_html_()  # type: ignore[operator]
        lines = "".join(f"<p>{escape(line)}</p>" for line in self.assumed.splitlines())
        return page and _as_text(page + lines)

    def worded_html(self) -> str:
        """Every row, under headings in words."""
        shown = self.readable().rename(columns=heading)
        return _as_text(shown.to_html(border=0, index_names=False))


def _as_text(page: str) -> str:
    """JupyterLab would typeset a layer name with dollar signs in it."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{page}</div>'


def _show(formatter: Callable[[Any], str], cell: Any) -> Any:
    if cell is None or cell is pd.NA or (isinstance(cell, float) and cell != cell):
        return ""
    try:
        return cell if isinstance(cell, str) else formatter(cell)
    except (TypeError, ValueError, OverflowError):  # the user has put something else in the column
        return cell
