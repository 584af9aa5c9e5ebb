"""Runs or cancels a sweep for `orch sweep`: asks before renting, shows the progress, and prints the trials' table."""

import shlex
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import typer

from orchestrator.cli import live, output, summary
from orchestrator.cli.launch import confirm_and_create
from orchestrator.cli.plan import show_plan
from orchestrator.experiments.sweep.prepare import (
    SweepRequest,
    create_sweep,
    find_sweep,
    prepare_sweep,
    store_of,
    with_original_defaults,
    with_requested_changes,
)
from orchestrator.experiments.sweep.promote import prepare_promotion, promoted_name, winning_recipe, write_recipe
from orchestrator.experiments.sweep.records import Sweep
from orchestrator.experiments.sweep.results import TrialResult, load_trials, sweep_json, winner
from orchestrator.experiments.sweep.runner import Observer, cancel_by_runs, cancel_sweep, run_sweep
from orchestrator.experiments.sweep.space import as_sets
from orchestrator.messages.errors import InputError
from orchestrator.messages.notices import Notice
from orchestrator.messages.units import usd, usd_of_budget
from orchestrator.runs.journal import load_state
from orchestrator.runs.records.codec import DamagedRecord
from orchestrator.runs.records.layout import SweepKeys
from orchestrator.runs.status import Status
from orchestrator.storage.base import Missing, Store
from orchestrator.supervisor import control


def run_and_report(request: SweepRequest, *, promote: bool, yes: bool, as_json: bool) -> None:
    """Creates or continues the sweep, runs it to its end and shows its trials.

    With `promote`, it then runs the winner.
    """
    store, stored = find_sweep(request)
    request = with_original_defaults(stored, request) if stored else request
    sweep = with_requested_changes(stored, request) if stored else _create(request, yes)
    if stored:
        if (sweep.budget_usd or 0) > (stored.budget_usd or 0):
            _confirm(sweep, yes)
        output.say(f"Continuing the sweep {sweep.name}.")
    with _watch_sweep(sweep) as observer:
        run_sweep(store, sweep, observer=observer)
    ranked = load_trials(store, sweep.name)
    document, best = sweep_json(sweep, ranked), winner(ranked)
    if not as_json:
        _show(sweep, ranked)
    failed = best is None
    if best is None:
        output.say(
            f"No trial finished with an evaluation loss. See `{summary.command_line('logs', store, ranked[0].run)}`."
        )
    elif promote:
        recipe_file = write_recipe(winning_recipe(request, best), request.path)
        output.say(f"Wrote the winner's recipe to {recipe_file}.")
        status = _promote(request, store, best, document["spent_usd"], yes)
        document |= {"recipe": str(recipe_file), "promoted": status.to_json()}
        failed = status.state.state != "succeeded"
        if not as_json:
            summary.show_status(store, status)
    elif not as_json:
        output.show("Repeat the command with --promote to run it on the full data.")
    if as_json:
        output.show_json(document)
    if failed:
        raise typer.Exit(1)


def cancel(request: SweepRequest, *, as_json: bool, yes: bool) -> None:
    """Stops the sweep. If its records cannot be read, it stops each of the sweep's runs instead."""
    try:
        _cancel(request, as_json, yes)
    except (DamagedRecord, Missing) as error:
        store, name = store_of(request), request.recipe().name
        with output.show_progress("Stopping its trials one by one"):
            runs = cancel_by_runs(store, name)
        output.warn(f"Some records of the sweep {name} cannot be read: {error}")
        if as_json:
            output.show_json({"sweep": name, "stopped": runs})
        else:
            output.show(f"All {len(runs)} of its runs have stopped.")


def _cancel(request: SweepRequest, as_json: bool, yes: bool) -> None:
    store, sweep = find_sweep(request)
    name = request.recipe().name
    if sweep is None and store.list(SweepKeys(name).planned_folder):
        # Trials exist but the sweep's record is lost, so `cancel` stops them one by one.
        raise Missing(f"{store.url}/{SweepKeys(name).record} does not exist.")
    if sweep is None:
        raise InputError(f"There is no sweep named {name} in {store.url}.")
    output.confirm_if_not_owner(sweep.launched_by, name, yes=yes)
    with _watch_sweep(sweep) as observer:
        cancel_sweep(store, sweep, observer)
    ranked = load_trials(store, sweep.name)
    if as_json:
        output.show_json(sweep_json(sweep, ranked))
    else:
        _show(sweep, ranked)
    if load_state(store, run := promoted_name(name)).live_machines:
        output.warn(f"{run} still has a machine. Stop it with `{summary.command_line('cancel', store, run)}`.")


