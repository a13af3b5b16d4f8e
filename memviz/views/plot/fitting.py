"""A figure at another size for a while, with nothing clipped and nothing overlapping."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import pairwise

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from memviz.support.errors import LayoutWarning, warn
from memviz.views.paper import PAGE_HEIGHT
from memviz.views.plot.diagram import DIAGRAMS
from memviz.views.plot.frame import NUMBERS, refit_legend, titles_of

_LOWEST_AXES, _USUAL_AXES = 0.55, 1.5
"""Inches: under a height that was asked for, and otherwise."""
_GROWTH = 0.15


@contextmanager
def resized(figure: Figure, width: float, height: float | None) -> Iterator[None]:
    """Without a height, a plot keeps its own and a diagram takes what it needs."""
    own_size = tuple(figure.get_size_inches())
    with ExitStack() as undo:
        undo.callback(_lay_out, figure, *own_size)
        _lend_layout(figure, undo)
        if len(figure.axes) == 1 and (diagram := DIAGRAMS.get(figure.axes[0])):
            undo.callback(diagram.draw, diagram.shown)
            needed = diagram.fill_figure(width, height or PAGE_HEIGHT)
            _lay_out(figure, width, height or needed)
        else:
            _make_room(figure, width, height, own_size[1])
            for diagram in (DIAGRAMS[ax] for ax in figure.axes if ax in DIAGRAMS):
                undo.callback(diagram.draw, diagram.shown)
                diagram.fill_axes()
        yield


def _lend_layout(figure: Figure, undo: ExitStack) -> None:
    """A figure of the user's own may have no layout engine, and labels too long for their room."""
    if figure.get_layout_engine() is None and all(ax.get_subplotspec() for ax in figure.axes):
        names = ("left", "bottom", "right", "top", "wspace", "hspace")
        undo.callback(figure.subplots_adjust, *(getattr(figure.subplotpars, n) for n in names))
        undo.callback(figure.set_layout_engine, None)
        figure.set_layout_engine("tight", pad=0.4, w_pad=1, h_pad=1)
    for ax in figure.axes:
        for text in (*titles_of(ax), ax.xaxis.label):
            undo.callback(text.set_wrap, text.get_wrap())
            text.set_wrap(True)
        undo.callback(ax.yaxis.label.set_text, ax.get_ylabel())


def _make_room(figure: Figure, width: float, asked: float | None, own: float) -> None:
    height = asked or own
    _lay_out(figure, width, height)
    is_free = not asked and len(figure.axes) == 1
    lowest = min(_USUAL_AXES, own / 2) if is_free else _LOWEST_AXES
    while (crowded := [e for e in figure.axes if _is_crowded(e, lowest)]) and height < PAGE_HEIGHT:
        if not any([_break_label(ax) for ax in crowded]):  # noqa: C419, each is to be tried
            height += _GROWTH
        _lay_out(figure, width, height)
    if asked and height > asked:
        warn(
            f"The figure is {height:.2f} in high, as its text has no room in {asked:g} in.",
            LayoutWarning,
        )


def _lay_out(figure: Figure, width: float, height: float) -> None:
    figure.set_size_inches(width, height, forward=False)
    for ax in figure.axes:
        if (cell := ax.get_subplotspec()) and figure.get_layout_engine():
            ax.set_subplotspec(cell)  # layout starts from here, whatever was drawn before
    for _ in range(2):  # the legend follows the axes' width, and the axes the legend's height
        for ax in figure.axes:
            refit_legend(ax)
        if engine := figure.get_layout_engine():
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                engine.execute(figure)  # where it gives up, the figure counts as crowded


def _is_crowded(ax: Axes, lowest: float) -> bool:
    if ax not in NUMBERS or ax in DIAGRAMS or not ax.get_subplotspec():
        return False
    whole, page = ax.get_tightbbox(), ax.figure.bbox
    assert whole
    low, high = sorted(ax.get_ylim())
    ticks = [each for each in ax.get_yticklabels() if low <= each.get_position()[1] <= high]
    rows = sorted((each.get_window_extent() for each in ticks), key=lambda extent: extent.y0)
    return bool(
        ax.bbox.height < lowest * ax.figure.dpi
        or whole.y0 < page.y0
        or whole.y1 > page.y1
        or any(above.y0 < below.y1 - 1 for below, above in pairwise(rows))
    )


def _break_label(ax: Axes) -> bool:
    """Put the upright label on two lines, if it is longer than its axis and is still on one."""
    label, words = ax.yaxis.label, ax.get_ylabel().split(" ")
    if (
        "\n" in ax.get_ylabel()
        or len(words) < 2
        or label.get_window_extent().height <= ax.bbox.height
    ):
        return False
    halves = ((" ".join(words[:at]), " ".join(words[at:])) for at in range(1, len(words)))
    label.set_text("\n".join(min(halves, key=lambda lines: max(map(len, lines)))))
    return True
