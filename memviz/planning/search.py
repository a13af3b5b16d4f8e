"""`search_plan`: structured starting plans, then annealing on the framework's real allocator."""

import math
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple

from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.core.topology import Mask
from memviz.planning.bound import is_close, lower_bound, quick_bound
from memviz.planning.classics import CLASSIC_PLANS
from memviz.planning.population import Found, Population, best_of
from memviz.planning.seeds import seed_plans
from memviz.simulation.logits import remark_on_logits
from memviz.simulation.profile import Profile, budget_in_words, simulate
from memviz.support.devices import core_count
from memviz.support.errors import BudgetError, require_choice
from memviz.support.patterns import Patterns
from memviz.support.progress import progress_bar
from memviz.support.units import Size, format_size, parse_size

STRATEGY = "memviz"


class Effort(NamedTuple):
    candidates: int
    """For a graph of `_USUAL_OPERATORS`. A larger one gets fewer, since each costs more."""
    pairs: int
    rounds: int
    rungs: int


EFFORTS = {
    "quick": Effort(2_000, pairs=1, rounds=8, rungs=8),
    "normal": Effort(360_000, pairs=4, rounds=24, rungs=32),
    "thorough": Effort(3_000_000, pairs=8, rounds=64, rungs=64),
}
_USUAL_OPERATORS = 1_500
_RUGGED = 1.35


def search_plan(
    graph: Graph,
    budget: Size | None = None,
    effort: str | Effort = "normal",
    *,
    keep: Patterns = (),
    start: Iterable[Plan] = (),
    seed: int = 0,
    progress: bool = True,
) -> Plan:
    """The quickest plan within `budget`; without one, the least memory.

    A budget limits the step's peak, together with the output if the loop keeps that.

    `effort` is `quick`, `normal` or `thorough`. `keep` pins layers or kinds of operator by name or
    pattern. The result is no worse than any plan in `start`. An interrupt returns the best so far.
    """
    graph = graph.as_budgeted
    limit, plain = 0 if budget is None else parse_size(budget), simulate(graph, Plan())
    search = Search(graph, effort, keep, start, seed)
    if plain.peak_bytes <= limit:
        return graph.plan_for(plain.rerun, STRATEGY)
    with search.running(progress):
        search.begin()
        if limit and limit >= quick_bound(graph):
            search.anneal(limit, 1.0)
        if not limit or search.best(limit).peak > limit:
            # From the start, so that whatever a search without a budget reaches can be asked for.
            search.restart()
            search.find_least()
            if search.best(limit).peak < limit:
                search.anneal(limit, 0.3)
    best = search.best(limit)
    if best.peak > limit > 0 and not search.interrupted:
        raise _unmet(simulate(graph, search.plan_of(best)), limit)
    return search.plan_of(best)


