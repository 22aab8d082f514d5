"""Starts microVMs: boots one for each image and size, takes its snapshot, and restores clones of that."""

import asyncio
import contextlib
import functools
import hashlib
import itertools
import logging
import math
import os
import socket
import time
from collections.abc import AsyncIterator, Mapping
from pathlib import Path

from tailcut.api.errors import HostError, InputError
from tailcut.api.sandboxes import SandboxSpec
from tailcut.api.settings import Settings
from tailcut.guest import INIT
from tailcut.images.cache import Cache, identity, key_for
from tailcut.images.disk import Drives
from tailcut.images.image import Image
from tailcut.linux.cgroup import Cgroup
from tailcut.linux.owner import Owner
from tailcut.linux.pin import Pin
from tailcut.linux.sysfs import read_field, read_text
from tailcut.sandbox.backends import ext4
from tailcut.sandbox.backends.base import Launch
from tailcut.sandbox.backends.firecracker import api, handshake
from tailcut.sandbox.backends.firecracker.drives import HeldDrives, in_jail
from tailcut.sandbox.backends.firecracker.jail import FIRST_UID, Jail
from tailcut.sandbox.backends.firecracker.kernel import write_boot_files
from tailcut.sandbox.backends.firecracker.microvm import MicroVM
from tailcut.sandbox.backends.firecracker.programs import (
    check_guest_kernel,
    check_jail_folder,
    check_kvm,
    find_kernel,
    find_programs,
    home,
    version_numbers,
    version_of,
)

logger = logging.getLogger(__name__)

_BOOT_ARGUMENTS = (
    "console=ttyS0 quiet reboot=k panic=-1 pci=off i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd "
    "swiotlb=noforce cryptomgr.notests "
    # Both set aside more at boot than a small guest can spare. arm64 distributions give CMA 32 or 64 MiB
    # (CONFIG_DMA_CMA), and Ubuntu's 7.0 turns on kexec handover (CONFIG_KEXEC_HANDOVER_ENABLE_DEFAULT).
    "cma=0 kho=off"
)
_DEFAULT_TIMEOUT_S = 30.0
# Imports and snapshots take as long as they are large, so they get a multiple of a guest's deadline.
_PREPARING_TIMEOUT = 10
_PROBE_TIMEOUT = 1 / 3
# Room for a quarter of the open microVMs to grow to their limits at once, on top of what all of them hold.
_GROWTH_SHARE = 0.25
_KEPT_KERNELS = 4
_KEPT_SNAPSHOTS = 16
_CPU_FACTS = ("model name", "stepping", "microcode", "flags", "CPU implementer", "CPU part", "Features")


def guest_memory_mb(memory_mb: int) -> int:
    """Adds room for the guest's kernel, its init and its zygote, so that commands get all of theirs."""
    return 2 * math.ceil((memory_mb + memory_mb / 48 + 96) / 2)


