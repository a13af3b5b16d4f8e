"""The networks that a script calls, and what is seen of their steps."""

import inspect
import itertools
import re
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from memviz.core.timeline import Use
from memviz.frameworks.recording import Site
from memviz.frameworks.script.frames import is_ours, is_users, stack, variables_of
from memviz.frameworks.torch.operators import tensors_held_by, tensors_in
from memviz.frameworks.torch.script.meters import Known
from memviz.frameworks.torch.script.tape import Tape
from memviz.frameworks.torch.storages import inner_tensors, is_plain

_TRAINS_BY_ITSELF = re.compile(r"backward|^step$")


@dataclass
class Pass:
    """One call of a network, and the backward pass that follows."""

    model: Any
    """The module, or its method."""
    inputs: Any
    """Positional and by keyword, as blanks."""
    elements: int
    is_padded: bool
    """A mask among them leaves something out, for which attention takes more."""
    autocast: str
    modes: list[tuple[Any, bool]]
    """Whether each submodule is training."""
    is_sliced: bool
    """Its inputs are views of a whole dataset."""
    loop: str
    tape: Tape | None = None
    has_loss: bool = False
    largest_output: "weakref.ref[Any] | None" = None
    keep_output: bool = True

    @property
    def rank(self) -> tuple[int, ...]:
        return self.elements, self.has_loss, self.is_padded


@dataclass(eq=False)
class Network:
    name: str
    module: "weakref.ref[Any]"
    method: str = ""
    """The one that calls its parts, if it is not simply called."""
    open: Pass | None = None
    """The one that awaits its backward pass."""
    largest: Pass | None = None
    sizes: set[int] = field(default_factory=set)
    """The elements in the inputs of its passes."""
    accumulates: bool = False
    optimizers: list[Any] = field(default_factory=list)
    traced_rank: tuple[int, ...] = ()
    last_step: int = 0
    """Of the Timeline, at which its optimizer has last finished."""
    inputs: "list[weakref.ref[Any]]" = field(default_factory=list)
    is_trained: bool = False

    def end_pass(self, *, accumulates: bool) -> None:
        """Its backward pass is over."""
        seen, self.open = self.open, None
        if seen is None:
            return
        seen.keep_output = bool(seen.largest_output and seen.largest_output() is not None)
        if accumulates > self.accumulates:
            self.accumulates, self.traced_rank = True, ()
        self.sizes.add(seen.elements)
        if seen.rank > (self.largest.rank if self.largest else self.traced_rank):
            self.largest = seen

    def let_go(self) -> None:
        """It is held alive with its optimizers until it is traced. A larger pass may follow."""
        self.traced_rank = self.largest.rank if self.largest else ()
        self.largest, self.open, self.optimizers = None, None, []

    def trained(self) -> list[Any]:
        module = self.module()
        return [] if module is None else [e for e in module.parameters() if e.requires_grad]


