"""The supervisor's one decision: `decide` maps what is known now to the next action.

The supervisor calls it again after each action, until the answer is to wait. Rules are tried in the order in which they
are written, and the first that returns an action wins.

A new rule for stopping a run is added in this module:

- To end a run while no attempt is active, return a `Conclude` from `_conclusion`.
- To interrupt an active attempt too, return an action from `_next_for_active_attempt`: an `End`, or a `Stop` if the
  worker should save first. A `Stop` belongs after the check of `liveness.stop`, so that it is given only once. Unless
  `_conclusion` then ends the run, another attempt is launched.

A new `StopReason` or `Verdict` is stored, so see the rules for records in docs/contributing.md.

A rule can use only what is in `Observation`, which `Supervisor._observe` fills in. Four kinds of rule are elsewhere:
health.py judges an attempt as lost or hung, choice.py gives up when no machine can be had or paid for, queues.py ends a
wait at a cluster, and the job's own rules, such as early stopping, are in `trainers/` and arrive here as the
outcome in the last heartbeat.
"""

import math

from orchestrator.messages.units import utc_time
from orchestrator.policy import budget, choice, handover, health, queues
from orchestrator.policy.actions import Action, Conclude, End, Finish, Release, SetAllowance, Stop, Wait
from orchestrator.policy.observation import Observation
from orchestrator.runs.records.machines import Machine, MachinePhase
from orchestrator.runs.records.state import Attempt

# The run fails after this many attempts in a row have left no new checkpoint.
MAX_ATTEMPTS_WITHOUT_PROGRESS = 50
# This limit is for paid attempts. Lost spot machines and out-of-memory errors have remedies, and do not count.
MAX_PAID_WITHOUT_PROGRESS = 8
MAX_SAME_FAULT = 3  # This limit is for hangs, crashes, and workers that cannot start in a run that rents nothing.
_DISK_DOUBLINGS = 2
_LEAST_FINISH_S = 60.0  # A job that has not begun to train cannot deliver a model within this time.
_FIRST_STEP_S = 900.0  # A script that has run for this long is taken to have made a step.


def decide(observation: Observation) -> Action:
    """Returns the one action that the supervisor should take next."""
    state = observation.state
    if state.standby and not state.active:  # This comes first, since nothing is training meanwhile.
        conclusion = _conclusion(observation)
        return (
            End("cancelled", "It is not needed.", standby=True)
            if conclusion
            else handover.promote_or_give_up(observation, state.standby)
        )
    if (requeue := queues.requeue_action(observation)) and not _conclusion(observation):
        return requeue
    idle, kept = _idle_machine(observation), _kept_machine(observation)
    if cleanup := _release_or_extend(observation, idle or kept):
        return cleanup
    if state.active:
        return _next_for_active_attempt(observation, state.active)
    if state.verdict and kept:
        return Wait(
            f"The machine is kept until {utc_time(state.kept_until(observation.now) or 0)}. "
            f"`orch ssh {state.run}` opens a shell on it, and `orch cancel {state.run}` releases it."
        )
    if state.verdict:
        others = [
            machine for machine in state.live_machines if machine.name != observation.own_machine and machine != idle
        ]
        return Wait() if others else Finish()
    if conclusion := _conclusion(observation):
        return conclusion
    action = queues.next_launch(observation, idle)
    return Release(idle) if idle and getattr(action, "on", None) != idle else action


def _release_or_extend(observation: Observation, in_reserve: Machine | None) -> Release | SetAllowance | None:
    """Releases a machine that nothing uses, or extends the allowance of the supervisor's own machine."""
    state = observation.state
    for machine in state.live_machines:
        if machine.name == observation.own_machine:
            allowance_s = budget.supervisor_allowance_s(observation, machine.offer, machine)
            if extend := budget.extension(observation, machine, allowance_s):
                return extend
        elif (
            not state.under_way_on(machine.name)
            and machine != in_reserve
            and observation.now >= observation.release_after.get(machine.name, 0)
        ):
            return Release(machine)
    return None


