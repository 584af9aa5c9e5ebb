"""Launch and release machines in the background, and keep the books on each."""

import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

from orchestrator.messages.notices import Notice, warning
from orchestrator.messages.units import usd
from orchestrator.pricing import spot
from orchestrator.providers.base import Launched, LaunchError, LeftBehind, MachineJob, Provider
from orchestrator.providers.registry import Providers
from orchestrator.runs.journal import Journal, load_state
from orchestrator.runs.lease import Supervised
from orchestrator.runs.records import codec
from orchestrator.runs.records.identity import RunDeleted
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.machines import PRICE_MARGIN, Machine, MachinePhase
from orchestrator.runs.records.messages import WorkerControl, find_heartbeat
from orchestrator.runs.records.offers import Offer
from orchestrator.runs.records.refusals import Refused
from orchestrator.runs.records.state import Attempt, Ending, Event
from orchestrator.runs.store_identity import machine_prefix
from orchestrator.storage.base import StoreError
from orchestrator.supervisor.unseen import Unseen

Submit = Callable[[Callable[[], Any]], "Future[Any]"]

_RETRY_S, _PRICE_RETRY_S = 10.0, 60.0
_STAYS_STOPPED_S = 60.0  # A paused machine that is deleted later than this may have woken up meanwhile.
_UNWATCHED_S = 90.0  # No machine comes and goes in less.
_LAUNCH_ENDINGS: dict[str, Ending] = {
    "setup": "failed",
    "bad_host": "bad_host",
    "mismatch": "bad_host",
    "unguarded": "bad_host",
}


def _priced(machine: Machine, usd_per_hour: float | None, read_at: float) -> Event:
    offer, machine = machine.offer, machine.replace(priced=True)
    if not usd_per_hour:
        return Event(machine=machine)
    real, listed = usd(usd_per_hour), usd(offer.usd_per_hour)
    text = f"{offer.provider} charges {real}/h for it, where its price list has {listed}/h." if real != listed else ""
    return Event(machine=spot.with_reading(machine, usd_per_hour, read_at), text=text)


def _is_overpriced(machine: Machine, usd_per_hour: float) -> bool:
    """Returns whether it costs more than its allowance counts on."""
    return usd_per_hour > (machine.offer.max_usd_per_hour or machine.offer.usd_per_hour * PRICE_MARGIN)


