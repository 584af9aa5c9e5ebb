"""`orch logs`."""

import time
from typing import Annotated

import typer

from orchestrator.cli import common
from orchestrator.text.cleaning import plain

_POLL_S = 1.0


def logs(
    run: common.RunArg,
    store: common.StoreOpt = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on until the run ends.")] = False,
) -> None:
    """Print what a run's workers and supervisor said."""
    from orchestrator.report.timeline import Timeline
    from orchestrator.runs.locate import find_store

    story = Timeline(find_store(store, run), run)
    while True:
        going_on = story.going_on()  # Asked first, so that the last lines are not missed.
        for text in story.read_on():
            print(plain(text), end="", flush=True)
        if not (follow and going_on):
            return
        time.sleep(_POLL_S)
