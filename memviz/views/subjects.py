"""What a view makes of the thing that it is given."""

from typing import Any

import pandas as pd

from memviz.core.graph import Graph
from memviz.core.plan import Plan
from memviz.core.run import Run
from memviz.core.timeline import Timeline
from memviz.measuring.measurement import Measurement
from memviz.models import trace
from memviz.simulation.profile import Profile, simulate
from memviz.sizing.fitting import Fit
from memviz.support.errors import UsageError

Planned = Graph | Profile | Fit | str
"""A graph, with or without a plan. Text names a network of the zoo, or a file."""
Timed = Planned | Timeline


def profile_of(subject: object, plan: Plan | None = None) -> Profile:
    subject = trace(subject) if isinstance(subject, str) else subject
    subject = subject.graph if isinstance(subject, Run) else subject
    subject = subject.profile if isinstance(subject, Fit) else subject
    if isinstance(subject, Profile):
        return subject if plan is None else simulate(subject.given, plan)
    if not isinstance(subject, Graph):
        raise unexpected(subject, "a Graph from `trace`, a Profile or a Fit")
    return simulate(subject, plan)


def timeline_of(subject: object) -> Timeline:
    subject = subject.timeline or subject if isinstance(subject, Measurement | Run) else subject
    if not isinstance(subject, Timed):
        raise unexpected(subject, "a Profile or a Timeline")
    return subject if isinstance(subject, Timeline) else profile_of(subject).timeline


def table_with(subject: object, source: str, *columns: str) -> pd.DataFrame:
    """The subject itself, if it is a table with these columns."""
    if not isinstance(subject, pd.DataFrame):
        raise unexpected(subject, f"a table from {source}")
    if missing := [name for name in columns if name not in subject]:
        raise UsageError(f"Expected a table from {source}. This one has no {', '.join(missing)}.")
    if subject.empty:
        raise UsageError("The table has no rows, so there is nothing to draw.")
    return subject


def unexpected(subject: Any, expected: str) -> UsageError:
    return UsageError(f"Expected {expected}, not a {type(subject).__name__}.")