class Fleet:
    """A result stays here until the journal has it, so an outage of the store loses none."""

    def __init__(self, journal: Journal, providers: Providers, submit: Submit) -> None:
        self.launches: dict[str, Future[Launched]] = {}
        self.release_after: dict[str, float] = {}
        # Exited or paused: probably since when, since when at the latest, and when that was seen.
        self._stopped: dict[str, tuple[float, float, float]] = {}
        self._releases: dict[str, tuple[Future[bool], bool]] = {}  # And whether no create can come after it.
        self._released_at: dict[str, float] = {}  # Billing ended then, and not at the next tick.
        # By a launch under way: its start, its price, and when that was read.
        self._sighted: dict[str, tuple[float, float | None, float]] = {}
        self._launched_at: dict[str, float] = {}  # When each launch ended, which is when it read its last price.
        self._missed_at: dict[str, float] = {}  # When a create in doubt was last looked for in vain.
        self._failing: set[str] = set()
        self._prices: dict[str, tuple[Future[float | None], float]] = {}  # And when it was asked for.
        self._journal, self._providers, self._submit = journal, providers, submit
        self._store, self._clock = journal.lease.store, journal.lease.clock

    def _provider(self, machine: Machine) -> Provider:
        return self._providers.of(machine.offer)

    def new_machine(self, offer: Offer, **fields: Any) -> Machine:
        name = machine_prefix(self._store, self._clock) + self._clock.token()
        handle = self._providers.of(offer).handle(name, offer)
        return Machine(name=name, offer=offer, handle=handle, requested_at=self._clock.now(), priced=False, **fields)

    def launch(self, machine: Machine, job: MachineJob, records: Mapping[str, codec.Record]) -> None:
        """Store the job's records, then make the machine, or start the job on it if it is an idle one."""

        def confirm(records: Mapping[str, codec.Record] = {}) -> None:
            try:
                for key, record in records.items():
                    self._journal.lease.keep()
                    codec.write(self._store, key, record)
                # Last of all. The intent is in the journal, so whoever takes over after this will see it.
                self._journal.lease.recheck()
            except (StoreError, Supervised, RunDeleted) as error:
                with suppress(StoreError):  # One may have been on its way when this computer fell asleep.
                    self._store.delete(records if isinstance(error, RunDeleted) else ())
                raise LaunchError("aborted", str(error)) from error

        def created(at: float, usd_per_hour: float | None) -> None:
            self._sighted.setdefault(machine.name, (at, usd_per_hour, self._clock.now()))

        job = replace(job, clock=self._clock, confirm=confirm, on_created=created)

        def run() -> Launched:
            confirm(records)
            if machine.billed_from is None:
                return self._provider(machine).launch(machine, job)
            self._provider(machine).start(machine, job)
            return Launched(machine.billed_from)

        self._launched_at.pop(machine.name, None)
        self.launches[machine.name] = future = self._submit(run)
        future.add_done_callback(lambda _: self._launched_at.update({machine.name: self._clock.now()}))

    def release(self, machine: Machine) -> None:
        if not machine.releasing:
            self._journal.record(Event(machine=machine.release_begun(), attempt=self._last_words(machine)))
        self._journal.lease.recheck()
        self.release_after[machine.name] = math.inf
        self._released_at.pop(machine.name, None)
        future = self._start_release(machine)
        unconfirmed = machine.billed_from is None and self._clock.now() < (machine.unconfirmed_until or 0)
        self._releases[machine.name] = future, machine.answered and not unconfirmed

    def give_up(self, *, run_deleted: bool) -> list["Future[bool]"]:
        """Stop the launches that a successor has written off, or cannot know of. Returns their releases."""
        wanted = set()
        if self.launches and not run_deleted:
            state = load_state(self._store, self._journal.state.run, self._journal.state.run_uid)
            wanted = {machine.name for machine in state.live_machines if not machine.releasing}
        return [self._start_release(self._journal.state.machine(name)) for name in self.launches if name not in wanted]

    def _start_release(self, machine: Machine) -> "Future[bool]":
        future = self._submit(lambda: self._provider(machine).release(machine))
        future.add_done_callback(lambda _: self._released_at.update({machine.name: self._clock.now()}))
        return future

    def saw_stopped(self, machine: Machine, since: float, at_latest: float) -> None:
        self._stopped[machine.name] = since, at_latest, self._clock.now()

    def collect(self) -> None:
        for name, launch in list(self.launches.items()):
            if name in self._sighted:
                self._book_sighting(self._journal.state.machine(name), *self._sighted[name])
            if launch.done():
                self._launch_ended(self._journal.state.machine(name), launch)
                del self.launches[name]
        for machine in self._journal.state.live_machines:
            if machine.launch_phase is not MachinePhase.RUNNING and machine.name not in self.launches:
                self._settle_unanswered(machine)
            elif not (machine.priced or machine.releasing or machine.name in self.launches):
                self._ask_price(machine)
        for name, (release, final) in list(self._releases.items()):
            if release.done():
                self._release_ended(self._journal.state.machine(name), release, final)
                del self._releases[name]

    def _book_sighting(self, machine: Machine, at: float, usd_per_hour: float | None, read_at: float) -> None:
        """At once, so that the bill is right if nobody sees the launch to its end."""
        if machine.created_at is None and machine.billed_from is None:
            machine = machine.created(at)
            acceptable = usd_per_hour and not _is_overpriced(machine, usd_per_hour)
            self._journal.record(_priced(machine, usd_per_hour, read_at) if acceptable else Event(machine=machine))

    def _settle_unanswered(self, machine: Machine) -> None:
        """A create that timed out, or an earlier supervisor's. A sighting or a heartbeat proves its effect."""
        attempt = self._journal.state.last_attempt_on(machine.name)
        if machine.created_at or (attempt and attempt.heartbeat):
            self._journal.update(machine.launched(machine.began_at))
        elif not machine.answered:
            unconfirmed_until = self._clock.now() + self._provider(machine).timeouts.unconfirmed_s
            self._journal.update(machine.left_unconfirmed(unconfirmed_until))

    def _ask_price(self, machine: Machine) -> None:
        """Of a machine whose launch nobody saw to its end."""
        now, (answer, asked_at) = self._clock.now(), self._prices.get(machine.name, (None, -math.inf))
        if answer and answer.done() and not answer.exception():
            price, attempt = answer.result(), self._journal.state.under_way_on(machine.name)
            event = _priced(machine, price, asked_at)
            if attempt and price and _is_overpriced(machine, price):
                event = event.replace(attempt=attempt.replace(ended="bad_host", ended_at=now, message=event.text))
            self._journal.record(event)
        elif (answer is None or answer.done()) and now - asked_at >= _PRICE_RETRY_S:
            self._prices[machine.name] = self._submit(lambda: self._provider(machine).price(machine)), now

    def _launch_ended(self, machine: Machine, launch: "Future[Launched]") -> None:
        now, error = self._clock.now(), launch.exception()
        ended_at = self._launched_at.pop(machine.name, now)
        if error is None:
            launched, reused = launch.result(), machine.billed_from is not None
            machine = machine.launched(launched.billed_from, launched.handle)
            event = Event(machine=machine) if reused else _priced(machine, launched.usd_per_hour, ended_at)
            self._journal.record(event)
            return
        if not isinstance(error, LaunchError):
            error = LaunchError("unknown", f"{type(error).__name__}: {error}", unconfirmed=True)
        machine = machine.launch_failed(error.billed_from)
        if error.usd_per_hour:
            machine = _priced(machine, error.usd_per_hour, ended_at).machine or machine
        refused = Refused(offer=machine.offer, kind=error.kind, at=now, message=str(error)[:800], scope=error.scope)
        if error.never_asked and machine.billed_from is None:
            machine = machine.confirmed_gone(now)  # Its listing may be closed to us.
        if error.unconfirmed and machine.billed_from is None:
            machine = machine.left_unconfirmed(now + self._provider(machine).timeouts.unconfirmed_s)
        attempt = self._journal.state.under_way_on(machine.name)
        if attempt is None or (attempt.heartbeat and error.kind != "mismatch"):
            # A supervisor's; cancelled meanwhile; or the call failed and the worker runs all the same.
            self._journal.record(Event(machine=machine, refused=refused if machine.role == "supervisor" else None))
        elif machine.may_exist or error.kind == "setup":
            attempt = attempt.replace(ended=self._ending(machine, error), ended_at=now, message=str(error))
            event = Event(machine=machine, attempt=attempt, text=f"The launch failed: {error}")
            self._journal.record(event.replace(refused=refused) if refused.scope else event)
        else:
            self._refused(machine, attempt, refused)

    def _ending(self, machine: Machine, error: LaunchError) -> Ending:
        state = self._journal.state
        worked_before = any(each.heartbeat and each.started_at >= state.resumed_at for each in state.attempts)
        if error.kind == "setup" and worked_before and machine.may_exist:
            return "bad_host"  # The same set-up has succeeded elsewhere.
        return _LAUNCH_ENDINGS.get(error.kind, "launch_failed")

    def _refused(self, machine: Machine, attempt: Attempt, refused: Refused) -> None:
        text = f"Skipping {refused}" if refused.scope else f"Could not launch {refused}"
        if refused.kind == "capacity":
            text = (
                f"Cannot have {machine.offer} now: it is busy."
                if machine.offer.capabilities.shared
                else f"No capacity for {machine.offer}."
            )
        # The next attempt takes this number again, and must not mistake this folder for a successor's.
        keys = RunKeys(self._journal.state.run).attempt(attempt.id)
        self._store.delete([keys.spec, keys.standby, keys.control])
        event = Event(machine=machine, withdrawn=attempt.id, text=text)
        self._journal.record(event if refused.kind == "aborted" else event.replace(refused=refused))

    def _release_ended(self, machine: Machine, release: "Future[bool]", final: bool) -> None:
        now, name = self._clock.now(), machine.name
        error = release.exception()
        if error and not isinstance(error, LeftBehind):
            if name not in self._failing:
                text = f"{name} at {machine.offer.place} may still be billing, and deletion is being retried: {error}"
                self._journal.tell(Notice(text))
                self._failing.add(name)
            self.release_after[name] = now + _RETRY_S
            return
        found = error.found if isinstance(error, LeftBehind) else release.result()
        if error and machine.offer.capabilities.owned:
            self._dismiss_worker(machine, error)
        elif error:
            self._journal.tell(warning(f"{error} Remove that by hand, since it may be billed."))
        attempt = self._last_words(machine)  # It may have worked on since its release was first asked for.
        if attempt != self._journal.state.last_attempt_on(name):
            self._journal.record(Event(attempt=attempt))
        if found:
            released_at = self._released_at.get(name, now)
            machine = machine.billing_ended(released_at)
            stopped_at, at_latest, seen_at = self._stopped.get(name, (0.0, 0.0, -math.inf))
            if released_at - seen_at <= _STAYS_STOPPED_S:
                machine = machine.billing_ended(stopped_at, at_latest=at_latest).replace(disk_until=released_at)
        elif machine.billed_from is not None and machine.billed_until is None:
            machine = self._unseen(machine, attempt).booked(now, self._provider(machine).timeouts)
        elif machine.billed_from is None and machine.unconfirmed_until:
            machine = self._missed(machine, attempt)
        if final:
            paid = machine.billed_from is not None and not machine.offer.capabilities.owned
            text = f"{machine.offer.provider} confirms that {name} is gone." if paid else ""
            self._journal.update(machine.confirmed_gone(now), text)
        elif found:
            self._journal.update(machine)
        self.release_after[name] = now + (
            min(_RETRY_S, self._provider(machine).timeouts.unconfirmed_s)
            if machine.unconfirmed_until and not found
            else 1
        )

    def _dismiss_worker(self, machine: Machine, error: BaseException) -> None:
        """A host that this computer cannot reach may still reach the store."""
        if (attempt := self._journal.state.last_attempt_on(machine.name)) and machine.name not in self._failing:
            control = WorkerControl(expires_at=machine.expires_at, cuts=machine.cuts, stop="cancel")
            codec.write(self._store, RunKeys(self._journal.state.run).attempt(attempt.id).control, control)
            self._journal.tell(warning(f"{error} A worker that is still there is told to stop."))
            self._failing.add(machine.name)

    def _missed(self, machine: Machine, attempt: Attempt | None) -> Machine:
        """A create in doubt may have come and gone since it was last looked for."""
        now, before = self._clock.now(), self._missed_at.get(machine.name, -math.inf)
        if now - before > _UNWATCHED_S:
            unseen = self._unseen(machine, attempt)
            machine = machine.replace(gone_by=unseen.latest_end(now, machine.requested_at))
            machine = unseen.booked(now, self._provider(machine).timeouts) if unseen.has_worked else machine
            self._journal.update(machine)
        self._missed_at[machine.name] = now
        return machine

    def _unseen(self, machine: Machine, attempt: Attempt | None) -> Unseen:
        return Unseen(self._store, self._journal.state.run, machine, attempt)

    def _last_words(self, machine: Machine) -> Attempt | None:
        """An attempt that was given up on may have saved, and paid for the transfer, since."""
        attempt = self._journal.state.last_attempt_on(machine.name)
        if attempt is None or (attempt.heartbeat and attempt.heartbeat.outcome):
            return attempt
        heartbeat = find_heartbeat(self._store, self._journal.state.run, attempt.id)
        return attempt.replace(heartbeat=heartbeat or attempt.heartbeat)
