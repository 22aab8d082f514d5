"""What a host's settings mean for sandboxes, read from /proc and /sys. Nothing here changes one."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from tailcut.linux.sysfs import read_field, read_int, read_kib, read_text

Status = Literal["pass", "warn", "fail", "skip"]

_ROOT = Path("/")
_CONTROLLERS = ("cpuset", "memory", "pids")
_WANTED_OPEN_FILES = 65536
_WANTED_SYSTEM_FILES = 1_000_000


@dataclass(frozen=True, slots=True)
class Check:
    """One finding about the host, and its fix.

    `fail`: sandboxes won't run. `warn`: they will, with less isolation or a worse tail. `skip`: it doesn't apply.
    """

    name: str
    status: Status
    detail: str
    fix: str = ""


def host_checks(sysroot: Path = _ROOT) -> list[Check]:
    checks = (_kernel, _controllers, _partitions, _swap, _ksm, _governor, _file_limits, _smt, _microvm_start)
    return [check(sysroot) for check in checks]


def user_namespace_fix(sysroot: Path = _ROOT) -> str:
    """What most likely forbids user namespaces here, and how to allow them."""
    settings = sysroot / "proc/sys"
    in_container = any((sysroot / marker).exists() for marker in (".dockerenv", "run/.containerenv"))
    if read_int(settings / "user/max_user_namespaces") == 0:
        return "User namespaces are switched off: sudo sysctl -w user.max_user_namespaces=65536"
    if read_int(settings / "kernel/unprivileged_userns_clone") == 0:
        return "User namespaces are for root only: sudo sysctl -w kernel.unprivileged_userns_clone=1"
    if in_container or read_field(sysroot / "proc/self/status", "Seccomp") == "2":
        return (
            "A container's default profiles forbid user namespaces and a new /proc. Give Docker `--security-opt "
            "seccomp=unconfined --security-opt apparmor=unconfined --security-opt systempaths=unconfined`, or "
            "--privileged. In a systemd unit, remove RestrictNamespaces."
        )
    if read_int(settings / "kernel/apparmor_restrict_unprivileged_userns") == 1:
        return (
            "AppArmor restricts user namespaces, as Ubuntu's does. Run as root, or: "
            "sudo sysctl -w kernel.apparmor_restrict_unprivileged_userns=0"
        )
    return "Use a kernel with CONFIG_USER_NS and overlayfs, and don't run tailcut in a chroot."


def _release(sysroot: Path) -> tuple[str, tuple[int, ...]]:
    text = read_text(sysroot / "proc/sys/kernel/osrelease") or "unknown"
    return text, tuple(int(number) for number in re.findall("[0-9]+", text)[:2])


def _kernel(sysroot: Path) -> Check:
    text, numbers = _release(sysroot)
    if numbers < (5, 12):
        return Check("kernel", "fail", f"Linux {text} is too old for sandboxes", "Boot Linux 5.12 or later.")
    return Check("kernel", "pass", f"Linux {text}")


def _v2_controllers(sysroot: Path) -> list[str]:
    return (read_text(sysroot / "sys/fs/cgroup/cgroup.controllers") or "").split()


def _controllers(sysroot: Path) -> Check:
    name = "cgroup controllers"
    if not (sysroot / "sys/fs/cgroup/cgroup.controllers").exists():
        mounted = [controller for controller in _CONTROLLERS if (sysroot / "sys/fs/cgroup" / controller).is_dir()]
        detail = f"v1 with {', '.join(mounted)}; snapshots restore faster on v2" if mounted else "none is mounted"
        return Check(name, "warn", detail, "Boot with systemd.unified_cgroup_hierarchy=1.")
    if absent := [controller for controller in _CONTROLLERS if controller not in _v2_controllers(sysroot)]:
        fix = "Remove cgroup_disable= from the kernel's command line. In a container, have the host delegate them."
        return Check(name, "warn", f"v2 without {', '.join(absent)}", fix)
    return Check(name, "pass", f"v2 with {', '.join(_CONTROLLERS)}")


def _partitions(sysroot: Path) -> Check:
    name, (text, numbers) = "isolated partitions", _release(sysroot)
    if "cpuset" not in _v2_controllers(sysroot):
        return Check(name, "warn", "+isolated needs cpuset on cgroup v2", "Boot with cgroup v2.")
    if numbers < (6, 7):
        return Check(name, "warn", f"+isolated needs Linux 6.7, and this is {text}", "Boot Linux 6.8 or later.")
    if numbers < (6, 8):
        return Check(name, "warn", "kernel workqueues still run on isolated CPUs", "Boot Linux 6.8 or later.")
    return Check(name, "pass", "available with --cgroup-parent")


def _swap(sysroot: Path) -> Check:
    if total := read_kib(sysroot / "proc/meminfo", "SwapTotal"):
        return Check("swap", "warn", f"{total >> 10} MiB: a page that was swapped out is a stall", "sudo swapoff -a")
    return Check("swap", "pass", "off")


def _ksm(sysroot: Path) -> Check:
    if read_int(sysroot / "sys/kernel/mm/ksm/run") == 1:
        detail = "on: its scans take CPU time, and merged pages leak between sandboxes"
        return Check("KSM", "warn", detail, "echo 2 | sudo tee /sys/kernel/mm/ksm/run")
    return Check("KSM", "pass", "off")


def _governor(sysroot: Path) -> Check:
    files = "sys/devices/system/cpu/cpufreq/policy*/scaling_governor"
    if not (governors := set(filter(None, map(read_text, sysroot.glob(files))))):
        return Check("governor", "skip", "this kernel doesn't control the CPUs' frequency")
    if governors != {"performance"}:
        detail = f"{', '.join(sorted(governors))}: an idle core starts its next job slowly"
        return Check("governor", "warn", detail, f"echo performance | sudo tee /{files}")
    return Check("governor", "pass", "performance")


def _file_limits(sysroot: Path) -> Check:
    found = re.search(r"^Max open files +\S+ +([0-9]+)", read_text(sysroot / "proc/self/limits") or "", re.MULTILINE)
    if found and int(found[1]) < _WANTED_OPEN_FILES:
        fix = "Raise it to 1048576: LimitNOFILE= in a systemd unit, or nofile in /etc/security/limits.conf."
        return Check("file limits", "warn", f"this process may open {found[1]} files, and each sandbox takes some", fix)
    if (system := read_int(sysroot / "proc/sys/fs/file-max")) is not None and system < _WANTED_SYSTEM_FILES:
        return Check("file limits", "warn", f"fs.file-max is {system}", "sudo sysctl -w fs.file-max=2097152")
    return Check("file limits", "pass", f"{found[1] if found else 'any number of'} open files")


def _microvm_start(sysroot: Path) -> Check:
    """KVM on x86-64 moves a thread into each new guest's cgroup (Firecracker's docs/prod-host-setup.md).

    From Linux 6.0 such a move waits for RCU. From 6.12's stable releases the thread is the VMM's own, and needs none.
    """
    name, nx_huge_pages = "microVM start", read_text(sysroot / "sys/module/kvm/parameters/nx_huge_pages")
    if nx_huge_pages is None:
        return Check(name, "skip", "x86-64's KVM isn't loaded")
    is_favoured = "favordynmods" in (read_text(sysroot / "proc/self/mounts") or "")
    if is_favoured or nx_huge_pages == "never" or not (6, 0) <= _release(sysroot)[1] < (6, 12):
        return Check(name, "pass", "KVM needn't wait for RCU")
    fix = (
        "sudo mount -o remount,favordynmods /sys/fs/cgroup. Or load kvm with nx_huge_pages=never, if "
        "/sys/devices/system/cpu/vulnerabilities/itlb_multihit says Not affected."
    )
    return Check(name, "warn", "KVM waits for RCU as it makes each guest", fix)


def _smt(sysroot: Path) -> Check:
    control = read_text(sysroot / "sys/devices/system/cpu/smt/control") or "notimplemented"
    if control == "forceoff":
        return Check("SMT", "warn", "forced off, so --smt can't turn it on", "Boot without nosmt=force.")
    if control in ("notsupported", "notimplemented"):
        return Check("SMT", "skip", "can't be switched on this host")
    return Check("SMT", "pass", f"{control}; --smt can switch it")
