"""What transformers' `Trainer` or Lightning has scheduled for later, done before a run stops."""

import linecache
import re
import sys
from collections.abc import Callable, Mapping, Sized
from contextlib import suppress
from typing import Any

import torch

from memviz.core.setup import LIGHTNING, PLAIN_LOOP, TRAINER
from memviz.frameworks.script.frames import is_users, stack, variables_of
from memviz.frameworks.torch.script.account import Account

_LEAST_BATCHES = 4
_MOST_EXAMPLES = 100_000
"""That are looked through for the longest."""
_EVALUATES = re.compile(r"^[^#]*trainer\.(evaluate|predict)\(", re.I | re.M)


class _EnoughError(BaseException):
    """Ends an evaluation whose memory is steady."""


class Evaluation:
    def __init__(self, account: Account) -> None:
        self._account, self._is_running, self._seen = account, False, list[Any]()
        self.has_run = self.has_tried_the_longest = False

    def run(self, evaluate: Callable[[], object]) -> None:
        """To its end, if it gathers its outputs on the device."""
        self._is_running = self.has_run = True
        with suppress(_EnoughError, torch.OutOfMemoryError):
            evaluate()
        self._is_running = False

    def on(self, event: str, *, is_hopeless: bool) -> None:
        if not (self._is_running and event == "call" and self._account.laps):
            return
        self._seen = [*self._seen[-_LEAST_BATCHES:], self._account.end_lap()]
        first, last = self._seen[:2][-1], self._seen[-1]
        is_steady = last.allocated == first.allocated and last.live - first.live < 1 << 16
        is_steady = is_steady or has_real_peers(self._account)
        if is_hopeless or (is_steady and len(self._seen) > _LEAST_BATCHES):
            raise _EnoughError


def has_real_peers(account: Account) -> bool:
    is_spread = torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1
    return is_spread and not account.request.gpu


def loop_now() -> str:
    package, _ = _running()
    return PLAIN_LOOP if not package else TRAINER if package == "transformers" else LIGHTNING


def schedule(account: Account, evaluation: Evaluation, stop: Callable[[], None]) -> bool:
    """Whether a trainer runs. As this step ends it will do the rest, and call `stop`."""
    package, trainer = _running()
    if package:
        _TRAINERS[package](sys.modules[package], trainer, account, evaluation, stop)
    return bool(package)


def _running() -> tuple[str, Any]:
    """The trainer on the stack, after its package."""
    for frame in (each for each in stack() if each.f_code.co_varnames[:1] == ("self",)):
        with variables_of(frame) as variables:
            trainer = variables.pop("self", None)
        for kind in type(trainer).__mro__:
            package = re.sub(r"\.trainer(\.trainer)?$", "", kind.__module__)
            if kind.__name__ == "Trainer" and package in _TRAINERS:
                return package, trainer
    return "", None


def _of_transformers(
    library: Any, trainer: Any, account: Account, evaluation: Evaluation, stop: Callable[[], None]
) -> None:
    paths = {each.f_code.co_filename for each in stack()}
    sources = ("".join(linecache.getlines(each)) for each in filter(is_users, paths))
    settings, data = trainer.args, trainer.eval_dataset
    is_due = (
        settings.eval_strategy != "no" or settings.do_eval or any(map(_EVALUATES.search, sources))
    )

    def finish(*_: Any, **__: Any) -> None:
        if account.request.gpu and account.networks.vary:
            account.is_early = True  # so that its graph is of that batch
            evaluation.has_tried_the_longest = _train_on_the_longest(trainer)
            account.is_early = False
        if is_due and data is not None:
            # With metrics it gathers all outputs. Their values do not matter.
            trainer.compute_metrics = trainer.compute_metrics and (lambda *_, **__: {})
            trainer.callback_handler.callbacks = []
            trainer.eval_dataset = _longest_first(data) or data
            evaluation.run(trainer.evaluate)
        stop()

    first = type("Finish", (library.TrainerCallback,), {"on_step_end": finish})()
    trainer.callback_handler.callbacks.insert(0, first)


def _train_on_the_longest(trainer: Any) -> bool:
    size = trainer.args.per_device_train_batch_size * trainer.args.world_size
    if (longest := _longest_first(whole := trainer.train_dataset, size)) is None:
        return False
    trainer.train_dataset = longest
    batch = next(iter(trainer.get_train_dataloader()))
    with suppress(torch.OutOfMemoryError):
        for _ in range(min(trainer.args.gradient_accumulation_steps, 2)):
            trainer.training_step(trainer.model_wrapped, dict(batch))
    trainer.model.zero_grad()
    return len(whole) <= _MOST_EXAMPLES


def _longest_first(data: Any, count: int | None = None) -> Any:
    """None unless it is one dataset, of examples that are dictionaries."""
    if isinstance(data, Mapping | torch.utils.data.IterableDataset) or not isinstance(data, Sized):
        return None
    rows: Any = data
    if not len(rows) or not isinstance(rows[0], Mapping) or "pixel_values" in rows[0]:
        return None

    def length(row: int) -> int:
        lists = (
            each
            for each in rows[row].values()
            if isinstance(each, list) or (hasattr(each, "reshape") and each.ndim)
        )
        return sum(map(len, lists))

    order = sorted(range(min(len(rows), _MOST_EXAMPLES)), key=length, reverse=True)
    order = [*order, *range(len(order), len(rows))][:count]
    return rows.select(order) if hasattr(rows, "select") else torch.utils.data.Subset(rows, order)


def _of_lightning(
    library: Any, trainer: Any, _: Account, evaluation: Evaluation, stop: Callable[[], None]
) -> None:
    def finish(*_: Any, **__: Any) -> None:
        if trainer.enable_validation:
            trainer.callbacks, trainer.validating = [], True  # they would save a checkpoint
            evaluation.run(trainer.fit_loop.epoch_loop.val_loop.run)
        stop()

    trainer.callbacks.insert(
        0, type("Finish", (library.Callback,), {"on_train_batch_end": finish})()
    )


_TRAINERS = {
    "transformers": _of_transformers,
    "lightning.pytorch": _of_lightning,
    "pytorch_lightning": _of_lightning,
}
