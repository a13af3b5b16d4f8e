/* NVML, through which memviz and PyTorch find a card. It names a call that is missing by itself. */
#include "standin.h"

#define NOT_SUPPORTED 3

struct memory { unsigned long long total, free, used; };

int nvmlInit(void) { return 0; }
int nvmlInit_v2(void) { return 0; }
int nvmlInitWithFlags(unsigned flags) { return 0; }
int nvmlShutdown(void) { return 0; }
const char *nvmlErrorString(int error) { return "Not Supported"; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = card.count; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **device) { *device = HANDLE; return 0; }
int nvmlDeviceGetHandleByUUID(const char *uuid, void **device) { *device = HANDLE; return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *bus, void **device) { *device = HANDLE; return 0; }
int nvmlSystemGetCudaDriverVersion_v2(int *version) {
    int cudaDriverGetVersion(int *);
    return cudaDriverGetVersion(version);
}
int nvmlDeviceGetUUID(void *device, char *text, unsigned length) {
    snprintf(text, length, UUID);
    return 0;
}
int nvmlDeviceGetName(void *device, char *text, unsigned length) {
    snprintf(text, length, "%s", card.name);
    return 0;
}
int nvmlDeviceGetCudaComputeCapability(void *device, int *major, int *minor) {
    *major = card.major, *minor = card.minor;
    return 0;
}
/* As an idle card would show it: a process's context counts once that process has allocated. */
int nvmlDeviceGetMemoryInfo(void *device, struct memory *memory) {
    size_t used = standin_used_bytes() ? standin_used_bytes() + card.context_bytes : 0;
    *memory = (struct memory){card.total_bytes, used < card.total_bytes ? card.total_bytes - used : 0, used};
    return 0;
}
int nvmlDeviceGetComputeRunningProcesses(void *device, unsigned *count, void *processes) {
    *count = 0;
    return 0;
}

/* PyTorch insists that these exist. A lone card has no links. */
int nvmlDeviceGetNvLinkRemoteDeviceType(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetNvLinkRemotePciInfo_v2(void) { return NOT_SUPPORTED; }
int nvmlDeviceGetGpuFabricInfoV(void) { return 0; }
