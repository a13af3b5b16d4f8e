"""The floating-point operations of a forward operator. A multiply-add is two."""

import math

from memviz.core.kinds import PRODUCTS, QUANTIZED_PRODUCTS, RECURRENT
from memviz.frameworks.sketch import NORMALIZATION_FLOPS
from memviz.frameworks.torch.operators import OperatorCall, tensors_in


def flops_of(call: OperatorCall) -> int:
    kind, args = call.traits.kind, call.args
    results = tensors_in(call.results)
    if kind == "grouped_mm":  # each row meets one group's matrix, whichever way they are divided
        return int(
            2
            * args[0].numel()
            * args[1].shape[-1]
            // (len(args[0]) if args[0].ndim > args[1].ndim else 1)
        )
    if kind in PRODUCTS:
        left_factor = args[1] if "add" in kind else args[0]
        return int(2 * results[0].numel() * left_factor.shape[-1])
    if kind.startswith("linear_cross_entropy"):
        return int(2 * args[0].numel() * len(args[1]))
    if kind in QUANTIZED_PRODUCTS:
        return int(2 * results[0].numel() * args[0].shape[-1])
    if kind == "convolution":
        is_transposed = args[6]
        positions = (args[0] if is_transposed else results[0]).numel()
        return int(2 * positions * math.prod(args[1].shape[1:]))
    if kind == "attention":
        query, key, value = args[:3]
        scores = math.prod(query.shape[:-1]) * key.shape[-2]
        return int(2 * scores * (query.shape[-1] + value.shape[-1]))
    if kind in RECURRENT:
        weights = args[1] if kind == "rnn" else args[1:3]
        return int(2 * math.prod(args[0].shape[:-1]) * sum(each.numel() for each in weights))
    if kind in ("batch_norm", "layer_norm", "group_norm", "rms_norm"):
        return int(NORMALIZATION_FLOPS * args[0].numel())
    if call.traits.leaves_blank:
        return 0
    # Else one for each element, of the input too where that is reduced rather than looked up.
    looked_up = kind in ("embedding", "index", "index_select", "gather")
    operands = results if looked_up else [*results, *tensors_in(args[:1])]
    return int(max((each.numel() for each in operands), default=0))


def is_causal(call: OperatorCall) -> bool:
    if call.traits.kind != "attention":
        return False
    names = (each.name for each in call.operator._schema.arguments)
    return bool((dict(zip(names, call.args, strict=False)) | call.kwargs).get("is_causal"))
