"""From what was seen of a network's steps to its Graph."""

import sys
import warnings
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from msgspec import structs

from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.core.setup import LIGHTNING, Held
from memviz.core.sharding import DDP
from memviz.core.timeline import BACKWARD, FORWARD, OPTIMIZER, Timeline, Use
from memviz.core.workload import Workload
from memviz.frameworks import dispatch
from memviz.frameworks.script import dependence
from memviz.frameworks.script.reports import without_real
from memviz.frameworks.snapshot import OUT_OF_MEMORY
from memviz.frameworks.torch import private
from memviz.frameworks.torch.model.inputs import Arguments
from memviz.frameworks.torch.model.scope import inner_plans_off
from memviz.frameworks.torch.model.wrappers import module_and_method, unwrapped
from memviz.frameworks.torch.script.networks import Network, Pass
from memviz.simulation.profile import simulate
from memviz.support.errors import ModelError, NeedsTraceError
from memviz.support.units import format_size

_OLD_RESULTS = "the last iteration's results"
_OLD_GRADIENTS = "the last iteration's gradients"
_NOTABLE_SHARE, _TOLERANCE = 0.002, 0.03


def traced(
    network: Network,
    optimizers: list[Any],
    device: str,
    gpu: str | None,
    changes: Mapping[str, Any],
) -> Graph:
    seen = network.largest or network.open
    assert seen is not None
    module, method = module_and_method(seen.model)
    if any(type(each).__name__ == "FullyShardedDataParallel" for each in module.modules()):
        raise ModelError('FSDP 1 hides its weights. Trace the model itself, with sharding="fsdp".')
    inner = unwrapped(module)
    options = {
        "name": network.name,
        "device": device,
        "gpu": gpu,
        "autocast": seen.autocast or "none",
        "accumulate": network.accumulates,
        "keep_output": seen.keep_output,
        "loop": seen.loop,
        "optimizer": _maker(optimizers, inner) if optimizers else "sgd",
    }
    if isinstance(module, torch.nn.parallel.DistributedDataParallel):
        options |= {"sharding": DDP, "cards": module.process_group.size()}
        method = "training_step" * hasattr(inner, "_trainer")  # Lightning sends DDP's call there
    model = getattr(inner, method) if method else inner
    args, kwargs = seen.inputs
    # The first sets the batch, and a trainer may pass a count or a switch first.
    keywords = sorted(kwargs.items(), key=lambda each: not getattr(each[1], "ndim", 0))
    workload = Workload(model, Arguments(tuple(args), dict(keywords)), **options | dict(changes))
    with _as_in(seen, inner):
        workload = dispatch.varied(workload)
        try:
            [graph] = dispatch.trace_all(
                [workload.changed(loss=seen.tape if seen.has_loss else None)]
            )
            lost = "" if seen.has_loss else "was not seen"
        except ModelError as error:
            if not seen.has_loss:
                raise
            [graph], lost = (
                dispatch.trace_all([workload]),
                f"could not be traced ({without_real(error)})",
            )
    made_up = f"The script's loss {lost}, so {network.name}'s own or a sum stands for it."
    eager = f"These figures are of {network.name} run eagerly, as it is under a plan."
    doubts = graph.doubts + (made_up,) * bool(lost) + (eager,) * private.has_compiled()
    sizes = {"batch": graph.batch} | ({"length": graph.length} if graph.length else {})
    is_own_label = bool(seen.has_loss and seen.tape and seen.tape.labels_are_inputs)
    setup = structs.replace(
        graph.setup, slices_inputs=seen.is_sliced, labels_are_inputs=is_own_label
    )
    return replace(graph, chosen=sizes, doubts=doubts, setup=setup)


def with_options(graph: Graph, trace: Callable[..., Graph], changes: Mapping[str, Any]) -> Graph:
    """A new trace of that graph's network, beside which the script holds as much."""
    if "batch" in changes:
        raise NeedsTraceError("Only the script knows its inputs at another batch.")
    try:
        other = trace(changes)
    except Exception as error:  # the script must not fail for our sake
        raise ModelError(without_real(error)) from None
    setup = structs.replace(other.setup, held=graph.setup.held, loop=graph.setup.loop)
    return replace(other, setup=setup)


def _as_in(seen: Pass, module: Any) -> ExitStack:
    with ExitStack() as stack:
        stack.enter_context(private.with_torch_function())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(inner_plans_off())
        for part, is_training in seen.modes:
            stack.enter_context(patch.dict(vars(part), training=is_training))
        stack.enter_context(patch.object(torch.Tensor, "__bool__", _passing_checks))
        if triton := sys.modules.get("triton"):  # such a kernel only fills what is made for it
            stack.enter_context(patch.object(triton.JITFunction, "run", lambda *_, **__: None))
        if hasattr(module, "training_step"):  # Lightning would log the fake values
            silent = dict.fromkeys(("log", "log_dict"), lambda *_, **__: None)
            stack.enter_context(patch.dict(vars(module), silent))
        if (trainer := vars(module).get("_trainer")) is not None:  # its data are not the model's
            stack.enter_context(patch.dict(vars(trainer), __deepcopy__=lambda _: trainer))
        return stack.pop_all()


def _passing_checks(tensor: Any) -> bool:
    """A fake tensor has no truth, but a check on one can be taken to pass, as it did in the run."""
    try:
        return bool(private.TensorBase.__bool__(tensor))
    except private.NeedsAValue:
        if (truth := dependence.truth_that_passes(sys._getframe(1))) is None:
            raise
        return truth