class Networks:
    def __init__(self) -> None:
        self.all: list[Network] = []
        self.optimizers: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        """With the steps that each has taken."""
        self._places: dict[int, tuple[weakref.ref[Any], Network, str]] = {}
        """By the identity of its attributes, which a module shares with its planned form."""

    @property
    def vary(self) -> bool:
        """Whether their batches differ in size."""
        return any(len(each.sizes) > 1 for each in self.all)

    def place_of(self, module: Any) -> tuple[Network, str] | None:
        """Its network, and its name in the script."""
        found = self._places.get(id(vars(module)))
        return found[1:] if found and found[0]() is not None else None

    def of(self, module: Any) -> Network | None:
        """For a module that is called from outside any other. None if it has no weights."""
        place = self.place_of(module)
        if place and (place[0].method or place[0].name == place[1]):
            return place[0]
        if next(module.parameters(), None) is None or place:
            return None
        frames = [each for each in stack() if not is_ours(each)]
        whole, method = next(_callers(module, reversed(frames)), (module, ""))
        self.all = [each for each in self.all if each.module() is not None or each.last_step]
        base, taken = _name_of(whole, frames), {each.name for each in self.all}
        names = (f"{base}_{number}" if number > 1 else base for number in itertools.count(1))
        name = next(each for each in names if each not in taken)
        self.all.append(network := Network(name, weakref.ref(whole), method))
        network.is_trained = bool(network.trained())
        for path, part in whole.named_modules(prefix=name):
            self._places[id(vars(part))] = weakref.ref(part), network, path
        return network

    def optimizers_of(self, network: Network) -> list[Any]:
        own = set(map(id, network.trained()))
        return [each for each in self.optimizers if not own.isdisjoint(map(id, _weights(each)))]

    def known(self, device: str) -> Known:
        """The weights, their gradients and states, and the inputs."""
        named: list[tuple[str, Use, Any]] = []
        names: dict[int, str] = {}
        for network in self.all:
            named += [(f"{network.name}'s input", Use.INPUT, each()) for each in network.inputs]
            if (module := network.module()) is not None:
                own = *module.named_parameters(network.name), *module.named_buffers(network.name)
                names |= {id(tensor): name for name, tensor in own}
                named += [(name, Use.WEIGHT, tensor) for name, tensor in own]
                # A quantized weight has its scales as attributes.
                named += [
                    (name, Use.WEIGHT, tensors_held_by(vars(e))) for name, e in own if vars(e)
                ]
                leaves = ((name, each) for name, each in own if each.is_leaf)
                named += [(f"{name}.grad", Use.WEIGHT_GRADIENT, each.grad) for name, each in leaves]
        for optimizer in self.optimizers:
            for weight, state in optimizer.state.items():
                name = names.get(id(weight), "weight")
                parts = state.items() if isinstance(state, dict) else ()
                named += [(f"{name}.{key}", Use.OPTIMIZER_STATE, each) for key, each in parts]
        return {
            storage.data_ptr(): (storage.nbytes(), Site(name, role=use))
            for name, use, value in named
            for storage in _storages([value], device)
        }


def _weights(optimizer: Any) -> Iterator[Any]:
    return (each for group in optimizer.param_groups for each in group["params"])


def _storages(values: list[Any], device: str) -> Iterator[Any]:
    for tensor in tensors_in(values):
        if not is_plain(tensor):
            yield from _storages(list(inner_tensors(tensor).values()), device)
        elif (storage := tensor.untyped_storage()).nbytes() and storage.device.type == device:
            yield storage


def _callers(module: Any, frames: Iterable[FrameType]) -> Iterator[tuple[Any, str]]:
    """The modules that train more than this one, and whose own method calls it as one pass."""
    own = set(map(id, module.parameters()))
    for frame in frames:
        code = frame.f_code
        if code.co_varnames[:1] != ("self",) or any(map(_TRAINS_BY_ITSELF.search, code.co_names)):
            continue
        with variables_of(frame) as variables:
            whole = variables.pop("self", None)
        if isinstance(whole, torch.nn.Module) and any(each is module for each in whole.modules()):
            is_method = inspect.isfunction(getattr(type(whole), code.co_name, None))
            others = (each for each in whole.parameters() if id(each) not in own)
            if is_method and code.co_name != "__init__" and any(e.requires_grad for e in others):
                yield whole, code.co_name


def _name_of(module: Any, frames: list[FrameType]) -> str:
    """That of the user's outermost variable for it, or else that by which its owner has it."""
    owned = ""
    for frame in reversed(frames):
        with variables_of(frame) as variables:
            names = [name for name, each in variables.items() if each is module]
            owner = getattr(variables.get("self"), "__dict__", {})
        names = [name for name in names if name != "self" and not name.startswith("_")]
        if names and is_users(frame.f_code.co_filename):
            return names[0]
        parts = (*owner.items(), *owner.get("_modules", {}).items())
        own = [name for name, each in parts if each is module and not name.startswith("_")]
        owned = owned or min(own, key=len, default="")
    return owned or "model"
