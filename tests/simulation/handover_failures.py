"""Runs one handover with no random faults, and injects chosen failures at chosen moments of it.

`python -m tests.simulation.handover_failures` runs every two failures, in both orders, at every two moments.
"""

import itertools
import sys
from multiprocessing import Pool

from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.messages import Outcome
from orchestrator.supervisor.control import request_cancel
from tests.simulation.calm import ROOMY_USD, CalmScenario
from tests.simulation.world import START, Killed

CAUSES = ("notice", "warning", "move")
# The first machine's allowance takes all of the smaller budget, so it must be cut.
BUDGETS_USD = (ROOMY_USD, 1.2)
_WARNED_AT_S, _NOTICE_S = 600, 420
# If a failure keeps the next failure's moment from coming, the next one is injected this long afterwards.
_AT_LATEST_S = 240

# Each function says whether a handover has reached that moment.
MOMENTS = {
    "warned": lambda scenario: (
        scenario.old.worker.heartbeat.at_risk_since
        or (scenario.old.worker.heartbeat.step >= 10 and scenario.cause == "move")
    ),
    "standby requested": lambda scenario: any(key.endswith("/standby.json") for key in scenario.bucket.keys),
    "booting": lambda scenario: scenario.new,
    "ready": lambda scenario: scenario.new and scenario.new.worker and scenario.new.worker.heartbeat.ready_at,
    "told to stop": lambda scenario: scenario.old.worker.is_told_to_stop,
    "saved": lambda scenario: scenario.old.worker.ended,
    "promoted": lambda scenario: (
        scenario.new and scenario.new.worker and scenario.new.worker.keys.spec in scenario.bucket.objects
    ),
}


def _vanish(instance):
    instance.set(exists=False)


def _pause(instance):
    def pause():
        instance.set(paused=True, was_paused=True)
        yield 400
        instance.set(paused=False)

    instance.cloud.world.spawn(pause())


def _hang(instance):
    if instance.worker:
        instance.worker.hung = True


def _fail(instance, **outcome):
    if instance.worker:
        instance.worker.failure = Outcome(**outcome)


def _give_notice(instance, notice_s=60):
    def take():
        instance.notice_at = instance.cloud.world.now() + notice_s
        yield notice_s
        _vanish(instance)

    instance.cloud.world.spawn(take())


def _begin_outage(windows, scenario):
    windows.spans.append((scenario.world.now(), scenario.world.now() + 300))


def _cancel(scenario):
    request_cancel(scenario.store, "run")
    scenario.cloud.cancelled = True


def _lose_last_events(scenario):
    scenario.kill_supervisors()
    scenario.damageable = ["/events/"]
    for key in [RunKeys("run").summary, *scenario.bucket.under(RunKeys("run").events)[-4:]]:
        scenario.bucket.delete(key)


def _damage_records(scenario):
    scenario.damageable = ["/attempts/"]
    for key in scenario.bucket.under(RunKeys("run").attempts):
        if key.endswith(".json"):
            scenario.bucket.put(key, b"")


FAILURES = {
    "the old machine vanishes": lambda scenario: _vanish(scenario.old),
    "the old machine pauses": lambda scenario: _pause(scenario.old),
    "the old machine hangs": lambda scenario: _hang(scenario.old),
    "the old machine gets notice": lambda scenario: _give_notice(scenario.old),
    "the old machine causes an error": lambda scenario: _fail(scenario.old, kind="error", cause="machine"),
    "the new machine is a bad host": lambda scenario: _fail(scenario.new, kind="bad_host"),
    "the new machine vanishes": lambda scenario: _vanish(scenario.new),
    "the new machine pauses": lambda scenario: _pause(scenario.new),
    "the new machine hangs": lambda scenario: _hang(scenario.new),
    "the new machine gets notice": lambda scenario: _give_notice(scenario.new),
    "capacity runs out": lambda scenario: _begin_outage(scenario.cloud.no_capacity, scenario),
    "deletions fail": lambda scenario: _begin_outage(scenario.cloud.deletes_fail, scenario),
    "the store is down": lambda scenario: _begin_outage(scenario.outage, scenario),
    "the run is cancelled": _cancel,
    "the supervisor is killed": CalmScenario.kill_supervisors,
    "the supervisor is gone for hours": lambda scenario: scenario.kill_supervisors(3 * 3600),
    "the supervisor sleeps": lambda scenario: setattr(scenario, "about_to_sleep", True),
    "the last events are lost": _lose_last_events,
    "the attempts' records are damaged": _damage_records,
}


