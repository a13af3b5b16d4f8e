"""A module under a plan: the same state and submodules, in a subclass that replays."""

import inspect
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

import torch

from memviz.core.errors import DepartureWarning, ModelError
from memviz.core.plan import Plan, for_another_model
from memviz.frameworks.torch.replay import Replay
from memviz.frameworks.torch.scope import fingerprint_of, path_of, plans_are_off

_PLAN = "_memviz_plan"


def apply(module: Any, plan: Plan) -> Any:
    if (inner := unwrapped(module)) is not module:
        raise ModelError(
            f"Apply the plan to the {type(inner).__name__} itself, then wrap the result in "
            f"{type(module).__name__}."
        )
    _require_match(module, plan)
    planned = _blank(_own_class(module), plan)
    object.__setattr__(planned, "__dict__", vars(module))
    return planned


def unwrapped(module: Any) -> Any:
    """The module inside a parallel or compiled wrapper."""
    if isinstance(module, torch.jit.ScriptModule):
        raise ModelError("A scripted module hides its layers. Give the module before scripting.")
    if isinstance(module, torch.nn.parallel.DistributedDataParallel | torch.nn.DataParallel):
        return unwrapped(module.module)
    return unwrapped(module._orig_mod) if "_orig_mod" in module._modules else module


def plan_within(module: Any) -> frozenset[str]:
    """The keys that the module's plan recomputes or, if it has none, those of its submodules."""
    if plan := getattr(type(module), _PLAN, None):
        return frozenset(plan.recomputed)
    return frozenset(
        f"{name}.{key}" if path_of(key) else name + key
        for name, child in module.named_children()
        for key in plan_within(child)
    )


def _own_class(module: Any) -> Any:
    kind = type(module)
    return kind.__base__ if _PLAN in vars(kind) else kind


def _require_match(module: Any, plan: Plan) -> None:
    found = fingerprint_of(module)
    if plan.fingerprint is None:
        paths = {path for path, _ in module.named_modules()}
        plan.check(found, (key for key in plan.recomputed if path_of(key) in paths))
    elif plan.fingerprint.wiring != found.wiring:
        raise for_another_model(plan.fingerprint.differences(found))


def _blank(base: Any, plan: Plan) -> Any:
    """An instance with no state yet, of a subclass that carries the plan."""
    expected = {plan.fingerprint.execution} if plan.fingerprint else None

    def under_plan(method: Callable[..., Any]) -> Callable[..., Any]:
        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def replaying(self: Any, args: Any, kwargs: Any) -> Any:
            replay = Replay(self, plan.recomputed)
            with replay.running():
                result = method(self, *args, **kwargs)
            if plan.recomputed and expected and replay.scope.execution not in expected:
                expected.add(replay.scope.execution)
                warnings.warn(
                    _departure(base.__name__), DepartureWarning, stacklevel=_depth_of_caller()
                )
            return result

        @wraps(method)
        def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            if plans_are_off() or not torch.is_grad_enabled():
                return method(self, *args, **kwargs)
            return replaying(self, args, kwargs)

        return call

    members = {
        _PLAN: plan,
        "__module__": base.__module__,
        "__doc__": base.__doc__,
        "__reduce_ex__": lambda self, _: (_blank, (base, plan), self.__getstate__()),
        "_call_impl": under_plan(base._call_impl),  # so that the module's own hooks are inside
        "forward": under_plan(base.forward),
    }
    return object.__new__(type(base)(base.__name__, (base,), members))


def _depth_of_caller() -> int:
    """The stack level of the first frame that is neither PyTorch's nor ours."""
    frame, depth = inspect.currentframe(), 0
    while frame and frame.f_globals.get("__name__", "").startswith(("torch.", "memviz.")):
        frame, depth = frame.f_back, depth + 1
    return depth


def _departure(name: str) -> str:
    return (
        f"{name} ran other operators than its plan was made for (another branch, mode, device or "
        "autocast setting). The results are right, but the memory may differ from the prediction. "
        "Trace the step as you run it, and plan that."
    )
