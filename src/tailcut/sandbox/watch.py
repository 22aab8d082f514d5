"""Holds one running command to its time limit, by the rules of scheduling/accounting.py.

The verdict comes from totals that the kernel and the init keep, so it is the same however late the host reads them.
"""

import asyncio
import functools
import time

from tailcut.sandbox.backends.base import Guest
from tailcut.sandbox.channel import Process
from tailcut.sandbox.monitor import Monitor, Totals
from tailcut.sandbox.protocol import Usage
from tailcut.scheduling import accounting
from tailcut.scheduling.accounting import Charge, Span, Verdict

_SHORTEST_PAUSE_S = 0.01
_FROZEN_PAUSE_S = 0.25


class Watch:
    """A command's clock, from just before its start. Unless it is `scheduled`, its limit is plain wall time.

    `verdict` is set once it has been killed: over its limit, or unknown at the ceiling.
    """

    def __init__(self, guest: Guest, monitor: Monitor, cpus: int, *, scheduled: bool) -> None:
        self.verdict: Verdict | None = None
        self.limit_s = self._began = 0.0
        self._guest, self._monitor = guest, monitor
        self._cpus, self._scheduled = cpus, scheduled
        self._was_born_frozen, self._frozen_before_s = monitor.is_frozen, monitor.frozen_s
        self._before: Totals | None = None
        self._process: Process | None = None
        self._peer: Watch | None = None
        self._timer: asyncio.TimerHandle | None = None

    def start(self) -> None:
        if self._before is None and (self._scheduled or self._guest.polls_memory):
            self._before = self._monitor.start()

    def enforce(self, process: Process, began: float, limit_s: float, peer: "Watch | None") -> None:
        """Kills it once it is over its limit. It isn't charged while it waits for input that `peer` is working on."""
        self._process, self._began, self.limit_s, self._peer = process, began, limit_s, peer
        self._check_in(began + limit_s - time.monotonic())

    def stop(self) -> None:
        self._process = self._peer = None
        if self._timer:
            self._timer.cancel()

    def elapsed_s(self, usage: Usage) -> float:
        return max(0.0, min(time.monotonic() - self._began, (usage.finish_ns - usage.start_ns) / 1e9))

    def account(self, usage: Usage) -> tuple[Charge, float]:
        """Its charge, and its CPU time in seconds."""
        elapsed_s, monitor = self.elapsed_s(usage), self._monitor
        width, others_s, blocked_s = len(monitor.cpus), 0.0, 0.0
        span, commands = Span(elapsed_s), None
        if self._scheduled and self._before:
            # Wall time within the limit needs no closer account.
            if monitor.meter.is_exact or elapsed_s > self.limit_s:
                monitor.settle()
                usage = self._guest.seen_from_host(usage, monitor.totals.span.cpu_s - self._before.span.cpu_s)
            now = monitor.totals
            span, others_s = now.span.minus(self._before.span), now.others_s - self._before.others_s
            blocked_s = now.blocked_s - self._before.blocked_s
            if now.commands and self._before.commands:
                span, commands = (
                    accounting.after_early_wait(whole, usage.early_wait_ns / 1e9)
                    for whole in (span, now.commands.minus(self._before.commands))
                )
            if usage.lone_wait_ns is not None:
                span, others_s = Span(elapsed_s, usage.cpu_ns / 1e9, usage.lone_wait_ns / 1e9), elapsed_s
        cpu_s = usage.cpu_ns / 1e9
        charge = functools.partial(
            accounting.charge,
            elapsed_s=elapsed_s,
            cpu_s=cpu_s,
            cpus=self._cpus,
            width=width,
            excused_s=usage.excused_ns / 1e9 + self._awaited_peer_s(usage),
            longest_thread_s=usage.longest_thread_ns / 1e9,
            others_s=others_s,
            blocked_s=blocked_s,
        )
        if commands is None:
            return charge(span), cpu_s
        # The first takes off the init's waits that held nobody up, and the second twice those beside a command's own.
        return accounting.tighter(charge(span), charge(commands, init_wait_s=usage.init_wait_ns / 1e9)), cpu_s

    def _awaited_peer_s(self, usage: Usage) -> float:
        """Its present wait for input, up to the time since which the peer has been asleep too."""
        if self._peer is None or not usage.unanswered_ns:
            return 0.0
        peer = self._peer
        fed_at = peer._process.fed_at if peer._process else 0.0
        asleep_s = min(peer._monitor.asleep_for_s(), time.monotonic() - fed_at)
        return max(0.0, usage.unanswered_ns / 1e9 - asleep_s)

    def _is_frozen(self) -> bool:
        """The init excuses that time only as it ends. What is started meanwhile, to read the files, runs."""
        return self._monitor.is_frozen and not self._was_born_frozen

    def _check_in(self, pause_s: float) -> None:
        self._timer = asyncio.get_running_loop().call_later(pause_s, self._sample)

    def _sample(self) -> None:
        if self._is_frozen():
            self._check_in(_FROZEN_PAUSE_S)
        elif self._process:
            self._process.sample(self._check, with_threads=len(self._monitor.cpus) > 1)

    def _check(self, usage: Usage) -> None:
        if self._process is None:
            return
        if self._is_frozen():
            self._check_in(_FROZEN_PAUSE_S)
            return
        left_s = self.limit_s - self.account(usage)[0].least_s
        # Sharing a slot with our own commands is queueing, which has no ceiling.
        shared_s = self._monitor.totals.shared_s - self._before.shared_s if self._before else 0.0
        ceiling_s = accounting.ceiling_s(self.limit_s) + shared_s + (self._peer.limit_s if self._peer else 0.0)
        ceiling_s += self._monitor.frozen_s - self._frozen_before_s
        until_ceiling_s = self._began + ceiling_s - time.monotonic()
        if left_s < 0 or until_ceiling_s < 0:
            self.verdict = "over" if left_s < 0 else "unknown"
            self._process.stop("timeout")
        else:
            self._check_in(max(_SHORTEST_PAUSE_S, min(left_s, until_ceiling_s)))
