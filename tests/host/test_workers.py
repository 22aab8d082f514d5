"""A host of two workers is one host, and a trainer can't disturb it. These use real processes and real sandboxes."""

import collections
import contextlib
import ctypes
import enum
import logging
import os
import signal
import subprocess
import sys
import time
import types
from concurrent.futures import ThreadPoolExecutor

import pytest

import tailcut
from tests.host import processes
from tests.server.agents import serving
from tests.support import eventually, missing

SLEEP = "import time; time.sleep(600)"
WHERE = "import os; print(*sorted(os.sched_getaffinity(0)))"


def spin(seconds):
    return f"import time\nwhile time.process_time() < {seconds}: pass\n"


@pytest.fixture(scope="module", autouse=True)
def two_cpus():
    """Each worker then has one, wherever the tests run."""
    cpus = os.sched_getaffinity(0)
    if len(cpus) < 2:
        missing("two CPUs")
    os.sched_setaffinity(0, two := sorted(cpus)[:2])
    yield two
    os.sched_setaffinity(0, cpus)


def connect(**settings):
    return tailcut.connect(backend="namespaces", workers=2, **settings)


@pytest.fixture(scope="module")
def host(two_cpus):
    with connect() as host:
        yield host


@pytest.fixture(scope="module")
def agent(two_cpus):
    with serving("--workers=2") as agent:
        yield agent


def worker_of(box):
    return box.id.rpartition(".")[2].partition("-")[0]


def test_each_worker_has_its_own_cpu_and_there_is_one_status(host, two_cpus):
    assert sorted(tuple(os.sched_getaffinity(pid)) for pid in processes.workers()) == [(cpu,) for cpu in two_cpus]
    with host.sandbox() as first, host.sandbox() as second:
        assert worker_of(first) != worker_of(second)
        first.write("name", "first")
        second.write("name", "second")
        assert (first.read("name"), second.read("name")) == (b"first", b"second")
        status = host.status()
        assert (status.vcpus, status.max_running, status.sandboxes) == (2, 2, 2)


def test_a_job_may_be_wider_than_a_workers_share(host, two_cpus):
    results = host.run_group([tailcut.Job(WHERE, cpus=2)] * 4).results
    assert {tuple(map(int, result.stdout.split())) for result in results} == {tuple(two_cpus)}


def test_groups_finish_oldest_first(host):
    def end_of_group():
        return max(float(result.stdout) for result in host.run_group([job] * 8).results)

    job = tailcut.Job(spin(0.05) + "print(time.monotonic())")
    with ThreadPoolExecutor(3) as threads:
        groups = []
        for _ in range(3):
            groups.append(threads.submit(end_of_group))
            time.sleep(0.03)
        ends = [group.result() for group in groups]
    assert ends == sorted(ends)


def test_a_job_never_waits_behind_a_long_one_while_a_cpu_is_idle(host):
    members = [tailcut.Job("while True: pass", timeout=600), *[tailcut.Job(WHERE)] * 6]
    began = time.monotonic()
    with contextlib.closing(host.as_completed(members)) as finished:
        last_used = {next(finished)[1].stdout: time.monotonic() - began for _ in range(6)}
    # After a second one may share with the endless job, but only on a host so slow that the other CPU is still busy.
    # One may also have had that CPU first, while the endless job's sandbox was starting.
    assert len(last_used) == 1 or min(last_used.values()) > 0.5 or max(last_used.values()) < 1


def test_commands_in_one_workers_sandboxes_borrow_the_others_cpu(host):
    with contextlib.ExitStack() as stack:
        boxes = [stack.enter_context(host.sandbox()) for _ in range(3)]
        pair = max(([box for box in boxes if worker_of(box) == worker_of(one)] for one in boxes), key=len)
        report = "while :; do read -r line; case $line in Cpus_allowed_list*) break; esac; done </proc/self/status"
        spinners = [box.start(f"{report}; echo $line; while :; do :; done") for box in pair]
        eventually(lambda: all(spinner.stdout for spinner in spinners))
        assert spinners[0].stdout != spinners[1].stdout
        assert host.run("print(1)").stdout == "1\n"


def test_values_and_errors_arrive_as_themselves(host):
    class Word(enum.StrEnum):
        HELLO = "hello"

    class Mine(tailcut.Job):
        pass

    files = collections.defaultdict(lambda: b"", {"a": memoryview(b"data")})
    code = "import os; print(os.environ['W'], open('a').read())"
    job = Mine(code, env=types.MappingProxyType({"W": Word.HELLO}), files=files, fetch={"a"})
    result = host.run_job(job)
    assert (result.stdout, result.files) == ("hello data\n", {"a": b"data"})
    with pytest.raises(tailcut.UnknownImageError):
        host.run("", image="absent")
    with host.sandbox() as box:
        with pytest.raises(FileNotFoundError) as raised:
            box.read("absent")
        assert "absent" in raised.value.filename
        with pytest.raises(ZeroDivisionError):
            box.exec("echo up; sleep 600", on_output=lambda *_: 1 / 0)
    with pytest.raises(tailcut.SandboxGoneError):
        box.exec("true")


def test_a_trainer_that_holds_the_gil_changes_no_verdict(host):
    jobs = [tailcut.Job("import time; time.sleep(.3); print('x' * 2_000_000)", timeout=1)]
    jobs.append(tailcut.Job("import time; time.sleep(1.2)", timeout=1))
    with ThreadPoolExecutor() as threads:
        group = threads.submit(host.run_group, jobs)
        eventually(lambda: host.status().sandboxes == 2 or group.done())
        ctypes.PyDLL(None).usleep(1_500_000)
        assert [result.outcome for result in group.result().results] == ["ok", "timeout"]


