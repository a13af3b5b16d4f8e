"""`simulate`, and the Profile that it gives."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from memviz.core.graph import Graph
from memviz.core.plan import Plan, as_plan
from memviz.core.sharding import FSDP
from memviz.core.step import remembered
from memviz.core.timeline import (
    BACKWARD,
    FORWARD,
    Blocks,
    Buffers,
    Coded,
    Origin,
    Steps,
    Timeline,
    Use,
)
from memviz.core.topology import NOBODY, Integers, Mask, Topology
from memviz.iteration.evaluation import Evaluation, evaluation_of
from memviz.iteration.loop import iteration
from memviz.simulation import clock
from memviz.simulation.allocation import Memory, allocate
from memviz.simulation.allocators import ALLOCATORS, pool
from memviz.simulation.lifetimes import Lifetimes, find_lifetimes
from memviz.simulation.program import program
from memviz.simulation.schedule import Schedule, build_schedule
from memviz.simulation.segments import Checkpoints
from memviz.structure.stages import operator_stages
from memviz.support.cards import cards_named
from memviz.support.errors import UsageError, require_choice
from memviz.support.files import FilePath
from memviz.support.table import Table
from memviz.support.units import UNLIMITED, format_share, format_size

_LARGER_CARDS = (1.05, 1.15, 1.3, 1.6)
_REASONS = ("needed until {}", "a result of the step", "nothing reads it")


def simulate(
    graph: Graph, plan: Plan | FilePath | None = None, *, allocator: str | None = None
) -> "Profile":
    """Predict one step's memory. Without a plan, of the model as it is; `Plan()` keeps everything.

    Sizes and a Setup that were chosen for the plan hold here too, unless the graph has its own.

    `allocator` replaces the framework's own rule: `pool`, `last-use`, `in-place` (no sharing),
    `never-free` (only views share) or `none`.
    """
    if not isinstance(graph, Graph):
        raise UsageError(f"Expected a Graph from `trace`, not a {type(graph).__name__}.")
    plan = graph.plan if plan is None else as_plan(plan)
    return Profile(
        graph.as_planned(plan), plan, allocator or plan.setting.allocator or graph.allocator
    )


class Profile:
    """The predicted memory of a graph under a plan. Detail is worked out only when asked for."""

    peak_bytes: int
    """The most that the step holds on top of what stays resident."""
    live_bytes: int
    """The most that is in use at one moment."""
    steps: int
    given: Graph
    """`graph`, without what the checkpoints of a plan of whole modules add to it."""

    def __init__(self, graph: Graph, plan: Plan, allocator: str, *, staged: bool = True) -> None:
        """Unless it is `staged`, its timelines name no stages, which saves most of their time."""
        require_choice("allocator", allocator, ALLOCATORS)
        recomputed, self.given = graph.mask(plan), graph
        checkpoints = Checkpoints.of(graph, plan) if plan.segments else None
        graph = checkpoints.graph if checkpoints else graph
        self._staged = staged
        self.graph, self.plan, self.allocator = graph, plan, allocator
        self._rules, self._program = ALLOCATORS[allocator], program(graph)
        self._schedule, self._memory = Schedule.empty(self._program), Memory.empty(graph)
        if checkpoints:
            self._schedule, self.steps = checkpoints.scheduled(self._schedule)
        else:
            self._schedule.recomputed[:-1] = recomputed
            self.steps = build_schedule(self._program.wiring, self._schedule)
        self.peak_bytes, self.live_bytes, self._block_count = allocate(
            self._program, self._schedule, self.steps, self._rules, self._memory, UNLIMITED
        )

    def __repr__(self) -> str:
        subject = ", ".join([self.graph.name, *self.graph.sizes_in_words, self.label])
        return (
            f"<Profile of {subject}: peak {format_size(self.peak_bytes)}, "
            f"live {format_size(self.live_bytes)}, total {format_size(self.total_bytes)}, "
            f"recompute {self.recompute:.0%}, {time_in_words(self)}>\n{self.graph.assumed}"
        )

    @property
    def origin(self) -> Origin:
        what_if = self.graph.what_if and bool(self.plan.recomputed)
        unconfirmed, assumed = " and ".join(self.graph.setup.unconfirmed), self.graph.assumed
        return Origin(False, self.graph.device, what_if, unconfirmed, assumed=assumed)

    @property
    def label(self) -> str:
        """What kind of figures these are, for wherever they are shown."""
        return self.origin.label

    @property
    def total_bytes(self) -> int:
        """The peak plus inputs, weights, their gradients and the optimizer's state."""
        return self.peak_bytes + self.graph.resident_bytes

    @cached_property
    def budget_bytes(self) -> int:
        """The least budget that it meets: the peak, with the output if the loop keeps that."""
        held = self.given.as_budgeted
        return (self if held is self.given else Profile(held, self.plan, self.allocator)).peak_bytes

    @cached_property
    def recompute(self) -> float:
        """FLOPs run again, by the plan or the model's checkpoints, as a share of a forward pass."""
        again = math.fsum(self.graph.flops[self.rerun]) + math.fsum(self.graph.repeated_flops)
        return again / max(self.graph.forward_flops, 1.0)

    @cached_property
    def seconds(self) -> float:
        """An estimate of one iteration's time on the device of `graph.rates`."""
        if self.plan.segments:
            return clock.checkpointed_seconds(self.given, self.plan, self.operators, self.is_rerun)
        return clock.applied_seconds(self.given, self.operators, self.is_rerun)

    @property
    def slowdown(self) -> float:
        """The estimated extra time, as a share of an iteration without the plan."""
        return self.seconds / plain - 1 if (plain := clock.plain_seconds(self.given)) else 0.0

    @property
    def rerun(self) -> Mask:
        """For each forward operator, whether it really runs again."""
        return self._schedule.twinned

    @property
    def engine_bytes(self) -> int:
        """The pool as MXNet reports it."""
        return pool.engine_bytes(self.graph, self.timeline)

    @property
    def unallocated_bytes(self) -> int:
        """Of `peak_bytes`, what MXNet counts but never allocates."""
        blocks, reads = self._memory.blocks, self._schedule.readers
        return pool.unallocated_bytes(self.graph.topology, self.timeline, blocks, reads)

    @property
    def operators(self) -> Integers:
        """The operator that each step runs."""
        return self._schedule.nodes[: self.steps].astype(np.int64) % len(self.graph.operators)

    @property
    def is_rerun(self) -> Mask:
        """Whether each step runs a forward operator again."""
        return self._schedule.nodes[: self.steps] >= len(self.graph.operators)

    @cached_property
    def lifetimes(self) -> Lifetimes:
        return find_lifetimes(self._program, self._schedule, self.steps, self._rules, self._memory)

    @cached_property
    def timeline(self) -> Timeline:
        """Forward and backward, above what stays resident.

        The code of a step's name is its operator's position, and that of a buffer's its tensor's.
        """
        graph, lives, operators = self.graph, self.lifetimes, self.operators
        operator_names, tensor_names = _names(graph.topology)
        unstaged = Coded([""], np.zeros(len(graph.operators), dtype=np.int64))
        stages = operator_stages(graph) if self._staged else unstaged
        is_backward = np.arange(self.steps) >= graph.topology.forward_count
        is_read = lives.last_readers != NOBODY
        steps = Steps(
            names=Coded(operator_names, operators),
            phases=Coded((FORWARD, BACKWARD), is_backward.astype(np.int64)),
            stages=Coded(stages.values, stages.codes[operators]),
            again=self.is_rerun.astype(np.int64),
        )
        buffers = Buffers(
            names=Coded(tensor_names, lives.tensors),
            types=Coded(
                [(kind.shape, kind.dtype) for kind in graph.types],
                graph.topology.tensor_types[lives.tensors],
            ),
            nbytes=lives.nbytes,
            starts=lives.starts,
            ends=lives.ends,
            roles=lives.uses,
            reasons=Coded(_REASONS, np.select([lives.is_result, is_read], [1, 0], 2)),
            last_readers=lives.last_readers,
            overwritten=lives.overwritten,
            blocks=lives.blocks,
            offsets=np.zeros_like(lives.blocks),
        )
        blocks = Blocks.lasting(self._memory.capacity[: self._block_count], self.steps)
        return Timeline(graph.name, self.origin, steps, buffers, blocks, self.peak_bytes)

    @cached_property
    def iteration(self) -> Timeline:
        """A steady iteration with everything in it: weights, inputs, both passes and the update.

        A card that runs short takes back its cache. If even that is too little, it has no limit.
        """
        timeline = self.iteration_within(None)
        assert timeline is not None
        rooms = [
            each.usable_bytes - each.context_bytes for each in cards_named(self.graph.setup.gpu)
        ]
        rooms = rooms * (len(rooms) == 1)
        if self.graph.setup.eval_samples and timeline.reserved_bytes > max(rooms, default=math.inf):
            # Without a limit it would cache every size that the gathered outputs have had.
            rooms += [int(each * timeline.allocated_bytes) for each in _LARGER_CARDS]
        short = (
            each for each in rooms if timeline.allocated_bytes <= each < timeline.reserved_bytes
        )
        return next(filter(None, map(self.iteration_within, short)), timeline)

    def iteration_within(self, room: int | None) -> Timeline | None:
        """The same on a device that can give so many bytes, or None if it runs out."""
        return iteration(
            self.graph, self.timeline, self.lifetimes.is_result, _evaluation(self.given), room
        )

    def figures(self) -> dict[str, Any]:
        names = ("peak_bytes", "live_bytes", "total_bytes", "recompute", "slowdown")
        return {name: getattr(self, name) for name in names}

    def tensors(self) -> Table:
        """One row for each tensor with memory of its own. It lives over the steps [start, end)."""
        return self.timeline.tensors()

    def at_peak(self) -> Table:
        """What is alive when most is, largest first. The bytes sum to `live_bytes`."""
        return self.timeline.at_peak()

    def checkpoints(self) -> Table:
        """The kept tensors from which recomputation starts, by the framework's names."""
        graph, tensors = self.graph, self.graph.topology.checkpoints(self.rerun)
        return Table(
            {
                "tensor": [graph.tensors[tensor].name for tensor in tensors],
                "stage": operator_stages(graph).take(np.take(graph.topology.producers, tensors)),
                "shape": [graph.type_of(tensor).shape for tensor in tensors],
                "bytes": graph.nbytes[tensors],
            }
        )

    def breakdown(self) -> Table:
        """The parts of `total_bytes`. Feature maps include their own gradients."""
        lives, alive = self.lifetimes, self.timeline.peak_rows
        is_finished = lives.is_result[alive] & (lives.uses[alive] == Use.GRADIENT)
        of_weights = int(lives.nbytes[alive][is_finished].sum())
        parts = self.graph.resident | {
            "gradients": self.graph.resident["gradients"] + of_weights,
            "feature maps": self.live_bytes - of_weights,
            "allocator waste": self.peak_bytes - self.live_bytes,
        }
        table = Table({"bytes": parts}).rename_axis("part")
        return Table(table.assign(share=table["bytes"] / self.total_bytes))


def time_in_words(profile: Profile) -> str:
    return f"an estimated +{format_share(profile.slowdown)} time"


def budget_in_words(profile: Profile) -> str:
    kept = " with the output (see keep_output)" * profile.graph.setup.keep_output
    return f"{format_size(profile.budget_bytes)} ({profile.budget_bytes:,} bytes){kept}"


@remembered
def _evaluation(graph: Graph) -> Evaluation:
    if not (graph.evaluation and graph.setup.eval_batch):
        return Evaluation()
    if graph.sharding == FSDP:
        raise UsageError("An evaluation under FSDP is not modelled. `memviz run` rehearses one.")
    own = graph.evaluation.at(batch=graph.setup.eval_batch, length=graph.length)
    return evaluation_of(
        own, Profile(own, Plan(), own.allocator, staged=False).timeline, graph.setup
    )


@remembered
def _names(topology: Topology) -> tuple[list[str], list[str]]:
    return [each.name for each in topology.operators], [each.name for each in topology.tensors]
