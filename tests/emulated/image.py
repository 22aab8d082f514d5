"""The microVMs' default image. It is built from an OCI layout on this machine, where that is 16 times faster."""

import tarfile
import tempfile
from pathlib import Path

from tailcut.api.settings import default_state_dir
from tailcut.images.disk import pack_layers
from tailcut.images.options import BuildOptions
from tailcut.images.store import ImageStore
from tests.contract.cpp_files import cpp_files
from tests.emulated import assets
from tests.emulated.host import IS_ARM64
from tests.support import program

DRIVE = assets.CACHE / "state.ext4"


def _as_root(member):
    member.uid = member.gid = 0
    member.uname = member.gname = ""
    return member


def _write_oci_layout(image, layout):
    layer = layout.with_name("layer.tar")
    with tarfile.open(layer, "w") as archive:
        archive.add(image.layers[0], ".", filter=_as_root)
    reference = f"{layout}:latest"
    settings = [f"--config.env={name}={value}" for name, value in image.env.items()]
    for words in (
        ["init", "--layout", layout],
        ["new", "--image", reference],
        ["raw", "add-layer", "--image", reference, layer],
        ["config", "--image", reference, f"--config.workingdir={image.workdir}", *settings],
    ):
        assets.output(program("umoci"), *words)


def _pytest_files():
    """Debian's pytest and what it imports, for the contract's tests of verification."""
    names = ("pytest", "_pytest", "pluggy", "iniconfig", "packaging", "attr", "py", "py.py", "pygments")
    return [str(path) for name in names if (path := Path("/usr/lib/python3/dist-packages", name)).exists()]


def build_slim(store, name):
    return store.build(name, BuildOptions(slim=True, add=["chroot", "stty", *cpp_files(), *_pytest_files()]))


def prepare_drive():
    """Makes the emulated host's /var/lib. Its state folder's default image is small, and packed already.

    An arm64 host builds that image itself, by running this module.
    """
    with tempfile.TemporaryDirectory() as scratch:
        state = Path(scratch, "lib", "tailcut")
        state.parent.mkdir()
        if not IS_ARM64:
            _write_oci_layout(build_slim(ImageStore(Path(scratch, "state")), "slim"), Path(scratch, "layout"))
            pack_layers(ImageStore(state).build("host", BuildOptions(source=f"{scratch}/layout")), state)
        DRIVE.parent.mkdir(parents=True, exist_ok=True)
        DRIVE.unlink(missing_ok=True)
        layout = ["-t", "ext4", "-O", "^has_journal", "-E", "lazy_itable_init=1", "-d", state.parent]
        assets.output(program("mke2fs"), "-q", *layout, DRIVE, "32G")


if __name__ == "__main__":
    build_slim(ImageStore(default_state_dir()), "host")
