"""Where each tensor is drawn. The plots and the explorer's canvas both draw from this."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from memviz.core.graph import Graph, remembered
from memviz.core.stages import stage_names, stages
from memviz.core.topology import Integers
from memviz.simulation.profile import Profile


class Band(NamedTuple):
    """A run of steps, [start, end)."""

    label: str
    start: int
    end: int


def stacking_order(profile: Profile) -> Integers:
    """The lifetimes' entries from the bottom up. The longest lived lie lowest, and so still."""
    lives = profile.lifetimes
    return np.asarray(np.lexsort((lives.starts, -lives.ends, lives.uses)))


def block_floors(profile: Profile) -> Integers:
    """Where each of the pool's blocks begins, with blocks laid one on another as they were made."""
    return np.cumsum(profile.block_bytes) - profile.block_bytes


def use_curves(profile: Profile) -> Integers:
    """Live bytes by use and step."""
    lives = profile.lifetimes
    change = np.zeros((4, profile.steps + 1), dtype=np.int64)
    np.add.at(change, (lives.uses, lives.starts), lives.nbytes)
    np.subtract.at(change, (lives.uses, lives.ends), lives.nbytes)
    return np.cumsum(change, axis=1)[:, :-1]


def aligned_curve(profile: Profile, other: Profile) -> Integers:
    """Another plan's curve on the steps of `profile`, matched where both run an original."""

    def originals_before(each: Profile) -> Integers:
        return np.cumsum(~each.is_rerun) - ~each.is_rerun

    starts = np.flatnonzero(np.diff(originals_before(other), prepend=-1))
    return np.maximum.reduceat(other.curve, starts).take(originals_before(profile))


def sample_steps(profile: Profile, most: int) -> tuple[Integers, Integers]:
    """Edges of at most so many runs of steps, and the fullest step of each, so no peak is lost."""
    edges = np.linspace(0, profile.steps, min(most, profile.steps) + 1).astype(np.int64)
    return edges, np.array([a + profile.curve[a:b].argmax() for a, b in pairwise(edges)])


def phase_bands(profile: Profile) -> list[Band]:
    turn = profile.graph.topology.forward_count
    bands = [Band("forward", 0, turn), Band("backward", turn, profile.steps)]
    return [band for band in bands if band.end > band.start]


def stage_bands(profile: Profile) -> list[Band]:
    """The stages in the forward pass, then in the backward pass, where each only ever falls."""
    graph, turn = profile.graph, profile.graph.topology.forward_count
    names = [stage.name for stage in stages(graph)]
    bands = [
        Band(stage.name, stage.operators.start, stage.operators.stop) for stage in stages(graph)
    ]
    backward = _stage_numbers(graph)[profile.operators[turn:]]
    falling = np.maximum.accumulate(backward[::-1])[::-1]
    edges = [0, *(np.flatnonzero(np.diff(falling)) + 1).tolist(), len(falling)]
    return bands + [
        Band(names[falling[a]], turn + a, turn + b) for a, b in pairwise(edges) if b > a
    ]


@remembered
def _stage_numbers(graph: Graph) -> Integers:
    numbers = {stage.name: number for number, stage in enumerate(stages(graph))}
    return np.array([numbers[name] for name in stage_names(graph)])
