"""Plans, and the keys and fingerprints that tie one to its model."""

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from msgspec import Struct

from memviz.core.errors import PlanError, listing
from memviz.core.files import FilePath, open_record, read_json, save_record


def operator_keys(operators: Iterable[tuple[str, str]]) -> list[str]:
    """A key `scope:kind#occurrence` for each (name, kind), given in execution order.

    Digits are left out of the scope: frameworks number names afresh each time a model is built.
    """
    seen: Counter[str] = Counter()
    keys = []
    for name, kind in operators:
        family = f"{re.sub(r'[0-9]+', '', name)}:{kind}"
        keys.append(f"{family}#{seen[family]}")
        seen[family] += 1
    return keys


def digest(description: object) -> str:
    return hashlib.sha256(repr(description).encode()).hexdigest()[:16]


class Fingerprint(Struct, frozen=True, omit_defaults=True):
    """What a model is made of and how it is wired, whatever its shapes."""

    kinds: tuple[tuple[str, int], ...]
    wiring: str
    execution: str = ""
    """Where one model can run as other operators (autocast, another device): which ones ran."""

    @classmethod
    def of(cls, operators: Sequence[tuple[str, Sequence[int]]]) -> "Fingerprint":
        """From each operator's kind and the positions of the operators that feed it."""
        wiring = [(kind, list(sources)) for kind, sources in operators]
        kinds = Counter(kind for kind, _ in operators)
        return cls(tuple(sorted(kinds.items())), digest(wiring))

    def differences(self, model: "Fingerprint") -> str:
        planned, actual = Counter(dict(self.kinds)), Counter(dict(model.kinds))
        counts = [
            f"{planned[kind]} {kind} where this one has {actual[kind]}"
            for kind in sorted(planned | actual)
            if planned[kind] != actual[kind]
        ]
        if counts:
            return f"its model has {listing(counts, most=5)}"
        return "its model has the same operators, wired differently"


@dataclass(frozen=True, repr=False)
class Plan:
    """The forward operators that run again during backward. `Plan()` keeps everything."""

    recomputed: frozenset[str] = frozenset()
    """Operator keys: see `operator_keys`."""
    fingerprint: Fingerprint | None = field(default=None, compare=False)
    strategy: str = field(default="", compare=False)
    """What chose the plan, for legends and tables."""
    checkpoints: tuple[str, ...] | None = field(default=None, compare=False)
    """Of a what-if plan alone: the tensors to keep and recompute from, by the framework's names."""

    def __repr__(self) -> str:
        chosen_by = f" ({self.strategy})" if self.strategy else ""
        summary = f"{len(self.recomputed)} operators recomputed"
        if self.checkpoints is None:
            return f"<Plan{chosen_by}: {summary}>"
        kept = listing(self.checkpoints, most=3) or "the inputs"
        return f"<Plan{chosen_by}, what-if: {summary} from {kept}>"

    def departs_from(self, fingerprint: Fingerprint) -> bool:
        """Whether it was made for this model, but for a run of it with other operators."""
        if (own := self.fingerprint) is None or not fingerprint.execution:
            return False
        return own.wiring == fingerprint.wiring and own.execution != fingerprint.execution

    def check(self, fingerprint: Fingerprint, keys: Iterable[str]) -> None:
        """Raise a `PlanError` that says what differs, unless the plan was made for this model."""
        if self.fingerprint not in (None, fingerprint):
            assert self.fingerprint is not None
            difference = self.fingerprint.differences(fingerprint)
        elif missing := self.recomputed.difference(keys):
            difference = f"this one has no operator {listing(sorted(missing), most=3)}"
        else:
            return
        raise for_another_model(difference)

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


def for_another_model(difference: str) -> PlanError:
    return PlanError(f"The plan is for another model: {difference}. Plan this model itself.")


def unsafe_to_recompute(name: str, reason: str) -> PlanError:
    return PlanError(f"The plan recomputes {name!r}, which must not run twice: it {reason}.")
