"""Seeded runs with `train.steps: auto`, whose workers decide their cooldown by the trainer's own rules."""

import math
import random

from orchestrator.checkpoints.cooldowns import read_cooldown, write_cooldown
from orchestrator.runs.records.cooldown import spans_before
from orchestrator.runs.records.identity import write_spec
from tests.simulation.scenario import Scenario, make_spec
from tests.simulation.worker import SAVE_S, Worker
from tests.simulation.world import START
from trainers.train.length import End, Timing, ends_within, next_descent
from trainers.worker.allowance import limits_for_job

MOST_STEPS, STEP_S, EXPORT_S = 100_000, 10.0, 60.0
BUDGETS_USD, DEADLINES_H = (3, 40), (2, 36)
SPOT_LIFETIMES_H = (0.5, 2, 10)


def log_uniform(rng, low, high):
    return math.exp(rng.uniform(math.log(low), math.log(high)))


class AutoWorker(Worker):
    cooldown = trained_at = None

    @property
    def last_step(self):
        return (self.cooldown and self.cooldown.last_step) or self.spec.total_steps

    def _work(self):
        if self.cooldown is None:
            self._take_over()
        return super()._work()

    def _pace(self, step, control):
        if step < self.last_step and step > self.heartbeat.from_step:
            # This worker acts only at its heartbeats, so it needs two of those more than its last save and its export.
            now, lead_s = self.world.now(), SAVE_S + 2 * self.cloud.timeouts.heartbeat_s
            limits = limits_for_job(control.limits, self.instance.expires_at - lead_s, lead_s, now)
            ratio, timing = self.spec.recipe.train.cooldown_ratio, Timing(self.step_s, EXPORT_S)
            ends = [End(self.spec.total_steps, "data"), *ends_within(limits, self.cooldown, step, ratio, timing, now)]
            descent = next_descent(self.cooldown, step, ratio, ends)
            if descent and (self.cooldown.descents or descent.after_step == step):
                self._store(self.cooldown.with_descent(descent, step))
        self.cloud.spans_at[self.keys.attempt, step] = spans_before(self.cooldown.spans, step)
        return step == self.cooldown.after_step

    def _take_over(self):
        cooldown, step = read_cooldown(self.store, self.spec), self.heartbeat.from_step
        trained_under = [spans for (_, at), spans in self.cloud.spans_at.items() if at == step]
        is_consistent = not step or self.cloud.crashes or spans_before(cooldown.spans, step) in trained_under
        # Unlike the real worker, this one does not pass over the checkpoints of a worker that woke up from a pause.
        assert is_consistent or any(instance.was_paused for instance in self.cloud.instances.values()), (
            f"{self.keys.attempt} goes on under another cooldown than its checkpoint had"
        )
        self._store(cooldown)

    def _store(self, cooldown):
        write_cooldown(self.store, self.spec.name, self.keys.attempt, cooldown)
        self.cooldown, self.heartbeat = cooldown, self.heartbeat.replace(cooldown=cooldown)

    def _has_exported(self):
        self.trained_at = self.trained_at or self.world.now()
        if is_done := self.world.now() >= self.trained_at + EXPORT_S:
            self.cloud.delivered_at = self.world.now()
        return is_done


class AutoScenario(Scenario):
    """A run that has far more data than its budget and deadline allow, under all of the simulation's faults."""

    give_up_s = 30 * 24 * 3600

    def __init__(self, seed):
        self._limits_rng = random.Random(f"limits {seed}")
        super().__init__(seed)
        self.budget_size = "tight"
        self.cloud.worker_class, self.cloud.spans_at, self.cloud.delivered_at = AutoWorker, {}, None
        self.cloud.mean_spot_lifetime_s, self.cloud.slow_boots = 3600 * self._limits_rng.choice(SPOT_LIFETIMES_H), False

    def _launch(self):
        rng, spec = self._limits_rng, make_spec(self.rng, False, self.world.now(), self.market.spot_share)
        deadline_s = 3600 * log_uniform(rng, *DEADLINES_H) if rng.random() < 0.7 else None
        scale = MOST_STEPS * STEP_S / 3600 / spec.candidates[0].work_hours
        recipe = spec.recipe.changed("train", steps="auto", schedule="wsd").changed("checkpoint", every_steps=60)
        self.spec = spec.replace(
            recipe=recipe.changed("compute", spot_max_hours=12, market=rng.choice(["auto", "auto", "spot"])),
            total_steps=MOST_STEPS,
            candidates=tuple(
                candidate.replace(work_hours=candidate.work_hours * scale) for candidate in spec.candidates
            ),
            budget_usd=log_uniform(rng, *BUDGETS_USD),
            deadline_at=deadline_s and spec.created_at + deadline_s,
        )
        self.unguarded_usd = 0.0
        write_spec(self.store, self.spec)

    def _expected_s(self):
        return min(self.spec.budget_usd * 3600, (self.spec.deadline_at or math.inf) - START)

    def _check_result(self):
        assert self.cloud.restore("the end") == self.state.cooldown(self.spec).last_step, "it did not cool down"

    @property
    def budget_used(self):
        return self.invoice_usd / self.spec.budget_usd

    @property
    def time_used(self):
        """The share of the time to the deadline that had passed when the model was delivered, or the run gave up."""
        ended_at = self.cloud.delivered_at if self.state.state == "succeeded" else self.state.attempts[-1].ended_at
        return (ended_at - START) / ((self.spec.deadline_at or math.inf) - START)


class PreemptedScenario(AutoScenario):
    """The same with only the market's faults: preemptions, moving prices, refusals, bad hosts and slow boots.

    The store always answers, the job has no bug, and nobody cancels. The supervisor stays on unless `laptop_off`.
    """

    def __init__(self, seed, laptop_off=False):
        super().__init__(seed)
        self.cancel_at, self.damageable, self.may_delete, self.interruptions_left = None, None, False, 0
        self.cloud.error_step, self.cloud.crashes, self.cloud.transient_error_cause = None, False, None
        self.outage.spans.clear()
        self._laptop_off = laptop_off

    def sleep(self, seconds):
        """With `laptop_off`, the supervisor goes once a worker trains, and comes back when there is none."""
        super().sleep(seconds)
        while self._laptop_off and any(worker.trains and worker.instance.exists for worker in self.cloud.workers()):
            for process in self.supervisors:
                process.awake, process.dead = False, True
            super().sleep(seconds)
