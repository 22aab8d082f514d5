"""The wall in a series of rising loads, and its cause. The rule is the density sweep's."""

import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from tailcut.api.wall import SLOWDOWN_LINE
from tailcut.measure.analysis.stats import Resampler
from tailcut.measure.analysis.wall import FAILURES, Crossing, Evidence, Rule, find_wall
from tailcut.measure.load import figures
from tailcut.measure.load.rollouts import Rollout
from tailcut.measure.records import percentile

Cause = Literal["cpu", "overhead", "work", "places", "failures"]

CAUSES: Mapping[Cause, str] = {
    "cpu": "waiting for a CPU",
    "overhead": "tailcut's own overhead, in calls and in starting and ending sandboxes",
    "work": "the work itself running slower, as it does when it waits for a disk or shares a cache",
    "places": "waiting for one of the places that memory and --max-alive allow",
    "failures": "rollouts that fail",
}
KEPT_UP_SHARE = 0.95

# Below this share of the vCPUs, the work can't be what fills a full host.
_WORKS_SHARE = 0.5
# From this share on, the work and tailcut together leave no vCPU idle.
_FULL_SHARE = 0.7
_PARTS: Mapping[Cause, Callable[[Rollout], float]] = {
    "cpu": lambda each: each.queue_us + each.contended_us,
    "work": lambda each: each.running_us - each.contended_us,
    "overhead": lambda each: each.latency_us - each.wait_us - each.model_us - each.queue_us - each.running_us,
}


