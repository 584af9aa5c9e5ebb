"""The supervisor's computer sleeps at moments that are too rare for the simulation's first seeds to reach."""

import random
from types import SimpleNamespace

import pytest

from orchestrator.providers.registry import Providers
from orchestrator.runs.journal import Journal
from orchestrator.runs.lease import AlreadySupervised, Lease
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.records.machines import Timeouts
from orchestrator.supervisor.fleet import Fleet
from orchestrator.supervisor.monitor import AttemptMonitor
from tests.policy.cases import SPOT, attempt, heartbeat
from tests.simulation.store import Bucket, MemoryStore
from tests.simulation.world import START, World


@pytest.fixture
def world():
    return World(random.Random(0))


def test_a_heartbeat_read_after_a_sleep_counts_as_heard_on_waking(world):
    keys, bucket = AttemptKeys("run", "000001-a"), Bucket(world)
    codec.write(MemoryStore(bucket), keys.heartbeat, heartbeat())
    monitor = AttemptMonitor(MemoryStore(bucket, before_request=lambda: world.sleep(3000)), keys, world.now())
    monitor.poll_heartbeat(world, 0)
    assert monitor.liveness.heard_at == monitor.liveness.progressed_at == world.now()


@pytest.mark.parametrize(("slept_s", "billed_s"), [(10, 0), (3000, 3000)])
def test_a_paused_machine_is_free_only_if_it_cannot_have_woken_up(world, slept_s, billed_s):
    provider = SimpleNamespace(timeouts=Timeouts(), release=lambda _: True)
    with Lease(MemoryStore(Bucket(world)), "run", world) as lease:
        journal = Journal(lease)
        journal.record(event := attempt(1, SPOT, "preempted", gone=False))
        fleet = Fleet(journal, Providers(provider), world.submit)
        fleet.saw_stopped(event.machine, START, START)
        world.sleep(slept_s)
        fleet.release(event.machine)
        fleet.collect()
    assert journal.state.machines[0].billed_until == START + billed_s


def test_a_claimant_that_slept_before_reading_the_lease_still_yields_to_a_living_holder(world):
    bucket, naps_s = Bucket(world), [0, 0, 3000]  # The claimant sleeps for this long before each request.
    holder = Lease(MemoryStore(bucket), "run", world).__enter__()

    def before_request():
        world.sleep(naps_s.pop(0) if naps_s else 1)
        holder.renew_if_due()

    with pytest.raises(AlreadySupervised):
        Lease(MemoryStore(bucket, before_request), "run", world).__enter__()
