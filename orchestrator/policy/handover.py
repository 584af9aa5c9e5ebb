"""Decides the steps of a handover: the next machine prepares while the present one trains, and then takes over.

Until it is promoted, the next machine is a standby. It writes no checkpoint before the present attempt has ended, so
checkpoints have one writer at a time.
"""

from dataclasses import replace

from orchestrator.messages.units import duration
from orchestrator.policy import budget, choice, health, queues
from orchestrator.policy.actions import Action, CutAllowance, End, Launch, PromoteStandby, Stop, Wait
from orchestrator.policy.observation import Observation
from orchestrator.runs.billing import ledger
from orchestrator.runs.jobs.base import Checkpointing
from orchestrator.runs.records.layout import attempt_number
from orchestrator.runs.records.messages import STANDBY_TIMEOUT_S, StopReason
from orchestrator.runs.records.offers import Candidate
from orchestrator.runs.records.state import Attempt, Ending, RunState

# After these endings the next attempt runs with the same settings, so a standby's preparation is still valid.
_ROUTINE_ENDINGS: tuple[Ending, ...] = ("preempted", "moved", "over_budget", "hung", "crashed")
_QUICK_TRIES = 3  # An attempt gets this many standbys without a wait. The wait then doubles with each further one.
_FIRST_BACKOFF_S = 600.0
# A standby must be ready within this time, or within this many usual starts if that is longer.
_MIN_READY_TIMEOUT_S, _SLOW_START_FACTOR = 1800.0, 3.0
_STOP_S = 120.0  # A worker needs this long to read and answer a request to stop, apart from its step and its save.
_FRESH_HEARTBEATS = 3  # A standby is relied on only if it was heard within this many heartbeat intervals.
_SAVES_PER_HANDOVER = 3  # A handover takes the time of this many saves: one in flight, the last one, and the restore.
# A mere warning may come to nothing, so a replacement may cost at most this many times as much.
_MAX_COST_FACTOR_AFTER_WARNING = 1.3


def begin_handover(observation: Observation, attempt: Attempt, move: Stop | None) -> Action | None:
    """Returns the action that begins a handover, if a working attempt with no standby should have one.

    `move` is the move that `choice.reconsider` asks for, if any.
    """
    heartbeat, candidate = attempt.heartbeat, None
    if not heartbeat:
        return move
    if heartbeat.notice_at and queues.is_cluster(attempt.candidate):  # The job goes back to the queue by itself.
        return None
    if heartbeat.notice_at:
        candidate, why = _replacement(observation, attempt), "the provider has given notice"
    elif move and move.to:
        candidate, why = move.to, move.why
    elif move_back := queues.move_back(observation, attempt):
        candidate, why = move_back.to, move_back.why
    elif heartbeat.at_risk_since and observation.spec.job.checkpointing is Checkpointing.ON_REQUEST:
        candidate, why = _safer_spot(observation, attempt), "the provider warns that it may soon take this one"
    if candidate is None or _job_ends_first(observation, attempt, candidate):
        return None
    if observation.now < _backoff_until(observation.state, attempt, candidate):
        return None
    shares_hardware = candidate.offer.capabilities.owned and candidate.offer.place == attempt.candidate.offer.place
    return None if shares_hardware else _launch_within_budget(observation, attempt, candidate, why)


