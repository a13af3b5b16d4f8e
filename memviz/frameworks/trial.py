"""What the harness asks of a framework's real run, and what the run answers."""

from dataclasses import dataclass
from pathlib import Path

from memviz.core.devices import Device
from memviz.core.errors import EngineError
from memviz.core.plan import Plan

COMPARED = ("loss", "gradient", "weight", "statistics")
"""A run leaves these in its folder, each as `NAME.npz`, to be held against another run's."""

POOL, STEP, WORKSPACE = "pool", "step", "workspace"
"""Parts of a run. `peak_bytes` is the pool where there is one, and else the step."""


@dataclass(frozen=True)
class Trial:
    plan: Plan
    device: Device
    warmup: int
    steps: int
    seed: int
    folder: Path
    timeout: float


@dataclass(frozen=True)
class Observation:
    allocated: dict[str, int]
    """The allocator's bytes for each resident part, then `POOL` or `STEP`, then any others."""
    process_bytes: int
    """How much the process's resident set, or the memory in use on the card, grew."""
    step_times: list[float]
    versions: dict[str, str]
    reserved_bytes: int | None = None
    """The most that a caching allocator took from the device."""


class OutOfMemoryError(EngineError):
    """The device refused an allocation."""
