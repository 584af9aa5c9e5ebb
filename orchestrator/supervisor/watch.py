"""Follow an attempt or a spare: its heartbeats, probes of its machine, and the orders that it has."""

import math
from concurrent.futures import Future
from dataclasses import replace

from orchestrator.policy.observation import Liveness
from orchestrator.runs.clock import Clock
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.records.machines import Presence
from orchestrator.runs.records.messages import Heartbeat, StopReason, WorkerControl
from orchestrator.storage.base import Store

_REPEAT_S, _REPEAT_STOP_S = 600.0, 30.0  # Orders are sent again, in case they were damaged before they were read.


class Watch:
    """Lives as long as one attempt under one supervisor."""

    def __init__(self, store: Store, keys: AttemptKeys, now: float) -> None:
        self.keys = keys
        self.heartbeat: Heartbeat | None = None
        self.alive_at = 0.0  # The last time at which the machine was, or may have been, at work.
        self.probe: Future[Presence] | None = None
        self.turn_given_at = -math.inf
        self._store = store
        self._rests_since = -math.inf
        self._control, self._sent_at = codec.read_if_whole(store, keys.control, WorkerControl), now
        stop = self._control.stop if self._control else None
        self.liveness = Liveness(heard_at=now, progressed_at=now, answered_at=now, stop=stop, stop_at=now)

    def listen(self, clock: Clock, rest_s: float) -> None:
        """Reads nothing for `rest_s` after a new heartbeat, or after finding that there is none yet."""
        if 0 <= clock.now() - self._rests_since < rest_s:
            return
        heartbeat = codec.read_if_whole(self._store, self.keys.heartbeat, Heartbeat)
        if self.heartbeat and heartbeat and heartbeat.count == self.heartbeat.count:
            return
        self._rests_since = now = clock.now()  # After the read, in which this computer may have slept.
        if heartbeat is None:
            return
        moved = self.heartbeat is None or (heartbeat.activity, heartbeat.step) != (
            self.heartbeat.activity,
            self.heartbeat.step,
        )
        progressed_at = now if moved else self.liveness.progressed_at
        self.liveness = replace(
            self.liveness, heard_at=now, answered_at=now, progressed_at=progressed_at, presence=None
        )
        self.heartbeat, self.alive_at = heartbeat, max(self.alive_at, min(heartbeat.at, now))

    def collect_probe(self, now: float) -> None:
        if not (self.probe and self.probe.done()):
            return
        presence, self.probe = Presence.UNREACHABLE if self.probe.exception() else self.probe.result(), None
        self.liveness = replace(self.liveness, presence=presence, probed_at=now)
        self._rests_since = -math.inf  # A worker that it found ended may have left an outcome just before.
        if presence is Presence.WORKING:
            self.liveness, self.alive_at = replace(self.liveness, answered_at=now), now

    def excuse(self, now: float) -> None:
        """Up to now the worker could not have been heard: it was being launched, or the store was down."""
        self.liveness = replace(
            self.liveness, heard_at=now, progressed_at=now, answered_at=now, stop_at=now, presence=None
        )
        self.alive_at = now

    def stop(self, reason: StopReason, now: float) -> None:
        self.liveness = replace(self.liveness, stop=reason, stop_at=now)

    def send_control(self, control: WorkerControl, now: float) -> None:
        control = control.replace(stop=self.liveness.stop)
        if control != self._control or now - self._sent_at >= (_REPEAT_STOP_S if control.stop else _REPEAT_S):
            codec.write(self._store, self.keys.control, control)
            self._control, self._sent_at = control, now
