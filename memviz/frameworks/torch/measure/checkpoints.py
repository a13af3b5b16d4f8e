"""Putting a plan of modules on a model as checkpoints, so that those are what is measured."""

from collections import Counter
from functools import partial
from typing import Any

from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

from memviz.core.kinds import KEEPABLE
from memviz.core.plan import Plan
from memviz.frameworks.torch.operators import traits_of


def add_exported(module: Any, code: str) -> Any:
    exec(code, names := dict[str, Any]())
    return names["add_checkpoints"](module)


def add_bare(module: Any, plan: Plan, policies: dict[str, tuple[str, ...]]) -> Any:
    """In a segment of several modules the first runs them all, and the others hand that on."""
    for paths in plan.segments:
        first, *others = map(module.get_submodule, paths)
        run = partial(_in_turn, first.forward, [each.forward for each in others])
        kept = policies.get(paths[0])
        policy = {"context_fn": partial(_keeping, kept)} if kept else {}
        first.forward = partial(checkpoint, run, use_reentrant=False, **policy)
        for each in others:
            each.forward = lambda value: value
    return module


def _in_turn(first: Any, others: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    value = first(*args, **kwargs)
    for each in others:
        value = each(value)
    return value


def _keeping(kept: tuple[str, ...]) -> Any:
    seen: Counter[tuple[bool, str]] = Counter()

    def policy(context: Any, operator: Any, *_: Any, **__: Any) -> Any:
        if (kind := traits_of(operator).kind) not in KEEPABLE:
            return CheckpointPolicy.PREFER_RECOMPUTE
        name = f"{kind}#{seen[context.is_recompute, kind]}"
        seen[context.is_recompute, kind] += 1
        return CheckpointPolicy.MUST_SAVE if name in kept else CheckpointPolicy.PREFER_RECOMPUTE

    return create_selective_checkpoint_contexts(policy)
