"""Follow an attempt or a spare: its heartbeats, probes of its machine, and the orders that it has."""

import math
from concurrent.futures import Future
from dataclasses import replace

from orchestrator.policy.observation import Signs
from orchestrator.runs.clock import Clock
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.records.machines import Presence
from orchestrator.runs.records.messages import Heartbeat, Orders, StopReason
from orchestrator.storage.base import Store

_REPEAT_S, _REPEAT_STOP_S = 600.0, 30.0  # Orders are sent again, in case they were damaged before they were read.


class Watch:
    """Lives as long as one attempt under one supervisor."""

    def __init__(self, store: Store, keys: AttemptKeys, now: float) -> None:
        self.keys = keys
        self.beat: Heartbeat | None = None
        self.alive_at = 0.0  # The last time at which the machine was, or may have been, at work.
        self.probe: Future[Presence] | None = None
        self.turn_given_at = -math.inf
        self._store = store
        self._rests_since = -math.inf
        self._orders, self._sent_at = codec.read_if_whole(store, keys.orders, Orders), now
        stop = self._orders.stop if self._orders else None
        self.signs = Signs(heard_at=now, progressed_at=now, answered_at=now, stop=stop, stop_at=now)

    def listen(self, clock: Clock, rest_s: float) -> None:
        """Reads nothing for `rest_s` after a new heartbeat, or after finding that there is none yet."""
        if 0 <= clock.now() - self._rests_since < rest_s:
            return
        beat = codec.read_if_whole(self._store, self.keys.heartbeat, Heartbeat)
        if self.beat and beat and beat.beat == self.beat.beat:
            return
        self._rests_since = now = clock.now()  # After the read, in which this computer may have slept.
        if beat is None:
            return
        moved = self.beat is None or (beat.activity, beat.step) != (self.beat.activity, self.beat.step)
        progressed_at = now if moved else self.signs.progressed_at
        self.signs = replace(self.signs, heard_at=now, answered_at=now, progressed_at=progressed_at, presence=None)
        self.beat, self.alive_at = beat, max(self.alive_at, min(beat.at, now))

    def collect_probe(self, now: float) -> None:
        if not (self.probe and self.probe.done()):
            return
        presence, self.probe = Presence.UNREACHABLE if self.probe.exception() else self.probe.result(), None
        self.signs = replace(self.signs, presence=presence, probed_at=now)
        self._rests_since = -math.inf  # A worker that it found ended may have left an outcome just before.
        if presence is Presence.WORKING:
            self.signs, self.alive_at = replace(self.signs, answered_at=now), now

    def excuse(self, now: float) -> None:
        """Up to now the worker could not have been heard: it was being launched, or the store was down."""
        self.signs = replace(self.signs, heard_at=now, progressed_at=now, answered_at=now, stop_at=now, presence=None)
        self.alive_at = now

    def stop(self, reason: StopReason, now: float) -> None:
        self.signs = replace(self.signs, stop=reason, stop_at=now)

    def send_orders(self, orders: Orders, now: float) -> None:
        orders = orders.but(stop=self.signs.stop)
        if orders != self._orders or now - self._sent_at >= (_REPEAT_STOP_S if orders.stop else _REPEAT_S):
            codec.write(self._store, self.keys.orders, orders)
            self._orders, self._sent_at = orders, now
