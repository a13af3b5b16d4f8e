"""Running single CUDA kernels on the stand-in, to see what each takes beside its results."""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, reduce
from importlib import import_module
from itertools import compress, pairwise
from typing import Any, NamedTuple, TypeVar

import torch

from memviz.frameworks import standin
from memviz.frameworks.torch import private, quantized

T = TypeVar("T")

ATTENTION_KERNELS = ("math", "flash", "mem_efficient", "cudnn")
"""As `SDPBackend` numbers them."""
_MOST_ELEMENTS = 1 << 31
"""Beyond that, kernels split their work."""
_MOST_ON_THE_HOST = 1 << 14
"""There they take real memory and time: in a copy to the CPU, and as CTC reads its lengths."""
_COARSE_RUNG, _FINE_RUNG = 16, 2**0.5
_STRAIGHT_WITHIN = 0.02


class Operand(NamedTuple):
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    device: str

    @property
    def elements(self) -> int:
        return int(torch.Size(self.shape).numel())

    def made(self) -> Any:
        reach = sum((n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True))
        length = (self.offset + reach + 1) * bool(self.elements)
        flat = torch.zeros(length, dtype=self.dtype, device=self.device)
        return flat.as_strided(self.shape, self.strides, self.offset)


class KernelCall(NamedTuple):
    """A call without its data, which can be sent to another process."""

    operator: str
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    settings: tuple[bool, bool]

    @classmethod
    def of(cls, operator: Any, args: Any, kwargs: dict[str, Any]) -> "KernelCall":
        settings = torch.backends.cudnn.enabled, torch.are_deterministic_algorithms_enabled()
        described = _described(args)
        if "cudnn_rnn" in str(operator):
            described = _with_cudnn_buffers(operator, described)
        if "gemm_4bit" in str(operator) and args[0].is_contiguous():  # its rows choose its kernel
            rows, width = args[0].shape[:-1].numel(), args[0].shape[-1]
            described = (
                described[0]._replace(shape=(rows, width), strides=(width, 1)),
                *described[1:],
            )
        return cls(str(operator), described, _described(tuple(kwargs.items())), settings)

    def apply_settings(self) -> None:
        torch.backends.cudnn.enabled, is_deterministic = self.settings
        private.set_deterministic(is_deterministic, warn_only=True)

    @property
    def first(self) -> Operand:
        """Its scratch is taken to grow with this operand."""
        return next(each for each in self.args if isinstance(each, Operand))


