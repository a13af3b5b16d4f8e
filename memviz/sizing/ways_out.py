"""`ways_out`: what each change would take, and the cheapest combination that fits."""

import dataclasses
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from memviz import sources
from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.core.run import Run
from memviz.core.setup import TORCH, TRAINER
from memviz.core.ways import Way, Ways
from memviz.models import trace_for
from memviz.planning.modules.choosing import module_plan
from memviz.planning.modules.export import as_exported
from memviz.planning.search import search_plan
from memviz.simulation.profile import Profile
from memviz.sizing import changes
from memviz.sizing.allowance import Allowance
from memviz.sizing.capacity import Capacity
from memviz.sizing.reach import relaxed
from memviz.sizing.traces import UNTRACED, Traces
from memviz.sizing.verdicts import Verdict, verdict_for
from memviz.support.errors import MemvizError, UsageError
from memviz.support.patterns import Patterns
from memviz.support.progress import progress_bar
from memviz.support.units import Size, format_size

_NOTABLE_SAVING = 0.005
_WITH_ACCUMULATION = 0.99
"""Of the room. A loop that makes its gradients anew for each update places them otherwise."""
_MOST_PASSES = 4096
_CARDS = (2, 4, 8, 16, 32, 64)


def ways_out(
    model: Any,
    capacity: Size | None = None,
    *,
    inputs: Any = None,
    allowance: Allowance | Size | None = None,
    **options: Any,
) -> Ways:
    """Rank the changes that would make a run, a graph or a model fit, and give the line for each.

    `capacity` is a size or a GPU's name; by default, the card that it was run or traced for. LoRA,
    other dtypes and a chunked loss need new traces, so a bare graph has no figure for them.
    """
    run = model if isinstance(model, Run) else sources.saved_run(model)
    if run and capacity is None and allowance is None and not options:
        if run.ways:
            return run.ways
        capacity = run.room_bytes
    limit = None if capacity is None else Capacity.of(capacity, allowance)
    graph = trace_for(model, inputs, options, card=limit.card if limit else None)
    if limit is None and not graph.setup.gpu:
        raise UsageError(f'{graph.name} is traced for no card. Give a capacity, such as "T4".')
    limit = limit or Capacity.of(graph.setup.gpu, allowance)
    return ways_for(Traces.of(limit.graph_for(graph), model, inputs, options), limit)


def ways_for(
    traces: Traces, capacity: Capacity, *, whole: bool = True, keep: Patterns = ()
) -> Ways:
    """Unless it is `whole`, a model is traced again only where nothing else fits."""
    graph, trials = traces.graph, _Trials(traces, capacity, keep)
    with warnings.catch_warnings(action="ignore"):  # the graph itself has given them
        plain, cheapest = trials.verdict([]), None
        rows = trials.single()
        if not plain.fits:
            cheapest = trials.cheapest()
        rows += trials.others(whole=whole)
    least = (1 - _NOTABLE_SAVING) * plain.needed_bytes
    rows = [each for each in rows if each.fits or (each.reserved_bytes or 0) < least]
    if cheapest:
        rows = [cheapest, *(each for each in rows if each.name != cheapest.name)]
    subject = (
        f"{graph.name}, {', '.join(graph.sizes_in_words)}, is predicted to take "
        f"{format_size(plain.needed_bytes)} where there is room for {format_size(plain.room)}."
    )
    if plain.fits:
        cheapest = Way("no change", "none", "", True, {}, None, plain.needed_bytes, True)
    return Ways(subject, tuple(sorted(rows, key=_rank)), cheapest, graph.assumed)


def _rank(way: Way) -> tuple[bool, float]:
    """Those that fit stay in the order of their prices. The others go by how close they come."""
    return not way.keeps_training, 0 if way.fits else way.reserved_bytes or math.inf


