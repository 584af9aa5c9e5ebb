"""Look, decide, act, until the run is finished."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import assert_never

from orchestrator.policy import actions
from orchestrator.policy.decide import decide
from orchestrator.policy.observation import Signs, Situation
from orchestrator.providers.base import MachineJob
from orchestrator.providers.registry import Providers
from orchestrator.runs.journal import Journal
from orchestrator.runs.lease import Supervised
from orchestrator.runs.records import codec
from orchestrator.runs.records.identity import RunDeleted
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.machines import Pace, Presence
from orchestrator.runs.records.messages import Cancel, Heartbeat, find_cancel
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Act, Attempt, Event, RunState
from orchestrator.runs.status import Status
from orchestrator.storage.base import StoreError
from orchestrator.supervisor import attempts
from orchestrator.supervisor.fleet import Fleet, Submit
from orchestrator.supervisor.outage import Outage
from orchestrator.supervisor.prices import PriceReader
from orchestrator.supervisor.reconcile import mend
from orchestrator.supervisor.unseen import Unseen
from orchestrator.supervisor.watch import Watch
from orchestrator.system.threads import in_background

Observer = Callable[[Status, Sequence[str]], None]

_MAX_ACTIONS_PER_TICK = 20
_GIVE_UP_WAIT_S = 300
_OWN_REMOVAL_S = 2.0
_REPEAT_TURN_S = 30.0


class Supervisor:
    def __init__(
        self,
        spec: RunSpec,
        journal: Journal,
        providers: Providers,
        *,
        submit: Submit = in_background,
        own_machine: str | None = None,
        keep_machine: bool = False,
        history: Sequence[RunState] = (),
    ) -> None:
        self._spec, self._journal, self._providers, self._submit = spec, journal, providers, submit
        self._own_machine, self._keep_machine, self._history = own_machine, keep_machine, history
        self._store, self._clock, self._keys = journal.lease.store, journal.lease.clock, RunKeys(spec.name)
        self._fleet = Fleet(journal, providers, submit)
        self._prices = PriceReader(spec, journal, providers, submit)
        self._watches: dict[str, Watch] = {}  # By attempt: the active one's and the spare's.
        self._cancel: Cancel | None = None
        self._cancel_read_at = -math.inf
        self._said = ""
        self._mended = False
        self._outage = Outage()
        self.given_up: list[Future[bool]] = []  # The releases of what it was launching when it lost the run.

    @property
    def _pace(self) -> Pace:
        """That of the latest attempt's provider."""
        made = self._journal.state.attempts
        option = made[-1].option if made else next(iter(self._spec.options), None)
        return (self._providers.of(option.offer) if option else self._providers.here).pace

    def run(self, observer: Observer | None = None) -> RunState:
        while True:
            try:
                done = self.tick()
            finally:
                wait(self.given_up, _GIVE_UP_WAIT_S)
            news, self._journal.news = self._journal.news, []
            if observer:
                observer(Status(self._spec, self._journal.state, self._clock.now()), news)
            if done:
                return self._journal.state
            self._clock.sleep(self._pace.tick_s)

    def tick(self) -> bool:
        """Returns whether the run is finished."""
        try:
            self._look()
            for _ in range(_MAX_ACTIONS_PER_TICK):
                action = self._decide()
                self._act(action)
                if isinstance(action, actions.Wait | actions.Finish):
                    break
            self._send_orders(action.save_every_s if isinstance(action, actions.Wait) else None)
        except StoreError as error:
            self._ride_out(error)
            return False
        except (Supervised, RunDeleted) as error:
            with suppress(StoreError):
                self.given_up = self._fleet.give_up(run_deleted=isinstance(error, RunDeleted))
            raise
        self._outage = Outage()
        return isinstance(action, actions.Finish)

    def _decide(self) -> actions.Action:
        action = decide(self._situation())
        if self._prices.hold_up(action) and self._prices.collect():
            action = decide(self._situation())
        return actions.Wait() if self._prices.hold_up(action) else action

    def _ride_out(self, error: StoreError) -> None:
        """With the store down nothing is known and nothing is begun. The worker minds its own allowance."""
        now = self._clock.now()
        if not self._outage.has_begun:
            self._journal.news.append(f"Warning: {error} The job is left alone until the store is back.")
        self._outage.release_overdue(self._journal.state, now, self._providers, self._submit)
        self._outage.bear(error, now, self._spec)
        for watch in self._watches.values():
            watch.excuse(now)

    def _look(self) -> None:
        self._journal.lease.keep()
        if not self._mended:
            mend(self._journal, self._providers)
            self._mended = True
        under_way = self._journal.state.under_way
        self._watches = {each.id: self._watches.get(each.id) or self._new_watch(each) for each in under_way}
        for attempt in under_way:
            self._listen(attempt, self._watches[attempt.id])
        self._fleet.collect()
        self._prices.keep_up()
        now = self._clock.now()
        # Nothing is rented, and nothing concluded, on an old look.
        if not (self._journal.state.active and 0 <= now - self._cancel_read_at < self._pace.cancel_every_s):
            self._read_cancel()

    def _new_watch(self, attempt: Attempt) -> Watch:
        return Watch(self._store, self._keys.attempt(attempt.id), self._clock.now())

    def _watch_of(self, attempt: Attempt | None) -> Watch | None:
        return self._watches.get(attempt.id) if attempt else None

    def _listen(self, attempt: Attempt, watch: Watch) -> None:
        if attempt.machine in self._fleet.launches:
            watch.excuse(self._clock.now())
        watch.collect_probe(self._clock.now())
        # In a handover every second counts.
        watch.listen(self._clock, 0.0 if self._journal.state.spare else self._pace.listen_after_s)
        if watch.beat and watch.beat is not attempt.beat:
            self._heard(attempt, watch.beat)

    def _read_cancel(self) -> None:
        self._cancel, self._cancel_read_at = find_cancel(self._store, self._spec.name), self._clock.now()

    def _heard(self, attempt: Attempt, beat: Heartbeat) -> None:
        """Record what is new in a heartbeat. The rest of it is only kept in memory."""
        journal, before = self._journal, attempt.beat
        heard = attempt.hearing(beat)
        if beat.training_since and not (before and before.training_since):
            text = f"Resumed from step {heard.from_step:,}." if heard.from_step else "Started."
            step, self._said = heard.from_step, ""
            journal.record(Event(state="running", attempt=heard, checkpoint_step=step, text=text))
        if beat.checkpoint_step not in (None, journal.state.checkpoint_step):
            text = f"Checkpoint at step {beat.checkpoint_step:,}."
            journal.record(Event(attempt=heard, checkpoint_step=beat.checkpoint_step, text=text))
        for warning in beat.warnings:
            if not before or warning not in before.warnings:
                journal.record(Event(attempt=heard, text=f"Warning: {warning}"))
        journal.state = journal.state.hearing(attempt.id, beat)

    def _situation(self) -> Situation:
        state, now = self._journal.state, self._clock.now()
        watch, spare = self._watch_of(state.active), self._watch_of(state.spare)
        fresh = Signs(heard_at=now, progressed_at=now)
        return Situation(
            spec=self._spec,
            state=state,
            now=now,
            pace=self._pace,
            signs=watch.signs if watch else fresh,
            spare_signs=spare.signs if spare else fresh,
            cancel=self._cancel,
            launching=frozenset(self._fleet.launches),
            probing=bool(watch and watch.probe),
            spare_probing=bool(spare and spare.probe),
            release_after=self._fleet.release_after,
            own_machine=self._own_machine,
            keep_machine=self._keep_machine,
            history=self._history,
            quotes=self._prices.quotes,
        )

    def _act(self, action: actions.Action) -> None:
        record = self._journal.record
        match action:
            case actions.Wait(why):
                if why and why != self._said:
                    record(Event(text=why))
                    self._said = why
            case actions.Launch():
                self._launch(action)
            case actions.TakeOver():
                self._take_over()
            case actions.Probe(machine):
                if watch := self._watch_of(self._journal.state.under_way_on(machine.name)):
                    watch.probe = self._submit(lambda: self._providers.of(machine.offer).probe(machine))
            case actions.Stop(reason, why):
                record(Event(text=why))
                if watch := self._watch_of(self._journal.state.active):
                    watch.stop(reason, self._clock.now())
            case actions.Extend(machine, expires_at):
                record(Event(machine=machine.but(expires_at=expires_at, cut_to=None)))
            case actions.Cut(machine, expires_at):
                record(Event(machine=machine.but(cut_to=expires_at, cuts=machine.cuts + 1)))
            case actions.End():
                self._end(action)
                self._read_cancel()
            case actions.Release(machine):
                self._fleet.release(machine)
            case actions.Conclude(verdict, message):
                by = self._cancel.by if self._cancel and verdict == "cancelled" else None
                act = Act(what=verdict, by=by, at=self._clock.now()) if by else None
                record(Event(verdict=verdict, text=message, act=act))
            case actions.Finish():
                self._finish()
            case _:
                assert_never(action)

    def _send_orders(self, save_every_s: float | None) -> None:
        """After the journal, so that no worker holds an allowance that the books lack."""
        state = self._journal.state
        for attempt in state.under_way:
            self._give_turn(attempt)
            if attempt.beat and (watch := self._watch_of(attempt)):
                machine = state.machine(attempt.machine)
                orders = attempts.orders_for(self._spec, machine, None if attempt.spare else save_every_s)
                self._journal.lease.keep()
                watch.send_orders(orders, self._clock.now())

    def _launch(self, launch: actions.Launch) -> None:
        state, option = self._journal.state, launch.option
        machine = launch.on or self._fleet.new_machine(option.offer, disk_gb=option.disk_gb)
        machine = machine.but(expires_at=launch.expires_at, cut_to=None)
        token = self._clock.token() if launch.on else machine.name[-6:]
        attempt = attempts.new_attempt(self._spec, state, launch, machine.name, token, self._clock.now())
        self._journal.record(attempts.begun(state, attempt, launch.why).but(machine=machine))
        keys, pace = self._keys.attempt(attempt.id), self._providers.of(option.offer).pace
        records = {
            keys.standby if launch.spare else keys.spec: attempts.spec_for(
                self._spec, self._journal.state, attempt, pace
            ),
            keys.orders: attempts.orders_for(self._spec, machine),
        }
        self._fleet.launch(machine, MachineJob(self._store.url, self._spec, attempt.id), records)

    def _take_over(self) -> None:
        state = self._journal.state
        attempt = state.spares[-1].but(spare=False, took_over_at=self._clock.now(), from_step=state.checkpoint_step)
        self._journal.record(attempts.begun(state, attempt, "prepared ahead"))
        self._give_turn(attempt)

    def _give_turn(self, attempt: Attempt) -> None:
        """A spare waits for its spec. That is written until the worker has it, in case it was lost or damaged."""
        watch, now = self._watch_of(attempt), self._clock.now()
        waits = attempt.took_over_at and (attempt.beat is None or attempt.beat.standby)
        if waits and watch and now - watch.turn_given_at >= _REPEAT_TURN_S:
            self._journal.lease.keep()
            codec.write(
                self._store, watch.keys.spec, attempts.spec_for(self._spec, self._journal.state, attempt, self._pace)
            )
            watch.turn_given_at = now

    def _end(self, end: actions.End) -> None:
        state, now = self._journal.state, self._clock.now()
        attempt = (state.spares if end.spare else state.attempts)[-1]
        attempt, watch = attempt.but(ended=end.ending, ended_at=now, message=end.message), self._watch_of(attempt)
        machine, event = state.machine(attempt.machine), attempts.ended(attempt)
        if watch and watch.alive_at and machine.billed_from is not None:
            died_at = min(now, max(machine.billed_from, watch.alive_at) + self._pace.heartbeat_s / 2)
            gone = watch.signs.presence is Presence.GONE
            if gone or (watch.signs.presence is Presence.STOPPED and machine.offer.nodes == 1):
                gone_by = max(died_at, Unseen(self._store, state.run, machine, attempt).latest_end(now, watch.alive_at))
                if gone:
                    event = event.but(machine=machine.but(billed_until=died_at, gone_by=gone_by))
                else:
                    self._fleet.saw_stopped(machine, died_at, gone_by)
        self._journal.record(event)

    def _finish(self) -> None:
        state = self._journal.state
        own = next((machine for machine in state.live_machines if machine.name == self._own_machine), None)
        if own:  # It removes itself once this process exits, and someone else must confirm that.
            own = own.but(releasing=True, billed_until=self._clock.now() + _OWN_REMOVAL_S)
        if own or not state.finished:
            self._journal.record(Event(state=state.verdict, machine=own))
