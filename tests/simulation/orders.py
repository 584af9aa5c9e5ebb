"""One handover in a calm world, and failures that strike at chosen moments of it.

`python -m tests.simulation.orders` runs every two failures, in both orders, at every two moments.
"""

import itertools
import sys
from multiprocessing import Pool

from orchestrator.runs.records.identity import write_spec
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.messages import Outcome
from orchestrator.supervisor.control import request_cancel
from tests.simulation.cloud import FAULTS
from tests.simulation.scenario import Scenario, make_spec
from tests.simulation.world import START, Killed

CAUSES = ("notice", "warning", "move")
BUDGETS_USD = (25, 1.2)  # The first machine holds all of the lesser one, and must give some back.
_WORK_HOURS, _WARNED_AT_S, _NOTICE_S = 0.5, 600, 420
_AT_LATEST_S = 240  # After the failure before it, if that has kept its moment from coming.

MOMENTS = {
    "warned": lambda s: (
        s.old.worker.heartbeat.at_risk_since or (s.old.worker.heartbeat.step >= 10 and s.cause == "move")
    ),
    "asked for": lambda s: any(key.endswith("/standby.json") for key in s.bucket.keys),
    "booting": lambda s: s.new,
    "ready": lambda s: s.new and s.new.worker and s.new.worker.heartbeat.ready_at,
    "told to stop": lambda s: b'"stop"' in s.bucket.objects.get(s.old.worker.keys.control, [b""])[0],
    "saved": lambda s: s.old.worker.ended,
    "given its turn": lambda s: s.new and s.new.worker and s.new.worker.keys.spec in s.bucket.objects,
}


def _vanish(box):
    box.set(exists=False)


def _pause(box):
    def pause():
        box.set(paused=True, was_paused=True)
        yield 400
        box.set(paused=False)

    box.cloud.world.spawn(pause())


def _hang(box):
    if box.worker:
        box.worker.hung = True


def _fail(box, **outcome):
    if box.worker:
        box.worker.failure = Outcome(**outcome)


def _give_notice(box, notice_s=60):
    def take():
        box.notice_at = box.cloud.world.now() + notice_s
        yield notice_s
        _vanish(box)

    box.cloud.world.spawn(take())


def _break(windows, s):
    windows.spans.append((s.world.now(), s.world.now() + 300))


def _cancel(s):
    request_cancel(s.store, "run")
    s.cloud.cancelled = True


def _kill(s, away_s=10):
    s.restart_at = s.world.now() + away_s
    for process in s.supervisors:
        process.awake, process.dead = False, True


def _lose_books(s):
    _kill(s)
    s.fragile = ["/events/"]
    for key in [RunKeys("run").summary, *s.bucket.under(RunKeys("run").events)[-4:]]:
        s.bucket.delete(key)


def _damage_records(s):
    s.fragile = ["/attempts/"]
    for key in s.bucket.under(RunKeys("run").attempts):
        if key.endswith(".json"):
            s.bucket.put(key, b"")


FAILURES = {
    "the old one vanishes": lambda s: _vanish(s.old),
    "the old one pauses": lambda s: _pause(s.old),
    "the old one hangs": lambda s: _hang(s.old),
    "the old one gets notice": lambda s: _give_notice(s.old),
    "the old one meets a doubtful error": lambda s: _fail(s.old, kind="error", cause="machine"),
    "the new one is a bad host": lambda s: _fail(s.new, kind="bad_host"),
    "the new one vanishes": lambda s: _vanish(s.new),
    "the new one pauses": lambda s: _pause(s.new),
    "the new one hangs": lambda s: _hang(s.new),
    "the new one gets notice": lambda s: _give_notice(s.new),
    "capacity runs out": lambda s: _break(s.cloud.drought, s),
    "deletions fail": lambda s: _break(s.cloud.deletes_fail, s),
    "the store is down": lambda s: _break(s.outage, s),
    "it is cancelled": _cancel,
    "the supervisor is killed": _kill,
    "the supervisor is gone for hours": lambda s: _kill(s, 3 * 3600),
    "the supervisor sleeps": lambda s: setattr(s, "drowsy", True),
    "the last events are lost": _lose_books,
    "the attempts' records are damaged": _damage_records,
}


