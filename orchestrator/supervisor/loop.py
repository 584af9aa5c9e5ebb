"""Look, decide, act, until the run is finished."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import assert_never

from orchestrator.messages.notices import Notice, NoticeKind, warning
from orchestrator.policy import actions
from orchestrator.policy.decide import decide
from orchestrator.policy.observation import Liveness, Observation
from orchestrator.providers.base import MachineJob
from orchestrator.providers.registry import Providers
from orchestrator.runs.journal import Journal
from orchestrator.runs.lease import Supervised
from orchestrator.runs.records import codec
from orchestrator.runs.records.identity import RunDeleted
from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.machines import Presence, Timeouts
from orchestrator.runs.records.messages import Cancel, Heartbeat, find_cancel
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Attempt, Event, RunState, UserAction
from orchestrator.runs.status import Status
from orchestrator.storage.base import StoreError
from orchestrator.supervisor import attempts
from orchestrator.supervisor.fleet import Fleet, Submit
from orchestrator.supervisor.outage import Outage
from orchestrator.supervisor.prices import PriceReader
from orchestrator.supervisor.reconcile import reconcile
from orchestrator.supervisor.unseen import Unseen
from orchestrator.supervisor.watch import Watch
from orchestrator.system.threads import in_background

Observer = Callable[[Status, Sequence[Notice]], None]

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
        self._reconciled = False
        self._outage = Outage()
        self.given_up: list[Future[bool]] = []  # The releases of what it was launching when it lost the run.

    @property
    def _timeouts(self) -> Timeouts:
        """That of the latest attempt's provider."""
        made = self._journal.state.attempts
        candidate = made[-1].candidate if made else next(iter(self._spec.candidates), None)
        return (self._providers.of(candidate.offer) if candidate else self._providers.here).timeouts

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
            self._clock.sleep(self._timeouts.tick_s)

    def tick(self) -> bool:
        """Returns whether the run is finished."""
        try:
            self._look()
            for _ in range(_MAX_ACTIONS_PER_TICK):
                action = self._decide()
                self._act(action)
                if isinstance(action, actions.Wait | actions.Finish):
                    break
            self._send_control(action.save_every_s if isinstance(action, actions.Wait) else None)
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
        action = decide(self._observe())
        if self._prices.hold_up(action) and self._prices.collect():
            action = decide(self._observe())
        return actions.Wait() if self._prices.hold_up(action) else action

    def _ride_out(self, error: StoreError) -> None:
        """With the store down nothing is known and nothing is begun. The worker minds its own allowance."""
        now = self._clock.now()
        if not self._outage.has_begun:
            self._journal.news.append(warning(f"{error} The job is left alone until the store is back."))
        self._outage.release_overdue(self._journal.state, now, self._providers, self._submit)
        self._outage.bear(error, now, self._spec)
        for watch in self._watches.values():
            watch.excuse(now)

    def _look(self) -> None:
        self._journal.lease.keep()
        if not self._reconciled:
            reconcile(self._journal, self._providers)
            self._reconciled = True
        under_way = self._journal.state.under_way
        self._watches = {each.id: self._watches.get(each.id) or self._new_watch(each) for each in under_way}
        for attempt in under_way:
            self._listen(attempt, self._watches[attempt.id])
        self._fleet.collect()
        self._prices.keep_up()
        now = self._clock.now()
        # Nothing is rented, and nothing concluded, on an old look.
        if not (self._journal.state.active and 0 <= now - self._cancel_read_at < self._timeouts.cancel_every_s):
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
        watch.listen(self._clock, 0.0 if self._journal.state.standby else self._timeouts.listen_after_s)
        if watch.heartbeat and watch.heartbeat is not attempt.heartbeat:
            self._heard(attempt, watch.heartbeat)

    def _read_cancel(self) -> None:
        self._cancel, self._cancel_read_at = find_cancel(self._store, self._spec.name), self._clock.now()

    def _heard(self, attempt: Attempt, heartbeat: Heartbeat) -> None:
        """Record what is new in a heartbeat. The rest of it is only kept in memory."""
        journal, before = self._journal, attempt.heartbeat
        heard = attempt.with_heartbeat(heartbeat)
        if heartbeat.training_since and not (before and before.training_since):
            text = f"Resumed from step {heard.from_step:,}." if heard.from_step else "Started."
            step, self._said = heard.from_step, ""
            journal.record(Event(state="running", attempt=heard, checkpoint_step=step, text=text))
        if heartbeat.checkpoint_step not in (None, journal.state.checkpoint_step):
            text = f"Checkpoint at step {heartbeat.checkpoint_step:,}."
            journal.record(
                Event(attempt=heard, checkpoint_step=heartbeat.checkpoint_step, text=text, kind="checkpoint")
            )
        for text in heartbeat.warnings:
            if not before or text not in before.warnings:
                journal.record(Event(attempt=heard, text=text, kind="warning"))
        journal.state = journal.state.with_heartbeat(attempt.id, heartbeat)

    def _observe(self) -> Observation:
        state, now = self._journal.state, self._clock.now()
        watch, standby = self._watch_of(state.active), self._watch_of(state.standby)
        fresh = Liveness(heard_at=now, progressed_at=now)
        return Observation(
            spec=self._spec,
            state=state,
            now=now,
            timeouts=self._timeouts,
            liveness=watch.liveness if watch else fresh,
            standby_liveness=standby.liveness if standby else fresh,
            cancel=self._cancel,
            launching=frozenset(self._fleet.launches),
            probing=bool(watch and watch.probe),
            standby_probing=bool(standby and standby.probe),
            release_after=self._fleet.release_after,
            own_machine=self._own_machine,
            keep_machine=self._keep_machine,
            history=self._history,
            quotes=self._prices.quotes,
        )

    def _act(self, action: actions.Action) -> None:
        match action:
            case actions.Wait(why):
                if why and why != self._said:
                    self._journal.tell(Notice(why, action.kind))
                    self._said = why
            case actions.Launch():
                self._launch(action)
            case actions.TakeOver():
                self._take_over()
            case actions.Probe(machine):
                if watch := self._watch_of(self._journal.state.under_way_on(machine.name)):
                    watch.probe = self._submit(lambda: self._providers.of(machine.offer).probe(machine))
            case actions.Stop(reason, why):
                self._journal.tell(Notice(why))
                if watch := self._watch_of(self._journal.state.active):
                    watch.stop(reason, self._clock.now())
            case actions.Extend(machine, expires_at):
                self._journal.update(machine.with_allowance(expires_at))
            case actions.Cut(machine, expires_at):
                self._journal.update(machine.cut_requested(expires_at))
            case actions.End():
                self._end(action)
                self._read_cancel()
            case actions.Release(machine):
                self._fleet.release(machine)
            case actions.Conclude(verdict, message):
                by = self._cancel.by if self._cancel and verdict == "cancelled" else None
                act = UserAction(what=verdict, by=by, at=self._clock.now()) if by else None
                kind: NoticeKind = "success" if verdict == "succeeded" else "info"
                self._journal.record(Event(verdict=verdict, text=message, kind=kind, act=act))
            case actions.Finish():
                self._finish()
            case _:
                assert_never(action)

    def _send_control(self, save_every_s: float | None) -> None:
        """After the journal, so that no worker holds an allowance that the books lack."""
        state = self._journal.state
        for attempt in state.under_way:
            self._give_turn(attempt)
            if attempt.heartbeat and (watch := self._watch_of(attempt)):
                machine = state.machine(attempt.machine)
                control = attempts.control_for(self._spec, machine, None if attempt.standby else save_every_s)
                self._journal.lease.keep()
                watch.send_control(control, self._clock.now())

    def _launch(self, launch: actions.Launch) -> None:
        state, candidate = self._journal.state, launch.candidate
        machine = launch.on or self._fleet.new_machine(candidate.offer, disk_gb=candidate.disk_gb)
        machine = machine.with_allowance(launch.expires_at)
        token = self._clock.token() if launch.on else machine.name[-6:]
        attempt = attempts.new_attempt(self._spec, state, launch, machine.name, token, self._clock.now())
        self._journal.record(attempts.begun(state, attempt, launch.why).replace(machine=machine))
        keys, timeouts = self._keys.attempt(attempt.id), self._providers.of(candidate.offer).timeouts
        records = {
            keys.standby if launch.standby else keys.spec: attempts.spec_for(
                self._spec, self._journal.state, attempt, timeouts
            ),
            keys.control: attempts.control_for(self._spec, machine),
        }
        self._fleet.launch(machine, MachineJob(self._store.url, self._spec, attempt.id), records)

    def _take_over(self) -> None:
        state = self._journal.state
        attempt = state.standbys[-1].replace(
            standby=False, took_over_at=self._clock.now(), from_step=state.checkpoint_step
        )
        self._journal.record(attempts.begun(state, attempt, "prepared ahead"))
        self._give_turn(attempt)

    def _give_turn(self, attempt: Attempt) -> None:
        """A spare waits for its spec. That is written until the worker has it, in case it was lost or damaged."""
        watch, now = self._watch_of(attempt), self._clock.now()
        waits = attempt.took_over_at and (attempt.heartbeat is None or attempt.heartbeat.standby)
        if waits and watch and now - watch.turn_given_at >= _REPEAT_TURN_S:
            self._journal.lease.keep()
            codec.write(
                self._store,
                watch.keys.spec,
                attempts.spec_for(self._spec, self._journal.state, attempt, self._timeouts),
            )
            watch.turn_given_at = now

    def _end(self, end: actions.End) -> None:
        state, now = self._journal.state, self._clock.now()
        attempt = (state.standbys if end.standby else state.attempts)[-1]
        attempt, watch = attempt.replace(ended=end.ending, ended_at=now, message=end.message), self._watch_of(attempt)
        machine, event = state.machine(attempt.machine), attempts.ended(attempt)
        if watch and watch.alive_at and machine.billed_from is not None:
            died_at = min(now, max(machine.billed_from, watch.alive_at) + self._timeouts.heartbeat_s / 2)
            gone = watch.liveness.presence is Presence.GONE
            if gone or (watch.liveness.presence is Presence.STOPPED and machine.offer.nodes == 1):
                gone_by = max(died_at, Unseen(self._store, state.run, machine, attempt).latest_end(now, watch.alive_at))
                if gone:
                    event = event.replace(machine=machine.billing_ended(died_at, at_latest=gone_by))
                else:
                    self._fleet.saw_stopped(machine, died_at, gone_by)
        self._journal.record(event)

    def _finish(self) -> None:
        state = self._journal.state
        own = next((machine for machine in state.live_machines if machine.name == self._own_machine), None)
        if own:  # It removes itself once this process exits, and someone else must confirm that.
            own = own.release_begun().replace(billed_until=self._clock.now() + _OWN_REMOVAL_S)
        if own or not state.finished:
            self._journal.record(Event(state=state.verdict, machine=own))
