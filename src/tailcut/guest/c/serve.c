/* The init's main loop: frames from the host, output from commands, and children that end. */
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "gateway.h"
#include "shell.h"
#include "size.h"

const struct init_config *init;

/* The next command's standard input. It is a file, so a command that never reads it can block nobody. */
static int pending_input = -1;
static bool input_lost;

static int child_signals;
/* A descriptor that came with the frame that is being read. */
static int passed = -1;

static void take_child_signal(void) {
    struct signalfd_siginfo signal_info;
    if (read(child_signals, &signal_info, sizeof signal_info) > 0) reap_children();
}

/* The host may be slow or stopped. Exits are still timed meanwhile, and no command is charged for the delay. */
static void await_host(short event) {
    struct stall stall = begin_stall();
    struct pollfd waits[] = {
        {init->channel, event, 0}, {child_signals, POLLIN, 0}, {shell_events, POLLIN, 0}, {size_events, POLLIN, 0}};
    if (poll(waits, COUNT(waits), -1) < 0 && errno != EINTR) die("poll");
    end_stall(stall);
    note_needed();
    if (waits[3].revents) serve_size();
    if (waits[2].revents) read_shell_reports();
    if (waits[1].revents) take_child_signal();
}

/* A failure to send means that the host has gone, which the main loop will see. */
void send_frame(uint32_t kind, uint32_t id, const void *data, size_t length) {
    struct frame_header header = {length, id, kind};
    struct iovec parts[] = {{&header, sizeof header}, {(void *)data, length}};
    while (parts[0].iov_len + parts[1].iov_len) {
        struct msghdr message = {.msg_iov = parts, .msg_iovlen = COUNT(parts)};
        ssize_t sent = sendmsg(init->channel, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
        if (sent < 0 && errno != EAGAIN && errno != EINTR) return;
        if (sent < 0) await_host(POLLOUT);
        for (struct iovec *part = parts; sent > 0; part++) {
            size_t done = (size_t)sent < part->iov_len ? (size_t)sent : part->iov_len;
            *part = (struct iovec){(char *)part->iov_base + done, part->iov_len - done};
            sent -= done;
        }
    }
}

static bool receive(void *data, size_t length) {
    for (size_t done = 0; done < length;) {
        union {
            char bytes[CMSG_SPACE(sizeof passed)];
            struct cmsghdr header;
        } control = {0};
        struct iovec part = {(char *)data + done, length - done};
        struct msghdr message = {.msg_iov = &part, .msg_iovlen = 1, .msg_control = control.bytes};
        message.msg_controllen = sizeof control.bytes;
        ssize_t got = recvmsg(init->channel, &message, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
        if (control.header.cmsg_type == SCM_RIGHTS) memcpy(&passed, CMSG_DATA(&control.header), sizeof passed);
        if (got == 0 || (got < 0 && errno != EAGAIN && errno != EINTR)) return false;
        if (got < 0) await_host(POLLIN);
        else done += got;
    }
    return true;
}

static void take_input(const char *data, size_t length) {
    if (pending_input < 0) pending_input = memfd_create("stdin", MFD_CLOEXEC);
    if (!write_all(pending_input, data, length)) input_lost = true;
}

static bool take_start(uint32_t id, char *frame, size_t length) {
    static const char lost[] = "could not store the command's input";
    struct start start = {0};
    bool valid = parse_start(id, frame, length, &start);
    if (valid && input_lost) send_frame(FRAME_FAULT, id, lost, sizeof lost - 1);
    else if (valid) start_command(&start, frame, length, pending_input);
    if (pending_input >= 0) close(pending_input);
    pending_input = -1;
    input_lost = false;
    free(start.argv);
    return valid;
}

/* For a sandbox that has borrowed its network, before its first command. Clones join the new one. */
static void take_own_network(void) {
    int network = make_own_network();
    if (init->namespaces.count && dup3(network, init->namespaces.fds[NETWORK_NAMESPACE], O_CLOEXEC) < 0)
        die("keep the network namespace");
    close(network);
}

static bool obey(const struct frame_header *header, char *frame) {
    struct command *command = find_command(header->id);
    uint64_t now = monotonic_ns();
    if (header->kind != FRAME_SAMPLE && header->kind != FRAME_START && header->kind != FRAME_PIN) note_needed();
    switch (header->kind) {
    case FRAME_INPUT: take_input(frame, header->length); return true;
    case FRAME_START: return !command && take_start(header->id, frame, header->length);
    case FRAME_GO:
        if (command && header->length == sizeof now) write_all(command->fds[REPORTS], frame, header->length);
        return true;
    case FRAME_KILL:
        if (command && !command->reported) kill_command(command);
        return true;
    case FRAME_FEED: return !command || feed_live_input(command, frame, header->length);
    case FRAME_SAMPLE:
        if (command && !command->reported) send_usage(command, FRAME_USAGE, header->length);
        return true;
    case FRAME_SIGNAL:
        if (command && header->length == 1) signal_command(command, *frame);
        return true;
    case FRAME_RESIZE: resize_terminal(command, frame, header->length); return true;
    case FRAME_PAUSE:
        if (command && !command->reported) pause_output(command, header->length);
        return true;
    case FRAME_EVICT: kill_for_memory(header->id); return true;
    case FRAME_PING: send_frame(FRAME_PONG, header->id, &now, sizeof now); return true;
    case FRAME_PIN: pin_everything(frame, header->length); return true;
    case FRAME_OWN_NETWORK: take_own_network(); return true;
    case FRAME_GATEWAY: open_gateway(passed); return true;
    case FRAME_INCOMING: inject_packet(frame, header->length); return true;
    case FRAME_CONNECT: take_connection(frame, header->length); return true;
    case FRAME_FREEZE: set_frozen(header->length); return true;
    case FRAME_KILL_ALL: kill_everything(); return true;
    case FRAME_DETACH:
        if (!init->reattach) return false;
        send_frame(FRAME_PONG, header->id, &now, sizeof now);
        init->reattach();
        return true;
    default: return false;
    }
}

static bool read_frame(void) {
    struct frame_header header;
    if (!receive(&header, sizeof header) || header.length > MAX_FRAME_TO_GUEST) return false;
    char *frame = allocate(header.length);
    bool understood = receive(frame, header.length) && obey(&header, frame);
    free(frame);
    return understood;
}

#define OWN_WAITS 5

static bool serve_once(void) {
    size_t count = OWN_WAITS;
    for (struct command *command = commands; command; command = command->next) count += COMMAND_FDS + 2;
    struct pollfd *waits = allocate(count * sizeof *waits), *wait = waits + OWN_WAITS;
    waits[0] = (struct pollfd){init->channel, POLLIN, 0};
    waits[1] = (struct pollfd){child_signals, POLLIN, 0};
    waits[2] = (struct pollfd){shell_events, POLLIN, 0};
    waits[3] = (struct pollfd){size_events, POLLIN, 0};
    waits[4] = (struct pollfd){gateway_events, POLLIN, 0};
    int timeout_ms = -1;
    for (struct command *command = commands; command; command = command->next) {
        for (int which = 0; which < COMMAND_FDS; which++)
            *wait++ = (struct pollfd){command->paused_ns && which != REPORTS ? -1 : command->fds[which], POLLIN, 0};
        *wait++ = (struct pollfd){command->input.length ? command->input.fd : -1, POLLOUT, 0};
        *wait++ = (struct pollfd){command->clone_handle, POLLIN, 0};
        if (command->exited && !command->reported) timeout_ms = LATE_SAMPLE_MS;
    }
    if (poll(waits, count, timeout_ms) < 0 && errno != EINTR) die("poll");
    begin_turn();
    if (waits[2].revents || waits[4].revents) note_needed();
    if (waits[3].revents) serve_size();

    wait = waits + OWN_WAITS;
    for (struct command *command = commands; command; command = command->next) {
        for (int which = 0; which < COMMAND_FDS; which++)
            if (wait++->revents) read_from(command, which);
        if (wait++->revents) write_live_input(command);
        if (wait++->revents) note_clone_gone(command);
    }
    if (waits[2].revents) read_shell_reports();
    if (waits[1].revents) take_child_signal();
    if (waits[4].revents) serve_gateway();
    bool connected = !waits[0].revents || read_frame();
    free(waits);
    settle_commands();
    settle_shells();
    end_turn();
    return connected;
}

void serve(const struct init_config *config) {
    init = config;
    signal(SIGPIPE, SIG_IGN);
    child_signals = watch_children();
    while (serve_once()) continue;
    close(child_signals);
}
