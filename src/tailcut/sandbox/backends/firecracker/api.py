"""Every request that tailcut sends to Firecracker. Each is valid from version 1.7 on, unless it says otherwise."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tailcut.api.errors import HostError

# Paths inside every jail. A snapshot records them, so they are the same in each clone's.
API_SOCKET = "api.sock"
VSOCK = "guest.sock"
# Where Firecracker sends a guest's calls to the port that guest/c/microvm.c names.
CALLS = f"{VSOCK}_5000"
KERNEL = "kernel"
INITRAMFS = "initramfs"
DISK = "own.disk"
STATE = "snapshot.state"
MEMORY = "snapshot.memory"

# Before the names of a snapshot that is being written, since the VMM may have been restored from another.
NEW = "new-"
MAX_VCPUS = 32
_GUEST_CID = 3


class Request(NamedTuple):
    """One call of Firecracker's HTTP API, with its JSON body."""

    method: str
    path: str
    body: Mapping[str, object]


def boot(*, vcpus: int, memory_mb: int, arguments: str, drives: Sequence[str]) -> list[Request]:
    """Boots the staged kernel in a guest of `memory_mb` MiB, with `arguments` as its command line.

    `drives` are staged files, in the order that the guest finds them. Only DISK is writable.
    """
    source = {"kernel_image_path": KERNEL, "initrd_path": INITRAMFS, "boot_args": arguments}
    # None is the root device, to Firecracker: the initramfs makes an overlay of them.
    bodies = [
        {"drive_id": f"drive{number}", "path_on_host": name, "is_root_device": False, "is_read_only": name != DISK}
        for number, name in enumerate(drives)
    ]
    return [
        Request("PUT", "/machine-config", {"vcpu_count": vcpus, "mem_size_mib": memory_mb}),
        Request("PUT", "/boot-source", source),
        *(Request("PUT", f"/drives/{body['drive_id']}", body) for body in bodies),
        Request("PUT", "/vsock", {"guest_cid": _GUEST_CID, "uds_path": VSOCK}),
        Request("PUT", "/actions", {"action_type": "InstanceStart"}),
    ]


def balloon() -> list[Request]:
    """Has the guest report its free memory, which the VMM then gives back. Send it before `boot`. From version 1.14."""
    return [Request("PUT", "/balloon", {"amount_mib": 0, "deflate_on_oom": False, "free_page_reporting": True})]


def snapshot() -> list[Request]:
    """Pauses the guest for good and saves it. In 1.16.0 and 1.16.1, vsock can hang after a plain pause and resume."""
    files = {"snapshot_path": f"{NEW}{STATE}", "mem_file_path": f"{NEW}{MEMORY}"}
    return [
        Request("PATCH", "/vm", {"state": "Paused"}),
        Request("PUT", "/snapshot/create", {"snapshot_type": "Full", **files}),
    ]


def restore() -> list[Request]:
    """Resumes the staged snapshot, whose memory is mapped privately."""
    memory = {"backend_type": "File", "backend_path": MEMORY}
    return [Request("PUT", "/snapshot/load", {"snapshot_path": STATE, "mem_backend": memory, "resume_vm": True})]


async def call(socket_path: str, requests: list[Request]) -> None:
    """Sends each request in order. Raises `HostError` for a refusal, and `ConnectionError` if Firecracker hangs up."""
    import aiohttp  # It is slow to load, and a host of namespace sandboxes never needs it.

    # The caller has the deadline, since a snapshot takes as long as it is large.
    connector, no_timeout = aiohttp.UnixConnector(socket_path), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession("http://localhost", connector=connector, timeout=no_timeout) as session:
        for method, path, body in requests:
            try:
                async with session.request(method, path, json=body) as reply:
                    answer = await reply.text("utf-8", "replace")
            except aiohttp.ClientError as error:
                raise ConnectionResetError(f"Firecracker didn't answer {method} {path}: {error}") from error
            if not reply.ok:
                raise HostError(f"Firecracker refused {method} {path}: {answer}")
