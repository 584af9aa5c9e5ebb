"""A machine as a run's journal records it, with its phases, and what its provider can report about it."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Literal, NamedTuple, Self

from orchestrator.runs.records.codec import Value, or_fallback, stored_as
from orchestrator.runs.records.offers import Offer

PRICE_MARGIN = 1.25  # A machine that costs more than this many times its listed price is released.


class PriceSpan(Value):
    """A spot machine's price over a period that begins where the previous span ends, or at the machine's start."""

    until: float
    usd_per_hour: float  # This is the best estimate.
    max_usd_per_hour: float  # The price cannot have been higher than this.
    watched: bool = True  # The readings were close enough together to have seen every price.


class MachinePhase(Enum):
    """Where a machine is between its request and its end. The methods at the end of `Machine` are the transitions."""

    REQUESTED = auto()  # It is in the journal, and its launch is under way.
    QUEUED = auto()  # It is a job at a cluster, and has no allocation now. It costs nothing.
    STARTING = auto()  # The provider has created it, and it is being set up.
    RUNNING = auto()  # Its launch is over, and it exists.
    UNCONFIRMED = auto()  # Its launch got no answer, so it may exist already or appear later.
    REFUSED = auto()  # The provider made nothing. Its listing is still checked once.
    RELEASING = auto()  # Its deletion is retried until the provider's listing confirms it.
    GONE = auto()  # The provider's listing has confirmed its deletion.
    TRANSFERRED = auto()  # Another run has taken it over.


class Machine(Value):
    """A machine or a cluster. It is recorded in the journal before the provider is asked for it."""

    name: str  # It has only lower-case letters, digits and '-', and starts with the store's machine prefix.
    offer: Offer
    role: Annotated[Literal["worker", "supervisor"], or_fallback("worker")] = "worker"
    disk_gb: int = 0
    handle: dict[str, str] = {}  # With this, any computer can find the machine at its provider.
    requested_at: float
    expires_at: float | None = None  # Its allowance ends at this time.
    # The worker has been asked to accept this earlier end of the allowance, and has not confirmed yet.
    cut_to: float | None = None
    cuts: int = 0  # This counts how often the worker has been asked to accept an earlier end.
    # This is set as soon as the launch sees the machine, which may be long before the launch returns.
    created_at: float | None = None
    # This is None until the launch has returned, and stays so if nothing was created.
    billed_from: float | None = None
    billed_until: float | None = None
    # If nobody saw the machine go, this is the latest time at which it can have existed.
    gone_by: float | None = None
    answered: bool = False  # Its launch has returned, successfully or not.
    # A create request that got no answer may still take effect until this time.
    unconfirmed_until: Annotated[float | None, stored_as("doubt_until")] = None
    # This is False until the provider has been asked for the real price, which `offer` then holds if one was given.
    priced: bool = True
    # These are the past spot prices. After the last span, the price of `offer` applies.
    price_spans: tuple[PriceSpan, ...] = ()
    # Its disk was deleted at this time. It is set only if the disk outlasted the machine.
    disk_until: float | None = None
    # A job at a cluster has had no allocation since this time. Its allowance stands still meanwhile.
    queued_at: float | None = None
    queued_s: float = 0.0  # It waited this long in all before its allocations so far.
    queue_reason: str = ""  # The cluster last gave this reason for the wait.
    releasing: bool = False
    gone_at: float | None = None  # The provider's listing confirmed the deletion at this time.
    passed_to: str | None = None  # This names the run that took the machine over and is responsible for it.

    @property
    def began_at(self) -> float:
        """The start of its billing. Until the provider says otherwise, that is the time of the request."""
        return self.billed_from or self.created_at or self.requested_at

    @property
    def max_usd_per_hour(self) -> float:
        """The highest price that it can have from now on, without its disks and addresses.

        Until the provider has named the real price, a margin is added to the listed one.
        """
        return self.offer.max_usd_per_hour or self.offer.usd_per_hour * (1.0 if self.priced else PRICE_MARGIN)

    @property
    def priced_until(self) -> float:
        """The time up to which its spot price is known."""
        return self.price_spans[-1].until if self.price_spans else self.began_at

    def has_expired(self, now: float) -> bool:
        return self.expires_at is not None and self.allowance_time(now) >= self.expires_at

    def allowance_time(self, now: float) -> float:
        """Returns the time up to which its allowance has been used, which does not advance in a queue."""
        return min(now, self.queued_at or now)

    @property
    def phase(self) -> MachinePhase:
        """The phase follows from the stored fields, so the records of every version have one."""
        if self.gone_at is not None:
            return MachinePhase.TRANSFERRED if self.passed_to else MachinePhase.GONE
        if self.releasing:
            return MachinePhase.RELEASING
        is_queued = self.queued_at is not None and self.launch_phase is MachinePhase.RUNNING
        return MachinePhase.QUEUED if is_queued else self.launch_phase

    @property
    def launch_phase(self) -> MachinePhase:
        """The phase that its launch has reached.

        A release does not stop a launch, which may still create the machine.
        """
        if not self.answered:
            if self.created_at is not None or self.billed_from is not None:
                return MachinePhase.STARTING
            return MachinePhase.REQUESTED
        if self.billed_from is not None:
            return MachinePhase.RUNNING
        return MachinePhase.REFUSED if self.unconfirmed_until is None else MachinePhase.UNCONFIRMED

    @property
    def is_live(self) -> bool:
        """Whether the run is still responsible for it, because it is neither confirmed gone nor transferred."""
        return self.gone_at is None

    @property
    def may_exist(self) -> bool:
        return self.is_live and self.launch_phase is not MachinePhase.REFUSED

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
        """The result of its launch will never arrive, and the launch may still take effect up to `until`."""
        return self.replace(answered=True, unconfirmed_until=until)

    def with_waits(self, queued_s: float, queued_at: float | None) -> Self:
        """Its job has got an allocation or lost one. The allowance ends later by the time that the job has waited."""
        return self.replace(
            expires_at=self.expires_at and self.expires_at + queued_s - self.queued_s,
            queued_s=queued_s,
            queued_at=queued_at,
            queue_reason=self.queue_reason if queued_at == self.queued_at else "",
        )

    def release_begun(self) -> Self:
        return self.replace(releasing=True)

    def billing_ended(self, at: float, *, at_latest: float | None = None) -> Self:
        """It has stopped costing money. `at_latest` is given where nobody saw that happen, and `at` is a guess."""
        return self.replace(billed_from=self.began_at, billed_until=at, gone_by=at_latest)

    def confirmed_gone(self, at: float) -> Self:
        return self.replace(gone_at=at)

    def transferred_to(self, run: str, at: float) -> Self:
        """Another run pays for it from `at` on. That run's journal records the same moment with `taken_over`."""
        return self.replace(billed_until=at, gone_at=at, passed_to=run)

    def taken_over(self, at: float) -> Self:
        """This run has received it from another run, and pays for it from `at` on."""
        return self.replace(requested_at=at, created_at=at, billed_from=at)

    def with_allowance(self, expires_at: float | None) -> Self:
        """Its allowance is set or extended, or a requested cut is confirmed or withdrawn."""
        return self.replace(expires_at=expires_at, cut_to=None)

    def cut_requested(self, expires_at: float) -> Self:
        """Its worker is asked to give up the end of its allowance. The old end counts until the worker confirms."""
        return self.replace(cut_to=expires_at, cuts=self.cuts + 1)


