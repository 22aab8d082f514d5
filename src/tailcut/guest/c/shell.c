/* Runs calls in the lasting shells, and replaces a shell that dies: see shell.h.
 *
 * An order is an empty line, to run the call, or any other, to fork a standby. The shell answers each with a line that
 * holds its status. The line "sPID" announces a standby. Any command of that user could write these too, so nothing
 * rests on them but the call's own status.
 */
#include <ctype.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#include "shell.h"
#include "size.h"

/* The script traps it. A shell that doesn't is killed by it, which drops the call as well. */
#define DROP_CALL_SIGNAL 64
#define DROP_TIMEOUT_NS 2000000000ull
#define BUSY_TIMEOUT_NS 5000000000ull
#define MEASURE_TIMEOUT_NS 200000000ull
#define MOST_DEATHS 3
/* A standby is forked through a go-between, so that it is no job of the shell's. */
#define THREADS_TO_FORK 2

int shell_events = -1;
static struct shell *shells;

static void enter(struct shell *shell, enum shell_state state) {
    shell->state = state;
    shell->changed_ns = monotonic_ns();
}

static void order(struct shell *shell, const char *line, enum shell_state state) {
    write_all(shell->files.orders, line, strlen(line));
    enter(shell, state);
}

static void end_call(struct shell *shell, int wait_status) {
    struct command *call = shell->call;
    if (!call || call->exited) return;
    struct report report = {.status = call->killed ? SIGKILL : wait_status, .at_ns = monotonic_ns()};
    if (shell->pid) report.runqueue_ns = runqueue_ns(shell->pid);
    note_exit(call, &report);
}

static void dismiss_standby(struct shell *shell) {
    if (shell->standby) kill(shell->retired = shell->standby, SIGKILL);
    shell->standby = 0;
    close_fd(&shell->files.wake);
}

static void take_line(struct shell *shell, const char *line) {
    if (line[0] == 's') {
        pid_t standby = atoi(line + 1);
        if (standby == shell->pid || standby == shell->standby || !is_shell_member(shell, standby)) return;
        dismiss_standby(shell);
        shell->standby = standby;
        shell->standby_is_old = false;
        shell->files.wake = shell->files.next_wake;
        shell->files.next_wake = -1;
        renew_wake(shell);
    } else if (!isdigit((unsigned char)line[0])) {
        return;
    } else if (shell->state == SHELL_RUNNING) {
        end_call(shell, (atoi(line) & 0xff) << 8);
        kill(shell->pid, SIGSTOP);
        enter(shell, SHELL_MEASURING);
    } else if (shell->state == SHELL_BUSY) {
        enter(shell, SHELL_IDLE);
    }
}

static void read_reports(struct shell *shell) {
    char bytes[256];
    ssize_t length = read(shell->files.reports, bytes, sizeof bytes);
    for (ssize_t i = 0; i < length; i++) {
        if (bytes[i] == '\n') {
            shell->line[shell->line_length] = '\0';
            shell->line_length = 0;
            take_line(shell, shell->line);
        } else if (shell->line_length < sizeof shell->line - 1) {
            shell->line[shell->line_length++] = bytes[i];
        }
    }
}

void read_shell_reports(void) {
    for (struct shell *shell = shells; shell; shell = shell->next) read_reports(shell);
}

void note_shell_exit(pid_t pid, const struct report *report) {
    for (struct shell *shell = shells; shell; shell = shell->next) {
        if (pid == shell->retired) shell->retired = 0;
        if (pid == shell->standby) shell->standby = 0;
        if (pid != shell->pid) continue;
        shell->pid = 0;
        shell->members.reaped_ns = report->cpu_ns;
        bool was_running = shell->state == SHELL_RUNNING;
        /* As it exited it may have announced a standby, with the state that it had then. */
        enter(shell, SHELL_DEAD);
        read_reports(shell);
        if (was_running || !shell->standby) end_call(shell, report->status);
        if (was_running && shell->call && report->peak_rss_kib > shell->peak_rss_kib && !shell->has_background)
            shell->call->usage.peak_rss_kib = report->peak_rss_kib;
    }
}

static struct shell *shell_named(const char *name, const struct start *start) {
    struct shell *shell = shells;
    while (shell && strcmp(shell->name, name)) shell = shell->next;
    if (shell) return shell;
    shell = allocate(sizeof *shell);
    *shell = (struct shell){
        .next = shells,
        .uid = start->header.uid,
        .gid = start->header.gid,
        .files = {-1, -1, -1, -1, -1, {-1, -1}},
        .members = {.cgroup = -1, .namespace = -1},
    };
    strcpy(shell->name, name);
    return shells = shell;
}

