"""Whether load changes any verdict: the same seeded jobs on a quiet host, and at 8 a core beside busy loops.

Half of the jobs need 0.6 of their time limit, and half 1.5 times it. Each measures its work by its own CPU clock, so a
slower CPU changes nothing. `python -m benchmarks.differential [JOBS [SEED]]`; exits with 1 if a verdict is wrong.
"""

import contextlib
import os
import random
import subprocess
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import tailcut

CORES = len(os.sched_getaffinity(0))
JOBS_PER_CORE = 8

_PRELUDE = """\
import os, signal, sys, threading, time
def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until: pass
def in_children(count, work):
    for number in range(count):
        if not os.fork(): work(number); os._exit(0)
    for _ in range(count): os.wait()
"""
# Each takes NEED seconds on a quiet host.
SHAPES = {
    "one thread": "spin(NEED)",
    "sleep": "time.sleep(NEED)",
    "work and sleep": "for _ in range(10): spin(NEED / 20); time.sleep(NEED / 20)",
    "short threads": """
while time.process_time() < NEED:
    (thread := threading.Thread(target=spin, args=[0.002])).start(); thread.join()""",
    "short processes": "while sum(os.times()[:4]) < NEED: in_children(1, lambda _: spin(0.004))",
    "crowd": "in_children(4, lambda _: spin(NEED / 4))",
    "crowd, then sleep": "in_children(3, lambda _: spin(NEED / 6)); time.sleep(NEED / 2)",
    "ring of pipes": """
pipes = [os.pipe() for _ in range(4)]
def relay(number):
    for lap in range(1, 21):
        os.read(pipes[number][0], 1); spin(NEED / 80 * lap - time.thread_time()); os.write(pipes[number - 1][1], b"x")
os.write(pipes[0][1], b"x"); in_children(4, relay)""",
    "output": "time.sleep(NEED / 2); print('x' * 2_000_000); spin(NEED / 2 - time.thread_time())",
    "progress lines": "for line in range(20): time.sleep(NEED / 20); print(line, flush=True)",
    "memory watch": """
for _ in range(5): open("/proc/meminfo").read(); os.sysconf("SC_PHYS_PAGES"); time.sleep(NEED / 5)""",
    "wide": "in_children(2, lambda _: spin(NEED))",
    "wide, one thread": "spin(NEED)",
}


class Trial(NamedTuple):
    """A job, and the outcome that it must have."""

    shape: str
    job: tailcut.Job
    expected: str


def trials(
    count: int, seed: int, limits_s: Sequence[float] = (0.4, 0.6), shapes: Sequence[str] = (*SHAPES,)
) -> list[Trial]:
    """Each shape comes in turn, within its limit and then over it. The seed picks the limits and the order."""
    source, made = random.Random(seed), []
    for number in range(count):
        shape = shapes[number // 2 % len(shapes)]
        limit_s, (share, expected) = source.uniform(*limits_s), [(0.6, "ok"), (1.5, "timeout")][number % 2]
        code = f"{_PRELUDE}NEED = {share * limit_s}\n{SHAPES[shape]}\n"
        made.append(
            Trial(shape, tailcut.Job(code, timeout=limit_s, cpus=2 if "wide" in shape else 1, memory_mb=64), expected)
        )
    source.shuffle(made)
    return [trial for trial in made if trial.job.cpus <= CORES]


@contextlib.contextmanager
def busy_loops(count: int) -> Iterator[None]:
    """Load that the scheduler knows nothing of. The loops end with this process, however it ends."""
    code = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(100_000))"
    loops = [subprocess.Popen([sys.executable, "-S", "-c", code]) for _ in range(count)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def outcomes(work: Sequence[Trial], *, loaded: bool) -> list[str]:
    settings = {"max_running": JOBS_PER_CORE * CORES} if loaded else {}
    with tailcut.connect(backend="namespaces", **settings) as host, busy_loops(CORES if loaded else 0):
        results = [result for _, result in sorted(host.as_completed(trial.job for trial in work))]
    return [result.outcome if isinstance(result, tailcut.Result) else type(result).__name__ for result in results]


def main(count: int = 2000, seed: int = 1) -> None:
    work = trials(count, seed)
    quiet, loaded = outcomes(work, loaded=False), outcomes(work, loaded=True)
    wrong = Counter(
        (trial.shape, trial.expected, *seen)
        for trial, *seen in zip(work, quiet, loaded, strict=True)
        if seen != [trial.expected] * 2
    )
    for (shape, expected, when_quiet, when_loaded), times in wrong.items():
        print(f"{times} x {shape}, which should be {expected}: {when_quiet} when quiet, {when_loaded} under load")
    differing = sum(map(str.__ne__, quiet, loaded))
    print(
        f"Of {len(work)} jobs, {differing} had another verdict under load, and {wrong.total()} a wrong one either way"
    )
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
