"""Checks a host by trying things: it runs a command in a sandbox, and boots a microVM."""

import contextlib
import dataclasses
import shutil
from collections.abc import Callable

from tailcut.api.errors import HostError, UnsupportedHostError
from tailcut.api.sandboxes import Command, SandboxSpec
from tailcut.api.settings import Settings
from tailcut.images.tools import find_tool
from tailcut.linux.checks import Check, Status, host_checks, user_namespace_fix
from tailcut.linux.idmap import sandbox_ids
from tailcut.linux.owner import Owner
from tailcut.sandbox.backends.choose import open_firecracker
from tailcut.sandbox.backends.firecracker import programs
from tailcut.sandbox.factory import SandboxFactory

_LIMITS_FIX = (
    "Run as root, or in a delegated cgroup: systemd-run --user --scope -p Delegate=yes tailcut ... "
    "A container needs a writable /sys/fs/cgroup."
)


async def examine(settings: Settings) -> list[Check]:
    """A back end's faults are failures if it is the one that would be used, and warnings otherwise."""
    microvms = await firecracker_checks(settings) if settings.backend != "namespaces" else []
    boots = bool(microvms) and all(check.status == "pass" for check in microvms)
    chosen = "firecracker" if boots or settings.backend == "firecracker" else "namespaces"
    sandboxes = await _namespaces_checks(settings)
    if chosen == "firecracker":
        sandboxes = _softened(sandboxes)
    else:
        microvms = _softened(microvms)
    how = "is the automatic choice here" if settings.backend == "auto" else "was asked for"
    return [*host_checks(), *sandboxes, *microvms, Check("back end", "pass", f"{chosen} {how}")]


async def firecracker_checks(settings: Settings) -> list[Check]:
    """Boots a guest anew, and remembers the outcome for the automatic choice."""

    def versions() -> str:
        found = programs.find_programs(settings)
        return f"{programs.version_of(found)} at {found.firecracker}"

    checks = [
        _tried("KVM", programs.check_kvm, "/dev/kvm is there"),
        _tried("Firecracker", versions),
        _tried("guest kernel", lambda: programs.find_kernel(settings)),
        _tried("jail folder", lambda: programs.check_jail_folder(settings.state_dir), str(settings.state_dir)),
        _tried("mke2fs", lambda: find_tool("mke2fs")),
    ]
    if any(check.status == "fail" for check in checks):
        return [*checks, Check("microVM", "skip", "not tried")]
    with contextlib.ExitStack() as stack:
        try:
            owner = Owner(settings.state_dir)
            stack.callback(owner.release)
            stack.callback(shutil.rmtree, owner.folder)
            backend = await open_firecracker(settings, owner, believe_success=False)
        except UnsupportedHostError as error:
            fix = "Use a metal instance, or one whose nested virtualisation works. The console above may say more."
            return [*checks, Check("microVM", "fail", str(error), fix)]
        await backend.aclose()
    return [*checks, Check("microVM", "pass", f"booted Linux {backend.provenance()['guest_kernel']} under the jailer")]


def _tried(name: str, action: Callable[[], object], detail: str = "") -> Check:
    try:
        outcome = action()
    except UnsupportedHostError as error:
        # Our errors give the cause in one sentence, and then the fix.
        cause, _, fix = str(error).partition(". ")
        return Check(name, "fail", cause, fix)
    return Check(name, "pass", detail or str(outcome))


def _softened(checks: list[Check]) -> list[Check]:
    softer: Status = "warn"
    return [dataclasses.replace(check, status=softer) if check.status == "fail" else check for check in checks]


async def _namespaces_checks(settings: Settings) -> list[Check]:
    try:
        factory = await SandboxFactory.open(dataclasses.replace(settings, backend="namespaces", require_limits=False))
    except (UnsupportedHostError, HostError) as error:
        return [Check("user namespaces", "fail", str(error)), Check("limits", "skip", "not tried")]
    try:
        sandbox = await _sandbox_check(factory, settings)
        limits = _limits_check(factory, settings)
        return [sandbox, _users_check(), _disks_check(factory), limits, _accounts_check(factory)]
    finally:
        await factory.aclose()


async def _sandbox_check(factory: SandboxFactory, settings: Settings) -> Check:
    try:
        box = await factory.launch(SandboxSpec(image=settings.image))
        result = await box.run(Command("echo ok"))
    except (UnsupportedHostError, HostError) as error:
        fix = user_namespace_fix()
        return Check("user namespaces", "fail", str(error).replace(fix, "").strip(), fix)
    if result.stdout != "ok\n":
        detail = f"`echo ok` in the image {settings.image} gave {result.outcome}: {result.stderr.strip()}"
        return Check("user namespaces", "fail", detail, "Build the image again with `tailcut image build`.")
    return Check("user namespaces", "pass", "ran a command in a sandbox")


def _users_check() -> Check:
    ids = sandbox_ids()
    if ids.lack:
        cause, _, fix = ids.lack.rpartition(". ")
        return Check("users", "warn", cause, fix)
    return Check("users", "pass", f"a sandbox has {ids.count} {'subordinate ' if ids.subordinate else ''}ids")


def _disks_check(factory: SandboxFactory) -> Check:
    if shortfall := factory.backend.disk_shortfall:
        fix = "Run as root, with loop devices and e2fsprogs, and keep the state folder on a local disk."
        return Check("disks", "warn", " ".join(shortfall), fix)
    return Check("disks", "pass", "each sandbox can have a file system of its own, capped at disk_mb")


def _limits_check(factory: SandboxFactory, settings: Settings) -> Check:
    if factory.unenforced:
        return Check("limits", "fail" if settings.require_limits else "warn", " ".join(factory.unenforced), _LIMITS_FIX)
    return Check("limits", "pass", "memory, processes and CPU placement are enforced by cgroups")


def _accounts_check(factory: SandboxFactory) -> Check:
    if factory.estimated:
        return Check("time accounts", "warn", *factory.estimated)
    return Check("time accounts", "pass", "the kernel counts each command's CPU time and its wait for a CPU")
