"""The `tailcut` command."""

import importlib
import logging
import sys
from collections.abc import Callable
from importlib.metadata import version
from typing import Annotated, NoReturn

import typer

from tailcut.api.errors import InputError, TailcutError
from tailcut.cli.common import print_json, stderr

# Each is a module here with a Typer `app`. Only the one that runs is imported, since some are slow to load.
_COMMANDS = (
    *("sweep", "report", "load", "churn", "dispatch", "episode"),
    *("serve", "top", "ps", "shell", "image", "tasks"),
    *("doctor", "setup", "topology", "plan", "gc", "teardown"),
)


def _show_version(asked: bool) -> None:
    if asked:
        print(f"tailcut {version('tailcut')}")
        raise typer.Exit


def _root(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Sandboxes for reinforcement-learning rollouts that keep the tail flat."""


def build_app(wanted: str | None = None) -> typer.Typer:
    root = typer.Typer(callback=_root, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    for name in [wanted] if wanted in _COMMANDS else _COMMANDS:
        app: typer.Typer = importlib.import_module(f"tailcut.cli.{name}").app
        if len(app.registered_commands) == 1 and app.registered_commands[0].name == name:
            root.registered_commands += app.registered_commands
        else:
            root.add_typer(app, name=name)
    return root


class _HostNoticesOnce(logging.Filter):
    """A command may open a host several times, and each says what this machine lacks."""

    def __init__(self) -> None:
        super().__init__("tailcut.sandbox")
        self._said: set[str] = set()

    def filter(self, record: logging.LogRecord) -> bool:
        is_repeat = (message := record.getMessage()) in self._said
        if super().filter(record):
            self._said.add(message)
        return not is_repeat


def run_and_exit(program: str, action: Callable[[], object]) -> NoReturn:
    """Turns errors into one message and an exit status: 2 for bad input, 1 for any other failure."""
    (handler := logging.StreamHandler()).addFilter(_HostNoticesOnce())
    logging.basicConfig(format=f"{program}: %(message)s", handlers=[handler])
    logging.getLogger("tailcut").setLevel(logging.INFO)
    if sys.platform == "linux":
        from tailcut.linux.cgroup_v2 import allow_moving_this_process

        allow_moving_this_process()
    try:
        action()
    except (TailcutError, OSError) as error:
        stderr.print(f"{program}: {error}", soft_wrap=True)
        if "--json" in sys.argv:
            print_json({"error": str(error)})
        sys.exit(2 if isinstance(error, InputError) else 1)
    sys.exit(0)


def main() -> NoReturn:
    run_and_exit("tailcut", build_app(sys.argv[1] if len(sys.argv) > 1 else None))
