"""Built images, and each step on the way to them, kept in a cache by what they were made from."""

import contextlib
import functools
import json
import logging
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from tailcut.api.errors import HostError
from tailcut.api.jobs import options_of
from tailcut.images.cache import Cache, key_for
from tailcut.images.draft import Draft
from tailcut.images.foreign import add_system_files
from tailcut.images.image import Image
from tailcut.images.layers import Layer, LayerWriter, can_be_stacked, layer_cache, survey
from tailcut.images.recipe import Contents, Recipe, Step
from tailcut.images.tree import size_of
from tailcut.linux.idmap import sandbox_ids

logger = logging.getLogger(__name__)

# Raise it when the same step would make a different layer, and what was made before must not be found.
_FORMAT = 2
# Each layer slows a sandbox's start, so a long chain of checkpoints is merged as it grows.
_MOST_CHECKPOINT_LAYERS = 6
_MANIFEST = "image.json"
_TEMPLATE = "template"
_IDENTITY = "identity"

Manifest = dict[str, Any]


def key_of(image: Image) -> str:
    """The key of an image's entry in the cache."""
    return image.folder.name


class Trees:
    """A state folder's images. `images/trees/KEY` holds the manifest of one, or of a step, which lists its layers.

    A manifest with no such list is from before there were layers. Its one layer is the `root` beside it.
    Each image that is handed out is held, and a layer lasts as long as any manifest lists it.
    """

    def __init__(self, state_dir: Path) -> None:
        self._images = Path(state_dir).absolute() / "images"
        self._untidy = self._images / "untidy"
        self.cache = Cache(self._images / "trees")

    def realize(self, recipe: Recipe, name: str, base: Image | None = None) -> Image:
        """The image that the recipe makes, of `base` or of nothing. Steps that have run before are not repeated."""
        if not callable(find_steps := recipe.steps):
            return self._read(self._take_steps(find_steps, recipe.origin, base), name)

        def make(tree: Path) -> None:
            last = self._take_steps(find_steps(), recipe.origin, base)
            manifest = self.manifest(last)
            _write_manifest(tree, manifest | {"bases": [last, *manifest["bases"]]})

        key = _key(base.digest if base else None, recipe.fingerprint)
        self.cache.get_held(key, make)
        return self._read(key, name)

    def load(self, key: str, name: str) -> Image | None:
        """The image with that key, if there is one."""
        return self._read(key, name) if self.cache.hold(key) and "env" in self.manifest(key) else None

    def manifest(self, key: str) -> Manifest:
        """What is recorded of an image: its `Contents`, layers, digest, origin, bases and time."""
        path = self.cache.folder / key / _MANIFEST
        try:
            return dict(json.loads(path.read_bytes()))
        except (OSError, ValueError, TypeError) as error:
            raise HostError(f"{path} is damaged ({error}). Delete its folder and build the image again.") from error

    def size(self, image: Image) -> int:
        """The bytes of its layers, shared or not, and of their disks."""
        manifest = self.manifest(key_of(image))
        if "layers" not in manifest:
            return size_of(image.folder)
        disks = (disk for layer in image.layers for disk in layer.parent.glob("*.ext4"))
        return sum(size for _, size in manifest["layers"]) + sum(map(size_of, disks))

    def identity(self, image: Image) -> str:
        """What two hosts have in common if their images have the same files and settings, whenever each was built."""
        lowest, unlayered = image.layers[0], None
        if lowest.is_relative_to(self.cache.folder):
            if not (kept := lowest.with_name(_IDENTITY)).is_symlink():
                with contextlib.suppress(FileExistsError):
                    kept.symlink_to(survey(lowest).identity)
            unlayered = os.readlink(kept)
        manifest = self.manifest(key_of(image))
        settings = [image.user, image.config.entrypoint, image.config.cmd] if image.user else []
        facts = manifest.get("identity"), sorted(image.env.items()), image.workdir, image.python
        return manifest.get("known_as") or key_for(unlayered, *facts, *settings)

    def keep_with_base(self, image: Image, while_exists: Path | None = None) -> None:
        """Keeps an image that has no name for as long as the image that it was made from is wanted."""
        with contextlib.suppress(FileExistsError):
            (image.folder / _TEMPLATE).symlink_to(while_exists.absolute() if while_exists else ".")

    @contextlib.contextmanager
    def changing(self) -> Iterator[Path]:
        """Surrounds work that could leave something unused by failing or being killed. Yields a scratch folder."""
        with self.cache.scratch() as scratch:
            try:
                yield scratch
            except BaseException:
                self.mark_untidy()
                raise

    def mark_untidy(self) -> None:
        """Says that something may be unused now."""
        with contextlib.suppress(OSError):  # a full disk must not hide the error that it caused, or stop a removal
            self._untidy.touch()

    def is_untidy(self) -> bool:
        """Whether `prune` might free anything. Unlike `prune`, this costs the same however many images there are."""
        return self._untidy.exists() or self.cache.has_scratch()

    def prune(self, wanted: Callable[[], Iterable[str]]) -> None:
        """Removes each tree that isn't in use, `wanted`, or a step to or from one, and then each unlisted layer."""
        read = functools.cache(self._links_of)

        def links() -> dict[str, tuple[list[str], list[str]]]:
            with os.scandir(self.cache.folder) as trees:
                return {tree.name: read(tree.name, _version(tree)) for tree in trees}

        def kept_trees() -> set[str]:
            trees = links()
            kept = set(wanted())
            templates = [key for key in trees if (self.cache.folder / key / _TEMPLATE).exists()]
            for key in sorted(templates, key=lambda key: len(trees[key][0])):
                if kept.intersection(trees[key][0][:1]):
                    kept.add(key)
            return kept.union(*(trees[key][0] for key in kept & trees.keys()))

        def listed() -> set[str]:
            return {entry for key, (_, entries) in links().items() for entry in entries if entry != key}

        with self.changing():
            self._untidy.unlink(missing_ok=True)
            # Twice, since a tree from before there were layers is itself a layer of those that are built on it.
            for _ in range(2):
                self.cache.prune(_asking_again(lambda: kept_trees() | listed()))
            (layers := layer_cache(self._images)).prune(_asking_again(listed))
            if set(os.listdir(self.cache.folder)) - kept_trees() or set(os.listdir(layers.folder)) - listed():
                self.mark_untidy()

    def _links_of(self, key: str, _version: object) -> tuple[list[str], list[str]]:
        """The keys of a tree's bases, nearest first, and of the entries that hold its layers."""
        try:
            manifest = self.manifest(key)
        except HostError as error:
            # Running out of descriptors, say, is no reason to think that its layers are unused.
            if isinstance(error.__cause__, OSError) and not isinstance(error.__cause__, FileNotFoundError):
                raise
            return [], []
        return manifest["bases"], [path.split("/")[1] for path, _ in manifest.get("layers", ())]

    def _read(self, key: str, name: str) -> Image:
        manifest = self.manifest(key)
        return Image(
            name=name,
            digest=manifest["digest"],
            folder=self.cache.folder / key,
            layers=tuple(self._images / path for path, _ in manifest.get("layers") or [self._own_layer(key, 0)]),
            **options_of(Contents.from_manifest(manifest), Contents),
        )

    def _own_layer(self, key: str, size: int) -> Layer:
        return Layer(f"{self.cache.folder.name}/{key}/root", size)

    @functools.cached_property
    def _stacks(self) -> bool:
        with self.cache.scratch() as scratch:
            if can_be_stacked(scratch):
                return True
        logger.info(
            "%s is on a file system that can't hold an overlay's layers, so each image there is a full copy. "
            "To share layers, put the state folder on ext4, XFS or Btrfs: in a container, on a volume.",
            self._images,
        )
        return False

    def _take_steps(self, steps: Sequence[Step], origin: str, base: Image | None) -> str:
        """Returns the last one's key."""
        if len(steps) > 1 and not self._stacks:
            steps = [_as_one(steps)]
        key, digest = (key_of(base), base.digest) if base else (None, None)
        for step in steps:
            parent, key = key, _key(digest, step.fingerprint)
            # Set-up commands may give other files next time, so what is rebuilt on a base never repeats a digest.
            facts = {"digest": secrets.token_hex(16) if base else key, "origin": origin}
            with contextlib.closing(LayerWriter(self._images)) as writer:
                self.cache.get_held(key, functools.partial(self._make, step, parent, facts, writer))
            digest = self.manifest(key)["digest"]
        assert key
        return key

    def _make(self, step: Step, parent: str | None, facts: Manifest, writer: LayerWriter, tree: Path) -> None:
        before = self.manifest(parent) if parent else {"layers": []}
        if parent and "layers" not in before:
            before["layers"] = [self._own_layer(parent, size_of(self.cache.folder / parent / "root"))]
        layers = [Layer(*layer) for layer in before["layers"]]
        is_checkpoint, own_layers = step.kind == "checkpoint", before.get("checkpoint_layers", 0)
        if is_checkpoint and self._stacks and own_layers >= _MOST_CHECKPOINT_LAYERS:
            layers, own_layers = writer.with_pair_merged(layers, min(own_layers, len(layers) - 1)), own_layers - 1
        below, copied = (writer.with_room(layers), []) if self._stacks else ([], layers)
        with writer.draft(below, copied) as draft:
            if (contents := step.make(draft)) and step.kind == "image":
                add_system_files(draft, contents.workdir)
            layers, identity = writer.commit(draft, below, hashed=not is_checkpoint)
        kept = [key for other in step.keeps for key in (key_of(other), *self.manifest(key_of(other))["bases"])]
        manifest = facts | {
            "bases": list(dict.fromkeys([parent, *before["bases"], *kept])) if parent and not is_checkpoint else [],
            "built": int(time.time()),
            "layers": layers,
            "identity": key_for(before.get("known_as") or before.get("identity"), step.identity or identity),
        }
        if step.known_as:
            manifest["known_as"] = step.known_as
        if is_checkpoint:
            manifest["checkpoint_layers"] = own_layers + (len(layers) > len(below))
        _write_manifest(tree, manifest | (asdict(contents) if contents else {}))


