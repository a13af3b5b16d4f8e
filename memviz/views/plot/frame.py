"""What every figure has: axes, units, a legend that fits, and the numbers behind it."""

import math
import textwrap
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backend_bases import RendererBase
from matplotlib.text import Text
from matplotlib.ticker import Locator, LogLocator, NullFormatter, StrMethodFormatter
from matplotlib.transforms import ScaledTranslation

from memviz.support.units import binary_unit
from memviz.views.geometry import Band
from memviz.views.paper import WIDTHS
from memviz.views.plot.style import FAINT, MUTED

_LONGEST_LABEL, _SHORTEST_LINE = 36, 12
"""Characters in a line."""
_MOST_IN_ONE_COLUMN = 6
_DIGIT_EMS = 0.64
SIZE = (WIDTHS["two"], 2.7)
_TITLE_GAP, _PARAGRAPH_INCHES = 0.07, 0.3

NUMBERS: WeakKeyDictionary[Axes, pd.DataFrame] = WeakKeyDictionary()
"""What each Axes shows, for the CSV that is saved beside it."""
_LEGENDS: WeakKeyDictionary[Axes, list[str]] = WeakKeyDictionary()


def axes_for(
    ax: Axes | None,
    numbers: pd.DataFrame,
    size: tuple[float, float] = SIZE,
    above: Sequence[str] = (),
) -> Axes:
    """`above` are paragraphs for its title."""
    if ax is None:
        from matplotlib import pyplot  # only here, since importing it picks a backend

        size = size[0], size[1] + _PARAGRAPH_INCHES * len(above)
        ax = pyplot.figure(figsize=size, dpi=120, layout="constrained").add_subplot()
    if above:
        ax.set_title("\n".join(above), loc="left", size=7, wrap=True, parse_math=False)
    NUMBERS[ax] = numbers
    return ax


def bytes_axis(axis: Axis, label: str, highest: float) -> int:
    """Label an axis in the binary unit that suits it, and return that unit's bytes."""
    unit, scale = binary_unit(highest / 2)
    axis.set_label_text(
        textwrap.fill(f"{label} ({unit})", _LONGEST_LABEL, drop_whitespace=bool(label))
    )
    return scale


def plain_log_ticks(axis: Axis) -> None:
    low, high = axis.get_view_interval()
    axis.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 2, 5)))
    axis.set_major_formatter(StrMethodFormatter("{x:,g}"))
    axis.set_minor_formatter(NullFormatter())


def legend(ax: Axes, handles: Sequence[Artist] | None = None) -> None:
    """Above the axes, where it hides nothing, in as many columns as fit."""
    handles = ax.get_legend_handles_labels()[0] if handles is None else handles
    _LEGENDS[ax] = [str(handle.get_label()) for handle in handles]
    _place_legend(ax, handles)
    ax.add_artist(_TitleLift()).set_clip_on(False)  # or the layout would pass it over


class _TitleLift(Artist):
    """Draws nothing. It keeps a title above the legend, whenever the title may be set."""

    zorder = -100

    def get_tightbbox(self, renderer: RendererBase | None = None) -> None:
        self.draw(renderer)

    def draw(self, renderer: RendererBase | None) -> None:
        ax = self.axes
        assert isinstance(ax, Axes)
        if placed := ax.get_legend():
            pixels = placed.get_window_extent(renderer).y1 - ax.bbox.y1
            inches = max(pixels, 0) / ax.figure.dpi + _TITLE_GAP
            lift = ScaledTranslation(0, inches, ax.figure.dpi_scale_trans)
            for title in titles_of(ax):
                title.set_transform(ax.transAxes + lift)


def titles_of(ax: Axes) -> list[Text]:
    """Left, centre and right. Only the one in the centre has a public name."""
    return [each for each in ax.get_children() if type(each) is Text and each not in ax.texts]


def refit_legend(ax: Axes) -> None:
    if ax in _LEGENDS and (present := ax.get_legend()):
        _place_legend(ax, [handle for handle in present.legend_handles if handle])


def _place_legend(ax: Axes, handles: Sequence[Artist]) -> None:
    """In as many columns as fit. Labels are wrapped before a long list goes into one column."""
    labels = _LEGENDS[ax]
    longest = max(map(len, labels), default=0)
    lengths = [longest, *range(longest - 4, _SHORTEST_LINE, -4)]
    tries = [(columns, longest) for columns in range(len(handles), 1, -1)]
    tries += [(2, length) for length in lengths[1:] if len(handles) > _MOST_IN_ONE_COLUMN]
    for columns, length in tries + [(1, length) for length in lengths]:
        wrapped = [textwrap.fill(each, length) if len(each) > length else each for each in labels]
        placed = ax.legend(
            handles,
            wrapped,
            ncols=columns,
            loc="lower left",
            bbox_to_anchor=(0, 1.02),
            borderaxespad=0,
            borderpad=0,
        )
        if placed.get_window_extent().width <= ax.get_window_extent().width:
            return


class SpacedCells(Locator):
    """Ticks in the middle of every so many cells, as close as their labels allow."""

    def __init__(self, labels: Sequence[str]) -> None:
        self._labels = labels

    def __call__(self) -> Sequence[float]:
        axis: Any = self.axis
        is_across, points = axis.axis_name == "x", axis.get_major_ticks(1)[0].label1.get_fontsize()
        room = axis.axes.bbox.size[int(not is_across)] * 72 / axis.axes.figure.dpi
        needed = points * (_DIGIT_EMS * max(map(len, self._labels)) + 0.8 if is_across else 1.5)
        every = max(math.ceil(len(self._labels) * needed / max(room, 1)), 1)
        return [at + 0.5 for at in range(0, len(self._labels), every)]

    def label(self, place: float, _: object = None) -> str:
        return self._labels[int(place)] if 0 <= place < len(self._labels) else ""


class _BandLabel(Text):
    """Drawn only where it has room: within what shows of its band, and above `floor`."""

    def __init__(self, band: Band, floor: float, **style: Any) -> None:
        super().__init__(0, 1, band.label, ha="center", va="top", in_layout=False, **style)
        self._band, self._floor = band, floor

    def draw(self, renderer: RendererBase) -> None:
        ax = self.axes
        assert ax
        start, end = max(self._band.start, ax.get_xlim()[0]), min(self._band.end, ax.get_xlim()[1])
        self.set_x((start + end) / 2)
        (left, floor), (right, _) = ax.transData.transform([(start, self._floor), (end, 0)])
        extent = self.get_window_extent(renderer)
        if extent.width < 0.95 * (right - left) and extent.y0 >= floor:
            super().draw(renderer)


def mark_bands(ax: Axes, floor: float, stages: Sequence[Band], phases: Sequence[Band] = ()) -> None:
    """Name the stages, and the phases above them, along the top and above the height `floor`."""
    for band in stages[1:]:
        ax.axvline(band.start, color=FAINT, linewidth=0.6, zorder=0)
    for band in phases[1:]:
        ax.axvline(band.start, color=MUTED, linewidth=0.6, zorder=0)
    for bands, points_down, size in (
        [(phases, 0, 7), (stages, 8, 6)] if phases else [(stages, 0, 7)]
    ):
        down = ScaledTranslation(0, -points_down / 72, ax.figure.dpi_scale_trans)
        for band in bands:
            label = _BandLabel(band, floor, size=size, color=MUTED)
            label.set_transform(ax.get_xaxis_transform() + down)
            ax.add_artist(label)
