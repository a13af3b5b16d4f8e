"""Whether a profile fits in so many bytes and, where it does not, why.

A PyTorch model is judged by its whole iteration, in the allocator. Others are by `total_bytes`.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

from memviz.core.graph import Graph
from memviz.core.setup import TORCH
from memviz.core.sharding import FSDP
from memviz.core.timeline import EVALUATION, OPTIMIZER, Timeline
from memviz.simulation.logits import remark_on_logits
from memviz.simulation.profile import Profile, simulate
from memviz.sizing import changes
from memviz.sizing.allowance import Allowance
from memviz.support.cards import Card
from memviz.support.table import Table
from memviz.support.units import MIB, UNLIMITED, format_size

_NOTABLE_SHARE = 0.03
_LISTED_PARTS = 4
_PHASES = {OPTIMIZER: "the optimizer's step", EVALUATION: "the evaluation"}


@dataclass(frozen=True)
class Verdict:
    """By `total_bytes`."""

    profile: Profile
    room: int = UNLIMITED

    is_of_iteration: ClassVar[bool] = False

    @staticmethod
    def allowance_on(card: Card | None) -> Allowance:
        """What it does not count. None is a card of no known kind."""
        return Allowance()

    @property
    def fits(self) -> bool:
        return self.needed_bytes <= self.room

    @property
    def iteration(self) -> Timeline:
        return self.profile.iteration

    @property
    def needed_bytes(self) -> int:
        return self.profile.total_bytes

    @property
    def passes_bytes(self) -> int:
        """What is in use at the peak of forward and backward, which is all that a plan changes."""
        return self.profile.total_bytes

    @property
    def peaks_in_the_update(self) -> bool:
        return False

    def breakdown(self) -> Table:
        """Of `needed_bytes`."""
        return self.profile.breakdown()

    def figures(self) -> dict[str, Any]:
        return self.profile.figures()

    def parts(self) -> dict[str, int]:
        return {str(part): nbytes for part, nbytes in self.breakdown()["bytes"].items()}

    def explanation(self) -> list[str]:
        """For a profile that does not fit: what holds its peak, and at a glance what would help."""
        remedies = "; ".join(self.remedies())
        return [*self.causes(), *[f"What would help: {remedies}."] * bool(remedies)]

    def causes(self) -> list[str]:
        graph, needed = self.profile.graph, self.needed_bytes
        parts = sorted(self.parts().items(), key=lambda part: -part[1])[:_LISTED_PARTS]
        listed = (f"{name} {format_size(n)}" for name, n in parts if n > _NOTABLE_SHARE * needed)
        phase = self.iteration.steps.phases[self.iteration.peak_step]
        when = _PHASES.get(phase, f"the {phase} pass")
        length = f" of length {graph.length:,}" if graph.length else ""
        subject = "With the plan, batch" if self.profile.plan.recomputed else "Batch"
        cause = (
            f"{subject} {graph.batch}{length} takes {format_size(needed)} where there is room "
            f"for {format_size(self.room)}. At its peak, in {when}: {', '.join(listed)}."
        )
        return [cause, *([] if phase in _PHASES else remark_on_logits(self.profile))]

    def remedies(self) -> Iterator[str]:
        phase = self.iteration.steps.phases[self.iteration.peak_step]
        graph, parts = self.profile.graph, self.parts()
        for remedy, changed in ((each.name, each.options) for each in changes.free(graph)):
            other = type(self)(
                simulate(self.profile.given.at(**changed), self.profile.plan), self.room
            )
            if other.fits:
                yield f"{remedy}, with which it fits"
            elif (saved := self.needed_bytes - other.needed_bytes) > _NOTABLE_SHARE * self.room:
                yield f"{remedy}, which saves {format_size(saved)}"
        fixed = parts["weights"] + parts["gradients"] + parts["optimizer state"]
        if phase == OPTIMIZER or fixed > parts["feature maps"]:
            cards = "more cards" if graph.sharding == FSDP else 'several cards (sharding="fsdp")'
            yield f"training fewer weights, narrower weights, or sharding them over {cards}"
        if phase != OPTIMIZER and parts["feature maps"] > _NOTABLE_SHARE * self.room:
            smaller = "shorter sequences" if graph.length else "smaller inputs"
            smaller = "a smaller batch" if graph.batch > 1 else smaller
            yield smaller if self.profile.plan.recomputed else f"recomputation, or {smaller}"


class IterationVerdict(Verdict):
    """By the whole iteration, which has its own workspaces and rounding."""

    is_of_iteration = True

    @staticmethod
    def allowance_on(card: Card | None) -> Allowance:
        if card is None:
            return Allowance(workspace=0, rounding=0)
        return Allowance(card.mib * MIB - card.usable_bytes + card.context_bytes, 0, 0)

    @cached_property
    def _within(self) -> Timeline | None:
        profile = self.profile
        return profile.iteration_within(self.room) if profile.total_bytes <= self.room else None

    @property
    def fits(self) -> bool:
        return self._within is not None

    @property
    def iteration(self) -> Timeline:
        """In this room or, where that runs out, on a device without limit."""
        return (self.room < UNLIMITED and self._within) or self.profile.iteration

    @property
    def needed_bytes(self) -> int:
        return self.iteration.reserved_bytes

    @property
    def passes_bytes(self) -> int:
        phases = (whole := self.profile.iteration).steps.phases
        return int(whole.curve[phases.codes < phases.values.index(OPTIMIZER)].max())

    @property
    def peaks_in_the_update(self) -> bool:
        return (whole := self.profile.iteration).steps.phases[whole.peak_step] == OPTIMIZER

    def breakdown(self) -> Table:
        return self.iteration.breakdown()

    def figures(self) -> dict[str, Any]:
        names = ("allocated_bytes", "reserved_bytes")
        return super().figures() | {name: getattr(self.iteration, name) for name in names}


def verdict_for(graph: Graph) -> type[Verdict]:
    return IterationVerdict if graph.framework == TORCH else Verdict


def without_limit(profile: Profile) -> Verdict:
    return verdict_for(profile.graph)(profile)