def advance_handover(observation: Observation, attempt: Attempt, standby: Attempt) -> Action | None:
    """Gives up a standby that is of no use, or tells the attempt to save and stop once the standby is ready."""
    now, heartbeat, active_heartbeat = observation.now, standby.heartbeat, attempt.heartbeat
    if why := _why_unusable(observation, standby, attempt):
        return End("cancelled", why, standby=True)
    standby_observation = replace(
        observation, liveness=observation.standby_liveness, probing=observation.standby_probing
    )
    if diagnosis := health.diagnose(standby_observation, standby):
        return replace(diagnosis, standby=True) if isinstance(diagnosis, End) else diagnosis
    if why := _why_cluster_changes_plan(observation, attempt, standby):
        return End("cancelled", why, standby=True)
    if standby.is_queued:
        return None
    if heartbeat and (
        heartbeat.notice_at or (heartbeat.at_risk_since and not (active_heartbeat and active_heartbeat.notice_at))
    ):
        return End("preempted", "Its provider warns that it will be taken.", standby=True)
    if not (heartbeat and heartbeat.ready_at and active_heartbeat):
        usual_s = max(standby.candidate.setup_hours * 3600, attempt.setup_s or 0.0)
        limit_s = max(_MIN_READY_TIMEOUT_S, _SLOW_START_FACTOR * usual_s)
        if now - standby.started_at - standby.queued_s > limit_s:
            return End("hung", f"It was not ready after {duration(limit_s)}.", standby=True)
        return None
    if observation.liveness.stop or now - heartbeat.at > _FRESH_HEARTBEATS * observation.timeouts.heartbeat_s:
        return None
    if not (active_heartbeat.notice_at or observation.remaining(attempt.step)):
        return End("cancelled", "The last step is done.", standby=True)
    ends_at = min(
        heartbeat.ready_at + STANDBY_TIMEOUT_S, observation.state.machine(standby.machine).expires_at or float("inf")
    )
    if ends_at - now < _STOP_S and not active_heartbeat.notice_at:
        return End("cancelled", "It has waited for too long.", standby=True)
    reason: StopReason = "notice" if active_heartbeat.notice_at else "move"
    return Stop(reason, "The next machine is ready. This one saves and hands over.")


def promote_or_give_up(observation: Observation, standby: Attempt) -> PromoteStandby | End:
    """Promotes the standby or gives it up, after the attempt has ended and the run has not.

    A standby that is still starting is promoted too, and goes on like any attempt that is starting.
    """
    last = observation.state.attempts[-1] if observation.state.attempts else None
    runs_alike = last and (last.ended in _ROUTINE_ENDINGS or (last.ended == "failed" and last.cause != "disk"))
    why = _why_unusable(observation, standby, last) or (None if runs_alike else "It is not needed.")
    return End("cancelled", why, standby=True) if why else PromoteStandby()


def stopped_for_lost_standby(observation: Observation, attempt: Attempt) -> bool:
    """Returns whether the attempt just stopped for a standby that was then lost, so that its machine can go on."""
    heartbeat = attempt.heartbeat
    if not (heartbeat and heartbeat.outcome and attempt.ended == "moved"):
        return False
    return observation.now - heartbeat.at < observation.timeouts.self_removal_s / 2


def _why_unusable(observation: Observation, standby: Attempt, before: Attempt | None) -> str | None:
    """Returns why the standby cannot follow the attempt `before`, or None if it can."""
    machine = observation.state.machine(standby.machine)
    if observation.cancel or observation.state.verdict:
        return "It is not needed."
    if standby.prepared_for != observation.spec.digest:
        return "The run's settings have changed."
    follows = before and attempt_number(standby.id) == attempt_number(before.id) + 1
    return "Its records were lost." if not follows or machine.is_ending else None


def _why_cluster_changes_plan(observation: Observation, attempt: Attempt, standby: Attempt) -> str | None:
    """Returns why a move to a cluster, or out of its queue, is no longer wanted. Returns None if it still is."""
    if not attempt.heartbeat or observation.liveness.stop:
        return None
    if queues.is_cluster(attempt.candidate):
        has_room_now = attempt.heartbeat.started_at > standby.started_at
        return "The cluster has room after all." if has_room_now else None
    if not queues.is_cluster(standby.candidate):
        return None
    if attempt.heartbeat.notice_at:
        replacement = _replacement(observation, attempt) if standby.is_queued else None
        return "The run cannot wait for it." if replacement and not queues.is_cluster(replacement) else None
    is_worthwhile = queues.repays_move(observation, attempt, standby.candidate)
    return None if is_worthwhile else "Going back would no longer pay, or no longer meet the deadline."


def _backoff_until(state: RunState, attempt: Attempt, candidate: Candidate) -> float:
    """Returns until when no further standby is launched, since standbys that keep failing only cost money.

    Spot, on-demand and clusters count separately, so that lost spot machines do not delay the on-demand one that a
    deadline needs.
    """
    kind = candidate.offer.spot, queues.is_cluster(candidate)
    failed = [
        standby
        for standby in state.standbys
        if standby.started_at >= attempt.started_at
        and (standby.candidate.offer.spot, queues.is_cluster(standby.candidate)) == kind
    ]
    if len(failed) < _QUICK_TRIES:
        return 0.0
    return (failed[-1].ended_at or 0.0) + _FIRST_BACKOFF_S * 2.0 ** min(len(failed) - _QUICK_TRIES, 10)


