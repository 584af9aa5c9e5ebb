"""Read a rehearsal's stages, and what went wrong in them, off the run's state."""

import time
from collections.abc import Callable

from orchestrator.launch.checks import Finding
from orchestrator.manage.rehearsal.sample import KILL_AFTER_STEP, STEPS
from orchestrator.runs.books.status import Status
from orchestrator.runs.records.state import RunState
from orchestrator.units import usd


def _rented(state: RunState) -> str | None:
    machine = next((each for each in state.machines if "ssh" in each.handle and each.role == "worker"), None)
    if machine is None:
        return None
    price = usd(machine.offer.total_usd_per_hour)
    return f"{machine.offer}, {price}/h. It is what was ordered, and its watchdog finds it at the provider."


def _trained(state: RunState) -> str | None:
    saved = state.checkpoint_step >= KILL_AFTER_STEP
    return f"Trained {KILL_AFTER_STEP} steps, and saved them to the bucket." if saved else None


def _resumed(state: RunState) -> str | None:
    again = any(a.beat and a.beat.training_since and a.from_step >= KILL_AFTER_STEP for a in state.attempts)
    return f"Killed after step {KILL_AFTER_STEP}, and went on from the bucket." if again else None


def _finished(state: RunState) -> str | None:
    return f"Reached step {STEPS}, and stored the model." if state.verdict == "succeeded" else None


_STAGES: dict[str, Callable[[RunState], str | None]] = {
    "rent": _rented,
    "train": _trained,
    "resume": _resumed,
    "finish": _finished,
}


class Stages:
    """Each has the time and the money since the one before."""

    def __init__(self) -> None:
        self.findings: list[Finding] = []
        self._waiting = list(_STAGES)
        self._at, self._spent_usd = time.monotonic(), 0.0

    def see(self, status: Status) -> None:
        while self._waiting and (text := _STAGES[self._waiting[0]](status.state)):
            self.add(Finding(self._waiting.pop(0), "ok", text), status)
        if self._waiting and status.state.verdict:
            self.add(Finding(self._waiting[0], "failed", status.state.message), status)
            self._waiting.clear()

    def add(self, finding: Finding, status: Status) -> None:
        now, spent_usd = time.monotonic(), max(status.spent_usd, self._spent_usd)
        self.findings.append(finding.timed(round(now - self._at, 1), round(spent_usd - self._spent_usd, 6)))
        self._at, self._spent_usd = now, spent_usd
