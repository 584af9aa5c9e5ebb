"""A run waits in a cluster's queue while its deadline allows, then moves to the cloud, and comes back if that pays."""

from dataclasses import replace

import pytest

from orchestrator.policy.actions import Conclude, End, Launch, Probe, PromoteStandby, Release, Requeue, Stop, Wait
from orchestrator.policy.decide import decide
from orchestrator.policy.observation import Liveness
from orchestrator.runs.records.machines import Presence
from orchestrator.runs.records.messages import Outcome
from orchestrator.runs.records.offers import Capabilities, Queue
from orchestrator.runs.records.state import Event
from tests.policy.cases import NOW, attempt, candidate, heartbeat, observation, refused, spec

HOUR = 3600
ON_DEMAND = candidate(spot=False, price=2.0, hours=4.0, setup_hours=0.1)
SPOT = candidate(price=1.0, hours=4.0, setup_hours=0.1)
SAFE_HOURS = 1.4 * 4 + 2 * 0.1  # The cloud may be slower than planned, and its first start may fail.


def cluster(count=1, price=0.0, hours=4.0, free_nodes=0):
    base = candidate("slurm", "gpu", region="lab", spot=False, price=price, hours=hours, setup_hours=0.1)
    capabilities = Capabilities(billed=price > 0, owned=True, queued=True)
    queue = Queue(address="login", free_nodes=free_nodes)
    return base.replace(offer=base.offer.replace(gpu_count=count, queue=queue, capabilities=capabilities))


CLUSTER = cluster()


def due_in(hours, candidates=(CLUSTER, SPOT, ON_DEMAND), **fields):
    return spec(candidates, **fields).replace(deadline_at=hours and NOW + hours * HOUR)


def queued(number=1, at=CLUSTER, since=NOW - 48 * HOUR, **fields):
    event = attempt(number, at, started_at=since, expires_at=None, **fields)
    return event.replace(machine=event.machine.replace(requested_at=since, billed_from=since, queued_at=since))


def standby(event, run):
    return event.replace(attempt=event.attempt.replace(standby=True, prepared_for=run.digest))


def seen(presence=Presence.QUEUED, reason=""):
    return Liveness(heard_at=NOW, progressed_at=NOW, probed_at=NOW, answered_at=NOW, presence=presence, reason=reason)


def action(*events, run, presence=Presence.QUEUED, **fields):
    fields = {"liveness": seen(presence), "standby_liveness": seen()} | fields
    return decide(observation(*events, run=run, **fields))


@pytest.mark.parametrize("presence", [Presence.QUEUED, Presence.UNREACHABLE])
def test_without_a_deadline_a_run_waits_for_days_and_rents_nothing(presence):
    assert action(queued(), run=due_in(None), presence=presence) == Wait()


@pytest.mark.parametrize("market", ["auto", "on-demand", "deadline"])
def test_a_run_leaves_the_queue_at_the_last_safe_moment_and_keeps_its_place_until_it_has_a_machine(market):
    fields = {"compute": {"market": market}}
    assert "the run moves" in action(queued(), run=due_in(SAFE_HOURS + 0.01, **fields)).why
    run = due_in(SAFE_HOURS - 0.01, **fields)
    launch = action(queued(), run=run)
    assert isinstance(launch, Launch) and launch.standby and not launch.candidate.offer.queue

    rented = standby(attempt(2, launch.candidate), run)
    requested = rented.replace(machine=rented.machine.replace(answered=False, billed_from=None))
    starting = {"run": run, "launching": frozenset({"m2"})}
    assert action(queued(), requested, **starting) == Wait()
    assert action(queued(), rented, **starting).ending == "moved"
    assert action(queued(ended="moved", gone=False), rented, **starting) == PromoteStandby()


def test_a_run_stays_in_the_queue_if_the_cloud_has_no_capacity_or_is_over_the_budget():
    assert action(queued(), refused(SPOT), refused(ON_DEMAND), run=due_in(5)) == Wait()
    assert action(queued(), run=due_in(5, budget_usd=3)) == Wait()
    assert action(queued(), run=due_in(3, budget_usd=3)).kind == "warning"


def test_a_fast_cluster_is_waited_for_while_only_it_can_meet_the_deadline():
    fast = cluster(8, hours=1.0)
    waiting, offers = queued(at=fast, since=NOW - 600), (fast, ON_DEMAND)
    assert isinstance(action(waiting, run=due_in(2, offers)), Wait)
    assert isinstance(action(waiting, run=due_in(1, offers)), Launch)


