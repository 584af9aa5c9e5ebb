"""Start a group's runs as lanes and money allow. Each has a supervisor of its own, in a thread.

The budget holds with nobody watching, because it is dealt out as the runs' own budgets, and a run's counts in
full until it has finished and its machines are gone.
"""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace

from orchestrator.launch.create import create_run
from orchestrator.launch.prepare import LaunchPlan
from orchestrator.messages.errors import InputError, OrchError
from orchestrator.messages.notices import Notice
from orchestrator.policy.budget import unread_usd, unseen_usd
from orchestrator.policy.market import cost_usd
from orchestrator.providers.base import Provider
from orchestrator.recipe.keys import values_affecting
from orchestrator.recipe.tags import MACHINE
from orchestrator.runs.records.identity import find_spec
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import RunState
from orchestrator.runs.status import Status, read_status
from orchestrator.storage.base import Store, StoreError
from orchestrator.supervisor.control import hand_over, supervise
from orchestrator.supervisor.outage import Outage
from orchestrator.system.threads import in_background

_OVERRUN = 3.0  # With money to spare, a run may cost this many times its estimate.


def share_usd(free_usd: float, estimates_usd: Sequence[float], open_lanes: int) -> float | None:
    """The budget of the first waiting run, out of what is neither spent nor reserved; None if that cannot pay for it.

    It leaves room for the runs that can start beside it, and one runaway run cannot take all.
    """
    own_usd, lanes = estimates_usd[0], min(len(estimates_usd), open_lanes)
    if free_usd <= own_usd:
        return None
    if not own_usd:
        return free_usd / len(estimates_usd)
    # A run that runs out of money is wasted, so short money goes to fewer at a time.
    lanes = max(1, min(lanes, int(free_usd / (_OVERRUN * own_usd))))
    return min(free_usd / lanes, max(free_usd * own_usd / sum(estimates_usd), _OVERRUN * own_usd))


_TICK_S = 0.2
_HAND_OVER_H = 1 / 60  # The giver of a machine pays for it a little longer.


@dataclass
class _Lane:
    """A thread that supervises a run, or only deletes the machine that it kept."""

    thread: "Future[RunState]"
    releasing: bool


