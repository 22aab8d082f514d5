"""Tells what kind of source a name is, and gives the recipe for it."""

import json
import os
import re
import shutil
import tarfile
from collections.abc import Sequence
from pathlib import Path

from tailcut.api.errors import InputError
from tailcut.aws.s3 import fetch_object, is_s3_url, object_version
from tailcut.images.draft import Draft
from tailcut.images.host import host_recipe
from tailcut.images.interpreter import find_interpreter
from tailcut.images.oci import adoption_step, layer_step, oci_steps
from tailcut.images.options import HOST_SOURCE, BuildOptions
from tailcut.images.ownership import as_owner
from tailcut.images.recipe import Recipe, Step
from tailcut.images.slim import slim_recipe
from tailcut.images.tree import check_apart, content_hash
from tailcut.images.unpack import DAMAGE, decompressed, digest_of, unpack

_REMOTE = ("docker://", "docker-daemon:", "containers-storage:")
_LOCAL = re.compile(r"^(oci|oci-archive|docker-archive):")
_MEANT_AS_PATH = re.compile(r"[./~]|.*(\.(tar|tgz|gz|xz|zst|bz2|ext4|img)|/)$")
_REFERENCE = re.compile(r"[A-Za-z0-9][\w.:/@-]*", re.ASCII)
_LAYOUT_FILE = re.compile(r"oci-layout|index\.json|blobs/\w+/\w+", re.ASCII)
_EXT4_MAGIC_AT = 1080


def source_recipe(options: BuildOptions, scratch: Path) -> Recipe:
    """What a build starts from. `scratch` must last until the recipe has been made."""
    source = options.source
    if source == HOST_SOURCE:
        python = find_interpreter(options.python)
        return slim_recipe(python, options.add) if options.slim else host_recipe(python, options.binds)
    if is_s3_url(source):
        return _s3_recipe(options, scratch)
    if local := _split_tag(source) or _split_tag(_LOCAL.sub("", source)):
        return _local_recipe(*local, options, scratch)
    if not source.startswith(_REMOTE):
        if _LOCAL.match(source) or _MEANT_AS_PATH.match(source) or not _REFERENCE.fullmatch(source):
            raise InputError(f"There is nothing at {source!r}. Give a folder, an archive or a registry reference.")
        source = f"docker://{source}"
    return Recipe(
        origin=options.source, steps=oci_steps(source, options.source, scratch, options.python, options.insecure)
    )


def refuse_disk(path: Path) -> None:
    """Raises if `path` is an ext4 file, which is what AWS's density lab calls an image."""
    if not path.is_file():
        return
    with path.open("rb") as file:
        head = file.read(_EXT4_MAGIC_AT + 2)
    if head[_EXT4_MAGIC_AT:] == b"\x53\xef" and head[257:262] != b"ustar" and not any(head[:16]):
        raise InputError(
            f"{path} is an ext4 disk, as built for AWS's init, and tailcut brings its own. Rebuild it "
            "from the container image that it was exported from, with `tailcut image build NAME --from IMAGE --task "
            f"COMMAND`, or from its files: `mkdir files && debugfs -R 'rdump / files' {path}`, then `tailcut image "
            "build NAME --from ./files`. Then give NAME in its place."
        )


def _split_tag(source: str) -> tuple[Path, str] | None:
    """`PATH` or `PATH:TAG`. Both may hold colons. A folder has tags only if it is an OCI layout."""
    if source and os.path.exists(path := os.path.expanduser(source)):
        return Path(path), ""
    for colon in re.finditer(":", source):
        path = os.path.expanduser(source[: colon.start()])
        if path and (os.path.isfile(path) or os.path.isfile(f"{path}/oci-layout")):
            return Path(path), source[colon.end() :]
    return None


