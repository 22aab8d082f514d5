/* Reading the kernel's accounts of processes. */
#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "init.h"

static pid_t next_pid(DIR *folder) {
    for (struct dirent *entry; folder && (entry = readdir(folder));)
        if (atoi(entry->d_name) > 0) return atoi(entry->d_name);
    return 0;
}

void for_each_thread(thread_visitor *visit, void *context) {
    DIR *processes = opendir("/proc");
    for (pid_t pid; (pid = next_pid(processes));) {
        char path[32];
        snprintf(path, sizeof path, "/proc/%d/task", pid);
        DIR *threads = opendir(path);
        for (pid_t thread; (thread = next_pid(threads));) visit(pid, thread, context);
        if (threads) closedir(threads);
    }
    if (processes) closedir(processes);
}

const char *read_stat(pid_t pid, char *text, size_t capacity) {
    char path[32];
    snprintf(path, sizeof path, "/proc/%d/stat", pid);
    /* The name comes before, in brackets, and may hold any character. */
    const char *name_end = read_text(path, text, capacity) ? strrchr(text, ')') : NULL;
    return name_end && name_end[1] ? name_end + 2 : NULL;
}

char thread_state(pid_t thread) {
    char text[512];
    const char *fields = read_stat(thread, text, sizeof text);
    return fields ? *fields : 0;
}

struct schedstat parse_schedstat(const char *text) {
    char *rest;
    uint64_t ran_ns = strtoull(text, &rest, 10);
    return (struct schedstat){ran_ns, strtoull(rest, NULL, 10)};
}

static struct schedstat read_schedstat(pid_t thread) {
    char path[32], text[96];
    snprintf(path, sizeof path, "/proc/%d/schedstat", thread);
    return parse_schedstat(read_text(path, text, sizeof text) ? text : "");
}

uint64_t thread_cpu_ns(pid_t thread) { return read_schedstat(thread).ran_ns; }

uint64_t runqueue_ns(pid_t pid) { return read_schedstat(pid ? pid : getpid()).waited_ns; }

uint64_t rusage_ns(const struct rusage *usage) {
    return (usage->ru_utime.tv_sec + usage->ru_stime.tv_sec) * 1000000000ull +
           (usage->ru_utime.tv_usec + usage->ru_stime.tv_usec) * 1000ull;
}

uint64_t read_counter(int folder, const char *path, const char *label) {
    static char text[16 << 10];
    if (!read_text_at(folder, path, text, sizeof text)) return 0;
    for (const char *found = text; (found = strstr(found, label)); found++)
        if (found == text || found[-1] == '\n') return strtoull(found + strlen(label), NULL, 10);
    return 0;
}
