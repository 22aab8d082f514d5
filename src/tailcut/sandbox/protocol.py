"""The frames between the host and the init. guest/c/protocol.h is the other end.

A frame is a header (payload length, command id, kind) and a payload, all little-endian.
"""

import stat
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import PurePosixPath
from typing import Literal, NamedTuple

from tailcut.api.errors import HostError
from tailcut.api.files import FileInfo, FileKind
from tailcut.api.limits import as_os_bytes, from_os_bytes
from tailcut.api.sandboxes import FileEntry

HEADER = struct.Struct("<III")
NANOSECONDS = struct.Struct("<Q")
TERMINAL_SIZE = struct.Struct("<HH")
MAX_FRAME_FROM_GUEST = 64 << 10
MAX_SCRIPT_BYTES = 8 << 20
INPUT_WINDOW = 128 << 10

_INPUT_CHUNK = 256 << 10
_START = struct.Struct("<8I")
_USAGE = struct.Struct("<iHH11Q")
_NOT_ALONE = (1 << 64) - 1
_ENTRY = struct.Struct("<4I")
_ENTRY_KINDS: tuple[Literal["file", "folder", "link"], ...] = ("file", "folder", "link")
_KEEP_MODE = 0xFFFFFFFF
_HAS_TIME = 0x100
_TIME = struct.Struct("<qq")
_DESCRIPTION = struct.Struct("<4IqQ4I")
_FILE_KINDS: dict[int, FileKind] = {stat.S_IFREG: "file", stat.S_IFDIR: "folder", stat.S_IFLNK: "link"}


class Kind(IntEnum):
    """What a frame says. Those below 64 go to the init."""

    INPUT = 1  # more standard input for the next START
    START = 2
    GO = 3  # the time, on the guest's clock, at which a held command begins
    KILL = 4  # kill the command and all that it started; EXIT follows
    PING = 5
    PIN = 6  # a CPU mask for every thread, where no cpuset can do it
    FEED = 7  # live input, INPUT_WINDOW bytes at most beyond those TAKEN; an empty one ends it
    SAMPLE = 8  # asks for USAGE; with any payload, for the longest thread's time too
    EVICT = 9  # in place of a command's id, the pid to kill as the sandbox is over its memory limit
    SIGNAL = 10  # one byte: a signal for the command's process group
    RESIZE = 11  # a terminal's rows and columns; before START, those that it begins with
    PAUSE = 12  # with any payload, leave the command's output unread; with none, read on
    OWN_NETWORK = 13  # leave a borrowed network namespace for a new one
    GATEWAY = 14  # start passing packets on; a descriptor that comes with it takes sockets to the host
    INCOMING = 15  # a packet for the sandbox
    CONNECT = 16  # a flow's ends: give the host the socket that its client is connecting to
    FREEZE = 17  # with any payload, hold every process still; with none, let them go on
    KILL_ALL = 18
    DETACH = 19  # answered as PING is; then a microVM's init waits out a snapshot, and calls again
    STDOUT = 64
    STDERR = 65
    ARMED = 66  # a held command is ready for GO
    EXIT = 67  # the command's Usage
    FAULT = 68  # in place of EXIT: the command couldn't be run, for a reason that isn't its own
    PONG = 69  # the guest's clock
    TAKEN = 70  # how many more bytes of live input have left the init
    USAGE = 71  # the command's Usage so far
    PID = 72  # the pid of a command that has a handle
    OUTGOING = 73  # a packet from the sandbox


class Mode(IntEnum):
    """How a command is started: by exec, as a clone of the zygote, or as a routine of the init itself."""

    EXEC = 0
    WARM = 1
    BUILTIN = 2
    CHANGES = 3  # the one routine that keeps the init's rights


