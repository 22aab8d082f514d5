"""Verdicts that load, a late host and a command's own tricks must not change. Every margin is in the kernel's time.

tests/sandbox/test_without_cgroups.py runs some of these again as an ordinary user.
"""

import asyncio
import contextlib
import os
import subprocess
import sys
import time
import types

import pytest

import tailcut
from benchmarks import differential
from benchmarks.differential import busy_loops
from tailcut.api.jobs import Job
from tailcut.api.sandboxes import Command, SandboxSpec
from tailcut.api.settings import Settings
from tailcut.grading.jobs import run_job
from tailcut.sandbox.factory import SandboxFactory
from tailcut.sandbox.memory import PolledLimit
from tailcut.sandbox.protocol import Start
from tailcut.scheduling import accounting
from tests.support import missing, need_root

SPIN = """
import os, signal, threading, time
def spin(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until: pass
"""


@pytest.fixture(scope="module")
def runner():
    with asyncio.Runner() as runner:
        yield runner


@pytest.fixture(scope="module")
def factory(runner):
    factory = runner.run(SandboxFactory.open(Settings(backend="namespaces")))
    yield factory
    runner.run(factory.aclose())


@pytest.fixture
def exact(factory):
    if factory.estimated:
        missing("a writable cgroup v2 with cpu.pressure")


@pytest.fixture
def open_box(runner, factory):
    yield lambda **spec: runner.run(factory.launch(SandboxSpec(**spec), scheduled=True, warm=True))
    for box in list(factory.sandboxes):
        runner.run(destroy(box))


async def destroy(box):
    await box.destroy()


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


def test_load_changes_no_verdict_of_any_shape(exact):
    """The short form of benchmarks/differential.py. What each job must get is known, so no quiet run is needed."""
    work = differential.trials(2 * len(differential.SHAPES), seed=1, limits_s=(0.6, 0.7))
    seen = differential.outcomes(work, loaded=True)
    assert [
        (trial.shape, outcome) for trial, outcome in zip(work, seen, strict=True) if outcome != trial.expected
    ] == []


def test_a_sleeper_that_stirs_the_init_is_charged_all_its_sleep(exact):
    """The init refreshes /proc/meminfo after a read, and reaps orphans. Nobody waits for either."""
    scripts = [f"for i in $(seq 30); do {stir}; sleep 0.1; done" for stir in ("cat /proc/meminfo", "(true &)")]
    jobs = [Job(script, language="bash", timeout=2.96) for script in scripts * 2]
    with tailcut.connect(backend="namespaces", max_running=32) as host, contextlib.ExitStack() as stack:
        for _ in range(7 * min(4, differential.CORES)):
            stack.enter_context(host.sandbox()).start("while :; do :; done", timeout=120)
        assert [result.outcome for result in host.run_group(jobs).results] == ["timeout"] * len(jobs)


@pytest.mark.parametrize(
    "work",
    [
        "for _ in range(750): (thread := threading.Thread(target=spin, args=[0.002])).start(); thread.join()",
        "signal.signal(signal.SIGCHLD, signal.SIG_IGN)\nfor _ in range(750):\n"
        "    if not os.fork(): spin(0.002); os._exit(0)\n"
        "    try: os.wait()\n    except ChildProcessError: pass",
    ],
    ids=["short threads", "children that nobody waits for"],
)
def test_a_commands_own_cpu_is_never_taken_for_waiting(runner, factory, open_box, work):
    try:
        result = runner.run(run_job(open_box(), Job(SPIN + work, timeout=0.5)))
    except tailcut.HostError:
        assert factory.estimated and "SIG_IGN" in work, "only a host with no cgroup may lose sight of CPU time"
    else:
        assert result.outcome == "timeout"
        assert result.cpu_s > 0.3 or (factory.estimated and "SIG_IGN" in work)


def test_a_commands_own_queueing_is_charged(runner, exact, open_box):
    work = "child = os.fork()\nfor _ in range(4): spin(0.06); time.sleep(0.2)\nchild and os.wait()"
    assert runner.run(run_job(open_box(), Job(SPIN + work, timeout=0.7))).outcome == "timeout"


def test_waits_in_series_are_not_charged(runner, open_box):
    (trial,) = differential.trials(1, seed=1, limits_s=(1, 1), shapes=["ring of pipes"])
    with busy_loops(3 * differential.CORES):
        assert runner.run(run_job(open_box(), trial.job)).outcome == "ok"