class _InTurn(Executor):
    """A script that has ended is still advised, but Python then starts no more threads."""

    def submit(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        done: Future[Any] = Future()
        done.set_result(work(*args, **kwargs))
        return done


class Search:
    """One search: its starting plans, its population, its threads and its progress."""

    def __init__(
        self, graph: Graph, effort: str | Effort, keep: Patterns, start: Iterable[Plan], seed: int
    ) -> None:
        if not isinstance(effort, Effort):
            effort = EFFORTS[require_choice("effort", effort, EFFORTS)]
        self._graph, self._effort, self._seed = graph, effort, seed
        self._allowed = graph.recomputable & ~graph.select(keep) & graph.training
        self._starts: dict[bytes, Mask] = {}
        self._add_starts(graph.mask(plan) for plan in (Plan(), graph.plan, *start))
        self._populations: list[Population] = []
        self._threads: Executor = (
            ThreadPoolExecutor(min(core_count(), 2 * self._effort.pairs))
            if threading.main_thread().is_alive()
            else _InTurn()
        )
        self._bar: Any = None
        self.interrupted = False

    @contextmanager
    def running(self, progress: bool) -> Iterator[None]:
        """Show progress, and turn an interrupt into an early end."""
        with progress_bar("Searching", 0, "plan", show=progress) as self._bar:
            try:
                yield
            except KeyboardInterrupt:
                self.interrupted = True
                warnings.warn("Interrupted: this is the best found so far.", stacklevel=4)
                if not self._populations:  # the starting plans gathered by then are all there is
                    self._populate()
            finally:
                self._threads.shutdown(cancel_futures=True)

    def begin(self) -> None:
        """Gather the starting plans, which can take seconds, and so belongs inside `running`."""
        graph = self._graph
        self._add_starts(graph.mask(classic(graph)) for classic in CLASSIC_PLANS.values())
        self._add_starts(seed_plans(graph, self._allowed, self._effort.rungs))
        self._populate()

    def restart(self) -> None:
        """Go on with a new population, unless the present one is still as it began."""
        if self._bar.total:
            self._populate()

    def find_least(self) -> None:
        self.anneal(0, 0.85)
        # A pool that still wastes much is a rugged one, on which a second try usually pays.
        least = simulate(self._graph, self.plan_of(self._populations[-1].best(0)))
        if least.peak_bytes > _RUGGED * least.live_bytes:
            self.anneal(0, 0.85)
        self.anneal(self._populations[-1].best(0).peak, 0.15)

    def anneal(self, budget: int, share: float) -> None:
        """Spend this share of the effort on a budget or, at 0, on memory alone."""
        ratio = _USUAL_OPERATORS / max(len(self._graph.operators), _USUAL_OPERATORS // 4)
        plans_there_are = 1 << min(int(self._allowed.sum()), 30)
        candidates = min(
            self._effort.candidates * max(ratio, math.sqrt(ratio)), 30 * plans_there_are
        )
        self._bar.total += (count := math.ceil(candidates * share))
        self._populations[-1].anneal(
            budget, count, self._effort.rounds, self._threads, self._bar.update
        )

    def best(self, budget: int) -> Found:
        return best_of([population.best(budget) for population in self._populations], budget)

    def unbeaten(self) -> list[Found]:
        return self._populations[-1].unbeaten()

    def plan_of(self, found: Found) -> Plan:
        """Without the marks that give no twin, unless they matter."""
        marked = simulate(self._graph, self._graph.plan_for(found.plan, STRATEGY))
        lean = simulate(self._graph, self._graph.plan_for(marked.rerun, STRATEGY))
        same = (lean.peak_bytes, lean.recompute) == (marked.peak_bytes, marked.recompute)
        return (lean if same else marked).plan

    def _add_starts(self, masks: Iterable[Mask]) -> None:
        for mask in masks:
            start = self._graph.safe_part(mask & self._allowed)
            self._starts[start.tobytes()] = start

    def _populate(self) -> None:
        starts, pairs = self._starts.values(), self._effort.pairs
        self._populations.append(Population(self._graph, self._allowed, starts, pairs, self._seed))


def _unmet(least: Profile, budget: int) -> BudgetError:
    alive, bound = least.at_peak(), lower_bound(least.graph)
    by_role = alive.groupby("role")["bytes"].sum().sort_values(ascending=False)
    roles = [f"{format_size(nbytes)} {role}" for role, nbytes in by_role.items()]
    largest = [
        f"{name} ({format_size(n)})" for name, n in alive[["tensor", "bytes"]].to_numpy()[:3]
    ]
    advice = 'effort="thorough" may get closer'
    if budget < bound:
        advice = f"No plan can go below {format_size(bound)}"
    elif is_close(least.graph):
        advice += f", though not below {format_size(bound)}"
    return BudgetError(
        f"No plan was found within {format_size(budget)}. The least reached is "
        f"{budget_in_words(least)}. Its peak, at "
        f"{least.timeline.steps.name(least.timeline.peak_step)}, holds {', '.join(roles)} and "
        f"{format_size(least.peak_bytes - least.live_bytes)} of allocator waste; the largest "
        f"tensors are {', '.join(largest)}. {advice}. "
        + " ".join(remark_on_logits(least) or ["A smaller batch or float16 lowers both."])
    )
