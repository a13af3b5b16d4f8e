"""PyTorch's own count of the memory that a piece of work takes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import accumulate
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

from memviz.core.timeline import BACKWARD, FORWARD, OPTIMIZER, Timeline, Use
from memviz.frameworks.recording import Recording, Site
from memviz.frameworks.snapshot import timeline_of
from memviz.frameworks.torch import private
from memviz.frameworks.torch.model.scope import following_calls

Work = Callable[[], object]

_MODULE = "module "
_WORKSPACE = Site("a library's workspace", role=Use.WORKSPACE)
_PHASES = {"autograd::engine::evaluate_function: ": BACKWARD, "Optimizer.step#": OPTIMIZER}
"""By how the name of an outermost event begins."""


def peak_bytes(work: Work, device: Any) -> int:
    """The most that was allocated during the work, on top of what was there before."""
    if device.type == "cuda":
        before = torch.cuda.memory_allocated(device)
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return int(torch.cuda.max_memory_allocated(device) - before)
    events = [each for each in _profiled(work).events() if each.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return int(max(accumulate((event.nbytes() for event in events), initial=0)))


def recorded(
    work: Work, model: Any, device: Any, name: str, resident: Mapping[int, tuple[int, Site]]
) -> Timeline:
    """`resident` has the bytes and the meaning of what is there already, by address."""
    if device.type == "cuda":
        blocks = (each for segment in torch.cuda.memory_snapshot() for each in segment["blocks"])
        known = {each["address"]: _WORKSPACE for each in blocks}
        known |= {address: site for address, (_, site) in resident.items()}
        private.record_memory_history(context="alloc", stacks="python")
        work()
        snapshot = private.memory_snapshot()
        private.record_memory_history(None)
        return timeline_of(snapshot, name, device.index, known)
    recording = Recording()
    for address, (nbytes, site) in resident.items():
        recording.allocate_alone(site, address, nbytes)
    with _modules_marked(model):
        found = _allocations(_profiled(work).experimental_event_tree())
    for event, site in sorted(found, key=lambda pair: pair[0].start_time_ns):
        address, nbytes = event.extra_fields.ptr, event.extra_fields.alloc_size
        if nbytes > 0:
            recording.step(site)
            recording.allocate_alone(site, address, nbytes)
        else:
            recording.free_alone(address)
    return recording.timeline(name, "cpu")


def _profiled(work: Work) -> Any:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        work()
    return profiler.profiler.kineto_results


@contextmanager
def _modules_marked(model: Any) -> Iterator[None]:
    paths, marks = {id(module): path for path, module in model.named_modules()}, list[Any]()

    def enter(module: Any) -> None:
        marks.append(record_function(_MODULE + paths.get(id(module), "")).__enter__())

    with following_calls(enter, lambda: marks.pop().__exit__(None, None, None)):
        yield


def _allocations(roots: Iterable[Any]) -> Iterator[tuple[Any, Site]]:
    """Each is named for its innermost module, and its outermost operator there."""
    pending = [(root, FORWARD, "", "") for root in roots]
    while pending:
        event, phase, path, operator = pending.pop()
        if event.tag == private.EventType.Allocation:
            yield event, Site(": ".join(filter(None, (path, operator))) or phase, phase)
        elif event.name.startswith(_MODULE):
            path, operator = event.name.removeprefix(_MODULE), ""
        elif not operator:
            start = next((each for each in _PHASES if event.name.startswith(each)), "aten::")
            phase, operator = _PHASES.get(start, phase), event.name.removeprefix(start)
        pending += [(child, phase, path, operator) for child in event.children]
