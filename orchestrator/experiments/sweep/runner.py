"""Run a stored sweep to its end. Nothing is known only in memory: one whose process died goes on from the store."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from orchestrator.experiments.group_runner import GroupRunner
from orchestrator.experiments.sweep.records import Charge, Sweep, SweepKeys
from orchestrator.experiments.sweep.results import Curve, is_losing, read_curve
from orchestrator.launch.prepare import LaunchPlan
from orchestrator.messages.errors import OrchError
from orchestrator.messages.notices import Notice
from orchestrator.messages.units import usd_of
from orchestrator.providers.base import Provider
from orchestrator.runs.lease import Lease, Supervised
from orchestrator.runs.people import this_person
from orchestrator.runs.records import codec
from orchestrator.runs.records.identity import find_spec
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.messages import Cancel, find_cancel
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.status import Status, read_status
from orchestrator.storage.base import Store
from orchestrator.supervisor.control import cancel, request_cancel
from orchestrator.supervisor.orphans import take_census
from orchestrator.system.threads import in_parallel

Observer = Callable[[str, Sequence[Notice]], None]
"""Is given one line on how the sweep stands, and the news since the last call."""


_LOOK_EVERY_S, _LOCAL_LOOK_EVERY_S = 15.0, 0.5  # For a cancel, and at the curves.


@contextmanager
def hold(store: Store, sweep: str) -> Iterator[Lease]:
    with ExitStack() as stack:
        try:
            lease = stack.enter_context(Lease(store, SweepKeys(sweep).lease))
        except Supervised as error:
            raise Busy(f"Another process is running the sweep {sweep}. Stop it with `orch sweep --cancel`.") from error
        yield lease


class Busy(OrchError):
    """Another process has the sweep."""


def run_sweep(
    store: Store, sweep: Sweep, *, provider: Provider | None = None, observer: Observer | None = None
) -> None:
    """Return once every trial that the budget allows has finished, and every machine is gone."""
    with hold(store, sweep.name) as lease:
        # Which trials were stopped is the last holder's to say.
        stored = codec.read(store, SweepKeys(sweep.name).record, Sweep)
        stored.check_known()
        codec.write(store, SweepKeys(sweep.name).record, sweep := sweep.replace(trials=stored.trials))
        _SweepRunner(lease, sweep, provider).drive(observer)


def cancel_sweep(store: Store, sweep: Sweep, observer: Observer | None = None) -> None:
    """Return once every machine is gone, doing the work if no other process does."""
    while True:
        _ask_to_stop(store, sweep.name)
        with suppress(Busy), hold(store, sweep.name) as lease:
            _ask_to_stop(store, sweep.name)  # The last holder withdrew it once it had obeyed.
            return _SweepRunner(lease, sweep, None).drive(observer)


def cancel_by_runs(store: Store, name: str) -> list[str]:
    """For a sweep whose own records are damaged: stop each run that says it belongs to it. Returns those."""
    while True:
        _ask_to_stop(store, name)
        with suppress(Busy), hold(store, name):
            runs = [status.spec.name for status in take_census(store).statuses if status.spec.group == name]
            in_parallel(lambda run: cancel(store, run, save=False), runs)
            store.delete([SweepKeys(name).cancel])
            return runs


def _ask_to_stop(store: Store, sweep: str) -> None:
    codec.write(store, SweepKeys(sweep).cancel, Cancel(save=False, by=this_person()))


class _SweepRunner(GroupRunner):
    def __init__(self, lease: Lease, sweep: Sweep, provider: Provider | None) -> None:
        self._section = sweep.recipe.sweep
        super().__init__(lease.store, sweep.budget_usd, self._section.parallel if self._section else 1, provider)
        self._lease, self._sweep, self._keys = lease, sweep, SweepKeys(sweep.name)
        self._curves: dict[str, Curve] = {}
        self._looked_at = -math.inf
        self._cancelled: set[str] = set()
        self._news: list[Notice] = []

    def drive(self, observer: Observer | None) -> None:
        def show() -> None:
            if observer:
                observer(self._summary(), [self._news.pop(0) for _ in range(len(self._news))])

        self._take_stock()
        errors = self.run(show)
        self.store.delete([self._keys.cancel])
        if errors:
            raise OrchError("\n".join([*errors, "Repeat the command to go on with the sweep."]))

    def tick(self) -> None:
        self._lease.keep()
        if time.monotonic() - self._looked_at > (_LOCAL_LOOK_EVERY_S if self._sweep.local else _LOOK_EVERY_S):
            self._obey_cancel()
            self._stop_losers()
            self._looked_at = time.monotonic()
        super().tick()

    def heard(self, status: Status, news: Sequence[Notice]) -> None:
        self._news.extend(
            notice.with_text(f"{status.state.run}: {notice.text}") for notice in news if notice.kind != "checkpoint"
        )

    def settled(self, status: Status) -> None:
        codec.write(self.store, self._keys.charged(status.state.run), Charge(usd=status.spent_usd))
        self._curves[status.state.run] = read_curve(self.store, status.state.run)

    def create(self, launch_plan: LaunchPlan) -> None:
        self._lease.recheck()
        super().create(launch_plan)

    def unaffordable(self, runs: Sequence[str]) -> None:
        self._news.append(Notice(f"The budget allows no more trials: {len(runs)} are left unstarted."))

    def _summary(self) -> str:
        statuses = list(self.statuses.values())
        finished = sum(status.state.finished for status in statuses)
        steps = ", ".join(str(status.state.step) for status in statuses if not status.state.finished)
        spent = usd_of(self.deleted_usd + sum(status.spent_usd for status in statuses), self._sweep.budget_usd)
        running = f", running at step {steps}" if steps else ""
        return f"{finished} of {len(self._sweep.trials)} trials done{running}, spent {spent}"

    def _take_stock(self) -> None:
        store = self.store
        for run in (trial.run for trial in self._sweep.trials):
            self._lease.keep()
            spec = find_spec(store, run)
            if spec and spec.group == self._sweep.name:
                self.statuses[run], self._curves[run] = read_status(store, run), read_curve(store, run)
            elif charge := codec.read_optional(store, self._keys.charged(run), Charge):
                self.deleted_usd += charge.usd
            else:
                self.waiting.append(LaunchPlan(codec.read(store, self._keys.planned(run), RunSpec), store))
        self._obey_cancel()  # Before a supervisor can launch anything.
        for run, status in list(self.statuses.items()):
            # A kept machine may have removed itself, or have a second owner from a hand-over cut short: never reuse it.
            if not status.state.finished or status.state.live_machines:
                self.supervise(run, releasing=status.state.finished)

    def _obey_cancel(self) -> None:
        if cancel := find_cancel(self.store, self._keys.lease):
            self.waiting.clear()
            for run in self._training():
                codec.write(self.store, RunKeys(run).cancel, cancel)
                self._cancelled.add(run)

    def _stop_losers(self) -> None:
        if not (self._section and self._section.early_stop):
            return
        self._curves |= {run: read_curve(self.store, run) for run in self._training()}
        for run in self._training():
            status, peers = self.statuses[run], [curve for other, curve in self._curves.items() if other != run]
            if status.state.step != status.total_steps and is_losing(self._curves[run], peers):
                trials = (
                    trial.replace(stopped_early=True) if trial.run == run else trial for trial in self._sweep.trials
                )
                self._sweep = self._sweep.replace(trials=tuple(trials))
                codec.write(self.store, self._keys.record, self._sweep)
                request_cancel(self.store, run)
                self._cancelled.add(run)
                self._news.append(Notice(f"{run}: clearly behind at step {max(self._curves[run])}, so it stops early."))

    def _training(self) -> list[str]:
        unfinished = (run for run, status in list(self.statuses.items()) if not status.state.finished)
        return [run for run in unfinished if run not in self._cancelled]
