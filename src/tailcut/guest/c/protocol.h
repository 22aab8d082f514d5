/* The wire protocol between the host and the init. sandbox/protocol.py is the other end, and documents each frame. */
#pragma once

#include <stdint.h>

#define MAX_FRAME_TO_GUEST (16u << 20)
#define INPUT_WINDOW (128u << 10)
/* From Linux 6.17 a guest splits a vsock write of about 32 KiB or more over several buffers, and Firecracker before
 * 1.14 can then send part of it twice when the host is slow to read (pull request 5485 in its changelog). */
#define OUTPUT_CHUNK (16 << 10)

enum frame_kind {
    FRAME_INPUT = 1,
    FRAME_START,
    FRAME_GO,
    FRAME_KILL,
    FRAME_PING,
    FRAME_PIN,
    FRAME_FEED,
    FRAME_SAMPLE,
    FRAME_EVICT,
    FRAME_SIGNAL,
    FRAME_RESIZE,
    FRAME_PAUSE,
    FRAME_OWN_NETWORK,
    FRAME_GATEWAY,
    FRAME_INCOMING,
    FRAME_CONNECT,
    FRAME_FREEZE,
    FRAME_KILL_ALL,
    FRAME_DETACH,
    FRAME_STDOUT = 64,
    FRAME_STDERR,
    FRAME_ARMED,
    FRAME_EXIT,
    FRAME_FAULT,
    FRAME_PONG,
    FRAME_TAKEN,
    FRAME_USAGE,
    FRAME_PID,
    FRAME_OUTGOING,
};

struct frame_header {
    uint32_t length, id, kind;
};

enum start_mode { MODE_EXEC, MODE_WARM, MODE_BUILTIN, MODE_CHANGES };
enum start_flag {
    START_HELD = 1,
    START_LIVE_INPUT = 2,
    START_EXECUTABLE = 4,
    START_LATE_OUTPUT = 8,
    START_TERMINAL = 16,
    START_HANDLE = 32,
    START_IN_SHELL = 64,
    START_PRIVILEGED = 256,
    START_DEEP_STACK = 512,
    START_KEEPS_RIGHTS = 1024,
};

/* Followed by NUL-ended strings (folder, script path, arguments, environment, supplementary gids with commas between),
 * then by the script's content. */
struct start_header {
    uint32_t mode, flags, uid, gid, max_processes, argc, envc, script_length;
};

/* The payload of CONNECT, in network order. With no client's port, it asks for a socket that listens. */
struct connection {
    uint32_t client, server;
    uint16_t client_port, server_port;
};

#define NOT_ALONE UINT64_MAX

/* The payload of EXIT and USAGE. */
struct usage {
    int32_t wait_status;
    uint16_t oom_kills, has_leftovers;
    uint64_t start_ns, finish_ns, cpu_ns, runqueue_ns, peak_rss_kib;
    uint64_t excused_ns, unanswered_ns, longest_thread_ns, init_wait_ns, early_wait_ns, lone_wait_ns;
};

/* What a command's process, or the zygote that forked it, tells the init over the command's socket. */
enum report_kind { REPORT_ARMED = 1, REPORT_STARTED, REPORT_FINISHED, REPORT_EXITED, REPORT_FAULT };

struct report {
    uint32_t kind;
    int32_t status; /* a clone's pid when STARTED, a wait status when EXITED, an errno for a FAULT */
    uint64_t at_ns, cpu_ns, runqueue_ns, peak_rss_kib;
};
