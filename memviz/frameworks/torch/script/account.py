"""What is made of all that a `Watch` sees: laps, graphs, and at last the Report."""

import _thread
import copy
import signal
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch

from memviz.core.timeline import BACKWARD, EVALUATION, LOADING, OPTIMIZER
from memviz.frameworks import standin
from memviz.frameworks.script.frames import users_line, whole_line
from memviz.frameworks.script.reports import Report, Request, Shortage, without_real
from memviz.frameworks.torch import private
from memviz.frameworks.torch.script.laps import Laps
from memviz.frameworks.torch.script.meters import CardMeter, HostMeter
from memviz.frameworks.torch.script.networks import Network, Networks
from memviz.support.collector import without_collecting
from memviz.support.errors import MemvizError

_LEAST_STEPS, _MOST_STEPS = 3, 20
_MANY_PASSES = 4
"""With so many to a step, two steps show all that three would."""
_MOST_GRAPHS = 4
_LONGEST_LAP, _LONGEST_IN_LOADING = 10, 0.2
"""In seconds."""
_GRAPHS = "memviz.frameworks.torch.script.graphs"
"""It brings the whole tracer, which a process that trains nothing can do without."""


class Account:
    def __init__(self, request: Request, *, from_now: bool = False) -> None:
        """`from_now` is for a process that has a past, and goes on afterwards."""
        self.request, self._from_now = request, from_now
        self.report, self.networks, self.patches = Report(), Networks(), ExitStack()
        self.laps: Laps | None = None
        self.phase, self.line, self.awaits_backward = LOADING, "", False
        self.is_paused, self.is_early = False, True
        self.shortages = 0
        """Since the last step."""
        self.listener: Callable[[str], None] = lambda event: None
        """Is told of each "call" of a network, each "step" and each "shortage"."""
        self._passes, self._lap_start, self._is_closed = 0, time.monotonic(), False
        self._has_evaluated = self.updates_in_backward = False
        self._again: tuple[str, Callable[..., Any]] | None = None
        """A network's name and its tracer, which holds it alive. So only after a shortage."""
        private.when_cuda_starts(self._use_the_card)
        if not (self.laps or request.gpu or torch.cuda.device_count()):
            self._use(HostMeter())
        self._end_long_laps()

    @property
    def device(self) -> str:
        return self.laps.meter.kind if self.laps else "cpu"

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For our own work, which the hooks and the script's modes must not see."""
        before, self.is_paused = self.is_paused, True
        try:
            with private.without_torch_function():
                yield
        finally:
            self.is_paused = before

    def mark(self, phase: str, path: str = "") -> None:
        if self.laps and not self._is_closed:
            if (
                phase != LOADING
                and isinstance(meter := self.laps.meter, HostMeter)
                and meter.is_resting
            ):
                self.end_lap(meanwhile=meter.wake)
            line = users_line() if path and self.device == "cpu" else ""
            self.laps.meter.mark(phase, path, line or self.line)

    def begin_call(self, module: Any, network: Network | None) -> None:
        self.line = users_line()
        if network and (weight := next(module.parameters(), None)) is not None:
            self.report.has_worked |= weight.is_cuda
            self._follow(weight.device, network.name)
            self.listener("call")
        if self.phase == EVALUATION and self.laps and not self._has_evaluated:
            self._has_evaluated = self.laps.keeps_this_one = True

    def end_backward(self) -> None:
        self._passes, self.report.has_worked = self._passes + 1, True
        self.got_through(BACKWARD)
        updates_by_hand = not (self.networks.optimizers or self._from_now)
        if updates_by_hand or self.updates_in_backward:
            self.phase = LOADING
            self.mark(LOADING)
            self.end_step(None)

    def end_step(self, optimizer: Any) -> None:
        self.report.steps += 1
        self.got_through(OPTIMIZER)
        self.shortages = 0
        self._has_evaluated &= not self.is_early  # the first after the early steps is kept too
        if self.laps:
            self.end_lap(is_step=True)
            for network in self.networks.all if self.is_early else ():
                own = self.networks.optimizers_of(network)
                if optimizer is None or optimizer in own:
                    network.last_step = len(self.laps.meter.recording)
                    network.optimizers = own if network.largest else []
        is_steady = self.is_early and self.laps and self._has_settled(self.laps)
        if is_steady or self.report.steps >= _MOST_STEPS:
            self.is_early = False
            if self.laps:
                self.laps.is_early = False
        self._passes = 0
        self.listener("step")
        if not self.is_early and self.request.steps is None:
            self.trace_the_trained()

    def end_lap(self, **options: Any) -> Any:
        assert self.laps
        with self.paused(), without_collecting():
            figures = self.laps.end_lap(**options)
            self._lap_start = time.monotonic()
        return figures

    def got_through(self, *phases: str) -> None:
        shortage = self.report.shortage
        if shortage and shortage.phase in phases and not self.report.went_on:
            self.report.shortage = self._again = None
            said = f"It ran out of memory at {shortage.where}, and went on."
            self.report.remark(said)

    def note_shortage(self, asked: int) -> None:
        if not (self.report.went_on or self._is_closed):
            held = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
            where, step = whole_line() or self.line, self.report.steps + 1
            self.report.shortage = Shortage(where, self.phase, step, asked, *held)
            self.shortages += 1

    def trace_the_trained(self) -> None:
        if self.laps and any(each.last_step and each.largest for each in self.networks.all):
            self.end_lap(meanwhile=self._trace)

    def close(self) -> Report:
        report, laps = self.report, self.laps
        self._is_closed = self.is_paused = True
        self.patches.close()
        if laps is None:
            return report
        report.timeline = laps.close(self.request.name)
        self._trace(is_over=True)
        for network in self.networks.all if report.timeline else ():
            if graph := report.graphs.get(network.name):
                within = import_module(_GRAPHS).within
                report.graphs[network.name] = within(
                    graph, report.timeline, network.last_step, self.request.plan
                )
        self._find_ways()
        report.is_compiled = private.has_compiled()
        if (log := standin.log()) and (sizes := log.assumed_sizes()):
            report.remark(f"Assumed, since only a card knows it: {'; '.join(sizes)}.")
        return report

    def abandon(self) -> None:
        """In a forked process, such as a loader's worker."""
        self._is_closed = self.is_paused = True
        if self.laps and self.device == "cpu":
            self.laps.meter.close()
        self.laps = None

    def _find_ways(self) -> None:
        """For the network with most weights, if the card has run short before any evaluation."""
        report, find = self.report, self.request.find_ways
        if not (find and self._again and report.room_bytes and report.shortage):
            return
        (name, again), self._again = self._again, None
        if report.shortage.phase != EVALUATION:
            retrace = partial(
                import_module(_GRAPHS).with_options, graph := report.graphs[name], again
            )
            try:
                report.ways = find(graph, report.room_bytes, retrace)
                if self.request.plan:
                    report.remark("The ways out start from the model without that plan.")
            except Exception as error:  # the report must not be lost for their sake
                report.remark(f"The ways out could not be ranked: {error!r}.")

    def _has_settled(self, laps: Laps) -> bool:
        """Every optimizer has its state, and a round of their steps has added nothing."""
        counts = list(self.networks.optimizers.values()) or [self.report.steps]
        each_round = round(self.report.steps / max(min(counts), 1))
        if min(counts) < 2 or not laps.has_stopped_growing(each_round):
            return False
        if self.networks.vary:
            return self.report.steps >= _MOST_STEPS // 2 and laps.has_same_peak(each_round)
        return self._passes >= _MANY_PASSES or (
            min(counts) >= _LEAST_STEPS and laps.has_same_peak(each_round)
        )

    def _trace(self, *, is_over: bool = False) -> None:
        seen = [e for e in self.networks.all if e.largest or (e.open and is_over)]
        seen = [e for e in seen if e.last_step or (is_over and not self.report.steps)]
        seen.sort(key=lambda each: -sum(map(torch.numel, each.trained())))
        for network in seen:
            if not (self.request.wants_graphs or self.report.shortage):
                network.let_go()
                continue
            try:
                if len(self.report.graphs.keys() - {network.name}) >= _MOST_GRAPHS:
                    raise MemvizError(f"Only {_MOST_GRAPHS} networks of a script are traced.")
                optimizers = network.optimizers or self.networks.optimizers_of(network)
                gpu = self.request.gpu or self.request.traced_for
                trace = partial(import_module(_GRAPHS).traced, copy.copy(network), optimizers)
                trace = partial(trace, "cuda" if gpu else self.device, gpu)
                self.report.graphs[network.name] = trace({})
                if self.report.shortage and not self._again:
                    self._again = network.name, trace
            except Exception as error:  # the script must not fail for our sake
                self.report.untraced[network.name] = f"{network.name}: {without_real(error)}"
            network.let_go()

    def _follow(self, device: Any, name: str) -> None:
        if device.type == "cpu" and not (self.laps or self.request.gpu):
            self._use(HostMeter())
        elif device.type == "cuda" and self.laps and isinstance(self.laps.meter, CardMeter):
            meter = self.laps.meter
            meter.index = device.index if meter.index is None else meter.index
            if device.index != meter.index:
                self.report.remark(f"Only cuda:{meter.index} is shown.")
        elif device.type not in ("cpu", "meta"):
            self.report.doubt(f"{name} is on {device.type}, which memviz cannot watch.")

    def _use(self, meter: CardMeter | HostMeter) -> None:
        if self.laps:
            self.laps.meter.close()
        self.laps = Laps(meter, lambda: self.networks.known(meter.kind))
        if isinstance(meter, HostMeter):
            start = getattr(*private.StartsProfiler)

            def give_way(*args: Any, **kwargs: Any) -> Any:
                self._give_way(meter)
                return start(*args, **kwargs)

            self.patches.enter_context(patch.object(*private.StartsProfiler, give_way))

    def _give_way(self, meter: HostMeter) -> None:
        """There is one profiler, and the script's own use of it goes first."""
        if self.laps and self.laps.meter == meter and not meter.has_given_way:
            self.end_lap(meanwhile=lambda: setattr(meter, "has_given_way", True))
            said = f"The script starts a profiler at {users_line()}, and nothing later is recorded."
            self.report.doubt(said)

    def _use_the_card(self) -> None:
        if self._is_closed or (self._from_now and self.laps and self.networks.all):
            return
        self._use(CardMeter(self.patches, from_now=self._from_now))
        private.on_out_of_memory(_weakly(self))
        free, _ = torch.cuda.mem_get_info()
        self.report.room_bytes = free + torch.cuda.memory_reserved()
        self.report.gpu = self.request.gpu or torch.cuda.get_device_name()

    def _end_long_laps(self) -> None:
        """A lap ends only in the script's thread, so a clock interrupts that as a signal would."""
        number = getattr(signal, "SIGURG", None) or signal.SIGBREAK  # type: ignore[attr-defined]
        is_over = threading.Event()

        def end(*_: Any) -> None:
            if self.laps and not self.is_paused and private.current_backward() < 0:
                with private.without_modes():
                    self.end_lap(is_busy=self.phase == LOADING)

        def tick() -> None:
            while not is_over.wait(_LONGEST_IN_LOADING / 2):
                is_short = self.phase == LOADING and self.device == "cpu"
                longest = _LONGEST_IN_LOADING if is_short else _LONGEST_LAP
                if time.monotonic() - self._lap_start > longest and not self.is_paused:
                    _thread.interrupt_main(number)

        with suppress(ValueError):  # this is not the main thread
            self.patches.callback(signal.signal, number, signal.signal(number, end))
            self.patches.callback(is_over.set)
            threading.Thread(target=tick, daemon=True).start()


def _weakly(account: Account) -> Callable[..., None]:
    """PyTorch keeps an observer for good."""
    reference = weakref.ref(account)

    def observe(_card: int, asked: int, *_: int) -> None:
        if own := reference():
            own.note_shortage(asked)

    return observe
