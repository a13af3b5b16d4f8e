"""Saving a figure for a paper."""

import hashlib
import io
import itertools
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from memviz.support.errors import LayoutWarning, require_choice, warn
from memviz.support.files import FilePath, replacing, write_file
from memviz.views.paper import parse_inches
from memviz.views.plot.fitting import resized
from memviz.views.plot.frame import NUMBERS
from memviz.views.plot.style import styled
from memviz.views.subjects import unexpected
from memviz.views.table_files import to_csv

# Without dates, a rerun writes the same bytes.
_METADATA: dict[str, dict[str, Any]] = {
    ".pdf": {"CreationDate": None},
    ".svg": {"Date": None},
    ".png": {},
}
_DOTS_AN_INCH = 300


@styled()
def save(
    plot: Axes | Figure, path: FilePath, *, width: str | float = "two", height: float | None = None
) -> Path:
    """Write a PDF, SVG or PNG, and the numbers that it shows as a CSV of the same name.

    `width` is `"one"` or `"two"` columns, or inches. The figure on screen stays as it is. A CSV
    that is not from an earlier save of this figure is spared, and the numbers go beside it.
    """
    figure, path = plot if isinstance(plot, Figure) else getattr(plot, "figure", None), Path(path)
    if not isinstance(figure, Figure):
        raise unexpected(plot, "the Axes that a plot returned")
    require_choice("figure format", path.suffix.lower(), _METADATA)
    size = parse_inches(width), None if height is None else parse_inches(height)
    with resized(figure, *size):
        numbers = _numbers(figure)
        target = _place_for(numbers, path) if numbers else None
        metadata = _METADATA[path.suffix.lower()] | {"Keywords": _mark(numbers)}
        image, kind = io.BytesIO(), path.suffix[1:].lower()
        figure.savefig(image, format=kind, dpi=_DOTS_AN_INCH, metadata=metadata)
    write_file(path, image.getvalue())
    if target:
        with replacing(target) as draft:  # the earlier figure has vouched for it
            draft.write_bytes(numbers)
    return path


def _numbers(figure: Figure) -> bytes:
    if not (tables := [NUMBERS[ax] for ax in figure.axes if ax in NUMBERS]):
        return b""
    panels = pd.concat(dict(enumerate(tables, 1)), names=["panel", None]).droplevel(1)
    return to_csv(tables[0] if len(tables) == 1 else panels).encode()


def _mark(numbers: bytes) -> str:
    """A figure carries it, and so vouches for the CSV that was saved with it."""
    return f"memviz-numbers-{hashlib.sha256(numbers).hexdigest()[:16]}"


def _place_for(numbers: bytes, figure: Path) -> Path:
    figure = figure.expanduser()
    earlier = {figure, *map(figure.with_suffix, _METADATA)}

    def is_ours(table: Path) -> bool:
        if not table.is_file():
            return not table.exists()
        mark = _mark(content := table.read_bytes()).encode()
        return content == numbers or any(e.is_file() and mark in e.read_bytes() for e in earlier)

    endings = itertools.chain(["", "-numbers"], (f"-numbers-{n}" for n in itertools.count(2)))
    place = next(filter(is_ours, (figure.with_name(f"{figure.stem}{e}.csv") for e in endings)))
    if place.stem != figure.stem and not place.exists():
        warn(
            f"{figure.stem}.csv is not this figure's, so its numbers are in {place.name}.",
            LayoutWarning,
        )
    return place
