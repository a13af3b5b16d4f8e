/* Reading through the shadow. */
#include "shadow.h"

#define MOST_LINKS 40

const char *shadow_root;

mode_t mode_of(const char *path) {
    struct stat about;
    return KERNEL(lstat, path, &about, 0) ? 0 : about.st_mode;
}

mode_t seen_mode(const struct place *place) {
    return place->shadow_mode == REMOVED ? 0 : place->shadow_mode ?: place->real_mode;
}

static int is_unshadowed(const char *path) {
    static const char *folders; /* Each stands between colons. */
    folders = folders ?: strdup(getenv("MEMVIZ_UNSHADOWED") ?: "");
    for (const char *at = folders; (at = strstr(at, path)); at++)
        if (at[-1] == ':' && at[strlen(path)] == ':') return 1;
    return 0;
}

static int path_of(int folder, char *path) {
    char link[32];
    if (folder == AT_FDCWD) return KERNEL(getcwd, path, PATH_MAX, 0) > 0;
    snprintf(link, sizeof link, "/proc/self/fd/%d", folder);
    long length = KERNEL(readlink, link, path, PATH_MAX - 1);
    path[length > 0 ? length : 0] = 0;
    return *path == '/';
}

static int is_replaced(char *folder) {
    char *end = folder + strlen(folder);
    int found = mode_of(strcat(folder, REPLACED));
    *end = 0;
    return found;
}

/* One walk from the root. At a link or a "..", `path` becomes what it means, and 1 is returned. */
static int walk(char *path, int follows, struct place *place) {
    char *end = stpcpy(place->shadow, shadow_root), meant[2 * PATH_MAX];
    place->real = end, place->shadow_mode = place->real_mode = S_IFDIR;
    place->is_hidden = place->is_unshadowed = 0;
    for (char *rest = path; *(rest += strspn(rest, "/"));) {
        char *name = rest, *parent_end = end;
        rest += strcspn(rest, "/");
        if (rest - name == 1 && *name == '.') continue;
        int is_up = rest - name == 2 && !strncmp(name, "..", 2);
        if (is_up && !S_ISDIR(seen_mode(place))) return -ENOENT;
        if (S_ISDIR(place->shadow_mode)) place->is_hidden |= is_replaced(place->shadow);
        else if (place->shadow_mode) place->is_hidden = 1;
        *end++ = '/', end = mempcpy(end, name, rest - name), *end = 0;
        if (!strcmp(place->real, shadow_root)) return memmove(path, rest, strlen(rest) + 1), 1;
        if (is_unshadowed(place->real)) {
            place->is_unshadowed = 1, place->shadow_mode = 0;
            return place->real_mode = mode_of(strcat(place->real, rest)), 0;
        }
        place->shadow_mode = S_ISDIR(place->shadow_mode) ? mode_of(place->shadow) : 0;
        place->real_mode = place->is_hidden ? 0 : mode_of(place->real);
        if (is_up) {
            *parent_end = 0;
            *(strrchr(place->real, '/') ?: place->real) = 0;
            strcpy(meant, place->real);
        } else if (S_ISLNK(seen_mode(place)) && (follows || *rest)) {
            char target[PATH_MAX] = "";
            KERNEL(readlink, place->shadow_mode ? place->shadow : place->real, target, PATH_MAX - 1);
            *parent_end = 0;
            snprintf(meant, sizeof meant, "%s/%s", *target == '/' ? "" : place->real, target);
        } else
            continue;
        strncat(meant, rest, sizeof meant - strlen(meant) - 1);
        return snprintf(path, PATH_MAX, "%s", meant), 1;
    }
    if (!*place->real) strcpy(place->real, "/");
    return 0;
}

/* 0, or an error as the kernel gives it. */
int find_place(int folder, const char *path, int follows, struct place *place) {
    char whole[2 * PATH_MAX] = "";
    if (*path != '/' && !path_of(folder, whole)) return -ENOENT;
    if (strlen(whole) + strlen(path) + 2 > PATH_MAX) return -ENAMETOOLONG;
    strcat(strcat(whole, "/"), path);
    int result = 1;
    for (int links = 0; result > 0 && links < MOST_LINKS; links++) result = walk(whole, follows, place);
    return result > 0 ? -ELOOP : result;
}

/* The path to read in its place, or an empty one. A folder in both trees is read as the real one. */
static const char *seen(int folder, const char *path, int follows, struct place *place) {
    if (!shadow_root || !path || !*path) return path;
    if (find_place(folder, path, follows, place)) return "";
    if (!seen_mode(place) && (place->is_hidden || place->shadow_mode)) return "";
    int is_in_both = S_ISDIR(place->shadow_mode) && S_ISDIR(place->real_mode);
    int is_real = !place->shadow_mode || (is_in_both && !is_replaced(place->shadow));
    return is_real ? place->real : place->shadow;
}

