"""Structured plans from which local search starts.

The forward pass is a chain of blocks. During the backward pass of a segment, memory holds what was
kept before it and all that the segment saves, so segments should shrink as checkpoints pile up.
Dynamic programming finds the cheapest such chain under each of a ladder of limits. Each segment has
one of a few styles: from recomputing all of it, through keeping its dear operators, to keeping all.
"""

import random
from collections.abc import Callable, Generator, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from memviz.core.graph import Graph
from memviz.core.topology import Integers, Mask
from memviz.planning.mincut import Choice, KeepingProblem
from memviz.simulation.clock import costs
from memviz.simulation.profile import simulate
from memviz.structure.cuts import flow
from memviz.structure.stages import stages
from memviz.support.compiled import compiled, inlined

Floats = NDArray[np.float64]

_UNREACHED = np.inf
_MOST_CUTS = 340
_LEVELS = 40
_LONGEST_SEGMENT = 64
_PRICES = (0.06, 0.12, 0.2, 0.3, 0.45, 0.7, 1.2)
"""Of recomputing the whole forward pass, as multiples of all that it saves."""
_RESHAPINGS_A_RUNG = 24


class _Chain(NamedTuple):
    """Running totals up to each cut. The first and last cuts are the graph's ends."""

    saved: Floats
    held: Floats
    """By cut and style."""
    cost: Floats
    cut_bytes: Floats
    """What ending a segment at each cut adds, by cut and style."""


class _Table(NamedTuple):
    """The cheapest way to end a segment at each cut, for each level of bytes held by then."""

    held: Floats
    cost: Floats
    previous_cut: Integers
    previous_level: Integers
    style: Integers

    @classmethod
    def empty(cls, cuts: int, levels: int) -> "_Table":
        return cls(*np.empty((2, cuts, levels)), *np.empty((3, cuts, levels), np.int64))


def seed_plans(graph: Graph, allowed: Mask, rungs: int) -> Iterator[Mask]:
    forward, everything = flow(graph), float(flow(graph).saved_bytes.sum()) + 1
    problem = KeepingProblem(graph, allowed)
    found = [problem.solve(everything * price) for price in (0.0, *_PRICES)]
    found.append(Choice(np.zeros_like(allowed), forward.saved_bytes))
    styles = list({choice.recomputed.tobytes(): choice for choice in found}.values())
    yield from (style.recomputed for style in styles)

    gaps = _gaps(graph)
    chain = _chain(graph, gaps, styles)
    leanest, cheapest = _Table.empty(len(gaps), 1), _Table.empty(len(gaps), _LEVELS)
    too_low, least = 0.0, 2 * everything
    for _ in range(14):
        middle = (too_low + least) / 2
        feasible = _fill(chain, leanest, np.full(len(gaps), middle))
        too_low, least = (too_low, middle) if feasible else (middle, least)

    def solve(table: _Table, limits: Floats) -> Mask | None:
        return _plan(graph, gaps, styles, table) if _fill(chain, table, limits) else None

    shape = yield from _reshape(
        graph, gaps, partial(solve, leanest), least, rungs * _RESHAPINGS_A_RUNG
    )
    for share in np.arange(rungs) / rungs:
        near = shape * (1 + share * share)
        far = shape + (everything - least) * share * share * share
        plans = (solve(leanest, near), solve(cheapest, near), solve(cheapest, far))
        yield from (plan for plan in plans if plan is not None)


def _reshape(
    graph: Graph, gaps: Integers, solve: Callable[[Floats], Mask | None], least: float, tries: int
) -> Generator[Mask, None, Floats]:
    """Yield ever smaller plans, and return the limits that gave the last.

    The chain counts live bytes, but a pool wastes more in some stages than in others. So the limits
    at each stage's two ends are moved about, and the real allocator judges what comes of them.
    """
    ends = [
        edge for stage in stages(graph) for edge in (stage.operators[0], stage.operators[-1] + 0.5)
    ]
    dice, heights = random.Random(0), np.full(len(ends), 1.1 * least)
    smallest, peaks = np.inf, {}
    for attempt in range(tries):
        trial, first = heights.copy(), int(dice.random() * len(ends))
        span = (1, 1, 2, len(ends))[int(dice.random() * 4)]
        first -= first % span
        trial[first : first + span] *= 1 + (dice.random() - 0.5) * dice.random() * bool(attempt)
        if (plan := solve(_limits(gaps, ends, trial))) is None:
            continue
        if (identity := plan.tobytes()) not in peaks:
            peaks[identity] = simulate(graph, graph.plan_for(plan)).peak_bytes
        if peaks[identity] < smallest:
            yield plan
        if peaks[identity] <= smallest:
            smallest, heights = peaks[identity], trial
    return _limits(gaps, ends, heights)