/* The script is the shell's standard input, so that neither it nor any call's text shows in `ps`. */
static bool launch(struct shell *shell, const struct start *start, const char *driver) {
    static const char lost[] = "tailcut: the last shell was killed, with its standby, so this is a new one\n";
    int script = memfd_create("shell", MFD_CLOEXEC), reports[2] = {-1, -1};
    close_members(&shell->members);
    shell->members = (struct members){.cgroup = -1, .namespace = -1};
    bool ready = script >= 0 && write_all(script, driver, strlen(driver)) && lseek(script, 0, SEEK_SET) == 0 &&
                 socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, reports) == 0 &&
                 open_members(&shell->members);
    pid_t pid = ready ? fork_into(0, shell->members.cgroup) : -1;
    int theirs[COMMAND_FDS] = {shell->files.writers[STDOUT], shell->files.writers[STDERR], reports[1]};
    if (pid == 0) become_command(start, script, theirs);
    int cause = errno;
    shell->call->fds[REPORTS] = reports[0];
    close_fd(&reports[1]);
    close_fd(&script);
    errno = cause;
    if (pid < 0) return false;
    if (shell->has_run) write_all(shell->files.writers[STDERR], lost, sizeof lost - 1);
    shell->pid = pid;
    shell->peak_rss_kib = shell->deaths = shell->has_run = 0;
    shell->must_move = shell->went_back = false;
    enter(shell, SHELL_BUSY);
    return true;
}

static bool split(const struct start *start, struct call_parts *parts) {
    const char **part[] = {&parts->name, &parts->max_threads, &parts->driver, &parts->call, &parts->text};
    const char *next = start->script, *end = next + start->header.script_length;
    errno = EINVAL;
    for (size_t i = 0; i < COUNT(part); i++) {
        const char *terminator = memchr(*part[i] = next, '\0', end - next);
        if (!terminator) return false;
        next = terminator + 1;
    }
    return strlen(parts->name) < sizeof shells->name;
}

static bool watch_reports(struct shell *shell) {
    if (shell_events < 0) shell_events = epoll_create1(EPOLL_CLOEXEC);
    return epoll_ctl(shell_events, EPOLL_CTL_ADD, shell->files.reports, &(struct epoll_event){.events = EPOLLIN}) == 0;
}

const char *start_call(struct command *command, const struct start *start, int input) {
    struct call_parts parts;
    if (!split(start, &parts)) return "read the shell's call";
    struct shell *shell = shell_named(parts.name, start);
    errno = EBUSY;
    if (shell->call) return "share the shell";
    /* So that one which has just died is known to have. */
    reap_children();
    settle_shells();
    shell->call = command;
    shell->needs_standby |= !shell->standby;
    shell->max_threads = atoi(parts.max_threads);
    command->shell = shell;
    command->began_alone = false;
    bool is_absent = shell->state == SHELL_ABSENT;
    if (is_absent && !(open_shell_files(shell) && watch_reports(shell))) return "open the shell's pipes";
    if (!open_call_files(shell, command, &parts, input)) return "store the shell's call";
    return is_absent && !launch(shell, start, parts.driver) ? "start a shell" : NULL;
}

static void kill_shell(struct shell *shell) {
    kill(shell->pid, SIGKILL);
    note_shell_exit(shell->pid, &(struct report){.status = SIGKILL});
}

static void stop_thread(pid_t pid, pid_t thread, void *context) {
    (void)pid, (void)context;
    kill(thread, SIGSTOP);
}

/* Other commands' exits are still timed meanwhile. */
static void wait_briefly(void) {
    struct timespec pause = {.tv_nsec = 500000};
    if (ppoll(&(struct pollfd){size_events, POLLIN, 0}, 1, &pause, NULL) > 0) serve_size();
    reap_children();
    read_shell_reports();
}

/* Returns once the shell has taken the signal and sleeps again. */
static void signal_shell(struct shell *shell, uint64_t deadline) {
    if (shell->state != SHELL_RUNNING) return;
    for_each_member(shell->call, stop_thread, NULL);
    kill(shell->pid, DROP_CALL_SIGNAL);
    kill(shell->pid, SIGCONT);
    for (char state; (state = thread_state(shell->pid)) == 'R' || state == 'D'; wait_briefly())
        if (shell->state != SHELL_RUNNING || monotonic_ns() > deadline) return;
}

static void drop_running_call(struct shell *shell) {
    struct command *call = shell->call;
    uint64_t deadline = monotonic_ns() + DROP_TIMEOUT_NS;
    struct stall stall = begin_stall();
    /* In case the shell is yet to open it, and takes the signal for a stale one. */
    remove_call_text(shell);
    signal_shell(shell, deadline);
    while (shell->state == SHELL_RUNNING && monotonic_ns() < deadline) {
        /* The shell must leave `rm -r /tmp/$(slow)` before its child dies, or it would run that with an empty word. It
         * does only if the signal interrupts its read, which one that came just before the read has not. */
        signal_shell(shell, deadline);
        if (monotonic_ns() > deadline) break;
        kill_members(call);
        read_from(call, STDOUT);
        read_from(call, STDERR);
        wait_briefly();
    }
    end_stall(stall);
    if (shell->state == SHELL_RUNNING) kill_shell(shell);
}

