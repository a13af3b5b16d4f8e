"""Where fake tensors would run other kernels than real ones, or give results of other sizes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import accumulate
from typing import Any

import torch

from memviz.frameworks.torch import private
from memviz.frameworks.torch.kernels import absent_card
from memviz.frameworks.torch.kernels.attention import attention
from memviz.frameworks.torch.kernels.card_kernels import kernels_of
from memviz.frameworks.torch.private import FakeTensor, pytree

aten = torch.ops.aten

_PAGE = 4096
_CUDNN_MODES = {"rnn_relu": 0, "rnn_tanh": 1, "lstm": 2, "gru": 3}
_CUDNN_RESERVE = {0: 1, 1: 1, 2: 5, 3: 5}
"""Assumed, by mode: how many hidden states' worth cuDNN keeps for each step of each layer."""
_KEEP_THE_LAYOUT = {
    aten.native_group_norm.default: 0,
    aten.native_group_norm_backward.default: 1,
    aten.native_batch_norm_backward.default: 1,
    aten.channel_shuffle.default: 0,
    aten.reflection_pad2d_backward.default: 1,
    aten.replication_pad2d_backward.default: 1,
}
"""Each with the position of its input."""


def lstm_gate_bytes(source: Any, hidden: int) -> int:
    steps, batch = source.shape[:2]
    return int(steps * batch * _padded(4 * hidden, source.itemsize) * source.itemsize)


def is_padded(weight: Any) -> bool:
    return bool(_padded(weight.shape[1], weight.itemsize) != weight.shape[1])


