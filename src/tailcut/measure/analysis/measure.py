"""From the trials of a series of densities to each cell's figures."""

import functools
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from tailcut.api.wall import GROUP_SIZES, rank
from tailcut.measure.analysis.causes import Explainer, waiting_share
from tailcut.measure.analysis.neighbours import waits_behind_bursts
from tailcut.measure.analysis.results import CellResult, Source, Summary
from tailcut.measure.analysis.samples import OK, Samples, TaskMedians, count_flips
from tailcut.measure.analysis.stats import Array, Estimate, Resampler, Shape, expected_slowest
from tailcut.measure.analysis.wall import Evidence, Rule
from tailcut.measure.records import STATUSES, Cell, Trial, percentile

# The share of samples that are slower, at each point of a tail curve.
CURVE_SHARES = np.geomspace(0.99, 1e-5, 160)

_MIN_TASKS_SHARED = 0.9
_BUSY_BASE = 0.2


def is_scheduled(config: str) -> bool:
    return config.upper().partition("+")[0] == "S"


class Series:
    """The figures of cells that differ only in density, each set against the lowest that has samples."""

    def __init__(self, source: Source, cells: Mapping[Cell, Sequence[Trial]]) -> None:
        self._source = source
        self._task_numbers: dict[str, int] = {}
        self._medians: TaskMedians | None = None
        self.warnings: list[str] = []
        self.rule = Rule(Evidence(None))
        ordered = sorted(cells, key=lambda cell: cell.density)
        timed = (cell for cell in ordered if any(trial.attempts.timed.any() for trial in cells[cell]))
        self._base_cell = next(timed, ordered[0])
        self._base = Samples(cells[self._base_cell], self._task_numbers)
        self._scheduled = is_scheduled(self._base_cell.config)
        self._clock = "service_ns" if self._scheduled and self._base.has("service_ns") else "latency_ns"
        self._explainer = Explainer(self._base)
        if len(cells) > 1:
            self._weigh_tasks([cells[cell] for cell in ordered])
        if (waiting := waiting_share(self._base)) > _BUSY_BASE:
            self.warnings.append(
                f"Even at the lowest density the median sample spent {waiting:.0%} of its time waiting for a CPU, "
                "so the wall may be lower than any cell. Sweep lower densities, or stop the host's other work."
            )
        self.cells = [self._measure(cell, cells[cell]) for cell in ordered]

    @property
    def basis(self) -> str:
        clock = "service time" if self._clock == "service_ns" else "latency"
        if self._medians:
            return f"{clock} relative to each task's median at the lowest density"
        return "" if clock == "latency" else clock

    def _weigh_tasks(self, cells: list[Sequence[Trial]]) -> None:
        """Uneven work is judged relative to each task's own median, if the cells ran the same tasks."""
        tasks = self._base.tasks[self._base.timed]
        if not len(tasks) or not np.ptp(tasks):
            return
        medians = TaskMedians(tasks, self._base.clock(self._clock)[self._base.timed])
        shared = []
        for trials in cells:
            samples = Samples(trials, self._task_numbers)
            if samples.timed.any():
                shared.append(float(np.mean(medians.of(samples.tasks[samples.timed]) > 0)))
        if min(shared) < _MIN_TASKS_SHARED:
            self.warnings.append("The cells ran different tasks, so uneven work may look like a wall, or hide one.")
            return
        if min(shared) < 1:
            self.warnings.append(
                f"Up to {1 - min(shared):.1%} of a cell's samples are of tasks with no time at the lowest density. "
                "They are in the table, but not in the verdict."
            )
        self._tasks_repeat = 2 * np.count_nonzero(np.bincount(tasks)[tasks] > 1) > len(tasks)
        if not self._tasks_repeat:
            self.warnings.append(
                "Most tasks ran only once at the lowest density, so the host's noise is unknown and may look like "
                "a wall. Run more repeats."
            )
        self._medians = medians

    def _measure(self, cell: Cell, trials: Sequence[Trial]) -> CellResult:
        is_base = cell == self._base_cell
        samples = self._base if is_base else Samples(trials, self._task_numbers)
        density = cell.density if self._source.has_densities else None
        vcpus = trials[0].facts.vcpus
        if not len(samples):
            return CellResult(cell=cell, density=density, vcpus=vcpus, samples=0, failed=0, trials=trials)
        status, latency = samples["status"], samples["latency_ns"]
        # Seeded by the data, so a report can be repeated and yet two runs' draws are independent.
        rng = np.random.default_rng([zlib.crc32(repr(cell).encode()), int(latency.sum()) % (1 << 63)])
        resampler = Resampler(samples.rounds, latency, rng)
        blocks, ordered = resampler.blocks[samples.timed], np.sort(latency[samples.timed])
        shape = resampler.shape(blocks, latency[samples.timed]) if len(ordered) else None

        clock = samples.clock(self._clock)

        def undisturbed() -> Evidence | None:
            waits = waits_behind_bursts(trials, self._source.run.provenance)
            return None if waits is None else self._evidence(samples, resampler, np.maximum(clock - waits, 0))

        evidence = self._evidence(samples, resampler, clock, None if self.basis else shape)
        evidence = replace(evidence, undisturbed=undisturbed)
        if is_base:
            self.rule = Rule(evidence)

        service = samples.clock("service_ns")[samples.timed] if samples.has("service_ns") else None
        step, throughput = self._pace(samples, resampler, density) if len(ordered) else (None, None)
        return CellResult(
            cell=cell,
            density=density,
            vcpus=vcpus,
            samples=len(ordered),
            failed=int(np.count_nonzero(status != OK)),
            latency=shape,
            judged=evidence.shape,
            crossings=self.rule.crossings(evidence) if cell.density > self._base_cell.density else (),
            statuses={name: int(n) for name, n in zip(STATUSES, np.bincount(status), strict=False) if n},
            flipped=count_flips(samples, self._base),
            service_p50=None if service is None else percentile(service, 50),
            service_p99=None if service is None else percentile(service, 99),
            expected_slowest={size: expected_slowest(ordered, size) for size in GROUP_SIZES if len(ordered)},
            step=step,
            throughput=throughput,
            cause=self._explainer.explain(samples, trials, scheduled=self._scheduled),
            curve=ordered[[rank(len(ordered), 100 * (1 - share)) for share in CURVE_SHARES]] if len(ordered) else None,
            independent=resampler.independent,
            blocks=resampler.block_count,
            trials=trials,
        )

    def _evidence(self, samples: Samples, resampler: Resampler, clock: Array, shape: Shape | None = None) -> Evidence:
        """`clock` has each sample's time. `shape` spares working out the judged one, where it is known."""
        values, blocks = self._judged_values(samples, clock[samples.timed], resampler.blocks[samples.timed])
        judged = shape or (resampler.shape(blocks, values) if len(values) else None)
        return Evidence(
            judged,
            resampler.share(resampler.blocks, samples["status"] != OK),
            (lambda times: resampler.share(blocks, values > times * judged.p50.value)) if judged else None,
            len(samples),
            functools.cache(lambda: _stretch(samples, resampler, clock)),
        )

    def _judged_values(self, samples: Samples, values: Array, blocks: Array) -> tuple[Array, Array]:
        if not self._medians:
            return values, blocks
        if samples is self._base and self._tasks_repeat:
            usual = self._medians.of_the_others()
        else:
            usual = self._medians.of(samples.tasks[samples.timed])
        known = usual > 0
        return values[known] / usual[known], blocks[known]

    def _pace(
        self, samples: Samples, resampler: Resampler, density: int | None
    ) -> tuple[float | None, Estimate | None]:
        """The mean time of a round, and the throughput. A round lasts until its slowest attempt ends."""
        seconds = np.maximum(samples["latency_ns"], 0) / 1e9
        if not density or not seconds.any():
            return None, None
        passed = resampler.total(resampler.blocks[samples["status"] == OK])
        if not self._source.lockstep:
            return None, passed / resampler.total(resampler.blocks, seconds / density)
        keys = np.concatenate([rounds + np.int64(repeat << 32) for repeat, rounds in enumerate(samples.rounds)])
        _, firsts, numbers = np.unique(keys, return_index=True, return_inverse=True)
        steps = np.zeros(len(firsts))
        np.maximum.at(steps, numbers, seconds)
        throughput = passed / resampler.total(resampler.blocks[firsts], steps)
        return float(steps.mean()) * 1e9, Estimate(throughput.value) if resampler.independent else throughput


def _stretch(samples: Samples, resampler: Resampler, clock: Array) -> Shape | None:
    cpu = samples["cpu_ns"]
    known = samples.timed & (cpu > 0)
    if not known.any() or not samples.has("cpu_ns"):
        return None
    return resampler.shape(resampler.blocks[known], clock[known] / cpu[known])


def judge_summaries(summaries: Sequence[Summary], *, has_densities: bool) -> tuple[list[CellResult], Rule]:
    """As `Series`, for cells of which only the aggregates are known."""
    ordered = sorted(summaries, key=lambda summary: summary.cell.density)
    rule = Rule(_evidence(ordered[0]))
    cells = [
        CellResult(
            cell=summary.cell,
            density=summary.cell.density if has_densities else None,
            vcpus=summary.vcpus,
            samples=summary.samples,
            failed=summary.failed,
            latency=summary.shape,
            judged=summary.shape,
            crossings=rule.crossings(_evidence(summary)),
        )
        for summary in ordered
    ]
    return cells, rule


def _evidence(summary: Summary) -> Evidence:
    if summary.failed is None or not summary.samples:
        return Evidence(summary.shape)
    return Evidence(summary.shape, Estimate(summary.failed / summary.samples))