def _s3_recipe(options: BuildOptions, scratch: Path) -> Recipe:
    """An object that hasn't changed is not downloaded again."""
    url = options.source

    def steps() -> list[Step]:
        (folder := scratch / "download").mkdir()
        return _archive_steps(fetch_object(url, folder), "", options, scratch)

    return Recipe(origin=url, steps=steps, fingerprint=["s3", url, object_version(url), options.python])


def _local_recipe(path: Path, tag: str, options: BuildOptions, scratch: Path) -> Recipe:
    if not path.is_dir() or (path / "oci-layout").is_file():
        return Recipe(origin=options.source, steps=_archive_steps(path, tag, options, scratch))
    check_apart(folder := path.resolve(), scratch)

    @as_owner
    def copy(draft: Draft) -> None:
        draft.copy_in(folder, "/", owners=True)

    steps = [Step(fingerprint=["folder", content_hash(folder)], make=copy), adoption_step({}, None, options.python)]
    return Recipe(origin=str(folder), steps=steps)


def _archive_steps(path: Path, tag: str, options: BuildOptions, scratch: Path) -> list[Step]:
    """For an archive of any kind, or an OCI layout."""
    origin = options.source
    if not path.is_dir() and not path.is_file():
        raise InputError(f"{path} is not a regular file. Save the archive to a file first.")
    try:
        plain = path if path.is_dir() else decompressed(path, scratch / "plain.tar")
        refuse_disk(plain)
        transport, tags = _identify(plain, origin)
        if transport == "oci-archive":
            transport, plain = "oci", _extract_layout(plain, scratch / "layout")
    except (*DAMAGE, ValueError, KeyError, TypeError, AttributeError) as error:
        if isinstance(error, InputError):
            raise
        raise InputError(
            f"{origin} is not an OCI layout or a whole tar archive ({error}). Make one with `docker save`."
        ) from error
    if not transport:
        if tag:
            raise InputError(f"{path} is a root file system, which has no tags. Leave out :{tag}.")
        layer = layer_step(digest_of(plain), lambda draft: unpack(draft, plain, origin))
        return [layer, adoption_step({}, None, options.python)]
    if len(tags) > 1 and not tag:
        raise InputError(f"{origin} holds several images: {', '.join(tags)}. Choose one, as in {origin}:{tags[0]}.")
    (scratch / "source").symlink_to(plain.resolve())
    return oci_steps(f"{transport}:source{f':{tag}' if tag else ''}", origin, scratch, options.python)


def _identify(path: Path, origin: str) -> tuple[str | None, Sequence[str]]:
    """skopeo's name for the source's form, or None for a plain root file system, and its tags."""
    if path.is_dir():
        return "oci", _layout_tags((path / "index.json").read_bytes())
    with tarfile.open(path, "r:") as archive:
        members = {os.path.normpath(member.name): member for member in archive if member.isfile()}

        def read(name: str) -> bytes:
            file = archive.extractfile(members[name])
            return file.read() if file else b""

        saved = json.loads(read("manifest.json")) if "manifest.json" in members else None
        if isinstance(saved, list):
            return "docker-archive", [(image.get("RepoTags") or [f"@{at}"])[0] for at, image in enumerate(saved)]
        if "oci-layout" in members:
            return "oci-archive", _layout_tags(read("index.json"))
    if not members:
        raise InputError(f"{origin} holds no files. Export the image again.")
    return None, ()


def _extract_layout(path: Path, layout: Path) -> Path:
    """skopeo would give each file the owner that the archive names, which only root may do."""
    with tarfile.open(path, "r:") as archive:
        for member in archive:
            if _LAYOUT_FILE.fullmatch(name := os.path.normpath(member.name)) and (file := archive.extractfile(member)):
                (layout / name).parent.mkdir(parents=True, exist_ok=True)
                with (layout / name).open("wb") as copy:
                    shutil.copyfileobj(file, copy)
    return layout


def _layout_tags(index: bytes) -> list[str]:
    notes = [entry.get("annotations") or {} for entry in json.loads(index)["manifests"]]
    return [note.get("org.opencontainers.image.ref.name", "(untagged)") for note in notes]
