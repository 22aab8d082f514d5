"""One repeat of one cell: launch its sandboxes, run its rounds, destroy them."""

import asyncio
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from tailcut.api.errors import HostError
from tailcut.api.sandboxes import SandboxSpec
from tailcut.linux.counters import read_counters
from tailcut.linux.sysfs import read_kib
from tailcut.measure.records import Attempt, Attempts, Cell, Memory, Pressure, Trial, TrialFacts
from tailcut.measure.sweep.matrix import Matrix
from tailcut.measure.sweep.neighbours import NeighbourMeter
from tailcut.measure.workloads.base import Assignment, Sample
from tailcut.sandbox.factory import SandboxFactory
from tailcut.sandbox.sandbox import Sandbox
from tailcut.scheduling import placement

_LAUNCH_ATTEMPTS = 2
_MOST_ERRORS = 5
_MOST_NOTES = 2
_FIRST_MEMORY_POLL_S = 0.002
_SLOWEST_MEMORY_POLL_S = 0.25
_MEMORY_POLL_BACKOFF = 1.3


class TrialRunner:
    """One repeat of one cell, being run.

    A sandbox that the host loses is replaced for the next round. One that won't launch fails every round left.
    """

    def __init__(self, factory: SandboxFactory, matrix: Matrix, image: str, cell: Cell, repeat: int) -> None:
        self._factory = factory
        self._matrix = matrix
        self._cell = cell
        self._repeat = repeat
        self._workload = matrix.workload_of(cell)
        self._spec = SandboxSpec(image=image, memory_mb=matrix.sandbox_mb(cell, factory.backend.name))
        self._plan = placement.plan(factory.topology, placement.parse_config(cell.config), cell.density)
        self._task_order = matrix.task_order(repeat)
        self._task_names = self._workload.tasks
        self._boxes: dict[int, Sandbox] = {}
        self._unlaunchable: set[int] = set()
        self._launch_ns: list[int] = []
        self._start_skew_ns: list[int] = []
        self._attempts: list[Attempt] = []
        self._working: dict[int, Memory] = {}
        self._pressure: Counter[str] = Counter()
        self._neighbours = NeighbourMeter(factory.topology.cpu_ids)
        self._errors: dict[str, None] = {}
        self._failures: dict[str, None] = {}

    async def run(self, on_round: Callable[[], None]) -> Trial:
        """Raises `UnsupportedHostError` if the kernel doesn't grant the placement, and `HostError` if none launches."""
        started_at, started_ns = datetime.now(UTC), time.monotonic_ns()
        warmups, measured = self._matrix.rounds(self._cell)
        try:
            await self._fill()
            if not self._boxes:
                raise HostError(f"No sandbox would launch. {next(iter(self._errors))}")
            idle = self._read_memory()
            for number in range(warmups + measured):
                if number and self._workload.fresh_each_round:
                    await self._destroy(self._boxes)
                await self._fill()
                await self._round(number, warmups)
                on_round()
            self._neighbours.stop()
            self._keep_peak_memory()
            host_cached_kib = read_kib(Path("/proc/meminfo"), "Cached")
        finally:
            await self._destroy(self._boxes)
        facts = TrialFacts(
            cell=self._cell,
            repeat=self._repeat,
            vcpus=self._matrix.vcpus(self._factory.topology),
            started_at=started_at.isoformat(timespec="milliseconds"),
            elapsed_ns=time.monotonic_ns() - started_ns,
            placement=self._plan.pins,
            reserved_cpus=self._plan.reserved,
            launch_ns=tuple(self._launch_ns),
            start_skew_ns=tuple(self._start_skew_ns),
            memory_idle=tuple(idle.values()),
            memory_working=tuple(self._working.values()),
            host_cached_kib=host_cached_kib,
            pressure=Pressure(**self._pressure),
            others=self._neighbours.use,
            errors=tuple(self._errors)[:_MOST_ERRORS],
            notes=tuple(self._failures)[:_MOST_NOTES],
        )
        return Trial(facts, Attempts.of(self._attempts))

    async def _fill(self) -> None:
        empty = [index for index in range(self._cell.density) if index not in self._boxes]
        queue = (index for index in empty if index not in self._unlaunchable)

        async def launch_next() -> None:
            for index in queue:
                await self._launch(index)

        at_once = range(min(len(empty), self._matrix.spec.launch_concurrency))
        # Every launch ends before an error leaves here, so that none can add a sandbox after the clean-up.
        for outcome in await asyncio.gather(*(launch_next() for _ in at_once), return_exceptions=True):
            if outcome is not None:
                raise outcome

    async def _launch(self, index: int) -> None:
        for _ in range(_LAUNCH_ATTEMPTS):
            started_ns = time.monotonic_ns()
            try:
                self._boxes[index] = await self._factory.launch(
                    self._spec, self._plan.pins[index], scheduled=self._plan.config.scheduled, warm=self._workload.warm
                )
                self._launch_ns.append(time.monotonic_ns() - started_ns)
                await self._workload.prepare(self._boxes[index])
                return
            except HostError as error:
                self._errors[str(error)] = None
                await self._destroy([index])
        self._unlaunchable.add(index)

    async def _destroy(self, indexes: Iterable[int]) -> None:
        boxes = [self._boxes.pop(index) for index in list(indexes) if index in self._boxes]
        if boxes:
            self._neighbours.stop()
        await asyncio.gather(*(box.destroy() for box in boxes))

    async def _round(self, number: int, warmups: int) -> None:
        density, warmup = self._cell.density, number < warmups
        first = (number - warmups) * density
        tasks = [self._task_order[(first + index) % len(self._task_order)] for index in range(density)]
        seed = hash((self._matrix.spec.seed, self._repeat, number)) & 0xFFFF_FFFF
        indexes = sorted(self._boxes)
        assignments = [Assignment(self._boxes[index], tasks[index], seed << 20 | index) for index in indexes]
        samples = dict(zip(indexes, await (self._warm_up if warmup else self._measure)(assignments), strict=True))
        for index, task in enumerate(tasks):
            sample = samples.get(index, Sample(status="host_fault"))
            name = self._task_names[task]
            if sample.detail and sample.status == "host_fault":
                self._errors[sample.detail] = None
            elif sample.detail:
                self._failures[f"{name or 'The work'} failed: {sample.detail}"] = None
            self._attempts.append(_attempt(sample, number, index, warmup, name))
        lost = (index for index in indexes if samples[index].status == "host_fault" or not self._boxes[index].alive)
        await self._destroy(lost)

    async def _warm_up(self, assignments: list[Assignment]) -> list[Sample]:
        """A sandbox holds its working memory only while it works, and reading that would disturb a measured round."""
        # labsweep's files count the warm-up like any other round, so there it is left alone.
        if not assignments or self._matrix.spec.lab_rounds:
            return await self._measure(assignments)
        ended = threading.Event()

        def poll_memory() -> None:
            pause_s = _FIRST_MEMORY_POLL_S
            while not ended.wait(pause_s):
                self._keep_peak_memory()
                pause_s = min(pause_s * _MEMORY_POLL_BACKOFF, _SLOWEST_MEMORY_POLL_S)

        # A thread, because a round puts the event loop to sleep.
        poller = threading.Thread(target=poll_memory)
        poller.start()
        try:
            return await self._workload.run_round(assignments)
        finally:
            ended.set()
            poller.join()

    async def _measure(self, assignments: list[Assignment]) -> list[Sample]:
        if not assignments:
            return []
        cpus = self._factory.topology.cpu_ids
        self._neighbours.begin_round()
        before, started_ns = read_counters(cpus), time.monotonic_ns()
        samples = await self._workload.run_round(assignments)
        self._pressure["elapsed_us"] += (time.monotonic_ns() - started_ns) // 1000
        for name, total in read_counters(cpus).items():
            self._pressure[name] += max(0, total - before.get(name, total))
        self._neighbours.end_round(sum(sample.cpu_ns for sample in samples))
        if starts := [sample.start_ns for sample in samples if sample.status != "host_fault"]:
            self._start_skew_ns.append(max(starts) - min(starts))
        return samples

    def _read_memory(self) -> dict[int, Memory]:
        found = {}
        for index, box in self._boxes.items():
            with suppress(HostError):  # The round that meets the dead sandbox records the fault.
                found[index] = Memory(*box.memory())
        return found

    def _keep_peak_memory(self) -> None:
        for index, now in self._read_memory().items():
            self._working[index] = max(self._working.get(index, now), now, key=lambda memory: memory.pss_kib)


def _attempt(sample: Sample, number: int, index: int, warmup: bool, task: str) -> Attempt:
    if sample.status == "host_fault":
        return Attempt(round=number, sandbox=index, status="host_fault", warmup=warmup, task=task)
    return Attempt(
        round=number,
        sandbox=index,
        status=sample.status,
        warmup=warmup,
        task=task,
        latency_ns=sample.finish_ns,
        service_ns=sample.finish_ns - sample.start_ns,
        cpu_ns=sample.cpu_ns,
        runqueue_ns=sample.runqueue_ns,
        exit_code=sample.exit_code,
        peak_rss_kib=sample.peak_rss_kib,
        counters=sample.counters,
        turn_ns=tuple(sample.turns_ns),
    )
