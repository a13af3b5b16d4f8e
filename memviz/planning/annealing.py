"""Simulated annealing over single operators, scored by the exact simulation."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memviz.core.topology import Integers, Mask
from memviz.planning.moves import Neighbourhood, change, keep_unsafe
from memviz.planning.randomness import Generator, below, exponential
from memviz.simulation.allocation import Memory, allocate
from memviz.simulation.allocators.rules import Rules
from memviz.simulation.program import Program
from memviz.simulation.schedule import Schedule, build_schedule
from memviz.support.compiled import compiled, inlined
from memviz.support.units import UNLIMITED

_TRIES_FOR_A_CHANGE = 20


class Goal(NamedTuple):
    """The energy to lower, in units of bytes."""

    budget: int = 0
    slack_weight: float = 0.0
    """Of bytes below the budget. Those above it count in full."""
    price: float = 0.0
    """Of a unit of recomputation."""
    pressure_weight: float = 0.0
    """The peak alone is flat under most moves. Pressure tells which of them make room."""
    local_share: float = 0.0
    """Of moves that only flip an operator or two."""


class Findings(NamedTuple):
    """Row 0 has the best plan within the budget; the rest, the smallest at each level of cost."""

    plans: NDArray[np.bool_]
    peaks: Integers
    costs: NDArray[np.float64]

    @classmethod
    def empty(cls, operators: int, levels: int) -> "Findings":
        rows = levels + 2
        return cls(np.zeros((rows, operators), np.bool_), np.full(rows, UNLIMITED), np.ones(rows))


class Walker(NamedTuple):
    costs: NDArray[np.float64]
    """Of running each forward operator again. They sum to 1."""
    plan: Mask
    dice: Generator
    schedule: Schedule
    memory: Memory
    findings: Findings


@compiled
def walk(
    program: Program,
    rules: Rules,
    around: Neighbourhood,
    goal: Goal,
    walker: Walker,
    rival: Mask,
    temperature: float,
    candidates: int,
) -> tuple[float, int]:
    """Try that many candidates, and return the energy and the peak of the plan arrived at."""
    current, candidate = walker.plan, walker.schedule.recomputed
    _copy(current, candidate)
    energy, peak, pressure, cost = _score(program, rules, goal, walker, np.inf, 0.0)
    for _ in range(candidates):
        allowed = energy + temperature * exponential(walker.dice)
        # A candidate is given up once it would lose even with much less pressure than now.
        least_pressure = 0.8 * pressure
        least_memory = least_pressure + 0.9 * goal.slack_weight * goal.budget
        for _ in range(_TRIES_FOR_A_CHANGE):
            _copy(current, candidate)
            change(around, current, rival, candidate, walker.dice, goal.local_share)
            if below(walker.dice, 4) == 0:
                change(around, current, rival, candidate, walker.dice, goal.local_share)
            keep_unsafe(around, candidate)
            changed, extra_cost = _difference(walker.costs, current, candidate)
            if changed and goal.price * (cost + extra_cost) + least_memory <= allowed:
                break
        scores = _score(program, rules, goal, walker, allowed, least_pressure)
        if scores[0] <= allowed:
            energy, peak, pressure, cost = scores
            _copy(candidate[:-1], current)
    return energy, peak


@inlined
def _copy(source: Mask, target: Mask) -> None:
    for position in range(len(source)):
        target[position] = source[position]


@inlined
def _difference(costs: NDArray[np.float64], current: Mask, candidate: Mask) -> tuple[bool, float]:
    changed, extra_cost = False, 0.0
    for operator in range(len(current)):
        if candidate[operator] != current[operator]:
            changed = True
            extra_cost += costs[operator] * (1 if candidate[operator] else -1)
    return changed, extra_cost


@compiled
def _score(
    program: Program,
    rules: Rules,
    goal: Goal,
    walker: Walker,
    allowed: float,
    least_pressure: float,
) -> tuple[float, int, float, float]:
    """The energy, peak, pressure and cost of the schedule's plan. Past `allowed` it gives up."""
    steps = build_schedule(program.wiring, walker.schedule)
    cost = 0.0
    for operator in range(len(walker.costs)):
        cost += walker.costs[operator] * walker.schedule.twinned[operator]
    room = allowed - goal.price * cost - least_pressure - goal.slack_weight * goal.budget
    limit = goal.budget + int(min(max(room, 0.0), UNLIMITED // 2))
    peak, live, _ = allocate(program, walker.schedule, steps, rules, walker.memory, limit)
    if peak > limit:
        return np.inf, peak, 0.0, cost
    _note(walker.findings, goal.budget, walker.schedule.recomputed[:-1], peak, cost)
    pressure = goal.pressure_weight * _soft_maximum(walker.memory.live, steps, live)
    memory = max(peak - goal.budget, 0) + goal.slack_weight * min(peak, goal.budget)
    return memory + goal.price * cost + pressure, peak, pressure, cost


@inlined
def _soft_maximum(curve: Integers, steps: int, highest: int) -> float:
    """The curve's 8-norm. Roots and products round alike on every machine; powers need not."""
    total, scale = 0.0, 1.0 / max(highest, 1)
    for step in range(steps):
        square = (curve[step] * scale) * (curve[step] * scale)
        total += (square * square) * (square * square)
    return highest * math.sqrt(math.sqrt(math.sqrt(total / len(curve))))


@inlined
def _note(findings: Findings, budget: int, plan: Mask, peak: int, cost: float) -> None:
    if (max(peak, budget), cost, peak) < (
        max(findings.peaks[0], budget),
        findings.costs[0],
        findings.peaks[0],
    ):
        _keep(findings, 0, plan, peak, cost)
    row = 1 + min(math.ceil(cost * (len(findings.peaks) - 2)), len(findings.peaks) - 2)
    if (peak, cost) < (findings.peaks[row], findings.costs[row]):
        _keep(findings, row, plan, peak, cost)


@inlined
def _keep(findings: Findings, row: int, plan: Mask, peak: int, cost: float) -> None:
    findings.peaks[row], findings.costs[row] = peak, cost
    _copy(plan, findings.plans[row])
