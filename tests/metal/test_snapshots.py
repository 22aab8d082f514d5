"""Clones of a snapshot, and the work that they exist for."""

import os
import time

from tailcut.measure.workloads.tasks import read_tasks
from tailcut.sandbox.backends.firecracker.backend import FirecrackerBackend
from tests.metal.hosts import pid_of
from tests.support import shared_data

RANDOM = "import random, os; print(random.random(), os.urandom(4).hex())"


def snapshot_of(host, box):
    inode = os.stat(f"/proc/{pid_of(box)}/root/snapshot.memory").st_ino
    stored = (host.factory.settings.state_dir / "firecracker/snapshots").glob("*/snapshot.memory")
    (found,) = (path.parent for path in stored if path.stat().st_ino == inode)
    return found


def test_twenty_clones_of_one_snapshot_answer_and_share_no_randomness(host):
    snapshots, printed = set(), []
    for number in range(20):
        box = host.launch()
        snapshots.add(snapshot_of(host, box))
        if number < 8:
            printed += host.python(box, RANDOM).stdout.split()
        assert host.run(box, ["echo", "ok"]).stdout == "ok\n"
        host.wait(box.destroy)
    assert len(snapshots) == 1
    assert len(set(printed)) == 16


def test_a_clone_has_the_hosts_time(host):
    taken = (snapshot_of(host, host.launch()) / "snapshot.memory").stat().st_mtime
    host.sleep(taken + 5 - time.time())
    box = host.launch()
    host.run(box, ["date"])
    before = time.time()
    guest = float(host.run(box, ["date", "+%s.%N"]).stdout)
    assert before - 1 < guest < time.time() + 1


def test_humaneval_passes_on_the_warm_interpreter_in_an_image_from_an_oci_layout(host):
    for task in read_tasks(shared_data("verification/HumanEval.jsonl.gz"))[::33]:
        box = host.launch()
        assert host.python(box, task.solution, tests=task.tests).passed, task.name
        host.wait(box.destroy)
    box = host.launch()
    assert not host.python(box, "import os; os._exit(0)", tests=task.tests).passed
    assert host.python(box, "import sys; print('heapq' in sys.modules)").stdout == "True\n"


def test_a_damaged_snapshot_is_taken_again_and_keeps_its_vcpus(open_host, caplog):
    first = open_host()
    state = snapshot_of(first, first.launch(cpus=3, warm=False, memory_mb=32)) / "snapshot.state"
    state.write_bytes(state.read_bytes()[:-100])
    host = open_host()
    box = host.launch(cpus=3, warm=False, memory_mb=32)
    assert "Taking a new snapshot" in caplog.text
    assert host.run(box, ["nproc"]).stdout == "3\n"
    assert len(box.guest.threads()) == 3


def test_another_firecracker_or_host_gets_other_snapshots(host, monkeypatch):
    def key():
        return FirecrackerBackend(host.factory.settings, host.factory.owner).host_key

    keys = [key()]
    assert keys == [host.factory.backend.host_key]
    module = "tailcut.sandbox.backends.firecracker.backend"
    monkeypatch.setattr(f"{module}.version_of", lambda _: "1.99.0")
    keys.append(key())
    monkeypatch.setattr(f"{module}.read_field", lambda *_: "another CPU")
    keys.append(key())
    real = os.uname()
    monkeypatch.setattr(os, "uname", lambda: os.uname_result((*real[:2], "7.0", *real[3:])))
    keys.append(key())
    assert len(set(keys)) == 4
