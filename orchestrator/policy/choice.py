"""Choose the next machine, or decide that there is none to be had."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from orchestrator.messages.units import duration, usd
from orchestrator.policy import budget, carry_over, market, own_hosts, refusals, shortages
from orchestrator.policy.actions import Conclude, Launch, Stop, Wait
from orchestrator.policy.deadline.live import advise
from orchestrator.policy.observation import Situation
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.offers import Option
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


def fruitless(situation: Situation) -> list[Attempt]:
    """The latest attempts in a row that left no new checkpoint."""
    step, wasted = situation.state.checkpoint_step, []
    for attempt in reversed(situation.recent_attempts):
        if may_have_rewritten(attempt):
            step = min(step, attempt.from_step)
        if attempt.from_step < step:
            break
        wasted.append(attempt)
    return wasted


def may_have_rewritten(attempt: Attempt) -> bool:
    """Its job died on a machine that lived on, and nothing shows that its saves were further on than the last."""
    beat = attempt.beat
    return bool(beat and beat.counts_saves and beat.outcome and beat.outcome.kind in ("crashed", "killed"))


def lost_spot(attempt: Attempt) -> bool:
    """A preemption during set-up shows as a failed launch."""
    return attempt.option.offer.spot and attempt.ended in ("preempted", "launch_failed")


def next_launch(situation: Situation, idle: Machine | None) -> Launch | Wait | Conclude:
    state = situation.state
    options = _possible(situation)
    if not options:
        return Conclude("failed", _why_impossible(situation))
    remaining = situation.remaining(state.checkpoint_step)
    options = _affordable(situation, options, remaining)
    if any(map(own_hosts.is_free, options)):
        options = [each for each in options if not isinstance(_within_budget(situation, each, "", None), Conclude)]
    if idle and (same := next((option for option in options if option.offer.key == idle.offer.key), None)):
        same = same if idle.offer.traits.owned else same.but(offer=idle.offer)  # It keeps its disk and its ceiling.
        return _within_budget(situation, same, "the machine is already set up", idle)
    action = _best_of(situation, options, remaining)
    if isinstance(action, Conclude) and action.verdict == "over_budget":
        others = [option for option in options if not _has_too_high_a_ceiling(situation, option)]
        return _best_of(situation, others, remaining) if others else action
    return action


def _best_of(situation: Situation, options: list[Option], remaining: float) -> Launch | Wait | Conclude:
    spec, since = situation.spec, _searching_since(situation)
    refused_at = _refused_at(situation, since)
    wait_s = spec.recipe.limits.capacity_wait_hours * 3600
    give_up_at = max(since + wait_s, spec.deadline_at or 0)
    if all(refused_at.get(option.offer.key, 0) > give_up_at for option in options):
        waited = f"Nothing could be launched for {duration(wait_s)} (limits.capacity_wait_hours)."
        return Conclude("failed", "\n".join([waited, *_refusal_reasons(situation)]))
    backoff_s = min(max(_BACKOFF_S[0], (situation.now - since) / 4), _BACKOFF_S[1])
    ready = [option for option in options if refused_at.get(option.offer.key, -backoff_s) + backoff_s <= situation.now]
    if not ready:
        return Wait(f"No offer within the budget can be launched now. Trying again for up to {duration(wait_s)}.")
    # Every offer is tried once before any is tried again.
    best = min(_preferred(situation, ready, remaining), key=lambda option: refused_at.get(option.offer.key, 0))
    if own_hosts.is_being_cleared(situation, best):
        return Wait()
    if spec.recipe.compute.market == "deadline" and not own_hosts.will_do(situation, best, ready, remaining):
        return _launch_for_the_deadline(situation, own_hosts.elsewhere(ready))
    return _within_budget(situation, best, _why(situation, best, options, remaining), None)


def _has_too_high_a_ceiling(situation: Situation, option: Option) -> bool:
    """A cheap spot machine whose price could rise far may not fit a budget that a dearer, fixed one does."""
    return bool(option.offer.max_usd_per_hour) and isinstance(_within_budget(situation, option, "", None), Conclude)


def _launch_for_the_deadline(situation: Situation, ready: list[Option]) -> Launch | Wait | Conclude:
    # Count on the same on-demand offers as `reconsider` will, or it would undo this choice at once.
    doubtful = _lately_refused(situation)
    trusted = [option for option in ready if option.offer.spot or option.offer.key not in doubtful]
    ready = ready if all(option.offer.spot for option in trusted) else trusted
    advice = advise(situation.spec, situation.state, ready, situation.now, situation.history)
    if advice.option is None:
        return Wait(advice.slipping or advice.why)
    if advice.option.offer.spot and _would_leave_at_once(situation, advice.option):
        others = [option for option in ready if option.offer.key != advice.option.offer.key]
        return _launch_for_the_deadline(situation, others) if others else Wait()
    return _within_budget(situation, advice.option, advice.why, None)


def _would_leave_at_once(situation: Situation, option: Option) -> bool:
    """A running machine is judged by its own saves, which the price of egress may make too rare to be safe."""
    state, step = situation.state, situation.state.checkpoint_step
    attempt = Attempt(id="", machine="", option=option, started_at=situation.now, from_step=step)
    launched = replace(situation, state=state.but(attempts=(*state.attempts, attempt)))
    return isinstance(_for_the_deadline(launched, attempt), Stop)


def reconsider(situation: Situation, attempt: Attempt) -> Stop | Wait:
    """Whether a healthy attempt should save and move."""
    if attempt.option.offer.lodging:
        return _on_own_host(situation, attempt)
    if situation.spec.recipe.compute.market == "deadline":
        return _for_the_deadline(situation, attempt)
    return _by_the_rule_again(situation, attempt) or Wait()


def _on_own_host(situation: Situation, attempt: Attempt) -> Stop | Wait:
    if situation.spec.deadline_at is None:
        return Wait()
    remaining, doubtful = situation.remaining(attempt.step), _lately_refused(situation)
    here = attempt.option.but(
        work_hours=carry_over.measured_hours(situation.spec, attempt) or attempt.option.work_hours
    )
    unspent_usd = budget.unspent_usd(situation)
    others = [o for o in _possible(situation) if o.offer.key not in doubtful and o.total_usd(remaining) <= unspent_usd]
    return own_hosts.stay_or_leave(situation, attempt, here, _preferred(situation, others, remaining))


def _for_the_deadline(situation: Situation, attempt: Attempt) -> Stop | Wait:
    offer, possible = attempt.option.offer, own_hosts.elsewhere(_possible(situation))
    doubtful = _lately_refused(situation)
    affordable = _affordable(situation, possible, situation.remaining(attempt.step))
    usable = [option for option in possible if option.offer.key == offer.key] or [attempt.option]
    usable += [option for option in affordable if option.offer.key not in (offer.key, *doubtful)]
    advice = advise(situation.spec, situation.state, usable, situation.now, situation.history)
    if advice.option is None or advice.option.offer.key != offer.key:
        return Stop("move", advice.why, advice.option, advice.save_every_s)
    if all(option.offer.spot for option in (attempt.option, *affordable)) and not advice.slipping:
        return Wait("Warning: no on-demand machine is within the budget, so the deadline rests on spot capacity.")
    return Wait(advice.slipping or "", advice.save_every_s)


def _by_the_rule_again(situation: Situation, attempt: Attempt) -> Stop | None:
    """Move if the measured speed puts the job on the other side of the 12-hour line."""
    compute, planned = situation.spec.recipe.compute, situation.priced(attempt.option)
    hours = carry_over.measured_hours(situation.spec, attempt)
    if compute.market != "auto" or not hours or not planned.work_hours:
        return None
    actual, remaining = planned.but(work_hours=hours), situation.remaining(attempt.step)
    was_short = planned.hours(situation.remaining(attempt.from_step)) <= compute.spot_max_hours
    is_short = actual.hours(remaining) <= compute.spot_max_hours
    if 1 / _FAR_OFF < hours / planned.work_hours < _FAR_OFF or not planned.offer.spot == was_short != is_short:
        return None
    doubtful = _lately_refused(situation)
    options = _preferred(situation, _affordable(situation, _possible(situation), remaining), remaining)
    options = [option for option in own_hosts.elsewhere(options) if option.offer.key not in doubtful]
    stay_usd = actual.but(setup_hours=0, fixed_usd=0).total_usd(remaining)
    limit_usd = 0.9 * stay_usd if is_short else budget.unspent_usd(situation)
    if not options or options[0].offer.spot != is_short or options[0].total_usd(remaining) > limit_usd:
        return None
    left, rule = duration(hours * remaining * 3600), f"{compute.spot_max_hours:g}-hour rule"
    why = f"The estimate was off: {left} remain, which the {rule} puts on {options[0].offer.market}."
    return Stop("move", why, options[0])


def _possible(situation: Situation) -> list[Option]:
    """Options that the market setting allows and that no failure has ruled out, in the shape to use."""
    spec, state, recent = situation.spec, situation.state, situation.recent_attempts
    in_force = refusals.in_force(state, situation.history)
    shaped = (
        shortages.remedied(carry_over.like_before(option, spec, state.attempts), spec.recipe, recent)
        for option in carry_over.corrected(spec, state.attempts)
        if not any(refusal.rules_out(option.offer) for refusal in in_force)
    )
    options = [
        situation.priced(each) for each in shaped if each and not carry_over.is_narrower(each, spec, state.attempts)
    ]
    if _shuns_spot(situation) and any(option.offer.is_on_demand for option in options):
        options = [option for option in options if not option.offer.spot]
    if spec.recipe.compute.market == "deadline" or len(spec.options) == 1:
        return options
    remaining = situation.remaining(state.step if state.active else state.checkpoint_step)
    return market.rank(options, spec.recipe.compute, remaining, spec.optimize)


def _affordable(situation: Situation, options: Sequence[Option], remaining: float) -> list[Option]:
    """Those that can finish within the budget; failing that, those that get about the furthest with it."""
    cheapest_usd = min((market.cost_usd(option, remaining) for option in options), default=0.0)
    unspent_usd = budget.unspent_usd(situation)
    limit_usd = unspent_usd if cheapest_usd <= unspent_usd else 1.25 * cheapest_usd
    return [option for option in options if market.cost_usd(option, remaining) <= limit_usd]


def _searching_since(situation: Situation) -> float:
    state = situation.state
    since = max([situation.spec.created_at, state.resumed_at, *(a.ended_at or 0 for a in state.attempts[-1:])])
    tries = [refusal.at for refusal in state.refusals if refusal.at >= since and not refusal.lasting_scope]
    tries = tries if len(state.refusals) > REFUSALS_KEPT else [since, *tries]  # Or the first ones are forgotten.
    return max([since, *(after for before, after in pairwise(tries) if after - before > _ASLEEP_S)])


def _refused_at(situation: Situation, since: float) -> dict[str, float]:
    """When each offer last failed us. A bad host is remembered beyond this search, unless nothing can be rented."""
    times = {refusal.offer.key: refusal.at for refusal in situation.state.refusals if refusal.at >= since}
    for attempt in situation.recent_attempts:
        is_suspect = attempt.ended in ("bad_host", "launch_failed", "hung") or attempt.cause in ("machine", "unknown")
        if (is_suspect and situation.spec.billed) or own_hosts.has_failed(attempt, since):
            for key in own_hosts.keys_sharing(situation, attempt.option.offer):
                times[key] = max(times.get(key, 0), attempt.ended_at or 0)
    for spare in situation.state.spares:
        if spare.ended not in (None, "cancelled") and (spare.ended_at or 0) >= since:
            times[spare.option.offer.key] = max(times.get(spare.option.offer.key, 0), spare.ended_at or 0)
    return times


def _lately_refused(situation: Situation) -> set[str]:
    since = situation.now - _BACKOFF_S[1]
    return {key for key, at in _refused_at(situation, since).items() if at >= since}


def _preferred(situation: Situation, options: Sequence[Option], remaining: float) -> list[Option]:
    spec, now = situation.spec, situation.now
    shaky = {
        attempt.option.offer.place
        for attempt in situation.recent_attempts
        if attempt.ended == "preempted" and now - (attempt.ended_at or 0) < _BURST_S
    }

    def score(option: Option) -> tuple[bool, float, float]:
        late = spec.deadline_at is not None and now + option.hours(remaining) * 3600 > spec.deadline_at
        value = market.cost_usd(option, remaining) if spec.optimize == "cost" else option.hours(remaining)
        penalty = _BURST_PENALTY if option.offer.spot and option.offer.place in shaky else 1.0
        return late, value * penalty, 0.0 if value else option.hours(remaining)

    return sorted(options, key=score)


def _shuns_spot(situation: Situation) -> bool:
    limit = _KILLS_BEFORE_ON_DEMAND.get(situation.spec.recipe.compute.market)
    return limit is not None and sum(map(lost_spot, fruitless(situation))) >= limit


def _why(situation: Situation, option: Option, options: Sequence[Option], remaining: float) -> str:
    if option.offer.traits.owned:
        return ""
    if not option.offer.spot and _shuns_spot(situation):
        return "on-demand, after repeated preemptions without progress"
    if not option.offer.spot and options[0].offer.spot:
        return "on-demand, since the cheaper spot offers are gone"
    return market.reason(option, situation.spec.recipe.compute, remaining)


def _within_budget(situation: Situation, option: Option, why: str, idle: Machine | None) -> Launch | Wait | Conclude:
    state = situation.state
    allowance_s = budget.worker_allowance_s(situation, option, state.checkpoint_step, idle)
    if allowance_s is None:
        return Launch(option, None, why, idle)
    needed_s = worthwhile_s(situation, option, idle)
    if allowance_s >= needed_s:
        return Launch(option, situation.now + allowance_s, why, idle)
    if any(machine.role == "worker" and machine != idle for machine in state.live_machines):
        return Wait("The rest of the budget is reserved for a machine whose deletion is not yet confirmed.")
    held_usd = budget.unseen_usd(state)
    held = f" {usd(held_usd)} of it is held back, since nobody saw when a machine went." if held_usd >= 0.01 else ""
    if (unread_usd := budget.unread_usd(state, situation.now)) >= 0.01:
        held += f" {usd(unread_usd)} of it is held back, since a price may have risen while nobody read it."
    return Conclude(
        "over_budget",
        f"The budget of {usd(situation.spec.budget_usd or 0)} allows no more. It pays for {duration(allowance_s)} of "
        f"{option.offer}, and a start is worth making only with {duration(needed_s)}.{held}",
    )


def worthwhile_s(situation: Situation, option: Option, idle: Machine | None) -> float:
    """The least allowance that pays for a start and some work."""
    attempts = situation.recent_attempts
    work_s = option.work_hours * 3600 * situation.remaining(situation.state.checkpoint_step)
    # The user has agreed to the first launch. A later one must repay its set-up.
    if setups_s := [attempt.setup_s for attempt in attempts if attempt.setup_s is not None]:
        return max(_MIN_ALLOWANCE_S, min(setups_s) + min(work_s, _WORTHWHILE_S))
    cut_short_s = [
        min((attempt.ended_at or 0) - attempt.started_at, budget.SLOWEST_START_S)
        for attempt in attempts
        if attempt.ended == "over_budget" and situation.state.machine(attempt.machine).gone_by is None
    ]
    return max([0 if idle else option.setup_hours * 3600, *cut_short_s]) + _MIN_ALLOWANCE_S


def _why_impossible(situation: Situation) -> str:
    reasons = [*_refusal_reasons(situation), *shortages.advice(situation.recent_attempts)]
    return "\n".join(["No way to run is left.", *reasons])


def _refusal_reasons(situation: Situation) -> list[str]:
    return list(dict.fromkeys(map(str, refusals.in_force(situation.state, situation.history))))[-_REASONS_SHOWN:]
