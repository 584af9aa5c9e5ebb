"""Runs the real supervisor over one case of a spot trace, on the simulation's clock.

As in a replay, a spot machine lives while its zone has capacity, and a launch is billed at once and works after the
case's cold start. Unlike in a replay, a preemption comes without notice and undoes the work since the last save.
"""

import random
from collections.abc import Callable
from dataclasses import dataclass
from math import ceil, isnan

import numpy as np

from orchestrator.providers.base import LaunchError, LaunchResult
from orchestrator.providers.registry import Providers
from orchestrator.recipe.schema import Recipe
from orchestrator.replay.market import listed_prices, trace_for_case
from orchestrator.runs.journal import Journal, read_events
from orchestrator.runs.lease import Lease
from orchestrator.runs.records.identity import write_spec
from orchestrator.runs.records.offers import Candidate, ExecutionConfig, Offer
from orchestrator.runs.records.spec import RunSpec
from orchestrator.supervisor.loop import Supervisor
from tests.simulation.cloud import Cloud, Instance
from tests.simulation.store import Bucket, MemoryStore, WorldClock
from tests.simulation.world import START, World

STEP_S = 10.0
SAVE_EVERY_S = 600.0
_LEASE_S = 3600.0
_DROUGHT_S = 1800.0


@dataclass(frozen=True)
class Conditions:
    """Facts that the supervisor is not told. Whatever they are, the job really takes the case's hours."""

    estimate: float = 1.0
    """This is the planned hours divided by the true hours."""
    benched: bool = False
    """If this is true, the plan says that its speed was measured."""
    drift: Callable[[float], float] = lambda done: 1.0
    """This returns a step's relative length, given the share of the job that is done."""
    refused: float = 0.0
    """This share of on-demand launches finds no capacity."""
    droughts: float = 0.0
    """In this share of hours, no zone has on-demand capacity during the second half of the hour."""


class TracedInstance(Instance):
    def price_at(self, at):
        return self.offer.usd_per_hour


class TracedCloud(Cloud):
    """A simulated provider with no random faults, whose spot prices and capacity follow a trace."""

    def __init__(self, world, bucket, trace, case, conditions):
        super().__init__(world, bucket, horizon_s=0)
        for windows in (self.deletes_fail, self.status_fails):
            windows.spans.clear()
        self.trace, self.first_tick = trace_for_case(trace, case)
        self.case, self.conditions, self.listed = case, conditions, listed_prices(self.trace)
        self.columns = {zone.name: column for column, zone in enumerate(self.trace.zones)}
        self.has_drought = [world.random.random() < conditions.droughts for _ in range(ceil(4 * case.deadline_h))]
        self.steps = max(100, round(case.work_h * 3600 / STEP_S))
        lengths = np.array([conditions.drift(step / self.steps) for step in range(self.steps)])
        self.step_s = (lengths * case.work_h * 3600 / lengths.sum()).tolist()

    def fault_occurs(self, fault):
        return False

    def overflows(self, candidate):
        return False

    def quotes(self, offers):
        return []

    def candidates(self):
        """Returns the candidates at the prices of the launch. A zone with no spot price yet gets its next one."""
        offers = []
        for zone, prices in zip(self.trace.zones, self.listed[self.first_tick :].T, strict=True):
            offer = Offer(provider="cloud", region=zone.region, zone=zone.name, gpu="G", gpu_count=1)
            offers.append(offer.replace(usd_per_hour=zone.on_demand_usd_per_hour))
            offers += [offer.replace(spot=True, usd_per_hour=price) for price in prices[~np.isnan(prices)][:1].tolist()]
        planned = {"work_hours": self.case.work_h * self.conditions.estimate, "measured": self.conditions.benched}
        execution = ExecutionConfig(micro_batch_size=1, precision="bf16")
        return [
            Candidate(offer=offer, execution=execution, setup_hours=self.case.cold_start_h, **planned)
            for offer in offers
        ]

    def launch(self, machine, job):
        job.confirm()
        if not self._has_capacity(machine.offer):
            raise LaunchError("capacity", "None left.")
        instance = self.instances[machine.name] = TracedInstance(self, machine, job.spec)
        billed_from = job.clock.now()
        job.on_created(billed_from, None)
        self.world.spawn(self._follow_market(instance))
        ready_at = self.world.now() + self.case.cold_start_h * 3600
        while instance.exists and self.world.now() < ready_at - 1e-3:
            yield min(self.timeouts.tick_s, ready_at - self.world.now())
        if not instance.exists:
            raise LaunchError("unknown", "It went during its set-up.", billed_from=billed_from)
        self.start(machine, job)
        self.world.spawn(self._set_speed(instance))
        return LaunchResult(billed_from)

    def _tick(self):
        return self.first_tick + int((self.world.now() - START + 1e-3) / 3600 / self.trace.tick_h)

    def _spot_price(self, offer):
        prices, tick = self.trace.spot_usd_per_hour, self._tick()
        return float(prices[tick, self.columns[offer.zone]]) if tick < len(prices) else np.nan

    def _has_capacity(self, offer):
        if offer.spot:
            return not isnan(self._spot_price(offer))
        hour, seconds = divmod(self.world.now() - START, 3600)
        in_drought = seconds >= 3600 - _DROUGHT_S and self.has_drought[int(hour) % len(self.has_drought)]
        return not in_drought and self.world.random.random() >= self.conditions.refused

    def _follow_market(self, instance):
        while instance.exists and instance.offer.spot:
            price = self._spot_price(instance.offer)
            instance.set(exists=False) if isnan(price) else instance.set(
                offer=instance.offer.replace(usd_per_hour=price)
            )
            yield START + (self._tick() + 1 - self.first_tick) * self.trace.tick_h * 3600 - self.world.now()

    def _set_speed(self, instance):
        while instance.exists:
            if instance.worker:
                step_s = instance.worker.step_s = self.step_s[min(int(instance.worker.progress), self.steps - 1)]
                if instance.worker.heartbeat.step_s != step_s:
                    instance.worker.heartbeat = instance.worker.heartbeat.replace(step_s=step_s)
            yield self.timeouts.heartbeat_s


