"""`Graph`: a step under a Setup, and the same step at other sizes or under another."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from msgspec import structs

from memviz.core import rewiring
from memviz.core import sharding as shards
from memviz.core.faults import setup_fault, step_fault
from memviz.core.formats import open_record, save_record
from memviz.core.plan import Plan, Setting, as_plan
from memviz.core.rates import USUAL_CPU, Rates, rates_of
from memviz.core.recomputing import Recomputable
from memviz.core.setup import TORCH
from memviz.core.sharding import FSDP, NONE
from memviz.core.step import Timing
from memviz.core.storage import Storage
from memviz.core.topology import Mask, Topology
from memviz.core.workload import OPTIONS, choices_among, parse_options, stated_among
from memviz.support.cards import USUAL_CARD, card_named, cards_named
from memviz.support.errors import (
    FileError,
    NeedsTraceError,
    PlanError,
    ShapeError,
    UsageError,
)
from memviz.support.files import FilePath, read_json
from memviz.support.patterns import Patterns, as_patterns, select
from memviz.support.units import device_kind

_AS_GIVEN = {"loop", "eval_batch", "eval_samples"}
_MASK_ALIGNMENT = 8
_WIDEST_COMMON_HEAD = 192
"""Past this, cards of one generation choose different kernels for attention."""


@dataclass(frozen=True, repr=False)
class Graph(Recomputable):
    """The forward and backward operators of one step, and the training around them."""

    chosen: dict[str, Any] = field(default_factory=dict, compare=False)
    """The sizes and the parts of the Setup that the user has stated. Its plans carry them."""
    example: str = field(default="", compare=False)
    """Tells apart the example inputs that one model was traced on."""
    allocator: str = "pool"
    """How the framework hands out memory."""
    what_if: bool = False
    """Whether plans are only figures, because memviz cannot put them on this kind of model."""
    is_block: bool = False
    """Whether it is of a Gluon block, which under a plan runs inside another."""
    positions: int = 0
    """The longest sequence that the model's config names, if it names one."""
    doubts: tuple[str, ...] = ()
    """Sentences about its figures that a user should know."""
    refusal: str = ""
    """Why it has no figures at all. Such a graph only serves to measure its model."""
    evaluation: "Graph | None" = None
    """The same model's step without training, if an evaluation was asked for."""
    own_rates: Rates | None = field(default=None, compare=False)
    """Of the CPU that it was traced on, or of a card that its Setup does not name."""

    def __repr__(self) -> str:
        return (
            f"<Graph {self.name}: {len(self.topology.forward)} layers, "
            f"{self.parameters:,} parameters, {', '.join(self.sizes_in_words)}>"
        )

    @property
    def device(self) -> str:
        return self.setup.device

    @property
    def sharding(self) -> str:
        return self.setup.sharding

    @property
    def cards(self) -> int:
        return self.setup.cards

    @property
    def sizes_in_words(self) -> list[str]:
        length = [f"length {self.length:,}"] if self.length else []
        engine = [self.setup.engine_in_words] if self.sharding != NONE else []
        return [f"batch {self.batch}", *length, self.dtype, *engine]

    @property
    def assumed(self) -> str:
        """Its Setup, in one line."""
        return self.setup.in_words(self.framework, training=self.training)

    @property
    def rates(self) -> Rates:
        """Of the device for which its times are estimated."""
        if self.own_rates or self.device != "cuda":
            return self.own_rates or USUAL_CPU
        return rates_of((cards_named(self.setup.gpu) or cards_named(USUAL_CARD))[0])

    @property
    def timed(self) -> str:
        """Where its times come from, in one line."""
        if self.timing:
            return f"Times are estimates, calibrated on {self.timing.device}."
        return f"Times are estimates for {self.rates.device}."

    @cached_property
    def storage(self) -> Storage:
        return Storage(self, self.setup)

    @property
    def resident(self) -> dict[str, int]:
        """The bytes that stay allocated between steps, by what they hold."""
        return self.storage.parts

    @property
    def resident_bytes(self) -> int:
        return sum(self.resident.values())

    @cached_property
    def length_step(self) -> int:
        """On a card PyTorch copies a square attention mask to pad it, unless its rows align."""
        if self.device != "cuda" or not self.length:
            return 1
        attentions = (each for each in self.topology.forward if each.kind == "attention")
        kinds = {self.type_of(tensor) for each in attentions for tensor in each.inputs}
        longer = ((e, e.at(self.batch, 4 * self.length)) for e in kinds if e.laws)
        is_square = any(grown.elements > 6 * kind.elements for kind, grown in longer)
        return _MASK_ALIGNMENT if is_square else 1

    def at(self, **changes: Any) -> "Graph":
        """The same step at other sizes, or under another Setup. It needs no framework.

        It takes `batch`, `length`, `dtype`, `optimizer`, `master_weights`, `keep_output`,
        `loop`, `accumulate=True`, `expandable_segments`, `sharding`, `cards`, `gpu`, `stages` and
        `name`, as `trace` does. If it has an evaluation, it takes `eval_batch` and `eval_samples`.
        """
        given = parse_options(changes)
        for name in {*stated_among(given), *given.keys() & {"accumulate", "training"}}:
            if not self._takes(name, given[name]):
                raise NeedsTraceError(self._why_not(name, given[name]))
        if not given:
            return self
        graph = self._at_length(given.get("batch"), given.get("length"))
        if given.get("dtype", self.dtype) != self.dtype:
            graph = graph.cast(given["dtype"])
        graph = graph.under_options(given)
        chosen = self.chosen | choices_among(given)
        engine = {name: getattr(graph, name) for name in chosen.keys() & {"sharding", "cards"}}
        return replace(graph, chosen=chosen | engine)

    def takes(self, **changes: Any) -> bool:
        """Whether `at` needs no new trace for these."""
        return all(self._takes(*each) for each in parse_options(changes).items())

    def holds_at(self, batch: int | None, length: int | None) -> bool:
        with suppress(ShapeError):
            return bool(self._at_length(batch, length))
        return False

    def under_options(self, given: Mapping[str, Any]) -> "Graph":
        """With those that leave the step's sizes as they are."""
        switches = ("master_weights", "keep_output", "expandable_segments")
        changes: dict[str, Any] = {name: bool(given[name]) for name in switches if name in given}
        if isinstance(optimizer := given.get("optimizer"), str):
            changes |= {"optimizer": optimizer, "traced_updates": None}
        if gpu := given.get("gpu"):
            changes |= {"gpu": gpu, "capability": card_named(gpu).capability}
        changes |= {name: given[name] for name in given.keys() & _AS_GIVEN}
        name, setup = given.get("name", self.name), structs.replace(self.setup, **changes)
        graph = replace(self, name=name, setup=setup, own_rates=None if gpu else self.own_rates)
        if given.get("accumulate") and not setup.accumulate:
            accumulating = structs.replace(setup, accumulate=True)
            graph = replace(graph._rewired(rewiring.accumulating), setup=accumulating)
        graph = graph._spread(given.get("sharding"), given.get("cards"))
        return graph.staged(given["stages"]) if given.get("stages") else graph

    def as_planned(self, plan: Plan) -> "Graph":
        """With what was chosen for the plan, where nothing was for this graph and it can change."""
        carried = plan.setting.carried(self.chosen, self.example)
        graph = self.at(
            **{name: each for name, each in carried.items() if self.takes(**{name: each})}
        )
        theirs = plan.setting.setup
        if "optimizer" in carried and theirs and theirs.traced_updates:
            is_alike = (plan.setting.dtype, theirs.device) == (graph.dtype, graph.device)
            if not is_alike or setup_fault(graph, theirs):
                raise PlanError(
                    "The plan's optimizer was traced on another device or dtype. Give optimizer=."
                )
            traced = {"optimizer": theirs.optimizer, "traced_updates": theirs.traced_updates}
            chosen = graph.chosen | {"optimizer": None}
            return replace(graph, setup=structs.replace(graph.setup, **traced), chosen=chosen)
        return graph

    @cached_property
    def as_budgeted(self) -> "Graph":
        """The step with what the loop holds of it to the end, which a budget must cover."""
        if not (self.setup.keep_output and self.topology.outputs):
            return self
        return replace(self, topology=rewiring.holding_outputs(self.topology))

    @cached_property
    def setting(self) -> Setting:
        """What a plan that is made on it carries."""
        return Setting(
            batch=self.batch,
            dtype=self.dtype,
            gpu=self.setup.gpu or None,
            length=self.length,
            sharding=self.sharding,
            cards=self.cards,
            setup=self.setup,
            chosen=self.chosen,
            example=self.example,
        )

    def calibrated(self, timing: Timing | None) -> "Graph":
        """The same step with measured times, in place of the estimated ones."""
        if timing is None or len(timing.forward) != self.topology.forward_count:
            raise UsageError(f"Give the `timing` of measure(..., calibrate=True) on {self.name}.")
        return replace(self, timing=timing)

    def staged(self, stages: Patterns | Mapping[str, Patterns]) -> "Graph":
        """The same step, with a stage beginning at the first layer that each pattern matches."""
        if not isinstance(stages, Mapping):
            stages = {
                getattr(each, "pattern", str(each)).strip("*_^") or "all": each
                for each in as_patterns(stages)
            }
        names = [(operator.name,) for operator in self.topology.forward]
        starts = {name: select(names, each, "layer")[0] for name, each in stages.items()}
        if len(set(starts.values())) < len(starts):
            raise UsageError(f"Two of the stages {', '.join(starts)} begin at the same layer.")
        return replace(self, stage_starts=starts)

    @cached_property
    def plan(self) -> Plan:
        """The model's own plan: what it recomputes as it is."""
        return Plan(self.own_plan, self.topology.fingerprint, "as it is")

    def plan_for(self, recomputed: Mask, strategy: str = "") -> Plan:
        """The plan that recomputes these forward operators, bar any that must not run twice."""
        topology, checkpoints = self.topology, None
        recomputed = self.safe_part(recomputed)
        if self.what_if:
            checkpoints = tuple(self.tensors[at].name for at in topology.checkpoints(recomputed))
        keys = frozenset(topology.keys[at] for at in np.flatnonzero(recomputed).tolist())
        idle = frozenset(() if self.what_if else topology.idle(recomputed))
        return Plan(
            keys, topology.fingerprint, strategy, checkpoints, idle=idle, setting=self.setting
        )

    def adopt(self, plan: Plan | FilePath) -> Plan:
        """A plan for this run of the model, which recomputes what it can of another run's plan."""
        plan = as_plan(plan)
        plan.check(self.topology.fingerprint, plan.recomputed)
        graph = self.as_planned(plan)
        return graph.plan_for(graph.named(plan.recomputed), plan.strategy)

    def save(self, path: FilePath) -> None:
        """Write the graph as JSON, gzipped if the name ends in `.gz`."""
        save_record(path, "graph", self)

    @classmethod
    def load(cls, path: FilePath) -> "Graph":
        return cls.from_document(read_json(path), path)

    @classmethod
    def from_document(cls, document: Any, path: FilePath) -> "Graph":
        graph = open_record(document, path, "graph", cls)
        if fault := graph.fault():
            raise FileError(f"{path} is a damaged graph: {fault}.")
        return graph

    def fault(self) -> str | None:
        """The first inconsistency, if there is one."""
        fault = step_fault(self) or setup_fault(self, self.setup)
        if self.setup.eval_batch and not self.evaluation:
            return "its evaluation is missing"
        if not self.rates.is_sound:
            return "some of its device's rates are missing"
        fault = fault or (self.evaluation.fault() if self.evaluation else None)
        return fault or (step_fault(self.as_other()) if self.other else None)

    def _takes(self, option: str, value: Any) -> bool:
        """Without a new trace."""
        match option:
            case "dtype":
                return value == self.dtype or self.framework != TORCH
            case "optimizer":
                return not callable(value)
            case "accumulate" if value and self.framework == TORCH and self.topology.gradients:
                return True
            case "accumulate" | "autocast":
                return bool(value == getattr(self.setup, option))
            case "eval_batch" | "eval_samples":
                return self.evaluation is not None or not value
            case "training":
                return bool(value == self.training)
            case "sharding":  # the step has the policy's casts
                return value == FSDP or not self.setup.policy
            case "device":
                return self.device in ("", device_kind(value))
            case "gpu":
                return self._has_the_kernels_of(card_named(value).capability)
        return OPTIONS[option].after_tracing or value == self.chosen.get(option)

    def _why_not(self, option: str, value: Any) -> str:
        if option == "optimizer":
            return "That optimizer's own step must be traced: give it to `trace` with the model."
        if option == "sharding":
            return f"{self.name} was traced with FSDP's mixed_precision. Trace the model without."
        if option == "gpu":
            place = "the CPU" if self.device == "cpu" else self.setup.traced_for or "another card"
            cause = f"was traced for {place}, and {value} runs other kernels"
        elif option == "dtype":
            cause = f"was traced in {self.dtype}, and in {value} PyTorch runs other kernels"
        else:
            return f"{self.name} is already traced, and {option}= needs the model itself."
        if not OPTIONS[option].is_for(self.framework):
            return f"{option}= is for PyTorch, and {self.name} is no PyTorch graph."
        script = ", or run its script so" * (option == "gpu")
        return f"{self.name} {cause}. Trace the model itself with {option}={value!r}{script}."

    def _has_the_kernels_of(self, capability: tuple[int, int]) -> bool:
        own = self.setup.capability
        if own is None or own[0] != capability[0]:
            return False
        attentions = (each for each in self.topology.forward if each.kind == "attention")
        heads = (self.type_of(each.outputs[0]).shape[-1] for each in attentions)
        return own == capability or max(heads, default=0) <= _WIDEST_COMMON_HEAD

    def _at_length(self, batch: int | None, length: int | None) -> "Graph":
        graph = self.resized(batch, length)
        if length and self.length and (length - self.length) % self.length_step:
            raise ShapeError(
                f"The graph of {self.name} holds for lengths in steps of {self.length_step} from "
                f"{self.length:,}: at others PyTorch pads its attention mask otherwise. Trace it "
                f"with length={length}."
            )
        return graph

    def _spread(self, sharding: str | None, cards: int | None) -> "Graph":
        """Several cards mean FSDP, unless another engine is named or set already."""
        engine = sharding or self.sharding
        count = cards or (1 if engine == NONE else self.cards)
        if engine == NONE and count > 1:
            if sharding is not None:
                raise UsageError(f'{count} cards need sharding="ddp" or "fsdp".')
            engine = FSDP
        if (engine, count) == (self.sharding, self.cards):
            return self
        if not OPTIONS["sharding"].is_for(self.framework):
            raise UsageError(
                f"Sharding is PyTorch's, and {self.name} is no PyTorch graph. `fit` with "
                "total_batch= divides a batch over devices."
            )
        if len(self.topology.gradients) < len(self.topology.trained):
            raise UsageError(f"This graph of {self.name} does not know its gradients. Trace again.")
        graph = replace(self, setup=structs.replace(self.setup, sharding=engine, cards=count))
        if (engine == FSDP) == (self.sharding == FSDP):
            return graph
        blocks = self.blocks if engine == FSDP else None
        return graph._rewired(
            lambda own: rewiring.for_blocks(shards.with_gradients_released, own, blocks)
        )

    def _rewired(self, change: Callable[[Topology], Topology]) -> "Graph":
        other = self.other and structs.replace(self.other, topology=change(self.other.topology))
        return replace(self, topology=change(self.topology), other=other)
