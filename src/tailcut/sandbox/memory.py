"""How much memory a sandbox holds, read from /proc: for measurements, and as its limit where no cgroup is one."""

import functools
import os
import re
from typing import NamedTuple

from tailcut.linux import syscalls
from tailcut.sandbox.backends.base import Guest
from tailcut.sandbox.procfs import numbered, read

# A status lists up to 65,536 groups before its sizes.
_STATUS_BYTES = 1 << 20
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


class PolledLimit:
    """A sandbox's limit where no cgroup holds it.

    Memory files count, mapped or not. Pages of programs and libraries don't: a cgroup would drop those first.
    """

    def __init__(self, guest: Guest, limit_kib: int) -> None:
        self._guest, self._limit_kib = guest, limit_kib
        self._most_mapped_kib = 0

    def process_to_kill(self) -> int | None:
        """The process that holds the most, if the sandbox is over its limit."""
        guest = self._guest
        files = {pid: _memory_files_kib(guest, pid) for pid in guest.processes()}
        files_kib = sum({inode: kib for held in files.values() for inode, kib in held.items()}.values())
        sizes = {pid: _resident_and_mapped_kib(guest, pid) for pid in files}
        self._most_mapped_kib = max([self._most_mapped_kib, *(mapped for _, mapped in sizes.values())])
        # Resident size is quick to read, but counts shared pages once for each process.
        if sum(resident for resident, _ in sizes.values()) + files_kib <= self._limit_kib:
            return None
        maps = [_map_of(guest, pid) for pid in files]
        own_kib, shared_kib = (sum(one.get(name, 0) for one in maps) for name in (b"Pss_Anon:", b"Pss_Shmem:"))
        if own_kib + max(files_kib, shared_kib) <= self._limit_kib:
            return None
        held = {int(pid): sizes[pid][0] + sum(files[pid].values()) for pid in files if pid != "1"}
        return max(held, key=held.__getitem__, default=None)

    def was_passed(self, peak_rss_kib: int) -> bool:
        """By a process with that peak, between two polls. The peak takes in mapped files, as far as polls saw them."""
        return peak_rss_kib - self._most_mapped_kib > self._limit_kib


def _resident_and_mapped_kib(guest: Guest, pid: str) -> tuple[int, int]:
    status = _sizes_kib(guest, f"{pid}/status")
    return status.get(b"VmRSS:", 0), status.get(b"RssFile:", 0)


def _map_of(guest: Guest, pid: str) -> dict[bytes, int]:
    if sizes := _sizes_kib(guest, f"{pid}/smaps_rollup"):
        return sizes
    # An ordinary user may not read the map of a process that isn't dumpable, so what it shares counts in full.
    status = _sizes_kib(guest, f"{pid}/status")
    return {name: status.get(whole, 0) for name, whole in _IN_STATUS.items()}


def _sizes_kib(guest: Guest, path: str) -> dict[bytes, int]:
    return {name: int(kib) for name, kib in _SIZE.findall(read(guest.proc_fd, path, _STATUS_BYTES))}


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
