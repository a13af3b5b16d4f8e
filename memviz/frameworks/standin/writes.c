/* Writing to the shadow. The kernel hands us every call that would change a file, so that native
   code with system calls of its own is caught too. A program that lacks this library dies of it. */
#include "shadow.h"

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <ucontext.h>

#define COUNT(array) (sizeof array / sizeof *array)
#define WRITING (O_WRONLY | O_RDWR | O_CREAT | O_TRUNC)
#define SYS_openat2 437
#define SYS_io_uring_setup 425
#define SYS_fchmodat2 452

enum kind { OPENS, MAKES, REMOVES, MOVES, LINKS, LABELS, REFUSED };

/* Positions count from 1. With `is_at`, a folder stands before each path. */
static const struct call { int number, kind, is_at, path, source, flags; } calls[] = {
    {SYS_open, OPENS, 0, 1, .flags = 2},  {SYS_openat, OPENS, 1, 2, .flags = 3},
    {SYS_creat, OPENS, 0, 1},             {SYS_truncate, OPENS, 0, 1},
    {SYS_mkdir, MAKES, 0, 1},             {SYS_mkdirat, MAKES, 1, 2},
    {SYS_mknod, MAKES, 0, 1},             {SYS_mknodat, MAKES, 1, 2},
    {SYS_symlink, MAKES, 0, 2},           {SYS_symlinkat, MAKES, 1, 3},
    {SYS_unlink, REMOVES, 0, 1},          {SYS_unlinkat, REMOVES, 1, 2},
    {SYS_rmdir, REMOVES, 0, 1},           {SYS_rename, MOVES, 0, 2, 1},
    {SYS_renameat, MOVES, 1, 4, 2},       {SYS_renameat2, MOVES, 1, 4, 2},
    {SYS_link, LINKS, 0, 2, 1},           {SYS_linkat, LINKS, 1, 4, 2},
    {SYS_chmod, LABELS, 0, 1},            {SYS_fchmodat, LABELS, 1, 2},
    {SYS_chown, LABELS, 0, 1},            {SYS_fchownat, LABELS, 1, 2},
    {SYS_lchown, LABELS, 0, 1},           {SYS_utimensat, LABELS, 1, 2},
    {SYS_utime, LABELS, 0, 1},            {SYS_utimes, LABELS, 0, 1},
    {SYS_setxattr, LABELS, 0, 1},         {SYS_lsetxattr, LABELS, 0, 1},
    {SYS_removexattr, LABELS, 0, 1},      {SYS_lremovexattr, LABELS, 0, 1},
    {SYS_openat2, REFUSED},               {SYS_io_uring_setup, REFUSED},
    {SYS_fchmodat2, REFUSED},
};

/* While a thread downloads, it writes to the real files. It still replaces none. */
static __thread __attribute__((tls_model("initial-exec"))) int downloads;
void standin_downloading(int change) { downloads += change; }

static int may_download_to(const struct place *place, int replaces) {
    struct stat about;
    int is_full = S_ISREG(place->real_mode) && !KERNEL(stat, place->real, &about, 0) && about.st_size;
    int is_shadowed = place->is_hidden || (place->shadow_mode && !S_ISDIR(place->shadow_mode));
    return downloads && !is_shadowed && !(replaces && is_full);
}

static void make_parents(char *path) {
    for (char *slash = path; (slash = strchr(slash + 1, '/')); *slash = '/')
        *slash = 0, KERNEL(mkdir, path, 0777, 0);
}

/* Fails where the script itself would. */
static long require_parent(const struct place *place) {
    struct place parent;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%.*s/", (int)(strrchr(place->real, '/') - place->real), place->real);
    long error = find_place(AT_FDCWD, path, 1, &parent);
    if (error || !S_ISDIR(seen_mode(&parent))) return error ?: seen_mode(&parent) ? -ENOTDIR : -ENOENT;
    return S_ISDIR(parent.real_mode) ? KERNEL(access, parent.real, W_OK, 0) : 0;
}

static void mark_removed(const char *path) {
    long file = KERNEL(open, path, O_WRONLY | O_CREAT, S_ISVTX);
    if (file >= 0) close(file);
}

static void mark_replaced(const struct place *folder) {
    char path[sizeof folder->shadow];
    if (!folder->is_unshadowed && S_ISDIR(mode_of(folder->shadow)))
        mark_removed(strcat(strcpy(path, folder->shadow), REPLACED));
}