def _replacement(observation: Observation, attempt: Attempt) -> Candidate | None:
    """Returns what would be rented if the machine had gone at its first warning, with all of its steps saved."""
    state, since = observation.state, attempt.heartbeat.at_risk_since if attempt.heartbeat else None
    ended = attempt.replace(
        ended="preempted", ended_at=max(since or attempt.started_at, observation.now - _FIRST_BACKOFF_S)
    )
    gone = state.machine(attempt.machine).replace(billed_until=observation.now, gone_at=observation.now)
    after = state.with_machine(gone).replace(attempts=(*state.attempts[:-1], ended), checkpoint_step=attempt.step)
    action = queues.next_launch(replace(observation, state=after), None)
    return action.candidate if isinstance(action, Launch) else None


def _safer_spot(observation: Observation, attempt: Attempt) -> Candidate | None:
    """Returns another spot candidate of about the same cost, to replace a machine that has a preemption warning.

    The machine must first have run long enough to repay its start. Otherwise, where every machine is warned from the
    start, the run would do nothing but move.
    """
    if observation.now - attempt.started_at < 3 * (attempt.setup_s or 0.0):
        return None
    spec, offer, remaining = observation.spec, attempt.candidate.offer, observation.remaining(attempt.step)
    others = tuple(
        candidate
        for candidate in spec.candidates
        if candidate.offer.key != offer.key and not candidate.offer.capabilities.shared
    )
    candidate = _replacement(replace(observation, spec=spec.replace(candidates=others)), attempt) if others else None
    total_usd_by_key = {other.offer.key: observation.priced(other).total_usd(remaining) for other in spec.candidates}
    is_comparable = (
        candidate
        and candidate.offer.spot
        and total_usd_by_key[candidate.offer.key]
        <= _MAX_COST_FACTOR_AFTER_WARNING * total_usd_by_key.get(offer.key, 0.0)
    )
    return candidate if is_comparable else None


def _job_ends_first(observation: Observation, attempt: Attempt, candidate: Candidate) -> bool:
    """Returns whether the job will end before its machine is preempted, or before another could take over."""
    heartbeat, total = attempt.heartbeat, observation.state.total_steps(observation.spec)
    if not (heartbeat and heartbeat.step_s and total):
        return False
    within_s = (heartbeat.notice_at - observation.now) / 2 if heartbeat.notice_at else candidate.setup_hours * 3600
    return (total - attempt.step) * heartbeat.step_s <= within_s


def _launch_within_budget(
    observation: Observation, attempt: Attempt, candidate: Candidate, why: str
) -> Launch | CutAllowance | Wait | None:
    """Returns the standby's launch, or first the cut of the present allowance that pays for it.

    Returns None if the budget cannot pay for both machines for long enough.
    """
    machine, now = observation.state.machine(attempt.machine), observation.now
    allowance_s = budget.worker_allowance_s(observation, candidate, attempt.step)
    if allowance_s is None:
        return Launch(candidate, None, why, standby=True)
    needed_s = choice.min_worthwhile_allowance_s(observation, candidate, None)
    both_s = budget.overlap_allowance_s(observation, machine, candidate)
    launch = Launch(candidate, now + allowance_s, why, standby=True) if allowance_s >= needed_s else None
    needed_s += _SAVES_PER_HANDOVER * ((attempt.heartbeat and attempt.heartbeat.save_s) or 0.0)
    # An allowance cannot be extended while its machine is starting, so the standby needs a fair share from the outset.
    if both_s < needed_s or (launch and allowance_s >= min(both_s / 2, budget.SLOWEST_START_S)):
        return launch
    if machine.cut_to:
        return Wait()
    # The cost of the worker's transfers is added here, because the worker subtracts it from its allowance.
    cut_to = now + both_s + attempt.candidate.offer.allowance_s_for(ledger.transfer_usd(attempt))
    return CutAllowance(machine, cut_to) if (machine.expires_at or 0.0) > cut_to + both_s / 10 else launch
