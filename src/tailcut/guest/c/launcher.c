/* The namespaces back end's launcher. Three kinds of process:
 *
 *   keeper     The host's child. Maps the launcher's ids, and kills it when the host dies (keeper.c).
 *   launcher   PID 1 of a pid namespace that holds everything else, so nothing outlives it. It is root of a user
 *              namespace, and sees only the image (stage.c).
 *   its forks  A sandbox's init, in namespaces of its own below the launcher's; or a zygote, which stays in
 *              the launcher's user and pid namespaces so that its clones can join any sandbox.
 *
 * After the keeper's, each message on standard input is NUL-ended words and descriptors, the first the fork's socket:
 *   "sandbox", CPUs, MiB of memory, "1" if it has a zygote, its cgroup's name, "1" to report lone waits, its range of
 *   ids (quotas.c), its disk
 *                                                             socket, [zygote], [disk], cgroup v1 `tasks` files...
 *   "zygote", CPUs, argument count, arguments, environment    socket
 * The disk is nothing, or "/" for a mount that comes as a descriptor, or the name of a folder among the disks.
 */
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "quotas.h"
#include "rootfs.h"
#include "size.h"

#define ZYGOTE_MEMORY_MIB 512

enum { WORD_CPUS = 1, WORD_MEMORY, WORD_HAS_ZYGOTE, WORD_CGROUP, WORD_LONE_WAITS, WORD_IDS, WORD_DISK, SANDBOX_WORDS };
enum { WORD_ARGUMENT_COUNT = WORD_CPUS + 1, WORD_ARGUMENTS };

static const struct launcher_config *image;
static struct request request;
static int cgroups = -1;

static void leave_launcher(void) {
    if (unshare(CLONE_NEWNS | CLONE_NEWIPC | CLONE_NEWUTS) < 0) die("create namespaces");
    if (sethostname(SANDBOX_NAME, strlen(SANDBOX_NAME)) < 0) die("set the host name");
    set_default_limits();
}

static _Noreturn void become_init(int maps_written, int cgroup) {
    struct init_config config = {.channel = error_fd = request.fds[0], .zygote = -1, .cgroup = -1};
    /* Commands go beneath the init, so that the kernel counts their waits apart from its own. */
    if (cgroup >= 0 && (config.cgroup = openat(cgroup, "commands", O_RDONLY | O_DIRECTORY | O_CLOEXEC)) < 0)
        die("open the commands' cgroup");
    config.reports_lone_waits = *request.words[WORD_LONE_WAITS] == '1';
    int next = 1;
    if (*request.words[WORD_HAS_ZYGOTE] == '1') config.zygote = request.fds[next++];
    const char *disk_name = request.words[WORD_DISK];
    int disk = *disk_name == '/' ? request.fds[next++] : -1;
    /* The cgroups come first, so that the namespaces and mounts below count against the sandbox's memory. */
    while (next < request.fd_count && config.v1_cgroups.count < MAX_V1_CGROUPS) {
        if (write(request.fds[next], "0", 1) < 0) die("join the sandbox's cgroup");
        config.v1_cgroups.fds[config.v1_cgroups.count++] = request.fds[next++];
    }
    leave_launcher();
    /* Until its ids are mapped, it can make no file. */
    char nothing;
    if (read(maps_written, &nothing, 1) != 0) die("wait for the id maps");
    become_sandbox_root();
    if (*disk_name) close(make_own_network());
    /* The launcher's other descriptors lead to other sandboxes' cgroups and networks. */
    int kept[COUNT(request.fds) + 2] = {config.cgroup, image->keeper};
    memcpy(kept + 2, request.fds, sizeof request.fds);
    close_others(3, kept, 2 + request.fd_count);
    if (*disk_name && disk < 0) {
        char path[PATH_MAX];
        snprintf(path, sizeof path, "/layer/%s", disk_name);
        if ((disk = detached_mount(path, 0)) < 0) die("open the sandbox's disk");
    }
    unsigned cpus = atoi(request.words[WORD_CPUS]), memory_mib = atoi(request.words[WORD_MEMORY]);
    build_root(image, memory_mib, cpus, disk, atoi(request.words[WORD_IDS]));
    show_use("/root", "/layer/use", cpus, memory_mib);
    int files = open("/layer/files", O_PATH);
    /* The stage stays beneath, out of reach. Unmounting it would wait for every CPU. */
    move_root("/root");
    name_sandbox();
    int null = open("/dev/null", O_RDWR);
    if (dup2(files, 0) < 0 || dup2(null, 1) < 0 || dup2(null, 2) < 0) die("open /dev/null");
    close(null);
    close(files);
    /* The user namespace comes last: once inside it, a clone could join no other. */
    static const char *const namespaces[] = {"pid", "mnt", [NETWORK_NAMESPACE] = "net", "ipc", "uts", "user"};
    for (size_t i = 0; config.zygote >= 0 && i < COUNT(namespaces); i++) {
        char path[32];
        snprintf(path, sizeof path, "/proc/1/ns/%s", namespaces[i]);
        if ((config.namespaces.fds[config.namespaces.count++] = open(path, O_RDONLY | O_CLOEXEC)) < 0) die("%s", path);
    }
    protect_init();
    /* No command has run yet, so the host can believe that these are the sandbox's. */
    int handles[] = {syscall(SYS_pidfd_open, 1, 0), open("/proc", O_RDONLY | O_DIRECTORY)};
    if (!send_fds(config.channel, "ready", strlen("ready"), handles, COUNT(handles))) die("report to the host");
    close(handles[0]);
    close(handles[1]);
    error_fd = STDERR_FILENO;
    serve(&config);
    _exit(0);
}

