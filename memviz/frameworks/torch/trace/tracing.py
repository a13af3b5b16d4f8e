"""From a workload to its Graph, by running the step on fake tensors."""

import re
import traceback
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from msgspec import structs

from memviz.core.graph import Graph
from memviz.core.growth import Point
from memviz.core.optimizers import Optimizer
from memviz.core.setup import Setup
from memviz.core.sharding import FSDP
from memviz.core.topology import Role
from memviz.core.versions import CHECKED, release_of, unchecked
from memviz.core.workload import Workload
from memviz.frameworks.sketch import Sketch
from memviz.frameworks.torch import private, quantized
from memviz.frameworks.torch.apply.departures import PassRecord
from memviz.frameworks.torch.growth.probes import Watch
from memviz.frameworks.torch.growth.sizes import Sizing
from memviz.frameworks.torch.growth.thinning import Twins, pass_over
from memviz.frameworks.torch.kernels import fakes
from memviz.frameworks.torch.kernels.calibration import rates_here
from memviz.frameworks.torch.kernels.card_kernels import kernels_of
from memviz.frameworks.torch.model import fsdp
from memviz.frameworks.torch.model.losses import checked_loss
from memviz.frameworks.torch.model.modes import autocast, randomness_restored
from memviz.frameworks.torch.model.positions import most_positions
from memviz.frameworks.torch.model.stand_ins import StandIns, real_on
from memviz.frameworks.torch.model.step import ModuleStep
from memviz.frameworks.torch.planned import plan_within
from memviz.frameworks.torch.trace import updates
from memviz.frameworks.torch.trace.backward import Backward, noting_wishes
from memviz.frameworks.torch.trace.batch_axis import step_of
from memviz.frameworks.torch.trace.computed import ComputedStep
from memviz.frameworks.torch.trace.constants import NEEDS_VALUES, FakeStep
from memviz.frameworks.torch.trace.copies import Copies
from memviz.frameworks.torch.trace.doubts import Doubts, fixed_by_its_loss, with_batch_checked
from memviz.frameworks.torch.trace.draws import Route, costliest
from memviz.frameworks.torch.trace.ledger import Ledger
from memviz.frameworks.torch.trace.recorder import Recorder
from memviz.structure.repeats import repeats
from memviz.support.collector import without_collecting
from memviz.support.errors import (
    MemvizError,
    MismatchWarning,
    ModelError,
    UsageError,
    warn,
)

_NEEDS_A_REAL_RUN = (*NEEDS_VALUES, private.HasNoFakeKernel)
_SIGNS_OF_VALUES = re.compile(
    r"numpy\(\) is not supported|data pointer|meta tensor|data is not allocated|data-dependent"
)
_LIBRARIES = (Path(torch.__file__).parent, Path(__file__).parents[2])


def trace(workload: Workload) -> Graph:
    step = step_for(workload)
    watchers: list[Doubts] = []
    if (is_cuda := step.device == "cuda") and torch.cuda.is_available():
        torch.cuda.init()  # or it starts during the first sketch, and the others take another path
    if is_cuda:
        kernels_of(step.card).wake()
        if release_of(torch.__version__) not in CHECKED:
            warn(unchecked(torch.__version__), MismatchWarning)
    fixed_batch, fixed_length = (_why_fixed(workload, each) for each in ("batch", "length"))
    fixed_batch = fixed_batch or step.inputs.fixed_batch

    def whole(toss: bool | None, size: Point = step.size) -> Sketch:
        return _sketch(step, watchers, toss, {}, *size, lambda *_: None)

    here, route = whole(None), Route()
    if watchers[0].follows_a_draw:
        route = costliest(step, whole, tosses=bool(watchers[0].tosses))
        here = here if route.toss is None else whole(route.toss)
    seen = watchers[0 if route.toss is None else -1]
    graph = Sizing(
        partial(_sketch, step, watchers, route.toss),
        here,
        step.size,
        (fixed_batch, fixed_length),
        step.scratch if is_cuda else None,
        name=step.name,
        framework="torch",
        dtype=step.dtype,
        allocator="last-use",
        positions=most_positions(step.module),
        packed_parameters=step.packed_parameters,
        setup=_setup_of(step),
    ).graph(step.module)
    graph = step.scratch.settled(graph) if is_cuda else graph
    causes = (*seen.refusals(graph), *route.refusals)
    refusal = " ".join(f"memviz cannot predict {step.name}: {each}" for each in causes)
    doubts = *route.doubts, *seen.notes(graph), *graph.doubts
    rates = None if is_cuda else rates_here()
    graph = replace(graph, refusal=refusal, doubts=doubts, own_rates=rates)
    graph = graph if fixed_batch else with_batch_checked(graph, step)
    graph = _with_sharding(step, fixed_by_its_loss(graph, partial(whole, route.toss)))
    if callable(workload.optimizer) and graph.training:
        name, traced, said = _updates(step, graph, workload.optimizer)
        setup = structs.replace(graph.setup, optimizer=name, traced_updates=traced)
        graph = replace(graph, setup=setup, doubts=graph.doubts + said)
    if workload.eval_batch or workload.eval_samples:
        graph = _with_evaluation(graph, workload)
    if own_plan := plan_within(step.module):
        pairs = zip(graph.topology.keys, graph.recomputable, strict=True)
        return replace(graph, own_plan=own_plan.intersection(key for key, may in pairs if may))
    return graph


