"""Plans placed by hand: so many even segments in each stage, and single layers."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

import numpy as np

from memviz.core.graph import Graph
from memviz.core.plan import Plan, as_plan, unsafe_to_recompute
from memviz.core.topology import Mask
from memviz.structure.cuts import flow
from memviz.structure.repeats import parts as parts_of
from memviz.structure.stages import Stage, even_cuts, stage_named, stages
from memviz.support.errors import UsageError, require_choice
from memviz.support.patterns import Pattern
from memviz.support.units import parse_count

Layers = Pattern | int | Iterable[Pattern | int]

KEEP_EVERYTHING = 0
_MOST_FINE_STOPS = 12


def stage_plan(
    graph: Graph,
    segments: Mapping[str, int] | Sequence[int] | None = None,
    base: Plan | None = None,
    *,
    parts: str | Iterable[str] | Mapping[str, bool] = (),
) -> Plan:
    """Recompute each stage in that many even segments; at 0 a stage keeps everything.

    Stages that are left out keep everything too, or stay as they are in `base`. `parts` are
    recomputed in every repeated block of a PyTorch model: `norms`, `activations`, or one of the
    block's own modules, such as `mlp`. With `{"mlp": False}`, a part of `base` is kept again.
    """
    graph = graph.as_planned(base := as_plan(base)) if base else graph
    names = [stage.name for stage in stages(graph)]
    if not isinstance(segments := {} if segments is None else segments, Mapping):
        if len(segments) != len(names):
            raise UsageError(f"Give a number of segments for each of {', '.join(names)}.")
        segments = dict(zip(names, segments, strict=True))
    recomputed = graph.mask(base) if base else np.zeros(len(graph.topology.forward), np.bool_)
    named = [parts] if isinstance(parts, str) else parts
    switches = parts if isinstance(parts, Mapping) else dict.fromkeys(named, True)
    recomputed &= ~parts_mask(graph, (name for name, is_on in switches.items() if not is_on))
    for name, count in segments.items():
        stage = stage_named(graph, name)
        count = parse_count(count, f"The segments of {name}", least=KEEP_EVERYTHING)
        recomputed[stage.span] = stage_mask(graph, stage, count)
    recomputed |= parts_mask(graph, filter(switches.get, switches))
    return graph.plan_for(recomputed, "stages" if base is None else "custom")


def parts_mask(graph: Graph, names: Iterable[str]) -> Mask:
    mask = np.zeros(graph.topology.forward_count, dtype=np.bool_)
    for name in names:
        if not (known := parts_of(graph)):
            raise UsageError(f"{graph.name} has no repeated blocks, and so no part {name!r}.")
        mask |= known[require_choice("part", name, known)]
    return mask


def edit_plan(graph: Graph, plan: Plan, *, keep: Layers = (), drop: Layers = ()) -> Plan:
    """The plan with these layers' outputs kept or dropped, given by name, pattern or position.

    An output is freed only if all that would hold it is recomputed too, so dropping sees to that.
    """
    graph = graph.as_planned(plan := as_plan(plan))
    topology, recomputed, dropped = graph.topology, graph.mask(plan), _chosen(graph, drop)
    writers = topology.producers
    recomputed |= [any(dropped[writers[t]] for t in held) for held in topology.held_if_kept]
    for position in np.flatnonzero(dropped & ~graph.safe_part(recomputed | dropped)).tolist():
        for group in topology.companions.get(position, ())[:1]:
            recomputed[list(group)] = True
    wanted = ~_chosen(graph, keep)
    recomputed = graph.safe_part((recomputed | dropped) & wanted)
    for position in np.flatnonzero(dropped & wanted & ~recomputed).tolist():
        raise unsafe_to_recompute(graph.operators[position].name, graph.why_kept(position))
    return graph.plan_for(recomputed, "custom")


def _chosen(graph: Graph, layers: Layers) -> Mask:
    given = [layers] if isinstance(layers, int | str | re.Pattern) else list(layers)
    chosen = graph.select([each for each in given if isinstance(each, str | re.Pattern)])
    for position in (each for each in given if not isinstance(each, str | re.Pattern)):
        if position not in range(len(chosen)):
            raise UsageError(f"There is no layer {position!r}: the graph has {len(chosen)}.")
        chosen[position] = True
    return chosen


def stage_mask(graph: Graph, stage: Stage, segments: int) -> Mask:
    """Which of the stage's own operators are recomputed."""
    if segments == KEEP_EVERYTHING:
        return np.zeros(len(stage.operators), dtype=np.bool_)
    cuts = [*even_cuts(graph, stage.operators, stage.cuts, segments), stage.operators[-1]]
    recomputed = np.zeros(graph.topology.forward_count, dtype=np.bool_)
    recomputed[stage.span] = ~flow(graph).writers(cuts)[stage.span]
    return graph.safe_part(recomputed)[stage.span]


def stops(stage: Stage) -> list[int]:
    """A slider's stops: keep everything, then from a segment a block down to one segment."""
    return [KEEP_EVERYTHING, *_segment_counts(stage.blocks)]


@lru_cache
def _segment_counts(blocks: int) -> tuple[int, ...]:
    by_length = {math.ceil(blocks / length) for length in range(1, blocks + 1)}
    few = range(1, min(blocks, _MOST_FINE_STOPS) + 1)
    return tuple(sorted(by_length.union(few), reverse=True))


def sliders_of(graph: Graph, plan: Plan) -> tuple[dict[str, int | None], tuple[str, ...]]:
    """The stops and the parts that give this plan. A stage that is at no stop has None."""
    mask = graph.mask(plan)
    whole = tuple(
        name
        for name, own in parts_of(graph).items()
        if (safe := graph.safe_part(own)).any() and mask[safe].all()
    )

    def stop_of(stage: Stage, also: Mask) -> int | None:
        matching = (
            n
            for n in stops(stage)
            if ((stage_mask(graph, stage, n) | also[stage.span]) == mask[stage.span]).all()
        )
        return next(matching, None)

    tried = []
    for parts in dict.fromkeys([(), whole]):
        also = graph.safe_part(parts_mask(graph, parts))
        tried.append(({stage.name: stop_of(stage, also) for stage in stages(graph)}, parts))
    return next((each for each in tried if None not in each[0].values()), tried[0])
