"""`measure`: train with and without a plan, each in a fresh process, and compare."""

import platform
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec
from itertools import cycle
from pathlib import Path
from typing import Any
from urllib.parse import quote

from memviz.core.graph import Graph
from memviz.core.plan import Plan, as_plan
from memviz.core.rates import Rates, rates_of
from memviz.core.setup import FRAMEWORK_TITLES
from memviz.core.sharding import NONE
from memviz.core.step import Timing
from memviz.core.workload import OPTIONS
from memviz.frameworks import dispatch
from memviz.frameworks.trial import POOL, STEP, Observation, Trial
from memviz.frameworks.worker import OutOfMemoryError, WorkerCrashError, WorkerTimeoutError
from memviz.measuring.differences import differences, first_not_finite
from memviz.measuring.measurement import Measurement, Status, Training
from memviz.models import open_workload
from memviz.planning.modules.export import to_checkpoint_code
from memviz.planning.modules.tree import ModuleTree
from memviz.simulation.profile import simulate
from memviz.sizing.allowance import Allowance
from memviz.sizing.axes import Axis
from memviz.sizing.capacity import Capacity
from memviz.sizing.verdicts import verdict_for
from memviz.support.cards import card_named, cards_named
from memviz.support.devices import Device, NoCardError, stand_in_for
from memviz.support.errors import DeviceError, EngineError, PlanError, UsageError
from memviz.support.files import FilePath, require_replaceable
from memviz.support.progress import Progress, progress_bar
from memviz.support.scratch import scratch_folder
from memviz.support.units import format_size


def measure(
    model: Any,
    inputs: Any = None,
    plan: Plan | FilePath | None = None,
    **settings: Any,
) -> Measurement:
    """Train on made-up data with and without the plan, and report memory, time and differences.

    A planned run that would not fit is refused. Out of memory, a crash or a time-out is reported in
    the result's `status`, and so is a plan that changes training.

    Beside a workload's options it takes `device` (`cpu`, `cuda`, `cuda:N` or by default `auto`: a
    GPU if the framework can use one), the `steps` to time after those of the `warmup`, a `seed`, a
    `timeout` in seconds for each run, `calibrate` to time each forward operator, and `progress`.

    With a `gpu` that this machine lacks, the runs are rehearsed on a stand-in for that card. That
    gives their memory, and nothing of their values or time.
    """
    if isinstance(inputs, Plan):
        inputs, plan = None, inputs
    plan = None if plan is None else as_plan(plan)
    bench = Bench(model, inputs, plan, **settings)
    plan = bench.graph.plan if plan is None else plan.as_applied()
    if refusal := bench.refusal(plan):
        raise DeviceError(refusal)
    [(_, measurement)] = bench.compare({"planned": plan})
    return measurement


def measure_each(
    model: Any,
    inputs: Any = None,
    plans: Mapping[str, Plan] | None = None,
    *,
    folder: FilePath | None = None,
    **settings: Any,
) -> dict[str, Measurement]:
    """Measure several plans against one plain run. A failed run is reported and the rest go on.

    Each result is saved in `folder` as it finishes. An interrupt returns those that have.
    """
    if not plans:
        raise UsageError('Give the plans by name: plans={"least memory": plan}.')
    files = {
        name: Path(folder, f"{quote(name, safe=' ')}.json") for name in plans if folder is not None
    }
    for path in files.values():
        require_replaceable(path, "measurement")
    plans = {name: as_plan(plan) for name, plan in plans.items()}
    fullest = max(plans.values(), key=lambda plan: len(plan.setting.chosen))
    finished: dict[str, Measurement] = {}
    try:
        for name, measurement in Bench(model, inputs, fullest, **settings).compare(plans):
            finished[name] = measurement
            if files:
                measurement.save(files[name])
    except KeyboardInterrupt:
        if not finished:
            raise
    return finished


def calibrate(model: Any, inputs: Any = None, **settings: Any) -> Graph:
    """The model's graph with each operator's measured time, in place of the estimated one."""
    bench = Bench(model, inputs, None, **settings | {"calibrate": True})
    [(_, result)] = bench.compare({"plain": Plan()})
    if result.plain.status != "ok":
        raise DeviceError(
            f"Calibration needs a plain run ({result.status}). {result.plain.problem}"
        )
    return bench.graph


def auto_device(framework: str | None = None) -> str:
    """Where `device="auto"` runs: `cpu` or `cuda:0`. Without a name, for any framework here."""
    names = [framework] if framework else filter(find_spec, FRAMEWORK_TITLES)
    labels = (dispatch.named(each).choose_device("auto")[0].label for each in names)
    return next((each for each in labels if each != "cpu"), "cpu")


