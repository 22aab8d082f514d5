"""What a command is charged against its time limit. Pure: it is given the kernel's totals, and keeps no clock.

The charge is the time that the command would have taken on a quiet host: its wall time, less its wait for CPUs that
others held, and for the host's disk. Where the wait isn't known exactly the charge is a range, and two rules decide:

1. A command that used more CPU time than its limit times its `cpus` is never within its limit.
2. Load never puts a command over its limit: it is over only if the least that it could have taken is.

Between the two there is no verdict. The rules hold to RESOLUTION_S, and take a CPU to be as fast under load as not.
"""

import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

# The kernel counts CPU time and pressure in ticks of up to 10 ms, at each end of a span.
RESOLUTION_S = 0.03
_CEILING_FACTOR = 10
_CEILING_MARGIN_S = 10.0
_DEVIATIONS = 3

Verdict = Literal["within", "over", "unknown"]


class Span(NamedTuple):
    """What a sandbox did for `wall_s` seconds. Spans add up field by field.

    `wait_s` is how long it was most likely kept from a CPU, and `slack_s` how much longer it may have been. Where
    `wait_s` comes from samples, `variance` is that estimate's. For `asleep_s`, at least, it had nothing to run,
    and of that it waited `io_s` for a disk.
    """

    wall_s: float = 0.0
    cpu_s: float = 0.0
    wait_s: float = 0.0
    slack_s: float = 0.0
    variance: float = 0.0
    asleep_s: float = 0.0
    io_s: float = 0.0

    def plus(self, other: "Span") -> "Span":
        return Span(*map(float.__add__, self, other))

    def minus(self, other: "Span") -> "Span":
        return Span(*map(float.__sub__, self, other))


def pressure_span(wall_s: float, cpu_s: float, some_s: float, full_s: float, width: int, io_s: float = 0.0) -> Span:
    """A span on `width` CPUs, from the growth of a cgroup's cpu.pressure, and of io.pressure's "full".

    `full_s` is the time in which it had threads to run and none ran. On one CPU that is its wait, exactly, and leaves
    out the wait behind its own threads. On several, two of its threads may share a CPU because others hold the rest, so
    any wait may be due to load: `some_s`. The kernel gives the CPUs' mean, weighted by how long it had work on each
    (collect_percpu_times in kernel/sched/psi.c), and the Cauchy-Schwarz inequality bounds their sum from that.
    """
    if width == 1:
        return Span(wall_s, cpu_s, full_s, 0.0, 0.0, max(0.0, wall_s - cpu_s - full_s), io_s)

    def most_in_all(mean_s: float) -> float:
        return (width * mean_s + math.sqrt((width * mean_s) ** 2 + 4 * width * mean_s * cpu_s)) / 2

    asleep_s = max(0.0, wall_s - cpu_s - most_in_all(full_s))
    # The mean halves the wait of a thread that moves between two CPUs. But work takes no longer than in series.
    wait_s = max(some_s, wall_s - cpu_s - asleep_s)
    return Span(wall_s, cpu_s, wait_s, max(0.0, min(most_in_all(some_s), wall_s) - wait_s), 0.0, asleep_s, io_s)


def sampled_span(wall_s: float, cpu_s: float, width: int, *, runnable: bool) -> Span:
    """A span of which only the end was seen: the sandbox had something to run then, or it had not."""
    return Span(wall_s, cpu_s, wall_s * runnable - min(wall_s, cpu_s / width), 0.0, wall_s**2 / 4, 0.0)


@dataclass(frozen=True, slots=True, kw_only=True)
class Charge:
    """A command's time so far, in seconds: it is `likely_s`, and no less than `least_s`. It waited for `wait_s`."""

    least_s: float
    likely_s: float
    wait_s: float

    def verdict(self, limit_s: float) -> Verdict:
        if self.likely_s <= limit_s:
            return "within"
        return "over" if self.least_s > limit_s - RESOLUTION_S else "unknown"


def charge(
    span: Span,
    *,
    elapsed_s: float,
    cpu_s: float,
    cpus: int,
    width: int,
    excused_s: float = 0.0,
    longest_thread_s: float = 0.0,
    others_s: float = math.inf,
    init_wait_s: float = 0.0,
    blocked_s: float = 0.0,
) -> Charge:
    """For a command that asked for `cpus`, had `width` of them, and used `cpu_s` in `elapsed_s`.

    `span` is its sandbox's, over a time that takes in the command's. For `excused_s` it waited for the host to take its
    output or to bring its input. Others used its CPUs for `others_s` at most, and so can't have delayed it for longer.
    Where the span leaves out the init's waits, those held the command up for `init_wait_s` at most.
    For `blocked_s` of its sleep it was blocked in the kernel.
    """
    room_s = max(0.0, min(others_s, span.wall_s - span.cpu_s / width - span.asleep_s))
    wait_s = min(room_s, max(0.0, span.wait_s))
    most_wait_s = min(room_s, max(wait_s, span.wait_s + span.slack_s + _DEVIATIONS * math.sqrt(abs(span.variance))))
    # The kernel can't say whose I/O a thread waited behind, so none of that wait is charged.
    own_s = elapsed_s - excused_s - init_wait_s - min(span.io_s, span.asleep_s)
    asleep_s = max(0.0, span.asleep_s - max(0.0, span.wall_s - own_s))
    work_s = max(cpu_s / width, longest_thread_s)
    # It may have waited for a lock whose holder the same load kept from a CPU. Its own wait bounds that doubt, so that
    # a command can't escape its timeout on a quiet host by blocking.
    lock_s = min(wait_s, max(0.0, blocked_s - span.io_s))
    least_asleep_s = max(0.0, asleep_s - lock_s)
    # On several CPUs, load may have pulled apart a sleep and some work that would have overlapped.
    busy_or_asleep_s = least_asleep_s + work_s if width == 1 else max(least_asleep_s, work_s)
    least_s = max(cpu_s / cpus, own_s - most_wait_s - lock_s, busy_or_asleep_s)
    likely_s = max(least_s, own_s - wait_s, asleep_s + work_s)
    return Charge(least_s=least_s, likely_s=likely_s, wait_s=wait_s + init_wait_s)


def after_early_wait(span: Span, early_s: float) -> Span:
    """The span of a command that waited `early_s` for a CPU before its own time began.

    That wait stays in doubt: it may have been on another CPU, and then cpu.pressure has only a part of it.
    """
    early_s = max(0.0, min(early_s, span.wait_s))
    return span._replace(wait_s=span.wait_s - early_s, slack_s=span.slack_s + early_s)


def tighter(one: Charge, other: Charge) -> Charge:
    """Of two charges for one command, each of which takes off all that load cost it, and maybe more."""
    return Charge(
        least_s=max(one.least_s, other.least_s),
        likely_s=max(one.likely_s, other.likely_s),
        wait_s=min(one.wait_s, other.wait_s),
    )


def ceiling_s(limit_s: float) -> float:
    """The wall time after which the host gives a command up, with no verdict."""
    return _CEILING_FACTOR * limit_s + _CEILING_MARGIN_S
