"""`orch ssh`: opens a shell on a run's machine."""

import os
import sys
from typing import Annotated

import typer

from orchestrator.cli import common


def ssh(
    run: common.RunArg,
    command: Annotated[
        list[str] | None, typer.Argument(metavar="[-- COMMAND]", help="Default: a shell.", show_default=False)
    ] = None,
    store: common.StoreOpt = None,
    node: Annotated[int, typer.Option(min=0, metavar="N", help="Which node of several, from 0.")] = 0,
) -> None:
    """Open a shell on a run's machine, in the job's folder and environment."""
    from orchestrator.providers.login import shell_command
    from orchestrator.runs.locate import find_store

    terminal = sys.stdin.isatty() and sys.stdout.isatty()
    argv = shell_command(find_store(store, run), run, command or (), node, terminal=terminal)
    os.execvp(argv[0], argv)
