"""`tailcut ps`, and `tailcut shell` through a real terminal."""

import fcntl
import json
import os
import select
import signal
import struct
import subprocess
import termios

import pytest

import tailcut
from tests import support
from tests.server.agents import serving


@pytest.fixture(scope="module")
def agent():
    with serving() as agent:
        yield agent


class Terminal:
    def __init__(self, *arguments):
        self.master, self.slave = os.openpty()
        self.resize(30, 100)
        self.modes = termios.tcgetattr(self.slave)
        command = [support.program("setsid"), "--ctty", support.BIN / "tailcut", "shell", *arguments]
        self.process = subprocess.Popen(command, stdin=self.slave, stdout=self.slave, stderr=self.slave)

    def __enter__(self):
        self.type("", b"# ")
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, keys, awaited):
        os.write(self.master, keys.encode())
        seen = b""
        while awaited not in seen:
            assert select.select([self.master], [], [], 60)[0], seen
            seen += os.read(self.master, 4096)
        return seen

    def ends_with(self, status):
        return self.process.wait(60) == status and termios.tcgetattr(self.slave) == self.modes


def test_a_new_sandbox_needs_no_agent_and_its_terminal_is_real():
    with Terminal("--image", "host") as terminal:
        terminal.type("stty size; hostname\r", b"30 100\r\nsandbox\r\n")
        terminal.resize(50, 132)
        terminal.type('until [ "$(stty size)" = "50 132" ]; do sleep 0.02; done; echo re""sized\r', b"resized")
        terminal.type("sh -c 'echo as\"\"leep; exec sleep 600'\r", b"asleep")
        terminal.type("\x03", b"^C")
        terminal.type("echo status $?\r", b"status 130")
        terminal.type("exit 7\r", b"exit")
        assert terminal.ends_with(7)


def test_a_person_looks_into_a_trainers_sandbox_and_leaves_it_as_it_was(agent):
    def ps(*arguments, **options):
        return support.tailcut("ps", "--url", agent.url, *arguments, **options)

    with tailcut.connect(agent.url) as host, host.sandbox(memory_mb=128) as box:
        box.write("note", "from the trainer")
        box.start("sleep 600 # \x1b[2J")
        heading, row = (line.split() for line in ps().stdout.splitlines())
        assert (heading[:2], row[:4], row[-1]) == (["ID", "IMAGE"], [box.id, "host", "1", "128"], "1")
        with Terminal(box.id[-8:], "--url", agent.url) as terminal:
            terminal.type("cat note\r", b"from the trainer")
            assert [each["tty"] for each in json.loads(ps(box.id, "--json").stdout)["processes"]] == [False, True]
            terminal.process.send_signal(signal.SIGTERM)
            assert terminal.ends_with(143)
        assert [each.done for each in box.processes()] == [False, True]
        assert "sleep 600 #  [2J" in ps(box.id).stdout
        assert "no sandbox 'absent'" in ps("absent", status=2).stderr


def test_without_a_terminal_it_runs_its_input_and_closes_its_sandbox(agent):
    done = support.tailcut("shell", "--url", agent.url, input="echo out; echo err >&2; false", status=1)
    without_warnings = [line for line in done.stderr.splitlines() if not line.startswith(f"tailcut: {agent.url}: ")]
    assert (done.stdout, without_warnings) == ("out\n", ["err"])
    assert agent.get("/v1/sandboxes").json() == {"sandboxes": []}
