"""What a supervisor does while the store fails, and for how long it waits."""

import math
from concurrent.futures import Future
from functools import partial

from orchestrator.providers.registry import Providers
from orchestrator.runs.records.machines import Machine, MachinePhase, Presence
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import RunState
from orchestrator.storage.base import StoreError, StoreUnavailable
from orchestrator.supervisor.fleet import Submit

# The supervisor waits this much longer than the worker, to hear from one that got through at the last moment.
_GRACE_S = 120.0
_SLEEP_GAP_S = 300.0  # After a gap this long between refusals this computer has slept, and the wait begins anew.
_RETRY_S = 20.0


class Outage:
    """One unbroken period in which the store fails. The caller replaces it with a new one after any success."""

    def __init__(self) -> None:
        self.has_begun = False
        self._refused_since = self._refused_at = -math.inf
        self._tried_at: dict[str, float] = {}

    def tolerate(self, error: StoreError, now: float, spec: RunSpec) -> None:
        """Notes a failure of the store, and raises it if waiting has become useless.

        A store that is down is waited for without end. A store that refuses access is waited for as long as the worker
        waits.
        """
        self.has_begun = True
        if isinstance(error, StoreUnavailable):
            return
        if now - self._refused_at > _SLEEP_GAP_S:
            self._refused_since = now
        self._refused_at = now
        if now - self._refused_since > spec.recipe.checkpoint.max_unsaved_minutes * 60 + _GRACE_S:
            raise error

    def release_overdue(self, state: RunState, now: float, providers: Providers, submit: Submit) -> None:
        """Deletes machines that should be gone, although the journal cannot record that.

        These are the machines that are being released, and those whose allowance ended while they were starting, which
        have no watchdog yet.
        """

        def release_unless_working(machine: Machine, probe: "Future[Presence]") -> None:
            # A working machine has a watchdog, and another supervisor may have extended its allowance.
            if probe.exception() or probe.result() not in (Presence.WORKING, Presence.GONE):
                submit(partial(providers.of(machine.offer).release, machine))

        for machine in (live for live in state.live_machines if live.may_exist):
            attempt, provider = state.last_attempt_on(machine.name), providers.of(machine.offer)
            overdue = machine.has_expired(now) and attempt and not attempt.heartbeat
            is_releasing = machine.phase is MachinePhase.RELEASING
            if (overdue or is_releasing) and now - self._tried_at.get(machine.name, -math.inf) >= _RETRY_S:
                self._tried_at[machine.name] = now
                if is_releasing:
                    submit(partial(provider.release, machine))
                else:
                    submit(partial(provider.probe, machine)).add_done_callback(partial(release_unless_working, machine))
