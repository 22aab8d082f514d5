"""Dockerfile builds, beside buildah's."""

import io
import json
import os
import subprocess
import tarfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import tailcut
from tailcut.images.options import BuildOptions
from tests.harbor.tasks import BASE
from tests.server.agents import serving
from tests.support import need_root, program, store_at
from tests.support import tailcut as command

pytestmark = pytest.mark.timeout(600)

DOCKERFILE = r"""
ARG BASE=small
ARG UNUSED=outer
FROM $BASE AS users
RUN echo 'bob:x:1500:1600::/home/bob:/bin/sh' >>/etc/passwd && echo 'crew:x:1700:bob' >>/etc/group
ENV INHERITED=yes PATH=/app/bin:$PATH

FROM users AS build
ARG WORD=default
ARG UNUSED
RUN mkdir -p /out/deep && echo "$WORD $UNUSED" >/out/deep/word && ln /out/deep/word /out/twin && ln -s deep /out/link \
    # a comment in the middle
    && chmod 4750 /out/twin && mkfifo /pipe

FROM users
ENV A="one two" B=${A:-unset} \
    C='$A' D=a\ b
ENV OLD form with spaces
LABEL purpose="a test"
WORKDIR /app
WORKDIR sub
COPY --from=build /out /from-build
COPY --from=1 --chown=bob:crew /out/deep/word owned/word
COPY src *.txt ../
COPY --chmod=711 ["name with space", "/app/renamed"]
COPY --chown=12:34 src/pkg /numbered/pkg/
COPY link-to-a.txt /followed
COPY . /all
ADD bundle.tar.gz /unpacked/
COPY bundle.tar.gz /packed/
RUN rm /etc/shells && mv /etc/pam.d /etc/moved && rm -r /var && mkdir -m 1777 /var && echo "$A|$B|$C|$D|$WORD" >env
USER bob
RUN ["/bin/sh", "-c", "echo $HOME $(id -G) $PWD >/var/mine"]
EXPOSE 80
CMD ["--help"]
ENTRYPOINT ["/app/run", "-v"]
"""
LIST = (
    "cd /; find app all from-build numbered followed unpacked packed var etc/moved etc/shells pipe"
    " -printf '%p %y %m %U:%G %l\\n' -type f -printf '%p %n\\n' -exec md5sum {} + 2>&1 | sort"
)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A state folder that has the image `small`, and that image's archive."""
    state = tmp_path_factory.mktemp("state")
    store_at(state).build("small", BuildOptions(slim=True, add=["md5sum", "mkfifo", "find", "id"], workdir="/"))
    command("image", "export", "small", state / "small.tar", "--state-dir", state)
    return state


@pytest.fixture(scope="module")
def host(small):
    with serving(f"--state-dir={small}", "--workers=2") as agent, tailcut.connect(agent.url) as host:
        yield host


def write_context(folder):
    files = ["a.txt", "b.txt", "secret.txt", "name with space", "src/pkg/x.py", "src/pkg/x.pyc", "logs/keep"]
    for name in (*files, "logs/drop"):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)
    (folder / "src/pkg").chmod(0o750)
    (folder / "src/pkg/x.py").chmod(0o755)
    os.chown(folder / "a.txt", 77, 77)
    (folder / "link-to-a.txt").symlink_to("a.txt")
    (folder / "src/away").symlink_to("/etc/passwd")
    (folder / ".dockerignore").write_text("secret.txt\n**/*.pyc\nlogs\n!logs/keep\n")
    with tarfile.open(folder / "bundle.tar.gz", "w:gz") as bundle:
        member = tarfile.TarInfo("inner/file")
        member.size, member.uid, member.mode = 4, 5, 0o640
        bundle.addfile(member, io.BytesIO(b"text"))
    (folder / "Dockerfile").write_text(DOCKERFILE)


def test_it_gives_the_same_files_owners_modes_and_settings_as_buildah(small, host, tmp_path):
    need_root()
    write_context(context := tmp_path / "context")
    script = f"""
        b="{program("buildah")} --root {tmp_path}/root --runroot {tmp_path}/run --storage-driver overlay"
        $b tag "$($b pull --quiet oci-archive:{small}/small.tar)" small
        $b bud --quiet --isolation chroot --pull-never --build-arg WORD=given -t theirs {context} >&2
        $b inspect --type image theirs >{tmp_path}/settings
        $b run --isolation chroot --user 0 "$($b from theirs)" sh -c "$0"
    """
    theirs = subprocess.run(
        ["unshare", "--mount", "sh", "-ec", script, LIST], stdout=subprocess.PIPE, text=True, check=True
    )
    image = host.build_image("ours", context, build_args={"WORD": "given"})
    with host.sandbox(image="ours") as box:
        assert box.exec(["sh", "-c", LIST], user="root").stdout.splitlines() == theirs.stdout.splitlines()
        assert box.exec("id -un; pwd").stdout == "bob\n/app/sub\n"
    settings = json.loads((tmp_path / "settings").read_text())["OCIv1"]["config"]
    assert image.env == {"HOME": "/root"} | dict(entry.split("=", 1) for entry in settings["Env"])
    ours = [image.user, image.workdir, image.entrypoint, image.cmd, image.labels["purpose"]]
    assert ours == [
        *(settings[key] for key in ("User", "WorkingDir", "Entrypoint", "Cmd")),
        settings["Labels"]["purpose"],
    ]


