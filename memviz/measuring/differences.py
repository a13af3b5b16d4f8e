"""Holding the values that one run has left in its folder against another's."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from memviz.frameworks.trial import COMPARED


class Difference(NamedTuple):
    error: float | None
    """max|difference| / max|value|, or None where that is not finite."""
    where: str
    """The array that differs most."""


def differences(folder: Path, reference: Path) -> dict[str, Difference]:
    return {kind: _difference(folder, reference, kind) for kind in COMPARED}


def first_not_finite(folder: Path) -> str:
    """Such as "the gradient of fc.weight". Statistics may hold infinities, as masks do."""
    for kind, wording in COMPARED.items():
        for key, values in _arrays(folder, kind):
            if np.isnan(values).any() or (kind != "statistics" and np.isinf(values).any()):
                return wording.format(_name(key))
    return ""


def _difference(folder: Path, reference: Path, kind: str) -> Difference:
    ours, largest, scale, where = dict(_arrays(folder, kind)), 0.0, 0.0, ""
    for key, values in _arrays(reference, kind):
        found, expected = ours.get(key, np.zeros_like(values)), values.astype(np.float64)
        unequal = found != expected
        gap = float(np.abs(found[unequal] - expected[unequal]).max(initial=0))
        if not np.isfinite(gap):
            return Difference(None, COMPARED[kind].format(_name(key)))
        if gap > largest:
            largest, where = gap, COMPARED[kind].format(_name(key))
        scale = max(scale, float(np.abs(expected[np.isfinite(expected)]).max(initial=0)))
    return Difference(largest / (scale or 1.0), where)


def _arrays(folder: Path, kind: str) -> Iterator[tuple[str, NDArray[Any]]]:
    if (path := folder / f"{kind}.npz").exists():  # a framework that is only read leaves none
        with np.load(path) as arrays:
            yield from arrays.items()


def _name(key: str) -> str:
    return key.partition(" ")[2]
