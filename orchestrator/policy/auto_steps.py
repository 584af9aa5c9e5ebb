"""The policy for `train.steps: auto`: how much a machine could train within the limits, and when its job must end.

A share is a part of the work that a candidate's hours are for, which is the most that the run may train.
"""

import math
from dataclasses import dataclass
from typing import Literal

from orchestrator.policy import budget
from orchestrator.policy.observation import Observation
from orchestrator.runs.records.cooldown import TimeLimit
from orchestrator.runs.records.offers import Candidate
from orchestrator.runs.records.state import Attempt

# A cooldown leaves time for this many further starts, and is shortened when only one fewer would be left.
_SPOT_RESTARTS, _OTHER_RESTARTS = 2, 1
_MAX_MARGIN_SHARE = 1 / 6  # The trainer holds the margin to the cooldown's length, which is about this share.
_RESTART_OVER_SETUP = 1.5  # A restart also takes refused launches, a few steps and the export.
# A limit that rests on the supervisor is valid for this share of the allowance, or this many heartbeats if that is
# longer. The rest of the allowance is left for a cooldown, in case the supervisor has gone.
_VALID_SHARE, _VALID_HEARTBEATS = 1 / 4, 6
# A worker stops about this many saves before its allowance ends, and hears of an extension within this many heartbeats.
_SAVES_TO_STOP, _HEARTBEATS_TO_STOP = 3, 4
_RESEND_SHARE = 0.01  # Limits are sent again once they have moved by this share of the time left.
# Under `steps: auto`, a machine that would train less than this share of what the best would is rented only after a
# wait, since the money that it takes buys no better one later.
_GOOD_ENOUGH_SHARE = 0.8
# That wait is the first share of `limits.capacity_wait_hours`, and at most the second of the time left.
_PATIENT_SHARE, _PATIENT_DEADLINE_SHARE = 1 / 6, 0.05


@dataclass(frozen=True)
class LimitsLeft:
    """What is left of a run's budget and of the time to its deadline. Either is infinite if there is no such limit."""

    usd: float
    seconds: float
    budget_usd: float

    @classmethod
    def of(cls, observation: Observation) -> "LimitsLeft":
        spec = observation.spec
        seconds = math.inf if spec.deadline_at is None else spec.deadline_at - observation.now
        return cls(budget.unspent_usd(observation), seconds, spec.budget_usd or math.inf)

    def share_on(self, candidate: Candidate) -> float:
        """Returns the share that a new machine could train within both limits. It is negative if it could not start."""
        return min(self._shares(candidate).values())

    def nearer_limit(self, candidate: Candidate) -> Literal["budget", "deadline"]:
        shares = self._shares(candidate)
        return min(shares, key=shares.__getitem__)

    def _shares(self, candidate: Candidate) -> dict[Literal["budget", "deadline"], float]:
        margin_hours, rate = (
            _restarts(candidate) * _RESTART_OVER_SETUP * candidate.setup_hours,
            candidate.offer.total_usd_per_hour,
        )
        hours = _less_margin(self.seconds / 3600 - candidate.hours(0), margin_hours)
        by_deadline = hours / ((candidate.hours() - candidate.hours(0)) or math.ulp(1))
        if not candidate.offer.capabilities.billed:
            return {"deadline": by_deadline}
        usd = self.usd - candidate.total_usd(0) - budget.ending_usd(candidate, None, self.budget_usd)
        by_budget = _less_margin(usd, margin_hours * rate) / (candidate.total_usd() - candidate.total_usd(0))
        return {"budget": by_budget, "deadline": by_deadline}


def _less_margin(amount: float, margin: float) -> float:
    return amount - min(margin, _MAX_MARGIN_SHARE * max(0.0, amount))


def _restarts(candidate: Candidate) -> int:
    return _SPOT_RESTARTS if candidate.offer.spot else _OTHER_RESTARTS