class FirecrackerBackend:
    """Runs each sandbox in a jailed microVM of its own."""

    name = "firecracker"
    has_disks = True
    disk_shortfall: tuple[str, ...] = ()
    disk_cache_mb = 128

    def __init__(self, settings: Settings, owner: Owner) -> None:
        """Raises `UnsupportedHostError` for whatever can be seen to be missing without booting a guest."""
        self._programs = find_programs(settings)
        check_kvm()
        check_jail_folder(settings.state_dir)
        self._settings = settings
        self._kernel = find_kernel(settings)
        self._version = version_of(self._programs)
        self._reports_free_pages = version_numbers(self._version) >= (1, 14)
        # Without those reports, a guest keeps every page that it has touched.
        self.reserved_share = _GROWTH_SHARE if self._reports_free_pages else 1.0
        self._timeout_s = _timeout_from_environment()
        self._arguments = f"{_BOOT_ARGUMENTS} {os.environ.get('TAILCUT_BOOT_ARGS', '')}".strip()
        self._init = INIT.read_bytes()
        self._boot_key = key_for(identity(self._kernel), hashlib.sha256(self._init).hexdigest())
        cpu = [read_field(Path("/proc/cpuinfo"), name) for name in _CPU_FACTS]
        vmm = self._version, identity(self._programs.firecracker)
        self.host_key = key_for(self._boot_key, self._arguments, vmm, cpu, os.uname().release, os.uname().version)

        self._base = owner.folder / "jails"
        self._base.mkdir(mode=0o700, exist_ok=True)
        self._names = (f"{owner.id}-{number}" for number in itertools.count())
        # Jails hold hard links, so an entry may go while guests use it. Half-made ones go with their owner.
        kept, scratch = home(settings.state_dir), owner.folder / "scratch"
        self._kernels = Cache(kept / "kernels", scratch=scratch, max_entries=_KEPT_KERNELS)
        self._snapshots = Cache(kept / "snapshots", scratch=scratch, max_entries=_KEPT_SNAPSHOTS)
        self._trusted_snapshots: set[str] = set()
        self._drives = HeldDrives(settings.state_dir, owner.folder / "drives")
        self._guest_kernel = "unknown"
        self._proc_fd = -1

    async def open(self) -> None:
        self._guest_kernel = read_text(await self._boot_files() / "release") or "unknown"
        check_guest_kernel(self._version, self._guest_kernel)
        self._proc_fd = os.open("/proc", os.O_RDONLY | os.O_DIRECTORY)

    def overhead_mb(self, memory_mb: int) -> int:
        """The guest's own, the VMM, and two sets of page tables."""
        return guest_memory_mb(memory_mb) - memory_mb + 32 + memory_mb // 128

    def process_limit(self, spec: SandboxSpec) -> None:
        """A microVM's processes are its own kernel's to count."""

    def placeable(self, pin: Pin) -> Pin:
        return pin

    def provenance(self) -> Mapping[str, str]:
        start = "cold boot" if self._settings.cold_boot else "snapshot"
        return {"version": self._version, "guest_kernel": self._guest_kernel, "start": start}

    async def probe(self) -> None:
        """Boots a guest with no image as far as its init, under a short deadline."""
        async with self._jail("boot a test guest", _PROBE_TIMEOUT) as jail:
            await self._boot(jail, {}, None, None, vcpus=1, memory_mb=guest_memory_mb(16))
            (await jail.accept()).close()
        await jail.destroy()

    async def start(self, launch: Launch) -> MicroVM:
        if launch.spec.cpus > api.MAX_VCPUS:
            raise InputError(f"cpus is {launch.spec.cpus}, and a microVM can have {api.MAX_VCPUS} at most.")
        if isinstance(parent := launch.parent, MicroVM):
            jail, channel = await self._revive(launch, parent, True)
            return MicroVM(jail, launch, channel, self._proc_fd, parent.layers, self._revive)
        if self._settings.cold_boot:
            return await self._start_cold(launch)
        image, spec = launch.image, launch.spec
        drives = await self._drives.of(image)
        root = [file.name for file in drives.files], drives.layers, spec.disk_mb or 0
        key = key_for(self.host_key, root, dict(image.env), launch.warm, spec.memory_mb, spec.cpus)
        take = functools.partial(self._take_snapshot, launch, drives, key)
        snapshot = await self._snapshots.get(key, take)
        if key not in self._trusted_snapshots:
            try:
                clone = await self._restore(launch, drives, snapshot)
            except HostError as error:
                # The key can't cover everything that makes a snapshot stale, or a file that was damaged.
                if key not in self._trusted_snapshots:
                    logger.warning("Taking a new snapshot of %s, since the stored one failed. %s", image.name, error)
                    self._snapshots.discard(snapshot)
                snapshot = await self._snapshots.get(key, take)
            else:
                self._trusted_snapshots.add(key)
                return clone
        return await self._restore(launch, drives, snapshot)

    async def release(self, image: Image) -> None:
        await self._drives.release(image)

    async def aclose(self) -> None:
        await self._snapshots.aclose()
        await self._kernels.aclose()
        if self._proc_fd >= 0:
            os.close(self._proc_fd)
            self._proc_fd = -1

    async def _start_cold(self, launch: Launch) -> MicroVM:
        drives = await self._drives.of(launch.image)
        async with self._jail("boot a microVM", _PREPARING_TIMEOUT) as jail:
            return await self._begin(
                jail, launch, drives, await self._boot_and_prepare(jail, launch, drives, launch.cgroup)
            )

    async def _take_snapshot(self, launch: Launch, drives: Drives, key: str, folder: Path) -> None:
        """Runs outside the sandbox's cgroup, which has no room for the guest's memory and a copy of it."""
        async with self._jail("boot a microVM for its snapshot", _PREPARING_TIMEOUT) as jail:
            # The call stays open, so that no packet is in flight and its end tells a clone that it is one.
            with await self._boot_and_prepare(jail, launch, drives, None):
                await jail.call(api.snapshot())
                await jail.kill()
            if jail.has_failed_request():
                raise HostError("the host's disk is full or failing")
            # The guest has its disk mounted, so each clone must start from a copy of that as it is now.
            for name in (api.STATE, api.MEMORY, *([api.DISK] if launch.spec.disk_mb else [])):
                jail.take(name, folder)
        _open_to_vmms(folder)
        await jail.destroy()
        self._trusted_snapshots.add(key)

    async def _restore(self, launch: Launch, drives: Drives, snapshot: Path) -> MicroVM:
        async with self._jail("restore a microVM") as jail:
            jail.stage(in_jail(drives) | {name: snapshot / name for name in (api.STATE, api.MEMORY)})
            if launch.spec.disk_mb:
                await jail.stage_disk(await asyncio.to_thread(ext4.Sparse.read, snapshot / api.DISK))
            jail.spawn(launch.cgroup)
            await jail.call(api.restore())
            return await self._begin(jail, launch, drives, await handshake.reach_clone(jail))

    async def _revive(self, launch: Launch, suspended: MicroVM, is_clone: bool) -> tuple[Jail, socket.socket]:
        """Clones share the saved memory until they write to it. Each needs a copy of the disk."""
        saved = suspended.saved
        assert saved
        async with self._jail("restore a suspended microVM", _PREPARING_TIMEOUT) as jail:
            jail.stage({**suspended.layers, **{name: saved / name for name in (api.STATE, api.MEMORY)}})
            if launch.spec.disk_mb:
                await jail.stage_used_disk(saved / api.DISK, copy=is_clone)
            jail.spawn(launch.cgroup)
            await jail.call(api.restore())
            with contextlib.ExitStack() as unless_sound:
                channel = unless_sound.enter_context(await handshake.reach_clone(jail))
                await handshake.begin(channel, processes=launch.spec.processes)
                _check_confined(jail.pid, launch.cgroup)
                unless_sound.pop_all()
        return jail, channel

    async def _boot_and_prepare(
        self, jail: Jail, launch: Launch, drives: Drives, cgroup: Cgroup | None
    ) -> socket.socket:
        spec = launch.spec
        disk = await asyncio.to_thread(ext4.empty_ext4, spec.disk_mb) if spec.disk_mb else None
        async with asyncio.timeout(self._timeout_s):
            memory_mb = guest_memory_mb(spec.memory_mb)
            await self._boot(jail, in_jail(drives), disk, cgroup, vcpus=spec.cpus, memory_mb=memory_mb)
            connection = await jail.accept()
        with contextlib.ExitStack() as unless_prepared:
            unless_prepared.enter_context(connection)
            await handshake.prepare(connection, launch, drives, ext4.mount_options(self._guest_kernel) if disk else ())
            unless_prepared.pop_all()
        return connection

    async def _boot(
        self,
        jail: Jail,
        drives: dict[str, Path],
        disk: ext4.Sparse | None,
        cgroup: Cgroup | None,
        *,
        vcpus: int,
        memory_mb: int,
    ) -> None:
        folder = await self._boot_files()
        jail.stage({name: folder / name for name in (api.KERNEL, api.INITRAMFS)} | drives)
        if disk:
            await jail.stage_disk(disk)
        jail.spawn(cgroup)
        names = [*drives, *([api.DISK] if disk else [])]
        requests = api.boot(vcpus=vcpus, memory_mb=memory_mb, arguments=self._arguments, drives=names)
        await jail.call([*api.balloon(), *requests] if self._reports_free_pages else requests)

    async def _begin(self, jail: Jail, launch: Launch, drives: Drives, channel: socket.socket) -> MicroVM:
        with contextlib.ExitStack() as unless_sound:
            unless_sound.enter_context(channel)
            await handshake.begin(channel, processes=launch.spec.processes)
            _check_confined(jail.pid, launch.cgroup)
            guest = MicroVM(jail, launch, channel, self._proc_fd, in_jail(drives), self._revive)
            unless_sound.pop_all()
        return guest

    async def _boot_files(self) -> Path:
        async def write(folder: Path) -> None:
            await asyncio.to_thread(write_boot_files, self._kernel, self._init, folder)
            _open_to_vmms(folder)

        return await self._kernels.get(self._boot_key, write)

    @contextlib.asynccontextmanager
    async def _jail(self, purpose: str, timeouts: float = 1) -> AsyncIterator[Jail]:
        """Puts the block under a deadline. If it fails, destroys the jail and adds the console to the error."""
        jail = Jail(self._programs, self._base, next(self._names))
        started = time.monotonic()
        async with contextlib.AsyncExitStack() as unless_done:
            unless_done.push_async_callback(jail.destroy)
            try:
                async with asyncio.timeout(self._timeout_s * timeouts):
                    yield jail
            except (HostError, OSError, EOFError) as error:
                cause = str(error).rstrip(".")
                if isinstance(error, TimeoutError):
                    cause = f"no answer in {time.monotonic() - started:.0f} s"
                elif isinstance(error, ConnectionError | EOFError):
                    cause = "it hung up"
                    await jail.wait_for_exit()
                raise HostError(f"Couldn't {purpose}: {cause}. Its console:\n{jail.console() or '(empty)'}") from error
            unless_done.pop_all()


def _open_to_vmms(folder: Path) -> None:
    """Every VMM has its own uid, so a cache's files are readable by all. Their folder stays private to root."""
    for file in folder.iterdir():
        os.chown(file, os.geteuid(), os.getegid())
        file.chmod(0o444)


def _check_confined(pid: int, cgroup: Cgroup) -> None:
    """A jailer can skip a step and still succeed, so ask the kernel."""
    if not cgroup.holds(pid):
        where = " ".join((read_text(Path(f"/proc/{pid}/cgroup")) or "").split())
        raise HostError(f"Firecracker isn't in its sandbox's cgroup, but in {where}")
    status = Path(f"/proc/{pid}/status")
    if set((read_field(status, "Uid") or "").split()) != {str(FIRST_UID + pid)}:
        raise HostError("Firecracker doesn't run under its own uid")


def _timeout_from_environment() -> float:
    text = os.environ.get("TAILCUT_BOOT_TIMEOUT") or str(_DEFAULT_TIMEOUT_S)
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise InputError(f"TAILCUT_BOOT_TIMEOUT is {text!r}. Give seconds above 0.")
