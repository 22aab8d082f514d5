"""An owner's cgroups: one folder in each hierarchy, beneath the caller's own cgroup, with a child for each sandbox."""

import contextlib
import errno
import itertools
import os
from pathlib import Path

from tailcut.api.errors import HostError, InputError
from tailcut.linux import cgroup_files as files
from tailcut.linux import cgroup_v2
from tailcut.linux.cgroup import Cgroup, Controller
from tailcut.linux.cpulist import parse_cpu_list
from tailcut.linux.idmap import sandbox_ids
from tailcut.linux.owner import NAME_PATTERN, Owner, abandoned, make_locked
from tailcut.linux.pin import Pin
from tailcut.linux.pressure import CpuCounters

CONTROLLERS = ("cpuset", "memory", "pids", "cpu")
_JOURNAL = "cgroups"
_MAX_SPARE = 64

Limits = tuple[int, int | None]


def _parent_in(hierarchy: files.Hierarchy, named: str | None) -> Path:
    if named is None:
        return cgroup_v2.home_of(hierarchy.own)
    path = Path(named)
    return path if path.is_relative_to(hierarchy.mount) else hierarchy.mount / named.lstrip("/")


def reap_cgroups(dead_owner: Path | None = None, parent: str | None = None) -> list[Path]:
    """Removes the cgroups in a dead owner's journal; or, with no owner named, any abandoned beside our own."""
    if dead_owner is None:
        parents = [_parent_in(hierarchy, parent) for hierarchy in files.hierarchies()]
        candidates = [folder for parent_folder in parents for folder in parent_folder.glob(NAME_PATTERN)]
    else:
        journal = dead_owner / _JOURNAL
        listed = map(Path, journal.read_text().splitlines() if journal.exists() else [])
        candidates = [folder for folder in listed if folder.name == dead_owner.name]
    removed = []
    for folder in abandoned(folder for folder in candidates if os.access(folder, os.W_OK)):
        for child in folder.glob("*/cpuset.cpus.partition"):
            cgroup_v2.end_isolation(child.parent)
        files.remove_tree(folder)
        removed.append(folder)
    return removed


def prepare_parent(parent: str | None, undo: contextlib.ExitStack) -> None:
    """Has cgroup v2 hand its controllers down. Call it before starting workers, while still alone in the cgroup."""
    for hierarchy in files.hierarchies():
        if hierarchy.version == 2 and os.access(folder := _parent_in(hierarchy, parent), os.W_OK):
            with contextlib.suppress(OSError):
                cgroup_v2.hand_down(folder, CONTROLLERS, undo)


