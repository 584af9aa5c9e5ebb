"""What the supervisor knows at one moment."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from orchestrator.pricing import disks, spot
from orchestrator.runs.records.machines import Presence, Timeouts
from orchestrator.runs.records.messages import Cancel, StopReason
from orchestrator.runs.records.offers import Candidate, Offer
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Attempt, RunState


@dataclass(frozen=True)
class Liveness:
    """An attempt's signs of life, on the supervisor's clock. Times when the store was down do not count."""

    heard_at: float = 0.0  # A new heartbeat, or the end of the launch.
    progressed_at: float = 0.0
    probed_at: float = 0.0
    presence: Presence | None = None  # By the last probe since `heard_at`.
    answered_at: float = 0.0  # The last heartbeat or probe that the machine answered.
    stop: StopReason | None = None  # As ordered.
    stop_at: float = 0.0


@dataclass(frozen=True)
class Observation:
    spec: RunSpec
    state: RunState
    now: float
    timeouts: Timeouts = field(default_factory=Timeouts)
    liveness: Liveness = field(default_factory=Liveness)
    cancel: Cancel | None = None
    launching: frozenset[str] = frozenset()  # Machines with a launch under way.
    probing: bool = False
    release_after: Mapping[str, float] = field(default_factory=dict)  # Infinite while a release is under way.
    own_machine: str | None = None  # That of a detached supervisor.
    keep_machine: bool = False
    standby_liveness: Liveness = field(default_factory=Liveness)
    standby_probing: bool = False
    history: Sequence[RunState] = ()
    quotes: Mapping[str, Offer] = field(default_factory=dict)  # Prices that were read since the plan, by offer key.

    @property
    def recent_attempts(self) -> list[Attempt]:
        """Since the last `resume`, which wipes the slate."""
        return [attempt for attempt in self.state.attempts if attempt.started_at >= self.state.resumed_at]

    def priced(self, candidate: Candidate) -> Candidate:
        """Returns the option at today's price, with its ceiling and with the disk that it would now be given."""
        offer = spot.with_ceiling(
            self.quotes.get(candidate.offer.key, candidate.offer) if self.quotes else candidate.offer
        )
        offer = disks.with_disk(offer, candidate.disk_gb, self.spec.recipe.compute)
        return candidate if offer is candidate.offer else candidate.replace(offer=offer)

    def remaining(self, step: int) -> float:
        """The share of the job that is left after a step."""
        total = self.state.total_steps(self.spec)
        return max(0.0, 1 - step / total) if total else 1.0
