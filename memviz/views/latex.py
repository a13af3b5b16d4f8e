"""A table as a `booktabs` tabular: words for headings, one unit a column, and a width to fit."""

import textwrap
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib as mpl
import pandas as pd
from matplotlib.ft2font import FT2Font

from memviz.support.errors import LayoutWarning, listing, warn
from memviz.support.table import SHARES, heading
from memviz.support.units import binary_unit, format_shape
from memviz.views.letters import escaped, settable

_POINTS_AN_INCH = 72.27
_TALLEST_POINTS, _LOOSEST_LINE = 500, 14.5
"""Less than the text of an article's page, and a line of it at 12 pt."""
_FONTS = ((9, 4), (8, 3))
"""A size, and the space on each side of a column, in points."""
_SMALL_TYPE_WIDENS = 1.08
_SHORTEST_NAME = 16
_FIRST_TO_GO = (
    *("kept", "dtype", "overwrites", "block", "needed_by", "spread_seconds", "process_bytes"),
    *("lower_bound_bytes", "shares", "stage", "live_bytes", "operator", "parameters", "flops"),
    *("workspace_bytes", "total_bytes", "end", "start", "layers", "recompute"),
)
"""Any other column goes after these, from the right."""


class Column(NamedTuple):
    name: str
    heading: str
    unit: str
    cells: list[str]
    is_number: bool

    @property
    def head(self) -> list[str]:
        """Its lines, which are no longer than need be."""
        longest = max(map(len, [*self.cells, *self.heading.split(), "Lower bound"]))
        return textwrap.wrap(self.heading, longest) + [f"({self.unit})"] * bool(self.unit)


def tabular(table: pd.DataFrame, labels: int, inches: float | None) -> str:
    """The first `labels` columns name the rows, and are never left out."""
    if inches is None:
        return _pieces(_spelled(_columns(table)), _LOOSEST_LINE) + "\n"
    for columns, shown in _narrower(table, max(labels, 1)):  # noqa: B007, the last is used below
        fitting = [font for font in _FONTS if _points(shown, *font) <= inches * _POINTS_AN_INCH]
        if fitting:
            break
    size, gap = (fitting or _FONTS[-1:])[0]
    kept = {each.name for each in shown}
    left_out = ", ".join(str(name) for name in table.columns if name and str(name) not in kept)
    shortened = ", ".join(a.name for a, b in zip(columns, shown, strict=True) if a != b)
    said = [f"leaves out {left_out}"] * bool(left_out)
    said += [f"shortens the text under {shortened}"] * bool(shortened)
    said += ["is still too wide"] * (not fitting)
    note = " ".join(f"To fit {inches:g} in, the table {', and '.join(said)}.".split())
    if said:
        warn(f"{note} To choose, give it only the columns that you want.", LayoutWarning)
    pieces = _pieces(_spelled(shown), size + 2, "@{}")
    opening = rf"{{\fontsize{{{size}}}{{{size + 2}}}\selectfont\setlength{{\tabcolsep}}{{{gap}pt}}%"
    return "\n".join([*[f"% {note}"] * bool(said), opening, pieces + "}%\n"])


def _narrower(table: pd.DataFrame, labels: int) -> Iterator[tuple[list[Column], list[Column]]]:
    """Ever fewer columns, whole and as shown. Text is shortened before the last figures go."""
    every, order = _columns(table), {name: rank for rank, name in enumerate(_FIRST_TO_GO)}

    def rank(at: int) -> tuple[bool, bool, int, int]:
        name, _, _, cells, is_number = every[at]
        is_same = len(cells) > 2 and len(set(cells)) == 1
        return not is_same, is_number and name not in order, order.get(name, len(order)), -at

    going = sorted(range(labels, len(every)), key=rank)
    for count in range(max(len(going), 1)):
        columns = _columns(
            table.iloc[:, [at for at in range(len(every)) if at not in going[:count]]]
        )
        yield columns, columns
        for length in range(80, _SHORTEST_NAME - 1, -2) if len(going) - count <= 2 else ():
            yield (
                columns,
                [e._replace(cells=[_shortened(c, length) for c in e.cells]) for e in columns],
            )


def _columns(table: pd.DataFrame) -> list[Column]:
    in_bytes = table.loc[:, [str(name).endswith("bytes") for name in table.columns]]
    sizes = pd.to_numeric(pd.Series(in_bytes.to_numpy().ravel()), errors="coerce").dropna()
    columns = [_column(name, table.iloc[:, at], sizes) for at, name in enumerate(table.columns)]
    headings = [each.heading for each in columns]
    return [e._replace(heading=e.name) if headings.count(e.heading) > 1 else e for e in columns]


def _shortened(text: str, length: int) -> str:
    return text if len(text) <= length else f"…{text[1 - length :]}"