@pytest.mark.parametrize(
    ("code", "outcome"),
    [("time.sleep(0.3); print('x' * 2_000_000)", "ok"), ("time.sleep(1.3)", "timeout")],
    ids=["blocked on its output", "late by itself"],
)
def test_a_host_that_stalls_changes_no_verdict(runner, open_box, code, outcome):
    async def stall(box):
        job = asyncio.create_task(run_job(box, Job(f"import time; {code}", timeout=1)))
        await until(box.guest.threads)
        time.sleep(2)
        return await job

    assert runner.run(stall(open_box())).outcome == outcome


def test_the_ceiling_gives_no_verdict(runner, open_box, monkeypatch):
    monkeypatch.setattr(accounting, "ceiling_s", lambda limit_s: limit_s)
    box = open_box()
    # Long enough for the kernel to have spread the loops over every CPU.
    with busy_loops(2 * differential.CORES), pytest.raises(tailcut.HostError, match="reached the ceiling"):
        runner.run(run_job(box, Job("while True: pass", timeout=2)))


def test_background_work_holds_a_slot_until_it_ends(runner, factory, open_box):
    box, policy = open_box(), factory.scheduler.policy
    runner.run(box.run(Command("touch spin; (while [ -e spin ]; do :; done; exec sleep 600) &")))
    runner.run(until(lambda: policy.running == 1))
    if differential.CORES > 1:
        neighbour = open_box()
        runner.run(neighbour.run(Command("true")))
        assert neighbour.pin != box.pin
    runner.run(box.run(Command("rm spin")))
    runner.run(until(lambda: policy.running == 0))


def test_a_sleeper_lends_its_slot_again_after_a_command_that_overlapped_it(runner, factory, open_box):
    async def overlap(box):
        sleeper = asyncio.create_task(box.run(Command("sleep 600", timeout=600)))
        await until(box.guest.threads)
        await box.run(Command("sleep 0.2"))
        await until(lambda: factory.scheduler.policy.running == 0)
        assert not sleeper.done()
        sleeper.cancel()
        await asyncio.wait([sleeper])

    runner.run(overlap(open_box()))


def test_a_sleeper_lends_its_slot_and_takes_it_back(runner, factory, open_box):
    async def sleep_and_wake(box):
        with contextlib.suppress(asyncio.CancelledError):
            async with box.reservation() as reservation:
                with box.following(reservation):
                    start = Start(argv=["/bin/sh", "-c", "read x; while :; do :; done"], cwd="/", live_input=True)
                    process = box.spawn(start, 100)
                    supervision = asyncio.create_task(box.supervise(process, time.monotonic(), 600))
                    await until(lambda: not reservation.ticket.awake)
                    process.send(b"\n")
                    await until(lambda: reservation.ticket.awake)
                    process.stop("failed")
                    return (await supervision).result.outcome

    assert runner.run(sleep_and_wake(open_box())) == "failed"


@pytest.mark.parametrize("cloned", [True, False], ids=["cloned", "executed"])
def test_a_child_that_hides_dies_with_its_command_and_no_other_does(runner, open_box, cloned):
    hide = """
import ctypes, os, resource, time
if not os.fork():
    os.setsid(); resource.setrlimit(10, (5, 5)); ctypes.CDLL(None).prctl(15, b"{name}"); ctypes.CDLL(None).prctl(4, 0)
    os.fork() and os._exit(0)
    time.sleep(600)
os.wait()
"""
    box = open_box()
    assert runner.run(box.run(Command(["python", "-c", hide.format(name="earlier")]))).outcome == "ok"
    job = Job(
        hide.format(name="hidden") + "print('up', flush=True); time.sleep(600)",
        timeout=0.5,
        env={} if cloned else {"A": ""},
    )
    result = runner.run(run_job(box, job))
    assert (result.outcome, result.stdout) == ("timeout", "up\n")
    assert {"earlier", "hidden"} & set(runner.run(box.run(Command("cat /proc/[0-9]*/comm"))).stdout.split()) == {
        "earlier"
    }


def test_memory_in_a_file_counts(runner, open_box):
    code = "import os, time\nf = os.memfd_create('x')\nfor _ in range(150): os.write(f, bytes(1 << 20))\ntime.sleep(30)"
    box = open_box(memory_mb=64)
    assert runner.run(run_job(box, Job(code, timeout=60))).outcome == "out_of_memory"


@pytest.mark.parametrize(
    "code", ["b'x' * (100 << 20)", "import mmap; m = mmap.mmap(-1, 100 << 20); m[::4096] = bytes(100 << 8)"]
)
def test_a_short_peak_of_memory_counts(runner, open_box, code):
    for _ in range(5):
        assert runner.run(run_job(open_box(memory_mb=64), Job(code, memory_mb=64))).outcome == "out_of_memory"


