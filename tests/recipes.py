"""How to build each of MXNet's operators, with inputs large enough to show in whole MiB."""

import ctypes
import re
from functools import partial

import mxnet as mx

from memviz.frameworks import worker
from memviz.frameworks.mxnet.library import ENGINE_SETTINGS
from memviz.frameworks.mxnet.listing import LOG_SETTINGS

MATRIX, CUBE, IMAGE = (1024, 1024), (4, 512, 512), (4, 16, 128, 128)
INFERRED = None

_REQUIRED = {
    "act_type": "relu",
    "a_max": "1",
    "a_min": "0",
    "axis": "0",
    "begin": "(0,)",
    "block_size": "2",
    "depth": "2",
    "dtype": "float32",
    "end": "(4,)",
    "kernel": "(1, 1)",
    "nsize": "3",
    "num_args": "2",
    "num_filter": "16",
    "num_hidden": "1024",
    "num_outputs": "2",
    "repeats": "1",
    "reps": "(1,)",
    "scalar": "2",
}
_WITH_WEIGHTS = [IMAGE, INFERRED, INFERRED]
_ROIS = [IMAGE, (1024, 5)]
_POOLED = {"pooled_size": "(8, 8)", "spatial_scale": "1"}
_WINDOW = {"kernel": "(1, 1)"}

SPECIAL = {
    "Activation": [
        ({"act_type": kind}, [MATRIX]) for kind in ("relu", "tanh", "softrelu", "softsign")
    ],
    "LeakyReLU": [({"act_type": kind}, [MATRIX]) for kind in ("leaky", "elu", "selu", "gelu")]
    + [({"act_type": "prelu"}, [MATRIX, INFERRED])],
    "Pooling": [(_WINDOW | {"pool_type": kind}, [IMAGE]) for kind in ("max", "avg", "sum")]
    + [({"pool_type": "max", "global_pool": "True"}, [(1024, 1024, 1, 1)])],
    "Pooling_v1": [(_WINDOW, [IMAGE])],
    "FullyConnected": [({"num_hidden": "1024"}, [MATRIX, INFERRED, INFERRED])],
    "Deconvolution": [(_WINDOW | {"num_filter": "16"}, [IMAGE, INFERRED])],
    "Embedding": [({"input_dim": "4", "output_dim": "1"}, [MATRIX, INFERRED])],
    "RNN": [
        ({"mode": mode, "state_size": "512", "num_layers": "1"}, [CUBE] + [INFERRED] * weights)
        for mode, weights in (("lstm", 3), ("gru", 2))
    ],
    "Reshape": [({"shape": "(-1,)"}, [MATRIX])],
    "Cast": [({"dtype": dtype}, [MATRIX]) for dtype in ("float32", "float16", "int32")],
    "Crop": [({"num_args": "1", "h_w": "(128, 128)"}, [IMAGE])],
    "Pad": [({"mode": "edge", "pad_width": str((0,) * 8)}, [IMAGE])],
    "UpSampling": [({"num_args": "1", "scale": "1", "sample_type": "nearest"}, [IMAGE])],
    "SequenceMask": [({}, [CUBE]), ({"use_sequence_length": "True"}, [CUBE, (512,)])],
    "ROIPooling": [(_POOLED, _ROIS)],
    "SoftmaxOutput": [({}, [MATRIX, INFERRED]), ({"out_grad": "True"}, [MATRIX, INFERRED])],
    "SVMOutput": [({}, [MATRIX, INFERRED])],
    "IdentityAttachKLSparseReg": [({}, [MATRIX, INFERRED])],
    "BilinearSampler": [({}, [IMAGE, (4, 2, 128, 128)])],
    "GridGenerator": [({"transform_type": "warp"}, [(32, 2, 128, 128)])],
    "CTCLoss": [({}, [CUBE, (512, 2)])],
    "slice_axis": [({"axis": "0", "begin": "0", "end": "None"}, [MATRIX])],
    "pick": [({}, [(1024, 1024, 1), MATRIX])],
    "softmax_cross_entropy": [({}, [MATRIX, (1024,)])],
    "moments": [({"axes": "(2,)"}, [(1024, 1024, 1)])],
    "_slice_assign": [({"begin": "(0,)", "end": "(1024,)"}, [MATRIX, MATRIX])],
    "_scatter_set_nd": [({"shape": str(MATRIX)}, [MATRIX, (4,), (2, 4)])],
    "_slice_assign_scalar": [({"begin": "(0,)", "end": "(4,)"}, [MATRIX])],
    "slice": [({"begin": "(0,)", "end": "(1024,)"}, [MATRIX])],
    "take": [({}, [MATRIX, (1024,)])],
    "_npi_boolean_mask_assign_tensor": [({}, [MATRIX, MATRIX, (1,)])],
    "_image_normalize": [({"mean": "(0,)", "std": "(1,)"}, [(3, 512, 512)])],
    "_np_reshape": [({"newshape": "(-1,)"}, [MATRIX])],
    "_npx_reshape": [({"newshape": "(-1,)"}, [MATRIX])],
    "_npi_diff": [({"n": "0"}, [MATRIX])],
    "_np_cumsum": [({"axis": "0"}, [MATRIX])],
    "_linalg_sumlogdiag": [({}, [(1 << 20, 1, 1)])],
    "_contrib_ROIAlign": [(_POOLED, _ROIS)],
    "_contrib_count_sketch": [({"out_dim": "1024"}, [MATRIX, (1, 1024), (1, 1024)])],
    "_contrib_MultiBoxDetection": [({}, [(4, 2, 1 << 16), (4, 1 << 18), (1, 1 << 16, 4)])],
    "_contrib_MultiBoxTarget": [({}, [(1, 1 << 16, 4), (4, 2, 5), (4, 2, 1 << 16)])],
    "_contrib_BilinearResize2D": [({"height": "128", "width": "128"}, [IMAGE])],
    "_contrib_interleaved_matmul_selfatt_qk": [({"heads": "2"}, [(512, 4, 768)])],
    "_contrib_interleaved_matmul_selfatt_valatt": [
        ({"heads": "2"}, [(512, 4, 768), (8, 512, 512)])
    ],
    "_contrib_SyncBatchNorm": [({"key": "key"}, [IMAGE] + [INFERRED] * 4)],
    **{op: [({}, _WITH_WEIGHTS)] for op in ("LayerNorm", "InstanceNorm", "GroupNorm")},
    **{
        op: [({}, [IMAGE] + [INFERRED] * 4)]
        for op in ("BatchNorm", "BatchNorm_v1", "_contrib_BatchNormWithReLU")
    },
    **{
        op: [(_WINDOW | {"num_filter": "16"}, _WITH_WEIGHTS)]
        for op in ("Convolution", "Convolution_v1")
    },
    **{
        op: [
            ({}, [MATRIX]),
            ({"dtype": "float32"}, [MATRIX]),
            ({"use_length": "True"}, [MATRIX, (1024,)]),
        ]
        for op in ("softmax", "softmin", "log_softmax")
    },
}

