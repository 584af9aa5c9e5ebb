"""What the deadline policy is told and what it answers. Nothing here can hold the future."""

from collections.abc import Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, slots=True)
class Rental:
    """One way to rent a machine, at its last listed price."""

    zone: int
    """The row of `Beliefs` that describes its spot capacity."""
    region: str
    spot: bool
    usd_per_hour: float
    cold_start_h: float
    speed: float = 1.0
    """Hours of the job's work that it does in an hour."""
    launch_usd: float = 0.0
    """Paid at every launch, such as for reading the checkpoint out of its store."""


@dataclass(frozen=True, slots=True)
class Move:
    """What carrying the checkpoint from one region to another adds to a launch."""

    usd: float = 0.0
    hours: float = 0.0


NO_MOVE = Move()


@dataclass(frozen=True, slots=True)
class Standing:
    """A job at one moment."""

    work_left_h: float
    time_left_h: float
    interval_h: float
    """The longest that may pass before the policy is asked again."""
    rentals: tuple[Rental, ...]
    running: Rental | None = None
    cold_left_h: float = 0.0
    """How long the running machine still needs before it makes progress."""
    region: str | None = None
    """Where the checkpoint is."""
    moves: Mapping[tuple[str | None, str], Move] = field(default_factory=dict)
    rework_h: float = 0.0
    """The most work that one preemption can undo."""
    reserve_h: float = 0.0
    """Time kept in hand because the last resort, on-demand, may itself be slow to come."""
    doubt_h: float = 0.0
    """More time kept in hand, for trouble that nothing has shown yet. A preemption may take it, but no wait."""
    overlaps: bool = False
    """On a move the running machine works on until the next is ready, so the start costs money and no time."""

    def move(self, source: str | None, target: str) -> Move:
        return self.moves.get((source, target), NO_MOVE)

    def delay_h(self, rental: Rental) -> float:
        """How long after launching `rental` now the job would make progress."""
        return rental.cold_start_h + self.move(self.region, rental.region).hours


@dataclass(frozen=True, slots=True)
class Decision:
    """Try each launch in turn; the first that succeeds replaces the running machine.

    If none succeeds, the running machine is kept unless `release` is set.
    """

    launches: tuple[Rental, ...] = ()
    release: bool = False
    forced: bool = False
    """The deadline left no choice."""
