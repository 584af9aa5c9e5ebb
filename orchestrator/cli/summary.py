"""Puts a run's status into words, as `status`, `launch`, `resume` and `cancel` print it."""

import shlex
from collections.abc import Sequence

import typer

from orchestrator.cli import output
from orchestrator.messages.units import duration, usd_of_budget, utc_time
from orchestrator.runs import requeue
from orchestrator.runs.jobs.base import ResultKind
from orchestrator.runs.locate import find_store
from orchestrator.runs.people import current_user
from orchestrator.runs.records.layout import attempt_number
from orchestrator.runs.records.state import Attempt, ending_of
from orchestrator.runs.repeat import how_to_train_on
from orchestrator.runs.status import Status
from orchestrator.storage.base import Store
from orchestrator.text.cleaning import strip_control_codes

_ATTEMPTS_SHOWN = 10
_USER_ACTIONS_SHOWN = 3
_SAMPLE_CHARS = 160
_SILENT_S = 60.0  # The age of the last heartbeat is shown once it is older than this.


def command_line(name: str, store: Store, run: str, rest: str = "") -> str:
    """Returns an `orch` command line that is ready to paste, with --store only where it is needed."""
    flag = "" if find_store(None, run).url == store.url else f"--store {shlex.quote(store.url)}"
    return " ".join(filter(None, ("orch", name, run, rest, flag)))


def steps(status: Status) -> str:
    """Returns the run's progress, like `120/1,000`. A last step that is only a forecast is marked with `~`."""
    about = "~" * (status.spec.recipe.train.has_auto_steps and not status.cooldown.descents)
    return f"{status.state.step:,}" + (f"/{about}{status.total_steps:,}" if status.total_steps else "")


def activity(status: Status) -> str:
    """Returns a phrase that says what the run is doing, and on which machine."""
    state = status.state
    if state.finished:
        return state.state
    if until := state.kept_until(status.at):
        return f"its job has failed, and its machine is kept for another {duration(until - status.at)}"
    if state.verdict:
        return f"{state.verdict} once its machines are confirmed gone"
    if state.active is None:
        return (
            f"handing over to {state.standby.candidate.offer}" if state.standby else f"{state.state}, with no machine"
        )
    heartbeat = state.active.heartbeat
    silence = (
        f", last heard {duration(status.at - heartbeat.at)} ago"
        if heartbeat and status.at - heartbeat.at > _SILENT_S
        else ""
    )
    standby = (
        f"; {'waiting for' if state.standby.is_queued else 'preparing'} {state.standby.candidate.offer}"
        if state.standby
        else ""
    )
    if heartbeat and heartbeat.outcome and not status.supervised:
        ending = ending_of(heartbeat.outcome).replace("_", " ")
        return f"its attempt on {state.active.candidate.offer} has ended: {ending}"
    if state.active.is_queued:
        reason = f": {status.queue_reason.rstrip('.')}" if status.queue_reason else ""
        waited = duration(max(0.0, status.at - state.active.started_at))
        return f"waiting {waited} for {state.active.candidate.offer}{reason}{standby}"
    return f"{_attempt_activity(status, state.active)} on {state.active.candidate.offer}{silence}{standby}"


def _attempt_activity(status: Status, attempt: Attempt) -> str:
    if attempt.heartbeat is None:
        return "setting up"
    # A worker reports the phase "training" while any job runs.
    return status.spec.job.activity if attempt.heartbeat.phase == "training" else attempt.heartbeat.phase


