/* cuFFT, whose workspace is taken to be nothing. Its header is not needed for these types. */
#include "standin.h"

int cufftCreate(int *plan) { *plan = 1; return 0; }
int cufftXtMakePlanMany(int plan, int rank, void *lengths, void *input, long long input_stride,
                        long long input_distance, int input_type, void *output,
                        long long output_stride, long long output_distance, int output_type,
                        long long batch, size_t *workspace, int type) {
    standin_log.assumed |= FFT_WORKSPACE, *workspace = 0;
    return 0;
}
int cufftSetAutoAllocation(int plan, int allocates) { return 0; }
int cufftSetStream(int plan, void *stream) { return 0; }
int cufftSetWorkArea(int plan, void *workspace) { return 0; }
int cufftXtExec(int plan, void *input, void *output, int direction) { return 0; }
int cufftDestroy(int plan) { return 0; }
