"""What `make test-metal` runs: these pytest suites, in emulated hosts that have one of this machine's CPUs each."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.emulated import assets
from tests.emulated.host import IS_ARM64, USER_ID, EmulatedHost, EmulationError
from tests.emulated.image import DRIVE, prepare_drive
from tests.support import BIN, REPO

LOGS = REPO / ".cache" / "test-metal"
TIMEOUT_S = 3000
_MOST_HOSTS = 2
_SUITE_PATHS = ("tests/contract", "tests/metal", "tests/server/test_api.py")

PYTEST = "pytest -q -ra -p pytest_timeout -p no:cacheprovider --timeout=600 --durations=5 --basetemp=$(mktemp -d)"
ENVIRONMENT = {
    "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    "PYTHONPATH": REPO,
    "OPENBLAS_NUM_THREADS": "1",
    "TAILCUT_EMULATED_HOST": "1",
    "TAILCUT_BOOT_TIMEOUT": "300",
    "TAILCUT_TEST_SLOWNESS": "20",
    "TAILCUT_TEST_BACKEND": "firecracker",
    "TAILCUT_STATE_DIR": "/var/lib/tailcut",
}
SET_UP = """
set -e
modprobe -a virtio_blk ext4 loop
# Sandboxes' disks need a real one beneath them: a tmpfs would count as their memory.
mount -t ext4 -o noinit_itable /dev/vda /var/lib
mkdir -m 1777 /var/lib/others
install -d -o user -g user /home/user
cd /sys/fs/cgroup
mkdir user user/session
echo "+cpuset +cpu +memory +pids" >user/cgroup.subtree_control
chown -R user:user user
"""
_NAMESPACES = (
    "TAILCUT_TEST_BACKEND=namespaces TAILCUT_TEST_SLOWNESS=10 TAILCUT_STATE_DIR=$(mktemp -du -p /var/lib/others)"
)
# As systemd would start a user's service: in a leaf of a cgroup that is delegated to them.
_AS_USER = (
    "echo $$ >/sys/fs/cgroup/user/session/cgroup.procs; export HOME=/home/user TAILCUT_TEST_CGROUP_PARENT=/user; "
    f"exec setpriv --reuid={USER_ID} --regid={USER_ID} --clear-groups sh -c"
)


class Suite(NamedTuple):
    name: str
    command: str


# Longest first, since they run side by side. The last changes its whole host.
SUITES = [
    Suite("contract-firecracker", f"{PYTEST} tests/contract"),
    Suite("microvms", f"{PYTEST} tests/metal --ignore tests/metal/whole_host"),
    Suite("api-firecracker", f"TAILCUT_POOL_SIZE=0 {PYTEST} tests/server/test_api.py"),
    Suite("contract-namespaces-root", f"{_NAMESPACES} {PYTEST} tests/contract"),
    Suite("contract-namespaces-user", f"{_AS_USER} '{_NAMESPACES} {PYTEST} tests/contract'"),
    Suite("whole-host", f"{PYTEST} tests/metal/whole_host"),
]
# The others need SMT, systemd or x86-64's tools.
ON_ARM64 = [suite for suite in SUITES if suite.name in ("contract-firecracker", "contract-namespaces-root")]


def _rewrite_assertions():
    """pytest caches rewritten test modules beside them, which it can't do from inside."""
    env = {**os.environ, "TAILCUT_EMULATED_HOST": "1"}
    command = [BIN / "pytest", "--collect-only", "-p", "no:cacheprovider", *_SUITE_PATHS]
    subprocess.run(command, cwd=REPO, env=env, capture_output=True)


def run_on_one_host(cpu, waiting):
    """Boots a host on that CPU, and takes suites from `waiting` until none is left. Returns those that failed."""
    logs, failed = LOGS / f"cpu{cpu}", []
    with tempfile.NamedTemporaryFile(dir=DRIVE.parent) as disk:
        assets.output("cp", "--sparse=always", DRIVE, disk.name)
        drive = "-drive", f"file={disk.name},if=virtio,format=raw,cache=unsafe"
        with EmulatedHost(logs, memory_mb=8192, qemu_arguments=drive, cpu=cpu) as host:
            status, output = host.run(SET_UP)
            if IS_ARM64 and not status:
                status, output = host.run("python -m tests.emulated.image", env=ENVIRONMENT)
            if status:
                raise EmulationError(f"The emulated host's set-up failed:\n{output}")
            for suite in waiting:
                log = logs / f"{suite.name}.log"
                text = f"sh -c {shlex.quote(suite.command)} >{shlex.quote(str(log))} 2>&1"
                if host.run(text, env=ENVIRONMENT, timeout=TIMEOUT_S)[0]:
                    failed.append(suite.name)
                print(f"== {suite.name}\n{log.read_text(errors='replace')}", end="", flush=True)
    return failed


def main(arguments):
    started = time.monotonic()
    suites = [Suite("chosen", f"{PYTEST} {shlex.join(arguments)}")] if arguments else ON_ARM64 if IS_ARM64 else SUITES
    cpus, waiting = sorted(os.sched_getaffinity(0))[: min(len(suites), _MOST_HOSTS)], iter(suites)
    shutil.rmtree(LOGS, ignore_errors=True)
    _rewrite_assertions()
    prepare_drive()
    try:
        with ThreadPoolExecutor(len(cpus)) as hosts:
            failed = [name for names in hosts.map(lambda cpu: run_on_one_host(cpu, waiting), cpus) for name in names]
    except EmulationError as error:
        return f"{error}\nLogs are in {LOGS}."
    finally:
        DRIVE.unlink()
    if failed:
        return f"test-metal: {', '.join(failed)} failed. Logs, with the hosts' consoles, are in {LOGS}."
    print(f"test-metal: every suite passed, in {time.monotonic() - started:.0f} s.")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