def _why_fixed(workload: Workload, size: str) -> str:
    if workload.real:
        return "it was traced from a real run"
    return f"it was traced with fixed={size!r}" * (size in workload.fixed)


def _with_evaluation(graph: Graph, workload: Workload) -> Graph:
    if not workload.training:
        raise UsageError("An evaluation goes with training. For inference alone, give batch=.")
    batch = workload.eval_batch or graph.batch
    unused = dict.fromkeys(("eval_batch", "eval_samples", "optimizer", "accumulate", "fixed"))
    evaluation = trace(workload.changed(training=False, batch=batch, **unused))
    setup = structs.replace(graph.setup, eval_batch=batch)
    return replace(
        graph, evaluation=evaluation, setup=setup, refusal=graph.refusal or evaluation.refusal
    )


def step_for(workload: Workload) -> ModuleStep:
    return step_of(workload, _run_forward)


def _run_forward(step: ModuleStep, batch: int, mode: Any) -> None:
    """The recorder is there to take back what the model does to the user's tensors."""

    def watch(*_: Any) -> None:
        if not ledger.in_forward:
            raise ModelError("The forward pass is over.")

    ledger = Ledger(step, watch)
    with _explained(step, step.name), _standing_in(step, (batch, step.length)) as parts, mode:
        _record(*parts, {}, ledger, Doubts(step))


def _setup_of(step: ModuleStep) -> Setup:
    """As far as the trace fixes it."""
    workload, card = step.workload, step.card if step.device == "cuda" else None
    return Setup(
        accumulate=workload.accumulate,
        autocast=workload.autocast or "",
        padded=step.is_padded,
        device=step.device,
        gpu=card.name if card else "",
        capability=card.capability if card else None,
        traced_for=card.name if card else "",
        version=str(torch.__version__),
    ).in_this_environment()


def _with_sharding(step: ModuleStep, graph: Graph) -> Graph:
    called = {call.path for call in graph.topology.calls}
    blocks = tuple(dict.fromkeys(each.path for each in repeats(graph) if each.path in called))
    graph = replace(graph, blocks=step.sharded.blocks if step.sharded else blocks)
    if step.gathered_dtype and not graph.refusal:
        graph = replace(graph, refusal=fsdp.refusal_of_casts(graph))
    if policy := step.policy:
        graph = replace(graph, setup=structs.replace(graph.setup, policy=policy)).at(sharding=FSDP)
    return graph.at(sharding=FSDP, cards=step.sharded.cards) if step.sharded else graph


@contextmanager
def _standing_in(step: ModuleStep, size: Point) -> Iterator[tuple[StandIns, FakeStep | None]]:
    with ExitStack() as stack:
        stack.enter_context(randomness_restored(step.device))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(autocast(step.device, None))
        # A card's own thread would number the nodes of a gradient within the step anew.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if step.is_really_run:
            yield StandIns(step, size, real_on(step.device)), None
            return
        # Collecting would take a tenth of the time, and free cycles at random steps.
        stack.enter_context(without_collecting())
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", ".*(data pointer of FakeTensor|compiled without cuDNN)")
        warnings.filterwarnings("ignore", ".*(saved_tensors_hooks context|global hooks)")  # ours
        if size != step.size:  # the user has not asked for it
            warnings.simplefilter("ignore")
        stack.enter_context(patch.object(private.FAKE_LOG, "disabled", True))  # it repeats errors
        stack.enter_context(fakes.fused_kernels(step.device, step.workload.gpu))
        fake = (ComputedStep if step.workload.real else FakeStep)(step, size)
        yield StandIns(step, size, fake.stand_in), fake


def _sketch(
    step: ModuleStep,
    watchers: list[Doubts],
    toss: bool | None,
    twins: Twins,
    batch: int,
    length: int,
    watch: Watch,
) -> Sketch:
    subject = step.name if batch == step.batch else f"at batch {batch} it"
    subject = subject if length == step.length else f"at length {length:,} it"
    with _explained(step, subject), _standing_in(step, (batch, length)) as (stand_ins, fake):
        watchers.append(Doubts(step, toss))
        return _record(stand_ins, fake, twins, Ledger(step, watch), watchers[-1])


