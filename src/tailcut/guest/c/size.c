/* A sandbox's own /proc/meminfo, /proc/stat and sysinfo(2), which its init keeps.
 *
 * The two files are ordinary ones, bound over the kernel's. They are rewritten as a command starts, and for a while
 * after each read, so a sandbox that doesn't look pays nothing. Nothing that the host decides depends on them.
 *
 * The C library's sysconf, and so Java, takes the size of memory from sysinfo(2). A seccomp filter hands that call to
 * the init (seccomp_unotify(2)). The init shares the caller's CPUs and cgroup, so a wait for it is accounted like any
 * other.
 */
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/audit.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <sys/sysinfo.h>
#include <sys/time.h>
#include <time.h>
#include <unistd.h>

#include "command.h"
#include "size.h"

#ifndef SECCOMP_USER_NOTIF_FLAG_CONTINUE
#define SECCOMP_USER_NOTIF_FLAG_CONTINUE 1
#endif

#ifdef __x86_64__
#define NATIVE_ARCH AUDIT_ARCH_X86_64
#else
#define NATIVE_ARCH AUDIT_ARCH_AARCH64
#endif

#define REFRESH_US 100000
#define REFRESHES_AFTER_READ 20
#define TICKS_PER_S 100         /* USER_HZ */
#define PF_FORKNOEXEC 0x40      /* include/linux/sched.h */
#define ASKS_KERNEL 0x7a11c075u /* as sysinfo's spare argument, it takes the init's own call past the filter */

int size_events = -1;

static unsigned cpus;
static int folder = -1, meminfo = -1, stat_file = -1, signals = -1, calls = -1, refreshes_left;
static uint64_t total_kib, anonymous_kib, files_kib;
/* Of each CPU, in ticks. Readers subtract one sample from the next, so none may fall. */
static uint64_t user_ticks, system_ticks, idle_ticks;

static uint64_t free_kib(void) { return since(total_kib, anonymous_kib + files_kib); }

static void raise_to(uint64_t *counter, uint64_t value) { *counter += since(value, *counter); }

static uint64_t anonymous_pages(pid_t pid) {
    char path[32], text[128];
    unsigned long long resident, shared;
    snprintf(path, sizeof path, "/proc/%d/statm", pid);
    if (!read_text(path, text, sizeof text) || sscanf(text, "%*s %llu %llu", &resident, &shared) != 2) return 0;
    return since(resident, shared);
}

static void measure(void) {
    uint64_t user = 0, system = 0, pages = 0;
    DIR *processes = opendir("/proc");
    for (struct dirent *entry; processes && (entry = readdir(processes));) {
        char text[512];
        int pid = atoi(entry->d_name), parent;
        unsigned flags;
        unsigned long long ticks[4];
        const char *fields = pid > 0 ? read_stat(pid, text, sizeof text) : NULL;
        /* proc_pid_stat(5), fields 4, 9 and 14 to 17. */
        if (!fields || sscanf(fields, "%*s %d %*s %*s %*s %*s %u %*s %*s %*s %*s %llu %llu %llu %llu", &parent, &flags,
                              ticks, ticks + 1, ticks + 2, ticks + 3) != 6)
            continue;
        user += ticks[0] + ticks[2];
        system += ticks[1] + ticks[3];
        /* A fork shares its parent's pages. To count them twice could make a program give up for want of memory. */
        if (parent <= 1 || !(flags & PF_FORKNOEXEC)) pages += anonymous_pages(pid);
    }
    if (processes) closedir(processes);
    struct statfs files;
    if (fstatfs(folder, &files) == 0) files_kib = (files.f_blocks - files.f_bfree) * (files.f_bsize / 1024);
    anonymous_kib = pages * (getpagesize() / 1024);
    if (!cpus) return;
    raise_to(&user_ticks, user / cpus);
    raise_to(&system_ticks, system / cpus);
}

/* Neither text ever gets shorter, so one write replaces the last. */
static bool replace(int file, const char *text, size_t length) { return pwrite(file, text, length, 0) >= 0; }

