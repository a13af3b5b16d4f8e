"""The graph as boxes and arrows, folded, wrapped or turned until it fits its room."""

from functools import cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, proxy

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.lines import Line2D
from matplotlib.patches import FancyBboxPatch, Patch, Polygon
from matplotlib.text import Text

from memviz.core.plan import Plan
from memviz.simulation.profile import Profile
from memviz.support.errors import LayoutWarning, UsageError, warn
from memviz.support.patterns import Patterns
from memviz.support.units import format_size
from memviz.views.folding import Folded, fold, levels_from
from memviz.views.palette import FATE_COLOURS
from memviz.views.paper import PAGE_HEIGHT, WIDTHS
from memviz.views.plot.frame import NUMBERS, axes_for, legend, titles_of
from memviz.views.plot.layouts import BOX_HEIGHT, Arrow, Layout, box_widths, layouts
from memviz.views.plot.style import MUTED, styled
from memviz.views.subjects import Planned, profile_of

# Data coordinates are inches at full size.
_LABEL_POINTS, _CAPTION_POINTS, _LEAST_POINTS = 7, 6.2, 6
_ARROW_LENGTH = 0.06
_MARGIN, _LEGEND_HEIGHT, _TITLE_HEIGHT = 0.1, 0.35, 0.35
_INCHES_WORTH_A_CUT = 1.0
_FEWEST_BOXES, _MOST_BOXES = 3, 1000


class _Drawing(NamedTuple):
    folded: Folded
    layout: Layout
    width: float
    """Of its room."""


DIAGRAMS: WeakKeyDictionary[Axes, "Diagram"] = WeakKeyDictionary()


@styled()
def diagram(
    graph: Planned,
    plan: Plan | None = None,
    *,
    level: str = "auto",
    within: Patterns = (),
    ax: Axes | None = None,
) -> Axes:
    """Boxes coloured by the plan, and arrows as thick as the bytes that they carry.

    `level` is `layer`, `scope`, `block` or `stage`; by default the finest that stays readable.
    `within` shows only the layers that match, such as one block.
    """
    profile, is_own = profile_of(graph, plan), ax is None
    folded = fold(profile, level, within)
    if len(folded.boxes) > _MOST_BOXES:
        raise UsageError(
            f"{len(folded.boxes):,} boxes are too many. Choose a coarser level, or `within`."
        )
    ax = axes_for(ax, pd.DataFrame())
    DIAGRAMS[ax] = drawn = Diagram(ax, profile, folded.level, within, may_fold=level == "auto")
    ax.set_axis_off()
    ax.set_anchor("N")
    if is_own:
        figure: Any = ax.figure
        figure.set_size_inches(WIDTHS["two"], drawn.fill_figure(WIDTHS["two"], PAGE_HEIGHT))
    else:
        drawn.fill_axes()
    return ax


class Diagram:
    """It is laid out again for each size at which it is saved."""

    shown: _Drawing

    def __init__(
        self, ax: Axes, profile: Profile, level: str, within: Patterns, *, may_fold: bool
    ) -> None:
        self._ax, self._level, self._may_fold = proxy(ax), level, may_fold
        self._folded = cache(lambda level: fold(profile, level, within))
        self._layouts = cache(lambda level: layouts(self._folded(level)))
        self._levels = levels_from(level, within)
        self._artists: list[Artist] = []

    def fill_figure(self, width: float, height: float) -> float:
        """The height that the figure then needs."""
        has_title = any(each.get_text() for each in titles_of(self._ax))
        above = _LEGEND_HEIGHT + _TITLE_HEIGHT * has_title
        self.draw(drawing := self._fitted(width - _MARGIN, height - above))
        return min(
            drawing.layout.height * min(drawing.width / drawing.layout.width, 1) + above, height
        )

    def fill_axes(self) -> None:
        room = self._ax.get_position(original=True).transformed(self._ax.figure.transSubfigure)
        self.draw(self._fitted(*(room.size / self._ax.figure.dpi)))

    def _fitted(self, width: float, height: float) -> _Drawing:
        def fitting(level: str) -> list[Layout]:
            return [e for e in self._layouts(level) if e.width <= width and e.height <= height]

        telling = [e for e in self._levels if len(self._folded(e).boxes) >= _FEWEST_BOXES]
        level = next(filter(fitting, [self._level, *telling]), None)
        room = f"{width + _MARGIN:.1f} by {height:.1f} in"
        if level and (level == self._level or self._may_fold):
            if level != self._level and self._artists:
                warn(f"To fit {room}, the diagram is by {level}, not {self._level}.", LayoutWarning)
            elif not self._artists:
                self._level = level
            layout = min(
                fitting(level), key=lambda e: e.height + _INCHES_WORTH_A_CUT * e.loose_ends / 2
            )
            return _Drawing(self._folded(level), layout, width)

        def scale(layout: Layout) -> float:
            return min(width / layout.width, height / layout.height)

        layout = max(self._layouts(self._level), key=scale)
        way_out = f"level={level!r} would fit" if level else "Give it more room, or use `within`"
        if (points := _CAPTION_POINTS * scale(layout)) < _LEAST_POINTS:
            warn(f"In {room}, the diagram has text of {points:.1f} pt. {way_out}.", LayoutWarning)
        return _Drawing(self._folded(self._level), layout, width)

    def draw(self, drawing: _Drawing) -> None:
        ax, (folded, layout, width), self.shown = self._ax, drawing, drawing
        for artist in self._artists:
            artist.remove()
        boxes = zip(folded.boxes, layout.centres, box_widths(folded), strict=True)
        self._artists = [
            *(artist for box in boxes for artist in _box(*box)),
            *(artist for e in layout.arrows for artist in _arrow(e, folded.thickness(e.ends))),
        ]
        for artist in self._artists:
            artist.set(clip_on=False, in_layout=False)
            ax.add_artist(artist)
        spare = max(width - layout.width, 0) / 2
        ax.set(xlim=(-spare, layout.width + spare), ylim=(layout.height, 0), aspect="equal")
        NUMBERS[ax.axes] = pd.DataFrame(folded.boxes)
        legend(ax.axes, _keys(folded))


