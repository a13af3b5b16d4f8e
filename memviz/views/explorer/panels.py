"""The explorer's text and its small chart, as HTML."""

import math
from functools import lru_cache
from html import escape
from itertools import pairwise
from typing import NamedTuple

from memviz.core.timeline import Timeline
from memviz.support.errors import MemvizError
from memviz.support.units import format_share, format_size
from memviz.views.explorer.exploration import Exploration, Inspection
from memviz.views.frames import Frame, frame_of
from memviz.views.palette import USE_COLOURS
from memviz.views.scene import deciding_bytes, differences, has_segments

_LISTED = 8
_TICK = 0.2
"""The chart ends at a multiple of this, so that a slider seldom changes its scale."""
_BOX, _LEFT, _RIGHT, _TOP, _BOTTOM = 'viewBox="0 0 240 124"', 60, 228, 8, 96
_CHART_TITLE = '<div class="memviz-title">The best plans found</div>'

Figure = tuple[str, str, str]
"""A CSS class, a value and its caption."""


def text(words: str, css: str = "") -> str:
    return f'<div class="tex2jax_ignore {css}">{escape(words)}</div>'


def progress(done: int, total: int, unit: str) -> str:
    return f'<progress value="{done}" max="{total}"></progress> {unit} {done} of {total}'


def summary(lines: str) -> str:
    return lines and f'<div class="memviz-summary tex2jax_ignore">{escape(lines)}</div>'


def error_text(error: Exception) -> str:
    words = str(error) if isinstance(error, MemvizError) else f"{type(error).__name__}: {error}"
    return text(words, "memviz-bad")


def frame_with_text(
    shown: Exploration | Inspection, *, editable: bool = True, preview: bool = False
) -> Frame:
    if isinstance(shown, Inspection):
        timeline, editable = shown.scene.timeline, False
        texts = {"above": _timeline_summary(timeline), "beside": _alive(timeline, 2 * _LISTED)}
    else:
        remarks = "".join(text(each, "memviz-hint") for each in shown.remarks())
        texts = {"above": _summary(shown) + remarks, "beside": _alive(shown.scene.timeline)}
        texts |= _frontier(shown)
    names, drawing = frame_of(shown.scene, editable=editable, preview=preview)
    gets_pool = isinstance(shown, Exploration) and has_segments(shown.profile)
    return Frame(names, drawing | texts | {"getsPool": gets_pool})


def why_too_large(exploration: Exploration) -> str:
    """It stands under the sliders, which would otherwise move away as the verdict changes."""
    verdict = exploration.scene.verdict
    said = verdict.explanation() if verdict and not verdict.fits else []
    return text(" ".join(said), "memviz-finding") if said else ""


def _summary(exploration: Exploration) -> str:
    """With a card, it leads with what must fit on that."""
    profile, scene, graph = exploration.profile, exploration.scene, exploration.profile.graph
    peak, verdict = format_size(profile.peak_bytes), scene.verdict
    own, plain = profile.peak_bytes, exploration.plain.peak_bytes
    if verdict and scene.capacity:
        own, plain = verdict.needed_bytes, scene.plain_bytes
        room = f"{scene.noun}, of {format_size(max(verdict.room, 0))} on {scene.capacity.label}"
        spare = format_size(abs(verdict.room - own))
        figures = [
            ("memviz-lead", format_size(own), room),
            ("memviz-good", "fits", f"{spare} to spare")
            if verdict.fits
            else ("memviz-bad", "too large", f"{spare} over"),
            ("memviz-peak", peak, "the step's own peak, above the weights"),
        ]
    else:
        figures = [("memviz-lead memviz-peak", peak, "the step's own peak")]
    saving = 1 - own / max(plain, 1)
    compared = f"{'saved of' if saving >= 0 else 'more than'} {format_size(plain)}"
    figures += [
        ("", f"{abs(saving):.0%}", compared),
        ("", f"+{format_share(profile.slowdown)}", "time, estimated"),
        ("", format_share(profile.recompute), "of forward FLOPs again"),
    ]
    if not verdict:
        total = ("", format_size(profile.total_bytes), "with weights and state")
        figures += _of_iteration(scene.timeline) if scene.is_iteration else [total]
    if pinned := exploration.pinned:
        caption = f"{scene.pinned_label}: {scene.noun}, +{format_share(pinned.slowdown)} time"
        figures.append(("memviz-pinned", format_size(scene.pinned_bytes), caption))
    title = f"{', '.join([graph.name, *graph.sizes_in_words])}: {scene.timeline.origin.label}"
    return _headline(title, figures)


def _timeline_summary(timeline: Timeline) -> str:
    figures = [*_of_iteration(timeline), ("", f"{len(timeline.buffers):,}", "buffers")]
    said = [text(str(each), "memviz-finding memviz-bad") for each in timeline.failures[-1:]]
    if verdict := timeline.verdict:
        css = {True: "memviz-good", False: "memviz-bad", None: ""}[verdict.fits]
        said.append(text(verdict.words, f"memviz-finding {css}"))
    return "".join(said) + _headline(f"{timeline.name}: {timeline.origin.label}", figures)


