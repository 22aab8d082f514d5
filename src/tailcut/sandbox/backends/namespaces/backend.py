"""The `namespaces` back end."""

import asyncio
import contextlib
import functools
import itertools
import logging
import os
import platform
import re
import select
import signal
import socket
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version

from tailcut.api.errors import HostError, InputError
from tailcut.api.sandboxes import SandboxSpec
from tailcut.api.settings import DEFAULT_PRELOAD, Settings
from tailcut.guest import zygote_arguments
from tailcut.images.image import Image
from tailcut.linux import syscalls
from tailcut.linux.cgroup import Cgroup, OomCounts
from tailcut.linux.descriptors import readable
from tailcut.linux.id_ranges import IdRanges
from tailcut.linux.idmap import sandbox_ids
from tailcut.linux.mounts import is_real_root
from tailcut.linux.owner import Owner
from tailcut.linux.pin import Pin
from tailcut.linux.pressure import HAS_SCHEDSTAT
from tailcut.sandbox.backends.base import Launch
from tailcut.sandbox.backends.namespaces.disks import AnyDisk, Disks, FolderDisk
from tailcut.sandbox.backends.namespaces.launcher import READY, START_TIMEOUT_S, ImageLauncher, first_message
from tailcut.sandbox.channel import Channel
from tailcut.sandbox.procfs import numbered
from tailcut.sandbox.protocol import Kind, Usage, frame

logger = logging.getLogger(__name__)

# A zygote forks one clone at a time, and a thousand or so a second.
_CPUS_PER_ZYGOTE = 8
_IMPORT_TIMEOUT_S = 600.0
_STANDARD = frozenset(DEFAULT_PRELOAD)
# Sandboxes that share a launcher may each take one part in this many of its quotas: see guest/c/quotas.c.
_SHARES = 4
_MAX_SPARE_LAUNCHERS = 8
_NO_IDMAPPED_MOUNTS = re.compile(r"mount the image: (Invalid argument|Operation not permitted)")


class NamespacesGuest:
    """A namespace sandbox: `init` is a pidfd of its init, and `proc_fd` its own procfs."""

    runs_when_idle = relays_connections = can_suspend = False
    uses_commands_cgroup = True
    return_launcher: Callable[[], Awaitable[None]] | None = None

    def __init__(
        self, launch: Launch, id_count: int, disk: AnyDisk | None, channel: socket.socket, init: int, proc_fd: int
    ) -> None:
        self.channel, self.proc_fd, self.id_count, self.disk = channel, proc_fd, id_count, disk
        self.polls_memory = not launch.cgroup.has_memory
        self.process_rlimit = 0 if launch.cgroup.has_pids else launch.spec.processes
        self._cgroups = launch.cgroup.folders
        self._has_cpuset = launch.cgroup.has_cpuset
        self._init: int | None = init
        self._link: socket.socket | None = None

    def processes(self) -> Sequence[str]:
        return numbered(self.proc_fd, ".")

    def threads(self) -> Sequence[str]:
        commands = (pid for pid in self.processes() if pid != "1")
        return [f"{pid}/task/{thread}" for pid in commands for thread in numbered(self.proc_fd, f"{pid}/task")]

    def place(self, pin: Pin, channel: Channel) -> None:
        if not self._has_cpuset:
            channel.pin(pin.cpus)

    async def clock_offset_ns(self, channel: Channel) -> int:
        return 0

    def met_memory_limit(self, before: OomCounts, after: OomCounts) -> bool:
        return after.at_own_limit > before.at_own_limit

    def seen_from_host(self, usage: Usage, host_cpu_s: float) -> Usage:
        return usage

    def host_wait_ns(self, usage: Usage) -> int:
        return usage.runqueue_ns

    def prepare_to_last(self, channel: Channel) -> None:
        if not self.disk:
            channel.send(frame(Kind.OWN_NETWORK))

    async def open_gateway(self, channel: Channel) -> None:
        self._link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            await channel.send_with(frame(Kind.GATEWAY), theirs.fileno())

    async def take_socket(self) -> socket.socket | None:
        if not self._link:
            return None
        # With a copy, since the sandbox may be stopped meanwhile.
        with self._link.dup() as link:
            _, found = await first_message(link, START_TIMEOUT_S)
        return socket.socket(fileno=found[0]) if found else None

    async def suspend(self) -> None:
        raise NotImplementedError

    async def resume(self) -> socket.socket:
        raise NotImplementedError

    def give_memory_back(self) -> None:
        """Its page cache, and with swap the rest. The first file is cgroup v2's from Linux 5.19, the second v1's."""
        for folder, name in itertools.product(self._cgroups, ("memory.reclaim", "memory.force_empty")):
            # Where it has less to give than was asked for, the kernel says EAGAIN.
            with contextlib.suppress(OSError), open(os.open(f"{folder}/{name}", os.O_WRONLY), "wb", 0) as file:
                file.write(b"1T")

    def renamed_folders(self) -> list[bytes]:
        """Only the machine's root mounts overlays that can rename a folder, and only it can read their marks."""
        if not is_real_root():
            return []
        found = []
        upper = os.fsencode(f"/proc/self/fd/{self.proc_fd}/1/fd/0/upper")
        for folder, _, _ in os.walk(upper):
            if "trusted.overlay.redirect" in os.listxattr(folder, follow_symlinks=False):
                found.append(folder.removeprefix(upper))
        return found

    async def last_words(self) -> str:
        return ""

    async def stop(self) -> None:
        if self._init is None:
            return
        with contextlib.suppress(ProcessLookupError):
            syscalls.pidfd_send_signal(self._init, signal.SIGKILL)
        # PID 1 ends only after every other process in its namespace.
        await readable(self._init)
        os.close(self._init)
        os.close(self.proc_fd)
        if self._link:
            self._link.close()
        self._init = self._link = None
        if self.return_launcher:
            await self.return_launcher()
        if self.disk:
            await self.disk.discard()


