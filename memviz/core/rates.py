"""How fast a device does each kind of work, for estimates of time."""

from enum import StrEnum
from functools import cache
from typing import Annotated

from msgspec import Meta, Struct

from memviz.support.cards import Card

Positive = Annotated[float, Meta(ge=1e-12, le=1e24)]


class Work(StrEnum):
    """The first three are rated in FLOPs, and the others in the bytes that they read and write."""

    PRODUCT = "product"
    CONVOLUTION = "convolution"
    ATTENTION = "attention"
    COPY = "copy"
    """And any arithmetic that keeps up with memory, such as a sum or a ReLU."""
    FUNCTION = "function"
    """Such as an exponential, a GELU or a softmax."""
    NORM = "norm"
    BATCH_NORM = "batch norm"
    POOL = "pool"
    DRAW = "draw"
    LAYOUT = "layout"
    """What a convolution does beside its arithmetic. It is all the time of a depthwise one."""


ARITHMETIC = (Work.PRODUCT, Work.CONVOLUTION, Work.ATTENTION)


class Rates(Struct, frozen=True):
    device: str
    """Worded to follow "on"."""
    per_second: dict[Work, Positive]
    """In float32."""
    narrow: dict[Work, Positive]
    """The same for arithmetic in 16 bits."""
    python: Positive
    """The seconds that the host takes for one small operator of a model."""
    launch: float = 0
    """What starting a kernel takes on the host, and again on the GPU. 0 on the CPU."""

    def of(self, work: Work, *, is_narrow: bool = False) -> float:
        return self.narrow[work] if is_narrow and work in self.narrow else self.per_second[work]

    @property
    def is_sound(self) -> bool:
        return self.per_second.keys() == set(Work) and 0 <= self.launch < 1


USUAL_CPU = Rates(
    "a usual CPU",
    {
        Work.PRODUCT: 120e9,
        Work.CONVOLUTION: 150e9,
        Work.ATTENTION: 70e9,
        Work.COPY: 30e9,
        Work.FUNCTION: 10e9,
        Work.NORM: 15e9,
        Work.BATCH_NORM: 10e9,
        Work.POOL: 2e9,
        Work.DRAW: 1e9,
        Work.LAYOUT: 10e9,
    },
    {},
    python=10e-6,
)
"""Two cores with AVX2, for a graph that has no calibration."""

_REACHED = {
    Work.PRODUCT: 0.75,
    Work.CONVOLUTION: 0.7,
    Work.ATTENTION: 0.55,
    Work.COPY: 0.85,
    Work.FUNCTION: 0.8,
    Work.NORM: 0.6,
    Work.BATCH_NORM: 0.45,
    Work.POOL: 0.35,
    Work.DRAW: 0.6,
    Work.LAYOUT: 0.45,
}
"""The share of a card's published rate that its kernels are taken to reach."""
_PYTHON_SECONDS, _LAUNCH_SECONDS = 9e-6, 4e-6
_FIRST_WITH_TF32 = (8, 0)


@cache
def rates_of(card: Card) -> Rates:
    wide, narrow = (1e12 * each for each in card.tflops)
    peaks = dict.fromkeys(Work, 1e9 * card.gb_per_second) | dict.fromkeys(ARITHMETIC, wide)
    if card.capability >= _FIRST_WITH_TF32:  # by default only cuDNN uses that
        peaks[Work.CONVOLUTION] = max(wide, narrow / 2)
    return Rates(
        f"one {card.name}",
        {work: _REACHED[work] * peak for work, peak in peaks.items()},
        {work: _REACHED[work] * narrow for work in ARITHMETIC},
        _PYTHON_SECONDS,
        _LAUNCH_SECONDS,
    )
