"""Plays one case through a policy, tick by tick, and computes its cost.

The policy never sees the trace. It gets the listed prices of the present tick and what its own launches have shown, so
it has no way to see the future.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from math import isnan

from orchestrator.policy.deadline.capacity import Beliefs
from orchestrator.policy.deadline.choose import choose
from orchestrator.policy.deadline.job_state import Decision, JobState, Rental
from orchestrator.recipe.schema import Compute, Market
from orchestrator.replay.market import ROUNDING_H, Case, Trace, listed_prices, moves, trace_for_case

Policy = Callable[[JobState, Beliefs], Decision]


@dataclass(frozen=True)
class ReplayedMachine:
    """One machine that a replay rented. Its times are in hours from the case's start."""

    zone: str
    spot: bool
    from_h: float
    working_from_h: float
    to_h: float
    preempted: bool = False


@dataclass(frozen=True)
class ReplayResult:
    usd: float
    finished_h: float | None
    """The hour at which the job finished, or None if the trace ended first."""
    met_deadline: bool
    machines: tuple[ReplayedMachine, ...]


def replay(trace: Trace, case: Case, policy: Policy) -> ReplayResult:
    trace, first_tick = trace_for_case(trace, case)
    playback = _Playback(trace, case, case.work_h)
    listed, transfers = listed_prices(trace), moves(trace.zones, case.checkpoint_gb)
    on_demand = tuple(
        Rental(index, zone.region, False, zone.on_demand_usd_per_hour, case.cold_start_h)
        for index, zone in enumerate(trace.zones)
    )
    prices: list[float] = []
    rentals = on_demand
    beliefs = Beliefs.prior(len(trace.zones))
    tick = first_tick
    while playback.work_left_h > 0:
        now_h = (tick - first_tick) * trace.tick_h
        if tick < len(listed):
            up = [not isnan(price) for price in trace.spot_usd_per_hour[tick].tolist()]
            if prices != (prices := listed[tick].tolist()):
                rentals = on_demand + tuple(
                    replace(rental, spot=True, usd_per_hour=price)
                    for rental, price in zip(on_demand, prices, strict=True)
                    if not isnan(price)
                )
        elif now_h <= case.deadline_h or (playback.running and not playback.running.spot):
            up = [False] * len(trace.zones)
        else:
            return ReplayResult(playback.usd, None, False, tuple(playback.machines))
        beliefs = playback.begin_tick(rentals, up, beliefs)
        job = JobState(
            work_left_h=playback.work_left_h,
            time_left_h=case.deadline_h - now_h,
            interval_h=trace.tick_h,
            rentals=rentals,
            running=playback.running,
            cold_left_h=max(0.0, playback.machines[-1].working_from_h - now_h) if playback.running else 0.0,
            region=playback.region,
            moves=transfers,
        )
        beliefs = playback.carry_out(policy(job, beliefs), job, now_h, up, beliefs)
        playback.work(now_h)
        beliefs = beliefs.after(
            trace.tick_h, playback.running.zone if playback.running and playback.running.spot else None
        )
        tick += 1
    finished_h = playback.machines[-1].to_h
    return ReplayResult(playback.usd, finished_h, finished_h <= case.deadline_h + ROUNDING_H, tuple(playback.machines))


@dataclass
class _Playback:
    """The state of a replay in progress."""

    trace: Trace
    case: Case
    work_left_h: float
    usd: float = 0.0
    running: Rental | None = None
    region: str | None = None
    machines: list[ReplayedMachine] = field(default_factory=list)

    def begin_tick(self, rentals: tuple[Rental, ...], up: list[bool], beliefs: Beliefs) -> Beliefs:
        """Begins a tick, in which a running spot machine is preempted or takes the tick's price."""
        if self.running is None or not self.running.spot:
            return beliefs
        zone = self.running.zone
        if up[zone]:
            self.running = next(rental for rental in rentals if rental.spot and rental.zone == zone)
            return beliefs
        self.running = None
        self.machines[-1] = replace(self.machines[-1], preempted=True)
        return beliefs.observe(zone, up=False)

    def carry_out(self, decision: Decision, job: JobState, now_h: float, up: list[bool], beliefs: Beliefs) -> Beliefs:
        """Carries out a decision, and returns the beliefs with what its launches showed about capacity."""
        for rental in decision.launches:
            if rental.spot:
                beliefs = beliefs.observe(rental.zone, up=up[rental.zone])
            if up[rental.zone] or not rental.spot:
                self.usd += job.move(self.region, rental.region).usd
                self.running, self.region = rental, rental.region
                name = self.trace.zones[rental.zone].name
                self.machines.append(ReplayedMachine(name, rental.spot, now_h, now_h + job.delay_h(rental), now_h))
                return beliefs
        if decision.release:
            self.running = None
        return beliefs

    def work(self, now_h: float) -> None:
        """Runs the machine to the end of the tick, or of the job."""
        if self.running is None:
            return
        machine = self.machines[-1]
        done_h = max(now_h, machine.working_from_h) + self.work_left_h
        end_h = now_h + self.trace.tick_h
        if done_h <= end_h + ROUNDING_H / 2:
            end_h, self.work_left_h = done_h, 0.0
        else:
            self.work_left_h = min(self.work_left_h, done_h - end_h)
        self.usd += (end_h - now_h) * self.running.usd_per_hour
        self.machines[-1] = replace(machine, to_h=end_h)


def policy_for(market: Market) -> Policy:
    """Returns the policy that a recipe's `compute.market` setting stands for."""
    if market == "deadline":
        return choose
    spot_max_h = Compute().spot_max_hours

    def cheapest_allowed(job: JobState, _beliefs: Beliefs) -> Decision:
        """Launches the cheapest allowed machine when there is none, and then keeps it, as a live run does."""
        if job.running is not None:
            return Decision()

        def hours(rental: Rental) -> float:
            return job.delay_h(rental) + job.work_left_h

        def allowed(rental: Rental) -> bool:
            if market == "auto":
                return not rental.spot or hours(rental) <= spot_max_h
            return rental.spot == (market == "spot")

        def usd(rental: Rental) -> float:
            return rental.usd_per_hour * hours(rental) + job.move(job.region, rental.region).usd

        return Decision(tuple(sorted(filter(allowed, job.rentals), key=usd)))

    return cheapest_allowed
