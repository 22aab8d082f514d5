/* The cloner: the zygote's loop, and a clone's way into its sandbox. ../python/zygote.py loads it as a shared object.
 *
 * Every page that either side of a fork writes is copied, and Python writes one for each object that it looks at. So
 * no Python runs in the zygote once it is ready, nor in a clone until that is confined.
 *
 * It links no C library, and takes the few functions that it calls from whichever one the image's Python has. Those
 * are the same in every version of glibc and of musl; all else is a raw system call. */
#include <errno.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <linux/securebits.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "../c/init.h"
#include "../c/newer.h"
#include "../c/protocol.h"

#define REQUESTS 3
#define PRCTL(option, value) syscall(SYS_prctl, option, (long)(value), 0L, 0L, 0L)

void PyOS_BeforeFork(void);
void PyOS_AfterFork_Child(void);
const char *gnu_get_libc_version(void) __attribute__((weak));

/* What request_clone in ../c/start.c sends. It holds no text, so the zygote never has a job's. */
enum { FD_INPUT, FD_STDOUT, FD_STDERR, FD_REPORTS, FD_NAMESPACES };
struct request {
    struct {
        uint8_t namespaces, v1_cgroups, has_cgroup;
    } counts;
    struct fd_list sent;
};

/* A clone that has yet to be reaped. It fits in an epoll event: pids have 22 bits, and our descriptors fewer. */
union clone {
    struct {
        int32_t pid;
        uint16_t pidfd, reports;
    };
    uint64_t bits;
};

/* The kernel's notes of this thread, where a fork may bypass the C library. Otherwise `id` is NULL. */
static struct {
    pid_t *id;
    void *robust_list;
    size_t robust_list_size;
} thread;

static uint64_t clock_ns(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000000ull + now.tv_nsec;
}

static uint64_t waited_ns(pid_t pid) {
    char text[96];
    snprintf(text, sizeof text, "/proc/%d/schedstat", pid);
    int fd = syscall(SYS_openat, AT_FDCWD, text, O_RDONLY);
    long length = fd < 0 ? 0 : syscall(SYS_read, fd, text, sizeof text - 1);
    if (fd >= 0) syscall(SYS_close, fd);
    text[length > 0 ? length : 0] = '\0';
    uint64_t second_field = 0;
    for (const char *digit = strchr(text, ' '); digit && *++digit >= '0';)
        second_field = second_field * 10 + *digit - '0';
    return second_field;
}

static void send_report(int fd, struct report report) {
    report.at_ns = clock_ns(CLOCK_MONOTONIC);
    syscall(SYS_sendto, fd, &report, sizeof report, MSG_NOSIGNAL, NULL, 0); /* fails only if the sandbox is gone */
}

static bool write_to(int folder, const char *path, const char *text) {
    int fd = syscall(SYS_openat, folder, path, O_WRONLY);
    return fd >= 0 && syscall(SYS_write, fd, text, strlen(text)) > 0;
}

/* Takes the init's CPUs where no cpuset has given them. The sandbox may be moved meanwhile, so it checks again. */
static void follow_init(void) {
    unsigned long wanted[128], held[128];
    for (long size; (size = syscall(SYS_sched_getaffinity, 1, sizeof wanted, wanted)) > 0;) {
        syscall(SYS_sched_getaffinity, 0, sizeof held, held);
        /* A cpuset that has just moved refuses its old CPUs, and is moving us too. */
        if (!memcmp(wanted, held, size) || syscall(SYS_sched_setaffinity, 0, size, wanted) < 0) return;
        syscall(SYS_sched_getaffinity, 1, sizeof held, held);
        if (!memcmp(wanted, held, size)) return;
    }
}

static bool join_sandbox(const struct request *request) {
    const int *namespaces = request->sent.fds + FD_NAMESPACES, *cgroups = namespaces + request->counts.namespaces;
    /* The cgroups come first, so that each page copied from here on counts against the sandbox's memory. */
    for (int i = 0; i < request->counts.v1_cgroups; i++)
        if (syscall(SYS_write, cgroups[i], "0", 1) < 0) return false;
    if (request->counts.has_cgroup && !thread.id && !write_to(cgroups[request->counts.v1_cgroups], "cgroup.procs", "0"))
        return false;
    /* The user namespace is the last of these: once inside it, a clone could join no other. */
    for (int i = 1; i < request->counts.namespaces; i++)
        if (syscall(SYS_setns, namespaces[i], 0) < 0) return false;
    /* Its root may be another user of the host's than ours (../c/quotas.c). The change closes our files in /proc. */
    return syscall(SYS_setresgid, 0, 0, 0) == 0 && syscall(SYS_setresuid, 0, 0, 0) == 0 &&
           PRCTL(PR_SET_DUMPABLE, 1) == 0;
}

