"""Estimates how long a machine can have existed, if it vanished while no supervisor was watching."""

import math

from orchestrator.policy.budget import SLOWEST_START_S
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.records.machines import Machine, Timeouts
from orchestrator.runs.records.messages import find_heartbeat
from orchestrator.runs.records.state import Attempt
from orchestrator.storage.base import Store

# A machine outlasts its last sign of activity by this much at most: its watchdog ends even the slowest start, and a
# worker that is cut off from the store stops by itself.
_MAX_UNHEARD_S = 7200.0


class UnobservedMachine:
    """A machine whose end nobody saw, with what its last attempt left in the store as evidence."""

    def __init__(self, store: Store, run: str, machine: Machine, attempt: Attempt | None) -> None:
        self._machine, self._heartbeat = machine, attempt.heartbeat if attempt else None
        self._heartbeat_is_lost = attempt is not None and _has_lost_heartbeat(store, run, attempt)

    @property
    def has_worked(self) -> bool:
        return self._heartbeat is not None or self._heartbeat_is_lost

    def latest_end(self, now: float, alive_at: float) -> float:
        """Returns the latest time at which the machine can have existed, given that it was alive at `alive_at`.

        Until a machine is set up, it has no watchdog to delete it at the end of its allowance.
        """
        expires_at = self._machine.expires_at or math.inf
        if self._heartbeat is None:
            expires_at = max(expires_at, self._machine.began_at + SLOWEST_START_S)
        return min(now, expires_at, math.inf if self._heartbeat_is_lost else alive_at + _MAX_UNHEARD_S)

    def with_billing_ended(self, now: float, timeouts: Timeouts) -> Machine:
        """Returns the machine as billed for the longest time that it can have existed."""
        machine, heartbeat = self._machine, self._heartbeat
        end = self.latest_end(now, heartbeat.at if heartbeat else machine.began_at)
        if heartbeat and heartbeat.outcome:
            end = min(
                end, max(heartbeat.at, heartbeat.stays_until or 0) + timeouts.self_removal_s, heartbeat.notice_at or end
            )
        return machine.billing_ended(end, at_latest=end)


def _has_lost_heartbeat(store: Store, run: str, attempt: Attempt) -> bool:
    """Returns whether a heartbeat was written and then lost. A worker that has logged anything has written one."""
    if (attempt.heartbeat and attempt.heartbeat.outcome) or find_heartbeat(store, run, attempt.id):
        return False
    return bool(attempt.heartbeat or store.list(AttemptKeys(run, attempt.id).logs))
