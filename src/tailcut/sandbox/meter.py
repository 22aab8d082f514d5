"""Measures what a sandbox does: run, wait for a CPU, or sleep. Exact where its cgroup has cpu.pressure."""

import signal
from typing import Protocol

from tailcut.linux.pressure import HAS_SCHEDSTAT, TICK_S, CpuCounters, runnable_threads
from tailcut.sandbox.backends.base import Guest
from tailcut.sandbox.procfs import Thread, read_threads, stat_fields
from tailcut.scheduling.accounting import Span, pressure_span, sampled_span

# cpu.pressure drops a span in which the cgroup had work for less than a tick, so it is read only after more.
_STIRRED_S = 0.01


class Meter(Protocol):
    """Cuts a sandbox's time into spans. One that `is_exact` is also cheap to read.

    `pending_s` is a wait that may be going on, which a later span will settle. `commands` adds up the spans of the
    commands alone, without the init's waits, where the host can see those.
    """

    is_exact: bool
    pending_s: float
    commands: Span | None

    def reset(self, *, has_run: bool) -> None:
        """The next span begins now."""

    def read(self, wall_s: float, width: int) -> Span:
        """The span since the last one, which lasted `wall_s` on `width` CPUs."""

    def has_stirred(self) -> bool:
        """Cheaply, whether a sleeper is worth a `read`. If not, and the meter isn't exact, it slept throughout."""


def has_work(guest: Guest) -> bool:
    """Whether any of its threads is runnable now."""
    first = read_threads(guest.proc_fd, guest.threads())
    # One pass can miss both of two threads as the one wakes the other, and a child that comes and goes.
    return any(thread.runnable for thread in first.values()) or read_threads(guest.proc_fd, guest.threads()) != first


def is_blocked(guest: Guest) -> bool:
    """Whether any of its threads is in an uninterruptible wait now, as for a lock in the kernel."""
    return any(stat_fields(guest.proc_fd, thread)[:1] == [b"D"] for thread in guest.threads())


class PressureMeter:
    """Reads the cgroup's own totals, which take in every thread that it ever had."""

    is_exact = True
    pending_s = 0.0

    def __init__(self, guest: Guest, counters: CpuCounters) -> None:
        self.commands = Span() if guest.uses_commands_cgroup else None
        self._counters = counters
        self._totals = (0.0,) * 6

    def reset(self, *, has_run: bool) -> None:
        counters = self._counters
        own = counters.commands_pressure_s() if self.commands else (0.0, 0.0)
        self._totals = counters.used_s(), *counters.pressure_s(), counters.io_wait_s(), *own

    def read(self, wall_s: float, width: int) -> Span:
        before = self._totals
        self.reset(has_run=True)
        cpu_s, some_s, full_s, io_s, own_some_s, own_full_s = map(float.__sub__, self._totals, before)
        if self.commands:
            self.commands = self.commands.plus(pressure_span(wall_s, cpu_s, own_some_s, own_full_s, width, io_s))
        return pressure_span(wall_s, cpu_s, some_s, full_s, width, io_s)

    def has_stirred(self) -> bool:
        return self._counters.used_s() - self._totals[0] > _STIRRED_S


