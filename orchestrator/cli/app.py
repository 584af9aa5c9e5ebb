"""The `orch` command: it registers the sub-commands, and turns errors into messages and exit statuses."""

import errno
import importlib
import sys
from typing import Annotated

import typer

from orchestrator import __version__
from orchestrator.cli import output
from orchestrator.messages.errors import OrchError

# A command's module imports little more than typer at the top, which keeps `orch --help` quick.
_COMMANDS = (
    *("init", "doctor", "data", "plan", "launch"),
    *("status", "logs", "ssh", "cancel", "resume"),
    *("eval", "generate", "serve", "export", "checkpoints", "cost", "report"),
    *("bench", "sweep", "simulate"),
    *("gc", "delete"),
)

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _show_version(is_requested: bool) -> None:
    if is_requested:
        print(f"orch {__version__}")
        raise typer.Exit


@app.callback()
def orch(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    """Train language models on the cheapest rented GPUs."""


for _name in _COMMANDS:
    app.command(_name)(getattr(importlib.import_module(f"orchestrator.cli.{_name}"), _name))


def _run() -> None:
    """Runs the command, and turns a full disk, as in the cache or the temporary folder, into an OrchError."""
    try:
        app(prog_name="orch")
    except OSError as error:
        # Python reports no usable temporary directory when every one of them is full.
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) and "No usable temporary directory" not in str(error):
            raise
        what = f": cannot write {error.filename}" if error.filename else f" ({error.strerror})"
        raise OrchError(f"The disk is full{what}. Free some space, and run this again.") from error


def main() -> None:
    if hasattr(sys.stdout, "reconfigure"):  # The stream is None if it was closed.
        sys.stdout.reconfigure(errors="backslashreplace")  # A terminal's encoding may lack a user's characters.
    try:
        _run()
    except OrchError as error:
        output.fail(error, as_json="--json" in sys.argv)
        sys.exit(error.exit_code)