/* Until `visit` fails. With `is_raw`, it meets only the shadow's entries, and the marks too. */
static long each_entry(const char *folder, int is_raw, long (*visit)(const char *)) {
    DIR *listing = is_raw ? (DIR *)NEXT(opendir)((long)folder) : opendir(folder);
    struct dirent64 *entry;
    char path[2 * PATH_MAX];
    long error = 0;
    if (!listing) return -errno;
    while (!error && (entry = is_raw ? (void *)NEXT(readdir64)((long)listing) : readdir64(listing)))
        if (strcmp(entry->d_name, ".") && strcmp(entry->d_name, ".."))
            snprintf(path, sizeof path, "%s/%s", folder, entry->d_name), error = visit(path);
    closedir(listing);
    return error;
}
static long is_there(const char *path) { return -ENOTEMPTY; }
static long unlinked(const char *path) { return KERNEL(unlink, path, 0, 0); }

/* Leaves the shadow with room at that place, and nothing there. */
static long clear(struct place *place) {
    long error = S_ISDIR(seen_mode(place)) ? each_entry(place->real, 0, is_there) : 0;
    if (error || (error = require_parent(place))) return error;
    if (S_ISDIR(place->shadow_mode))
        return each_entry(place->shadow, 1, unlinked), KERNEL(rmdir, place->shadow, 0, 0);
    if (place->shadow_mode) return unlinked(place->shadow);
    return make_parents(place->shadow), 0;
}

static long copy_named(const char *path);

static long copy_to_shadow(struct place *place, int with_contents) {
    if (place->is_unshadowed || (place->shadow_mode && !S_ISDIR(place->shadow_mode))) return 0;
    make_parents(place->shadow);
    if (S_ISDIR(seen_mode(place)))
        return KERNEL(mkdir, place->shadow, 0777, 0), each_entry(place->real, 0, copy_named);
    if (S_ISLNK(place->real_mode)) {
        char target[PATH_MAX] = "";
        KERNEL(readlink, place->real, target, PATH_MAX - 1);
        return KERNEL(symlink, target, place->shadow, 0);
    }
    if (!S_ISREG(place->real_mode)) return 0;
    long to = KERNEL(open, place->shadow, O_WRONLY | O_CREAT, place->real_mode & 0777), left = 0;
    if (to < 0) return to;
    if (with_contents) {
        long from = KERNEL(open, place->real, O_RDONLY, 0);
        while ((left = kernel(SYS_sendfile, to, from, 0, 1 << 30, 0)) > 0) {}
        close(from);
    }
    return close(to), left;
}

static long copy_named(const char *path) {
    struct place place;
    return find_place(AT_FDCWD, path, 0, &place) ?: copy_to_shadow(&place, 1);
}

static long carry_out(const struct call *call, long *given) {
    struct place place, source = {.is_unshadowed = 1};
#define FIND(at, follows, place) \
    find_place(call->is_at ? given[at - 1] : AT_FDCWD, (char *)given[at], follows, place)
#define AGAIN() kernel(call->number, given[1], given[2], given[3], given[4], given[5])
#define ON(path_) (given[call->path] = (long)(path_), AGAIN())
    if (!given[call->path] || !*(char *)given[call->path]) return AGAIN(); /* On an open file. */
    int flags = call->flags ? given[call->flags] : call->number == SYS_creat ? WRITING : 0;
    int follows = call->kind == LABELS || (call->kind == OPENS && !(flags & (O_NOFOLLOW | O_EXCL)));
    long error = FIND(call->path, follows, &place);
    if (error || (call->source && (error = FIND(call->source, 0, &source)))) return error;
    mode_t mode = seen_mode(&place);

    int replaces = call->kind == MOVES || flags & O_TRUNC;
    int is_real = place.is_unshadowed || may_download_to(&place, replaces);
    if (is_real && (source.is_unshadowed || (may_download_to(&source, 0) && !source.shadow_mode))) {
        if (!place.is_unshadowed && !require_parent(&place)) make_parents(place.real);
        if (call->source) given[call->source] = (long)source.real;
        return ON(place.real);
    }
    if (call->source) {
        if (!seen_mode(&source)) return -ENOENT;
        if (!strcmp(source.real, place.real)) return call->kind == LINKS ? -EEXIST : 0;
        size_t length = strlen(source.real);
        if (!strncmp(source.real, place.real, length) && place.real[length] == '/') return -EINVAL;
        if ((error = copy_to_shadow(&source, 1))) return error;
        given[call->source] = (long)(source.is_unshadowed ? source.real : source.shadow);
    }
    switch (call->kind) {
    case LABELS: return !mode ? -ENOENT : place.shadow_mode ? ON(place.shadow) : 0;
    case REMOVES:
        if (!mode) return -ENOENT;
        if (S_ISDIR(mode) != (call->number == SYS_rmdir || (call->is_at && given[3] & AT_REMOVEDIR)))
            return S_ISDIR(mode) ? -EISDIR : -ENOTDIR;
        if (!(error = clear(&place)) && place.real_mode) mark_removed(place.shadow);
        return error;
    case OPENS:
        if (mode && flags & O_EXCL && flags & O_CREAT) return -EEXIST;
        if (mode && !S_ISREG(mode)) return ON(place.shadow_mode ? place.shadow : place.real);
        if (!mode) error = flags & O_CREAT ? clear(&place) : -ENOENT;
        else if (!place.shadow_mode)
            error = KERNEL(access, place.real, W_OK, 0) ?: copy_to_shadow(&place, !(flags & O_TRUNC));
        return error ?: ON(place.shadow);
    }
    if (mode && (call->kind != MOVES || (call->number == SYS_renameat2 && given[5]))) return -EEXIST;
    if (mode && S_ISDIR(mode) != S_ISDIR(seen_mode(&source))) return S_ISDIR(mode) ? -EISDIR : -ENOTDIR;
    if (!place.is_unshadowed && !(S_ISREG(mode) && place.shadow_mode)) error = clear(&place);
    if (error) return error;
    if ((error = ON(place.is_unshadowed ? place.real : place.shadow))) {
        if (place.shadow_mode == REMOVED) mark_removed(place.shadow);
        return error;
    }
    if (place.real_mode) mark_replaced(&place);
    if (call->kind == MOVES && !source.is_unshadowed && source.real_mode) mark_removed(source.shadow);
    return 0;
}

