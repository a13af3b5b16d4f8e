"""How long each forward operator takes on a device."""

import re
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from memviz.core.errors import EngineError
from memviz.core.workload import Workload
from memviz.frameworks import worker
from memviz.frameworks.mxnet.profiler import Recording
from memviz.frameworks.mxnet.source import Source
from memviz.frameworks.mxnet.step import Step
from memviz.frameworks.mxnet.training import Trainer, context_of, guarded, run_settings
from memviz.frameworks.trial import Trial

# The profiler names operators only by kind, so they must run one by one, in the graph's order.
_ONE_BY_ONE = {
    "MXNET_ENGINE_TYPE": "NaiveEngine",
    "MXNET_EXEC_BULK_EXEC_TRAIN": "0",
    "MXNET_EXEC_BULK_EXEC_INFERENCE": "0",
}
_EVENT = re.compile(r'"name": "([^"]*)",\s*"cat": "operator",\s*"ph": "([BE])",\s*"ts": (\d+)')


def forward_seconds(workload: Workload, kinds: Sequence[str], trial: Trial) -> list[float]:
    """The median time of each forward operator, given their kinds in order."""
    job = partial(guarded, partial(_time, Source.of(workload), kinds, trial))
    settings = run_settings(trial.device) | _ONE_BY_ONE
    passes = list(worker.stream(job, environment=settings, timeout=trial.timeout))
    return list(map(float, np.median(passes[1:], axis=0)))


def _time(source: Source, kinds: Sequence[str], trial: Trial) -> Iterator[list[float]]:
    trainer = Trainer(
        Step.of(source).under(trial.plan), source.settings, context_of(trial.device), trial.seed
    )
    trainer.allocate_inputs()
    trainer.allocate_weights()
    trainer.allocate_gradients()
    trainer.bind()
    recording = Recording(operators=True)
    for _ in range(1 + max(trial.steps, 3)):
        trainer.executor.forward(is_train=True)
        seconds: list[float] = []
        begun = 0
        for kind, edge, microseconds in _EVENT.findall(recording.news()):
            if len(seconds) < len(kinds) and kind == kinds[len(seconds)]:
                if edge == "E":
                    seconds.append((int(microseconds) - begun) / 1e6)
                begun = int(microseconds)
        if len(seconds) < len(kinds):
            raise EngineError(f"MXNet's profiler did not time {kinds[len(seconds)]}.")
        yield seconds
