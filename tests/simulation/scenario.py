"""One seeded run of the real supervisor and policy, and the invariants that every such run must keep."""

import random
from collections import Counter
from functools import reduce

from orchestrator.cleanup.delete import delete_run
from orchestrator.policy import budget
from orchestrator.policy.observation import Observation
from orchestrator.pricing.disks import with_disk
from orchestrator.providers.base import MachineJob
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.billing import ledger
from orchestrator.runs.billing.uncertainty import bill_range
from orchestrator.runs.journal import Journal, load_state, may_have_unrecorded_machines, read_events
from orchestrator.runs.lease import Lease
from orchestrator.runs.records.identity import write_spec
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.offers import Candidate, ExecutionConfig, Offer
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Event, RunState
from orchestrator.storage.base import StoreDenied, StoreUnavailable
from orchestrator.supervisor.control import request_cancel
from tests.simulation.cloud import Cloud, Instance
from tests.simulation.market import ON_DEMAND_USD, Market
from tests.simulation.process import LEASE_S, SupervisorProcess
from tests.simulation.store import Bucket, MemoryStore
from tests.simulation.worker import CHECKPOINT_BYTES
from tests.simulation.world import START, FaultWindows, Killed, World

STEPS = 200
# A run may lose records of one of these two groups. If it lost both, only the providers' listings would name its
# machines, and only `cancel` reads those.
JOURNAL_KEYS = ("/events/", "/events/", "_summaries/", "/leases/", "/run.json", "/cancel.json")
ATTEMPT_KEYS = (
    "/heartbeat.json",
    "/orders.json",
    "/spec.json",
    "/standby.json",
    "_summaries/",
    "/leases/",
    "/run.spare.json",
)
# A smaller budget holds back too little for a slow deletion to cover the longest delay that the simulation draws.
TIGHT_BUDGET_USD = max(ON_DEMAND_USD.values()) * budget.TEARDOWN_HOURS / budget.TEARDOWN_MAX_SHARE


def make_spec(rng, tight, created_at=START, spot_share=0.6):
    """Returns a random run. A tight one has hours of work and a small budget, and any other has minutes of work."""
    hours = rng.uniform(3, 6) if tight else rng.uniform(0.1, 0.4)
    candidates = [
        Candidate(
            offer=Offer(
                provider=provider,
                region="us-east-1",
                zone=zone,
                gpu=f"G{gib}",
                gpu_count=1,
                spot=spot,
                usd_per_hour=price * (spot_share if spot else 1),
                max_usd_per_hour=price if spot else None,
            ),
            execution=ExecutionConfig(micro_batch_size=8, precision="bf16"),
            work_hours=hours * (0.8 if gib == 80 else 1),
            setup_hours=0.04,
            upload_usd_per_gb=0.09 if provider == "nebius" else 0,
            checkpoint_gb=CHECKPOINT_BYTES / 1e9,
            gpu_gib=gib,
            disk_gb=100 if gib == 24 else 400,
        )
        for (provider, gib), price in ON_DEMAND_USD.items()
        for zone, spot in (("a", True), ("b", True), ("a", False))
    ]
    market = rng.choice(["auto"] * 20 + ["on-demand"] * 3 + ["deadline"])
    recipe = Recipe(
        name="run",
        checkpoint={"every_steps": rng.choice([10, 40])},
        compute={"market": market, "spot_max_hours": rng.choice([12, 12, hours])},
        limits={"stall_minutes": 5, "deadline": "9h"},
    )
    return RunSpec(
        recipe=recipe,
        created_at=created_at,
        orch_version="0",
        total_steps=STEPS,
        candidates=candidates,
        budget_usd=TIGHT_BUDGET_USD if tight else 25,
        deadline_at=created_at + hours * 3600 * 2.5 if market == "deadline" else None,
    )


