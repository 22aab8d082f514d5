"""What the release's own code wrote or read still opens whole."""

import json
import shutil

import pytest

import tailcut
from tailcut.images.store import ImageStore
from tests.compatibility.versions import Version
from tests.images.conftest import builder as builder

TYPED_SETTINGS = """\
# café
Max-Queue = "7"
backend = " Namespaces "
config = "a+NUMA"
warm_python = "no"
state_dir = "state"
kernel = "~/vmlinux"
token_file = "token"

[templates.Sci-Py]
IMAGE = "py"
setup = ["pip install numpy"]

[templates."plain.1"]
"""


def lost(then, now, place=""):
    """The places where `now` lacks or has changed a value of `then`. New keys are free."""
    if isinstance(then, dict) and isinstance(now, dict):
        return [where for key in then for where in lost(then[key], now.get(key, "nothing"), f"{place}.{key}")]
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        return [where for pair in zip(then, now, strict=True) for where in lost(*pair, f"{place}[]")]
    return [] if then == now else [f"{place} was {then!r} and is {now!r}"]


def assert_read_alike(release, today, *paths):
    then, now = (json.loads(version.run("dump.py", *paths)) for version in (release, today))
    assert not lost(then, now)
    return now


@pytest.fixture(scope="module")
def sweep(release, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored") / "sweep"
    flags = "--backend namespaces --workload compute --iterations 1000 --configs A,S --densities 1,2 --repeats 1"
    # A sweep resumes only on the same image, and each version makes its own default one.
    release.command("image", "build", "kept")
    report = release.command("sweep", *flags.split(), "--image=kept", "--rounds=3", "--out", folder, "--json")
    return folder, report


def test_a_sweeps_records_give_the_same_values(release, today, sweep):
    (run,) = assert_read_alike(release, today, sweep[0])
    assert len(run["trials"]) == 4


def test_a_sweep_can_be_resumed_and_reported_on(release, today, sweep, tmp_path):
    today = Version(today.root, release.state)
    folder = shutil.copytree(sweep[0], tmp_path / "sweep")
    then = json.loads(sweep[1].replace(str(sweep[0]), str(folder)))
    now = json.loads(today.command("report", folder, "--json"))
    assert not lost(then["cells"], now["cells"])
    assert then.keys() - now.keys() <= {"folder", "uploaded"}
    (folder / "trials/00004.json").unlink()
    resumed = json.loads(today.command("sweep", "--resume", "--out", folder, "--json"))
    assert [cell["samples"] for cell in resumed["cells"]] == [cell["samples"] for cell in then["cells"]]


def test_settings_files_give_the_same_settings(release, today, tmp_path):
    (tmp_path / "token").write_bytes("sesame\r\n".encode("utf-16"))
    for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252"):
        (tmp_path / f"{encoding}.toml").write_text(TYPED_SETTINGS, encoding, newline="\r\n")
    shipped = (release.root / "deploy/systemd/settings.toml").read_text()
    (tmp_path / "systemd.toml").write_text(shipped.replace("/etc/tailcut", str(tmp_path)))
    files = release.root / "examples/tailcut.toml", *tmp_path.glob("*.toml")
    read = assert_read_alike(release, Version(today.root, release.state), *files)
    assert [settings["token"] for settings in read] == [None] + ["sesame"] * 5


def test_an_image_store_opens_and_its_images_run(release, today, tmp_path):
    state = tmp_path / "state"
    (tmp_path / "notes").write_text("copied\n")
    release, today = Version(release.root, state), Version(today.root, state)
    steps = "--copy", f"{tmp_path}/notes:/opt/notes", "--run", "echo built > /opt/made", "--env", "WORD=set"
    built = json.loads(
        release.command("image", "build", "Task_1.a:v+2", *steps, "--workdir=/opt", "--task=true", "--json")
    )
    listed = json.loads(today.command("image", "list", "--json"))["images"]
    assert not lost([built], [image for image in listed if image["name"] != "host"])
    with tailcut.connect(backend="namespaces", state_dir=state) as host:
        with host.sandbox(image=built["name"]) as box:
            assert box.exec("cat notes made; echo $WORD").stdout == "copied\nbuilt\nset\n"
        assert host.verify("word = open('/opt/made').read()", "assert word == 'built\\n'", image=built["name"]).passed
        today.command("image", "build", "team/top", "--from", built["name"], "--run", "rm notes; echo more >> made")
        today.command("image", "remove", built["name"])
        with host.sandbox(image="team/top") as box:
            assert box.exec("ls; cat made; echo $WORD").stdout == "made\ntailcut\nbuilt\nmore\nset\n"
    today.command("image", "remove", "team/top")
    assert ImageStore(state).names() == ["host"]
    assert not list(state.glob("images/*/*/root/opt/made"))


@pytest.mark.parametrize("builder", ["subordinate ids"], indirect=True)
def test_an_ordinary_users_store_opens_with_the_subordinate_ids_that_the_release_never_used(release, builder):
    shutil.copytree(release.root / "src", builder.folder / "release")
    by_release = """
import sys; sys.path.insert(0, "release")
from tailcut.images.store import *
assert not hasattr(ImageStore, "tidy")
store = ImageStore("state")
store.derive(store.build("old", BuildOptions(setup=["echo kept > /made; chmod 600 /made"])), ["touch /ran"])
"""
    in_both = """
import tailcut
with tailcut.connect(backend="namespaces") as host:
    for image in ("old", "new"):
        print(host.run("echo $(stat -c %u /made) $(cat /made)", language="bash", image=image).stdout, end="")
"""
    builder.python(by_release)
    # A store that can't run commands derives only what it has already.
    opening = "from tailcut.images.store import ImageStore; store = ImageStore('state')"
    builder.python(f"{opening}; store.derive(store.get('old'), ['touch /ran'])")
    builder.build("--from", "old", "--run", "chown 1000 /made", name="new")
    assert builder.python(in_both) == "0 kept\n1000 kept\n"
    builder.run("remove", "old", "new", "host")
    assert builder.leftovers() == []


def test_a_templates_set_up_is_not_run_again(release, tmp_path):
    release = Version(release.root, tmp_path / "state")
    release.command("image", "build", "base")
    (settings := tmp_path / "tailcut.toml").write_text("[templates.t]\nimage = 'base'\nsetup = ['date +%N > /ran']")
    with release.serving("--backend=namespaces", f"--settings={settings}"):
        (ran,) = release.state.glob("images/trees/*/root/ran")
    store = ImageStore(release.state)
    store.remove("host")
    assert store.derive(store.get("base"), ["date +%N > /ran"]).layers == (ran.parent,)
