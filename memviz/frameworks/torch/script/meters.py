"""The allocations of a running script, on a card or on the CPU, one lap at a time."""

import gc
import threading
import weakref
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import lru_cache
from itertools import zip_longest
from operator import attrgetter
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from memviz.core.timeline import BACKWARD, FORWARD, LOADING, Timeline, Use
from memviz.frameworks.recording import GAP, Recording, Site
from memviz.frameworks.script.frames import is_users, line_named
from memviz.frameworks.snapshot import Replay
from memviz.frameworks.torch import private
from memviz.frameworks.torch.storages import address_of
from memviz.iteration.extras import WORKSPACE_SIZES

Known = Mapping[int, tuple[int, Site]]
"""By address, the bytes and the meaning of tensors that are there at the end of a lap."""

AGAIN = FORWARD + BACKWARD
"""The phase of a module that is called within the backward pass."""

_MOST_EVENTS = 400_000
"""In one lap on a card. The earliest are dropped."""
_WORKSPACE = Site("cuBLAS", role=Use.WORKSPACE)
_ROLES = {"_apply": Use.WEIGHT, "_unpack": Use.RECOMPUTED, "unpack": Use.RECOMPUTED}
"""By a function on the stack: `module.to`, and a plan's replay."""
_MARK_BYTES = 4099
"""On the CPU, an allocation of this odd size that is freed at once shows where a mark falls."""
_PREPARED = Site("the prepared data", LOADING)
_MARK = "memviz\t"


class Figures(NamedTuple):
    """The first two are the most so far, and the last counts the allocations so far."""

    allocated: int = 0
    reserved: int = 0
    live: int = 0
    made: int = 0


@lru_cache(maxsize=1 << 14)
def _site(mark: str, line: str = "") -> Site:
    """A mark has the phase, the module and the user's line."""
    phase, path, marked_line = mark.removeprefix(_MARK).split("\t")
    name = ": ".join(filter(None, (path, line or marked_line))) or phase
    is_again = phase == AGAIN
    return Site(name, BACKWARD if is_again else phase, Use.RECOMPUTED if is_again else None)


class CardMeter:
    """Reads the history that PyTorch's allocator keeps."""

    kind = "cuda"

    def __init__(self, patches: ExitStack, *, from_now: bool) -> None:
        self.index: int | None = None
        self._replay, self._most = Replay(self._site_of), Figures()
        self._sites: dict[tuple[str, str, Use | None], Site] = {}
        if from_now:
            torch.cuda.reset_peak_memory_stats()
        reset = getattr(*private.ResetsPeak)  # a script may, to print a step's own peak
        patches.enter_context(
            patch.object(*private.ResetsPeak, lambda n: (self.end(), reset(n))[1])
        )
        self.mark(LOADING)

    @property
    def recording(self) -> Recording:
        return self._replay.recording

    def mark(self, phase: str, path: str = "", line: str = "") -> None:
        """For what this thread allocates from now on."""
        private.note_allocations(f"{_MARK}{phase}\t{path}\t{line}")

    def begin(self) -> None:
        private.record_memory_history(
            context="alloc", stacks="python", max_entries=_MOST_EVENTS, clear_history=True
        )

    def end(self) -> Figures:
        stats = private.cuda_memory_stats(self._device)
        allocated, reserved = (stats[f"{each}_bytes"]["all"] for each in ("allocated", "reserved"))
        most = max(self._most.allocated, allocated["peak"]), max(self._most[1], reserved["peak"])
        self._most = Figures(*most, allocated["current"], stats["allocation"]["all"]["allocated"])
        return self._most

    def lap(self) -> Any:
        return private.memory_snapshot()

    def close(self) -> None:
        private.record_memory_history(None)
        private.note_allocations("")

    def play(self, lap: Any, known: Known) -> None:
        """A workspace is told by its size, and by outlasting the lap after the one that made it."""
        start, sites = len(self.recording), {at: site for at, (_, site) in known.items()}
        if lap["segments"] or lap["device_traces"][self._device]:
            self._replay.play(lap, self._device, {})
        blocks = (block for segment in lap["segments"] for block in segment["blocks"])
        sized = {each["address"] for each in blocks if each["requested_size"] in WORKSPACE_SIZES}
        old = self.recording.live(start)
        spaces = (at for at in sized & old.keys() if old[at][1].phase != LOADING)
        self.recording.rename(dict.fromkeys(spaces, _WORKSPACE) | sites)

    def timeline(self, name: str) -> Timeline:
        self._replay.most_reserved = max(self._replay.most_reserved, self._most.reserved)
        return self._replay.timeline(name)

    @property
    def _device(self) -> int:
        return torch.cuda.current_device() if self.index is None else self.index

    def _site_of(self, frames: Any, mark: str) -> Site:
        own = next((each for each in frames if is_users(each["filename"])), None)
        line = line_named(own["filename"], own["line"]) if own else ""
        role = next((_ROLES[e["name"]] for e in frames if e["name"] in _ROLES), None)
        if (key := (mark, line, role)) not in self._sites:
            is_pythons = any(each["name"] == "_bootstrap" for each in frames)
            unmarked = f"{LOADING if is_pythons else BACKWARD}\t\t"  # in another thread
            site = _site(mark if mark.startswith(_MARK) else unmarked, line)
            is_so = (site.phase, role) in ((LOADING, Use.WEIGHT), (BACKWARD, Use.RECOMPUTED))
            self._sites[key] = site._replace(role=role) if is_so else site
        return self._sites[key]


