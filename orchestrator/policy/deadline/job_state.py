"""The deadline policy's input and its output. The input holds only what is known at the time of the decision."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Rental:
    """One way to rent a machine, at its last listed price."""

    zone: int
    """The row of `capacity.Beliefs` that describes the spot capacity of the rental's zone."""
    region: str
    spot: bool
    usd_per_hour: float
    cold_start_h: float
    speed: float = 1.0
    """The hours of the job's work that the machine does in one hour."""
    launch_usd: float = 0.0
    """The cost of each launch, such as that of reading the checkpoint from the store."""


@dataclass(frozen=True, slots=True)
class Move:
    """The cost and the time that copying the checkpoint from one region to another adds to a launch."""

    usd: float = 0.0
    hours: float = 0.0


NO_MOVE = Move()


@dataclass(frozen=True, slots=True)
class JobState:
    """All that the policy knows about a job at one moment."""

    work_left_h: float
    time_left_h: float
    interval_h: float
    """The longest time that may pass before the policy is asked again."""
    rentals: tuple[Rental, ...]
    running: Rental | None = None
    cold_left_h: float = 0.0
    """How long the running machine still needs before it makes progress."""
    region: str | None = None
    """The region that holds the checkpoint."""
    moves: Mapping[tuple[str | None, str], Move] = field(default_factory=dict)
    rework_h: float = 0.0
    """The most work that one preemption can undo."""
    reserve_h: float = 0.0
    """Time that is reserved because the last resort, an on-demand machine, may itself be slow to start."""
    contingency_h: float = 0.0
    """More time that is reserved for unforeseen trouble. A preemption may use it, but a voluntary wait may not."""
    overlaps: bool = False
    """Whether the running machine works on until the next is ready, so that a move costs money but no time."""

    def move(self, source: str | None, target: str) -> Move:
        return self.moves.get((source, target), NO_MOVE)

    def delay_h(self, rental: Rental) -> float:
        """Returns how long after launching `rental` now the job would make progress."""
        return rental.cold_start_h + self.move(self.region, rental.region).hours


@dataclass(frozen=True, slots=True)
class Decision:
    """Try each launch in turn; the first that succeeds replaces the running machine.

    If none succeeds, the running machine is kept unless `release` is set.
    """

    launches: tuple[Rental, ...] = ()
    release: bool = False
    forced: bool = False
    """Whether the deadline left no choice."""
