"""`simulate`, and the Profile that every table, plot and slider reads."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from memviz.core.errors import UsageError, require_choice
from memviz.core.files import FilePath
from memviz.core.graph import Graph
from memviz.core.plan import Plan, as_plan
from memviz.core.stages import stage_names
from memviz.core.table import Table
from memviz.core.topology import NOBODY, Integers, Mask
from memviz.core.units import format_size
from memviz.simulation.allocator import ALLOCATORS, UNLIMITED, Pool, allocate
from memviz.simulation.lifetimes import Lifetimes, Use, find_lifetimes
from memviz.simulation.program import program
from memviz.simulation.schedule import Schedule, build_schedule
from memviz.simulation.segments import Checkpoints

WHAT_IF = "predicted (what-if)"
"""The label of figures under a plan that cannot be applied."""


def simulate(
    graph: Graph, plan: Plan | FilePath | None = None, *, allocator: str | None = None
) -> "Profile":
    """Predict one step's memory. Without a plan, of the model as it is; `Plan()` keeps everything.

    `allocator` replaces the framework's own rule: `pool`, `last-use`, `in-place` (no sharing),
    `never-free` (only views share) or `none`.
    """
    if not isinstance(graph, Graph):
        raise UsageError(f"Expected a Graph from `trace`, not a {type(graph).__name__}.")
    return Profile(
        graph, graph.plan if plan is None else as_plan(plan), allocator or graph.allocator
    )


class Profile:
    """The predicted memory of a graph under a plan. Detail is worked out only when asked for."""

    peak_bytes: int
    """The most that the step holds on top of what stays resident."""
    live_bytes: int
    """The most that is in use at one moment."""
    steps: int

    def __init__(self, graph: Graph, plan: Plan, allocator: str) -> None:
        require_choice("allocator", allocator, ALLOCATORS)
        recomputed = graph.mask(plan)
        checkpoints = Checkpoints(graph, plan.segments) if plan.segments else None
        graph = checkpoints.graph if checkpoints else graph
        self.graph, self.plan, self.allocator = graph, plan, allocator
        self._rules, self._program = ALLOCATORS[allocator], program(graph)
        self._schedule, self._pool = Schedule.empty(self._program), Pool.empty(self._program)
        if checkpoints:
            self._schedule, self.steps = checkpoints.scheduled(self._schedule)
        else:
            self._schedule.recomputed[:-1] = recomputed
            self.steps = build_schedule(self._program.wiring, self._schedule)
        self.peak_bytes, self.live_bytes, last_block = allocate(
            self._program, self._schedule, self.steps, self._rules, self._pool, UNLIMITED
        )
        self._blocks = slice(len(self._program.sizes.class_elements), last_block)

    def __repr__(self) -> str:
        return (
            f"<Profile of {self.graph.name}, {self.label}: peak {format_size(self.peak_bytes)}, "
            f"live {format_size(self.live_bytes)}, total {format_size(self.total_bytes)}, "
            f"recompute {self.recompute:.0%}>"
        )

    @property
    def label(self) -> str:
        """What kind of figures these are, for wherever they are shown."""
        if self.graph.what_if and self.plan.recomputed:
            return WHAT_IF
        return {"cpu": "predicted (CPU)", "cuda": "predicted (CUDA)"}.get(
            self.graph.device, "predicted"
        )

    @property
    def heading(self) -> str:
        """The label, to begin a line with."""
        return self.label[0].upper() + self.label[1:]

    @property
    def total_bytes(self) -> int:
        """The peak plus inputs, weights, their gradients and the optimizer's state."""
        return self.peak_bytes + self.graph.resident_bytes

    @cached_property
    def recompute(self) -> float:
        """Forward FLOPs run again, as a share of one forward pass."""
        return math.fsum(self.graph.flops[self.rerun]) / max(self.graph.forward_flops, 1.0)

    @property
    def slowdown(self) -> float | None:
        """The predicted extra time as a share of a plain step, if the graph is calibrated."""
        if (timing := self.graph.timing) is None:
            return None
        return math.fsum(np.array(timing.forward)[self.rerun]) / timing.step

    @property
    def rerun(self) -> Mask:
        """For each forward operator, whether it really runs again."""
        return self._schedule.twinned

    @property
    def engine_bytes(self) -> int:
        """The pool as MXNet reports it: at four bytes an element, whatever the dtype."""
        classes = self._pool.block_class[self._blocks]
        return 4 * int(self._program.sizes.class_elements[classes].sum())

    @property
    def unallocated_bytes(self) -> int:
        """Of `peak_bytes`, what the engine counts but never allocates: see `Operator.folds`."""
        topology, blocks, lives = self.graph.topology, self._pool.blocks, self.lifetimes
        folded = [
            operator.inputs[1]
            for operator in topology.operators
            if operator.folds
            and all(topology.transient[tensor] for tensor in (*operator.inputs, *operator.outputs))
            and blocks[operator.inputs[0]] == blocks[operator.outputs[0]]
            and topology.producers[operator.inputs[0]] < topology.producers[operator.inputs[1]]
            and self._schedule.readers[operator.inputs[1]] == 1
        ]
        if not folded:
            return 0
        real, written = np.zeros_like(self.block_bytes), ~np.isin(lives.tensors, folded)
        np.maximum.at(real, lives.blocks[written], lives.nbytes[written])
        return int((self.block_bytes - real).sum())

    @property
    def block_bytes(self) -> Integers:
        """The size of each block that the allocator hands out."""
        return self._pool.capacity[self._blocks]

    @property
    def curve(self) -> Integers:
        """The live bytes at each step."""
        return self._pool.live[: self.steps]

    @property
    def peak_step(self) -> int:
        return int(self.curve.argmax())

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
        return find_lifetimes(self._program, self._schedule, self.steps, self._rules, self._pool)

    @property
    def peak_entries(self) -> Integers:
        """Those of `lifetimes` that are alive when most is, largest first."""
        lives = self.lifetimes
        alive = np.flatnonzero((lives.starts <= self.peak_step) & (self.peak_step < lives.ends))
        return alive.take(np.argsort(-lives.nbytes[alive], kind="stable"))

    def figures(self) -> dict[str, Any]:
        """The four figures by name, and `slowdown` if the graph is calibrated."""
        names = ["peak_bytes", "live_bytes", "total_bytes", "recompute"]
        return {
            name: getattr(self, name) for name in names + ["slowdown"] * bool(self.graph.timing)
        }

    def step_name(self, step: int) -> str:
        node, operators = int(self._schedule.nodes[step]), self.graph.operators
        return operators[node % len(operators)].name + (
            " (again)" if node >= len(operators) else ""
        )

    def tensors(self) -> Table:
        """One row for each tensor with memory of its own. It lives over the steps [start, end)."""
        return self._rows(np.arange(len(self.lifetimes.tensors)))

    def at_peak(self) -> Table:
        """What is alive when most is, largest first. The bytes sum to `live_bytes`."""
        return self._rows(self.peak_entries)

    def checkpoints(self) -> Table:
        """The kept tensors from which recomputation starts, by the framework's names."""
        graph, stages = self.graph, stage_names(self.graph)
        tensors = graph.topology.checkpoints(self.rerun).tolist()
        return Table(
            {
                "tensor": [graph.tensors[tensor].name for tensor in tensors],
                "stage": [stages[graph.topology.producers[tensor]] for tensor in tensors],
                "shape": [graph.type_of(tensor).shape for tensor in tensors],
                "bytes": graph.nbytes[tensors],
            }
        )

    def breakdown(self) -> Table:
        """The parts of `total_bytes`. Feature maps include their gradients."""
        parts = self.graph.resident | {
            "feature maps": self.live_bytes,
            "allocator waste": self.peak_bytes - self.live_bytes,
        }
        table = Table({"bytes": parts}).rename_axis("part")
        return Table(table.assign(share=table["bytes"] / self.total_bytes))

    def _rows(self, entries: Integers) -> Table:
        graph, lives = self.graph, Lifetimes(*(column[entries] for column in self.lifetimes))
        stages, all_tensors = stage_names(graph), self.lifetimes.tensors
        return Table(
            {
                "tensor": [graph.tensors[tensor].name for tensor in lives.tensors],
                "stage": [stages[operator] for operator in self.operators[lives.starts]],
                "role": [Use(use).label for use in lives.uses],
                "shape": [graph.type_of(tensor).shape for tensor in lives.tensors],
                "dtype": [graph.type_of(tensor).dtype for tensor in lives.tensors],
                "bytes": lives.nbytes,
                "start": lives.starts,
                "end": lives.ends,
                "needed_by": ["" if s == NOBODY else self.step_name(s) for s in lives.last_readers],
                "block": lives.blocks,
                "overwrites": [
                    "" if entry == NOBODY else graph.tensors[all_tensors[entry]].name
                    for entry in lives.overwritten
                ],
            }
        )
