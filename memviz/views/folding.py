"""The forward pass folded into a few boxes and arrows, for the diagram and for DOT."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np

from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.core.timeline import Use
from memviz.core.topology import Mask
from memviz.simulation.profile import Profile
from memviz.structure.cuts import flow
from memviz.structure.stages import stages
from memviz.support.errors import require_choice
from memviz.support.patterns import Patterns
from memviz.support.units import format_size
from memviz.views.palette import FATE_COLOURS
from memviz.views.subjects import Planned, profile_of

_MOST_READABLE = 40
_THICKEST = 3.0
_LONGEST_LABEL = 32

Groups = list[tuple[str, list[int]]]
"""A label and its forward operators."""


class Box(NamedTuple):
    label: str
    layers: int
    kept_bytes: int
    recomputed: float
    """The share of its layers that run again."""

    @property
    def fate(self) -> str:
        return "kept" if self.recomputed == 0 else "recomputed" if self.recomputed == 1 else "mixed"

    @property
    def size(self) -> str:
        return format_size(self.kept_bytes)


class Folded(NamedTuple):
    boxes: list[Box]
    arrows: dict[tuple[int, int], int]
    """The bytes that pass from one box to another."""
    level: str

    def thickness(self, arrow: tuple[int, int]) -> float:
        """In points."""
        return 0.4 + _THICKEST * self.arrows[arrow] / max(self.arrows.values())


def levels_from(level: str, within: Patterns) -> list[str]:
    """It, and those that are coarser."""
    order = _order(within)
    return [
        level,
        *(each for each in order if list(_LEVELS).index(each) > list(_LEVELS).index(level)),
    ]


def _order(within: Patterns) -> list[str]:
    """Scopes tell the parts of a block apart, but say little of a whole network."""
    return [level for level in _LEVELS if within or level != "scope"]


def fold(profile: Profile, level: str, within: Patterns) -> Folded:
    require_choice("level", level, ("auto", *_LEVELS))
    graph = profile.graph
    chosen = np.flatnonzero(
        graph.select(within) if within else np.ones_like(profile.rerun)
    ).tolist()
    for name in _order(within) if level == "auto" else [level]:
        groups = _LEVELS[name](graph, chosen, profile.rerun)
        if len(groups) <= _MOST_READABLE:
            break

    members = [own for _, own in groups]
    buffers, producers = profile.timeline.buffers, graph.topology.producers
    kept, is_kept = np.zeros(profile.steps, dtype=np.int64), buffers.roles == Use.KEPT
    np.add.at(kept, buffers.starts[is_kept], buffers.nbytes[is_kept])
    boxes = [
        Box(label, len(own), int(kept[own].sum()), profile.rerun[own].mean())
        for label, own in zip(_labels(graph, groups), members, strict=True)
    ]
    box_of = {position: box for box, (_, own) in enumerate(groups) for position in own}
    passing: dict[tuple[int, int], set[int]] = defaultdict(set)
    for position, box in box_of.items():
        for tensor in graph.operators[position].reads:
            if (source := box_of.get(producers[tensor], box)) != box:
                passing[source, box].add(tensor)
    arrows = {arrow: int(graph.nbytes[list(each)].sum()) for arrow, each in passing.items()}
    return Folded(boxes, arrows, name)


def to_dot(
    graph: Planned, plan: Plan | None = None, *, level: str = "auto", within: Patterns = ()
) -> str:
    """What `mv.plot.diagram` draws, as source for Graphviz."""
    folded = fold(profile_of(graph, plan), level, within)
    lines = [
        "digraph {",
        '  node [shape=box, style="rounded,filled", fontname=Helvetica, color=none]',
    ]
    for number, box in enumerate(folded.boxes):
        label = re.sub(r'["\\]', r"\\\g<0>", " ".join(box.label.split())).replace("&", "&amp;")
        fill, ink = FATE_COLOURS[box.fate]
        colours = f'fillcolor="{fill}", fontcolor="{ink}"'
        lines.append(f'  {number} [label="{label}\\nkeeps {box.size}", {colours}]')
    for arrow, nbytes in folded.arrows.items():
        width = folded.thickness(arrow)
        lines.append(
            f'  {arrow[0]} -> {arrow[1]} [penwidth={width:.2f}, tooltip="{format_size(nbytes)}"]'
        )
    return "\n".join([*lines, "}", ""])


def _by_layer(graph: Graph, chosen: list[int], rerun: Mask) -> Groups:
    names = _relative_names(graph, chosen)
    counts, kinds = Counter(names.values()), {at: graph.operators[at].kind for at in chosen}
    return [
        (
            name
            if name and counts[name] == 1
            else f"{name.removesuffix(kinds[at])} {kinds[at]}".strip(),
            [at],
        )
        for at, name in names.items()
    ]


def _by_scope(graph: Graph, chosen: list[int], rerun: Mask) -> Groups:
    """By the first part of the name in which the layers differ."""
    groups = defaultdict(list)
    for position, name in _relative_names(graph, chosen).items():
        groups[re.split(r"[_./]", name)[0]].append(position)
    return list(groups.items())


def _by_block(graph: Graph, chosen: list[int], rerun: Mask) -> Groups:
    """Neighbouring blocks that are alike in make and in plan share one box."""
    members = set(chosen)
    spans = pairwise([-1, *flow(graph).cuts, len(rerun) - 1])
    blocks = [own for a, b in spans if (own := [at for at in range(a + 1, b + 1) if at in members])]

    def make(block: list[int]) -> list[tuple[object, ...]]:
        operators = (graph.operators[at] for at in block)
        return [
            (each.kind, graph.tensors[each.outputs[0]].type, rerun[at])
            for at, each in zip(block, operators, strict=True)
        ]

    groups = []
    for _, alike in groupby(blocks, make):
        run = list(alike)
        names = [graph.operators[at].name for at in run[0]]
        label = (
            names[0] if len(names) == 1 else _shared_scope(names)[:-1] or _commonest_scope(names)
        )
        groups.append(
            (f"{label} ×{len(run)}" if run[1:] else label, [at for each in run for at in each])
        )
    return groups


def _by_stage(graph: Graph, chosen: list[int], rerun: Mask) -> Groups:
    groups = (
        (stage.name, [at for at in chosen if at in stage.operators]) for stage in stages(graph)
    )
    return [group for group in groups if group[1]]


def _labels(graph: Graph, groups: Groups) -> list[str]:
    """No two are the same: those that would be take their first layer's name, and then a number."""
    labels = [label for label, _ in groups]
    counts = Counter(labels)
    for at, (label, own) in enumerate(groups):
        if (counts[label] > 1 or not label) and own[1:]:
            times = "".join(re.findall(r" ×\d+$", label))
            labels[at] = f"{graph.operators[own[0]].name}…{times}"
    labels = list(map(_shortened, _trimmed(labels)))
    counts, seen = Counter(labels), Counter[str]()
    for at, label in enumerate(labels):
        seen[label] += 1
        labels[at] += f" ({seen[label]})" * (counts[label] > 1)
    return labels


