"""How long a machine can have lasted that went while nobody was looking."""

import math

from orchestrator.policy.budget import SLOWEST_START_S
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.records.machines import Machine, Timeouts
from orchestrator.runs.records.messages import find_heartbeat
from orchestrator.runs.records.state import Attempt
from orchestrator.storage.base import Store

_OUTLIVES_SIGNS_S = 7200.0  # A watchdog ends the slowest start, and a worker that has no store ends itself.


class Unseen:
    def __init__(self, store: Store, run: str, machine: Machine, attempt: Attempt | None) -> None:
        self._machine, self._beat = machine, attempt.heartbeat if attempt else None
        self._heartbeat_is_lost = attempt is not None and _has_lost_heartbeat(store, run, attempt)

    @property
    def has_worked(self) -> bool:
        return self._beat is not None or self._heartbeat_is_lost

    def latest_end(self, now: float, alive_at: float) -> float:
        """`alive_at` is its last sign. Until it is set up, no watchdog ends it with its allowance."""
        expires_at = self._machine.expires_at or math.inf
        if self._beat is None:
            expires_at = max(expires_at, self._machine.began_at + SLOWEST_START_S)
        return min(now, expires_at, math.inf if self._heartbeat_is_lost else alive_at + _OUTLIVES_SIGNS_S)

    def booked(self, now: float, timeouts: Timeouts) -> Machine:
        """For as long as it can have lasted."""
        machine, heartbeat = self._machine, self._beat
        end = self.latest_end(now, heartbeat.at if heartbeat else machine.began_at)
        if heartbeat and heartbeat.outcome:
            end = min(
                end, max(heartbeat.at, heartbeat.stays_until or 0) + timeouts.self_removal_s, heartbeat.notice_at or end
            )
        return machine.billing_ended(end, at_latest=end)


def _has_lost_heartbeat(store: Store, run: str, attempt: Attempt) -> bool:
    """A worker that has logged anything has also beaten."""
    if (attempt.heartbeat and attempt.heartbeat.outcome) or find_heartbeat(store, run, attempt.id):
        return False
    return bool(attempt.heartbeat or store.list(AttemptKeys(run, attempt.id).logs))
