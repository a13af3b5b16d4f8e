"""The memory that a kernel takes and gives back while it runs, which fake tensors do not show.

Each rule gives the bytes beyond a CPU kernel's results, for each phase of its work. They were read
off real runs, and `benchmarks.torch_accuracy` checks their sum. `card_scratch.py` has CUDA's.
"""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from memviz.core.growth import tile_columns, tile_rows
from memviz.frameworks.torch import private, quantized
from memviz.frameworks.torch.kernels.composites import composite_scratch, is_composite
from memviz.frameworks.torch.kernels.fakes import is_padded, lstm_gate_bytes
from memviz.frameworks.torch.operators import OperatorCall, tensors_in
from memviz.frameworks.torch.storages import is_on_card

Phases = tuple[int, ...]

_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
_CHANNEL_BLOCK = 16 if _HAS_AVX512 else 8
_WIDEST_DIRECT = 14 if _HAS_AVX512 else 13
"""oneDNN unfolds the input for the gradient of a wider kernel, such as a ViT's patches."""
_PARTIAL_SUMS = _CHANNEL_BLOCK**2 - 1
"""Copies of a wide depthwise kernel that oneDNN sums its gradient in, with channels last."""
_WANT_CONTIGUOUS = re.compile("layer_norm(_backward)?|(log_)?softmax(_backward_data)?")
_UNKNOWN = re.compile("linalg|fft|sort|[cp]dist|topk|unique|grouped_mm|trilinear|^rnn(_backward)?$")
_UNREHEARSED = re.compile("linalg_(?!vector_norm)|fft|^rnn(_backward)?$")
"""On CUDA these ask a library for its workspace."""


def scratch_of(call: OperatorCall) -> Phases:
    if (first := next(iter(tensors_in(call.args)), None)) is None:
        return ()
    if is_composite(call):
        return composite_scratch(call)
    if is_on_card(first):
        return ()
    if rule := _CPU_RULES.get(call.traits.kind):
        return rule(call)
    return _strided_inputs(call) if _WANT_CONTIGUOUS.fullmatch(call.traits.kind) else ()


def is_unknown(call: OperatorCall) -> bool:
    """Whether the kernel may take much scratch, for which there is only a guess or no rule."""
    is_on_a_card = any(map(is_on_card, tensors_in(call.args)))
    known = ("aten", "prims", quantized.LIBRARY * is_on_a_card)
    is_foreign = call.operator.namespace not in known and not is_composite(call)
    return is_foreign or bool((_UNREHEARSED if is_on_a_card else _UNKNOWN).search(call.traits.kind))


