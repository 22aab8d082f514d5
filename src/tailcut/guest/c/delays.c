/* The init's own waits for a CPU. The host takes a wait off a command's time only if the command was held up by it.
 *
 * A turn is needed if it does anything that a command may have been blocked on. One that takes a line of output,
 * answers the host, reaps an orphan or refreshes /proc/meminfo holds nobody up. A needed turn's waits count, and so do
 * those of the turn before it, unless the init slept in between.
 */
#include <fcntl.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "command.h"

/* More than a poll that finds something at once can take, without waiting for a CPU. */
#define SLEPT_NS 500000
/* cpu.pressure drops a span of less than a tick, so it isn't read for shorter waits. */
#define WORTH_CHECKING_NS 10000000

/* Each is the init's total wait at that point. Waits since `uncounted` count if the present turn is needed. */
static struct {
    uint64_t uncounted, turn_began, turn_ended;
} waited;
static uint64_t counted_ns, turn_ended_at_ns;
static bool is_needed;

/* It is read in every turn, so it stays open. */
static uint64_t waited_ns(void) {
    static int schedstat = -1;
    char text[96] = "";
    if (schedstat < 0) schedstat = open("/proc/1/schedstat", O_RDONLY | O_CLOEXEC);
    return pread(schedstat, text, sizeof text - 1, 0) > 0 ? parse_schedstat(text).waited_ns : 0;
}

/* For how long, at most, the commands have had nothing to run since the last call. Only on one CPU is that known. */
static uint64_t commands_slept_ns(void) {
    static uint64_t before_ns;
    char text[256];
    cpu_set_t cpus;
    bool has_one_cpu = sched_getaffinity(0, sizeof cpus, &cpus) == 0 && CPU_COUNT(&cpus) == 1;
    bool is_read = has_one_cpu && read_text_at(init->cgroup, "cpu.pressure", text, sizeof text);
    const char *total = is_read && strstr(text, "full") ? strrchr(text, '=') : NULL;
    uint64_t awake_ns = total ? strtoull(total + 1, NULL, 10) * 1000 + cgroup_cpu_ns(init->cgroup) : 0;
    uint64_t asleep_ns = total ? since(monotonic_ns(), awake_ns) : 0;
    uint64_t slept_ns = total && before_ns ? since(asleep_ns, before_ns) : UINT64_MAX;
    before_ns = asleep_ns;
    return slept_ns;
}

void begin_turn(void) {
    waited.turn_began = waited_ns();
    uint64_t polled_ns = since(monotonic_ns(), turn_ended_at_ns);
    if (since(polled_ns, since(waited.turn_began, waited.turn_ended)) > SLEPT_NS) waited.uncounted = waited.turn_ended;
}

void note_needed(void) { is_needed = true; }

void end_turn(void) {
    waited.turn_ended = waited_ns();
    turn_ended_at_ns = monotonic_ns();
    uint64_t wait_ns = is_needed ? since(waited.turn_ended, waited.uncounted) : 0;
    /* While a command ran or waited too, it lost nothing more by the init's wait. */
    uint64_t most_ns = wait_ns > WORTH_CHECKING_NS ? commands_slept_ns() : wait_ns;
    counted_ns += wait_ns < most_ns ? wait_ns : most_ns;
    waited.uncounted = is_needed ? waited.turn_ended : waited.turn_began;
    is_needed = false;
}

void begin_delay(struct command *command) {
    /* A clone's time begins only once it runs. */
    if (!command->is_clone) note_needed();
    /* What the init waited before now held up no command, if there is no other. */
    if (!command->next) waited.uncounted = waited.turn_began;
    command->delay_before_ns = counted_ns;
}

uint64_t delay_ns(const struct command *command) {
    return counted_ns - command->delay_before_ns + since(waited_ns(), is_needed ? waited.uncounted : waited.turn_began);
}

void note_finish(struct command *command, uint64_t at_ns) {
    struct usage *usage = &command->usage;
    if (usage->finish_ns && usage->finish_ns <= at_ns) return;
    /* The init has been runnable since the command ended, and what it waited after that is left out. */
    if (usage->finish_ns) {
        usage->init_wait_ns = since(usage->init_wait_ns, usage->finish_ns - at_ns);
    } else {
        uint64_t last_ns = since(since(waited_ns(), waited.uncounted), since(monotonic_ns(), at_ns));
        usage->init_wait_ns = counted_ns - command->delay_before_ns + last_ns;
    }
    usage->finish_ns = at_ns;
}
