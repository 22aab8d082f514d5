"""The kernel's running totals of CPU time: a cgroup's use and its waits, and the time that CPUs have idled."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path

TICK_S = 1 / os.sysconf("SC_CLK_TCK")
HAS_SCHEDSTAT = os.path.exists("/proc/self/schedstat")


def _pressure_s(fd: int) -> tuple[float, float]:
    words = os.pread(fd, 256, 0).split()
    return int(words[4][6:]) / 1e6, int(words[9][6:]) / 1e6


class CpuCounters:
    """A cgroup v2's totals, in seconds. They need no controller, but only a kernel with PSI on `has_pressure`.

    `commands` is the cgroup beneath it that holds a sandbox's commands, and not its init.
    """

    def __init__(self, folder: str, commands: str = "") -> None:
        self.has_pressure = False
        self._fds = [os.open(f"{folder}/cpu.stat", os.O_RDONLY)]
        # With PSI off the file is missing or refuses to be read. Before Linux 5.13 it has no "full" line.
        with contextlib.suppress(FileNotFoundError):
            self._fds.append(os.open(f"{folder}/cpu.pressure", os.O_RDONLY))
            with contextlib.suppress(OSError):
                self.has_pressure = b"full" in os.pread(self._fds[1], 256, 0)
            if self.has_pressure:
                self._fds.append(os.open(f"{folder}/io.pressure", os.O_RDONLY))
            if self.has_pressure and commands:
                self._fds.append(os.open(f"{commands}/cpu.pressure", os.O_RDONLY))

    def used_s(self) -> float:
        return int(os.pread(self._fds[0], 32, 0).split(None, 2)[1]) / 1e6

    def pressure_s(self) -> tuple[float, float]:
        """For how long some of its threads waited for a CPU, and for how long all that had work did."""
        return _pressure_s(self._fds[1])

    def commands_pressure_s(self) -> tuple[float, float]:
        return _pressure_s(self._fds[3])

    def io_wait_s(self) -> float:
        """For how long one of its threads waited for a disk while none ran. Read it just after `pressure_s`."""
        return int(os.pread(self._fds[2], 256, 0).rpartition(b"=")[2]) / 1e6

    def close(self) -> None:
        while self._fds:
            os.close(self._fds.pop())


def idle_s(cpus: Collection[int]) -> float:
    """How long these CPUs have idled since boot, in all. Each CPU's share is rounded down to TICK_S."""
    names = {f"cpu{cpu}" for cpu in cpus}
    lines = (line.split(None, 6) for line in Path("/proc/stat").read_text().splitlines())
    return sum(int(words[4]) + int(words[5]) for words in lines if words and words[0] in names) * TICK_S


def runnable_threads() -> int:
    """On the whole machine right now, the caller included."""
    return int(Path("/proc/loadavg").read_text().split()[3].partition("/")[0])
