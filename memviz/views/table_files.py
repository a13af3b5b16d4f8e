"""Saving a table as CSV, with exact figures, or as LaTeX, with readable ones."""

import re
from pathlib import Path
from typing import Any

import pandas as pd

from memviz.support.errors import UsageError, require_choice
from memviz.support.files import FilePath, write_file
from memviz.support.table import visible
from memviz.support.units import format_shape
from memviz.views.latex import tabular
from memviz.views.paper import parse_inches
from memviz.views.tables import table_of


def save_table(table: Any, path: FilePath, *, width: str | float | None = None) -> Path:
    """Write `.csv`, or `.tex` as `to_latex` does. A graph, profile or fit gives its own table."""
    path = Path(path)
    require_choice("table format", path.suffix.lower(), (".csv", ".tex"))
    text = to_latex(table, width=width) if path.suffix.lower() == ".tex" else to_csv(table)
    write_file(path, text.encode())
    return path


def to_latex(table: Any, *, width: str | float | None = None) -> str:
    """A tabular for the booktabs package.

    `width` is `"one"` or `"two"` columns, or inches. What does not fit in it at 8 pt is left out,
    and a `LayoutWarning` and a comment name it.
    """
    shown = _without_plans(table_of(visible(table) if isinstance(table, pd.DataFrame) else table))
    levels = [] if _is_numbered(shown) else list(shown.index.names)
    flat = shown.reset_index(drop=not levels, allow_duplicates=True)
    flat.columns = pd.Index([*levels, *shown.columns], dtype=object)
    if flat.columns.empty:
        raise UsageError("The table has no columns.")
    return tabular(flat, len(levels), None if width is None else parse_inches(width))


def to_csv(table: Any) -> str:
    shown = _without_plans(table_of(table))
    flat = shown.reset_index(drop=_is_numbered(shown)).rename(columns=_as_text)
    texts = flat.select_dtypes(exclude=["number", "bool"]).map(_as_text)
    return flat.assign(**{str(name): texts[name] for name in texts}).to_csv(
        index=False, lineterminator="\n"
    )


def _as_text(cell: Any) -> Any:
    """A spreadsheet would run a name that looks like a formula."""
    if isinstance(cell, tuple):
        return format_shape(cell).replace("×", "x")
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell


def _without_plans(table: pd.DataFrame) -> pd.DataFrame:
    has_plans = "plan" in table and not all(isinstance(cell, str) for cell in table["plan"])
    return table.drop(columns="plan") if has_plans else table


def _is_numbered(table: pd.DataFrame) -> bool:
    return table.index.names == [None] and pd.api.types.is_integer_dtype(table.index)
