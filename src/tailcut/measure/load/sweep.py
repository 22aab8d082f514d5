"""The sweep through the production path: the queue, the pool, zygotes and teardown are all on the clock."""

import itertools
import math
import os
import random
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tailcut.api.errors import InputError
from tailcut.api.limits import MAX_MEMORY_MB, check_count, check_seconds
from tailcut.api.sandboxes import SandboxSpec
from tailcut.api.settings import Settings
from tailcut.measure.analysis.charts import save_load_plot
from tailcut.measure.analysis.neighbours import is_busy
from tailcut.measure.analysis.words import titled
from tailcut.measure.load import figures
from tailcut.measure.load.rollouts import LEAST_ROLLOUTS, Driver, Rollout, arrival_times, check_rates
from tailcut.measure.load.target import Remote, Target, open_target
from tailcut.measure.load.verdict import Judge, Level
from tailcut.measure.records import OthersUse
from tailcut.measure.sweep.neighbours import NeighbourMeter
from tailcut.measure.sweep.progress import OnProgress
from tailcut.measure.workloads.options import WorkloadOptions
from tailcut.measure.workloads.registry import create_workload
from tailcut.scheduling.placement import MAX_DENSITY

MEMORY, DISK = "memory", "disk"
HEADINGS = {
    "rate": "rate/s",
    "live": "live",
    "per_vcpu": "per vCPU",
    "achieved_rate": "done/s",
    "samples": "samples",
    "failed": "failed",
    "p50_us": "p50 ms",
    "p99_us": "p99 ms",
    "slowdown_p50": "p50 / alone",
    "slowdown_p99": "p99 / alone",
    "work_cpu_share": "work's CPU",
}

_MOST_TASKS = 64
_PASSES_ALONE = 3
# The default loads, as shares of that at which the vCPUs should be full.
_SHARES = (0.25, 0.5, 0.75, 1.0, 1.25, 1.5, 2.0, 3.0, 4.0, 8.0, 16.0)


@dataclass(frozen=True, slots=True, kw_only=True)
class LoadSpec:
    """What `tailcut load` is asked to do. `duration` is the fewest seconds at each load.

    Each of `storage` is MEMORY, DISK or a folder. With neither `rates` nor `live`, the load rises until it is past the
    wall: as live rollouts if they have turns, and else as a rate.
    """

    rates: tuple[float, ...] = ()
    live: tuple[int, ...] = ()
    configs: tuple[str, ...] = ()
    storage: tuple[str, ...] = ()
    model_waits: tuple[str, ...] = ()
    duration: float = 5.0
    poisson: bool = False
    seed: int = 0
    memory_mb: int | None = None
    max_alive: int | None = None
    allow_busy_host: bool = False

    def __post_init__(self) -> None:
        if self.rates and self.live:
            raise InputError("Both --rates and --live are given. A sweep raises one of them, so drop the other.")
        check_seconds("--duration", self.duration)
        check_rates(self.rates, self.duration)
        for count in self.live:
            check_count("--live", count, 1, MAX_DENSITY)
        check_count("--max-alive", 1 if self.max_alive is None else self.max_alive, 1, MAX_DENSITY)
        for place in self.storage:
            if place not in (MEMORY, DISK) and not Path(place).is_dir():
                raise InputError(
                    f"--storage {place!r:.200} is no folder. Give {MEMORY}, {DISK}, or a folder on a disk."
                )