class Handover(Scenario):
    """`failures` are pairs of a failure and its moment, and strike in their order."""

    def __init__(self, cause, budget_usd=BUDGETS_USD[0], failures=()):
        self.cause, self.budget_usd, self._failures = cause, budget_usd, list(failures)
        super().__init__(seed=1)
        cloud, self.drowsy, self._struck_at = self.cloud, False, None
        self.money = "roomy" if budget_usd == BUDGETS_USD[0] else "tight"
        self.cancel_at, self.fragile, self.may_delete, self.mishaps = None, None, False, 1
        cloud.struck = {fault: most for fault, (_, most) in FAULTS.items()}
        cloud.spot_life_s, cloud.full, cloud.broken, cloud.fits = 1e12, 0, {}, {24: 8, 80: 8}
        cloud.error_step, cloud.crashes, cloud.slow_boots = None, False, False
        self.market.stilled()
        cloud.slowness = 1.6 if cause == "move" else 1
        for windows in (self.outage, cloud.deletes_fail, cloud.status_fails, cloud.drought):
            windows.spans.clear()
        self.world.spawn(self._warn())

    @property
    def old(self):
        return next((box for box in self.cloud.boxes.values() if box.role == "worker"), None)

    @property
    def new(self):
        boxes = [box for box in self.cloud.boxes.values() if box.role == "worker"]
        return boxes[-1] if len(boxes) > 1 else None

    def _launch(self):
        spec = make_spec(self.rng, tight=False)
        compute = {"market": "auto", "spot_max_hours": 0.6 if self.cause == "move" else 12}
        self.spec, self.unguarded_usd = (
            spec.replace(
                recipe=spec.recipe.changed("compute", **compute),
                candidates=tuple(candidate.replace(work_hours=_WORK_HOURS) for candidate in spec.candidates),
                budget_usd=self.budget_usd,
                deadline_at=None,
            ),
            0.0,
        )
        write_spec(self.store, self.spec)

    def _detach(self):
        return None

    def _warn(self):
        yield START + _WARNED_AT_S - self.world.now()
        if self.cause == "notice":
            _give_notice(self.old, _NOTICE_S)
        self.old.at_risk = self.cause == "warning"

    def sleep(self, seconds):
        super().sleep(seconds)
        self._check_promises()
        self._strike()

    def _check_promises(self):
        """The budget must hold if from now on nobody supervises, and each watchdog waits for its allowance's end."""
        guarded = [box for box in self.cloud.boxes.values() if box.exists and box.expires_at]
        ahead_usd = sum(max(0, box.expires_at - self.world.now()) / 3600 * box.max_usd_per_hour for box in guarded)
        promised_usd = self.cloud.invoice_usd(self.spec.run_uid) - self.unguarded_usd + ahead_usd
        assert promised_usd <= self.budget_usd, f"promised {promised_usd:.2f}"

    def mishap(self, process):
        """Before each of the supervisor's requests to the store."""
        if self.world.in_process:
            return
        self._strike()
        if process.dead:
            raise Killed
        if self.drowsy:
            self.drowsy, process.awake, self.restart_at = False, False, self.world.now() + 300
            self._drive(until=self.world.now() + 900)
            process.awake = not process.dead

    def _strike(self):
        while self._failures and self.old and self.old.worker:
            failure, moment = self._failures[0]
            if not (MOMENTS[moment](self) or self.world.now() > (self._struck_at or 1e18) + _AT_LATEST_S):
                return
            if not self._has_target(failure):
                return
            self._failures, self._struck_at = self._failures[1:], self.world.now()
            self.seen["failures struck"] += 1
            FAILURES[failure](self)

    def _has_target(self, failure):
        """One that is meant for the new machine waits until there is one, with a worker if it needs that."""
        needs_worker = failure in ("the new one hangs", "the new one is a bad host")
        return not failure.startswith("the new one") or (self.new and (self.new.worker or not needs_worker))


def cases(count):
    """Every sequence of so many failures, at every sequence of moments. Causes and budgets take turns."""
    sequences = enumerate(itertools.product(FAILURES, repeat=count))
    timings = list(itertools.combinations_with_replacement(MOMENTS, count))
    settings = list(itertools.product(CAUSES, BUDGETS_USD))
    return [
        (*settings[(first + second) % len(settings)], tuple(zip(failures, moments, strict=True)))
        for first, failures in sequences
        for second, moments in enumerate(timings)
    ]


def outcome(case):
    """How many of its failures struck before the run had ended, and what went wrong."""
    try:
        struck = Handover(*case).run().seen["failures struck"]
    except Exception as error:
        return 0, f"Handover{case}: {error!r}"
    return struck, "" if struck else f"Handover{case}: its moment never came"


if __name__ == "__main__":
    every, both, broken = cases(2), 0, 0
    with Pool() as pool:
        for struck, complaint in pool.imap_unordered(outcome, every, 100):
            both, broken = both + (struck == 2), broken + bool(complaint)
            if complaint:
                print(complaint, flush=True)
    print(f"{len(every):,} orders. Both failures struck in {both:,}, and {broken:,} broke a promise.")
    sys.exit(bool(broken))
