"""Layers: what they keep, how they stack, and when they are shared and freed."""

import os
import random
import stat
import struct
import subprocess
import tarfile
import time

import pytest

import tailcut
from tailcut.images import layers
from tailcut.images.image import MAX_LAYERS
from tailcut.images.options import BuildOptions
from tailcut.images.stack import Stack
from tailcut.images.store import ImageStore
from tailcut.images.tree import content_hash, remove_tree, size_of, walk
from tailcut.linux.idmap import sandbox_ids
from tests.images.archives import files_in, folder, link, listing, member, mounted, read, status_of, tar, write_layout
from tests.images.conftest import FIRST_SUBORDINATE
from tests.support import BIN, eventually, need_root, program, store_at

FULL = bool(os.environ.get("TAILCUT_TEST_FULL"))
EVERY_USER = pytest.mark.parametrize("builder", ["root", "ordinary user", "subordinate ids"], indirect=True)
NET_RAW = struct.pack("<5I", 0x02000001, 1 << 13, 0, 0, 0)


def stored(state):
    return set(state.glob("images/layers/*/root"))


def build(store, name, source, **options):
    return store.build(name, BuildOptions(source=str(source), **options))


def random_layers(seed, count):
    """As a container tool writes them: each folder before its content, and whiteouts only in folders."""
    chance = random.Random(seed)

    def entries(parent, depth):
        if parent and chance.random() < 0.2:
            yield member(f"{parent}.wh..wh..opq")
        for name in chance.sample("abc", chance.randint(1, 3)):
            kind = chance.choice(["file", "link", "whiteout", *["folder"] * (5 if depth < 3 else 0)])
            if kind == "folder":
                yield folder(parent + name)
                yield from entries(f"{parent}{name}/", depth + 1)
            elif kind == "file":
                yield member(parent + name, b"%d" % chance.randrange(1000))
            else:
                yield (
                    link(parent + name, "/" + chance.choice("abc")) if kind == "link" else member(f"{parent}.wh.{name}")
                )

    return [tar(*entries("", 0)) for _ in range(count)]


def unpacked_by_umoci(layout):
    command = [program("umoci"), "--log=error", "raw", "unpack", "--rootless", "--image", f"{layout}:latest"]
    subprocess.run([*command, root := layout.with_name(f"{layout.name}-root")], check=True)
    return files_in(root)


@pytest.mark.parametrize("seed", range(40) if FULL else (0, 7, 18, 27))
def test_random_layers_merge_as_in_umoci_even_when_some_are_made_one(store, tmp_path, monkeypatch, seed):
    if seed % 2:
        monkeypatch.setattr(layers, "MAX_LAYERS", 5)
        monkeypatch.setattr(layers, "_MERGED_AT_ONCE", 3)
    layout = write_layout(tmp_path / "layout", random_layers(seed, 8))
    image = build(store, "made", layout)
    assert len(image.layers) <= layers.MAX_LAYERS
    assert listing(image) == unpacked_by_umoci(layout)
    with mounted(image) as root:
        by_kernel = {f"/{path.relative_to(root)}" for path, _ in walk(root) if path != root}
    assert {path for path, _ in Stack(image.layers).walk()} == by_kernel | {"/"}


def test_a_layer_may_lean_on_those_below_it(store, tmp_path):
    lower = tar(
        folder("usr/lib", mode=0o750, mtime=5), member("usr/lib/old", b"o"), *(link(n, "usr/lib") for n in "ab")
    )
    upper = tar(member("a/new", b"n"), folder("b"), member("b/.wh..wh..opq"), member("absent/.wh.nothing"))
    repeated = tar(member("again", b"1"))
    stack = [lower, upper, repeated, tar(member("again", b"2")), repeated, tar()]
    image = build(store, "made", write_layout(tmp_path / "layout", stack))
    assert listing(image) == {"usr/lib/old": "o", "usr/lib/new": "n", "a": "-> usr/lib", "again": "1"}
    assert (stat.S_IMODE((status := status_of(image, "usr/lib")).st_mode), status.st_mtime) == (0o750, 5)