/* Each defines a function of the C library, with the path that is seen as one of its arguments. */
#define READS(name, ...)                                                   \
    long our_##name(long a, long b, long c, long d, long e) __asm__(#name); \
    long our_##name(long a, long b, long c, long d, long e) {               \
        struct place place;                                                \
        return NEXT(name)(__VA_ARGS__);                                    \
    }
#define SEEN(folder, path, follows) (long)seen(folder, (char *)path, follows, &place)
#define FIRST(name, follows) READS(name, SEEN(AT_FDCWD, a, follows), b, c, d)
#define SECOND(name, folder, follows) READS(name, a, SEEN(folder, b, follows), c, d, e)
#define ONLY_READS(flags) !(flags & (O_WRONLY | O_RDWR | O_CREAT | O_TRUNC))
#define OPENS(name) READS(name, ONLY_READS(b) ? SEEN(AT_FDCWD, a, !(b & O_NOFOLLOW)) : a, b, c)
#define OPENS_AT(name) READS(name, a, ONLY_READS(c) ? SEEN(a, b, !(c & O_NOFOLLOW)) : b, c, d)
#define OPENS_STREAM(name) READS(name, strpbrk((char *)b, "wa+") ? a : SEEN(AT_FDCWD, a, 1), b)
#define FOLLOWS(flags) !(flags & AT_SYMLINK_NOFOLLOW)

OPENS(open) OPENS(open64) OPENS(__open_2) OPENS(__open64_2)
OPENS_AT(openat) OPENS_AT(openat64) OPENS_AT(__openat_2) OPENS_AT(__openat64_2)
OPENS_STREAM(fopen) OPENS_STREAM(fopen64)
FIRST(stat, 1) FIRST(stat64, 1) FIRST(lstat, 0) FIRST(lstat64, 0)
FIRST(statvfs, 1) FIRST(statvfs64, 1) FIRST(statfs, 1) FIRST(statfs64, 1)
FIRST(access, 1) FIRST(euidaccess, 1) FIRST(readlink, 0) FIRST(realpath, 1)
FIRST(opendir, 1) FIRST(chdir, 1)
FIRST(listxattr, 1) FIRST(llistxattr, 0) FIRST(getxattr, 1) FIRST(lgetxattr, 0)
SECOND(fstatat, a, FOLLOWS(d)) SECOND(fstatat64, a, FOLLOWS(d)) SECOND(statx, a, FOLLOWS(c))
SECOND(faccessat, a, FOLLOWS(d)) SECOND(readlinkat, a, 0)
/* What programs call that were built for a C library before 2.33. */
SECOND(__xstat, AT_FDCWD, 1) SECOND(__xstat64, AT_FDCWD, 1)
SECOND(__lxstat, AT_FDCWD, 0) SECOND(__lxstat64, AT_FDCWD, 0)
READS(__fxstatat, a, b, SEEN(b, c, FOLLOWS(e)), d, e)
READS(__fxstatat64, a, b, SEEN(b, c, FOLLOWS(e)), d, e)

/* The real entries that the shadow leaves alone. Then the same handle lists the shadow's folder. */
struct dirent64 *readdir64(DIR *listing) {
    struct dirent64 *entry = (void *)NEXT(readdir64)((long)listing);
    if (!shadow_root) return entry;
    char path[2 * PATH_MAX + NAME_MAX], *own = stpcpy(path, shadow_root);
    if (!path_of(dirfd(listing), own)) return entry;
    int is_shadow = !strncmp(own, shadow_root, own - path);
    char *folder = is_shadow ? own : path, *name = stpcpy(own + strlen(own), "/");
    for (; entry; entry = (void *)NEXT(readdir64)((long)listing)) {
        int is_dots = !strcmp(entry->d_name, ".") || !strcmp(entry->d_name, "..");
        strcpy(name, entry->d_name);
        if (is_shadow ? !is_dots && mode_of(folder) != REMOVED : is_dots || !mode_of(folder))
            return entry;
    }
    *name = 0;
    long other = is_shadow ? -1 : KERNEL(open, folder, O_DIRECTORY, 0);
    if (other < 0) return NULL;
    KERNEL(dup3, other, dirfd(listing), O_CLOEXEC), close(other), rewinddir(listing);
    return readdir64(listing);
}
struct dirent *readdir(DIR *listing) { return (void *)readdir64(listing); }

/* Within a folder that the rehearsal has made. */
char *getcwd(char *given, size_t size) {
    char *path = (char *)NEXT(getcwd)((long)given, size);
    size_t length = path && shadow_root ? strlen(shadow_root) : 0;
    if (length && !strncmp(path, shadow_root, length) && path[length])
        memmove(path, path + length, strlen(path + length) + 1);
    return path;
}
