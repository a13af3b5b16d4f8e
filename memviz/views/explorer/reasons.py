"""Why dropping a tensor has not lowered the peak."""

from memviz.core.timeline import Timeline
from memviz.support.units import format_size


def why_no_lower(layer: str, before: Timeline, after: Timeline) -> str:
    where = after.steps.name(after.peak_step)
    if not _is_at_peak(layer, before):
        why = f"it was not alive at the peak, which is at {where}"
    elif _is_at_peak(layer, after):
        why = f"it is still needed at the peak, which is at {where}"
    elif (freed := before.allocated_bytes - after.allocated_bytes) > 0:
        why = f"{format_size(freed)} less is in use, but the allocator holds as much as before"
    else:
        why = "what it is made from must be kept instead, and is no smaller. Drop that too"
    return f"Dropping {layer} frees nothing: {why}."


def _is_at_peak(layer: str, timeline: Timeline) -> bool:
    writers = timeline.buffers.starts[timeline.peak_rows].tolist()
    return any(timeline.steps.names[step] == layer for step in set(writers))
