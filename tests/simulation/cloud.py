"""Providers that fail in every way that we know of, with an invoice of their own."""

import math

from orchestrator.pricing.disks import ordered_gb
from orchestrator.providers.base import LaunchError, LaunchResult, ProviderError
from orchestrator.providers.skypilot.machine_options import node_config
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.machines import PRICE_MARGIN, Machine, Presence, Timeouts
from tests.simulation.market import ADDRESS_USD_PER_HOUR, Market, disk_usd_per_hour
from tests.simulation.store import MemoryStore
from tests.simulation.worker import Worker
from tests.simulation.world import Windows

DELETES_FAIL_S = 600
# Chances per occasion, and how often each may strike one run: a run that always meets a bad host is not feasible.
FAULTS = {
    "bad_host": (0.08, 2),
    "hang": (0.08, 1),
    "late_create": (0.08, 2),
    "setup_fails": (0.05, 1),
    "slow_boot": (0.08, 2),
}
CLOCK_ERROR_S = 900


def wrong_clock_s(random):
    return random.choice([0, random.uniform(-CLOCK_ERROR_S, CLOCK_ERROR_S)])


def max_price(machine):
    """Returns the cap that its launch would send to the provider."""
    asked = node_config(machine)
    return float(asked["InstanceMarketOptions"]["SpotOptions"]["MaxPrice"]) if asked else math.inf


