"""What memviz asks of a script's process, and what that answers."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.core.timeline import Timeline
from memviz.core.ways import Ways

STEADY = "steady"
REQUEST, REPORT, STOPPED = "request", "report", "stopped"
"""Files in the folder that the two share. A report's name ends in its process's number."""


@dataclass(frozen=True)
class Request:
    name: str
    steps: int | str | None = None
    plan: Plan | None = None
    gpu: str | None = None
    """The card that is stood in for."""
    cards: int = 1
    traced_for: str | None = None
    """The card whose kernels the graphs are to have, if it is not the device in use."""
    wants_graphs: bool = True
    """Without, a network is traced only to say what would help."""
    find_ways: Callable[[Graph, int, Any], Ways] | None = None
    """Takes a graph, the room, and a function that traces its model again with other options."""


class Shortage(NamedTuple):
    """A request that the card has refused."""

    where: str
    phase: str
    step: int
    asked_bytes: int
    allocated_bytes: int
    reserved_bytes: int


@dataclass
class Report:
    timeline: Timeline | None = None
    gpu: str = ""
    room_bytes: int | None = None
    steps: int = 0
    shortage: Shortage | None = None
    """The one that the script has not got over."""
    went_on: bool = False
    """Past that shortage, on a stand-in that grew."""
    doubts: list[str] = field(default_factory=list)
    """Sentences, each of which rules out a verdict."""
    worst_cases: list[str] = field(default_factory=list)
    """The lines at which a mask was taken to select everything."""
    remarks: list[str] = field(default_factory=list)
    graphs: dict[str, Graph] = field(default_factory=dict)
    untraced: dict[str, str] = field(default_factory=dict)
    ways: Ways | None = None
    has_worked: bool = False
    """It has called a module on the card, or gone backward."""
    is_compiled: bool = False
    refusal: str = ""
    """Why the plan could not be put on the script's model."""

    def doubt(self, sentence: str) -> None:
        self.doubts += [sentence] * (sentence not in self.doubts)

    def remark(self, sentence: str) -> None:
        self.remarks += [sentence] * (sentence not in self.remarks)


def without_real(error: Exception) -> str:
    """A failed trace's words, less the advice that `run` cannot take."""
    return re.sub(r"\. (Give|If it runs on real tensors, give) real=True.*", ".", str(error))