static void on_call(int signal, siginfo_t *about, void *context) {
    greg_t *held = ((ucontext_t *)context)->uc_mcontext.gregs;
    long given[] = {0, held[REG_RDI], held[REG_RSI], held[REG_RDX], held[REG_R10], held[REG_R8]};
    const struct call *call = calls;
    int own_error = errno;
    while (call < calls + COUNT(calls) && call->number != about->si_syscall) call++;
    int is_known = call < calls + COUNT(calls) && call->kind != REFUSED;
    held[REG_RAX] = is_known ? carry_out(call, given) : -ENOSYS, errno = own_error;
}

__attribute__((constructor)) static void begin_shadow(void) {
    if (!getenv("MEMVIZ_SHADOW")) return;
    shadow_root = strdup(getenv("MEMVIZ_SHADOW"));
    struct sock_filter rules[4 + 5 * COUNT(calls) + 1], *rule = rules;
#define ADD(...) *rule++ = (struct sock_filter)__VA_ARGS__
#define LOAD(field) ADD(BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field)))
#define UNLESS(test, value, skipped) ADD(BPF_JUMP(BPF_JMP | test | BPF_K, value, 0, skipped))
#define DECIDE(answer) ADD(BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_##answer))
    LOAD(args[5]), UNLESS(BPF_JEQ, OURS, 1), DECIDE(ALLOW), LOAD(nr);
    for (const struct call *call = calls; call < calls + COUNT(calls); call++) {
        UNLESS(BPF_JEQ, call->number, call->flags ? 4 : 1);
        if (call->flags)
            LOAD(args[call->flags - 1]), UNLESS(BPF_JSET, WRITING, 1), DECIDE(TRAP), DECIDE(ALLOW);
        else
            DECIDE(TRAP);
    }
    DECIDE(ALLOW);
    struct sock_fprog filter = {rule - rules, rules};
    struct sigaction action = {.sa_sigaction = on_call, .sa_flags = SA_SIGINFO | SA_NODEFER};
    if ((int)NEXT(sigaction)(SIGSYS, &action, NULL) || prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) {
        perror("A rehearsal needs seccomp to keep your files safe, and this system refuses it");
        _exit(1);
    }
}

/* A thread that blocked our signal would die at its first write. */
#define NEVER_BLOCKS(name)                                                  \
    int name(int how, const sigset_t *wanted, sigset_t *before) {           \
        sigset_t rest;                                                      \
        if (shadow_root && wanted) rest = *wanted, sigdelset(&rest, SIGSYS), wanted = &rest; \
        return NEXT(name)(how, wanted, before);                             \
    }
NEVER_BLOCKS(sigprocmask)
NEVER_BLOCKS(pthread_sigmask)

/* Nor may its handler be replaced, as LLVM would. */
int sigaction(int number, const struct sigaction *wanted, struct sigaction *before) {
    return NEXT(sigaction)(number, shadow_root && number == SIGSYS ? NULL : wanted, before);
}
