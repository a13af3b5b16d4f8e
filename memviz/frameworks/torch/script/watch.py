"""Following a script through PyTorch's global hooks: its phases, its passes and its steps."""

import threading
import warnings
import weakref
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch.nn.modules import module as modules
from torch.optim import optimizer as optimizers

from memviz.core.timeline import BACKWARD, EVALUATION, FORWARD, LOADING, OPTIMIZER
from memviz.frameworks.script.frames import stack, users_line, variables_of
from memviz.frameworks.torch import private
from memviz.frameworks.torch.hooks import never_compiled
from memviz.frameworks.torch.model.nesting import Replacing
from memviz.frameworks.torch.operators import tensors_held_by
from memviz.frameworks.torch.script.account import Account
from memviz.frameworks.torch.script.meters import AGAIN
from memviz.frameworks.torch.script.networks import Network, Pass
from memviz.frameworks.torch.script.tape import Tape, Taping, autocast_of, blank_of
from memviz.frameworks.torch.script.trainers import loop_now
from memviz.frameworks.torch.storages import address_of


class _Outermost(NamedTuple):
    """A call from outside any module."""

    network: Network | None = None
    """Whose pass it begins."""
    arguments: tuple[Any, Any] | None = None
    """If a tape may need them."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.calls: list[tuple[Any, str]] = []
        """The modules that are running, with their names."""
        self.outermost = _Outermost()


class Watch:
    """It changes nothing that the script computes, and holds none of its feature maps."""

    def __init__(self, account: Account) -> None:
        self.account, self.networks = account, account.networks
        self.here, self._taping = _Thread(), Taping(self._hook(self._mark_the_line))
        self._thread, self._patches = threading.get_ident(), account.patches
        self._last_called: Any = None
        self._ending: dict[Network, bool] = {}
        """Whose passes the running backward ends, and whether each had gradients before."""
        warnings.filterwarnings("ignore", ".*torch.compile.*when there are global hooks")
        enter, leave = self._hook(self._enter), self._hook(self._leave)
        begin_step, end_step = self._hook(self._begin_step), self._hook(self._end_step)
        let_go = self._hook(self._let_go)
        for hook in (
            modules.register_module_forward_pre_hook(enter),
            modules.register_module_forward_hook(leave, always_call=True),
            modules.register_module_parameter_registration_hook(let_go),
            optimizers.register_optimizer_step_pre_hook(begin_step),
            optimizers.register_optimizer_step_post_hook(end_step),
        ):
            self._patches.enter_context(hook)
        self._patches.callback(self._taping.switch, on=False)
        self._wrap(torch.autograd, "backward", self._backward)
        self._wrap(torch.cuda, "empty_cache", self._empty_cache)
        self._wrap(torch.optim.Optimizer, "__init__", self._new_optimizer)

    def _wrap(self, owner: Any, name: str, around: Callable[..., Any]) -> None:
        function = getattr(owner, name)

        @wraps(function)
        def wrapped(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling() or self.account.is_paused:
                return function(*args, **kwargs)
            return around(function, *args, **kwargs)

        self._patches.enter_context(patch.object(owner, name, wrapped))

    def _hook(self, follow: Callable[..., None]) -> Callable[..., None]:
        """A compiler that meets it sees only its first line. No fault of ours ends the script."""

        def hook(*args: Any) -> None:
            if torch.compiler.is_compiling() or self.account.is_paused or torch.jit.is_tracing():
                return
            try:
                follow(*args)
            except Exception as error:
                self._taping.tapes.clear()
                self.account.report.doubt(f"memviz lost track of it at {users_line()}: {error!r}.")

        return hook

    def _mark_the_line(self) -> None:
        """Of the loss. On the CPU an allocation has no stack of its own."""
        if self.account.phase == FORWARD and not self.here.calls:
            self.account.line = users_line()
            self.account.mark(FORWARD)

    def _let_go(self, *_: Any) -> None:
        """The script may have dropped its model or its optimizer, to make room for another."""
        if self.account.phase in (LOADING, EVALUATION) and not self.here.calls:
            self.account.trace_the_trained()

    def _empty_cache(self, empty: Callable[[], None]) -> None:
        self._hook(self._let_go)()
        empty()

    def _new_optimizer(self, make: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        self._hook(self._let_go)()
        make(optimizer, *args, **kwargs)
        self.networks.optimizers.setdefault(optimizer, 0)

    @never_compiled
    def _enter(self, module: Any, args: Any, kwargs: Any = None) -> None:
        """`kwargs` are None from a hook, which is not given them."""
        account, calls = self.account, self.here.calls
        is_again = private.current_backward() >= 0
        if not calls and not is_again and threading.get_ident() == self._thread:
            self._taping.switch(on=False)
            with account.paused():
                self._begin_call(module, args, kwargs)
        elif len(calls) == 1 and "forward" in vars(calls[0][0]):
            network = self.here.outermost.network
            if network and network.open:  # accelerate puts its autocast there
                network.open.autocast = network.open.autocast or autocast_of(account.device)
        place = self.networks.place_of(module)
        calls.append((module, place[1] if place else calls[-1][1] if calls else ""))
        account.mark(AGAIN if is_again else account.phase, calls[-1][1])

    @never_compiled
    def _leave(self, module: Any, _args: Any, result: Any) -> None:
        account, calls = self.account, self.here.calls
        depth = next((at for at in range(len(calls))[::-1] if calls[at][0] is module), None)
        if depth is None:  # it was entered in compiled code
            return
        path, is_again = calls[depth][1], private.current_backward() >= 0
        del calls[depth:]
        if account.is_early and not is_again:
            self._name_its_backward(result, path)
        phase = (AGAIN if calls else BACKWARD) if is_again else account.phase
        account.mark(phase, calls[-1][1] if calls else "")
        if not calls and not is_again and threading.get_ident() == self._thread:
            with account.paused():
                self._end_call(module, result)
            self._taping.switch(on=account.is_early)

    def _name_its_backward(self, result: Any, path: str) -> None:
        """The innermost module that has made a result names the gradients that follow from it."""
        result = result[0] if type(result) is tuple and result else result
        node = result.grad_fn if torch.is_tensor(result) else None
        if node is not None and "memviz" not in node.metadata:
            node.metadata["memviz"] = path
            node.register_prehook(lambda _, mark=self.account.mark: mark(BACKWARD, path))

    def _begin_call(self, module: Any, args: Any, kwargs: Any) -> None:
        account, is_new = self.account, not self.networks.place_of(module)
        network, is_hooked = self.networks.of(module), kwargs is None
        if network and network.method and is_new:
            self._wrap(type(network.module()), network.method, self._method)
        if is_hooked and account.is_early and torch.is_grad_enabled():
            with variables_of(next(e for e in stack() if e.f_code.co_name == "inner")) as own:
                kwargs = own.pop("kwargs")
        is_whole = network is not None and is_hooked != bool(network.method)
        is_trained = network is not None and network.is_trained
        is_repeated, self._last_called = self._last_called == id(module), id(module)
        if torch.is_grad_enabled():
            account.phase = FORWARD if network or account.phase == LOADING else account.phase
        elif not account.awaits_backward and (is_trained or is_repeated):
            account.phase = EVALUATION
        elif account.phase != EVALUATION:
            account.phase = FORWARD
        account.awaits_backward |= is_trained and torch.is_grad_enabled()
        account.begin_call(module, network)
        begins_a_pass = False
        if network and is_whole and kwargs is not None and account.is_early:
            given = tensors_held_by((args, kwargs))
            network.inputs = [weakref.ref(each) for each in given if not _is_a_slice(each)]
            begins_a_pass = is_trained and self._begin_pass(network, module, args, kwargs)
        arguments = (args, kwargs) if self._taping.tapes and kwargs is not None else None
        self.here.outermost = _Outermost(network if begins_a_pass else None, arguments)

    def _begin_pass(self, network: Network, module: Any, args: Any, kwargs: Any) -> bool:
        is_waiting = network.open and network.open.tape and network.open.tape.is_open
        if is_waiting or not torch.is_grad_enabled():
            return False
        blanks = Replacing(blank_of)
        try:
            inputs = blanks.within((args, kwargs), "")
        except (RuntimeError, AttributeError):  # the script must not fail for our sake
            self.account.report.untraced[network.name] = (
                f"{network.name}: its inputs are sparse, nested or within `torch.func`."
            )
            return False
        elements = sum(each.numel() for each in blanks.met.values())
        masks = (blank_of(each) for name, each in blanks.met.items() if "mask" in name)
        is_padded = any(not (each.is_meta or each.numpy().all()) for each in masks)
        whole, autocast = network.module(), autocast_of(self.account.device)
        modes = [(each, each.training) for each in module.modules()]
        is_sliced = bool(blanks.met) and all(map(_is_a_slice, blanks.met.values()))
        model = getattr(whole, network.method) if network.method else whole
        network.open = Pass(
            model, inputs, elements, is_padded, autocast, modes, is_sliced, loop_now()
        )
        return True

    def _end_call(self, module: Any, result: Any) -> None:
        (network, arguments), self.here.outermost = self.here.outermost, _Outermost()
        if result is None:  # it has failed
            return
        self.account.got_through(self.account.phase, LOADING)
        if arguments:
            self._taping.note(module, *arguments, result)
        if network and network.open:
            inputs = tensors_held_by([each() for each in network.inputs])
            network.open.tape = Tape(result, self.account.device, inputs)
            self._taping.tapes.append(network.open.tape)
            outputs = filter(address_of, tensors_held_by(result))
            if (largest := max(outputs, key=torch.numel, default=None)) is not None:
                network.open.largest_output = weakref.ref(largest.untyped_storage())

    def _method(self, method: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if self.here.calls:
            return method(module, *args, **kwargs)
        self._hook(self._enter)(module, args, kwargs)
        result = None
        try:
            return (result := method(module, *args, **kwargs))
        finally:
            self._hook(self._leave)(module, args, result)

    def _backward(self, backward: Any, tensors: Any, *args: Any, **kwargs: Any) -> Any:
        if private.current_backward() >= 0 or threading.get_ident() != self._thread:
            return backward(tensors, *args, **kwargs)
        loss = tensors[0] if isinstance(tensors, tuple | list) else tensors
        self._hook(self._begin_backward)(loss)
        result = backward(tensors, *args, **kwargs)
        self._hook(self._end_backward)()
        return result

    def _begin_backward(self, loss: Any) -> None:
        account, self._ending = self.account, {}
        with account.paused():
            for network in self.networks.all:
                if (seen := network.open) and seen.tape:
                    seen.has_loss = seen.tape.ends_in(loss)
                    if seen.has_loss or (not network.largest and seen.tape.is_open):
                        self._ending[network] = _has_gradients(network)
        account.phase, account.line = BACKWARD, users_line()
        account.mark(BACKWARD)
        self._name_its_backward(loss, "loss")

    def _end_backward(self) -> None:
        account = self.account
        with account.paused():
            for network in filter(_has_gradients, self._ending):
                network.end_pass(accumulates=self._ending[network])
        account.phase, account.awaits_backward = OPTIMIZER, False
        account.mark(OPTIMIZER)
        account.end_backward()

    @never_compiled
    def _begin_step(self, *_: Any) -> None:
        if private.current_backward() >= 0:
            return
        self._taping.switch(on=False)
        self.account.phase, self.account.line = OPTIMIZER, users_line()
        self.account.mark(OPTIMIZER)

    @never_compiled
    def _end_step(self, optimizer: Any, *_: Any) -> None:
        """One optimizer may wrap another, and then only the inner one's state counts."""
        steps = self.networks.optimizers
        steps[optimizer] = steps.get(optimizer, 0) + 1
        if private.current_backward() >= 0:  # each weight's hook steps an optimizer of its own
            self.account.updates_in_backward = True
        elif sum(each.f_code is private.HOOKED_STEP for each in stack()) < 2:
            self._taping.switch(on=False)
            self.account.phase, self.account.line = LOADING, ""
            self.account.mark(LOADING)
            self.account.end_step(optimizer)


def _is_a_slice(tensor: Any) -> bool:
    """Of a whole dataset, which does not grow with the batch."""
    return bool(address_of(tensor) and tensor.untyped_storage().nbytes() > 2 * tensor.nbytes)


def _has_gradients(network: Network) -> bool:
    return any(each.grad is not None for each in network.trained())
