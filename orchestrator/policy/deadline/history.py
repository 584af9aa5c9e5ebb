"""What runs have seen of a market: capacity, preemptions, cold starts and refused launches."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from math import inf, log2
from typing import NamedTuple

import numpy as np

from orchestrator.policy.deadline.capacity import Beliefs
from orchestrator.runs.records.offers import Offer
from orchestrator.runs.records.state import Attempt, RunState

_SIGHTINGS_KEPT = 60
_COLD_STARTS_KEPT = 5
_LOSSES_BEFORE_A_REST = 3
_FIRST_REST_S = 600.0
_HOURS_TO_TRUST = 3.0
_REFUSALS_MATTER_S = 7 * 86400.0


class _Sighting(NamedTuple):
    at: float
    up: bool
    held_s: float = 0.0


def beliefs_about(offers: Sequence[Offer], states: Sequence[RunState], now: float) -> Beliefs:
    """One row for each offer. Those of on-demand offers are never read."""
    sightings: defaultdict[str, list[_Sighting]] = defaultdict(list)
    for state in states:
        for refusal in state.refusals:
            if refusal.kind == "capacity" and refusal.offer.spot:
                sightings[refusal.offer.key].append(_Sighting(refusal.at, up=False))
        for attempt in (*state.attempts, *state.standbys):
            lost = attempt.ended in ("preempted", "launch_failed")  # The latter is a preemption during set-up.
            if attempt.candidate.offer.spot and (attempt.heartbeat or lost):
                life_s, seen = _life_s(attempt), sightings[attempt.candidate.offer.key]
                seen.append(_Sighting(attempt.started_at, up=True, held_s=life_s))
                if lost:
                    seen.append(_Sighting(attempt.started_at + life_s, up=False))
    return Beliefs(np.vstack([_filtered(sightings[offer.key], now).weights for offer in offers]))


def spot_rests_until(state: RunState) -> float:
    """Spot machines that keep dying before their first save only cost money, so each further one waits longer."""
    lost = [a for a in _since_spot_saved(state) if a.candidate.offer.spot and a.ended in ("preempted", "launch_failed")]
    if len(lost) < _LOSSES_BEFORE_A_REST:
        return 0.0
    return (lost[0].ended_at or 0.0) + _FIRST_REST_S * 2.0 ** min(len(lost) - _LOSSES_BEFORE_A_REST, 10)


def settled_at(state: RunState) -> float:
    """When the running machine may be left by choice: four times as late after each move that gained nothing."""
    active = state.active
    if active is None or (cold_s := active.setup_s) is None:
        return inf
    moves = sum(attempt.ended == "moved" for attempt in _since_spot_saved(state))
    return active.started_at + cold_s * 2.0 ** min(1 + 2 * moves, 30)


def preemptions_per_hour(history: Sequence[RunState], offer: Offer) -> float | None:
    """In the offer's zone or, with too few hours there, for its GPU at its provider. None if unknown."""
    alike = [attempt for attempt in _attempts_like(history, offer) if attempt.candidate.offer.spot]
    for attempts in ([attempt for attempt in alike if attempt.candidate.offer.place == offer.place], alike):
        hours = sum(map(_life_s, attempts)) / 3600
        preemptions = sum(attempt.ended == "preempted" for attempt in attempts)
        if offer.spot and hours > 0 and hours + preemptions >= _HOURS_TO_TRUST:
            # Jeffreys' half: hours without a preemption make the rate small, never zero.
            return (preemptions + 0.5) / hours
    return None


def cold_start_h(states: Sequence[RunState], offer: Offer) -> float | None:
    """The slowest of the latest starts of this GPU at this provider, from request to first step."""
    starts = sorted((a.started_at, a.setup_s) for a in _attempts_like(states, offer) if a.setup_s is not None)
    return max(seconds for _, seconds in starts[-_COLD_STARTS_KEPT:]) / 3600 if starts else None


def on_demand_refused_share(states: Sequence[RunState], providers: set[str], now: float) -> float:
    """The share of the last week's on-demand launches at these providers that found no capacity."""

    def counts(offer: Offer, at: float) -> bool:
        return not offer.spot and offer.provider in providers and now - at < _REFUSALS_MATTER_S

    refused = sum(r.kind == "capacity" and counts(r.offer, r.at) for state in states for r in state.refusals)
    launched = sum(counts(a.candidate.offer, a.started_at) for state in states for a in state.attempts)
    return refused / (refused + launched + 1)


def _since_spot_saved(state: RunState) -> list[Attempt]:
    """The attempts after the last one on spot that left a new checkpoint, latest first."""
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


def _life_s(attempt: Attempt) -> float:
    """Up to its last heartbeat: a sleeping laptop records an ending hours late."""
    return max(0.0, attempt.heartbeat.at - attempt.started_at) if attempt.heartbeat else 0.0


def _filtered(sightings: list[_Sighting], now: float) -> Beliefs:
    if not sightings:
        return Beliefs.prior(1)
    beliefs, known_at = _after(tuple(sorted(sightings)[-_SIGHTINGS_KEPT:]))
    return beliefs.after(_rough_h(now - known_at))


@lru_cache(maxsize=4096)
def _after(sightings: tuple[_Sighting, ...]) -> tuple[Beliefs, float]:
    """And the moment that they describe. From one decision to the next, only the last sighting is new."""
    at, up, held_s = sightings[-1]
    beliefs, known_at = _after(sightings[:-1]) if len(sightings) > 1 else (Beliefs.prior(1), at)
    beliefs = beliefs.after(_rough_h(at - known_at)).seeing(0, up=up)
    known_at = max(known_at, at)
    if at + held_s > known_at:
        return beliefs.after(_rough_h(at + held_s - known_at), held=0), at + held_s
    return beliefs, known_at


def _rough_h(seconds: float) -> float:
    """Rounded to a few per cent, so that the matrices for it are seldom computed."""
    return float(2 ** (round(8 * log2(seconds)) / 8)) / 3600 if seconds >= 1 else 0.0
