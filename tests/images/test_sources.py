"""Images from OCI layouts, archives, registries and folders."""

import gzip
import lzma
import os
import re
import stat
import subprocess
import tarfile

import pytest
import zstandard

from tailcut.api.errors import InputError, UnknownImageError
from tailcut.images.options import BuildOptions
from tailcut.linux.idmap import sandbox_ids
from tests.images.archives import (
    digest,
    docker_save,
    files_in,
    folder,
    link,
    listing,
    member,
    status_of,
    tar,
    write_layout,
)
from tests.support import eventually, need_root, program

# Whoever runs the tests must be able to read it back.
CLOSED = 0o400 if os.geteuid() else 0o000
LOWER = tar(
    *(folder("app"), member("app/kept", b"lower"), member("app/gone", b"x"), member("app/changed", b"old")),
    *(folder("hidden"), member("hidden/old", b"x"), folder("hidden/deep"), member("hidden/deep/old", b"x")),
    *(folder("removed"), member("removed/file", b"x"), folder("was-folder"), member("was-folder/file", b"x")),
    *(folder("locked", mode=0o555), member("locked/secret", b"s", mode=CLOSED)),
)
UPPER = tar(
    *(member("app/.wh.gone"), member("app/changed", b"new"), member(".wh.removed"), member("was-folder", b"file")),
    # An opaque marker hides only the layers below, wherever it stands in its own.
    *(folder("hidden"), member("hidden/early", b"e"), member("hidden/.wh..wh..opq"), member("hidden/late", b"l")),
    *(member("locked/added", b"a"), member("app/twin", type=tarfile.LNKTYPE, linkname="app/kept")),
)
MERGED = {
    "app/kept": "lower",
    "app/twin": "lower",
    "app/changed": "new",
    "was-folder": "file",
    "hidden/early": "e",
    "hidden/late": "l",
    "locked/secret": "s",
    "locked/added": "a",
}


@pytest.fixture(autouse=True)
def tools():
    program("skopeo")


def build(store, source, **options):
    return store.build("made", BuildOptions(source=str(source), **options))


def test_layers_merge_with_whiteouts_and_opaque_folders(builder):
    write_layout(builder.folder / "layout", [LOWER, UPPER], Env=["PATH=/app", "A=b=c"], WorkingDir="/app")
    image = builder.build("--from", "layout")
    assert listing(image) == MERGED
    assert (image.workdir, image.env["PATH"], image.env["A"]) == ("/app", "/app", "b=c")
    assert (image.python, image.shell) == (None, None)
    builder.run("remove", "made")
    assert builder.leftovers() == []


def test_no_layer_writes_outside_the_image(builder):
    (outside := builder.folder / "outside").mkdir(mode=0o755)
    (outside / "precious").write_text("mine")
    for path in (outside, outside / "precious"):
        os.chown(path, builder.uid, -1)
    before = {path: path.stat() for path in (outside, outside / "precious")}
    climb = "../" * 12 + str(outside)[1:]
    # Tailcut's own additions (/etc/hosts, /proc, the working folder, copies) meet these links too.
    links = tar(*(link(name, outside) for name in ("absolute", "etc", "proc", "work")), link("relative", climb))
    writes = tar(
        *(member(f"{start}/planted", b"x") for start in ("absolute", "relative", climb, str(outside))),
        *(member("absolute/.wh.precious"), member("relative/.wh..wh..opq"), member("absolute/precious", b"theirs")),
    )
    write_layout(builder.folder / "layout", [links, writes])
    (builder.folder / "extra").write_text("copied")
    image = builder.build("--from", "layout", "--copy", "extra:/relative/extra")
    assert listing(image)[f"{str(outside)[1:]}/extra"] == "copied"

    hard_link = tar(member("stolen", type=tarfile.LNKTYPE, linkname=f"{climb}/precious"), member("stolen", b"theirs"))
    write_layout(builder.folder / "linking", [hard_link])
    assert "Can't unpack linking" in builder.run("build", "other", "--from", "linking", status=2).stderr
    assert files_in(outside) == {"precious": "mine"}
    assert {path: path.stat().st_ctime_ns for path in before} == {p: was.st_ctime_ns for p, was in before.items()}