def _of_iteration(timeline: Timeline) -> list[Figure]:
    sizes = {"allocated": timeline.allocated_bytes, "reserved": timeline.reserved_bytes}
    return [("", format_size(nbytes), f"{name} at most") for name, nbytes in sizes.items()]


def _headline(title: str, figures: list[Figure]) -> str:
    cells = (
        f'<div class="{css}"><b>{big}</b><span>{escape(small)}</span></div>'
        for css, big, small in figures
    )
    return f'{text(title, "memviz-title")}<div class="memviz-figures">{"".join(cells)}</div>'


class _Scale(NamedTuple):
    """Across goes the square root of the extra time, since the first percents save the most."""

    widest: float
    highest: float

    def place(self, slowdown: float, peak: float) -> tuple[float, float]:
        x = _LEFT + math.sqrt(slowdown / self.widest) * (_RIGHT - _LEFT)
        return round(x, 1), round(_BOTTOM - peak / self.highest * (_BOTTOM - _TOP), 1)


def _frontier(exploration: Exploration) -> dict[str, str]:
    """The chart, which a slider seldom changes, and the marks that move on it."""
    if not exploration.has_curve:
        return {"chart": _CHART_TITLE + text("Searching…", "memviz-hint")}
    curve, dots = exploration.curve, {"ink": exploration.profile}
    if exploration.pinned and not differences(exploration.pinned.graph, exploration.profile.graph):
        dots = {"pinned": exploration.pinned} | dots
    capacity = exploration.state.capacity
    placed = {name: (each.slowdown, deciding_bytes(each, capacity)) for name, each in dots.items()}
    points = [*curve.values(), *placed.values()]
    widest, highest = (max(*each, 1e-3) for each in zip(*points, strict=True))
    scale = _Scale(_TICK * math.ceil(widest / _TICK), highest)
    marks = (
        '<circle cx="{}" cy="{}" r="4" fill="var(--mv-{})" stroke="var(--mv-paper)"/>'.format(
            *scale.place(*each), colour
        )
        for colour, each in placed.items()
    )
    return {
        "chart": _chart(tuple(curve.items()), scale),
        "marks": f"<svg {_BOX}>{''.join(marks)}</svg>",
    }


@lru_cache(maxsize=4)
def _chart(curve: tuple[tuple[int, tuple[float, int]], ...], scale: _Scale) -> str:
    def label(x: float, y: float, words: str, anchor: str = "middle") -> str:
        return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{words}</text>'

    places = [scale.place(*point) for _, point in curve]
    edges = [_LEFT - 6, *((a + b) / 2 for (a, _), (b, _) in pairwise(places)), _RIGHT + 6]
    choices = (
        f'<g data-point="{row}"><title>{format_size(peak)}, +{format_share(cost)} time</title>'
        f'<rect x="{start:.1f}" width="{end - start:.2f}" height="{_BOTTOM}"/>'
        f'<circle cx="{x}" cy="{y}" r="3"/></g>'
        for (row, (cost, peak)), (x, y), (start, end) in zip(
            curve, places, pairwise(edges), strict=True
        )
    )
    ticks = (0, scale.widest / 4, scale.widest)
    labels = [
        *(label(scale.place(each, 0)[0], _BOTTOM + 12, format_share(each)) for each in ticks),
        label((_LEFT + _RIGHT) / 2, _BOTTOM + 24, "extra time, estimated"),
        label(_LEFT - 6, _TOP + 4, format_size(scale.highest), "end"),
        label(_LEFT - 6, _BOTTOM, "0", "end"),
    ]
    return (
        f'{_CHART_TITLE}<svg {_BOX} role="img" aria-label="Peak against time">'
        f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="var(--mv-rule)"/>'
        f'<path d="M{places[0][0]} {places[0][1]}{"".join(f"H{x}V{y}" for x, y in places)}" '
        'fill="none" stroke="var(--mv-accent)" stroke-width="1.5"/>'
        f"{''.join([*choices, *labels])}</svg>"
    )


def _alive(timeline: Timeline, most: int = _LISTED) -> str:
    holders = timeline.holder_groups(most)
    rows = [
        (USE_COLOURS[each.role], each.name + f" ×{each.buffers}" * (each.buffers > 1), each.nbytes)
        for each in holders
    ]
    if rest := len(timeline.peak_rows) - sum(each.buffers for each in holders):
        listed = sum(each.nbytes for each in holders)
        rows.append(("none", f"{rest:,} more", timeline.allocated_bytes - listed))
    waste = timeline.reserved_bytes - timeline.allocated_bytes
    rows.append(("var(--mv-ghost)", "allocator waste", waste))
    cells = "".join(
        f'<i style="background:{colour}"></i>'
        f'<span title="{escape(name)}"><bdi>{escape(name)}</bdi></span>'
        f"<span>{format_size(nbytes)}</span>"
        for colour, name, nbytes in rows
    )
    return (
        text("Alive at the peak", "memviz-title")
        + f'<div class="memviz-alive tex2jax_ignore">{cells}</div>'
    )
