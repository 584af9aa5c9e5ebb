"""Make before break: prepare the next machine while the present one trains, and hand over at its last save.

The next machine is a spare. It has no attempt, and so writes no checkpoint, until the present attempt has ended.
"""

from dataclasses import replace

from orchestrator.messages.units import duration
from orchestrator.policy import budget, choice, health
from orchestrator.policy.actions import Action, Cut, End, Launch, Stop, TakeOver, Wait
from orchestrator.policy.observation import Situation
from orchestrator.runs.billing import ledger
from orchestrator.runs.records.layout import attempt_number
from orchestrator.runs.records.messages import SPARE_WAITS_S, StopReason
from orchestrator.runs.records.offers import Option
from orchestrator.runs.records.state import Attempt, Ending, RunState

# After these, the next attempt runs as the last one did.
_ROUTINE: tuple[Ending, ...] = ("preempted", "moved", "over_budget", "hung", "crashed")
_QUICK_TRIES = 3  # Spares of one attempt. Each further one waits twice as long as the one before.
_FIRST_REST_S = 600.0
_LEAST_START_S, _SLOW_START = 1800.0, 3.0  # A spare gets so long to be ready, or so many usual starts.
_STOP_S = 120.0  # For an order to stop to be read and answered, without the step and the save.
_FRESH_BEATS = 3
_SAVES_AHEAD = 3  # The last save, one in flight before it, and the restore.
_WARNED_PREMIUM = 1.3  # A warning is no notice, so the machine is kept unless another costs about the same.


def prepare(situation: Situation, attempt: Attempt, move: Stop | None) -> Action | None:
    """For a working attempt with no spare. `move` is what the market's rule asks for, if anything."""
    beat, option = attempt.beat, None
    if not beat:
        return move
    if beat.notice_at:
        option, why = _replacement(situation, attempt), "the provider has given notice"
    elif move and move.to:
        option, why = move.to, move.why
    elif beat.at_risk_since and not situation.spec.recipe.command:  # A script may have no save to hand over.
        option, why = _safer_spot(situation, attempt), "the provider warns that it may soon take this one"
    if option is None or _ends_first(situation, attempt, option):
        return None
    if situation.now < _rests_until(situation.state, attempt, spot=option.offer.spot):
        return None
    shares_hardware = option.offer.traits.owned and option.offer.place == attempt.option.offer.place
    return None if shares_hardware else _within_budget(situation, attempt, option, why)


def tend(situation: Situation, attempt: Attempt, spare: Attempt) -> Action | None:
    """Give the spare up, or once it is ready have the attempt make its last save."""
    now, beat, old = situation.now, spare.beat, attempt.beat
    if why := _unfit(situation, spare, attempt):
        return End("cancelled", why, spare=True)
    seen = replace(situation, signs=situation.spare_signs, probing=situation.spare_probing)
    if verdict := health.diagnose(seen, spare):
        return replace(verdict, spare=True) if isinstance(verdict, End) else verdict
    if beat and (beat.notice_at or (beat.at_risk_since and not (old and old.notice_at))):
        return End("preempted", "Its provider warns that it will be taken.", spare=True)
    if not (beat and beat.ready_at and old):
        usual_s = max(spare.option.setup_hours * 3600, attempt.setup_s or 0.0)
        if now - spare.started_at > (limit_s := max(_LEAST_START_S, _SLOW_START * usual_s)):
            return End("hung", f"It was not ready after {duration(limit_s)}.", spare=True)
        return None
    if situation.signs.stop or now - beat.at > _FRESH_BEATS * situation.pace.heartbeat_s:
        return None
    if not (old.notice_at or situation.remaining(attempt.step)):
        return End("cancelled", "The last step is done.", spare=True)
    ends_at = min(beat.ready_at + SPARE_WAITS_S, situation.state.machine(spare.machine).expires_at or float("inf"))
    if ends_at - now < _STOP_S and not old.notice_at:
        return End("cancelled", "It has waited for too long.", spare=True)
    reason: StopReason = "notice" if old.notice_at else "move"
    return Stop(reason, "The next machine is ready. This one saves and hands over.")


def settle(situation: Situation, spare: Attempt) -> TakeOver | End:
    """The attempt has ended, and the run has not. A spare that is still starting goes on as any attempt that starts."""
    last = situation.state.attempts[-1] if situation.state.attempts else None
    runs_alike = last and (last.ended in _ROUTINE or (last.ended == "failed" and last.cause != "disk"))
    why = _unfit(situation, spare, last) or (None if runs_alike else "It is not needed.")
    return End("cancelled", why, spare=True) if why else TakeOver()


