"""The system programs that image builds call."""

import os
import shutil
import subprocess
from pathlib import Path

from tailcut.api.errors import HostError, TailcutError, UnsupportedHostError

_QUOTED_CHARS = 400
_PACKAGES = {"mke2fs": "e2fsprogs", "debugfs": "e2fsprogs", "ldd": "libc-bin"}


def find_tool(name: str) -> str:
    """The program's path. If the host lacks it, the error names the package to install."""
    if found := shutil.which(name, path=f"{os.environ.get('PATH', os.defpath)}:/usr/sbin:/sbin"):
        return os.path.abspath(found)
    raise UnsupportedHostError(f"This needs {name}. Install your system's package {_PACKAGES.get(name, name)}.")


def run_tool(
    name: str,
    *args: str | Path,
    failure: str,
    error: type[TailcutError] = HostError,
    cwd: Path | None = None,
    env: dict[str, str] | None = None,
) -> bytes:
    """Returns the program's output. If it fails, raises `error` with `failure` and its stderr."""
    done = subprocess.run([find_tool(name), *args], stdin=subprocess.DEVNULL, capture_output=True, cwd=cwd, env=env)
    if done.returncode:
        said = done.stderr.decode(errors="replace").strip() or f"nothing, and ended with status {done.returncode}."
        said = said if len(said) <= 2 * _QUOTED_CHARS else f"{said[:_QUOTED_CHARS]} ... {said[-_QUOTED_CHARS:]}"
        raise (HostError if "no space left" in said.lower() else error)(f"{failure}. {name} said: {said}")
    return done.stdout
