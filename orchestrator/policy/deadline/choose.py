"""The deadline policy's one decision: keep the running machine, wait, or try these launches in order.

Every choice is priced in dollars per hour. Waiting costs the value of the progress that is not made (see value.py). A
machine costs its price, plus the cost of its start and of moving the checkpoint to it, spread over its expected
lifetime. A choice is made only if safety.py finds that the deadline still holds after it.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from orchestrator.policy.deadline.capacity import Beliefs, Outlook
from orchestrator.policy.deadline.job_state import Decision, JobState, Rental
from orchestrator.policy.deadline.safety import can_wait, is_safe, last_resort
from orchestrator.policy.deadline.value import progress_usd_per_hour

# This share of a move's cost is not lost in a preemption, since the next machine may start in the same region.
MOVE_KEPT_SHARE = 0.25
RESTARTS_PER_LOSS = 2  # Losing a machine that was moved to by choice costs about this many cold starts.
REGRET_WEIGHT = 1.5  # This weighs what waiting may save because a better zone regains capacity.


@dataclass(frozen=True, slots=True)
class _RentalCost:
    """What it costs to run on one rental, with lost time counted at the value of progress."""

    rental: Rental
    outlook: Outlook
    hourly_usd: float  # This is the price, plus the value of the progress that a slower machine does not make.
    start_usd: float
    move_usd: float
    loss_usd: float  # A preemption costs this much, apart from the next start.

    def rate(self, lifetime_h: float | None = None) -> float:
        """Returns the total cost per hour, with the one-time costs spread over the machine's lifetime."""
        one_time_usd = self.start_usd + self.move_usd + self.loss_usd * self.outlook.preemption_chance
        return self.hourly_usd + one_time_usd / (lifetime_h or self.outlook.lifetime_h)

    @property
    def preemptions_per_h(self) -> float:
        return self.outlook.preemption_chance / self.outlook.lifetime_h


def choose(job: JobState, beliefs: Beliefs) -> Decision:
    """Decides what to do until the next decision."""
    if job.time_left_h <= 0 or all(rental.spot for rental in job.rentals):
        return last_resort(job)
    if job.running and not is_safe(job, job.running):
        return last_resort(job)
    outlooks = beliefs.outlooks(job.work_left_h, job.interval_h)
    progress_value = progress_usd_per_hour(job, outlooks)
    costs = sorted(
        (_rental_cost(job, rental, outlooks, progress_value) for rental in job.rentals), key=_RentalCost.rate
    )
    if job.running:
        return _keep_or_move(job, _rental_cost(job, job.running, outlooks, progress_value), costs, progress_value)
    if can_wait(job):
        # Nothing better than the best zone can turn up, so waiting is never preferred to it.
        max_rate = max(progress_value, costs[0].rate()) if costs[0].rental.spot else progress_value
        worthwhile = (
            cost
            for cost in costs
            if cost.rate() <= max_rate and cost.rate() + _regret(job, cost, costs, progress_value) <= max_rate
        )
        return Decision(tuple(cost.rental for cost in worthwhile if is_safe(job, cost.rental)))
    on_demand_rate = min(cost.rate() for cost in costs if not cost.rental.spot)
    spot = [cost.rental for cost in costs if cost.rate() < on_demand_rate and is_safe(job, cost.rental)]
    return Decision((*spot, *(rental for rental in last_resort(job).launches if rental not in spot)), forced=True)


def _keep_or_move(job: JobState, current: _RentalCost, costs: Sequence[_RentalCost], progress_value: float) -> Decision:
    """Decides whether to keep the running machine, move to a cheaper one, or release it and wait."""
    current_rate = current.hourly_usd + (current.start_usd + current.loss_usd) * current.preemptions_per_h

    def is_worth_moving(cost: _RentalCost) -> bool:
        rate = cost.rate() + RESTARTS_PER_LOSS * current.start_usd * cost.preemptions_per_h
        if job.overlaps:
            rate += (
                (cost.rental.usd_per_hour - progress_value * cost.rental.speed)
                * cost.rental.cold_start_h
                / cost.outlook.lifetime_h
            )
        return rate < current_rate and rate + _regret(job, cost, costs, progress_value) < current_rate

    cheaper = (cost.rental for cost in costs if cost.hourly_usd < current.hourly_usd and is_worth_moving(cost))
    is_too_expensive = current.hourly_usd > progress_value + current.start_usd / current.outlook.lifetime_h
    return Decision(
        tuple(rental for rental in cheaper if is_safe(job, rental)), release=is_too_expensive and can_wait(job)
    )


def _rental_cost(job: JobState, rental: Rental, outlooks: Sequence[Outlook], progress_value: float) -> _RentalCost:
    move = job.move(job.region, rental.region)
    move_usd = move.usd + progress_value * rental.speed * move.hours
    on_demand_outlook = Outlook(1.0, job.work_left_h, 0.0, job.work_left_h, 0.0, 0.0, 0.0)
    return _RentalCost(
        rental,
        outlooks[rental.zone] if rental.spot else on_demand_outlook,
        hourly_usd=rental.usd_per_hour + progress_value * (1 - rental.speed),
        start_usd=rental.launch_usd + progress_value * rental.speed * rental.cold_start_h,
        move_usd=move_usd,
        loss_usd=progress_value * job.rework_h / 2 - MOVE_KEPT_SHARE * move_usd,
    )


def _regret(job: JobState, cost: _RentalCost, costs: Sequence[_RentalCost], progress_value: float) -> float:
    """Returns what not launching this rental may save per hour, because a better zone regains capacity meanwhile.

    `costs` must be sorted, cheapest first.
    """
    rate, usd, chance_none_returned = cost.rate(), 0.0, 1.0
    for better in costs:
        if better is cost:
            break
        if not better.rental.spot or better.rental is job.running:
            continue
        lifetime_h, move = better.outlook.fresh_lifetime_h, job.move(cost.rental.region, better.rental.region)
        staying_usd = (rate - better.rate(lifetime_h)) * lifetime_h
        detour_usd = cost.start_usd + cost.move_usd + move.usd + progress_value * move.hours - better.move_usd
        if (loss_usd := min(staying_usd, detour_usd)) > 0:
            usd += chance_none_returned * better.outlook.return_chance * loss_usd
            chance_none_returned *= 1 - better.outlook.return_chance
    return REGRET_WEIGHT * usd / job.interval_h
