"""Operators that may run again only in the company of others, or not at all."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

Name = TypeVar("Name")
"""Of an operator: its position in a graph, or its key."""


def unaccompanied(
    recomputed: Iterable[Name], companions: Mapping[Name, Iterable[Iterable[Name]]]
) -> set[Name]:
    """Those that must be kept, because none of their groups of companions is recomputed whole."""
    chosen, kept = set(recomputed), set[Name]()
    while lacking := {
        operator
        for operator in chosen.intersection(companions)
        if not any(map(chosen.issuperset, companions[operator]))
    }:
        chosen -= lacking
        kept |= lacking
    return kept
