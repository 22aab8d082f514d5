"""A host with KVM, cgroup v2, two NUMA nodes and SMT, emulated by QEMU on any x86-64 machine. It has no network.

    with EmulatedHost(logs) as host:
        status, output = host.run(["uname", "-r"])

It sees this machine's /usr, the checkout, the virtual environment and the test data, read-only and at their own paths.
`logs` is writable, and receives console.log. Everything else is in its memory. It shows behaviour, never speed.

With TAILCUT_TEST_ARM64 set it is an arm64 host, whose /usr and virtual environment are arm64.py's.
"""

import codecs
import compileall
import contextlib
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.emulated import arm64, assets
from tests.support import BIN, REPO, missing, need_root, program

USER_ID = 1000
IS_ARM64 = bool(os.environ.get("TAILCUT_TEST_ARM64"))

_HERE = Path(__file__).parent
_EXIT = re.compile(r"@@exit (\d+)@@\n")
_VIRTIOFSD = ("/usr/lib/qemu/virtiofsd", "/usr/libexec/virtiofsd")
_COPIED_FROM_ETC = ("alternatives", "ld.so.cache", "mke2fs.conf", "os-release", "python3")
_GENERATED_IN_ETC = {
    "passwd": f"root:x:0:0::/root:/bin/sh\nuser:x:{USER_ID}:{USER_ID}::/home/user:/bin/sh\n",
    "group": f"root:x:0:\nuser:x:{USER_ID}:\n",
    "hosts": "127.0.0.1 localhost emulated\n",
}
# Mitigations and the watchdogs only cost time here: emulated CPUs stall whenever this machine is busy.
_KERNEL_ARGUMENTS = (
    "root=files rootfstype=virtiofs rw init=/init panic=-1 oops=panic loglevel=5 mitigations=off nokaslr "
    "nowatchdog rcupdate.rcu_cpu_stall_suppress=1 tsc=reliable no_timer_check init_on_alloc=0 cryptomgr.notests "
    "transparent_hugepage=madvise numa_balancing=disable kvm.report_ignored_msrs=0"
)
# QEMU 7.2 runs cmpxchg16b without first noting how the flags are to be computed (gen_update_cc_op, in target/i386's
# translate.c). So an address can end up in EFLAGS, and a kernel, whose allocator uses it all the time, hangs or dies.
# KVM offers its guests no feature that its own kernel has cleared.
_WITHOUT_CMPXCHG16B = "clearcpuid=cx16"
_X86_MACHINE = (
    *("qemu-system-x86_64", "-M", "q35", "-cpu", "EPYC,+svm,+npt,+topoext,check=off"),
    *("-smp", "8,sockets=2,cores=2,threads=2"),
    *("-append", f"{_KERNEL_ARGUMENTS} {_WITHOUT_CMPXCHG16B} console=ttyS0 maxcpus=1"),
)
# Each of a guest's page faults flushes every CPU's TLB, so it has few.
_ARM64_MACHINE = (
    *("qemu-system-aarch64", "-M", "virt,virtualization=on,gic-version=3", "-cpu", "max,pauth=off,sve=off"),
    *("-smp", "2,sockets=2", "-append", f"{_KERNEL_ARGUMENTS} console=ttyAMA0"),
)


class EmulationError(Exception):
    """The emulated host didn't boot, died, or didn't finish a command in time."""


class EmulatorBugError(EmulationError):
    """QEMU ran stale code, as patch_early.py explains. It says nothing about what was being tested."""


