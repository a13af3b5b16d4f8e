/* Contexts, streams, events and kernels, also those that are compiled at run time. */
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>

#include "standin.h"

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = standin_error_text(error);
    return 0;
}
CUresult cuGetErrorName(CUresult error, const char **text) { return cuGetErrorString(error, text); }

/* Callers name a function without its version, and expect the latest. */
static void *function_named(const char *name) {
    char latest[128];
    snprintf(latest, sizeof latest, "%s_v2", name);
    return dlsym(RTLD_DEFAULT, latest) ?: dlsym(RTLD_DEFAULT, name);
}
#if CUDART_VERSION >= 12050
cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
    *function = function_named(name);
    if (status) *status = *function ? 0 : cudaDriverEntryPointSymbolNotFound;
    return 0;
}
CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    return cudaGetDriverEntryPointByVersion(name, function, version, flags, (void *)status);
}
#endif

/* NVRTC and the profiler try the driver's private calls, and do without them. */
CUresult cuGetExportTable(const void **table, const CUuuid *which) {
    Dl_info caller;
    int does_without = dladdr(__builtin_return_address(0), &caller) &&
                       (strstr(caller.dli_fname, "nvrtc") || strstr(caller.dli_fname, "cupti"));
    return does_without ? CUDA_ERROR_NOT_FOUND : standin_unknown(__func__);
}

CUresult cuCtxGetCurrent(CUcontext *context) { *context = HANDLE; return 0; }
CUresult cuCtxGetLimit(size_t *value, CUlimit which) { *value = 0; return 0; }
CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    return cuCtxGetCurrent(context);
}
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    *flags = 0, *is_active = 1;
    return 0;
}

/* The allocator keeps a pool for each stream, so each needs an identity. */
cudaError_t cudaStreamCreate(cudaStream_t *stream) { *stream = malloc(1); return 0; }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) {
    return cudaStreamCreate(stream);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    return cudaStreamCreate(stream);
}
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) { *priority = 0; return 0; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) {
    *least = 0, *most = -5;
    return 0;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = cudaStreamCaptureStatusNone;
    return 0;
}
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) {
    function(data);
    return 0;
}
cudaError_t cudaEventCreate(cudaEvent_t *event) { *event = HANDLE; return 0; }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
    return cudaEventCreate(event);
}
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t from, cudaEvent_t to) {
    *milliseconds = 1000; /* So that a compiler that tunes its kernels tries each only once. */
    return 0;
}

/* Each version of CUDA gives these other parameters after the first two. */
int capture_info(void *stream, int *status) __asm__("cudaStreamGetCaptureInfo");
int capture_info(void *stream, int *status) { *status = cudaStreamCaptureStatusNone; return 0; }
int capture_info_2(void *, int *) __asm__("cudaStreamGetCaptureInfo_v2");
int capture_info_2(void *stream, int *status) { return capture_info(stream, status); }

/* CUB picks its tuning by this, and fails unless the wheel has code for exactly that card. */
static int nearest_built_for(void) {
    static const int built_for[] = {120, 100, 90, 86, 80, 75};
    const int *each = built_for;
    while (*each > 75 && *each > 10 * card.major + card.minor) each++;
    return *each;
}
cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *about, const void *kernel) {
    int version = nearest_built_for();
    *about = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = 1024, .numRegs = 32, .ptxVersion = version, .binaryVersion = version};
    return 0;
}
CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction kernel) {
    *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return 0;
}

/* How many blocks share a multiprocessor depends on the kernel's code, which is not looked at. */
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *kernel,
                                                          int threads, size_t shared) {
    *blocks = 2;
    return 0;
}
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int *blocks, const void *kernel, int threads, size_t shared, unsigned flags) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared);
}
CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction kernel, int threads,
                                                     size_t shared) {
    return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared);
}

CUresult cuModuleLoadData(CUmodule *module, const void *code) { *module = HANDLE; return 0; }
CUresult cuModuleLoad(CUmodule *module, const char *path) { *module = HANDLE; return 0; }
CUresult cuModuleLoadDataEx(CUmodule *module, const void *code, unsigned count,
                            CUjit_option *options, void **values) {
    return cuModuleLoadData(module, code);
}
CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name) {
    *kernel = HANDLE;
    return 0;
}
void **__cudaRegisterFatBinary(void *code) {
    static void *binary;
    return &binary;
}
