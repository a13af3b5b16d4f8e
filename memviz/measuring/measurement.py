"""What a real run found, or a rehearsal."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from html import escape
from typing import Annotated, Literal

import msgspec
import pandas as pd

from memviz.core.formats import open_record, save_record
from memviz.core.plan import Plan
from memviz.core.step import Timing
from memviz.core.timeline import Timeline
from memviz.frameworks.trial import POOL, STEP, WORKSPACE
from memviz.support.errors import FileError, listing
from memviz.support.files import FilePath, read_json
from memviz.support.table import Table
from memviz.support.units import MOST_BYTES, format_size

Status = Literal["ok", "refused", "out of memory", "crashed", "timed out"]
Verdict = Status | Literal["differs", "not finite"]
Bytes = Annotated[int, msgspec.Meta(ge=-MOST_BYTES, le=MOST_BYTES)]

_ROUNDING = {"cpu": 1e-4, "cuda": 1e-3}
"""The relative difference that another order of summing may grow to within a few steps."""
_BEYOND_NOISE = 10


@dataclass(frozen=True)
class Training:
    """One configuration, trained in a fresh process. Unless it is `ok`, nothing is measured."""

    plan: Plan
    recompute: float
    predicted: dict[str, Bytes]
    """Bytes by part: what stays resident, then the pool or the step."""
    unallocated_bytes: Bytes = 0
    """Predicted: of the pool, what the engine counts but never allocates."""
    predicted_slowdown: float | None = None
    status: Status = "ok"
    problem: str = ""
    measured: dict[str, Bytes] = field(default_factory=dict)
    """The allocator's bytes for the same parts, and for the kernels' workspace."""
    process_bytes: Bytes | None = None
    """How much the process's resident set, or the memory in use on the card, grew."""
    step_times: tuple[float, ...] = ()
    reserved_bytes: Bytes | None = None
    """The most that a caching allocator took from the card, resident parts included."""
    not_finite: str = ""
    """The first of its values that is not finite, if one is."""
    timeline: Timeline | None = None
    """A whole iteration as it was recorded, where the framework allows that."""
    predicted_timeline: Timeline | None = None
    rehearsed: bool = False
    """It ran on the stand-in for a card. `measured` then holds what the allocator counted there."""
    assumed_sizes: tuple[str, ...] = ()
    """Those in it that the stand-in cannot know."""
    unknown_reads: tuple[str, ...] = ()
    """The lines that read values which a rehearsal does not compute."""

    @property
    def origin(self) -> str:
        """What its figures are called."""
        return "rehearsed" if self.rehearsed else "measured"

    @property
    def predicted_bytes(self) -> int | None:
        """The predicted `peak_bytes`, unless the model is one that cannot be predicted."""
        return self.predicted.get(POOL, self.predicted.get(STEP))

    @property
    def measured_bytes(self) -> int | None:
        """The measured `peak_bytes`: what the allocator really handed out."""
        return self.measured.get(POOL, self.measured.get(STEP))

    @property
    def workspace_bytes(self) -> int | None:
        """The kernels' scratch space on top of that, where it is measured apart."""
        return self.measured.get(WORKSPACE)

    @property
    def allocator_bytes(self) -> int | None:
        """The allocator's peak, with everything in it."""
        return sum(self.measured.values()) if self.measured else None

    @property
    def step_seconds(self) -> float | None:
        """The median time of forward, backward and update."""
        return statistics.median(self.step_times) if self.step_times else None

    @property
    def spread_seconds(self) -> float | None:
        """The slowest step's time less the quickest's."""
        return max(self.step_times) - min(self.step_times) if self.step_times else None

    def reconcile(self) -> Table:
        """Prediction against measurement, line by line."""
        lines: dict[str, tuple[int | None, int | None]] = {
            part: (self.predicted.get(part), self.measured.get(part))
            for part in self.predicted | self.measured
        }
        if self.unallocated_bytes:
            lines["gradients summed in place"] = (-self.unallocated_bytes, None)
        allocated = self.allocator_bytes
        predicted = sum(self.predicted.values()) - self.unallocated_bytes or None
        lines["allocator's peak"] = (predicted, allocated)
        if self.reserved_bytes is not None and allocated is not None:
            lines["cached by the allocator"] = (None, self.reserved_bytes - allocated)
            lines["reserved"] = (None, self.reserved_bytes)
            allocated = self.reserved_bytes
        if self.process_bytes is not None and allocated is not None:
            lines["outside the allocator"] = (None, self.process_bytes - allocated)
            lines["process or card"] = (None, self.process_bytes)
        columns = ["predicted_bytes", f"{self.origin}_bytes"]
        frame = pd.DataFrame(list(lines.values()), list(lines), columns, dtype=object)
        table = frame.astype("Int64").rename_axis("part")
        return Table(table.assign(difference_bytes=table[columns[1]] - table[columns[0]]))