def _updates(step: ModuleStep, graph: Graph, make: Optimizer) -> updates.Traced:
    with _explained(step, "The optimizer"), _standing_in(step, step.size) as (stand_ins, fake):
        weights = {name: stand_ins.of(each) for name, each in step.weights.items()}
        names = {graph.tensors[at].name for at in graph.topology.trained}
        with stand_ins.in_place(), fake.running(with_scalars=True) if fake else nullcontext():
            trained = [weight for name, weight in weights.items() if name in names]
            return updates.traced(make, weights, trained, step)


def _record(
    stand_ins: StandIns, fake: FakeStep | None, twins: Twins, ledger: Ledger, doubts: Doubts
) -> Sketch:
    step, run, outputs = stand_ins.step, None, list[int]()

    def model(*args: Any, **kwargs: Any) -> Any:
        nonlocal run
        output = step.entry(step.module)(*args, **kwargs)
        outputs.extend(recorder.end_model(output))
        run = PassRecord.of(recorder.scope, output)
        return output

    with stand_ins.in_place(), noting_wishes():
        pass_over(step.module, twins)
        kernels = fakes.KERNELS | quantized.kernels() if fake else {}
        copies = fake.copies if fake and not step.workload.real else Copies()
        recorder = Recorder(step.module, ledger, kernels, doubts, copies)
        backward = Backward(recorder, accumulate=step.workload.accumulate)
        for entry in stand_ins.entries:
            recorder.declare(*entry)
        stand_ins.on_entry = recorder.declare
        with fake.running() if fake else nullcontext(), recorder.recording(with_calls=not twins):
            loss = stand_ins.loss(model)
            if not len(ledger):
                raise ModelError(f"{step.name} computes nothing from these inputs.")
            recorder.end_forward()
            doubts.end()
            if step.workload.training:
                backward.run(checked_loss(loss))
                recorder.end_backward(backward.node_numbers)
            results = recorder.alive()
            trained, gradients = {}, {}
            for name, role, tensor in stand_ins.entries:
                if tensor in backward.gradients and tensor in recorder.gradients:
                    ledger.rename(recorder.gradients[tensor], f"{name}.grad")
                if role is Role.PARAMETER and tensor in backward.reached:
                    trained[weight := recorder.declare(name, role, tensor)] = name
                    gradients[weight] = recorder.gradients.get(tensor, weight)
                    if step.workload.accumulate:
                        ledger.resident(f"{name}.grad", Role.PARAMETER_GRADIENT, tensor)
    assert run is not None
    ranks = {name: rank for rank, name in enumerate(step.weights)}  # the optimizer's order
    in_order = sorted(trained, key=lambda value: ranks.get(trained[value], len(ranks)))
    return ledger.sketch(
        results=tuple(results),
        trained=tuple(in_order),
        gradients=tuple(gradients[weight] for weight in in_order),
        fingerprint=run.fingerprint(
            step.module, step.method, recorder.scope.keys, padded=step.is_padded
        ),
        calls=recorder.calls.finished(),
        outputs=tuple(outputs),
    )


@contextmanager
def _explained(step: ModuleStep, subject: str) -> Iterator[None]:
    try:
        yield
    except MemvizError:
        raise
    except Exception as error:
        is_probe = subject.startswith(("at batch", "at length"))
        said = str(error).strip().partition("\n")[0][:300]
        where = _line_of(error, with_folder=not is_probe)  # a graph saves why a probe has failed
        if isinstance(error, _NEEDS_A_REAL_RUN) or _SIGNS_OF_VALUES.search(said):
            raise ModelError(
                f"{subject} needs the values in a tensor ({said}){where}, and fake tensors have "
                "none. Give real=True (or --real) to trace a real run on these inputs."
            ) from error
        if "new Tensor subclass" in said:
            raise ModelError(
                f"{subject} makes a tensor subclass{where}, which a fake tensor cannot become. "
                "Give real=True (or --real) to trace a real run on these inputs."
            ) from error
        may_help = not (step.workload.real or is_probe)
        advice = ". If it runs on real tensors, give real=True (or --real)." * may_help
        said = f"{type(error).__name__}: {said.rstrip('.')}"
        raise ModelError(f"{subject} fails{where}: {said}{advice}") from error


def _line_of(error: Exception, *, with_folder: bool) -> str:
    """The innermost line that is neither PyTorch's nor memviz's."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        if not any(map(path.is_relative_to, _LIBRARIES)) and path.name != "contextlib.py":
            code = f" (`{frame.line}`)" if frame.line else ""
            return f" at {frame.filename if with_folder else path.name}, line {frame.lineno}{code}"
    return ""