def _limits(gaps: Integers, ends: list[float], heights: Floats) -> Floats:
    return np.rint(np.interp(gaps, ends, heights))


def _gaps(graph: Graph) -> Integers:
    """The table takes time in the square of the cuts, so of many, only the cheapest are tried."""
    forward = flow(graph)
    groups = (
        np.array_split(forward.cuts, min(len(forward.cuts), _MOST_CUTS)) if forward.cuts else []
    )
    cuts = [group[forward.kept_bytes[group].argmin()] for group in groups]
    return np.array([-1, *cuts, forward.count - 1])


def _chain(graph: Graph, gaps: Integers, styles: list[Choice]) -> _Chain:
    forward = flow(graph)

    def running(amounts: Floats | Integers) -> Floats:
        return np.concatenate([[0.0], np.cumsum(amounts)]).take(gaps + 1)

    def cut_bytes(style: Choice) -> Floats:
        return np.array([0.0, *forward.kept_bytes_under(style.recomputed)[gaps[1:-1]], 0.0])

    return _Chain(
        saved=running(forward.saved_bytes),
        held=np.column_stack([running(style.held_bytes) for style in styles]),
        cost=np.column_stack([running(costs(graph) * style.recomputed) for style in styles]),
        cut_bytes=np.column_stack([cut_bytes(style) for style in styles]),
    )


def _plan(graph: Graph, gaps: Integers, styles: list[Choice], table: _Table) -> Mask:
    recomputed = np.zeros(graph.topology.forward_count, dtype=np.bool_)
    chosen = []
    # The last segment is needed at once, so it is kept whole.
    at = table.previous_cut[-1, 0], table.previous_level[-1, 0]
    while at[0] > 0:
        segment = slice(gaps[table.previous_cut[at]] + 1, gaps[at[0]] + 1)
        recomputed[segment] = styles[table.style[at]].recomputed[segment]
        chosen.append(gaps[at[0]])
        at = table.previous_cut[at], table.previous_level[at]
    return recomputed & ~flow(graph).writers(chosen[::-1])


@compiled
def _fill(chain: _Chain, table: _Table, limits: Floats) -> bool:
    """Whether a chain exists with no segment's peak past the limit at its end.

    A table of one level finds the chain that holds least, instead of the cheapest.
    """
    cuts, levels = table.held.shape
    for cut in range(cuts):
        for level in range(levels):
            table.held[cut, level] = table.cost[cut, level] = _UNREACHED
    table.held[0, 0] = table.cost[0, 0] = 0.0
    for start in range(cuts - 1):
        cheapest = _UNREACHED
        for level in range(levels):
            if table.cost[start, level] < cheapest:  # else less is held at no more cost
                cheapest = table.cost[start, level]
                _extend(chain, table, limits, start, level)
    return bool(table.cost[cuts - 1, 0] < _UNREACHED)


@inlined
def _extend(chain: _Chain, table: _Table, limits: Floats, start: int, level: int) -> None:
    cuts, levels = table.held.shape
    for end in range(start + 1, min(start + _LONGEST_SEGMENT, cuts)):
        if table.held[start, level] + chain.saved[end] - chain.saved[start] > limits[end]:
            return
        for style in range(chain.held.shape[1]):
            held, cost, reached = table.held[start, level], table.cost[start, level], 0
            if end < cuts - 1:
                held += (
                    chain.held[end, style] - chain.held[start, style] + chain.cut_bytes[end, style]
                )
                cost += chain.cost[end, style] - chain.cost[start, style]
                reached = min(int(held / limits[cuts - 1] * levels), levels - 1)
            if held < table.held[end, 0] if levels == 1 else cost < table.cost[end, reached]:
                table.held[end, reached], table.cost[end, reached] = held, cost
                table.previous_cut[end, reached], table.previous_level[end, reached] = start, level
                table.style[end, reached] = style
