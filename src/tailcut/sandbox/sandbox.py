"""One live sandbox, on either back end. Commands, their limits and their outcomes exist here, once."""

import asyncio
import contextlib
import functools
import time
import weakref
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from tailcut.api.engine import OutputHandler
from tailcut.api.errors import HostError, SandboxGoneError, TailcutError, TooLargeError
from tailcut.api.limits import MAX_FILE_BYTES, MIB, check_user
from tailcut.api.network import NetworkFailure
from tailcut.api.privileges import Privileges
from tailcut.api.results import Result
from tailcut.api.sandboxes import Command, FileEntry
from tailcut.linux.cgroup import OomCounts
from tailcut.linux.pin import Pin
from tailcut.sandbox import commands, memory, users
from tailcut.sandbox.backends.base import Backend, Guest, Launch
from tailcut.sandbox.channel import Channel, Process
from tailcut.sandbox.files import Files
from tailcut.sandbox.meter import PressureMeter, ThreadMeter, has_work
from tailcut.sandbox.monitor import Monitor, Sleepers
from tailcut.sandbox.outcome import outcome_of
from tailcut.sandbox.protocol import Kind, Start, Usage, frame
from tailcut.sandbox.reservations import Reservations
from tailcut.sandbox.shell import Shells
from tailcut.sandbox.watch import Watch
from tailcut.scheduling.scheduler import Reservation, Scheduler

if TYPE_CHECKING:
    from tailcut.network.gateway import Gateway

_MOST_NETWORK_FAILURES = 100
_FILE_TIMEOUT_S = 300.0
_KILLED = 128 + 9
_NO_CAP = 1 << 62
_IDLE_SAMPLES = 3
_IDLE_PAUSE_S = 0.01

# Not one sandbox's, since a process's peer is in another.
_watches: "weakref.WeakKeyDictionary[Process, Watch]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True, slots=True)
class Ended:
    """A result, and the init's own account of it; the init gives none if it died with the command."""

    result: Result
    exit: Usage | None


class Surroundings(NamedTuple):
    """What a sandbox has of its factory. `cpus` are the host's, which it runs on until it is placed."""

    backend: Backend
    scheduler: Scheduler | None
    sleepers: Sleepers
    cpus: tuple[int, ...]
    has_quota: bool
    on_stopped: Callable[["Sandbox"], None]


