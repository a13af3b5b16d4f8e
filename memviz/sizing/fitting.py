"""`fit`: the largest batch, the longest sequence or the fewest cards, with and without a plan."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, partial
from html import escape
from typing import Any

from msgspec import structs

from memviz import sources
from memviz.core.graph import Graph
from memviz.core.plan import Plan, as_plan
from memviz.core.setup import TORCH
from memviz.core.sharding import FSDP, NONE
from memviz.core.ways import Ways
from memviz.core.workload import as_workload
from memviz.models import trace_for
from memviz.planning.modules.choosing import module_plan
from memviz.planning.modules.export import as_exported
from memviz.planning.search import search_plan
from memviz.simulation.logits import remark_on_logits
from memviz.simulation.profile import Profile, simulate, time_in_words
from memviz.sizing.allowance import Allowance
from memviz.sizing.axes import AXES, BATCH, CARDS, LENGTH, RESOLUTION, Axis
from memviz.sizing.capacity import Capacity
from memviz.sizing.images import sides_of
from memviz.sizing.reach import Reach
from memviz.sizing.retraced import Resolution, Retraced
from memviz.sizing.traces import Traces
from memviz.sizing.verdicts import Verdict
from memviz.sizing.ways_out import ways_for
from memviz.support.errors import MemvizError, PlanError, ShapeError, UsageError
from memviz.support.files import FilePath
from memviz.support.patterns import Patterns
from memviz.support.table import Table
from memviz.support.units import Size, format_share, format_size, parse_count

_USUAL_DEVICES = 8
_FRAGILE = (
    "The peak is in the optimizer's step. So near the limit, fragmentation may make a smaller "
    "size fail too."
)


@dataclass(frozen=True, repr=False)
class Fit:
    """What has grown is predicted to fit, with all shorter lengths, and the next not to.

    At 0, nothing fits.

    The other two of batch, length and cards are the graph's.
    """

    _axis: Axis
    capacity: Capacity
    batch: int
    """Without recomputation."""
    planned_batch: int
    plan: Plan
    _find_ways: Callable[[], Ways] | None = None
    """Only where the graph's own size does not fit, since it holds the model."""
    length: int | None = None
    planned_length: int | None = None
    cards: int = 1
    planned_cards: int = 1
    resolution: int | None = None
    planned_resolution: int | None = None

    @property
    def graph(self) -> Graph:
        return self._axis.graph

    @property
    def grow(self) -> str:
        return self._axis.name

    @property
    def total_batch(self) -> int | None:
        return self._axis.total_batch

    @cached_property
    def ways(self) -> Ways | None:
        """What would make the graph's own size fit, if it does not without a plan."""
        return self._find_ways() if self._find_ways else None

    @cached_property
    def exportable_plan(self) -> Plan | None:
        """For `to_checkpoint_code`: `plan` if its code fits too, and else one of whole blocks."""
        graph = self.profile.given
        if graph.framework != TORCH or not self.plan.recomputed:
            return None
        with suppress(PlanError):
            if self.capacity.verdict(as_exported(graph, self.plan)).fits:
                return self.plan
        with suppress(MemvizError):
            return as_exported(graph, module_plan(graph)).plan
        return None

    @property
    def capacity_bytes(self) -> int:
        return self.capacity.nbytes

    @property
    def profile(self) -> Profile:
        """Of the plan, as far as it goes."""
        return simulate(self._axis.at(self._furthest[1]), self.plan)

    @property
    def devices(self) -> int | None:
        """The fewest devices that serve `total_batch` without recomputation."""
        return self._fewest(self.batch, self.cards)

    @property
    def planned_devices(self) -> int | None:
        return self._fewest(self.planned_batch, self.planned_cards)

    def bill(self) -> Table:
        """Where the capacity goes in each answer. Each column sums to the capacity."""
        columns = {}
        plain = simulate(self._axis.at(self._furthest[0]), Plan())
        for name, profile in (("plain", plain), ("planned", self.profile)):
            parts = (verdict := self.capacity.verdict(profile)).parts()
            assumed = self.capacity.allowance(type(verdict)).parts(verdict.needed_bytes).items()
            parts |= {f"allowance: {p}": n for p, n in assumed if n or not verdict.is_of_iteration}
            columns[f"{name}_bytes"] = parts | {"spare": self.capacity_bytes - sum(parts.values())}
        return Table(Table(columns).rename_axis("part"))

    def towers(self, total_batch: int | None = None, devices: Iterable[int] | None = None) -> Table:
        """A total batch over 1 to 8 devices: the shares, and whether the largest of them fits."""
        if (total := total_batch or self.total_batch) is None:
            raise UsageError("Give the total batch to divide: towers(512).")
        total = parse_count(total, "The total batch")
        rows = []
        for count in devices or range(1, min(_USUAL_DEVICES, total) + 1):
            least, larger = divmod(total, parse_count(count, "The number of devices"))
            axis = Axis(self.graph, CARDS, total) if self._is_spread else None
            graph = axis.at(count) if axis else self.graph.at(batch=least + bool(larger))
            profiles = (simulate(graph, plan) for plan in (Plan(), self.plan))
            plain, planned = map(self.capacity.verdict, profiles)
            rows.append(
                {
                    "devices": count,
                    "batch": graph.batch,
                    "shares": (least + 1,) * larger + (least,) * (count - larger),
                    "plain_bytes": plain.needed_bytes,
                    "planned_bytes": planned.needed_bytes,
                    "fits": plain.fits,
                    "fits_planned": planned.fits,
                }
            )
        return Table(Table(rows).set_index("devices"))

    def __repr__(self) -> str:
        return "\n".join([*self._sentences, repr(self.bill())])

    def _repr_html_(self) -> str:
        text, table = escape("\n".join(self._sentences)), self.bill().worded_html()
        return f'<p class="tex2jax_ignore" style="white-space: pre-wrap">{text}</p>{table}'

    @property
    def _furthest(self) -> tuple[int, int]:
        return getattr(self, self.grow), getattr(self, f"planned_{self.grow}")

    @property
    def _is_spread(self) -> bool:
        return self.grow == CARDS or self.graph.sharding != NONE

    @cached_property
    def _sentences(self) -> list[str]:
        graph, capacity, profile, axis = self.graph, self.capacity, self.profile, self._axis
        plain, planned = self._furthest

        def worded(value: int) -> str:
            return axis.worded(value) if value else f"not even {axis.worded(axis.span[0])}"

        each = "each " if self._is_spread else "one " * bool(capacity.card)
        where = f"on {each}{capacity.label}" if capacity.card else f"in {capacity.label} {each}"
        answer = f"{worded(plain)} without recomputation"
        if self.plan.recomputed and planned:
            answer += (
                f", {worded(planned)} with a plan that recomputes "
                f"{format_share(profile.recompute)} of the forward pass, "
                f"for {time_in_words(profile)}"
            )
        elif self.plan.recomputed:
            answer += ", nor with the plan"
        title = ", ".join([f"{graph.name} {where}".strip(), *self._conditions(), profile.label])
        sentences = [f"{title}: {answer}.", *self._limits(), *self._on_export()]
        why = remark_on_logits(profile)
        if capacity.verdict(profile).peaks_in_the_update:
            why = [_FRAGILE] * (axis.name != CARDS and planned != axis.span[-1])
        if not planned or (axis.name != CARDS and planned < axis.own):
            as_given = axis.at(axis.own) if planned else profile.given
            plan = as_given.adopt(self.plan) if isinstance(axis, Retraced) else self.plan
            why = capacity.verdict(simulate(as_given, plan)).causes()
        if self.ways and self.ways.top():
            why += [self.ways.subject, self.ways.top()]
        if self.total_batch and axis.name != CARDS:
            why.append(
                f"Devices for a total batch of {self.total_batch}: {self.devices or 'none serve'} "
                f"without recomputation, {self.planned_devices or 'none serve'} with the plan."
            )
        return sentences + why + capacity.assumptions(profile.graph)

    def _on_export(self) -> Iterator[str]:
        if self.graph.framework != TORCH or not (self.plan.recomputed and self._furthest[1]):
            return
        if (other := self.exportable_plan) is self.plan:
            yield "The plan can be applied, or exported as checkpoints."
            return
        yield "The plan can be applied, but not exported as checkpoints that fit."
        if other and isinstance(self._axis, Retraced):
            needed = self.capacity.verdict(simulate(self.profile.given, other)).needed_bytes
            yield f"`exportable_plan` can, and takes {format_size(needed)} at that size."
        elif other and (reached := Reach(self._axis, self.capacity, search_plan).answer(other)):
            yield f"`exportable_plan` can, and reaches {self._axis.worded(reached)}."

    def _conditions(self) -> Iterator[str]:
        """The sizes that have not grown."""
        graph = self.graph
        if self.grow == CARDS and self.total_batch:
            yield f"a total batch of {self.total_batch}"
        elif self.grow != BATCH:
            yield f"batch {graph.batch}"
        if graph.length and self.grow != LENGTH:
            yield f"length {graph.length:,}"
        if self.grow == CARDS:
            yield f"under {self._axis.at(2).sharding.upper()}"
        elif self._is_spread:
            yield graph.sizes_in_words[-1]

    def _limits(self) -> Iterator[str]:
        graph, longest = self.graph, max(self.length or 0, self.planned_length or 0)
        if isinstance(axis := self._axis, Retraced):
            if why := axis.graph.fixed_batch * (self.grow == BATCH):
                yield f"Each batch was traced and planned by itself: {why}."
            elif self.grow == LENGTH:
                yield f"Lengths were traced one by one, in steps of {axis.step}."
            if (most := max(self._furthest)) and (why := axis.why_no_further(most)):
                yield f"Nothing larger was tried: {why}."
        elif self.grow == LENGTH and (lengths := graph.lengths):
            if graph.length_step > 1:
                yield (
                    f"Lengths were tried in steps of {graph.length_step}. Between them PyTorch "
                    "pads the attention mask otherwise, which needs a trace and a plan of its own."
                )
            if not self.planned_length and lengths.least > 2:
                yield f"Nothing shorter was tried: {lengths.below}."
            if longest == self._axis.span[-1]:
                yield f"Nothing longer was tried: {lengths.above}."
            elif longest > graph.positions > 0:
                yield f"The model runs so, but its config names {graph.positions:,} positions."

    def _fewest(self, batch: int, cards: int) -> int | None:
        if self.grow == CARDS:
            return cards or None
        return -(-self.total_batch // batch) if self.total_batch and batch else None


def fit(
    model: Any,
    capacity: Size,
    *,
    grow: str | None = None,
    inputs: Any = None,
    plan: Plan | FilePath | None = None,
    total_batch: int | None = None,
    allowance: Allowance | Size | None = None,
    effort: str = "normal",
    keep: Patterns = (),
    progress: bool = True,
    **options: Any,
) -> Fit:
    """The largest batch that fits in a size such as `"16GiB"`, or on a named GPU.

    With `grow="length"` it is the longest sequence, with `"resolution"` the largest image or
    volume, and with `"cards"` the fewest cards. That is also the answer where `sharding` is given
    without `cards`.

    A PyTorch model is judged by its whole iteration, and any other by `total_bytes`. A GPU's name
    sets an `Allowance` aside; a size is all the model's unless `allowance` says otherwise. `model`
    is a graph, or anything that `trace` takes. Given a `plan`, none is searched for.
    """
    limit = Capacity.of(capacity, allowance)
    plan = None if plan is None else as_plan(plan)
    graph = limit.graph_for(trace_for(model, inputs, options, plan=plan, card=limit.card))
    if total_batch is not None:
        total_batch = parse_count(total_batch, "The total batch")
    asked = as_workload(model, inputs, options)
    is_open = asked.sharding not in (None, NONE) and asked.cards is None
    axis = Axis(graph, grow or (CARDS if is_open else BATCH), total_batch)
    traces = Traces.of(graph, model, inputs, options)
    if grow == RESOLUTION:
        sides = sides_of(sources.opened(asked).inputs)
        axis = Resolution(graph, total_batch=total_batch, traces=traces, sides=sides)
    elif axis.why_fixed:
        axis = Retraced(graph, axis.name, total_batch, traces=traces)
    if axis.why_fixed:
        raise ShapeError(_cannot_grow(axis, limit.verdict(simulate(graph, plan))))
    if total_batch and graph.sharding == FSDP and axis.name != CARDS:
        raise UsageError('Under FSDP the shards depend on the cards: give grow="cards" too.')

    reach = Reach(axis, limit, partial(search_plan, keep=keep, progress=progress))
    best = plan or reach.best_plan(effort)
    plain = reach.answer(Plan())
    planned = plain if best == Plan() else reach.answer(best)
    if plan is None and axis.rank(plain) > axis.rank(planned):
        there = axis.at(plain)
        best, planned = there.plan_for(there.select(()), best.strategy), plain
    sizes: dict[str, Any] = {}
    for prefix, value in (("", plain), ("planned_", planned)):
        sizes |= {prefix + name: getattr(axis.at(value), name) for name in AXES}
        sizes[prefix + axis.name] = value
    made_for = structs.replace(axis.at(planned).setting, capacity=limit.as_typed)
    plan = replace(best, setting=made_for)
    is_short = not plain or (axis.name != CARDS and plain < axis.own)
    find_ways = partial(ways_for, traces, limit, whole=False, keep=keep)
    if not is_short:
        traces.let_go()
    return Fit(axis, limit, plan=plan, _find_ways=find_ways if is_short else None, **sizes)


def _cannot_grow(axis: Axis, verdict: Verdict) -> str:
    graph, needed, room = axis.graph, format_size(verdict.needed_bytes), format_size(verdict.room)
    return (
        f"The {axis.name} of {graph.name} cannot grow from {axis.own:,}: "
        f"{axis.why_fixed}. At that size it takes {needed} where there is room for {room}. For "
        f"another, build and trace it there. `search_plan` (memviz plan) plans this one. "
        f"{graph.assumed}"
    )
