"""Putting a plan on the model of a running script, whose own objects stay as they are."""

import weakref
from functools import wraps
from typing import Any

import torch

from memviz.core.plan import Plan
from memviz.frameworks.torch import planned
from memviz.frameworks.torch.model.scope import plans_are_off
from memviz.frameworks.torch.script.watch import Watch
from memviz.support.errors import MemvizError


class Planning:
    """A call of the module that the plan was made for goes to its planned form."""

    def __init__(self, plan: Plan, watch: Watch) -> None:
        self._plan, self._watch = plan, watch
        self._classes: dict[int, tuple[weakref.ref[Any], Any]] = {}
        """By module, the class of its planned form, or None. A form would keep the module alive."""
        self._has_applied, self._wrapped = False, set[type]()
        if method := plan.fingerprint.method if plan.fingerprint else "":
            make = torch.nn.Module.__init__

            @wraps(make)
            def made(module: Any, *args: Any, **kwargs: Any) -> None:
                self._redirect(type(module), method)
                make(module, *args, **kwargs)

            torch.nn.Module.__init__ = made
        else:
            self._redirect(torch.nn.Module, "__call__")

    def refusal(self) -> str:
        """Why no module has taken the plan, if none has."""
        if self._has_applied or not self._plan.recomputed:
            return ""
        modules: Any = (each.module() for each in self._watch.networks.all if each.trained())
        try:
            planned.apply(max(modules, key=lambda each: len(list(each.modules()))), self._plan)
        except (MemvizError, ValueError) as error:
            return str(error)
        return "The script does not call its model in the way that the plan was made for."

    def _redirect(self, kind: type, name: str) -> None:
        if kind in self._wrapped or not hasattr(kind, name):
            return
        self._wrapped.add(kind)
        method, form_of = getattr(kind, name), torch.compiler.disable(self._form_of)

        @wraps(method)
        def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            if plans_are_off() or (form := form_of(module)) is None:
                return method(module, *args, **kwargs)
            return getattr(form, name)(*args, **kwargs)

        setattr(kind, name, call)

    def _form_of(self, module: Any) -> Any:
        if not torch.is_grad_enabled() or planned.is_planned(module):
            return None
        if (known := self._classes.get(id(module))) is None or known[0]() is not module:
            try:
                kind = type(planned.apply(module, self._plan))
            except MemvizError:
                kind = None
            known = self._classes[id(module)] = weakref.ref(module), kind
        if known[1] is None:
            return None
        if not self._watch.here.calls:
            self._watch.networks.of(module)
        self._has_applied = True
        return planned.sharing_state(object.__new__(known[1]), module)
