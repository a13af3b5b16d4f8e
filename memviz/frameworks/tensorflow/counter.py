"""TensorFlow's memory counter, and what its peak is made of."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple

from memviz.frameworks.tensorflow.library import import_tensorflow
from memviz.frameworks.trial import STEP, WORKSPACE

SETTINGS = {
    "CUDA_VISIBLE_DEVICES": "",
    "TF_CPU_ALLOCATOR_USE_BFC": "true",  # the default allocator counts nothing
    "TF_ENABLE_ONEDNN_OPTS": "0",  # on by default on some processors only
}
_DEVICE = "CPU:0"


class _Event(NamedTuple):
    """An allocation or, with negative bytes, a release."""

    time: int
    allocated: int
    requested: int
    is_scratch: bool


def in_use() -> int:
    return int(import_tensorflow().config.experimental.get_memory_info(_DEVICE)["current"])


def weigh(train: Callable[..., None], resident: int) -> dict[str, int]:
    """Run two more steps. The parts sum to the counter's peak in an ordinary one, less `resident`.

    The other is traced, and runs one operator at a time, which gives the same peak every time.
    """
    v1, between_steps = import_tensorflow().compat.v1, in_use()
    side_by_side = _peak_of(train)
    metadata = v1.RunMetadata()
    options = v1.RunOptions(trace_level=v1.RunOptions.SOFTWARE_TRACE, inter_op_thread_pool=-1)
    one_by_one = _peak_of(partial(train, options=options, run_metadata=metadata))

    devices = metadata.step_stats.dev_stats
    events = sorted(each for d in devices for node in d.node_stats for each in _events(node))
    everything = _highest(each.allocated for each in events)
    tensors = _highest(each.allocated for each in events if not each.is_scratch)
    requested = _highest(each.requested for each in events if not each.is_scratch)
    return {
        STEP: one_by_one - between_steps - (everything - requested),
        WORKSPACE: everything - tensors,
        "rounded up by the allocator": tensors - requested,
        "operators side by side": side_by_side - one_by_one,
        "constants of the session": between_steps - resident,
    }


def _peak_of(train: Callable[[], None]) -> int:
    experimental = import_tensorflow().config.experimental
    experimental.reset_memory_stats(_DEVICE)
    train()
    return int(experimental.get_memory_info(_DEVICE)["peak"])


def _highest(changes: Iterable[int]) -> int:
    return max(accumulate(changes, initial=0))


def _events(node: Any) -> Iterator[_Event]:
    """Scratch is what a kernel gives back before it ends."""
    end = node.all_start_micros + node.op_end_rel_micros
    outputs = (each.tensor_description.allocation_description for each in node.output)
    requests = {each.allocated_bytes: each.requested_bytes for each in outputs}
    for memory in node.memory:
        records = [(each.alloc_micros, each.alloc_bytes) for each in memory.allocation_records]
        given_back = [-size for time, size in records if size < 0 and time <= end]
        for time, size in reversed(records):
            is_scratch = size in given_back if size > 0 else time <= end
            if size > 0 and is_scratch:
                given_back.remove(size)
            requested = requests.get(abs(size), abs(size))
            yield _Event(time, size, requested if size > 0 else -requested, is_scratch)