class LiveRun:
    """One supervised run. `run` sets `usd` to its invoice, and `spare_h` to the hours left before the deadline."""

    def __init__(self, trace, case, conditions=None, seed=0):
        self.world = World(random.Random(seed))
        bucket = Bucket(self.world)
        self.store, self.case = MemoryStore(bucket), case
        self.cloud = cloud = TracedCloud(self.world, bucket, trace, case, conditions or Conditions())
        recipe = Recipe(
            name="run",
            checkpoint={"every_steps": max(1, round(SAVE_EVERY_S * cloud.steps / (case.work_h * 3600)))},
            compute={"market": "deadline"},
            limits={"deadline": f"{case.deadline_h}h"},
        )
        self.spec = RunSpec(
            recipe=recipe,
            created_at=START,
            orch_version="0",
            total_steps=cloud.steps,
            candidates=cloud.candidates(),
            budget_usd=10 * case.on_demand_usd(trace),
            deadline_at=START + case.deadline_h * 3600,
        )
        cloud.begin_run(self.spec.run_uid)
        write_spec(self.store, self.spec)

    def run(self, quiet_s=0.0):
        """Runs to the end. To save CPU, ticks may be up to `quiet_s` apart while one machine trains undisturbed."""
        world = self.world
        with Lease(self.store, "run", WorldClock(self.store, world), _LEASE_S) as lease:
            journal = Journal(lease)
            supervisor = Supervisor(self.spec, journal, Providers(self.cloud), submit=world.submit)
            while not supervisor.tick():
                assert world.now() < START + 3 * self.case.deadline_h * 3600 + 86400, "the run does not end"
                next_tick_at = world.now() + min(quiet_s, self._slack_s(journal.state) / 20)
                world.sleep(self.cloud.timeouts.tick_s)
                while world.now() < next_tick_at and self._is_quiet(journal.state):
                    world.sleep(self.cloud.timeouts.tick_s)
        self.state = journal.state
        assert self.state.state == "succeeded", self.timeline()
        assert self.cloud.restore("the end") == self.cloud.steps
        self.usd = self.cloud.invoice_usd(self.spec.run_uid)
        self.spare_h = (self.spec.deadline_at - self.state.attempts[-1].heartbeat.at) / 3600
        return self

    def _slack_s(self, state):
        return self.spec.deadline_at - self.world.now() - self.case.work_h * 3600 * (1 - state.step / self.cloud.steps)

    def _is_quiet(self, state):
        if not (state.active and state.active.measured_step_s and len(state.live_machines) == 1):
            return False
        instance = self.cloud.instances[state.active.machine]
        return instance.exists and instance.worker.healthy

    def timeline(self):
        events = (event for event in read_events(self.store, "run") if event.text)
        return "\n".join(f"{(event.at - START) / 3600:7.2f} h  {event.text}" for event in events)