class Presence(Enum):
    """What a probe of a machine has found."""

    WORKING = auto()  # It answers, and its job has not been seen to end.
    IDLE = auto()  # It answers, and its job has ended.
    UNREACHABLE = auto()  # It does not answer, although it is listed as running or the listing failed.
    STOPPED = auto()  # It is listed, but it or one of its nodes has exited, is paused or is missing.
    GONE = auto()  # The provider does not list it.
    QUEUED = auto()  # It is a job that waits for an allocation.
    CANCELLED = auto()  # It is a job that someone has cancelled at its cluster.


class Sighting(NamedTuple):
    """A presence, with the provider's own words on why the machine waits or why its job has ended."""

    presence: Presence
    reason: str = ""


@dataclass(frozen=True)
class Timeouts:
    """How often the supervisor polls, and how long it waits. Each provider has its own values."""

    tick_s: float = 1.0
    heartbeat_s: float = 6.0
    # The supervisor waits this long after a new heartbeat before it polls again, since each poll is a paid request.
    listen_after_s: float = 5.0
    cancel_every_s: float = 10.0  # The supervisor polls this often for a request to cancel.
    # A machine is probed after this long without a heartbeat, and then again at this interval.
    probe_after_s: float = 8.0
    lost_after_s: float = 90.0  # A machine that is listed but unreachable counts as lost after this long.
    # A machine with no supervisor deletes itself within this long after its job ends.
    self_removal_s: float = 300.0
    unconfirmed_s: float = 300.0  # A create request that got no answer may take effect for this long.
