"""`measure`: train with and without a plan, each in a fresh process, and compare."""

import math
import platform
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace

from pathlib import Path
from typing import Any, Unpack
from urllib.parse import quote

import numpy as np

from memviz.core.devices import Device
from memviz.core.errors import DeviceError, EngineError, UsageError
from memviz.core.files import FilePath
from memviz.core.graph import Graph
from memviz.core.plan import Plan, as_plan
from memviz.core.progress import progress_bar
from memviz.core.units import format_size, parse_count
from memviz.core.workload import Options, Workload
from memviz.frameworks import dispatch
from memviz.frameworks.trial import COMPARED, OutOfMemoryError, Trial
from memviz.frameworks.worker import WorkerCrashError, WorkerTimeoutError
from memviz.measuring.measurement import POOL, Measurement, Run, Status
from memviz.models import open_workload
from memviz.planning.allowance import Allowance
from memviz.planning.batches import largest_batch
from memviz.simulation.profile import simulate


def measure(
    model: Any,
    inputs: Any = None,
    plan: Plan | FilePath | None = None,
    *,
    device: str = "auto",
    steps: int = 3,
    warmup: int = 1,
    seed: int = 0,
    timeout: float = 3600,
    progress: bool = True,
    **options: Unpack[Options],
) -> Measurement:
    """Train on made-up data with and without the plan, and report memory, time and differences.

    `device` is `cpu`, `cuda`, `cuda:N`, or `auto` for a GPU if the framework can use one. A
    planned run that would not fit is refused. Out of memory, a crash, or more than `timeout`
    seconds is reported in the result's `status`.
    """
    if isinstance(inputs, Plan):
        inputs, plan = None, inputs
    workload = open_workload(model, inputs, options)
    bench = Bench.of(workload, device, steps, warmup, seed, timeout, progress)
    plan = bench.graph.plan if plan is None else as_plan(plan)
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
    device: str = "auto",
    steps: int = 3,
    warmup: int = 1,
    seed: int = 0,
    timeout: float = 3600,
    progress: bool = True,
    **options: Unpack[Options],
) -> dict[str, Measurement]:
    """Measure several plans against one plain run. A failed run is reported and the rest go on.

    Each result is saved in `folder` as it finishes. An interrupt returns those that have.
    """
    if not plans:
        raise UsageError('Give the plans by name: plans={"least memory": plan}.')
    workload = open_workload(model, inputs, options)
    bench = Bench.of(workload, device, steps, warmup, seed, timeout, progress)
    finished: dict[str, Measurement] = {}
    try:
        for name, measurement in bench.compare(plans):
            finished[name] = measurement
            if folder is not None:
                measurement.save(Path(folder, f"{quote(name, safe=' ')}.json"))
    except KeyboardInterrupt:
        if not finished:
            raise
    return finished


@dataclass(frozen=True)
class Bench:
    """A workload on a device, ready to run under any plan."""

    workload: Workload
    graph: Graph
    trial: Trial
    note: str
    progress: bool

    @classmethod
    def of(
        cls,
        workload: Workload,
        device: str,
        steps: int,
        warmup: int,
        seed: int,
        timeout: float,
        progress: bool,
    ) -> "Bench":
        steps, warmup = parse_count(steps, "steps"), parse_count(warmup, "warmup", least=0)
        chosen, note = dispatch.choose_device(device)
        [graph] = dispatch.trace_all([workload])
        trial = Trial(Plan(), chosen, warmup, steps, seed, Path(), timeout)
        return cls(workload, graph, trial, note, progress)

    def refusal(self, plan: Plan) -> str:
        """Why the plan would not fit on the device, if it would not."""
        device, graph = self.trial.device, self.graph
        room = _allowance(device).room(device.free_bytes)
        needed = simulate(graph, plan).total_bytes
        if needed <= room:
            return ""
        batch = 0 if graph.fixed_batch else largest_batch(graph, plan, room)
        return (
            f"{graph.name} at batch {graph.batch} needs {format_size(needed)}, and {device.label} has "
            f"room for {format_size(room)}. "
            + (f"Batch {batch} would fit." if batch else "Use smaller inputs or a larger device.")
        )

    def compare(self, plans: Mapping[str, Plan]) -> Iterator[tuple[str, Measurement]]:
        for plan in plans.values():
            self.graph.mask(plan)  # refuse a plan for another model before anything runs
        run_count = 1 + sum(plan != Plan() for plan in plans.values())
        total = run_count * (self.trial.warmup + self.trial.steps)
        with (
            progress_bar(
                f"Training on {self.trial.device.label}", total, "step", show=self.progress
            ) as bar,
            tempfile.TemporaryDirectory(prefix="memviz-") as plain_folder,
        ):
            plain, versions = self._run(Plan(), Path(plain_folder), bar)
            for name, plan in plans.items():
                with tempfile.TemporaryDirectory(prefix="memviz-") as planned_folder:
                    planned, folder = plain, Path(plain_folder)
                    if plan != Plan():
                        folder = Path(planned_folder)
                        planned, its_versions = self._run(plan, folder, bar)
                        versions = versions | its_versions
                    result = self._measurement(planned, plain, versions)
                    if planned.status == plain.status == "ok":
                        result = replace(result, **_errors(folder, Path(plain_folder)))
                yield name, result

    def _run(self, plan: Plan, folder: Path, bar: Any) -> tuple[Run, dict[str, str]]:
        profile = simulate(self.graph, plan)
        run = Run(plan, profile.recompute, self.graph.resident | {POOL: profile.peak_bytes})
        if refusal := self.refusal(plan):
            return replace(run, status="refused", problem=refusal), {}
        try:
            trial = replace(self.trial, plan=plan, folder=folder)
            with closing(dispatch.run(self.workload, trial)) as events:
                while (seen := next(events)) is None:
                    bar.update()
        except EngineError as error:
            return replace(run, status=_status(error), problem=str(error)), {}
        times = tuple(seen.step_times)
        run = replace(
            run, measured=seen.allocated, process_bytes=seen.process_bytes, step_times=times
        )
        return run, seen.versions

    def _measurement(self, planned: Run, plain: Run, versions: dict[str, str]) -> Measurement:
        device, graph = self.trial.device, self.graph
        versions = versions | {"python": platform.python_version()}
        return Measurement(
            graph.name,
            graph.batch,
            device.label,
            device.name,
            versions,
            planned,
            plain,
            note=self.note,
        )


def _allowance(device: Device) -> Allowance:
    return Allowance() if device.is_cuda else Allowance(context="512MiB", workspace="512MiB")


def _status(error: EngineError) -> Status:
    if isinstance(error, WorkerTimeoutError):
        return "timed out"
    killed = isinstance(error, WorkerCrashError) and error.killed
    return "out of memory" if killed or isinstance(error, OutOfMemoryError) else "crashed"


def _errors(planned: Path, plain: Path) -> dict[str, Any]:
    return {
        f"{name}_error": _error(planned / f"{name}.npz", plain / f"{name}.npz") for name in COMPARED
    }


def _error(planned: Path, plain: Path) -> float | None:
    difference = scale = 0.0
    with np.load(planned) as ours, np.load(plain) as theirs:
        for name in theirs.files:
            expected = theirs[name].astype(np.float64)
            gap = float(np.abs(ours[name] - expected).max())
            if not math.isfinite(gap):
                return None
            difference, scale = max(difference, gap), max(scale, float(np.abs(expected).max()))
    return difference / (scale or 1.0)
