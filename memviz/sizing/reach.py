"""The plan with which a graph goes furthest along an axis."""

from collections.abc import Callable

from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.simulation.profile import Profile, simulate
from memviz.sizing.axes import CARDS, Axis
from memviz.sizing.capacity import Capacity
from memviz.sizing.retraced import Retraced
from memviz.sizing.verdicts import Verdict, verdict_for

_SLACKS = (1.01, 1.03)
"""The very least peak often leaves gaps in the allocator that a slightly higher one does not."""
_SHARES_OF_THE_REST = (1, 0.6, 0.2)
"""Fragmentation takes a part of it that cannot be told beforehand."""


def relaxed(verdict: Verdict, search: Callable[..., Plan]) -> Plan:
    """Of a plan that fits: the room that it leaves buys back some recomputation."""
    graph, plan = verdict.profile.given, verdict.profile.plan
    rest = max(verdict.room - verdict.passes_bytes, 0)
    for share in _SHARES_OF_THE_REST if verdict.is_of_iteration else (1,):
        budget = verdict.profile.budget_bytes + int(share * rest)
        looser = search(graph, budget, "quick", start=[plan])
        if type(verdict)(Profile(graph, looser, graph.allocator, staged=False), verdict.room).fits:
            return looser
    return plan


class Reach:
    def __init__(self, axis: Axis, capacity: Capacity, search: Callable[..., Plan]) -> None:
        """`search` is `search_plan`, with the user's settings."""
        self._axis, self._capacity, self._search = axis, capacity, search
        self._fragments = verdict_for(axis.graph).is_of_iteration
        self._furthest: dict[Plan, int] = {}

    def answer(self, plan: Plan) -> int:
        return self._axis.before_any_failure(self._of(plan), plan, self._capacity)

    def best_plan(self, effort: str) -> Plan:
        """Not every tensor grows alike, so the real search runs near the final size."""
        if isinstance(axis := self._axis, Retraced):
            return self._best_at_each_size(axis, effort)
        plan = self._search(axis.at(2) if axis.name == CARDS else axis.graph, None, "quick")
        for each in dict.fromkeys(["quick", effort]):
            plan = self._improved(plan, each)
        if not self._of(least := plan):
            return plan
        for slack in _SLACKS if self._fragments else ():
            budget = int(slack * self._profile(least, where=plan).budget_bytes)
            plan = self._improved(plan, "quick", budget, least)
        reached = self._of(plan)
        looser = relaxed(self._capacity.verdict(self._profile(plan, where=plan)), self._search)
        self._of(looser, reached)
        return max((axis.graph.plan, looser, plan), key=self._rank)

    def _best_at_each_size(self, axis: Retraced, effort: str) -> Plan:
        plans: dict[int, Plan] = {}  # by topology, of which each size has its own

        def least(graph: Graph) -> Plan:
            if id(graph.topology) not in plans:
                plan = self._search(graph, None, "quick")
                if effort != "quick" and not axis.verdict(graph, plan, self._capacity).fits:
                    plan = self._search(graph, None, effort, start=[plan])
                plans[id(graph.topology)] = plan
            return plans[id(graph.topology)]

        reached = axis.furthest_under(least, self._capacity)
        verdict = axis.verdict(graph := axis.at(reached), least(graph), self._capacity)
        plan = relaxed(verdict, self._search) if reached else verdict.profile.plan
        self._furthest[plan] = reached
        return plan

    def _of(self, plan: Plan, known: int = 0) -> int:
        if plan not in self._furthest:
            self._furthest[plan] = self._axis.furthest(plan, self._capacity, known)
        return self._furthest[plan]

    def _rank(self, plan: Plan) -> int:
        return self._axis.rank(self._of(plan))

    def _profile(self, plan: Plan, where: Plan) -> Profile:
        return simulate(self._axis.at(self._of(where)), plan)

    def _improved(self, plan: Plan, effort: str, budget: int | None = None, *starts: Plan) -> Plan:
        """A new plan at the size that this one reaches, unless it fragments more."""
        reached = self._of(plan)
        found = self._search(self._axis.at(reached), budget, effort, start=[plan, *starts])
        if reached and not self._axis.fits(reached, found, self._capacity):
            return plan
        self._of(found, reached)
        return max((found, plan), key=self._rank)
