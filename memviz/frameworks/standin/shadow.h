/* A rehearsal's own view of the files: what it writes goes to a shadow tree, and it reads that back.
   writes.c catches every system call that would change a file, and reads.c the library's reads. */
#pragma once
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#pragma GCC visibility push(hidden)

/* A file of this mode stands where a real one was removed. */
#define REMOVED (S_IFREG | S_ISVTX)
/* A folder with such a file of this name hides all that the real folder holds. */
#define REPLACED "/.replaced"
/* The sixth argument of a system call that is to be let through. */
#define OURS 0x6d656d76

extern const char *shadow_root; /* NULL outside a script's rehearsal. */

/* Where a path leads, with every link followed. */
struct place {
    char shadow[2 * PATH_MAX], *real; /* The second is the tail of the first. */
    mode_t shadow_mode, real_mode;    /* 0 where there is none, or the real one is hidden. */
    int is_hidden, is_unshadowed;
};

int find_place(int folder, const char *path, int follows, struct place *place);
mode_t mode_of(const char *path);
mode_t seen_mode(const struct place *place);

/* The result is the kernel's: an error is negative, and errno stays. The mark is wiped at once,
   or the program's next call would carry it. */
static inline long kernel(long call, long a, long b, long c, long d, long e) {
    register long r10 __asm__("r10") = d, r8 __asm__("r8") = e;
    __asm__ volatile("movl %[mark], %%r9d; syscall; xorl %%r9d, %%r9d"
                     : "+a"(call)
                     : "D"(a), "S"(b), "d"(c), "r"(r10), "r"(r8), [mark] "i"(OURS)
                     : "rcx", "r9", "r11", "memory", "cc");
    return call;
}
#define KERNEL(call, a, b, c) kernel(SYS_##call, (long)(a), (long)(b), (long)(c), 0, 0)

/* The C library's function of that name. */
#define NEXT(name)                                                  \
    ({                                                              \
        static void *next;                                          \
        (long (*)(long, ...))(next = next ?: dlsym(RTLD_NEXT, #name)); \
    })

#pragma GCC visibility pop