def _keys(folded: Folded) -> list[Artist]:
    fates = {box.fate for box in folded.boxes}
    keys: list[Artist] = [
        Patch(color=FATE_COLOURS[f][0], label=f, lw=0) for f in FATE_COLOURS if f in fates
    ]
    keys.append(Patch(color="none", label="sizes: what each keeps"))
    if folded.arrows:
        thickest = max(folded.arrows, key=folded.arrows.__getitem__)
        label, points = (
            f"carries {format_size(folded.arrows[thickest])}",
            folded.thickness(thickest),
        )
        keys.append(Line2D([], [], color=MUTED, lw=points, label=label, solid_capstyle="butt"))
    return keys


class _ScaledText(Text):
    """Text that shrinks and grows with the drawing."""

    def __init__(self, x: float, y: float, text: str, points: float, colour: str) -> None:
        super().__init__(x, y, text, color=colour, ha="center", va="center")
        self._points = points

    def draw(self, renderer: RendererBase) -> None:
        (start, _), (end, _) = self.get_transform().transform([(0, 0), (1, 0)])
        self.set_fontsize(self._points * (end - start) / renderer.points_to_pixels(72))
        super().draw(renderer)


def _box(box: Any, centre: Any, width: float) -> list[Artist]:
    (x, y), (fill, ink) = centre, FATE_COLOURS[box.fate]
    corner, style = (x - width / 2, y - BOX_HEIGHT / 2), "round,pad=0,rounding_size=0.04"
    return [
        FancyBboxPatch(corner, width, BOX_HEIGHT, style, color=fill, lw=0),
        _ScaledText(x, y - 0.05, box.label, _LABEL_POINTS, ink),
        _ScaledText(x, y + 0.065, box.size, _CAPTION_POINTS, ink),
    ]


def _arrow(arrow: Arrow, thickness: float) -> list[Artist]:
    points, artists = arrow.points, list[Artist]()
    tip, shaft = points[-1], points[np.hypot(*(points - points[-1]).T) > _ARROW_LENGTH]
    along = _direction(shaft[-1] if len(shaft) else points[0], tip)
    base, side = tip - _ARROW_LENGTH * along, (0.02 + thickness / 110) * along[::-1] * (-1, 1)
    line = np.vstack([shaft, base + 0.1 * _ARROW_LENGTH * along]).T
    artists.append(Line2D(*line, color=MUTED, lw=thickness, solid_capstyle="butt", zorder=0))
    artists.append(Polygon([tip, base + side, base - side], color=MUTED, lw=0, zorder=0))
    for number, (x, y) in (
        (arrow.enters, points[0] - 0.07 * _direction(points[0], points[len(points) // 3])),
        (arrow.leaves, tip + 0.07 * along),
    ):
        if number:
            artists.append(_ScaledText(x, y, str(number), _CAPTION_POINTS, MUTED))
    return artists


def _direction(start: Any, end: Any) -> Any:
    return (end - start) / (np.hypot(*(end - start)) or 1)
