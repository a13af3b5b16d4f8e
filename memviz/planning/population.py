"""Walkers that anneal side by side, in pairs, and what they have found.

The pool is rugged, and which temperature suits it differs from graph to graph. So each pair has a
tuning of its own, and they cool several times, some from the best plan so far and some afresh.
Nothing depends on the clock or on the number of cores.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from typing import NamedTuple

import numpy as np

from memviz.core.graph import Graph
from memviz.core.topology import Mask
from memviz.planning.annealing import Findings, Goal, Walker, walk
from memviz.planning.moves import Neighbourhood
from memviz.planning.randomness import generator
from memviz.simulation.allocation import Memory
from memviz.simulation.allocators import ALLOCATORS
from memviz.simulation.clock import costs
from memviz.simulation.program import program
from memviz.simulation.schedule import Schedule
from memviz.support.units import UNLIMITED

_LEVELS = 200
_CANDIDATES_A_COOLING = 80
"""For each forward operator and pair. Cooling more slowly pays less than cooling again."""
_MOST_COOLINGS = 40
_PATIENCE = 14
"""Coolings in a row that find nothing better, after which the search ends."""
_COLD = 0.005


class Found(NamedTuple):
    peak: int
    cost: float
    plan: Mask


class Tuning(NamedTuple):
    hot: float
    """The first temperature, as a share of the typical saved tensor's bytes."""
    pressure_weight: float
    local_share: float


_TUNINGS = (
    Tuning(hot=0.15, pressure_weight=0.5, local_share=0.0),
    Tuning(hot=0.4, pressure_weight=0.1, local_share=0.8),
    Tuning(hot=0.3, pressure_weight=1.2, local_share=0.4),
    Tuning(hot=0.08, pressure_weight=0.3, local_share=0.8),
    Tuning(hot=0.7, pressure_weight=0.5, local_share=0.4),
    Tuning(hot=0.2, pressure_weight=0.05, local_share=0.4),
    Tuning(hot=0.4, pressure_weight=0.4, local_share=0.0),
)
_ALONE = Tuning(hot=0.2, pressure_weight=0.6, local_share=0.2)


