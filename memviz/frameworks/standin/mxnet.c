/* What MXNet calls and PyTorch does not. */
#include <cudnn.h>

#include "standin.h"

cudaError_t cudaMallocPitch(void **at, size_t *pitch, size_t width, size_t rows) {
    *pitch = (width + 511) / 512 * 512;
    return cudaMalloc(at, *pitch * rows);
}
cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                              size_t width, size_t rows, enum cudaMemcpyKind kind,
                              cudaStream_t stream) {
    for (size_t row = 0; row < rows && !standin_is_on_card(to); row++)
        cudaMemcpy((char *)to + row * to_pitch, (char *)from + row * from_pitch, width, kind);
    return 0;
}

/* cuDNN's older interface for convolutions: one algorithm, which is assumed to need no workspace. */

#define TENSOR cudnnTensorDescriptor_t
#define FILTER cudnnFilterDescriptor_t

#define OFFER(name, Result, First, Second, Written)                                      \
    cudnnStatus_t name(cudnnHandle_t handle, First first, Second second,                 \
                       cudnnConvolutionDescriptor_t convolution, Written written,        \
                       int most, int *count, Result *found) {                            \
        *found = (Result){.determinism = CUDNN_DETERMINISTIC}, *count = 1;               \
        return 0;                                                                        \
    }

#define CONVOLUTION(Pass, Short, ...)                                                    \
    OFFER(cudnnFindConvolution##Pass##Algorithm, cudnnConvolution##Short##AlgoPerf_t,    \
          __VA_ARGS__)                                                                   \
    OFFER(cudnnGetConvolution##Pass##Algorithm_v7, cudnnConvolution##Short##AlgoPerf_t,  \
          __VA_ARGS__)                                                                   \
    WORKSPACE(cudnnGetConvolution##Pass##WorkspaceSize, cudnnConvolution##Short##Algo_t, \
              __VA_ARGS__)                                                               \
    cudnnStatus_t cudnnGetConvolution##Pass##AlgorithmMaxCount(cudnnHandle_t handle,     \
                                                               int *count) {             \
        *count = 1;                                                                      \
        return 0;                                                                        \
    }

#define WORKSPACE(name, Algorithm, First, Second, Written)                               \
    cudnnStatus_t name(cudnnHandle_t handle, First first, Second second,                 \
                       cudnnConvolutionDescriptor_t convolution, Written written,        \
                       Algorithm algorithm, size_t *bytes) {                             \
        standin_log.assumed |= CONVOLUTION_WORKSPACE, *bytes = 0;                        \
        return 0;                                                                        \
    }

CONVOLUTION(Forward, Fwd, TENSOR, FILTER, TENSOR)
CONVOLUTION(BackwardData, BwdData, FILTER, TENSOR, TENSOR)
CONVOLUTION(BackwardFilter, BwdFilter, TENSOR, TENSOR, FILTER)

/* MXNet writes dropout's mask into an output of the pool, and only checks that it would fit. */
cudnnStatus_t cudnnDropoutGetReserveSpaceSize(TENSOR x, size_t *bytes) { *bytes = 0; return 0; }
