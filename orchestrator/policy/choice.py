"""Chooses the next machine, decides that none can be had, and decides whether a running attempt should move."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise

from orchestrator.messages.units import duration, usd, utc_time
from orchestrator.policy import auto_steps, budget, carry_over, market, own_hosts, refusals, shortages
from orchestrator.policy.actions import Conclude, Launch, Stop, Wait
from orchestrator.policy.deadline.live import advise
from orchestrator.policy.observation import Observation
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.offers import Candidate
from orchestrator.runs.records.state import REFUSALS_KEPT, Attempt

# For each market setting, the run switches to on-demand after this many spot machines in a row were lost with no new
# checkpoint. The deadline policy weighs preemptions itself, so there this is only a last resort.
_PREEMPTIONS_BEFORE_ON_DEMAND = {"auto": 3, "deadline": 10}
_BURST_S = 1800.0  # Preemptions come in bursts, so a zone that had one counts as more expensive for this long.
_BURST_PENALTY = 1.3
_BACKOFF_S = (30.0, 600.0)  # These are the shortest and the longest wait before a refused offer is tried again.
# A gap this long between launches means that the supervisor was asleep or dead, and not waiting.
_SLEEP_GAP_S = 3600.0
_FAR_OFF_FACTOR = 1.3  # An estimate is far off if the measured time differs from it by this factor.
_MIN_ALLOWANCE_S = 60.0
_REASONS_SHOWN = 8
_WORTHWHILE_S = 300.0  # A relaunch must allow this much training to be worth its set-up.


def attempts_without_progress(observation: Observation) -> list[Attempt]:
    """Returns the latest attempts in a row that left no new checkpoint, latest first."""
    step = observation.state.checkpoint_step
    without_progress: list[Attempt] = []
    for attempt in reversed(observation.recent_attempts):
        # A machine that comes up after its launch has timed out may save and crash unseen. So once the job is known to
        # repeat its saves, only an attempt that was seen to train can show progress.
        trained = attempt.ended != "launch_failed" and attempt.heartbeat and attempt.heartbeat.training_since
        if may_have_repeated_saves(attempt) or (not trained and any(map(may_have_repeated_saves, without_progress))):
            step = min(step, attempt.from_step)
        if attempt.from_step < step:
            break
        without_progress.append(attempt)
    return without_progress


def may_have_repeated_saves(attempt: Attempt) -> bool:
    """Returns whether the attempt's saves may be no progress.

    That is so if its job died on a machine that lived on, and its saves carry no step number that could show progress.
    """
    heartbeat = attempt.heartbeat
    return bool(
        heartbeat
        and heartbeat.saves_lack_steps
        and heartbeat.outcome
        and heartbeat.outcome.kind in ("crashed", "killed")
    )


def lost_spot_machine(attempt: Attempt) -> bool:
    """Returns whether an attempt lost its spot machine. A preemption during set-up shows as a failed launch."""
    return attempt.candidate.offer.spot and attempt.ended in ("preempted", "launch_failed")


def next_launch(
    observation: Observation, idle: Machine | None, only: Callable[[Candidate], bool] | None = None
) -> Launch | Wait | Conclude:
    """Returns the next launch, a wait for capacity, or the run's end. An `idle` machine is reused if it will do.

    If `only` is given, the other candidates are left out.
    """
    state = observation.state
    candidates = list(filter(only, _possible_candidates(observation)))
    if not candidates:
        return Conclude("failed", _why_impossible(observation))
    remaining = observation.remaining(state.checkpoint_step)
    candidates = _affordable_candidates(observation, candidates, remaining)
    if any(map(own_hosts.is_free, candidates)):
        candidates = [candidate for candidate in candidates if _can_start(observation, candidate)]
    if idle and (same := next((candidate for candidate in candidates if candidate.offer.key == idle.offer.key), None)):
        # A rented machine keeps its disk and its price ceiling.
        same = same if idle.offer.capabilities.owned else same.replace(offer=idle.offer)
        return _launch_within_budget(observation, same, "the machine is already set up", idle)
    action = _launch_best(observation, candidates, remaining)
    if isinstance(action, Conclude) and action.verdict == "over_budget":
        others = [candidate for candidate in candidates if not _has_too_high_a_ceiling(observation, candidate)]
        return _launch_best(observation, others, remaining) if others else action
    return action


def _launch_best(observation: Observation, candidates: list[Candidate], remaining: float) -> Launch | Wait | Conclude:
    spec, since = observation.spec, searching_since(observation)
    refused_at = _refused_at(observation, since)
    wait_s = spec.recipe.limits.capacity_wait_hours * 3600
    give_up_at = max(since + wait_s, spec.deadline_at or 0)
    if all(refused_at.get(candidate.offer.key, 0) > give_up_at for candidate in candidates):
        gave_up = f"Nothing could be launched for {duration(wait_s)} (limits.capacity_wait_hours)."
        return Conclude("failed", "\n".join([gave_up, *_refusal_reasons(observation)]))
    backoff_s = min(max(_BACKOFF_S[0], (observation.now - since) / 4), _BACKOFF_S[1])
    ready = [
        candidate
        for candidate in candidates
        if refused_at.get(candidate.offer.key, -backoff_s) + backoff_s <= observation.now
    ]
    if not ready:
        return Wait(f"No offer within the budget can be launched now. Trying again for up to {duration(wait_s)}.")
    # Every offer is tried once before any is tried again.
    best = min(
        _sort_by_preference(observation, ready, remaining), key=lambda candidate: refused_at.get(candidate.offer.key, 0)
    )
    if own_hosts.is_being_released(observation, best):
        return Wait()
    if _follows_deadline_policy(observation) and not own_hosts.is_good_enough(observation, best, ready, remaining):
        return _launch_for_deadline(observation, own_hosts.without_own_hosts(ready))
    return _launch_within_budget(observation, best, _explain_choice(observation, best, candidates, remaining), None)


def _follows_deadline_policy(observation: Observation) -> bool:
    """Returns whether the deadline policy chooses. It waits with the time that a fixed amount of work leaves over."""
    return observation.spec.recipe.compute.market == "deadline" and not observation.spec.recipe.train.has_auto_steps


def _has_too_high_a_ceiling(observation: Observation, candidate: Candidate) -> bool:
    """Returns whether the candidate is over the budget at its price ceiling, where a fixed price might still fit."""
    return bool(candidate.offer.max_usd_per_hour) and not _can_start(observation, candidate)


def _can_start(observation: Observation, candidate: Candidate) -> bool:
    return not isinstance(_launch_within_budget(observation, candidate, "", None), Conclude)


def _launch_for_deadline(observation: Observation, ready: list[Candidate]) -> Launch | Wait | Conclude:
    # This must rely on the same on-demand offers as `reconsider` does, which would otherwise undo the choice at once.
    refused_keys = _recently_refused_keys(observation)
    trusted = [candidate for candidate in ready if candidate.offer.spot or candidate.offer.key not in refused_keys]
    ready = ready if all(candidate.offer.spot for candidate in trusted) else trusted
    advice = advise(observation.spec, observation.state, ready, observation.now, observation.history)
    if advice.candidate is None:
        return Wait(advice.miss_warning or advice.why)
    if advice.candidate.offer.spot and _would_leave_at_once(observation, advice.candidate):
        others = [candidate for candidate in ready if candidate.offer.key != advice.candidate.offer.key]
        return _launch_for_deadline(observation, others) if others else Wait()
    return _launch_within_budget(observation, advice.candidate, advice.why, None)


def _would_leave_at_once(observation: Observation, candidate: Candidate) -> bool:
    """Returns whether the deadline policy would move off this candidate as soon as it ran.

    A running machine is judged by its own saves, which the price of egress may make too rare to be safe.
    """
    state, step = observation.state, observation.state.checkpoint_step
    attempt = Attempt(id="", machine="", candidate=candidate, started_at=observation.now, from_step=step)
    launched = replace(observation, state=state.replace(attempts=(*state.attempts, attempt)))
    return isinstance(_reconsider_for_deadline(launched, attempt), Stop)


def reconsider(observation: Observation, attempt: Attempt) -> Stop | Wait:
    """Decides whether a healthy attempt should save and move to another machine."""
    if observation.spec.recipe.train.has_auto_steps:  # Its job adapts to the machine's speed.
        return Wait()
    if attempt.candidate.offer.capabilities.shared:
        return _reconsider_own_host(observation, attempt)
    if observation.spec.recipe.compute.market == "deadline":
        return _reconsider_for_deadline(observation, attempt)
    return _reconsider_by_hours_rule(observation, attempt) or Wait()


def _reconsider_own_host(observation: Observation, attempt: Attempt) -> Stop | Wait:
    if observation.spec.deadline_at is None:
        return Wait()
    remaining = observation.remaining(attempt.step)
    current = attempt.candidate.replace(
        work_hours=carry_over.measured_hours(observation.spec, attempt) or attempt.candidate.work_hours
    )
    unspent_usd = budget.unspent_usd(observation)
    others = [
        candidate
        for candidate in preferred_candidates(observation, remaining, skip_refused=True)
        if candidate.total_usd(remaining) <= unspent_usd
    ]
    return own_hosts.stay_or_leave(observation, attempt, current, others)


def preferred_candidates(observation: Observation, remaining: float, *, skip_refused: bool = False) -> list[Candidate]:
    """Returns the candidates that are still possible, best first, whatever is left of the budget."""
    refused_keys = _recently_refused_keys(observation) if skip_refused else ()
    possible = [candidate for candidate in _possible_candidates(observation) if candidate.offer.key not in refused_keys]
    return _sort_by_preference(observation, possible, remaining)


def _reconsider_for_deadline(observation: Observation, attempt: Attempt) -> Stop | Wait:
    offer, possible = attempt.candidate.offer, own_hosts.without_own_hosts(_possible_candidates(observation))
    refused_keys = _recently_refused_keys(observation)
    affordable = _affordable_candidates(observation, possible, observation.remaining(attempt.step))
    usable = [candidate for candidate in possible if candidate.offer.key == offer.key] or [attempt.candidate]
    usable += [candidate for candidate in affordable if candidate.offer.key not in (offer.key, *refused_keys)]
    advice = advise(observation.spec, observation.state, usable, observation.now, observation.history)
    if advice.candidate is None or advice.candidate.offer.key != offer.key:
        return Stop("move", advice.why, advice.candidate, advice.save_every_s)
    if all(candidate.offer.spot for candidate in (attempt.candidate, *affordable)) and not advice.miss_warning:
        return Wait(
            "no on-demand machine is within the budget, so the deadline rests on spot capacity.", kind="warning"
        )
    return Wait(advice.miss_warning or "", advice.save_every_s)


def _reconsider_by_hours_rule(observation: Observation, attempt: Attempt) -> Stop | None:
    """Returns a move if the measured speed puts the job on the other side of the 12-hour rule (see market.py)."""
    compute, planned = observation.spec.recipe.compute, observation.priced(attempt.candidate)
    hours = carry_over.measured_hours(observation.spec, attempt)
    if compute.market != "auto" or not hours or not planned.work_hours:
        return None
    actual, remaining = planned.replace(work_hours=hours), observation.remaining(attempt.step)
    was_short = planned.hours(observation.remaining(attempt.from_step)) <= compute.spot_max_hours
    is_short = actual.hours(remaining) <= compute.spot_max_hours
    if (
        1 / _FAR_OFF_FACTOR < hours / planned.work_hours < _FAR_OFF_FACTOR
        or not planned.offer.spot == was_short != is_short
    ):
        return None
    refused_keys = _recently_refused_keys(observation)
    candidates = _sort_by_preference(
        observation, _affordable_candidates(observation, _possible_candidates(observation), remaining), remaining
    )
    candidates = [
        candidate for candidate in own_hosts.without_own_hosts(candidates) if candidate.offer.key not in refused_keys
    ]
    stay_usd = actual.replace(setup_hours=0, fixed_usd=0).total_usd(remaining)
    limit_usd = 0.9 * stay_usd if is_short else budget.unspent_usd(observation)
    if not candidates or candidates[0].offer.spot != is_short or candidates[0].total_usd(remaining) > limit_usd:
        return None
    left, rule = duration(hours * remaining * 3600), f"{compute.spot_max_hours:g}-hour rule"
    why = f"The estimate was off: {left} remain, which the {rule} puts on {candidates[0].offer.market}."
    return Stop("move", why, candidates[0])


def _possible_candidates(observation: Observation) -> list[Candidate]:
    """Returns the candidates that the market setting allows and that no failure has ruled out.

    Each has today's price, and the execution config to use after the earlier attempts.
    """
    spec, state, recent = observation.spec, observation.state, observation.recent_attempts
    in_force = refusals.in_force(state, observation.history)
    adjusted = (
        shortages.adjust_for_shortages(
            carry_over.with_previous_numerics(candidate, spec, state.attempts), spec.recipe, recent
        )
        for candidate in carry_over.candidates_at_measured_speed(spec, state.attempts)
        if not any(refusal.rules_out(candidate.offer) for refusal in in_force)
    )
    candidates = [
        observation.priced(candidate)
        for candidate in adjusted
        if candidate and not carry_over.would_fall_back_to_fp16(candidate, spec, state.attempts)
    ]
    if _should_avoid_spot(observation) and any(candidate.offer.is_on_demand for candidate in candidates):
        candidates = [candidate for candidate in candidates if not candidate.offer.spot]
    if spec.recipe.compute.market == "deadline" or len(spec.candidates) == 1:
        return candidates
    remaining = observation.remaining(state.step if state.active else state.checkpoint_step)
    if spec.recipe.train.has_auto_steps:
        allowed = [
            candidate
            for candidate in candidates
            if market.is_allowed(candidate, spec.recipe.compute, auto_steps.share_on(observation, candidate, remaining))
        ]
        return _sort_by_preference(observation, allowed, remaining)
    return market.rank(candidates, spec.recipe.compute, remaining, spec.optimize)


def _affordable_candidates(
    observation: Observation, candidates: Sequence[Candidate], remaining: float
) -> list[Candidate]:
    """Returns the candidates that can finish within the budget or, if none can, those close to the cheapest.

    Under `steps: auto` any machine finishes within the budget, so those that would train the most are returned.
    """
    if observation.spec.recipe.train.has_auto_steps:
        can_start = [candidate for candidate in candidates if _can_start(observation, candidate)] or list(candidates)
        return auto_steps.productive(observation, can_start, remaining, observation.now - searching_since(observation))
    cheapest_usd = min((market.cost_usd(candidate, remaining) for candidate in candidates), default=0.0)
    unspent_usd = budget.unspent_usd(observation)
    limit_usd = unspent_usd if cheapest_usd <= unspent_usd else 1.25 * cheapest_usd
    return [candidate for candidate in candidates if market.cost_usd(candidate, remaining) <= limit_usd]


def searching_since(observation: Observation) -> float:
    """Returns when the present search for a machine began. It begins anew after the supervisor has been asleep."""
    state = observation.state
    since = max(
        [observation.spec.created_at, state.resumed_at, *(attempt.ended_at or 0 for attempt in state.attempts[-1:])]
    )
    tries = [refusal.at for refusal in state.refusals if refusal.at >= since and not refusal.scope]
    # If older refusals have been dropped, the time from `since` to the first kept one is not a real gap.
    tries = tries if len(state.refusals) > REFUSALS_KEPT else [since, *tries]
    return max([since, *(after for before, after in pairwise(tries) if after - before > _SLEEP_GAP_S)])


def _refused_at(observation: Observation, since: float) -> dict[str, float]:
    """Returns when each offer was last refused or failed, by its key.

    A bad host is remembered from before this search too, unless the run has no paid offers to try in its place.
    """
    times = {refusal.offer.key: refusal.at for refusal in observation.state.refusals if refusal.at >= since}
    for attempt in observation.recent_attempts:
        is_suspect = attempt.ended in ("bad_host", "launch_failed", "hung") or attempt.cause in ("machine", "unknown")
        if (is_suspect and observation.spec.billed) or own_hosts.has_failed(attempt, since):
            for key in own_hosts.offer_keys_of_host(observation, attempt.candidate.offer):
                times[key] = max(times.get(key, 0), attempt.ended_at or 0)
    for standby in observation.state.standbys:
        if standby.ended not in (None, "cancelled") and (standby.ended_at or 0) >= since:
            times[standby.candidate.offer.key] = max(times.get(standby.candidate.offer.key, 0), standby.ended_at or 0)
    return times


def _recently_refused_keys(observation: Observation) -> set[str]:
    since = observation.now - _BACKOFF_S[1]
    return {key for key, at in _refused_at(observation, since).items() if at >= since}


def _sort_by_preference(observation: Observation, candidates: Sequence[Candidate], remaining: float) -> list[Candidate]:
    """Sorts the candidates: those that meet the deadline first, then by cost or time with a penalty for preemptions.

    Under `steps: auto`, those that would train the most come first.
    """
    spec, now = observation.spec, observation.now
    preempted_places = {
        attempt.candidate.offer.place
        for attempt in observation.recent_attempts
        if attempt.ended == "preempted" and now - (attempt.ended_at or 0) < _BURST_S
    }

    def shortfall(candidate: Candidate) -> float:
        if spec.recipe.train.has_auto_steps:
            return remaining - auto_steps.share_on(observation, candidate, remaining)
        return spec.deadline_at is not None and now + candidate.hours(remaining) * 3600 > spec.deadline_at

    def is_in_burst(candidate: Candidate) -> bool:
        return candidate.offer.spot and candidate.offer.place in preempted_places

    def score(candidate: Candidate) -> tuple[float, float, float]:
        hours = candidate.hours_with_wait(remaining)
        value = market.cost_usd(candidate, remaining) if spec.optimize == "cost" else hours
        penalty = _BURST_PENALTY if is_in_burst(candidate) else 1.0
        return shortfall(candidate), value * penalty, 0.0 if value else hours

    ordered = sorted(candidates, key=score)
    sound = [candidate for candidate in ordered if not (shortfall(candidate) or is_in_burst(candidate))]
    if spec.optimize == "cost" and sound and sound[0] is ordered[0]:
        best = market.prefer_faster(sound, remaining)[0]
        return [best, *(candidate for candidate in ordered if candidate is not best)]
    return ordered


def _should_avoid_spot(observation: Observation) -> bool:
    """Returns whether so many spot machines were lost without progress that the run should use on-demand."""
    limit = _PREEMPTIONS_BEFORE_ON_DEMAND.get(observation.spec.recipe.compute.market)
    return limit is not None and sum(map(lost_spot_machine, attempts_without_progress(observation))) >= limit


def _explain_choice(
    observation: Observation, candidate: Candidate, candidates: Sequence[Candidate], remaining: float
) -> str:
    if candidate.offer.capabilities.owned:
        return ""
    if not candidate.offer.spot and _should_avoid_spot(observation):
        return "on-demand, after repeated preemptions without progress"
    if not candidate.offer.spot and candidates[0].offer.spot:
        return "on-demand, since the cheaper spot offers are gone"
    share = max(0.0, auto_steps.share_on(observation, candidate, remaining))
    return market.reason(candidate, observation.spec.recipe.compute, share)


def _launch_within_budget(
    observation: Observation, candidate: Candidate, why: str, idle: Machine | None
) -> Launch | Wait | Conclude:
    """Returns the launch if the budget pays for a worthwhile start, and otherwise a wait or the run's end."""
    state = observation.state
    allowance_s = budget.worker_allowance_s(observation, candidate, state.checkpoint_step, idle)
    if allowance_s is None:
        return Launch(candidate, None, why, idle)
    needed_s = min_worthwhile_allowance_s(observation, candidate, idle)
    # One slow start does not rule out a quick one, which is all that could still meet the deadline.
    quickest_s = min(needed_s, candidate.setup_hours * 3600 + _MIN_ALLOWANCE_S)
    if observation.spec.recipe.train.has_auto_steps and auto_steps.LimitsLeft.of(observation).seconds < quickest_s:
        deadline = utc_time(observation.spec.deadline_at or 0)
        return Conclude("over_budget", f"The deadline of {deadline} leaves no time to start another machine.")
    if allowance_s >= needed_s:
        return Launch(candidate, observation.now + allowance_s, why, idle)
    if any(machine.role == "worker" and machine != idle for machine in state.live_machines):
        return Wait("The rest of the budget is reserved for a machine whose deletion is not yet confirmed.")
    held_usd = budget.lifetime_holdback_usd(state)
    held = f" {usd(held_usd)} of it is held back, since nobody saw when a machine went." if held_usd >= 0.01 else ""
    if (unread_usd := budget.price_holdback_usd(state, observation.now)) >= 0.01:
        held += f" {usd(unread_usd)} of it is held back, since a price may have risen while nobody read it."
    return Conclude(
        "over_budget",
        f"The budget of {usd(observation.spec.budget_usd or 0)} allows no more. It pays for {duration(allowance_s)} of "
        f"{candidate.offer}, and a start is worth making only with {duration(needed_s)}.{held}",
    )