class ProtocolError(HostError):
    """The init said something that it never should."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Start:
    """A process to start. The init first writes `script` to `script_path`, if there is one: mode 755 if `executable`.

    Standard input is a file that holds `stdin`. With `live_input` it is a pipe that begins with `stdin`, and that
    `Process.send` feeds. `late_output` is for a command that has its sandbox to itself: its exit is held back while
    children that it left may still print (guest/c/late.c). It is `privileged` if it has root's capabilities; None
    leaves that to the sandbox. A builtin that `keeps_rights` has root's, though its user owns what it makes.

    A `terminal`, in rows and columns, is all three of its streams. The output of one that `has_handle` is passed on
    and not kept. A call `in_shell` has its parts in `script`: see shell.py.
    """

    argv: Sequence[str]
    cwd: str
    mode: Mode = Mode.EXEC
    env: Mapping[str, str] = field(default_factory=dict)
    stdin: bytes = b""
    uid: int = 0
    gid: int = 0
    groups: Sequence[int] = ()
    privileged: bool | None = None
    deep_stack: bool = False
    keeps_rights: bool = False
    script_path: str = ""
    script: bytes = b""
    executable: bool = False
    live_input: bool = False
    late_output: bool = False
    terminal: tuple[int, int] | None = None
    has_handle: bool = False
    in_shell: bool = False


class Usage(NamedTuple):
    """The init's account of a command, at its exit or so far. Times are in nanoseconds, on the guest's clock.

    `has_leftovers`: processes still live in the sandbox. `runqueue_ns`: its first thread's wait for a CPU.
    `excused_ns`: its past waits for the host to take output or bring input. `unanswered_ns`: its present wait for live
    input. `longest_thread_ns`: the most CPU time that a sample saw one thread have. `init_wait_ns`: the init's waits
    for a CPU that may have held it up. `early_wait_ns`: a clone's wait for a CPU before `start_ns`. `lone_wait_ns`: its
    exact wait for a CPU, where the host has no cpu.pressure and it was the sandbox's only thread.
    """

    wait_status: int
    oom_kills: int
    has_leftovers: int
    start_ns: int
    finish_ns: int
    cpu_ns: int
    runqueue_ns: int
    peak_rss_kib: int
    excused_ns: int
    unanswered_ns: int
    longest_thread_ns: int
    init_wait_ns: int
    early_wait_ns: int
    lone_wait_ns: int | None

    @property
    def code(self) -> int:
        signal = self.wait_status & 0x7F
        return 128 + signal if signal else self.wait_status >> 8 & 0xFF


def frame(kind: Kind, command_id: int = 0, payload: bytes = b"") -> bytes:
    return HEADER.pack(len(payload), command_id, kind) + payload


def start_frames(command_id: int, start: Start, *, held: bool, max_processes: int) -> Iterator[bytes]:
    for offset in range(0, 0 if start.live_input else len(start.stdin), _INPUT_CHUNK):
        yield frame(Kind.INPUT, command_id, start.stdin[offset : offset + _INPUT_CHUNK])
    if start.terminal:
        yield frame(Kind.RESIZE, command_id, TERMINAL_SIZE.pack(*start.terminal))
    counts = (len(start.argv), len(start.env), len(start.script))
    flags = held | start.live_input << 1 | start.executable << 2 | start.late_output << 3
    flags |= bool(start.terminal) << 4 | start.has_handle << 5 | start.in_shell << 6
    flags |= bool(start.privileged) << 8 | start.deep_stack << 9 | start.keeps_rights << 10
    header = _START.pack(start.mode, flags, start.uid, start.gid, max_processes, *counts)
    variables = (f"{name}={value}" for name, value in start.env.items())
    strings = (start.cwd, start.script_path, *start.argv, *variables, ",".join(map(str, start.groups)), "")
    yield frame(Kind.START, command_id, header + as_os_bytes("\0".join(strings)) + start.script)


def cpu_mask(cpus: Sequence[int]) -> bytes:
    return sum(1 << cpu for cpu in set(cpus)).to_bytes((max(cpus) // 64 + 1) * 8, "little")


def parse_exit(payload: bytes) -> Usage:
    if len(payload) != _USAGE.size:
        raise ProtocolError(f"The init sent an account of {len(payload)} bytes.")
    *fields, lone_wait_ns = _USAGE.unpack(payload)
    return Usage._make((*fields, None if lone_wait_ns == _NOT_ALONE else lone_wait_ns))


def parse_number(payload: bytes) -> int:
    if len(payload) != NANOSECONDS.size:
        raise ProtocolError(f"The init sent a number of {len(payload)} bytes.")
    return int.from_bytes(payload, "little")


class FrameReader:
    """Splits a stream into frames, and never holds more than one unfinished frame."""

    def __init__(self) -> None:
        self._unfinished = b""

    def feed(self, data: bytes) -> list[tuple[int, int, bytes]]:
        """Returns (kind, command id, payload) for each frame that is now whole."""
        data = self._unfinished + data
        frames, offset = [], 0
        while len(data) - offset >= HEADER.size:
            length, command_id, kind = HEADER.unpack_from(data, offset)
            if length > MAX_FRAME_FROM_GUEST:
                raise ProtocolError(f"The init sent a frame of {length} bytes.")
            end = offset + HEADER.size + length
            if end > len(data):
                break
            frames.append((kind, command_id, data[end - length : end]))
            offset = end
        self._unfinished = data[offset:]
        return frames


def pack_entries(entries: Iterable[FileEntry]) -> bytes:
    parts: list[bytes] = []
    for entry in entries:
        path, mode = as_os_bytes(entry.path), _KEEP_MODE if entry.mode is None else entry.mode
        kind, time = _ENTRY_KINDS.index(entry.kind), b""
        if entry.mtime_ns is not None:
            kind, time = kind | _HAS_TIME, _TIME.pack(*divmod(entry.mtime_ns, 10**9))
        parts += (_ENTRY.pack(kind, mode, len(path), len(entry.data)), time, path, entry.data)
    return b"".join(parts)


def unpack_entries(data: bytes) -> list[FileEntry]:
    """Only paths that stay below the folder are accepted."""
    entries, offset = [], 0
    try:
        while offset < len(data):
            kind, mode, path_length, data_length = _ENTRY.unpack_from(data, offset)
            offset, mtime_ns = offset + _ENTRY.size, None
            if kind & _HAS_TIME:
                seconds, nanoseconds = _TIME.unpack_from(data, offset)
                offset, mtime_ns = offset + _TIME.size, seconds * 10**9 + nanoseconds
            content = offset + path_length
            path = from_os_bytes(data[offset:content])
            offset = content + data_length
            if offset > len(data) or path.startswith("/") or ".." in PurePosixPath(path).parts:
                raise ValueError(path)
            entries.append(FileEntry(path, data[content:offset], _ENTRY_KINDS[kind & ~_HAS_TIME], mode, mtime_ns))
    except (struct.error, IndexError, ValueError) as error:
        raise ProtocolError(f"The init sent a broken folder listing: {error!r:.200}") from None
    return entries


def unpack_descriptions(data: bytes) -> list[FileInfo]:
    """Each has its name as its path."""
    found, offset = [], 0
    while offset < len(data):
        if len(data) - offset < _DESCRIPTION.size:
            raise ProtocolError("The init sent a broken description of a file.")
        mode, uid, gid, nanoseconds, seconds, size, *lengths = _DESCRIPTION.unpack_from(data, offset)
        name_length, target_length, attributes_length, _ = lengths
        target = offset + _DESCRIPTION.size + name_length
        offset = (end := target + target_length) + attributes_length
        words = from_os_bytes(data[end:offset]).split("\0")
        kind = _FILE_KINDS.get(mode & 0o170000, "other")
        found.append(
            FileInfo(
                path=from_os_bytes(data[target - name_length : target]),
                kind=kind,
                size=size,
                mode=mode & 0o7777,
                uid=uid,
                gid=gid,
                mtime_ns=seconds * 10**9 + nanoseconds,
                target=from_os_bytes(data[target:end]) if kind == "link" else None,
                attributes=dict(zip(words[::2], words[1::2], strict=False)),
            )
        )
    return found