def _shortened(label: str) -> str:
    """Its start may have a block's number, and its end has the layer."""
    start = _LONGEST_LABEL * 2 // 5
    is_short = len(label) <= _LONGEST_LABEL
    return label if is_short else f"{label[:start]}…{label[start + 1 - _LONGEST_LABEL :]}"


def _trimmed(labels: list[str]) -> list[str]:
    """Without a first or last word that most of them have, such as the model's own name."""
    for pattern in (r"^[^_./ ]+[_./](?=\D)", r"^[^_./ ]+[_./](?=\D)", r"_fwd$"):
        words = Counter(found[0] for each in labels if (found := re.search(pattern, each)))
        for word, count in words.most_common(1):
            if count >= max(0.8 * len(labels), 3):
                cut = str.removesuffix if pattern.endswith("$") else str.removeprefix
                labels = [cut(each, word) for each in labels]
    return labels


def _shared_scope(names: list[str]) -> str:
    return re.sub(r"[^_./]*$", "", os.path.commonprefix(names))  # noqa: RUF071, these are no paths


def _commonest_scope(names: list[str]) -> str:
    return Counter(re.sub(r"[_./][^_./]*$", "", name) for name in names).most_common(1)[0][0]


def _relative_names(graph: Graph, chosen: list[int]) -> dict[int, str]:
    shared = _shared_scope([graph.operators[at].name for at in chosen])
    return {at: graph.operators[at].name.removeprefix(shared) for at in chosen}


_LEVELS: dict[str, Callable[[Graph, list[int], Mask], Groups]] = {
    "layer": _by_layer,
    "scope": _by_scope,
    "block": _by_block,
    "stage": _by_stage,
}
