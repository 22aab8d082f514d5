/* tailcut's init: one static program with six roles, chosen in main.c.
 *
 *   launch    Runs on the host, one for each image. Forks a namespace sandbox for each request (launcher.c).
 *   init      PID 1 of every sandbox. Starts commands for the host and reports on them (serve.c, command.c). It keeps
 *             every capability and is not dumpable, so its commands, which lack CAP_SYS_PTRACE, can't reach into it.
 *   microVM   Boots a Firecracker guest, then becomes its init as above (microvm.c).
 *   view      Runs one of the host's tools where files have the owners that sandboxes see (view.c).
 *   spawn     Starts a microVM's jailer inside its cgroup (spawn.c).
 *   sudo      Under that name, stands in for the real one in a sandbox (sudo.c).
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/resource.h>
#include <sys/types.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define MAX_V1_CGROUPS 8
/* Its place among a namespace sandbox's `namespaces`. */
#define NETWORK_NAMESPACE 2

int launcher_main(void);
int microvm_main(void);
int view_main(int argc, char **argv);
int loop_main(int argc, char **argv);
int sudo_main(int argc, char **argv);
int spawn_main(int argc, char **argv);

/* serve.c */

struct fd_list {
    int count, fds[12 + MAX_V1_CGROUPS];
};

struct init_config {
    int channel;               /* a stream to the host */
    int zygote;                /* its socket, or -1 */
    int cgroup;                /* the cgroup v2 folder in which each command gets a cgroup of its own, or -1 */
    struct fd_list namespaces; /* what a clone joins, the pid namespace first and any user namespace last */
    struct fd_list v1_cgroups; /* open `tasks` files, which a clone joins by writing "0" */
    bool counts_oom_kills;     /* the kernel is ours, so /proc/vmstat's oom_kill counts our commands alone */
    int (*call_host)(void);    /* in a microVM: returns a new stream to the host, or -1 */
    void (*reattach)(void);    /* in a microVM: waits out a snapshot, and gives `channel` a new stream */
    bool reports_lone_waits;   /* the host has no exact count of the sandbox's wait for a CPU */
};

/* Serves the host until it hangs up. Needs /proc, /dev/null, and the overlay's /layer/files as standard input. */
void serve(const struct init_config *config);

/* confine.c */

/* Docker's default set: CHOWN, DAC_OVERRIDE, FOWNER, FSETID, KILL, SETGID, SETUID, SETPCAP, NET_BIND_SERVICE, NET_RAW,
 * SYS_CHROOT, MKNOD, AUDIT_WRITE and SETFCAP. */
#define DOCKER_CAPABILITIES 0xa80425fbull

/* Sets the system call filter for this process and all that it starts. Open vsock sockets first. */
void filter_system_calls(void);
/* Sets the resource limits that every command inherits. */
void set_default_limits(void);
/* Gives this process, and what it executes, a stack for deep recursion. */
void deepen_stack(void);
/* Lets every user of this network namespace bind low ports and ping, as Docker does. */
void open_low_ports(void);
/* Forbids user namespaces, cuts the bounding set to Docker's and stops being dumpable. Start the zygote first. */
void protect_init(void);
/* Takes a user's ids. `groups` lists the supplementary ones, with commas. If `privileged`, root keeps Docker's
 * capabilities and set-id programs work; else no capability is left, or can be gained. Returns false with errno set. */
bool become_user(uid_t uid, gid_t gid, const char *groups, bool privileged);
/* Becomes the zygote, with `socket` (SOCK_SEQPACKET) as descriptor 3. It sends "ready" on the socket when
 * its imports are done, or an error's text. */
_Noreturn void become_zygote(int socket, char **argv, char **envp);

/* ids.c */

/* How many ids `word` describes. */
unsigned count_ids(const char *word);
/* Gives `pid`'s new user namespace the host's ids that `word` describes. */
bool map_ids(pid_t pid, const char *word);
/* Gives it these lines as both its uid_map and its gid_map. */
bool write_maps(pid_t pid, const char *lines);

/* rootfs.c */

void mount_or_die(const char *source, const char *target, const char *type, unsigned long flags, const char *data);
/* Binds `source` with all below it, read-only and nosuid. */
void bind_read_only(const char *source, const char *target);
/* Makes the mount at `folder` the root, of this process and of any that joins its mount namespace. */
void move_root(const char *folder);
/* Mounts a read-only /dev at `target`: the harmless devices of the current /dev, and folders for pts and shm. */
void make_dev(const char *target);
/* Mounts, in the /dev of make_dev, a private pts. */
void mount_terminals(const char *target);

/* networks.c */

/* Moves this process into a network namespace that nobody is using. Returns its descriptor, or -1. */
int enter_unused_network(void);
/* Moves it into a new one, which belongs to its own user namespace: there, CAP_NET_RAW holds. Returns it too. */
int make_own_network(void);
void lend_network(int network, pid_t borrower);
/* Call it once the borrower, and so every process of its sandbox, is gone. */
void recall_network(pid_t borrower);

/* util.c */

/* Where die() writes: standard error unless changed. */
extern int error_fd;
/* Prints the message and errno's text, then exits with 125. */
_Noreturn void die(const char *format, ...) __attribute__((format(printf, 1, 2)));
void *allocate(size_t bytes);
uint64_t monotonic_ns(void);
/* `now` less `before`, or 0 if that is negative. */
uint64_t since(uint64_t now, uint64_t before);
bool write_all(int fd, const void *data, size_t length);
bool read_all(int fd, void *data, size_t length);
bool write_text(const char *path, const char *text);
/* Reads a small file as a string. Returns false if it can't be read. */
bool read_text(const char *path, char *text, size_t capacity);
bool read_text_at(int folder, const char *path, char *text, size_t capacity);
/* Closes `*fd` if it is open, and sets it to -1. */
void close_fd(int *fd);
/* Closes every descriptor from `first` up, except the `count` in `kept`. */
void close_others(int first, const int *kept, int count);
bool send_fds(int socket, const void *data, size_t length, const int *fds, int count);
/* fork(), into the new namespaces that `flags` names, and into the cgroup v2 folder `cgroup` unless that is -1. */
pid_t fork_into(int flags, int cgroup);
/* Returns a signalfd for SIGCHLD, which it blocks. */
int watch_children(void);

/* procfs.c */

typedef void thread_visitor(pid_t pid, pid_t thread, void *context);
void for_each_thread(thread_visitor *visit, void *context);
/* Reads /proc/PID/stat into `text`. Returns its fields from the state on, or NULL. */
const char *read_stat(pid_t pid, char *text, size_t capacity);
/* As ps shows it, or 0 once it is gone. */
char thread_state(pid_t thread);
struct schedstat {
    uint64_t ran_ns, waited_ns;
};
struct schedstat parse_schedstat(const char *text);
uint64_t thread_cpu_ns(pid_t thread);
/* The time that process `pid` (0 for this one) has waited for a CPU. */
uint64_t runqueue_ns(pid_t pid);
uint64_t rusage_ns(const struct rusage *usage);
/* The number after `label` at the start of a line, or 0. */
uint64_t read_counter(int folder, const char *path, const char *label);
