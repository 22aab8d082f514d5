"""What a microVM costs on this host: the time to boot one and to restore one, and the memory that each holds.

A start is timed from the launch to the end of a first Python job, since a clone pays for its pages as it touches them.
"""

import argparse
import asyncio
import time

from tailcut.api.errors import UnsupportedHostError
from tailcut.api.jobs import Job
from tailcut.api.sandboxes import SandboxSpec
from tailcut.api.settings import Settings
from tailcut.grading.jobs import run_job
from tailcut.linux.machine import cpu_model, instance_type
from tailcut.measure.records import percentile
from tailcut.sandbox.factory import SandboxFactory

JOB = Job("print(1)", timeout=600)
IDLE_S = 15


async def measure(spec: SandboxSpec, count: int, *, cold_boot: bool) -> float:
    """Prints one row, and returns the median time to a first result."""
    factory = await SandboxFactory.open(Settings(backend="firecracker", cold_boot=cold_boot))
    try:
        if cold_boot:
            facts = factory.backend.provenance()
            print(f"{instance_type()}, {cpu_model()}; Firecracker {facts['version']}, guest {facts['guest_kernel']}")
            print(f"{count} microVMs of {spec.memory_mb} MiB, started in turn. Milliseconds, and MiB for each.")
            print(f"{'':10}{'ready p50':>11}{'max':>9}{'first job p50':>15}{'max':>9}{'PSS':>8}{'private':>9}")
        # The first start packs the disk and takes the snapshot.
        await (await factory.launch(spec, warm=True)).destroy()
        ready, finished = [], []
        for _ in range(count):
            began = time.perf_counter()
            box = await factory.launch(spec, warm=True)
            ready.append((time.perf_counter() - began) * 1e3)
            result = await run_job(box, JOB)
            finished.append((time.perf_counter() - began) * 1e3)
            if result.stdout != "1\n":
                raise SystemExit(f"The job went wrong: {result}")
        memory = [box.memory() for box in factory.sandboxes]
    finally:
        await factory.aclose()
    print(
        f"{'cold boot' if cold_boot else 'restore':10}{percentile(ready, 50):11.1f}{max(ready):9.1f}"
        f"{percentile(finished, 50):15.1f}{max(finished):9.1f}"
        f"{sum(use.pss_kib for use in memory) / count / 1024:8.1f}"
        f"{sum(use.private_dirty_kib for use in memory) / count / 1024:9.1f}"
    )
    return percentile(finished, 50)


async def measure_burst(spec: SandboxSpec) -> None:
    """Prints what a microVM holds after a job has used three quarters of its memory, and what is booked for it."""
    factory = await SandboxFactory.open(Settings(backend="firecracker"))
    try:
        box, burst_mb = await factory.launch(spec, warm=True), spec.memory_mb * 3 // 4
        result = await run_job(box, Job(f"b'x' * ({burst_mb} << 20)", timeout=600))
        if result.outcome != "ok":
            raise SystemExit(f"The job went wrong: {result}")
        held_mb = [box.memory().private_dirty_kib / 1024]
        await asyncio.sleep(IDLE_S)
        held_mb.append(box.memory().private_dirty_kib / 1024)
        limit_mb = spec.memory_mb + factory.backend.overhead_mb(spec.memory_mb)
    finally:
        await factory.aclose()
    print(f"After a job of {burst_mb} MiB it holds {held_mb[0]:.0f} MiB, and {held_mb[1]:.0f} MiB {IDLE_S} s later.")
    print(f"Of its limit of {limit_mb} MiB, {factory.backend.reserved_share * limit_mb:.0f} are set aside.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=16)
    parser.add_argument("--image", default="host")
    parser.add_argument("--memory-mb", type=int, default=128)
    options = parser.parse_args()
    if options.count < 1:
        parser.error("--count must be 1 or more")
    spec = SandboxSpec(image=options.image, memory_mb=options.memory_mb)
    try:
        booted, restored = (asyncio.run(measure(spec, options.count, cold_boot=cold)) for cold in (True, False))
    except UnsupportedHostError as reason:
        print(f"microVMs: not measured. {reason}")
    else:
        print(f"A restore gives a first result {booted / restored:.1f} times as fast as a boot. There is no target.")
        asyncio.run(measure_burst(spec))


if __name__ == "__main__":
    main()
