"""Put a live run to the deadline policy, and turn the answer into one machine to be on."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from orchestrator.messages.units import when
from orchestrator.policy.deadline import history as past
from orchestrator.policy.deadline import safety
from orchestrator.policy.deadline.capacity import Beliefs
from orchestrator.policy.deadline.choose import choose
from orchestrator.policy.deadline.margins import INTERVAL_H, SAVE_EVERY_H, picture, rental
from orchestrator.policy.deadline.standing import Standing
from orchestrator.policy.deadline.value import likely_usd_per_hour
from orchestrator.runs.records.offers import Candidate
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import RunState

_ROUND_S = 300.0  # After this, an offer that was refused has its place in the order again.


@dataclass(frozen=True)
class Advice:
    candidate: Candidate | None
    """The machine to be on: the present one, another, or none."""
    why: str
    slipping: str | None = None
    """Set when no machine can meet the deadline any more."""
    save_every_s: float | None = None
    """Set when the running machine must save more often than its recipe says."""


def advise(
    spec: RunSpec, state: RunState, candidates: Sequence[Candidate], now: float, history: Sequence[RunState] = ()
) -> Advice:
    """`options` are those that can be launched now, and the running one."""
    states = [*history, state]
    resting = past.spot_rests_until(state) > now and not all(candidate.offer.spot for candidate in candidates)
    usable = {candidate.offer.key for candidate in candidates if not (resting and candidate.offer.spot)}
    known = [*candidates, *_refused_spot(spec, state, candidates)]
    seen = picture(spec, states, known, now)
    observation, rented = seen.standing, seen.candidates
    if any(each.spot and safety.is_safe(observation, each) for each in rented):
        decision = choose(observation, past.beliefs_about([candidate.offer for candidate in known], states, now))
    else:  # Waiting makes no spot offer safer.
        pressed = not safety.can_wait(observation) or any(each.spot for each in rented)
        decision = replace(safety.last_resort(observation), forced=pressed)
    staying = rented[observation.running] if observation.running else None
    best = _next_in_turn([rented[each] for each in decision.launches if rented[each].offer.key in usable], state, now)

    hopeful = replace(observation, work_left_h=seen.likely_work_h)
    if min(safety.finish_h(hopeful, each) for each in observation.rentals) > observation.time_left_h:
        # A dearer machine would no longer buy the deadline.
        slipping = (
            f"The deadline of {when(now + observation.time_left_h * 3600)} will be missed: no machine can finish "
            f"by then. The run goes on; `orch status {spec.name}` shows when it will end."
        )
        return Advice(staying or best, "Too late for the deadline.", slipping, seen.save_every_s)
    if best and (decision.forced or not staying or now >= past.settled_at(state)):
        return Advice(best, _why(best, staying, forced=decision.forced), save_every_s=seen.save_every_s)
    if staying:  # Prices move too slowly for giving it up, only to wait, to pay.
        return Advice(staying, "", save_every_s=seen.save_every_s)
    return Advice(None, "Waiting for cheaper spot capacity: the deadline leaves time for that.")


def likely_saving_usd(candidates: Sequence[Candidate], times: float) -> float | None:
    """What a deadline of so many `times` the cheapest on-demand option's hours would probably save on it."""
    on_demand = [candidate for candidate in candidates if not candidate.offer.spot and candidate.work_hours]
    if not on_demand:
        return None
    reference = min(on_demand, key=Candidate.total_usd)
    spot = [candidate for candidate in candidates if candidate.offer.spot and candidate.work_hours]
    rentals = [rental(zone, o, reference, o.setup_hours, restores=True) for zone, o in enumerate([reference, *spot])]
    work_h, time_h = reference.work_hours, reference.hours() * times
    observation = Standing(work_h, time_h, INTERVAL_H, tuple(rentals), rework_h=min(SAVE_EVERY_H, work_h))
    usd_per_hour = likely_usd_per_hour(observation, Beliefs.prior(len(rentals)).outlooks(work_h, INTERVAL_H))
    saving_usd = (rentals[0].usd_per_hour - usd_per_hour) * work_h
    return saving_usd if saving_usd >= 0.01 else None


def _next_in_turn(launches: Sequence[Candidate], state: RunState, now: float) -> Candidate | None:
    """A refusal takes time, so the first few are not tried over and over while the others wait."""
    round_began = now - _ROUND_S
    refused_at = {refusal.offer.key: refusal.at for refusal in state.refusals if refusal.at > round_began}
    return min(launches, key=lambda candidate: refused_at.get(candidate.offer.key, round_began), default=None)


def _refused_spot(spec: RunSpec, state: RunState, candidates: Sequence[Candidate]) -> list[Candidate]:
    """Spot offers that cannot be tried just now. The policy may prefer to wait for them."""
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


def _why(candidate: Candidate, leaving: Candidate | None, *, forced: bool) -> str:
    if candidate.offer.spot:
        return f"Moving to {candidate.offer}, which repays the move." if leaving else "spot, while the deadline allows"
    if leaving:
        return f"Moving to {candidate.offer}, " + ("to meet the deadline." if forced else "which is cheaper.")
    return "on-demand, to meet the deadline" if forced else "on-demand, since no spot offer is worth waiting for"
