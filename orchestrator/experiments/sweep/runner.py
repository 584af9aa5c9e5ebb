"""Runs a stored sweep to its end.

All of its state is in the store, so another process can continue it after a crash.
"""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

from orchestrator.experiments.group_runner import GroupRunner
from orchestrator.experiments.sweep.records import Charge, Sweep
from orchestrator.experiments.sweep.results import Curve, is_losing, read_curve
from orchestrator.launch.prepare import LaunchPlan
from orchestrator.messages.errors import OrchError
from orchestrator.messages.notices import Notice
from orchestrator.messages.units import usd_of_budget
from orchestrator.providers.base import Provider
from orchestrator.runs.lease import AlreadySupervised, Lease
from orchestrator.runs.people import current_user
from orchestrator.runs.records import codec
from orchestrator.runs.records.identity import find_spec
from orchestrator.runs.records.layout import RunKeys, SweepKeys
from orchestrator.runs.records.messages import Cancel, find_cancel
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.status import Status, read_status
from orchestrator.storage.base import Store
from orchestrator.supervisor.control import cancel, request_cancel
from orchestrator.supervisor.orphans import take_census
from orchestrator.system.threads import in_parallel

Observer = Callable[[str, Sequence[Notice]], None]
"""An observer is called with a one-line summary of the sweep, and the notices since the last call."""


# The runner looks this often for a request to cancel, and at the trials' losses.
_POLL_EVERY_S, _LOCAL_POLL_EVERY_S = 15.0, 0.5


@contextmanager
def hold_sweep_lease(store: Store, sweep: str) -> Iterator[Lease]:
    """Holds the sweep's lease. Raises SweepBusy if another process has it."""
    with ExitStack() as stack:
        try:
            lease = stack.enter_context(Lease(store, SweepKeys(sweep).lease))
        except AlreadySupervised as error:
            raise SweepBusy(
                f"Another process is running the sweep {sweep}. Stop it with `orch sweep --cancel`."
            ) from error
        yield lease


class SweepBusy(OrchError):
    """Another process holds the sweep's lease."""


def run_sweep(
    store: Store, sweep: Sweep, *, provider: Provider | None = None, observer: Observer | None = None
) -> None:
    """Runs the sweep until every trial that the budget allows has finished, and every machine is gone."""
    with hold_sweep_lease(store, sweep.name) as lease:
        # The stored trials are kept, since the lease's last holder may have marked some as stopped early.
        stored = codec.read(store, SweepKeys(sweep.name).record, Sweep)
        stored.check_known()
        codec.write(store, SweepKeys(sweep.name).record, sweep := sweep.replace(trials=stored.trials))
        _SweepRunner(lease, sweep, provider).run_to_end(observer)


def cancel_sweep(store: Store, sweep: Sweep, observer: Observer | None = None) -> None:
    """Stops the sweep, and returns once every machine is gone. It does the work itself if no other process does."""
    while True:
        _ask_to_stop(store, sweep.name)
        with suppress(SweepBusy), hold_sweep_lease(store, sweep.name) as lease:
            _ask_to_stop(store, sweep.name)  # The lease's last holder deletes the request once it has obeyed it.
            return _SweepRunner(lease, sweep, None).run_to_end(observer)


def cancel_by_runs(store: Store, name: str) -> list[str]:
    """Stops each run whose spec names the sweep, and returns their names.

    This works even if its records are damaged.
    """
    while True:
        _ask_to_stop(store, name)
        with suppress(SweepBusy), hold_sweep_lease(store, name):
            runs = [status.spec.name for status in take_census(store).statuses if status.spec.group == name]
            in_parallel(lambda run: cancel(store, run, save=False), runs)
            store.delete([SweepKeys(name).cancel])
            return runs


def _ask_to_stop(store: Store, sweep: str) -> None:
    codec.write(store, SweepKeys(sweep).cancel, Cancel(save=False, by=current_user()))