def share_on(observation: Observation, candidate: Candidate, remaining: float) -> float:
    """Returns the share of the job that a new machine would train. Under `steps: auto`, the limits may hold it back."""
    is_limited = observation.spec.recipe.train.has_auto_steps
    return min(remaining, LimitsLeft.of(observation).share_on(candidate)) if is_limited else remaining


def productive(
    observation: Observation, candidates: list[Candidate], remaining: float, waited_s: float
) -> list[Candidate]:
    """Returns the candidates that would train nearly as much as the best, or all of them after a long wait."""
    patience_s = min(
        _PATIENT_SHARE * observation.spec.recipe.limits.capacity_wait_hours * 3600,
        _PATIENT_DEADLINE_SHARE * LimitsLeft.of(observation).seconds,
    )
    shares = [share_on(observation, candidate, remaining) for candidate in candidates]
    if waited_s >= patience_s or max(shares, default=0) <= 0:
        return candidates
    least_share = _GOOD_ENOUGH_SHARE * max(shares)
    return [candidate for candidate, share in zip(candidates, shares, strict=True) if share >= least_share]


def time_limits(observation: Observation, attempt: Attempt) -> tuple[TimeLimit, ...]:
    """Returns the limits that an attempt's job must keep to. Only a job that chooses its own length has any."""
    spec, state, now, candidate = observation.spec, observation.state, observation.now, attempt.candidate
    if not spec.recipe.train.has_auto_steps:
        return ()
    setups_s = [setup_s for earlier in state.attempts[-3:] if (setup_s := earlier.setup_s) is not None]
    restart_s = _RESTART_OVER_SETUP * max(setups_s, default=candidate.setup_hours * 3600)

    def limit(cause: Literal["budget", "deadline"], ends_at: float, restart_s: float) -> TimeLimit:
        restarts = _restarts(candidate)
        return TimeLimit(
            cause=cause, ends_at=ends_at, margin_s=restarts * restart_s, reserve_s=(restarts - 1) * restart_s
        )

    limits, machine = [], state.machine(attempt.machine)
    if spec.deadline_at is not None:
        unnoticed_s = observation.timeouts.lost_after_s if candidate.offer.capabilities.remote else 0.0
        limits.append(limit("deadline", spec.deadline_at, restart_s + unnoticed_s))
    if spec.budget_usd is not None and machine.expires_at is not None:
        # An allowance counts on the highest price that a machine can reach, both for a start and for the last save.
        price_ratio = max(1.0, budget.max_usd_per_hour(candidate.offer, None) / machine.offer.total_usd_per_hour)
        save_s = (attempt.heartbeat and attempt.heartbeat.save_s) or 0.0
        stop_s = _SAVES_TO_STOP * save_s + _HEARTBEATS_TO_STOP * observation.timeouts.heartbeat_s
        funded_s = budget.funded_s(observation, attempt) - (price_ratio - 1) * stop_s
        funded = limit("budget", now + funded_s, restart_s * price_ratio)
        left_s = budget.allowance_left_s(observation, machine)
        valid_s = max(_VALID_SHARE * left_s, _VALID_HEARTBEATS * observation.timeouts.heartbeat_s)
        limits.append(funded.replace(valid_until=now + valid_s))
    return tuple(limits)


def worth_sending(sent: tuple[TimeLimit, ...], current: tuple[TimeLimit, ...], now: float) -> tuple[TimeLimit, ...]:
    """Returns the limits to put in the control record. They move a little all the time, and each write is paid for."""

    def is_still_good(old: TimeLimit, new: TimeLimit) -> bool:
        is_fresh = (old.valid_until or math.inf) - now >= ((new.valid_until or math.inf) - now) * 2 / 3
        moved_s = abs(new.ends_at - old.ends_at) + abs(new.margin_s - old.margin_s)
        return old.cause == new.cause and is_fresh and moved_s <= _RESEND_SHARE * (new.ends_at - now) + 1

    return sent if len(sent) == len(current) and all(map(is_still_good, sent, current)) else current
