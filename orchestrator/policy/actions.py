"""What the supervisor can do next."""

from dataclasses import dataclass

from orchestrator.messages.notices import NoticeKind
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.messages import StopReason
from orchestrator.runs.records.offers import Candidate
from orchestrator.runs.records.state import Ending, Verdict


@dataclass(frozen=True)
class Wait:
    why: str = ""  # Announced when it changes.
    save_every_s: float | None = None  # For the active attempt's orders.
    kind: NoticeKind = "info"


@dataclass(frozen=True)
class Launch:
    candidate: Candidate
    expires_at: float | None
    why: str
    on: Machine | None = None  # An idle machine to use again.
    standby: bool = False  # It prepares while the active attempt goes on.


@dataclass(frozen=True)
class TakeOver:
    """Make the spare the active attempt."""


@dataclass(frozen=True)
class Probe:
    machine: Machine


@dataclass(frozen=True)
class Stop:
    """Tell the worker to save and stop."""

    reason: StopReason
    why: str
    to: Candidate | None = None  # Of a move,
    save_every_s: float | None = None  # and for the orders until then.


@dataclass(frozen=True)
class Extend:
    """Book the end of an allowance: a later one, or what has come of a cut."""

    machine: Machine
    expires_at: float


@dataclass(frozen=True)
class Cut:
    """Ask a worker to give part of its allowance back."""

    machine: Machine
    expires_at: float


@dataclass(frozen=True)
class End:
    """Close the active attempt, or give the spare up."""

    ending: Ending
    message: str = ""
    standby: bool = False


@dataclass(frozen=True)
class Release:
    machine: Machine


@dataclass(frozen=True)
class Conclude:
    verdict: Verdict
    message: str


@dataclass(frozen=True)
class Finish:
    """Nothing is left running, so the verdict becomes the state."""


Action = Wait | Launch | TakeOver | Probe | Stop | Extend | Cut | End | Release | Conclude | Finish
