"""Decides how long a run waits in a cluster's queue, when it moves to the cloud, and when it comes back."""

import math
from dataclasses import replace

from orchestrator.messages.units import utc_time
from orchestrator.policy import auto_steps, budget, carry_over, choice, health
from orchestrator.policy.actions import Conclude, End, Launch, Requeue, Stop, Wait
from orchestrator.policy.observation import Observation
from orchestrator.runs import requeue
from orchestrator.runs.records.machines import Machine, MachinePhase, Presence
from orchestrator.runs.records.offers import Candidate
from orchestrator.runs.records.state import Attempt

# The work may take this many times its estimate, which is the upper end of a plan's range.
_ESTIMATED_MARGIN, _MEASURED_MARGIN = 1.4, 1.1
_LEAST_WAIT_S = 30.0  # A scheduler needs about this long to start a job for which it has room.
_MAX_FAULTS = 3  # After this many failures in a row at clusters, other machines are tried too.
_LEAST_SAVING_SHARE = 0.1  # A move back must save this share of what staying would cost.
_BURST_REASON = "the deadline allows no more waiting"
_LEFT = End("moved", f"{_BURST_REASON.capitalize()}.")
_REFUSED_S = 1800.0  # For this long after a cloud has refused a launch, no place in a queue is given up on trust.


def is_cluster(candidate: Candidate) -> bool:
    return candidate.offer.capabilities.queued


def _is_elsewhere(candidate: Candidate) -> bool:
    return not is_cluster(candidate)


def is_routine(attempt: Attempt) -> bool:
    """Returns whether an attempt at a cluster ended in a way that says nothing against the cluster or the job."""
    return is_cluster(attempt.candidate) and attempt.ended in ("preempted", "moved", "out_of_memory")


def requeue_action(observation: Observation) -> Requeue | None:
    """Returns the action that follows a job into its next allocation, if its last attempt ended so that it has one."""
    state = observation.state
    last = state.attempts[-1] if state.attempts else None
    if not (last and last.heartbeat and last.ended in requeue.REQUEUED_ENDINGS and is_cluster(last.candidate)):
        return None
    is_over = last.heartbeat.outcome or last.message in (health.REQUEUED, health.OUT_OF_REACH)
    is_wanted = not (state.verdict or state.standby or state.machine(last.machine).is_ending)
    return Requeue(last) if is_over and is_wanted and requeue.goes_on(last.heartbeat) else None


def next_launch(observation: Observation, idle: Machine | None) -> Launch | Wait | Conclude:
    """Returns what `choice.next_launch` does, but holds to a cluster while the deadline allows, and no longer.

    So a login node that is away for a minute costs no money.
    """
    if not any(map(is_cluster, observation.spec.candidates)):
        return choice.next_launch(observation, idle)
    remaining = observation.remaining(observation.state.checkpoint_step)
    best = next(iter(choice.preferred_candidates(observation, remaining)), None)
    if not (best and is_cluster(best)):
        return choice.next_launch(observation, idle)
    since = choice.searching_since(observation)
    at_clusters = [attempt for attempt in observation.recent_attempts if is_cluster(attempt.candidate)]
    if observation.now >= leave_at(observation, best, since):
        has_left = any(attempt.ended == "moved" for attempt in at_clusters)
        action = choice.next_launch(observation, idle, only=_is_elsewhere) if has_left else None
        return action if isinstance(action, Launch) else choice.next_launch(observation, idle)
    faults = sum(
        is_cluster(attempt.candidate) and not is_routine(attempt)
        for attempt in choice.attempts_without_progress(observation)
    )
    if faults < _MAX_FAULTS and observation.now - since < observation.spec.recipe.limits.capacity_wait_hours * 3600:
        action = choice.next_launch(observation, idle, only=lambda candidate: candidate.offer.capabilities.shared)
        if not isinstance(action, Conclude):
            return action
    return choice.next_launch(observation, idle)


def leave_at(observation: Observation, cluster: Candidate, since: float) -> float:
    """Returns the time at which a run that has waited from `since` must leave the queue. It may be infinite.

    That is the last safe start on the cheapest machine that the budget pays for, preferring one that cannot be
    preempted. If no such machine could meet the deadline, the run stays for as long as the cluster still could.
    """
    deadline_at, remaining = observation.spec.deadline_at, observation.remaining(observation.state.checkpoint_step)
    if deadline_at is None:
        return math.inf
    unspent_usd = budget.unspent_usd(observation)
    fallbacks = [
        (candidate, share)
        for candidate in choice.preferred_candidates(observation, remaining)
        if _is_elsewhere(candidate)
        and (share := _funded_share(observation, candidate, remaining)) >= 0
        and candidate.total_usd(share) <= unspent_usd
    ]
    if not fallbacks:
        return math.inf
    fallbacks.sort(key=lambda fallback: (fallback[0].offer.spot, fallback[0].total_usd(fallback[1])))
    safe_starts = [deadline_at - _cautious_s(candidate, share) for candidate, share in fallbacks]
    if safe_start := next((start for start in safe_starts if start >= since), None):
        return safe_start
    if observation.spec.recipe.train.has_auto_steps or any(
        since + candidate.hours(share) * 3600 <= deadline_at for candidate, share in fallbacks
    ):
        return since
    return deadline_at - cluster.hours(remaining) * 3600


