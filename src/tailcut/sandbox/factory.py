"""The one sandbox lifecycle, under the sweep and the agent alike."""

import asyncio
import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, NamedTuple

from tailcut.api.errors import HostError, InputError, UnsupportedHostError
from tailcut.api.network import Network, Policy
from tailcut.api.sandboxes import SandboxSpec
from tailcut.api.settings import Settings
from tailcut.images.image import Image
from tailcut.linux.allowance import MemoryAllowance, cpu_quota
from tailcut.linux.cgroup_tree import CgroupTree
from tailcut.linux.cpulist import format_cpu_list
from tailcut.linux.descriptors import raise_descriptor_limit
from tailcut.linux.owner import Owner
from tailcut.linux.pin import Pin
from tailcut.linux.pressure import HAS_SCHEDSTAT
from tailcut.sandbox.backends.base import Backend, Guest, Launch
from tailcut.sandbox.backends.choose import open_backend
from tailcut.sandbox.channel import Channel
from tailcut.sandbox.disk_guard import DiskGuard
from tailcut.sandbox.monitor import Sleepers
from tailcut.sandbox.open_images import OpenImage, OpenImages
from tailcut.sandbox.reaper import reap, remove_own_folder
from tailcut.sandbox.sandbox import Sandbox, Surroundings
from tailcut.sandbox.zygotes import Zygotes
from tailcut.scheduling import placement
from tailcut.scheduling.scheduler import Scheduler
from tailcut.scheduling.topology import usable_topology

if TYPE_CHECKING:
    from tailcut.sandbox.networking import Networks

logger = logging.getLogger(__name__)

_WITHOUT_CONTROLLER = {
    "memory": "Memory is polled while a command runs, not capped by the kernel.",
    "pids": "Processes are capped for each user of a sandbox, not for the whole sandbox.",
    "cpuset": "CPUs are set by affinity, which a job can undo, and memory is not bound to a node.",
}


class Shortfall(NamedTuple):
    """What a host lacks, and how to mend that, in a sentence or two each."""

    effect: str
    fix: str


def _estimated(cgroups: CgroupTree) -> Shortfall | None:
    if cgroups.has_pressure:
        return None
    fix = "boot with psi=1" if cgroups.unified else "give tailcut a cgroup v2 that it may write"
    whose = "A command of several threads or processes" if HAS_SCHEDSTAT else "With no schedstat, every command"
    return Shortfall(
        f"{whose} has its wait for a CPU estimated from samples, so under load it may get a HostError "
        "near its time limit. Waits for the disk are charged.",
        f"For exact accounts, {fix}.",
    )


