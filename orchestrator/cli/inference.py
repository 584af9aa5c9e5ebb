"""See an evaluation's or a server's own run through. Unlike training, it is cancelled when its command is."""

from collections.abc import Sequence

import typer

from orchestrator.cleanup.delete import delete_run
from orchestrator.cli import output, summary
from orchestrator.cli.launch import start
from orchestrator.cli.live import interrupt_on_hangup
from orchestrator.launch.prepare import LaunchPlan
from orchestrator.messages.errors import OrchError
from orchestrator.messages.notices import Notice
from orchestrator.messages.units import usd
from orchestrator.runs.status import Status, read_status
from orchestrator.supervisor import control


def run_inference(launch_plan: LaunchPlan, yes: bool) -> None:
    """One that cost nothing and went well leaves no run behind."""
    store, run = launch_plan.store, launch_plan.spec.name
    start(launch_plan, False, yes)
    interrupt_on_hangup()
    interrupted = False
    try:
        control.supervise(store, run, observer=_say)
    except KeyboardInterrupt:
        interrupted = True
        output.say(f"\nStopping. If this is interrupted too, run `{summary.command('cancel', store, run)}`.")
        control.cancel(store, run, save=False, observer=_say)
    status = read_status(store, run)
    if status.spec.billed:
        output.say(f"{run} cost {usd(status.spent_usd)}.")
    if not (interrupted or status.state.verdict == "succeeded"):
        raise OrchError(f"{status.state.message}\nSee `{summary.command('logs', store, run)}`.")
    if not status.spec.billed:
        delete_run(store, run)
    if interrupted:
        raise typer.Exit(130)


def _say(status: Status, news: Sequence[Notice]) -> None:
    for notice in news:
        output.show_notice(notice)