class _Convolution(NamedTuple):
    input: Any
    weight: Any
    output: Any
    """In the backward pass, its gradient."""
    settings: list[Any]
    """Stride, padding, dilation, whether it is transposed, output padding and groups."""

    @classmethod
    def of(cls, call: OperatorCall) -> "_Convolution":
        if call.traits.kind == "convolution":
            return cls(call.args[0], call.args[1], call.results, call.args[3:9])
        return cls(call.args[1], call.args[2], call.args[0], call.args[4:10])

    @property
    def is_transposed(self) -> bool:
        return bool(self.settings[3])

    @property
    def is_strided(self) -> bool:
        return bool(max(self.settings[0]) > 1)

    @property
    def groups(self) -> int:
        return int(self.settings[5])

    @property
    def is_depthwise(self) -> bool:
        return bool(self.groups > 1 and self.weight.shape[1] == 1)

    @property
    def is_too_wide(self) -> bool:
        """For oneDNN to compute its gradients directly."""
        width, room = self.weight.shape[-1], max(self.input.shape[-1], 3 * self.is_depthwise)
        is_past_the_input = width > room and not _HAS_AVX512
        return bool(is_past_the_input or (width > _WIDEST_DIRECT and not self.is_depthwise))

    @property
    def layout(self) -> Any:
        """The memory format that the kernel works in."""
        layouts = map(private.suggest_memory_format, (self.input, self.weight))
        return next((x for x in layouts if x != torch.contiguous_format), torch.contiguous_format)

    @property
    def copies(self) -> int:
        return _copies(self.input, self.weight, self.output, layout=self.layout)

    @property
    def uses_onednn(self) -> bool:
        backend = private.convolution_backend(self.input, self.weight, None, *self.settings)
        return not backend.name.startswith("Slow")

    @property
    def columns(self) -> int:
        """The bytes of the input, unfolded for a matrix product."""
        window = math.prod(self.weight.shape[2:])
        if window == 1 and not self.is_strided:
            return 0
        return int(_size(self.output) // self.output.shape[1] * self.weight.shape[1] * window)


def _cpu_convolution(call: OperatorCall) -> Phases:
    """oneDNN converts the input and weights to blocks of channels, and the result back."""
    conv = _Convolution.of(call)
    weight, output = _size(conv.weight), _size(conv.output)
    if not conv.uses_onednn:
        phases = conv.columns, 0
    elif conv.layout != torch.contiguous_format:
        phases = weight, 0
    else:
        result = _blocked(conv.output)
        phases = (
            _blocked_input(conv) + weight + result - output,
            result + output * conv.is_transposed,
        )
    return tuple(conv.copies + phase for phase in phases)


def _cpu_convolution_backward(call: OperatorCall) -> Phases:
    """First the input's gradient is computed and converted, then the weights'."""
    conv, (to_input, to_weight) = _Convolution.of(call), call.args[10][:2]
    weight, source = _size(conv.weight), _size(conv.input)
    if not conv.uses_onednn:
        phases = conv.columns * to_weight, 0, 0, 0
    elif conv.is_too_wide:
        batch, threads = conv.input.shape[0], torch.get_num_threads()
        shares_batch = math.prod(conv.output.shape[2:]) < 256 * threads
        each_thread = conv.columns // batch + 4 * weight * to_weight
        phases = each_thread * (min(batch, threads) if shares_batch else 1), 0, 0, 0
    elif conv.layout != torch.contiguous_format:
        is_unfolded = conv.is_depthwise and conv.weight.shape[-1] > 3
        phases = weight * (1 + to_weight + _PARTIAL_SUMS * is_unfolded * to_weight), 0, 0, 0
    else:
        gradient, blocked = _blocked(conv.output), _blocked(conv.input)
        is_direct = conv.is_depthwise or (conv.groups > 1 and _HAS_AVX512) or conv.is_transposed
        extra = source * (conv.is_strided and not is_direct)
        phases = (
            (gradient + weight + blocked - source - weight * to_weight) * to_input,
            (blocked + extra - weight * to_weight) * to_input,
            (gradient + _blocked_input(conv)) * to_weight,
            weight * to_weight,
        )
    return tuple(conv.copies + phase for phase in phases)


def _blocked(tensor: Any) -> int:
    channels = tensor.shape[1]
    return int(_size(tensor) // channels * -(-channels // _CHANNEL_BLOCK) * _CHANNEL_BLOCK)


def _blocked_input(conv: _Convolution) -> int:
    return _blocked(conv.input) if conv.input.shape[1] > 3 else 0  # an image is read as it is


def _cpu_lstm(call: OperatorCall) -> Phases:
    source, weights = call.args[0], _size(call.args[1]) + _size(call.args[2])
    gates = lstm_gate_bytes(source, call.args[2].shape[1])
    if call.traits.kind == "rnn_layer":
        return (gates + weights,)
    converted = sum(_size(each) for each in call.args[1:3] if is_padded(each))
    return (gates + weights + converted + _copies(*tensors_in(call.args[10])),)


def _cpu_attention(call: OperatorCall) -> Phases:
    """Each thread has a tile of scores, and in the backward pass one of their gradients too."""
    is_backward = call.traits.kind == "attention_backward"
    query, key = call.args[1:3] if is_backward else call.args[:2]
    rows, columns = tile_rows(query.shape[-2]), tile_columns(key.shape[-2])
    tile = rows * (columns + (columns if is_backward else query.shape[-1]))
    return (4 * tile * torch.get_num_threads(),)


def _cpu_product(call: OperatorCall) -> Phases:
    """A factor that BLAS cannot walk is copied. With AVX-512, narrow floats sum in float32."""
    factors = tensors_in(call.args)[-2:]
    copied = sum(_size(each) for each in factors if each.ndim == 2 and 0 in each.stride())
    widened = call.results.itemsize == 2 and _HAS_AVX512 and not private.has_avx512_bfloat16()
    nbytes = copied + 4 * call.results.numel() * (widened and call.results.ndim == 2)
    return (nbytes,) if nbytes else ()


def _cpu_arithmetic(call: OperatorCall) -> Phases:
    """An operand of a narrower dtype is converted as a whole. CUDA converts as it reads."""
    operands, result = tensors_in(call.args), tensors_in(call.results)[0]
    narrower = [each for each in operands if each.ndim and each.dtype != result.dtype]
    nbytes = sum(each.numel() * result.itemsize for each in narrower)
    return (nbytes,) if nbytes else ()


def _cpu_gelu_backward(call: OperatorCall) -> Phases:
    """oneDNN has the exact form alone. Without AVX-512 it takes any layout that both share."""
    if not _HAS_AVX512 and call.args[0].stride() == call.args[1].stride():
        return ()
    return _strided_inputs(call) if call.kwargs.get("approximate", "none") == "none" else ()


def _cpu_upsample_backward(call: OperatorCall) -> Phases:
    """A batch of one can pass for both layouts. It then works in one and copies to the other.

    Fake strides do not show when, so it is taken to be always.
    """
    gradient = call.args[0]
    is_last = gradient.is_contiguous(memory_format=torch.channels_last)
    is_unclear = is_last and len(gradient) == 1 and not gradient.is_contiguous()
    return (_size(call.results),) if is_unclear else ()


def _ctc_backward(call: OperatorCall) -> Phases:
    """It fills a second table like the forward pass's."""
    return (_size(call.args[6]),)


def _cpu_fused_attention(call: OperatorCall) -> Phases:
    """In inference, PyTorch's own layers run one kernel, which holds every score at once."""
    is_layer = call.traits.kind == "transformer_encoder_layer_fwd"
    source, heads = call.args[0], call.args[2 if is_layer else 4]
    (batch, length, width), size = source.shape, _size(source)
    scores = batch * heads * length * length * source.itemsize
    made = sum(map(_size, tensors_in(call.results)))
    hidden = size // width * len(call.args[14]) if is_layer else 0
    is_masked = any(map(torch.is_tensor, call.args[18 if is_layer else 9 :]))
    phases = 6 * size, 3 * size + scores * (1 + is_masked), 2 * size + hidden
    averaging = scores + 2 * size if made > size else 0
    return *(max(each - made, 0) for each in phases), averaging


def _another_input(call: OperatorCall) -> Phases:
    return (_size(call.args[0]),)


def _strided_inputs(call: OperatorCall) -> Phases:
    return (copied,) if (copied := _copies(*tensors_in(call.args))) else ()


def _mask(call: OperatorCall) -> Phases:
    return (call.results.numel(),)


def _roll(call: OperatorCall) -> Phases:
    return _another_input(call) if len(call.args[1]) > 1 else ()


def _copies(*tensors: Any, layout: Any = torch.contiguous_format) -> int:
    return sum(_size(each) for each in tensors if not each.is_contiguous(memory_format=layout))


def _size(tensor: Any) -> int:
    return int(tensor.numel() * tensor.itemsize)


_CPU_RULES: dict[str, Callable[[OperatorCall], Phases]] = {
    **dict.fromkeys(["add", "div", "maximum", "minimum", "mul", "sub"], _cpu_arithmetic),
    "addmm": _cpu_product,
    "attention": _cpu_attention,
    "attention_backward": _cpu_attention,
    "batch_norm_backward": _another_input,
    "convolution": _cpu_convolution,
    "convolution_backward": _cpu_convolution_backward,
    "ctc_loss_backward": _ctc_backward,
    "multi_head_attention": _cpu_fused_attention,
    "transformer_encoder_layer_fwd": _cpu_fused_attention,
    "gelu_backward": _cpu_gelu_backward,
    "mm": _cpu_product,
    "rnn_layer": _cpu_lstm,
    "rnn_layer_backward": _cpu_lstm,
    "roll": _roll,
    "safe_softmax": _mask,
    "upsample_bilinear2d_backward": _cpu_upsample_backward,
    "upsample_nearest2d_backward": _cpu_upsample_backward,
}