def _key(base_digest: str | None, fingerprint: object) -> str:
    """What an earlier version made of a base is found again. Its sources aren't, since they lost their set-id bits."""
    ids = sandbox_ids()
    # A base's digest tells already whether it was made with subordinate ids, which earlier versions didn't use.
    count = 1 if ids.subordinate and base_digest else ids.count
    owners = f"IdMap(uid={ids.uid}, gid={ids.gid}, count={count})"
    return key_for(_FORMAT, owners, base_digest or "nothing", fingerprint)


def _as_one(steps: Sequence[Step]) -> Step:
    """Where layers can't be stacked, each step would copy all that came before it."""

    def make(draft: Draft) -> Contents | None:
        return [step.make(draft) for step in steps][-1]

    return replace(steps[-1], fingerprint=[step.fingerprint for step in steps], make=make, identity=None)


def _write_manifest(tree: Path, manifest: Manifest) -> None:
    (tree / _MANIFEST).write_text(json.dumps(manifest, default=str))


def _version(tree: os.DirEntry[str]) -> object:
    """Tells a tree from another that was made later under the same key."""
    with contextlib.suppress(FileNotFoundError):
        return tree.stat().st_ctime_ns
    return None


def _asking_again(find_kept: Callable[[], set[str]]) -> Callable[[str], bool]:
    """An entry that wasn't kept at first may be by now, since a builder records what it made before it lets go."""
    kept = find_kept()
    return lambda key: key in kept or key in find_kept()
