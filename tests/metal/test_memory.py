"""What a microVM holds of the host's memory, and what is booked for it. Both depend on Firecracker's version."""

import time

from tailcut.api.sandboxes import SandboxSpec
from tailcut.host.ledger import Ledger
from tailcut.host.table import Table
from tailcut.sandbox.backends.firecracker.programs import version_numbers

BURST_MIB = 96
BURST = f"import hashlib; print(hashlib.md5(b'x' * ({BURST_MIB} << 20)).hexdigest())"


def gives_memory_back(host):
    return version_numbers(host.factory.backend.provenance()["version"]) >= (1, 14)


def test_memory_that_a_guest_frees_goes_back_from_1_14_and_its_files_and_processes_stay(host):
    box = host.launch()
    host.run(box, "head -c 4000000 /dev/urandom >kept; md5sum kept >kept.md5; sleep 999 & echo $! >pid")
    before_kib = box.memory().private_dirty_kib

    def grown_mib():
        return (box.memory().private_dirty_kib - before_kib) / 1024

    first = host.run(box, ["python", "-c", BURST])
    deadline = time.monotonic() + (120 if gives_memory_back(host) else 0)
    while grown_mib() > BURST_MIB / 4 and time.monotonic() < deadline:
        host.sleep(0.5)
    assert grown_mib() <= BURST_MIB / 4 if gives_memory_back(host) else grown_mib() > BURST_MIB * 3 / 4
    assert (first.outcome, host.run(box, ["python", "-c", BURST]).stdout) == ("ok", first.stdout)
    assert host.run(box, "md5sum -c kept.md5 && kill $(cat pid)").exit_code == 0


def test_more_microvms_fit_than_their_limits_would_only_where_they_give_memory_back(host):
    ledger, spec, count = Ledger(host.factory, Table()), SandboxSpec(memory_mb=512), 0
    while ledger.reserve([spec]) is None:
        ledger.launched()
        count += 1
    limits = count * ledger.cost_mb([spec]) / ledger.budget_mb
    assert 1.5 < limits <= 4 if gives_memory_back(host) else 0.5 < limits <= 1
