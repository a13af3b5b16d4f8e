/* What the runtime and the driver say about the card. */
#include <cuda.h>
#include <cuda_runtime_api.h>

#include "standin.h"

struct card card;
struct log standin_log;

__attribute__((constructor)) static void read_card(void) {
    const char *words = getenv("MEMVIZ_STANDIN_CARD");
    if (words)
        sscanf(words, "%d %d.%d %d %zu %zu %95[^\n]", &card.count, &card.major, &card.minor,
               &card.multiprocessors, &card.total_bytes, &card.context_bytes, card.name);
}

int standin_unknown(const char *call) {
    standin_log.unknown_call = call;
    fprintf(stderr, "Error: memviz's stand-in for CUDA does not know %s.\n", call);
    return cudaErrorNotSupported;
}

const char *standin_error_text(int error) {
    static char text[160];
    if (error == cudaSuccess) return "no error";
    if (error == cudaErrorMemoryAllocation) return "out of memory";
    if (error == cudaErrorInvalidDevice) return "invalid device ordinal";
    snprintf(text, sizeof text, "the stand-in does not know %s", standin_log.unknown_call ?: "this");
    return text;
}

/* These follow from the compute capability, as the CUDA programming guide lists them. */
static int has_small_multiprocessors(void) {
    return card.major == 12 || (card.major == 8 && card.minor > 0);
}

static int threads_per_multiprocessor(void) {
    if (card.major == 7 && card.minor == 5) return 1024;
    return has_small_multiprocessors() ? 1536 : 2048;
}

static int most_shared_bytes(void) {
    if (card.major < 7) return 48 << 10;
    if (card.major == 7) return (card.minor == 5 ? 64 : 96) << 10;
    if (has_small_multiprocessors()) return 99 << 10;
    return (card.major == 8 ? 163 : 227) << 10;
}

static struct cudaDeviceProp properties(void) {
    struct cudaDeviceProp about = {
        .totalGlobalMem = card.total_bytes,
        .major = card.major,
        .minor = card.minor,
        .multiProcessorCount = card.multiprocessors,
        .maxThreadsPerMultiProcessor = threads_per_multiprocessor(),
        .maxBlocksPerMultiProcessor = 16,
        .maxThreadsPerBlock = 1024,
        .maxThreadsDim = {1024, 1024, 64},
        .maxGridSize = {INT32_MAX, 65535, 65535},
        .warpSize = 32,
        .regsPerBlock = 65536,
        .regsPerMultiprocessor = 65536,
        .sharedMemPerBlock = 48 << 10,
        .sharedMemPerBlockOptin = most_shared_bytes(),
        .sharedMemPerMultiprocessor = most_shared_bytes() + (card.major >= 8 ? 1024 : 0),
        .unifiedAddressing = 1,
        /* Libraries only tune by these, so they are the same for every card. */
        .l2CacheSize = 4 << 20,
        .memoryBusWidth = 256,
    };
    strcpy(about.name, card.name);
    return about;
}

/* The runtime and the driver number the attributes alike. */
int standin_attribute(int which, int *value) {
    struct cudaDeviceProp about = properties();
    switch (which) {
#define ANSWER(attribute, answer) \
    case CU_DEVICE_ATTRIBUTE_##attribute: *value = answer; return 0
        ANSWER(COMPUTE_CAPABILITY_MAJOR, about.major);
        ANSWER(COMPUTE_CAPABILITY_MINOR, about.minor);
        ANSWER(MULTIPROCESSOR_COUNT, about.multiProcessorCount);
        ANSWER(MAX_THREADS_PER_MULTIPROCESSOR, about.maxThreadsPerMultiProcessor);
        ANSWER(MAX_BLOCKS_PER_MULTIPROCESSOR, about.maxBlocksPerMultiProcessor);
        ANSWER(MAX_THREADS_PER_BLOCK, about.maxThreadsPerBlock);
        ANSWER(MAX_GRID_DIM_X, about.maxGridSize[0]);
        ANSWER(MAX_GRID_DIM_Y, about.maxGridSize[1]);
        ANSWER(MAX_GRID_DIM_Z, about.maxGridSize[2]);
        ANSWER(WARP_SIZE, about.warpSize);
        ANSWER(MAX_REGISTERS_PER_BLOCK, about.regsPerBlock);
        ANSWER(MAX_SHARED_MEMORY_PER_BLOCK, about.sharedMemPerBlock);
        ANSWER(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, about.sharedMemPerBlockOptin);
        ANSWER(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR, about.sharedMemPerMultiprocessor);
        ANSWER(RESERVED_SHARED_MEMORY_PER_BLOCK, card.major >= 8 ? 1024 : 0);
        ANSWER(L2_CACHE_SIZE, about.l2CacheSize);
        ANSWER(GLOBAL_MEMORY_BUS_WIDTH, about.memoryBusWidth);
        ANSWER(CLOCK_RATE, 1000000);
        ANSWER(MEMORY_CLOCK_RATE, 1000000);
        ANSWER(COOPERATIVE_LAUNCH, 1);
        ANSWER(VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED, 1);
        ANSWER(GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED, 0);
    }
    static char call[64];
    snprintf(call, sizeof call, "cudaDeviceGetAttribute for attribute %d", which);
    return standin_unknown(call);
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *about, int device) {
    *about = properties();
    return 0;
}
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
    return standin_attribute(which, value);
}
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    return standin_attribute(which, value);
}
cudaError_t cudaDeviceGetPCIBusId(char *text, int length, int device) {
    snprintf(text, length, "0000:00:00.0");
    return 0;
}
/* Further cards can be counted, but belong to other ranks. */
cudaError_t cudaSetDevice(int device) { return device ? cudaErrorInvalidDevice : 0; }
cudaError_t cudaGetDevice(int *device) { *device = 0; return 0; }
cudaError_t cudaGetDeviceCount(int *count) {
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    *count = !visible || (*visible && *visible != '-') ? card.count : 0;
    return *count ? 0 : cudaErrorNoDevice;
}
cudaError_t cudaDriverGetVersion(int *version) { *version = CUDART_VERSION; return 0; }
cudaError_t cudaRuntimeGetVersion(int *version) { *version = CUDART_VERSION; return 0; }
CUresult cuDriverGetVersion(int *version) { *version = CUDART_VERSION; return 0; }
CUresult cuDeviceGet(CUdevice *device, int ordinal) { *device = 0; return 0; }
CUresult cuDeviceGetCount(int *count) { *count = 1; return 0; }
CUresult cuCtxGetDevice(CUdevice *device) { *device = 0; return 0; }