def _described(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        place = tuple(value.shape), value.stride(), value.storage_offset()
        return Operand(value.dtype, *place, value.device.type)
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return None if isinstance(value, torch.Generator) else value


def _with_cudnn_buffers(operator: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A fake step has neither the one buffer of all the weights, nor dropout's state."""
    length = sum(each.elements for each in args[1])
    buffers = {
        "weight_buf": Operand(args[0].dtype, (length, 1), (1, 1), 0, "cuda"),
        "dropout_state": Operand(torch.uint8, (1,), (1,), 0, "cuda"),
    }
    return tuple(
        buffers.get(e.name, own) for e, own in zip(operator._schema.arguments, args, strict=True)
    )


def _made(value: Any) -> Any:
    if isinstance(value, Operand):
        return value.made()
    return list(map(_made, value)) if isinstance(value, tuple) else value


def scratch_bytes(call: KernelCall) -> int | None:
    """None if the stand-in cannot run it."""

    def peak_beside(results: Any) -> int:
        requested = private.cuda_memory_stats()["requested_bytes"]["all"]
        return int(requested["peak"] - requested["current"])

    return _observed(call, private.reset_cuda_peak, peak_beside)


def requests_of(call: KernelCall) -> list[tuple[int, int | None]] | None:
    """The bytes of each, and how many there have been when it is given back, if it is."""
    record = partial(private.record_memory_history, context=None, clear_history=True)

    def read(results: Any) -> list[tuple[int, int | None]]:
        requests: list[tuple[int, int | None]] = []
        ranks = {}
        for event in private.memory_snapshot()["device_traces"][0]:
            if event["action"] == "alloc":
                ranks[event["addr"]] = len(requests)
                requests.append((event["size"], None))
            elif event["action"] == "free_completed" and event["addr"] in ranks:
                requests[ranks.pop(event["addr"])] = event["size"], len(requests)
        record(None)
        return requests

    return _observed(call, record, read)


class AttentionCall(NamedTuple):
    call: KernelCall
    learns: tuple[bool, ...]
    """Whether each of its first arguments needs a gradient."""
    allowed: tuple[bool, ...]
    """By `ATTENTION_KERNELS`, as `sdpa_kernel` sets them."""


def attention_kernel(asked: AttentionCall) -> str | None:
    """The one of `ATTENTION_KERNELS` that PyTorch chooses."""
    for kernel, is_allowed in zip(ATTENTION_KERNELS, asked.allowed, strict=True):
        getattr(torch.backends.cuda, f"enable_{kernel}_sdp")(is_allowed)
    asked.call.apply_settings()
    args = _made(asked.call.args)
    for tensor in compress(args, asked.learns):
        tensor.requires_grad_()
    with suppress(RuntimeError, IndexError):
        return ATTENTION_KERNELS[private.attention_choice(*args, **dict(asked.call.kwargs))]
    return None


def _observed(call: KernelCall, begin: Callable[[], object], read: Callable[[Any], T]) -> T | None:
    """`read` is given the results, which keeps them alive."""
    log, _ = standin.log(), take_lasting_workspaces()
    assert log is not None
    call.apply_settings()
    with suppress(Exception):  # a kernel may raise anything at tensors without values
        if call.operator.startswith(quantized.LIBRARY):
            import_module(quantized.LIBRARY)
        operator = reduce(getattr, call.operator.split("."), torch.ops)
        args, kwargs = _made(call.args), dict(_made(call.kwargs))
        log.unknown_call = None
        begin()
        found = read(operator(*args, **kwargs))
        return None if log.unknown_call else found
    return None


@cache
def take_lasting_workspaces() -> None:
    """cuBLAS's, which are no kernel's scratch."""
    square = torch.empty(8, 8, device="cuda")
    torch.addmm(square[0], square @ square, square)


class Growing(NamedTuple):
    call: KernelCall
    positions: frozenset[int]
    """Of the operands whose first axis grows with the step."""


def scratch_curve(growing: Growing) -> list[tuple[int, int]]:
    """Bytes of scratch by the first operand's elements, unless they grow evenly with those.

    A sum over many rows, for one, takes nothing at first, then twice its input, and then no more.
    """
    call, first = growing.call, growing.call.first
    own, row = first.shape[0], first.elements // first.shape[0]
    is_on_host = "ctc" in call.operator or dict(call.kwargs).get("device") == torch.device("cpu")
    most = max((_MOST_ON_THE_HOST if is_on_host else _MOST_ELEMENTS) // row - 1, 4 * own)

    def corners(rung: float, keep: int = 0) -> list[tuple[int, int]]:
        ladder = {min(max(round(own * rung**power), 1), most) for power in range(-64, 65)}
        found = ((rows * row, scratch_bytes(with_rows(rows))) for rows in sorted(ladder))
        return _corners([(x, y) for x, y in found if y is not None], keep)

    def with_rows(rows: int) -> KernelCall:
        args = (
            each._replace(shape=(rows, *each.shape[1:])) if at in growing.positions else each
            for at, each in enumerate(call.args)
        )
        return call._replace(args=tuple(args))

    return corners(_FINE_RUNG, first.elements) if len(corners(_COARSE_RUNG)) > 2 else []


def _corners(points: list[tuple[int, int]], keep: int) -> list[tuple[int, int]]:
    """Without those that lie on the line between their neighbours, but for the one at `keep`."""
    corners = points[:1]
    for (x, y), (next_x, next_y) in pairwise(points[1:]):
        last_x, last_y = corners[-1]
        on_line = last_y + (next_y - last_y) * (x - last_x) / (next_x - last_x)
        if x == keep or abs(y - on_line) > _STRAIGHT_WITHIN * y + 4096:
            corners.append((x, y))
    return corners + points[1:][-1:]
