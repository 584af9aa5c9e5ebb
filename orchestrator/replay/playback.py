"""Play one case through a policy, tick by tick, and bill it.

Only this module reads the trace. A policy is handed the listed prices of the present tick and what
its own launches have shown, so it has no way to see the future.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import isnan

from orchestrator.policy.deadline.capacity import Beliefs
from orchestrator.policy.deadline.choose import choose
from orchestrator.policy.deadline.standing import Decision, Rental, Standing
from orchestrator.recipe.schema import Compute, Market
from orchestrator.replay.market import ROUNDING_H, Case, Trace, listed_prices, moves, narrowed

Policy = Callable[[Standing, Beliefs], Decision]


@dataclass(frozen=True)
class Stay:
    """One machine's life, in hours from the case's start."""

    zone: str
    spot: bool
    from_h: float
    working_from_h: float
    to_h: float
    preempted: bool = False


@dataclass(frozen=True)
class Replayed:
    usd: float
    finished_h: float | None
    """None if the trace ended first."""
    met_deadline: bool
    stays: tuple[Stay, ...]


def replay(trace: Trace, case: Case, policy: Policy) -> Replayed:
    trace, first = narrowed(trace, case)
    job = _Job(trace, case, case.work_h)
    listed, transfers = listed_prices(trace), moves(trace.zones, case.checkpoint_gb)
    on_demand = tuple(
        Rental(index, zone.region, False, zone.on_demand_usd_per_hour, case.cold_start_h)
        for index, zone in enumerate(trace.zones)
    )
    prices: list[float] = []
    rentals = on_demand
    beliefs = Beliefs.prior(len(trace.zones))
    tick = first
    while job.work_left_h > 0:
        now_h = (tick - first) * trace.tick_h
        if tick < len(listed):
            up = [not isnan(price) for price in trace.spot_usd_per_hour[tick].tolist()]
            if prices != (prices := listed[tick].tolist()):
                rentals = on_demand + tuple(
                    replace(rental, spot=True, usd_per_hour=price)
                    for rental, price in zip(on_demand, prices, strict=True)
                    if not isnan(price)
                )
        elif now_h <= case.deadline_h or (job.running and not job.running.spot):
            up = [False] * len(trace.zones)
        else:
            return Replayed(job.usd, None, False, tuple(job.stays))
        beliefs = job.meet(rentals, up, beliefs)
        now = Standing(
            work_left_h=job.work_left_h,
            time_left_h=case.deadline_h - now_h,
            interval_h=trace.tick_h,
            rentals=rentals,
            running=job.running,
            cold_left_h=max(0.0, job.stays[-1].working_from_h - now_h) if job.running else 0.0,
            region=job.region,
            moves=transfers,
        )
        beliefs = job.obey(policy(now, beliefs), now, now_h, up, beliefs)
        job.work(now_h)
        beliefs = beliefs.after(trace.tick_h, job.running.zone if job.running and job.running.spot else None)
        tick += 1
    finished_h = job.stays[-1].to_h
    return Replayed(job.usd, finished_h, finished_h <= case.deadline_h + ROUNDING_H, tuple(job.stays))


@dataclass
class _Job:
    trace: Trace
    case: Case
    work_left_h: float
    usd: float = 0.0
    running: Rental | None = None
    region: str | None = None
    stays: list[Stay] = field(default_factory=list)

    def meet(self, rentals: tuple[Rental, ...], up: list[bool], beliefs: Beliefs) -> Beliefs:
        """Begin a tick: a spot machine is preempted, or takes the tick's price."""
        if self.running is None or not self.running.spot:
            return beliefs
        zone = self.running.zone
        if up[zone]:
            self.running = next(rental for rental in rentals if rental.spot and rental.zone == zone)
            return beliefs
        self.running = None
        self.stays[-1] = replace(self.stays[-1], preempted=True)
        return beliefs.seeing(zone, up=False)

    def obey(self, decision: Decision, now: Standing, now_h: float, up: list[bool], beliefs: Beliefs) -> Beliefs:
        for rental in decision.launches:
            if rental.spot:
                beliefs = beliefs.seeing(rental.zone, up=up[rental.zone])
            if up[rental.zone] or not rental.spot:
                self.usd += now.move(self.region, rental.region).usd
                self.running, self.region = rental, rental.region
                name = self.trace.zones[rental.zone].name
                self.stays.append(Stay(name, rental.spot, now_h, now_h + now.delay_h(rental), now_h))
                return beliefs
        if decision.release:
            self.running = None
        return beliefs

    def work(self, now_h: float) -> None:
        """Run to the tick's end, or the job's."""
        if self.running is None:
            return
        stay = self.stays[-1]
        done_h = max(now_h, stay.working_from_h) + self.work_left_h
        end_h = now_h + self.trace.tick_h
        if done_h <= end_h + ROUNDING_H / 2:
            end_h, self.work_left_h = done_h, 0.0
        else:
            self.work_left_h = min(self.work_left_h, done_h - end_h)
        self.usd += (end_h - now_h) * self.running.usd_per_hour
        self.stays[-1] = replace(stay, to_h=end_h)


def policy_for(market: Market) -> Policy:
    if market == "deadline":
        return choose
    line_h = Compute().spot_max_hours

    def cheapest_allowed(now: Standing, _beliefs: Beliefs) -> Decision:
        """Like a live run, these choose when they have no machine, and then keep it."""
        if now.running is not None:
            return Decision()

        def hours(rental: Rental) -> float:
            return now.delay_h(rental) + now.work_left_h

        def allowed(rental: Rental) -> bool:
            if market == "auto":
                return not rental.spot or hours(rental) <= line_h
            return rental.spot == (market == "spot")

        def usd(rental: Rental) -> float:
            return rental.usd_per_hour * hours(rental) + now.move(now.region, rental.region).usd

        return Decision(tuple(sorted(filter(allowed, now.rentals), key=usd)))

    return cheapest_allowed
