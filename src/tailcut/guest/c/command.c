/* Supervises started commands, however they were started: output, exit status and killing. */
#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shell.h"

#define KILL_TIMEOUT_NS 10000000000ull
/* A terminal counts only the first page of what it holds, which may be 640 KiB (TTYB_DEFAULT_MEM_LIMIT). */
#define TERMINAL_BYTES (1 << 20)

struct command *commands;

struct command *add_command(const struct start *start) {
    struct command *command = allocate(sizeof *command);
    *command = (struct command){
        .next = commands,
        .id = start->id,
        .is_clone = start->header.mode == MODE_WARM,
        .has_handle = start->header.flags & START_HANDLE,
        .has_terminal = start->header.flags & START_TERMINAL,
        .fds = {-1, -1, -1},
        .clone_handle = -1,
        .members = {.cgroup = -1, .namespace = -1},
        .input.fd = -1,
        .late.wanted = start->header.flags & START_LATE_OUTPUT,
    };
    begin_usage(command);
    return commands = command;
}

struct command *find_command(uint32_t id) {
    struct command *command = commands;
    while (command && command->id != id) command = command->next;
    return command;
}

void give_up(struct command *command, const char *reason) {
    if (!command->reported) send_frame(FRAME_FAULT, command->id, reason, strlen(reason));
    command->reported = true;
}

static void take_report(struct command *command, const struct report *report) {
    switch (report->kind) {
    case REPORT_ARMED:
        command->was_held = true;
        command->started.cpu_ns = report->cpu_ns;
        send_frame(FRAME_ARMED, command->id, "", 0);
        break;
    case REPORT_STARTED:
        command->started = *report;
        if (command->began_alone && !command->was_held) command->usage.early_wait_ns = report->runqueue_ns;
        if (!command->is_clone || command->exited || command->pid) break;
        /* We time a clone's end ourselves: the zygote may be late to see it, for a reason that nobody counts. */
        command->pid = report->status;
        command->clone_handle = syscall(SYS_pidfd_open, command->pid, 0);
        /* A clone that was still on its way had nothing to kill. */
        if (command->killed) kill_command(command);
        break;
    case REPORT_FINISHED:
        command->timed_itself = true;
        command->usage.finish_ns = report->at_ns;
        command->usage.cpu_ns = report->cpu_ns;
        command->usage.runqueue_ns = report->runqueue_ns;
        break;
    case REPORT_EXITED: note_exit(command, report); break;
    case REPORT_FAULT: {
        char reason[128];
        snprintf(reason, sizeof reason, "could not confine the command: %s", strerror(report->status));
        give_up(command, reason);
    }
    }
}

size_t read_from(struct command *command, int which) {
    static union {
        char bytes[OUTPUT_CHUNK];
        struct report report;
    } buffer;
    if (command->fds[which] < 0) return 0;
    /* One with live input may be waiting for an answer to what it has printed. */
    if (which != REPORTS && (command->input.fd >= 0 || may_be_full(command->fds[which]))) note_needed();
    ssize_t got = read(command->fds[which], buffer.bytes, sizeof buffer.bytes);
    if (got < 0 && (errno == EAGAIN || errno == EINTR)) return 0;
    if (got <= 0) {
        close_fd(&command->fds[which]);
        if (which == REPORTS && command->is_clone && !command->exited) give_up(command, "the zygote died");
        return 0;
    }
    if (which == REPORTS) {
        struct report report = buffer.report;
        if (got == sizeof report) take_report(command, &report);
    } else if (!command->reported && !command->muted) {
        if (which == STDOUT) command->input.active_ns = monotonic_ns();
        send_frame(which == STDOUT ? FRAME_STDOUT : FRAME_STDERR, command->id, buffer.bytes, got);
    }
    return got;
}

void flush_output(struct command *command) {
    for (int which = STDOUT; which <= STDERR; which++) {
        int left = command->has_terminal ? TERMINAL_BYTES : unread_bytes(command->fds[which]);
        for (size_t got = 1; left > 0 && got; left -= got) got = read_from(command, which);
    }
}