def _funded_share(observation: Observation, candidate: Candidate, remaining: float) -> float:
    """Returns the share of the job that the machine would train with no deadline. Only `steps: auto` can train less."""
    if not observation.spec.recipe.train.has_auto_steps:
        return remaining
    return min(remaining, replace(auto_steps.LimitsLeft.of(observation), seconds=math.inf).share_on(candidate))


def _cautious_s(candidate: Candidate, remaining: float) -> float:
    """Returns the time to allow for the rest of the job, if it is slower than planned and one start fails."""
    margin = _MEASURED_MARGIN if candidate.measured else _ESTIMATED_MARGIN
    return (candidate.hours(remaining * margin) + candidate.setup_hours) * 3600


def wait_or_leave(observation: Observation, attempt: Attempt) -> Launch | End | Wait:
    """Returns the next action for an attempt that has no allocation yet."""
    state, now, candidate = observation.state, observation.now, attempt.candidate
    machine = state.machine(attempt.machine)
    if state.standby:
        is_created = state.machine(state.standby.machine).phase in (MachinePhase.STARTING, MachinePhase.RUNNING)
        return _LEFT if is_created else Wait()
    if observation.liveness.presence not in (Presence.QUEUED, Presence.UNREACHABLE):
        return Wait()
    since = max(machine.queued_at or now, attempt.took_over_at or 0)
    # A cluster that had room at the launch is given the time that the plan allowed for the start.
    is_expected = attempt is state.attempts[0] and not candidate.offer.is_busy
    least_wait_s = _LEAST_WAIT_S + is_expected * candidate.setup_hours * 3600
    leaves_at = max(leave_at(observation, candidate, since), since + least_wait_s)
    if leaves_at == math.inf:
        is_late = now + candidate.hours(observation.remaining(attempt.step)) * 3600 > (
            observation.spec.deadline_at or math.inf
        )
        text = "the deadline will be missed in the queue, and no other machine is to be had within the budget."
        return Wait(text, kind="warning") if is_late else Wait()
    if now < leaves_at:
        return Wait(f"If the job is still waiting at {utc_time(leaves_at)}, the run moves, to meet its deadline.")
    return _leave(observation, attempt, since)


def _leave(observation: Observation, attempt: Attempt, since: float) -> Launch | End | Wait:
    """Returns the action that takes a waiting attempt to another machine, or a wait if none can be had now.

    The job keeps its place in the queue until that machine exists, since the cloud may have no capacity either. It
    gives its place up first only if the machine needs the part of the budget that is reserved for the job.
    """
    state = observation.state
    after = state.replace(attempts=(*state.attempts[:-1], attempt.replace(ended="moved", ended_at=since)))
    launch = choice.next_launch(replace(observation, state=after), None, only=_is_elsewhere)
    if isinstance(launch, Launch):
        return replace(launch, why=_BURST_REASON, standby=True)
    released = after.with_machine(state.machine(attempt.machine).confirmed_gone(observation.now))
    launch = choice.next_launch(replace(observation, state=released), None, only=_is_elsewhere)
    was_refused = any(refusal.at >= observation.now - _REFUSED_S for refusal in state.refusals)
    return _LEFT if isinstance(launch, Launch) and not was_refused else Wait()


def move_back(observation: Observation, attempt: Attempt) -> Stop | None:
    """Returns a move from a rented machine to a cluster, if that would repay the move and meet the deadline.

    The cluster's job waits in the queue as a standby, so the move takes place only once the cluster has room.
    """
    if not (_may_move_back(observation, attempt) and any(map(is_cluster, observation.spec.candidates))):
        return None
    clusters = filter(
        is_cluster, choice.preferred_candidates(observation, observation.remaining(attempt.step), skip_refused=True)
    )
    cluster = next((candidate for candidate in clusters if repays_move(observation, attempt, candidate)), None)
    return Stop("move", "the run goes back when the cluster has room", cluster) if cluster else None


def _may_move_back(observation: Observation, attempt: Attempt) -> bool:
    """Returns whether the attempt is on a rented machine, in a run of fixed length that is planned for cost."""
    spec = observation.spec
    return not (
        attempt.candidate.offer.capabilities.owned or spec.optimize != "cost" or spec.recipe.train.has_auto_steps
    )


def repays_move(observation: Observation, attempt: Attempt, cluster: Candidate) -> bool:
    """Returns whether the rest of the job is clearly cheaper on the cluster, even if the run has to rent once more."""
    spec, remaining = observation.spec, observation.remaining(attempt.step)
    if not _may_move_back(observation, attempt):
        return False
    current = observation.priced(attempt.candidate)
    current = current.replace(work_hours=carry_over.measured_hours(spec, attempt) or current.work_hours)
    stay_usd = current.replace(setup_hours=0, fixed_usd=0).total_usd(remaining)
    move_usd = current.transfer_usd(up_gb=current.checkpoint_gb) + cluster.transfer_usd(down_gb=current.checkpoint_gb)
    move_usd += current.offer.total_usd_per_hour * (current.setup_hours + cluster.setup_hours)
    ends_at = observation.now + _cautious_s(cluster, remaining) + current.setup_hours * 3600
    return cluster.total_usd(remaining) + move_usd <= (1 - _LEAST_SAVING_SHARE) * stay_usd and ends_at <= (
        spec.deadline_at or math.inf
    )
