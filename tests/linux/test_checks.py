import pytest

from tailcut.linux.checks import host_checks, user_namespace_fix

GOVERNOR = "sys/devices/system/cpu/cpufreq/policy{}/scaling_governor"
TUNED = {
    "proc/sys/kernel/osrelease": "6.12.1-cloud",
    "proc/meminfo": "SwapTotal:  0 kB",
    "proc/self/limits": "Max open files            1024                 524288               files",
    "proc/self/status": "Seccomp:\t0",
    "proc/sys/fs/file-max": "9223372036854775807",
    "sys/fs/cgroup/cgroup.controllers": "cpuset cpu io memory pids",
    "sys/kernel/mm/ksm/run": "0",
    "sys/devices/system/cpu/smt/control": "on",
    "sys/module/kvm/parameters/nx_huge_pages": "N",
    "proc/self/mounts": "cgroup2 /sys/fs/cgroup cgroup2 rw,nsdelegate,favordynmods 0 0",
    GOVERNOR.format(0): "performance",
}
BEFORE_6_12 = {"proc/sys/kernel/osrelease": "6.11.0-1010-aws"}


def host(root, changes):
    for name, text in {**TUNED, **changes}.items():
        if text is not None:
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text + "\n")
    return root


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {}),
        ({"proc/sys/kernel/osrelease": "6.1.176-220.amzn2023"}, {"isolated partitions": "warn"}),
        ({"proc/sys/kernel/osrelease": "6.7.0"}, {"isolated partitions": "warn"}),
        ({"proc/sys/kernel/osrelease": "5.4.0-150"}, {"kernel": "fail", "isolated partitions": "warn"}),
        ({"sys/fs/cgroup/cgroup.controllers": "cpuset pids"}, {"cgroup controllers": "warn"}),
        ({"sys/fs/cgroup/cgroup.controllers": None}, {"cgroup controllers": "warn", "isolated partitions": "warn"}),
        ({"proc/meminfo": "SwapTotal:  2097148 kB"}, {"swap": "warn"}),
        ({"sys/kernel/mm/ksm/run": "1"}, {"KSM": "warn"}),
        ({GOVERNOR.format(1): "powersave"}, {"governor": "warn"}),
        ({GOVERNOR.format(0): None}, {"governor": "skip"}),
        ({"proc/self/limits": "Max open files  1024  4096  files"}, {"file limits": "warn"}),
        ({"proc/sys/fs/file-max": "8192"}, {"file limits": "warn"}),
        ({"sys/devices/system/cpu/smt/control": "forceoff"}, {"SMT": "warn"}),
        ({**BEFORE_6_12, "proc/self/mounts": "cgroup2 /sys/fs/cgroup cgroup2 rw 0 0"}, {"microVM start": "warn"}),
        ({**BEFORE_6_12, "proc/self/mounts": "", "sys/module/kvm/parameters/nx_huge_pages": "never"}, {}),
        (BEFORE_6_12, {}),
        ({"proc/self/mounts": "", "proc/sys/kernel/osrelease": "6.12.122+deb12-cloud-amd64"}, {}),
        ({"sys/module/kvm/parameters/nx_huge_pages": None}, {"microVM start": "skip"}),
    ],
)
def test_each_setting_moves_its_own_check(tmp_path, changes, expected):
    checks = host_checks(host(tmp_path, changes))
    assert {check.name: check.status for check in checks if check.status != "pass"} == expected
    assert all(check.fix for check in checks if check.status in ("warn", "fail"))


@pytest.mark.parametrize(
    ("changes", "fix"),
    [
        ({"proc/self/status": "Seccomp:\t2"}, "seccomp=unconfined"),
        ({".dockerenv": "", "proc/sys/kernel/apparmor_restrict_unprivileged_userns": "1"}, "apparmor=unconfined"),
        ({"proc/sys/kernel/apparmor_restrict_unprivileged_userns": "1"}, "apparmor_restrict_unprivileged_userns=0"),
        ({"proc/sys/kernel/unprivileged_userns_clone": "0"}, "unprivileged_userns_clone=1"),
        ({"proc/sys/user/max_user_namespaces": "0"}, "max_user_namespaces=65536"),
        ({}, "CONFIG_USER_NS"),
    ],
)
def test_what_forbids_user_namespaces_is_named(tmp_path, changes, fix):
    assert fix in user_namespace_fix(host(tmp_path, changes))
