"""On the stand-in, the values of small tensors on the card, which the host computes beside it.

Each CUDA kernel runs as it is, and allocates. If all that it reads has values and its results are
small, the CPU's kernel runs too. That happens below autograd: a dispatch mode would change what
autograd does in place, and so the memory.
"""

import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial
from numbers import Number
from typing import Any, NamedTuple

import torch

from memviz.frameworks.standin import Log
from memviz.frameworks.torch import operators, private
from memviz.frameworks.torch.hooks import never_compiled
from memviz.frameworks.torch.operators import OperatorCall, tensors_in
from memviz.frameworks.torch.private import pytree
from memviz.frameworks.torch.storages import Layout, is_plain
from memviz.support.units import MIB

_MOST_DISCRETE_BYTES, _MOST_FLOAT_BYTES = 8 * MIB, MIB
_CPU = torch.device("cpu")
_address = private.storage_address
"""Asking for the storage itself would add a reference, and autograd counts those."""
_NUMBER_AT = {"pow": 0, "isin": 0, "bucketize": 0, "searchsorted": 1}
"""These put a number on the card, in a kind of tensor that cannot be handed to Python."""


class _Contents(NamedTuple):
    """Never changed: a write makes new ones."""

    on_card: "weakref.ref[Any]"
    """Takes these away when the card's storage dies."""
    on_host: Any


class HostValues:
    """Floats have values too, unless they come of a weight that is trained or of a gradient."""

    def __init__(self, log: Log) -> None:
        self.unknown_reads: dict[str, None] = {}
        """The lines that have read any other value, and got zero."""
        self._log, self._here = log, threading.local()
        self._launches = log.launches
        self._contents: dict[int, _Contents] = {}
        self._unread: set[int] = set()
        """The addresses of what was only filled, as with zeros, and has not been read since."""
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that a kernel is overridden
            for operator in _operators_with_kernels():
                run = partial(self._run, operator, torch.library.get_kernel(operator, "CUDA"))
                self._library.impl(operator, run, "CUDA", with_keyset=True, allow_override=True)

    @never_compiled
    def _run(self, operator: Any, kernel: Any, keys: Any, /, *args: Any, **kwargs: Any) -> Any:
        with private.without_torch_function(), self._watching():
            name = operator.overloadpacket.__name__
            if (at := _NUMBER_AT.get(name)) is not None and isinstance(args[at], Number):
                dtype, device = torch.result_type(*args[:2]), args[1 - at].device
                placed = torch.scalar_tensor(args[at], dtype=dtype, device=device)
                return getattr(torch, name)(*args[:at], placed, *args[at + 1 :], **kwargs)
            args, reads = _with_numbers_wrapped(operator, args), self._log.reads
            call = OperatorCall(operator, operators.traits_of(operator), args, kwargs, None)
            targets = operators.changed_by(call)
            sources, seed = self._sources(call, targets), _seed(call)
            results = self._launched(partial(kernel.call_boxed, keys, *args, **kwargs))
            written = [each for each in (*targets, *tensors_in(results)) if each.is_cuda]
            for tensor in written:
                self._contents.pop(_address(tensor), None)
            if sources is not None and all(map(_may_have_values, written)):
                # The CPU may lack the kernel, or refuse what a card would only find out later.
                with suppress(RuntimeError, IndexError), _as_on_the_host(seed):
                    results = self._computed(call._replace(results=results), targets, sources)
                    self._log.reads = reads  # they are answered
                    return results
            return self._without_values(call._replace(results=results), written, reads)

    def _launched(self, kernel: Callable[[], Any]) -> Any:
        return kernel()

    def _without_values(self, call: OperatorCall, written: list[Any], reads: int) -> Any:
        """The results of a call that the host cannot repeat. The log had `reads` before it."""
        return call.results

    @property
    def _depth(self) -> int:
        return getattr(self._here, "depth", 0)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        """Kernels call each other. The outermost answers for what they have read and launched."""
        if self._log.launches != self._launches:
            self._distrust_unread()
        if not self._depth:
            self._here.made = set()
        reads, self._here.depth = self._log.reads, self._depth + 1
        try:
            yield
        finally:
            self._launches, self._here.depth = self._log.launches, self._depth - 1
            if not self._depth:
                self._log.require_known_calls()
        if self._log.reads != reads and not self._depth and (line := reading_line()):
            self.unknown_reads[line] = None

    def _distrust_unread(self) -> None:
        """A kernel has run between operators, and may have filled what was made for it.

        Within an operator, that is only what the operator itself has made.
        """
        for address in self._unread & self._here.made if self._depth else set(self._unread):
            self._unread.discard(address)
            self._contents.pop(address, None)

    def _sources(self, call: OperatorCall, targets: list[Any]) -> dict[int, Any] | None:
        """By address, the host's storage for each tensor on the card. None if one has no values."""
        sources, is_complete = {}, True
        for tensor in tensors_in((call.args, tuple(call.kwargs.values()))):
            if tensor.requires_grad or not is_plain(tensor):
                is_complete = False
            elif tensor.is_cuda and tensor.numel():
                found = self._contents.get(address := _address(tensor))
                if found and tensor.untyped_storage().nbytes() == found.on_host.nbytes():
                    sources[address] = found.on_host
                    self._unread.discard(address)
                elif not (operators.only_fills(call.traits, tensor, targets) and _is_whole(tensor)):
                    is_complete = False
        return sources if is_complete else None

    def _computed(self, call: OperatorCall, targets: list[Any], sources: dict[int, Any]) -> Any:
        """The call's results, with the shapes and the values that the host finds."""
        targets = [each for each in targets if each.is_cuda]
        for tensor in targets:
            size, old = tensor.untyped_storage().nbytes(), sources.get(_address(tensor))
            sources[_address(tensor)] = blank(size) if old is None else old.clone()

        def on_host(value: Any) -> Any:
            if isinstance(value, torch.Tensor) and value.is_cuda:
                return Layout.of(value).over(sources.get(_address(value), blank(0)))
            return {torch.device: _CPU, torch.Generator: None}.get(type(value), value)

        args, kwargs = pytree.tree_map(on_host, (call.args, call.kwargs))
        found = call.operator(*args, **kwargs)
        if not tensors_in(call.results) and not targets:
            return found
        given = tensors_in(call.args)
        is_fill = all(operators.only_fills(call.traits, each, targets) for each in given)
        for tensor in targets:
            self._remember(tensor, sources[_address(tensor)], is_fill=is_fill)
        for result, values in zip(tensors_in(call.results), tensors_in(found), strict=True):
            if result.shape != values.shape:  # the card has counted, and found nothing
                result.resize_(values.shape)
            if not result.is_cuda:
                result.copy_(values)
            elif result.numel():
                size, storage = result.untyped_storage().nbytes(), sources.get(_address(result))
                storage = blank(size) if storage is None or storage.nbytes() < size else storage
                if not call.traits.leaves_blank:
                    Layout.of(result).over(storage).copy_(values.clone())
                self._remember(result, storage, is_fill=is_fill)
        return call.results

    def _remember(self, tensor: Any, on_host: Any, *, is_fill: bool) -> None:
        address, contents = _address(tensor), self._contents
        on_card = weakref.ref(tensor.untyped_storage(), lambda _: contents.pop(address, None))
        contents[address] = _Contents(on_card, on_host)
        self._here.made.add(address)
        (self._unread.add if is_fill else self._unread.discard)(address)


