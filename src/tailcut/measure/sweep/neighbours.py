"""How much CPU time other programs use on a sweep's CPUs while it measures.

/proc/stat says how busy those CPUs were, but not with what. Each process's own counters say who ran, but not where.
Only time that both show as other programs' is counted, so that the sweep's own work is never taken for theirs. That
includes the kernel's threads, which tear down its namespaces and write its files.
"""

import os
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal, NamedTuple

from tailcut.measure.records import OthersUse

Owner = Literal["sweep", "kernel", "other"]

_PF_KTHREAD = 0x0020_0000  # include/linux/sched.h
_CPUCLOCK_SCHED = 2  # include/linux/posix-timers_types.h


class _Ticks(NamedTuple):
    """CPU time in clock ticks: that in user mode, and all of it."""

    user: int = 0
    total: int = 0


class _Process(NamedTuple):
    """One line of /proc/PID/stat. `ticks` includes the children that it has waited for."""

    pid: int
    parent: int
    started: int
    is_kernel_thread: bool
    ticks: _Ticks


@dataclass(frozen=True, slots=True)
class CpuReading:
    """The counters of some CPUs, and of every process by its owner, at one moment.

    A process is known by its id and its start time, since ids are used again.
    """

    taken_us: int
    busy: _Ticks
    processes: dict[Owner, dict[tuple[int, int], _Ticks]]


def read_cpu_use(cpus: Collection[int], proc: Path = Path("/proc"), sweep_pid: int | None = None) -> CpuReading:
    """The sweep is this process and its descendants, among which are all its sandboxes and VMMs."""
    processes = list(_read_processes(proc))
    children = defaultdict(list)
    for process in processes:
        children[process.parent].append(process.pid)
    family = [sweep_pid or os.getpid()]
    for pid in family:
        family += children.pop(pid, [])
    ours = set(family)
    owned: dict[Owner, dict[tuple[int, int], _Ticks]] = {"sweep": {}, "kernel": {}, "other": {}}
    for process in processes:
        owner: Owner = "sweep" if process.pid in ours else "kernel" if process.is_kernel_thread else "other"
        owned[owner][process.pid, process.started] = process.ticks
    return CpuReading(time.monotonic_ns() // 1000, _read_busy(cpus, proc), owned)


def others_cpu_us(before: CpuReading, after: CpuReading, reported_us: int = 0) -> int:
    """The microseconds of CPU time that other programs used between two readings.

    `reported_us` is the CPU time of the sweep's samples, by their own account. It stands in for the counters of
    processes that ended with no parent waiting for them, which the kernel discards.
    """
    tick_us = 1_000_000 // os.sysconf("SC_CLK_TCK")

    def used(owner: Owner) -> _Ticks:
        earlier = before.processes[owner]
        pairs = [(now, earlier.get(key, _Ticks())) for key, now in after.processes[owner].items()]
        return _Ticks(
            sum(now.user - then.user for now, then in pairs), sum(now.total - then.total for now, then in pairs)
        )

    sweep, reported = used("sweep"), reported_us // tick_us
    if after.processes["kernel"]:
        unexplained = after.busy.total - before.busy.total - max(sweep.total, reported) - used("kernel").total
        return max(0, min(unexplained, used("other").total)) * tick_us
    # In a container or under hidepid, neither other programs nor kernel threads are listed. The latter never run in
    # user mode, so the time spent there still tells them apart.
    return max(0, after.busy.user - before.busy.user - max(sweep.user, reported)) * tick_us


class NeighbourMeter:
    """Others' use of some CPUs, summed over the spans from `start`, or a round's beginning, to `stop`."""

    def __init__(self, cpus: Collection[int]) -> None:
        self.use = OthersUse()
        self._cpus = cpus
        self._before: CpuReading | None = None
        self._reported_us = 0
        self._clocks_ns: dict[int, int] = {}

    def start(self) -> CpuReading:
        """Does nothing if it is running: a reading visits every process, which is too slow for each short round."""
        if not self._before:
            self._before, self._reported_us = read_cpu_use(self._cpus), 0
        return self._before

    def begin_round(self) -> None:
        self._clocks_ns = _read_cpu_clocks(pid for pid, _ in self.start().processes["other"])

    def end_round(self, own_cpu_ns: int) -> None:
        """Takes the CPU time that the round's samples reported."""
        self._reported_us += max(0, own_cpu_ns) // 1000
        used_ns = sum(max(0, now - self._clocks_ns[pid]) for pid, now in _read_cpu_clocks(self._clocks_ns).items())
        self.use = replace(self.use, by_round_us=(*self.use.by_round_us, used_ns // 1000))

    def stop(self) -> None:
        """Must come before a sandbox is destroyed, since its counters go with it."""
        if before := self._before:
            after, self._before = read_cpu_use(self._cpus), None
            self.use = replace(
                self.use,
                cpu_us=self.use.cpu_us + others_cpu_us(before, after, self._reported_us),
                elapsed_us=self.use.elapsed_us + after.taken_us - before.taken_us,
            )


def _read_cpu_clocks(pids: Iterable[int]) -> dict[int, int]:
    """Each process's CPU time in nanoseconds, by the clock that clock_getcpuclockid(3) would name."""
    clocks = {}
    for pid in pids:
        with suppress(OSError):  # It has ended.
            clocks[pid] = time.clock_gettime_ns(~pid << 3 | _CPUCLOCK_SCHED)
    return clocks


def _read_busy(cpus: Collection[int], proc: Path) -> _Ticks:
    """Interrupts and steal are left out: they are no program's."""
    names = {f"cpu{cpu}" for cpu in cpus}
    rows = [row for line in (proc / "stat").read_text().splitlines() if (row := line.split()) and row[0] in names]
    user, nice, system = (sum(int(row[column]) for row in rows) for column in (1, 2, 3))
    return _Ticks(user + nice, user + nice + system)


def _read_processes(proc: Path) -> Iterator[_Process]:
    for name in filter(str.isdecimal, os.listdir(proc)):
        # It may have ended since it was listed.
        with suppress(OSError, IndexError), open(f"{proc}/{name}/stat", "rb", buffering=0) as file:
            # The name may hold any bytes. After it come the fields that proc_pid_stat(5) numbers from 3.
            fields = [b""] * 3 + file.read(4096).rpartition(b")")[2].split()
            user, system, children_user, children_system = (int(fields[number]) for number in (14, 15, 16, 17))
            ticks = _Ticks(user + children_user, user + system + children_user + children_system)
            yield _Process(int(name), int(fields[4]), int(fields[22]), bool(int(fields[9]) & _PF_KTHREAD), ticks)
