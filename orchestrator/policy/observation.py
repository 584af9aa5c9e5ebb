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
    """When an attempt was last known to be alive, on the supervisor's clock. An outage of the store resets it."""

    heard_at: float = 0.0  # At this time a new heartbeat was read, or the launch ended.
    progressed_at: float = 0.0  # At this time a heartbeat last showed progress.
    probed_at: float = 0.0
    presence: Presence | None = None  # This is the result of the last probe, if there was one after `heard_at`.
    reason: str = ""  # The provider gave this reason with that result.
    answered_at: float = 0.0  # At this time the machine last sent a heartbeat or answered a probe.
    stop: StopReason | None = None  # The worker was told to stop for this reason, at `stop_at`.
    stop_at: float = 0.0


@dataclass(frozen=True)
class Observation:
    """The input of `decide`. Its `liveness` and `probing` are about the active attempt."""

    spec: RunSpec
    state: RunState
    now: float
    timeouts: Timeouts = field(default_factory=Timeouts)
    liveness: Liveness = field(default_factory=Liveness)
    cancel: Cancel | None = None
    launching: frozenset[str] = frozenset()  # These are the names of the machines whose launch is under way.
    probing: bool = False
    # This maps a machine's name to the earliest time for another try at releasing it, which is infinite while one is
    # under way.
    release_after: Mapping[str, float] = field(default_factory=dict)
    own_machine: str | None = None  # This names the machine on which a detached supervisor runs.
    keep_machine: bool = False  # An idle machine is kept when the run ends, for another run to take over.
    standby_liveness: Liveness = field(default_factory=Liveness)
    standby_probing: bool = False
    history: Sequence[RunState] = ()  # These are the states of the store's other recent runs.
    # These offers have prices that were read since the plan, by offer key.
    quotes: Mapping[str, Offer] = field(default_factory=dict)

    @property
    def recent_attempts(self) -> list[Attempt]:
        """The attempts since the last `resume`. Earlier failures do not count against the run."""
        return [attempt for attempt in self.state.attempts if attempt.started_at >= self.state.resumed_at]

    def priced(self, candidate: Candidate) -> Candidate:
        """Returns the candidate at today's price, with its price ceiling and the disk that it would now be given."""
        offer = spot.with_ceiling(
            self.quotes.get(candidate.offer.key, candidate.offer) if self.quotes else candidate.offer
        )
        offer = disks.with_disk(offer, candidate.disk_gb, self.spec.recipe.compute)
        return candidate if offer is candidate.offer else candidate.replace(offer=offer)

    def remaining(self, step: int) -> float:
        """Returns the share of the job that is left after a step. Under `steps: auto`, the limits may allow less."""
        if self.spec.recipe.train.has_auto_steps and (most_steps := self.spec.total_steps):
            return max(0, (self.state.cooldown(self.spec).last_step or most_steps) - step) / most_steps
        total = self.state.total_steps(self.spec)
        return max(0.0, 1 - step / total) if total else 1.0