static void start_sandbox(int network) {
    int maps_written[2] = {-1, -1};
    int cgroup = cgroups < 0 ? -1 : openat(cgroups, request.words[WORD_CGROUP], O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    bool prepared = (cgroups < 0 || cgroup >= 0) && pipe(maps_written) == 0;
    pid_t init = prepared ? fork_init(CLONE_NEWUSER | CLONE_NEWPID, cgroup) : -1;
    if (init == 0) {
        close(maps_written[1]);
        become_init(maps_written[0], cgroup);
    }
    if (init < 0) {
        dprintf(request.fds[0], "create a user namespace in the sandbox's cgroup: %s\n", strerror(errno));
        close_fd(&network);
    } else {
        if (!map_range(init, atoi(request.words[WORD_IDS]))) kill(init, SIGKILL);
        if (network >= 0) lend_network(network, init);
    }
    close(maps_written[0]);
    close(maps_written[1]);
    close_fd(&cgroup);
}

static void start_zygote(int network) {
    close(network);
    pid_t zygote = fork();
    if (zygote < 0) dprintf(request.fds[0], "fork: %s\n", strerror(errno));
    if (zygote != 0) return;
    error_fd = request.fds[0];
    leave_launcher();
    build_root(image, ZYGOTE_MEMORY_MIB, atoi(request.words[WORD_CPUS]), -1, 0);
    move_root("/root");
    /* Clones keep a way into this root, through /proc/self/exe, so it must hold nothing that they could change. */
    mount_or_die("tmp", "/tmp", "tmpfs", MS_NOSUID | MS_NODEV, "size=256m");
    mount_or_die(NULL, "/", NULL, MS_REMOUNT | MS_BIND | MS_RDONLY | MS_NOSUID | MS_NODEV, NULL);
    int argc = atoi(request.words[WORD_ARGUMENT_COUNT]);
    char **argv = allocate((argc + 1) * sizeof *argv);
    memcpy(argv, request.words + WORD_ARGUMENTS, argc * sizeof *argv);
    become_zygote(request.fds[0], argv, request.words + WORD_ARGUMENTS + argc);
}

static void obey(void) {
    bool is_whole = request.fd_count && request.word_count > WORD_ARGUMENTS;
    bool is_sandbox = request.word_count == SANDBOX_WORDS && !strcmp(request.words[0], "sandbox");
    if (is_whole && !prepare_shape(atoi(request.words[WORD_CPUS]))) {
        dprintf(request.fds[0], "describe %s CPUs: %s\n", request.words[WORD_CPUS], strerror(errno));
    } else if (is_whole && is_sandbox && *request.words[WORD_DISK]) {
        start_sandbox(-1); /* it lasts, so it is worth a network of its own */
    } else if (is_whole) {
        int network = enter_unused_network();
        if (network < 0) dprintf(request.fds[0], "create a network namespace: %s\n", strerror(errno));
        else if (!strcmp(request.words[0], "zygote")) start_zygote(network);
        else if (is_sandbox) start_sandbox(network);
    }
    for (int i = 0; i < request.fd_count; i++) close(request.fds[i]);
}

void launch(const struct launcher_config *config) {
    image = config;
    umask(022);
    if (*image->cgroups && (cgroups = detached_mount(image->cgroups, 0)) < 0) die("open %s", image->cgroups);
    stage_image(image);
    share_quotas(image->id_count, image->shares);
    /* After the change of ids, which clears it. */
    prctl(PR_SET_PDEATHSIG, SIGKILL, 0, 0, 0);
    /* Once, here: every init, zygote and command inherits it. */
    filter_system_calls();
    struct pollfd waits[] = {{watch_children(), POLLIN, 0}, {STDIN_FILENO, POLLIN, 0}};
    if (!write_all(STDIN_FILENO, "ready", strlen("ready"))) die("report to the host");
    while (poll(waits, COUNT(waits), -1) >= 0 || errno == EINTR) {
        struct signalfd_siginfo signal_info;
        if (waits[0].revents && read(waits[0].fd, &signal_info, sizeof signal_info) > 0)
            for (pid_t ended; (ended = waitpid(-1, NULL, WNOHANG)) > 0;) recall_network(ended);
        if (!waits[1].revents) continue;
        if (!receive_request(STDIN_FILENO, &request)) break;
        obey();
    }
    _exit(0);
}