NOT_BUILT = {
    "_backward__contrib_count_sketch",  # these three exist only on a GPU
    "_backward__contrib_fft",
    "_backward__contrib_ifft",
    "_backward_add",  # an addition passes its gradient on without an operator
    "_contrib_intgemm_maxabsolute",
    "_contrib_quantized_flatten",
}
"""In the table from MXNet's source, but in no graph that these recipes bind."""


def variants(op):
    """Attributes and input shapes to try. Those that the operator rejects are passed over."""
    if op in SPECIAL:
        return SPECIAL[op]
    if re.search(
        r"_update|Custom|_foreach|_while_loop|_cond|Cached|_Native|_NDArray|_sg_|_cv|dgl", op
    ):
        return []
    signature = mx.operator.get_operator_arguments(op)
    arguments = dict(zip(signature.names, signature.types, strict=True))
    attrs = {
        name: _REQUIRED.get(name, "1") for name, kind in arguments.items() if "required" in kind
    }
    attrs |= {"scalar": "2"} if "scalar" in arguments else {}
    count = sum(
        2 if _is_list(kind) else kind.startswith(("NDArray", "Symbol"))
        for kind in arguments.values()
    )
    if any(_is_list(kind) for kind in arguments.values()) and "num_outputs" not in attrs:
        attrs["num_args"] = "2"
    if "pdf" in op:
        return [
            (
                attrs,
                [(1 << 20, 1)] + [(1 << 20, 1) if "dirichlet" in op else (1 << 20,)] * (count - 1),
            )
        ]
    return (
        [
            (attrs, [shape] * count)
            for shape in ([MATRIX] if "linalg" in op else [MATRIX, CUBE, IMAGE])
        ]
        if count
        else []
    )