class CgroupTree:
    """Makes and reuses sandboxes' cgroups. `controllers` has those that this host let us use.

    `unified` is our folder in cgroup v2, or empty. It is worth having with no controller, for its accounts.
    """

    def __init__(self, owner: Owner, parent: str | None) -> None:
        self.controllers: dict[str, Controller] = {}
        self.unified = ""
        self.has_pressure = False
        self._owner = owner
        self._ids = sandbox_ids()
        self._undo = contextlib.ExitStack()
        self._numbers = itertools.count()
        self._limits: dict[Cgroup, Limits] = {}
        self._spare: list[Cgroup] = []
        self._everywhere = Pin(tuple(sorted(os.sched_getaffinity(0))), mems=_allowed_nodes())
        hierarchies = sorted(files.hierarchies(), key=lambda hierarchy: hierarchy.version)
        if parent and not any(_parent_in(hierarchy, parent).is_dir() for hierarchy in hierarchies):
            raise InputError(f"The cgroup {parent} doesn't exist. Create it, or leave --cgroup-parent out.")
        try:
            for hierarchy in hierarchies:
                self._open(hierarchy, parent)
        except BaseException:
            self.close()
            raise

    def acquire(self, memory_mb: int, processes: int | None, pin: Pin | None, *, anywhere: bool = False) -> Cgroup:
        """An empty cgroup with these limits and this placement; or, if `anywhere` will do, the one that it last had."""
        limits = (memory_mb, processes)
        # The kernel refuses a partition while a sibling, even an empty one, is confined to its CPUs.
        while pin and pin.isolated and self._spare:
            self.release(self._spare.pop(), reusable=False)
        cgroup = next((spare for spare in reversed(self._spare) if self._limits[spare] == limits), None)
        is_new = cgroup is None
        if cgroup:
            self._spare.remove(cgroup)
        else:
            name = f"sandbox-{next(self._numbers)}"
            children = {
                kind: Controller(version, f"{home}/{name}") for kind, (version, home) in self.controllers.items()
            }
            cgroup = Cgroup(children, self.unified and f"{self.unified}/{name}", self._everywhere)
            self._limits[cgroup] = limits
        try:
            if is_new and self._ids.uid != os.geteuid():
                cgroup.lend(self._ids.uid, self._ids.gid)
            cgroup.limit(memory_mb, processes)
            if is_new or not anywhere:
                cgroup.place(pin)
        except BaseException:
            self.release(cgroup, reusable=False)
            raise
        return cgroup

    def release(self, cgroup: Cgroup, *, reusable: bool) -> None:
        """An empty cgroup is kept for the next sandbox: the kernel takes long to make one, and longer to free one."""
        if reusable and not cgroup.isolated and cgroup.is_empty():
            cgroup.end_notices()
            self._spare.append(cgroup)
            if len(self._spare) <= _MAX_SPARE:
                return
            cgroup = self._spare.pop(0)
        del self._limits[cgroup]
        cgroup.remove()

    def close(self) -> None:
        with self._undo:
            while self._limits:
                self._limits.popitem()[0].remove()

    def _open(self, hierarchy: files.Hierarchy, parent: str | None) -> None:
        """What isn't ours to use is left out of `controllers`, and the caller says what that costs."""
        try:
            if hierarchy.version == 1:
                self._open_v1(hierarchy, _parent_in(hierarchy, parent))
            else:
                offered = set(CONTROLLERS).intersection(files.read(hierarchy.mount / "cgroup.controllers").split())
                self._open_v2(_parent_in(hierarchy, parent), may_ask_systemd=parent is None and bool(offered))
        except OSError as error:
            # A passing shortage must not cost a host its limits for as long as it runs.
            if error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM):
                raise HostError(f"Cgroups could not be set up: {error}. Free some, and start again.") from error

    def _make_home(self, parent: Path) -> Path:
        home = parent / self._owner.id
        try:
            with (self._owner.folder / _JOURNAL).open("a") as journal:
                journal.write(f"{home}\n")
        except OSError as error:
            fix = "Free what is short, or name another state folder."
            raise HostError(f"Can't write in {self._owner.folder}: {error.strerror}. {fix}") from error
        self._undo.callback(make_locked(home).release)
        self._undo.callback(files.remove_tree, home)
        return home

    def _open_v1(self, hierarchy: files.Hierarchy, parent: Path) -> None:
        if not (names := hierarchy.controllers.intersection(CONTROLLERS)):
            return
        home = self._make_home(parent)
        if "cpuset" in names:
            for name in ("cpus", "mems"):
                files.write(home / f"cpuset.{name}", files.read(parent / f"cpuset.effective_{name}"))
        # Inherited, and with the killer off a job over its limit would hang.
        if "memory" in names and files.read_counters(home / "memory.oom_control")["oom_kill_disable"]:
            files.write(home / "memory.oom_control", 0)
        self.controllers |= dict.fromkeys(names, Controller(1, str(home)))

    def _open_v2(self, parent: Path, *, may_ask_systemd: bool) -> None:
        names = cgroup_v2.hand_down(parent, CONTROLLERS, self._undo) if os.access(parent, os.W_OK) else set()
        if not names and may_ask_systemd and (scope := cgroup_v2.delegated_scope(self._owner.id, self._undo)):
            parent, names = scope, cgroup_v2.hand_down(scope, CONTROLLERS, self._undo)
            # An ordinary user may move a process only within the tree that systemd delegated to them.
            self._owner.spawn_prefix = cgroup_v2.scope_command() if os.geteuid() else []
        if not (names or os.access(parent / "cgroup.procs", os.W_OK)):
            return
        home = self._make_home(parent)
        # Below a threaded cgroup, a new one can hold no process.
        if files.read(home / "cgroup.type") != "domain":
            return
        # Launchers and zygotes start processes beneath it. No command has a path or a descriptor to it.
        if self._ids.uid != os.geteuid():
            os.chown(home / "cgroup.procs", self._ids.uid, self._ids.gid)
        with contextlib.closing(CpuCounters(str(home))) as counters:
            self.unified, self.has_pressure = str(home), counters.has_pressure
        self.controllers |= dict.fromkeys(cgroup_v2.hand_down(home, names, self._undo), Controller(2, str(home)))


def _allowed_nodes() -> tuple[int, ...]:
    lines = Path("/proc/self/status").read_text().splitlines()
    return parse_cpu_list(next((line.split()[1] for line in lines if line.startswith("Mems_allowed_list")), "0"))