class _Trials:
    def __init__(self, traces: Traces, capacity: Capacity, keep: Patterns) -> None:
        self._keep, self._search = keep, partial(search_plan, keep=keep, progress=False)
        self._graph, self._traces, batch = traces.graph, traces, traces.graph.batch
        self._room = capacity.room(verdict_for(traces.graph))
        low = [n for n in range(1, min(math.isqrt(batch), _MOST_PASSES) + 1) if not batch % n]
        self._batches = sorted({*low, *(batch // n for n in low)} - {batch}, reverse=True)

    def verdict(self, ways: Sequence[Way]) -> Verdict:
        way = changes.together(ways)
        graph = self._traces.at(**way.options)
        # Not through `simulate`: a plan would bring the sizes that it was searched at.
        profile = Profile(graph, way.plan or graph.plan, graph.allocator, staged=False)
        share = _WITH_ACCUMULATION if way.options.get("accumulate") else 1
        return verdict_for(graph)(profile, int(share * self._room))

    def single(self) -> list[Way]:
        """Those that need no new trace, the cheapest first."""
        graph = self._graph
        ways = [*changes.free(graph), *self._with_smaller_batch([]), *self._with_plans([])]
        if graph.framework == TORCH and graph.training:
            with suppress(MemvizError):
                blocks = Plan() if self._keep else as_exported(graph, module_plan(graph)).plan
                blocks = dataclasses.replace(blocks, is_bare=graph.setup.loop == TRAINER)
                ways += self._planned([], blocks)
            shared = [changes.more_cards(graph, n) for n in _CARDS if n > graph.cards]
            fewest = next((each for each in shared if self._judged([each]).fits), None)
            ways += [fewest] if fewest else shared[-1:]
        return [self._judged([each]) for each in ways]

    def others(self, *, whole: bool) -> list[Way]:
        ways = [*changes.chunked(self._graph), *(way for way, _ in changes.numerical(self._graph))]
        with progress_bar("Trying changes", len(ways), "way", show=whole) as bar:
            found = []
            for way in ways:
                if whole or self._traces.has(way.options):
                    found.append(self._judged([way]))
                else:
                    found.append(replace(way, problem=UNTRACED))
                bar.update()
        return found

    def cheapest(self) -> Way | None:
        """Training is changed only if it must be, and then as mildly as it can."""
        graph, numerical = self._graph, list(changes.numerical(self._graph))
        optimizer = [way for way, _ in numerical if "optimizer" in way.options]
        bases: list[list[Way]] = [[]]
        for way in (way for way, least in numerical if least <= self._room):
            bases += [[way], *([way, each] for each in optimizer if "dtype" in way.options)]
        may_shrink = bool(self._batches) and changes.smaller_batch(graph, 1).keeps_training
        tries = [(bases[0], False)] * (not may_shrink) + [(each, True) for each in bases]
        for base, shrinks in tries:
            with suppress(MemvizError):
                for extra in ([], *([each] for each in changes.chunked(graph))):
                    if found := self._completed([*base, *extra], shrinks=shrinks):
                        return self._judged(found)
                    if self._is_hopeless(base):
                        break
        return None

    def _completed(self, base: list[Way], *, shrinks: bool) -> list[Way] | None:
        """With what is free, then a smaller batch, then a plan, as far as each is needed."""
        taken = {name for each in base for name in each.options}
        spare = [each for each in changes.free(self._graph) if taken.isdisjoint(each.options)]
        ways = [*base, *spare]
        if self._is_hopeless(base):
            return None
        if shrinks and not self.verdict(ways).fits:
            ways += self._with_smaller_batch(ways)
        if not self.verdict(ways).fits:
            ways += self._with_plans(ways)
        if not self.verdict(ways).fits:
            return None
        for each in reversed(spare):
            fewer = [other for other in ways if other is not each]
            ways = fewer if self.verdict(fewer).fits else ways
        return ways

    def _is_hopeless(self, ways: list[Way]) -> bool:
        graph = self._traces.at(**changes.together(ways).options)
        gradients = (
            0 if graph.accumulates else graph.storage.nbytes[list(graph.topology.trained)].sum()
        )
        return bool(graph.resident_bytes - graph.resident["inputs"] + gradients > self._room)

    def _with_smaller_batch(self, ways: list[Way]) -> list[Way]:
        """The largest part of the batch that fits, or else the smallest."""
        parts = [changes.smaller_batch(self._graph, each) for each in self._batches]
        if not parts or (least := self._judged([*ways, parts[-1]])).problem:
            return []
        fitting = (each for each in parts if self._judged([*ways, each]).fits)
        return [next(fitting) if least.fits else parts[-1]]

    def _with_plans(self, ways: list[Way]) -> list[Way]:
        """The quickest plan that fits, or else the one that comes closest."""
        graph, verdicts = self._traces.at(**changes.together(ways).options), []
        for plan in self._small_plans(graph):
            verdicts.append(verdict := self.verdict([*ways, *self._planned(ways, plan)]))
            if verdict.fits:
                return self._planned(ways, relaxed(verdict, self._search)) or self._planned(
                    ways, plan
                )
            if verdict.passes_bytes > verdict.room:
                break
        return self._planned(ways, min(verdicts, key=lambda each: each.needed_bytes).profile.plan)

    def _small_plans(self, graph: Graph) -> Iterator[Plan]:
        """The least peak may leave gaps in the allocator that whole blocks do not."""
        yield self._search(graph, effort="quick")
        if graph.framework == TORCH and not self._keep:
            with suppress(MemvizError):
                yield module_plan(graph).as_applied()

    def _planned(self, ways: list[Way], plan: Plan) -> list[Way]:
        graph = self._traces.at(**changes.together(ways).options)
        return [changes.planned(graph, plan)] if plan.recomputed else []

    def _judged(self, ways: Sequence[Way]) -> Way:
        way = changes.together(ways)
        try:
            verdict = self.verdict(ways)
            way = (
                changes.with_its_layers(way, verdict.profile.graph)
                if "lora" in way.options
                else way
            )
            return replace(way, reserved_bytes=verdict.needed_bytes, fits=verdict.fits)
        except MemvizError as error:
            return replace(way, problem=str(error))
