"""The supervisor's one decision: what is known now -> the next action."""

from orchestrator.messages.units import when
from orchestrator.policy import budget, choice, handover, health
from orchestrator.policy.actions import Action, Conclude, End, Extend, Finish, Release, Stop, Wait
from orchestrator.policy.observation import Observation
from orchestrator.runs.records.machines import Machine, MachinePhase
from orchestrator.runs.records.state import Attempt

# Attempts in a row that may leave no new checkpoint before the run fails.
MAX_FRUITLESS = 50
MAX_FRUITLESS_PAID = 8  # Not counting lost spot machines and overflows, which each have a remedy.
MAX_SAME_FAULT = 3  # Hangs, crashes, or local workers that cannot start.
_DISK_DOUBLINGS = 2
_FIRST_STEP_S = 900.0


def decide(observation: Observation) -> Action:
    state = observation.state
    if state.standby and not state.active:  # First of all, since nothing trains.
        over = _conclusion(observation)
        return (
            End("cancelled", "It is not needed.", standby=True) if over else handover.settle(observation, state.standby)
        )
    idle, kept = _idle_machine(observation), _kept_machine(observation)
    if tidy := _tidy(observation, idle or kept):
        return tidy
    if state.active:
        return _tend(observation, state.active)
    if state.verdict and kept:
        return Wait(
            f"The machine is kept until {when(state.kept_until(observation.now) or 0)}. "
            f"`orch ssh {state.run}` opens a shell on it, and `orch cancel {state.run}` releases it."
        )
    if state.verdict:
        others = [m for m in state.live_machines if m.name != observation.own_machine and m != idle]
        return Wait() if others else Finish()
    if conclusion := _conclusion(observation):
        return conclusion
    action = choice.next_launch(observation, idle)
    return Release(idle) if idle and getattr(action, "on", None) != idle else action


def _tidy(observation: Observation, idle: Machine | None) -> Release | Extend | None:
    """Every machine is in use, or on its way out."""
    state = observation.state
    for machine in state.live_machines:
        if machine.name == observation.own_machine:
            allowance_s = budget.supervisor_allowance_s(observation, machine.offer, machine)
            if extend := budget.extension(observation, machine, allowance_s):
                return extend
        elif (
            not state.under_way_on(machine.name)
            and machine != idle
            and observation.now >= observation.release_after.get(machine.name, 0)
        ):
            return Release(machine)
    return None


def _kept_machine(observation: Observation) -> Machine | None:
    """Only the failure that ends the run is waited on. Any other would pay for two machines."""
    state = observation.state
    if observation.cancel or not state.kept_until(observation.now):
        return None
    verdict = state.verdict or ((conclusion := _conclusion(observation)) and conclusion.verdict)
    return state.machine(state.attempts[-1].machine) if verdict == "failed" else None


def _idle_machine(observation: Observation) -> Machine | None:
    """A healthy machine with no job, which the next attempt or the next run can use."""
    state = observation.state
    keep = observation.keep_machine or bool(observation.cancel and observation.cancel.keep_machine)
    if state.active or (state.verdict and not keep):
        return None
    for machine in state.live_machines:
        attempt = observation.state.last_attempt_on(machine.name)
        outcome = attempt.heartbeat.outcome if attempt and attempt.heartbeat else None
        if machine.role != "worker" or machine.phase is not MachinePhase.RUNNING:
            continue
        if attempt and attempt.heartbeat and attempt.heartbeat.stays_until:
            continue
        if (attempt and attempt.standby) or (
            outcome and outcome.kind == "error" and _another_machine_may_help(observation)
        ):
            continue
        if attempt is None or (outcome and attempt.ended in ("out_of_memory", "succeeded", "cancelled", "failed")):
            return machine
        if handover.stopped_in_vain(observation, attempt):
            return machine
        drilled = attempt.ended == "preempted" and attempt.step in observation.spec.preempt_at and not outcome
        if drilled and machine.offer.capabilities.billed and machine.billed_until is None:
            return machine
    return None


