"""Monitors an attempt or a standby: reads its heartbeats, collects probes, and sends its control record."""

import math
from concurrent.futures import Future
from dataclasses import replace

from orchestrator.policy import auto_steps
from orchestrator.policy.observation import Liveness
from orchestrator.runs.clock import Clock
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.records.machines import Presence, Sighting
from orchestrator.runs.records.messages import Heartbeat, StopReason, WorkerControl
from orchestrator.storage.base import Store

# An unchanged control record is written again this often, in case it was damaged before the worker read it.
_REPEAT_S, _REPEAT_STOP_S = 600.0, 30.0


class AttemptMonitor:
    """What one supervisor knows about one attempt beyond the journal. None of it is stored."""

    def __init__(self, store: Store, keys: AttemptKeys, now: float) -> None:
        self.keys = keys
        self.heartbeat: Heartbeat | None = None
        self.alive_at = 0.0  # This is the last time at which the machine was working, or may have been.
        self.probe: Future[Sighting] | None = None
        self.promotion_sent_at = -math.inf
        self._store = store
        self._paused_since = -math.inf
        self._control, self._sent_at = codec.read_if_intact(store, keys.control, WorkerControl), now
        stop = self._control.stop if self._control else None
        self.liveness = Liveness(heard_at=now, progressed_at=now, answered_at=now, stop=stop, stop_at=now)

    def poll_heartbeat(self, clock: Clock, pause_s: float) -> None:
        """Reads the heartbeat, unless a new one or none at all was found within the last `pause_s`."""
        if 0 <= clock.now() - self._paused_since < pause_s:
            return
        heartbeat = codec.read_if_intact(self._store, self.keys.heartbeat, Heartbeat)
        if self.heartbeat and heartbeat and heartbeat.count == self.heartbeat.count:
            return
        # The time is taken after the read, during which this computer may have slept.
        self._paused_since = now = clock.now()
        if heartbeat is None:
            return
        previous = self.heartbeat
        progressed = previous is None or (heartbeat.activity, heartbeat.step) != (previous.activity, previous.step)
        progressed_at = now if progressed else self.liveness.progressed_at
        self.liveness = replace(
            self.liveness, heard_at=now, answered_at=now, progressed_at=progressed_at, presence=None
        )
        self.heartbeat, self.alive_at = heartbeat, max(self.alive_at, min(heartbeat.at, now))

    def collect_probe(self, now: float, *, is_queued: bool = False) -> None:
        """Takes in the result of the probe, if one has finished. No timeout runs while the attempt `is_queued`."""
        if not (self.probe and self.probe.done()):
            return
        presence, reason = Sighting(Presence.UNREACHABLE) if self.probe.exception() else self.probe.result()
        if is_queued and presence in (Presence.QUEUED, Presence.UNREACHABLE):
            self.reset_liveness(now)
        self.probe, self.liveness = None, replace(self.liveness, presence=presence, reason=reason, probed_at=now)
        # The heartbeat is read at once, since a worker that the probe found ended may have just written its outcome.
        self._paused_since = -math.inf
        if presence is Presence.WORKING:
            self.liveness, self.alive_at = replace(self.liveness, answered_at=now), now

    def reset_liveness(self, now: float) -> None:
        """Restarts all timeouts, since the worker could not be heard: it was launching, or the store was down."""
        self.liveness = replace(
            self.liveness, heard_at=now, progressed_at=now, answered_at=now, stop_at=now, presence=None
        )
        self.alive_at = now

    def stop(self, reason: StopReason, now: float) -> None:
        """Notes that the worker must stop, which the next `send_control` tells it."""
        self.liveness = replace(self.liveness, stop=reason, stop_at=now)

    def send_control(self, control: WorkerControl, now: float) -> None:
        """Writes the control record if it has changed, or is due to be repeated."""
        limits = auto_steps.worth_sending(self._control.limits if self._control else (), control.limits, now)
        control = control.replace(stop=self.liveness.stop, limits=limits)
        if control != self._control or now - self._sent_at >= (_REPEAT_STOP_S if control.stop else _REPEAT_S):
            codec.write(self._store, self.keys.control, control)
            self._control, self._sent_at = control, now
