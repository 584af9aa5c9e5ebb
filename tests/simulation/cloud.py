"""Simulated providers that fail in every known way, and that keep an invoice independent of orch's own bill."""

import math

from orchestrator.pricing.disks import ordered_gb
from orchestrator.providers.base import LaunchError, LaunchResult, ProviderError
from orchestrator.providers.skypilot.machine_options import node_config
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.machines import PRICE_MARGIN, Machine, Presence, Sighting, Timeouts
from tests.simulation.market import ADDRESS_USD_PER_HOUR, Market, disk_usd_per_hour
from tests.simulation.store import MemoryStore
from tests.simulation.worker import Worker
from tests.simulation.world import FaultWindows

DELETES_FAIL_S = 600
# Each fault has a chance per opportunity, and a limit per run, since a run that always meets a bad host cannot finish.
FAULTS = {
    "bad_host": (0.08, 2),
    "hang": (0.08, 1),
    "late_create": (0.08, 2),
    "setup_fails": (0.05, 1),
    "slow_boot": (0.08, 2),
}
CLOCK_ERROR_S = 900


def wrong_clock_s(random):
    """Returns a random error for a computer's clock, which is 0 half of the time."""
    return random.choice([0, random.uniform(-CLOCK_ERROR_S, CLOCK_ERROR_S)])


def max_price(machine):
    """Returns the cap on the spot price that the machine's launch would send to the provider."""
    config = node_config(machine)
    return float(config["InstanceMarketOptions"]["SpotOptions"]["MaxPrice"]) if config else math.inf


class Instance:
    """One machine as the provider sees it, with what it has really cost."""

    def __init__(self, cloud, machine, spec):
        self.cloud, self.name, self.offer, self.role = cloud, machine.name, machine.offer, machine.role
        self.run_uid = spec.run_uid
        markup = cloud.world.random.choice([1, 1, 0.9, PRICE_MARGIN])
        self._fixed_usd_per_hour, self._max_price = self.offer.usd_per_hour * markup, max_price(machine)
        gb = ordered_gb(self.offer, machine.disk_gb, spec.recipe.compute if self.role == "worker" else None)
        self.disk_usd_per_hour = disk_usd_per_hour(self.offer.provider, gb)
        self.extras_usd_per_hour = self.disk_usd_per_hour + ADDRESS_USD_PER_HOUR.get(self.offer.provider, 0.0)
        self.exists, self.paused, self.notice_at, self.worker = True, False, None, None
        self.expires_at = self.idle_since = None
        self.was_paused = self.at_risk = False
        self.compute_usd = self.transfer_usd = 0.0
        self.created_at = self._billed_to = cloud.world.now()
        self.stopped_at = None  # This is when the instance was first paused or removed.

    def price_at(self, at):
        if not self.offer.spot:
            return self._fixed_usd_per_hour
        return min(self._max_price, self.cloud.market.spot_usd_per_hour(self.offer, at))

    @property
    def usd_per_hour(self):
        return self.price_at(self.cloud.world.now()) + self.extras_usd_per_hour

    @property
    def max_usd_per_hour(self):
        """The most that the market could come to charge for this instance."""
        if not self.offer.spot:
            return self.usd_per_hour
        return min(self._max_price, self.cloud.market.on_demand_usd_per_hour(self.offer)) + self.extras_usd_per_hour

    def bill(self):
        """Adds the time since the last call to the instance's cost. A paused instance pays only for its disk."""
        now = self.cloud.world.now()
        while self.exists and self._billed_to < now:
            until = min(now, self.cloud.market.next_move_at(self._billed_to))
            rate = self.disk_usd_per_hour if self.paused else self.price_at(self._billed_to) + self.extras_usd_per_hour
            self.compute_usd += (until - self._billed_to) / 3600 * rate
            self._billed_to = until
        self._billed_to = now

    def preempt_when_outbid(self):
        """Gives notice once the market's price has passed the cap, and removes the instance two minutes later."""
        world, market = self.cloud.world, self.cloud.market
        while self.exists and market.spot_usd_per_hour(self.offer, world.now()) <= self._max_price:
            yield market.next_move_at(world.now()) - world.now()
        if self.exists and not self.notice_at:
            self.notice_at, self.cloud.times_outbid = world.now() + 120, self.cloud.times_outbid + 1
            yield 120
            self.set(exists=False)

    def set(self, **changes):
        """Changes attributes, after billing the time so far at the old rate."""
        self.bill()
        vars(self).update(changes)
        if self.paused or not self.exists:
            self.stopped_at = self.stopped_at or self.cloud.world.now()

    def job_ended(self):
        self.idle_since = self.cloud.world.now()

    def watchdog(self):
        """Deletes the instance when its allowance ends, or when it has been idle for too long."""
        world = self.cloud.world
        while self.exists:
            due = min(self.expires_at, (self.idle_since or 1e18) + self.cloud.timeouts.self_removal_s)
            if world.now() >= due and not self.paused and not self.cloud.deletes_fail:
                self.set(exists=False)
            yield 5 if world.now() >= due else min(240, due - world.now())

    def preempt_eventually(self):
        """Takes the spot instance away at a random time, in one of the ways that providers do."""
        random = self.cloud.world.random
        yield random.expovariate(1 / self.cloud.mean_spot_lifetime_s)
        if random.random() < 0.3:
            self.at_risk = True
            yield random.choice([0, 100, 600, 6000])
        style = random.choice(["vanish", "exit", "pause", "notice", "notice"])
        if style == "notice":
            warning_s = random.choice([5, 30, 120, 120, 300])
            self.notice_at = self.cloud.world.now() + warning_s
            yield warning_s
        self.set(paused=True, was_paused=True) if style in ("exit", "pause") else self.set(exists=False)
        if style == "pause":
            yield random.uniform(20, 900)
            self.set(paused=False)


