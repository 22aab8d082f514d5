"""One sandbox's cgroup, on v1, v2 or a mix. Every setting is read back."""

import contextlib
import errno
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from tailcut.api.errors import UnsupportedHostError
from tailcut.api.limits import MIB
from tailcut.linux import cgroup_files as files
from tailcut.linux import cgroup_v2
from tailcut.linux.cpulist import format_cpu_list, parse_cpu_list
from tailcut.linux.pin import Pin
from tailcut.linux.pressure import CpuCounters

# An empty cgroup still has some cache, and charges that the kernel has taken ahead of need.
_IDLE_BYTES = 4 * MIB


class Controller(NamedTuple):
    """Where a controller's files are, and which version of cgroups they speak."""

    version: int
    folder: str


class OomCounts(NamedTuple):
    """Memory kills so far. `at_own_limit` rises at this cgroup's limit; `kills` also when the host runs out."""

    kills: int
    at_own_limit: int


class _OomNotices:
    """Counts the times that a cgroup v1, or one above it, ran out of memory (cgroup-v1/memory.rst, "OOM Control")."""

    def __init__(self, folder: str) -> None:
        self._count = 0
        with open(f"{folder}/memory.oom_control", "rb") as control, contextlib.ExitStack() as unless_watching:
            self._fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            unless_watching.callback(self.close)
            files.write(f"{folder}/cgroup.event_control", f"{self._fd} {control.fileno()}")
            unless_watching.pop_all()

    def count(self) -> int:
        with contextlib.suppress(BlockingIOError):
            self._count += int.from_bytes(os.read(self._fd, 8), sys.byteorder)
        return self._count

    def close(self) -> None:
        os.close(self._fd)