def _tend(observation: Observation, attempt: Attempt) -> Action:
    heartbeat, machine = attempt.heartbeat, observation.state.machine(attempt.machine)
    working = bool(heartbeat and heartbeat.training_since and not heartbeat.outcome)
    if observation.cancel and not (heartbeat and heartbeat.outcome) and not (working and observation.cancel.save):
        return End("cancelled")
    if verdict := health.diagnose(observation, attempt):
        return verdict
    if cut := budget.settled_cut(machine, heartbeat, observation.now):
        return cut
    standby = observation.state.standby
    if standby and (step := handover.tend(observation, attempt, standby)):
        return step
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
    if working and not standby and (step := handover.prepare(observation, attempt, move)):
        return step
    allowance_s = budget.worker_allowance_s(observation, attempt.candidate, attempt.step, machine)
    # Only a worker can pass a later end on to the watchdog.
    if heartbeat and (extend := budget.extension(observation, machine, allowance_s)):
        return extend
    return Wait(save_every_s=move.save_every_s) if move else action


def _conclusion(observation: Observation) -> Conclude | None:
    state = observation.state
    last = state.attempts[-1] if state.attempts and (state.attempts[-1].ended_at or 0) > state.resumed_at else None
    if last and last.ended == "succeeded":
        best = f" The result is step {last.result_step:,}, the best on held-out rows." * (last.result_step != last.step)
        return Conclude("succeeded", f"Finished at step {last.step:,}.{best}" if last.step else "Finished.")
    if observation.cancel or (last and last.ended == "cancelled"):
        return Conclude("cancelled", "Cancelled.")
    if last and last.ended in ("failed", "store_failed") and not _another_machine_may_help(observation):
        return Conclude("failed", last.message)
    wasted = choice.fruitless(observation)
    paid = [attempt for attempt in wasted if attempt.candidate.offer.capabilities.billed]
    unexplained = sum(not choice.lost_spot(attempt) and attempt.ended != "out_of_memory" for attempt in paid)
    same_fault = sum(
        a.ended in ("hung", "crashed")
        or (choice.may_have_rewritten(a) and a.candidate.offer.nodes == 1)  # With more, a node may have been preempted.
        or (a.ended in ("launch_failed", "bad_host") and not observation.spec.billed)
        for a in wasted
    )
    most_paid = observation.spec.max_faults or MAX_FRUITLESS_PAID
    if len(wasted) >= MAX_FRUITLESS or unexplained >= most_paid or same_fault >= MAX_SAME_FAULT:
        in_a_row = f"{len(wasted)} attempts in a row saved nothing new. " if len(wasted) > 1 else ""
        if any(map(choice.may_have_rewritten, wasted)):
            in_a_row += "(A save counts as new once its step is in its name or in $ORCH_METRICS_FILE.) "
        return Conclude("failed", f"{in_a_row}{wasted[0].message}".strip())
    return None


def _another_machine_may_help(observation: Observation) -> bool:
    """After an error of the last attempt: a full disk, or one that is not recognised and has not come twice."""
    spec, attempts = observation.spec, observation.recent_attempts
    if not attempts or attempts[-1].ended != "failed":
        return False
    capabilities = attempts[-1].candidate.offer.capabilities
    if capabilities.owned and not (capabilities.remote and spec.billed):
        return False
    if attempts[-1].cause == "disk":
        full = [attempt.candidate.offer for attempt in attempts if attempt.cause == "disk"]
        if capabilities.owned:
            return sum(offer.place == full[-1].place for offer in full) == 1
        return (
            sum(not offer.capabilities.owned for offer in full) <= _DISK_DOUBLINGS and not spec.recipe.compute.disk_gb
        )
    since_last_save = attempts[-len(choice.fruitless(observation)) - 1 :]
    return _is_in_doubt(attempts[-1]) and sum(map(_is_in_doubt, since_last_save)) == 1


def _is_in_doubt(attempt: Attempt) -> bool:
    return attempt.cause == "machine" or (attempt.cause == "unknown" and _never_stepped(attempt))


def _never_stepped(attempt: Attempt) -> bool:
    """A script need not report its steps, so one that has run for long is taken to have made some."""
    heartbeat = attempt.heartbeat
    ran_s = heartbeat.at - heartbeat.training_since if heartbeat and heartbeat.training_since else 0.0
    return attempt.step == attempt.from_step and ran_s < _FIRST_STEP_S
