"""The real supervisor's bill and budget under moving spot prices, checked against the simulated provider's invoice."""

import random
from collections import Counter

import pytest

from orchestrator.providers.registry import Providers
from orchestrator.runs.billing import ledger
from orchestrator.runs.billing.uncertainty import bill_range
from orchestrator.runs.journal import Journal
from orchestrator.runs.lease import Lease
from orchestrator.runs.records.identity import write_spec
from orchestrator.supervisor.loop import Supervisor
from tests.simulation.cloud import Cloud
from tests.simulation.market import Market
from tests.simulation.scenario import make_spec
from tests.simulation.store import Bucket, MemoryStore
from tests.simulation.world import START, World

HOUR = 3600


class ScriptedMarket(Market):
    """A market in which `share(offer, hours)` is the spot price as a share of on-demand. The plan assumes 0.3."""

    def __init__(self, share):
        super().__init__(0)
        self.with_fixed_prices()
        self._share, self._phase_s, self.shows_history = share, 0, True

    def spot_usd_per_hour(self, offer, at):
        return self._share(offer, self._period(at) / 4) * self.on_demand_usd_per_hour(offer)


class Run:
    """Four hours of work on one provider's spot machines, where nothing fails."""

    def __init__(self, provider, share, budget_usd=25):
        self.world, self.requests = World(random.Random(0)), Counter()
        self.cloud = cloud = Cloud(self.world, bucket := Bucket(self.world), 0, market=ScriptedMarket(share))
        vars(cloud).update(
            fault_occurs=lambda _: False,
            provider_errors={},
            max_micro_batch={24: 8},
            slowness=1,
            mean_spot_lifetime_s=1e12,
            spot_refusal_chance=0,
        )
        vars(cloud).update(no_capacity=False, deletes_fail=False, status_fails=False)
        spec = make_spec(random.Random(0), tight=True, spot_share=0.3)
        offered = (
            candidate
            for candidate in spec.candidates
            if (candidate.offer.provider, candidate.gpu_gib) == (provider, 24)
        )
        candidates = tuple(candidate.replace(work_hours=4, upload_usd_per_gb=0) for candidate in offered)
        recipe = spec.recipe.changed("compute", market="spot").changed("checkpoint", every_steps=1000)
        self.spec = spec.replace(recipe=recipe, candidates=candidates, budget_usd=budget_usd, deadline_at=None)
        self.store = MemoryStore(bucket, lambda: self.requests.update([(self.world.now() - START) // HOUR]))
        cloud.begin_run(self.spec.run_uid)
        write_spec(self.store, self.spec)

    def supervise(self, hours=24):
        until = self.world.now() + hours * HOUR
        with Lease(self.store, "run", self.world, 180) as lease:
            journal = Journal(lease)
            supervisor = Supervisor(self.spec, journal, Providers(self.cloud), submit=self.world.submit)
            while self.world.now() < until and not supervisor.tick():
                self.world.sleep(10)
        self.state = journal.state
        return self

    def leave_alone(self, hours):
        self.world.sleep(hours * HOUR)
        return self

    @property
    def invoice_usd(self):
        return self.cloud.invoice_usd(self.spec.run_uid)

    @property
    def bill(self):
        return ledger.bill(self.spec, self.state, self.world.now())


@pytest.mark.parametrize("provider", ["aws", "nebius"])
def test_the_bill_has_the_disk_and_the_address(provider):
    run = Run(provider, lambda *_: 0.3).supervise()
    assert run.bill.total_usd == pytest.approx(run.invoice_usd, rel=0.002)
    assert run.bill.disks_and_addresses_usd > 0.03 * run.invoice_usd


def test_the_bill_follows_a_price_that_moves():
    run = Run("nebius", lambda _, hours: 0.3 + 0.6 * abs(hours % 3 - 1.5) / 1.5).supervise()
    assert run.state.state == "succeeded"
    assert run.bill.total_usd == pytest.approx(run.invoice_usd, rel=0.01)


def test_prices_that_move_a_little_cost_hardly_a_request():
    still, drifting = (Run("nebius", lambda _, hours, by=by: 0.3 + by * hours).supervise() for by in (0, 0.01))
    assert drifting.bill.total_usd > 1.05 * still.bill.total_usd
    assert drifting.requests[2] == still.requests[2]


@pytest.mark.parametrize("provider", ["aws", "nebius"])
@pytest.mark.parametrize("supervised_hours", [0.2, 24])
def test_the_budget_holds_when_the_price_triples(provider, supervised_hours):
    run = Run(provider, lambda _, hours: 0.3 if hours < 0.5 else 1.0, budget_usd=1.5)
    assert run.supervise(supervised_hours).leave_alone(12).invoice_usd <= 1.5
    assert run.supervise().state.state == "over_budget"
    assert 1.0 < run.invoice_usd <= 1.5


def test_the_budget_holds_after_a_spike_that_nobody_saw():
    run = Run("nebius", lambda _, hours: 1.0 if 0.5 <= hours < 1.5 else 0.3, budget_usd=1.5)
    run.supervise(0.2).leave_alone(1.4).supervise()
    assert run.invoice_usd <= 1.5
    bounds = bill_range(run.state, run.bill.total_usd, run.world.now(), supervised=False)
    assert bounds.low_usd <= run.invoice_usd <= bounds.high_usd
    assert "its spot price may have moved" in bounds.reasons[0]


def test_a_budget_that_pays_for_the_job_at_a_steady_price_finishes_it_on_one_machine():
    run = Run("nebius", lambda *_: 0.3, budget_usd=1.3).supervise()
    assert (run.state.state, len(run.state.machines)) == ("succeeded", 1)


def test_the_history_of_aws_prices_the_hours_that_nobody_watched():
    run = Run("aws", lambda _, hours: 0.37 if 0.5 <= hours < 3 else 0.3).supervise(0.2).leave_alone(3.5).supervise()
    assert run.bill.total_usd == pytest.approx(run.invoice_usd, rel=0.002)
    assert not bill_range(run.state, run.bill.total_usd, run.world.now(), supervised=False).reasons


def test_a_machine_that_is_outbid_is_replaced_in_the_zone_that_is_now_cheapest():
    run = Run("aws", lambda offer, hours: 0.9 if offer.zone == "a" and hours >= 1 else 0.3).supervise()
    assert [(attempt.candidate.offer.zone, attempt.ended) for attempt in run.state.attempts] == [
        ("a", "preempted"),
        ("b", "succeeded"),
    ]


def test_a_price_that_rose_since_the_plan_changes_the_first_choice():
    run = Run("nebius", lambda offer, _: 0.9 if offer.zone == "a" else 0.35).supervise(0.1)
    assert [(machine.offer.zone, machine.offer.usd_per_hour) for machine in run.state.machines] == [("b", 0.35 * 0.8)]


def test_a_provider_that_never_names_its_prices_only_delays_a_rental():
    def hang(offers):
        yield 1e9

    run = Run("nebius", lambda *_: 0.3)
    run.cloud.quotes = hang
    assert run.supervise(0.1).state.machines[0].requested_at - START == 90


def test_a_stopped_machines_disk_is_billed_until_it_is_deleted():
    run = Run("nebius", lambda *_: 0.3).supervise(0.5)
    (instance,) = run.cloud.instances.values()
    instance.set(paused=True, was_paused=True)
    run.leave_alone(100).supervise(0.1)
    assert ledger.machine_usd(run.state.machines[0], run.world.now()) == pytest.approx(instance.compute_usd, rel=0.01)


def test_the_bills_range_allows_for_a_price_that_fell_while_nobody_read_it():
    run = Run("nebius", lambda _, hours: 0.15 if 0.5 <= hours < 2 else 1.0).supervise(0.2).leave_alone(2).supervise()
    bounds = bill_range(run.state, run.bill.total_usd, run.world.now(), supervised=False)
    assert bounds.low_usd <= run.invoice_usd < 0.9 * run.bill.total_usd


def test_a_run_ends_only_once_the_price_of_its_last_minutes_is_read():
    (machine,) = Run("nebius", lambda *_: 0.3).supervise().state.machines
    assert machine.priced_until >= machine.billed_until