class LoadSweep:
    """One series of rising loads for each config, storage and model's wait.

    `summary` is of the loads that have ended, and is saved after each.
    """

    def __init__(
        self, spec: LoadSpec, name: str | None, options: WorkloadOptions, where: Settings | Remote, folder: Path
    ) -> None:
        figures.check_unused(folder)
        if isinstance(where, Remote) and (spec.configs or set(spec.storage) - {MEMORY, DISK}):
            raise InputError("An agent has its own config and state folder. With --url, give neither.")
        self._spec, self._where, self._folder = spec, where, folder
        self._workloads = {wait: create_workload(name, replace(options, model_wait=wait)) for wait in spec.model_waits}
        self._workload = create_workload(next((each.name for each in self._workloads.values()), name), options)
        self._memory_mb = self._workload.memory_mb if spec.memory_mb is None else spec.memory_mb
        check_count("--mem", self._memory_mb, self._workload.least_memory_mb, MAX_MEMORY_MB)
        count = len(self._workload.tasks)
        self._tasks = random.Random(spec.seed).sample(range(count), min(count, _MOST_TASKS))
        self._series: dict[str, dict[str, Any]] = {}
        self._rows: list[dict[str, Any]] = []
        self._warnings: dict[str, None] = {}
        self.summary: dict[str, Any] | None = None

    async def measure(self, on_progress: OnProgress) -> None:
        spec = self._spec
        configs: Sequence[str | None] = [None] if isinstance(self._where, Remote) else spec.configs or ["S"]
        # As a trainer gets them by default.
        usual = MEMORY if self._workload.job(0) else DISK
        hosts, waits = list(itertools.product(configs, spec.storage or [usual])), spec.model_waits or [None]
        for config, storage in hosts:
            async with open_target(self._settings(config, storage), self._workload, self._memory_mb) as target:
                sandbox = SandboxSpec(
                    image=target.image, memory_mb=self._memory_mb, disk_mb=0 if storage == MEMORY else None
                )
                on_progress("alone", len(self._series) / len(hosts) / len(waits))
                driver = Driver(target.site, self._workload, sandbox, self._tasks, spec.seed)
                alone = await driver.alone(max(LEAST_ROLLOUTS, _PASSES_ALONE * len(self._tasks)))
                if not any(rollout.status == "ok" for rollout in alone):
                    raise InputError(
                        f"No rollout passes, even alone. {next(iter(driver.faults), 'Raise --timeout or --mem.')}"
                    )
                axes = {"config": config, "storage": storage}
                self._keep(axes | {"model_wait": None, "load": 0}, alone)
                self._warnings |= dict.fromkeys([*target.unenforced, *self._workload.notes])
                for wait in waits:
                    done = len(self._series) / len(hosts) / len(waits)
                    await self._raise_load(target, sandbox, alone, axes | {"model_wait": wait}, on_progress, done)

    def _settings(self, config: str | None, storage: str) -> Settings | Remote:
        if isinstance(where := self._where, Remote):
            return where
        state_dir = where.state_dir if storage in (MEMORY, DISK) else Path(storage, "tailcut")
        return replace(where, config=config or where.config, state_dir=state_dir)

    async def _raise_load(
        self,
        target: Target,
        sandbox: SandboxSpec,
        alone: Sequence[Rollout],
        axes: dict[str, Any],
        on_progress: OnProgress,
        done: float,
    ) -> None:
        spec, workload = self._spec, self._workloads.get(axes["model_wait"], self._workload)
        await workload.rehearse(target.site, target.image)
        driver = Driver(target.site, workload, sandbox, self._tasks, spec.seed)
        judge = Judge(alone, target.vcpus, is_scheduled=axes["config"] != "A")
        model_s = statistics.fmean(sum(workload.waits(seed)) for seed in range(100))
        each_s = model_s + statistics.fmean(rollout.latency_us + rollout.destroy_us for rollout in alone) / 1e6
        is_rate = bool(spec.rates) or not (spec.live or workload.turns)
        asked, title = sorted(spec.rates or spec.live), _title(axes)
        meter, levels = NeighbourMeter(os.sched_getaffinity(0)), []
        for load in asked or _default_loads(alone, target.vcpus, None if is_rate else each_s):
            on_progress(f"{title}: {load:g}", done)
            meter.start()
            if is_rate:
                arrivals = arrival_times(load, spec.duration, poisson=spec.poisson, seed=spec.seed)
                places = spec.max_alive or target.places(self._memory_mb, None) + math.ceil(2 * load * each_s)
                rollouts = await driver.arriving(arrivals, places)
            else:
                rollouts = await driver.living(int(load), each_s, spec.duration)
            meter.stop()
            levels.append(Level(load, is_rate, rollouts))
            self._keep(axes | {"load": load}, rollouts)
            self._warnings |= dict.fromkeys(list(driver.faults)[:5])
            series = {"title": title, **axes, "host": asdict(target.host), "cells": list(map(judge.cell, levels))}
            self._series[title] = series | self._unless_busy(judge.verdict(levels), meter.use, target)
            self._save()
            if not asked and judge.is_far_past(levels[-1]):
                break

    def _unless_busy(self, verdict: dict[str, Any], others: OthersUse, target: Target) -> dict[str, Any]:
        """An agent's host can't be seen from here."""
        if isinstance(self._where, Remote) or self._spec.allow_busy_host or not is_busy(others, target.host):
            return verdict
        reason = (
            f"No verdict: other programs used {others.cpu_us / others.elapsed_us:.2f} of the {target.vcpus} CPUs. "
            "Stop them, or pass --allow-busy-host."
        )
        return dict.fromkeys(verdict) | {"reason": reason}

    def _keep(self, position: dict[str, Any], rollouts: Sequence[Rollout]) -> None:
        self._rows += (position | asdict(rollout) for rollout in rollouts)

    def _save(self) -> None:
        series = list(self._series.values())
        self.summary = {
            "format": "tailcut-load",
            "workload": {"name": self._workload.name, "parameters": dict(self._workload.describe())},
            "options": asdict(self._spec),
            "warnings": [*self._warnings, *figures.too_few([cell for each in series for cell in each["cells"]])],
            "series": series,
        }
        figures.save(self._folder, self.summary, self._rows)
        save_load_plot(series, self._folder / "plot.svg")


def _title(axes: dict[str, Any]) -> str:
    config, storage, wait = axes["config"], axes["storage"], axes["model_wait"]
    files = "files in memory" if storage == MEMORY else f"files on {storage}"
    return ", ".join(filter(None, [config and titled(config, config), files, wait and f"model's wait {wait}"]))


def _default_loads(alone: Sequence[Rollout], vcpus: int, each_s: float | None) -> Iterator[float]:
    """Rates; or with `each_s`, the numbers alive that give those rates. All but sleep is taken to need a CPU."""
    awake_us = statistics.fmean(
        each.latency_us + each.destroy_us - each.running_us + each.cpu_us for each in alone if each.is_timed
    )
    rates = (share * vcpus * 1e6 / awake_us for share in _SHARES)
    loads = (float(f"{rate:.2g}") if each_s is None else min(MAX_DENSITY, math.ceil(rate * each_s)) for rate in rates)
    return iter(dict.fromkeys(loads))
