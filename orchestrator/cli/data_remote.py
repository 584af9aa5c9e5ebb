"""`orch data --remote`: asks before renting, and supervises the run that prepares the data."""

import typer

from orchestrator.cli import output, summary
from orchestrator.cli.live import watch_run
from orchestrator.data.preparation import Prepared
from orchestrator.launch.create import create_run
from orchestrator.launch.data_preparation import RemotePreparation
from orchestrator.launch.options import LaunchOptions
from orchestrator.launch.prepare import LaunchPlan
from orchestrator.launch.resume import needs_consent, resume_run
from orchestrator.messages.errors import OrchError
from orchestrator.messages.units import count, duration, size, usd
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.status import read_status
from orchestrator.supervisor import control


def prepare_remotely(recipe: Recipe, store: str | None, provider: str | None, *, yes: bool, as_json: bool) -> Prepared:
    """Starts or resumes the preparation's run, waits for it to succeed, and returns the prepared data."""
    with output.show_progress("Looking at the data") as progress:
        preparation = RemotePreparation(recipe, store, provider, progress)
        launch_plan = None if preparation.has_run() else preparation.plan()
    if launch_plan:
        _confirm_preparation(launch_plan, yes)
        with output.show_progress(f"Uploading to {preparation.store.url}"):
            create_run(launch_plan)
    elif (status := read_status(preparation.store, preparation.run)).state.state != "succeeded":
        budget_usd = recipe.limits.budget_usd
        if needs_consent(status, provider, budget_usd):
            output.say(
                f"{preparation.run} has done part of this for {usd(status.spent_usd)}, and would go on from there."
            )
            output.confirm_renting(max(0.0, (budget_usd or status.spec.budget_usd or 0) - status.spent_usd), yes=yes)
        sets = [f"limits.budget_usd={budget_usd}"] if budget_usd else []
        for notice in resume_run(preparation.store, preparation.run, sets, LaunchOptions(provider=provider)):
            output.show_notice(notice)
    if read_status(preparation.store, preparation.run).state.state != "succeeded":
        with watch_run(preparation.store, preparation.run) as observer:
            control.supervise_or_detach(preparation.store, preparation.run, detach=False, observer=observer)
    status = read_status(preparation.store, preparation.run)
    if status.state.state != "succeeded":
        summary.report(preparation.store, status, as_json)
        raise typer.Exit(1)
    if not (prepared := preparation.result()):
        raise OrchError(
            f"The data that {preparation.run} prepared is no longer whole in {preparation.store.url}. "
            f"Run `{summary.command_line('delete', preparation.store, preparation.run)}`, then this command again."
        )
    output.say(
        f"{preparation.run} prepared the data for {usd(status.spent_usd)}. `orch launch` will find it in the store."
    )
    return prepared


def _confirm_preparation(launch_plan: LaunchPlan, yes: bool) -> None:
    spec, work = launch_plan.spec, launch_plan.spec.job.cpu_work
    if not (spec.billed and work):
        return
    best = next(candidate for candidate in spec.candidates if candidate.offer.capabilities.billed)
    output.say(f"{spec.name}: about {count(work.tokens)} tokens, from {size(work.download_bytes)} of files.", "bold")
    output.say(
        f"On {best.offer}, at {usd(best.offer.usd_per_hour)}/h: about {duration(best.hours() * 3600)} "
        f"and {usd(best.total_usd())}. Finished files survive a preemption."
    )
    output.say_sent_secrets(launch_plan.sent_secrets)
    output.say_budget(spec.budget_usd or 0, is_set=bool(spec.recipe.limits.budget_usd))
    output.confirm_renting(spec.budget_usd or 0, yes=yes)
