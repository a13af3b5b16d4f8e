"""What the harness asks of a framework's real run, and what the run answers."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from memviz.core.devices import Device
from memviz.core.errors import EngineError
from memviz.core.plan import Plan

COMPARED = {
    "loss": "the loss",
    "gradient": "the gradient of {}",
    "weight": "the weight {}",
    "statistics": "the statistic {}",
}
"""What a run leaves to be held against another run's, and how one of its arrays is called."""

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

    def leave(self, kind: str, arrays: Iterable[tuple[str, Any]]) -> None:
        """Put named arrays in the folder. Names may repeat, and None is no array."""
        keyed = {f"{at} {name}": each for at, (name, each) in enumerate(arrays) if each is not None}
        np.savez(self.folder / kind, **keyed)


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