static bool write_meminfo(void) {
    const struct {
        const char *label;
        uint64_t kib;
    } rows[] = {
        {"MemTotal:", total_kib}, {"MemFree:", free_kib()}, {"MemAvailable:", free_kib()},
        {"Buffers:", 0}, {"Cached:", files_kib}, {"SwapCached:", 0},
        {"Active:", anonymous_kib}, {"Inactive:", files_kib},
        {"Active(anon):", anonymous_kib}, {"Inactive(anon):", files_kib}, {"Active(file):", 0}, {"Inactive(file):", 0},
        {"SwapTotal:", 0}, {"SwapFree:", 0}, {"Dirty:", 0}, {"Writeback:", 0},
        {"AnonPages:", anonymous_kib}, {"Mapped:", 0}, {"Shmem:", files_kib},
        {"Slab:", 0}, {"SReclaimable:", 0}, {"SUnreclaim:", 0},
        {"CommitLimit:", total_kib}, {"Committed_AS:", anonymous_kib + files_kib},
    };
    char text[COUNT(rows) * 48], *next = text;
    for (size_t i = 0; i < COUNT(rows); i++)
        next += sprintf(next, "%-15s %11llu kB\n", rows[i].label, (unsigned long long)rows[i].kib);
    return replace(meminfo, text, next - text);
}

static int describe_times(char *line, unsigned long long n) {
    return sprintf(line, " %llu 0 %llu %llu 0 0 0 0 0 0\n", n * user_ticks, n * system_ticks, n * idle_ticks);
}

static bool write_stat(void) {
    if (!cpus) return true;
    struct timespec up;
    clock_gettime(CLOCK_BOOTTIME, &up);
    uint64_t up_ticks = up.tv_sec * TICKS_PER_S + up.tv_nsec / (1000000000 / TICKS_PER_S);
    raise_to(&idle_ticks, since(up_ticks, user_ticks + system_ticks));
    char *text = allocate((cpus + 1) * 96 + strlen(host_counters()) + 1), *next = stpcpy(text, "cpu ");
    next += describe_times(next, cpus);
    for (unsigned cpu = 0; cpu < cpus; cpu++) {
        next += sprintf(next, "cpu%u", cpu);
        next += describe_times(next, 1);
    }
    bool written = replace(stat_file, text, stpcpy(next, host_counters()) - text);
    free(text);
    return written;
}

/* After a failure the files keep their last figures. */
static void refresh(void) {
    measure();
    write_meminfo();
    write_stat();
}

/* Asks for one SIGIO. Unlike inotify, this takes nothing from a user's quota. A kernel without CONFIG_DNOTIFY refuses,
 * and the files then change only as a command starts. */
static void await_read(void) { fcntl(folder, F_NOTIFY, DN_ACCESS); }

static void refresh_every(long microseconds) {
    setitimer(ITIMER_REAL, &(struct itimerval){{0, microseconds}, {0, microseconds}}, NULL);
}

static void take_signal(void) {
    struct signalfd_siginfo signal_info;
    if (read(signals, &signal_info, sizeof signal_info) <= 0) return;
    if (signal_info.ssi_signo == SIGIO) {
        bool was_idle = !refreshes_left;
        refreshes_left = REFRESHES_AFTER_READ;
        if (!was_idle) return;
        refresh_every(REFRESH_US);
    } else {
        /* Only at a tick, so that a loop of reads wakes us no more often than that. */
        await_read();
        if (!refreshes_left || !--refreshes_left) refresh_every(0);
    }
    refresh();
}

static bool watch(int fd) {
    return epoll_ctl(size_events, EPOLL_CTL_ADD, fd, &(struct epoll_event){EPOLLIN, {.fd = fd}}) == 0;
}

static int cover(const char *root, const char *source_folder, const char *name) {
    char source[PATH_MAX], target[PATH_MAX];
    snprintf(source, sizeof source, "%s/%s", source_folder, name);
    snprintf(target, sizeof target, "%s/proc/%s", root, name);
    int file = openat(folder, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0444);
    if (file < 0) die("make /proc/%s", name);
    mount_or_die(source, target, NULL, MS_BIND, NULL);
    return file;
}

