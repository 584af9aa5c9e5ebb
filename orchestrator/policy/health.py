"""Judge an attempt, or a spare: alive, lost, hung or over."""

from orchestrator.messages.units import duration
from orchestrator.policy.actions import End, Probe
from orchestrator.policy.observation import Observation
from orchestrator.runs.records.machines import Presence
from orchestrator.runs.records.messages import Outcome
from orchestrator.runs.records.state import Attempt, Ending

_STOPS: dict[str | None, Ending] = {"cancel": "cancelled", "budget": "over_budget", "move": "moved"}
_STOP_GRACE_S = 120.0  # On top of the measured step and save.
_STALL_GRACE_S = 120.0  # The worker watches itself first, and can say more about a hang.


def diagnose(observation: Observation, attempt: Attempt) -> End | Probe | None:
    heartbeat, liveness, now = attempt.heartbeat, observation.liveness, observation.now
    if heartbeat and heartbeat.outcome:
        return End(ending_of(heartbeat.outcome), heartbeat.outcome.message)
    machine = observation.state.machine(attempt.machine)
    launching = attempt.machine in observation.launching
    if machine.has_expired(now) and (launching or not heartbeat):
        return _expired(attempt)
    if launching:
        return None
    if lost := _lost(observation, attempt):
        return lost
    if heartbeat and machine.has_expired(now) and (liveness.presence or machine.has_expired(heartbeat.at)):
        return _expired(attempt)  # It is still there, so it has no watchdog that works.
    timeouts = observation.timeouts
    if not observation.probing and now - max(liveness.heard_at, liveness.probed_at) >= timeouts.probe_after_s:
        return Probe(machine)
    if (
        liveness.stop
        and heartbeat
        and now - liveness.stop_at > _STOP_GRACE_S + 3 * ((heartbeat.save_s or 600) + (heartbeat.step_s or 0))
    ):
        return End(_STOPS.get(liveness.stop, "preempted"), "The worker did not stop in time.")
    stall_s = observation.spec.recipe.limits.stall_minutes * 60 + _STALL_GRACE_S
    # A worker that answers probes but cannot reach the store has a limit of its own.
    silent_s = observation.spec.recipe.checkpoint.max_unsaved_minutes * 60 + _STALL_GRACE_S if heartbeat else stall_s
    if liveness.heard_at - liveness.progressed_at > stall_s or liveness.probed_at - liveness.heard_at > silent_s:
        return End("hung", f"No progress for {duration(now - liveness.progressed_at)}.")
    return None


def _expired(attempt: Attempt) -> End:
    return End("over_budget", "" if attempt.heartbeat else "The machine was still starting.")


def ending_of(outcome: Outcome) -> Ending:
    match outcome.kind:
        case "stopped":
            return _STOPS.get(outcome.stop_reason, "preempted")
        case "killed":
            return "preempted"
        case "error":
            return "failed"
        case kind:
            return kind


def _lost(observation: Observation, attempt: Attempt) -> End | None:
    """Silence alone never loses a machine: a probe must agree."""
    liveness, machine = observation.liveness, observation.state.machine(attempt.machine)
    expired = machine.has_expired(observation.now)
    if liveness.presence in (Presence.GONE, Presence.STOPPED):
        if attempt.heartbeat is None and machine.billed_from is None:
            return End("launch_failed", "The launch was interrupted.")
        if expired and attempt.heartbeat and attempt.heartbeat.at >= (machine.expires_at or 0) - _STOP_GRACE_S:
            return End("over_budget", "The machine's allowance ended.")
        return End("preempted")
    if liveness.presence is Presence.IDLE:
        if attempt.heartbeat is None:
            where = f" Its output is in {machine.handle['log']}." if "log" in machine.handle else ""
            return End("launch_failed", f"The worker ended before its first heartbeat.{where}")
        return End("preempted", "The worker died.")
    was_due = attempt.heartbeat and attempt.heartbeat.notice_at and liveness.probed_at > attempt.heartbeat.notice_at
    unanswered_s = liveness.probed_at - liveness.answered_at
    if liveness.presence is Presence.UNREACHABLE and (was_due or unanswered_s >= observation.timeouts.lost_after_s):
        return End("preempted", "The machine stopped answering.")
    return None
