"""A machine on a run's books, and what its provider can say of it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Literal, Self

from orchestrator.runs.records.codec import Value, or_else, stored_as
from orchestrator.runs.records.offers import Offer

PRICE_MARGIN = 1.25  # A machine that costs more than this many times its listed price is released.


class PriceSpan(Value):
    """What a spot machine cost from the end of the span before, or from its start, up to a reading of its price."""

    until: float
    usd_per_hour: float  # The best guess.
    max_usd_per_hour: float  # The most that it can have been.
    watched: bool = True  # The readings were close enough together to have seen every price.


class MachinePhase(Enum):
    """Where a machine stands between its request and its end. docs/architecture/supervisor.md draws the transitions."""

    REQUESTED = auto()  # It is in the journal, and its launch is under way.
    QUEUED = auto()  # The same, at a provider that makes it wait in a queue. It costs nothing yet.
    STARTING = auto()  # The provider has created it, and it is being set up.
    RUNNING = auto()  # Its launch is over, and it exists.
    UNCONFIRMED = auto()  # Its launch got no answer, so it may exist or come to.
    REFUSED = auto()  # The provider made nothing. Its listing is still checked once.
    RELEASING = auto()  # Its deletion is retried until the provider's listing confirms it.
    GONE = auto()
    TRANSFERRED = auto()  # Another run has taken it over.


class Machine(Value):
    """A rented machine or cluster, recorded before it is asked for."""

    name: str  # Lower-case letters, digits and '-'; starts with the store's machine prefix.
    offer: Offer
    role: Annotated[Literal["worker", "supervisor"], or_else("worker")] = "worker"
    disk_gb: int = 0
    handle: dict[str, str] = {}  # What any computer needs to find it at the provider.
    requested_at: float
    expires_at: float | None = None  # The end of its allowance.
    cut_to: float | None = None  # An earlier end, which counts once its worker has confirmed it.
    cuts: int = 0  # How many it has been asked for.
    created_at: float | None = None  # As soon as its launch has seen it, which may be long before that answers.
    billed_from: float | None = None  # None while the launch has not answered, or if nothing was made.
    billed_until: float | None = None
    gone_by: float | None = None  # The latest that it can have lasted, where nobody saw it go.
    answered: bool = False  # Its launch has ended, one way or the other.
    unconfirmed_until: Annotated[float | None, stored_as("doubt_until")] = (
        None  # An unanswered create may still take effect until then.
    )
    priced: bool = True  # False until its provider has been asked. Then `offer` has the price that it named, if any.
    price_spans: tuple[PriceSpan, ...] = ()  # Of a price that moves. After the last, the price is that of `offer`.
    disk_until: float | None = None  # When its disk was deleted, if that was billed for longer than the machine.
    releasing: bool = False
    gone_at: float | None = None  # When the provider's own listing confirmed it.
    passed_to: str | None = None  # The run that took it over, and answers for it now.

    @property
    def began_at(self) -> float:
        """Until the provider says otherwise, a machine counts from the moment that it was asked for."""
        return self.billed_from or self.created_at or self.requested_at

    @property
    def max_usd_per_hour(self) -> float:
        """The most that it can cost from now on, without its extras. An unconfirmed price may exceed its listing."""
        return self.offer.max_usd_per_hour or self.offer.usd_per_hour * (1.0 if self.priced else PRICE_MARGIN)

    @property
    def priced_until(self) -> float:
        """The time up to which its moving price has been read."""
        return self.price_spans[-1].until if self.price_spans else self.began_at

    def has_expired(self, now: float) -> bool:
        return self.expires_at is not None and now >= self.expires_at

    @property
    def phase(self) -> MachinePhase:
        """The phase follows from the stored fields, so the records of every version have one."""
        if self.gone_at is not None:
            return MachinePhase.TRANSFERRED if self.passed_to else MachinePhase.GONE
        return MachinePhase.RELEASING if self.releasing else self.launch_phase

    @property
    def launch_phase(self) -> MachinePhase:
        """The phase that its launch has reached. A release does not end a launch, which may still create it."""
        if not self.answered:
            if self.created_at is not None or self.billed_from is not None:
                return MachinePhase.STARTING
            return MachinePhase.QUEUED if self.offer.capabilities.queued else MachinePhase.REQUESTED
        if self.billed_from is not None:
            return MachinePhase.RUNNING
        return MachinePhase.REFUSED if self.unconfirmed_until is None else MachinePhase.UNCONFIRMED

    @property
    def may_exist(self) -> bool:
        return self.gone_at is None and self.launch_phase is not MachinePhase.REFUSED

    @property
    def is_ending(self) -> bool:
        """Whether the run has let go of it, so that no attempt can use it again."""
        return self.phase in (MachinePhase.RELEASING, MachinePhase.GONE, MachinePhase.TRANSFERRED)

    # Each of the following is one transition, and returns the machine as it is afterwards.

    def created(self, at: float) -> Self:
        """Its launch has seen it at the provider."""
        return self.replace(created_at=at)

    def launched(self, billed_from: float, handle: Mapping[str, str] = {}) -> Self:
        """Its launch has succeeded, or a heartbeat has proved that an unanswered one took effect."""
        return self.replace(
            answered=True, billed_from=billed_from, handle={**self.handle, **handle}, unconfirmed_until=None
        )

    def launch_failed(self, billed_from: float | None) -> Self:
        """Its launch has ended in an error. `billed_from` is set if the error says that a machine was made."""
        return self.replace(answered=True, billed_from=billed_from or self.billed_from or self.created_at)

    def left_unconfirmed(self, until: float) -> Self:
        """Nobody will hear the end of its launch, which may take effect until that time."""
        return self.replace(answered=True, unconfirmed_until=until)

    def release_begun(self) -> Self:
        return self.replace(releasing=True)

    def billing_ended(self, at: float, *, at_latest: float | None = None) -> Self:
        """It has stopped costing money. `at_latest` is given where nobody saw that happen, and `at` is a guess."""
        return self.replace(billed_from=self.began_at, billed_until=at, gone_by=at_latest)

    def confirmed_gone(self, at: float) -> Self:
        return self.replace(gone_at=at)

    def transferred_to(self, run: str, at: float) -> Self:
        """Another run pays for it from now on. `taken_over` is the same moment in that run's journal."""
        return self.replace(billed_until=at, gone_at=at, passed_to=run)

    def taken_over(self, at: float) -> Self:
        return self.replace(requested_at=at, created_at=at, billed_from=at)

    def with_allowance(self, expires_at: float | None) -> Self:
        """Its allowance is set, extended, or settled after a cut."""
        return self.replace(expires_at=expires_at, cut_to=None)

    def cut_requested(self, expires_at: float) -> Self:
        """Its worker is asked to give up the end of its allowance. The old end counts until the worker confirms."""
        return self.replace(cut_to=expires_at, cuts=self.cuts + 1)


class Presence(Enum):
    WORKING = auto()  # It answers, and its job has not been seen to end.
    IDLE = auto()  # It answers, and its job has ended.
    UNREACHABLE = auto()  # Listed as running, or the listing failed; it does not answer.
    STOPPED = auto()  # Listed, and it or one of its nodes is exited, paused or missing.
    GONE = auto()  # The provider's listing does not have it.


@dataclass(frozen=True)
class Timeouts:
    """How often the supervisor looks, and how long it waits, with this provider."""

    tick_s: float = 1.0
    heartbeat_s: float = 6.0
    listen_after_s: float = 5.0  # From a new heartbeat to the next look for one. Each look is a paid request.
    cancel_every_s: float = 10.0  # Between looks for a request to cancel.
    probe_after_s: float = 8.0  # Of silence; also the time between probes.
    lost_after_s: float = 90.0  # Of silence from a machine that is listed but unreachable.
    self_removal_s: float = 300.0  # From the end of its job until a machine with no supervisor is gone.
    unconfirmed_s: float = 300.0  # How long an unanswered create may still take effect.
