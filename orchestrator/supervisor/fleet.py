"""Launches and releases machines in the background, and records each machine's transitions in the journal."""

import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from orchestrator.messages.notices import Notice, warning
from orchestrator.messages.units import usd
from orchestrator.pricing import spot
from orchestrator.providers.base import CleanupIncomplete, LaunchError, LaunchResult, MachineJob, Provider
from orchestrator.providers.registry import Providers
from orchestrator.runs.journal import Journal, load_state
from orchestrator.runs.lease import AlreadySupervised
from orchestrator.runs.records import codec
from orchestrator.runs.records.identity import RunDeleted
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.machines import PRICE_MARGIN, Machine, MachinePhase
from orchestrator.runs.records.messages import WorkerControl, find_heartbeat
from orchestrator.runs.records.offers import Offer
from orchestrator.runs.records.refusals import RefusedLaunch
from orchestrator.runs.records.state import Attempt, Ending, Event
from orchestrator.runs.store_identity import machine_prefix
from orchestrator.storage.base import StoreError
from orchestrator.supervisor.unobserved import UnobservedMachine

# A function of this type runs a call in the background. The simulation supplies one that needs no threads.
Submit = Callable[[Callable[[], Any]], "Future[Any]"]

_RETRY_S, _PRICE_RETRY_S = 10.0, 60.0
_RECHECK_S = 1.0  # A release that is not final is repeated after this long.
# A probe that finds a machine stopped is trusted for this long. If the deletion comes later, the machine may have woken
# up meanwhile, and is billed until then.
_STAYS_STOPPED_S = 60.0
_MIN_MACHINE_LIFETIME_S = 90.0  # No machine can be created and vanish again in less time than this.
_LAUNCH_ENDINGS: dict[str, Ending] = {
    "setup": "failed",
    "bad_host": "bad_host",
    "mismatch": "bad_host",
    "unguarded": "bad_host",
}


class _Creation(NamedTuple):
    """What a launch that is still under way has reported about its new machine."""

    created_at: float
    usd_per_hour: float | None
    price_read_at: float


class _StopTimes(NamedTuple):
    """When a machine stopped, which a probe found exited or paused at `seen_at`."""

    estimated_at: float
    latest_at: float
    seen_at: float


class _Release(NamedTuple):
    """A release that is under way, or whose result is not recorded yet."""

    future: "Future[bool]"  # Its result says whether the provider still had the machine.
    is_final: bool  # No pending create request can bring the machine into existence after this release.


class _PriceRequest(NamedTuple):
    future: "Future[float | None] | None" = None
    asked_at: float = -math.inf


def _price_event(machine: Machine, usd_per_hour: float | None, read_at: float) -> Event:
    """Returns the event that records the price which the provider named, or that it named none."""
    offer, machine = machine.offer, machine.replace(priced=True)
    if not usd_per_hour:
        return Event(machine=machine)
    real, listed = usd(usd_per_hour), usd(offer.usd_per_hour)
    text = f"{offer.provider} charges {real}/h for it, where its price list has {listed}/h." if real != listed else ""
    return Event(machine=spot.with_reading(machine, usd_per_hour, read_at), text=text)


def _is_overpriced(machine: Machine, usd_per_hour: float) -> bool:
    """Returns whether a price is higher than the one that the machine's allowance assumes."""
    return usd_per_hour > (machine.offer.max_usd_per_hour or machine.offer.usd_per_hour * PRICE_MARGIN)


