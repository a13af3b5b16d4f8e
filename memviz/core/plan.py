"""Plans, and what each was made for.

A pickled model under a plan names these classes here, and has a Setting's fields in this order.
"""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from msgspec import Struct, structs

from memviz.core.fingerprint import Fingerprint, first_difference, may_be_absent, never_run
from memviz.core.formats import open_record, save_record
from memviz.core.setup import Setup
from memviz.core.workload import OPTIONS, blocked_by
from memviz.support.errors import PlanError, listing
from memviz.support.files import FilePath, read_json

Name = TypeVar("Name", int, str)
"""Of an operator: its position in a graph, or its key."""


class Setting(Struct, frozen=True, omit_defaults=True):
    """The sizes and the Setup that a plan was made for. None is not known."""

    batch: int | None = None
    dtype: str | None = None
    capacity: int | float | str | None = None
    """What it was fitted to, or shown against."""
    gpu: str | None = None
    allocator: str | None = None
    """Another rule than the framework's own. `simulate` follows it too."""
    length: int | None = None
    sharding: str | None = None
    cards: int | None = None
    setup: Setup | None = None
    chosen: dict[str, Any] = {}
    example: str = ""
    """As its graph has these two."""

    def carried(self, stated: Mapping[str, Any], example: str) -> dict[str, Any]:
        """The options that come with the plan, but for those `stated` or given by other inputs."""
        blocked = blocked_by(stated)
        if example and self.example and example != self.example:
            blocked |= {"batch", "length"}
        own = (name for name, option in OPTIONS.items() if option.carried and name not in blocked)
        return {name: self.chosen[name] for name in own if name in self.chosen}


@dataclass(frozen=True, repr=False)
class Plan:
    """The forward operators that run again during backward. `Plan()` keeps everything.

    Equal plans give equal figures at equal sizes. `setting` has the sizes of each.
    """

    recomputed: frozenset[str] = frozenset()
    """Operator keys: see `operator_keys`."""
    fingerprint: Fingerprint | None = field(default=None, compare=False)
    strategy: str = field(default="", compare=False)
    """What chose the plan, for legends and tables."""
    checkpoints: tuple[str, ...] | None = field(default=None, compare=False)
    """Of a what-if plan alone: the tensors to keep and recompute from, by the framework's names."""
    segments: tuple[tuple[str, ...], ...] = ()
    """Of a plan of whole modules alone: the paths of the modules within each checkpoint."""
    idle: frozenset[str] = field(default=frozenset(), compare=False)
    """Of `recomputed`, those that nothing will ask for again, so that a replay need not prepare."""
    shortfall: str = field(default="", compare=False)
    """What `apply` must say, where it cannot reach the peak of those checkpoints."""
    setting: Setting = field(default=Setting(), compare=False)
    kept: frozenset[str] = frozenset()
    """The keys of the operators within `segments` whose results their checkpoints keep."""
    is_bare: bool = False
    """Whether those are `torch.utils.checkpoint` alone, without what exported code checks."""

    def __repr__(self) -> str:
        chosen_by = f" ({self.strategy})" if self.strategy else ""
        summary = f"{len(self.recomputed)} operators recomputed"
        if self.checkpoints is None:
            return f"<Plan{chosen_by}: {summary}>"
        kept = listing(self.checkpoints, most=3) or "the inputs"
        return f"<Plan{chosen_by}, what-if: {summary} from {kept}>"

    @cached_property
    def replayed(self) -> frozenset[str]:
        return self.recomputed - self.idle

    def as_applied(self) -> "Plan":
        """As `apply` follows it: operator by operator, without checkpoints."""
        setting = structs.replace(self.setting, allocator=None)
        plain = replace(self, segments=(), kept=frozenset(), is_bare=False)
        return replace(plain, shortfall="", setting=setting)

    def departure_from(self, fingerprint: Fingerprint, keys: Set[str]) -> str:
        """If it was made for another run of this model, how this run differs."""
        own = self.fingerprint
        if own is None or not fingerprint.execution or own.wiring != fingerprint.wiring:
            return ""
        missing = never_run(self._lacking(keys))
        if own.execution == fingerprint.execution:
            return missing
        if own.operators and fingerprint.operators:
            return first_difference(own.operators, fingerprint.operators) or missing
        return missing or "runs other operators"

    def check(self, fingerprint: Fingerprint, keys: Iterable[str]) -> None:
        """Raise a `PlanError` that says what differs, unless the plan was made for this model."""
        if self.fingerprint and self.fingerprint.wiring != fingerprint.wiring:
            difference = self.fingerprint.differences(fingerprint)
        elif missing := self._lacking(keys):
            difference = f"this one has no operator {listing(sorted(missing), most=3)}"
        else:
            return
        raise for_another_model(difference)

    def _lacking(self, keys: Iterable[str]) -> list[str]:
        absent = self.recomputed.difference(
            keys, self.fingerprint.optional if self.fingerprint else ()
        )
        return [key for key in absent if not may_be_absent(key)]

    def save(self, path: FilePath) -> None:
        save_record(path, "plan", self)

    @classmethod
    def load(cls, path: FilePath) -> "Plan":
        return open_record(read_json(path), path, "plan", cls)


def as_plan(plan: Plan | FilePath) -> Plan:
    """The plan itself, or the one saved at a path."""
    if isinstance(plan, Plan):
        return plan
    if isinstance(plan, str) or hasattr(plan, "__fspath__"):
        return Plan.load(plan)
    raise PlanError(f"Expected a Plan or the path of a saved one, not a {type(plan).__name__}.")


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


def for_another_model(difference: str) -> PlanError:
    return PlanError(f"The plan is for another model: {difference}. Plan this model itself.")


def unsafe_to_recompute(name: str, reason: str) -> PlanError:
    return PlanError(f"The plan recomputes {name!r}, which must not run twice: it {reason}.")
