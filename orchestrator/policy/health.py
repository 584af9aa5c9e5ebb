"""Judges whether an attempt or a standby is alive, lost, hung or over."""

from orchestrator.messages.units import duration
from orchestrator.policy.actions import End, Probe
from orchestrator.policy.observation import Observation
from orchestrator.runs.records.machines import Presence
from orchestrator.runs.records.state import ENDINGS_BY_STOP_REASON, Attempt, ending_of

# After an ending with one of these messages, a job at a cluster has a further allocation coming, or may have.
REQUEUED, OUT_OF_REACH = "The cluster has put the job back in its queue.", "Neither the job nor its cluster answers."
_STOP_GRACE_S = 120.0  # A worker gets this long to stop, on top of the time for its steps and saves.
_STALL_GRACE_S = 120.0  # The supervisor waits this much longer than the worker, which can say more about a hang.
# A cluster is asked about a waiting job ever more rarely, since many users share its scheduler.
_QUEUE_PROBE_SHARE, _LONGEST_QUEUE_PROBE_S = 0.1, 60.0


def diagnose(observation: Observation, attempt: Attempt) -> End | Probe | None:
    """Returns the attempt's end if it is over, a probe if it has been silent, or None if all is well."""
    heartbeat, liveness, now = attempt.heartbeat, observation.liveness, observation.now
    if heartbeat and heartbeat.outcome:
        return End(ending_of(heartbeat.outcome), heartbeat.outcome.message)
    machine = observation.state.machine(attempt.machine)
    launching = attempt.machine in observation.launching
    if machine.has_expired(now) and (launching or not heartbeat):
        return _end_for_expiry(attempt)
    if launching:
        return None
    if lost := _end_if_lost(observation, attempt):
        return lost
    if heartbeat and machine.has_expired(now) and (liveness.presence or machine.has_expired(heartbeat.at)):
        return _end_for_expiry(attempt)  # The machine still exists, so its watchdog is not working.
    queued_s = now - attempt.started_at if attempt.is_queued else 0.0
    pause_s = max(observation.timeouts.probe_after_s, min(_QUEUE_PROBE_SHARE * queued_s, _LONGEST_QUEUE_PROBE_S))
    if not observation.probing and now - max(liveness.heard_at, liveness.probed_at) >= pause_s:
        return Probe(machine)
    if (
        liveness.stop
        and heartbeat
        and now - liveness.stop_at > _STOP_GRACE_S + 3 * ((heartbeat.save_s or 600) + (heartbeat.step_s or 0))
    ):
        return End(ENDINGS_BY_STOP_REASON.get(liveness.stop, "preempted"), "The worker did not stop in time.")
    stall_s = observation.spec.recipe.limits.stall_minutes * 60 + _STALL_GRACE_S
    # A worker that answers probes but cannot reach the store has a limit of its own.
    silent_s = observation.spec.recipe.checkpoint.max_unsaved_minutes * 60 + _STALL_GRACE_S if heartbeat else stall_s
    if liveness.heard_at - liveness.progressed_at > stall_s or liveness.probed_at - liveness.heard_at > silent_s:
        return End("hung", f"No progress for {duration(now - liveness.progressed_at)}.")
    return None


def _end_for_expiry(attempt: Attempt) -> End:
    """Returns the end of an attempt whose machine's allowance has run out."""
    return End("over_budget", "" if attempt.heartbeat else "The machine was still starting.")


def _end_if_lost(observation: Observation, attempt: Attempt) -> End | None:
    """Returns the attempt's end if a probe shows that its machine or worker is gone. Silence alone is not enough."""
    liveness, machine = observation.liveness, observation.state.machine(attempt.machine)
    expired = machine.has_expired(observation.now)
    if liveness.presence is Presence.CANCELLED:
        return End("cancelled", liveness.reason)
    if liveness.presence is Presence.QUEUED and attempt.heartbeat:
        return End("preempted", REQUEUED)
    if liveness.presence in (Presence.GONE, Presence.STOPPED):
        if attempt.heartbeat is None and machine.billed_from is None:
            return End("launch_failed", "The launch was interrupted.")
        if expired and attempt.heartbeat and attempt.heartbeat.at >= (machine.expires_at or 0) - _STOP_GRACE_S:
            return End("over_budget", "The machine's allowance ended.")
        return End("preempted")
    if liveness.presence is Presence.IDLE:
        if attempt.heartbeat is None:
            where = f" Its output is in {machine.handle['log']}." if "log" in machine.handle else ""
            return End("launch_failed", liveness.reason or f"The worker ended before its first heartbeat.{where}")
        return End("preempted", "The worker died.")
    notice_has_passed = (
        attempt.heartbeat and attempt.heartbeat.notice_at and liveness.probed_at > attempt.heartbeat.notice_at
    )
    unanswered_s = liveness.probed_at - liveness.answered_at
    if liveness.presence is Presence.UNREACHABLE and (
        notice_has_passed or unanswered_s >= observation.timeouts.lost_after_s
    ):
        return End("preempted", OUT_OF_REACH if machine.offer.queue else "The machine stopped answering.")
    return None
