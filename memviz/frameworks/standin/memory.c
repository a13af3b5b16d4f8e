/* The card's memory. Its addresses lie above all that a process can map, and are never touched. */
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <sys/mman.h>

#include "standin.h"

#define LOWEST (1ull << 48)
#define PAGE (2ull << 20)

struct block { uintptr_t start; size_t size; struct block *next; };

static struct block *on_card, *pinned;
static uintptr_t last_start = 1ull << 55;
static size_t used;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

size_t standin_used_bytes(void) { return used; }
int standin_is_on_card(const void *at) { return (uintptr_t)at >= LOWEST; }

/* Each lies below the last, as a real card's tend to. Ties between free blocks depend on that. */
static uintptr_t new_addresses(size_t size) {
    return __atomic_sub_fetch(&last_start, (size + PAGE - 1) / PAGE * PAGE, __ATOMIC_SEQ_CST);
}

static size_t free_bytes(void) {
    size_t room = card.total_bytes - card.context_bytes;
    return used < room ? room - used : 0;
}

/* A card that stretches still refuses once, so that the allocator gives back all that it can. */
static int stretches_for(size_t size) {
    static size_t most_used;
    static int64_t refused_at = -1;
    if (!standin_log.stretches) return 0;
    if (used + size <= most_used) return 1;
    if (refused_at != standin_log.launches) return refused_at = standin_log.launches, 0;
    return most_used = used + size, 1;
}

static int take(size_t size) {
    pthread_mutex_lock(&lock);
    int fits = size <= free_bytes() || stretches_for(size);
    used += fits ? size : 0;
    pthread_mutex_unlock(&lock);
    return fits;
}

static void give_back(size_t size) {
    pthread_mutex_lock(&lock);
    used -= size;
    pthread_mutex_unlock(&lock);
}

static void add(struct block **list, const void *start, size_t size) {
    struct block *block = malloc(sizeof *block);
    pthread_mutex_lock(&lock);
    *block = (struct block){(uintptr_t)start, size, *list};
    *list = block;
    pthread_mutex_unlock(&lock);
}

/* The size of the block around that address, or 0. */
static size_t find(struct block **list, const void *at, int removes) {
    pthread_mutex_lock(&lock);
    while (*list && (uintptr_t)at - (*list)->start >= (*list)->size) list = &(*list)->next;
    struct block *block = *list;
    size_t size = block ? block->size : 0;
    if (block && removes) *list = block->next, free(block);
    pthread_mutex_unlock(&lock);
    return size;
}

cudaError_t cudaMalloc(void **at, size_t size) {
    if (!take(size)) return cudaErrorMemoryAllocation;
    *at = size ? (void *)new_addresses(size) : NULL;
    if (size) add(&on_card, *at, size);
    return 0;
}
cudaError_t cudaFree(void *at) { give_back(find(&on_card, at, 1)); return 0; }
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {
    *total = card.total_bytes, *free = free_bytes();
    return 0;
}
cudaError_t cudaGetSymbolAddress(void **at, const void *symbol) { *at = (void *)LOWEST; return 0; }

/* Expandable segments reserve addresses and pages apart. A page's handle is its size. */
CUresult cuMemAddressReserve(CUdeviceptr *at, size_t size, size_t alignment, CUdeviceptr wanted,
                             unsigned long long flags) {
    *at = new_addresses(size);
    return 0;
}
CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *kind, unsigned long long flags) {
    *handle = size;
    return take(size) ? 0 : CUDA_ERROR_OUT_OF_MEMORY;
}
CUresult cuMemRelease(CUmemGenericAllocationHandle handle) { give_back(handle); return 0; }
CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *kind,
                                       CUmemAllocationGranularity_flags option) {
    *size = PAGE;
    return 0;
}

cudaError_t cudaHostAlloc(void **at, size_t size, unsigned flags) {
    if (posix_memalign(at, 4096, size + 1)) return cudaErrorMemoryAllocation;
    add(&pinned, *at, size + 1);
    return 0;
}
cudaError_t cudaMallocHost(void **at, size_t size) { return cudaHostAlloc(at, size, 0); }
cudaError_t cudaFreeHost(void *at) { find(&pinned, at, 1), free(at); return 0; }
cudaError_t cudaHostRegister(void *at, size_t size, unsigned flags) {
    add(&pinned, at, size);
    return 0;
}
cudaError_t cudaHostUnregister(void *at) { find(&pinned, at, 1); return 0; }

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *about, const void *at) {
    *about = (struct cudaPointerAttributes){.devicePointer = (void *)at};
    if (standin_is_on_card(at)) about->type = cudaMemoryTypeDevice;
    else if (find(&pinned, at, 0)) about->type = cudaMemoryTypeHost;
    return 0;
}
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr at) {
    if (which != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return standin_unknown(__func__);
    *(CUdeviceptr *)value = at;
    return 0;
}

/* Whole pages are given back to the system, so that saving a large model takes no memory. */
static void zero(char *start, size_t size) {
    size_t before = -(uintptr_t)start % 4096, pages = size < PAGE ? 0 : (size - before) / 4096 * 4096;
    if (!pages || madvise(start + before, pages, MADV_DONTNEED)) before = pages = 0;
    memset(start, 0, before), memset(start + before + pages, 0, size - before - pages);
}

/* What is read from the card is zero. Python learns of the read, and may know better. */
cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    if (standin_is_on_card(to) || !size) return 0;
    if (standin_is_on_card(from)) zero(to, size), standin_log.reads++;
    else memmove(to, from, size);
    return 0;
}
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
    return cudaMemcpy(to, from, size, kind);
}