class Handover(CalmScenario):
    """A run that moves from an old machine to a new one. `failures` are (failure, moment) pairs, injected in order."""

    def __init__(self, cause, budget_usd=BUDGETS_USD[0], failures=()):
        super().__init__(budget_usd, spot_max_hours=0.6 if cause == "move" else 12)
        self.cause, self._failures = cause, list(failures)
        self.about_to_sleep, self._injected_at = False, None
        self.cloud.slowness = 1.6 if cause == "move" else 1
        self.world.spawn(self._warn())

    @property
    def old(self):
        return next((instance for instance in self.cloud.instances.values() if instance.role == "worker"), None)

    @property
    def new(self):
        instances = [instance for instance in self.cloud.instances.values() if instance.role == "worker"]
        return instances[-1] if len(instances) > 1 else None

    def _warn(self):
        yield START + _WARNED_AT_S - self.world.now()
        if self.cause == "notice":
            _give_notice(self.old, _NOTICE_S)
        self.old.at_risk = self.cause == "warning"

    def sleep(self, seconds):
        super().sleep(seconds)
        self._check_committed_spend()
        self._inject_due_failures()

    def _check_committed_spend(self):
        """Checks that the budget would hold if supervision ended now and every machine used its whole allowance."""
        guarded = [instance for instance in self.cloud.instances.values() if instance.exists and instance.expires_at]
        remaining_usd = sum(
            max(0, instance.expires_at - self.world.now()) / 3600 * instance.max_usd_per_hour for instance in guarded
        )
        promised_usd = self.cloud.invoice_usd(self.spec.run_uid) - self.unguarded_usd + remaining_usd
        assert promised_usd <= self.budget_usd, f"promised {promised_usd:.2f}"

    def maybe_interrupt(self, process):
        """Injects the failures that are due. It is called before each of the supervisor's requests to the store."""
        if self.world.in_background_task:
            return
        self._inject_due_failures()
        if process.dead:
            raise Killed
        if self.about_to_sleep:
            self.about_to_sleep, process.awake, self.restart_at = False, False, self.world.now() + 300
            self._drive(until=self.world.now() + 900)
            process.awake = not process.dead

    def _inject_due_failures(self):
        while self._failures and self.old and self.old.worker:
            failure, moment = self._failures[0]
            if not (MOMENTS[moment](self) or self.world.now() > (self._injected_at or 1e18) + _AT_LATEST_S):
                return
            if not self._has_target(failure):
                return
            self._failures, self._injected_at = self._failures[1:], self.world.now()
            self.tally["failures injected"] += 1
            FAILURES[failure](self)

    def _has_target(self, failure):
        """Returns False while a failure of the new machine must wait for that machine, or for its worker."""
        needs_worker = failure in ("the new machine hangs", "the new machine is a bad host")
        return not failure.startswith("the new machine") or (self.new and (self.new.worker or not needs_worker))


def cases(count):
    """Returns every sequence of `count` failures at every sequence of moments, cycling through causes and budgets."""
    sequences = enumerate(itertools.product(FAILURES, repeat=count))
    timings = list(itertools.combinations_with_replacement(MOMENTS, count))
    settings = list(itertools.product(CAUSES, BUDGETS_USD))
    return [
        (*settings[(first + second) % len(settings)], tuple(zip(failures, moments, strict=True)))
        for first, failures in sequences
        for second, moments in enumerate(timings)
    ]


def run_case(case):
    """Returns how many of a case's failures were injected before its run ended, and an error message or ""."""
    try:
        injected = Handover(*case).run().tally["failures injected"]
    except Exception as error:
        return 0, f"Handover{case}: {error!r}"
    return injected, "" if injected else f"Handover{case}: its moment never came"


if __name__ == "__main__":
    all_cases, both_injected, failed = cases(2), 0, 0
    with Pool() as pool:
        for injected, problem in pool.imap_unordered(run_case, all_cases, 100):
            both_injected, failed = both_injected + (injected == 2), failed + bool(problem)
            if problem:
                print(problem, flush=True)
    print(f"{len(all_cases):,} cases. Both failures were injected in {both_injected:,}, and {failed:,} failed.")
    sys.exit(bool(failed))
