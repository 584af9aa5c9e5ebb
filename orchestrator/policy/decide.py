"""The supervisor's one decision: what is known now -> the next action."""

from orchestrator.messages.units import when
from orchestrator.policy import budget, choice, handover, health
from orchestrator.policy.actions import Action, Conclude, End, Extend, Finish, Release, Stop, Wait
from orchestrator.policy.observation import Situation
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.state import Attempt

# Attempts in a row that may leave no new checkpoint before the run fails.
MAX_FRUITLESS = 50
MAX_FRUITLESS_PAID = 8  # Not counting lost spot machines and overflows, which each have a remedy.
MAX_SAME_FAULT = 3  # Hangs, crashes, or local workers that cannot start.
_DISK_DOUBLINGS = 2
_FIRST_STEP_S = 900.0


def decide(situation: Situation) -> Action:
    state = situation.state
    if state.spare and not state.active:  # First of all, since nothing trains.
        over = _conclusion(situation)
        return End("cancelled", "It is not needed.", spare=True) if over else handover.settle(situation, state.spare)
    idle, kept = _idle_machine(situation), _kept_machine(situation)
    if tidy := _tidy(situation, idle or kept):
        return tidy
    if state.active:
        return _tend(situation, state.active)
    if state.verdict and kept:
        return Wait(
            f"The machine is kept until {when(state.kept_until(situation.now) or 0)}. "
            f"`orch ssh {state.run}` opens a shell on it, and `orch cancel {state.run}` releases it."
        )
    if state.verdict:
        others = [m for m in state.live_machines if m.name != situation.own_machine and m != idle]
        return Wait() if others else Finish()
    if conclusion := _conclusion(situation):
        return conclusion
    action = choice.next_launch(situation, idle)
    return Release(idle) if idle and getattr(action, "on", None) != idle else action


def _tidy(situation: Situation, idle: Machine | None) -> Release | Extend | None:
    """Every machine is in use, or on its way out."""
    state = situation.state
    for machine in state.live_machines:
        if machine.name == situation.own_machine:
            allowance_s = budget.supervisor_allowance_s(situation, machine.offer, machine)
            if extend := budget.extension(situation, machine, allowance_s):
                return extend
        elif (
            not state.under_way_on(machine.name)
            and machine != idle
            and situation.now >= situation.release_after.get(machine.name, 0)
        ):
            return Release(machine)
    return None


def _kept_machine(situation: Situation) -> Machine | None:
    """Only the failure that ends the run is waited on. Any other would pay for two machines."""
    state = situation.state
    if situation.cancel or not state.kept_until(situation.now):
        return None
    verdict = state.verdict or ((conclusion := _conclusion(situation)) and conclusion.verdict)
    return state.machine(state.attempts[-1].machine) if verdict == "failed" else None


def _idle_machine(situation: Situation) -> Machine | None:
    """A healthy machine with no job, which the next attempt or the next run can use."""
    state = situation.state
    keep = situation.keep_machine or bool(situation.cancel and situation.cancel.keep_machine)
    if state.active or (state.verdict and not keep):
        return None
    for machine in state.live_machines:
        attempt = situation.state.last_attempt_on(machine.name)
        outcome = attempt.beat.outcome if attempt and attempt.beat else None
        if machine.role != "worker" or machine.releasing or machine.billed_from is None or not machine.answered:
            continue
        if attempt and attempt.beat and attempt.beat.stays_until:
            continue
        if (attempt and attempt.spare) or (
            outcome and outcome.kind == "error" and _another_machine_may_help(situation)
        ):
            continue
        if attempt is None or (outcome and attempt.ended in ("out_of_memory", "succeeded", "cancelled", "failed")):
            return machine
        if handover.stopped_in_vain(situation, attempt):
            return machine
        drilled = attempt.ended == "preempted" and attempt.step in situation.spec.preempt_at and not outcome
        if drilled and machine.offer.traits.billed and machine.billed_until is None:
            return machine
    return None