def _operators_with_kernels() -> Iterator[Any]:
    """Those that compute on the card. The rest only call others, or make no bytes."""
    has_kernel = private.has_kernel
    keys = ("CUDA", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    for full_name in private.operator_names():
        namespace, _, name = full_name.partition("::")
        if namespace == "aten" and any(has_kernel(full_name, key) for key in keys):
            name, _, overload = name.partition(".")
            operator = getattr(getattr(torch.ops.aten, name), overload or "default")
            traits = operators.traits_of(operator)
            if not (traits.is_view or traits.reads_shape_only or name.startswith("resize")):
                yield operator


def _with_numbers_wrapped(operator: Any, args: Any) -> Any:
    """In `x + 1` the kernel is given a tensor, which reaches Python as the number again."""
    numbers = [at for at in _tensor_positions(operator) if isinstance(args[at], Number)]
    if not numbers:
        return args
    wrapped, others = list(args), [each for each in tensors_in(args) if each.is_cuda]
    for at in numbers:
        dtype = torch.result_type(others[-1], args[at]) if others else None
        widest = torch.float64 if isinstance(args[at], float) else None
        wrapped[at] = torch.tensor(args[at], dtype=widest, device=_CPU).to(dtype)
    return wrapped


@cache
def _tensor_positions(operator: Any) -> list[int]:
    arguments = enumerate(operator._schema.arguments)
    return [at for at, e in arguments if isinstance(e.type, torch.TensorType) and not e.kwarg_only]


def _is_whole(tensor: Any) -> bool:
    return _may_have_values(tensor) and tensor.nbytes == tensor.untyped_storage().nbytes()


def _may_have_values(tensor: Any) -> bool:
    if not is_plain(tensor):
        return False
    most = _MOST_DISCRETE_BYTES
    if tensor.is_floating_point() or tensor.is_complex():
        is_gradient = private.current_backward() >= 0 and not torch.is_grad_enabled()
        most = -1 if is_gradient else _MOST_FLOAT_BYTES
    return bool(tensor.nbytes <= most and tensor.untyped_storage().nbytes() <= most)


def blank(nbytes: int) -> Any:
    return torch.zeros(nbytes, dtype=torch.uint8, device=_CPU).untyped_storage()


def _seed(call: OperatorCall) -> int | None:
    """From the card's generator, so that a draw is repeated where that is put back."""
    if not call.traits.is_random:
        return None
    generator = operators.own_generator(call) or torch.cuda.default_generators[0]
    return hash((generator.initial_seed(), generator.get_offset()))


@contextmanager
def _as_on_the_host(seed: int | None) -> Iterator[None]:
    with private.without_autocast(), torch.random.fork_rng([], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        yield


def reading_line() -> str:
    """The user's innermost, or else PyTorch's. Nothing where memviz itself reads."""
    frames, frame = [], sys._getframe()
    while frame := frame.f_back:  # type: ignore[assignment]
        frames.append((frame.f_globals.get("__name__", "").partition(".")[0], frame))
        if frame.f_code.co_name in ("__torch_dispatch__", "__torch_function__", "_run"):
            frames.clear()  # it only hands a call on
        elif frames[-1][0] not in ("memviz", "torch", "contextlib"):
            break
    if not frames:
        return "the backward pass"
    if frames[0][0] == "memviz":
        return ""
    has_own_reader = any(package == "memviz" for package, _ in frames)
    _, frame = frames[0 if has_own_reader else -1]
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"
