"""Putting a plan of modules on a model as checkpoints, so that those are what is measured."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch.utils.checkpoint import checkpoint

from memviz.frameworks.torch.export.exported import in_turn, policy_contexts
from memviz.frameworks.trial import Trial

_REPLACED = ("forward", "_replicate_for_data_parallel")


@contextmanager
def added(module: Any, trial: Trial) -> Iterator[None]:
    before = [(vars(each), dict(vars(each))) for each in module.modules()]
    if trial.code:
        exec(trial.code, names := dict[str, Any]())
        names["add_checkpoints"](module)
    else:
        add_bare(module, trial.plan.segments, trial.policies)
    yield
    for state, own in before:
        for name in _REPLACED:
            state.pop(name, None)
        state |= {name: own[name] for name in _REPLACED if name in own}


def add_bare(
    module: Any, segments: tuple[tuple[str, ...], ...], policies: dict[str, tuple[str, ...]]
) -> None:
    """In a segment of several modules the first runs them all, and the others hand that on."""
    for paths in segments:
        first, *others = modules = list(map(module.get_submodule, paths))
        kept = policies.get(paths[0])
        policy = {"context_fn": partial(policy_contexts, kept)} if kept else {}
        run = partial(_run, [each.forward for each in modules])
        first.forward = partial(checkpoint, run, use_reentrant=False, **policy)
        for each in others:
            each.forward = lambda value: value


def _run(calls: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    return in_turn(calls, args, kwargs)
