"""The supervisor's loop: read what is new, ask `policy.decide` for an action, and act, until the run is finished."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import assert_never

from orchestrator.messages.notices import Notice, NoticeKind, warning
from orchestrator.policy import actions, auto_steps
from orchestrator.policy.decide import decide
from orchestrator.policy.observation import Liveness, Observation
from orchestrator.providers.base import MachineJob
from orchestrator.providers.registry import Providers
from orchestrator.runs import requeue
from orchestrator.runs.journal import Journal
from orchestrator.runs.lease import AlreadySupervised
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
from orchestrator.supervisor.monitor import AttemptMonitor
from orchestrator.supervisor.outage import Outage
from orchestrator.supervisor.prices import PriceReader
from orchestrator.supervisor.reconcile import reconcile, record_allocations
from orchestrator.supervisor.unobserved import UnobservedMachine
from orchestrator.system.threads import in_background

# An observer is called after each tick, with the run's status and the notices that are new.
Observer = Callable[[Status, Sequence[Notice]], None]

_MAX_ACTIONS_PER_TICK = 20
_GIVE_UP_WAIT_S = 300  # A supervisor that has lost the run waits this long for its last releases.
_OWN_REMOVAL_S = 2.0  # A detached supervisor's machine is billed for about this long after the run has finished.
_REPEAT_PROMOTION_S = 30.0


class Supervisor:
    """Carries out the policy's decisions for one run, whose lease the journal holds."""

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
        self._monitors: dict[str, AttemptMonitor] = {}  # The active attempt and the standby have one each, by id.
        self._cancel: Cancel | None = None
        self._cancel_read_at = -math.inf
        self._last_wait_reason = ""
        self._reconciled = False
        self._outage = Outage()
        # These are the releases of the machines that were launching when this supervisor lost the run.
        self.final_releases: list[Future[bool]] = []

    @property
    def _timeouts(self) -> Timeouts:
        """The timeouts of the latest attempt's provider."""
        past_attempts = self._journal.state.attempts
        candidate = past_attempts[-1].candidate if past_attempts else next(iter(self._spec.candidates), None)
        return (self._providers.of(candidate.offer) if candidate else self._providers.local).timeouts

    def run(self, observer: Observer | None = None) -> RunState:
        while True:
            try:
                done = self.tick()
            finally:
                wait(self.final_releases, _GIVE_UP_WAIT_S)
            notices, self._journal.pending_notices = self._journal.pending_notices, []
            if observer:
                observer(Status(self._spec, self._journal.state, self._clock.now()), notices)
            if done:
                return self._journal.state
            self._clock.sleep(self._timeouts.tick_s)

    def tick(self) -> bool:
        """Reads what is new and acts on it, until the policy says to wait. Returns whether the run is finished."""
        try:
            self._poll()
            for _ in range(_MAX_ACTIONS_PER_TICK):
                action = self._decide()
                self._act(action)
                if isinstance(action, actions.Wait | actions.Finish):
                    break
            self._send_control(action.save_every_s if isinstance(action, actions.Wait) else None)
        except StoreError as error:
            self._handle_outage(error)
            return False
        except (AlreadySupervised, RunDeleted) as error:
            with suppress(StoreError):
                self.final_releases = self._fleet.give_up(run_deleted=isinstance(error, RunDeleted))
            raise
        self._outage = Outage()
        return isinstance(action, actions.Finish)

    def _decide(self) -> actions.Action:
        """Returns the policy's action, or a wait if that action needs fresh prices first."""
        action = decide(self._observe())
        if self._prices.must_wait(action) and self._prices.collect():
            action = decide(self._observe())
        return actions.Wait() if self._prices.must_wait(action) else action

    def _handle_outage(self, error: StoreError) -> None:
        """Handles a tick in which the store failed. Nothing new is begun, and the worker enforces its own allowance."""
        now = self._clock.now()
        if not self._outage.has_begun:
            self._journal.pending_notices.append(warning(f"{error} The job is left alone until the store is back."))
        self._outage.release_overdue(self._journal.state, now, self._providers, self._submit)
        self._outage.tolerate(error, now, self._spec)
        for monitor in self._monitors.values():
            monitor.reset_liveness(now)

    def _poll(self) -> None:
        """Renews the lease, and reads heartbeats, results of background calls, prices and any request to cancel."""
        self._journal.lease.renew_if_due()
        if not self._reconciled:
            reconcile(self._journal, self._providers)
            self._reconciled = True
        monitor = self._monitor_of(self._journal.state.active)
        if not monitor or self._clock.now() - monitor.liveness.heard_at >= self._timeouts.probe_after_s:
            record_allocations(self._journal)
        under_way = self._journal.state.under_way
        self._monitors = {
            attempt.id: self._monitors.get(attempt.id) or self._new_monitor(attempt) for attempt in under_way
        }
        for attempt in under_way:
            self._poll_attempt(attempt, self._monitors[attempt.id])
        self._record_waits()
        self._fleet.collect()
        self._prices.refresh()
        now = self._clock.now()
        # With no active attempt, the next action may rent or conclude, so the request to cancel is read on every tick.
        if not (self._journal.state.active and 0 <= now - self._cancel_read_at < self._timeouts.cancel_every_s):
            self._read_cancel()

    def _record_waits(self) -> None:
        """Records that a job at a cluster has got or lost an allocation, which starts or stops its bill."""
        for machine in requeue.changed_waits(self._journal.state):
            self._journal.record(Event(machine=machine, attempt=self._journal.state.under_way_on(machine.name)))

    def _new_monitor(self, attempt: Attempt) -> AttemptMonitor:
        return AttemptMonitor(self._store, self._keys.attempt(attempt.id), self._clock.now())

    def _monitor_of(self, attempt: Attempt | None) -> AttemptMonitor | None:
        return self._monitors.get(attempt.id) if attempt else None

    def _poll_attempt(self, attempt: Attempt, monitor: AttemptMonitor) -> None:
        if attempt.machine in self._fleet.launches:
            monitor.reset_liveness(self._clock.now())
        monitor.collect_probe(self._clock.now(), is_queued=attempt.is_queued)
        # During a handover the heartbeat is read on every tick, since each second of delay is a pause in training.
        standby = self._journal.state.standby
        monitor.poll_heartbeat(self._clock, 0.0 if standby and not standby.is_queued else self._timeouts.listen_after_s)
        if monitor.heartbeat and monitor.heartbeat is not attempt.heartbeat:
            self._record_heartbeat(attempt, monitor.heartbeat)
        elif attempt.is_queued and monitor.liveness.presence:
            self._record_queue_reason(attempt, monitor.liveness)

    def _record_queue_reason(self, attempt: Attempt, liveness: Liveness) -> None:
        machine = self._journal.state.machine(attempt.machine)
        reason = (
            liveness.reason if liveness.presence in (Presence.QUEUED, Presence.UNREACHABLE, Presence.WORKING) else ""
        )
        if reason != machine.queue_reason:
            text = reason and f"Waiting for {machine.offer}: {reason}"
            self._journal.record_machine(machine.replace(queue_reason=reason), text)

    def _read_cancel(self) -> None:
        self._cancel, self._cancel_read_at = find_cancel(self._store, self._spec.name), self._clock.now()

    def _record_heartbeat(self, attempt: Attempt, heartbeat: Heartbeat) -> None:
        """Records what is worth an event in a new heartbeat. The rest of it is only kept in memory."""
        journal, previous = self._journal, attempt.heartbeat
        updated = attempt.with_heartbeat(heartbeat)
        known_descents = journal.state.cooldown(self._spec).descents
        if heartbeat.training_since and not (previous and previous.training_since):
            text = f"Resumed from step {updated.from_step:,}." if updated.from_step else "Started."
            step, self._last_wait_reason = updated.from_step, ""
            journal.record(Event(state="running", attempt=updated, checkpoint_step=step, text=text))
        if heartbeat.checkpoint_step not in (None, journal.state.checkpoint_step):
            text = f"Checkpoint at step {heartbeat.checkpoint_step:,}."
            journal.record(
                Event(attempt=updated, checkpoint_step=heartbeat.checkpoint_step, text=text, kind="checkpoint")
            )
        if heartbeat.cooldown and heartbeat.cooldown.descents != known_descents:
            journal.record(Event(attempt=updated, text=heartbeat.cooldown.describe()))
        for text in heartbeat.warnings:
            if not previous or text not in previous.warnings:
                journal.record(Event(attempt=updated, text=text, kind="warning"))
        journal.state = journal.state.with_heartbeat(attempt.id, heartbeat)

    def _observe(self) -> Observation:
        state, now = self._journal.state, self._clock.now()
        monitor, standby_monitor = self._monitor_of(state.active), self._monitor_of(state.standby)
        fresh = Liveness(heard_at=now, progressed_at=now)
        return Observation(
            spec=self._spec,
            state=state,
            now=now,
            timeouts=self._timeouts,
            liveness=monitor.liveness if monitor else fresh,
            standby_liveness=standby_monitor.liveness if standby_monitor else fresh,
            cancel=self._cancel,
            launching=frozenset(self._fleet.launches),
            probing=bool(monitor and monitor.probe),
            standby_probing=bool(standby_monitor and standby_monitor.probe),
            release_after=self._fleet.release_after,
            own_machine=self._own_machine,
            keep_machine=self._keep_machine,
            history=self._history,
            quotes=self._prices.quotes,
        )

    def _act(self, action: actions.Action) -> None:
        match action:
            case actions.Wait(why):
                if why and why != self._last_wait_reason:
                    self._journal.record_notice(Notice(why, action.kind))
                    self._last_wait_reason = why
            case actions.Launch():
                self._launch(action)
            case actions.PromoteStandby():
                self._promote_standby()
            case actions.Requeue(after):
                spec = attempts.spec_for(self._spec, self._journal.state, after, self._timeouts)
                self._journal.lease.renew_if_due()
                first = self._journal.state.first_attempt_on(after.machine) or after
                requeue.store_next_attempt(self._store, self._keys.attempt(after.id), spec.replace(first_id=first.id))
                record_allocations(self._journal)
            case actions.Probe(machine):
                if monitor := self._monitor_of(self._journal.state.under_way_on(machine.name)):
                    monitor.probe = self._submit(lambda: self._providers.of(machine.offer).inspect(machine))
            case actions.Stop(reason, why):
                self._journal.record_notice(Notice(why))
                if monitor := self._monitor_of(self._journal.state.active):
                    monitor.stop(reason, self._clock.now())
            case actions.SetAllowance(machine, expires_at):
                self._journal.record_machine(machine.with_allowance(expires_at))
            case actions.CutAllowance(machine, expires_at):
                self._journal.record_machine(machine.cut_requested(expires_at))
            case actions.End():
                self._end(action)
                self._record_waits()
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
        """Writes the workers' control records.

        This must follow the journal's writes, so that no worker holds an allowance that the journal lacks.
        """
        state = self._journal.state
        for attempt in state.under_way:
            self._send_promotion(attempt)
            if attempt.heartbeat and (monitor := self._monitor_of(attempt)):
                machine = state.machine(attempt.machine)
                limits = auto_steps.time_limits(self._observe(), attempt)
                control = attempts.control_for(self._spec, machine, limits, None if attempt.standby else save_every_s)
                self._journal.lease.renew_if_due()
                monitor.send_control(control, self._clock.now())

    def _launch(self, launch: actions.Launch) -> None:
        state, candidate = self._journal.state, launch.candidate
        machine = launch.on or self._fleet.new_machine(candidate.offer, disk_gb=candidate.disk_gb)
        machine = machine.with_allowance(launch.expires_at)
        token = self._clock.token() if launch.on else machine.name[-6:]
        attempt = attempts.new_attempt(self._spec, state, launch, machine.name, token, self._clock.now())
        self._journal.record(attempts.start_event(state, attempt, launch.why).replace(machine=machine))
        keys, timeouts = self._keys.attempt(attempt.id), self._providers.of(candidate.offer).timeouts
        attempt_spec = attempts.spec_for(self._spec, self._journal.state, attempt, timeouts)
        records = {
            keys.standby if launch.standby else keys.spec: attempt_spec,
            keys.control: attempts.control_for(self._spec, machine, auto_steps.time_limits(self._observe(), attempt)),
        }
        self._fleet.launch(machine, MachineJob(self._store.url, self._spec, attempt.id), records)

    def _promote_standby(self) -> None:
        state = self._journal.state
        attempt = state.standbys[-1].replace(
            standby=False, took_over_at=self._clock.now(), from_step=state.checkpoint_step
        )
        self._journal.record(attempts.start_event(state, attempt, "prepared ahead"))
        self._send_promotion(attempt)

    def _send_promotion(self, attempt: Attempt) -> None:
        """Tells a promoted standby to start, by writing the attempt's spec for which it waits.

        The write is repeated until the worker has the spec, in case it was lost or damaged.
        """
        monitor, now = self._monitor_of(attempt), self._clock.now()
        waits = attempt.took_over_at and (attempt.heartbeat is None or attempt.heartbeat.standby)
        if waits and monitor and now - monitor.promotion_sent_at >= _REPEAT_PROMOTION_S:
            self._journal.lease.renew_if_due()
            codec.write(
                self._store,
                monitor.keys.spec,
                attempts.spec_for(self._spec, self._journal.state, attempt, self._timeouts),
            )
            monitor.promotion_sent_at = now

    def _end(self, end: actions.End) -> None:
        """Records an attempt's end and, if its machine is gone or stopped, an estimate of when its billing ended."""
        state, now = self._journal.state, self._clock.now()
        attempt = (state.standbys if end.standby else state.attempts)[-1]
        attempt, monitor = (
            attempt.replace(ended=end.ending, ended_at=now, message=end.message),
            self._monitor_of(attempt),
        )
        machine, event = state.machine(attempt.machine), attempts.end_event(attempt)
        if monitor and monitor.alive_at and machine.billed_from is not None:
            died_at = min(now, max(machine.billed_from, monitor.alive_at) + self._timeouts.heartbeat_s / 2)
            gone = monitor.liveness.presence is Presence.GONE
            if gone or (monitor.liveness.presence is Presence.STOPPED and machine.offer.nodes == 1):
                gone_by = max(
                    died_at,
                    UnobservedMachine(self._store, state.run, machine, attempt).latest_end(now, monitor.alive_at),
                )
                if gone:
                    event = event.replace(machine=machine.billing_ended(died_at, at_latest=gone_by))
                else:
                    self._fleet.saw_stopped(machine, died_at, gone_by)
        self._journal.record(event)

    def _finish(self) -> None:
        state = self._journal.state
        own_machine = next((machine for machine in state.live_machines if machine.name == self._own_machine), None)
        if own_machine:  # The machine deletes itself once this process exits, and another process must confirm that.
            own_machine = own_machine.release_begun().replace(billed_until=self._clock.now() + _OWN_REMOVAL_S)
        if own_machine or not state.finished:
            self._journal.record(Event(state=state.verdict, machine=own_machine))