class Bench:
    """A workload on a device, ready to run under any plan."""

    def __init__(self, model: Any, inputs: Any, plan: Plan | None, **options: Any) -> None:
        """At the sizes and under the Setup that `plan` brings."""
        self.progress: Progress = options.pop("progress", True)
        self._calibrates = options.pop("calibrate", False)
        rehearses = options.pop("rehearse", False)
        own = {n: options.pop(n) for n in ("warmup", "steps", "seed", "timeout") if n in options}
        workload = open_workload(model, inputs, options, plan)
        if (
            workload.sharding not in (None, NONE)
            or (workload.cards or 1) > 1
            or workload.mixed_precision
        ):
            raise UsageError(
                '`measure` trains on one device, so it needs sharding="none". Or record one rank '
                "of your own run, and open that with `read_snapshot`."
            )
        self.framework = dispatch.framework_of(workload)
        device = workload.device or "auto"
        try:
            chosen, self.note = self.framework.choose_device(device, workload.gpu)
        except NoCardError as error:
            way_out = ' Or name a card to rehearse for, as in gpu="T4" (--gpu T4).'
            raise NoCardError(
                f"{error}{way_out * OPTIONS['gpu'].is_for(self.framework.name)}"
            ) from None
        if rehearses:
            chosen = stand_in_for(card_named(workload.gpu))
        if self._calibrates and chosen.is_stand_in:
            raise DeviceError(
                f"A rehearsal has no clock. Calibrating needs a real {workload.gpu or 'card'}."
            )
        self.trial = Trial(device=chosen, **own)
        gpu = workload.gpu if chosen.absent else None
        workload = workload.changed(
            device=chosen.label, gpu=gpu, eval_batch=None, eval_samples=None
        )
        [graph] = dispatch.trace_all([workload], to_measure=True)
        rates, setup = graph.own_rates or _rates(chosen), graph.setup
        self.graph = replace(graph, chosen=graph.chosen | {"gpu": gpu}, own_rates=rates)
        self.workload = self.framework.settled(workload).usually(
            optimizer=None if setup.traced_updates else setup.optimizer,
            keep_output=setup.keep_output,
        )
        self._noise: float | None = None
        """How much two plain runs differ, once that has mattered."""

    def refusal(self, plan: Plan) -> str:
        """Why the plan would not fit on the device, if it would not."""
        device, graph = self.trial.device, self.graph
        if device.free_bytes is None:
            return ""
        capacity = Capacity.of(device.free_bytes, _allowance(device, graph))
        if (verdict := capacity.verdict(simulate(graph, plan))).fits:
            return ""
        needed, room = verdict.needed_bytes, verdict.room
        batch = 0 if graph.fixed_batch else Axis(graph).furthest(plan, capacity)
        return (
            f"{graph.name} at batch {graph.batch} needs {format_size(needed)}, and "
            f"{device.label} has room for {format_size(room)}. "
            + (f"Batch {batch} would fit." if batch else "Use smaller inputs or a larger device.")
        )

    def compare(
        self, plans: Mapping[str, Plan], *, as_checkpoints: bool = False
    ) -> Iterator[tuple[str, Measurement]]:
        """A plan of modules is applied as any other, unless it is to run `as_checkpoints`."""
        for plan in plans.values():
            self._require_its_setting(plan)
            self.graph.mask(plan)  # refuse a plan for another model before anything runs
            if self.graph.what_if and plan != Plan():
                raise self.framework.cannot_apply()
        run_count = 1 + sum(plan != Plan() for plan in plans.values())
        device, is_rehearsal = self.trial.device.label, self.trial.device.is_stand_in
        doing = "Rehearsing" if is_rehearsal else f"Training on {device}"
        total = run_count * (self.trial.warmup + self.trial.steps)
        with (
            progress_bar(doing, total, "step", show=self.progress) as bar,
            scratch_folder() as plain_folder,
        ):
            plain, versions = self._run(Plan(), plain_folder, bar)
            if self._calibrates and plain.step_seconds:
                seconds = self.framework.forward_seconds(self.workload, self.graph, self.trial)
                timing = Timing(device, self.graph.batch, plain.step_seconds, tuple(seconds))
                self.graph = self.graph.calibrated(timing)
            for name, plan in plans.items():
                with scratch_folder() as planned_folder:
                    planned, folder = plain, plain_folder
                    if plan != Plan():
                        folder = planned_folder
                        followed = plan if as_checkpoints and plan.segments else plan.as_applied()
                        planned, its_versions = self._run(followed, folder, bar)
                        versions = versions | its_versions
                    result = self._measurement(planned, plain, versions)
                    has_values = not (self.graph.what_if or is_rehearsal)
                    if planned.status == plain.status == "ok" and has_values:
                        result = self._compared(result, folder, plain_folder, bar)
                yield name, result

    def step_times(self, plans: Iterable[Plan], steps: int) -> dict[Plan, list[float]]:
        """Of so many steps under each of these plans, which take turns."""
        times: dict[Plan, list[float]] = {plan: [] for plan in plans}
        trials = [replace(self._trial_of(plan), steps=steps) for plan in times]
        total = len(trials) * (self.trial.warmup + steps)
        with (
            progress_bar("Timing", total, "step", show=self.progress) as bar,
            closing(self.framework.trainer(self.workload, trials[0]).in_turns(trials)) as timed,
        ):
            for seconds, own in zip(timed, cycle(times.values())):
                own.append(seconds)
                bar.update()
        return {plan: own[self.trial.warmup :] for plan, own in times.items()}

    def _trial_of(self, plan: Plan) -> Trial:
        trial = replace(self.trial, plan=plan)
        if plan.is_bare:
            return replace(trial, policies=ModuleTree(self.graph).policies(plan))
        return replace(trial, code=to_checkpoint_code(self.graph, plan)) if plan.segments else trial

    def _require_its_setting(self, plan: Plan) -> None:
        own, theirs = self.graph, self.graph.as_planned(plan)
        carried = plan.setting.carried(own.chosen, own.example)
        is_alike = (theirs.sizes_in_words, theirs.setup) == (own.sizes_in_words, own.setup)
        if not (is_alike and own.takes(**carried)):
            names = ", ".join(f"{name}=" for name in carried)
            raise PlanError(f"A plan was made for other settings than this run's. Give {names}.")

    def _compared(self, result: Measurement, planned: Path, plain: Path, bar: Any) -> Measurement:
        """A difference counts only beyond what the plain model shows against itself."""
        found = differences(planned, plain)
        errors: dict[str, Any] = {f"{kind}_error": each.error for kind, each in found.items()}
        worst = max(found.values(), key=lambda each: each.error or 0)
        where = found["gradient"].where if found["gradient"].error else worst.where
        result = replace(result, **errors, largest_difference=where)
        if result.status == "differs" and self._noise is None:
            bar.total += self.trial.warmup + self.trial.steps
            with scratch_folder() as again:
                if self._run(Plan(), again, bar)[0].status == "ok":
                    repeated = differences(again, plain).values()
                    self._noise = max(each.error or 0 for each in repeated)
        return replace(result, noise=self._noise)

    def _run(self, plan: Plan, folder: Path, bar: Any) -> tuple[Training, dict[str, str]]:
        profile = simulate(self.graph, plan)
        part = POOL if profile.allocator == "pool" else STEP
        is_predicted = not self.graph.refusal
        run = Training(
            plan=plan,
            recompute=profile.recompute,
            predicted=self.graph.resident | {part: profile.peak_bytes} if is_predicted else {},
            unallocated_bytes=profile.unallocated_bytes,
            predicted_slowdown=profile.slowdown,
            rehearsed=self.trial.device.is_stand_in,
        )
        if refusal := self.refusal(plan):
            return replace(run, status="refused", problem=refusal), {}
        seen = Observation({}, {})
        try:
            trial = replace(self._trial_of(plan), folder=folder)
            with closing(self.framework.trainer(self.workload, trial).run()) as events:
                for event in events:
                    seen = event or seen
                    bar.update(event is None)
        except EngineError as error:
            return replace(run, status=_status(error), problem=str(error)), {}
        run = replace(
            run,
            measured=seen.allocated,
            process_bytes=seen.process_bytes,
            step_times=seen.step_times,
            reserved_bytes=seen.reserved_bytes,
            not_finite=first_not_finite(folder),
            assumed_sizes=seen.assumed_sizes,
            unknown_reads=seen.unknown_reads,
            timeline=seen.timeline,
            predicted_timeline=profile.iteration if seen.timeline and is_predicted else None,
        )
        return run, seen.versions

    def _measurement(
        self, planned: Training, plain: Training, versions: dict[str, str]
    ) -> Measurement:
        device, graph = self.trial.device, self.graph
        versions = versions | {"python": platform.python_version()}
        return Measurement(
            model=graph.name,
            batch=graph.batch,
            device=device.label,
            device_name=device.name,
            versions=versions,
            planned=planned,
            plain=plain,
            note=self.note,
            timing=graph.timing,
            assumed=graph.assumed,
        )


def _rates(device: Device) -> Rates | None:
    cards = [device.absent] if device.absent else cards_named(device.name) * device.is_cuda
    return rates_of(cards[0]) if cards else None


def _allowance(device: Device, graph: Graph) -> Allowance:
    if device.is_cuda:
        return verdict_for(graph).allowance_on(None)
    return Allowance(context="512MiB", workspace="512MiB")


def _status(error: EngineError) -> Status:
    if isinstance(error, WorkerTimeoutError):
        return "timed out"
    killed = isinstance(error, WorkerCrashError) and error.killed
    return "out of memory" if killed or isinstance(error, OutOfMemoryError) else "crashed"