def stopped_in_vain(situation: Situation, attempt: Attempt) -> bool:
    """It made its last save for a spare that was lost meanwhile, so its own machine can go on."""
    beat = attempt.beat
    if not (beat and beat.outcome and attempt.ended == "moved"):
        return False
    return situation.now - beat.at < situation.pace.self_removal_s / 2


def _unfit(situation: Situation, spare: Attempt, before: Attempt | None) -> str | None:
    machine = situation.state.machine(spare.machine)
    if situation.cancel or situation.state.verdict:
        return "It is not needed."
    if spare.prepared_for != situation.spec.digest:
        return "The run's settings have changed."
    follows = before and attempt_number(spare.id) == attempt_number(before.id) + 1
    return "Its records were lost." if not follows or machine.releasing or machine.gone_at else None


def _rests_until(state: RunState, attempt: Attempt, *, spot: bool) -> float:
    """Spares that keep failing only cost money. Lost spot machines must not hold up a deadline's on-demand one."""
    failed = [each for each in state.spares if each.started_at >= attempt.started_at and each.option.offer.spot == spot]
    if len(failed) < _QUICK_TRIES:
        return 0.0
    return (failed[-1].ended_at or 0.0) + _FIRST_REST_S * 2.0 ** min(len(failed) - _QUICK_TRIES, 10)


def _replacement(situation: Situation, attempt: Attempt) -> Option | None:
    """What would be rented had the machine gone when it was first warned, with all of its steps saved."""
    state, since = situation.state, attempt.beat.at_risk_since if attempt.beat else None
    ended = attempt.but(ended="preempted", ended_at=max(since or attempt.started_at, situation.now - _FIRST_REST_S))
    gone = state.machine(attempt.machine).but(billed_until=situation.now, gone_at=situation.now)
    after = state.but(
        attempts=(*state.attempts[:-1], ended),
        machines=tuple(gone if machine.name == gone.name else machine for machine in state.machines),
        checkpoint_step=attempt.step,
    )
    action = choice.next_launch(replace(situation, state=after), None)
    return action.option if isinstance(action, Launch) else None


def _safer_spot(situation: Situation, attempt: Attempt) -> Option | None:
    """A machine that is warned from its start must first have repaid that, or the run would do nothing but move."""
    if situation.now - attempt.started_at < 3 * (attempt.setup_s or 0.0):
        return None
    spec, offer, remaining = situation.spec, attempt.option.offer, situation.remaining(attempt.step)
    others = tuple(option for option in spec.options if option.offer.key != offer.key and not option.offer.lodging)
    option = _replacement(replace(situation, spec=spec.but(options=others)), attempt) if others else None
    planned = {each.offer.key: situation.priced(each).total_usd(remaining) for each in spec.options}
    alike = option and option.offer.spot and planned[option.offer.key] <= _WARNED_PREMIUM * planned.get(offer.key, 0.0)
    return option if alike else None


def _ends_first(situation: Situation, attempt: Attempt, option: Option) -> bool:
    """Whether the last step comes before the machine goes, or before another could take over."""
    beat, total = attempt.beat, situation.state.total_steps(situation.spec)
    if not (beat and beat.step_s and total):
        return False
    within_s = (beat.notice_at - situation.now) / 2 if beat.notice_at else option.setup_hours * 3600
    return (total - attempt.step) * beat.step_s <= within_s


def _within_budget(situation: Situation, attempt: Attempt, option: Option, why: str) -> Launch | Cut | Wait | None:
    """None if the budget cannot hold both machines for long enough."""
    machine, now = situation.state.machine(attempt.machine), situation.now
    allowance_s = budget.worker_allowance_s(situation, option, attempt.step)
    if allowance_s is None:
        return Launch(option, None, why, spare=True)
    needed_s, shared_s = choice.worthwhile_s(situation, option, None), budget.shared_s(situation, machine, option)
    launch = Launch(option, now + allowance_s, why, spare=True) if allowance_s >= needed_s else None
    needed_s += _SAVES_AHEAD * ((attempt.beat and attempt.beat.save_s) or 0.0)
    # A start cannot have its allowance extended, so it should get its fair share.
    if shared_s < needed_s or (launch and allowance_s >= min(shared_s / 2, budget.SLOWEST_START_S)):
        return launch
    if machine.cut_to:
        return Wait()
    # The worker takes the cost of its transfers off again.
    cut_to = now + shared_s + attempt.option.offer.allowance_s_for(ledger.transfer_usd(attempt))
    return Cut(machine, cut_to) if (machine.expires_at or 0.0) > cut_to + shared_s / 10 else launch
