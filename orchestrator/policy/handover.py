"""Make before break: prepare the next machine while the present one trains, and hand over at its last save.

The next machine is a spare. It has no attempt, and so writes no checkpoint, until the present attempt has ended.
"""

from dataclasses import replace

from orchestrator.messages.units import duration
from orchestrator.policy import budget, choice, health
from orchestrator.policy.actions import Action, Cut, End, Launch, Stop, TakeOver, Wait
from orchestrator.policy.observation import Observation
from orchestrator.runs.billing import ledger
from orchestrator.runs.jobs.base import Checkpointing
from orchestrator.runs.records.layout import attempt_number
from orchestrator.runs.records.messages import STANDBY_TIMEOUT_S, StopReason
from orchestrator.runs.records.offers import Candidate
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


def prepare(observation: Observation, attempt: Attempt, move: Stop | None) -> Action | None:
    """For a working attempt with no spare. `move` is what the market's rule asks for, if anything."""
    heartbeat, candidate = attempt.heartbeat, None
    if not heartbeat:
        return move
    if heartbeat.notice_at:
        candidate, why = _replacement(observation, attempt), "the provider has given notice"
    elif move and move.to:
        candidate, why = move.to, move.why
    elif heartbeat.at_risk_since and observation.spec.job.checkpointing is Checkpointing.ON_REQUEST:
        candidate, why = _safer_spot(observation, attempt), "the provider warns that it may soon take this one"
    if candidate is None or _ends_first(observation, attempt, candidate):
        return None
    if observation.now < _rests_until(observation.state, attempt, spot=candidate.offer.spot):
        return None
    shares_hardware = candidate.offer.capabilities.owned and candidate.offer.place == attempt.candidate.offer.place
    return None if shares_hardware else _within_budget(observation, attempt, candidate, why)


def tend(observation: Observation, attempt: Attempt, standby: Attempt) -> Action | None:
    """Give the spare up, or once it is ready have the attempt make its last save."""
    now, heartbeat, old = observation.now, standby.heartbeat, attempt.heartbeat
    if why := _unfit(observation, standby, attempt):
        return End("cancelled", why, standby=True)
    seen = replace(observation, liveness=observation.standby_liveness, probing=observation.standby_probing)
    if verdict := health.diagnose(seen, standby):
        return replace(verdict, standby=True) if isinstance(verdict, End) else verdict
    if heartbeat and (heartbeat.notice_at or (heartbeat.at_risk_since and not (old and old.notice_at))):
        return End("preempted", "Its provider warns that it will be taken.", standby=True)
    if not (heartbeat and heartbeat.ready_at and old):
        usual_s = max(standby.candidate.setup_hours * 3600, attempt.setup_s or 0.0)
        if now - standby.started_at > (limit_s := max(_LEAST_START_S, _SLOW_START * usual_s)):
            return End("hung", f"It was not ready after {duration(limit_s)}.", standby=True)
        return None
    if observation.liveness.stop or now - heartbeat.at > _FRESH_BEATS * observation.timeouts.heartbeat_s:
        return None
    if not (old.notice_at or observation.remaining(attempt.step)):
        return End("cancelled", "The last step is done.", standby=True)
    ends_at = min(
        heartbeat.ready_at + STANDBY_TIMEOUT_S, observation.state.machine(standby.machine).expires_at or float("inf")
    )
    if ends_at - now < _STOP_S and not old.notice_at:
        return End("cancelled", "It has waited for too long.", standby=True)
    reason: StopReason = "notice" if old.notice_at else "move"
    return Stop(reason, "The next machine is ready. This one saves and hands over.")


def settle(observation: Observation, standby: Attempt) -> TakeOver | End:
    """The attempt has ended, and the run has not. A spare that is still starting goes on as any attempt that starts."""
    last = observation.state.attempts[-1] if observation.state.attempts else None
    runs_alike = last and (last.ended in _ROUTINE or (last.ended == "failed" and last.cause != "disk"))
    why = _unfit(observation, standby, last) or (None if runs_alike else "It is not needed.")
    return End("cancelled", why, standby=True) if why else TakeOver()


def stopped_in_vain(observation: Observation, attempt: Attempt) -> bool:
    """It made its last save for a spare that was lost meanwhile, so its own machine can go on."""
    heartbeat = attempt.heartbeat
    if not (heartbeat and heartbeat.outcome and attempt.ended == "moved"):
        return False
    return observation.now - heartbeat.at < observation.timeouts.self_removal_s / 2


