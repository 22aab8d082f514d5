"""How much memory a sandbox holds, read from /proc: for measurements, and as its limit where no cgroup is one."""

import functools
import os
import re
from typing import NamedTuple

from tailcut.linux import syscalls
from tailcut.sandbox.backends.base import Guest
from tailcut.sandbox.procfs import numbered, read

_PAGE_KIB = os.sysconf("SC_PAGE_SIZE") // 1024
_SIZE = re.compile(rb"^(\w+:)\s+(\d+) kB$", re.MULTILINE)
_IN_STATUS = {b"Rss:": b"VmRSS:", b"Pss:": b"VmRSS:", b"Pss_Anon:": b"RssAnon:", b"Pss_Shmem:": b"RssShmem:"}


class MemoryUse(NamedTuple):
    """A sandbox's memory in KiB: resident, proportional, and what it alone has written."""

    rss_kib: int
    pss_kib: int
    private_dirty_kib: int


def memory_use(guest: Guest) -> MemoryUse:
    maps = [_map_of(guest, pid) for pid in guest.processes()]
    return MemoryUse(*(sum(one.get(name, 0) for one in maps) for name in (b"Rss:", b"Pss:", b"Private_Dirty:")))


def process_to_kill(guest: Guest, limit_kib: int) -> int | None:
    """The process that holds the most, if the sandbox is over its limit.

    Memory files count, mapped or not. Pages of programs and libraries don't: a cgroup would drop those first.
    """
    files = {pid: _memory_files_kib(guest, pid) for pid in guest.processes()}
    files_kib = sum({inode: kib for held in files.values() for inode, kib in held.items()}.values())
    resident = {pid: _resident_kib(guest, pid) for pid in files}
    # Resident size is quick to read, but counts shared pages once for each process.
    if sum(resident.values()) + files_kib <= limit_kib:
        return None
    maps = [_map_of(guest, pid) for pid in files]
    own_kib, mapped_kib = (sum(one.get(name, 0) for one in maps) for name in (b"Pss_Anon:", b"Pss_Shmem:"))
    if own_kib + max(files_kib, mapped_kib) <= limit_kib:
        return None
    held = {int(pid): resident[pid] + sum(files[pid].values()) for pid in files if pid != "1"}
    return max(held, key=held.__getitem__, default=None)


def _resident_kib(guest: Guest, pid: str) -> int:
    return int((read(guest.proc_fd, f"{pid}/statm") or b"0 0").split()[1]) * _PAGE_KIB


def _map_of(guest: Guest, pid: str) -> dict[bytes, int]:
    if sizes := _sizes_kib(guest, f"{pid}/smaps_rollup"):
        return sizes
    # An ordinary user may not read the map of a process that isn't dumpable, so what it shares counts in full.
    status = _sizes_kib(guest, f"{pid}/status")
    return {name: status.get(whole, 0) for name, whole in _IN_STATUS.items()}


def _sizes_kib(guest: Guest, path: str) -> dict[bytes, int]:
    return {name: int(kib) for name, kib in _SIZE.findall(read(guest.proc_fd, path))}


@functools.cache
def _memory_file_device() -> int:
    with open(syscalls.memfd_create("probe"), "rb") as file:
        return os.fstat(file.fileno()).st_dev


def _memory_files_kib(guest: Guest, pid: str) -> dict[int, int]:
    """The size of each memfd that it has open, by inode."""
    sizes = {}
    for fd in numbered(guest.proc_fd, f"{pid}/fd"):
        try:
            status = os.stat(f"{pid}/fd/{fd}", dir_fd=guest.proc_fd)
        except (FileNotFoundError, ProcessLookupError, PermissionError):
            continue
        if status.st_dev == _memory_file_device():
            sizes[status.st_ino] = status.st_blocks // 2
    return sizes
