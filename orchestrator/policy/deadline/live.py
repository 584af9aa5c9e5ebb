"""Applies the deadline policy to a live run, and turns its decision into the one machine that the run should be on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from orchestrator.messages.units import utc_time
from orchestrator.policy.deadline import history as market_history
from orchestrator.policy.deadline import safety
from orchestrator.policy.deadline.capacity import Beliefs
from orchestrator.policy.deadline.choose import choose
from orchestrator.policy.deadline.job_state import JobState
from orchestrator.policy.deadline.margins import INTERVAL_H, SAVE_EVERY_H, policy_input, rental_for
from orchestrator.policy.deadline.value import likely_usd_per_hour
from orchestrator.runs.records.offers import Candidate
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import RunState

_ROUND_S = 300.0  # This long after a refusal, an offer gets its usual place in the order of launches back.


@dataclass(frozen=True)
class Advice:
    """What the deadline policy recommends for a live run, and why."""

    candidate: Candidate | None
    """The machine that the run should be on, which may be the present one. None means that it should wait."""
    why: str
    miss_warning: str | None = None
    """A warning for the user, which is set when no machine can meet the deadline any more."""
    save_every_s: float | None = None
    """The interval between saves, which is set when the machine must save more often than its recipe says."""


def advise(
    spec: RunSpec, state: RunState, candidates: Sequence[Candidate], now: float, history: Sequence[RunState] = ()
) -> Advice:
    """Recommends a machine. `candidates` must be those that can be launched now, and the running one."""
    states = [*history, state]
    is_backing_off = market_history.spot_backoff_until(state) > now and not all(
        candidate.offer.spot for candidate in candidates
    )
    usable = {candidate.offer.key for candidate in candidates if not (is_backing_off and candidate.offer.spot)}
    known = [*candidates, *_refused_spot_candidates(spec, state, candidates)]
    inputs = policy_input(spec, states, known, now)
    job, candidate_of = inputs.job, inputs.candidates
    if any(rental.spot and safety.is_safe(job, rental) for rental in candidate_of):
        decision = choose(job, market_history.beliefs_about([candidate.offer for candidate in known], states, now))
    else:  # No spot offer is safe, and waiting would not make one safer.
        forced = not safety.can_wait(job) or any(rental.spot for rental in candidate_of)
        decision = replace(safety.last_resort(job), forced=forced)
    current = candidate_of[job.running] if job.running else None
    best = _next_to_try(
        [candidate_of[rental] for rental in decision.launches if candidate_of[rental].offer.key in usable], state, now
    )

    without_margin = replace(job, work_left_h=inputs.likely_work_h)
    if min(safety.finish_h(without_margin, rental) for rental in job.rentals) > job.time_left_h:
        # A more expensive machine would not meet the deadline either.
        miss_warning = (
            f"The deadline of {utc_time(now + job.time_left_h * 3600)} will be missed: no machine can finish "
            f"by then. The run goes on; `orch status {spec.name}` shows when it will end."
        )
        return Advice(current or best, "Too late for the deadline.", miss_warning, inputs.save_every_s)
    if best and (decision.forced or not current or now >= market_history.earliest_move_at(state)):
        return Advice(best, _explain_choice(best, current, forced=decision.forced), save_every_s=inputs.save_every_s)
    if current:  # Prices move too slowly for it to pay to release a machine just to wait.
        return Advice(current, "", save_every_s=inputs.save_every_s)
    return Advice(None, "Waiting for cheaper spot capacity: the deadline leaves time for that.")


def likely_saving_usd(candidates: Sequence[Candidate], times: float) -> float | None:
    """Returns what a deadline would probably save against the cheapest on-demand candidate, or None if nothing.

    The deadline is taken to be `times` that candidate's duration.
    """
    on_demand = [candidate for candidate in candidates if not candidate.offer.spot and candidate.work_hours]
    if not on_demand:
        return None
    reference = min(on_demand, key=Candidate.total_usd)
    spot = [candidate for candidate in candidates if candidate.offer.spot and candidate.work_hours]
    rentals = [
        rental_for(zone, candidate, reference, candidate.setup_hours, restores=True)
        for zone, candidate in enumerate([reference, *spot])
    ]
    work_h, time_h = reference.work_hours, reference.hours() * times
    job = JobState(work_h, time_h, INTERVAL_H, tuple(rentals), rework_h=min(SAVE_EVERY_H, work_h))
    usd_per_hour = likely_usd_per_hour(job, Beliefs.prior(len(rentals)).outlooks(work_h, INTERVAL_H))
    saving_usd = (rentals[0].usd_per_hour - usd_per_hour) * work_h
    return saving_usd if saving_usd >= 0.01 else None


def _next_to_try(launches: Sequence[Candidate], state: RunState, now: float) -> Candidate | None:
    """Returns the first launch that was not refused lately, or else the one that was refused longest ago.

    A refusal takes time, so the first few offers must not be tried over and over while the others wait.
    """
    round_began = now - _ROUND_S
    refused_at = {refusal.offer.key: refusal.at for refusal in state.refusals if refusal.at > round_began}
    return min(launches, key=lambda candidate: refused_at.get(candidate.offer.key, round_began), default=None)


def _refused_spot_candidates(spec: RunSpec, state: RunState, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Returns the spot candidates that lacked capacity and cannot be tried now. The policy may wait for them."""
    planned = {candidate.offer.key: candidate for candidate in spec.candidates}
    refused = {refusal.offer.key for refusal in state.refusals if refusal.kind == "capacity" and refusal.offer.spot}
    refused -= {candidate.offer.key for candidate in candidates}
    planned_h = planned.get(candidates[0].offer.key, candidates[0]).work_hours
    correction = candidates[0].work_hours / planned_h if planned_h else 1.0
    return [
        candidate.replace(work_hours=candidate.work_hours * correction)
        for key, candidate in planned.items()
        if key in refused
    ]


def _explain_choice(candidate: Candidate, leaving: Candidate | None, *, forced: bool) -> str:
    if candidate.offer.spot:
        return f"Moving to {candidate.offer}, which repays the move." if leaving else "spot, while the deadline allows"
    if leaving:
        return f"Moving to {candidate.offer}, " + ("to meet the deadline." if forced else "which is cheaper.")
    return "on-demand, to meet the deadline" if forced else "on-demand, since no spot offer is worth waiting for"