void show_use(const char *root, const char *given, unsigned cpu_count, unsigned memory_mib) {
    /* Any folder will do for a moment, and every sysfs has this one. */
    const char *path = given ? given : "/sys/kernel";
    if (given) mkdir(path, 0755);
    else mount_or_die("proc", path, "tmpfs", MS_NOSUID | MS_NODEV | MS_NOEXEC, "mode=755,size=64k");
    if ((folder = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0) die("open %s", path);
    cpus = cpu_count;
    total_kib = memory_mib * 1024ull;
    meminfo = cover(root, path, "meminfo");
    if (cpus) stat_file = cover(root, path, "stat");
    if (!write_meminfo() || !write_stat()) die("write /proc/meminfo and /proc/stat");
    if (!given && umount2(path, MNT_DETACH) < 0) die("uncover %s", path);

    sigset_t wanted;
    sigemptyset(&wanted);
    sigaddset(&wanted, SIGIO);
    sigaddset(&wanted, SIGALRM);
    sigprocmask(SIG_BLOCK, &wanted, NULL);
    signals = signalfd(-1, &wanted, SFD_CLOEXEC | SFD_NONBLOCK);
    size_events = epoll_create1(EPOLL_CLOEXEC);
    if (!watch(signals)) die("watch /proc/meminfo");
    await_read();
}

/* A process can have one listener. Under a runtime that has taken it, such as LXD, the kernel answers as before. */
static void intercept_sysinfo(void) {
    static const struct sock_filter filter[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, arch)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, NATIVE_ARCH, 0, 5),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_sysinfo, 0, 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args[1])),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, ASKS_KERNEL, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog program = {COUNT(filter), (struct sock_filter *)filter};
    calls = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &program);
    if (calls >= 0 && !watch(calls)) die("listen for sysinfo");
}

static bool give_sysinfo(const struct seccomp_notif *call) {
    struct sysinfo real;
    if (syscall(SYS_sysinfo, &real, ASKS_KERNEL) < 0) return false;
    struct sysinfo own;
    memset(&own, 0, sizeof own);
    own.uptime = real.uptime;
    own.procs = real.procs;
    memcpy(own.loads, real.loads, sizeof own.loads);
    own.totalram = total_kib * 1024;
    own.freeram = free_kib() * 1024;
    own.sharedram = files_kib * 1024;
    own.mem_unit = 1;
    char path[32];
    snprintf(path, sizeof path, "/proc/%u/mem", call->pid);
    int memory = open(path, O_WRONLY | O_CLOEXEC);
    /* In this order: if the call still waits after the open, the memory is its caller's, and no later program's. The C
     * library's struct may end in padding that the kernel's lacks. */
    ssize_t length = offsetof(struct sysinfo, mem_unit) + sizeof own.mem_unit;
    bool given = memory >= 0 && ioctl(calls, SECCOMP_IOCTL_NOTIF_ID_VALID, &call->id) == 0 &&
                 pwrite(memory, &own, length, call->data.args[0]) == length;
    close_fd(&memory);
    return given;
}

static void take_call(void) {
    struct seccomp_notif call = {0};
    if (ioctl(calls, SECCOMP_IOCTL_NOTIF_RECV, &call) < 0) return;
    note_needed();
    /* The kernel has the right error for a bad address. */
    unsigned flags = give_sysinfo(&call) ? 0 : SECCOMP_USER_NOTIF_FLAG_CONTINUE;
    ioctl(calls, SECCOMP_IOCTL_NOTIF_SEND, &(struct seccomp_notif_resp){.id = call.id, .flags = flags});
}

void update_size(void) {
    static bool has_started;
    if (size_events < 0) return;
    if (has_started) refresh();
    else intercept_sysinfo();
    has_started = true;
}

void serve_size(void) {
    struct epoll_event events[2];
    for (int i = epoll_wait(size_events, events, COUNT(events), 0); i-- > 0;) {
        if (events[i].data.fd == signals) take_signal();
        else take_call();
    }
}