class Sandbox:
    """A started sandbox, which runs commands and moves files until it is destroyed.

    `preloaded` names its zygote's imports, and is None where it has no zygote. `lent_env` has the host's mirror and
    certificate settings while it has a network.
    """

    def __init__(
        self, launch: Launch, guest: Guest, channel: Channel, preloaded: frozenset[str] | None, around: Surroundings
    ) -> None:
        self.name, self.spec, self.image, self.cgroup = launch.name, launch.spec, launch.image, launch.cgroup
        self.guest, self.channel, self.scheduler, self.preloaded = guest, channel, around.scheduler, preloaded
        self.pin: Pin | None = None
        self.privileges: Privileges = "root"
        self._backend, self._on_stopped = around.backend, around.on_stopped
        self._reservations = Reservations(around.scheduler, self.spec.cpus, self._follow)
        self._polled_limit = memory.PolledLimit(guest, self.spec.memory_mb * 1024)
        counters = self.cgroup.counters
        self._monitor = Monitor(
            guest,
            PressureMeter(guest, counters) if counters and counters.has_pressure else ThreadMeter(guest, counters),
            self._reservations,
            around.sleepers,
            cpus=around.cpus,
            has_quota=around.has_quota,
            on_activity=self._poll_memory if guest.polls_memory else None,
        )
        self._ooms_before: dict[Process, OomCounts] = {}
        self.shells = Shells(self.image.workdir, self.spec.processes, self.image.shell_states)
        self.gateway: Gateway | None = None
        self.network_lock = asyncio.Lock()
        self.lent_env: Mapping[str, str] = {}
        self._network_failures: dict[Process, dict[NetworkFailure, None]] = {}
        self.was_frozen = False
        self._thawed: asyncio.Event | None = None
        self._gone: SandboxGoneError | None = None
        self._destruction: asyncio.Future[None] | None = None
        self._clock_offset_ns: int | None = None

    @property
    def alive(self) -> bool:
        return not self.channel.lost.done()

    async def run(
        self,
        command: Command,
        on_output: OutputHandler | None = None,
        on_start: Callable[[Process], None] | None = None,
        *,
        has_lock: bool = False,
    ) -> Result:
        """Waits for a reservation, and runs a caller's command on it. `has_lock` says that the shells' is held."""
        arrived = time.monotonic()
        start = await self.start_for(command)
        cap = _NO_CAP if start.live_input else command.max_output_bytes
        async with (
            self.shells.lock if command.in_shell and not has_lock else contextlib.nullcontext(),
            self.reservation() as reservation,
        ):
            await self.until_thawed()
            queue_s = time.monotonic() - arrived
            if command.in_shell:
                start = self.shells.call(command, start)
            with self.following(reservation):
                process = self.spawn(start, cap, on_output)
                if on_start:
                    on_start(process)
                result = (await self.supervise(process, time.monotonic(), command.timeout)).result
            if command.in_shell:
                self.shells.note_status(start, result.exit_code)
        return replace(result, queue_s=queue_s)

    async def files(self, user: str | None = None) -> Files:
        """Its file calls, with the rights of `user` or of root. "+USER" has root's, and owns what is new."""
        keeps_rights = isinstance(user, str) and user.startswith("+")
        found = await self._user(user[1:] if user and keeps_rights else user)
        return Files(functools.partial(self._transfer, found, keeps_rights), self.image.workdir)

    async def put(self, entries: Sequence[FileEntry]) -> None:
        await (await self.files()).put(entries)

    async def read(self, path: str, max_bytes: int = MAX_FILE_BYTES) -> bytes:
        return await (await self.files()).read(path, max_bytes)

    async def read_tree(self, path: str, max_bytes: int = MAX_FILE_BYTES) -> list[FileEntry]:
        return await (await self.files()).read_tree(path, max_bytes)

    def note_failure(self, failure: NetworkFailure) -> None:
        """Adds it to the result of each command that is running."""
        for failures in self._network_failures.values():
            if len(failures) < _MOST_NETWORK_FAILURES:
                failures[failure] = None

    async def freeze(self) -> None:
        """Returns once every process is still. Their time limits stop, and new commands wait for `thaw`."""
        self.was_frozen, self._thawed = True, self._thawed or asyncio.Event()
        self._monitor.freeze()
        await self._tell(Kind.FREEZE, b"1")

    def thaw(self) -> None:
        if self._thawed:
            self.channel.send(frame(Kind.FREEZE))
            self._monitor.thaw()
            self._thawed.set()
            self._thawed = None

    async def until_thawed(self) -> None:
        while self._thawed and self._destruction is None:
            await self._thawed.wait()

    async def suspend(self) -> None:
        """Saves a frozen microVM and ends its VMM. If that fails, the sandbox is lost."""
        with self._ending_on_failure():
            await self.channel.detach()
            await self.guest.suspend()

    async def resume(self) -> None:
        """Undoes `suspend`."""
        with self._ending_on_failure():
            await self.channel.attach(await self.guest.resume())
            pin, self.pin, self._clock_offset_ns = self.pin, None, None
            if pin:
                self.place(pin)

    def inherit(self, parent: "Sandbox") -> None:
        """Takes over what the host knew of the microVM that this one is a clone of."""
        self.privileges, self.preloaded, self.lent_env = parent.privileges, parent.preloaded, parent.lent_env
        self.shells.inherit(parent.shells)
        self._thawed = asyncio.Event()

    @contextlib.contextmanager
    def _ending_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (HostError, OSError) as error:
            self.channel.close(lost := HostError(f"The sandbox was lost on its way to or from a snapshot: {error}"))
            raise lost from error

    async def kill_everything(self) -> None:
        await self._tell(Kind.KILL_ALL)

    def memory(self) -> memory.MemoryUse:
        return memory.memory_use(self.guest)

    async def clock_offset_ns(self) -> int:
        """The guest's monotonic clock less the host's."""
        if self._clock_offset_ns is None:
            self._clock_offset_ns = await self.guest.clock_offset_ns(self.channel)
        return self._clock_offset_ns

    def destroy(self) -> Awaitable[None]:
        """Begins at once, and finishes even if nobody waits. Can be called again."""
        if self._destruction is None:
            self._gone = self._gone or (SandboxGoneError("The sandbox was closed.") if self.alive else None)
            self.channel.close(HostError("The sandbox was closed."))
            self._monitor.stop()
            if self._thawed:
                self._thawed.set()
            self._destruction = asyncio.ensure_future(self._stop())
        return asyncio.shield(self._destruction)

    def end(self, reason: SandboxGoneError) -> None:
        """Destroys it for something that it did. Calls in progress, and later ones, raise `reason`."""
        self._gone = self._gone or reason
        self.destroy()

    def place(self, pin: Pin) -> None:
        pin = self._backend.placeable(pin)
        if pin != self.pin and self._destruction is None:
            self._monitor.move({*pin.cpus, *pin.vmm_cpus})
            self.cgroup.place(pin)
            self.guest.place(pin, self.channel)
            self.pin = pin

    def reservation(self) -> contextlib.AbstractAsyncContextManager[Reservation | None]:
        """A place in the queue for this sandbox's next command, or None where nothing is scheduled."""
        return self._reservations.request()

    async def start_for(self, command: Command) -> Start:
        user = await self._user(self.image.user if command.user is None else command.user)
        return commands.start_for(command, self.image, user, self.lent_env)

    async def execute(
        self,
        start: Start,
        timeout: float,
        cap: int,
        reservation: Reservation | None,
        on_output: OutputHandler | None = None,
    ) -> Result:
        """Runs one process to its end, with `timeout` seconds and `cap` bytes for each of its two streams."""
        with self.following(reservation):
            process = self.spawn(start, cap, on_output)
            return (await self.supervise(process, time.monotonic(), timeout)).result

    def following(self, reservation: Reservation | None) -> contextlib.AbstractContextManager[None]:
        """Moves onto the reservation's CPUs, and with it. Commands that overlap share the CPUs of the newest."""
        return self._reservations.following(reservation)

    def spawn(self, start: Start, cap: int, on_output: OutputHandler | None = None, *, held: bool = False) -> Process:
        """Starts a process, which the caller must `supervise`. One that is `held` waits for `go`."""
        if self._gone:
            raise self._gone
        # Input is held in the sandbox's memory, beside the files that it may become.
        size = len(start.script) + (0 if start.live_input else len(start.stdin))
        if size > self.spec.memory_mb * MIB * 7 // 16:
            raise TooLargeError(
                f"{size} bytes of input or files won't fit at once in a sandbox of {self.spec.memory_mb} "
                "MiB. Raise memory_mb, or put them in the image."
            )
        if start.privileged is None:
            start = replace(start, privileged=self.privileges == "root")
        ooms = self._oom_counts()
        watch = Watch(self.guest, self._monitor, self.spec.cpus, scheduled=self.scheduler is not None)
        if not held and self.alive:
            watch.start()
        process = self.channel.start(start, cap, on_output, held=held, max_processes=self.guest.process_rlimit)
        self._ooms_before[process], _watches[process] = ooms, watch
        if self.gateway:
            self._network_failures[process] = {}
        self._reservations.commands += 1
        return process

    def go(self, process: Process, guest_ns: int) -> None:
        """Lets a held process begin, at that time on the guest's clock."""
        if self.alive:
            _watches[process].start()
        process.go(guest_ns)

    async def supervise(
        self,
        process: Process,
        began: float,
        timeout: float,
        *,
        peer: Process | None = None,
    ) -> Ended:
        """Waits for a process that began at `began`, holds it to `timeout` seconds, and says what became of it.

        `peer` is the process, in any sandbox, whose output is this one's live input.
        Raises `HostError` if the host failed it, or can't tell what it did.
        """
        watch, how = _watches[process], None
        watch.enforce(process, began, timeout, None if peer is None else _watches[peer])
        try:
            how = await process.ended
            wall_s = time.monotonic() - began
            if isinstance(how, HostError) and not self._gone and (console := await self.guest.last_words()):
                how = HostError(f"{how} Its console said:\n{console}")
            return self._ended(process, how, watch, wall_s)
        except asyncio.CancelledError:
            process.stop("failed")
            raise
        finally:
            watch.stop()
            del self._ooms_before[process]
            self._network_failures.pop(process, None)
            self._reservations.commands -= 1
            left_nothing = isinstance(how, Usage) and not how.has_leftovers and not self._reservations.commands
            if left_nothing or not self.alive:
                self._monitor.stop()
            else:
                # An older command's reservation may take over, and must hear what the sandbox does now.
                self._monitor.wake()

    async def until_idle(self, process: Process) -> None:
        """Returns once the process has ended, or has taken what input it will and the sandbox has nothing to run."""
        quiet_samples, fed_at = 0, None
        while quiet_samples < _IDLE_SAMPLES and not process.ended.done():
            if fed_at != process.fed_at:
                quiet_samples, fed_at = 0, process.fed_at
                await self.channel.ping()
            await asyncio.sleep(_IDLE_PAUSE_S)
            # With no thread, it is yet to start or its exit is on the way.
            busy = not self.alive or has_work(self.guest) or not self.guest.threads()
            quiet_samples = 0 if busy else quiet_samples + 1

    def _ended(self, process: Process, how: Usage | Exception, watch: Watch, wall_s: float) -> Ended:
        if self._gone:
            raise self._gone
        if self.guest.disk:
            self.guest.disk.check()
        if not isinstance(how, Usage | HostError):
            raise how
        before, after = self._ooms_before[process], self._oom_counts()
        at_limit = after.kills > before.kills and self.guest.met_memory_limit(before, after)
        streams = bytes(process.output["stdout"]), bytes(process.output["stderr"])
        if isinstance(how, HostError):
            if not at_limit:
                raise HostError(str(how))
            self._gone = SandboxGoneError("The sandbox ran out of memory and died. Open one with more memory_mb.")
            result = Result(
                outcome="out_of_memory",
                exit_code=_KILLED,
                stdout_bytes=streams[0],
                stderr_bytes=streams[1],
                wall_s=wall_s,
                backend=self._backend.name,
            )
            return Ended(result, None)
        wall_s, (charge, cpu_s) = watch.elapsed_s(how), watch.account(how)
        outcome = outcome_of(
            how.code,
            stopped_for=process.stopped_for,
            time=watch.verdict or charge.verdict(watch.limit_s),
            met_memory_limit=at_limit or how.oom_kills > 0,
            passed_memory_limit=self.guest.polls_memory and self._polled_limit.was_passed(how.peak_rss_kib),
            killed_by_host=after.kills > before.kills and not at_limit,
        )
        contended_s = charge.wait_s
        if not (self.scheduler and self._monitor.meter.is_exact):
            contended_s = max(contended_s, self.guest.host_wait_ns(how) / 1e9)
        result = Result(
            outcome=outcome,
            # The program may have ended by itself, past a limit.
            exit_code=how.code or (0 if outcome == "ok" else _KILLED),
            stdout_bytes=streams[0],
            stderr_bytes=streams[1],
            wall_s=wall_s,
            cpu_s=cpu_s,
            contended_s=max(0.0, min(contended_s, wall_s - cpu_s / self.spec.cpus)),
            peak_rss_kib=how.peak_rss_kib,
            network_failures=tuple(self._network_failures.get(process, ())),
            backend=self._backend.name,
        )
        return Ended(result, how)

    async def _tell(self, kind: Kind, payload: bytes = b"") -> None:
        """Returns once the init has obeyed."""
        if self._gone:
            raise self._gone
        self.channel.send(frame(kind, 0, payload))
        await self.channel.ping()

    def _oom_counts(self) -> OomCounts:
        # Once it is destroyed, its cgroup may be another sandbox's.
        return self.cgroup.oom_counts() if self._destruction is None else OomCounts(0, 0)

    def _follow(self, pin: Pin) -> None:
        try:
            self.place(pin)
        except (TailcutError, OSError) as error:
            self.channel.close(HostError(f"The sandbox could not be moved to its CPUs: {error}"))

    def _poll_memory(self) -> None:
        if pid := self._polled_limit.process_to_kill():
            self.channel.evict(pid)

    async def _user(self, name: str | None) -> users.User | None:
        """None for root."""
        check_user(name)
        if name is None or name in ("root", "0"):
            return None
        user = users.find_user(name, await self._read_or_empty("/etc/passwd"), await self._read_or_empty("/etc/group"))
        if max(user.uid, user.gid) >= self.guest.id_count:
            raise users.only_root(user.name)
        return user

    async def _read_or_empty(self, path: str) -> bytes:
        try:
            return await self.read(path, MIB)
        except (OSError, TooLargeError):
            return b""

    async def _transfer(self, user: users.User | None, keeps_rights: bool, start: Start, cap: int) -> Result:
        """Files move by builtin commands, which take no reservation: they are brief, and their caller is waiting."""
        await self.until_thawed()
        # What goes to a disk need not fit in memory first.
        start = replace(start, live_input=True) if self.spec.disk_mb and len(start.stdin) > MIB else start
        process = self.spawn(commands.as_user(replace(start, keeps_rights=True) if keeps_rights else start, user), cap)
        process.close_stdin()
        return (await self.supervise(process, time.monotonic(), _FILE_TIMEOUT_S)).result

    async def _stop(self) -> None:
        if self.gateway:
            await self.gateway.aclose()
        await self.guest.stop()
        self._on_stopped(self)