class Fleet:
    """The launches and releases of one run's machines, each dictionary keyed by the machine's name.

    A result stays here until the journal has it, so an outage of the store loses none.
    """

    def __init__(self, journal: Journal, providers: Providers, submit: Submit) -> None:
        self.launches: dict[str, Future[LaunchResult]] = {}
        # A release may be tried again from this time on. It is infinite while a release is under way.
        self.release_after: dict[str, float] = {}
        self._creations: dict[str, _Creation] = {}
        self._stops: dict[str, _StopTimes] = {}
        self._releases: dict[str, _Release] = {}
        self._price_requests: dict[str, _PriceRequest] = {}
        # These are the times at which the background calls returned, which `collect` notices only later. They date a
        # launch's reading of the price, and the end of billing.
        self._launch_ended_at: dict[str, float] = {}
        self._released_at: dict[str, float] = {}
        self._not_found_at: dict[str, float] = {}  # An unconfirmed machine was last looked for in vain at this time.
        self._warned_about: set[str] = set()  # The user has been told that the release of these machines failed.
        self._told_to_stop: set[str] = set()  # The workers on these unreachable machines have been told to stop.
        self._journal, self._providers, self._submit = journal, providers, submit
        self._store, self._clock = journal.lease.store, journal.lease.clock

    def _provider(self, machine: Machine) -> Provider:
        return self._providers.of(machine.offer)

    def new_machine(self, offer: Offer, **fields: Any) -> Machine:
        """Returns the record of a machine with a new name.

        The caller must put it in the journal before launching it.
        """
        name = machine_prefix(self._store, self._clock) + self._clock.token()
        handle = self._providers.of(offer).handle(name, offer)
        machine = Machine(name=name, offer=offer, handle=handle, requested_at=self._clock.now(), priced=False, **fields)
        return machine.replace(queued_at=machine.requested_at, priced=True) if offer.capabilities.queued else machine

    def launch(self, machine: Machine, job: MachineJob, records: Mapping[str, codec.Record]) -> None:
        """Stores the job's records in the background, and then creates the machine or starts the job on an idle one."""

        def store_and_check_lease(records: Mapping[str, codec.Record] = {}) -> None:
            """Stores the records, and aborts the launch unless this supervisor still holds the lease."""
            try:
                for key, record in records.items():
                    self._journal.lease.renew_if_due()
                    codec.write(self._store, key, record)
                # This check comes last. The launch is in the journal, so a supervisor that takes over later sees it.
                self._journal.lease.recheck()
            except (StoreError, AlreadySupervised, RunDeleted) as error:
                # A write may have landed after the run's deletion, if this computer slept in the middle of it.
                with suppress(StoreError):
                    self._store.delete(records if isinstance(error, RunDeleted) else ())
                raise LaunchError("aborted", str(error)) from error

        def on_created(at: float, usd_per_hour: float | None) -> None:
            self._creations.setdefault(machine.name, _Creation(at, usd_per_hour, self._clock.now()))

        job = replace(job, clock=self._clock, confirm=store_and_check_lease, on_created=on_created)

        def run() -> LaunchResult:
            store_and_check_lease(records)
            if machine.billed_from is None:
                return self._provider(machine).launch(machine, job)
            self._provider(machine).start(machine, job)
            return LaunchResult(machine.billed_from)

        self._launch_ended_at.pop(machine.name, None)
        self.launches[machine.name] = future = self._submit(run)
        future.add_done_callback(lambda _: self._launch_ended_at.update({machine.name: self._clock.now()}))

    def release(self, machine: Machine) -> None:
        """Records that a machine is being released, and starts to delete it in the background."""
        if not machine.releasing:
            self._journal.record(Event(machine=machine.release_begun(), attempt=self._with_latest_heartbeat(machine)))
        self._journal.lease.recheck()
        self.release_after[machine.name] = math.inf
        self._released_at.pop(machine.name, None)
        future = self._start_release(machine)
        unconfirmed = machine.billed_from is None and self._clock.now() < (machine.unconfirmed_until or 0)
        self._releases[machine.name] = _Release(future, is_final=machine.answered and not unconfirmed)

    def give_up(self, *, run_deleted: bool) -> list["Future[bool]"]:
        """Releases the machines that are still launching, after this supervisor has lost the run.

        A machine that the successor's state still has in use is left to the successor. Returns the releases.
        """
        wanted = set()
        if self.launches and not run_deleted:
            state = load_state(self._store, self._journal.state.run, self._journal.state.run_uid)
            wanted = {machine.name for machine in state.live_machines if not machine.is_ending}
        return [self._start_release(self._journal.state.machine(name)) for name in self.launches if name not in wanted]

    def _start_release(self, machine: Machine) -> "Future[bool]":
        future = self._submit(lambda: self._provider(machine).release(machine))
        future.add_done_callback(lambda _: self._released_at.update({machine.name: self._clock.now()}))
        return future

    def saw_stopped(self, machine: Machine, estimated_at: float, latest_at: float) -> None:
        """Notes that a machine has exited or paused, so that its release can end its billing at that earlier time."""
        self._stops[machine.name] = _StopTimes(estimated_at, latest_at, self._clock.now())

    def collect(self) -> None:
        """Records in the journal what the launches, price requests and releases have found since the last call."""
        for name, launch in list(self.launches.items()):
            if name in self._creations:
                self._record_creation(self._journal.state.machine(name), self._creations[name])
            if launch.done():
                self._launch_ended(self._journal.state.machine(name), launch)
                del self.launches[name]
        for machine in self._journal.state.live_machines:
            if machine.launch_phase is not MachinePhase.RUNNING and machine.name not in self.launches:
                self._settle_unanswered(machine)
            elif not (machine.priced or machine.is_ending or machine.name in self.launches):
                self._ask_price(machine)
        for name, release in list(self._releases.items()):
            if release.future.done():
                self._release_ended(self._journal.state.machine(name), release.future, release.is_final)
                del self._releases[name]

    def _record_creation(self, machine: Machine, creation: _Creation) -> None:
        """Records a new machine at once, so that the bill is right even if nobody sees its launch to the end."""
        if machine.created_at is None and machine.billed_from is None:
            machine, price = machine.created(creation.created_at), creation.usd_per_hour
            acceptable = price and not _is_overpriced(machine, price)
            self._journal.record(
                _price_event(machine, price, creation.price_read_at) if acceptable else Event(machine=machine)
            )

    def _settle_unanswered(self, machine: Machine) -> None:
        """Settles a launch whose result will never arrive, because it timed out or an earlier supervisor began it.

        A recorded creation or a heartbeat proves that the machine exists. Otherwise the machine is unconfirmed.
        """
        attempt = self._journal.state.last_attempt_on(machine.name)
        if machine.created_at or (attempt and attempt.heartbeat):
            self._journal.record_machine(machine.launched(machine.began_at))
        elif not machine.answered:
            unconfirmed_until = self._clock.now() + self._provider(machine).timeouts.unconfirmed_s
            self._journal.record_machine(machine.left_unconfirmed(unconfirmed_until))

    def _ask_price(self, machine: Machine) -> None:
        """Asks for the price of a machine whose launch nobody saw to the end, and later records the answer."""
        now, (answer, asked_at) = self._clock.now(), self._price_requests.get(machine.name, _PriceRequest())
        if answer and answer.done() and not answer.exception():
            price, attempt = answer.result(), self._journal.state.under_way_on(machine.name)
            event = _price_event(machine, price, asked_at)
            if attempt and price and _is_overpriced(machine, price):
                event = event.replace(attempt=attempt.replace(ended="bad_host", ended_at=now, message=event.text))
            self._journal.record(event)
        elif (answer is None or answer.done()) and now - asked_at >= _PRICE_RETRY_S:
            future = self._submit(lambda: self._provider(machine).price(machine))
            self._price_requests[machine.name] = _PriceRequest(future, now)

    def _launch_ended(self, machine: Machine, launch: "Future[LaunchResult]") -> None:
        now, error = self._clock.now(), launch.exception()
        ended_at = self._launch_ended_at.pop(machine.name, now)
        if error is None:
            launched, reused = launch.result(), machine.billed_from is not None
            machine = machine.launched(launched.billed_from, launched.handle)
            event = Event(machine=machine) if reused else _price_event(machine, launched.usd_per_hour, ended_at)
            self._journal.record(event)
            return
        if not isinstance(error, LaunchError):
            error = LaunchError("unknown", f"{type(error).__name__}: {error}", unconfirmed=True)
        machine = machine.launch_failed(error.billed_from)
        if error.usd_per_hour:
            machine = _price_event(machine, error.usd_per_hour, ended_at).machine or machine
        refused = RefusedLaunch(
            offer=machine.offer, kind=error.kind, at=now, message=str(error)[:800], scope=error.scope
        )
        if error.never_asked and machine.billed_from is None:
            # No request was sent, so the provider, which may refuse our key, need not confirm that nothing exists.
            machine = machine.confirmed_gone(now)
        if error.unconfirmed and machine.billed_from is None:
            machine = machine.left_unconfirmed(now + self._provider(machine).timeouts.unconfirmed_s)
        attempt = self._journal.state.under_way_on(machine.name)
        if attempt is None or (attempt.heartbeat and error.kind != "mismatch"):
            # No attempt has to end: the machine is a supervisor's, or its attempt was cancelled meanwhile, or the
            # worker runs although the call failed.
            self._journal.record(Event(machine=machine, refused=refused if machine.role == "supervisor" else None))
        elif machine.may_exist or error.kind == "setup":
            attempt = attempt.replace(ended=self._ending_for(machine, error), ended_at=now, message=str(error))
            event = Event(machine=machine, attempt=attempt, text=f"The launch failed: {error}")
            self._journal.record(event.replace(refused=refused) if refused.scope else event)
        else:
            self._record_refusal(machine, attempt, refused)

    def _ending_for(self, machine: Machine, error: LaunchError) -> Ending:
        state = self._journal.state
        worked_before = any(attempt.heartbeat and attempt.started_at >= state.resumed_at for attempt in state.attempts)
        if error.kind == "setup" and worked_before and machine.may_exist:
            return "bad_host"  # The same set-up has succeeded elsewhere.
        return _LAUNCH_ENDINGS.get(error.kind, "launch_failed")

    def _record_refusal(self, machine: Machine, attempt: Attempt, refused: RefusedLaunch) -> None:
        """Records a launch that created nothing, and withdraws its attempt."""
        text = f"Skipping {refused}" if refused.scope else f"Could not launch {refused}"
        if refused.kind == "capacity":
            text = (
                f"Cannot have {machine.offer} now: it is busy."
                if machine.offer.capabilities.shared
                else f"No capacity for {machine.offer}."
            )
        # The next attempt has the same number. If these records stayed, its worker could think that it was superseded.
        keys = RunKeys(self._journal.state.run).attempt(attempt.id)
        self._store.delete([keys.spec, keys.standby, keys.control])
        event = Event(machine=machine, withdrawn=attempt.id, text=text)
        self._journal.record(event if refused.kind == "aborted" else event.replace(refused=refused))

    def _release_ended(self, machine: Machine, release: "Future[bool]", is_final: bool) -> None:
        """Records a release's result. The machine counts as gone only if the release `is_final`."""
        now, name = self._clock.now(), machine.name
        error = release.exception()
        if error and not isinstance(error, CleanupIncomplete):
            if name not in self._warned_about:
                text = f"{name} at {machine.offer.place} may still be billing, and deletion is being retried: {error}"
                self._journal.record_notice(Notice(text))
                self._warned_about.add(name)
            self.release_after[name] = now + _RETRY_S
            return
        existed = error.found if isinstance(error, CleanupIncomplete) else release.result()
        if error and machine.offer.capabilities.owned:
            self._tell_worker_to_stop(machine, error)
        elif error:
            self._journal.record_notice(warning(f"{error} Remove that by hand, since it may be billed."))
        attempt = self._with_latest_heartbeat(machine)  # The worker may have gone on since the release began.
        if attempt != self._journal.state.last_attempt_on(name):
            self._journal.record(Event(attempt=attempt))
        if existed:
            released_at = self._released_at.get(name, now)
            machine = machine.billing_ended(released_at)
            if (stop := self._stops.get(name)) and released_at - stop.seen_at <= _STAYS_STOPPED_S:
                machine = machine.billing_ended(stop.estimated_at, at_latest=stop.latest_at)
                machine = machine.replace(disk_until=released_at)
        elif machine.billed_from is not None and machine.billed_until is None:
            machine = self._unobserved(machine, attempt).with_billing_ended(now, self._provider(machine).timeouts)
        elif machine.billed_from is None and machine.unconfirmed_until:
            machine = self._record_not_found(machine, attempt)
        if is_final:
            paid = machine.billed_from is not None and not machine.offer.capabilities.owned
            text = f"{machine.offer.provider} confirms that {name} is gone." if paid else ""
            self._journal.record_machine(machine.confirmed_gone(now), text)
        elif existed:
            self._journal.record_machine(machine)
        self.release_after[name] = now + (
            min(_RETRY_S, self._provider(machine).timeouts.unconfirmed_s)
            if machine.unconfirmed_until and not existed
            else _RECHECK_S
        )

    def _tell_worker_to_stop(self, machine: Machine, error: BaseException) -> None:
        """Tells a worker to stop through the store, which its host may reach although we cannot reach the host."""
        if (attempt := self._journal.state.last_attempt_on(machine.name)) and machine.name not in self._told_to_stop:
            control = WorkerControl(expires_at=machine.expires_at, cuts=machine.cuts, stop="cancel")
            codec.write(self._store, RunKeys(self._journal.state.run).attempt(attempt.id).control, control)
            self._journal.record_notice(warning(f"{error} A worker that is still there is told to stop."))
            self._told_to_stop.add(machine.name)

    def _record_not_found(self, machine: Machine, attempt: Attempt | None) -> Machine:
        """Handles an unconfirmed machine that was not found. After a long gap, it may have come and gone meanwhile."""
        now, last_looked_at = self._clock.now(), self._not_found_at.get(machine.name, -math.inf)
        if now - last_looked_at > _MIN_MACHINE_LIFETIME_S:
            unobserved = self._unobserved(machine, attempt)
            machine = machine.replace(gone_by=unobserved.latest_end(now, machine.requested_at))
            machine = (
                unobserved.with_billing_ended(now, self._provider(machine).timeouts)
                if unobserved.has_worked
                else machine
            )
            self._journal.record_machine(machine)
        self._not_found_at[machine.name] = now
        return machine

    def _unobserved(self, machine: Machine, attempt: Attempt | None) -> UnobservedMachine:
        return UnobservedMachine(self._store, self._journal.state.run, machine, attempt)

    def _with_latest_heartbeat(self, machine: Machine) -> Attempt | None:
        """Returns the machine's last attempt with its newest heartbeat.

        An attempt that was given up may have saved since, and paid for the transfer.
        """
        attempt = self._journal.state.last_attempt_on(machine.name)
        if attempt is None or (attempt.heartbeat and attempt.heartbeat.outcome):
            return attempt
        heartbeat = find_heartbeat(self._store, self._journal.state.run, attempt.id)
        return attempt.replace(heartbeat=heartbeat or attempt.heartbeat)
