"""The deadline's guarantee: take only steps after which an on-demand machine could still finish in time.

No forecast of capacity is used here, so a wrong forecast cannot cause a missed deadline.
"""

from math import inf

from orchestrator.policy.deadline.job_state import Decision, JobState, Rental

_ROUNDING_H = 1e-9


def finish_h(job: JobState, rental: Rental) -> float:
    """Returns how long the job would take on `rental` if nothing went wrong."""
    return _cold_h(job, rental) + job.work_left_h / rental.speed


def slack_h(job: JobState) -> float:
    """Returns how long the job could stand still before an on-demand machine had to take over."""
    return job.time_left_h - _on_demand_finish_h(job, job.region, job.work_left_h)


def can_wait(job: JobState) -> bool:
    """Returns whether the job can do without a machine until the next decision."""
    return slack_h(job) - job.contingency_h >= job.interval_h - _ROUNDING_H


def is_safe(job: JobState, rental: Rental) -> bool:
    """Returns whether the deadline holds if the job runs on `rental` and loses it at the worst moment."""
    if not rental.spot and finish_h(job, rental) <= job.time_left_h + _ROUNDING_H:
        return True
    cold_h = _cold_h(job, rental)
    committed_h = max(cold_h, job.interval_h)
    work_h = job.work_left_h - (committed_h - cold_h) * rental.speed
    if rental.spot:
        work_h += job.rework_h
    # The worst moment is the end of the cold start or, on a slow machine, of the interval.
    needed_h = max(
        cold_h + _on_demand_finish_h(job, rental.region, job.work_left_h),
        committed_h + _on_demand_finish_h(job, rental.region, work_h),
    )
    return needed_h <= job.time_left_h + _ROUNDING_H


def last_resort(job: JobState) -> Decision:
    """Chooses the cheapest on-demand machine that finishes in time, or else the one that finishes earliest."""

    def rank(rental: Rental) -> tuple[float, float]:
        hours = finish_h(job, rental)
        move_usd = job.move(job.region, rental.region).usd
        entry_usd = 0.0 if rental is job.running else rental.launch_usd + move_usd
        late_h = max(0.0, hours - job.time_left_h - _ROUNDING_H)
        return late_h, hours * rental.usd_per_hour + entry_usd

    ranked = sorted((rental for rental in job.rentals if not rental.spot), key=rank)
    if job.running is None:
        # Spot machines follow, since any machine is better than none if every on-demand launch is refused.
        spot = sorted((rental for rental in job.rentals if rental.spot), key=rank)
        return Decision((*ranked, *spot), forced=True)
    running_rank = rank(job.running)
    if job.running.spot:
        # A spot machine that might finish in time yields only to one that surely does.
        running_rank = (running_rank[0], inf)
    return Decision(tuple(rental for rental in ranked if rank(rental) < running_rank), forced=True)


def _cold_h(job: JobState, rental: Rental) -> float:
    """Returns how long it takes from now until `rental` makes progress."""
    return job.cold_left_h if rental is job.running else job.delay_h(rental)


def _on_demand_finish_h(job: JobState, region: str | None, work_h: float) -> float:
    """Returns how long the fastest on-demand machine needs for `work_h`, with the checkpoint in `region`."""
    return job.reserve_h + min(
        (
            rental.cold_start_h + job.move(region, rental.region).hours + work_h / rental.speed
            for rental in job.rentals
            if not rental.spot
        ),
        default=inf,
    )
