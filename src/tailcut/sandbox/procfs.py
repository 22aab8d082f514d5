"""Reads from an open procfs. A process that has gone, or is closed to us, reads as empty."""

import os
from collections.abc import Iterable
from typing import NamedTuple

_UNREADABLE = (FileNotFoundError, ProcessLookupError, PermissionError)


class Thread(NamedTuple):
    """Whether a thread has work, and the nanoseconds that it has run and waited. A wait counts once it has ended."""

    runnable: bool
    ran_ns: int
    waited_ns: int


def read(proc_fd: int, path: str, most_bytes: int = 4096) -> bytes:
    try:
        fd = os.open(path, os.O_RDONLY, dir_fd=proc_fd)
        try:
            return os.read(fd, most_bytes)
        finally:
            os.close(fd)
    except _UNREADABLE:
        return b""


def numbered(proc_fd: int, folder: str) -> list[str]:
    try:
        fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY, dir_fd=proc_fd)
        try:
            return [name for name in os.listdir(fd) if name.isdecimal()]
        finally:
            os.close(fd)
    except _UNREADABLE:
        return []


def stat_fields(proc_fd: int, folder: str) -> list[bytes]:
    """Those of proc_pid_stat(5) from the state on, so that its field N is at N - 3."""
    return read(proc_fd, f"{folder}/stat").rpartition(b")")[2].split()


def read_threads(proc_fd: int, folders: Iterable[str]) -> dict[str, Thread]:
    threads = {}
    for folder in folders:
        times = read(proc_fd, f"{folder}/schedstat").split() or [b"0", b"0"]
        if fields := stat_fields(proc_fd, folder):
            threads[folder] = Thread(fields[0] == b"R", int(times[0]), int(times[1]))
    return threads
