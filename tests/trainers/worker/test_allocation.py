"""A job at a cluster finds its next attempt by itself, and the run's state and bill follow it without a supervisor."""

import time

import pytest

from orchestrator.providers.registry import Providers
from orchestrator.runs import requeue
from orchestrator.runs.journal import Journal, load_state
from orchestrator.runs.lease import Lease
from orchestrator.runs.records import codec
from orchestrator.runs.records.identity import write_spec
from orchestrator.runs.records.layout import AttemptKeys, RunKeys
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.messages import AttemptSpec, Cancel, Heartbeat, Outcome, WorkerControl
from orchestrator.runs.records.state import Attempt, Event
from orchestrator.runs.status import read_status
from orchestrator.storage.open import open_store
from orchestrator.supervisor.reconcile import reconcile
from orchestrator.system.threads import in_background
from tests.policy.cases import spec
from tests.policy.test_queues import cluster
from trainers.worker.allocation import ClusterJob, JobIsOver
from trainers.worker.preemption import time_limit_lead_s

FIRST, CLUSTER = AttemptKeys("run", "000001-aaaaaa"), cluster(price=3.6)
NOTICE = Outcome(kind="stopped", stop_reason="notice")


@pytest.fixture
def store(tmp_path):
    """Returns a store whose run was submitted at the time 1,000, with an allowance of 500 s."""
    store, run = open_store(str(tmp_path)), spec([CLUSTER])
    write_spec(store, run)
    machine = Machine(name="m", offer=CLUSTER.offer, requested_at=1000, queued_at=1000, expires_at=1500).launched(1000)
    with Lease(store, "run") as lease:
        attempt = Attempt(id=FIRST.attempt, machine="m", candidate=CLUSTER, started_at=1000)
        Journal(lease).record(Event(attempt=attempt, machine=machine))
    codec.write(store, FIRST.spec, attempt_spec(FIRST).replace(machine_record=machine))
    codec.write(store, FIRST.control, WorkerControl(expires_at=1500, queued_at=1000))
    return store


def attempt_spec(keys):
    return AttemptSpec(id=keys.attempt, machine="m", candidate=CLUSTER, ranks=1, heartbeat_s=1)


def allocate(store, began_at=2000, steps=(0, 0), outcome=NOTICE):
    """Runs one allocation of 100 s, and returns the job as it is before it moves on."""
    job = ClusterJob(store, FIRST)
    job.join(0, 1, "127.0.0.1")
    times = {"started_at": began_at + 10, "stages": {"installing": 10}, "training_since": began_at + 20}
    progress = {"from_step": steps[0], "step": steps[1], "checkpoint_step": steps[1]}
    codec.write(store, job.keys.heartbeat, Heartbeat(count=1, at=began_at + 100, outcome=outcome, **times, **progress))
    return job


def test_the_job_the_status_and_a_later_supervisor_agree_on_attempts_allowance_and_bill(store):
    allocate(store, 2000, (0, 10)).advance()
    allocate(store, 5000, (10, 20), outcome=None)  # This one is killed, and so does not store its successor.
    third = allocate(store, 9000, (20, 30), outcome=None)
    assert third.keys.attempt == "000003-aaaaaa"
    assert codec.read(store, third.keys.control, WorkerControl).allocated_at(9000).expires_at == 9300
    status = read_status(store, "run")  # The last heartbeat is decades old, and the bill stops there.
    assert (status.state.machine("m").expires_at, status.spent_usd) == (9300, pytest.approx(0.3))

    third.advance()
    assert read_status(store, "run").shown_state == "queued"
    allocate(store, 20_000, (30, 40), Outcome(kind="succeeded"))
    status = read_status(store, "run")
    assert (status.state.finished, status.state.result_step, status.may_still_be_billing) == (True, 40, [])
    assert status.spent_usd == pytest.approx(0.4)
    with Lease(store, "run") as lease:
        reconcile(journal := Journal(lease), Providers())
    assert (journal.state.verdict, journal.state.lost_events) == ("succeeded", 0)
    assert journal.state.attempts == status.state.attempts
    assert [(attempt.from_step, attempt.step) for attempt in journal.state.attempts] == [
        (step, step + 10) for step in range(0, 40, 10)
    ]


@pytest.mark.parametrize(
    "outcome",
    [
        *(Outcome(kind=kind) for kind in ("succeeded", "error", "out_of_memory", "bad_host")),
        *(Outcome(kind="stopped", stop_reason=reason) for reason in ("cancel", "budget", "move")),
    ],
)
def test_a_job_takes_no_further_allocation_after_an_ending_that_would_only_be_repeated(store, outcome):
    with pytest.raises(JobIsOver):
        allocate(store, outcome=outcome).advance()
    assert len(load_state(store, "run").attempts) == 1


@pytest.mark.parametrize(("outcome", "most"), [(NOTICE, 10), (Outcome(kind="crashed"), 3)])
def test_a_job_that_saves_nothing_new_stops_asking_for_allocations(store, outcome, most):
    for _ in range(most - 1):
        allocate(store, outcome=outcome).advance()
    with pytest.raises(JobIsOver, match="saved nothing new"):
        allocate(store, outcome=outcome).advance()


def test_a_job_does_not_begin_once_its_run_is_cancelled_or_has_moved(store):
    allocate(store, steps=(0, 10)).advance()
    codec.write(store, RunKeys("run").cancel, Cancel())
    with pytest.raises(JobIsOver, match="cancelled"):
        allocate(store)
    store.delete([RunKeys("run").cancel])
    elsewhere = AttemptKeys("run", "000002-000000")
    codec.write(store, elsewhere.spec, attempt_spec(elsewhere))
    with pytest.raises(JobIsOver, match="elsewhere"):
        allocate(store)


def test_a_node_that_replaces_a_lost_one_begins_the_next_attempt_with_its_peer(store):
    def join(node):
        job = ClusterJob(store, FIRST)
        return job.join(node, 2, f"10.0.0.{node}"), job.keys.attempt

    for attempt in (FIRST, requeue.next_keys(FIRST)):
        late = in_background(join, 1)
        allocation, joined = join(0)
        assert (allocation, joined) == late.result() and joined == attempt.attempt
        assert [member.address for member in allocation.members] == ["10.0.0.0", "10.0.0.1"]


def test_a_node_waits_for_as_long_as_node_0_stores_its_result(store):
    codec.write(store, FIRST.spec, attempt_spec(FIRST).replace(heartbeat_s=0.2))
    job = allocate(store, outcome=None)
    waiting = in_background(job.await_outcome)
    for count in range(2, 40):
        codec.write(store, FIRST.heartbeat, Heartbeat(count=count, at=0, started_at=0))
        time.sleep(0.1)
    assert not waiting.done()
    waiting.result()  # Node 0 has fallen silent, so this node stores the next attempt.
    job.advance()

    codec.write(store, FIRST.heartbeat, Heartbeat(count=40, at=0, started_at=0, outcome=Outcome(kind="succeeded")))
    with pytest.raises(JobIsOver, match="finished"):
        allocate(store)
    assert [attempt.ended for attempt in load_state(store, "run").attempts] == ["succeeded"]


def test_a_job_stops_ahead_of_a_time_limit_by_its_saves_and_loses_little_of_a_short_allocation():
    timed = Heartbeat(count=1, at=0, started_at=0, save_s=100, step_s=10)
    assert time_limit_lead_s(CLUSTER, timed, 4 * 3600) == 2.5 * 100 + 2 * 10 + 3 + 180
    assert time_limit_lead_s(CLUSTER, timed.replace(save_s=1, step_s=1), 120) == 7.5 + 30
