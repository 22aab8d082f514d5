/* What the files behind serve() share. */
#pragma once

#include "init.h"
#include "protocol.h"

/* A START frame, checked and split. It points into the frame. */
struct start {
    struct start_header header;
    uint32_t id;
    const char *folder, *script_path, *groups, *script;
    char **argv, **envp;
};

enum { STDOUT, STDERR, REPORTS, COMMAND_FDS };

/* A thread that was there before a shell's call, and its process's CPU time then. */
struct elder {
    pid_t thread;
    uint64_t cpu_ns;
};

/* A command has either a cgroup or a namespace. `reaped_ns` is the CPU time of its processes that have been reaped.
 * Only a shell's have `elders`. */
struct members {
    int cgroup, number, namespace;
    ino_t inode;
    uint64_t cpu_before_ns, reaped_ns;
    struct elder *elders;
    size_t elder_count;
};

/* `bytes` await room in the pipe. `taken` have gone into it since the host was last told. `active_ns` is when the
 * command last printed or was fed. */
struct live_input {
    int fd;
    bool ended;
    char *bytes;
    size_t length;
    uint64_t taken, active_ns;
};

struct late_output {
    bool wanted;
    int quiet_samples;
    uint64_t since_ns, sampled_ns;
};

/* A started command. Every descriptor is -1 while it is closed. */
struct command {
    struct command *next;
    uint32_t id;
    pid_t pid;        /* a clone is the zygote's child, and has none until it reports its start */
    int clone_handle; /* its pidfd */
    struct shell *shell; /* for a call in the lasting shell, which has no pid */
    uint64_t paused_ns;  /* since when its output has been left unread, or 0 */
    int fds[COMMAND_FDS];
    bool is_clone, killed, exited, reported, timed_itself, began_alone, was_held, has_handle, has_terminal, muted;
    pid_t last_pid_before;
    uint64_t oom_kills_before, delay_before_ns, waited_before_stall_ns;
    struct report started;
    struct usage usage;
    struct members members;
    struct live_input input;
    struct late_output late;
};

extern struct command *commands;
extern const struct init_config *init;

/* serve.c */
/* May reap children while it waits for the host. */
void send_frame(uint32_t kind, uint32_t id, const void *data, size_t length);

/* start.c */
bool parse_start(uint32_t id, char *frame, size_t length, struct start *start);
/* `input` is -1 for none. */
void start_command(const struct start *start, const char *frame, size_t length, int input);

/* command.c */
struct command *add_command(const struct start *start);
struct command *find_command(uint32_t id);
/* Tells the host that the command can't be run, for a reason that isn't its own. */
void give_up(struct command *command, const char *reason);
/* Passes on what one of its `fds` holds. Returns how much there was. */
size_t read_from(struct command *command, int which);
/* Passes on the output that is waiting now, and no more: a background job may keep writing for ever. */
void flush_output(struct command *command);
void note_clone_gone(struct command *command);
void reap_children(void);
/* Returns once all that the command started is dead. */
void kill_command(struct command *command);
/* Signals its process group. */
void signal_command(const struct command *command, int number);
/* Kills the running command that `pid` belongs to, as out of memory; or, if there is none, that process alone. */
void kill_for_memory(pid_t pid);
/* Sends the exits that are due, and forgets commands whose last writer is gone. */
void settle_commands(void);
void pin_everything(const void *mask, size_t length);

/* freeze.c */
/* The cgroups with lower numbers are frozen, so no command may start in them. */
extern int frozen_cgroups;
/* No command is charged for the time between. */
void set_frozen(bool frozen);
void kill_everything(void);

/* changes.c */
int write_changes(int files);

/* members.c */
/* Call it just before the command's process is made. Returns false with errno set. */
bool open_members(struct members *members);
void close_members(struct members *members);
/* Where a cgroup lists the threads, `visit` is given no pid. */
void for_each_member(const struct command *command, thread_visitor *visit, void *context);
/* Returns false once none is left. */
bool kill_members(const struct command *command);
uint64_t members_cpu_ns(const struct command *command);
uint64_t cgroup_cpu_ns(int cgroup);
/* With that of the children that it has reaped. */
uint64_t process_cpu_ns(pid_t pid);
bool has_children(void);

/* usage.c */
void begin_usage(struct command *command);
void note_exit(struct command *command, const struct report *report);
int unread_bytes(int pipe);
bool may_be_full(int pipe);
/* A stall is a wait for the host. A command whose output backs up meanwhile isn't charged for it. */
struct stall {
    uint64_t began_ns, waited_before_ns;
};
struct stall begin_stall(void);
void end_stall(struct stall stall);
/* While its output is paused, a command that has filled a pipe isn't charged. */
void pause_output(struct command *command, bool paused);
void send_usage(struct command *command, uint32_t kind, bool with_threads);

/* delays.c */
/* A turn is what the init does each time that its poll returns. */
void begin_turn(void);
void end_turn(void);
/* A command may have been blocked on what this turn does. */
void note_needed(void);
void begin_delay(struct command *command);
/* For how long, at most, the init's waits have held up a command that is still running. */
uint64_t delay_ns(const struct command *command);
/* The earliest time that it is told counts. */
void note_finish(struct command *command, uint64_t at_ns);

/* input.c */
/* Returns the command's end of the pipe, or -1. */
int open_live_input(struct command *command);
/* No data ends the input. Returns false if the host has sent more than it may. */
bool feed_live_input(struct command *command, const char *data, size_t length);
void write_live_input(struct command *command);
void close_live_input(struct command *command);
/* How long it has been since the command printed or was fed, if it has no input to read. */
uint64_t unanswered_ns(const struct command *command);

/* terminal.c */
/* Returns the command's standard input, and sets its other two streams in `theirs`; or -1. */
int open_terminal(struct command *command, int *theirs);
/* With no command, the size is for the next terminal. */
void resize_terminal(const struct command *command, const char *size, size_t length);

/* late.c */
#define LATE_SAMPLE_MS 10
/* Whether the exit of a command that has exited should be held back. Ask again within LATE_SAMPLE_MS. */
bool awaits_late_output(struct command *command);

/* child.c: these run in the command's own process. */
_Noreturn void become_command(const struct start *start, int input, const int *fds);
/* A held command waits here for its GO. */
void await_start(void);
void report_finish(void);

/* builtins.c */
/* Returns only if there is no such builtin. */
void run_builtin(const struct start *start);

/* files.c, paths.c, watch.c and loops.c: the builtins. Each returns an exit status. */
int put_files(char **argv);
int read_file(char **argv);
int read_tree(char **argv);
int stat_path(char **argv);
int list_folder(char **argv);
int move_path(char **argv);
int remove_path(char **argv);
int set_attributes(char **argv);
int watch_folder(char **argv);
int compute_loop(char **argv);
int cache_loop(char **argv);
int sandbox_loop(char **argv);