def test_a_job_gives_up_its_place_first_only_if_the_cloud_needs_what_is_reserved_for_it():
    priced = cluster(price=0.1)
    run, waiting = due_in(5, (priced, ON_DEMAND)), queued(at=priced)
    assert action(waiting, run=run).standby
    holds_all = waiting.replace(machine=waiting.machine.replace(expires_at=waiting.machine.queued_at + 1000 * HOUR))
    assert action(holds_all, run=run).ending == "moved"
    assert action(holds_all, refused(ON_DEMAND, at=NOW - 700), run=run) == Wait()
    assert action(queued(at=priced, ended="moved"), run=run).candidate == ON_DEMAND
    left = [queued(number, at=priced, since=NOW - 600, ended="moved") for number in range(1, 10)]
    assert isinstance(action(*left, run=run), Launch)


def test_a_cluster_that_does_not_answer_for_a_moment_costs_no_money():
    away = refused(CLUSTER, "unknown")
    assert isinstance(action(away, run=due_in(None)), Wait)
    assert action(away, run=due_in(None), now=NOW + 700).candidate == CLUSTER
    assert action(away, run=due_in(5)).candidate == SPOT
    failures = [attempt(number, CLUSTER, "launch_failed") for number in (1, 2, 3)]
    assert isinstance(action(*failures[:2], run=due_in(None)), Wait)
    assert action(*failures, run=due_in(None)).candidate == SPOT


def test_fewer_gpus_that_are_free_come_before_more_that_are_busy_unless_those_are_far_faster():
    free = cluster(1, hours=4, free_nodes=1)
    assert action(run=due_in(None, (cluster(2, hours=2), free))).candidate == free
    assert action(run=due_in(None, (cluster(8, hours=5), cluster(1, hours=40, free_nodes=1)))).candidate.work_hours == 5


def ended_with(outcome, ending):
    return attempt(1, CLUSTER, ending, gone=False, heartbeat=heartbeat(step=10, outcome=outcome))


def test_a_preempted_job_goes_on_in_its_queue_and_any_other_is_released():
    run = due_in(None)
    assert isinstance(action(ended_with(Outcome(kind="stopped", stop_reason="notice"), "preempted"), run=run), Requeue)
    assert isinstance(action(ended_with(Outcome(kind="out_of_memory"), "out_of_memory"), run=run), Release)
    assert isinstance(action(ended_with(None, "hung"), run=run), Release)
    working = attempt(1, CLUSTER, heartbeat=heartbeat(step=10), expires_at=None)
    end = action(working, run=run)
    requeued = Event(attempt=working.attempt.replace(ended=end.ending, ended_at=NOW, message=end.message))
    assert isinstance(action(working, requeued, run=run), Requeue)


def test_a_silent_job_keeps_its_place_while_its_cluster_cannot_be_reached():
    run, working = due_in(None), attempt(1, CLUSTER, heartbeat=heartbeat(step=10), expires_at=None)
    end = action(working, run=run, liveness=replace(seen(Presence.UNREACHABLE), answered_at=NOW - 100))
    ended = Event(attempt=working.attempt.replace(ended=end.ending, ended_at=NOW, message=end.message))
    assert isinstance(action(working, ended, run=run), Requeue)


def test_a_notice_at_a_cluster_rents_no_standby():
    noticed = attempt(1, CLUSTER, heartbeat=heartbeat(step=10, notice_at=NOW + 60), expires_at=None)
    assert action(noticed, run=due_in(None), presence=None) == Wait()


def test_a_job_that_someone_cancels_ends_the_run():
    end = action(queued(), run=due_in(None), liveness=seen(Presence.CANCELLED, "By the admin."))
    assert end == End("cancelled", "By the admin.")
    assert action(queued(ended="cancelled", message=end.message), run=due_in(None)) == Conclude(
        "cancelled", end.message
    )


def test_a_waiting_job_is_asked_about_once_a_minute():
    assert action(queued(), run=due_in(None), now=NOW + 59) == Wait()
    assert isinstance(action(queued(), run=due_in(None), now=NOW + 60), Probe)


def on_the_cloud(step, **fields):
    return attempt(1, ON_DEMAND, heartbeat=heartbeat(step=step, **fields))


def test_a_rented_run_queues_at_the_cluster_only_while_going_back_pays_and_is_in_time():
    back = action(on_the_cloud(100), run=due_in(None), presence=None)
    assert (back.candidate, back.standby) == (CLUSTER, True)
    for step, run in ((980, due_in(None)), (100, due_in(4.5)), (100, due_in(None).replace(optimize="time"))):
        assert not isinstance(action(on_the_cloud(step), run=run, presence=None), Launch)


def test_a_standby_may_wait_in_the_queue_for_long_and_takes_over_once_it_is_ready():
    run = due_in(None)
    waiting = standby(queued(2), run)
    assert isinstance(action(on_the_cloud(100), waiting, run=run, presence=None), Wait)
    assert action(on_the_cloud(980), waiting, run=run, presence=None).ending == "cancelled"
    ready = standby(queued(2, heartbeat=heartbeat(standby=True, ready_at=NOW)), run)
    fields = {"run": run, "presence": None, "standby_liveness": seen(None)}
    assert isinstance(action(on_the_cloud(100), ready, **fields), Stop)
