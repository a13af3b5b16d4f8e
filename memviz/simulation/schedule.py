"""When each operator and twin runs under a plan, and how often each tensor is read.

A twin reads the twins of its inputs where they have one. Under mirroring, only the backward pass of
a recomputed operator reads twins. Under replay, the whole backward pass does.
"""

from typing import NamedTuple

import numpy as np

from memviz.core.topology import Mask
from memviz.simulation.program import ALWAYS, Indices, Program, Sizes, Wiring
from memviz.support.compiled import compiled, inlined


class Schedule(NamedTuple):
    """Working space that `build_schedule` fills, and may fill again for another plan."""

    recomputed: Mask
    """The plan. One more entry, always false, stands for "no forward operator"."""
    nodes: Indices
    """What runs at each step."""
    input_starts: Indices
    inputs: Indices
    """The slots that each step reads."""
    readers: Indices
    """For each slot, how many reads it has."""
    twinned: Mask
    """The recomputed operators whose twins are called for."""
    path: Indices
    next_parent: Indices
    """These two are the stack of `_append_twins`."""

    @classmethod
    def empty(cls, program: Program) -> "Schedule":
        wiring = program.wiring
        forward_count = wiring.forward_count
        most_steps = len(wiring.owners) + forward_count
        return cls(
            recomputed=np.zeros(forward_count + 1, np.bool_),
            nodes=np.empty(most_steps, np.uint32),
            input_starts=np.zeros(most_steps + 1, np.uint32),
            inputs=np.empty(len(wiring.reads), np.uint32),
            readers=np.empty(2 * wiring.tensor_count, np.uint32),
            twinned=np.empty(forward_count, np.bool_),
            path=np.empty(forward_count, np.uint32),
            next_parent=np.empty(forward_count, np.uint32),
        )


@compiled
def build_schedule(wiring: Wiring, schedule: Schedule) -> int:
    """Order the step under `schedule.recomputed`, and return how many steps it has."""
    for slot in range(len(schedule.readers)):
        schedule.readers[slot] = 0
    for operator in range(wiring.forward_count):
        schedule.twinned[operator] = False
    for tensor in wiring.results:
        schedule.readers[tensor] += 1

    steps = 0
    for event in range(len(wiring.event_operators)):
        operator, condition = wiring.event_operators[event], wiring.event_conditions[event]
        if condition == ALWAYS:
            reads_twins = _reads_twins(wiring, schedule, operator)
            steps = _append(wiring, schedule, steps, operator, reads_twins)
        elif schedule.recomputed[condition] and _lacks_twin(schedule, operator):
            steps = _append_twins(wiring, schedule, steps, operator)
    return steps


@inlined
def slot_of(wiring: Wiring, schedule: Schedule, tensor: int, reads_twins: bool) -> np.uint32:
    from_twin = reads_twins & schedule.recomputed[wiring.producers[tensor]]
    return np.uint32(tensor + from_twin * wiring.tensor_count)


@inlined
def is_made(sizes: Sizes, schedule: Schedule, tensor: int, offset: np.uint32) -> bool:
    return not sizes.is_copy[tensor] or bool(schedule.readers[tensor + offset] > 0)


@inlined
def decode(wiring: Wiring, schedule: Schedule, node: int) -> tuple[np.uint32, np.uint32, bool]:
    """A node's operator, what to add to its outputs to get slots, and whether it reads twins."""
    is_twin = node >= len(wiring.owners)
    operator = np.uint32(node - is_twin * len(wiring.owners))
    reads_twins = is_twin | _reads_twins(wiring, schedule, operator)
    return operator, np.uint32(is_twin * wiring.tensor_count), reads_twins


@inlined
def _reads_twins(wiring: Wiring, schedule: Schedule, operator: int | np.uint32) -> bool:
    return bool(schedule.recomputed[wiring.owners[operator]] | (operator >= wiring.first_replaying))


@inlined
def _lacks_twin(schedule: Schedule, operator: int) -> bool:
    return bool(schedule.recomputed[operator] and not schedule.twinned[operator])


@inlined
def _append(wiring: Wiring, schedule: Schedule, step: int, node: int, reads_twins: bool) -> int:
    at, own = np.uint32(step), np.uint32(node)
    schedule.nodes[at] = node
    filled = schedule.input_starts[at]
    for read in range(wiring.read_starts[own], wiring.read_starts[own + 1]):
        slot = slot_of(wiring, schedule, wiring.reads[read], reads_twins)
        schedule.readers[slot] += 1
        schedule.inputs[filled] = slot
        filled = np.uint32(filled + 1)
    schedule.input_starts[at + 1] = filled
    return step + 1


@inlined
def _append_twins(wiring: Wiring, schedule: Schedule, steps: int, wanted: int) -> int:
    """Run the twin of `wanted`, after those of its recomputed ancestors, depth first."""
    depth = _descend(wiring, schedule, 0, wanted)
    while depth > 0:
        operator = schedule.path[np.uint32(depth - 1)]
        cursor = schedule.next_parent[operator]
        if cursor == wiring.parent_starts[operator + 1]:
            depth -= 1
            steps = _append(wiring, schedule, steps, len(wiring.owners) + operator, True)
        else:
            schedule.next_parent[operator] = cursor + 1
            if _lacks_twin(schedule, wiring.parents[cursor]):
                depth = _descend(wiring, schedule, depth, wiring.parents[cursor])
    return steps


@inlined
def _descend(wiring: Wiring, schedule: Schedule, depth: int, operator: int) -> int:
    schedule.twinned[operator] = True
    schedule.next_parent[operator] = wiring.parent_starts[operator]
    schedule.path[np.uint32(depth)] = operator
    return depth + 1
