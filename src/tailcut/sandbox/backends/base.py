"""What a back end is: it starts a sandbox in a prepared cgroup, hands back a stream to its init, and stops it."""

import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from tailcut.api.sandboxes import SandboxSpec
from tailcut.images.image import Image
from tailcut.linux.cgroup import Cgroup, OomCounts
from tailcut.linux.pin import Pin
from tailcut.sandbox.channel import Channel
from tailcut.sandbox.protocol import Usage

LOST_WRITES = "The host's disk is full or failing, so the sandbox may have lost files. Free some space on it."


@dataclass(frozen=True, slots=True, kw_only=True)
class Launch:
    """A sandbox to start. `cgroup` has its limits and cpuset already. `warm` is the zygote's command line, if any.

    It has a disk only if `spec.disk_mb` gives a size. With a `parent`, which is suspended, it is a clone of that.
    """

    name: str
    spec: SandboxSpec
    image: Image
    cgroup: Cgroup
    warm: tuple[str, ...] | None = None
    parent: "Guest | None" = None


class Disk(Protocol):
    """A sandbox's files on the host's disk. In one that `is_capped`, a write past `disk_mb` fails with ENOSPC."""

    is_capped: bool

    def used_bytes(self) -> int:
        """What it takes of the host's disk. It may block."""

    def check(self) -> None:
        """Raises `HostError` if a write may have failed through the host's fault. Call it before giving a result."""


class Guest(Protocol):
    """A started sandbox. `channel` is non-blocking, and belongs to the caller.

    `proc_fd` is an open procfs in which `processes` and `threads` are folders. Its users' ids are below `id_count`.
    Where no cgroup has its limits, the host `polls_memory`, and each command gets a `process_rlimit` (else 0).
    `runs_when_idle` says that its threads use some CPU even with no command. One that `relays_connections` gives
    the host a stream in pieces for each, where others give the socket itself. One that `uses_commands_cgroup` runs
    them in the host's cgroup of that name, apart from its init.
    """

    channel: socket.socket
    proc_fd: int
    id_count: int
    polls_memory: bool
    process_rlimit: int
    runs_when_idle: bool
    relays_connections: bool
    uses_commands_cgroup: bool
    can_suspend: bool

    @property
    def disk(self) -> Disk | None:
        """None where its files are in memory."""

    def processes(self) -> Sequence[str]:
        """Everything whose memory is this sandbox's, such as "412"."""

    def threads(self) -> Sequence[str]:
        """The threads that run the sandbox's code, such as "412/task/415"."""

    def place(self, pin: Pin, channel: Channel) -> None:
        """Applies what the cgroup's cpuset can't, and raises `UnsupportedHostError` if the kernel then disagrees."""

    async def clock_offset_ns(self, channel: Channel) -> int:
        """Its monotonic clock less the host's."""

    def met_memory_limit(self, before: OomCounts, after: OomCounts) -> bool:
        """Whether a kill in its cgroup, between the two counts, was for the sandbox's own `memory_mb`."""

    def seen_from_host(self, usage: Usage, host_cpu_s: float) -> Usage:
        """The init's account, put right by the CPU time that the host gave the whole sandbox meanwhile."""

    def host_wait_ns(self, usage: Usage) -> int:
        """What the init's account shows of the command's wait for the host's CPUs."""

    def prepare_to_last(self, channel: Channel) -> None:
        """Gives an unused sandbox what only one of many turns needs."""

    async def open_gateway(self, channel: Channel) -> None:
        """Has its init pass packets on."""

    async def take_socket(self) -> socket.socket | None:
        """The init's answer to a CONNECT frame."""

    async def suspend(self) -> None:
        """Saves its memory, and ends the processes that held it. Only where it `can_suspend`."""

    async def resume(self) -> socket.socket:
        """Undoes that, and returns a new stream to its init."""

    def give_memory_back(self) -> None:
        """Frees what the host can take from it while it is paused. It blocks."""

    def renamed_folders(self) -> list[bytes]:
        """Those of the image's that it has moved, where its init can't tell. It blocks."""

    async def last_words(self) -> str:
        """The end of its console, once it has hung up and had a moment to say why."""

    async def stop(self) -> None:
        """Returns once no process is left. Can be called again."""


class Backend(Protocol):
    """A kind of sandbox. `reserved_share` is how much of its memory limit is set aside for as long as it lives.

    `disk_shortfall` has a sentence for what its disks lack on this host, if anything. A sandbox with a disk needs
    `disk_cache_mb` more in its cgroup, for page cache that the host can reclaim.
    """

    name: str
    reserved_share: float
    has_disks: bool
    disk_shortfall: tuple[str, ...]
    disk_cache_mb: int

    def overhead_mb(self, memory_mb: int) -> int:
        """What a sandbox's cgroup needs beyond the guest's own memory."""

    def process_limit(self, spec: SandboxSpec) -> int | None:
        """What a sandbox's cgroup holds it to, if its processes are the host's to count."""

    def placeable(self, pin: Pin) -> Pin:
        """The part of a pin that its sandboxes can use."""

    def provenance(self) -> Mapping[str, str]:
        """At least `version`."""

    async def start(self, launch: Launch) -> Guest:
        """Raises `HostError`, and leaves nothing behind, if the init isn't ready by a deadline."""

    async def release(self, image: Image) -> None:
        """Gives back what it keeps for an image that has no sandbox."""

    async def aclose(self) -> None: ...