class ThreadMeter:
    """Reads each thread's counters from /proc, for a host with no cpu.pressure. CPU time is a cgroup's if it has one.

    The kernel gives each thread's wait, whoever caused it, and forgets it when the thread ends. So the wait is exact
    only while each thread has had a CPU to itself and none has ended. After that it is estimated from the readings.
    """

    is_exact = False
    commands: Span | None = None

    def __init__(self, guest: Guest, counters: CpuCounters | None) -> None:
        self._guest, self._counters = guest, counters
        self.reset(has_run=False)

    def reset(self, *, has_run: bool) -> None:
        self.pending_s = 0.0
        self._threads: dict[str, Thread] = {}
        self._helpers: dict[str, Thread] = {}
        self._parents: dict[str, bytes] = {}
        self._ran_s = self._used_s = 0.0
        self._reaped_faults = 0
        self._loses_children = False
        self._is_steady = True
        if has_run:
            self.read(0.0, 1)
            self._ran_s = self._used_s
        elif self._counters:
            self._used_s = self._counters.used_s()
        self._is_steady, self._loses_children = HAS_SCHEDSTAT, False

    def has_stirred(self) -> bool:
        threads = read_threads(self._guest.proc_fd, self._threads)
        return threads != self._threads or any(thread.runnable for thread in threads.values())

    def read(self, wall_s: float, width: int) -> Span:
        guest, before = self._guest, self._threads | self._helpers
        threads = read_threads(guest.proc_fd, guest.threads())
        processes = {pid: fields for pid in guest.processes() if (fields := stat_fields(guest.proc_fd, pid))}
        # The init runs none of the sandbox's code, but a command waits while the init does.
        helpers = processes.keys() - {thread.partition("/")[0] for thread in threads}
        self._helpers = read_threads(guest.proc_fd, helpers)
        now = threads | self._helpers
        self._is_steady &= len(threads) <= width and self._threads.keys() <= threads.keys()
        self._threads = threads
        ran_ns, waited_ns = (
            sum(max(0, thread[part] - before.get(name, (0, 0, 0))[part]) for name, thread in now.items())
            for part in (1, 2)
        )
        cpu_s = self._cpu_since(ran_ns / 1e9, processes)
        runnable = any(thread.runnable for thread in now.values())
        if now == before and not runnable and HAS_SCHEDSTAT:
            return Span(wall_s, cpu_s, asleep_s=max(0.0, wall_s - cpu_s))
        if self._is_steady:
            return self._steady_span(wall_s, cpu_s, waited_ns / 1e9, width, runnable=runnable)
        # A wait that was pending when the exact count broke off will never be settled.
        slack_s, self.pending_s = self.pending_s, 0.0
        runnable = runnable or has_work(guest)
        if not self._loses_children:
            return sampled_span(wall_s, cpu_s, width, runnable=runnable)._replace(slack_s=slack_s)
        # Time that we can't account for may be its own children's, unless nobody else on the machine has work.
        if runnable_threads() <= 1 + max(1, sum(thread.runnable for thread in now.values())):
            return sampled_span(wall_s, max(cpu_s, wall_s * runnable), width, runnable=runnable)
        return Span(wall_s, cpu_s, slack_s=slack_s + max(0.0, wall_s - cpu_s / width))

    def _steady_span(self, wall_s: float, cpu_s: float, waited_s: float, width: int, *, runnable: bool) -> Span:
        off_cpu_s = max(0.0, wall_s - cpu_s / width) + self.pending_s
        wait_s = min(waited_s, off_cpu_s)
        # Once something has run, a wait from before this span has ended, and is in `waited_s`.
        unsettled_s = min(off_cpu_s - wait_s, wall_s) if cpu_s else off_cpu_s - wait_s
        asleep_s = wall_s + self.pending_s - cpu_s - waited_s - unsettled_s * runnable
        self.pending_s = unsettled_s * runnable
        return Span(wall_s, cpu_s, wait_s, asleep_s=max(0.0, asleep_s))

    def _cpu_since(self, ran_s: float, processes: dict[str, list[bytes]]) -> float:
        """Threads' own times are fine, but end with them. Processes' totals keep those, but come in ticks."""
        reaped_faults = sum(int(fields[8]) for fields in processes.values())
        vanished = any(parent != b"0" for pid, parent in self._parents.items() if pid not in processes)
        ignores_children = any(int(fields[30]) >> signal.SIGCHLD - 1 & 1 for fields in processes.values())
        self._is_steady &= reaped_faults == self._reaped_faults and not ignores_children
        if self._counters:
            used_s = self._counters.used_s()
        else:
            # A child's totals go to the parent that waits for it, and to nobody if the kernel reaps it.
            self._loses_children |= ignores_children or (vanished and reaped_faults == self._reaped_faults)
            self._ran_s += ran_s
            ticks_s = TICK_S * sum(int(field) for fields in processes.values() for field in fields[11:15])
            used_s = max(self._used_s, self._ran_s, ticks_s)
        self._parents = {pid: fields[1] for pid, fields in processes.items()}
        self._reaped_faults = reaped_faults
        cpu_s, self._used_s = used_s - self._used_s, used_s
        return cpu_s
