/* Weights that take neither memory nor disk on their way from a file and back to one. */
#include "shadow.h"

#include <sys/mman.h>
#include <sys/uio.h>

#define LARGE (1 << 20)

/* Linux would refuse a private mapping of a file that is larger than the memory. */
void *mmap(void *at, size_t size, int access, int flags, int file, off_t offset) {
    if (shadow_root) flags |= MAP_NORESERVE * !(flags & MAP_HUGETLB);
    return (void *)syscall(SYS_mmap, at, size, access, flags, file, offset);
}
void *mmap64(void *, size_t, int, int, int, off64_t) __attribute__((alias("mmap")));

/* What has left the card is zeros. They become a hole in the file. */
static int leaves_a_hole(int file, const char *bytes, size_t size) {
    struct stat about;
    if (!shadow_root || size < LARGE || *bytes || memcmp(bytes, bytes + 1, size - 1)) return 0;
    if (KERNEL(fstat, file, &about, 0) || !S_ISREG(about.st_mode)) return 0;
    off_t start = lseek(file, 0, SEEK_CUR), end = start + size;
    if (fcntl(file, F_GETFL) & O_APPEND) return 0;
    if (start < about.st_size && fallocate(file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, start, size))
        return 0;
    return (end <= about.st_size || !ftruncate(file, end)) && lseek(file, end, SEEK_SET) == end;
}

ssize_t write(int file, const void *bytes, size_t size) {
    return leaves_a_hole(file, bytes, size) ? size : NEXT(write)(file, bytes, size);
}

/* As C++ streams write: what they have buffered, and then the large piece. */
ssize_t writev(int file, const struct iovec *pieces, int count) {
    if (!shadow_root || count != 2 || pieces[1].iov_len < LARGE) return NEXT(writev)(file, pieces, count);
    ssize_t first = write(file, pieces[0].iov_base, pieces[0].iov_len);
    if (first != pieces[0].iov_len) return first;
    ssize_t second = write(file, pieces[1].iov_base, pieces[1].iov_len);
    return second < 0 && !first ? second : first + (second < 0 ? 0 : second);
}