void interrupt_call(struct command *command) {
    struct shell *shell = command->shell;
    /* What follows is the shell's own remark on the kill. */
    flush_output(command);
    command->muted = true;
    if (command->exited) return;
    note_finish(command, monotonic_ns());
    if (shell->state == SHELL_RUNNING) drop_running_call(shell);
    if (shell->state == SHELL_BUSY && since(monotonic_ns(), shell->changed_ns) > BUSY_TIMEOUT_NS) kill_shell(shell);
    end_call(shell, SIGKILL);
}

bool awaits_shell(struct command *command) {
    struct shell *shell = command->shell;
    if (!shell || shell->state != SHELL_MEASURING) return false;
    siginfo_t stopped = {0};
    struct rusage usage = {0};
    /* The system call has an argument that the C library's function lacks. */
    syscall(SYS_waitid, P_PID, shell->pid, &stopped, WSTOPPED | WNOHANG, &usage);
    if (!stopped.si_pid && since(monotonic_ns(), shell->changed_ns) < MEASURE_TIMEOUT_NS) return true;
    kill(shell->pid, SIGCONT);
    enter(shell, SHELL_IDLE);
    /* The kernel keeps one peak for all of a shell's children. It is this call's if it grew, and no older job ran. */
    char status[32];
    snprintf(status, sizeof status, "/proc/%d/status", shell->pid);
    bool grew = (uint64_t)usage.ru_maxrss > shell->peak_rss_kib;
    if (grew) shell->peak_rss_kib = usage.ru_maxrss;
    command->usage.peak_rss_kib =
        grew && !shell->has_background ? shell->peak_rss_kib : read_counter(AT_FDCWD, status, "VmRSS:");
    return false;
}

void release_call(struct command *command) {
    struct shell *shell = command->shell;
    if (!shell) return;
    close_call_files(shell);
    shell->call = NULL;
    command->shell = NULL;
}

static void count_thread(pid_t pid, pid_t thread, void *count) {
    (void)pid, (void)thread;
    ++*(unsigned *)count;
}

static bool renew_standby(struct shell *shell) {
    unsigned threads = 0;
    for_each_thread(count_thread, &threads);
    shell->needs_standby = false;
    shell->standby_is_old = true;
    shell->has_background = threads > 2u + (shell->standby != 0) + (shell->retired != 0);
    /* A shell that can't fork tries for half a minute, and then exits. The old standby is better than that. */
    if (!leave_background(shell) || threads + THREADS_TO_FORK > shell->max_threads) return false;
    order(shell, "fork\n", SHELL_BUSY);
    return true;
}

static void replace(struct shell *shell) {
    if (!shell->standby || ++shell->deaths > MOST_DEATHS) {
        dismiss_standby(shell);
        enter(shell, SHELL_ABSENT);
        end_call(shell, SIGKILL);
        return;
    }
    /* An order that the dead shell never read. */
    for (char stale[64]; read(shell->files.orders, stale, sizeof stale) == sizeof stale;) continue;
    write_all(shell->files.wake, "\n", 1);
    shell->went_back |= shell->standby_is_old;
    shell->pid = shell->standby;
    shell->standby = shell->peak_rss_kib = 0;
    shell->needs_standby = shell->must_move = true;
    enter(shell, SHELL_BUSY);
}

static void begin_call(struct shell *shell) {
    static const char older[] = "tailcut: the shell died with no room for a standby, so this one has an older state\n";
    struct command *call = shell->call;
    if (shell->must_move || !open_call_members(shell)) {
        give_up(call, "could not keep account of the shell's call");
        return;
    }
    call->started.runqueue_ns = runqueue_ns(shell->pid);
    if (shell->went_back) write_all(shell->files.writers[STDERR], older, sizeof older - 1);
    shell->went_back = false;
    shell->deaths = 0;
    shell->has_run = shell->needs_standby = true;
    order(shell, "\n", SHELL_RUNNING);
}

void settle_shells(void) {
    for (struct shell *shell = shells; shell; shell = shell->next) {
        /* Until its exit is sent, a call's members are the shell's. */
        if (shell->call && (shell->call->exited || shell->call->reported)) continue;
        if (shell->state == SHELL_DEAD) replace(shell);
        if (shell->state != SHELL_IDLE) continue;
        if (shell->needs_standby && renew_standby(shell)) continue;
        if (shell->call) begin_call(shell);
    }
}
