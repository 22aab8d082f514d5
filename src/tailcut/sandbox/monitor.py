"""Follows a sandbox for as long as anything runs in it: keeps its totals, and tells the scheduler when it sleeps."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Collection
from typing import NamedTuple

from tailcut.linux.pressure import TICK_S, idle_s
from tailcut.sandbox.backends.base import Guest
from tailcut.sandbox.meter import Meter, has_work, is_blocked
from tailcut.sandbox.reservations import Reservations
from tailcut.scheduling.accounting import RESOLUTION_S, Span
from tailcut.scheduling.policy import LONG_S

# The pause between samples of a sandbox that is awake: the longer it has been so, the longer the pause.
_SHORTEST_PAUSE_S = 0.012
_LONGEST_URGENT_PAUSE_S = 0.025
_LONGEST_PAUSE_S = 0.1
_SWEEP_PAUSE_S = 0.03
# The shares of a CPU that sampling one sandbox, and sweeping all the sleepers, may take.
_SAMPLING_SHARE = 0.05
_SWEEPING_SHARE = 0.01
_BUSY_SHARE = 0.5
_CROWDED_SHARE = 0.3
_WORTH_MOVING_S = 0.04
_SHORTEST_BLOCK_S = 0.002


class Totals(NamedTuple):
    """A monitor's running totals, in seconds.

    Others have used its CPUs for `others_s` at most. `shared_s` is the wall time that it lost, at most, to commands
    that our own scheduler put on its slots. For about `blocked_s` of its sleep, it was blocked in the kernel.
    `commands` is the meter's.
    """

    span: Span
    commands: Span | None
    others_s: float
    shared_s: float
    blocked_s: float


class Sleepers:
    """The sleeping sandboxes of a factory. One timer checks them all, the less often the more there are."""

    def __init__(self) -> None:
        self._monitors: set[Monitor] = set()
        self._timer: asyncio.TimerHandle | None = None

    def add(self, monitor: "Monitor") -> None:
        self._monitors.add(monitor)
        self._timer = self._timer or asyncio.get_running_loop().call_later(_SWEEP_PAUSE_S, self._sweep)

    def discard(self, monitor: "Monitor") -> None:
        self._monitors.discard(monitor)

    def _sweep(self) -> None:
        now, cpu_before = time.monotonic(), time.thread_time()
        try:
            for monitor in list(self._monitors):
                monitor.check_sleeper(now)
        finally:
            pause_s = max(_SWEEP_PAUSE_S, (time.thread_time() - cpu_before) / _SWEEPING_SHARE)
            self._timer = asyncio.get_running_loop().call_later(pause_s, self._sweep) if self._monitors else None


class Monitor:
    """One sandbox's totals. `on_activity` is called after each sample in which it ran.

    `cpus` are those that it may run on. `has_quota` says that a CPU quota may hold it back while they idle.
    """

    def __init__(
        self,
        guest: Guest,
        meter: Meter,
        reservations: Reservations,
        sleepers: Sleepers,
        *,
        cpus: Collection[int],
        has_quota: bool,
        on_activity: Callable[[], None] | None,
    ) -> None:
        self.meter, self.cpus = meter, cpus
        self._active_at = self._frozen_s = 0.0
        self._frozen_at: float | None = None
        self._guest, self._reservations, self._sleepers = guest, reservations, sleepers
        self._has_quota, self._on_activity = has_quota, on_activity
        self._span = Span()
        self._others_s = self._shared_s = self._blocked_s = 0.0
        self._idle_s: float | None = None
        self._sampled_at = self._still_until = self._changed_at = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._running = self._lends_anew = self._is_blocked = False
        self._has_run = guest.runs_when_idle

    @property
    def totals(self) -> Totals:
        """As of the last sample."""
        span = self._span
        if self.meter.pending_s:
            span = span._replace(slack_s=span.slack_s + self.meter.pending_s)
        others_s = math.inf if self._has_quota else self._others_s + 2 * TICK_S * len(self.cpus)  # for rounding
        return Totals(span, self.meter.commands, others_s, self._shared_s, self._blocked_s)

    @property
    def is_frozen(self) -> bool:
        return self._frozen_at is not None

    @property
    def frozen_s(self) -> float:
        """For how long it has been frozen, in all."""
        return self._frozen_s + (0.0 if self._frozen_at is None else time.monotonic() - self._frozen_at)

    def freeze(self) -> None:
        self._frozen_s, self._frozen_at = self.frozen_s, time.monotonic()

    def thaw(self) -> None:
        self._frozen_s, self._frozen_at = self.frozen_s, None
        self.wake()

    def start(self) -> Totals:
        """Call it just before a command starts. Returns the totals to count from."""
        if self._running:
            self.settle()
        else:
            self._sampled_at = time.monotonic()
            self.meter.reset(has_run=self._has_run)
            self._running = self._has_run = True
        self._wake(self._sampled_at)
        return Totals(self._span, self.meter.commands, self._others_s, self._shared_s, self._blocked_s)

    def stop(self) -> None:
        """Call it once nothing runs in the sandbox."""
        self._running = self._is_blocked = False
        self._idle_s = None
        self._sleepers.discard(self)
        self._reservations.end_background()
        if self._timer:
            self._timer.cancel()

    def move(self, cpus: Collection[int]) -> None:
        """Call it before the sandbox moves, since cpu.pressure would average its waits on the old CPUs and the new."""
        if self._running:
            self.settle()
        self.cpus, self._idle_s = cpus, None

    def settle(self) -> None:
        """Brings the totals up to now."""
        if self._running:
            self._sample(time.monotonic())
            if self._idle_s is not None:
                self._count_idle_time()

    def wake(self) -> None:
        """Samples it afresh, as if it had just woken."""
        if self._running:
            self._wake(time.monotonic())

    def asleep_for_s(self) -> float:
        """For how long it has had nothing to run, roughly."""
        self.settle()
        with contextlib.suppress(OSError):
            if not (self._running and has_work(self._guest)):
                return time.monotonic() - self._active_at
        return 0.0

    def check_sleeper(self, now: float) -> None:
        with contextlib.suppress(OSError):  # out of descriptors: the next sweep tries again
            if not (self._is_blocked or self.meter.has_stirred()):
                if not self.meter.is_exact:
                    self._still_until = now
            elif self._sample(now).cpu_s > _BUSY_SHARE * _SWEEP_PAUSE_S * len(self.cpus) or has_work(self._guest):
                self._wake(now)
                self._reservations.report(awake=True, for_s=0.0)
                return
        if self._lends_anew and now - self._changed_at >= LONG_S:
            self._lends_anew = False
            self._reservations.report(awake=False, for_s=LONG_S)

    def _wake(self, now: float) -> None:
        self._sleepers.discard(self)
        self._changed_at = self._active_at = now
        self._sample_in(_SHORTEST_PAUSE_S)

    def _sample_in(self, pause_s: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(pause_s, self._check_awake)

    def _check_awake(self) -> None:
        now, cpu_before = time.monotonic(), time.thread_time()
        span, awake = self._sample(now), True
        with contextlib.suppress(OSError):  # out of descriptors: it keeps its slot
            if self._idle_s is None and (len(self.cpus) > 1 or not self.meter.is_exact):
                self._count_idle_time()
            if span.cpu_s + span.wait_s < _BUSY_SHARE * span.wall_s:
                # With no thread yet, it is waiting for its clone.
                awake = has_work(self._guest) or (self._reservations.commands > 0 and not self._guest.threads())
        if awake:
            urgent = self._on_activity or self._reservations.others_wait or not self.meter.is_exact
            longest_s = _LONGEST_URGENT_PAUSE_S if urgent else _LONGEST_PAUSE_S
            pause_s = min(longest_s, max(_SHORTEST_PAUSE_S, (now - self._changed_at) / 2))
            self._sample_in(max(pause_s, (time.thread_time() - cpu_before) / _SAMPLING_SHARE))
        else:
            self._lends_anew, self._changed_at = True, now
            self._sleepers.add(self)
        # A move costs more than a short command stands to gain.
        crowded = span.wait_s > _CROWDED_SHARE * span.wall_s and now - self._changed_at > _WORTH_MOVING_S
        self._reservations.report(awake=awake, for_s=span.wall_s, crowded=crowded)

    def _sample(self, now: float) -> Span:
        still_s = max(0.0, self._still_until - self._sampled_at)
        wall_s, width = max(0.0, now - self._sampled_at - still_s), len(self.cpus)
        try:
            span = self.meter.read(wall_s, width)
        except OSError:
            span = Span(wall_s, slack_s=wall_s)  # with no descriptor to spare, we can't tell what it did
        self._sampled_at = max(now, self._sampled_at)
        self._span = self._span.plus(span.plus(Span(still_s, asleep_s=still_s)) if still_s else span)
        self._others_s += (wall_s + still_s) * width - span.cpu_s
        if span.wait_s > 0:
            self._shared_s += min(span.wait_s, wall_s * (1 - 1 / self._reservations.sharers))
        self._count_blocked_time(wall_s - span.cpu_s / width - span.wait_s)
        if span.asleep_s < _BUSY_SHARE * wall_s:
            self._active_at = now
        if span.cpu_s and self._on_activity:
            with contextlib.suppress(OSError):
                self._on_activity()
        return span

    def _count_blocked_time(self, asleep_s: float) -> None:
        """A span's sleep counts as blocked if a thread was so at its start or its end."""
        was_blocked, self._is_blocked = self._is_blocked, False
        # It matters only under load, so a quiet host is spared the reading.
        may_be_blocked = was_blocked or (asleep_s > _SHORTEST_BLOCK_S and self._span.wait_s > RESOLUTION_S)
        if may_be_blocked and not self.is_frozen:
            with contextlib.suppress(OSError):
                self._is_blocked = is_blocked(self._guest)
        if was_blocked or self._is_blocked:
            self._blocked_s += max(0.0, asleep_s)

    def _count_idle_time(self) -> None:
        """Time that its CPUs neither idled nor ran it was others'. /proc/stat is long, so this is done seldom."""
        before, self._idle_s = self._idle_s, None
        with contextlib.suppress(OSError):
            self._idle_s = idle_s(self.cpus)
            if before is not None:
                self._others_s -= self._idle_s - before
