"""What each operator may overwrite, alias or leave unread.

Python cannot ask the engine for `FInplaceOption`, `FInplaceIdentity` or `FIgnoreInputs`, so these
are the facts of MXNet 1.9.1, checked against the engine operator by operator in the tests.
"""

from memviz.core.topology import Reuse

Pairs = tuple[tuple[int, int], ...]


def _named(template: str, names: str) -> list[str]:
    return [template.format(name) for name in names.split()]


_TRIGONOMETRY = "sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh"
_MATH = (
    f"{_TRIGONOMETRY} cbrt degrees expm1 log log10 log1p log2 radians reciprocal sign sqrt square"
)
_ROUNDING = "ceil fix floor rint trunc"
_SPECIAL = "abs erf erfinv gamma gammaln rcbrt relu rsqrt sigmoid smooth_l1 softsign"
_COMPARISONS = "equal not_equal greater greater_equal lesser lesser_equal"
_NUMPY_COMPARISONS = "equal not_equal greater greater_equal less less_equal"
_LOGIC = "logical_and logical_or logical_xor"
_BITS = "bitwise_and bitwise_or bitwise_xor lcm"
_TWO_SIDED = "hypot maximum minimum mod power"

_VIEWS = frozenset(
    _named("{}", "BlockGrad Cast Flatten Reshape amp_cast expand_dims make_loss reshape_like")
    + _named(
        "_{}", "copy identity_with_attr_like_rhs scatter_set_nd np_copy np_reshape npx_reshape"
    )
    + _named("_backward_{}", "amp_cast cast copy hard_sigmoid reshape")
    + _named("_contrib_{}", "gradientmultiplier quantize_v2")
)

_OVERWRITES: dict[Pairs, list[str]] = {
    ((0, 0),): [
        *_named("{}", f"{_MATH} {_ROUNDING} {_SPECIAL} exp round negative logical_not"),
        *_named("{}", "add_n hard_sigmoid log_softmax moments softmax softmin"),
        *_named("{}", "Activation Dropout GroupNorm LayerNorm LeakyReLU MakeLoss SequenceMask"),
        *_named("{}", "IdentityAttachKLSparseReg SoftmaxActivation"),
        *_named("{}Output", "LinearRegression LogisticRegression MAERegression SVM Softmax"),
        *_named("_{}", "image_normalize np_cumsum npx_relu npx_sigmoid shuffle slice_assign"),
        *_named("_{}_scalar", f"{_COMPARISONS} {_LOGIC} {_TWO_SIDED} plus minus mul div"),
        *_named("_{}_scalar", "rdiv rminus rmod rpower scatter_minus scatter_plus slice_assign"),
        *_named("_contrib_{}", "backward_gradientmultiplier div_sqrt_dim intgemm_maxabsolute"),
        *_named("_contrib_{}", "quadratic round_ste sign_ste"),
        *_named("_linalg_{}", "gelqf inverse potrf potri syevd"),
        *_named("_npi_{}", f"{_MATH} {_ROUNDING} absolute arctan2 around cholesky diff ediff1d"),
        *_named("_npi_{}", "exp isfinite isinf isnan isneginf isposinf logical_not nan_to_num"),
        *_named("_npi_{}", "negative tril boolean_mask_assign_tensor"),
        *_named("_npi_{}_scalar", f"{_NUMPY_COMPARISONS} {_BITS} true_divide rtrue_divide"),
        *_named("_npi_{}_scalar", "boolean_mask_assign"),
        *_named("_backward_{}", "Activation Dropout LeakyReLU SoftmaxActivation SoftmaxOutput"),
        *_named("_backward_{}", "IdentityAttachKLSparseReg L2Normalization"),
        *_named("_backward_{}", "div_scalar mul_scalar"),
        *_named("_backward_linalg_{}", "gelqf inverse potrf syevd"),
    ],
    ((0, 0), (1, 0)): [
        *_named("elemwise_{}", "add sub mul div"),
        *_named("_{}", f"{_COMPARISONS} {_LOGIC} {_TWO_SIDED} grad_add scatter_elemwise_div"),
        *_named("broadcast_{}", f"{_COMPARISONS} {_LOGIC} {_TWO_SIDED} add sub mul div"),
        *_named("_npi_{}", f"{_NUMPY_COMPARISONS} {_BITS} add subtract multiply true_divide"),
        *_named("_npi_{}", "copysign hypot ldexp mod power"),
        *_named("_backward_{}", f"{_MATH} {_SPECIAL}"),
        *_named("_backward_{}_scalar", f"{_TWO_SIDED} rdiv rmod rpower"),
        *_named("_backward_npi_{}_scalar", "arctan2 rarctan2 ldexp rldexp"),
    ],
    ((0, 0), (0, 1)): _named("_backward_{}", "add sub")
    + _named("_backward_{}", "broadcast_add broadcast_sub npi_broadcast_add npi_broadcast_sub"),
    ((0, 1),): [
        *_named("_backward_{}", f"{_TWO_SIDED} div mul linalg_trmm"),
        *_named("_backward_broadcast_{}", f"{_TWO_SIDED} div mul"),
        *_named("_backward_npi_broadcast_{}", "div mod mul power"),
        *_named("_backward_npi_{}", "copysign hypot ldexp"),
    ],
    ((1, 0),): [
        *_named("_{}", "linalg_trmm linalg_trsm npi_where_lscalar npi_where_rscalar"),
        *_named("_backward_{}", "FullyConnected Pooling_v1 linalg_sumlogdiag"),
        *_named("_backward_{}_reg_out", "linear logistic mae"),
        *_named("_backward__contrib_{}", "fft ifft"),
    ],
    ((1, 0), (2, 0)): ["_npi_where"],
    ((0, 1), (1, 0)): ["_backward_linalg_trsm"],
    ((0, 2),): ["_npi_svd"],
    ((2, 0),): ["_linalg_gemm", "_backward_npi_svd"],
    ((2, 1),): ["_backward_linalg_gemm2"],
    ((2, 1), (3, 2)): ["_backward_linalg_gemm"],
    ((0, 0), (1, 1), (2, 2)): ["_contrib_quantized_flatten"],
    ((1, 0), (2, 1)): _named("_backward_pdf_{}", "dirichlet exponential poisson"),
    ((1, 0), (2, 1), (3, 2)): _named(
        "_backward_pdf_{}", "gamma generalized_negative_binomial negative_binomial normal uniform"
    ),
}
_PAIRS = {kind: pairs for pairs, kinds in _OVERWRITES.items() for kind in kinds}