def _create(request: SweepRequest, yes: bool) -> Sweep:
    with output.show_progress("Starting") as progress:
        sweep_plan = prepare_sweep(request, progress)
    sweep, first_trial = sweep_plan.sweep, sweep_plan.trials[0]
    if first_trial.cost_plan:
        show_plan(first_trial.cost_plan, stderr=True)
        output.say_sent_secrets(first_trial.sent_secrets)
        output.say(f"That is one trial. All {len(sweep.trials)} cost about {usd(sweep_plan.estimate_usd)}.")
    for note in sweep_plan.notes:
        output.warn(note)
    _confirm(sweep, yes)
    with output.show_progress(f"Uploading to {sweep_plan.store.url}"):
        create_sweep(sweep_plan)
    output.say(f"Sweep {sweep.name} has {len(sweep.trials)} trials, and is stored in {sweep_plan.store.url}.")
    return sweep


def _confirm(sweep: Sweep, yes: bool) -> None:
    if sweep.budget_usd and not sweep.local:
        budget = usd(sweep.budget_usd)
        output.say(f"With every retry and fallback the trials spend at most {budget} (sweep.budget_usd).", "bold")
        output.confirm_renting(sweep.budget_usd, yes=yes)


def _promote(request: SweepRequest, store: Store, best: TrialResult, spent_usd: float, yes: bool) -> Status:
    with output.show_progress("Planning the full run") as progress:
        launch_plan = prepare_promotion(request, store, best, spent_usd, progress)
    if launch_plan:
        confirm_and_create(launch_plan, detach=False, yes=yes)
    run = winning_recipe(request, best).name
    with live.watch_run(store, run) as observer:
        return control.supervise_or_detach(store, run, detach=False, observer=observer)


@contextmanager
def _watch_sweep(sweep: Sweep) -> Iterator[Observer]:
    """Yields an observer that shows the sweep's progress. On Ctrl-C it exits without cancelling the sweep."""
    live.interrupt_on_hangup()
    try:
        with output.show_progress("Starting the trials") as update:

            def observe(summary_line: str, notices: Sequence[Notice]) -> None:
                for notice in notices:
                    output.show_notice(notice, prefix=f"{time.strftime('%H:%M:%S')}  ")
                update(summary_line)

            yield observe
    except KeyboardInterrupt:
        output.say(f"\nStopped watching {sweep.name}. That does not cancel it.", "bold")
        output.say("Running trials go on within their budgets, and no new one starts.")
        output.say("Repeat the command to continue, or add --cancel to stop them.")
        raise typer.Exit(130) from None


def _show(sweep: Sweep, ranked: Sequence[TrialResult]) -> None:
    short_keys = [key.rpartition(".")[2] for key in ranked[0].values]
    objective = sweep.recipe.training.objective
    output.show_table(
        (">trial", f">eval {objective.held_out_name}", ">steps", ">cost", "state", ", ".join(short_keys)),
        (
            (
                trial.run.rpartition("-")[2],
                "" if trial.eval_loss is None else f"{objective.held_out_value(trial.eval_loss):.4f}",
                f"{trial.step:,}",
                usd(trial.spent_usd),
                trial.state.replace("_", " "),
                ", ".join(trial.values.values()),
            )
            for trial in ranked
        ),
    )
    output.show(f"\nThe trials spent {usd_of_budget(sum(trial.spent_usd for trial in ranked), sweep.budget_usd)}.")
    for trial in ranked:
        if trial.state == "failed":
            output.show(f"{trial.run} failed: {''.join(trial.message.strip().splitlines()[:1])}")
    if best := winner(ranked):
        output.show(f"Best: {best.run}, with {shlex.join(as_sets(best.values))}", "bold green")
