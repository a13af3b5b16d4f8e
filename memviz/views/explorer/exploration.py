"""What the explorer shows and how it changes, with no widget in it."""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache, cached_property, lru_cache
from typing import Any

from msgspec import structs

from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.core.sharding import FSDP, NONE
from memviz.core.timeline import Timeline
from memviz.core.workload import OPTIONS
from memviz.planning import classics
from memviz.planning.frontier import ALLOCATOR_STRATEGIES, best_plans
from memviz.planning.placement import edit_plan, sliders_of, stage_plan
from memviz.planning.search import STRATEGY
from memviz.simulation.profile import Profile, simulate
from memviz.sizing.capacity import Capacity
from memviz.sizing.recorded import judged
from memviz.sizing.sweep import usual_thresholds
from memviz.structure.repeats import parts
from memviz.structure.stages import stages
from memviz.support.errors import NeedsTraceError, UsageError
from memviz.support.table import Table
from memviz.support.units import Size
from memviz.views.explorer.reasons import why_no_lower
from memviz.views.explorer.state import Changes, Look, Point, State, changed
from memviz.views.scene import Scene, deciding_bytes, scene_of, without_plan

SLIDERS, CUSTOM, SUBLINEAR = "stage sliders", "custom", "sublinear"
STRATEGIES = (SLIDERS, *ALLOCATOR_STRATEGIES, *classics.CLASSIC_PLANS, STRATEGY)

_MOST_FRONTIERS = 8

Curve = dict[int, tuple[float, int]]
"""By row of the frontier, a plan's extra time and the figure that decides, which falls."""


class Inspection:
    """Of a timeline, which has no plan to change."""

    def __init__(self, timeline: Timeline, capacity: Size | None = None, summary: str = "") -> None:
        self.summary = summary
        """Of the run that it comes from."""
        self.subject, self.capacity, self.name = timeline, capacity, timeline.name
        self._judged = judged(timeline, capacity)  # once, and not at every zoom
        self.set_look(Look())

    def set_look(self, look: Look) -> None:
        self.look = look
        self.scene = scene_of(self._judged, **self.drawn_with())

    def drawn_with(self) -> dict[str, Any]:
        return {"view": self.look.view, "capacity": self.capacity}