def test_owners_move_to_the_sandbox_ids_behind_a_private_folder(store, tmp_path):
    need_root()
    layer = tar(
        *(member("root", mode=0o6755), member("user", uid=1000, gid=100), member("windows", uid=197609, gid=197121)),
        *(member("disk", type=tarfile.BLKTYPE, devmajor=240), folder("home", uid=1000, mode=0o700)),
    )
    image = build(store, write_layout(tmp_path / "layout", [layer], WorkingDir="/home"))
    first = sandbox_ids().uid
    owners = {name: status_of(image, name).st_uid - first for name in ("root", "user", "windows", "etc/hosts")}
    assert owners == {"root": 0, "user": 1000, "windows": 65534, "etc/hosts": 0}
    assert stat.S_IMODE(status_of(image, "root").st_mode) == 0o6755
    assert stat.S_IMODE(status_of(image, "home").st_mode) == 0o700
    assert "disk" not in listing(image)
    assert {stat.S_IMODE(layer.parent.stat().st_mode) for layer in image.layers} == {0o700}


@pytest.mark.parametrize("packing", ["", "+zstd"])
def test_layers_may_be_packed_in_any_way(store, tmp_path, packing):
    assert listing(build(store, write_layout(tmp_path / "a:b", [LOWER, UPPER], packing=packing))) == MERGED


@pytest.mark.parametrize("pack", [bytes, gzip.compress, lzma.compress, zstandard.compress])
def test_docker_save_archives(store, tmp_path, pack):
    (archive := tmp_path / "saved").write_bytes(pack(docker_save({"app:1": [LOWER, UPPER]})))
    assert listing(build(store, archive)) == MERGED


def test_an_oci_archive_may_name_any_owner_and_writes_only_its_layout(builder):
    layout, outside = write_layout(builder.folder / "layout", [LOWER, UPPER]), builder.folder / "planted"
    files = [(str(path.relative_to(layout)), path.read_bytes()) for path in layout.rglob("*") if path.is_file()]
    strays = [member(name, b"x") for name in (str(outside), f"blobs/{'../' * 12}{outside}")]
    members = [folder("blobs"), *(member(f"./{name}", data, uid=77) for name, data in files), *strays]
    (builder.folder / "oci.tar").write_bytes(tar(*members))
    assert listing(builder.build("--from", "oci.tar")) == MERGED
    assert not outside.exists()


def test_the_same_image_from_any_source_is_unpacked_once(store, tmp_path):
    first = build(store, write_layout(tmp_path / "layout", [LOWER, UPPER]))
    (tmp_path / "saved.tar").write_bytes(docker_save({"app:1": [LOWER, UPPER]}))
    with tarfile.open(tmp_path / "oci.tar", "w") as archive:
        archive.add(tmp_path / "layout", ".")
    for source in (tmp_path / "saved.tar", tmp_path / "oci.tar", f"oci:{tmp_path}/layout:latest"):
        assert build(store, source) == first
    assert build(store, write_layout(tmp_path / "other", [LOWER])).digest != first.digest


def test_an_exported_root_file_system(store, tmp_path):
    (tmp_path / "export.tgz").write_bytes(gzip.compress(tar(member("usr/bin/python3"), link("bin", "usr/bin"))))
    image = build(store, tmp_path / "export.tgz")
    assert image.python == "/usr/bin/python3"
    assert listing(image)["usr/bin/python"] == "-> .//python3"


def test_a_chosen_python_comes_first(store, tmp_path):
    layout = write_layout(tmp_path / "layout", [tar(member("usr/bin/python3"), member("envs/task/bin/python"))])
    image = build(store, layout, python="/envs/task")
    assert (image.python, image.env["PATH"].split(":")[0]) == ("/envs/task/bin/python", "/envs/task/bin")
    with pytest.raises(InputError, match="no Python at /envs/typo"):
        build(store, layout, python="/envs/typo")


def test_one_of_several_images_must_be_chosen(store, tmp_path):
    images = {"app:1": [tar(member("version", b"1"))], "app:2": [tar(member("version", b"2"))]}
    (tmp_path / "saved.tar").write_bytes(docker_save(images))
    for tag, layers in images.items():
        write_layout(tmp_path / "layout", layers, tag)
    for source in (tmp_path / "saved.tar", tmp_path / "layout"):
        with pytest.raises(InputError, match="several images: app:1, app:2"):
            build(store, source)
        assert listing(build(store, f"{source}:app:2")) == {"version": "2"}