def test_here_documents_and_mounts_work_as_buildkits_do(host, tmp_path):
    (tmp_path / "given").write_text("bound\n")
    text = """FROM small
ARG WORD=word
COPY <<one <<'two' /made/
$WORD "as is"
one
$WORD
two
RUN <<END
#!/usr/bin/env python3
open("/made/three", "w").write("python\\n")
END
RUN cat <<END >/made/four && echo $WORD >>/made/four
# $WORD
END
RUN --mount=type=cache,target=/cache --mount=source=given,target=/tmp/given cp /tmp/given /made/five; touch /cache/x
"""
    host.build_image("made", tmp_path, dockerfile=text)
    with host.sandbox(image="made") as box:
        said = box.exec("cd /made; cat one two three four five; ls /cache /tmp/given").stdout
    assert said == 'word "as is"\n$WORD\npython\n# word\nword\nbound\n'


def test_steps_run_once_for_racing_builds_rebuilds_and_retries(host, tmp_path):
    def build(last="true", name="raced", **options):
        said = []
        text = "FROM small AS first\nRUN echo first\nFROM small\nCOPY --from=first /etc/hosts /tmp/\n"
        text += f"COPY word /\nRUN cat /word\nRUN {last}\n"
        try:
            host.build_image(name, tmp_path, dockerfile=text, on_output=lambda *piece: said.append(piece), **options)
        except tailcut.InputError as error:
            said.append(("stderr", f"{error}".encode()))
        return b"".join(data for stream, data in said if stream == "stderr").decode()

    (tmp_path / "word").write_text("old\n")
    assert "line 7: RUN exit 3: it ended with status 3" in build("exit 3")
    host.remove_image(host.build_image("tidies", dockerfile="FROM small\n").name)
    assert build("echo last") == "last\n"
    (tmp_path / "word").write_text("new\n")
    with ThreadPoolExecutor(8) as pool:
        assert "".join(pool.map(build, ["true"] * 8)) == "new\n"
    os.utime(tmp_path / "word", (1, 1))
    assert build() == ""
    assert build(no_cache=True) == "first\nnew\n"


@pytest.mark.parametrize(
    ("line", "cause"),
    [("ONBUILD RUN true", "no such instruction"), ("RUN --mount=type=secret,id=a true", "no secrets"),
     ("ADD https://example.com/a /", "Download with RUN"), ("COPY --parents a /", "--parents is not supported"),
     ("COPY ../../etc/passwd /", "not in the context"), ("COPY away /", "not in the context"),
     ("COPY --chown=nobody2 Dockerfile /", "has no 'nobody2'"), ("RUN <<END", "never ends"), ("ENV A='b", "is missing"),
     ("FROM localhost:1/absent", "can't pull it"), ("FROM --platform=linux/s390x small", "this host runs"),
     ("RUN sleep 100", "timeout of 1 s"), ("RUN tail /dev/zero", "ran out of its 64 MiB")],
)  # fmt: skip
def test_what_cannot_be_honoured_is_refused_with_its_line(host, tmp_path, line, cause):
    (tmp_path / "Dockerfile").write_text(f"FROM small\n\n{line}\n")
    (tmp_path / "away").symlink_to("/etc/passwd")
    with pytest.raises(tailcut.InputError, match=f"(?s)^Dockerfile, line 3: .*{cause}"):
        host.build_image("refused", tmp_path, timeout=1 if "sleep" in line else 60, memory_mb=64)


def test_the_command_builds_and_a_caller_cannot_replace_the_default_image(small, host, tmp_path):
    (tmp_path / "Containerfile").write_text("FROM small AS a\nARG W\nRUN echo $W >/w\nFROM a\nRUN false\n", "utf-16")
    flags = "--dockerfile", tmp_path / "Containerfile", "--build-arg", "W=1", "--target", "a", "--state-dir", small
    assert json.loads(command("image", "build", "by-command", *flags, "--json").stdout)["name"] == "by-command"
    assert host.run("cat /w", language="bash", image="by-command").stdout == "1\n"
    with pytest.raises(tailcut.InputError, match="settings name host"):
        host.build_image("host:latest", dockerfile="FROM small\n")


def test_a_base_has_nothing_of_ours_that_a_container_would_lack(state):
    dockerfile = f'FROM {BASE}\nRUN ln -s /usr/bin/python3 /usr/bin/python && mkdir /work && test -z "$LANG"'
    with tailcut.connect(state_dir=state) as host:
        assert host.run("python -c 'print(1)'", language="bash", image=BASE).stdout == "1\n"
        assert "LANG" not in host.build_image("as-in-docker", dockerfile=dockerfile).env
        host.build_image("bare", dockerfile=f"FROM {BASE}")
        with host.sandbox(image="bare") as box:
            assert box.exec("python").exit_code == 127
