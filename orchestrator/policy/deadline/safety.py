"""The deadline's guarantee: take only steps after which on-demand could still finish in time.

No forecast is used here, so no forecast can miss a deadline.
"""

from math import inf

from orchestrator.policy.deadline.standing import Decision, Rental, Standing

_ROUNDING_H = 1e-9


def finish_h(now: Standing, rental: Rental) -> float:
    """How long the job would take on `rental` if nothing went wrong."""
    return _cold_h(now, rental) + now.work_left_h / rental.speed


def slack_h(now: Standing) -> float:
    """How long the job could stand still before on-demand had to take over."""
    return now.time_left_h - _rescue_h(now, now.region, now.work_left_h)


def can_wait(now: Standing) -> bool:
    """Whether the job can do without a machine until the next decision."""
    return slack_h(now) - now.doubt_h >= now.interval_h - _ROUNDING_H


def is_safe(now: Standing, rental: Rental) -> bool:
    """Whether the deadline holds if the job runs on `rental` and loses it at the worst moment."""
    if not rental.spot and finish_h(now, rental) <= now.time_left_h + _ROUNDING_H:
        return True
    cold_h = _cold_h(now, rental)
    committed_h = max(cold_h, now.interval_h)
    work_h = now.work_left_h - (committed_h - cold_h) * rental.speed
    if rental.spot:
        work_h += now.rework_h
    # The worst moment is the end of the cold start or, on a slow machine, of the interval.
    needed_h = max(
        cold_h + _rescue_h(now, rental.region, now.work_left_h),
        committed_h + _rescue_h(now, rental.region, work_h),
    )
    return needed_h <= now.time_left_h + _ROUNDING_H


def last_resort(now: Standing) -> Decision:
    """The cheapest on-demand machine that finishes in time; failing that, the earliest finish."""

    def rank(rental: Rental) -> tuple[float, float]:
        hours = finish_h(now, rental)
        move_usd = now.move(now.region, rental.region).usd
        entry_usd = 0.0 if rental is now.running else rental.launch_usd + move_usd
        late_h = max(0.0, hours - now.time_left_h - _ROUNDING_H)
        return late_h, hours * rental.usd_per_hour + entry_usd

    ranked = sorted((rental for rental in now.rentals if not rental.spot), key=rank)
    if now.running is None:
        # Any machine beats none, should every on-demand launch be refused.
        spot = sorted((rental for rental in now.rentals if rental.spot), key=rank)
        return Decision((*ranked, *spot), forced=True)
    kept = rank(now.running)
    if now.running.spot:
        # A spot machine that might finish in time yields only to one that surely does.
        kept = (kept[0], inf)
    return Decision(tuple(rental for rental in ranked if rank(rental) < kept), forced=True)


def _cold_h(now: Standing, rental: Rental) -> float:
    return now.cold_left_h if rental is now.running else now.delay_h(rental)


def _rescue_h(now: Standing, region: str | None, work_h: float) -> float:
    return now.reserve_h + min(
        (
            rental.cold_start_h + now.move(region, rental.region).hours + work_h / rental.speed
            for rental in now.rentals
            if not rental.spot
        ),
        default=inf,
    )
