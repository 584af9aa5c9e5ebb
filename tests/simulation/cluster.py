"""Runs the real supervisor and the real logic of a cluster's job on the simulation's clock, beside a plain cloud.

The queue's waits, the time limit, preemptions, dead nodes, the price and the laptop's absences all follow from a seed.
"""

import math
import random
from collections import Counter
from contextlib import ExitStack

from orchestrator.providers.base import LaunchError, LaunchResult, Provider
from orchestrator.providers.clusters.provider import capabilities_at
from orchestrator.providers.registry import Providers
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.billing.ledger import spent_usd
from orchestrator.runs.journal import Journal, read_events
from orchestrator.runs.lease import Lease
from orchestrator.runs.records import codec
from orchestrator.runs.records.identity import write_spec
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.records.machines import Presence, Timeouts
from orchestrator.runs.records.messages import (
    STANDBY_TIMEOUT_S,
    AttemptSpec,
    Heartbeat,
    Outcome,
    WorkerControl,
    find_attempt_spec,
)
from orchestrator.runs.records.offers import Candidate, Offer, Queue
from orchestrator.runs.records.spec import RunSpec
from orchestrator.supervisor.loop import Supervisor
from tests.simulation.store import Bucket, MemoryStore, WorldClock
from tests.simulation.world import START, World
from trainers.worker.allocation import ClusterJob, JobIsOver
from trainers.worker.channel import has_successor

HOUR, TICK_S, SET_UP_S = 3600.0, 60.0, 240.0
STEPS, SAVE_EVERY = 240, 20  # A step takes one tick.
CLOUD_USD_PER_HOUR = 4.0
NOTICE = Outcome(kind="stopped", stop_reason="notice")


