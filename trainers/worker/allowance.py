"""When a machine's money runs out, and how long before that the job must stop to save."""

from dataclasses import dataclass

from orchestrator.runs.records.messages import Heartbeat, WorkerControl
from orchestrator.runs.records.offers import Candidate

_ASSUMED_BYTES_PER_S = 50e6  # Until a save has been timed.
_SAVES_AHEAD = 2.5  # One in flight, the last one, and a margin.
_STEPS_AHEAD = 2  # Ranks agree within two steps.
_REPORT_S = 2.0  # To store the outcome.
_SLACK_S = 3.0


@dataclass(frozen=True)
class Allowance:
    ends_at: float  # The watchdog deletes the machine.
    kill_at: float  # The job is killed, saved or not.
    stop_at: float  # The job is told to save and stop.


def allowance(expires_at: float, candidate: Candidate, heartbeat: Heartbeat, *, saving: bool) -> Allowance:
    """Transfers spend the same money as time does, so each brings the end forward."""

    ends_at = expires_at - candidate.offer.allowance_s_for(heartbeat.transfer_usd(candidate))
    save_bytes = _save_bytes(candidate, heartbeat)
    saves_worth_s = candidate.offer.allowance_s_for(
        candidate.transfer_usd(up_gb=(2 if saving else 1) * save_bytes / 1e9)
    )
    return Allowance(ends_at, ends_at - _REPORT_S, ends_at - _REPORT_S - lead_s(candidate, heartbeat) - saves_worth_s)


def taken(held: WorkerControl, new: WorkerControl, has_time: bool) -> WorkerControl:
    """The new orders, but with the old end if theirs is void, or is a cut that has left no time to save."""
    shrinks = new.cuts > 0 and (new.expires_at or 0.0) < (held.expires_at or 0.0)
    refused = new.cuts < held.cuts or (shrinks and not has_time)
    return new.replace(expires_at=held.expires_at, cuts=held.cuts) if refused else new


def expected_save_s(candidate: Candidate, heartbeat: Heartbeat) -> float:
    return heartbeat.save_s or _save_bytes(candidate, heartbeat) / _ASSUMED_BYTES_PER_S


def lead_s(candidate: Candidate, heartbeat: Heartbeat) -> float:
    """From the order to stop until the last save is surely committed."""
    return _SAVES_AHEAD * expected_save_s(candidate, heartbeat) + _STEPS_AHEAD * (heartbeat.step_s or 0.0) + _SLACK_S


def _save_bytes(candidate: Candidate, heartbeat: Heartbeat) -> float:
    return heartbeat.checkpoint_bytes or candidate.checkpoint_gb * 1e9
