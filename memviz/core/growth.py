"""How a number, such as a dimension, follows the batch and the sequence length."""

from collections.abc import Callable, Iterator
from fractions import Fraction
from functools import lru_cache
from itertools import combinations

from msgspec import Struct

from memviz.support.errors import ModelError
from memviz.support.units import MOST_BYTES

Point = tuple[int, int]
"""A batch and a length."""

CONSTANT = "1"
_FINEST = 8
"""A factor is in eighths at most, as a strided layer gives."""


def tile_rows(length: int) -> int:
    """Of the scores that each thread holds in PyTorch's attention on the CPU."""
    return min(256 if length >= 768 else 64 if length >= 192 else 32, length)


def tile_columns(length: int) -> int:
    return min(length, 512)


def _padded_to(grain: int) -> Callable[[int], int]:
    return lambda length: -(-length // grain) * grain


_SMOOTH: dict[str, Callable[[int], int]] = {
    CONSTANT: lambda _: 1,
    "L": lambda length: length,
    "L^2": lambda length: length * length,
}
CURVES = _SMOOTH | {
    **{f"L by {grain}": _padded_to(grain) for grain in (32, 64, 128)},
    "tile": lambda length: tile_rows(length) * tile_columns(length),
    "tile rows": tile_rows,
}
"""The ways to follow a length, simplest first. Graphs save their names."""


class Term(Struct, frozen=True, array_like=True):
    factor: float
    curve: str
    per_sample: bool

    def unit_at(self, batch: int, length: int) -> int:
        return CURVES[self.curve](length) * (batch if self.per_sample else 1)

    @property
    def is_sound(self) -> bool:
        return self.curve in CURVES and abs(self.factor) <= MOST_BYTES


Law = tuple[Term, ...]
"""A sum."""


class Lengths(Struct, frozen=True):
    """The sequence lengths at which a graph is that of its model."""

    least: int
    most: int
    below: str = ""
    above: str = ""
    """Why it holds no further."""


def value_of(law: Law, batch: int, length: int) -> int:
    return round(sum(term.factor * term.unit_at(batch, length) for term in law))


@lru_cache(maxsize=4096)
def exact_law(points: tuple[Point, ...], values: tuple[int, ...]) -> Law | None:
    """Two points settle a law of one or two terms, and the third must bear it out."""
    for law in _through_two(points, values, tuple(CURVES)):
        is_plain = all(term.factor * _FINEST % 1 == 0 for term in law)
        if is_plain and tuple(value_of(law, *point) for point in points) == values:
            return law
    return None


@lru_cache(maxsize=4096)
def closest_law(points: tuple[Point, ...], values: tuple[int, ...]) -> Law:
    """It is exact at the first point."""

    def error(law: Law) -> float:
        pairs = zip((value_of(law, *point) for point in points), values, strict=True)
        return sum(abs(own - value) / max(own, value, 1) for own, value in pairs)

    laws = _through_two(points, values, tuple(_SMOOTH))
    rising = (law for law in laws if all(term.factor >= 0 for term in law))
    if (law := exact_law(points, values) or min(rising, key=error, default=None)) is None:
        raise ModelError("a kernel's scratch does not grow evenly with the length")
    return law


def _through_two(
    points: tuple[Point, ...], values: tuple[int, ...], curves: tuple[str, ...]
) -> Iterator[Law]:
    """Single terms through the first point, then pairs through the first and the last."""
    kinds = (False, True) if len({batch for batch, _ in points}) > 1 else (False,)
    terms = [Term(1, curve, per_sample) for curve in curves for per_sample in kinds]
    units = {term: (term.unit_at(*points[0]), term.unit_at(*points[-1])) for term in terms}
    first, last = values[0], values[-1]

    def scaled(term: Term, dividend: int, divisor: int) -> Term:
        return Term(float(Fraction(dividend, divisor)), term.curve, term.per_sample)

    yield from ((scaled(term, first, units[term][0]),) for term in terms)
    for one, other in combinations(terms, 2):
        (a, c), (b, d) = units[one], units[other]
        if determinant := a * d - b * c:
            yield (
                scaled(one, first * d - last * b, determinant),
                scaled(other, last * a - first * c, determinant),
            )