class Exploration:
    scene: Scene
    profile: Profile

    def __init__(
        self,
        graph: Graph,
        plan: Plan | None = None,
        capacity: Size | None = None,
        trace_again: Callable[..., Graph] | None = None,
    ) -> None:
        """`trace_again` takes a dtype and a gpu, and gives the graph that has their kernels."""
        self._trace_again = trace_again and cache(trace_again)
        self.graph, self.name = graph, graph.name
        self.stages, self.parts = stages(graph), list(parts(graph))
        self._sized = lru_cache(maxsize=4)(self._graph_at)
        self._simulated = lru_cache(maxsize=3)(self._profile_at)
        self._frontiers: dict[Changes, Table] = {}
        self._curves: dict[tuple[Changes, Size | None], Curve] = {}
        self._history: list[State] = []
        self._gesture = self._no_verdict = ""
        self.state = State(capacity=capacity)
        self._take(graph.plan if plan is None else plan, capacity)
        self._first = self.state
        self._history.clear()

    def traced_for(self, changes: Changes, capacity: Size | None) -> Graph:
        """The graph that is resized for these: the given one, unless other kernels run."""
        card = None if capacity is None else Capacity.of(capacity).card
        dtype = dict(changes).get("dtype")
        gpu = card.name if card and OPTIONS["gpu"].is_for(self.graph.framework) else None
        if self._trace_again and not self.graph.takes(dtype=dtype, gpu=gpu):
            return self._trace_again(dtype=dtype, gpu=gpu)
        return self.graph

    def runs_other_operators(self, changes: Changes, capacity: Size | None) -> bool:
        return self.traced_for(changes, capacity).topology.keys != self.graph.topology.keys

    def _graph_at(self, changes: Changes, capacity: Size | None) -> Graph:
        graph = self.traced_for(changes, capacity).at(**dict(changes))
        return graph if capacity is None else Capacity.of(capacity).graph_for(graph)

    def _profile_at(
        self, changes: Changes, capacity: Size | None, plan: Plan, allocator: str | None = None
    ) -> Profile:
        graph = self._sized(changes, capacity)
        plan = graph.adopt(plan) if self.runs_other_operators(changes, capacity) else plan
        setting = structs.replace(graph.setting, capacity=capacity, allocator=allocator)
        return simulate(graph, replace(plan, setting=setting))

    def simulate(self, state: State) -> Profile:
        return self._simulated(state.changes, self.state.capacity, state.plan, allocator_of(state))

    @property
    def searched_at(self) -> Changes:
        """Those of the sizes shown that need no new trace. The budget's plans are made for them."""
        return self._without_trace(self.state.changes)

    def _without_trace(self, changes: Changes) -> Changes:
        return frozenset(each for each in changes if self.graph.takes(**dict([each])))

    def search(self, sizes: Changes) -> Table:
        """It changes nothing that is shown, and so needs no lock."""
        if (found := self._frontiers.get(sizes)) is None:
            found = best_plans(self.graph.at(**dict(sizes)), "quick", progress=False)
            self._frontiers = _latest(self._frontiers) | {sizes: found}
        return found

    @property
    def frontier(self) -> Table:
        return self.search(self.searched_at)

    @property
    def point(self) -> int | None:
        """The plan's row in the frontier, if it was taken from the curve that is shown."""
        point = self.state.point
        return point.row if point and point.among == self.state.question else None

    def follow_frontier(self) -> None:
        """A budget's plan for other sizes gives way to the like one for these. It is no edit."""
        if (point := self.state.point) and self.point is None and self.has_curve:
            curve, history, self._history = self.curve, self._history, []
            like = min(curve, key=lambda row: abs(curve[row][0] - point.slowdown))
            self.set_point(max(curve) if point.is_least else like)
            self._history, self._gesture = history, ""

    def curve_at(self, changes: Changes, capacity: Size | None) -> Curve:
        """As `search`, it needs no lock. A lower peak that fragments more is left out."""
        if (found := self._curves.get((changes, capacity))) is None:
            found, least = {}, math.inf
            for row, plan in enumerate(self.search(self._without_trace(changes))["plan"]):
                profile = self._profile_at(changes, capacity, plan)
                if (nbytes := deciding_bytes(profile, capacity)) < least:
                    found[row], least = (profile.slowdown, nbytes), nbytes
            self._curves = _latest(self._curves) | {(changes, capacity): found}
        return found

    @property
    def curve(self) -> Curve:
        return self.curve_at(*self.state.question)

    @property
    def has_curve(self) -> bool:
        return self.state.question in self._curves

    @cached_property
    def thresholds(self) -> list[int]:
        return usual_thresholds(self.graph)

    @property
    def can_undo(self) -> bool:
        return bool(self._history)

    @property
    def subject(self) -> Profile:
        return self.profile

    @property
    def look(self) -> Look:
        return self.state.look

    @property
    def plain(self) -> Profile:
        return without_plan(self.profile.given)

    def detached(self) -> "Exploration":
        """A copy whose changes leave this one and its history alone."""
        other = copy.copy(self)
        other._history = []
        return other

    def plan(self) -> Plan:
        """With what it is shown under, so that it opens as it is now."""
        return self.profile.plan

    def drawn_with(self) -> dict[str, Any]:
        """The arguments from which both `scene_of` and `plot.timeline` make the picture."""
        state, graph = self.state, self.profile.graph
        return {
            "view": state.look.view,
            "plain": True,
            "pinned": self.pinned,
            "capacity": state.capacity,
            "iteration": graph.sharding != NONE and state.capacity is None,
        }

    def remarks(self) -> list[str]:
        """Sentences: what is assumed, and what is in doubt."""
        verdict, capacity, graph = self.scene.verdict, self.scene.capacity, self.profile.graph
        said = [
            f'"{self.state.strategy}" is another allocator, for comparison. Training always takes '
            "the framework's own."
        ] * bool(allocator_of(self.state))
        state = self.state
        if state.plan.recomputed and self.runs_other_operators(state.changes, state.capacity):
            name, value = "dtype", graph.dtype
            if graph.dtype == self.graph.dtype:
                name, value = "gpu", graph.setup.gpu
            said.append(
                f"The plan was made on another trace, and keeps what runs only with {value}. For "
                f"plans made for that, explore with {name}={value!r}."
            )
        if verdict is None or capacity is None:
            said += [*filter(None, [self._no_verdict]), graph.assumed, *graph.doubts]
        else:
            said += capacity.assumptions(graph)
        return [*said, graph.timed]

    def set_segments(self, stage: str, count: int) -> None:
        self._slide(stage, {stage: count}, self.state.parts)

    def set_part(self, name: str, is_on: bool) -> None:
        chosen = {*self.state.parts, name} if is_on else set(self.state.parts) - {name}
        parts = tuple(each for each in self.parts if each in chosen)
        self._slide("", {}, parts)

    def _slide(self, gesture: str, moved: dict[str, int], parts: tuple[str, ...]) -> None:
        state = self.state
        segments = {**state.segments, **moved}
        known = {name: each for name, each in segments.items() if each is not None}
        recipe: tuple[str, ...]
        if known == segments:
            plan, recipe = stage_plan(self.graph, known, parts=parts), (_stage_line(known, parts),)
            changes: dict[str, Any] = {"strategy": SLIDERS, "given": None}
        else:  # a stage that is at no stop stays as it is, but for the part that is switched
            switches = {name: name in parts for name in (*state.parts, *parts)}
            moved = moved or known
            plan, changes = stage_plan(self.graph, moved, state.plan, parts=switches), {}
            ending = f", parts={switches})" if switches else ")"
            is_same_drag = gesture == self._gesture != ""
            earlier = state.recipe[: -1 if is_same_drag and state.strategy == CUSTOM else None]
            recipe = (*earlier, f"plan = mv.stage_plan(graph, {moved}, plan{ending}")
            changes["strategy"] = CUSTOM
        changes |= {"segments": segments, "parts": parts}
        self._go(gesture, plan=plan, recipe=recipe, point=None, **changes)

    def set_strategy(self, name: str) -> None:
        if name == STRATEGY:
            self.set_point(max(self.curve))
        elif name == SUBLINEAR:
            best = classics.best_threshold(self.graph)
            self.set_threshold(self.thresholds.index(best) if best in self.thresholds else 0)
        elif name in classics.CLASSIC_PLANS:
            classic = classics.CLASSIC_PLANS[name]
            self._adopt(
                "", classic(self.graph), name, f"plan = mv.classics.{classic.__name__}(graph)"
            )
        elif name in (SLIDERS, *ALLOCATOR_STRATEGIES):
            self._adopt("", Plan(fingerprint=self.graph.plan.fingerprint), name, "plan = mv.Plan()")
        else:
            raise UsageError(f"Unknown strategy {name!r}. Choose from {', '.join(STRATEGIES)}.")

    def set_threshold(self, position: int) -> None:
        nbytes = self.thresholds[position]
        line = f"plan = mv.classics.sublinear(graph, threshold={nbytes:_})"
        self._adopt(
            "threshold", classics.sublinear(self.graph, nbytes), SUBLINEAR, line, threshold=position
        )

    def set_point(self, row: int) -> None:
        frontier, sizes = self.frontier, self.searched_at
        changes = ", ".join(f"{name}={value!r}" for name, value in sorted(sizes))
        graph = f"graph.at({changes})" if sizes else "graph"
        line = f'plan = mv.frontier({graph}, "quick").plan[{row}]'
        point = Point(self.state.question, row, self.curve[row][0], row == max(self.curve))
        self._adopt("budget", frontier["plan"][row], STRATEGY, line, point=point)

    def set_plan(self, plan: Plan) -> None:
        """A plan from outside. It moves the sliders as far as they can express it."""
        graph = self.graph
        carried = plan.setting.carried(graph.chosen | {"gpu": None}, graph.example)
        traced = (n for n, each in carried.items() if each is None or not graph.takes(**{n: each}))
        if names := [name for name in traced if name != "dtype" or not self._trace_again]:
            raise UsageError(
                f"The plan was made with another {' and '.join(names)}, which takes a new trace. "
                "Give it to `explore` with the model."
            )
        taken = {
            n
            for n, e in carried.items()
            if OPTIONS[n].after_tracing or e != getattr(graph.setup, n, e)
        }
        self._take(plan, None, **{n: e for n, e in carried.items() if n in taken})

    def _take(self, plan: Plan, capacity: Size | None, **sizes: Any) -> None:
        """The plan's own card is shown too, where this graph can be judged on it."""
        setting = plan.setting
        changes: dict[str, Any] = {"changes": changed(self.state.changes, **sizes)}
        if capacity is None and setting.capacity:
            try:
                self._sized(changes["changes"], setting.capacity)
                changes["capacity"] = setting.capacity
            except NeedsTraceError as error:
                self._no_verdict = f"There is no verdict for the plan's card. {error}"
        if not self.graph.takes(dtype=setting.chosen.get("dtype"), gpu=setting.chosen.get("gpu")):
            plan = self.graph.adopt(plan)
        segments, parts = sliders_of(self.graph, plan)
        strategies = {rule: name for name, rule in ALLOCATOR_STRATEGIES.items() if rule}
        if setting.allocator in strategies and not plan.recomputed:
            self._adopt("", plan, strategies[setting.allocator], "plan = mv.Plan()", **changes)
        elif None not in segments.values() and not plan.segments:
            self._adopt("", plan, SLIDERS, _stage_line(segments, parts), **changes)
        elif plan == self.graph.plan:
            self._adopt("", plan, CUSTOM, "plan = graph.plan", **changes)
        else:
            self._adopt("", plan, CUSTOM, given=plan, **changes)

    def toggle(self, position: int, *, keep: bool) -> str:
        """`position` is in the graph shown. Where a drop frees nothing, this returns why."""
        keys, shown = self.graph.topology.keys, self.profile.graph.operators[position]
        if self.profile.graph.topology.keys != keys:
            if shown.key not in keys:
                made_at = ", ".join(self.graph.sizes_in_words)
                raise UsageError(f"At {made_at}, where plans are made, {shown.name} does not run.")
            position = keys.index(shown.key)
        name = self.graph.operators[position].name
        unique = self.graph.select(name).sum() == 1 if name else False
        edit: dict[str, Any] = {"keep" if keep else "drop": name if unique else position}
        [(verb, layer)] = edit.items()
        line = f"plan = mv.edit_plan(graph, plan, {verb}={layer!r})"
        plan, state = edit_plan(self.graph, self.state.plan, **edit), self.state
        segments, parts = sliders_of(self.graph, plan)
        if None in segments.values():  # only the stages that it has changed leave their stops
            differs, parts = self.graph.mask(plan) != self.graph.mask(state.plan), state.parts
            segments = {
                e.name: None if differs[e.span].any() else state.segments[e.name]
                for e in self.stages
            }
        before = self.scene, deciding_bytes(self.profile, state.capacity)
        sliders = {"segments": segments, "parts": parts}
        self._adopt("", plan, CUSTOM, *state.recipe, line, given=state.given, **sliders)
        if keep or deciding_bytes(self.profile, state.capacity) < before[1]:
            return ""
        return why_no_lower(shown.name, before[0].timeline, self.scene.timeline)

    def set_size(self, name: str, value: Any) -> None:
        """One card needs no engine, and several do."""
        sizes = {name: value}
        if sizes == {"sharding": NONE}:
            sizes["cards"] = 1
        elif name == "cards" and value != 1 and self.profile.graph.sharding == NONE:
            sizes["sharding"] = FSDP
        changes = changed(self.state.changes, **sizes)
        if name == "optimizer" and value == self.graph.setup.optimizer:  # it may be a traced one
            changes -= {(name, value)}
        self._go(name, changes=changes)

    def set_capacity(self, capacity: Size | None) -> None:
        self._go("", capacity=capacity)

    def set_look(self, look: Look) -> None:
        """It is no step to undo."""
        self._show(replace(self.state, look=look))

    def toggle_pin(self) -> None:
        self._go("", pinned=None if self.state.pinned else self.state)

    def begin_gesture(self) -> None:
        """A button has gone down or a key has come up, so what follows is another step to undo."""
        self._gesture = ""

    def undo(self) -> None:
        if self._history:
            self._show(replace(self._history.pop(), look=self.look))
            self._gesture = ""

    def reset(self) -> None:
        self._go("", **vars(self._first))

    def _adopt(self, gesture: str, plan: Plan, strategy: str, *recipe: str, **changes: Any) -> None:
        segments, parts = sliders_of(self.graph, plan)
        changes = {"point": None, "given": None, "segments": segments, "parts": parts} | changes
        self._go(gesture, plan=plan, strategy=strategy, recipe=recipe, **changes)

    def _go(self, gesture: str, **changes: Any) -> None:
        """One drag of one control, however many values it passes, is one step to undo."""
        before = self.state
        self._show(replace(before, **changes))
        if self.state != before:
            if not (gesture == self._gesture != "" and self._history):
                self._history.append(before)
            self._gesture = gesture

    def _show(self, state: State) -> None:
        """An impossible change leaves everything as it was."""
        before = vars(self).copy()
        del before["_frontiers"], before["_curves"]  # a search may end meanwhile
        try:
            self.state = state
            self.profile, self.pinned = (
                self.simulate(state),
                state.pinned and self.simulate(state.pinned),
            )
            self.scene = scene_of(self.profile, **self.drawn_with())
        except BaseException:
            vars(self).update(before)
            raise


def _latest(found: Mapping[Any, Any]) -> dict[Any, Any]:
    return dict(list(found.items())[1 - _MOST_FRONTIERS :])


def allocator_of(state: State) -> str | None:
    return ALLOCATOR_STRATEGIES.get(state.strategy)


def _stage_line(segments: dict[str, Any], parts: tuple[str, ...]) -> str:
    moved = {name: count for name, count in segments.items() if count}
    arguments = [*[repr(moved)] * bool(moved), *[f"parts={list(parts)}"] * bool(parts)]
    return (
        f"plan = mv.stage_plan(graph, {', '.join(arguments)})" if arguments else "plan = mv.Plan()"
    )