void note_clone_gone(struct command *command) {
    if (!command->exited) note_finish(command, monotonic_ns());
    close_fd(&command->clone_handle);
}

void reap_children(void) {
    for (;;) {
        siginfo_t ended = {0};
        /* WNOWAIT, because its session and its wait time go when it is reaped. */
        if (waitid(P_ALL, 0, &ended, WEXITED | WNOHANG | WNOWAIT | __WALL) < 0 || !ended.si_pid) return;
        struct report report = {.at_ns = monotonic_ns()};
        pid_t pid = ended.si_pid, session = getsid(pid);
        struct command *command = commands;
        while (command && (command->exited || (command->pid != pid && command->pid != session)))
            command = command->next;
        bool is_orphan = !command || command->is_clone || command->pid != pid;
        if (!is_orphan) report.runqueue_ns = runqueue_ns(pid);
        struct rusage usage;
        if (wait4(pid, &report.status, __WALL, &usage) < 0) return;
        report.cpu_ns = rusage_ns(&usage);
        report.peak_rss_kib = usage.ru_maxrss;
        note_shell_exit(pid, &report);
        if (!is_orphan) note_exit(command, &report);
        else if (command) command->members.reaped_ns += report.cpu_ns;
    }
}

void kill_command(struct command *command) {
    command->killed = true;
    if (command->shell) interrupt_call(command);
    /* Its process group dies at one stroke, which stops most forking before the search for the rest. */
    if (command->pid && !command->exited && (!command->is_clone || command->clone_handle >= 0)) {
        kill(-command->pid, SIGKILL);
        kill(command->pid, SIGKILL);
    }
    for (uint64_t deadline = monotonic_ns() + KILL_TIMEOUT_NS; kill_members(command) && monotonic_ns() < deadline;) {
        usleep(500);
        reap_children();
    }
}

void signal_command(const struct command *command, int number) {
    /* It has no group until it has called setsid. */
    if (command->pid && !command->exited && kill(-command->pid, number) < 0) kill(command->pid, number);
}

static void find_thread(pid_t pid, pid_t thread, void *wanted) {
    if (pid == *(pid_t *)wanted || thread == *(pid_t *)wanted) *(pid_t *)wanted = 0;
}

void kill_for_memory(pid_t pid) {
    if (pid <= 1) return;
    for (struct command *command = commands; command; command = command->next) {
        pid_t missing = pid;
        if (!command->exited) for_each_member(command, find_thread, &missing);
        bool is_its_shell = !command->exited && command->shell && command->shell->pid == pid;
        if (missing && !is_its_shell) continue;
        command->usage.oom_kills++;
        if (is_its_shell) kill(pid, SIGKILL);
        kill_command(command);
        return;
    }
    kill(pid, SIGKILL);
}

static void report_exit(struct command *command) {
    while (read_from(command, REPORTS)) continue;
    flush_output(command);
    if (!command->reported) send_usage(command, FRAME_EXIT, false);
    command->reported = true;
}

void settle_commands(void) {
    for (struct command *command = commands; command; command = command->next) {
        if (command->exited && !command->reported && !awaits_late_output(command) && !awaits_shell(command))
            report_exit(command);
        if (!command->reported) continue;
        close_live_input(command);
        close_members(&command->members);
        release_call(command);
        command->paused_ns = 0;
        close_fd(&command->clone_handle);
    }
    for (struct command **link = &commands, *command; (command = *link);) {
        /* A background job's output is read and dropped until it ends, so that it meets no broken pipe. */
        if (command->reported && command->fds[STDOUT] < 0 && command->fds[STDERR] < 0) {
            close_fd(&command->fds[REPORTS]);
            *link = command->next;
            free(command);
        } else {
            link = &command->next;
        }
    }
}

static void pin_thread(pid_t pid, pid_t thread, void *mask) {
    (void)pid;
    sched_setaffinity(thread, ((struct iovec *)mask)->iov_len, ((struct iovec *)mask)->iov_base);
}

void pin_everything(const void *mask, size_t length) {
    for_each_thread(pin_thread, &(struct iovec){(void *)mask, length});
}
