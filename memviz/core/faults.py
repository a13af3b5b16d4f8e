"""The first inconsistency in a graph. Compiled loops trust its indices, so files are checked."""

import math

from memviz.core.allocator_conf import tuning_of
from memviz.core.optimizers import OPTIMIZER_STATES
from memviz.core.setup import LOOPS, TORCH, Setup
from memviz.core.sharding import ENGINES, MOST_CARDS, NONE, policy_is_sound
from memviz.core.step import Step
from memviz.core.topology import NOBODY, Role, Topology
from memviz.support.units import ITEM_BYTES, MOST_AXES, MOST_BYTES

MOST_OPERATORS = 1_000_000


def topology_fault(topology: Topology) -> str | None:
    if not 0 < topology.forward_count <= len(topology.operators) <= MOST_OPERATORS:
        return f"it must have 1 to {MOST_OPERATORS:,} operators, forward ones among them"
    given = {Role.INPUT, Role.PARAMETER, Role.STATISTIC}
    written = {at for at, tensor in enumerate(topology.tensors) if tensor.role in given}
    for position, operator in enumerate(topology.operators):
        if fault := _operator_fault(topology, position, written):
            return f"operator {operator.name!r} {fault}"
    written.update(topology.by_role[Role.PARAMETER_GRADIENT].tolist())
    if len(written) < len(topology.tensors):
        return "a tensor has no operator that writes it"
    if not topology.results or not written.issuperset(
        topology.results + topology.trained + topology.gradients + (topology.outputs or ())
    ):
        return "its results are missing"
    if len(topology.gradients) not in (0, len(topology.trained)):
        return "its gradients are not those of its weights"
    for call in topology.calls:
        is_inside = 0 <= call.start <= call.stop <= topology.forward_count
        has_inputs = written.issuperset(call.inputs + call.copied_inputs)
        if not (is_inside and has_inputs and 0 <= call.state_bytes <= MOST_BYTES):
            return f"the call of {call.path!r} makes no sense"
    return None


def _operator_fault(topology: Topology, position: int, written: set[int]) -> str | None:
    operator = topology.operators[position]
    if not written.issuperset(operator.inputs + operator.holds + operator.unpacks):
        return "reads a tensor that nothing before it writes"
    if not operator.outputs:
        return "writes nothing"
    for tensor in operator.writes:
        if tensor in written or not 0 <= tensor < len(topology.tensors):
            return "writes a tensor that is not its own"
        written.add(tensor)
    if not all(0 <= earlier < position for earlier in operator.after):
        return "waits for an operator that does not come before it"
    if not all(0 <= at < topology.forward_count for group in operator.companions for at in group):
        return "has a companion that is no forward operator"
    owners = topology.forward_count if position >= topology.forward_count else 0
    if not NOBODY <= operator.gradient_of < owners:
        return "is the gradient of no forward operator"
    for rank, (nbytes, output, end) in enumerate(operator.requests):
        is_sound = 0 < nbytes <= MOST_BYTES and rank < end <= len(operator.requests)
        if not (is_sound and NOBODY <= output < len(operator.outputs)):
            return "asks for memory in a way that makes no sense"
    inputs, outputs = range(len(operator.inputs)), range(len(operator.outputs))
    for reuse in operator.reuses:
        if reuse.input not in inputs or reuse.input in operator.unread:
            return "reuses an input that it does not read"
        if reuse.output not in outputs:
            return "reuses an input for an output that it does not have"
    return None


def step_fault(step: Step) -> str | None:
    return topology_fault(step.topology) or _sizes_fault(step) or step.size_fault()


def _sizes_fault(step: Step) -> str | None:
    if not all(0 <= tensor.type < len(step.types) for tensor in step.tensors):
        return "a tensor has no type"
    for kind in step.types:
        if kind.dtype not in ITEM_BYTES or not len(kind.shape) == len(kind.per_sample) <= MOST_AXES:
            return "a tensor's type makes no sense"
        if len(kind.laws) not in (0, len(kind.phases or kind.shape)):
            return "a tensor's type makes no sense"
        if any(not 0 <= length <= MOST_BYTES for point in kind.curve for length in point):
            return "a tensor grows in a way that makes no sense"
    laws = {law for kind in step.types for law in kind.laws}
    laws.update(operator.flop_law for operator in step.operators)
    if not all(term.is_sound for law in laws for term in law):
        return "something grows in a way that makes no sense"
    lengths = step.lengths
    if (step.length is not None or lengths) and not (
        lengths and 0 < lengths.least <= (step.length or 0) <= lengths.most <= MOST_BYTES
    ):
        return "its length makes no sense"
    if not 0 < step.batch <= MOST_BYTES:
        return "its batch makes no sense"
    if not step.own_plan <= step.topology.key_set:
        return "its plan names an operator that it does not have"
    starts = list(step.stage_starts.values())
    if len(set(starts) & set(range(step.topology.forward_count))) < len(starts):
        return "a stage has no layer of its own"
    if any(abs(term) > 1 << 100 for operator in step.operators for term in operator.flops):
        return "an operator's FLOPs make no sense"
    if step.timing and not (
        len(step.timing.forward) == step.topology.forward_count
        and 0 < step.timing.step < math.inf
        and all(0 <= seconds < math.inf for seconds in step.timing.forward)
    ):
        return "its timings make no sense"
    return None


def setup_fault(step: Step, setup: Setup) -> str | None:
    if (updates := setup.traced_updates) is None:
        is_sound = setup.optimizer in OPTIMIZER_STATES
    else:
        is_sound = (
            0 < updates.first_steps < len(updates.steps)
            and sum(abs(each.nbytes) for each in updates.allocations) <= MOST_BYTES
            and all(
                each.nbytes > 0 and 0 <= each.start < min(each.end, len(updates.steps))
                for each in updates.allocations
            )
        )
    if not is_sound:
        return "its optimizer makes no sense"
    if setup.loop not in LOOPS:
        return "its loop makes no sense"
    is_spread = setup.sharding in ENGINES and 0 < setup.cards <= MOST_CARDS
    has_gradients = len(step.topology.gradients) == len(step.topology.trained)
    if not is_spread or (
        setup.sharding != NONE and not (step.framework == TORCH and has_gradients)
    ):
        return "its sharding makes no sense"
    if setup.policy and not policy_is_sound(setup.policy):
        return "its mixed precision makes no sense"
    try:
        tuning_of(setup.allocator_conf)
    except ValueError:
        return "its allocator's settings make no sense"
    return None