def _kept_machine(observation: Observation) -> Machine | None:
    """Returns the machine that is kept for inspection after a failure, if there is one.

    Only a failure that ends the run keeps its machine. After any other, the run would pay for two machines.
    """
    state = observation.state
    if observation.cancel or not state.kept_until(observation.now):
        return None
    verdict = state.verdict or ((conclusion := _conclusion(observation)) and conclusion.verdict)
    return state.machine(state.attempts[-1].machine) if verdict == "failed" else None


def _idle_machine(observation: Observation) -> Machine | None:
    """Returns a healthy machine with no job, which the next attempt or the next run can use."""
    state = observation.state
    keep = observation.keep_machine or bool(observation.cancel and observation.cancel.keep_machine)
    if state.active or (state.verdict and not keep):
        return None
    for machine in state.live_machines:
        attempt = observation.state.last_attempt_on(machine.name)
        outcome = attempt.heartbeat.outcome if attempt and attempt.heartbeat else None
        if machine.role != "worker" or machine.phase is not MachinePhase.RUNNING:
            continue
        if machine.offer.capabilities.queued:  # An allocation ends with its job.
            continue
        if attempt and attempt.heartbeat and attempt.heartbeat.stays_until:
            continue
        if (attempt and attempt.standby) or (
            outcome and outcome.kind == "error" and _another_machine_may_help(observation)
        ):
            continue
        if attempt is None or (outcome and attempt.ended in ("out_of_memory", "succeeded", "cancelled", "failed")):
            return machine
        if handover.stopped_for_lost_standby(observation, attempt):
            return machine
        # A fire drill kills only the job, so a rented machine can be used again.
        killed_by_drill = attempt.ended == "preempted" and attempt.step in observation.spec.preempt_at and not outcome
        if killed_by_drill and machine.offer.capabilities.billed and machine.billed_until is None:
            return machine
    return None


def _next_for_active_attempt(observation: Observation, attempt: Attempt) -> Action:
    """Returns the next action while an attempt is active."""
    heartbeat, machine = attempt.heartbeat, observation.state.machine(attempt.machine)
    working = bool(heartbeat and heartbeat.training_since and not heartbeat.outcome)
    if observation.cancel and not (heartbeat and heartbeat.outcome) and not (working and observation.cancel.save):
        return End("cancelled")
    if diagnosis := health.diagnose(observation, attempt):
        return diagnosis
    if not working and _is_too_late(observation, attempt):
        return End("over_budget", "It was still starting as the deadline came.")
    if cut := budget.settle_cut(machine, heartbeat, observation.now):
        return cut
    standby = observation.state.standby
    if standby and (handover_action := handover.advance_handover(observation, attempt, standby)):
        return handover_action
    if attempt.is_queued:
        return queues.wait_or_leave(observation, attempt)
    if observation.liveness.stop:
        return Wait()
    if observation.cancel:
        return Stop("cancel", "Cancelling: the worker saves first.")
    action = choice.reconsider(observation, attempt) if observation.remaining(attempt.step) else Wait()
    move = action if isinstance(action, Stop) else None
    if move and not working:
        return End("moved", move.why)
    if standby and move and move.to and standby.candidate.offer.spot and not move.to.offer.spot:
        return End("cancelled", "Spot will no longer do.", standby=True)
    if standby and standby.is_queued and move:
        return End("cancelled", "The run cannot wait for it.", standby=True)
    if working and not standby and (handover_action := handover.begin_handover(observation, attempt, move)):
        return handover_action
    allowance_s = budget.worker_allowance_s(observation, attempt.candidate, attempt.step, machine)
    # The allowance is extended only once the worker runs, since only it can pass the new end to the watchdog.
    if heartbeat and (extend := budget.extension(observation, machine, allowance_s)):
        return extend
    return Wait(save_every_s=move.save_every_s) if move else action