/* Joining a user namespace refilled the bounding set. Cutting it, and keeping uid 0 from getting capabilities back at
 * exec, both need a capability, so the capabilities themselves go last. */
static bool keep_only(uint32_t kept) {
    for (int number = 0; number < 64; number++)
        if (!((uint64_t)kept >> number & 1) && PRCTL(PR_CAPBSET_DROP, number) < 0) {
            if (errno != EINVAL) return false;
            break;
        }
    if (!kept && PRCTL(PR_SET_NO_NEW_PRIVS, 1) < 0) return false;
    if (!kept && PRCTL(PR_SET_SECUREBITS, SECBIT_NOROOT | SECBIT_NOROOT_LOCKED) < 0) return false;
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3, 0};
    struct __user_cap_data_struct capabilities[2] = {{.effective = kept, .permitted = kept}};
    return syscall(SYS_capset, &header, capabilities) == 0;
}

/* The same steps as confine in ../c/child.c. It moves the report socket, and `reports` follows. */
static bool confine(const struct start_header *header, const int *fds, int *reports) {
    uint64_t processes[] = {header->max_processes, header->max_processes};
    /* In a session of its own, its `kill 0` reaches no other command. */
    if (syscall(SYS_setsid) < 0) return false;
    /* It fails only where the limit is lower already. */
    if (header->max_processes) syscall(SYS_prlimit64, 0, RLIMIT_NPROC, processes, NULL);
    follow_init();
    /* When memory runs out the kernel should kill a command, not the init. */
    if (!write_to(AT_FDCWD, "/proc/self/oom_score_adj", "1000")) return false;
    /* Descriptors of cgroups and of other clones go while our capabilities still keep others out of /proc/PID/fd. */
    for (int target = FD_INPUT; target <= FD_REPORTS; target++)
        if (syscall(SYS_dup3, fds[target], target, 0) < 0) return false;
    *reports = FD_REPORTS;
    if (syscall(SYS_close_range, FD_REPORTS + 1, ~0u, 0) < 0) return false;
    return keep_only(header->flags & START_PRIVILEGED ? DOCKER_CAPABILITIES : 0);
}

static void hold_until_go(int reports, struct report *started) {
    uint64_t go_ns;
    send_report(reports, (struct report){.kind = REPORT_ARMED, .cpu_ns = clock_ns(CLOCK_PROCESS_CPUTIME_ID)});
    if (syscall(SYS_read, reports, &go_ns, sizeof go_ns) != sizeof go_ns) _exit(125);
    /* Taken before the sleep, so that the wait for a CPU on waking is counted. */
    started->runqueue_ns = waited_ns(started->status);
    started->cpu_ns = clock_ns(CLOCK_PROCESS_CPUTIME_ID);
    struct timespec go = {go_ns / 1000000000, go_ns % 1000000000};
    while (syscall(SYS_clock_nanosleep, CLOCK_MONOTONIC, TIMER_ABSTIME, &go, NULL) < 0 && errno == EINTR) continue;
}

/* Returns what serve_clones does. Nothing of the job runs unless every step worked. */
static const char *become_clone(const struct request *request, size_t *length) {
    static struct {
        struct start_header header;
        char words[64 << 10];
    } start;
    int reports = request->sent.fds[FD_REPORTS];
    /* The folder is entered last, so that the job's own rights decide whether it may. */
    if (!join_sandbox(request) || syscall(SYS_read, reports, &start, sizeof start - 8) <= (long)sizeof start.header ||
        !confine(&start.header, request->sent.fds, &reports) || syscall(SYS_chdir, start.words) < 0) {
        send_report(reports, (struct report){.kind = REPORT_FAULT, .status = errno});
        _exit(125);
    }
    PyOS_AfterFork_Child();
    struct report started = {.kind = REPORT_STARTED, .status = syscall(SYS_getpid)};
    if (start.header.flags & START_HELD) hold_until_go(reports, &started);
    else started.runqueue_ns = waited_ns(started.status);
    send_report(reports, started);
    /* With this socket the job could forge its own exit status and times. */
    syscall(SYS_close, reports);
    /* The arguments follow the folder and the script's path. */
    char *arguments = strchr(strchr(start.words, '\0') + 1, '\0') + 1, *end = arguments;
    for (uint32_t i = 1; i < start.header.argc; i++) end = strchr(end, '\0') + 1;
    *length = strchr(end, '\0') - arguments;
    return arguments;
}

/* Forks straight into a cgroup. To move there afterwards waits for RCU: see fork_into in ../c/util.c.
 *
 * The C library has no such fork, so this does what glibc's does for a process with one thread: the kernel writes the
 * child's id where the library keeps it, and the child registers its robust mutexes again. */
