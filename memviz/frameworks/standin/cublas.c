/* cuBLAS and cuBLASLt. The framework gives them their workspace, so they allocate nothing. */
#define __CUDA_FP16_H__ /* These two headers need others that the wheels leave out. */
#define __CUDA_BF16_H__
#include <cublasLt.h>

#include "standin.h"

size_t cublasLtGetVersion(void) {
    return CUBLAS_VER_MAJOR * 10000 + CUBLAS_VER_MINOR * 100 + CUBLAS_VER_PATCH;
}
/* PyTorch keeps a workspace for each handle, so each needs an identity. */
cublasStatus_t cublasCreate_v2(cublasHandle_t *handle) { *handle = malloc(1); return 0; }
cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) { *handle = malloc(1); return 0; }
cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t *mode) { *mode = 0; return 0; }
cublasStatus_t cublasGetPointerMode_v2(cublasHandle_t handle, cublasPointerMode_t *mode) {
    *mode = 0;
    return 0;
}
cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t handle, cublasLtMatmulDesc_t product, cublasLtMatrixLayout_t a,
    cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
    cublasLtMatmulPreference_t wishes, int most, cublasLtMatmulHeuristicResult_t *found, int *count) {
    memset(found, 0, sizeof *found), *count = 1;
    return 0;
}
