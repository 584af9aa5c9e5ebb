"""Choose the next machine, or decide that there is none to be had."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from orchestrator.messages.units import duration, usd
from orchestrator.policy import budget, carry_over, market, own_hosts, refusals, shortages
from orchestrator.policy.actions import Conclude, Launch, Stop, Wait
from orchestrator.policy.deadline.live import advise
from orchestrator.policy.observation import Observation
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.offers import Candidate
from orchestrator.runs.records.state import REFUSALS_KEPT, Attempt

# In a row, with no new checkpoint. The deadline policy weighs kills itself, so for it this is a last resort.
_KILLS_BEFORE_ON_DEMAND = {"auto": 3, "deadline": 10}
_BURST_S = 1800.0  # Preemptions come in bursts: for this long, a zone that had one counts as dearer.
_BURST_PENALTY = 1.3
_BACKOFF_S = (30.0, 600.0)
_ASLEEP_S = 3600.0  # With no try for this long, nobody was waiting: the supervisor was asleep or dead.
_FAR_OFF = 1.3  # The measured time over the estimate, or the reverse.
_MIN_ALLOWANCE_S = 60.0
_REASONS_SHOWN = 8
_WORTHWHILE_S = 300.0  # Of training, for a relaunch to repay its set-up.


def fruitless(observation: Observation) -> list[Attempt]:
    """The latest attempts in a row that left no new checkpoint."""
    step, wasted = observation.state.checkpoint_step, []
    for attempt in reversed(observation.recent_attempts):
        if may_have_rewritten(attempt):
            step = min(step, attempt.from_step)
        if attempt.from_step < step:
            break
        wasted.append(attempt)
    return wasted


def may_have_rewritten(attempt: Attempt) -> bool:
    """Its job died on a machine that lived on, and nothing shows that its saves were further on than the last."""
    heartbeat = attempt.heartbeat
    return bool(
        heartbeat and heartbeat.counts_saves and heartbeat.outcome and heartbeat.outcome.kind in ("crashed", "killed")
    )


def lost_spot(attempt: Attempt) -> bool:
    """A preemption during set-up shows as a failed launch."""
    return attempt.candidate.offer.spot and attempt.ended in ("preempted", "launch_failed")


def next_launch(observation: Observation, idle: Machine | None) -> Launch | Wait | Conclude:
    state = observation.state
    candidates = _possible(observation)
    if not candidates:
        return Conclude("failed", _why_impossible(observation))
    remaining = observation.remaining(state.checkpoint_step)
    candidates = _affordable(observation, candidates, remaining)
    if any(map(own_hosts.is_free, candidates)):
        candidates = [
            each for each in candidates if not isinstance(_within_budget(observation, each, "", None), Conclude)
        ]
    if idle and (same := next((candidate for candidate in candidates if candidate.offer.key == idle.offer.key), None)):
        same = (
            same if idle.offer.capabilities.owned else same.replace(offer=idle.offer)
        )  # It keeps its disk and its ceiling.
        return _within_budget(observation, same, "the machine is already set up", idle)
    action = _best_of(observation, candidates, remaining)
    if isinstance(action, Conclude) and action.verdict == "over_budget":
        others = [candidate for candidate in candidates if not _has_too_high_a_ceiling(observation, candidate)]
        return _best_of(observation, others, remaining) if others else action
    return action


def _best_of(observation: Observation, candidates: list[Candidate], remaining: float) -> Launch | Wait | Conclude:
    spec, since = observation.spec, _searching_since(observation)
    refused_at = _refused_at(observation, since)
    wait_s = spec.recipe.limits.capacity_wait_hours * 3600
    give_up_at = max(since + wait_s, spec.deadline_at or 0)
    if all(refused_at.get(candidate.offer.key, 0) > give_up_at for candidate in candidates):
        waited = f"Nothing could be launched for {duration(wait_s)} (limits.capacity_wait_hours)."
        return Conclude("failed", "\n".join([waited, *_refusal_reasons(observation)]))
    backoff_s = min(max(_BACKOFF_S[0], (observation.now - since) / 4), _BACKOFF_S[1])
    ready = [
        candidate
        for candidate in candidates
        if refused_at.get(candidate.offer.key, -backoff_s) + backoff_s <= observation.now
    ]
    if not ready:
        return Wait(f"No offer within the budget can be launched now. Trying again for up to {duration(wait_s)}.")
    # Every offer is tried once before any is tried again.
    best = min(_preferred(observation, ready, remaining), key=lambda candidate: refused_at.get(candidate.offer.key, 0))
    if own_hosts.is_being_cleared(observation, best):
        return Wait()
    if spec.recipe.compute.market == "deadline" and not own_hosts.will_do(observation, best, ready, remaining):
        return _launch_for_the_deadline(observation, own_hosts.elsewhere(ready))
    return _within_budget(observation, best, _why(observation, best, candidates, remaining), None)


def _has_too_high_a_ceiling(observation: Observation, candidate: Candidate) -> bool:
    """A cheap spot machine whose price could rise far may not fit a budget that a dearer, fixed one does."""
    return bool(candidate.offer.max_usd_per_hour) and isinstance(
        _within_budget(observation, candidate, "", None), Conclude
    )


def _launch_for_the_deadline(observation: Observation, ready: list[Candidate]) -> Launch | Wait | Conclude:
    # Count on the same on-demand offers as `reconsider` will, or it would undo this choice at once.
    doubtful = _lately_refused(observation)
    trusted = [candidate for candidate in ready if candidate.offer.spot or candidate.offer.key not in doubtful]
    ready = ready if all(candidate.offer.spot for candidate in trusted) else trusted
    advice = advise(observation.spec, observation.state, ready, observation.now, observation.history)
    if advice.candidate is None:
        return Wait(advice.slipping or advice.why)
    if advice.candidate.offer.spot and _would_leave_at_once(observation, advice.candidate):
        others = [candidate for candidate in ready if candidate.offer.key != advice.candidate.offer.key]
        return _launch_for_the_deadline(observation, others) if others else Wait()
    return _within_budget(observation, advice.candidate, advice.why, None)


def _would_leave_at_once(observation: Observation, candidate: Candidate) -> bool:
    """A running machine is judged by its own saves, which the price of egress may make too rare to be safe."""
    state, step = observation.state, observation.state.checkpoint_step
    attempt = Attempt(id="", machine="", candidate=candidate, started_at=observation.now, from_step=step)
    launched = replace(observation, state=state.replace(attempts=(*state.attempts, attempt)))
    return isinstance(_for_the_deadline(launched, attempt), Stop)


def reconsider(observation: Observation, attempt: Attempt) -> Stop | Wait:
    """Whether a healthy attempt should save and move."""
    if attempt.candidate.offer.capabilities.shared:
        return _on_own_host(observation, attempt)
    if observation.spec.recipe.compute.market == "deadline":
        return _for_the_deadline(observation, attempt)
    return _by_the_rule_again(observation, attempt) or Wait()


def _on_own_host(observation: Observation, attempt: Attempt) -> Stop | Wait:
    if observation.spec.deadline_at is None:
        return Wait()
    remaining, doubtful = observation.remaining(attempt.step), _lately_refused(observation)
    here = attempt.candidate.replace(
        work_hours=carry_over.measured_hours(observation.spec, attempt) or attempt.candidate.work_hours
    )
    unspent_usd = budget.unspent_usd(observation)
    others = [
        o for o in _possible(observation) if o.offer.key not in doubtful and o.total_usd(remaining) <= unspent_usd
    ]
    return own_hosts.stay_or_leave(observation, attempt, here, _preferred(observation, others, remaining))


def _for_the_deadline(observation: Observation, attempt: Attempt) -> Stop | Wait:
    offer, possible = attempt.candidate.offer, own_hosts.elsewhere(_possible(observation))
    doubtful = _lately_refused(observation)
    affordable = _affordable(observation, possible, observation.remaining(attempt.step))
    usable = [candidate for candidate in possible if candidate.offer.key == offer.key] or [attempt.candidate]
    usable += [candidate for candidate in affordable if candidate.offer.key not in (offer.key, *doubtful)]
    advice = advise(observation.spec, observation.state, usable, observation.now, observation.history)
    if advice.candidate is None or advice.candidate.offer.key != offer.key:
        return Stop("move", advice.why, advice.candidate, advice.save_every_s)
    if all(candidate.offer.spot for candidate in (attempt.candidate, *affordable)) and not advice.slipping:
        return Wait(
            "no on-demand machine is within the budget, so the deadline rests on spot capacity.", kind="warning"
        )
    return Wait(advice.slipping or "", advice.save_every_s)


def _by_the_rule_again(observation: Observation, attempt: Attempt) -> Stop | None:
    """Move if the measured speed puts the job on the other side of the 12-hour line."""
    compute, planned = observation.spec.recipe.compute, observation.priced(attempt.candidate)
    hours = carry_over.measured_hours(observation.spec, attempt)
    if compute.market != "auto" or not hours or not planned.work_hours:
        return None
    actual, remaining = planned.replace(work_hours=hours), observation.remaining(attempt.step)
    was_short = planned.hours(observation.remaining(attempt.from_step)) <= compute.spot_max_hours
    is_short = actual.hours(remaining) <= compute.spot_max_hours
    if 1 / _FAR_OFF < hours / planned.work_hours < _FAR_OFF or not planned.offer.spot == was_short != is_short:
        return None
    doubtful = _lately_refused(observation)
    candidates = _preferred(observation, _affordable(observation, _possible(observation), remaining), remaining)
    candidates = [candidate for candidate in own_hosts.elsewhere(candidates) if candidate.offer.key not in doubtful]
    stay_usd = actual.replace(setup_hours=0, fixed_usd=0).total_usd(remaining)
    limit_usd = 0.9 * stay_usd if is_short else budget.unspent_usd(observation)
    if not candidates or candidates[0].offer.spot != is_short or candidates[0].total_usd(remaining) > limit_usd:
        return None
    left, rule = duration(hours * remaining * 3600), f"{compute.spot_max_hours:g}-hour rule"
    why = f"The estimate was off: {left} remain, which the {rule} puts on {candidates[0].offer.market}."
    return Stop("move", why, candidates[0])


def _possible(observation: Observation) -> list[Candidate]:
    """Options that the market setting allows and that no failure has ruled out, in the shape to use."""
    spec, state, recent = observation.spec, observation.state, observation.recent_attempts
    in_force = refusals.in_force(state, observation.history)
    shaped = (
        shortages.remedied(carry_over.like_before(candidate, spec, state.attempts), spec.recipe, recent)
        for candidate in carry_over.corrected(spec, state.attempts)
        if not any(refusal.rules_out(candidate.offer) for refusal in in_force)
    )
    candidates = [
        observation.priced(each) for each in shaped if each and not carry_over.is_narrower(each, spec, state.attempts)
    ]
    if _shuns_spot(observation) and any(candidate.offer.is_on_demand for candidate in candidates):
        candidates = [candidate for candidate in candidates if not candidate.offer.spot]
    if spec.recipe.compute.market == "deadline" or len(spec.candidates) == 1:
        return candidates
    remaining = observation.remaining(state.step if state.active else state.checkpoint_step)
    return market.rank(candidates, spec.recipe.compute, remaining, spec.optimize)


def _affordable(observation: Observation, candidates: Sequence[Candidate], remaining: float) -> list[Candidate]:
    """Those that can finish within the budget; failing that, those that get about the furthest with it."""
    cheapest_usd = min((market.cost_usd(candidate, remaining) for candidate in candidates), default=0.0)
    unspent_usd = budget.unspent_usd(observation)
    limit_usd = unspent_usd if cheapest_usd <= unspent_usd else 1.25 * cheapest_usd
    return [candidate for candidate in candidates if market.cost_usd(candidate, remaining) <= limit_usd]


def _searching_since(observation: Observation) -> float:
    state = observation.state
    since = max([observation.spec.created_at, state.resumed_at, *(a.ended_at or 0 for a in state.attempts[-1:])])
    tries = [refusal.at for refusal in state.refusals if refusal.at >= since and not refusal.scope]
    tries = tries if len(state.refusals) > REFUSALS_KEPT else [since, *tries]  # Or the first ones are forgotten.
    return max([since, *(after for before, after in pairwise(tries) if after - before > _ASLEEP_S)])


def _refused_at(observation: Observation, since: float) -> dict[str, float]:
    """When each offer last failed us. A bad host is remembered beyond this search, unless nothing can be rented."""
    times = {refusal.offer.key: refusal.at for refusal in observation.state.refusals if refusal.at >= since}
    for attempt in observation.recent_attempts:
        is_suspect = attempt.ended in ("bad_host", "launch_failed", "hung") or attempt.cause in ("machine", "unknown")
        if (is_suspect and observation.spec.billed) or own_hosts.has_failed(attempt, since):
            for key in own_hosts.keys_sharing(observation, attempt.candidate.offer):
                times[key] = max(times.get(key, 0), attempt.ended_at or 0)
    for standby in observation.state.standbys:
        if standby.ended not in (None, "cancelled") and (standby.ended_at or 0) >= since:
            times[standby.candidate.offer.key] = max(times.get(standby.candidate.offer.key, 0), standby.ended_at or 0)
    return times


def _lately_refused(observation: Observation) -> set[str]:
    since = observation.now - _BACKOFF_S[1]
    return {key for key, at in _refused_at(observation, since).items() if at >= since}


def _preferred(observation: Observation, candidates: Sequence[Candidate], remaining: float) -> list[Candidate]:
    spec, now = observation.spec, observation.now
    shaky = {
        attempt.candidate.offer.place
        for attempt in observation.recent_attempts
        if attempt.ended == "preempted" and now - (attempt.ended_at or 0) < _BURST_S
    }

    def score(candidate: Candidate) -> tuple[bool, float, float]:
        late = spec.deadline_at is not None and now + candidate.hours(remaining) * 3600 > spec.deadline_at
        value = market.cost_usd(candidate, remaining) if spec.optimize == "cost" else candidate.hours(remaining)
        penalty = _BURST_PENALTY if candidate.offer.spot and candidate.offer.place in shaky else 1.0
        return late, value * penalty, 0.0 if value else candidate.hours(remaining)

    return sorted(candidates, key=score)


def _shuns_spot(observation: Observation) -> bool:
    limit = _KILLS_BEFORE_ON_DEMAND.get(observation.spec.recipe.compute.market)
    return limit is not None and sum(map(lost_spot, fruitless(observation))) >= limit


def _why(observation: Observation, candidate: Candidate, candidates: Sequence[Candidate], remaining: float) -> str:
    if candidate.offer.capabilities.owned:
        return ""
    if not candidate.offer.spot and _shuns_spot(observation):
        return "on-demand, after repeated preemptions without progress"
    if not candidate.offer.spot and candidates[0].offer.spot:
        return "on-demand, since the cheaper spot offers are gone"
    return market.reason(candidate, observation.spec.recipe.compute, remaining)


def _within_budget(
    observation: Observation, candidate: Candidate, why: str, idle: Machine | None
) -> Launch | Wait | Conclude:
    state = observation.state
    allowance_s = budget.worker_allowance_s(observation, candidate, state.checkpoint_step, idle)
    if allowance_s is None:
        return Launch(candidate, None, why, idle)
    needed_s = worthwhile_s(observation, candidate, idle)
    if allowance_s >= needed_s:
        return Launch(candidate, observation.now + allowance_s, why, idle)
    if any(machine.role == "worker" and machine != idle for machine in state.live_machines):
        return Wait("The rest of the budget is reserved for a machine whose deletion is not yet confirmed.")
    held_usd = budget.unseen_usd(state)
    held = f" {usd(held_usd)} of it is held back, since nobody saw when a machine went." if held_usd >= 0.01 else ""
    if (unread_usd := budget.unread_usd(state, observation.now)) >= 0.01:
        held += f" {usd(unread_usd)} of it is held back, since a price may have risen while nobody read it."
    return Conclude(
        "over_budget",
        f"The budget of {usd(observation.spec.budget_usd or 0)} allows no more. It pays for {duration(allowance_s)} of "
        f"{candidate.offer}, and a start is worth making only with {duration(needed_s)}.{held}",
    )


def worthwhile_s(observation: Observation, candidate: Candidate, idle: Machine | None) -> float:
    """The least allowance that pays for a start and some work."""
    attempts = observation.recent_attempts
    work_s = candidate.work_hours * 3600 * observation.remaining(observation.state.checkpoint_step)
    # The user has agreed to the first launch. A later one must repay its set-up.
    if setups_s := [attempt.setup_s for attempt in attempts if attempt.setup_s is not None]:
        return max(_MIN_ALLOWANCE_S, min(setups_s) + min(work_s, _WORTHWHILE_S))
    cut_short_s = [
        min((attempt.ended_at or 0) - attempt.started_at, budget.SLOWEST_START_S)
        for attempt in attempts
        if attempt.ended == "over_budget" and observation.state.machine(attempt.machine).gone_by is None
    ]
    return max([0 if idle else candidate.setup_hours * 3600, *cut_short_s]) + _MIN_ALLOWANCE_S


def _why_impossible(observation: Observation) -> str:
    reasons = [*_refusal_reasons(observation), *shortages.advice(observation.recent_attempts)]
    return "\n".join(["No way to run is left.", *reasons])


def _refusal_reasons(observation: Observation) -> list[str]:
    return list(dict.fromkeys(map(str, refusals.in_force(observation.state, observation.history))))[-_REASONS_SHOWN:]
