"""The actions that `decide` can return. `Supervisor._act` carries out each of them."""

from dataclasses import dataclass

from orchestrator.messages.notices import NoticeKind
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.messages import StopReason
from orchestrator.runs.records.offers import Candidate
from orchestrator.runs.records.state import Attempt, Ending, Verdict


@dataclass(frozen=True)
class Wait:
    """Do nothing more until the next tick."""

    why: str = ""  # The user is told this whenever it changes.
    save_every_s: float | None = None  # This goes into the active attempt's control record.
    kind: NoticeKind = "info"


@dataclass(frozen=True)
class Launch:
    """Start an attempt or a standby, on a machine whose allowance ends at `expires_at`."""

    candidate: Candidate
    expires_at: float | None
    why: str
    on: Machine | None = None  # This idle machine is used again, in place of renting one.
    standby: bool = False  # The machine prepares while the active attempt goes on.


@dataclass(frozen=True)
class PromoteStandby:
    """Promote the standby to be the active attempt."""


@dataclass(frozen=True)
class Requeue:
    """Begin the attempt that follows this one in the same job at a cluster."""

    after: Attempt


@dataclass(frozen=True)
class Probe:
    """Ask the provider and the machine whether the machine still exists and its job still runs."""

    machine: Machine


@dataclass(frozen=True)
class Stop:
    """Tell the worker to save and stop."""

    reason: StopReason
    why: str
    to: Candidate | None = None  # For a move, this is the destination.
    save_every_s: float | None = None  # The worker should save this often until it has moved.


@dataclass(frozen=True)
class SetAllowance:
    """Record a new end of a machine's allowance: a later one, or the result of a cut that has been settled."""

    machine: Machine
    expires_at: float


@dataclass(frozen=True)
class CutAllowance:
    """Ask a worker to give back part of its machine's allowance, to pay for a standby."""

    machine: Machine
    expires_at: float


@dataclass(frozen=True)
class End:
    """Record the end of the active attempt, or of the standby."""

    ending: Ending
    message: str = ""
    standby: bool = False


@dataclass(frozen=True)
class Release:
    """Delete a machine at its provider."""

    machine: Machine


@dataclass(frozen=True)
class Conclude:
    """Give the run its verdict. Its machines are released next, and `Finish` follows."""

    verdict: Verdict
    message: str


@dataclass(frozen=True)
class Finish:
    """Make the verdict the run's state, since nothing is left running."""


Action = (
    Wait
    | Launch
    | PromoteStandby
    | Requeue
    | Probe
    | Stop
    | SetAllowance
    | CutAllowance
    | End
    | Release
    | Conclude
    | Finish
)
