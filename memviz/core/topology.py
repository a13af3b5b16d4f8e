"""The operators and tensors of one step, apart from their sizes."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
from msgspec import Struct, field
from numpy.typing import NDArray

from memviz.core.fingerprint import Fingerprint
from memviz.core.growth import Law

NOBODY = -1
IN_THE_LOSS = "belongs to the loss"

Integers = NDArray[np.int64]
Mask = NDArray[np.bool_]
Recomputation = Literal["mirror", "replay"]
"""Who reads a recomputed output: the backward of recomputed operators alone, or all of backward."""


class Role(StrEnum):
    INPUT = "input"
    PARAMETER = "parameter"
    STATISTIC = "statistic"
    PARAMETER_GRADIENT = "parameter gradient"
    FEATURE_MAP = "feature map"
    WORKSPACE = "workspace"
    """A kernel's scratch, or an output that only the backward pass sees, such as a dropout mask."""
    GRADIENT = "gradient"


TRANSIENT_ROLES = frozenset({Role.FEATURE_MAP, Role.WORKSPACE, Role.GRADIENT})


class Tensor(Struct, frozen=True, array_like=True, gc=False):
    name: str
    role: Role
    type: int
    """A position in `Graph.types`."""


class Reuse(Struct, frozen=True, array_like=True, gc=False):
    """An output that may take an input's memory if they are of one size, both by position."""

    input: int
    output: int
    view: bool = False
    """The bytes stay as they are, so the input may go on being read."""


class Request(NamedTuple):
    """One that a kernel makes to the allocator, at the size that was traced."""

    nbytes: int
    output: int
    """Its position among the operator's outputs, or `NOBODY` for a piece of scratch."""
    end: int
    """How many requests the kernel has made when it gives this back, or all of them."""


class Operator(Struct, frozen=True, omit_defaults=True, gc=False):
    name: str
    kind: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    after: tuple[int, ...] = ()
    """Operators that must have run first, though no tensor comes from them."""
    gradient_of: int = NOBODY
    """The forward operator whose gradient this one helps to compute."""
    key: str = ""
    """How plans name a forward operator."""
    flops: tuple[int, int] = (0, 0)
    """a·batch + b, as (a, b)."""
    reuses: tuple[Reuse, ...] = ()
    unread: tuple[int, ...] = ()
    """Positions of inputs of which only the shape matters."""
    accumulates: bool = field(default=False, name="folds")
    """A sum whose second term may be written straight onto the first, and so never exist."""
    pinned: str = ""
    """Why it must not run twice, worded to follow "it"."""
    mark: str = ""
    """The user's hint that its output is a good one to keep (`mirror_stage`)."""
    holds: tuple[int, ...] = ()
    """Tensors that it does not read, but that the program lets go of only after it has run."""
    scratch: tuple[int, ...] = ()
    """Tensors that its kernel takes and gives back while it runs."""
    caveat: str = ""
    """Why it is kept, whatever a plan says, unless it has company. Worded to follow "it"."""
    companions: tuple[tuple[int, ...], ...] = ()
    """Groups of forward operators. One that is recomputed whole lifts the caveat."""
    copies: tuple[int, ...] = ()
    """Private copies of what it reads from outside the step, made only for a second run."""
    flop_law: Law = ()
    """In place of `flops`, in a graph whose length can change."""
    draws: bool = False
    """Whether it uses up random numbers. Only a PyTorch trace notes it."""
    requests: tuple[Request, ...] = ()
    """Of a CUDA kernel that asks for more than its outputs, or for those in another order."""
    unpacks: tuple[int, ...] = ()
    """The saved tensors that it reads or holds, in the order in which autograd asks for them."""
    again: bool = False
    """Whether it is forward work that the model's own checkpoint repeats. It then has FLOPs."""
    is_causal: bool = False
    """Whether it is an attention whose kernel skips the half of its scores that is masked."""

    @property
    def writes(self) -> tuple[int, ...]:
        return self.outputs + self.scratch + self.copies

    @property
    def reads(self) -> tuple[int, ...]:
        """The inputs whose bytes it needs."""
        if not self.unread:
            return self.inputs
        return tuple(tensor for at, tensor in enumerate(self.inputs) if at not in self.unread)


class ModuleCall(Struct, frozen=True, omit_defaults=True, gc=False):
    """One call of a submodule, with what a checkpoint around it would have to know."""

    path: str
    start: int
    stop: int
    """It runs the forward operators [start, stop)."""
    inputs: tuple[int, ...] = ()
    copied_inputs: tuple[int, ...] = ()
    """Those that a checkpoint copies, because some come from outside the step."""
    state_bytes: int = 0
    """Of its buffers and the like, which a checkpoint copies too."""
    in_sequence: bool = False
    """Its caller only hands its output on to the next module."""
    hazard: str = ""
    """Why its code must not run twice, worded to follow "it"."""

    @property
    def length(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True, repr=False)
