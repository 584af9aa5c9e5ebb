"""What whoever supervises does while the store fails, and for how long."""

import math
from concurrent.futures import Future
from functools import partial

from orchestrator.providers.registry import Providers
from orchestrator.runs.records.machines import Machine, Presence
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import RunState
from orchestrator.storage.base import StoreError, StoreUnavailable
from orchestrator.supervisor.fleet import Submit

_LAST_WORDS_S = 120.0  # For a worker that got through at the last moment to be heard.
_ASLEEP_S = 300.0
_RETRY_S = 20.0


class Outage:
    def __init__(self) -> None:
        self.has_begun = False
        self._refused_since = self._refused_at = -math.inf
        self._tried_at: dict[str, float] = {}

    def bear(self, error: StoreError, now: float, spec: RunSpec) -> None:
        """A store that is down is waited for without end, and one that refuses for as long as the worker waits."""
        self.has_begun = True
        if isinstance(error, StoreUnavailable):
            return
        if now - self._refused_at > _ASLEEP_S:
            self._refused_since = now
        self._refused_at = now
        if now - self._refused_since > spec.recipe.checkpoint.max_unsaved_minutes * 60 + _LAST_WORDS_S:
            raise error

    def release_overdue(self, state: RunState, now: float, providers: Providers, submit: Submit) -> None:
        """Off the books. A machine that is still starting has no watchdog to end it."""

        def release_unless_working(machine: Machine, probe: "Future[Presence]") -> None:
            # One that works has a watchdog, and a successor of ours may have extended its allowance.
            if probe.exception() or probe.result() not in (Presence.WORKING, Presence.GONE):
                submit(partial(providers.of(machine.offer).release, machine))

        for machine in (each for each in state.live_machines if each.may_exist):
            attempt, provider = state.last_attempt_on(machine.name), providers.of(machine.offer)
            overdue = machine.has_expired(now) and attempt and not attempt.heartbeat
            if (overdue or machine.releasing) and now - self._tried_at.get(machine.name, -math.inf) >= _RETRY_S:
                self._tried_at[machine.name] = now
                if machine.releasing:
                    submit(partial(provider.release, machine))
                else:
                    submit(partial(provider.probe, machine)).add_done_callback(partial(release_unless_working, machine))
