"""A machine on a run's books, and what its provider can say of it."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Literal

from orchestrator.runs.records.codec import Value, or_else, stored_as
from orchestrator.runs.records.offers import Offer

PRICE_MARGIN = 1.25  # A machine that costs more than this many times its listed price is released.


class PriceSpan(Value):
    """What a spot machine cost from the end of the span before, or from its start, up to a reading of its price."""

    until: float
    usd_per_hour: float  # The best guess.
    max_usd_per_hour: float  # The most that it can have been.
    watched: bool = True  # The readings were close enough together to have seen every price.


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
    def may_exist(self) -> bool:
        refused = self.answered and self.billed_from is None and self.unconfirmed_until is None
        return self.gone_at is None and not refused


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
