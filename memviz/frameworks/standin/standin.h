/* CUDA's libraries with no card behind them. Memory is addresses alone, and kernels do nothing. */
#pragma once
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define HANDLE ((void *)8) /* For an object that holds nothing. */
#define UUID "GPU-00000000-0000-0000-0000-000000000000"

extern struct card {
    int major, minor, multiprocessors, count;
    size_t total_bytes, context_bytes;
    char name[96];
} card;

/* What Python asks about: see `Log` in __init__.py. */
extern struct log {
    int64_t reads, launches, assumed, stretches;
    const char *unknown_call;
} standin_log;

enum assumed {
    CONVOLUTION_WORKSPACE = 1,
    ATTENTION_WORKSPACE = 2,
    RNN_SPACE = 4,
    OTHER_SPACE = 8,
    FFT_WORKSPACE = 16,
};

int standin_unknown(const char *call);
const char *standin_error_text(int error);
int standin_attribute(int which, int *value);
size_t standin_used_bytes(void);
int standin_is_on_card(const void *at);