class SandboxFactory:
    """Owns the cgroups, the back end and every sandbox made from them. `on_stopped` hears of each that has gone.

    `unenforced` has a sentence for each limit that the kernel can't hold, and `estimated` says what the time accounts
    lack here, if anything. Of several factories that share their CPUs on purpose, only one `claims_cpus`.
    """

    backend: Backend
    images: OpenImages

    def __init__(self, settings: Settings, owner: Owner, cgroups: CgroupTree, undo: contextlib.AsyncExitStack) -> None:
        self.settings, self.owner = settings, owner
        self.topology = usable_topology()
        self.cpu_quota = cpu_quota()
        self.memory = MemoryAllowance()
        self.unenforced = tuple(cost for name, cost in _WITHOUT_CONTROLLER.items() if name not in cgroups.controllers)
        self.estimated = _estimated(cgroups)
        self.claims_cpus = True
        self._sleepers = Sleepers()
        self._zygotes = Zygotes()
        self._cpu_ids = tuple(self.topology.cpu_ids)
        self.sandboxes: set[Sandbox] = set()
        self.on_stopped: Callable[[Sandbox], None] = lambda _: None
        self._cgroups, self._undo = cgroups, undo
        self.disk_guard = DiskGuard(owner.folder)
        self._images_of: dict[Sandbox, OpenImage] = {}
        self._scheduler: Scheduler | None = None
        self._numbers = itertools.count()
        self._closed = False

    @classmethod
    async def open(cls, settings: Settings, *, quietly: bool = False) -> "SandboxFactory":
        raise_descriptor_limit()
        async with contextlib.AsyncExitStack() as undo:
            owner = Owner(settings.state_dir)
            undo.callback(owner.release)
            undo.callback(remove_own_folder, owner.folder)
            try:
                reap(settings.state_dir, settings.cgroup_parent)
            except OSError as error:
                logger.warning("Could not remove all that a dead tailcut left: %s. Try `tailcut gc`.", error)
            cgroups = CgroupTree(owner, settings.cgroup_parent)
            undo.callback(cgroups.close)
            factory = cls(settings, owner, cgroups, contextlib.AsyncExitStack())
            if not quietly:
                factory._report_unenforced()
            factory.backend = await open_backend(settings, owner)
            undo.push_async_callback(factory.backend.aclose)
            factory.images = OpenImages(settings, factory.backend)
            undo.push_async_callback(factory.images.aclose)
            undo.push_async_callback(factory.disk_guard.aclose)
            factory._undo.push_async_exit(undo.pop_all())
        return factory

    @property
    def scheduler(self) -> Scheduler:
        if self._scheduler is None:
            config = placement.parse_config(self.settings.config)
            self._scheduler = Scheduler(self.topology, config, self.settings.max_running, self.cpu_quota)
            self._claim(self._scheduler.cpus)
        return self._scheduler

    @property
    def shared_cpus(self) -> Collection[int]:
        """Those that we pin sandboxes to while another tailcut does too."""
        return self.owner.shared_cpus

    @functools.cached_property
    def networks(self) -> "Networks":
        # It is slow to load, and a host whose sandboxes have no network never needs it.
        from tailcut.sandbox.networking import Networks

        self._undo.push_async_callback((networks := Networks(self.settings)).aclose)
        return networks

    def policy_for(self, network: Network) -> Policy:
        """Raises `InputError` if it asks for more than the operator allows."""
        policy, most = Policy.parse(network), self.settings.max_network
        if most is not None and (rule := policy.beyond(Policy.parse(most))):
            raise InputError(f"network asks for {rule}, and this host's max_network is {most!r:.400}. Ask for less.")
        return policy

    def memory_available_mb(self) -> int:
        return self.memory.available_mb()

    async def image(self, name: str | None = None) -> Image:
        return (await self.images.get(name)).image

    async def launch(
        self, spec: SandboxSpec, pin: Pin | None = None, *, scheduled: bool = False, warm: bool = False
    ) -> Sandbox:
        """With no pin it runs anywhere, or if `scheduled` wherever each command is given a reservation.

        Its files are in memory unless `spec.disk_mb` gives a size.
        """
        opened = await self.images.get(spec.image)
        image, preload = opened.image, opened.preload
        if spec.disk_mb and not self.backend.has_disks:
            raise UnsupportedHostError(" ".join(self.backend.disk_shortfall))
        if spec.cpus > len(self.topology.cpus):
            raise InputError(f"cpus is {spec.cpus}, and this host has {len(self.topology.cpus)}. Ask for fewer.")
        if pin:
            self._claim(pin.cpus)
            pin = self.backend.placeable(pin)
        start = functools.partial(self._launch, spec, image, pin, preload, self.scheduler if scheduled else None)
        self.images.acquire(opened)
        try:
            # A sandbox with a disk may have a launcher to itself, and a zygote each would cost far more than it saves.
            has_zygote = warm and self.settings.warm_python and not spec.disk_mb
            box = await (self._zygotes.launch(image, preload, start) if has_zygote else start(None))
        except BaseException as error:
            self.images.release(opened)
            if isinstance(error, OSError):
                raise HostError(f"A sandbox failed to start: {error}.") from error
            raise
        return self._adopt(box, opened)

    async def clone(self, parent: Sandbox) -> Sandbox:
        """A copy of a suspended microVM, with its memory and its processes. It is frozen, as its parent was."""
        self.images.acquire(opened := self._images_of[parent])
        try:
            box = await self._launch(parent.spec, parent.image, None, (), parent.scheduler, None, parent)
        except BaseException:
            self.images.release(opened)
            raise
        box.inherit(parent)
        return self._adopt(box, opened)

    def _adopt(self, box: Sandbox, opened: OpenImage) -> Sandbox:
        self._images_of[box] = opened
        if disk := box.guest.disk:
            self.disk_guard.add(box, disk)
        return box

    def grant(self, box: Sandbox, spec: SandboxSpec) -> None:
        """Gives an unused sandbox what `spec` asks for beyond its shape."""
        box.privileges = spec.privileges or self.settings.privileges

    async def aclose(self) -> None:
        self._closed = True
        async with self._undo:
            await asyncio.gather(*(box.destroy() for box in list(self.sandboxes)))

    async def _launch(
        self,
        spec: SandboxSpec,
        image: Image,
        pin: Pin | None,
        preload: tuple[str, ...],
        scheduler: Scheduler | None,
        zygote: tuple[str, ...] | None,
        parent: Sandbox | None = None,
    ) -> Sandbox:
        self._refuse_if_closed()
        memory_mb = spec.memory_mb + self.backend.overhead_mb(spec.memory_mb)
        memory_mb += self.backend.disk_cache_mb if spec.disk_mb else 0
        # With every CPU taken it starts no sooner on any other, and its first command will move it anyway.
        anywhere = (
            pin is None and scheduler is not None and not scheduler.policy.has_room and not scheduler.pins[0].mems
        )
        cgroup = self._cgroups.acquire(memory_mb, self.backend.process_limit(spec), pin, anywhere=anywhere)
        launch = Launch(
            name=f"{self.owner.id}-{next(self._numbers)}",
            spec=spec,
            image=image,
            cgroup=cgroup,
            warm=zygote,
            parent=parent.guest if parent else None,
        )
        guest: Guest | None = None
        channel: Channel | None = None
        try:
            if spec.disk_mb:
                cgroup.expect_page_cache()
            guest = await self.backend.start(launch)
            channel = await Channel.over(guest.channel, parent.channel if parent else None)
            self._refuse_if_closed()
            preloaded = frozenset(name.partition(".")[0] for name in preload) if zygote else None
            around = Surroundings(
                self.backend, scheduler, self._sleepers, self._cpu_ids, self.cpu_quota is not None, self._forget
            )
            box = Sandbox(launch, guest, channel, preloaded, around)
            self.grant(box, spec)
            if pin:
                box.place(pin)
        except BaseException:
            if channel:
                channel.close(HostError("The sandbox failed to start."))
            elif guest:
                guest.channel.close()
            try:
                if guest:
                    await guest.stop()
            finally:
                self._cgroups.release(cgroup, reusable=False)
            raise
        self.sandboxes.add(box)
        return box

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise HostError("The host is shutting down.")

    def _forget(self, box: Sandbox) -> None:
        self.sandboxes.discard(box)
        self.disk_guard.discard(box)
        self.images.release(self._images_of.pop(box))
        try:
            self._cgroups.release(box.cgroup, reusable=not box.was_frozen)
        finally:
            self.on_stopped(box)

    def _claim(self, cpus: Collection[int]) -> None:
        if self.claims_cpus and not self.owner.claim_cpus(cpus):
            logger.warning(
                "Another tailcut also runs sandboxes on CPUs %s, so the two will slow each other. "
                "Give each its own with taskset, or share one `tailcut serve`.",
                format_cpu_list(sorted(self.shared_cpus)),
            )

    def _report_unenforced(self) -> None:
        if not self.unenforced:
            if self.estimated:
                logger.warning("%s %s", *self.estimated)
            return
        message = (
            f"Not every cgroup controller is ours to use here. {' '.join(self.unenforced)} "
            "To enforce them, run as root or name a delegated cgroup with --cgroup-parent."
        )
        if self.settings.require_limits:
            raise UnsupportedHostError(f"Limits were required, and can't all be set. {message}")
        logger.warning("%s", " ".join((message, *(self.estimated or ()))))
