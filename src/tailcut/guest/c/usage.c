/* What a command has used, for the host to hold against its time limit: see Usage in sandbox/protocol.py. */
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

#include "command.h"

#define TERMINAL_READ_BYTES 4096

static uint64_t oom_kills(void) {
    return init->counts_oom_kills ? read_counter(AT_FDCWD, "/proc/vmstat", "oom_kill ") : 0;
}

/* The newest process or thread of this pid namespace. */
static pid_t last_pid(void) {
    char text[128];
    const char *last = read_text("/proc/loadavg", text, sizeof text) ? strrchr(text, ' ') : NULL;
    return last ? atoi(last) : 0;
}

void begin_usage(struct command *command) {
    command->oom_kills_before = oom_kills();
    command->usage.lone_wait_ns = NOT_ALONE;
    command->started.at_ns = command->is_clone ? 0 : monotonic_ns();
    command->began_alone = !command->next && !has_children();
    if (command->began_alone && init->reports_lone_waits) command->last_pid_before = last_pid();
    begin_delay(command);
}

void note_exit(struct command *command, const struct report *report) {
    struct usage *usage = &command->usage;
    command->exited = true;
    command->members.reaped_ns += report->cpu_ns;
    usage->wait_status = report->status;
    usage->peak_rss_kib = report->peak_rss_kib;
    if (command->timed_itself) return;
    note_finish(command, report->at_ns);
    usage->cpu_ns = members_cpu_ns(command);
    usage->runqueue_ns = report->runqueue_ns;
    if (command->last_pid_before && last_pid() == command->last_pid_before + 1)
        usage->lone_wait_ns = since(report->runqueue_ns, command->started.runqueue_ns) + usage->init_wait_ns;
}

int unread_bytes(int pipe) {
    int count = 0;
    if (pipe >= 0) ioctl(pipe, FIONREAD, &count);
    return count;
}

/* A write joins the last page only if it fits there, so a pipe can refuse more when it is just over half full. */
bool may_be_full(int pipe) {
    if (pipe < 0) return false;
    int size = fcntl(pipe, F_GETPIPE_SZ);
    return unread_bytes(pipe) >= (size < 0 ? TERMINAL_READ_BYTES : size) / 2;
}

static bool is_backed_up(const struct command *command) {
    return may_be_full(command->fds[STDOUT]) || may_be_full(command->fds[STDERR]);
}

void pause_output(struct command *command, bool paused) {
    uint64_t now = monotonic_ns();
    if (command->paused_ns && !command->exited && is_backed_up(command))
        command->usage.excused_ns += now - command->paused_ns;
    command->paused_ns = paused ? now : 0;
}

struct stall begin_stall(void) {
    for (struct command *command = commands; command; command = command->next)
        if (command->pid && !command->exited) command->waited_before_stall_ns = runqueue_ns(command->pid);
    return (struct stall){monotonic_ns(), runqueue_ns(1)};
}

void end_stall(struct stall stall) {
    uint64_t stalled_ns = monotonic_ns() - stall.began_ns, our_wait_ns = since(runqueue_ns(1), stall.waited_before_ns);
    for (struct command *command = commands; command; command = command->next) {
        bool gone = command->exited || poll(&(struct pollfd){command->clone_handle, POLLIN, 0}, 1, 0) > 0;
        if (gone || command->paused_ns || !is_backed_up(command)) continue;
        /* The host takes waits for a CPU off already, and no time may come off twice. */
        uint64_t its_wait_ns = command->pid ? since(runqueue_ns(command->pid), command->waited_before_stall_ns) : 0;
        command->usage.excused_ns += since(stalled_ns, its_wait_ns > our_wait_ns ? its_wait_ns : our_wait_ns);
    }
}

static void note_thread_time(pid_t pid, pid_t thread, void *longest_ns) {
    (void)pid;
    uint64_t ran_ns = thread_cpu_ns(thread);
    if (ran_ns > *(uint64_t *)longest_ns) *(uint64_t *)longest_ns = ran_ns;
}

void send_usage(struct command *command, uint32_t kind, bool with_threads) {
    if (with_threads && !command->exited) for_each_member(command, note_thread_time, &command->usage.longest_thread_ns);
    if (command->paused_ns) pause_output(command, true);
    struct usage usage = command->usage;
    if (!usage.finish_ns) {
        if (is_backed_up(command)) note_needed();
        usage.finish_ns = monotonic_ns();
        usage.init_wait_ns = delay_ns(command);
    }
    if (!command->exited && !command->timed_itself) usage.cpu_ns = members_cpu_ns(command);
    usage.start_ns = command->started.at_ns ? command->started.at_ns : usage.finish_ns;
    usage.cpu_ns = since(usage.cpu_ns, command->started.cpu_ns);
    usage.longest_thread_ns = since(usage.longest_thread_ns, command->started.cpu_ns);
    usage.runqueue_ns = since(usage.runqueue_ns, command->started.runqueue_ns);
    usage.unanswered_ns = unanswered_ns(command);
    usage.oom_kills += oom_kills() - command->oom_kills_before;
    usage.has_leftovers = has_children();
    send_frame(kind, command->id, &usage, sizeof usage);
}
