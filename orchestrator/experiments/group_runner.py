"""Starts a group's runs as the limit on parallel runs and the budget allow. Each run has a supervisor in a thread.

The group's budget holds even if this process dies, because it is divided into the runs' own budgets. A run's whole
budget counts as reserved until the run has finished and its machines are gone.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from orchestrator.launch.create import create_run
from orchestrator.launch.prepare import LaunchPlan
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.messages.notices import Notice
from orchestrator.policy.budget import lifetime_holdback_usd, price_holdback_usd
from orchestrator.policy.market import cost_usd
from orchestrator.providers.base import Provider
from orchestrator.recipe.keys import values_affecting
from orchestrator.recipe.tags import MACHINE
from orchestrator.runs.records.identity import find_spec
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import RunState
from orchestrator.runs.status import Status, read_status
from orchestrator.storage.base import Store, StoreError
from orchestrator.supervisor.control import supervise, transfer_machine
from orchestrator.supervisor.outage import Outage
from orchestrator.system.threads import in_background

_OVERRUN_FACTOR = 3.0  # If the money allows it, a run may cost this many times its estimate.


def share_usd(free_usd: float, estimates_usd: Sequence[float], open_slots: int) -> float | None:
    """Returns the budget of the first waiting run, or None if `free_usd` cannot pay for that run.

    `free_usd` is the money that is neither spent nor reserved, and `estimates_usd` are those of all waiting runs. The
    share leaves room for the runs that can start beside the first, so that one runaway run cannot take everything.
    """
    first_usd, slots = estimates_usd[0], min(len(estimates_usd), open_slots)
    if free_usd <= first_usd:
        return None
    if not first_usd:
        return free_usd / len(estimates_usd)
    # A run that runs out of money is wasted, so when money is short it goes to fewer runs at a time.
    slots = max(1, min(slots, int(free_usd / (_OVERRUN_FACTOR * first_usd))))
    return min(free_usd / slots, max(free_usd * first_usd / sum(estimates_usd), _OVERRUN_FACTOR * first_usd))


_TICK_S = 0.2
_HANDOVER_HOURS = 1 / 60  # A run that hands its machine to the next run pays for about this much longer.


@dataclass
class _Supervision:
    """A thread that supervises a run, or only deletes the machine that it kept."""

    future: "Future[RunState]"
    releasing: bool


class GroupRunner:
    """Runs the launch plans in `waiting`, in order.

    A subclass decides when a run has done enough, and keeps its own records.
    """

    def __init__(self, store: Store, budget_usd: float | None, parallel: int, provider: Provider | None) -> None:
        self.store, self._budget_usd, self._parallel, self._provider = store, budget_usd, parallel, provider
        self.waiting: list[LaunchPlan] = []
        self.statuses: dict[str, Status] = {}
        self.deleted_usd = 0.0  # This is the cost of the group's runs that have been deleted.
        self.threads: dict[str, _Supervision] = {}
        self._idle_runs: list[str] = []  # These runs have finished, and keep an idle machine for a later run.
        self._errors: list[str] = []

    def on_status(self, status: Status, notices: Sequence[Notice]) -> None:
        """A subclass is told here of each poll by a run's supervisor. It is called in that run's thread."""

    def on_settled(self, status: Status) -> None:
        """A subclass is told here that a run has finished, and that its bill is final or nearly so."""

    def create(self, launch_plan: LaunchPlan) -> None:
        """Stores the run, unless an earlier try has stored it."""
        stored = find_spec(self.store, launch_plan.spec.name)
        # An earlier try may have stored the run just before the store went down.
        if not stored or stored.group != launch_plan.spec.group:
            create_run(launch_plan)

    def on_unaffordable(self, runs: Sequence[str]) -> None:
        """A subclass is told here of the runs that will not start, because the budget cannot pay for them."""

    def run(self, on_tick: Callable[[], None] = lambda: None) -> list[str]:
        """Works until every run that the budget allows has finished and every machine is gone.

        Returns the messages of any errors that kept runs from starting.
        """
        outage = Outage()
        while self.waiting or self.threads or self._idle_runs:
            try:
                self.tick()
                outage = Outage()
            except StoreError as error:  # The supervisors also wait for the store, and they tell the user.
                outage.tolerate(error, time.monotonic(), self._any_spec())
            on_tick()
            time.sleep(_TICK_S)
        return self._errors

    def _any_spec(self) -> RunSpec:
        return self.waiting[0].spec if self.waiting else next(iter(self.statuses.values())).spec

    def tick(self) -> None:
        """Collects finished runs, starts waiting ones, and releases the idle machines that no run has taken."""
        self._collect_finished()
        try:
            while self.waiting and self._start_next():
                pass
        except InputError as error:  # For example, the run's name may have been taken since it was planned.
            self._errors.append(str(error))
            self.waiting.clear()
        while self._idle_runs:
            self.supervise(self._idle_runs.pop(), releasing=True)

    def supervise(self, run: str, *, releasing: bool) -> None:
        """Starts a thread that supervises the run.

        With `releasing`, it deletes the run's machine instead of keeping it.
        """

        def observe(status: Status, notices: Sequence[Notice]) -> None:
            self.statuses[run] = status
            self.on_status(status, notices)

        def work() -> RunState:
            return supervise(self.store, run, provider=self._provider, observer=observe, keep_machine=not releasing)

        self.threads[run] = _Supervision(in_background(work), releasing)

    def _collect_finished(self) -> None:
        for run, thread in list(self.threads.items()):
            if not thread.future.done():
                continue
            if isinstance(error := thread.future.exception(), OrchError):
                # The run's supervisor failed, and not its training, so the next run's supervisor would fail too.
                self._errors.append(f"{run}: {error}")
                self.waiting.clear()
            else:
                state = thread.future.result()
                self._settle(run)
                self._idle_runs += [run] if state.live_machines and not thread.releasing else []
            del self.threads[run]

    def _settle(self, run: str) -> None:
        self.statuses[run] = read_status(self.store, run)
        self.on_settled(self.statuses[run])

    def _start_next(self) -> bool:
        """Starts the first waiting run if a slot and money are free, on a finished run's machine if one suits it.

        Returns whether it started the run.
        """
        if (open_slots := self._parallel - len(self.threads)) <= 0:
            return False
        launch_plan, budget_usd = self.waiting[0], None
        donor = next(
            (other for other in self._idle_runs if _can_hand_over(self.statuses[other], launch_plan.spec)), None
        )
        if self._budget_usd is not None:
            estimates_usd = [estimate_usd(plan.spec) for plan in self.waiting]
            if (
                budget_usd := share_usd(self._budget_usd - self._reserved_usd(donor), estimates_usd, open_slots)
            ) is None:
                if not (self.threads or self._idle_runs):
                    self.on_unaffordable([plan.spec.name for plan in self.waiting])
                    self.waiting.clear()
                return False
        run = launch_plan.spec.name
        self.create(
            replace(launch_plan, spec=launch_plan.spec.replace(budget_usd=budget_usd, created_at=self.store.now()))
        )
        if donor:
            transfer_machine(self.store, donor, run)
            self._idle_runs.remove(donor)
            self._settle(donor)
        self.statuses[run] = read_status(self.store, run)
        self.waiting.pop(0)
        self.supervise(run, releasing=False)
        return True

    def _reserved_usd(self, donor: str | None) -> float:
        """Returns the money that is spent or that runs may still spend. `donor` is about to hand over its machine."""
        total = self.deleted_usd
        for run, status in list(self.statuses.items()):
            if run == donor:
                usd_per_hour = sum(machine.offer.total_usd_per_hour for machine in status.state.live_machines)
                total += status.spent_usd + _HANDOVER_HOURS * usd_per_hour
            elif run in self.threads or run in self._idle_runs:
                total += max(status.spent_usd, status.spec.budget_usd or 0.0)
            else:
                total += (
                    status.spent_usd + lifetime_holdback_usd(status.state) + price_holdback_usd(status.state, status.at)
                )
        return total


def estimate_usd(spec: RunSpec) -> float:
    """Returns the run's cost on its cheapest machine other than this computer.

    An own host counts and costs nothing, since a run can wait for it.
    """
    planned = (
        candidate
        for candidate in spec.candidates
        if candidate.offer.capabilities.billed or candidate.offer.capabilities.shared
    )
    return min((cost_usd(candidate, 1.0) for candidate in planned), default=0.0)


def _can_hand_over(donor: Status, recipient: RunSpec) -> bool:
    """Returns whether the recipient could rent the donor's machine, and needs it set up in the same way."""
    fits = any(
        candidate.offer.key == machine.offer.key and candidate.disk_gb <= machine.disk_gb
        for candidate in recipient.candidates
        for machine in donor.state.live_machines
    )
    return fits and values_affecting(donor.spec.recipe, MACHINE) == values_affecting(recipient.recipe, MACHINE)
