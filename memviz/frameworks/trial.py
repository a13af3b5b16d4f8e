"""What the harness asks of a framework's real run, and what the run answers."""

from dataclasses import dataclass
from pathlib import Path

from memviz.core.devices import Device
from memviz.core.errors import EngineError
from memviz.core.plan import Plan

COMPARED = ("loss", "gradient", "weight", "statistics")
"""A run leaves these in its folder, each as `NAME.npz`, to be held against another run's."""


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
    """The allocator's bytes for each resident part, the `pool` and the kernels' `workspace`."""
    process_bytes: int
    """How much the process's resident set, or the memory in use on the card, grew."""
    step_times: list[float]
    versions: dict[str, str]


class OutOfMemoryError(EngineError):
    """The device refused an allocation."""