def test_pages_of_the_images_files_do_not_count(runner, open_box):
    code = """
import glob, mmap, os, time
paths = sorted(filter(os.path.isfile, glob.glob("/usr/lib/*/*.so*") + glob.glob("/usr/bin/*")), key=os.path.getsize)
maps, seen = [], set()
while sum(map(len, maps)) < 96 << 20:
    if (path := os.path.realpath(paths.pop())) not in seen:
        seen.add(path)
        maps.append(mmap.mmap(os.open(path, os.O_RDONLY), 0, prot=mmap.PROT_READ))
        maps[-1][: 96 << 20 : 4096]
time.sleep(0.3)
"""
    result = runner.run(run_job(open_box(memory_mb=64), Job(code, memory_mb=64, timeout=60)))
    assert result.outcome == "ok", result.stderr


def test_a_hog_in_the_background_is_killed_and_no_later_command_is_blamed(runner, open_box):
    box = open_box(memory_mb=64)
    hog = "import time; open('go').read(); x = b'a' * (150 << 20); time.sleep(600)"
    runner.run(box.run(Command(f'mkfifo go; python -c "{hog}" & echo $! >pid')))
    assert runner.run(box.run(Command(": >go; while kill -0 $(cat pid); do sleep 0.05; done"))).outcome == "ok"
    assert runner.run(box.run(Command("false"))).outcome == "failed"


@pytest.mark.parametrize("disk_mb", [0, 512])
def test_a_kill_for_the_hosts_memory_is_a_host_error_whatever_the_exit_status(runner, open_box, disk_mb):
    box = open_box(memory_mb=128 if disk_mb else 512, disk_mb=disk_mb)
    if not box.cgroup.has_memory:
        missing("a writable memory controller")
    if disk_mb:
        # Page cache takes it to its own limit, which kills nothing. A hog is still its own doing.
        assert runner.run(box.run(Command("head -c 200M /dev/zero >large && rm large"))).outcome == "ok"
        assert runner.run(box.run(Command("python -c \"b'a' * (200 << 20)\""))).outcome == "out_of_memory"
    names = ("memory.limit_in_bytes", "memory.max")
    (limit,) = (
        path for folder in box.cgroup.folders for name in names if os.path.exists(path := f"{folder}/../{name}")
    )
    with open(limit) as file:
        before = file.read()
    with open(limit, "w") as file:
        file.write(str(96 << 20))
    try:
        with pytest.raises(tailcut.HostError, match="host ran out of memory"):
            runner.run(box.run(Command("python -c \"x = b'a' * (200 << 20); print(7)\" | tail -1")))
    finally:
        with open(limit, "w") as file:
            file.write(before)


def test_a_peer_that_is_slow_to_answer_is_not_charged_and_a_deadlock_is(runner, open_box):
    async def converse(asker, answerer, answer):
        def start(text):
            return Start(argv=["/bin/sh", "-c", text], cwd="/", env=asker.image.env, live_input=True)

        began = time.monotonic()
        asking = asker.spawn(start("echo; read x"), 100, lambda _, data: answering.send(data))
        answering = answerer.spawn(start(answer), 100, lambda _, data: asking.send(data))
        answered = asyncio.create_task(answerer.supervise(answering, began, 60, peer=asking))
        asked = await asker.supervise(asking, began, 0.3, peer=answering)
        answering.stop("failed")
        await answered
        return asked.result.outcome

    boxes = open_box(), open_box()
    think = "read x; python -c 'import time\nwhile time.process_time() < 0.7: pass'; echo"
    assert runner.run(converse(*boxes, think)) == "ok"
    assert runner.run(converse(*boxes, "read x; read y")) == "timeout"


def test_polling_sees_the_memory_of_a_process_with_many_groups():
    """They come before its sizes in /proc/PID/status, and fill more than a page."""
    need_root()
    command = [sys.executable, "-c", "held = b'x' * (32 << 20); print(flush=True); input()"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, extra_groups=range(5000)) as hog:
        hog.stdout.readline()
        guest = types.SimpleNamespace(proc_fd=os.open("/proc", os.O_RDONLY), processes=lambda: [str(hog.pid)])
        victim = PolledLimit(guest, 16 << 10).process_to_kill()
        os.close(guest.proc_fd)
        hog.stdin.write(b"\n")
    assert victim == hog.pid