def _padded(length: int, itemsize: int) -> int:
    """oneDNN fills rows to whole cache lines, and avoids multiples of 256."""
    line = 64 // itemsize
    length = -(-length // line) * line
    return length + line * (length % 256 == 0)


def _onednn_lstm(source: Any, *rest: Any) -> Any:
    """The fake kernel leaves out the workspace, which is most of what an LSTM saves."""
    *results, workspace = aten.mkldnn_rnn_layer(source, *rest)
    if torch.is_grad_enabled():
        (steps, batch, width), hidden, size = source.shape, rest[1].shape[1], source.itemsize
        states = 2 * (steps + 1) * batch
        workspace = workspace.new_empty(
            lstm_gate_bytes(source, hidden)
            + steps * batch * _padded(hidden, size) * size
            + states * _padded(max(width, hidden), size) * (2 * size + 4)
            + states * hidden * (size + 4)
            + 3 * _PAGE
        )
    return *results, workspace


def _cudnn_rnn(*args: Any) -> Any:
    source, _, _, buffer = args[:4]
    mode, size, _, layers, batch_first, dropout, trains, both = args[6:14]
    output, *results, _, _ = aten._cudnn_rnn(*args)
    states = source.numel() // source.shape[-1] * (1 + both) * size
    length = states * (layers * _CUDNN_RESERVE[mode] + (layers - 1) * (1 + bool(dropout)))
    reserve = source.new_empty(length * source.itemsize * trains, dtype=torch.uint8)
    return _time_first(output, batch_first), *results, reserve, buffer.detach()


def _cudnn_rnn_backward(source: Any, weights: Any, _: int, __: Any, *rest: Any) -> Any:
    hidden, cell = rest[:2]
    flat = source.new_empty(sum(weight.numel() for weight in weights))
    parts = flat.split([weight.numel() for weight in weights])
    return (
        _time_first(source, batch_first=rest[10]),
        torch.empty_like(hidden),
        None if cell is None else torch.empty_like(cell),
        [part.view_as(weight) for part, weight in zip(parts, weights, strict=True)],
    )


def _time_first(like: Any, batch_first: bool) -> Any:
    """As cuDNN lays sequences out."""
    order = (1, 0, 2) if batch_first and like.ndim == 3 else range(like.ndim)
    return torch.empty_permuted(like.shape, list(order), dtype=like.dtype, device=like.device)


def _gru_cell(gates: Any, _: Any, hidden: Any, *__: Any) -> Any:
    return torch.empty_like(hidden), hidden.new_empty(len(hidden), 5 * hidden.shape[1])


def _gru_cell_backward(gradient: Any, _: Any, has_biases: bool) -> Any:
    gates = [gradient.new_empty(len(gradient), 3 * gradient.shape[1]) for _ in range(2)]
    biases = (gradient.new_empty(each.shape[1]) if has_biases else None for each in gates)
    return *gates, gradient.new_empty(gradient.shape), *biases


def _efficient_attention(*args: Any, **kwargs: Any) -> Any:
    """With dropout, the real kernel leaves its seed and offset on the CPU."""
    output, sums, *random = aten._scaled_dot_product_efficient_attention(*args, **kwargs)
    device = "cpu" if any(args[5:6]) else output.device
    return output, sums, *(torch.empty_like(each, device=device) for each in random)


def _layer_norm_backward(*args: Any) -> Any:
    """The input's gradient is contiguous, whatever the output's was."""
    gradient, *others = aten.native_layer_norm_backward(*args)
    return gradient if gradient is None else gradient.contiguous(), *others


def _laid_out_as_cudnn_does(operator: Any, first: int, *args: Any) -> Any:
    """Channels stay last if the input or the weight has them so. Without a card PyTorch forgets."""
    results, operands = operator(*args), args[first : first + 2]
    layouts = set(map(private.suggest_memory_format, operands)) - {torch.contiguous_format}
    is_cudnn = operands[0].is_cuda and torch.backends.cudnn.enabled and operands[0].itemsize < 8
    return _laid_out(results, *layouts) if is_cudnn and layouts else results


def _laid_out_as_its_input(operator: Any, at: int, *args: Any) -> Any:
    """On the CPU its channels stay last, which the fake kernel forgets."""
    results, layout = operator(*args), private.suggest_memory_format(args[at])
    is_kept = args[at].is_cpu and layout != torch.contiguous_format
    return _laid_out(results, layout) if is_kept else results


def _laid_out(results: Any, layout: Any) -> Any:
    def laid_out(each: Any) -> Any:
        return torch.empty_like(each, memory_format=layout) if each.ndim > 3 else each

    return pytree.tree_map_only(torch.Tensor, laid_out, results)


def _grouped_mm(left: Any, right: Any, offs: Any = None, *rest: Any, **options: Any) -> Any:
    """The fake kernel knows only narrow floats, and the real one float32 too."""
    if left.dtype != torch.float32:
        return aten._grouped_mm(left, right, offs, *rest, **options)
    groups = [len(left if offs is None else offs)] * (left.ndim == right.ndim)
    return left.new_empty(*groups, left.shape[-2], right.shape[-1])


def _ctc_loss(scores: Any, _: Any, __: Any, lengths: Any, *___: Any) -> Any:
    """It saves a table as wide as the longest transcript, with a blank around each token."""
    (steps, batch), longest = (
        scores.shape[:2],
        int(max(lengths) if type(lengths) is list else lengths.max()),
    )
    return scores.new_empty(batch), scores.new_empty(batch, steps, 2 * longest + 1)


def _ctc_loss_backward(_: Any, scores: Any, *__: Any) -> Any:
    return scores.new_empty(scores.shape)


def _clone(tensor: Any, **options: Any) -> Any:
    """A node that is called by hand copies cuDNN's reserve, for a second backward pass."""
    is_reserve = tensor.is_cuda and tensor.dtype == torch.uint8 and tensor.ndim == 1
    return tensor.detach() if is_reserve else aten.clone(tensor, **options)


def _reduced_in_place(operator: Any, *args: Any) -> Any:
    """The real kernel leaves its one number in the storage that had every element's loss."""
    loss = operator(*args)
    elements = torch.broadcast_shapes(args[0].shape, args[1].shape).numel()
    return loss if loss.numel() >= elements else loss.new_empty(elements).resize_(())


_ASKS_FOR_OTHER_CTC = [
    getattr(operator, overload)
    for name in ("_use_cudnn_ctc_loss", "_use_miopen_ctc_loss")
    if (operator := getattr(aten, name, None)) is not None
    for overload in operator.overloads()
]
"""cuDNN's takes only int32 labels on the host, and rows of one length."""
KERNELS: dict[Any, Callable[..., Any]] = {
    aten.mkldnn_rnn_layer.default: _onednn_lstm,
    aten._cudnn_rnn.default: _cudnn_rnn,
    aten._cudnn_rnn_backward.default: _cudnn_rnn_backward,
    aten._thnn_fused_gru_cell.default: _gru_cell,
    aten._thnn_fused_gru_cell_backward.default: _gru_cell_backward,
    aten._scaled_dot_product_efficient_attention.default: _efficient_attention,
    aten.convolution.default: partial(_laid_out_as_cudnn_does, aten.convolution.default, 0),
    aten.convolution_backward.default: partial(
        _laid_out_as_cudnn_does, aten.convolution_backward.default, 1
    ),
    aten.native_layer_norm_backward.default: _layer_norm_backward,
    **{each: partial(_laid_out_as_its_input, each, at) for each, at in _KEEP_THE_LAYOUT.items()},
    **{
        e: partial(_reduced_in_place, e)
        for e in (aten.mse_loss.default, aten.smooth_l1_loss.default)
    },
    aten._grouped_mm.default: _grouped_mm,
    **dict.fromkeys((aten._ctc_loss.default, aten._ctc_loss.Tensor), _ctc_loss),
    aten._ctc_loss_backward.default: _ctc_loss_backward,
    aten._ctc_loss_backward.Tensor: _ctc_loss_backward,
    **dict.fromkeys(_ASKS_FOR_OTHER_CTC, lambda *_: False),
    aten.clone.default: _clone,
}


@contextmanager
def fused_kernels(device: str, gpu: str | None) -> Iterator[None]:
    """Choose the kernels that a GPU would. PyTorch's own choice asks the driver."""
    with private.scoped_library("aten", "IMPL") as library, ExitStack() as patches:

        def route(operator: Any, kernel: Callable[..., Any]) -> None:
            library.impl(operator, partial(_routed, operator, kernel), "AutogradCUDA")

        library.impl(aten.one_hot.default, _one_hot, f"Autograd{device.upper()}")
        for name, mode in _CUDNN_MODES.items() if device == "cuda" else ():
            route(getattr(aten, name).input, partial(_rnn, mode, []))
            route(getattr(aten, name).data, partial(_packed_rnn, mode))
        if device == "cuda":
            chosen = partial(attention, kernels_of(absent_card.card_for(gpu)))
            if gpu or not torch.cuda.is_available():
                route(aten.scaled_dot_product_attention.default, chosen)
            patches.enter_context(absent_card.answering_as(gpu))
        yield


def _one_hot(labels: Any, num_classes: int = -1) -> Any:
    """On fake tensors PyTorch compares with a range instead, which takes other memory."""
    if not isinstance(labels, FakeTensor) or num_classes < 0:
        return aten.one_hot.default.decompose(labels, num_classes)
    zeros = torch.zeros(*labels.shape, num_classes, dtype=labels.dtype, device=labels.device)
    return zeros.scatter_(-1, labels.unsqueeze(-1), 1)


def _routed(operator: Any, route: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Another thread may be training on real tensors meanwhile."""
    result = route(*args, **kwargs) if isinstance(args[0], FakeTensor) else None
    return operator.decompose(*args, **kwargs) if result is None else result


def _packed_rnn(mode: int, source: Any, batch_sizes: Any, *rest: Any) -> Any:
    return _rnn(mode, batch_sizes.tolist(), source, *rest, False)


def _rnn(mode: int, batch_sizes: list[int], source: Any, states: Any, *rest: Any) -> Any:
    weights, _, layers, dropout, trains, both, batch_first = rest
    hidden, cell = states if isinstance(states, list | tuple) else (states, None)
    size = (hidden if cell is None else cell).shape[-1]
    projection = hidden.shape[-1] * (hidden.shape[-1] != size)
    each_layer = len(weights) // (layers * (1 + both))
    if torch.is_autocast_enabled("cuda"):  # its own rule for this operator asks the driver too
        weights = _in_one_buffer(weights, torch.float16)
        cell, hidden, source = (x if x is None else x.half() for x in (cell, hidden, source))
    with private.without_autocast():
        results = aten._cudnn_rnn(
            *(source, weights, each_layer, weights[0].detach(), hidden, cell, mode, size),
            *(projection, layers, batch_first, dropout, trains, both, batch_sizes, None),
        )
    return results[: 2 if cell is None else 3]


def _in_one_buffer(weights: list[Any], dtype: Any) -> list[Any]:
    """Copies that share a storage, and are no views of each other."""
    *offsets, length = accumulate((each.numel() for each in weights), initial=0)
    flat = torch.zeros(length, dtype=dtype, device=weights[0].device)
    return [
        flat.as_strided(each.shape, each.stride(), offset).data.copy_(each)
        for each, offset in zip(weights, offsets, strict=True)
    ]
