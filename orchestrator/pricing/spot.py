"""How each provider's spot price moves while a machine runs, and how high it can go."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.runs.records.machines import PRICE_MARGIN, Machine, PriceSpan
from orchestrator.runs.records.offers import Offer

_ON_DEMAND_OVER_SPOT = 5.0  # This is assumed where no on-demand price is listed for the same machine.
_SPANS_KEPT = 48


@dataclass(frozen=True)
class Movement:
    stands_s: float  # A price stands for at least this long.
    capped: bool = False  # The provider takes a maximum price, and preempts the machine in place of charging more.


# Without a cap, a spot price can rise to the on-demand price. OCI's is a fixed discount.
MOVEMENTS = {
    "aws": Movement(900.0, capped=True),
    "azure": Movement(86400.0),
    "gcp": Movement(86400.0),
    "nebius": Movement(900.0),
    "primeintellect": Movement(900.0),
    "verda": Movement(86400.0),
}


def movement_of(offer: Offer) -> Movement | None:
    """Returns None for a price that stays as it was when the machine was rented."""
    return MOVEMENTS.get(offer.provider) if offer.spot else None


def with_ceiling(offer: Offer, on_demand_usd_per_hour: float | None = None) -> Offer:
    """Returns an offer that is not yet rented, with the most that its price can rise to once it is."""
    if (movement := movement_of(offer)) is None:
        return offer
    most = offer.usd_per_hour * PRICE_MARGIN
    if not movement.capped:
        most = max(most, on_demand_usd_per_hour or offer.max_usd_per_hour or offer.usd_per_hour * _ON_DEMAND_OVER_SPOT)
    return offer if most == offer.max_usd_per_hour else offer.replace(max_usd_per_hour=most)


def with_reading(machine: Machine, usd_per_hour: float, at: float) -> Machine:
    """Returns the machine with the price that its provider named at this time.

    Two readings that are closer together than a price stands have at most one change between them. After a longer gap
    the price may have been anything up to its ceiling, and the span records that.
    """
    offer, since = machine.offer, machine.priced_until
    if (movement := movement_of(offer)) is None:
        return machine.replace(priced=True, offer=offer.replace(usd_per_hour=usd_per_hour))
    if machine.price_spans and at < since:  # A later reading was booked first.
        return machine
    ceiling = offer.max_usd_per_hour  # A machine that 0.1.0 rented has none, and keeps the terms that it began with.
    if movement.capped and ceiling:  # The market may have passed the cap, but the machine has not.
        usd_per_hour = min(usd_per_hour, ceiling)
    ceiling = ceiling and max(ceiling, usd_per_hour)
    watched = at - since <= movement.stands_s
    span = PriceSpan(
        until=max(at, since),
        usd_per_hour=(offer.usd_per_hour + usd_per_hour) / 2,
        max_usd_per_hour=ceiling if ceiling and not watched else max(offer.usd_per_hour, usd_per_hour),
        watched=watched,
    )
    offer = offer.replace(usd_per_hour=usd_per_hour, max_usd_per_hour=ceiling)
    return _with_span(machine, span).replace(priced=True, offer=offer)


def with_history(machine: Machine, history: Sequence[tuple[float, float]], at: float) -> Machine:
    """Returns the machine with the provider's own record of when each price began, which leaves no doubt up to `at`."""
    for (_, listed), until in zip(history, [*(began_at for began_at, _ in history[1:]), at], strict=True):
        if (until := min(until, at)) > machine.priced_until:
            price = min(listed, machine.offer.max_usd_per_hour or listed)  # A capped machine never pays more.
            machine = _with_span(machine, PriceSpan(until=until, usd_per_hour=price, max_usd_per_hour=price))
            machine = machine.replace(priced=True, offer=machine.offer.replace(usd_per_hour=price))
    return machine


def _with_span(machine: Machine, span: PriceSpan) -> Machine:
    spans = machine.price_spans
    spans = (*spans[:-1], span) if spans and spans[-1].replace(until=span.until) == span else (*spans, span)
    if len(spans) > _SPANS_KEPT:
        spans = (_merged(machine.began_at, *spans[:2]), *spans[2:])
    return machine.replace(price_spans=spans)


def _merged(began_at: float, first: PriceSpan, second: PriceSpan) -> PriceSpan:
    """Returns one span that costs as much as both, which keeps the record of a long-lived machine small."""
    share = max(0.0, first.until - began_at) / max(second.until - began_at, 1e-9)
    return PriceSpan(
        until=second.until,
        usd_per_hour=share * first.usd_per_hour + (1 - share) * second.usd_per_hour,
        max_usd_per_hour=share * first.max_usd_per_hour + (1 - share) * second.max_usd_per_hour,
        watched=first.watched and second.watched,
    )