class EmulatedHost:
    """`shares` are further folders to show read-only. `qemu_arguments` can add a disk, say.

    Given a `cpu`, all of QEMU's threads run on that one. As it leaves a guest, QEMU 7.2 changes the CPU's pending
    interrupts without the lock that its other threads take (do_vmexit in target/i386's svm_helper.c). So threads
    that run at the same moment can lose an interrupt, or deliver a false one.
    """

    def __init__(self, logs, *, shares=(), memory_mb=6144, qemu_arguments=(), cpu=None):
        self._cpu = cpu
        self.logs = Path(logs).resolve()
        self._shares = shares
        self._memory_mb = memory_mb
        self._qemu_arguments = qemu_arguments
        self._data = Path(os.environ.get("TAILCUT_TEST_DATA") or REPO.parent / "shared" / "data").resolve()

    def __enter__(self):
        need_root()
        self.logs.mkdir(parents=True, exist_ok=True)
        # The checkout is read-only inside, where compiling it for every process would be slow.
        for folder in ("src", "tests", "benchmarks"):
            compileall.compile_dir(REPO / folder, quiet=2)
        with contextlib.ExitStack() as self._stack:
            scratch = Path(self._stack.enter_context(tempfile.TemporaryDirectory(prefix="emulated-", dir="/tmp")))
            self._boot(scratch)
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def run(self, command, *, env=None, timeout=600, echo=False):
        """Runs shell text or a list of arguments as root, in the checkout. Returns its status and its output.

        A process left in the background must redirect its output.
        """
        text = command if isinstance(command, str) else shlex.join(map(str, command))
        variables = {"TAILCUT_TEST_DATA": self._data, "CI": os.environ.get("CI", ""), **(env or {})}
        exports = shlex.join(f"{name}={value}" for name, value in variables.items())
        script = f"cd {shlex.quote(str(REPO))}; export PATH={shlex.quote(str(BIN))}:$PATH {exports}; {text}"
        escaped = script.replace("\\", "\\\\").replace("\n", "\\n")
        self._port.sendall(f'eval "$(printf %b {shlex.quote(escaped)})"\n'.encode())
        return self._await_exit(timeout, echo)

    def _await_exit(self, timeout, echo=False):
        deadline = time.monotonic() + timeout
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        output = ""
        while not (end := _EXIT.search(output)):
            self._port.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                data = self._port.recv(1 << 16)
            except TimeoutError:
                raise self._error(f"didn't finish in {timeout:.0f} s", output) from None
            if not data:
                raise self._error("stopped", output)
            output += (text := decoder.decode(data))
            if echo:
                print(_EXIT.sub("", text), end="", flush=True)
        return int(end[1]), output[: end.start()]

    def _error(self, what, output=""):
        logs = {log: log.read_text(errors="replace") for log in sorted(self.logs.glob("*.log"))}
        tails = [f"--- {log}\n{text[-2000:]}" for log, text in logs.items()]
        kind = EmulatorBugError if "Oops: int3" in logs.get(self.logs / "console.log", "") else EmulationError
        return kind("\n".join([f"The emulated host {what}.", output[-2000:], *tails]))

    def _spawn(self, name, command):
        with open(self.logs / f"{name}.log", "wb") as log:
            tied = [program("setpriv"), "--pdeathsig", "KILL", *map(str, command)]
            process = subprocess.Popen(tied, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)
        return process

    def _await_socket(self, path, process):
        deadline = time.monotonic() + 60
        while not path.exists():
            if process.poll() is not None or time.monotonic() > deadline:
                raise self._error("didn't start")
            time.sleep(0.02)

    def _lay_out(self, scratch):
        root = scratch / "root"
        for name in ("usr", "boot", "etc", "mnt", "dev", "proc"):
            (root / name).mkdir(parents=True)
        for name in ("bin", "sbin", "lib", "lib64"):
            (root / name).symlink_to(f"usr/{name}")
        for name in _COPIED_FROM_ETC:
            if (source := Path(arm64.root() if IS_ARM64 else "/", "etc", name)).is_dir():
                shutil.copytree(source, root / "etc" / name, symlinks=True)
            elif source.exists():
                shutil.copy(source, root / "etc")
        for name, text in _GENERATED_IN_ETC.items():
            (root / "etc" / name).write_text(text)
        shutil.copy(_HERE / "init.sh", root / "init")
        shutil.copy(_HERE / "patch_early.py", root / "etc")
        assets.copy_firecracker(scratch / "usr" / "local" / "bin")

        wanted = {Path(folder).resolve() for folder in (REPO, sys.prefix, sys.base_prefix, self._data, *self._shares)}
        shown = [Path("/usr")]
        for folder in sorted(wanted):
            if folder.exists() and not any(map(folder.is_relative_to, shown)):
                shown.append(folder)
        (root / "shares.txt").write_text("".join(f"ro {folder}\n" for folder in shown[1:]) + f"rw {self.logs}\n")
        replaced = arm64.replacements(scratch) if IS_ARM64 else {}
        (scratch / "replaced.txt").write_text("".join(f"{old} {new}\n" for old, new in replaced.items()))

    def _boot(self, scratch):
        self._lay_out(scratch)
        kernel = arm64.root() if IS_ARM64 else assets.kernel_root()
        usr = f"{kernel}/usr" if IS_ARM64 else f"{kernel}/usr:/usr"
        virtiofsd = next(filter(os.path.exists, _VIRTIOFSD), None) or missing("the program virtiofsd")
        export = [_HERE / "export.sh", scratch, usr, kernel / "boot", virtiofsd]
        files = self._spawn("files", ["unshare", "--mount", "sh", *export])
        self._await_socket(scratch / "files.sock", files)

        qemu, *machine = _ARM64_MACHINE if IS_ARM64 else _X86_MACHINE
        pinning = () if self._cpu is None else (program("taskset"), "-c", self._cpu)
        command = [
            *(*pinning, program(qemu), *machine, "-accel", "tcg,tb-size=1024", "-m", self._memory_mb),
            *("-nodefaults", "-display", "none", "-no-reboot"),
            *("-kernel", next(kernel.glob("boot/vmlinuz-*"))),
            *("-serial", f"file:{self.logs}/console.log"),
            *("-chardev", f"socket,id=files,path={scratch}/files.sock"),
            *("-device", "vhost-user-fs-pci,chardev=files,tag=files"),
            *("-chardev", f"socket,id=port,path={scratch}/port.sock"),
            *("-device", "virtio-serial-pci", "-device", "virtserialport,chardev=port"),
            *self._qemu_arguments,
        ]
        for node, cpus in enumerate(["0", "1"] if IS_ARM64 else ["0-3", "4-7"]):
            command += ["-object", f"memory-backend-memfd,id=node{node},size={self._memory_mb // 2}M,share=on"]
            command += ["-numa", f"node,nodeid={node},cpus={cpus},memdev=node{node}"]
        with socket.create_server(str(scratch / "port.sock"), family=socket.AF_UNIX) as listener:
            self._spawn("qemu", command)
            listener.settimeout(60)
            try:
                self._port = self._stack.enter_context(listener.accept()[0])
            except TimeoutError:
                raise self._error("didn't start") from None
        self._await_exit(300)
