/* Live standard input: a pipe that is fed as the command reads it. The init never blocks on it, and the host sends no
 * more than INPUT_WINDOW bytes beyond those that it has been told are taken. */
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "command.h"

int open_live_input(struct command *command) {
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) < 0) return -1;
    fcntl(ends[1], F_SETFL, O_NONBLOCK);
    command->input = (struct live_input){.fd = ends[1], .bytes = allocate(INPUT_WINDOW)};
    return ends[0];
}

void close_live_input(struct command *command) {
    close_fd(&command->input.fd);
    free(command->input.bytes);
    command->input = (struct live_input){.fd = -1};
}

void write_live_input(struct command *command) {
    struct live_input *input = &command->input;
    note_needed();
    ssize_t written = input->length ? write(input->fd, input->bytes, input->length) : 0;
    if (written < 0 && (errno == EAGAIN || errno == EINTR)) return;
    if (written < 0) written = input->length; /* the command has closed its input, so the rest is dropped */
    memmove(input->bytes, input->bytes + written, input->length -= written);
    /* In batches, so that a dialogue of short lines costs no frames. */
    if ((input->taken += written) >= INPUT_WINDOW / 2) {
        send_frame(FRAME_TAKEN, command->id, &input->taken, sizeof input->taken);
        input->taken = 0;
    }
    if (input->ended && !input->length) close_live_input(command);
}

uint64_t unanswered_ns(const struct command *command) {
    const struct live_input *input = &command->input;
    if (input->fd < 0 || command->exited || !command->started.at_ns || input->length || unread_bytes(input->fd))
        return 0;
    return since(monotonic_ns(), input->active_ns > command->started.at_ns ? input->active_ns : command->started.at_ns);
}

bool feed_live_input(struct command *command, const char *data, size_t length) {
    struct live_input *input = &command->input;
    if (input->fd < 0) return true;
    if (length > INPUT_WINDOW - input->length) return false;
    /* A caller's own process is charged for its wait, or input would keep putting its time limit off. */
    if (!command->has_handle) command->usage.excused_ns += unanswered_ns(command);
    input->active_ns = monotonic_ns();
    memcpy(input->bytes + input->length, data, length);
    input->length += length;
    input->ended = !length;
    write_live_input(command);
    return true;
}
