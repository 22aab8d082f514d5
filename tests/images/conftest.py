import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from subprocess import PIPE

import pytest

from tailcut.images.store import ImageStore
from tailcut.images.tree import remove_tree
from tests.support import User, need_root, program, store_at, tailcut

ORDINARY_USER = 23456
NOBODY = 65534
FIRST_SUBORDINATE = 3_000_000


@pytest.fixture
def store(tmp_path):
    return store_at(tmp_path / "state")


class Builder:
    """Runs `tailcut image` as one user, in a folder that belongs to that user."""

    def __init__(self, folder, uid):
        self.folder, self.uid = folder, uid
        self.state = folder / "state"
        self._user = User(uid, folder) if uid != os.geteuid() else None

    def lend_subordinate_ids(self):
        """The files that grant them are this user's alone, in a mount namespace."""
        (ranges := self.folder / "ranges").write_text(f"{self.uid}:{FIRST_SUBORDINATE}:65536\n")
        bind = 'mount --bind "$0" /etc/subuid && mount --bind "$0" /etc/subgid && exec "$@"'
        program("newuidmap")
        self._user.prefix = [program("unshare"), "--mount", "sh", "-c", bind, ranges, *self._user.prefix]

    def follow_roots_podman(self):
        """As on a host where root has run podman, for a user with no login session. It is all in a mount namespace."""
        if self._user:
            close = 'mount -t tmpfs run /run && mkdir -m 700 /run/containers && exec env -u XDG_RUNTIME_DIR "$@"'
            self._user.prefix = [program("unshare"), "--mount", "sh", "-c", close, "sh", *self._user.prefix]

    def run(self, *args, status=0):
        return tailcut("image", *args, status=status, env=self._env(), cwd=self.folder, user=self._user)

    def python(self, code, *args):
        """Returns what it printed."""
        start = [*self._user.prefix, self._user.bin / "python"] if self._user else [sys.executable]
        done = subprocess.run([*start, "-c", code, *args], env=self._env(), cwd=self.folder, text=True, stdout=PIPE)
        assert done.returncode == 0
        return done.stdout

    def _env(self):
        own = {"TAILCUT_STATE_DIR": str(self.state), "HOME": str(self.folder), "PATH": "/usr/local/bin:/usr/bin:/bin"}
        return os.environ | own

    def build(self, *args, name="made"):
        assert json.loads(self.run("build", name, *args, "--json").stdout)["name"] == name
        return ImageStore(self.state).get(name)

    def leftovers(self):
        return sorted(
            path.name for kind in ("trees", "layers", "scratch") for path in (self.state / "images" / kind).iterdir()
        )


@pytest.fixture(params=["root", "ordinary user"])
def builder(request):
    if request.param != "ordinary user":
        need_root()
    uid = os.geteuid() or {"root": 0, "ordinary user": ORDINARY_USER, "subordinate ids": NOBODY}[request.param]
    folder = Path(tempfile.mkdtemp(prefix="tailcut-test-"))
    os.chown(folder, uid, -1)
    builder = Builder(folder, uid)
    if request.param == "subordinate ids":
        builder.lend_subordinate_ids()
    yield builder
    remove_tree(folder)
