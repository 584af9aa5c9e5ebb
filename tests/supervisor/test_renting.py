"""What supervising costs in requests, and how many machines a detached supervisor may be paid for."""

import random
import time
from collections import Counter

import pytest

from orchestrator.messages.errors import OrchError
from orchestrator.providers.base import LaunchError, ProviderError
from orchestrator.providers.registry import Providers
from orchestrator.runs.journal import Journal, load_state
from orchestrator.runs.lease import Lease
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.machines import Timeouts
from orchestrator.runs.records.offers import Offer
from orchestrator.runs.records.refusals import Scope
from orchestrator.storage.open import open_store
from orchestrator.supervisor import detach
from orchestrator.supervisor.control import request_cancel
from orchestrator.supervisor.loop import Supervisor
from tests.policy.cases import spec
from tests.simulation.cloud import Cloud
from tests.simulation.scenario import make_spec
from tests.simulation.store import Bucket, MemoryStore
from tests.simulation.world import World


def test_an_hour_of_supervising_makes_few_requests_and_still_hears_a_cancel():
    world, requests_by_hour = World(random.Random(0)), Counter()
    cloud = Cloud(world, bucket := Bucket(world), 0)
    vars(cloud).update(
        timeouts=Timeouts(),
        fault_occurs=lambda _: False,
        provider_errors={},
        max_micro_batch={24: 8, 80: 8},
        slowness=1,
    )
    vars(cloud).update(no_capacity=False, deletes_fail=False, status_fails=False)
    run = make_spec(random.Random(0), tight=True).replace(budget_usd=100, deadline_at=None)
    run = run.replace(recipe=run.recipe.changed("compute", market="on-demand").changed("checkpoint", every_steps=1000))
    store = MemoryStore(bucket, lambda: requests_by_hour.update([world.now() // 3600]))
    cloud.begin_run(run.run_uid)
    with Lease(store, "run", world) as lease:
        supervisor = Supervisor(run, Journal(lease), Providers(cloud), submit=world.submit)

        def supervise(seconds):
            return any(supervisor.tick() or world.sleep(1) for _ in range(seconds))

        assert not supervise(2 * 3600)
        assert requests_by_hour[max(requests_by_hour)] <= 2400  # The worker makes 1,100 of these requests.
        request_cancel(cloud.store, "run")
        assert supervise(60)


class RefusingProvider:
    """Fails every launch with the given error, and records where it was asked."""

    timeouts = Timeouts()

    def __init__(self, error):
        self.error, self.asked, self.released = error, [], 0

    def handle(self, name, offer):
        return {}

    def launch(self, machine, job):
        self.asked.append(machine.offer.place)
        raise self.error

    def release(self, machine):
        self.released += 1
        return True

    def price(self, machine):
        return None


@pytest.mark.parametrize(
    ("error", "asked"),
    [
        (LaunchError("setup", "No solution found.", billed_from=time.time()), 1),
        (LaunchError("bad_host", "It timed out.", billed_from=time.time()), 3),
        (LaunchError("capacity", "None left."), 8),
        (LaunchError("unguarded", "Denied.", scope=Scope(), billed_from=time.time()), 2),
    ],
)
def test_a_supervisors_machine_is_tried_elsewhere_only_where_that_can_help(tmp_path, monkeypatch, error, asked):
    store, provider = open_store(str(tmp_path)), RefusingProvider(error)
    codec.write(store, RunKeys("run").spec, spec(budget_usd=1000))
    offers = [Offer(provider=name, region=f"r{n}", usd_per_hour=0.1) for name in "ab" for n in range(4)]
    monkeypatch.setattr(detach, "supervisor_offers", lambda _: offers)
    monkeypatch.setattr(detach, "Providers", lambda: Providers(provider))
    monkeypatch.setattr(detach, "_POLL_S", 0.01)
    with pytest.raises(OrchError, match=str(error)):
        detach.detach(store, "run", lambda _: None)
    assert len(provider.asked) == asked
    assert provider.released == (asked if error.billed_from else 0)
    assert not [machine for machine in load_state(store, "run").machines if machine.may_exist]


def test_a_detach_that_fails_names_the_machine_that_it_could_not_delete(tmp_path, monkeypatch):
    class UndeletingProvider(RefusingProvider):
        def release(self, machine):
            raise ProviderError("It is still provisioning.")

    store, provider = (
        open_store(str(tmp_path)),
        UndeletingProvider(LaunchError("setup", "No.", billed_from=time.time())),
    )
    codec.write(store, RunKeys("run").spec, spec(budget_usd=1000))
    monkeypatch.setattr(detach, "supervisor_offers", lambda _: [Offer(provider="a", region="r", usd_per_hour=0.1)])
    monkeypatch.setattr(detach, "Providers", lambda: Providers(provider))
    with pytest.raises(OrchError, match=r"orch-\S+ may still be billing: `orch cancel run`"):
        detach.detach(store, "run", lambda _: None)