class Cgroup:
    """A sandbox's limits and CPU counters. It has only the controllers that the host could give it.

    `unified` is its folder in cgroup v2, or empty; it has one there even with no controller. A process with one thread
    joins the other folders by writing "0" to each of `v1_join_fds`.
    """

    def __init__(self, controllers: Mapping[str, Controller], unified: str, everywhere: Pin) -> None:
        self.folders = {controller.folder: controller.version for controller in controllers.values()}
        self.unified = unified
        self.v1_join_fds: list[int] = []
        self.counters: CpuCounters | None = None
        self._partition: Pin | None = None
        self._controllers = controllers
        self._everywhere = everywhere
        self._settings: dict[str, str] = {}
        self._memory_events: int | None = None
        self._notices: list[_OomNotices] = []
        self._noticed = OomCounts(0, 0)
        if unified:
            self.folders[unified] = 2
        try:
            for folder, version in self.folders.items():
                os.mkdir(folder)
                # `tasks` moves one thread, which spares the wait for RCU that `cgroup.procs` has.
                if version == 1:
                    self.v1_join_fds.append(os.open(f"{folder}/tasks", os.O_WRONLY))
            if unified:
                os.mkdir(commands := f"{unified}/commands")
                self.counters = CpuCounters(unified, commands)
            if memory := controllers.get("memory"):
                name = "oom_control" if memory.version == 1 else "events"
                self._memory_events = os.open(f"{memory.folder}/memory.{name}", os.O_RDONLY)
            if self.has_cpuset and controllers["cpuset"].version == 1:
                # The parent balances these CPUs already. Left on, each change would rebuild the scheduler's domains.
                files.write(f"{controllers['cpuset'].folder}/cpuset.sched_load_balance", 0)
        except OSError:
            self.remove()
            raise

    @property
    def isolated(self) -> bool:
        return self._partition is not None

    @property
    def has_cpuset(self) -> bool:
        return "cpuset" in self._controllers

    @property
    def has_memory(self) -> bool:
        return "memory" in self._controllers

    @property
    def has_pressure(self) -> bool:
        return self.counters is not None and self.counters.has_pressure

    @property
    def has_pids(self) -> bool:
        return "pids" in self._controllers

    def lend(self, uid: int, gid: int) -> None:
        """Lets an init of that user start here, and make each command's cgroup. The files with limits stay ours."""
        for name in ("cgroup.procs", "commands", "commands/cgroup.procs") if self.unified else ():
            os.chown(f"{self.unified}/{name}", uid, gid)

    def limit(self, memory_mb: int, processes: int | None) -> None:
        if memory := self._controllers.get("memory"):
            size = str(memory_mb * MIB)
            # With swap, a job over its limit would crawl instead of being told.
            names = ("limit_in_bytes", "memsw.limit_in_bytes") if memory.version == 1 else ("max", "swap.max")
            self._set(f"{memory.folder}/memory.{names[0]}", size)
            swap = f"{memory.folder}/memory.{names[1]}"
            if swap in self._settings or os.path.exists(swap):
                self._set(swap, size if memory.version == 1 else "0")
            if memory.version == 1:
                # `oom_counts` reads the peak, which must be this sandbox's own.
                files.write(f"{memory.folder}/memory.max_usage_in_bytes", 0)
        if pids := self._controllers.get("pids"):
            self._set(f"{pids.folder}/pids.max", str(processes or "max"))

    def expect_page_cache(self) -> None:
        """Page cache takes a v1 cgroup to its limit, so its peak no longer tells whose limit a kill was for."""
        memory = self._controllers.get("memory")
        if memory and memory.version == 1:
            try:
                for folder in (memory.folder, os.path.dirname(memory.folder)):
                    self._notices.append(_OomNotices(folder))
            except OSError as error:
                if error.errno != errno.EOPNOTSUPP:  # under PREEMPT_RT
                    raise

    def end_notices(self) -> None:
        """Undoes `expect_page_cache`."""
        self._noticed = OomCounts(0, 0)
        while self._notices:
            self._notices.pop().close()

    def place(self, pin: Pin | None) -> None:
        """Confines it to the pin's CPUs, the VMM's included, and memory nodes."""
        pin = pin or self._everywhere
        cpuset = self._controllers.get("cpuset")
        if pin.isolated and not (cpuset and cpuset.version == 2):
            raise UnsupportedHostError("An isolated partition needs cgroup v2's cpuset controller. Drop +isolated.")
        if cpuset is None:
            return
        if self.isolated:
            if pin != self._partition:
                raise UnsupportedHostError("A sandbox in an isolated partition can't be moved. Drop +isolated.")
        elif pin.isolated:
            self._partition = pin
            cgroup_v2.isolate(Path(cpuset.folder), pin)
        else:
            self._set_ids(cpuset, "cpus", sorted({*pin.cpus, *pin.vmm_cpus}))
        self._set_ids(cpuset, "mems", pin.mems or self._everywhere.mems)

    def oom_counts(self) -> OomCounts:
        memory = self._controllers.get("memory")
        if memory is None or self._memory_events is None:
            return OomCounts(0, 0)
        words = os.pread(self._memory_events, 1024, 0).split()
        kills = int(words[words.index(b"oom_kill") + 1])
        if memory.version == 2:
            return OomCounts(kills, int(words[words.index(b"oom") + 1]))
        if len(self._notices) == 2:
            # A notice comes before its kill. It hears of its ancestors' too, as its parent does.
            if kills != self._noticed.kills:
                self._noticed = OomCounts(kills, self._notices[0].count() - self._notices[1].count())
            return self._noticed
        if not kills:
            return OomCounts(0, 0)
        # v1 counts the charge against whichever of its two limits refused it, and newer kernels not against memsw.
        peak, limit = (int(files.read(f"{memory.folder}/memory.{name}_in_bytes")) for name in ("max_usage", "limit"))
        return OomCounts(kills, kills if peak >= limit - MIB else 0)

    def add(self, pid: int) -> None:
        """Moves a process in. It may wait for RCU, so sandboxes are born inside instead."""
        for folder in self.folders:
            files.write(f"{folder}/cgroup.procs", pid)

    def holds(self, pid: int) -> bool:
        """By the kernel's own account of the process."""
        return self.folders.keys() <= {str(hierarchy.own) for hierarchy in files.hierarchies(pid)}

    def is_empty(self) -> bool:
        """Memory can outlast its processes for a while, and would count against whoever came next."""
        if memory := self._controllers.get("memory"):
            name = "usage_in_bytes" if memory.version == 1 else "current"
            if int(files.read(f"{memory.folder}/memory.{name}")) > _IDLE_BYTES:
                return False
        return not any(files.read(f"{folder}/cgroup.procs") for folder in list(self.folders)[:1])

    def remove(self) -> None:
        while self.v1_join_fds:
            os.close(self.v1_join_fds.pop())
        self.end_notices()
        if self.counters:
            self.counters.close()
        if self._memory_events is not None:
            os.close(self._memory_events)
            self._memory_events = None
        if self.isolated:
            self._partition = None
            cgroup_v2.end_isolation(Path(self._controllers["cpuset"].folder))
        for folder in self.folders:
            files.remove_tree(Path(folder))

    def _set(self, path: str, value: str) -> None:
        if self._settings.get(path) != value:
            files.write(path, value)
            if (granted := files.read(path)) != value:
                raise UnsupportedHostError(f"{path} was set to {value} but reads back {granted}.")
            self._settings[path] = value

    def _set_ids(self, cpuset: Controller, name: str, ids: Sequence[int]) -> None:
        path, wanted = f"{cpuset.folder}/cpuset.{name}", format_cpu_list(ids)
        if self._settings.get(path) == wanted:
            return
        self._settings.pop(path, None)
        try:
            files.write(path, wanted)
            effective = f"{name}.effective" if cpuset.version == 2 else f"effective_{name}"
            granted = files.read(f"{cpuset.folder}/cpuset.{effective}")
        except OSError as error:
            raise UnsupportedHostError(f"The kernel refused {name} {wanted} for a sandbox: {error}.") from None
        # A cpuset that can't be granted silently gets its parent's. Unpinned, it loses only what partitions took.
        unpinned = name == "cpus" and tuple(ids) == self._everywhere.cpus
        if not (
            set(parse_cpu_list(granted)) <= set(ids) if unpinned else parse_cpu_list(granted) == tuple(sorted(ids))
        ):
            raise UnsupportedHostError(
                f"A sandbox asked for {name} {wanted}, and the kernel granted {granted or 'none'}."
            )
        self._settings[path] = wanted
