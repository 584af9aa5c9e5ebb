"""Learns about a market from what runs have recorded: capacity, preemptions, cold starts and refused launches."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from math import inf, log2
from typing import NamedTuple

import numpy as np

from orchestrator.policy.deadline.capacity import Beliefs
from orchestrator.runs.records.offers import Offer
from orchestrator.runs.records.state import Attempt, RunState

_OBSERVATIONS_KEPT = 60
_COLD_STARTS_KEPT = 5
_LOSSES_BEFORE_BACKOFF = 3
_FIRST_BACKOFF_S = 600.0
_HOURS_TO_TRUST = 3.0  # A preemption rate needs this much evidence, in which each preemption counts as one hour.
_REFUSALS_MATTER_S = 7 * 86400.0


class _CapacityObservation(NamedTuple):
    """One observation of whether a zone had spot capacity."""

    at: float
    up: bool
    held_s: float = 0.0  # A machine ran there for this long from `at` on.


def beliefs_about(offers: Sequence[Offer], states: Sequence[RunState], now: float) -> Beliefs:
    """Returns beliefs with one row for each offer. The rows of on-demand offers are never read."""
    observations: defaultdict[str, list[_CapacityObservation]] = defaultdict(list)
    for state in states:
        for refusal in state.refusals:
            if refusal.kind == "capacity" and refusal.offer.spot:
                observations[refusal.offer.key].append(_CapacityObservation(refusal.at, up=False))
        for attempt in (*state.attempts, *state.standbys):
            lost = attempt.ended in ("preempted", "launch_failed")  # A preemption during set-up fails the launch.
            if attempt.candidate.offer.spot and (attempt.heartbeat or lost):
                lifetime_s, of_offer = _lifetime_s(attempt), observations[attempt.candidate.offer.key]
                of_offer.append(_CapacityObservation(attempt.started_at, up=True, held_s=lifetime_s))
                if lost:
                    of_offer.append(_CapacityObservation(attempt.started_at + lifetime_s, up=False))
    return Beliefs(np.vstack([_beliefs_now(observations[offer.key], now).weights for offer in offers]))


def spot_backoff_until(state: RunState) -> float:
    """Returns until when no spot machine should be tried.

    Spot machines that keep being lost before their first save only cost money, so the wait doubles with each.
    """
    lost = [
        attempt
        for attempt in _attempts_since_spot_checkpoint(state)
        if attempt.candidate.offer.spot and attempt.ended in ("preempted", "launch_failed")
    ]
    if len(lost) < _LOSSES_BEFORE_BACKOFF:
        return 0.0
    return (lost[0].ended_at or 0.0) + _FIRST_BACKOFF_S * 2.0 ** min(len(lost) - _LOSSES_BEFORE_BACKOFF, 10)


def earliest_move_at(state: RunState) -> float:
    """Returns the earliest time at which the run may leave its machine by choice.

    The minimum time on a machine grows fourfold with each move that led to no checkpoint on spot.
    """
    active = state.active
    if active is None or (cold_s := active.setup_s) is None:
        return inf
    moves = sum(attempt.ended == "moved" for attempt in _attempts_since_spot_checkpoint(state))
    return active.started_at + cold_s * 2.0 ** min(1 + 2 * moves, 30)


def preemptions_per_hour(history: Sequence[RunState], offer: Offer) -> float | None:
    """Returns the observed preemption rate in the offer's zone, or None if too little is known.

    With too few hours in that zone, it returns the rate for the offer's GPU at its provider.
    """
    alike = [attempt for attempt in _attempts_like(history, offer) if attempt.candidate.offer.spot]
    for attempts in ([attempt for attempt in alike if attempt.candidate.offer.place == offer.place], alike):
        hours = sum(map(_lifetime_s, attempts)) / 3600
        preemptions = sum(attempt.ended == "preempted" for attempt in attempts)
        if offer.spot and hours > 0 and hours + preemptions >= _HOURS_TO_TRUST:
            # The Jeffreys prior adds half a preemption, so that hours without one make the rate small but never zero.
            return (preemptions + 0.5) / hours
    return None


def cold_start_h(states: Sequence[RunState], offer: Offer) -> float | None:
    """Returns the slowest of the latest starts of this GPU at this provider, from the request to the first step."""
    starts = sorted(
        (attempt.started_at, attempt.setup_s)
        for attempt in _attempts_like(states, offer)
        if attempt.setup_s is not None
    )
    return max(seconds for _, seconds in starts[-_COLD_STARTS_KEPT:]) / 3600 if starts else None


def on_demand_refused_share(states: Sequence[RunState], providers: set[str], now: float) -> float:
    """Returns the share of the last week's on-demand launches at these providers that found no capacity."""

    def counts(offer: Offer, at: float) -> bool:
        return not offer.spot and offer.provider in providers and now - at < _REFUSALS_MATTER_S

    refused = sum(
        refusal.kind == "capacity" and counts(refusal.offer, refusal.at)
        for state in states
        for refusal in state.refusals
    )
    launched = sum(
        counts(attempt.candidate.offer, attempt.started_at) for state in states for attempt in state.attempts
    )
    return refused / (refused + launched + 1)


def _attempts_since_spot_checkpoint(state: RunState) -> list[Attempt]:
    """Returns the attempts after the last spot attempt that left a new checkpoint, latest first."""
    saved_step, attempts = state.checkpoint_step, []
    for attempt in reversed(state.attempts):
        if attempt.candidate.offer.spot and attempt.from_step < saved_step:
            break
        attempts.append(attempt)
        saved_step = attempt.from_step
    return attempts


def _attempts_like(states: Sequence[RunState], offer: Offer) -> list[Attempt]:
    return [
        attempt
        for state in states
        for attempt in state.attempts
        if attempt.heartbeat
        and (attempt.candidate.offer.provider, attempt.candidate.offer.gpu) == (offer.provider, offer.gpu)
    ]


def _lifetime_s(attempt: Attempt) -> float:
    """Returns an attempt's lifetime up to its last heartbeat, since a sleeping laptop records its end hours late."""
    return max(0.0, attempt.heartbeat.at - attempt.started_at) if attempt.heartbeat else 0.0


def _beliefs_now(observations: list[_CapacityObservation], now: float) -> Beliefs:
    if not observations:
        return Beliefs.prior(1)
    beliefs, known_at = _beliefs_after(tuple(sorted(observations)[-_OBSERVATIONS_KEPT:]))
    return beliefs.after(_rounded_h(now - known_at))


@lru_cache(maxsize=4096)
def _beliefs_after(observations: tuple[_CapacityObservation, ...]) -> tuple[Beliefs, float]:
    """Returns the beliefs after these observations, and the time that they describe.

    The function is recursive and cached, because from one decision to the next only the last observation is new.
    """
    at, up, held_s = observations[-1]
    beliefs, known_at = _beliefs_after(observations[:-1]) if len(observations) > 1 else (Beliefs.prior(1), at)
    beliefs = beliefs.after(_rounded_h(at - known_at)).observe(0, up=up)
    known_at = max(known_at, at)
    if at + held_s > known_at:
        return beliefs.after(_rounded_h(at + held_s - known_at), held=0), at + held_s
    return beliefs, known_at


def _rounded_h(seconds: float) -> float:
    """Converts to hours rounded to a few per cent, so that the cached transition matrices can usually be reused."""
    return float(2 ** (round(8 * log2(seconds)) / 8)) / 3600 if seconds >= 1 else 0.0