def _hung_up(connection: socket.socket) -> bool:
    waits = select.poll()
    waits.register(connection, 0)
    return bool(waits.poll(0))


class NamespacesBackend:
    """Forks sandboxes from a launcher for each image, and keeps the zygotes that their Python jobs are cloned from."""

    name = "namespaces"
    reserved_share = 0.0
    disk_cache_mb = 0

    def __init__(self, settings: Settings, owner: Owner) -> None:
        self._owner = owner
        self._launchers: dict[str, ImageLauncher] = {}
        self._spare_launchers: dict[str, list[ImageLauncher]] = {}
        self._zygotes: dict[tuple[str, tuple[str, ...], int, int], socket.socket] = {}
        self._locks: dict[str, dict[object, asyncio.Lock]] = {}
        self._ids = sandbox_ids()
        if self._ids.lack:
            logger.warning("%s", self._ids.lack)
        self._ranges = IdRanges(settings.state_dir, self._ids) if is_real_root() else None
        self._can_shift: bool | None = None
        self._disks = Disks(owner.folder / "disks", self._ids, settings)
        self.has_disks, self.disk_shortfall = self._disks.kind is not None, self._disks.shortfall
        self._host_cpus = os.sched_getaffinity(0)

    @functools.cached_property
    def _zygote_numbers(self) -> Iterator[int]:
        """Counted at first use, by when a worker has been given its share of the CPUs."""
        return itertools.cycle(range(-(-len(os.sched_getaffinity(0)) // _CPUS_PER_ZYGOTE)))

    def overhead_mb(self, memory_mb: int) -> int:
        return 0

    def process_limit(self, spec: SandboxSpec) -> int:
        return spec.processes

    def placeable(self, pin: Pin) -> Pin:
        """It has no VMM, and must not spread onto the CPUs that one would have had."""
        return replace(pin, vmm_cpus=()) if pin.vmm_cpus else pin

    def provenance(self) -> Mapping[str, str]:
        return {"version": version("tailcut"), "guest_kernel": platform.release()}

    async def start(self, launch: Launch) -> NamespacesGuest:
        if self._ranges is None or self._can_shift is False:
            return await self._start(launch, 0)
        try:
            guest = await self._start(launch, self._ranges.of(launch.cgroup))
        except HostError as error:
            if self._can_shift or not _NO_IDMAPPED_MOUNTS.search(str(error)):
                raise
            self._ranges.lend(launch.cgroup, 0)
            guest = await self._start(launch, 0)
            if self._can_shift is None:
                logger.warning(
                    "Sandboxes share one host user, and so its quotas of pipes and descriptors in flight. For ids of "
                    "their own, use Linux 5.19 or later, and a state folder on ext4, XFS or Btrfs."
                )
            self._can_shift = False
        else:
            self._can_shift = True
        return guest

    async def release(self, image: Image) -> None:
        self._locks.pop(image.digest, None)
        for key in [key for key in self._zygotes if key[0] == image.digest]:
            self._zygotes.pop(key).close()
        if launcher := self._launchers.pop(image.digest, None):
            await launcher.stop()
        await asyncio.gather(*(spare.stop() for spare in self._spare_launchers.pop(image.digest, ())))

    async def aclose(self) -> None:
        while self._zygotes:
            self._zygotes.popitem()[1].close()
        while self._launchers:
            await self._launchers.popitem()[1].stop()
        while self._spare_launchers:
            await asyncio.gather(*(spare.stop() for spare in self._spare_launchers.popitem()[1]))
        if self._ranges:
            self._ranges.close()

    async def _start(self, launch: Launch, id_range: int) -> NamespacesGuest:
        image, disk_mb, own, disk = launch.image, launch.spec.disk_mb, None, None
        async with contextlib.AsyncExitStack() as copies, contextlib.AsyncExitStack() as undo:
            # One that lasts gets a launcher to itself, and so quotas to itself. Only root can give those an owner each.
            if self._ranges and disk_mb and not launch.warm:
                own = await self._own_launcher(image, launch.cgroup)
                undo.push_async_callback(own.stop)
            launcher = own or await self._launcher(image, launch.cgroup)
            warm = []
            if launch.warm:
                # A copy, since another launch closes the zygote's socket if it dies, and its number is then reused.
                warm.append(os.dup((await self._zygote(launcher, launch, launch.warm)).fileno()))
                copies.callback(os.close, warm[0])
            if disk_mb:
                ids = self._ranges.ids(id_range) if self._ranges else self._ids
                disk = await self._disks.make(launch.name, disk_mb, ids)
                undo.push_async_callback(disk.discard)
            handles = await _fork_init(launcher, launch, warm, disk, id_range)
            undo.pop_all()
        guest = NamespacesGuest(launch, self._ids.count, disk, *handles)
        if own:
            guest.return_launcher = functools.partial(self._keep_spare, image, own)
        return guest

    async def _own_launcher(self, image: Image, cgroup: Cgroup) -> ImageLauncher:
        """One that serves a single sandbox at a time. To start it costs half as much again as the sandbox does."""
        while spares := self._spare_launchers.get(image.digest):
            if (launcher := spares.pop()).alive:
                return launcher
            await launcher.stop()
        return await self._start_launcher(image, cgroup, shares=1)

    async def _keep_spare(self, image: Image, launcher: ImageLauncher) -> None:
        spares = self._spare_launchers.setdefault(image.digest, [])
        if len(spares) < _MAX_SPARE_LAUNCHERS:
            spares.append(launcher)
        else:
            await launcher.stop()

    async def _start_launcher(self, image: Image, cgroup: Cgroup, shares: int) -> ImageLauncher:
        cgroups, ranges = os.path.dirname(cgroup.unified), self._ranges.word if self._ranges else ""
        disks = str(self._disks.folder) if self._disks.kind is FolderDisk else ""
        return await ImageLauncher.start(image, self._owner, cgroups, disks, self._host_cpus, ranges, shares)

    def _lock(self, image: Image, purpose: object) -> asyncio.Lock:
        return self._locks.setdefault(image.digest, {}).setdefault(purpose, asyncio.Lock())

    async def _launcher(self, image: Image, cgroup: Cgroup) -> ImageLauncher:
        async with self._lock(image, "launcher"):
            launcher = self._launchers.get(image.digest)
            if launcher is None or not launcher.alive:
                if launcher:
                    await launcher.stop()
                launcher = self._launchers[image.digest] = await self._start_launcher(image, cgroup, _SHARES)
            return launcher

    async def _zygote(self, launcher: ImageLauncher, launch: Launch, argv: tuple[str, ...]) -> socket.socket:
        # A library such as OpenBLAS counts the CPUs as it is imported. The standard modules don't.
        image, preload = launch.image, argv[1 + len(zygote_arguments()) :]
        cpus = 1 if _STANDARD.issuperset(preload) else launch.spec.cpus
        key = (image.digest, argv, cpus, next(self._zygote_numbers))
        async with self._lock(image, key):
            if key in self._zygotes and _hung_up(self._zygotes[key]):
                self._zygotes.pop(key).close()
            if key not in self._zygotes:
                self._zygotes[key] = await _start_zygote(launcher, image, argv, cpus)
            return self._zygotes[key]


async def _fork_init(
    launcher: ImageLauncher, launch: Launch, zygote: Sequence[int], disk: AnyDisk | None, id_range: int
) -> tuple[socket.socket, int, int]:
    """Returns its channel, its pidfd and its procfs."""
    spec, cgroup = launch.spec, launch.cgroup
    ours, theirs = socket.socketpair()
    try:
        with theirs, disk.handing_over() if disk else contextlib.nullcontext(("", ())) as (disk_word, mounts):
            lone_waits = HAS_SCHEDSTAT and not cgroup.has_pressure
            words = [spec.cpus, spec.memory_mb, len(zygote), os.path.basename(cgroup.unified), int(lone_waits)]
            fds = [theirs.fileno(), *zygote, *mounts, *cgroup.v1_join_fds]
            await launcher.request(["sandbox", *words, id_range, disk_word], fds)
        ours.setblocking(False)
        answer, handles = await first_message(ours, START_TIMEOUT_S)
        if answer == READY and len(handles) == 2:
            return ours, handles[0], handles[1]
        for handle in handles:
            os.close(handle)
        reason = "out of file descriptors" if answer == READY else answer.decode(errors="replace")
        raise HostError(f"A sandbox failed to start: {reason}.")
    except BaseException:
        ours.close()
        raise


async def _start_zygote(launcher: ImageLauncher, image: Image, argv: tuple[str, ...], cpus: int) -> socket.socket:
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    try:
        with theirs:
            environment = [f"{name}={value}" for name, value in image.env.items()]
            await launcher.request(["zygote", cpus, len(argv), *argv, *environment], [theirs.fileno()])
        # It stays blocking, since every init shares this open socket.
        answer, _ = await first_message(ours, _IMPORT_TIMEOUT_S)
        if answer != READY:
            kind = HostError if answer == b"it died" else InputError
            raise kind(
                f"The zygote of image {image.name!r} failed to start: {answer.decode(errors='replace')}. "
                "Check the template's preload list, or turn warm_python off."
            )
    except BaseException:
        ours.close()
        raise
    return ours