def _maker(optimizers: list[Any], module: Any) -> Callable[[list[Any]], Any]:
    """Their constructors differ too much to be called again."""
    positions = {id(each): at for at, each in enumerate(module.parameters())}

    def twin(optimizer: Any, weights: list[Any]) -> Any:
        made = object.__new__(type(optimizer))
        for name, value in vars(optimizer).items():
            if name not in ("step", "grad_scale", "found_inf"):  # a scheduler's, and a scaler's
                vars(made)[name] = OrderedDict() if name.endswith("_hooks") else value
        made.state, made.param_groups = defaultdict(dict), []
        if len(weights) != len(positions):  # it has been given adapters
            learning = [each for each in weights if each.requires_grad]
            made.param_groups = [optimizer.param_groups[0] | {"params": learning}]
            return made
        for group in optimizer.param_groups:
            own = [weights[positions[id(e)]] for e in group["params"] if id(e) in positions]
            made.param_groups += [group | {"params": own}] * bool(own)
        return made

    return lambda weights: [twin(each, weights) for each in optimizers]


def within(graph: Graph, timeline: Timeline, last_step: int, plan: Plan | None) -> Graph:
    """With what the script holds beside the step, as of its last pass before `last_step`."""
    steps = timeline.steps
    phases = np.array(steps.phases.values)[steps.phases.codes]
    own = [name.startswith((f"{graph.name}.", f"{graph.name}:")) for name in steps.names.values]
    forward = np.flatnonzero(np.array(own)[steps.names.codes] & (phases == FORWARD))
    forward = forward[forward < (last_step or len(steps))]
    if not len(forward):
        return graph
    backwards = np.cumsum(phases == BACKWARD)
    start = forward[backwards[forward] == backwards[forward[-1]]][0]
    found = [e for e in _held(graph, timeline, start, phases) if e.nbytes > _least(timeline)]
    held = tuple(each for each in found if each.name != _OLD_GRADIENTS)
    loop = LIGHTNING if len(held) < len(found) else graph.setup.loop  # it clears them late
    setup = structs.replace(graph.setup, held=held, loop=loop)
    graph = replace(graph, setup=setup)
    if plan or not last_step or timeline.origin.device != graph.device:
        return graph  # the run is no measure of this prediction
    failed = np.array([name.startswith(OUT_OF_MEMORY) for name in steps.names.values])
    first = np.flatnonzero(failed[steps.names.codes[:start]]).max(initial=-1) + 1
    trains = np.isin(phases, (FORWARD, BACKWARD, OPTIMIZER))
    taken = int(timeline.curve[first:][trains[first:]].max())
    predicted = simulate(graph).iteration.allocated_bytes
    if abs(predicted / taken - 1) <= _TOLERANCE:
        return graph
    doubt = (
        f"The step of {graph.name} is predicted to take {format_size(predicted)}, where the "
        f"script's training took {format_size(taken)}. Confirm what it says with another run."
    )
    return replace(graph, doubts=(*graph.doubts, doubt))


def _least(timeline: Timeline) -> float:
    return _NOTABLE_SHARE * timeline.allocated_bytes


def _held(graph: Graph, timeline: Timeline, start: int, phases: Any) -> Iterator[Held]:
    """What is there as the pass starts, less what the graph has of each kind."""
    buffers, own = timeline.buffers, simulate(graph).iteration.buffers

    def resident(*uses: Use) -> int:
        return int(own.nbytes[np.isin(own.roles, uses) & (own.starts == 0)].sum())

    backward = np.flatnonzero(phases == BACKWARD)
    last_backward = backward[backward < start].max(initial=0) or start
    next_backward = backward[backward > start].min(initial=len(phases))
    roles, is_there = buffers.roles, (buffers.starts < start) & (start < buffers.ends)
    is_brief = buffers.ends <= next_backward
    is_gradient = roles == Use.WEIGHT_GRADIENT
    is_state = roles == Use.OPTIMIZER_STATE
    is_fixed = is_gradient | is_state | np.isin(roles, (Use.WEIGHT, Use.WORKSPACE))
    grows = ~is_fixed & (is_brief | (buffers.starts > last_backward) | (roles == Use.INPUT))
    lasts = ~(grows | is_state | is_brief | (roles == Use.WORKSPACE))

    def total(rows: Any) -> int:
        return int(buffers.nbytes[rows & is_there].sum())

    tokens = graph.batch * (graph.length or 1)
    others = total(lasts) - resident(Use.WEIGHT, Use.WEIGHT_GRADIENT)
    others += max(total(is_state) - resident(Use.OPTIMIZER_STATE), 0)
    yield Held("the script's other tensors", others)
    yield Held("the rest of the batch", total(grows & ~is_brief) - resident(Use.INPUT), tokens)
    # One by one, since their sum would not fit back into the pieces that they hold.
    is_result, is_large = grows & is_brief & is_there, buffers.nbytes > _least(timeline)
    last_made = buffers.starts[is_large & (buffers.starts < next_backward)].max(initial=0)
    for row in np.flatnonzero(is_result & is_large):
        is_early = bool(buffers.ends[row] <= last_made)
        yield Held(_OLD_RESULTS, int(buffers.nbytes[row]), tokens, True, is_early)
    yield Held(_OLD_RESULTS, total(is_result & ~is_large), tokens, True)
    if not graph.setup.accumulate:
        yield Held(_OLD_GRADIENTS, total(is_gradient & is_brief), 0, True)