class Topology:
    """Operators in the order in which they run without a plan, forward ones first.

    Both operators and tensors are identified by position: names repeat and may be empty.
    """

    operators: tuple[Operator, ...]
    tensors: tuple[Tensor, ...]
    forward_count: int
    results: tuple[int, ...]
    """What outlasts the step: the model's outputs or its loss, then the parameters' gradients."""
    fingerprint: Fingerprint
    recomputation: Recomputation = "mirror"
    trained: tuple[int, ...] = ()
    """The weights that get a gradient. It may be left empty where all gradients are resident."""
    calls: tuple[ModuleCall, ...] = ()
    """In the order in which they begin."""
    outputs: tuple[int, ...] | None = None
    """What the model returns, and a loop may hold on to. Only a PyTorch trace notes it."""
    gradients: tuple[int, ...] = ()
    """The tensor that the step makes for each of `trained`. Only a PyTorch trace notes it."""

    def __hash__(self) -> int:
        return hash(self.fingerprint.wiring)

    @cached_property
    def forward(self) -> tuple[Operator, ...]:
        return self.operators[: self.forward_count]

    @cached_property
    def producers(self) -> list[int]:
        """For each tensor, the operator that writes it, or `NOBODY`."""
        producers = [NOBODY] * len(self.tensors)
        for position, operator in enumerate(self.operators):
            for tensor in operator.writes:
                producers[tensor] = position
        return producers

    @cached_property
    def transient(self) -> list[bool]:
        """For each tensor, whether it comes and goes within the step."""
        return [tensor.role in TRANSIENT_ROLES for tensor in self.tensors]

    @cached_property
    def saved_for(self) -> list[tuple[int, ...]]:
        """For each forward operator, the feature maps that its backward pass reads."""
        saved: list[dict[int, None]] = [{} for _ in self.forward]
        for operator in self.operators[self.forward_count :]:
            if operator.gradient_of != NOBODY:
                for tensor in operator.reads:
                    if 0 <= self.producers[tensor] < self.forward_count:
                        saved[operator.gradient_of][tensor] = None
        return [tuple(tensors) for tensors in saved]

    @cached_property
    def backward_of(self) -> list[list[int]]:
        """For each forward operator, those that compute its gradients."""
        owned: list[list[int]] = [[] for _ in self.forward]
        for position, operator in enumerate(self.operators):
            if operator.gradient_of != NOBODY:
                owned[operator.gradient_of].append(position)
        return owned

    @cached_property
    def held_if_kept(self) -> list[tuple[int, ...]]:
        """For each forward operator, the feature maps that keeping it holds until backward.

        Under replay there are none: its backward reads whatever was recomputed.
        """
        return self.saved_for if self.recomputation == "mirror" else [()] * self.forward_count

    @cached_property
    def links(self) -> Integers:
        """For each feature map that a forward operator reads, a row: writer, tensor and reader."""
        rows = [
            (self.producers[tensor], tensor, position)
            for position, operator in enumerate(self.forward)
            for tensor in operator.reads
            if self.producers[tensor] != NOBODY
        ]
        return np.array(rows, dtype=np.int64).reshape(-1, 3)

    def checkpoints(self, recomputed: Mask) -> Integers:
        """The kept tensors from which recomputation starts."""
        writers, tensors, readers = self.links.T
        return np.asarray(np.unique(tensors[~recomputed[writers] & recomputed[readers]]))

    def idle(self, recomputed: Mask) -> list[str]:
        """The keys of recomputed operators that a replay need not prepare, as none will ask."""
        runs, idle = recomputed.tolist(), []
        for position, readers in self._readers_of_unsaved if self.recomputation == "replay" else ():
            if runs[position] and not any(runs[reader] for reader in readers):
                runs[position] = False
                idle.append(self.keys[position])
        return idle

    @cached_property
    def _readers_of_unsaved(self) -> list[tuple[int, list[int]]]:
        """For each forward operator whose outputs the backward pass leaves alone, last first."""
        backward = self.operators[self.forward_count :]
        saved = {self.producers[t] for each in backward for t in each.reads + each.holds}
        readers: dict[int, list[int]] = {at: [] for at in range(self.forward_count)}
        for writer, _, reader in self.links.tolist():
            readers[writer].append(reader)
        return [(at, each) for at, each in reversed(readers.items()) if at not in saved]

    @cached_property
    def recomputable(self) -> Mask:
        """Whether each forward operator may run again under some plan, at some size."""
        never = (each.pinned or (each.caveat and not each.companions) for each in self.forward)
        return np.array([not reason for reason in never], dtype=np.bool_)

    @cached_property
    def companions(self) -> dict[int, tuple[tuple[int, ...], ...]]:
        """For each forward operator that has any."""
        return {at: each.companions for at, each in enumerate(self.forward) if each.companions}

    @cached_property
    def repeated(self) -> list[int]:
        """The operators that the model's own checkpoints run again."""
        return [at for at, each in enumerate(self.operators) if each.again]

    @cached_property
    def keys(self) -> list[str]:
        return [operator.key for operator in self.forward]

    @cached_property
    def key_set(self) -> frozenset[str]:
        return frozenset(self.keys)

    @cached_property
    def tensor_types(self) -> Integers:
        return np.array([tensor.type for tensor in self.tensors], dtype=np.int64)

    @cached_property
    def by_role(self) -> dict[Role, Integers]:
        roles = np.array([tensor.role.value for tensor in self.tensors])
        return {role: np.flatnonzero(roles == role.value) for role in Role}