class Cloud:
    """A provider on the simulation's clock. Its slow calls are generators that yield the seconds that they take."""

    worker_class = Worker
    timeouts = Timeouts(
        tick_s=30, heartbeat_s=30, probe_after_s=45, lost_after_s=150, self_removal_s=300, unconfirmed_s=300
    )

    def __init__(self, world, bucket, horizon_s, before_request=lambda: None, market=None):
        """`before_request` is called ahead of each request of a worker to the store, as in `MemoryStore`."""
        self.market, self.times_outbid = market or Market(0).with_fixed_prices(), 0
        self.world, self.bucket, self.before_request, random = world, bucket, before_request, world.random
        self.store = MemoryStore(bucket)
        self.run_uid = None  # This identifies the run that currently has the name "run".
        self.slow_boots = False  # If this is true, every boot is slow.
        self.instances, self._aborted, self.fault_counts = {}, set(), dict.fromkeys(FAULTS, 0)
        self.deletes_fail = FaultWindows(world, 0.3, DELETES_FAIL_S, horizon_s)
        self.status_fails = FaultWindows(world, 0.3, 3600, horizon_s)
        self.no_capacity = FaultWindows(world, 0.15, 2400, horizon_s / 4)
        self.mean_spot_lifetime_s = random.choice([120, 900, 3600])
        self.spot_refusal_chance = random.choice([0, 0.3, 0.8])
        self.provider_errors = {"aws": random.choice(["quota", "credentials"])} if random.random() < 0.2 else {}
        # This maps a GPU's memory in GiB to the largest micro-batch that really fits.
        self.max_micro_batch = {24: random.choice([8, 8, 8, 2, 0]), 80: 8}
        # This is a step's real duration divided by its planned duration.
        self.slowness = random.choice([0.6, 1, 1, 1.6])
        self.error_step, self.crashes, self.cancelled = None, False, False
        # If this is set, one error with this cause occurs halfway, and the next machine does not repeat it.
        self.transient_error_cause = None
        self._overflowed, self._committed_step = set(), 0

    def begin_run(self, run_uid):
        self.run_uid, self.cancelled, self._committed_step = run_uid, False, 0

    def fault_occurs(self, fault):
        chance, limit = FAULTS[fault]
        occurs = self.world.random.random() < chance and self.fault_counts[fault] < limit
        self.fault_counts[fault] += occurs
        return occurs

    def overflows(self, candidate):
        """Returns whether the candidate's micro-batch runs out of GPU memory."""
        setting = (candidate.gpu_gib, candidate.execution.micro_batch_size)
        if setting[1] > self.max_micro_batch[setting[0]]:
            self._overflowed.add(setting)
        return setting in self._overflowed

    def commit(self, store, keys, step, superseded):
        """Stores a checkpoint. Unless its writer was superseded, no later attempt may start before its step."""
        store.put(f"{keys.checkpoints}{step:08d}", b"")
        self._committed_step = self._committed_step if superseded else step

    def restore(self, attempt):
        """Returns the highest step of the highest attempt, which is the checkpoint that a real worker restores."""
        keys = [entry.key for entry in self.store.list(RunKeys("run").checkpoints)]
        step = int(keys[-1][-8:]) if keys else 0
        assert step >= self._committed_step, f"{attempt} restores step {step}, but {self._committed_step} was committed"
        return step

    def workers(self):
        return [
            instance.worker
            for instance in self.instances.values()
            if instance.worker and instance.run_uid == self.run_uid
        ]

    def invoice_usd(self, run_uid):
        for instance in self.instances.values():
            instance.bill()
        return sum(
            instance.compute_usd + instance.transfer_usd
            for instance in self.instances.values()
            if instance.run_uid == run_uid
        )

    def handle(self, name, offer):
        return {}

    def launch(self, machine, job):
        random, offer = self.world.random, machine.offer
        laptop = getattr(job.clock, "process", None)
        yield random.uniform(1, 20)  # Only this first part of a launch needs the laptop to be awake.
        while laptop and not (laptop.awake or laptop.dead):
            yield 30
        if laptop and laptop.dead:
            raise LaunchError("aborted", "Its process is gone.")
        job.confirm()
        assert job.spec.run_uid == self.run_uid, "launched for a deleted run"
        yield random.uniform(0, 3)
        if offer.provider in self.provider_errors:
            raise LaunchError(self.provider_errors[offer.provider], "Refused.")
        if machine.name in self._aborted:
            raise LaunchError("aborted", "Aborted.")
        if self.no_capacity or (offer.spot and random.random() < self.spot_refusal_chance):
            raise LaunchError("capacity", "None left.")
        if offer.spot and self.market.spot_usd_per_hour(offer, self.world.now()) > max_price(machine):
            raise LaunchError("capacity", "SpotMaxPriceTooLow")
        if self.fault_occurs("late_create"):
            self.world.spawn(self._create_late(machine, job))
            raise LaunchError("unknown", "Timed out.", unconfirmed=True)
        billed_from = job.clock.now()
        if not (yield from self._boot(machine, job, set_up=not self.fault_occurs("setup_fails"))):
            raise LaunchError(
                "unknown", "Set-up failed.", billed_from=billed_from, usd_per_hour=self._current_price(machine)
            )
        return LaunchResult(billed_from, usd_per_hour=self._current_price(machine))

    def price(self, machine):
        if self.status_fails:
            raise ProviderError("Timed out.")
        if machine.name in self.instances and self.instances[machine.name].exists:
            return self._current_price(machine)
        if machine.offer.spot:
            return self.market.spot_usd_per_hour(machine.offer, self.world.now())
        raise ProviderError("It is not listed.")

    def price_history(self, machine, since):
        if machine.offer.provider != "aws":
            return []
        if self.status_fails or not self.market.shows_history:
            raise ProviderError("Denied, or timed out.")
        times = [since]
        while (at := self.market.next_move_at(times[-1])) <= self.world.now():
            times.append(at)
        return [(at, self.market.spot_usd_per_hour(machine.offer, at)) for at in times]

    def quotes(self, offers):
        if self.status_fails:
            yield self.market.random.choice([1, 100])
            raise ProviderError("Timed out.")
        if self.market.price_pattern != "still" and self.market.random.random() < 0.3:
            yield self.market.random.uniform(0, 20)
        now = self.world.now()
        return [offer.replace(usd_per_hour=self.market.spot_usd_per_hour(offer, now)) for offer in offers if offer.spot]

    def _current_price(self, machine):
        return self.instances[machine.name].price_at(self.world.now())

    def _create_late(self, machine, job):
        """Creates a machine some time after its launch was reported to have timed out."""
        yield self.world.random.uniform(5, self.timeouts.unconfirmed_s - 30)
        yield from self._boot(machine, job, set_up=self.world.random.random() < 0.5)

    def _boot(self, machine, job, set_up):
        """Creates and boots a machine, and returns whether its job started."""
        instance = self.instances[machine.name] = Instance(self, machine, job.spec)
        if machine.offer.spot:
            self.world.spawn(instance.preempt_eventually())
        if max_price(machine) < math.inf:
            self.world.spawn(instance.preempt_when_outbid())
        random, created_at = self.world.random, job.clock.now()
        boot_s = (
            random.uniform(300, 3600) if self.slow_boots or self.fault_occurs("slow_boot") else random.uniform(10, 40)
        )
        yield 5
        job.on_created(created_at, random.choice([None, self._current_price(machine)]))
        for _ in range(int(boot_s // 30)):
            if instance.exists and not instance.paused:
                yield 30
        yield boot_s % 30
        if not set_up or not instance.exists or instance.paused:
            return False  # Set-up did not get far enough to start a watchdog.
        instance.expires_at = machine.expires_at
        self.world.spawn(instance.watchdog())
        yield self.world.random.uniform(10, 120)
        if instance.exists and not instance.paused:
            self.start(machine, job)
        else:
            instance.job_ended()  # If a paused instance wakes up, its watchdog finds that set-up has failed.
        return instance.exists and not instance.paused

    def start(self, machine, job):
        instance = self.instances[machine.name]
        if not instance.exists or instance.paused:
            raise LaunchError("unknown", "It is gone.")
        instance.expires_at, instance.idle_since = machine.expires_at, None
        if job.attempt:
            instance.worker = self.worker_class(self, instance, job)
            self.world.spawn(instance.worker.run())

    def probe(self, machine):
        yield self.world.random.uniform(0, 5)
        instance = self.instances.get(machine.name)
        if instance and instance.exists and not instance.paused:
            if instance.expires_at is None:
                return Presence.UNREACHABLE
            return Presence.IDLE if instance.idle_since else Presence.WORKING
        if self.status_fails:
            raise ProviderError("Timed out.")
        return Presence.STOPPED if instance and instance.exists else Presence.GONE

    def inspect(self, machine):
        return Sighting((yield from self.probe(machine)))

    def searching(self, offers):
        return self

    def find(self, prefix, warn):
        listed = (
            instance for instance in self.instances.values() if instance.exists and instance.name.startswith(prefix)
        )
        return [
            Machine(name=instance.name, offer=instance.offer.replace(usd_per_hour=0), requested_at=0)
            for instance in listed
        ]

    def release(self, machine):
        self._aborted.add(machine.name)
        yield self.world.random.uniform(0, 10)
        if self.deletes_fail:
            raise ProviderError("503")
        instance = self.instances.get(machine.name)
        if not instance or not instance.exists:
            return False
        instance.set(exists=False)
        return True
