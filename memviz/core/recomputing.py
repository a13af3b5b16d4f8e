"""Which of a step's operators may run again, and which of them a plan names."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from memviz.core import rewiring
from memviz.core import sharding as shards
from memviz.core.plan import Plan, as_plan, unaccompanied, unsafe_to_recompute
from memviz.core.setup import PLAIN, Setup
from memviz.core.sharding import FSDP
from memviz.core.step import Step
from memviz.core.topology import Mask
from memviz.support.errors import DepartureWarning, PlanError, warn
from memviz.support.files import FilePath
from memviz.support.patterns import Patterns, select


@dataclass(frozen=True, repr=False)
class Recomputable(Step):
    """A mask has one truth value for each forward operator."""

    setup: Setup = PLAIN

    def select(self, patterns: Patterns) -> Mask:
        """The forward operators whose name or kind matches a pattern."""
        names = [(operator.name, operator.kind) for operator in self.topology.forward]
        chosen = np.zeros(len(names), dtype=np.bool_)
        chosen[select(names, patterns, "layer or operator")] = True
        return chosen

    @cached_property
    def recomputable(self) -> Mask:
        """Whether each forward operator may run again. One is kept if its copies cost as much."""
        allowed = self.topology.recomputable.copy()
        operators, tensors, signs = rewiring.copy_terms(self.topology)
        saving = np.zeros(len(allowed), dtype=np.int64)
        np.add.at(saving, operators, signs * self.nbytes[tensors])
        allowed[operators] &= saving[operators] > 0
        allowed[self._between_shards] = False
        return allowed

    @property
    def _between_shards(self) -> list[int]:
        return (
            rewiring.for_blocks(shards.crossing_operators, self.topology, self.blocks)
            if self.setup.sharding == FSDP
            else []
        )

    def why_kept(self, position: int) -> str:
        """For a forward operator that a plan names in vain, worded to follow "it"."""
        operator = self.operators[position]
        if position in self._between_shards:
            return "passes between sharded modules, which have their weights only in their turn"
        if operator.copies and self.topology.recomputable[position] > self.recomputable[position]:
            return "would need a copy of what it reads from outside the step, which is no smaller"
        return operator.pinned or operator.caveat

    def safe_part(self, recomputed: Mask) -> Mask:
        """These forward operators, bar any that must not run twice, or not without others."""
        return self._accompanied(recomputed & self.recomputable)

    def _accompanied(self, recomputed: Mask) -> Mask:
        if companions := self.topology.companions:
            recomputed[list(unaccompanied(np.flatnonzero(recomputed).tolist(), companions))] = False
        return recomputed

    def named(self, keys: frozenset[str]) -> Mask:
        return np.fromiter(map(keys.__contains__, self.topology.keys), np.bool_)

    def mask(self, plan: Plan | FilePath) -> Mask:
        """For each forward operator, whether the plan recomputes it. One with a caveat is kept."""
        plan, topology = as_plan(plan), self.topology
        departure = plan.departure_from(topology.fingerprint, topology.key_set)
        if departure and plan.recomputed:
            return self._mask_from_another_run(plan, departure)
        mask = self.named(plan.recomputed)
        plan.check(topology.fingerprint, topology.key_set)
        for position in np.flatnonzero(mask & ~self.recomputable):
            if not (operator := self.operators[position]).pinned:
                mask[position] = False
            elif operator.key not in self.own_plan:
                raise unsafe_to_recompute(operator.name, operator.pinned)
        return self._accompanied(mask)

    def _mask_from_another_run(self, plan: Plan, departure: str) -> Mask:
        """`apply` would recompute an operator with a caveat too, from copies of unknown size."""
        said = (
            f"The plan was made for another run of {self.name} (another device, dtype, autocast "
            f"or mode): this one {departure}."
        )
        named = self.named(plan.replayed) & [not each.pinned for each in self.topology.forward]
        if (named != self.safe_part(named)).any():
            raise PlanError(
                f"{said} What it takes here cannot be predicted. Plan this graph itself, or use "
                "`graph.adopt(plan)`."
            )
        warn(f"{said} Operators that the plan does not name are kept.", DepartureWarning)
        return named