class _SweepRunner(GroupRunner):
    def __init__(self, lease: Lease, sweep: Sweep, provider: Provider | None) -> None:
        self._section = sweep.recipe.sweep
        super().__init__(lease.store, sweep.budget_usd, self._section.parallel if self._section else 1, provider)
        self._lease, self._sweep, self._keys = lease, sweep, SweepKeys(sweep.name)
        self._curves: dict[str, Curve] = {}
        self._polled_at = -math.inf
        self._cancelled: set[str] = set()
        self._notices: list[Notice] = []

    def run_to_end(self, observer: Observer | None) -> None:
        """Runs the sweep from its stored state. Raises OrchError if errors kept trials from starting."""

        def show() -> None:
            if observer:
                observer(self._summary(), [self._notices.pop(0) for _ in range(len(self._notices))])

        self._load_trials()
        errors = self.run(show)
        self.store.delete([self._keys.cancel])
        if errors:
            raise OrchError("\n".join([*errors, "Repeat the command to go on with the sweep."]))

    def tick(self) -> None:
        self._lease.renew_if_due()
        if time.monotonic() - self._polled_at > (_LOCAL_POLL_EVERY_S if self._sweep.local else _POLL_EVERY_S):
            self._obey_cancel()
            self._stop_losers()
            self._polled_at = time.monotonic()
        super().tick()

    def on_status(self, status: Status, notices: Sequence[Notice]) -> None:
        self._notices.extend(
            notice.with_text(f"{status.state.run}: {notice.text}") for notice in notices if notice.kind != "checkpoint"
        )

    def on_settled(self, status: Status) -> None:
        codec.write(self.store, self._keys.charged(status.state.run), Charge(usd=status.spent_usd))
        self._curves[status.state.run] = read_curve(self.store, status.state.run)

    def create(self, launch_plan: LaunchPlan) -> None:
        self._lease.recheck()
        super().create(launch_plan)

    def on_unaffordable(self, runs: Sequence[str]) -> None:
        self._notices.append(Notice(f"The budget allows no more trials: {len(runs)} are left unstarted."))

    def _summary(self) -> str:
        statuses = list(self.statuses.values())
        finished = sum(status.state.finished for status in statuses)
        steps = ", ".join(str(status.state.step) for status in statuses if not status.state.finished)
        spent = usd_of_budget(self.deleted_usd + sum(status.spent_usd for status in statuses), self._sweep.budget_usd)
        running = f", running at step {steps}" if steps else ""
        return f"{finished} of {len(self._sweep.trials)} trials done{running}, spent {spent}"

    def _load_trials(self) -> None:
        """Loads each trial's state from the store, and supervises the trials that are unfinished or have a machine."""
        store = self.store
        for run in (trial.run for trial in self._sweep.trials):
            self._lease.renew_if_due()
            spec = find_spec(store, run)
            if spec and spec.group == self._sweep.name:
                self.statuses[run], self._curves[run] = read_status(store, run), read_curve(store, run)
            elif charge := codec.read_optional(store, self._keys.charged(run), Charge):
                self.deleted_usd += charge.usd
            else:
                self.waiting.append(LaunchPlan(codec.read(store, self._keys.planned(run), RunSpec), store))
        self._obey_cancel()  # This must come before any supervisor can launch a machine.
        for run, status in list(self.statuses.items()):
            # A machine that a finished trial kept is released and never reused. It may have deleted itself, or have a
            # second owner from an interrupted handover.
            if not status.state.finished or status.state.live_machines:
                self.supervise(run, releasing=status.state.finished)

    def _obey_cancel(self) -> None:
        if cancel := find_cancel(self.store, self._keys.lease):
            self.waiting.clear()
            for run in self._running_trials():
                codec.write(self.store, RunKeys(run).cancel, cancel)
                self._cancelled.add(run)

    def _stop_losers(self) -> None:
        if not (self._section and self._section.early_stop):
            return
        self._curves |= {run: read_curve(self.store, run) for run in self._running_trials()}
        for run in self._running_trials():
            status, peers = self.statuses[run], [curve for other, curve in self._curves.items() if other != run]
            if status.state.step != status.total_steps and is_losing(self._curves[run], peers):
                trials = (
                    trial.replace(stopped_early=True) if trial.run == run else trial for trial in self._sweep.trials
                )
                self._sweep = self._sweep.replace(trials=tuple(trials))
                codec.write(self.store, self._keys.record, self._sweep)
                request_cancel(self.store, run)
                self._cancelled.add(run)
                self._notices.append(
                    Notice(f"{run}: clearly behind at step {max(self._curves[run])}, so it stops early.")
                )

    def _running_trials(self) -> list[str]:
        """Returns the trials that have started, and are neither finished nor being cancelled."""
        unfinished = (run for run, status in list(self.statuses.items()) if not status.state.finished)
        return [run for run in unfinished if run not in self._cancelled]
