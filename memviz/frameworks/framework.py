"""What memviz asks of a framework. Only `accepts`, `trace` and `trainer` have no default."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

from memviz.core.graph import Graph
from memviz.core.optimizers import ADAMW_8_BIT, FUSED_ADAMW
from memviz.core.plan import Plan
from memviz.core.setup import FRAMEWORK_TITLES
from memviz.core.workload import OPTIONS, Workload, stated_among
from memviz.frameworks.script.reports import Report, Request
from memviz.frameworks.trial import Trainer, Trial
from memviz.support.cards import Card, card_named
from memviz.support.devices import Device, NoCardError, card, cards, processor, stand_in_for
from memviz.support.errors import DeviceError, PlanError, UsageError


class Framework(ABC):
    name: str
    """Of its folder."""
    traces_optimizers = False

    @property
    def title(self) -> str:
        return FRAMEWORK_TITLES[self.name]

    @abstractmethod
    def accepts(self, model: object) -> bool:
        """Whether this object of the framework's is a model."""

    @abstractmethod
    def trace(self, workload: Workload) -> Graph: ...

    @abstractmethod
    def trainer(self, workload: Workload, trial: Trial) -> Trainer: ...

    def trace_all(self, workloads: Sequence[Workload]) -> Iterator[Graph]:
        """For a framework that traces several workloads faster together."""
        return map(self.trace, workloads)

    def settled(self, workload: Workload) -> Workload:
        """The workload with all made explicit that a child process could not know."""
        return workload

    def varied(self, workload: Workload) -> Workload:
        """With the model as the options that change it would have it, and without those."""
        return workload

    def chunk_loss(self, model: Any) -> Any:
        raise UsageError(f"memviz cannot chunk the loss of a model from {self.title}.")

    def apply(self, workload: Workload, plan: Plan) -> Any:
        raise self.cannot_apply()

    def planned_text(self, workload: Workload, plan: Plan) -> str:
        """The planned model as a symbol file."""
        raise UsageError(f"Only MXNet has symbol files, and this is a {self.title} model.")

    def forward_seconds(self, workload: Workload, graph: Graph, trial: Trial) -> list[float]:
        raise UsageError(f"memviz cannot time single {self.title} operators, so not calibrate.")

    def watching(self, request: Request) -> AbstractContextManager[Report]:
        """Of the training that goes on in this process meanwhile."""
        raise UsageError(f"memviz cannot record {self.title}.")

    def require_support(self, card: Device) -> None:
        """Raise a `DeviceError` that says why, if the card cannot be used."""
        raise DeviceError(f'memviz measures {self.title} on the CPU only. Use device="cpu".')

    def require_options(self, workload: Workload) -> None:
        known = {name for name, option in OPTIONS.items() if option.is_for(self.name)}
        if unknown := set(stated_among(workload.options)) - known:
            raise UsageError(
                f"{', '.join(sorted(unknown))} has no meaning for a model from {self.title}. "
                f"Its options are {', '.join(sorted(known))}."
            )
        is_pytorchs = workload.optimizer in (FUSED_ADAMW, ADAMW_8_BIT)
        if (is_pytorchs or callable(workload.optimizer)) and not self.traces_optimizers:
            raise UsageError(
                f"That optimizer is PyTorch's. For a model from {self.title}, give the optimizer "
                "by its name: sgd, momentum, adam or adamw."
            )
        is_whole = callable(workload.optimizer) or workload.optimizer == ADAMW_8_BIT
        if is_whole and workload.master_weights:
            raise UsageError(
                "master_weights goes with the name of one of PyTorch's own optimizers. Any other "
                "makes its own."
            )

    def cannot_apply(self) -> PlanError:
        return PlanError(
            f"memviz reads {self.title} graphs but does not rewrite them, so a plan on one is a "
            "what-if figure that cannot be applied or measured. `plan.checkpoints` names the "
            f"tensors to keep, for {self.title}'s own recomputation."
        )

    def choose_device(self, device: str, gpu: str | None = None) -> tuple[Device, str]:
        """The device to run on and, where `auto` passes over a card, the reason."""
        if device == "cpu":
            return processor(), ""
        if gpu:
            return self._card_or_stand_in(device, card_named(gpu)), ""
        try:
            found = card("cuda" if device == "auto" else device)
            self.require_support(found)
        except DeviceError as error:
            if device != "auto":
                raise
            return processor(), "" if isinstance(error, NoCardError) else str(error)
        return found, ""

    def _card_or_stand_in(self, device: str, wanted: Card) -> Device:
        """A real card serves if it is of that kind, or is asked for by `device`."""
        with suppress(DeviceError if device == "auto" else NoCardError):
            alike = (each for each in cards() if each.is_a(wanted))
            if found := next(alike, None) if device == "auto" else card(device):
                self.require_support(found)
                return found
        return stand_in_for(wanted)
