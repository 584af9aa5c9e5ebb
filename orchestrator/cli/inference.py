"""Supervises the run of an evaluation, a server, a generation or an export.

Unlike a training run, it is cancelled if the command is interrupted.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

import typer

from orchestrator.cleanup.delete import delete_run
from orchestrator.cli import output, summary
from orchestrator.cli.launch import confirm_and_create
from orchestrator.cli.live import interrupt_on_hangup, live_view
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import LaunchPlan
from orchestrator.launch.resume import needs_consent, resume_run
from orchestrator.messages.errors import OrchError
from orchestrator.messages.notices import Notice
from orchestrator.messages.units import usd
from orchestrator.recipe.load import override
from orchestrator.runs.journal import is_run
from orchestrator.runs.status import Status, read_status
from orchestrator.storage.base import Store
from orchestrator.supervisor import control
from orchestrator.supervisor.loop import Observer

Planner = Callable[[Store, LaunchOptions, Sequence[str]], LaunchPlan]


def run_inference(launch_plan: LaunchPlan, yes: bool) -> None:
    """Stores and supervises the run. A run that was not billed is deleted afterwards, unless it failed."""
    store, run = launch_plan.store, launch_plan.spec.name
    confirm_and_create(launch_plan, detach=False, yes=yes)
    interrupt_on_hangup()
    interrupted = _supervise(store, run, nullcontext(_show_notices))
    if not launch_plan.spec.billed:
        delete_run(store, run)
    if interrupted:
        raise typer.Exit(130)


@contextmanager
def finished_run(
    store: Store, run: str, plan: Planner, options: LaunchOptions, sets: Sequence[str], *, yes: bool
) -> Iterator[None]:
    """Launches the run of this name, or goes on with it if an earlier command left it, until it has succeeded.

    The block takes the run's result out of the store. Only if it succeeds is the run deleted.
    """
    if not is_run(store, run):
        with output.show_progress("Planning"):
            launch_plan = plan(store, options, sets)
        confirm_and_create(launch_plan, detach=False, yes=yes)
    elif (status := read_status(store, run)).state.verdict != "succeeded":
        _resume(store, status, options, sets, yes=yes)
    if _supervise(store, run, live_view()):
        output.say("What is done is stored. The same command goes on from there.")
        raise typer.Exit(130)
    yield
    try:
        delete_run(store, run)
    except OrchError as error:
        output.warn(f"{run} is still in the store: {error}")


def _resume(store: Store, status: Status, options: LaunchOptions, sets: Sequence[str], *, yes: bool) -> None:
    spec = status.spec
    output.say(f"Going on with {spec.name}, which an earlier command began.")
    budget_usd = override(spec.recipe, sets).limits.budget_usd
    if needs_consent(status, options.provider, budget_usd):
        output.confirm_renting(max(0.0, (budget_usd or spec.budget_usd or 0) - status.spent_usd), yes=yes)
    for notice in resume_run(store, spec.name, sets, options):
        output.show_notice(notice)


def _supervise(store: Store, run: str, view: AbstractContextManager[Observer]) -> bool:
    """Supervises the run to its end, and returns whether the user cancelled it. Raises OrchError if it failed."""
    interrupted = False
    try:
        with view as observer:
            control.supervise(store, run, observer=observer)
    except KeyboardInterrupt:
        interrupted = True
        output.say(f"\nStopping. If this is interrupted too, run `{summary.command_line('cancel', store, run)}`.")
        control.cancel(store, run, save=False, observer=_show_notices)
    status = read_status(store, run)
    if status.spec.billed:
        output.say(f"{run} cost {usd(status.spent_usd)}.")
    if not (interrupted or status.state.verdict == "succeeded"):
        raise OrchError(f"{status.state.message}\nSee `{summary.command_line('logs', store, run)}`.")
    return interrupted


def _show_notices(status: Status, notices: Sequence[Notice]) -> None:
    for notice in notices:
        output.show_notice(notice)