def finished_share(rollouts: Sequence[Rollout]) -> float:
    """Of an open loop's rate. A backlog shows as latency that grows from the early arrivals to the late."""
    if len(timed := [rollout for rollout in rollouts if rollout.is_timed]) < 2:
        return 0.0
    halves = timed[: len(timed) // 2], timed[len(timed) // 2 :]
    early_us, late_us = (percentile([each.arrival_us for each in half], 50) for half in halves)
    before_us, after_us = (percentile([each.latency_us - each.model_us for each in half], 50) for half in halves)
    return len(timed) / len(rollouts) * (late_us - early_us) / (late_us - early_us + max(0.0, after_us - before_us))


@dataclass(frozen=True, slots=True)
class Level:
    """The rollouts at one load: a rate of arrivals, or a number that are alive."""

    load: float
    is_rate: bool
    rollouts: Sequence[Rollout]

    @property
    def timed(self) -> list[Rollout]:
        return [rollout for rollout in self.rollouts if rollout.is_timed]

    @property
    def throughput(self) -> float:
        """Rollouts a second. A closed loop's is by Little's law."""
        if self.is_rate or not self.timed:
            return self.load * finished_share(self.rollouts)
        return self.load * 1e6 / statistics.fmean(each.latency_us + each.destroy_us for each in self.timed)


class Judge:
    """Holds each level against the same rollouts run `alone`, with no model's waits.

    A rollout's slowdown is its time over what it would take alone, with its model's waits in both: they are part of
    the step that a trainer waits for.
    """

    def __init__(self, alone: Sequence[Rollout], vcpus: int, *, is_scheduled: bool = True) -> None:
        self._alone, self._vcpus, self._is_scheduled = alone, vcpus, is_scheduled
        self._timed = [rollout for rollout in alone if rollout.is_timed]
        by_task = defaultdict(list)
        for rollout in self._timed:
            by_task[rollout.task].append(rollout.latency_us)
        self._usual_us = {task: statistics.median(times) for task, times in by_task.items()}

    def cell(self, level: Level) -> dict[str, Any]:
        slowdowns = self._slowdowns(level.timed)
        return {
            "rate" if level.is_rate else "live": level.load,
            "per_vcpu": round(level.load / self._vcpus, 2),
            "achieved_rate": round(level.throughput, 2),
            "samples": len(level.timed),
            "failed": sum(rollout.status != "ok" for rollout in level.rollouts),
            **figures.percentiles("", [rollout.latency_us for rollout in level.timed]),
            **{f"slowdown_p{at}": round(percentile(slowdowns, at), 2) if slowdowns else None for at in (50, 99)},
            "work_cpu_share": round(self._cpu_share(level), 2),
            **{f"{name}_mean_us": round(_mean(level.timed, part), 1) for name, part in _PARTS.items()},
        }

    def is_far_past(self, level: Level) -> bool:
        """Whether a heavier load could only say the same."""
        slowdowns = self._slowdowns(level.timed)
        return not slowdowns or percentile(slowdowns, 50) > SLOWDOWN_LINE**2 or self._is_behind(level)

    def verdict(self, levels: Sequence[Level]) -> dict[str, Any]:
        crossings = [self._crossings(level) for level in levels]
        at = find_wall(crossings)
        fits = next(reversed(levels[:at]), None)
        found = {"recommended": fits and fits.load, "recommended_per_vcpu": fits and round(fits.load / self._vcpus, 2)}
        if at is None:
            reason = f"No wall up to {self._in_words(levels[-1])}. Try more."
            return found | {"wall": None, "cause": None, "reason": reason}
        wall = levels[at]
        cause = self._cause(wall, crossings[at])
        reason = (
            f"The wall is at {self._in_words(wall)}: {self._sign(wall, crossings[at])}. The cause is {CAUSES[cause]}: "
            f"the work uses {self._cpu_share(wall):.0%} of the vCPUs. "
        )
        reason += f"Use {self._in_words(fits)}." if fits else "Try less."
        return found | {"wall": wall.load, "cause": cause, "reason": reason}

    def _in_words(self, level: Level) -> str:
        unit = "rollouts a second" if level.is_rate else "live"
        return f"{level.load:g} {unit} ({level.load / self._vcpus:.3g} per vCPU)"

    def _sign(self, level: Level, crossings: Sequence[Crossing]) -> str:
        if self._is_behind(level):
            return f"the host finishes only {level.throughput:.3g} a second"
        sign = str(next(crossing for crossing in crossings if crossing.certain))
        return sign.replace("the lowest density's", "that alone").replace("at the lowest density", "alone")

    def _is_behind(self, level: Level) -> bool:
        return level.is_rate and finished_share(level.rollouts) < KEPT_UP_SHARE

    def _slowdowns(self, rollouts: Sequence[Rollout]) -> list[float]:
        known = (each for each in rollouts if each.task in self._usual_us)
        return [each.latency_us / (self._usual_us[each.task] + each.model_us) for each in known]

    def _crossings(self, level: Level) -> list[Crossing]:
        # The host's noise is a smaller share of a rollout that also waits for its model.
        model_us = _mean(level.timed, lambda each: each.model_us)
        alone = [(each.latency_us + model_us) / (self._usual_us[each.task] + model_us) for each in self._timed]
        rule = Rule(_evidence(alone, self._alone))
        behind = [Crossing("rate", level.throughput, level.load, certain=True)] if self._is_behind(level) else []
        return [*rule.crossings(_evidence(self._slowdowns(level.timed), level.rollouts)), *behind]

    def _cpu_share(self, level: Level) -> float:
        return level.throughput * _mean(level.timed, lambda each: each.cpu_us) / 1e6 / self._vcpus

    def _cause(self, level: Level, crossings: Sequence[Crossing]) -> Cause:
        if any(crossing.figure == FAILURES and crossing.certain for crossing in crossings):
            return "failures"
        growth = {name: _mean(level.timed, part) - _mean(self._timed, part) for name, part in _PARTS.items()}
        grown = max(growth, key=growth.__getitem__)
        is_slower = sum(growth.values()) > (SLOWDOWN_LINE - 1) * _mean(self._timed, lambda each: each.latency_us)
        if not is_slower and _mean(level.timed, lambda each: each.wait_us) > growth[grown]:
            return "places"
        if grown == "work" and not self._is_queueing_for_cpus(level, growth["work"]):
            return grown
        if self._cpu_share(level) >= _WORKS_SHARE:
            return "cpu"
        wanted_us = _mean(level.timed, lambda each: _PARTS["cpu"](each) + _PARTS["overhead"](each) + each.cpu_us)
        return "overhead" if level.throughput * wanted_us / 1e6 >= self._vcpus else grown

    def _is_queueing_for_cpus(self, level: Level, slower_us: float) -> bool:
        """Unscheduled, only a command's first thread reports its wait, so its children's look like slower work."""
        more_cpu_us = _mean(level.timed, lambda each: each.cpu_us) - _mean(self._timed, lambda each: each.cpu_us)
        return not self._is_scheduled and self._cpu_share(level) >= _FULL_SHARE and more_cpu_us < slower_us / 2


def _mean(rollouts: Sequence[Rollout], part: Callable[[Rollout], float]) -> float:
    return statistics.fmean(map(part, rollouts)) if rollouts else 0.0


def _evidence(slowdowns: Sequence[float], attempts: Sequence[Rollout]) -> Evidence:
    def resampler(values: Sequence[float]) -> Resampler:
        return Resampler([np.full(len(values), -1)], np.array(values), np.random.default_rng(len(values)))

    failed = [rollout.status != "ok" for rollout in attempts]
    of_attempts = resampler(failed)
    failure_share = of_attempts.share(of_attempts.blocks, np.array(failed))
    if not slowdowns:
        return Evidence(None, failure_share, count=len(attempts))
    of_times, values = resampler(slowdowns), np.array(slowdowns)
    shape = of_times.shape(of_times.blocks, values)
    return Evidence(
        shape,
        failure_share,
        lambda times: of_times.share(of_times.blocks, values > times * shape.p50.value),
        len(attempts),
    )