def _column(name: Any, cells: "pd.Series[Any]", sizes: "pd.Series[Any]") -> Column:
    """All columns of bytes share the unit that suits their `sizes`, so that they compare."""
    name, values = "" if name is None else str(name), cells.tolist()
    present = cells.dropna().infer_objects()
    is_number = pd.api.types.is_numeric_dtype(present) and not pd.api.types.is_bool_dtype(present)
    alike = sizes if name.endswith("bytes") else present
    unit, scale, decimals = _unit(name, alike.abs().tolist()) if is_number else ("", 1, 0)

    def text(cell: Any) -> str:
        if isinstance(cell, tuple):
            return format_shape(cell) if name != "shares" else ", ".join(map(str, cell))
        if pd.api.types.is_scalar(cell) and pd.isna(cell):
            return ""
        if not is_number:
            return ("no", "yes")[cell] if isinstance(cell, bool) else str(cell)
        if decimals and 0 < cell / scale < (least := 10**-decimals) / 2:
            return f"<{least:.{decimals}f}"
        return f"{cell / scale:,.{decimals}f}".replace("-", "−")

    return Column(name, heading(name), unit, list(map(text, values)), is_number)


def _unit(name: str, sizes: list[float]) -> tuple[str, float, int]:
    """A unit, its size and the decimals, so that the small figures show as well as the large."""
    kind, most = name.rsplit("_", 1)[-1], max(sizes, default=0)
    least = min(filter(None, sizes), default=0)
    typical = max(min(most, 10 * least), most / 100)
    unit: tuple[str, float] = ("", 1)
    if kind == "bytes":
        unit = binary_unit(typical)
    elif kind in SHARES:
        return "%", 0.01, 1
    elif kind == "seconds":
        unit = ("s", 1) if typical >= 1 else ("ms", 0.001)
    elif kind in ("flops", "parameters"):
        power = min((len(str(int(typical))) - 1) // 3, 5)
        unit = (" kMGTP"[power].strip(), 1000**power)
    if unit[1] == 1 and all(size % 1 == 0 for size in sizes):
        return *unit, 0
    return *unit, 2 if most / unit[1] < (
        1000 if least < unit[1] / 10 else 100
    ) else 1 if least / unit[1] < 100 else 0


def _spelled(columns: list[Column]) -> list[Column]:
    texts = (text for each in columns for text in (each.heading, *each.cells))
    if names := dict.fromkeys(each for each in texts if settable(each) != each):
        said = f"pdflatex lacks letters of {listing(names, 3)}, which are spelled in Latin ones."
        warn(said, LayoutWarning)
    return columns


def _pieces(columns: list[Column], line_points: float, edge: str = "") -> str:
    """A tabular cannot break across pages, so a long one becomes several."""
    count, head = len(columns[0].cells), max(len(each.head) for each in columns)
    most = max(int(_TALLEST_POINTS / line_points) - head - 1, 1)
    if count <= most:
        return _source(columns, edge)
    starts = range(0, count, most)
    note = (
        f"{count:,} rows pass a page, so they are set as {len(starts)} tabulars. Put them in the "
        f"text: a float cannot break. For one tabular, give {most} rows or fewer."
    )
    warn(note, LayoutWarning)
    parts = ([e._replace(cells=e.cells[at : at + most]) for e in columns] for at in starts)
    joint = "\\par\\medskip\\noindent\n"
    return f"% {note}\n{{}}\\noindent\n" + joint.join(_source(each, edge) for each in parts)


def _source(columns: Sequence[Column], edge: str = "") -> str:
    height = max(len(each.head) for each in columns)
    heads = [each.head + [""] * (height - len(each.head)) for each in columns]

    def rows(cells: list[list[str]]) -> list[str]:
        texts = (list(map(escaped, each)) for each in cells)
        return [" & ".join(row) + r" \\" for row in zip(*texts, strict=True)]

    alignment = "".join("r" if each.is_number else "l" for each in columns)
    opening = [rf"\begin{{tabular}}{{{edge}{alignment}{edge}}}", r"\toprule", *rows(heads)]
    body = rows([each.cells for each in columns])
    closing = [r"\bottomrule % memviz", r"\end{tabular}"]  # by which a later one may replace it
    return "\n".join([*opening, r"\midrule", *body, *closing])


def _points(columns: Sequence[Column], size: int, gap: int) -> float:
    """The width in Computer Modern, which is wider than Times."""
    ems = sum(
        max(sum(map(_ems, settable(text))) for text in {*e.head, *e.cells, ""}) for e in columns
    )
    return _SMALL_TYPE_WIDENS * size * ems + 2 * gap * (len(columns) - 1)


@cache
def _ems(letter: str) -> float:
    if not letter.isascii() or letter in "<>\\":
        return {"×": 0.78, "−": 0.78, "–": 0.5}.get(letter, 1.3)
    font = FT2Font(str(Path(mpl.get_data_path(), "fonts", "ttf", "cmr10.ttf")))
    font.set_size(100, 72)
    return font.load_char(ord({"_": "a"}.get(letter, letter))).linearHoriAdvance / 65536 / 100