_SMALL = {1 << 20: 8, 1 << 18: 32, 1 << 16: 8, 1024: 8, 768: 12, 512: 4, 128: 6}
_BOXES = (2, 3, 4)
_PSROI = {"output_dim": "4", "pooled_size": "2", "group_size": "2", "spatial_scale": "1"}
_SMALL_ONLY = {
    "BatchNorm": [
        ({name: "True", "fix_gamma": "False"}, [IMAGE] + [INFERRED] * 4)
        for name in ("use_global_stats", "output_mean_var", "cudnn_off")
    ],
    "Convolution": [(_WINDOW | {"num_filter": "16", "num_group": "16"}, _WITH_WEIGHTS)],
    "LayerNorm": [({name: "1"}, _WITH_WEIGHTS) for name in ("axis", "output_mean_var")],
    "SequenceLast": [({}, [CUBE])],
    "SequenceReverse": [({}, [CUBE])],
    "SpatialTransformer": [
        (
            {"target_shape": "(4, 4)", "transform_type": "affine", "sampler_type": "bilinear"},
            [IMAGE, (4, 6)],
        )
    ],
    "_contrib_DeformableConvolution": [
        (_WINDOW | {"num_filter": "4"}, [IMAGE, (4, 2, 6, 6), INFERRED, INFERRED])
    ],
    "_npi_diff": [({"n": "1"}, [MATRIX])],
    "_contrib_DeformablePSROIPooling": [(_PSROI | {"no_trans": "True"}, _ROIS)],
    "_contrib_PSROIPooling": [(_PSROI, _ROIS)],
    "_contrib_box_iou": [({}, [_BOXES, _BOXES])],
    "_contrib_interleaved_matmul_encdec_qk": [({"heads": "2"}, [(3, 2, 4), (3, 2, 8)])],
    "_contrib_interleaved_matmul_encdec_valatt": [({"heads": "2"}, [(3, 2, 8), (4, 3, 3)])],
    "_linalg_maketrian": [({}, [(2, 6)])],
    "_np_diagflat": [({}, [(4,)])],
    "_np_roll": [({"shift": "(1,)"}, [MATRIX])],
    "_npi_broadcast_to": [({"shape": "(3, 8)"}, [(1, 8)])],
    "_npi_einsum": [({"num_args": "2", "subscripts": "ij,jk"}, [MATRIX, MATRIX])],
    "_npi_hsplit": [({"indices": "(0, 3)", "axis": "1"}, [MATRIX])],
    "_npi_pad": [({"pad_width": "((1, 1), (1, 1))"}, [MATRIX])],
    "_npi_rot90": [({"axes": "(0, 1)"}, [MATRIX])],
    "_split_v2": [({"indices": "(0, 3)", "axis": "1"}, [MATRIX])],
    "broadcast_to": [({"shape": "(3, 8)"}, [(1, 8)])],
    "cast_storage": [({"stype": "default"}, [MATRIX])],
    "scatter_nd": [({"shape": "(8, 8)"}, [(1, 8), (1, 1)])],
    "sort": [({"axis": "1"}, [MATRIX])],
    "topk": [({"ret_typ": kind, "k": "2"}, [MATRIX]) for kind in ("value", "both")],
}


LABEL_SLOTS = {
    "Embedding": 0,
    **dict.fromkeys(["CTCLoss", "SequenceMask", "softmax_cross_entropy"], 1),
    **{f"{kind}RegressionOutput": 1 for kind in ("Linear", "Logistic", "MAE")},
}
"""Inputs whose gradient MXNet refuses, or leaves unwritten."""


def small_variants(op):
    """The same and some more, at sizes that are quick to run."""

    def small(text):
        return re.sub(r"\d+", lambda found: str(_SMALL.get(int(found[0]), found[0])), text)

    return [
        (
            {name: small(value) for name, value in attrs.items()},
            [shape and tuple(_SMALL.get(n, n) for n in shape) for shape in shapes],
        )
        for attrs, shapes in _SMALL_ONLY.get(op, []) + variants(op)
        if (op, attrs) != ("_npi_diff", {"n": "0"})  # it writes nothing
    ]


def every_operator():
    size, names = mx.base.mx_uint(), ctypes.POINTER(ctypes.c_char_p)()
    mx.base._LIB.NNListUniqueOps(ctypes.byref(size), ctypes.byref(names))
    handles = ctypes.cast(names, ctypes.POINTER(ctypes.c_void_p))
    found = []
    for index in range(size.value):
        name, unused = ctypes.c_char_p(), [ctypes.c_void_p() for _ in range(7)]
        handle = ctypes.c_void_p(handles[index])
        mx.base._LIB.NNGetOpInfo(handle, ctypes.byref(name), *map(ctypes.byref, unused[:6]))
        found.append(name.value.decode())
    return sorted(name for name in found if "backward" not in name.lower())


def check_each(check, operators):
    """The results by operator, from child processes, and the operators that crash the engine."""
    remaining, results, crashed = list(operators), {}, set()
    while remaining:
        job, first = partial(map, check, list(remaining)), remaining[0]
        try:
            for result in worker.stream(
                job, environment=ENGINE_SETTINGS | LOG_SETTINGS, timeout=900
            ):
                results[remaining.pop(0)] = result
        except worker.WorkerCrashError:
            if remaining[0] == first:  # else an earlier one may have done the damage
                crashed.add(remaining.pop(0))
    return results, crashed


def _is_list(kind):
    return kind.endswith("Symbol[]")
