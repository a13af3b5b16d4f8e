"""A language model's loss, computed without ever holding all of its logits."""

from typing import Any

import torch
from torch.nn import functional

from memviz.support.errors import UsageError


def chunk_loss(model: Any) -> Any:
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model
    name = type(inner).__name__
    head: Any = getattr(inner, "get_output_embeddings", lambda: None)()
    if not hasattr(functional, "linear_cross_entropy"):
        raise UsageError(f"PyTorch {torch.__version__} has no `F.linear_cross_entropy`.")
    if isinstance(loss := getattr(inner, "loss_function", None), _Chunked):
        return model
    is_causal = getattr(loss, "__name__", "") == "ForCausalLMLoss"
    if not is_causal or inner.config.is_encoder_decoder:
        raise UsageError(f"{name} is no causal language model of transformers'. {_WRITE_IT}")
    if type(head) is not torch.nn.Linear or head.bias is not None:
        raise UsageError(f"The last layer of {name} has a bias, or is wrapped. {_WRITE_IT}")
    inner.loss_function = chunked = _Chunked(head, loss)
    head.forward = chunked.score
    inner.register_forward_hook(chunked.end, always_call=True)
    inner.register_forward_pre_hook(chunked.begin, with_kwargs=True)
    return model


class _Chunked:
    """In training the last layer hands its input on, and the loss applies its weight."""

    def __init__(self, head: Any, usual: Any) -> None:
        self._head, self._usual = head, usual
        self._is_on = False
        self._hidden: Any = None

    def begin(self, model: Any, _: Any, kwargs: dict[str, Any]) -> None:
        if model.get_output_embeddings() is not self._head:
            raise UsageError("Its last layer has been replaced. Call `chunk_loss` after that.")
        self._is_on = model.training and kwargs.get("labels") is not None

    def score(self, hidden: Any) -> Any:
        if not self._is_on:
            return functional.linear(hidden, self._head.weight)
        self._hidden = hidden
        return hidden

    def __call__(self, logits: Any, labels: Any, *args: Any, **options: Any) -> Any:
        if not self._is_on:
            return self._usual(logits, labels, *args, **options)
        if logits is not self._hidden:
            raise UsageError(_CHANGES_ITS_LOGITS)
        self._hidden, ignored = None, options.get("ignore_index", -100)
        if (targets := options.get("shift_labels")) is None:
            targets = functional.pad(labels[..., 1:], (0, 1), value=ignored)
        count = options.get("num_items_in_batch")
        loss = functional.linear_cross_entropy(
            logits.flatten(0, -2).to(self._head.weight.dtype),
            self._head.weight,
            targets.flatten().to(logits.device),
            reduction="none",  # or it would sum in the weights' dtype
            ignore_index=ignored,
            options=torch.nn.LinearCrossEntropyOptions(),
        ).float()
        return loss.sum() / ((targets != ignored).sum() if count is None else count)

    def end(self, _model: Any, _args: Any, output: Any) -> Any:
        was_on, is_unused = self._is_on, self._hidden is not None
        self._is_on, self._hidden = False, None
        if not was_on or output is None:
            return output
        if is_unused:
            raise UsageError(_CHANGES_ITS_LOGITS)
        if isinstance(output, tuple):
            return output[0], None, *output[2:]
        return type(output)(**{name: each for name, each in output.items() if name != "logits"})


_WRITE_IT = "Write its loss with `F.linear_cross_entropy`."
_CHANGES_ITS_LOGITS = (
    "This model does more with its logits than hand them to its loss, so they cannot be chunked."
)
