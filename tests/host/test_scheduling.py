"""The scheduler on real sandboxes. These check order and verdicts; benchmarks/ has the speeds."""

import asyncio
import contextlib
import itertools
import os

import pytest

import tailcut
from tailcut.api.sandboxes import SandboxSpec
from tailcut.api.settings import Settings
from tailcut.grading.jobs import run_job
from tailcut.linux.pin import Pin
from tailcut.sandbox.factory import SandboxFactory
from tests.support import eventually

CORES = len(os.sched_getaffinity(0))


def spin(seconds):
    return f"import time\nwhile time.process_time() < {seconds}: pass\n"


@pytest.fixture(scope="module")
def one_at_a_time():
    with tailcut.connect(backend="namespaces", max_running=1) as host:
        yield host


def test_queueing_is_not_running(host):
    results = host.run_group([tailcut.Job("import time; time.sleep(.3); print(7)", timeout=1)] * 64).results
    assert {(result.outcome, result.stdout) for result in results} == {("ok", "7\n")}
    assert max(result.queue_s for result in results) > 0


def test_load_changes_no_verdict(host):
    results = host.run_group([tailcut.Job(spin(0.5), timeout=1)] * 8 * min(CORES, 2)).results
    assert {result.outcome for result in results} == {"ok"}


@pytest.mark.parametrize(
    "code",
    [
        spin(0.5),
        "import os\nwhile sum(os.times()[:4]) < 0.5: os.system('seq 20 | xargs -n1 sh -c \"/bin/true; :\"')",
        "import os, threading\nwhile sum(os.times()[:4]) < 0.5:\n"
        "    (thread := threading.Thread(target=sum, args=[range(300_000)])).start(); thread.join()",
    ],
    ids=["one thread", "short processes", "short threads"],
)
def test_waiting_behind_other_sandboxes_is_not_charged(code, caplog):
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cpus)])
    try:
        with tailcut.connect(backend="namespaces", max_running=6) as host:
            results = host.run_group([tailcut.Job(code, timeout=1)] * 6).results
    finally:
        os.sched_setaffinity(0, cpus)
    assert {result.outcome for result in results} == {"ok"}
    # Where waits are only sampled, a job in doubt runs again, and by then it may be alone.
    reruns = caplog.text.count("too busy to tell") if "estimated from samples" in caplog.text else 0
    assert sum(result.wall_s > 1 and result.contended_s > 0.5 for result in results) >= len(results) - reruns


@pytest.mark.parametrize(
    "code",
    [
        "import time; time.sleep(3)",
        "import os\nfor _ in range(100):\n    if not os.fork(): break\n" + spin(0.05) + "os.wait()",
        "import os\nfor _ in range(3): os.fork()\nfor _ in range(400): os.system('true')",
        "import os\nfor _ in range(50): os.system('sleep 0.02')",
    ],
    ids=["sleeping", "own spinners", "own short processes", "short sleepers"],
)
def test_a_jobs_own_waiting_is_charged(host, code):
    assert host.run(code, timeout=0.5).outcome == "timeout"


# A parent waits for a CLONE_VFORK child uninterruptibly, as it does for a lock in the kernel.
BLOCK = """
import ctypes, os
if not ctypes.CDLL(None).syscall({"x86_64": 56, "aarch64": 220}[os.uname().machine], 0x4000 | 17, 0, 0, 0, 0):
    time.sleep(1)
    os._exit(0)
"""


def test_time_blocked_in_the_kernel_is_in_doubt_under_load_and_only_then():
    def outcome(box, pause):
        return box.exec(["python3", "-c", spin(0.4) + pause], timeout=0.8).outcome

    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cpus)])
    try:
        with tailcut.connect(backend="namespaces", max_running=6) as host, contextlib.ExitStack() as stack:
            box, *others = (stack.enter_context(host.sandbox()) for _ in range(6))
            assert box.exec(["python3", "-c", "import time" + BLOCK], timeout=0.3).outcome == "timeout"
            for other in others:
                other.start("while :; do :; done")
            assert outcome(box, "time.sleep(3)") == "timeout"
            with pytest.raises(tailcut.HostError, match="too busy to tell"):
                outcome(box, BLOCK)
    finally:
        os.sched_setaffinity(0, cpus)


def test_a_running_command_has_its_cpus_to_itself(host):
    code = spin(0.1) + "import os; print(*os.sched_getaffinity(0))"
    assert len(host.run(code).stdout.split()) == 1
    assert len(host.run(code, cpus=min(CORES, 2)).stdout.split()) == min(CORES, 2)


def test_jobs_run_in_order_and_the_last_is_the_straggler(one_at_a_time):
    group = one_at_a_time.run_group([tailcut.Job(spin(0.03) + "print(time.monotonic())")] * 5)
    ends = [float(result.stdout) for result in group.results]
    assert ends == sorted(ends)
    assert group.straggler == 4


@pytest.mark.parametrize("holder", ["echo up; sleep 600", "echo up; while :; do :; done"], ids=["asleep", "endless"])
def test_no_command_keeps_the_only_cpu(one_at_a_time, holder):
    with one_at_a_time.sandbox() as box:
        first = box.start(holder)
        eventually(lambda: first.stdout)
        assert one_at_a_time.run("print(1)").stdout == "1\n"
        assert not first.done


def test_commands_that_overlap_in_one_sandbox_hold_one_cpu(host):
    with host.sandbox() as box:
        spinners = [box.start("echo up; while :; do :; done") for _ in range(2)]
        eventually(lambda: all(spinner.stdout for spinner in spinners))
        assert host.status().running == 1
        spinners[1].kill()
        assert box.exec("sleep 0.1").outcome == "ok"
        assert host.status().running == 1


def test_a_sandbox_may_move_while_a_clone_joins_it():
    async def run_while_moving():
        factory = await SandboxFactory.open(Settings(backend="namespaces"))
        try:
            box = await factory.launch(SandboxSpec(), warm=True)
            cpus = itertools.cycle(factory.topology.cpu_ids)
            for _ in range(300):
                job = asyncio.create_task(run_job(box, tailcut.Job("print(1)", timeout=60)))
                while not job.done():
                    box.place(Pin((next(cpus),)))
                    await asyncio.sleep(0)
                assert job.result().stdout == "1\n"
        finally:
            await factory.aclose()

    asyncio.run(run_while_moving())