def test_a_dead_worker_is_replaced_and_only_its_sandboxes_are_lost(host, caplog):
    boxes = [host.sandbox() for _ in range(2)]
    with ThreadPoolExecutor() as threads:
        group = threads.submit(host.run_group, [tailcut.Job(f"{spin(0.02)}print({n})") for n in range(20)])
        eventually(lambda: host.status().running == 2 or group.done())
        os.kill(victim := processes.workers()[0], signal.SIGKILL)
        assert [result.stdout for result in group.result().results] == [f"{n}\n" for n in range(20)]
    outcomes = []
    for box in boxes:
        with box:
            try:
                outcomes.append(box.exec("true").outcome)
            except tailcut.HostError as error:
                outcomes.append(str(error))
    assert sorted(outcomes) == ["The sandbox was lost: its worker died. Open a new one.", "ok"]
    assert "A worker died" in caplog.text
    assert host.status().max_running == len(processes.workers()) == 2
    assert processes.cgroups_of(victim) == []


def test_there_is_one_memory_budget_and_one_cap_on_sandboxes():
    with connect(memory_mb=1024, max_sandboxes=3) as host:
        assert host.run("", memory_mb=1024).outcome == "ok"
        timed = tailcut.Job(
            "import time; print(time.monotonic()); time.sleep(.05); print(time.monotonic())", memory_mb=600
        )
        moments = [
            float(word)
            for result in sorted(host.run_group([timed] * 6).results, key=lambda r: float(r.stdout.split()[0]))
            for word in result.stdout.split()
        ]
        assert moments == sorted(moments)
        with host.sandbox(), host.sandbox(), pytest.raises(tailcut.OverloadedError, match="512 MiB"):
            host.sandbox()
        for _ in range(3):
            host.sandbox(memory_mb=64)
        with pytest.raises(tailcut.OverloadedError, match="max_sandboxes"):
            host.sandbox(memory_mb=64)


def test_warnings_reach_the_trainers_logging_once(host, caplog):
    with caplog.at_level(logging.WARNING), connect(pool_size=0):
        pass
    (record,) = [record for record in caplog.records if "Another tailcut" in record.getMessage()]
    assert (record.name, record.levelname) == ("tailcut.sandbox.factory", "WARNING")


def test_sandboxes_die_with_a_killed_trainer_whose_fork_lives_on(tmp_path):
    # It has no guard for __main__, and connects from a thread that then ends.
    (script := tmp_path / "trainer.py").write_text("""
import os, time, tailcut
from concurrent.futures import ThreadPoolExecutor
with ThreadPoolExecutor() as threads:
    host = threads.submit(tailcut.connect, backend="namespaces", workers=2).result()
boxes = [host.sandbox() for _ in range(2)]
assert all(box.exec("setsid sleep 600 &").outcome == "ok" for box in boxes)
if child := os.fork():
    print(child, flush=True)
time.sleep(600)
""")
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as trainer:
        child = int(trainer.stdout.readline())
        try:
            family, workers = set(processes.descendants(trainer.pid)) - {child}, processes.workers(trainer.pid)
            trainer.kill()
            eventually(lambda: not any(map(processes.is_running, family)))
        finally:
            os.kill(child, signal.SIGKILL)
    assert len(workers) == 2 and processes.cgroups_of(*workers) == []


def test_any_worker_serves_any_sandbox_and_there_is_one_set_of_metrics(agent):
    before = agent.metric("tailcut_results_total", outcome="ok")
    ids = [agent.post("/v1/sandboxes", {}).json()["id"] for _ in range(2)]
    for sandbox_id in ids:
        assert agent.post(f"/v1/sandboxes/{sandbox_id}/exec", {"args": "true"}).json()["outcome"] == "ok"
        # An idle connection sends the next to the other worker.
        with agent.connection():
            assert agent.post(f"/v1/sandboxes/{sandbox_id}/exec", {"args": "true"}).json()["outcome"] == "ok"
    assert agent.metric("tailcut_results_total", outcome="ok") == before + 4
    assert (agent.metric("tailcut_sandboxes"), agent.metric("tailcut_max_running")) == (2, 2)
    for sandbox_id in ids:
        agent.delete(f"/v1/sandboxes/{sandbox_id}")


def test_a_request_whose_worker_dies_gets_the_status_that_verl_retries(agent):
    agent.post("/run_code", {"code": "", "language": "python"})
    counted = agent.metric("tailcut_results_total")
    with ThreadPoolExecutor() as threads, tailcut.connect(agent.url) as host:
        reply = threads.submit(agent.post, "/run_code", {"code": SLEEP, "language": "python", "run_timeout": 600})
        job = threads.submit(host.run, "import time; time.sleep(1); print(7)")
        eventually(lambda: agent.status()["sandboxes"] == 2)
        for pid in processes.workers(agent.process.pid):
            os.kill(pid, signal.SIGKILL)
        assert (reply.result().status_code, reply.result().json()["error"]) == (504, "worker_lost")
        assert job.result().stdout == "7\n"
    assert agent.metric("tailcut_results_total") == counted + 1
    assert agent.metric("tailcut_host_faults_total") == 2
    eventually(agent.is_idle)
