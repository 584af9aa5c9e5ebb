"""Judge an attempt, or a spare: alive, lost, hung or over."""

from orchestrator.messages.units import duration
from orchestrator.policy.actions import End, Probe
from orchestrator.policy.observation import Situation
from orchestrator.runs.records.machines import Presence
from orchestrator.runs.records.messages import Outcome
from orchestrator.runs.records.state import Attempt, Ending

_STOPS: dict[str | None, Ending] = {"cancel": "cancelled", "budget": "over_budget", "move": "moved"}
_STOP_GRACE_S = 120.0  # On top of the measured step and save.
_STALL_GRACE_S = 120.0  # The worker watches itself first, and can say more about a hang.


def diagnose(situation: Situation, attempt: Attempt) -> End | Probe | None:
    beat, signs, now = attempt.beat, situation.signs, situation.now
    if beat and beat.outcome:
        return End(ending_of(beat.outcome), beat.outcome.message)
    machine = situation.state.machine(attempt.machine)
    launching = attempt.machine in situation.launching
    if machine.has_expired(now) and (launching or not beat):
        return _expired(attempt)
    if launching:
        return None
    if lost := _lost(situation, attempt):
        return lost
    if beat and machine.has_expired(now) and (signs.presence or machine.has_expired(beat.at)):
        return _expired(attempt)  # It is still there, so it has no watchdog that works.
    pace = situation.pace
    if not situation.probing and now - max(signs.heard_at, signs.probed_at) >= pace.probe_after_s:
        return Probe(machine)
    if signs.stop and beat and now - signs.stop_at > _STOP_GRACE_S + 3 * ((beat.save_s or 600) + (beat.step_s or 0)):
        return End(_STOPS.get(signs.stop, "preempted"), "The worker did not stop in time.")
    stall_s = situation.spec.recipe.limits.stall_minutes * 60 + _STALL_GRACE_S
    # A worker that answers probes but cannot reach the store has a limit of its own.
    silent_s = situation.spec.recipe.checkpoint.max_unsaved_minutes * 60 + _STALL_GRACE_S if beat else stall_s
    if signs.heard_at - signs.progressed_at > stall_s or signs.probed_at - signs.heard_at > silent_s:
        return End("hung", f"No progress for {duration(now - signs.progressed_at)}.")
    return None


def _expired(attempt: Attempt) -> End:
    return End("over_budget", "" if attempt.beat else "The machine was still starting.")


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


def _lost(situation: Situation, attempt: Attempt) -> End | None:
    """Silence alone never loses a machine: a probe must agree."""
    signs, machine = situation.signs, situation.state.machine(attempt.machine)
    expired = machine.has_expired(situation.now)
    if signs.presence in (Presence.GONE, Presence.STOPPED):
        if attempt.beat is None and machine.billed_from is None:
            return End("launch_failed", "The launch was interrupted.")
        if expired and attempt.beat and attempt.beat.at >= (machine.expires_at or 0) - _STOP_GRACE_S:
            return End("over_budget", "The machine's allowance ended.")
        return End("preempted")
    if signs.presence is Presence.IDLE:
        if attempt.beat is None:
            where = f" Its output is in {machine.handle['log']}." if "log" in machine.handle else ""
            return End("launch_failed", f"The worker ended before its first heartbeat.{where}")
        return End("preempted", "The worker died.")
    was_due = attempt.beat and attempt.beat.notice_at and signs.probed_at > attempt.beat.notice_at
    unanswered_s = signs.probed_at - signs.answered_at
    if signs.presence is Presence.UNREACHABLE and (was_due or unanswered_s >= situation.pace.lost_after_s):
        return End("preempted", "The machine stopped answering.")
    return None
