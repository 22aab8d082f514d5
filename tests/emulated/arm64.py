"""The arm64 emulated host's own files: a Debian root, a kernel, the virtual environment, and our two programs."""

import os
import shutil
import sys
import tomllib
from pathlib import Path

from tests.emulated import assets
from tests.support import BIN, REPO, program

_PACKAGES = """
    bash coreutils dash diffutils e2fsprogs findutils g++ grep gzip hostname iproute2 kmod
    libc-bin mawk mount procps python3 python3-pip python3-pytest sed tar util-linux base-files debianutils
"""
_TEST_TOOLS = ("pytest", "pytest-timeout", "hypothesis", "requests", "pyyaml")
# Debian makes these as it configures the packages, which would take an emulator.
_ALTERNATIVES = {"awk": "mawk", "cc": "gcc", "c++": "g++", "which": "which.debianutils"}


def _unpack_root(folder):
    suite = Path("/etc/os-release").read_text().partition("VERSION_CODENAME=")[2].split()[0]
    packages = ",".join([*_PACKAGES.split(), "linux-image-6.12-cloud-arm64"])
    options = ["--variant=extract", "--architectures=arm64", "--skip=check/qemu", f"--include={packages}"]
    assets.output(program("mmdebstrap"), *options, suite, folder)
    for name in ("bin", "sbin", "lib"):
        if not (folder / name).is_symlink():
            assets.output("cp", "-al", "--remove-destination", f"{folder}/{name}/.", folder / "usr" / name)
            shutil.rmtree(folder / name)
            (folder / name).symlink_to(f"usr/{name}")
    for name, target in _ALTERNATIVES.items():
        (folder / "usr" / "bin" / name).symlink_to(target)
    (release,) = (folder / "lib" / "modules").iterdir()
    assets.output(program("depmod"), "-b", folder, release.name)
    assets.output(sys.executable, "-m", "compileall", "-qq", "-s", folder, "-p", "/", *folder.glob("usr/lib/python3*"))


def root():
    """With its kernel: boot/ and usr/lib/modules/."""
    return assets.cached("arm64-root", _unpack_root)


def _make_environment(folder):
    packages = folder / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages"
    wanted = [*tomllib.loads((REPO / "pyproject.toml").read_text())["project"]["dependencies"], *_TEST_TOOLS]
    platforms = [f"--platform=manylinux{glibc}_aarch64" for glibc in ("2014", "_2_28", "_2_34")]
    assets.output(BIN / "pip", "install", "--only-binary=:all:", *platforms, "--target", packages, *wanted)
    for path in Path(sys.prefix, packages.relative_to(folder)).glob("*tailcut*"):
        assets.output("cp", "-a", path, packages)
    (folder / "bin").mkdir()
    for name in ("python", "python3", "pytest", "tailcut", "labsweep"):
        shutil.copy(BIN / name, folder / "bin", follow_symlinks=False)
    shutil.copy(Path(sys.prefix, "pyvenv.cfg"), folder)


def replacements(scratch):
    """Folders of this machine's, each with what the emulated host sees in its place."""
    import hatch_build  # The emulated host imports this module too, and has no hatchling.

    programs = scratch / "guest"
    programs.mkdir()
    for path, (sources, flags) in hatch_build.PROGRAMS.items():
        files = sorted((hatch_build.GUEST / sources).glob("*.c"))
        assets.output(program("aarch64-linux-gnu-gcc"), *hatch_build.FLAGS, *flags, *files, "-o", programs / path.name)
    environment = assets.cached("arm64-environment", _make_environment)
    return {hatch_build.INIT.parent: programs, Path(os.path.realpath(sys.prefix)): environment}