class Box:
    """One machine, as the provider has it."""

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
        self._billed_to = cloud.world.now()

    def price_at(self, at):
        if not self.offer.spot:
            return self._fixed_usd_per_hour
        return min(self._max_price, self.cloud.market.spot_usd_per_hour(self.offer, at))

    @property
    def usd_per_hour(self):
        return self.price_at(self.cloud.world.now()) + self.extras_usd_per_hour

    @property
    def max_usd_per_hour(self):
        """The most that the market could come to charge for it."""
        if not self.offer.spot:
            return self.usd_per_hour
        return min(self._max_price, self.cloud.market.on_demand_usd_per_hour(self.offer)) + self.extras_usd_per_hour

    def bill(self):
        now = self.cloud.world.now()
        while self.exists and self._billed_to < now:
            until = min(now, self.cloud.market.next_move_at(self._billed_to))
            rate = self.disk_usd_per_hour if self.paused else self.price_at(self._billed_to) + self.extras_usd_per_hour
            self.compute_usd += (until - self._billed_to) / 3600 * rate
            self._billed_to = until
        self._billed_to = now

    def outbid(self):
        """The provider gives notice once the market's price has passed the cap."""
        world, market = self.cloud.world, self.cloud.market
        while self.exists and market.spot_usd_per_hour(self.offer, world.now()) <= self._max_price:
            yield market.next_move_at(world.now()) - world.now()
        if self.exists and not self.notice_at:
            self.notice_at, self.cloud.outbid = world.now() + 120, self.cloud.outbid + 1
            yield 120
            self.set(exists=False)

    def set(self, **changes):
        self.bill()
        vars(self).update(changes)

    def job_ended(self):
        self.idle_since = self.cloud.world.now()

    def watchdog(self):
        world = self.cloud.world
        while self.exists:
            due = min(self.expires_at, (self.idle_since or 1e18) + self.cloud.timeouts.self_removal_s)
            if world.now() >= due and not self.paused and not self.cloud.deletes_fail:
                self.set(exists=False)
            yield 5 if world.now() >= due else min(240, due - world.now())

    def spot_life(self):
        random = self.cloud.world.random
        yield random.expovariate(1 / self.cloud.spot_life_s)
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
    timeouts = Timeouts(
        tick_s=30, heartbeat_s=30, probe_after_s=45, lost_after_s=150, self_removal_s=300, unconfirmed_s=300
    )

    def __init__(self, world, bucket, horizon_s, before=lambda: None, market=None):
        self.market, self.outbid = market or Market(0).stilled(), 0
        self.world, self.bucket, self.before, random = world, bucket, before, world.random
        self.store = MemoryStore(bucket)
        self.run_uid = None  # Of the run that has the name now.
        self.slow_boots = False  # Each one, and not just a few.
        self.boxes, self._aborted, self.struck = {}, set(), dict.fromkeys(FAULTS, 0)
        self.deletes_fail = Windows(world, 0.3, DELETES_FAIL_S, horizon_s)
        self.status_fails = Windows(world, 0.3, 3600, horizon_s)
        self.drought = Windows(world, 0.15, 2400, horizon_s / 4)
        self.spot_life_s = random.choice([120, 900, 3600])
        self.full = random.choice([0, 0.3, 0.8])  # The chance that a spot launch finds no capacity.
        self.broken = {"aws": random.choice(["quota", "credentials"])} if random.random() < 0.2 else {}
        self.fits = {24: random.choice([8, 8, 8, 2, 0]), 80: 8}  # The micro-batch that really fits.
        self.slowness = random.choice([0.6, 1, 1, 1.6])
        self.error_step, self.crashes, self.cancelled = None, False, False
        self.curable = None  # The cause of one error, halfway, which another machine does not repeat.
        self._overflowed, self._owed_step = set(), 0

    def begin_life(self, run_uid):
        self.run_uid, self.cancelled, self._owed_step = run_uid, False, 0

    def happens(self, fault):
        chance, most = FAULTS[fault]
        strikes = self.world.random.random() < chance and self.struck[fault] < most
        self.struck[fault] += strikes
        return strikes

    def overflows(self, candidate):
        tried = (candidate.gpu_gib, candidate.execution.micro_batch_size)
        if tried[1] > self.fits[tried[0]]:
            self._overflowed.add(tried)
        return tried in self._overflowed

    def commit(self, store, keys, step, superseded):
        store.put(f"{keys.checkpoints}{step:08d}", b"")
        self._owed_step = self._owed_step if superseded else step

    def restore(self, attempt):
        """The highest step of the highest attempt, as the store protocol has it."""
        keys = [entry.key for entry in self.store.list(RunKeys("run").checkpoints)]
        step = int(keys[-1][-8:]) if keys else 0
        assert step >= self._owed_step, f"{attempt} restores step {step}, but {self._owed_step} was committed"
        return step

    def workers(self):
        return [box.worker for box in self.boxes.values() if box.worker and box.run_uid == self.run_uid]

    def invoice_usd(self, run_uid):
        for box in self.boxes.values():
            box.bill()
        return sum(box.compute_usd + box.transfer_usd for box in self.boxes.values() if box.run_uid == run_uid)

    def handle(self, name, offer):
        return {}

    def launch(self, machine, job):
        random, offer = self.world.random, machine.offer
        laptop = getattr(job.clock, "process", None)
        yield random.uniform(1, 20)  # This much happens on the laptop, and the rest without it.
        while laptop and not (laptop.awake or laptop.dead):
            yield 30
        if laptop and laptop.dead:
            raise LaunchError("aborted", "Its process is gone.")
        job.confirm()
        assert job.spec.run_uid == self.run_uid, "launched for a deleted run"
        yield random.uniform(0, 3)
        if offer.provider in self.broken:
            raise LaunchError(self.broken[offer.provider], "Refused.")
        if machine.name in self._aborted:
            raise LaunchError("aborted", "Aborted.")
        if self.drought or (offer.spot and random.random() < self.full):
            raise LaunchError("capacity", "None left.")
        if offer.spot and self.market.spot_usd_per_hour(offer, self.world.now()) > max_price(machine):
            raise LaunchError("capacity", "SpotMaxPriceTooLow")
        if self.happens("late_create"):
            self.world.spawn(self._create_late(machine, job))
            raise LaunchError("unknown", "Timed out.", unconfirmed=True)
        billed_from = job.clock.now()
        if not (yield from self._boot(machine, job, set_up=not self.happens("setup_fails"))):
            raise LaunchError("unknown", "Set-up failed.", billed_from=billed_from, usd_per_hour=self._usd(machine))
        return LaunchResult(billed_from, usd_per_hour=self._usd(machine))

    def price(self, machine):
        if self.status_fails:
            raise ProviderError("Timed out.")
        if machine.name in self.boxes and self.boxes[machine.name].exists:
            return self._usd(machine)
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
        if self.market.mood != "still" and self.market.random.random() < 0.3:
            yield self.market.random.uniform(0, 20)
        now = self.world.now()
        return [offer.replace(usd_per_hour=self.market.spot_usd_per_hour(offer, now)) for offer in offers if offer.spot]

    def _usd(self, machine):
        return self.boxes[machine.name].price_at(self.world.now())

    def _create_late(self, machine, job):
        yield self.world.random.uniform(5, self.timeouts.unconfirmed_s - 30)
        yield from self._boot(machine, job, set_up=self.world.random.random() < 0.5)

    def _boot(self, machine, job, set_up):
        box = self.boxes[machine.name] = Box(self, machine, job.spec)
        if machine.offer.spot:
            self.world.spawn(box.spot_life())
        if max_price(machine) < math.inf:
            self.world.spawn(box.outbid())
        random, created_at = self.world.random, job.clock.now()
        boot_s = random.uniform(300, 3600) if self.slow_boots or self.happens("slow_boot") else random.uniform(10, 40)
        yield 5
        job.on_created(created_at, random.choice([None, self._usd(machine)]))
        for _ in range(int(boot_s // 30)):
            if box.exists and not box.paused:
                yield 30
        yield boot_s % 30
        if not set_up or not box.exists or box.paused:
            return False  # And so it has no watchdog.
        box.expires_at = machine.expires_at
        self.world.spawn(box.watchdog())
        yield self.world.random.uniform(10, 120)
        if box.exists and not box.paused:
            self.start(machine, job)
        else:
            box.job_ended()  # Should it wake up, its watchdog finds that set-up has failed.
        return box.exists and not box.paused

    def start(self, machine, job):
        box = self.boxes[machine.name]
        if not box.exists or box.paused:
            raise LaunchError("unknown", "It is gone.")
        box.expires_at, box.idle_since = machine.expires_at, None
        if job.attempt:
            box.worker = Worker(self, box, job)
            self.world.spawn(box.worker.run())

    def probe(self, machine):
        yield self.world.random.uniform(0, 5)
        box = self.boxes.get(machine.name)
        if box and box.exists and not box.paused:
            if box.expires_at is None:
                return Presence.UNREACHABLE
            return Presence.IDLE if box.idle_since else Presence.WORKING
        if self.status_fails:
            raise ProviderError("Timed out.")
        return Presence.STOPPED if box and box.exists else Presence.GONE

    def find(self, prefix, warn):
        listed = (box for box in self.boxes.values() if box.exists and box.name.startswith(prefix))
        return [Machine(name=box.name, offer=box.offer.replace(usd_per_hour=0), requested_at=0) for box in listed]

    def release(self, machine):
        self._aborted.add(machine.name)
        yield self.world.random.uniform(0, 10)
        if self.deletes_fail:
            raise ProviderError("503")
        box = self.boxes.get(machine.name)
        if not box or not box.exists:
            return False
        box.set(exists=False)
        return True