class GroupRunner:
    """A subclass says when a run has done enough, and keeps its own records."""

    def __init__(self, store: Store, budget_usd: float | None, parallel: int, provider: Provider | None) -> None:
        self.store, self._budget_usd, self._parallel, self._provider = store, budget_usd, parallel, provider
        self.waiting: list[LaunchPlan] = []
        self.statuses: dict[str, Status] = {}
        self.deleted_usd = 0.0  # What runs that are no longer stored have cost.
        self.lanes: dict[str, _Lane] = {}
        self._kept: list[str] = []  # Finished runs whose machine is idle.
        self._errors: list[str] = []

    def heard(self, status: Status, news: Sequence[Notice]) -> None:
        """Called in a run's own thread, each time that its supervisor has looked."""

    def settled(self, status: Status) -> None:
        """Called when a run's bill is final, or all but."""

    def create(self, launch_plan: LaunchPlan) -> None:
        stored = find_spec(self.store, launch_plan.spec.name)
        if not stored or stored.group != launch_plan.spec.group:  # It is there if the store went down just after.
            create_run(launch_plan)

    def unaffordable(self, runs: Sequence[str]) -> None:
        """Called with the runs that will not start."""

    def run(self, each_tick: Callable[[], None] = lambda: None) -> list[str]:
        """Until every run that the budget allows has finished, and every machine is gone. Returns what cut it short."""
        outage = Outage()
        while self.waiting or self.lanes or self._kept:
            try:
                self.tick()
                outage = Outage()
            except StoreError as error:  # The supervisors ride it out too, and say so.
                outage.bear(error, time.monotonic(), self._any_spec())
            each_tick()
            time.sleep(_TICK_S)
        return self._errors

    def _any_spec(self) -> RunSpec:
        return self.waiting[0].spec if self.waiting else next(iter(self.statuses.values())).spec

    def tick(self) -> None:
        self._collect()
        try:
            while self.waiting and self._start_next():
                pass
        except InputError as error:  # Such as a name that has been taken since.
            self._errors.append(str(error))
            self.waiting.clear()
        while self._kept:
            self.supervise(self._kept.pop(), releasing=True)

    def supervise(self, run: str, *, releasing: bool) -> None:
        def observe(status: Status, news: Sequence[Notice]) -> None:
            self.statuses[run] = status
            self.heard(status, news)

        def work() -> RunState:
            return supervise(self.store, run, provider=self._provider, observer=observe, keep_machine=not releasing)

        self.lanes[run] = _Lane(in_background(work), releasing)

    def _collect(self) -> None:
        for run, lane in list(self.lanes.items()):
            if not lane.thread.done():
                continue
            if isinstance(error := lane.thread.exception(), OrchError):
                # Its supervisor failed, not its training: the next run's would too.
                self._errors.append(f"{run}: {error}")
                self.waiting.clear()
            else:
                state = lane.thread.result()
                self._settle(run)
                self._kept += [run] if state.live_machines and not lane.releasing else []
            del self.lanes[run]

    def _settle(self, run: str) -> None:
        self.statuses[run] = read_status(self.store, run)
        self.settled(self.statuses[run])

    def _start_next(self) -> bool:
        if (open_lanes := self._parallel - len(self.lanes)) <= 0:
            return False
        launch_plan, budget_usd = self.waiting[0], None
        giver = next((other for other in self._kept if _can_pass(self.statuses[other], launch_plan.spec)), None)
        if self._budget_usd is not None:
            estimates_usd = [estimate_usd(each.spec) for each in self.waiting]
            if (
                budget_usd := share_usd(self._budget_usd - self._reserved_usd(giver), estimates_usd, open_lanes)
            ) is None:
                if not (self.lanes or self._kept):
                    self.unaffordable([each.spec.name for each in self.waiting])
                    self.waiting.clear()
                return False
        run = launch_plan.spec.name
        self.create(
            replace(launch_plan, spec=launch_plan.spec.replace(budget_usd=budget_usd, created_at=self.store.now()))
        )
        if giver:
            hand_over(self.store, giver, run)
            self._kept.remove(giver)
            self._settle(giver)
        self.statuses[run] = read_status(self.store, run)
        self.waiting.pop(0)
        self.supervise(run, releasing=False)
        return True

    def _reserved_usd(self, giver: str | None) -> float:
        total = self.deleted_usd
        for run, status in list(self.statuses.items()):
            if run == giver:
                usd_per_hour = sum(machine.offer.total_usd_per_hour for machine in status.state.live_machines)
                total += status.spent_usd + _HAND_OVER_H * usd_per_hour
            elif run in self.lanes or run in self._kept:
                total += max(status.spent_usd, status.spec.budget_usd or 0.0)
            else:
                total += status.spent_usd + unseen_usd(status.state) + unread_usd(status.state, status.at)
        return total


def estimate_usd(spec: RunSpec) -> float:
    """On the cheapest machine other than this computer. A run can wait for a host that costs nothing."""
    planned = (
        candidate
        for candidate in spec.candidates
        if candidate.offer.capabilities.billed or candidate.offer.capabilities.shared
    )
    return min((cost_usd(candidate, 1.0) for candidate in planned), default=0.0)


def _can_pass(giver: Status, taker: RunSpec) -> bool:
    """Whether the giver's machine is one that the taker could rent, and is set up as the taker needs."""
    fits = any(
        o.offer.key == m.offer.key and o.disk_gb <= m.disk_gb
        for o in taker.candidates
        for m in giver.state.live_machines
    )
    return fits and values_affecting(giver.spec.recipe, MACHINE) == values_affecting(taker.recipe, MACHINE)