_SOFTMAX_GRADIENTS = _named("_backward_{}", "softmax softmin log_softmax")
_SOFTMAX_GRADIENT_PAIRS: dict[int, Pairs] = {  # by input count: plain, with a dtype, with lengths
    2: ((0, 0), (1, 0)),
    3: ((0, 0), (1, 0), (2, 0)),
    4: ((0, 0), (1, 0), (2, 1), (3, 0)),
}

# These ask for their first output, but the engine's bridge for old operators gives them their last.
_LEGACY_SOURCES = {
    "_backward_SequenceMask": 0,
    "_backward_SVMOutput": 1,
    "_backward__contrib_count_sketch": 1,
}

_UNREAD = dict.fromkeys(["_identity_with_attr_like_rhs", "reshape_like"], (1,)) | dict.fromkeys(
    _named("{}_like", "zeros ones _contrib_arange _npi_full")
    + _named("_random_{}_like", "exponential gamma normal poisson uniform negative_binomial")
    + ["_random_generalized_negative_binomial_like"],
    (0,),
)


def reuses(kind: str, input_count: int, output_count: int) -> tuple[Reuse, ...]:
    if kind in _VIEWS:
        return (Reuse(0, 0, view=True),)
    if kind in ("amp_multicast", "_backward_amp_multicast"):
        return tuple(Reuse(index, index, view=True) for index in range(output_count))
    pairs = _PAIRS.get(kind, ())
    if kind in _SOFTMAX_GRADIENTS:
        pairs = _SOFTMAX_GRADIENT_PAIRS[input_count]
    elif kind in _LEGACY_SOURCES:
        pairs = ((_LEGACY_SOURCES[kind], output_count - 1),)
    elif kind == "_backward_Pooling" and input_count == 5:  # MKL-DNN's, which has a workspace
        pairs = ((1, 0),)
    return tuple(Reuse(*pair) for pair in pairs if pair[0] < input_count and pair[1] < output_count)


def unread(kind: str) -> tuple[int, ...]:
    return _UNREAD.get(kind, ())


def is_view(kind: str) -> bool:
    return kind in _VIEWS
