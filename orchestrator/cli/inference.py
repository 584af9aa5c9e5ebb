"""Supervises the run of an evaluation or a server.

Unlike a training run, it is cancelled if the command is interrupted.
"""

from collections.abc import Sequence

import typer

from orchestrator.cleanup.delete import delete_run
from orchestrator.cli import output, summary
from orchestrator.cli.launch import confirm_and_create
from orchestrator.cli.live import interrupt_on_hangup
from orchestrator.launch.prepare import LaunchPlan
from orchestrator.messages.errors import OrchError
from orchestrator.messages.notices import Notice
from orchestrator.messages.units import usd
from orchestrator.runs.status import Status, read_status
from orchestrator.supervisor import control


def run_inference(launch_plan: LaunchPlan, yes: bool) -> None:
    """Stores and supervises the run. A run that was not billed is deleted afterwards, unless it failed."""
    store, run = launch_plan.store, launch_plan.spec.name
    confirm_and_create(launch_plan, detach=False, yes=yes)
    interrupt_on_hangup()
    interrupted = False
    try:
        control.supervise(store, run, observer=_show_notices)
    except KeyboardInterrupt:
        interrupted = True
        output.say(f"\nStopping. If this is interrupted too, run `{summary.command_line('cancel', store, run)}`.")
        control.cancel(store, run, save=False, observer=_show_notices)
    status = read_status(store, run)
    if status.spec.billed:
        output.say(f"{run} cost {usd(status.spent_usd)}.")
    if not (interrupted or status.state.verdict == "succeeded"):
        raise OrchError(f"{status.state.message}\nSee `{summary.command_line('logs', store, run)}`.")
    if not status.spec.billed:
        delete_run(store, run)
    if interrupted:
        raise typer.Exit(130)


def _show_notices(status: Status, notices: Sequence[Notice]) -> None:
    for notice in notices:
        output.show_notice(notice)
