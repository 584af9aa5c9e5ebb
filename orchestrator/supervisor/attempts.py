"""Builds the events and the worker's records for the beginning and the end of an attempt or a standby, with no I/O."""

from orchestrator.messages.notices import NoticeKind
from orchestrator.messages.units import usd
from orchestrator.policy import actions, carry_over
from orchestrator.runs.records.cooldown import TimeLimit
from orchestrator.runs.records.layout import attempt_id, attempt_number
from orchestrator.runs.records.machines import Machine, Timeouts
from orchestrator.runs.records.messages import AttemptSpec, WorkerControl
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Attempt, Event, RunState

_ENDING_PHRASES = {
    "preempted": "was preempted",
    "cancelled": "was cancelled",
    "over_budget": "reached the end of its allowance",
    "moved": "stopped to move",
    "crashed": "crashed",
    "hung": "hung",
    "out_of_memory": "ran out of memory",
    "bad_host": "had a bad host",
    "launch_failed": "did not start",
}


def new_attempt(
    spec: RunSpec, state: RunState, launch: actions.Launch, machine: str, token: str, now: float
) -> Attempt:
    return Attempt(
        id=attempt_id(attempt_number(state.attempts[-1].id) + 1 if state.attempts else 1, token),
        machine=machine,
        candidate=launch.candidate,
        ranks=carry_over.drill_ranks(spec, state) or max(1, launch.candidate.offer.gpu_count),
        started_at=now,
        from_step=state.checkpoint_step,
        standby=launch.standby,
        prepared_for=spec.digest if launch.standby else None,
    )


def start_event(state: RunState, attempt: Attempt, why: str) -> Event:
    """Returns the event that records and announces a new attempt or standby."""
    offer, name = attempt.candidate.offer, "Preparing the next machine" if attempt.standby else _title(attempt)
    price = f", {usd(offer.usd_per_hour)}/h" if offer.capabilities.billed else ""
    text = f"{name}: {offer}{price}" + (f" ({why.rstrip('.')})." if why else ".")
    if not attempt.standby and (
        changes := carry_over.numerics_changes(attempt.candidate, attempt.ranks, state.attempts)
    ):
        text += f" It changes {', '.join(changes)}: same state and batches, but not the same last digits."
    return Event(attempt=attempt, text=text)


def end_event(attempt: Attempt) -> Event:
    """Returns the event that records and announces the end of an attempt or a standby."""
    cause = attempt.message.strip().partition("\n")[0]
    how = _ENDING_PHRASES.get(attempt.ended or "")
    if attempt.standby:
        how = "is given up" if attempt.ended in ("cancelled", "moved") else how or "failed"
        return Event(attempt=attempt, text=f"The next machine {how}. {cause}".strip())
    if not how:
        return Event(attempt=attempt)
    text = f"{_title(attempt)} {how} at step {attempt.step:,}. {cause}".strip()
    kind: NoticeKind = "preemption" if attempt.ended == "preempted" else "info"
    return Event(attempt=attempt, text=text, kind=kind, state=None if attempt.ended == "cancelled" else "recovering")


def spec_for(spec: RunSpec, state: RunState, attempt: Attempt, timeouts: Timeouts) -> AttemptSpec:
    return AttemptSpec(
        id=attempt.id,
        machine=attempt.machine,
        candidate=attempt.candidate,
        ranks=attempt.ranks,
        heartbeat_s=timeouts.heartbeat_s,
        kill_after_steps=carry_over.drill_kills_left(spec, state),
        run_uid=spec.run_uid,
        machine_record=state.machine(attempt.machine),
        standby=attempt.standby,
    )


def control_for(
    spec: RunSpec, machine: Machine, limits: tuple[TimeLimit, ...] = (), save_every_s: float | None = None
) -> WorkerControl:
    """Returns the control record for a machine's worker.

    It carries a requested cut in place of the present allowance.
    """
    return WorkerControl(
        expires_at=machine.cut_to or machine.expires_at,
        cuts=machine.cuts,
        stall_minutes=spec.recipe.limits.stall_minutes,
        save_every_s=save_every_s,
        limits=limits,
        queued_at=machine.queued_at,
    )


def _title(attempt: Attempt) -> str:
    return f"Attempt {attempt_number(attempt.id)}"
