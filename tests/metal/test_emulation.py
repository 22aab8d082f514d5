"""The emulated host keeps clear of QEMU's faults."""

from pathlib import Path


def test_neither_the_hosts_kernel_nor_a_guests_uses_cmpxchg16b(host):
    for cpus in (Path("/proc/cpuinfo").read_text(), host.run(host.launch(), "cat /proc/cpuinfo").stdout):
        assert {"cx8", "cx16"} & set(cpus.split()) == {"cx8"}
