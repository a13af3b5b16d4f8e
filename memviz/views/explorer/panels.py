"""The explorer's text and its small chart, as HTML."""

from html import escape

import numpy as np

from memviz.core.units import format_size
from memviz.simulation.lifetimes import Use
from memviz.simulation.profile import Profile
from memviz.views.explorer.exploration import Exploration
from memviz.views.palette import USE_COLOURS

_LISTED = 8
_CHART = {"left": 60, "right": 232, "top": 8, "bottom": 104}


def text(words: str, css: str = "") -> str:
    return f'<div class="tex2jax_ignore {css}">{escape(words)}</div>'


def summary(exploration: Exploration) -> str:
    profile, plain, pinned = exploration.profile, exploration.plain, exploration.pinned
    graph, saving = profile.graph, 1 - profile.peak_bytes / max(plain.peak_bytes, 1)
    figures = [
        ("memviz-peak", format_size(profile.peak_bytes), "peak"),
        (
            "",
            f"{abs(saving):.0%}",
            f"{'saved of' if saving >= 0 else 'more than'} {format_size(plain.peak_bytes)}",
        ),
        ("", f"{profile.recompute:.0%}", "of forward FLOPs again"),
        ("", format_size(profile.total_bytes), "in total"),
    ]
    if profile.slowdown is not None:
        figures.append(("", f"+{profile.slowdown:.0%}", "step time"))
    if (room := exploration.room) is not None:
        spare = room - profile.peak_bytes
        verdict = (
            ("memviz-good", "fits", "to spare")
            if spare >= 0
            else ("memviz-bad", "too large", "over")
        )
        figures.append((verdict[0], verdict[1], f"{format_size(abs(spare))} {verdict[2]}"))
    if pinned:
        figures.append(
            (
                "memviz-pinned",
                format_size(pinned.peak_bytes),
                f"pinned, {pinned.recompute:.0%} again",
            )
        )
    cells = "".join(
        f'<div class="{css}"><b>{big}</b><span>{small}</span></div>' for css, big, small in figures
    )
    title = text(
        f"{graph.name}, batch {graph.batch}, {graph.dtype}: {profile.label}", "memviz-title"
    )
    return f'{title}<div class="memviz-figures">{cells}</div>'


def side(exploration: Exploration) -> str:
    chart = (
        _frontier(exploration) if exploration.has_frontier else text("Searching…", "memviz-hint")
    )
    return text("The best plans found", "memviz-title") + chart + _alive(exploration.profile)


def _frontier(exploration: Exploration) -> str:
    curve, profile = exploration.frontier_here(), exploration.profile
    highest = max(curve[0][1], profile.peak_bytes, 1)

    def place(recompute: float, peak: float) -> tuple[str, str]:
        x = _CHART["left"] + recompute * (_CHART["right"] - _CHART["left"])
        return (
            f"{x:.1f}",
            f"{_CHART['bottom'] - peak / highest * (_CHART['bottom'] - _CHART['top']):.1f}",
        )

    def dot(each: Profile | None, colour: str) -> str:
        if each is None:
            return ""
        x, y = place(each.recompute, each.peak_bytes)
        return (
            f'<circle cx="{x}" cy="{y}" r="4" fill="var(--mv-{colour})" stroke="var(--mv-paper)"/>'
        )

    steps = "".join("H{}V{}".format(*place(*point)) for point in curve)
    left, right, top, bottom = _CHART.values()
    return (
        '<svg viewBox="0 0 240 122" role="img" aria-label="Peak against recomputation">'
        f'<path d="M{left} {top}V{bottom}H{right}" fill="none" stroke="var(--mv-rule)"/>'
        f'<path d="M{" ".join(place(*curve[0]))}{steps}" fill="none" '
        'stroke="var(--mv-accent)" stroke-width="1.5"/>'
        f"{dot(exploration.pinned, 'pinned')}{dot(profile, 'ink')}"
        f'<text x="{left - 6}" y="{top + 4}" text-anchor="end">{format_size(highest)}</text>'
        f'<text x="{left - 6}" y="{bottom + 3}" text-anchor="end">0</text>'
        f'<text x="{(left + right) / 2}" y="{bottom + 13}" text-anchor="middle">recomputed</text>'
        f'<text x="{right}" y="{bottom + 13}" text-anchor="end">100%</text></svg>'
    )


def _alive(profile: Profile) -> str:
    lives, alive = profile.lifetimes, profile.peak_entries
    rows = [
        (
            USE_COLOURS[Use(lives.uses[entry])],
            profile.graph.tensors[lives.tensors[entry]].name,
            lives.nbytes[entry],
        )
        for entry in alive[:_LISTED]
    ]
    if len(alive) > _LISTED:
        rows.append(
            ("none", f"{len(alive) - _LISTED:,} more", np.sum(lives.nbytes[alive[_LISTED:]]))
        )
    rows.append(
        ("var(--mv-ghost)", "allocator waste", np.int64(profile.peak_bytes - profile.live_bytes))
    )
    cells = "".join(
        f'<i style="background:{colour}"></i><span title="{escape(name)}">{escape(name)}</span>'
        f"<span>{format_size(nbytes)}</span>"
        for colour, name, nbytes in rows
    )
    return (
        text("Alive at the peak", "memviz-title")
        + f'<div class="memviz-alive tex2jax_ignore">{cells}</div>'
    )
