"""Memory that a device spends and that shapes cannot tell."""

import math
from dataclasses import dataclass
from fractions import Fraction

from memviz.support.errors import UsageError
from memviz.support.units import Size, parse_size


@dataclass(frozen=True)
class Allowance:
    """Assumed, never predicted or measured. `docs/glossary.md` has the reasons for the defaults."""

    context: Size = "768MiB"
    """The CUDA context, with the libraries' kernels and handles."""
    workspace: Size = "1GiB"
    """Scratch space for convolutions."""
    rounding: float = 0.01
    """What the allocator's rounding adds, as a share of all that it hands out."""

    def __post_init__(self) -> None:
        if not 0 <= self.rounding < 1:
            raise UsageError(f"The rounding allowance is a share from 0 to 1, not {self.rounding}.")
        self.parts(0)

    @classmethod
    def of(cls, allowance: "Allowance | Size | None") -> "Allowance":
        """The default for None; for one size, that much and no more."""
        if allowance is None:
            return cls()
        return allowance if isinstance(allowance, Allowance) else cls(allowance, 0, 0.0)

    def parts(self, total_bytes: int) -> dict[str, int]:
        return {
            "context": parse_size(self.context, least=0),
            "workspace": parse_size(self.workspace, least=0),
            "rounding": math.ceil(total_bytes * Fraction(self.rounding)),
        }

    def room(self, capacity: int) -> int:
        """The most `total_bytes` that fit in `capacity` beside the allowance."""
        return max(
            math.floor((capacity - sum(self.parts(0).values())) / (1 + Fraction(self.rounding))), 0
        )
