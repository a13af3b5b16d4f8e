"""A module under a plan: the same state and submodules, in a subclass that replays.

A pickle of one, as `torch.save` makes, names `_blank` in this file. So neither may move.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import torch

from memviz.core.plan import Plan, for_another_model
from memviz.frameworks.torch import private
from memviz.frameworks.torch.apply.passes import Passes
from memviz.frameworks.torch.apply.twins import Members, Twins
from memviz.frameworks.torch.model import fsdp
from memviz.frameworks.torch.model.scope import fingerprint_of, path_of, plans_are_off
from memviz.frameworks.torch.model.wrappers import CALLS, module_and_method, unwrapped
from memviz.support.errors import ModelError

_PLAN = "_memviz_plan"


def apply(model: Any, plan: Plan) -> Any:
    """For a module's method, that method of the planned module."""
    module, _ = module_and_method(model)
    if (inner := unwrapped(module)) is not module:
        raise ModelError(
            f"Apply the plan to the {type(inner).__name__} itself, then wrap the result in "
            f"{type(module).__name__}."
        )
    _require_match(module, plan)
    planned = sharing_state(_blank(_own_class(module), plan, frozenset(module._modules)), module)
    return getattr(planned, model.__name__) if module is not model else planned


def sharing_state(blank: Any, module: Any) -> Any:
    object.__setattr__(blank, "__dict__", vars(module))
    if fsdp.is_unit(module):
        private.share_fsdp_state(module, blank)
    return blank


def is_planned(module: Any) -> bool:
    return hasattr(type(module), _PLAN)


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
    kind = module.__class__  # a twin gives its original's
    return kind.__base__ if _PLAN in vars(kind) else kind


def _require_match(module: Any, plan: Plan) -> None:
    found = fingerprint_of(module)
    if plan.fingerprint is None:
        paths = {path for path, _ in module.named_modules()}
        plan.check(found, (key for key in plan.recomputed if path_of(key) in paths))
    elif plan.fingerprint.wiring != found.wiring:
        raise for_another_model(plan.fingerprint.differences(found))


def _blank(base: Any, plan: Plan, children: frozenset[str] = frozenset()) -> Any:
    """An instance with no state yet, of a subclass that carries the plan."""
    passes = Passes(plan, base.__name__)
    traced = plan.fingerprint.method if plan.fingerprint else ""
    others = {
        _PLAN: plan,
        "__reduce_ex__": lambda self, _: (_blank, (base, plan, children), self.__getstate__()),
    }
    methods = {}
    for name, is_one_pass in _own_methods(base, children):
        run = passes.at_once if is_one_pass else passes.by_submodule
        methods[name] = _under_plan(getattr(base, name), run)
    for name in (*CALLS, traced) if hasattr(base, traced) else CALLS:
        methods[name] = _under_plan(getattr(base, name), passes.whole)
    twins = Twins(_paths_with_replays(plan), partial(_methods_of_part, passes))
    return object.__new__(twins.subclass(base, "", methods, others))


def _paths_with_replays(plan: Plan) -> set[str]:
    paths = (path.split(".") for path in set(map(path_of, plan.replayed)) if path)
    return {".".join(names[: end + 1]) for names in paths for end in range(len(names))}


def _methods_of_part(passes: Passes, module: Any, path: str) -> Members:
    """Its other methods need nothing: they reach its submodules through it."""
    base, run = type(module), partial(passes.part, path)
    own = _own_methods(base, frozenset(module._modules))
    names = (*CALLS, *(name for name, is_one_pass in own if is_one_pass))
    return {name: _under_plan(getattr(base, name), run) for name in names}


def _own_methods(base: Any, children: frozenset[str]) -> Iterator[tuple[str, bool]]:
    """Those that may run submodules without `forward`, as a LightningModule's steps do.

    Each comes with whether it looks like one forward pass. A wrong guess costs only memory.
    """
    package = base.__module__.partition(".")[0]
    for name in set(dir(base)) - set(dir(torch.nn.Module)):
        method = inspect.getattr_static(base, name)
        if name.startswith("__") or not inspect.isfunction(method):
            continue
        named = getattr(inspect.unwrap(method), "__code__", method.__code__).co_names
        if not children.isdisjoint(named):
            yield name, not any("backward" in each for each in named)
        elif str(method.__module__).partition(".")[0] == package != "torch":
            yield name, False


def _under_plan(method: Callable[..., Any], run: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def eagerly(self: Any, args: Any, kwargs: Any, is_compiled: bool) -> Any:
        return run(self, partial(method, self, *args, **kwargs), is_compiled)

    @wraps(method)
    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if plans_are_off() or not torch.is_grad_enabled():
            return method(self, *args, **kwargs)
        return eagerly(self, args, kwargs, torch.compiler.is_compiling())

    return call