def min_worthwhile_allowance_s(observation: Observation, candidate: Candidate, idle: Machine | None) -> float:
    """Returns the shortest allowance that pays for a start and some work."""
    attempts = observation.recent_attempts
    work_s = candidate.work_hours * 3600 * observation.remaining(observation.state.checkpoint_step)
    if observation.spec.recipe.train.has_auto_steps:  # Even a few steps are enough to cool down and deliver a model.
        work_s = _MIN_ALLOWANCE_S
    # The user has agreed to the first launch, so only a later one must allow enough work to repay its set-up.
    if setups_s := [attempt.setup_s for attempt in attempts if attempt.setup_s is not None]:
        return max(_MIN_ALLOWANCE_S, min(setups_s) + min(work_s, _WORTHWHILE_S))
    cut_short_s = [
        min((attempt.ended_at or 0) - attempt.started_at, budget.SLOWEST_START_S)
        for attempt in attempts
        if attempt.ended == "over_budget" and observation.state.machine(attempt.machine).gone_by is None
    ]
    return max([0 if idle else candidate.setup_hours * 3600, *cut_short_s]) + _MIN_ALLOWANCE_S


def _why_impossible(observation: Observation) -> str:
    reasons = [*_refusal_reasons(observation), *shortages.out_of_memory_advice(observation.recent_attempts)]
    return "\n".join(["No way to run is left.", *reasons])


def _refusal_reasons(observation: Observation) -> list[str]:
    return list(dict.fromkeys(map(str, refusals.in_force(observation.state, observation.history))))[-_REASONS_SHOWN:]
