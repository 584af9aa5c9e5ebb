"""Works out when a machine's allowance ends, and by when its job must have stopped or finished."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.runs.records.cooldown import TimeLimit
from orchestrator.runs.records.messages import Heartbeat, WorkerControl
from orchestrator.runs.records.offers import Candidate

_ASSUMED_BYTES_PER_S = 50e6  # This upload speed is assumed until a save has been timed.
_SAVES_BEFORE_END = 2.5  # Time is reserved for a save in flight, for the final save, and for a margin.
_STEPS_BEFORE_END = 2  # The ranks agree to stop within two steps.
_STORE_OUTCOME_S = 2.0
_SLACK_S = 3.0


@dataclass(frozen=True)
class Allowance:
    ends_at: float  # The watchdog deletes the machine at this time.
    kill_at: float  # The job is killed at this time, whether or not it has saved.
    stop_at: float  # The job is told to save and stop at this time.


def compute_allowance(expires_at: float, candidate: Candidate, heartbeat: Heartbeat, *, saving: bool) -> Allowance:
    """Returns the allowance's deadlines. Transfers are paid from the same budget, so they bring the end forward."""

    ends_at = expires_at - candidate.offer.allowance_s_for(heartbeat.transfer_usd(candidate))
    save_bytes = _save_bytes(candidate, heartbeat)
    saves_cost_s = candidate.offer.allowance_s_for(
        candidate.transfer_usd(up_gb=(2 if saving else 1) * save_bytes / 1e9)
    )
    return Allowance(
        ends_at,
        ends_at - _STORE_OUTCOME_S,
        ends_at - _STORE_OUTCOME_S - stop_lead_s(candidate, heartbeat) - saves_cost_s,
    )


def limits_for_job(limits: Sequence[TimeLimit], stop_at: float, lead_s: float, now: float) -> tuple[TimeLimit, ...]:
    """Returns the supervisor's limits as the job must keep them, which is `lead_s` sooner.

    Once the supervisor has fallen silent, nobody extends the allowance or replaces the machine. The job must then end
    by `stop_at`, when its allowance would stop it.
    """
    return tuple(
        limit.replace(ends_at=limit.ends_at - lead_s)
        if limit.valid_until is None or now < limit.valid_until
        else TimeLimit(cause=limit.cause, ends_at=stop_at, margin_s=lead_s)
        for limit in limits
    )


def accept_control(current: WorkerControl, new: WorkerControl, has_time_to_save: bool) -> WorkerControl:
    """Returns the new control record, but with the current expiry time if the new one must be refused.

    An expiry is refused if it comes with fewer allowance cuts, since a replaced supervisor then wrote it, or if it is a
    cut that leaves no time to save.
    """
    shrinks = new.cuts > 0 and (new.expires_at or 0.0) < (current.expires_at or 0.0)
    refused = new.cuts < current.cuts or (shrinks and not has_time_to_save)
    return new.replace(expires_at=current.expires_at, cuts=current.cuts) if refused else new


def expected_save_s(candidate: Candidate, heartbeat: Heartbeat) -> float:
    return heartbeat.save_s or _save_bytes(candidate, heartbeat) / _ASSUMED_BYTES_PER_S


def stop_lead_s(candidate: Candidate, heartbeat: Heartbeat) -> float:
    """Returns the time from telling the job to stop until its final save is surely committed."""
    return (
        _SAVES_BEFORE_END * expected_save_s(candidate, heartbeat)
        + _STEPS_BEFORE_END * (heartbeat.step_s or 0.0)
        + _SLACK_S
    )


def _save_bytes(candidate: Candidate, heartbeat: Heartbeat) -> float:
    return heartbeat.checkpoint_bytes or candidate.checkpoint_gb * 1e9
