"""`Run`: what a script did with its memory, and whether that fits."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from typing import Any

from memviz.core.formats import open_record, save_record
from memviz.core.graph import Graph
from memviz.core.timeline import Timeline, Use
from memviz.core.ways import Ways
from memviz.support.errors import FileError, ModelError, listing
from memviz.support.files import FilePath, read_json
from memviz.support.units import format_size

_LISTED_HOLDERS = 3
_KINDS = {
    Use.KEPT: "feature maps kept for backward",
    Use.RECOMPUTED: "recomputed feature maps",
    Use.GRADIENT: "gradients of feature maps",
    Use.SHORT_LIVED: "short-lived tensors",
    Use.WEIGHT: "weights",
    Use.WEIGHT_GRADIENT: "gradients of weights",
    Use.INPUT: "inputs",
    Use.OTHER: "other tensors",
}


@dataclass(repr=False)
class Run:
    """Of a script, or of the body of a `with record()`, which fills it in as it ends."""

    name: str
    gpu: str = ""
    """The card that it was rehearsed for or ran on. Empty on the CPU."""
    timeline: Timeline | None = None
    """None if it made no tensor there."""
    fits: bool | None = None
    """None where that cannot be told."""
    problem: str = ""
    """Why it does not fit, or why that cannot be told."""
    room_bytes: int | None = None
    """What the card has for PyTorch."""
    steps: int = 0
    exit_status: int = 0
    """The script's own. It is 0 where memviz has stopped it."""
    advice: str = ""
    remarks: tuple[str, ...] = ()
    """Sentences: what was not reached, and what was assumed."""
    graphs: dict[str, Graph] = field(default_factory=dict)
    """The step of each network that it trains, by its name in the script."""
    main: str = ""
    """The one whose step takes most."""
    untraced: dict[str, str] = field(default_factory=dict)
    """Why each of the others has none."""
    ways: Ways | None = None
    """What would make its training fit, where that does not."""

    @property
    def graph(self) -> Graph:
        return self.graph_of(None)

    def graph_of(self, network: str | None) -> Graph:
        if (name := network or self.main) in self.graphs:
            return self.graphs[name]
        causes = [cause for each, cause in self.untraced.items() if network in (None, each)]
        if self.graphs and not causes:
            raise ModelError(f"{self.name} trains {listing(self.graphs)}, and no {network!r}.")
        cause = " ".join(causes) or "It trained no module."
        raise ModelError(f"The run of {self.name} has no step to plan. {cause}")

    def sentences(self) -> list[str]:
        verdict = {True: "fits", False: "does not fit", None: "no verdict"}[self.fits]
        if (timeline := self.timeline) is None:
            return [f"{self.name}: {verdict}. {self.problem}", *self.remarks]
        place = "for" if timeline.origin.rehearsed else "on"
        title = f"{self.name}, {timeline.origin.kind} {place} {self.gpu or 'the CPU'}"
        spare = None if self.room_bytes is None else self.room_bytes - timeline.reserved_bytes
        if spare is not None and self.fits == (spare >= 0):
            size = format_size(abs(spare))
            verdict += f", with {size} to spare" if self.fits else f", by {size}"
        room = f"; the card has room for {format_size(self.room_bytes)}" if self.room_bytes else ""
        others = f"It trains {listing(self.graphs)}. `graph` is that of {self.main}."
        lines = [
            f"{title}: {verdict}.",
            self.problem,
            f"Its peak is in {timeline.steps.phases[timeline.peak_step]}: "
            f"{timeline.figures_text}{room}. The largest holders:",
            *_largest_holders(timeline),
            self.advice,
            others * (len(self.graphs) > 1),
            *self.remarks,
        ]
        return list(filter(None, lines))

    def __repr__(self) -> str:
        return "\n".join(self.sentences())

    def _repr_html_(self) -> str:
        return (
            f'<pre class="tex2jax_ignore" style="white-space: pre-wrap">{escape(repr(self))}</pre>'
        )

    def figures(self) -> dict[str, Any]:
        timeline = self.timeline
        own = ("gpu", "fits", "problem", "room_bytes", "steps", "exit_status", "advice", "remarks")
        return {name: getattr(self, name) for name in own} | {
            "origin": timeline and timeline.origin.kind,
            "allocated_bytes": timeline and timeline.allocated_bytes,
            "reserved_bytes": timeline and timeline.reserved_bytes,
        }

    def save(self, path: FilePath) -> None:
        """Write the run as JSON, gzipped if the name ends in `.gz`."""
        save_record(path, "run", self)

    @classmethod
    def load(cls, path: FilePath) -> "Run":
        return cls.from_document(read_json(path), path)

    @classmethod
    def from_document(cls, document: Any, path: FilePath) -> "Run":
        run = open_record(document, path, "run", cls)
        parts = filter(None, (run.timeline, *run.graphs.values()))
        if fault := next(filter(None, (each.fault() for each in parts)), ""):
            raise FileError(f"{path} is a damaged run: {fault}.")
        return run


def _largest_holders(timeline: Timeline) -> Iterator[str]:
    """By kind, since a large model has hundreds of each. The largest of a kind is named."""
    groups, totals = timeline.holder_groups(), Counter[Use]()
    for each in groups:
        totals[each.role] += each.nbytes
    for role, nbytes in totals.most_common(_LISTED_HOLDERS):
        first = next(each for each in groups if each.role == role)
        part = "all" if first.nbytes == nbytes else format_size(first.nbytes)
        # What a plan makes again bears the name of the layer whose backward asked for it.
        place = f"{'for' if role == Use.RECOMPUTED else 'in'} {first.name}"
        yield f"  {format_size(nbytes)} of {_KINDS.get(role, role.label)}, {part} {place}"