def show_status(store: Store, status: Status) -> None:
    state, job, objective = status.state, status.spec.job, status.spec.recipe.training.objective
    parts = [job.describe()] if job.describe() else []
    parts += [f"step {steps(status)}"] if job.counts_steps else []
    parts += map(" ".join, status.figures())
    before, after, name = status.held_out_before, status.held_out, f"eval {objective.held_out_name}"
    if after is not None:
        parts.append(f"{name} {after:.4f}" + ("" if before is None else f" (from {before:.4f})"))
    elif before is not None:
        parts.append(f"{name} {before:.4f} at the start")
    parts += [f"checkpoint at step {status.checkpoint_step:,}"] if status.checkpoint_step else []
    parts += [f"ETA {duration(status.eta_s)}"] if status.eta_s and status.supervised else []
    style = {"succeeded": "bold green", "failed": "bold red"}.get(state.state, "bold")
    output.show(f"{state.run}: {status.shown_state}" + ("" if state.finished else f" ({activity(status)})"), style)
    output.show(", ".join([*parts, f"spent {usd_of_budget(status.spent_usd, status.spec.budget_usd)}"]))
    if any(act.by != current_user() for act in status.acts):
        acts = [*status.acts[:1], *status.acts[1:][-_USER_ACTIONS_SHOWN:]]
        output.show("; ".join(f"{act.what} by {act.by} at {utc_time(act.at)}" for act in acts))
    if state.attempts:
        earlier = len(state.attempts) - _ATTEMPTS_SHOWN
        output.show(f"\n({earlier:,} earlier attempts are in --json.)" if earlier > 0 else "")
        output.show_table(
            (">attempt", "machine", ">steps" if job.counts_steps else "", "ended"),
            (
                (
                    attempt_number(attempt.id),
                    attempt.candidate.offer,
                    f"{attempt.from_step:,} to {attempt.step:,}" if job.counts_steps else "",
                    attempt.ended or "",
                )
                for attempt in state.attempts[-_ATTEMPTS_SHOWN:]
            ),
        )
        output.show()
    if objective.samples_answers:
        _show_samples(store, status)
    if status.cooldown.descents:
        output.show(status.cooldown.describe())
    if state.verdict in ("failed", "over_budget") or state.result_step not in (None, state.step):
        output.show(state.message)
    for line in (*status.damage, *_advice(store, status)):
        output.show(line)


def _show_samples(store: Store, status: Status) -> None:
    """Shows one answer from the first step, and one from the latest step that has stored some."""
    from orchestrator.evaluation.samples import read_samples, shortened  # The data package is slow to import.

    for stored in read_samples(store, status.state.run, max(1, status.state.step), most=2):
        sample = stored.samples[0]
        prompt, answer = (
            shortened(" ".join(strip_control_codes(text).split()), _SAMPLE_CHARS)
            for text in (sample.prompt, sample.answer)
        )
        reward = "" if sample.reward is None else f" (reward {sample.reward:.3g})"
        output.show(f"Step {stored.step:,}: {prompt}\n  -> {answer}{reward}\n")


def _advice(store: Store, status: Status) -> list[str]:
    """Returns warnings about machines that may be billing, and the commands that the user may want next."""
    run, verdict = status.state.run, status.state.verdict
    if status.state.kept_until(status.at):
        return [f"Look around: {command_line('ssh', store, run)}", f"Release it:  {command_line('cancel', store, run)}"]
    lines = [f"{name} may still be billing: its deletion is not confirmed." for name in status.may_still_be_billing]
    active = status.state.active
    goes_on = active and active.candidate.offer.capabilities.queued and requeue.goes_on(active.heartbeat)
    if status.supervisor == "dead" and goes_on:
        lines.append(
            f"With no supervisor, it stays at the cluster. Take over with `{command_line('resume', store, run)}`."
        )
    elif status.supervisor == "dead":
        lines.append(f"Its supervisor is dead. Take over with `{command_line('resume', store, run)}`.")
    if lines and not status.supervised:
        lines.append(f"To stop all of it: {command_line('cancel', store, run)}")
    if verdict == "succeeded" and status.spec.job.result is ResultKind.PREPARED_DATA:
        lines.append("The data is in the store, where `orch launch RECIPE` finds it.")
    elif verdict == "succeeded" and status.spec.job.result is not ResultKind.NOTHING:
        lines.append(f"Get the result:  {command_line('export', store, run, 'DIR')}")
        lines.append(f"See the run:     {command_line('report', store, run)}")
        if status.spec.recipe.train.has_auto_steps and status.cooldown.descents:
            lines.append(f"Train on:        {command_line('resume', store, run, how_to_train_on(status))}")
    elif verdict == "over_budget":
        has_deadline = status.spec.recipe.train.has_auto_steps and status.spec.deadline_at
        more = "--set limits.budget_usd=N" + (" --set limits.deadline=TIME" if has_deadline else "")
        lines.append(f"Go on with more: {command_line('resume', store, run, more)}")
    elif verdict in ("failed", "cancelled") and not status.spec.lost:
        lines += [f"The whole log: {command_line('logs', store, run)}"] if verdict == "failed" else []
        resume_from = "its checkpoint" if status.checkpoint_step else "the start"
        lines.append(f"Go on from {resume_from}: {command_line('resume', store, run)}")
    return lines


def report(
    store: Store, status: Status, as_json: bool, *, must_succeed: bool = False, notes: Sequence[str] = ()
) -> None:
    """Prints the status as text or JSON. With `must_succeed`, it exits with 1 unless the run has succeeded."""
    if as_json:
        output.show_json(status.to_json(notes))
    else:
        show_status(store, status)
    if must_succeed and status.state.state != "succeeded":
        raise typer.Exit(1)