@EVERY_USER
def test_files_keep_their_attributes_and_go_with_their_image(builder):
    need_root()
    xattrs = {
        "security.capability": NET_RAW.decode("utf-8", "surrogateescape"),
        "user.a": "b",
        "user.overlay.opaque": "y",
    }
    headers = {f"SCHILY.xattr.{name}": value for name, value in xattrs.items()}
    layer = tar(
        folder("home", uid=1000, gid=100, mode=0o500, mtime=7),
        member("home/su", b"s", uid=1000, gid=100, mode=0o6711, pax_headers={"mtime": "1000000000.123456789"}),
        *(member("ping", b"p", pax_headers=headers), member("twin", type=tarfile.LNKTYPE, linkname="ping")),
    )
    (builder.folder / "root.tar").write_bytes(layer)
    image = builder.build("--from", "root.tar")
    first = builder.uid or sandbox_ids().uid
    owner = {0: first + 1000, 65534: FIRST_SUBORDINATE + 999}.get(builder.uid, first)
    with mounted(image) as root:
        home, su = (root / "home").stat(), (root / "home/su").stat()
        assert (stat.S_IMODE(home.st_mode), home.st_mtime, stat.S_IMODE(su.st_mode)) == (0o500, 7, 0o6711)
        assert su.st_mtime_ns == 1000000000_123456789
        assert (root / "ping").samefile(root / "twin")
    assert status_of(image, "home/su").st_uid == owner
    ping = Stack(image.layers).find("ping").place
    assert sorted(os.listxattr(ping)) == ["security.capability", "user.a"]
    assert os.getxattr(ping, "security.capability") == struct.pack("<6I", 0x03000001, 1 << 13, 0, 0, 0, first)
    builder.run("remove", "made")
    assert builder.leftovers() == []


@EVERY_USER
def test_what_commands_delete_and_replace_stays_so(builder):
    has_users = builder.uid in (0, 65534)
    make = "mkdir -p a/deep b c; touch a/old a/deep/old b/old c/old gone piped; echo 1 > kept; cp /bin/true ping"
    builder.run("build", "base", "--run", make + ("; chown -R 1000 a; chmod 700 a" if has_users else ""))
    change = "rm -r a c gone piped; mkdir -p a/deep; touch a/deep/new; mv b d; echo 2 >> kept; mkfifo piped"
    powers = f"chmod u+s ping; {program('setcap')} cap_net_raw+ep ping"
    image = builder.build("--from", "base", "--run", change, "--run", f"touch a/next; {powers}")
    assert len(image.layers) == 3
    with mounted(image) as root:
        assert sorted(os.listdir(root / "work")) == ["a", "d", "kept", "ping", "piped"]
        assert files_in(root / "work/a") | files_in(root / "work/d") == {"deep/new": "", "next": "", "old": ""}
    assert read(image, "work/kept") == "1\n2\n"
    ping = Stack(image.layers).find("work/ping")
    assert ping.status.st_mode & stat.S_ISUID and os.listxattr(ping.place) == ["security.capability"]


def test_layers_are_shared_by_content_and_freed_with_their_last_image(tmp_path):
    state, base, task = tmp_path / "state", tar(member("base", b"b" * 500_000)), tar(member("task", b"t"))
    sources = {"one": [base, task], "two": [base, tar(member("other", b"o"))], "rebased": [tar(member("x")), task]}
    one, two, rebased = (
        build(ImageStore(state), name, write_layout(tmp_path / name, stack)) for name, stack in sources.items()
    )
    assert (one.layers[0], one.layers[1]) == (two.layers[0], rebased.layers[1])
    assert size_of(state) < 2 * 500_000
    user = store_at(state)
    top = user.derive(build(user, "top", "host", setup=["touch /top"]), ["touch /template"])
    user.get("two")
    for name in ("one", "two", "top", "host"):
        ImageStore(state).remove(name)
    assert stored(state) == {*two.layers, *rebased.layers, *top.layers}
    user.close()
    assert stored(state) == set(rebased.layers)


def test_a_template_goes_with_its_own_image_and_not_with_the_base_beneath(store, tmp_path):
    base = build(store, "base", "host")
    store.derive(build(store, "task", "base", setup=["touch /task"]), ["touch /template"])
    store.remove("task")
    store.close()
    assert stored(tmp_path / "state") == set(base.layers)


