"""The deadline policy's one decision: keep the machine, wait, or try these launches in order.

Every choice is priced in dollars per hour. Waiting costs the value of the progress forgone. A
machine costs its price plus its start and its move, spread over the life that it can expect.
`safety` has the last word on each.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.policy.deadline.capacity import Beliefs, Outlook
from orchestrator.policy.deadline.safety import can_wait, is_safe, last_resort
from orchestrator.policy.deadline.standing import Decision, Rental, Standing
from orchestrator.policy.deadline.value import progress_usd_per_hour

MOVE_KEPT = 0.25  # The share of a move that outlives its machine: the next may start in the same region.
RESTARTS_PER_LOSS = 2  # Losing a machine that was moved to by choice costs about this many cold starts.
PATIENCE = 1.5  # Weighs the chance that a better zone returns.


@dataclass(frozen=True, slots=True)
class _Bid:
    rental: Rental
    outlook: Outlook
    hourly_usd: float  # The price, plus the progress forgone by being slow.
    start_usd: float
    move_usd: float
    loss_usd: float  # What a preemption adds, apart from the next start.

    def rate(self, life_h: float | None = None) -> float:
        once_usd = self.start_usd + self.move_usd + self.loss_usd * self.outlook.death_chance
        return self.hourly_usd + once_usd / (life_h or self.outlook.life_h)

    @property
    def deaths_per_h(self) -> float:
        return self.outlook.death_chance / self.outlook.life_h


def choose(now: Standing, beliefs: Beliefs) -> Decision:
    """What to do until the next decision."""
    if now.time_left_h <= 0 or all(rental.spot for rental in now.rentals):
        return last_resort(now)
    if now.running and not is_safe(now, now.running):
        return last_resort(now)
    outlooks = beliefs.outlooks(now.work_left_h, now.interval_h)
    value = progress_usd_per_hour(now, outlooks)
    bids = sorted((_bid(now, rental, outlooks, value) for rental in now.rentals), key=_Bid.rate)
    if now.running:
        return _keep_or_move(now, _bid(now, now.running, outlooks, value), bids, value)
    if can_wait(now):
        # Nothing better than the best zone can turn up, so waiting is never preferred to it.
        bar = max(value, bids[0].rate()) if bids[0].rental.spot else value
        worthwhile = (b for b in bids if b.rate() <= bar and b.rate() + _regret(now, b, bids, value) <= bar)
        return Decision(tuple(bid.rental for bid in worthwhile if is_safe(now, bid.rental)))
    ceiling = min(bid.rate() for bid in bids if not bid.rental.spot)
    spot = [bid.rental for bid in bids if bid.rate() < ceiling and is_safe(now, bid.rental)]
    return Decision((*spot, *(rental for rental in last_resort(now).launches if rental not in spot)), forced=True)


def _keep_or_move(now: Standing, held: _Bid, bids: Sequence[_Bid], value: float) -> Decision:
    held_rate = held.hourly_usd + (held.start_usd + held.loss_usd) * held.deaths_per_h

    def repays(bid: _Bid) -> bool:
        rate = bid.rate() + RESTARTS_PER_LOSS * held.start_usd * bid.deaths_per_h
        if now.overlaps:
            rate += (bid.rental.usd_per_hour - value * bid.rental.speed) * bid.rental.cold_start_h / bid.outlook.life_h
        return rate < held_rate and rate + _regret(now, bid, bids, value) < held_rate

    cheaper = (bid.rental for bid in bids if bid.hourly_usd < held.hourly_usd and repays(bid))
    too_dear = held.hourly_usd > value + held.start_usd / held.outlook.life_h
    return Decision(tuple(rental for rental in cheaper if is_safe(now, rental)), release=too_dear and can_wait(now))


def _bid(now: Standing, rental: Rental, outlooks: Sequence[Outlook], value: float) -> _Bid:
    move = now.move(now.region, rental.region)
    move_usd = move.usd + value * rental.speed * move.hours
    sure = Outlook(1.0, now.work_left_h, 0.0, now.work_left_h, 0.0, 0.0, 0.0)
    return _Bid(
        rental,
        outlooks[rental.zone] if rental.spot else sure,
        hourly_usd=rental.usd_per_hour + value * (1 - rental.speed),
        start_usd=rental.launch_usd + value * rental.speed * rental.cold_start_h,
        move_usd=move_usd,
        loss_usd=value * now.rework_h / 2 - MOVE_KEPT * move_usd,
    )


def _regret(now: Standing, bid: _Bid, bids: Sequence[_Bid], value: float) -> float:
    """What holding off on `bid` may save, per hour, because a better zone returns meanwhile."""
    rate, usd, none_yet = bid.rate(), 0.0, 1.0
    for better in bids:
        if better is bid:
            break
        if not better.rental.spot or better.rental is now.running:
            continue
        life_h, move = better.outlook.fresh_life_h, now.move(bid.rental.region, better.rental.region)
        staying_usd = (rate - better.rate(life_h)) * life_h
        detour_usd = bid.start_usd + bid.move_usd + move.usd + value * move.hours - better.move_usd
        if (loss_usd := min(staying_usd, detour_usd)) > 0:
            usd += none_yet * better.outlook.return_chance * loss_usd
            none_yet *= 1 - better.outlook.return_chance
    return PATIENCE * usd / now.interval_h