def _tend(situation: Situation, attempt: Attempt) -> Action:
    beat, machine = attempt.beat, situation.state.machine(attempt.machine)
    working = bool(beat and beat.training_since and not beat.outcome)
    if situation.cancel and not (beat and beat.outcome) and not (working and situation.cancel.save):
        return End("cancelled")
    if verdict := health.diagnose(situation, attempt):
        return verdict
    if cut := budget.settled_cut(machine, beat, situation.now):
        return cut
    spare = situation.state.spare
    if spare and (step := handover.tend(situation, attempt, spare)):
        return step
    if situation.signs.stop:
        return Wait()
    if situation.cancel:
        return Stop("cancel", "Cancelling: the worker saves first.")
    action = choice.reconsider(situation, attempt) if situation.remaining(attempt.step) else Wait()
    move = action if isinstance(action, Stop) else None
    if move and not working:
        return End("moved", move.why)
    if spare and move and move.to and spare.option.offer.spot and not move.to.offer.spot:
        return End("cancelled", "Spot will no longer do.", spare=True)
    if working and not spare and (step := handover.prepare(situation, attempt, move)):
        return step
    allowance_s = budget.worker_allowance_s(situation, attempt.option, attempt.step, machine)
    # Only a worker can pass a later end on to the watchdog.
    if beat and (extend := budget.extension(situation, machine, allowance_s)):
        return extend
    return Wait(save_every_s=move.save_every_s) if move else action


def _conclusion(situation: Situation) -> Conclude | None:
    state = situation.state
    last = state.attempts[-1] if state.attempts and (state.attempts[-1].ended_at or 0) > state.resumed_at else None
    if last and last.ended == "succeeded":
        best = f" The result is step {last.result_step:,}, the best on held-out rows." * (last.result_step != last.step)
        return Conclude("succeeded", f"Finished at step {last.step:,}.{best}" if last.step else "Finished.")
    if situation.cancel or (last and last.ended == "cancelled"):
        return Conclude("cancelled", "Cancelled.")
    if last and last.ended in ("failed", "store_failed") and not _another_machine_may_help(situation):
        return Conclude("failed", last.message)
    wasted = choice.fruitless(situation)
    paid = [attempt for attempt in wasted if attempt.option.offer.traits.billed]
    unexplained = sum(not choice.lost_spot(attempt) and attempt.ended != "out_of_memory" for attempt in paid)
    same_fault = sum(
        a.ended in ("hung", "crashed")
        or (choice.may_have_rewritten(a) and a.option.offer.nodes == 1)  # With more, a node may have been preempted.
        or (a.ended in ("launch_failed", "bad_host") and not situation.spec.billed)
        for a in wasted
    )
    most_paid = situation.spec.max_faults or MAX_FRUITLESS_PAID
    if len(wasted) >= MAX_FRUITLESS or unexplained >= most_paid or same_fault >= MAX_SAME_FAULT:
        in_a_row = f"{len(wasted)} attempts in a row saved nothing new. " if len(wasted) > 1 else ""
        if any(map(choice.may_have_rewritten, wasted)):
            in_a_row += "(A save counts as new once its step is in its name or in $ORCH_METRICS_FILE.) "
        return Conclude("failed", f"{in_a_row}{wasted[0].message}".strip())
    return None


def _another_machine_may_help(situation: Situation) -> bool:
    """After an error of the last attempt: a full disk, or one that is not recognised and has not come twice."""
    spec, attempts = situation.spec, situation.recent_attempts
    if not attempts or attempts[-1].ended != "failed":
        return False
    traits = attempts[-1].option.offer.traits
    if traits.owned and not (traits.remote and spec.billed):
        return False
    if attempts[-1].cause == "disk":
        full = [attempt.option.offer for attempt in attempts if attempt.cause == "disk"]
        if traits.owned:
            return sum(offer.place == full[-1].place for offer in full) == 1
        return sum(not offer.traits.owned for offer in full) <= _DISK_DOUBLINGS and not spec.recipe.compute.disk_gb
    since_last_save = attempts[-len(choice.fruitless(situation)) - 1 :]
    return _is_in_doubt(attempts[-1]) and sum(map(_is_in_doubt, since_last_save)) == 1


def _is_in_doubt(attempt: Attempt) -> bool:
    return attempt.cause == "machine" or (attempt.cause == "unknown" and _never_stepped(attempt))


def _never_stepped(attempt: Attempt) -> bool:
    """A script need not report its steps, so one that has run for long is taken to have made some."""
    beat = attempt.beat
    ran_s = beat.at - beat.training_since if beat and beat.training_since else 0.0
    return attempt.step == attempt.from_step and ran_s < _FIRST_STEP_S