def test_a_build_on_a_base_stores_only_its_own_files_and_reads_no_other_image(store, tmp_path, monkeypatch):
    base = build(store, "base", write_layout(tmp_path / "layout", [tar(member("base"))]))
    (tmp_path / "file").touch()
    monkeypatch.setattr(ImageStore, "_prune", lambda _: pytest.fail("it read every image's manifest"))
    image = build(store, "task", "base", copies=[(tmp_path / "file", "/")])
    assert (image.layers[:-1], list(files_in(image.layers[-1]))) == (base.layers, ["file"])


def test_the_deepest_images_build_and_run(store, tmp_path):
    image = build(store, "deep", write_layout(tmp_path / "layout", [tar(member(f"{n}")) for n in range(127)]))
    assert (len(image.layers), set(listing(image))) == (128, set(map(str, range(127))))
    image = build(store, "0", "host")
    for number in range(MAX_LAYERS + 5):
        if len(image.layers) == MAX_LAYERS - 1:
            build(store, "deepest", image.name, setup=["ls /n | wc -l > /count"])
        (file := tmp_path / "file").write_text(str(number))
        image = build(store, str(number + 1), image.name, copies=[(file, f"/n/{number}"), (file, "/last")])
    with tailcut.connect(backend="namespaces", state_dir=tmp_path / "state") as host:
        assert host.run("cat /count", language="bash", image="deepest").stdout == f"{MAX_LAYERS - 2}\n"
        said = host.run("echo $(cat /n/* | wc -c) $(cat /last)", language="bash", image=image.name).stdout
    assert said == f"{sum(len(str(number)) for number in range(MAX_LAYERS + 5))} {MAX_LAYERS + 4}\n"


def test_a_tree_of_any_depth_is_removed(tmp_path):
    (top := tmp_path / "top").mkdir()
    here = os.open(top, os.O_RDONLY)
    for _ in range(1500):
        os.mkdir("folder", dir_fd=here)
        above, here = here, os.open("folder", os.O_RDONLY, dir_fd=here)
        os.fchmod(above, 0o100)
        os.close(above)
    os.close(here)
    remove_tree(top)
    assert not top.exists()


def test_a_state_folder_on_an_overlay_has_whole_images(tmp_path):
    need_root()
    write_layout(tmp_path / "layout", random_layers(0, 4))
    script = f"""set -e; mkdir lower upper work state
        mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work state state
        export TAILCUT_STATE_DIR=$PWD/state
        {BIN}/tailcut image build oci --from layout
        {BIN}/tailcut image build top --run 'rm /etc/group; touch /made'
        cp -a state kept"""
    subprocess.run([program("unshare"), "--mount", "sh", "-c", script], cwd=tmp_path, check=True)
    oci, top = map(ImageStore(tmp_path / "kept").get, ("oci", "top"))
    assert (len(oci.layers), listing(oci)) == (1, unpacked_by_umoci(tmp_path / "layout"))
    assert [bool(Stack(top.layers).find(path)) for path in ("made", "etc/passwd", "etc/group")] == [True, True, False]


@pytest.mark.parametrize("seed", range(30 if FULL else 3))
def test_a_killed_build_damages_no_image_and_the_next_start_frees_what_it_left(tmp_path, seed):
    state, store = tmp_path / "state", ImageStore(tmp_path / "state")
    (tmp_path / "old").write_text("old")
    before = build(ImageStore(state), "made", "host", copies=[(tmp_path / "old", "/word")])
    hashes = list(map(content_hash, before.layers))
    stack = [
        tar(*(member(f"{layer}/{file}", b"x") for file in range(50)), member("word", b"new")) for layer in range(8)
    ]
    command = [BIN / "tailcut", "image", "build", "made", "--from", write_layout(tmp_path / "layout", stack)]
    with subprocess.Popen([*command, "--state-dir", state], stdout=subprocess.DEVNULL) as builder:
        chance = random.Random(seed)
        moment = len(hashes) + chance.randint(1, 9)
        eventually(lambda: len(stored(state)) >= moment or builder.poll() is not None)
        time.sleep(chance.random() / 100)
        builder.kill()
    with tailcut.connect(backend="namespaces", state_dir=state):
        pass
    after = store.get("made")
    if after == before:
        assert list(map(content_hash, before.layers)) == hashes
    else:
        assert (len(listing(after)), read(after, "word")) == (401, "new")
    assert stored(state) == {*after.layers, *store.get("host").layers}
    assert os.listdir(state / "images/scratch") == []
