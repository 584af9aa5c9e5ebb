"""Models how each provider's spot price moves while a machine runs, and records the prices that a machine has had."""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.runs.records.machines import PRICE_MARGIN, Machine, PriceSpan
from orchestrator.runs.records.offers import Offer

_ON_DEMAND_OVER_SPOT = 5.0  # This ratio is assumed if the same machine has no listed on-demand price.
_SPANS_KEPT = 48


@dataclass(frozen=True)
class PriceMovement:
    """Describes how one provider's spot price changes."""

    min_interval_s: float  # The price stays the same for at least this long between changes.
    capped: bool = False  # The provider accepts a maximum price, and preempts the machine rather than charge more.


# Without a cap, a spot price can rise to the on-demand price. OCI is absent because its spot discount is fixed.
MOVEMENTS = {
    "aws": PriceMovement(900.0, capped=True),
    "azure": PriceMovement(86400.0),
    "gcp": PriceMovement(86400.0),
    "nebius": PriceMovement(900.0),
    "primeintellect": PriceMovement(900.0),
    "verda": PriceMovement(86400.0),
}


def movement_of(offer: Offer) -> PriceMovement | None:
    """Returns how the offer's price moves, or None if the price stays as it was when the machine was rented."""
    return MOVEMENTS.get(offer.provider) if offer.spot else None


def with_ceiling(offer: Offer, on_demand_usd_per_hour: float | None = None) -> Offer:
    """Returns the offer with `max_usd_per_hour` set to the most that its price can rise to once it is rented."""
    if (movement := movement_of(offer)) is None:
        return offer
    ceiling = offer.usd_per_hour * PRICE_MARGIN
    if not movement.capped:
        ceiling = max(
            ceiling, on_demand_usd_per_hour or offer.max_usd_per_hour or offer.usd_per_hour * _ON_DEMAND_OVER_SPOT
        )
    return offer if ceiling == offer.max_usd_per_hour else offer.replace(max_usd_per_hour=ceiling)


def with_reading(machine: Machine, usd_per_hour: float, at: float) -> Machine:
    """Returns the machine, updated with the price that its provider named at the time `at`.

    Two readings that are no more than `min_interval_s` apart have at most one change between them. After a longer gap
    the price may have been anything up to its ceiling, and the new price span records that.
    """
    offer, since = machine.offer, machine.priced_until
    if (movement := movement_of(offer)) is None:
        return machine.replace(priced=True, offer=offer.replace(usd_per_hour=usd_per_hour))
    if machine.price_spans and at < since:  # A later reading has already been recorded.
        return machine
    ceiling = offer.max_usd_per_hour  # A machine that the first release rented has no ceiling, and is not given one.
    if movement.capped and ceiling:  # The market price may be above the cap, but the machine never pays more.
        usd_per_hour = min(usd_per_hour, ceiling)
    ceiling = ceiling and max(ceiling, usd_per_hour)
    watched = at - since <= movement.min_interval_s
    span = PriceSpan(
        until=max(at, since),
        usd_per_hour=(offer.usd_per_hour + usd_per_hour) / 2,
        max_usd_per_hour=ceiling if ceiling and not watched else max(offer.usd_per_hour, usd_per_hour),
        watched=watched,
    )
    offer = offer.replace(usd_per_hour=usd_per_hour, max_usd_per_hour=ceiling)
    return _with_span(machine, span).replace(priced=True, offer=offer)


def with_history(machine: Machine, history: Sequence[tuple[float, float]], at: float) -> Machine:
    """Returns the machine with its exact prices up to `at`, from the provider's list of (start time, price)."""
    for (_, market_price), until in zip(history, [*(began_at for began_at, _ in history[1:]), at], strict=True):
        if (until := min(until, at)) > machine.priced_until:
            price = min(
                market_price, machine.offer.max_usd_per_hour or market_price
            )  # A capped machine never pays more.
            machine = _with_span(machine, PriceSpan(until=until, usd_per_hour=price, max_usd_per_hour=price))
            machine = machine.replace(priced=True, offer=machine.offer.replace(usd_per_hour=price))
    return machine


def _with_span(machine: Machine, span: PriceSpan) -> Machine:
    """Appends a price span, or extends the last span if that has the same prices."""
    spans = machine.price_spans
    spans = (*spans[:-1], span) if spans and spans[-1].replace(until=span.until) == span else (*spans, span)
    if len(spans) > _SPANS_KEPT:
        spans = (_merge_spans(machine.began_at, *spans[:2]), *spans[2:])
    return machine.replace(price_spans=spans)


def _merge_spans(began_at: float, first: PriceSpan, second: PriceSpan) -> PriceSpan:
    """Returns one span that costs as much as both, which keeps the record of a long-lived machine small."""
    share = max(0.0, first.until - began_at) / max(second.until - began_at, 1e-9)
    return PriceSpan(
        until=second.until,
        usd_per_hour=share * first.usd_per_hour + (1 - share) * second.usd_per_hour,
        max_usd_per_hour=share * first.max_usd_per_hour + (1 - share) * second.max_usd_per_hour,
        watched=first.watched and second.watched,
    )
