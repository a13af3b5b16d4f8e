"""The controls. Each shows the exploration's state, and asks for changes to it."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from html import escape
from typing import Any

import ipywidgets as widgets

from memviz.core.graph import Graph
from memviz.core.optimizers import ADAMW_8_BIT, FUSED_ADAMW, OPTIMIZER_TITLES
from memviz.core.setup import TORCH
from memviz.core.sharding import ENGINES
from memviz.core.workload import OPTIONS
from memviz.planning.placement import KEEP_EVERYTHING, stops
from memviz.sizing.gpus import gpus
from memviz.structure.stages import Stage
from memviz.support.units import PRECISIONS, Size, format_size
from memviz.views.explorer.exploration import CUSTOM, SLIDERS, STRATEGIES, SUBLINEAR, Exploration
from memviz.views.explorer.state import SIZES, VARIANTS
from memviz.views.scene import deciding_bytes

_NO_CARD, _AS_GIVEN = "none", 0

_RANKS = (4, 8, 16, 32, 64, 128)
_NEEDS_THE_MODEL = "This traces the model again. Give `explore` the model itself."

Change = Callable[[Callable[[], object], Any], None]
"""Runs an edit of the exploration, then shows the result, or the error in that widget."""
Vary = Callable[[str, Any], object]


def note() -> Any:
    return widgets.HTML().add_class("memviz-note")


def box(children: list[Any], css: str, kind: Any = widgets.HBox) -> Any:
    container = kind(children)
    container.add_class(css)
    return container


class SliderRow:
    """A slider with a caption. It is dimmed where none of its stops is the plan."""

    def __init__(self, name: str, *beside: Any) -> None:
        self.slider = widgets.IntSlider(description=name, readout=False, max=0, tooltip=name)
        self._caption = widgets.HTML()
        self.widget = box([self.slider, *beside, self._caption], "memviz-row")

    def show(self, position: int | None, count: int, caption: str) -> None:
        self.slider.max = max(count - 1, 0)
        if position is not None:
            self.slider.value = position
        self._caption.value = escape(caption)
        (self.widget.add_class if position is None else self.widget.remove_class)("memviz-off")


class Controls:
    def __init__(
        self, exploration: Exploration, change: Change, variants: dict[str, Any], vary: Vary | None
    ) -> None:
        self._exploration, self._change, self._showing = exploration, change, False
        self._variants = variants
        graph = exploration.graph
        self.stages = {stage.name: SliderRow(stage.name) for stage in exploration.stages}
        self.parts = {
            name: widgets.ToggleButton(description=name, tooltip=f"Recompute every block's {name}")
            for name in exploration.parts
        }
        self.budget, self.threshold = SliderRow("budget"), SliderRow("threshold")
        self.strategy = widgets.Dropdown(description="strategy", layout={"width": "250px"})
        self.batch = widgets.IntText(description="batch", layout={"width": "180px"})
        self.batch.disabled, self.batch.tooltip = bool(graph.fixed_batch), graph.fixed_batch or None
        self.length = widgets.IntText(layout={"width": "90px"})
        self.lengths, self._lengths = SliderRow("length", self.length), _usual_lengths(graph)
        for control in (self.length, self.lengths.slider) if graph.fixed_length else ():
            control.disabled, control.tooltip = True, graph.fixed_length
        self.sharding = widgets.Dropdown(
            options=ENGINES, description="sharding", layout={"width": "250px"}
        )
        self.cards = widgets.IntText(description="cards", layout={"width": "180px"})
        self.dtype = widgets.Dropdown(
            options=PRECISIONS, description="dtype", layout={"width": "180px"}
        )
        self.capacity = widgets.Dropdown(description="GPU", layout={"width": "250px"})
        self._cards = [_NO_CARD, *gpus().index]
        self.optimizer = widgets.Dropdown(
            options=_optimizers(graph), description="optimizer", layout={"width": "250px"}
        )
        self.lora = _variant("LoRA", _RANKS, "rank {}", variants.get("lora"), "250px")
        self.quantize = _variant(
            "quantize", ("nf4", "int8"), "{}", variants.get("quantize"), "180px"
        )
        for name in VARIANTS:
            if vary:
                self._on(getattr(self, name), partial(vary, name))
            else:
                getattr(self, name).disabled, getattr(self, name).tooltip = True, _NEEDS_THE_MODEL

        for name, switch in self.parts.items():
            self._on(switch, partial(exploration.set_part, name))
        for stage in exploration.stages:
            self._on(self.stages[stage.name].slider, partial(self._move_stage, stage))
        self._on(self.lengths.slider, lambda at: exploration.set_size("length", self._lengths[at]))
        self._on(self.budget.slider, self._move_budget)
        self._on(self.threshold.slider, exploration.set_threshold)
        self._on(self.strategy, exploration.set_strategy)
        for name in (*SIZES, "optimizer"):
            self._on(getattr(self, name), partial(exploration.set_size, name))
        self._on(
            self.capacity, lambda card: exploration.set_capacity(None if card == _NO_CARD else card)
        )

        sliders = [row.widget for row in self.stages.values()]
        if self.parts:
            switches = [widgets.Label("in every block"), *self.parts.values()]
            sliders.append(box(switches, "memviz-wrap").add_class("memviz-parts"))
        others = [
            self.budget.widget,
            box([self.strategy, self.batch], "memviz-wrap"),
            box([self.capacity, self.dtype], "memviz-wrap"),
            box([self.optimizer], "memviz-wrap"),
            *[box([self.lora, self.quantize], "memviz-wrap")]
            * OPTIONS["lora"].is_for(graph.framework),
            *[box([self.sharding, self.cards], "memviz-wrap")]
            * OPTIONS["sharding"].is_for(graph.framework),
            self.threshold.widget,
        ]
        if graph.length:
            others.insert(1, self.lengths.widget)
        self._columns, self.notes = (sliders, others), (note(), note())
        for at, row in (*enumerate(sliders), *enumerate(others)):
            row.layout.order = str(2 * at)  # which leaves a place for a note under each
        columns = [
            box([*rows, own], "memviz-controls", widgets.VBox)
            for rows, own in zip(self._columns, self.notes, strict=True)
        ]
        self.widget = box(columns, "memviz-columns")

    def show(self) -> None:
        self._showing = True
        try:
            self._show_sliders()
            self._show_choices()
        finally:
            self._showing = False

    def _show_sliders(self) -> None:
        exploration, state = self._exploration, self._exploration.state
        for stage in exploration.stages:
            segments, options = state.segments[stage.name], stops(stage)
            position = None if segments is None else options.index(segments)
            self.stages[stage.name].show(
                position, len(options), _caption(stage, segments, state.parts)
            )

        for name, switch in self.parts.items():
            switch.value = name in state.parts

        self.budget.slider.disabled = not exploration.has_curve
        if not exploration.has_curve:
            self.budget.show(None, 0, "searching…")
        elif exploration.point is not None:
            rows, noun = list(exploration.curve), exploration.scene.noun
            nbytes = format_size(deciding_bytes(exploration.profile, state.capacity))
            caption = f"{nbytes} {noun if state.capacity else 'peak'}"
            self.budget.show(rows.index(exploration.point) + 1, len(rows) + 1, caption)
        elif state.plan.recomputed:
            self.budget.show(None, len(exploration.curve) + 1, "not one of the best plans")
        else:
            self.budget.show(0, len(exploration.curve) + 1, "no limit")

        self.threshold.widget.layout.display = None if state.strategy == SUBLINEAR else "none"
        if state.strategy == SUBLINEAR:
            caption = format_size(exploration.thresholds[state.threshold])
            if exploration.profile.graph.batch != exploration.graph.batch:
                caption += f" at batch {exploration.graph.batch}"
            self.threshold.show(state.threshold, len(exploration.thresholds), caption)

    def _show_choices(self) -> None:
        state, graph = self._exploration.state, self._exploration.profile.graph
        options = (*STRATEGIES, CUSTOM) if state.strategy == CUSTOM else STRATEGIES
        if self.strategy.options != options:
            self.strategy.options = options
        if state.capacity and state.capacity not in self._cards:
            self._cards.append(state.capacity)
        if len(self.capacity.options) != len(self._cards):
            self.capacity.options = [(_worded(each), each) for each in self._cards]
        self.strategy.value, self.capacity.value = state.strategy, state.capacity or _NO_CARD
        for name in SIZES:
            getattr(self, name).value = getattr(graph, name) or 0
        self.optimizer.value = graph.setup.optimizer
        for name in VARIANTS:
            getattr(self, name).value = self._variants.get(name) or _AS_GIVEN
        if length := graph.length:
            nearest = min(self._lengths, key=lambda each: abs(math.log(each / length)))
            self.lengths.show(self._lengths.index(nearest), len(self._lengths), "tokens")

    def _move_stage(self, stage: Stage, position: int) -> None:
        self._exploration.set_segments(stage.name, stops(stage)[position])

    def _move_budget(self, position: int) -> None:
        if position == 0:
            self._exploration.set_strategy(SLIDERS)
        else:
            self._exploration.set_point(list(self._exploration.curve)[position - 1])

    def note_under(self, control: Any) -> Any:
        [(row, own)] = (
            (row, own)
            for rows, own in zip(self._columns, self.notes, strict=True)
            for row in rows
            if control in row.children
        )
        own.layout.order = str(int(row.layout.order) + 1)
        return own

    def _on(self, control: Any, edit: Callable[[Any], object]) -> None:
        def changed(event: dict[str, Any]) -> None:
            if not self._showing:
                self._change(partial(edit, event["new"]), self.note_under(control))

        control.observe(changed, "value")


def _optimizers(graph: Graph) -> list[tuple[str, str]]:
    """Those that need no trace, and the graph's own."""
    is_torch = graph.framework == TORCH
    names = [e for e in OPTIMIZER_TITLES if is_torch or e not in (FUSED_ADAMW, ADAMW_8_BIT)]
    return [(OPTIMIZER_TITLES.get(e, e), e) for e in dict.fromkeys([*names, graph.setup.optimizer])]


def _variant(name: str, usual: Sequence[Any], wording: str, own: Any, width: str) -> Any:
    options = [("as given", _AS_GIVEN), *((wording.format(each), each) for each in usual)]
    if own and own not in usual:
        options.append((wording.format(own) if isinstance(own, int) else "your config", own))
    return widgets.Dropdown(options=options, description=name, layout={"width": width})


def _worded(capacity: Size) -> str:
    return capacity if isinstance(capacity, str) else format_size(capacity)


def _usual_lengths(graph: Graph) -> list[int]:
    """Four stops to each doubling."""
    if not (graph.length and (lengths := graph.lengths)):
        return []
    stops = [quarters << power for power in range(4, 16) for quarters in (4, 5, 6, 7)] + [1 << 18]
    stops = [each + graph.length % graph.length_step for each in stops]
    return sorted(
        {graph.length, *(each for each in stops if lengths.least <= each <= lengths.most)}
    )


def _caption(stage: Stage, segments: int | None, parts: tuple[str, ...]) -> str:
    if segments is None:
        return CUSTOM
    if segments == KEEP_EVERYTHING:
        return "only the parts chosen" if parts else "keep everything"
    return "one segment" if segments == 1 else f"{segments} segments, {stage.blocks} blocks"