class ClusterScenario(Provider):
    """One seeded run. It is also the provider of both the cluster and the cloud."""

    timeouts = Timeouts(tick_s=TICK_S, heartbeat_s=TICK_S, probe_after_s=90, lost_after_s=300, unconfirmed_s=60)

    def __init__(self, seed):
        self.random = draw = random.Random(seed)
        self.world = World(draw)
        self.store, self.tally = MemoryStore(Bucket(self.world)), Counter()
        self.mean_wait_s, self.limit_s = draw.choice([60, HOUR, 8 * HOUR]), draw.choice([HOUR, 2 * HOUR, math.inf])
        self.loss_chance, self.nodes_die = draw.choice([0, 0.01]), draw.random() < 0.5
        self.price, self.absence_chance = draw.choice([0, 0, 0.5]), draw.choice([0, 0, 0.01])
        self.cloud_refuses = draw.random() < 0.2
        deadline_hours = draw.choice([None, 7, 10, 20])
        offers = (
            Offer(provider="lab", usd_per_hour=self.price, capabilities=capabilities_at(self.price)).replace(
                queue=Queue(address="", free_nodes=0)
            ),
            Offer(provider="cloud", usd_per_hour=CLOUD_USD_PER_HOUR),
        )
        hours = {"work_hours": STEPS * TICK_S / HOUR, "setup_hours": (SET_UP_S + 2 * TICK_S) / HOUR}
        self.spec = RunSpec(
            recipe=Recipe(name="run"),
            created_at=START,
            orch_version="0",
            total_steps=STEPS,
            candidates=[Candidate(offer=offer.replace(gpu="G", gpu_count=1), **hours) for offer in offers],
            budget_usd=draw.choice([1.0, 40.0, 40.0, 40.0]),
            deadline_at=deadline_hours and START + deadline_hours * HOUR,
        )
        write_spec(self.store, self.spec)
        self.presences = {}  # Each machine that exists has its entry.
        self.saved_step, self.steps_trained, self.invoice_usd, self.finished_at = 0, 0, 0.0, None
        self.stepped_at = {}  # Each attempt that has not ended has the time of its last step.

    def handle(self, name, offer):
        return {}

    def launch(self, machine, job):
        job.confirm()
        keys = AttemptKeys("run", job.attempt)
        if machine.offer.queue:
            self.world.spawn(self._job(machine, keys))
            return LaunchResult(machine.requested_at)
        if self.cloud_refuses and self.random.random() < 0.7:
            raise LaunchError("capacity", "None left.", never_asked=True)
        self.tally["rentals"] += 1
        self.world.spawn(self._rental(machine, keys))
        return LaunchResult(self.world.now())

    def start(self, machine, job):
        raise LaunchError("bad_host", "This cloud reuses no machine.", billed_from=machine.billed_from)

    def probe(self, machine):
        return self.presences.get(machine.name, Presence.GONE)

    def release(self, machine):
        return self.presences.pop(machine.name, None) is not None

    def _rental(self, machine, keys):
        self.presences[machine.name] = Presence.WORKING
        yield from self._worker(machine, keys, math.inf)
        self.presences.pop(machine.name, None)

    def _job(self, machine, first):
        """Waits, runs an allocation and requeues, as the job's script does."""
        self.presences[machine.name] = Presence.QUEUED
        while True:
            yield self.random.expovariate(1 / self.mean_wait_s)
            if machine.name not in self.presences:
                return
            self.presences[machine.name] = Presence.WORKING
            try:
                (job := ClusterJob(self.store, first)).join(0, 1, "node")
                self.tally["allocations"] += 1
                if (yield from self._worker(machine, job.keys, self.world.now() + self.limit_s)):
                    job.advance()
            except JobIsOver:
                self.presences.pop(machine.name, None)
            if machine.name not in self.presences:
                return
            self.presences[machine.name] = Presence.QUEUED

    def _worker(self, machine, keys, time_limit_at):
        """Runs one attempt, and returns its outcome, or None if it was killed."""
        began_at, store = self.world.now(), self.store
        beat = Heartbeat(count=0, at=0, started_at=began_at + SET_UP_S, stages={"installing": SET_UP_S})
        beat = beat.replace(standby=find_attempt_spec(store, keys).standby)
        while not beat.outcome:
            yield TICK_S
            is_lost = machine.offer.queue and self.random.random() < self.loss_chance
            if machine.name not in self.presences or (is_lost and self.nodes_die):
                return None
            self.invoice_usd += machine.offer.usd_per_hour * TICK_S / HOUR
            if (now := self.world.now()) < beat.started_at:
                continue
            control = codec.read(store, keys.control, WorkerControl).allocated_at(began_at)
            reason = control.stop or ("superseded" if has_successor(store, keys) else None)
            reason = reason or ("budget" if now + 2 * TICK_S >= (control.expires_at or math.inf) else None)
            if beat.standby and now - (beat.ready_at or now) > STANDBY_TIMEOUT_S:
                reason = "move"
            if reason or is_lost or now + 2 * TICK_S >= time_limit_at:
                beat = beat.replace(outcome=Outcome(kind="stopped", stop_reason=reason) if reason else NOTICE)
            elif not codec.read_if_intact(store, keys.spec, AttemptSpec):
                beat = beat.replace(ready_at=beat.ready_at or now)
            else:
                beat = self._step(keys, beat)
            if beat.training_since and (beat.outcome or beat.step % SAVE_EVERY == 0) and reason != "superseded":
                self.saved_step, beat = beat.step, beat.replace(checkpoint_step=beat.step)
            beat = beat.replace(count=beat.count + 1, at=now, activity=beat.count, cuts=control.cuts)
            codec.write(store, keys.heartbeat, beat)
        self.stepped_at.pop(keys.attempt, None)
        return beat.outcome

    def _step(self, keys, beat):
        now = self.world.now()
        if not beat.training_since:
            step = self.saved_step
            beat = beat.replace(standby=False, training_since=now, from_step=step, step=step, checkpoint_step=step)
        others = [at for attempt, at in self.stepped_at.items() if attempt != keys.attempt]
        assert all(at < now - TICK_S for at in others), "two attempts train at once"
        self.stepped_at[keys.attempt], self.steps_trained = now, self.steps_trained + 1
        beat = beat.replace(step=beat.step + 1, stepped_at=now, step_s=TICK_S, phase="training")
        if beat.step < STEPS:
            return beat
        self.finished_at = now
        return beat.replace(outcome=Outcome(kind="succeeded"))

    def run(self):
        """Supervises the run to its end. The laptop sometimes sleeps for hours, or is switched off."""
        is_finished = False
        while not is_finished:
            with ExitStack() as stack:
                lease = stack.enter_context(Lease(self.store, "run", WorldClock(self.store, self.world), 10 * TICK_S))
                journal, away_s = Journal(lease), 0.0
                supervisor = Supervisor(self.spec, journal, Providers(self), submit=self.world.submit)
                while not (is_finished := supervisor.tick()):
                    assert self.world.now() < START + 1000 * HOUR, "the run does not end"
                    away_s = self.random.uniform(0, 12 * HOUR) * (self.random.random() < self.absence_chance)
                    if away_s and self.random.random() < 0.5:
                        break
                    self.world.sleep(TICK_S + away_s)
            self.world.sleep(away_s)
        self._check(journal.state)
        return self

    def _check(self, state):
        spec, tally = self.spec, self.tally
        assert not (self.presences or state.live_machines or state.lost_events), "something is left"
        assert self.invoice_usd <= spec.budget_usd, "the budget was passed"
        if self.price and spec.budget_usd < self.price * STEPS * TICK_S / HOUR:
            assert state.state == "over_budget"
            return
        assert (state.state, self.saved_step) == ("succeeded", STEPS)
        tally["moves back"] = sum(
            bool(attempt.took_over_at and attempt.candidate.offer.queue) for attempt in state.attempts
        )
        if not (self.nodes_die and self.loss_chance):
            assert self.steps_trained == STEPS, "steps were lost"
        if not spec.deadline_at:
            assert not tally["rentals"], "it rented without need"
        elif spec.budget_usd > CLOUD_USD_PER_HOUR and not (self.absence_chance or self.cloud_refuses):
            assert self.finished_at <= spec.deadline_at, "the deadline was missed"
            tally["deadlines met"] += 1
        if not self.absence_chance:
            slack_usd = 2 * TICK_S / HOUR * CLOUD_USD_PER_HOUR * tally["rentals"]
            slack_usd += (SET_UP_S + TICK_S) / HOUR * self.price * tally["allocations"] * self.nodes_die
            assert abs(spent_usd(spec, state, self.world.now()) - self.invoice_usd) <= slack_usd + 0.05, "a wrong bill"

    def timeline(self):
        events = (event for event in read_events(self.store, "run") if event.text)
        return "\n".join(f"{(event.at - START) / HOUR:7.2f} h  {event.text}" for event in events)
