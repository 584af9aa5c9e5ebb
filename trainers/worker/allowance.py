"""When a machine's money runs out, and how long before that the job must stop to save."""

from dataclasses import dataclass

from orchestrator.runs.records.messages import Heartbeat, Orders
from orchestrator.runs.records.offers import Option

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


def allowance(expires_at: float, option: Option, beat: Heartbeat, *, saving: bool) -> Allowance:
    """Transfers spend the same money as time does, so each brings the end forward."""

    ends_at = expires_at - option.offer.allowance_s_for(beat.transfer_usd(option))
    save_bytes = _save_bytes(option, beat)
    saves_worth_s = option.offer.allowance_s_for(option.transfer_usd(up_gb=(2 if saving else 1) * save_bytes / 1e9))
    return Allowance(ends_at, ends_at - _REPORT_S, ends_at - _REPORT_S - lead_s(option, beat) - saves_worth_s)


def taken(held: Orders, new: Orders, has_time: bool) -> Orders:
    """The new orders, but with the old end if theirs is void, or is a cut that has left no time to save."""
    shrinks = new.cuts > 0 and (new.expires_at or 0.0) < (held.expires_at or 0.0)
    refused = new.cuts < held.cuts or (shrinks and not has_time)
    return new.but(expires_at=held.expires_at, cuts=held.cuts) if refused else new


def expected_save_s(option: Option, beat: Heartbeat) -> float:
    return beat.save_s or _save_bytes(option, beat) / _ASSUMED_BYTES_PER_S


def lead_s(option: Option, beat: Heartbeat) -> float:
    """From the order to stop until the last save is surely committed."""
    return _SAVES_AHEAD * expected_save_s(option, beat) + _STEPS_AHEAD * (beat.step_s or 0.0) + _SLACK_S


def _save_bytes(option: Option, beat: Heartbeat) -> float:
    return beat.checkpoint_bytes or option.checkpoint_gb * 1e9