def _unfit(observation: Observation, standby: Attempt, before: Attempt | None) -> str | None:
    machine = observation.state.machine(standby.machine)
    if observation.cancel or observation.state.verdict:
        return "It is not needed."
    if standby.prepared_for != observation.spec.digest:
        return "The run's settings have changed."
    follows = before and attempt_number(standby.id) == attempt_number(before.id) + 1
    return "Its records were lost." if not follows or machine.is_ending else None


def _rests_until(state: RunState, attempt: Attempt, *, spot: bool) -> float:
    """Spares that keep failing only cost money. Lost spot machines must not hold up a deadline's on-demand one."""
    failed = [
        each for each in state.standbys if each.started_at >= attempt.started_at and each.candidate.offer.spot == spot
    ]
    if len(failed) < _QUICK_TRIES:
        return 0.0
    return (failed[-1].ended_at or 0.0) + _FIRST_REST_S * 2.0 ** min(len(failed) - _QUICK_TRIES, 10)


def _replacement(observation: Observation, attempt: Attempt) -> Candidate | None:
    """What would be rented had the machine gone when it was first warned, with all of its steps saved."""
    state, since = observation.state, attempt.heartbeat.at_risk_since if attempt.heartbeat else None
    ended = attempt.replace(
        ended="preempted", ended_at=max(since or attempt.started_at, observation.now - _FIRST_REST_S)
    )
    gone = state.machine(attempt.machine).replace(billed_until=observation.now, gone_at=observation.now)
    after = state.replace(
        attempts=(*state.attempts[:-1], ended),
        machines=tuple(gone if machine.name == gone.name else machine for machine in state.machines),
        checkpoint_step=attempt.step,
    )
    action = choice.next_launch(replace(observation, state=after), None)
    return action.candidate if isinstance(action, Launch) else None


def _safer_spot(observation: Observation, attempt: Attempt) -> Candidate | None:
    """A machine that is warned from its start must first have repaid that, or the run would do nothing but move."""
    if observation.now - attempt.started_at < 3 * (attempt.setup_s or 0.0):
        return None
    spec, offer, remaining = observation.spec, attempt.candidate.offer, observation.remaining(attempt.step)
    others = tuple(
        candidate
        for candidate in spec.candidates
        if candidate.offer.key != offer.key and not candidate.offer.capabilities.shared
    )
    candidate = _replacement(replace(observation, spec=spec.replace(candidates=others)), attempt) if others else None
    planned = {each.offer.key: observation.priced(each).total_usd(remaining) for each in spec.candidates}
    alike = (
        candidate
        and candidate.offer.spot
        and planned[candidate.offer.key] <= _WARNED_PREMIUM * planned.get(offer.key, 0.0)
    )
    return candidate if alike else None


def _ends_first(observation: Observation, attempt: Attempt, candidate: Candidate) -> bool:
    """Whether the last step comes before the machine goes, or before another could take over."""
    heartbeat, total = attempt.heartbeat, observation.state.total_steps(observation.spec)
    if not (heartbeat and heartbeat.step_s and total):
        return False
    within_s = (heartbeat.notice_at - observation.now) / 2 if heartbeat.notice_at else candidate.setup_hours * 3600
    return (total - attempt.step) * heartbeat.step_s <= within_s


def _within_budget(
    observation: Observation, attempt: Attempt, candidate: Candidate, why: str
) -> Launch | Cut | Wait | None:
    """None if the budget cannot hold both machines for long enough."""
    machine, now = observation.state.machine(attempt.machine), observation.now
    allowance_s = budget.worker_allowance_s(observation, candidate, attempt.step)
    if allowance_s is None:
        return Launch(candidate, None, why, standby=True)
    needed_s, shared_s = (
        choice.worthwhile_s(observation, candidate, None),
        budget.shared_s(observation, machine, candidate),
    )
    launch = Launch(candidate, now + allowance_s, why, standby=True) if allowance_s >= needed_s else None
    needed_s += _SAVES_AHEAD * ((attempt.heartbeat and attempt.heartbeat.save_s) or 0.0)
    # A start cannot have its allowance extended, so it should get its fair share.
    if shared_s < needed_s or (launch and allowance_s >= min(shared_s / 2, budget.SLOWEST_START_S)):
        return launch
    if machine.cut_to:
        return Wait()
    # The worker takes the cost of its transfers off again.
    cut_to = now + shared_s + attempt.candidate.offer.allowance_s_for(ledger.transfer_usd(attempt))
    return Cut(machine, cut_to) if (machine.expires_at or 0.0) > cut_to + shared_s / 10 else launch
