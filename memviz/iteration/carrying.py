"""A loop that carries its results into the next iteration.

They lie somewhere else each time, so the allocator may be cut up worse in a later run than in
the second, and fail only then.
"""

import numpy as np

from memviz.core.timeline import Buffers, Use
from memviz.core.topology import NOBODY, Integers
from memviz.iteration.caching import Requests
from memviz.iteration.extras import Clock

_RUNS = 6
"""After the first."""


def inheriting(both: Buffers, count: int, clock: Clock) -> Integers:
    """`overwritten`, where a held result takes the place of the first run's one of that size.

    The step has `count` buffers in each run, and the extras follow those.
    """
    overwritten, rows = both.overwritten.copy(), np.arange(len(both))
    is_left = (rows < count) & (both.ends == clock.second) & (both.roles != Use.WEIGHT_GRADIENT)
    is_held = (rows >= 2 * count) & (both.starts == clock.second) & (both.roles == Use.OTHER)
    for heir in np.flatnonzero(is_held):
        for row in np.flatnonzero(is_left & (both.nbytes == both.nbytes[heir]))[:1]:
            overwritten[heir], is_left[row] = row, False
    return overwritten


def with_further_runs(requests: Requests, count: int, clock: Clock) -> Requests:
    """The second run and its update several times over, without the evaluation."""
    start, end = clock.second, clock.evaluation
    earlier = np.flatnonzero(requests.starts < start)
    own = np.flatnonzero((start <= requests.starts) & (requests.starts < end))
    rows = np.append(earlier, np.tile(own, _RUNS))
    runs = np.append(np.zeros_like(earlier), np.repeat(np.arange(_RUNS), len(own)))

    ends = np.minimum(requests.ends, end)
    ends[count : 2 * count] += np.maximum(ends[:count] - start, 0)  # as Lightning's gradients
    ends[earlier[requests.ends[earlier] >= end]] = end + _RUNS * (end - start)

    places = np.full(len(ends) + 1, NOBODY)
    places[np.append(earlier, own)] = np.arange(len(earlier) + len(own))
    sources = requests.overwritten[rows]
    is_of_last_run = (runs > 0) & (sources != NOBODY) & (sources < count)
    overwritten = places[sources + count * is_of_last_run] + (runs - is_of_last_run) * len(own)
    return Requests(
        requests.nbytes[rows],
        requests.starts[rows] + runs * (end - start),
        ends[rows] + runs * (end - start),
        np.where(sources == NOBODY, NOBODY, overwritten),
        requests.streams[rows],
    )