@dataclass(frozen=True, repr=False)
class Measurement:
    """The runs with and without a plan. Errors are max|difference| / max|value| between the two.

    They are None where a run did not finish, in a rehearsal, and where plans are what-if.
    """

    model: str
    batch: int
    device: str
    """`cpu` or `cuda:N`."""
    device_name: str
    versions: dict[str, str]
    planned: Training
    plain: Training
    loss_error: float | None = None
    gradient_error: float | None = None
    weight_error: float | None = None
    statistics_error: float | None = None
    note: str = ""
    """Why a card was passed over, if one was."""
    timing: Timing | None = None
    """Each forward operator's time, if it was calibrated. `graph.calibrated` takes it."""
    largest_difference: str = ""
    """Where it lies, such as "the gradient of fc.weight"."""
    noise: float | None = None
    """The largest error between two plain runs. The second is made only if the plan's is large."""
    assumed: str = ""
    """The Setup of both runs, in words."""

    @property
    def origin(self) -> str:
        """`measured` on a real device, or `rehearsed` on the stand-in for a card."""
        return self.planned.origin

    @property
    def status(self) -> Verdict:
        """`ok` only if the planned run finished, with finite values, and trained as the plain."""
        if self.planned.status != "ok":
            return self.planned.status
        errors = self._errors().values()
        if self.planned.not_finite or self.plain.not_finite or None in errors:
            return "not finite"
        allowed = max(_ROUNDING[self._kind], _BEYOND_NOISE * (self.noise or 0))
        return "differs" if any(error and error > allowed for error in errors) else "ok"

    @property
    def problem(self) -> str:
        """Unless the status is `ok`, a sentence or two that say what is wrong."""
        if self.status == "not finite":
            if where := self.plain.not_finite:
                return f"Even without a plan, {where} is not finite, so the runs prove nothing."
            where = self.planned.not_finite or "a value"
            if self.plain.status != "ok":
                return f"Under the plan {where} is not finite, and there is no plain run."
            return f"The plan changes training: {where} is not finite. Do not train with it."
        if self.status == "differs":
            where = f", above all {self.largest_difference}" if self.largest_difference else ""
            error = max(each or 0 for each in self._errors().values())
            return (
                f"The plan changes training: values differ from the plain run's{where}, by up to "
                f"{error:.2g} of the largest. Do not train with it."
            )
        return self.planned.problem

    @property
    def _kind(self) -> str:
        return "cpu" if self.device == "cpu" else "cuda"

    def _errors(self) -> dict[str, float | None]:
        has_pair = len(self.runs) == 2 and all(run.status == "ok" for run in self.runs.values())
        if not has_pair or self.planned.rehearsed:
            return {}
        return {
            "gradients": self.gradient_error,
            "loss": self.loss_error,
            "weights": self.weight_error,
            "moving statistics": self.statistics_error,
        }

    @property
    def predicted_bytes(self) -> int | None:
        return self.planned.predicted_bytes

    @property
    def measured_bytes(self) -> int | None:
        return self.planned.measured_bytes

    @property
    def step_seconds(self) -> float | None:
        return self.planned.step_seconds

    @property
    def timeline(self) -> Timeline | None:
        return self.planned.timeline

    @property
    def slowdown(self) -> float | None:
        """The extra time that a step takes under the plan, as a share of a plain step."""
        planned, plain = self.planned.step_seconds, self.plain.step_seconds
        return planned / plain - 1 if planned and plain else None

    @property
    def runs(self) -> dict[str, Training]:
        """The plain run, and the planned one if it is another."""
        same = self.planned.plan == self.plain.plan
        return {"plain": self.plain} | ({} if same else {"planned": self.planned})

    def table(self) -> Table:
        sizes = ("predicted", "measured", "workspace", "reserved", "process")
        columns = [*(f"{n}_bytes" for n in sizes), "recompute", "step_seconds", "spread_seconds"]
        figures = {c: [getattr(run, c) for run in self.runs.values()] for c in columns}
        for column in ("workspace_bytes", "reserved_bytes"):  # not every framework has these
            if set(figures[column]) == {None}:
                del figures[column]
        table = Table(figures, index=list(self.runs))
        if self.planned.rehearsed:
            table = table.drop(columns=["process_bytes", "step_seconds", "spread_seconds"])
        return Table(table.rename(columns={"measured_bytes": f"{self.origin}_bytes"}))

    def reconcile(self) -> Table:
        """Prediction against measurement, line by line, for each run."""
        return Table(pd.concat({name: run.reconcile() for name, run in self.runs.items()}))

    def save(self, path: FilePath) -> None:
        save_record(path, "measurement", self)

    @classmethod
    def load(cls, path: FilePath) -> "Measurement":
        result = open_record(read_json(path), path, "measurement", cls)
        for run in (result.plain, result.planned):
            for timeline in filter(None, (run.timeline, run.predicted_timeline)):
                if fault := timeline.fault():
                    raise FileError(f"{path} holds a damaged timeline: {fault}.")
        return result

    def __repr__(self) -> str:
        return "\n".join([*self._headline(), self._heading(), repr(self.table()), *self._remarks()])

    def _repr_html_(self) -> str:
        heading, *remarks = (
            f'<p class="tex2jax_ignore">{escape(line)}</p>'
            for line in [self._heading(), *self._remarks()]
        )
        headline = "".join(
            '<p class="tex2jax_ignore" role="alert" style="color: var(--jp-error-color1, #c23b00); '
            f'font-size: 1.15em"><strong>{escape(line)}</strong></p>'
            for line in self._headline()
        )
        return headline + heading + self.table().worded_html() + "".join(remarks)

    def _headline(self) -> list[str]:
        return [self.problem] if self.status in ("differs", "not finite") else []

    def _heading(self) -> str:
        where = "the CPU" if self.device == "cpu" else f"the GPU {self.device}"
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        subject = f"{self.model} at batch {self.batch}"
        if self.planned.rehearsed:
            return f"{subject}, rehearsed for the {self.device_name}, with {versions}"
        return f"{subject}, measured on {where} ({self.device_name}; {versions})"

    def _remarks(self) -> list[str]:
        remarks = [
            f"The {name} run has no result ({run.status}). {run.problem}"
            for name, run in self.runs.items()
            if run.status != "ok"
        ]
        if errors := self._errors():
            listed = (
                f"{name} {'not finite' if e is None else f'{e:.2g}'}" for name, e in errors.items()
            )
            remarks.append(f"Largest relative difference from the plain run: {', '.join(listed)}.")
        if (recorded := self.timeline) and (predicted := self.planned.predicted_timeline):
            remarks.append(
                f"A whole iteration{' under the plan' * (len(self.runs) > 1)}: "
                f"predicted {predicted.figures_text}; {self.origin} {recorded.figures_text}."
            )
        remarks += self._of_a_rehearsal() if self.planned.rehearsed else ()
        if self.noise:
            remarks.append(f"Two plain runs differ by {self.noise:.2g}.")
        if self.planned.predicted_slowdown is not None and self.slowdown is not None:
            remarks.append(
                f"Extra time: estimated {self.planned.predicted_slowdown:.0%}, "
                f"measured {self.slowdown:.0%}."
            )
        if unallocated := self.planned.unallocated_bytes:
            remarks.append(
                f"The prediction is the engine's own figure, of which it never allocates "
                f"{format_size(unallocated)}: it sums shared tensors' gradients in place."
            )
        others = [
            f"{part} {format_size(count)}"
            for part, count in self.planned.measured.items()
            if count and part != WORKSPACE and part not in (self.planned.predicted or [part])
        ]
        if others:
            apart = f"{self.origin.capitalize()} apart from the step"
            remarks.append(f"{apart}, and not predicted: {', '.join(others)}.")
        return [*remarks, *filter(None, (self.note, self.assumed))]

    def _of_a_rehearsal(self) -> Iterator[str]:
        yield "A rehearsal runs the real CUDA code with no card. It says nothing of values or time."
        runs = self.runs.values()
        if assumed := dict.fromkeys(each for run in runs for each in run.assumed_sizes):
            yield f"Both figures assume what only a card knows: {'; '.join(assumed)}."
        if lines := dict.fromkeys(each for run in runs for each in run.unknown_reads):
            yield (
                "These lines read values that were never computed, and got zero. If sizes or "
                f"branches hang on those, a real run differs: {listing(lines)}."
            )
