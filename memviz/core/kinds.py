"""The kinds of PyTorch operator that do most of a step's arithmetic."""

MATRIX_PRODUCTS = frozenset({"mm", "addmm", "bmm", "baddbmm", "grouped_mm"})
PRODUCTS = MATRIX_PRODUCTS | {"mv", "addmv", "dot"}
"""With vectors too. On CUDA these are cuBLAS's."""
KEEPABLE = MATRIX_PRODUCTS | {"convolution", "attention"}
"""Those whose results a selective checkpoint may keep."""
RECURRENT = frozenset({"rnn", "rnn_layer"})
_RARE_PRODUCTS = frozenset({"addbmm", "int_mm", "scaled_mm"})
QUANTIZED_PRODUCTS = frozenset({"gemm_4bit", "int8_scaled_mm", "int8_mixed_scaled_mm"})
COSTLY = PRODUCTS | KEEPABLE | RECURRENT | _RARE_PRODUCTS | QUANTIZED_PRODUCTS
