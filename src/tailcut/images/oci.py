"""Container images. skopeo fetches them, and each of their layers is a step."""

import contextlib
import functools
import json
import os
import platform
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tailcut.api.errors import InputError
from tailcut.images.draft import Draft
from tailcut.images.foreign import adopt
from tailcut.images.image import Config
from tailcut.images.recipe import Step
from tailcut.images.tools import run_tool
from tailcut.images.unpack import DAMAGE, decompressed, digest_of, unpack

_LAYOUT = "fetched"
_POLICIES = ("/etc/containers/policy.json", "~/.config/containers/policy.json")
# With no XDG_RUNTIME_DIR, skopeo looks for logins here, and gives up if root's podman has closed the folder.
_LOGINS = "/run/containers"
_LOOPBACK = re.compile(r"docker://(localhost|127\.\d+\.\d+\.\d+)(:\d+)?/")
ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
_DIGEST = re.compile(r"sha(256|512):[0-9a-f]+")


def oci_steps(reference: str, origin: str, scratch: Path, python: str | None, insecure: bool = False) -> list[Step]:
    """A container image, by a `reference` in skopeo's syntax.

    Its paths count from `scratch`, since skopeo can't take a colon in one.
    """
    source = _Source(reference, origin, scratch, insecure)
    settings = source.config.get("config") or {}
    env = dict(entry.split("=", 1) for entry in settings.get("Env") or () if "=" in entry)
    layers = [layer_step(digest, functools.partial(source.apply, at)) for at, digest in enumerate(source.layers)]
    config = Config(
        user=settings.get("User") or None,
        entrypoint=settings.get("Entrypoint") or (),
        cmd=settings.get("Cmd") or (),
        shell=settings.get("Shell") or Config().shell,
        labels=settings.get("Labels") or {},
        on_build=settings.get("OnBuild") or (),
        declared=sorted(env),
        names_workdir=bool(settings.get("WorkingDir")),
    )
    return [*layers, adoption_step(env, settings.get("WorkingDir"), python, config)]


def layer_step(digest: str, apply: Callable[[Draft], None]) -> Step:
    """The step that unpacks the plain tar archive with that digest, wherever it comes from."""
    return Step(fingerprint=["layer", digest], make=apply, identity=digest)


def adoption_step(
    env: Mapping[str, str], workdir: str | None, python: str | None, config: Config | None = None
) -> Step:
    """The last step of a foreign image, apart so that images with other settings share the layers below."""
    return Step(
        fingerprint=["adopt", env, workdir, python, *([asdict(config)] if config else [])],
        make=lambda draft: replace(adopt(draft, env, workdir, python), config=config or Config()),
    )


class _Source:
    """An image that skopeo can read. `layers` has the digests of their plain archives, fetched on first use."""

    def __init__(self, reference: str, origin: str, scratch: Path, insecure: bool) -> None:
        self._reference, self._origin, self._scratch = reference, origin, scratch
        # Like Docker, we take a registry on this host to be one without TLS.
        self._unverified = bool(insecure or _LOOPBACK.match(reference))
        self._blobs: list[Path] = []
        self.config = self._inspect("--config")
        if self.config.get("architecture") not in (None, "", ARCHITECTURE):
            raise InputError(f"{origin} is for {self.config['architecture']}. Use an image for {ARCHITECTURE}.")
        self.layers: Sequence[str] = self.config["rootfs"].get("diff_ids") or []

    def apply(self, at: int, draft: Draft) -> None:
        self._blobs = self._blobs or self._fetch(at)
        try:
            # skopeo calls the plain layers of a `docker save` archive gzipped, so only the bytes can be believed.
            plain = decompressed(self._blobs[at], self._scratch / "layer.tar")
        except DAMAGE as error:
            raise InputError(f"{self._origin} has a damaged layer ({error}). Export it again.") from error
        # Other images will be given this layer for its digest, and skopeo has checked only the compressed one.
        if not _DIGEST.fullmatch(digest := self.layers[at]) or digest_of(plain, digest.partition(":")[0]) != digest:
            raise InputError(f"{self._origin} is damaged: a layer doesn't have its digest. Export it again.")
        unpack(draft, plain, self._origin)
        if self._blobs[at] not in self._blobs[at + 1 :]:
            self._blobs[at].unlink()

    def _fetch(self, first: int) -> list[Path]:
        """Returns each layer's file. Those before `first` are stored already, and may be empty."""
        if first and self._reference.startswith(("docker://", "oci:")):
            # skopeo fetches no blob that its destination has a file for. Before 1.6 it has no --no-tags.
            with contextlib.suppress(InputError):
                blobs = [self._blob(digest) for digest in self._inspect("--no-tags")["Layers"]]
                for blob in set(blobs[:first]) - set(blobs[first:]):
                    blob.parent.mkdir(parents=True, exist_ok=True)
                    blob.touch()
        options = ["--quiet", "--remove-signatures", "--dest-oci-accept-uncompressed-layers"]
        options += ["--src-tls-verify=false"] if self._unverified else []
        self._skopeo("copy", *options, self._reference, f"oci:{_LAYOUT}:image")
        manifest = self._read(json.loads((self._scratch / _LAYOUT / "index.json").read_bytes())["manifests"][0])
        if self._read(manifest["config"])["rootfs"].get("diff_ids") != self.layers:
            raise InputError(f"{self._origin} changed while it was being read. Build again.")
        if len(manifest["layers"] or ()) != len(self.layers):
            raise InputError(
                f"{self._origin} is damaged: its manifest and its config list different layers. Export it again."
            )
        return [self._blob(layer["digest"]) for layer in manifest["layers"]]

    def _inspect(self, option: str) -> Any:
        unverified = ["--tls-verify=false"] if self._unverified else []
        return json.loads(self._skopeo("inspect", option, *unverified, self._reference))

    def _skopeo(self, *args: str) -> bytes:
        has_policy = any(os.path.exists(os.path.expanduser(policy)) for policy in _POLICIES)
        options: list[str | Path] = ["--tmpdir", self._scratch, *([] if has_policy else ["--insecure-policy"])]
        failure = f"Can't read {self._origin}"
        env = dict(os.environ)
        if not env.get("XDG_RUNTIME_DIR") and os.path.exists(_LOGINS) and not os.access(_LOGINS, os.X_OK):
            env["XDG_RUNTIME_DIR"] = str(self._scratch)
        return run_tool("skopeo", *options, *args, failure=failure, error=InputError, cwd=self._scratch, env=env)

    def _blob(self, digest: str) -> Path:
        if not _DIGEST.fullmatch(digest):
            raise InputError(f"The image names a layer {digest!r:.80}, which is not a digest. Export it again.")
        return self._scratch.joinpath(_LAYOUT, "blobs", *digest.split(":"))

    def _read(self, descriptor: dict[str, Any]) -> Any:
        return json.loads(self._blob(descriptor["digest"]).read_bytes())