static pid_t fork_clone(const struct request *request) {
    if (thread.id && request->counts.has_cgroup) {
        uint64_t flags = CLONE_INTO_CGROUP | CLONE_CHILD_SETTID | CLONE_CHILD_CLEARTID;
        int cgroup = request->sent.fds[request->sent.count - 1];
        uint64_t clone_args[] = {flags, [2] = (uintptr_t)thread.id, [4] = SIGCHLD, [10] = cgroup};
        pid_t pid = syscall(SYS_clone3, clone_args, sizeof clone_args);
        if (pid == 0) syscall(SYS_set_robust_list, thread.robust_list, thread.robust_list_size);
        if (pid >= 0 || errno != ENOSYS) return pid;
        thread.id = NULL;
    }
    return fork();
}

static void look_at_thread(void) {
    pid_t *id;
    if (gnu_get_libc_version && PRCTL(PR_GET_TID_ADDRESS, &id) == 0 && id && *id == syscall(SYS_getpid) &&
        syscall(SYS_get_robust_list, 0, &thread.robust_list, &thread.robust_list_size) == 0)
        thread.id = id;
}

/* Returns false if descriptors ran out, and some didn't arrive. */
static bool receive(struct request *request) {
    union {
        char bytes[CMSG_SPACE(sizeof request->sent.fds)];
        struct cmsghdr header;
    } control;
    struct iovec part = {&request->counts, sizeof request->counts};
    struct msghdr message;
    memset(&message, 0, sizeof message);
    message.msg_iov = &part;
    message.msg_iovlen = 1;
    message.msg_control = control.bytes;
    message.msg_controllen = sizeof control.bytes;
    if (syscall(SYS_recvmsg, REQUESTS, &message, 0) <= 0) _exit(0);
    request->sent.count = message.msg_controllen ? (control.header.cmsg_len - CMSG_LEN(0)) / sizeof(int) : 0;
    memcpy(request->sent.fds, CMSG_DATA(&control.header), request->sent.count * sizeof(int));
    return request->sent.count ==
           FD_NAMESPACES + request->counts.namespaces + request->counts.v1_cgroups + request->counts.has_cgroup;
}

static void watch(int events, int fd, union clone clone) {
    struct epoll_event event = {.events = EPOLLIN, .data.u64 = clone.bits};
    if (syscall(SYS_epoll_ctl, events, EPOLL_CTL_ADD, fd, &event) < 0) _exit(1);
}

static void reap(int events, union clone clone) {
    struct report exited = {.kind = REPORT_EXITED, .runqueue_ns = waited_ns(clone.pid)};
    struct rusage usage;
    while (syscall(SYS_wait4, clone.pid, &exited.status, 0, &usage) < 0)
        if (errno != EINTR) _exit(1);
    exited.cpu_ns = (usage.ru_utime.tv_sec + usage.ru_stime.tv_sec) * 1000000000ull +
                    (usage.ru_utime.tv_usec + usage.ru_stime.tv_usec) * 1000ull;
    exited.peak_rss_kib = usage.ru_maxrss;
    send_report(clone.reports, exited);
    /* A younger clone may still have a copy of the pidfd, so closing ours wouldn't end the watch. */
    syscall(SYS_epoll_ctl, events, EPOLL_CTL_DEL, clone.pidfd, NULL);
    syscall(SYS_close, clone.pidfd);
    syscall(SYS_close, clone.reports);
}

/* Forks a clone for each request. Returns only in a clone, with its command line: `*length` bytes, NULs between. */
const char *serve_clones(bool has_one_thread, size_t *length) {
    int events = syscall(SYS_epoll_create1, 0);
    watch(events, REQUESTS, (union clone){.bits = 0});
    if (has_one_thread) look_at_thread();
    /* Once for all forks, since Python never runs here again. */
    PyOS_BeforeFork();
    for (;;) {
        struct epoll_event event;
        if (syscall(SYS_epoll_pwait, events, &event, 1, -1, NULL, 0) != 1) continue;
        if (event.data.u64) {
            reap(events, (union clone){.bits = event.data.u64});
            continue;
        }
        struct request request;
        const int *fds = request.sent.fds;
        /* A pid namespace takes only the children of the process that joins it. */
        pid_t pid = receive(&request) && syscall(SYS_setns, fds[FD_NAMESPACES], 0) == 0 ? fork_clone(&request) : -1;
        if (pid == 0) return become_clone(&request, length);
        /* Where there is no clone, the init sees the report socket close. */
        for (int i = 0; i < request.sent.count; i++)
            if (pid < 0 || i != FD_REPORTS) syscall(SYS_close, fds[i]);
        if (pid < 0) continue;
        int pidfd = syscall(SYS_pidfd_open, pid, 0);
        watch(events, pidfd, (union clone){{pid, pidfd, fds[FD_REPORTS]}});
    }
}