class Scenario:
    """A run whose budget, market, faults and interruptions are all drawn from one seed."""

    give_up_s = 24 * 3600

    def __init__(self, seed):
        self.rng = rng = random.Random(seed)
        self.world, self.market = World(rng), Market(seed)
        self.bucket = Bucket(self.world)
        self.store = MemoryStore(self.bucket)  # This is the test's own view, which never fails.
        self.budget_size = rng.choice(["roomy"] * 23 + ["tight", "tiny"])
        self._launch()
        horizon_s = self._expected_s() + 600
        self.outage, self.outage_error = (
            FaultWindows(self.world, 0.2, 900, horizon_s),
            rng.choice([StoreUnavailable, StoreDenied]),
        )
        self.cloud = cloud = Cloud(self.world, self.bucket, horizon_s, self.fail_in_outage, self.market)
        cloud.begin_run(self.spec.run_uid)
        cloud.error_step, cloud.crashes = rng.randrange(STEPS) if rng.random() < 0.04 else None, rng.random() < 0.02
        cloud.transient_error_cause = {3: "machine", 7: "disk"}.get(seed % 20)
        cloud.slow_boots = self.budget_size != "roomy" and rng.random() < 0.4
        if self.budget_size == "tiny":
            cloud.deletes_fail.spans.clear()
            if rng.random() < 0.3:  # This outage can outlast a whole allowance.
                self.outage.spans[:] = [(START + rng.uniform(60, 300), START + rng.uniform(600, 3000))]
        self.cancel_at = START + rng.uniform(0, rng.choice([200, horizon_s])) if rng.random() < 0.12 else None
        self.interruptions_left = rng.choice([0, 0, 1, 3])  # Each is a kill or a long sleep of the supervisor.
        self.may_delete = rng.random() < 0.4
        # Records whose keys contain one of these strings get damaged at random.
        self.damageable = rng.choice([None, None, None, None, JOURNAL_KEYS, ATTEMPT_KEYS])
        self.supervisors, self.restart_at, self.done = [], START, False
        self.own_instance = self._detach() if rng.random() < 0.15 else None
        self.tally = Counter()
        self.supervisor_exits = []  # These are the exceptions that ended supervisors before the run's end.
        self.unsupervised_spans = []  # No supervisor was running during these (start, end) spans.

    def run(self):
        """Runs the scenario to its end, checks every invariant, and returns the scenario."""
        self._drive(until=START + self.give_up_s)
        if self.cloud.run_uid:
            self._check()
        for sleeper in [
            process for process in self.supervisors if process.awake and process.run_uid != self.cloud.run_uid
        ]:
            while self.outage:
                self.world.sleep(30)
            sleeper.tick()
            assert sleeper.dead, "went on supervising a deleted run"
        self._check_nothing_is_left()
        return self

    def timeline(self):
        return "\n".join(
            f"{event.at - START:7.0f}  {event.text}" for event in read_events(self.store, "run") if event.text
        )

    def fail_in_outage(self):
        if self.outage:
            raise self.outage_error("The store does not serve.")

    def _expected_s(self):
        return self.spec.candidates[0].work_hours * 3600

    def _check_result(self):
        assert self.cloud.restore("the end") == STEPS

    def _launch(self):
        self.spec = make_spec(self.rng, self.budget_size != "roomy", self.world.now(), self.market.spot_share)
        self.spec = self.spec.replace(budget_usd=self.rng.uniform(0.02, 1)) if self.budget_size == "tiny" else self.spec
        self.unguarded_usd = 0.0
        write_spec(self.store, self.spec)

    def _detach(self):
        """Creates the machine of a detached supervisor, and returns it."""
        offer = with_disk(Offer(provider="nebius", usd_per_hour=0.05), 0, None)
        expires_at = START + budget.supervisor_allowance_s(Observation(self.spec, RunState(run="run"), START), offer)
        machine = Machine(name="own", offer=offer, role="supervisor", requested_at=START, expires_at=expires_at)
        with Lease(self.store, "run", self.world) as held:
            Journal(held).record(Event(machine=machine.replace(answered=True, created_at=START, billed_from=START)))
        instance = self.cloud.instances["own"] = Instance(self.cloud, machine, self.spec)
        self.cloud.start(machine, MachineJob("", self.spec, None))
        self.world.spawn(instance.watchdog())
        return instance

    def _drive(self, until):
        """Ticks the supervisors that are awake, and starts a new one when that is due, until `until` or the end."""
        while self.world.now() < until and not self.done:
            if self.cancel_at and self.world.now() >= self.cancel_at:
                request_cancel(self.store, "run")
                self.cloud.cancelled, self.cancel_at = True, None
            if self.damageable and self.rng.random() < 0.03:
                self._damage()
            self.supervisors = [process for process in self.supervisors if not process.dead]
            if not any(supervisor.awake for supervisor in self.supervisors) and self.world.now() >= self.restart_at:
                self.supervisors.append(
                    SupervisorProcess(self, self.own_instance if self.restart_at == START else None)
                )
            for process in [supervisor for supervisor in self.supervisors if supervisor.awake]:
                process.tick()
            self.sleep(self.cloud.timeouts.tick_s)

    def sleep(self, seconds):
        """Lets time pass, and adds to `unguarded_usd` the cost that nothing could have stopped meanwhile.

        While no supervisor runs, nothing can delete a machine whose watchdog never started. The same is true of the
        disk of a machine that its provider has stopped, since the watchdog has stopped with it.
        """
        if not any(s.awake and s.supervisor for s in self.supervisors):
            without_watchdog = [
                instance
                for instance in self.cloud.instances.values()
                if instance.exists and instance.expires_at is None
            ]
            stopped = [
                instance
                for instance in self.cloud.instances.values()
                if instance.exists and instance.paused and instance not in without_watchdog
            ]
            rates = [
                *(instance.usd_per_hour for instance in without_watchdog),
                *(instance.disk_usd_per_hour for instance in stopped),
            ]
            self.unguarded_usd += sum(rates) * seconds / 3600
            self.unsupervised_spans.append((self.world.now(), self.world.now() + seconds))
        self.world.sleep(seconds)

    def _damage(self):
        """Damages one record, with a bias towards the latest records, which matter most."""
        kind = self.rng.choice(self.damageable)
        keys = [key for key in self.bucket.keys if kind in key]
        if keys:
            self.bucket.damage(self.rng.choice(keys[-self.rng.choice([1, 3, len(keys)]) :]))
            self.tally["records damaged"] += 1

    def maybe_interrupt(self, process):
        """May kill the supervisor, or put its laptop to sleep. It is called before each request to the store."""
        if not self.interruptions_left or self.world.in_background_task or self.rng.random() > 0.01:
            return
        self.interruptions_left -= 1
        self.restart_at = self.world.now() + self.rng.choice(
            [10, 300, 3000, 300 if self.budget_size == "roomy" else 20000]
        )
        process.awake = False
        if self.damageable is JOURNAL_KEYS:  # The summary would make up for lost events, so it is lost too.
            self.bucket.delete(RunKeys("run").summary)
            self._damage()
            for key in self.bucket.under(RunKeys("run").events)[-self.rng.randint(1, 8) :]:
                self.bucket.damage(key)
        if self.rng.random() < 0.6:
            process.dead = True
            raise Killed
        if self.may_delete and not self.done:
            self._delete_meanwhile()
        self._drive(until=self.world.now() + self.rng.uniform(30, 3000))
        process.awake = True

    def _delete_meanwhile(self):
        """Cancels and deletes the run from another computer, and perhaps launches a new run of the same name."""
        self.may_delete, self.cancel_at, self.restart_at = False, self.world.now(), self.world.now() + 1
        self._drive(until=self.world.now() + self.give_up_s)
        self._check()
        self.world.sleep(LEASE_S + 1)
        if may_have_unrecorded_machines(self.store, load_state(self.store, "run")) or self.damageable is JOURNAL_KEYS:
            for key in list(self.bucket.keys):  # The user deletes the run with the bucket's own tools.
                self.bucket.delete(key)
        else:
            delete_run(self.store, "run")
        self.cloud.run_uid, self.cancel_at = None, None
        self.tally["runs deleted while their supervisor slept"] += 1
        if self.rng.random() < 0.7:
            self._launch()
            self.cloud.begin_run(self.spec.run_uid)
            self.done = False

    def _check_nothing_is_left(self):
        # If the one event about a detached supervisor's machine is lost, only its watchdog can delete that machine.
        self.world.sleep(
            self.cloud.timeouts.unconfirmed_s
            + 900
            + (3600 if self.own_instance and self.damageable is JOURNAL_KEYS else 0)
        )
        assert not [instance.name for instance in self.cloud.instances.values() if instance.exists], (
            "a machine was left"
        )

    def _check(self):
        cloud, state = self.cloud, self.state
        assert self.done and state.finished, f"unfinished: {state.state}"
        self._check_nothing_is_left()
        self.invoice_usd = cloud.invoice_usd(self.spec.run_uid)
        assert self.invoice_usd - self.unguarded_usd <= self.spec.budget_usd, f"overspent: {self.invoice_usd:.2f}"
        allowed = {
            "succeeded": True,
            "over_budget": self.budget_size != "roomy",
            "cancelled": cloud.cancelled,
            "failed": cloud.error_step is not None or cloud.crashes,
        }
        assert allowed[state.state], f"a feasible run ended as {state.state}"
        cloud.restore("the end")
        if state.state == "succeeded":
            self._check_result()
        endings = Counter(attempt.ended for attempt in state.attempts)
        self.tally.update([f"runs {state.state}", *(f"attempts {ending}" for ending in endings.elements())])
        self.tally.update(f"standbys {standby.ended}" for standby in state.standbys)
        self.tally.update("standbys that took over" for attempt in state.attempts if attempt.took_over_at)
        self.tally.update("allowances cut" for machine in state.machines if machine.cuts)
        self.tally.update("prices that moved" for machine in state.machines if len(machine.price_spans) > 1)
        self.tally["machines outbid"] += cloud.times_outbid
        if not self.damageable:
            self._check_journal(state, endings)

    def _check_journal(self, state, endings):
        errors = [attempt for attempt in state.attempts[:-1] if attempt.ended == "failed"]
        assert all(attempt.cause for attempt in errors), "relaunched after the user's error"
        for error in errors:
            after = state.attempts[state.attempts.index(error) + 1]
            assert after.machine != error.machine, "went on with a machine that may have caused the error"
            assert error.cause != "disk" or after.candidate.disk_gb > error.candidate.disk_gb, "the disk did not grow"
        assert endings["crashed"] <= 3 + 3 * endings["preempted"], "a crash loop went on"
        overflows = [
            (attempt.candidate.gpu_gib, attempt.candidate.execution)
            for attempt in state.attempts
            if attempt.ended == "out_of_memory"
        ]
        assert len(overflows) == len(set(overflows)), "ran out of memory the same way twice"
        rebuilt = reduce(RunState.apply, read_events(self.store, "run"), RunState(run="run", run_uid=self.spec.run_uid))
        assert rebuilt == state == load_state(self.store, "run"), "the summary differs from the events"
        self._check_bill(state)

    def _check_bill(self, state):
        """Checks that the invoice lies within the range of orch's bill, give or take one tick for each machine.

        The check is skipped for a detached supervisor, a pause or a delayed deletion, which nobody may have seen.
        """
        bounds = bill_range(
            state, ledger.spent_usd(self.spec, state, self.world.now()), self.world.now(), supervised=False
        )
        instances = [instance for instance in self.cloud.instances.values() if instance.run_uid == self.spec.run_uid]
        slack_usd = sum(instance.max_usd_per_hour for instance in instances) * self.cloud.timeouts.tick_s / 3600
        if not (
            self.own_instance or self.cloud.deletes_fail.spans or any(instance.was_paused for instance in instances)
        ):
            self.tally["bills checked"] += 1
            low_usd, high_usd = 0.98 * bounds.low_usd - slack_usd, 1.02 * bounds.high_usd + slack_usd
            assert low_usd <= self.invoice_usd <= high_usd, f"the invoice is {self.invoice_usd:.3f}, the bill {bounds}"
