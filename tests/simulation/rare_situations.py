"""Situations that once exposed a bug, and that few random seeds reach.

Each situation has a function that builds a scenario in which it is forced, and a predicate that says whether it
occurred in a finished scenario. No seed is pinned, since any change to the supervisor's requests shifts a seed's draws.
"""

import traceback
from unittest.mock import patch

from orchestrator.policy import choice
from orchestrator.runs.journal import read_events
from orchestrator.runs.lease import AlreadySupervised
from orchestrator.runs.records.identity import RunDeleted
from orchestrator.runs.records.layout import RunKeys
from orchestrator.supervisor.control import request_cancel
from tests.simulation.calm import CalmScenario
from tests.simulation.handover_failures import Handover
from tests.simulation.world import START, Killed

HOUR_S = 3600
# An outage this long outlasts the time that a worker is given to obey a stop.
LONG_OUTAGE_S = 600


def run_observed(scenario):
    """Runs a scenario, and also tallies the spot candidates that were passed over for saving too rarely."""
    would_leave_at_once = choice._would_leave_at_once

    def tallied(observation, candidate):
        leaves = would_leave_at_once(observation, candidate)
        scenario.tally["spot passed over for its egress"] += leaves and candidate.upload_usd_per_gb > 0
        return leaves

    with patch.object(choice, "_would_leave_at_once", tallied):
        return scenario.run()


def _start_late_with_no_capacity():
    scenario = CalmScenario()
    scenario.restart_at = START + (scenario.spec.recipe.limits.capacity_wait_hours + 1) * HOUR_S
    scenario.cloud.no_capacity.spans.append((START, scenario.restart_at + 900))
    return scenario


def _first_try_was_late_and_refused(scenario):
    spec, state = scenario.spec, scenario.state
    tried_at = [*(refusal.at for refusal in state.refusals), *(machine.requested_at for machine in state.machines)]
    wait_ends_at = spec.created_at + spec.recipe.limits.capacity_wait_hours * HOUR_S
    return bool(state.refusals) and min(tried_at) > wait_ends_at


def _lose_the_store_after_a_stop():
    scenario = Handover("move")

    def script():
        yield from _wait_for(lambda: any(worker.is_told_to_stop for worker in scenario.cloud.workers()))
        # The outage ends just before one of the supervisor's ticks, so the supervisor acts before the worker can.
        _begin_outage(scenario, 2 * LONG_OUTAGE_S - 2)

    scenario.world.spawn(script())
    return scenario


def _outage_delayed_a_stop(scenario):
    return any(worker.stop_delayed_s >= LONG_OUTAGE_S for worker in scenario.cloud.workers())


def _set_a_deadline_with_costly_egress():
    def change_spec(spec):
        recipe = spec.recipe.changed("checkpoint", every_steps=spec.total_steps)
        return spec.replace(recipe=recipe, deadline_at=START + 2 * HOUR_S)

    scenario = CalmScenario(work_hours=1, change_spec=change_spec, market="deadline")
    scenario.cloud.provider_errors = {"aws": "capacity"}  # This leaves only the provider that charges for uploads.
    return scenario


def _spot_was_passed_over_for_egress(scenario):
    return scenario.tally["spot passed over for its egress"] > 0


def _kill_the_supervisor_between_a_cancel_and_the_release():
    def with_costly_uploads(spec):
        return spec.replace(candidates=tuple(candidate.replace(upload_usd_per_gb=1.0) for candidate in spec.candidates))

    scenario = CalmScenario(change_spec=with_costly_uploads)

    def script():
        yield from _wait_for(lambda: _is_training(scenario))
        request_cancel(scenario.store, "run", save=False)
        scenario.cloud.cancelled = True

    def has_ended_the_attempt(process):
        return process.supervisor and any(attempt.ended for attempt in process.journal.state.attempts)

    def kill(process):
        scenario.kill_supervisors(away_s=2 * HOUR_S)
        raise Killed

    scenario.world.spawn(script())
    _interrupt_once(scenario, has_ended_the_attempt, kill)
    return scenario


def _cancelled_worker_uploaded_unsupervised(scenario):
    attempts = (event.attempt for event in read_events(scenario.store, "run") if event.attempt)
    ended_at = {attempt.id: attempt.ended_at for attempt in attempts if attempt.ended == "cancelled"}
    return any(
        entry.modified_at > ended_at[worker.keys.attempt] and _was_unsupervised(scenario, entry.modified_at)
        for worker in scenario.cloud.workers()
        if worker.keys.attempt in ended_at
        for entry in scenario.store.list(worker.keys.checkpoints)
    )


def _delete_the_run_during_a_sleep():
    scenario = CalmScenario()

    def sleep(process):
        process.awake = False
        scenario._delete_meanwhile()
        process.awake = True

    # Reading the request to cancel is a quiet tick's last request before it writes the control records.
    _interrupt_once(scenario, lambda _: _is_training(scenario) and _is_called_from("_read_cancel"), sleep)
    return scenario


def _deletion_was_noticed_before_a_control_record(scenario):
    return _a_supervisor_ended_in(scenario, "_send_control", RunDeleted)


