"""A card or a size: the room that it has, and the graph that is judged on it."""

from dataclasses import dataclass, replace

from memviz.core.graph import Graph
from memviz.core.rates import rates_of
from memviz.core.setup import TORCH
from memviz.core.sharding import NONE
from memviz.core.versions import why_mxnet_cannot_use
from memviz.models import on_card
from memviz.simulation.profile import Profile
from memviz.sizing.allowance import Allowance
from memviz.sizing.verdicts import Verdict, verdict_for
from memviz.support.cards import Card, card_or_size
from memviz.support.errors import PredictionWarning, warn
from memviz.support.units import MIB, Size, format_size


@dataclass(frozen=True)
class Capacity:
    nbytes: int
    card: Card | None = None
    given_allowance: Allowance | None = None

    @classmethod
    def of(cls, capacity: Size, allowance: Allowance | Size | None = None) -> "Capacity":
        given = None if allowance is None else Allowance.of(allowance)
        found = card_or_size(capacity)
        if isinstance(found, Card):
            return cls(found.mib * MIB, found, given)
        return cls(found, None, given)

    @property
    def label(self) -> str:
        return self.card.name if self.card else format_size(self.nbytes)

    @property
    def as_typed(self) -> Size:
        """What `of` takes."""
        return self.card.name if self.card else self.nbytes

    def allowance(self, judged_by: type[Verdict]) -> Allowance:
        """A bare size has none."""
        usual = judged_by.allowance_on(self.card) if self.card else Allowance.of(0)
        return self.given_allowance or usual

    def room(self, judged_by: type[Verdict]) -> int:
        return self.allowance(judged_by).room(self.nbytes)

    def verdict(self, profile: Profile) -> Verdict:
        judged_by = verdict_for(profile.graph)
        return judged_by(profile, self.room(judged_by))

    def graph_for(self, graph: Graph) -> Graph:
        """The graph on this card. It is an error if that takes a trace which cannot be made."""
        if self.card is None:
            return graph
        if graph.framework == TORCH:
            return on_card(graph, self.card.name)
        if doubt := self._unusable_by(graph):
            warn(doubt, PredictionWarning)
        rates = rates_of(self.card)
        return graph if graph.rates is rates or graph.timing else replace(graph, own_rates=rates)

    def _unusable_by(self, graph: Graph) -> str:
        card = self.card if graph.framework == "mxnet" else None
        why = card and why_mxnet_cannot_use(card.name, card.capability)
        return f"{why} These figures only say what its memory would hold." if why else ""

    def assumptions(self, graph: Graph) -> list[str]:
        """Sentences: the Setup, what is set aside, and the graph's doubts."""
        aside = self.nbytes - self.room(verdict_for(graph))
        whose = "the driver and the CUDA context" if graph.device == "cuda" else "the allowance"
        said = [
            graph.assumed,
            f"{format_size(aside)} is set aside for {whose}, and nothing for other programs"
            + " or for NCCL's buffers" * (graph.sharding != NONE and graph.device == "cuda")
            + "."
            if aside
            else "Nothing is set aside for a CUDA context or workspace: see `allowance`.",
        ]
        if graph.setup.keep_output and graph.framework == TORCH and graph.topology.outputs is None:
            said.append("This graph does not know its outputs. Trace again to count them as kept.")
        return [*filter(None, [self._unusable_by(graph)]), *said, *graph.doubts]