@pytest.fixture
def registry(tmp_path):
    (settings := tmp_path / "registry.yml").write_text(
        f"version: 0.1\nstorage: {{filesystem: {{rootdirectory: {tmp_path}/blobs}}}}\nhttp: {{addr: '127.0.0.1:0'}}\n"
    )
    with open(log := tmp_path / "registry.log", "w") as file:
        server = subprocess.Popen([program("docker-registry"), "serve", settings], stdout=file, stderr=file)
    try:
        yield eventually(lambda: re.search(r"listening on (127\.0\.0\.1:\d+)", log.read_text()))[1], log
    finally:
        server.kill()
        server.wait()


def test_a_registry_is_asked_for_layers_only_when_its_tag_moves(builder, registry, tmp_path):
    address, log = registry
    builder.follow_roots_podman()

    def push(name, layers):
        source, target = f"oci:{write_layout(tmp_path / name, layers)}", f"docker://{address}/team/app:1"
        command = ["skopeo", "--insecure-policy", "copy", "-q", "-f", "v2s2", "--dest-tls-verify=false", source, target]
        subprocess.run(command, check=True, env=os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)})

    def fetches():
        return len(re.findall(r'"GET /v2/team/app/blobs/', log.read_text()))

    push("first", [LOWER, UPPER])
    first = builder.build("--from", f"{address}/team/app:1")
    assert listing(first) == MERGED
    before = fetches()
    assert builder.build("--from", f"docker://{address}/team/app:1") == first
    assert fetches() - before <= 2 < before
    push("taller", [LOWER, UPPER, tar(member("more", b"m"))])
    before = log.read_text()
    assert listing(builder.build("--from", f"{address}/team/app:1")) == MERGED | {"more": "m"}
    fetched = re.findall(r'"GET /v2/team/app/blobs/(\S+)', log.read_text().removeprefix(before))
    assert len(set(fetched)) == 2, "only the config and the new layer"
    push("second", [tar(member("version", b"2"))])
    assert listing(builder.build("--from", f"{address}/team/app:1")) == {"version": "2"}
    assert "manifest unknown" in builder.run("build", "made", "--from", f"{address}/team/app:typo", status=2).stderr


def test_a_folder_is_cached_by_its_content(store, tmp_path):
    (source := tmp_path / "files").mkdir()
    (source / "data").write_text("1")
    (source / "link").symlink_to("/etc/passwd")
    os.mkfifo(source / "pipe")
    (source / "stderr").symlink_to(source / "pipe")
    first = build(store, source)
    assert listing(first) == {"data": "1", "link": "-> /etc/passwd", "stderr": f"-> {source}/pipe"}
    os.utime(source / "data", (1, 1))
    assert build(store, source) == first
    (source / "data").write_text("2")
    os.utime(source / "data", (1, 1))
    assert listing(build(store, source))["data"] == "2"
    assert (source / "data").stat().st_uid == os.geteuid()


def test_bad_sources_are_explained_and_leave_nothing(store, tmp_path):
    saved = docker_save({"app:1": [LOWER, UPPER]})
    files = {"text": b"hello", "empty": b"", "cut.tar": saved[:6000], "cut.tgz": gzip.compress(saved)[:300]}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    subprocess.run([program("mke2fs"), "-q", tmp_path / "rootfs.ext4", "1M"], check=True)
    write_layout(tmp_path / "foreign", [LOWER], architecture="s390x")
    write_layout(tmp_path / "altered", [LOWER], packing="")
    layer = max((tmp_path / "altered/blobs/sha256").iterdir(), key=lambda blob: blob.stat().st_size)
    layer.write_bytes(LOWER.replace(b"lower", b"LOWER"))
    write_layout(tmp_path / "mislabelled", [LOWER], diff_ids=[digest(UPPER)])
    write_layout(tmp_path / "garbled", [LOWER[:512] + b"x" * 512 + LOWER[1024:]])
    causes = dict.fromkeys(files, "not an OCI layout or a whole tar archive") | {
        "absent.tar": "There is nothing at",
        "rootfs.ext4": "built for AWS's init.*tailcut image build NAME --from",
        "foreign": "is for s390x",
        "altered": "(?i)digest",
        "mislabelled": "doesn't have its digest",
        "garbled": "damaged at byte 512",
        ".": "holds tailcut's state folder",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=cause):
            build(store, tmp_path / name)
    with pytest.raises(UnknownImageError):
        store.get("made")
    assert [*tmp_path.glob("state/images/trees/*"), *tmp_path.glob("state/images/scratch/*")] == []