def _is_too_late(observation: Observation, attempt: Attempt) -> bool:
    """Returns whether a paid machine that is still starting can no longer meet the deadline of `train.steps: auto`."""
    is_bound = observation.spec.recipe.train.has_auto_steps and attempt.candidate.offer.capabilities.billed
    return is_bound and observation.now + _LEAST_FINISH_S >= (observation.spec.deadline_at or math.inf)


def _conclusion(observation: Observation) -> Conclude | None:
    """Returns the run's verdict if it should end now that no attempt is active, or None if it should go on."""
    state = observation.state
    last = state.attempts[-1] if state.attempts and (state.attempts[-1].ended_at or 0) > state.resumed_at else None
    if last and last.ended == "succeeded":
        return Conclude("succeeded", last.success_message)
    if observation.cancel or (last and last.ended == "cancelled"):
        return Conclude("cancelled", (last and not observation.cancel and last.message) or "Cancelled.")
    if last and last.ended in ("failed", "store_failed") and not _another_machine_may_help(observation):
        return Conclude("failed", last.message)
    no_progress = choice.attempts_without_progress(observation)
    paid = [
        attempt
        for attempt in no_progress
        if attempt.candidate.offer.capabilities.billed and not queues.is_routine(attempt)
    ]
    unexplained = sum(not choice.lost_spot_machine(attempt) and attempt.ended != "out_of_memory" for attempt in paid)
    # On several nodes, a killed job does not count as a fault, since one node may have been preempted.
    same_fault = sum(
        attempt.ended in ("hung", "crashed")
        or (choice.may_have_repeated_saves(attempt) and attempt.candidate.offer.nodes == 1)
        or (attempt.ended in ("launch_failed", "bad_host") and not observation.spec.billed)
        for attempt in no_progress
    )
    max_paid = observation.spec.max_faults or MAX_PAID_WITHOUT_PROGRESS
    if len(no_progress) >= MAX_ATTEMPTS_WITHOUT_PROGRESS or unexplained >= max_paid or same_fault >= MAX_SAME_FAULT:
        in_a_row = f"{len(no_progress)} attempts in a row saved nothing new. " if len(no_progress) > 1 else ""
        if any(map(choice.may_have_repeated_saves, no_progress)):
            in_a_row += "(A save counts as new once its step is in its name or in $ORCH_METRICS_FILE.) "
        return Conclude("failed", f"{in_a_row}{no_progress[0].message}".strip())
    return None


def _another_machine_may_help(observation: Observation) -> bool:
    """Returns whether the last attempt's error is worth a try on another machine.

    That is so for a full disk, and for an unrecognised error that has occurred only once since the last checkpoint.
    """
    spec, attempts = observation.spec, observation.recent_attempts
    if not attempts or attempts[-1].ended != "failed":
        return False
    capabilities = attempts[-1].candidate.offer.capabilities
    if capabilities.owned and not (capabilities.remote and spec.billed):
        return False
    if attempts[-1].cause == "disk":
        full_disk_offers = [attempt.candidate.offer for attempt in attempts if attempt.cause == "disk"]
        if capabilities.owned:
            return sum(offer.place == full_disk_offers[-1].place for offer in full_disk_offers) == 1
        return (
            sum(not offer.capabilities.owned for offer in full_disk_offers) <= _DISK_DOUBLINGS
            and not spec.recipe.compute.disk_gb
        )
    since_last_save = attempts[-len(choice.attempts_without_progress(observation)) - 1 :]
    return _may_be_machine_fault(attempts[-1]) and sum(map(_may_be_machine_fault, since_last_save)) == 1


def _may_be_machine_fault(attempt: Attempt) -> bool:
    return attempt.cause == "machine" or (attempt.cause == "unknown" and _never_stepped(attempt))


def _never_stepped(attempt: Attempt) -> bool:
    """Returns whether an attempt made no step. A script need not report steps, so a long run counts as some."""
    heartbeat = attempt.heartbeat
    ran_s = heartbeat.at - heartbeat.training_since if heartbeat and heartbeat.training_since else 0.0
    return attempt.step == attempt.from_step and ran_s < _FIRST_STEP_S
