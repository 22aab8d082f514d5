"""A running microVM, as the rest of the host sees it."""

import asyncio
import contextlib
import os
import re
import socket
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path

from tailcut.api.errors import HostError, UnsupportedHostError
from tailcut.linux.cgroup import OomCounts
from tailcut.linux.cgroup_v2 import enter_partition
from tailcut.linux.cpulist import format_cpu_list
from tailcut.linux.idmap import ID_COUNT
from tailcut.linux.pin import Pin
from tailcut.linux.sysfs import read_text
from tailcut.sandbox.backends.base import LOST_WRITES, Launch
from tailcut.sandbox.backends.firecracker import api
from tailcut.sandbox.backends.firecracker.jail import Jail
from tailcut.sandbox.channel import Channel
from tailcut.sandbox.protocol import Kind, Usage, frame

_CALL_TIMEOUT_S = 30.0


# Restores a suspended microVM, or with the last argument a clone of it, and returns the jail and the init's stream.
Revive = Callable[[Launch, "MicroVM", bool], Awaitable[tuple[Jail, socket.socket]]]


class DriveDisk:
    """A microVM's disk: a sparse file in its jail, which the guest has as a drive."""

    is_capped = True

    def __init__(self, jail: Jail) -> None:
        self.jail, self.path = jail, jail.root / api.DISK

    def used_bytes(self) -> int:
        return self.path.lstat().st_blocks * 512

    def check(self) -> None:
        if self.jail.has_failed_request():
            raise HostError(LOST_WRITES)


class MicroVM:
    """A guest with a kernel of its own, which limits its commands' memory and processes. `proc_fd` is the host's.

    `layers` are its image's drives, by their names in a jail.
    """

    id_count = ID_COUNT
    polls_memory = uses_commands_cgroup = False
    process_rlimit = 0
    runs_when_idle = relays_connections = can_suspend = True

    def __init__(
        self,
        jail: Jail,
        launch: Launch,
        channel: socket.socket,
        proc_fd: int,
        layers: Mapping[str, Path],
        revive: Revive,
    ) -> None:
        self.disk = DriveDisk(jail) if launch.spec.disk_mb else None
        self.channel = channel
        self.proc_fd = proc_fd
        self._launch, self._cgroup, self._revive = launch, launch.cgroup, revive
        self.saved: Path | None = None
        self._is_stopped = False
        self.layers = layers
        self._enter(jail)

    def _enter(self, jail: Jail) -> None:
        self._jail = jail
        if self.disk:
            self.disk.jail, self.disk.path = jail, jail.root / api.DISK
        names = {thread: read_text(Path(f"/proc/{thread}/comm")) or "" for thread in self._all_threads()}
        vcpus = {int(found[1]): thread for thread, name in names.items() if (found := re.match(r"fc_vcpu (\d+)", name))}
        if not vcpus:
            raise HostError("Firecracker has no thread named fc_vcpu, so its vCPUs can't be placed.")
        self._vcpus = [thread for _, thread in sorted(vcpus.items())]

    def processes(self) -> Sequence[str]:
        return [] if self.saved else [str(self._jail.pid)]

    def threads(self) -> Sequence[str]:
        return [f"{self._jail.pid}/task/{thread}" for thread in self._vcpus]

    def place(self, pin: Pin, channel: Channel) -> None:
        if self.saved:
            return
        if not self._jail.is_running():
            raise HostError(f"The microVM is gone. {self.console()}")
        if pin.isolated:
            for folder in self._cgroup.folders:
                enter_partition(Path(folder), self._vcpus)
        for thread in self._all_threads():
            cpus = self._cpus_for(thread, pin)
            with contextlib.suppress(OSError):
                os.sched_setaffinity(thread, cpus)
            with contextlib.suppress(ProcessLookupError):
                if (granted := os.sched_getaffinity(thread)) != set(cpus):
                    raise UnsupportedHostError(
                        f"A Firecracker thread was placed on CPUs {format_cpu_list(cpus)}, "
                        f"but the kernel allows it {format_cpu_list(granted)}."
                    )

    async def clock_offset_ns(self, channel: Channel) -> int:
        return await channel.clock_offset_ns()

    def met_memory_limit(self, before: OomCounts, after: OomCounts) -> bool:
        """Never: the whole guest fits inside its cgroup's limit. The guest's own kills are in the init's account."""
        return False

    def seen_from_host(self, usage: Usage, host_cpu_s: float) -> Usage:
        """Without CONFIG_PARAVIRT_TIME_ACCOUNTING, a guest counts a vCPU's wait on the host as CPU time."""
        stolen_ns = max(0, usage.cpu_ns - round(host_cpu_s * 1e9))
        return usage._replace(cpu_ns=usage.cpu_ns - stolen_ns, longest_thread_ns=usage.longest_thread_ns - stolen_ns)

    def host_wait_ns(self, usage: Usage) -> int:
        return 0

    def prepare_to_last(self, channel: Channel) -> None:
        pass

    async def open_gateway(self, channel: Channel) -> None:
        channel.send(frame(Kind.GATEWAY))

    async def take_socket(self) -> socket.socket | None:
        with contextlib.suppress(OSError):
            return await asyncio.wait_for(self._jail.accept(), _CALL_TIMEOUT_S)
        return None

    async def suspend(self) -> None:
        """Its files stay in its jail, in the folder `saved`, which no VMM can reach."""
        jail, folder = self._jail, self._jail.root.with_name("saved")
        await jail.call(api.snapshot())
        self.saved, self._vcpus = folder, []
        await jail.kill()
        if jail.has_failed_request():
            raise HostError(LOST_WRITES)
        folder.mkdir(0o700)
        for name in (api.STATE, api.MEMORY, *([api.DISK] if self.disk else [])):
            jail.take(name, folder)
            os.chown(folder / name, os.geteuid(), os.getegid())
            (folder / name).chmod(0o600 if name == api.DISK else 0o444)
        if self.disk:
            self.disk.path = folder / api.DISK

    async def resume(self) -> socket.socket:
        old, (jail, channel) = self._jail, await self._revive(self._launch, self, False)
        if self._is_stopped:
            channel.close()
            await jail.destroy()
            raise HostError("The sandbox was closed.")
        self._enter(jail)
        self.saved = None
        await old.destroy()
        return channel

    def give_memory_back(self) -> None:
        with contextlib.suppress(FileNotFoundError), open(f"{self.saved}/{api.MEMORY}", "rb") as memory:
            os.fdatasync(memory)
            os.posix_fadvise(memory.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def renamed_folders(self) -> list[bytes]:
        return []

    def console(self) -> str:
        return self._jail.console()

    async def last_words(self) -> str:
        await self._jail.wait_for_exit()
        return self.console()

    async def stop(self) -> None:
        self._is_stopped = True
        await self._jail.destroy()

    def _cpus_for(self, thread: int, pin: Pin) -> Sequence[int]:
        if thread not in self._vcpus:
            return pin.vmm_cpus or pin.cpus
        if pin.isolated:
            # An isolated partition balances no load, so vCPUs that may share a CPU would stay on one.
            return [pin.cpus[self._vcpus.index(thread) % len(pin.cpus)]]
        return pin.cpus

    def _all_threads(self) -> list[int]:
        return [int(name) for name in os.listdir(f"/proc/{self._jail.pid}/task")]