def _replace_a_supervisor_that_sleeps_in_a_renewal():
    scenario = CalmScenario()

    def sleep(process):
        process.awake = False
        (instance,) = scenario.cloud.instances.values()
        instance.set(exists=False)  # This makes the successor launch a machine.
        scenario._drive(until=scenario.world.now() + 900)
        scenario.kill_supervisors(away_s=300)
        scenario.store.delete(scenario.bucket.under(RunKeys("run").leases))
        process.awake, process.dead = True, False
        scenario.supervisors = [process]

    _interrupt_once(scenario, lambda _: _is_training(scenario) and _is_called_from("recheck", "_write"), sleep)
    return scenario


def _successor_was_noticed_only_by_its_events(scenario):
    return _a_supervisor_ended_in(scenario, "_check_no_successor_wrote", AlreadySupervised)


def _make_a_machine_exit_in_an_outage():
    scenario = CalmScenario(budget_usd=0.6, work_hours=3)

    def script():
        yield from _wait_for(lambda: _is_training(scenario))
        yield 60  # The supervisor hears from the worker first.
        _begin_outage(scenario, 4 * LONG_OUTAGE_S)
        scenario.kill_supervisors(away_s=4 * LONG_OUTAGE_S)
        yield 3 * LONG_OUTAGE_S
        (instance,) = scenario.cloud.instances.values()
        instance.set(paused=True, was_paused=True)

    scenario.world.spawn(script())
    return scenario


def _machine_exited_unsupervised_in_an_outage(scenario):
    return any(
        end - start >= LONG_OUTAGE_S
        and start < instance.stopped_at < end
        and _was_unsupervised(scenario, instance.stopped_at)
        for instance in scenario.cloud.instances.values()
        if instance.was_paused and instance.worker
        for start, end in scenario.outage.spans
    )


def _create_and_lose_a_machine_in_an_outage():
    scenario = CalmScenario(budget_usd=0.6, work_hours=3)

    def script():
        # The provider reports a new machine only after some seconds, so the supervisor dies without hearing of it.
        yield from _wait_for(lambda: scenario.cloud.instances)
        (instance,) = scenario.cloud.instances.values()
        scenario.outage.spans.append((instance.created_at, instance.created_at + 4 * LONG_OUTAGE_S))
        scenario.kill_supervisors(away_s=4 * LONG_OUTAGE_S)
        yield 3 * LONG_OUTAGE_S
        instance.set(exists=False)

    scenario.world.spawn(script())
    return scenario


def _machine_lived_within_an_outage(scenario):
    return any(
        start <= instance.created_at and instance.stopped_at < end
        for instance in scenario.cloud.instances.values()
        if instance.worker
        for start, end in scenario.outage.spans
    )


# Each description maps to the function that forces the situation, and to the predicate that recognises it.
SITUATIONS = {
    "the supervisor is away for longer than the wait for capacity, before its first try": (
        _start_late_with_no_capacity,
        _first_try_was_late_and_refused,
    ),
    "the store is down while a worker has to stop": (_lose_the_store_after_a_stop, _outage_delayed_a_stop),
    "egress makes a spot machine's saves too rare for the deadline": (
        _set_a_deadline_with_costly_egress,
        _spot_was_passed_over_for_egress,
    ),
    "a cancelled worker trains on and uploads while the supervisor is dead": (
        _kill_the_supervisor_between_a_cancel_and_the_release,
        _cancelled_worker_uploaded_unsupervised,
    ),
    "the supervisor sleeps just before it writes a control record, and the run is deleted": (
        _delete_the_run_during_a_sleep,
        _deletion_was_noticed_before_a_control_record,
    ),
    "the supervisor sleeps in a renewal, and a successor launches and dies, leaving no lease record": (
        _replace_a_supervisor_that_sleeps_in_a_renewal,
        _successor_was_noticed_only_by_its_events,
    ),
    "a machine exits during a long outage of the store, with no supervisor": (
        _make_a_machine_exit_in_an_outage,
        _machine_exited_unsupervised_in_an_outage,
    ),
    "a machine comes and goes within an outage of the store": (
        _create_and_lose_a_machine_in_an_outage,
        _machine_lived_within_an_outage,
    ),
}


def _wait_for(condition):
    while not condition():
        yield 1


def _begin_outage(scenario, seconds):
    scenario.outage.spans.append((scenario.world.now(), scenario.world.now() + seconds))


def _interrupt_once(scenario, is_due, interrupt):
    """Calls `interrupt(process)` before the first request to the store at which `is_due(process)` is true."""

    def maybe_interrupt(process):
        if not scenario.world.in_background_task and is_due(process):
            scenario.interruptions_left = 0
            interrupt(process)

    scenario.maybe_interrupt = maybe_interrupt


def _is_called_from(*function_names):
    return set(function_names) <= {frame.f_code.co_name for frame, _ in traceback.walk_stack(None)}


def _is_training(scenario):
    return any(worker.trains for worker in scenario.cloud.workers())


def _was_unsupervised(scenario, at):
    return any(start <= at <= end for start, end in scenario.unsupervised_spans)


def _a_supervisor_ended_in(scenario, function_name, error_type):
    """Returns whether a supervisor was ended by an error of this type that was raised within the named function."""
    errors = (error for error in scenario.supervisor_exits if isinstance(error, error_type))
    frames = (frame for error in errors for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(frame.f_code.co_name == function_name for frame in frames)
