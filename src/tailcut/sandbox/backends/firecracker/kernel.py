"""Makes a distribution's kernel bootable by Firecracker: unpacked, with an initramfs of the init and a few modules."""

import bz2
import lzma
import re
import stat
import struct
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tailcut.api.errors import UnsupportedHostError
from tailcut.sandbox.backends.firecracker import api
from tailcut.sandbox.backends.firecracker.programs import KERNEL_FIX

# Whichever of these a kernel has as modules. ext4 asks for crc32c by name, so it isn't among its dependencies.
_MODULES = (
    *("virtio_mmio", "virtio_blk", "virtio_balloon", "vmw_vsock_virtio_transport"),
    *("overlay", "crc32c_generic", "ext4"),
)


def write_boot_files(kernel: Path, init: bytes, folder: Path) -> None:
    """Writes the unpacked kernel, its initramfs and its version (`release`, as uname calls it) into `folder`."""
    image = unpack_kernel(kernel)
    release = kernel_release(image)
    (folder / api.KERNEL).write_bytes(image)
    (folder / api.INITRAMFS).write_bytes(initramfs(init, modules_for(kernel, release)))
    (folder / "release").write_text(release)


def unpack_kernel(path: Path) -> bytes:
    """The kernel as Firecracker loads it: an ELF file on x86-64, an Image on arm64."""
    data = path.read_bytes()
    try:
        if data[0x202:0x206] == b"HdrS":
            offset, size = struct.unpack_from("<II", data, 0x248)
            data = data[(data[0x1F1] + 1) * 512 + offset :][:size]
        elif data[:2] == b"MZ" and data[4:8] == b"zimg":
            offset, size = struct.unpack_from("<II", data, 8)
            data = data[offset:][:size]
    except struct.error:
        data = b""
    data = _decompress(data, path)
    if data[:4] != b"\x7fELF" and data[56:60] != b"ARM\x64":
        raise UnsupportedHostError(
            f"{path} isn't a Linux kernel, plain or packed with gzip, bzip2, xz or zstd. {KERNEL_FIX}"
        )
    return data


def kernel_release(kernel: bytes) -> str:
    """What `uname -r` would print under an unpacked kernel."""
    found = re.search(rb"Linux version ([0-9][-+.~\w]*) ", kernel)
    return found[1].decode() if found else "unknown"


def _decompress(data: bytes, path: Path) -> bytes:
    """Uses stream objects, because a kernel's payload has its size after it."""
    import zstandard

    formats: dict[bytes, Callable[[], Any]] = {
        b"\x1f\x8b": lambda: zlib.decompressobj(wbits=31),
        b"BZh": bz2.BZ2Decompressor,
        b"\xfd7zXZ": lzma.LZMADecompressor,
        b"\x28\xb5\x2f\xfd": lambda: zstandard.ZstdDecompressor().decompressobj(),
    }
    for magic, open_stream in formats.items():
        if data.startswith(magic):
            try:
                stream = open_stream()
                plain: bytes = stream.decompress(data)
                if not stream.eof:
                    raise EOFError("it is cut short")
            except (OSError, EOFError, zlib.error, lzma.LZMAError, zstandard.ZstdError) as error:
                raise UnsupportedHostError(f"{path} is damaged: {error}. Install it again.") from error
            return plain
    return data


def modules_for(kernel: Path, release: str) -> dict[str, bytes]:
    """The modules that a guest needs, in the order to load them. A kernel without a modules folder needs none."""
    roots = (kernel.parent.parent / "lib", kernel.parent.parent / "usr" / "lib", Path("/lib"))
    folder = next((root / "modules" / release for root in roots if (root / "modules" / release).is_dir()), None)
    files = {path.name.partition(".")[0].replace("-", "_"): path for path in folder.rglob("*.ko*")} if folder else {}
    ordered: dict[str, bytes] = {}

    def add(name: str) -> None:
        if name in files and name not in ordered:
            module = _decompress(files[name].read_bytes(), files[name])
            if depends := re.search(rb"\0depends=([-\w,]*)\0", module):
                for other in depends[1].decode().replace("-", "_").split(","):
                    add(other)
            ordered[name] = module

    for name in _MODULES:
        add(name)
    return ordered


def initramfs(init: bytes, modules: dict[str, bytes]) -> bytes:
    """A cpio archive. The init loads /modules in the order of their names."""
    entries = [("init", stat.S_IFREG | 0o755, init), ("modules", stat.S_IFDIR | 0o755, b"")]
    for index, (name, module) in enumerate(modules.items()):
        entries.append((f"modules/{index:03}-{name}.ko", stat.S_IFREG | 0o644, module))
    return b"".join(_cpio([*entries, ("TRAILER!!!", 0, b"")]))


def _cpio(entries: list[tuple[str, int, bytes]]) -> Iterator[bytes]:
    for inode, (name, mode, content) in enumerate(entries, 1):
        fields = (inode, mode, 0, 0, 1, 0, len(content), 0, 0, 0, 0, len(name) + 1, 0)
        header = f"070701{''.join(f'{field:08X}' for field in fields)}{name}\0".encode()
        for part in (header, content):
            yield part + bytes(-len(part) % 4)