class Population:
    def __init__(
        self, graph: Graph, allowed: Mask, starts: Iterable[Mask], pairs: int, seed: int
    ) -> None:
        self._program, self._rules = program(graph), ALLOCATORS[graph.allocator]
        self._around, self._grain = Neighbourhood.of(graph, allowed), _typical_bytes(graph)
        self._walkers = [
            Walker(
                costs=costs(graph),
                plan=np.zeros_like(allowed),
                dice=generator(seed * 1024 + index),
                schedule=Schedule.empty(self._program),
                memory=Memory.empty(graph),
                findings=Findings.empty(len(allowed), _LEVELS),
            )
            for index in range(2 * pairs)
        ]
        scout = self._walkers[0]
        for plan in starts:
            scout.plan[:] = plan
            self._walk(scout, Goal(), plan, 0.0, 0)
        self._unbeaten: list[Found] = []
        self._starts = self.unbeaten()

    def unbeaten(self) -> list[Found]:
        """The plans that none beats on both counts, by rising cost."""
        latest = [
            Found(int(peak), float(cost), plan)
            for walker in self._walkers
            for plan, peak, cost in zip(*walker.findings, strict=True)
            if peak < UNLIMITED
        ]
        unbeaten: list[Found] = []
        for found in sorted(self._unbeaten + latest, key=lambda found: (found.cost, found.peak)):
            if not unbeaten or found.peak < unbeaten[-1].peak:
                unbeaten.append(found._replace(plan=found.plan.copy()))
        self._unbeaten = unbeaten
        return unbeaten

    def best(self, budget: int) -> Found:
        """The cheapest within the budget, else the smallest."""
        return best_of(self.unbeaten(), budget)

    def anneal(
        self,
        budget: int,
        candidates: int,
        rounds: int,
        threads: Executor,
        advance: Callable[[int], object],
    ) -> None:
        """Look for the cheapest plan within the budget or, at a budget of 0, for the smallest."""
        pairs = len(self._walkers) // 2
        room = candidates // (pairs * _CANDIDATES_A_COOLING * len(self._around.allowed))
        coolings = min(max(room, 3), _MOST_COOLINGS) if room else 1
        if not room and pairs > 1:
            rounds *= 4
        each_round = math.ceil(candidates / (coolings * rounds * len(self._walkers)))
        records: list[tuple[int, float]] = []
        for cooling in range(coolings):
            best = self.best(budget)
            records.append((max(best.peak, budget), best.cost))
            if records.count(records[-1]) > _PATIENCE:
                break
            tunings = [_TUNINGS[(cooling * pairs + pair) % len(_TUNINGS)] for pair in range(pairs)]
            for index, walker in enumerate(self._walkers):
                afresh = cooling < coolings - 1 and (index // 2 + cooling) % 2 == 1
                walker.plan[:] = (best_of(self._starts, budget) if afresh else best).plan
            # With candidates for only one cooling, all walkers work as one team.
            teams = tunings if coolings > 1 else [_ALONE]
            goals = [_goal(budget, best.peak, tuning) for tuning in teams]
            for number in range(rounds):
                # A cubic falls much as a geometric series does, and rounds alike on every machine.
                left = 1 - number / (rounds - 1)
                heats = [
                    self._grain * (_COLD + tuning.hot * left * left * left) for tuning in teams
                ]
                goals = self._round(number, goals, heats, each_round, threads)
                advance(each_round * len(self._walkers))

    def _round(
        self, number: int, goals: list[Goal], heats: list[float], candidates: int, threads: Executor
    ) -> list[Goal]:
        walkers, size = self._walkers, len(self._walkers) // len(goals)
        turn = 1 + number % (len(walkers) - 1)
        rivals = [walker.plan.copy() for walker in walkers[turn:] + walkers[:turn]]
        futures = [
            threads.submit(
                self._walk, walker, goals[at // size], rivals[at], heats[at // size], candidates
            )
            for at, walker in enumerate(walkers)
        ]
        arrivals = [future.result() for future in futures]
        adapted = []
        for team, goal in enumerate(goals):
            ranking = sorted(range(team * size, (team + 1) * size), key=arrivals.__getitem__)
            if number % 2 or size > 2:
                for better, worse in zip(ranking[: size // 2], reversed(ranking), strict=False):
                    walkers[worse].plan[:] = walkers[better].plan
            # The price that suits a budget is the one that holds the team at its edge.
            is_within = arrivals[ranking[0]][1] <= goal.budget
            factor = 1.0 if not goal.budget else 1.2 if is_within else 0.7
            adapted.append(goal._replace(price=goal.price * factor))
        return adapted

    def _walk(
        self, walker: Walker, goal: Goal, rival: Mask, temperature: float, candidates: int
    ) -> tuple[float, int]:
        return walk(
            self._program, self._rules, self._around, goal, walker, rival, temperature, candidates
        )


def _goal(budget: int, least: int, tuning: Tuning) -> Goal:
    return Goal(
        budget=budget,
        slack_weight=0.5 if budget else 0.0,
        price=float(budget) or 0.01 * least,
        pressure_weight=min(tuning.pressure_weight, 0.5) if budget else tuning.pressure_weight,
        local_share=tuning.local_share,
    )


def best_of(found: Sequence[Found], budget: int) -> Found:
    return min(found, key=lambda each: (max(each.peak, budget), each.cost))


def _typical_bytes(graph: Graph) -> int:
    """Half of what the backward pass reads is in tensors of at least this size."""
    sizes = np.sort(graph.nbytes[list({t for saved in graph.topology.saved_for for t in saved})])
    return int(sizes[np.searchsorted(np.cumsum(sizes), sizes.sum() / 2)]) if len(sizes) else 1
