"""Rollouts through the production path: each gets a fresh sandbox from an `Engine`, and gives it back."""

import asyncio
import itertools
import random
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass, replace
from typing import Any

from tailcut.api.errors import HostError, InputError
from tailcut.api.sandboxes import SandboxSpec
from tailcut.measure.records import Status
from tailcut.measure.workloads.base import Sample, Workload
from tailcut.measure.workloads.site import EngineSite

LEAST_ROLLOUTS = 20
_ENOUGH_FOR_P99 = 100
MOST_ROLLOUTS = 1_000_000
# A job's files are in memory unless it names a size.
_JOB_DISK_MB = 1024


@dataclass(frozen=True, slots=True, kw_only=True)
class Rollout:
    """One rollout, from its arrival to its result. `arrival_us` counts from the first arrival.

    Latency is `wait_us` for a place, `launch_us` for a sandbox, and then `service_us` with the model's waits and the
    queue. Of those, commands ran for `running_us`, in which they waited `contended_us` for a CPU. `destroy_us` follows
    the result; a one-shot job's comes before it.
    """

    arrival_us: float
    task: str
    status: Status
    latency_us: float
    wait_us: float
    launch_us: float
    service_us: float
    destroy_us: float
    alive: int
    model_us: float = 0.0
    queue_us: float = 0.0
    running_us: float = 0.0
    contended_us: float = 0.0
    cpu_us: float = 0.0

    @property
    def is_timed(self) -> bool:
        return self.status in ("ok", "failed", "timeout")


def check_rates(rates: Sequence[float], duration_s: float) -> None:
    for rate in rates:
        if not 0 < rate * duration_s <= MOST_ROLLOUTS:
            raise InputError(
                f"A rate is {rate:g}. Give arrivals a second, above 0, that come to {MOST_ROLLOUTS} at most."
            )


def arrival_times(rate: float, duration_s: float, *, poisson: bool, seed: int) -> list[float]:
    draw = random.Random(seed)
    count = max(LEAST_ROLLOUTS, round(rate * duration_s))
    gaps = (draw.expovariate(rate) if poisson else 1 / rate for _ in range(count - 1))
    return list(itertools.accumulate(gaps, initial=0))


class Driver:
    """Sends one workload's rollouts to a site, taking `tasks` in turn. `faults` has a sentence for each that failed."""

    def __init__(
        self, site: EngineSite, workload: Workload, sandbox: SandboxSpec, tasks: Sequence[int], seed: int
    ) -> None:
        self._site, self._workload, self._sandbox, self._tasks, self._seed = site, workload, sandbox, tasks, seed
        self._task_names = workload.tasks
        self._alive = 0
        self.faults: dict[str, None] = {}

    async def alone(self, count: int) -> list[Rollout]:
        """One after another. One more goes first, and pays for caches and snapshots."""
        room, began = asyncio.Semaphore(), time.monotonic()
        found = [await self._rollout(index, began, time.monotonic() - began, room) for index in [0, *range(count)]][1:]
        if all(rollout.status == "host_fault" for rollout in found):
            raise HostError(f"Even one rollout fails. {' '.join(self.faults)}")
        return found

    async def arriving(self, arrivals_s: Sequence[float], most_alive: int) -> list[Rollout]:
        """An open loop: latency counts from the planned arrival, so a host that falls behind shows its backlog."""
        room, began = asyncio.Semaphore(most_alive), time.monotonic()
        async with _ended_on_leaving() as running:
            for index, arrival in enumerate(arrivals_s):
                await asyncio.sleep(began + arrival - time.monotonic())
                running.append(asyncio.ensure_future(self._rollout(index, began, arrival, room)))
            return [*await asyncio.gather(*running)]

    async def living(self, count: int, each_s: float, duration_s: float) -> list[Rollout]:
        """A closed loop: `count` are alive, and each is replaced as it ends. One takes about `each_s` alone.

        They start spread over that time, and only those that begin after it count. Others keep the load up until the
        last of those has ended.
        """
        room, began, indexes = asyncio.Semaphore(count), time.monotonic(), itertools.count()
        counted: list[Awaitable[Rollout]] = []
        has_enough = asyncio.Event()

        async def replace_for_ever(delay_s: float) -> None:
            await asyncio.sleep(delay_s)
            while True:
                now = time.monotonic() - began
                if len(counted) >= max(min(count, _ENOUGH_FOR_P99), LEAST_ROLLOUTS) and now >= each_s + duration_s:
                    has_enough.set()
                running.append(rollout := asyncio.ensure_future(self._rollout(next(indexes), began, now, room)))
                if now >= each_s and not has_enough.is_set():
                    counted.append(rollout)
                if (await rollout).status == "host_fault":
                    await asyncio.sleep(each_s)

        async def results() -> list[Rollout]:
            await has_enough.wait()
            return await asyncio.gather(*counted)

        async with _ended_on_leaving() as running:
            running += (asyncio.ensure_future(replace_for_ever(each_s * lane / count)) for lane in range(count))
            running.append(asyncio.ensure_future(results()))
            # A lane ends only with an error.
            done, _ = await asyncio.wait(list(running), return_when=asyncio.FIRST_COMPLETED)
            rollouts: list[Rollout] = done.pop().result()
            return rollouts

    async def _rollout(self, index: int, began: float, arrival: float, room: asyncio.Semaphore) -> Rollout:
        workload, spec, box = self._workload, self._sandbox, None
        task, seed = self._tasks[index % len(self._tasks)], self._seed + index
        async with room:
            self._alive += 1
            alive = self._alive
            admitted = launched = time.monotonic()
            try:
                if one_shot := workload.job(task):
                    job, read = one_shot
                    disk_mb = _JOB_DISK_MB if spec.disk_mb is None else spec.disk_mb
                    job = replace(job, image=spec.image, memory_mb=spec.memory_mb, disk_mb=disk_mb)
                    result = await self._site.engine.run_job(job)
                    launched, sample = admitted + result.queue_s, read(replace(result, queue_s=0))
                else:
                    box = await self._site.launch(spec, sum(workload.waits(seed)))
                    launched = time.monotonic()
                    await workload.prepare(box)
                    sample = await workload.run_one(box, task, seed)
            except HostError as error:
                sample = Sample(status="host_fault", detail=str(error))
            finally:
                finished = time.monotonic()
                if box:
                    await box.destroy()
                self._alive -= 1
        if sample.detail:
            self.faults[f"{self._task_names[task] or 'A rollout'} failed: {sample.detail}"] = None
        return Rollout(
            arrival_us=_us(arrival),
            task=self._task_names[task],
            status=sample.status,
            latency_us=_us(finished - began - arrival),
            wait_us=_us(admitted - began - arrival),
            launch_us=_us(launched - admitted),
            service_us=_us((sample.finish_ns - sample.start_ns) / 1e9),
            destroy_us=_us(time.monotonic() - (finished if box else launched + sample.running_ns / 1e9)),
            alive=alive,
            model_us=_us(sample.counters.get("wait_ns", 0) / 1e9),
            queue_us=_us(sample.start_ns / 1e9),
            running_us=_us(sample.running_ns / 1e9),
            contended_us=_us(sample.runqueue_ns / 1e9),
            cpu_us=_us(sample.cpu_ns / 1e9),
        )


@asynccontextmanager
async def _ended_on_leaving() -> AsyncIterator[list["asyncio.Future[Any]"]]:
    running: list[asyncio.Future[Any]] = []
    try:
        yield running
    finally:
        for each in running:
            each.cancel()
        await asyncio.gather(*running, return_exceptions=True)


def _us(seconds: float) -> float:
    return round(seconds * 1e6, 1)
