"""What `make test-metal` runs: one boot of the emulated host, and these pytest suites inside it."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from typing import NamedTuple

from tests.emulated.host import IS_ARM64, USER_ID, EmulatedHost, EmulationError, EmulatorBugError
from tests.emulated.image import DRIVE, prepare_drive
from tests.support import BIN, REPO

LOGS = REPO / ".cache" / "test-metal"
TIMEOUT_S = 3000
_SUITE_PATHS = ("tests/contract", "tests/metal", "tests/server/test_api.py")

# A guest of the emulated host can, rarely, spin or have its CPU reset. Only a test that met that runs again, and says
# so. A guest that tailcut's init or the kernel ends says so on its console, and its test just fails.
PYTEST = (
    "pytest -q -raR -p pytest_timeout -p no:cacheprovider --timeout=600 --durations=5 --basetemp=$(mktemp -d) "
    "-p pytest_rerunfailures --reruns=1 --only-rerun=stopped.answering --only-rerun=triple.fault"
)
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

    def status(self):
        """None until it has ended."""
        path = LOGS / f"{self.name}.status"
        return int(path.read_text()) if path.exists() and path.read_text() else None


# Longest first, since they run side by side.
TOGETHER = [
    Suite("contract-firecracker", f"{PYTEST} tests/contract"),
    Suite("microvms", f"{PYTEST} tests/metal --ignore tests/metal/whole_host"),
    Suite("api-firecracker", f"TAILCUT_POOL_SIZE=0 {PYTEST} tests/server/test_api.py"),
    Suite("contract-namespaces-root", f"{_NAMESPACES} {PYTEST} tests/contract"),
    Suite("contract-namespaces-user", f"{_AS_USER} '{_NAMESPACES} {PYTEST} tests/contract'"),
]
# These take CPUs away from everything else.
ALONE = [Suite("whole-host", f"{PYTEST} tests/metal/whole_host")]
# The others need SMT, systemd or x86-64's tools.
ON_ARM64 = [suite for suite in TOGETHER if suite.name in ("contract-firecracker", "contract-namespaces-root")]


def run_suites(host, suites):
    """Runs as many at once as this machine has CPUs, and prints each as it ends."""
    for suite in suites:
        (LOGS / f"{suite.name}.sh").write_text(suite.command)
    one = 'sh "$0.sh" >"$0.out" 2>&1; echo $? >"$0.status"; echo "== ${0##*/}"; cat "$0.out"'
    stems = shlex.join(str(LOGS / suite.name) for suite in suites)
    lanes = min(len(os.sched_getaffinity(0)), 4)
    if suites:
        text = f"printf '%s\\0' {stems} | xargs -0 -n1 -P{lanes} sh -c '{one}'"
        host.run(text, env=ENVIRONMENT, timeout=TIMEOUT_S, echo=True)


def _rewrite_assertions():
    """pytest caches rewritten test modules beside them, which it can't do from inside."""
    env = {**os.environ, "TAILCUT_EMULATED_HOST": "1"}
    command = [BIN / "pytest", "--collect-only", "-p", "no:cacheprovider", *_SUITE_PATHS]
    subprocess.run(command, cwd=REPO, env=env, capture_output=True)


def boot_and_run(stages):
    prepare_drive()
    drive = "-drive", f"file={DRIVE},if=virtio,format=raw,cache=unsafe"
    with EmulatedHost(LOGS, memory_mb=12288, qemu_arguments=drive) as host:
        status, output = host.run(SET_UP)
        if IS_ARM64 and not status:
            status, output = host.run("python -m tests.emulated.image", env=ENVIRONMENT)
        if status:
            raise EmulationError(f"The emulated host's set-up failed:\n{output}")
        for suites in stages:
            run_suites(host, [suite for suite in suites if suite.status() is None])


def main(arguments):
    started = time.monotonic()
    stages = [ON_ARM64] if IS_ARM64 else [TOGETHER, ALONE]
    stages = [[Suite("chosen", f"{PYTEST} {shlex.join(arguments)}")]] if arguments else stages
    shutil.rmtree(LOGS, ignore_errors=True)
    _rewrite_assertions()
    try:
        try:
            boot_and_run(stages)
        except EmulatorBugError:
            print("test-metal: QEMU crashed the emulated host. Booting again for the suites that hadn't ended.")
            (LOGS / "console.log").rename(LOGS / "console.crashed")
            boot_and_run(stages)
    except EmulationError as error:
        return f"{error}\nLogs are in {LOGS}."
    finally:
        DRIVE.unlink(missing_ok=True)
    if failed := [suite.name for suites in stages for suite in suites if suite.status() != 0]:
        return f"test-metal: {', '.join(failed)} failed. Logs, with the host's console, are in {LOGS}."
    print(f"test-metal: every suite passed, in {time.monotonic() - started:.0f} s.")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
