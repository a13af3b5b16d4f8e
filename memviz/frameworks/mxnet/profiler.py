"""MXNet's profiler, read exactly: its own summary rounds to kilobytes."""

import re
import tempfile
from pathlib import Path
from typing import Any

from memviz.frameworks.mxnet.library import import_mxnet


class Recording:
    """Runs from its creation until the child process ends."""

    def __init__(self, *, memory: bool = False, operators: bool = False) -> None:
        self._mx = import_mxnet()
        self._path = Path(tempfile.mkdtemp(), "profile.json")
        self._read = 0
        self._mx.profiler.set_state("stop")  # there is one profiler, and this takes it over
        self._mx.profiler.set_config(
            filename=str(self._path),
            profile_memory=memory,
            profile_symbolic=operators,
            profile_imperative=False,
            profile_api=False,
            continuous_dump=True,
            dump_period=1e6,
        )
        self._mx.profiler.set_state("run")

    def news(self) -> str:
        """The events since the last call."""
        self._mx.nd.waitall()
        self._mx.profiler.dump(finished=False)
        with self._path.open() as events:
            events.seek(self._read)
            text = events.read()
            self._read = events.tell()
        return text


class MemoryMeter:
    """The bytes that MXNet's allocator has handed out on one device."""

    def __init__(self, context: Any) -> None:
        self._nd, self._context = import_mxnet().nd, context
        self._uncounted = self._nd.empty(1, context)
        self._recording = Recording(memory=True)
        self._sample = re.compile(rf'"Memory: {context.device_type}/{context.device_id}": (\d+)')
        self.peak = self._now = 0

    def now(self) -> int:
        """Threads' samples come in any order, so a last one is made when all else is at rest."""
        # `waitall` returns before the last operator lets go of its arrays, so make that this one.
        self._nd.waitall()
        self._uncounted[:] = 0
        self.peak = max([self.peak, *self._samples()])
        self._nd.empty(1, self._context)
        self._now = min(self._samples())  # once that array is freed
        return self._now

    def _samples(self) -> list[int]:
        return [int(sample) for sample in self._sample.findall(self._recording.news())]

    def growth(self) -> int:
        """Since the last reading."""
        before = self._now
        return self.now() - before
