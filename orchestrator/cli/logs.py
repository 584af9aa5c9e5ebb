"""`orch logs`: prints the output of a run's workers and supervisor."""

import time
from typing import Annotated

import typer

from orchestrator.cli import common
from orchestrator.text.cleaning import strip_control_codes

_POLL_S = 1.0


def logs(
    run: common.RunArg,
    store: common.StoreOpt = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run ends.")] = False,
) -> None:
    """Print what a run's workers and supervisor said."""
    from orchestrator.report.timeline import Timeline
    from orchestrator.runs.locate import find_store

    timeline = Timeline(find_store(store, run), run)
    while True:
        is_running = timeline.is_active()  # This is asked before reading, so that the last lines are not missed.
        for text in timeline.read_new():
            print(strip_control_codes(text), end="", flush=True)
        if not (follow and is_running):
            return
        time.sleep(_POLL_S)
