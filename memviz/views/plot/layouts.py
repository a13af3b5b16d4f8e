"""Where a diagram's boxes and arrows go. Graphviz ranks them; here they are wrapped or turned."""

from collections.abc import Iterator
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memviz.frameworks import worker
from memviz.views.folding import Folded

Points = NDArray[np.float64]
"""Rows of x and y, in inches."""

BOX_HEIGHT = 0.27
_CHARACTER_WIDTH = 0.06
_GAP = 0.16
_STUB = 0.2
"""Beyond a cut, for the loose end of an arrow and its number."""
_SAMPLES = 12
_MOST_STRIPS = 12
_LOOSE_ENDS_A_CUT = 4
"""With more, a reader cannot follow the arrows."""


class Arrow(NamedTuple):
    ends: tuple[int, int]
    points: Points
    enters: int = 0
    leaves: int = 0
    """Where it is cut, the number that both loose ends bear."""


class Layout(NamedTuple):
    centres: Points
    arrows: list[Arrow]
    width: float
    height: float
    strips: int

    @property
    def loose_ends(self) -> int:
        return sum(bool(each.enters or each.leaves) for each in self.arrows)


def box_widths(folded: Folded) -> Points:
    lengths = [max(len(box.label), 0.9 * len(box.size)) for box in folded.boxes]
    return np.array([_CHARACTER_WIDTH * length + 0.08 for length in lengths])


def layouts(folded: Folded) -> list[Layout]:
    """Running down in one column or more, and to the right in one row or more."""
    upright = np.column_stack([box_widths(folded), np.full(len(folded.boxes), BOX_HEIGHT)])
    both = (upright, upright[:, ::-1])
    job = partial(_rank, [_source(sizes, folded) for sizes in both])
    texts = list(worker.stream(job, {}, timeout=120, shared=True))  # Graphviz logs, and may crash
    down, right = (
        _wrappings(sizes, *_parse(text)) for sizes, text in zip(both, texts, strict=True)
    )
    every = [*down, *map(_turned, right)]
    return [each for each in every if each.loose_ends <= _LOOSE_ENDS_A_CUT * (each.strips - 1)]


def _source(sizes: Points, folded: Folded) -> str:
    """Boxes of fixed size without text, so that no font and no name affects the layout."""
    lines = [f"digraph {{ ranksep={_GAP}; nodesep=0.08; edge [arrowhead=none]"]
    lines += [
        f'{number} [shape=box fixedsize=true label="" width={width:.3f} height={height:.3f}]'
        for number, (width, height) in enumerate(sizes)
    ]
    return "\n".join([*lines, *(f"{a} -> {b}" for a, b in folded.arrows), "}"])


def _rank(sources: list[str]) -> Iterator[str]:
    import pygraphviz

    for source in sources:
        yield pygraphviz.AGraph(source).draw(format="plain", prog="dot").decode()


def _parse(text: str) -> tuple[Points, list[Arrow]]:
    """With y growing downwards, and each curve as a line through many points."""
    centres, arrows, t = {}, [], np.linspace(0, 1, _SAMPLES)[:, None]
    weights = np.hstack([(1 - t) ** 3, 3 * t * (1 - t) ** 2, 3 * t**2 * (1 - t), t**3])
    for kind, *fields in map(str.split, text.splitlines()):
        if kind == "node":
            centres[int(fields[0])] = (float(fields[1]), -float(fields[2]))
        elif kind == "edge":
            knots = np.array(fields[3 : 3 + 2 * int(fields[2])], float).reshape(-1, 2) * (1, -1)
            curve = np.vstack([weights @ knots[at : at + 4] for at in range(0, len(knots) - 1, 3)])
            arrows.append(Arrow((int(fields[0]), int(fields[1])), curve))
    return np.array([centres[number] for number in sorted(centres)]), arrows


def _wrappings(sizes: Points, centres: Points, arrows: list[Arrow]) -> Iterator[Layout]:
    tops, bottoms = centres[:, 1] - sizes[:, 1] / 2, centres[:, 1] + sizes[:, 1] / 2
    ranks = np.unique(centres[:, 1].round(2))
    middles = [(a + b) / 2 for a, b in pairwise(ranks)]
    gaps = np.array(
        [(bottoms[centres[:, 1] < y].max() + tops[centres[:, 1] > y].min()) / 2 for y in middles]
    )
    spans = np.array([sorted(centres[list(each.ends), 1]) for each in arrows]).reshape(-1, 2)
    crossing = ((spans[:, :1] < gaps) & (gaps < spans[:, 1:])).sum(axis=0)
    for strips in range(1, min(len(ranks), _MOST_STRIPS) + 1):
        even = np.linspace(tops.min(), bottoms.max(), strips + 1)[1:-1]
        cuts = sorted({gaps[(abs(gaps - y) + 0.2 * crossing).argmin()] for y in even})
        yield _wrapped(sizes, centres, arrows, cuts)


def _wrapped(sizes: Points, centres: Points, arrows: list[Arrow], cuts: list[float]) -> Layout:
    placed, pieces, left, height = centres.copy(), [], 0.0, 0.0
    numbers: dict[int, int] = {}
    for top, bottom in pairwise([-np.inf, *cuts, np.inf]):
        inside, own = (top < centres[:, 1]) & (centres[:, 1] < bottom), []
        for arrow in arrows:
            start, end = ((top < centres[box, 1] < bottom) for box in arrow.ends)
            if start or end:
                number = 0 if start and end else numbers.setdefault(arrow.ends[0], len(numbers) + 1)
                points = _between(arrow.points, top - _GAP / 4, bottom + _GAP / 4)
                own.append(Arrow(arrow.ends, points, number * (not start), number * (not end)))
        corners = [(centres + side * sizes / 2)[inside] for side in (-1, 1)]
        extent = np.vstack([*corners, *(each.points for each in own)])
        low, high = extent.min(axis=0), extent.max(axis=0)
        low[1] = (corners[0][:, 1].min() - _STUB - _GAP / 2) if cuts else low[1]
        shift = np.array([left, 0]) - low
        placed[inside] += shift
        pieces += [each._replace(points=each.points + shift) for each in own]
        left += high[0] - low[0] + _GAP
        height = max(height, high[1] - low[1] + _STUB * (bottom < np.inf))
    return Layout(placed, pieces, left - _GAP, height, len(cuts) + 1)


def _between(points: Points, top: float, bottom: float) -> Points:
    """The part of a line that lies between two heights."""
    finer = np.column_stack(
        [
            np.interp(np.arange(0, len(points) - 0.9, 0.25), np.arange(len(points)), e)
            for e in points.T
        ]
    )
    return np.asarray(finer[(top <= finer[:, 1]) & (finer[:, 1] <= bottom)])


def _turned(layout: Layout) -> Layout:
    arrows = [each._replace(points=each.points[:, ::-1]) for each in layout.arrows]
    return Layout(layout.centres[:, ::-1], arrows, layout.height, layout.width, layout.strips)