class HostMeter:
    """Reads PyTorch's profiler, which sees the allocations of the thread that has started it."""

    kind = "cpu"

    def __init__(self) -> None:
        self.recording, self._most, self._made = Recording(), 0, 0
        self._live: dict[int, tuple[int, Site]] = {}
        self._lap: Any = None
        self._mark, self._marks = f"{LOADING}\t\t", list[str]()
        self._thread = threading.get_ident()
        self._is_running = self.has_given_way = self.is_resting = False
        self._unseen: dict[int, weakref.ref[Any]] = {}
        """The storages that were made during a rest. The profiler will not see them go."""

    def mark(self, phase: str, path: str = "", line: str = "") -> None:
        self._mark = f"{phase}\t{path}\t{line}"
        if self._is_running and threading.get_ident() == self._thread:
            self._marks.append(self._mark)
            torch.UntypedStorage(_MARK_BYTES, device="cpu")

    def begin(self) -> None:
        for address in [at for at, storage in self._unseen.items() if storage() is None]:
            del self._unseen[address], self._live[address]
        self._lap, self._marks = (dict(self._live), []), [self._mark]
        if not (self.has_given_way or self.is_resting):
            private.start_profiler()
            self._is_running = True

    def end(self) -> Figures:
        if self._is_running:
            self._is_running = False
            self._lap[1].extend(self._changes(private.stop_profiler()))
        live = sum(nbytes for nbytes, _ in self._live.values())
        return Figures(self._most, self._most, live, self._made)

    def wake(self) -> None:
        """After a rest, what is there is found by looking at every tensor."""
        tensors = (each for each in gc.get_objects() if issubclass(type(each), torch.Tensor))
        storages = [each.untyped_storage() for each in tensors if address_of(each) and each.is_cpu]
        self._unseen = {each.data_ptr(): weakref.ref(each) for each in storages}
        self._live = {each.data_ptr(): (each.nbytes(), _PREPARED) for each in storages}
        self.is_resting = False

    def lap(self) -> Any:
        return *self._lap, set(self._live)

    def close(self) -> None:
        if self._is_running:
            self._is_running = False
            private.stop_profiler()

    def play(self, lap: Any, known: Known) -> None:
        """What is known and was never allocated is mapped from a file, or was there before."""
        before, changes, after = lap
        before |= {address: each for address, each in known.items() if address not in after}
        live = self.recording.live()
        for address in (at for at in live if live[at][0] != before.get(at, [0])[0]):
            self.recording.free_alone(address)
        if (new := before.keys() - self.recording.live()) and live:
            self.recording.step(GAP)
        for address in sorted(new):
            self._allocate(address, *before[address])
        for address, nbytes, site in changes:
            if nbytes > 0:
                self.recording.step(site)
                self._allocate(address, nbytes, site)
            else:
                self.recording.free_alone(address)
        self.recording.rename({address: site for address, (_, site) in known.items()})

    def timeline(self, name: str) -> Timeline:
        return self.recording.timeline(name, "cpu")

    def _allocate(self, address: int, nbytes: int, site: Site) -> None:
        self.recording.free_alone(address)
        self.recording.allocate_alone(site, address, nbytes)

    def _changes(self, profile: Any) -> Iterator[tuple[int, int, Site]]:
        total, sites = sum(nbytes for nbytes, _ in self._live.values()), map(_site, self._marks)
        site = next(sites)
        events = sorted(profile.experimental_event_tree(), key=attrgetter("start_time_ns"))
        fields = (each.extra_fields for each in events if each.tag == private.EventType.Allocation)
        if torch.cuda.is_initialized():  # asking for the device takes a third of the time
            fields = (each for each in fields if each.device.type == "cpu")
        changes = [(each.ptr, each.alloc_size) for each in fields]
        pairs = zip_longest(changes, changes[1:])
        for (address, nbytes), following in pairs:
            if nbytes == _MARK_BYTES and following == (address, -nbytes):
                site, _ = next(sites, site), next(pairs)
            else:
                total -= self._live.pop(address, [0])[0]
                self._unseen.pop(address, None)
                if nbytes > 0:
                    self._live[address], total = (nbytes, site), total + nbytes
                    self._most, self._made = max(self._most, total), self._made + 1
                yield address, nbytes, site
