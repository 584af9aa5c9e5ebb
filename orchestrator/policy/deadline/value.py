"""Computes what an hour of progress is worth now: the price of the most expensive hour that the job will need.

The zones are sorted into tiers by what a useful hour costs in each, with on-demand as the top tier. If the cheapest
tier alone will do, progress is worth its price. Each further tier adds its extra price, weighted by the chance that the
tiers below it lose more time than the job's slack.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from orchestrator.policy.deadline.capacity import Outlook
from orchestrator.policy.deadline.job_state import JobState
from orchestrator.policy.deadline.safety import slack_h

SHARED_OUTAGE = 0.25  # Zones have this share of their outages in common, beyond chance.
MOVES_PER_REGION = 3  # Depending on another region takes about this many transfers.
TAIL = 1.25  # The higher this is, the faster large losses of time become unlikely.
_TINY = 1e-9


class _Zone(NamedTuple):
    usd_per_useful_hour: float
    down_share: float
    restart_share: float
    speed: float


@dataclass(frozen=True, slots=True)
class _Tier:
    """One zone's price, and the time that the job would lose if it used this zone and all cheaper ones."""

    usd_per_hour: float
    lost_share: float  # This share of the remaining time would be lost to outages, restarts and slower machines.
    restart_share: float  # This share of the time with a machine would be spent on restarts.


def progress_usd_per_hour(job: JobState, outlooks: Sequence[Outlook]) -> float:
    """Returns the value of one more hour of the job's work."""
    tiers, slack_share = _price_tiers(job, outlooks), _slack_share(job)
    value, shortfall_chance = tiers[0].usd_per_hour, 1.0
    if len(tiers) == 1:
        return value
    for tier, next_tier in pairwise(tiers):
        shortfall_chance = min(shortfall_chance, _chance_above(slack_share, mean=tier.lost_share))
        value += (next_tier.usd_per_hour - tier.usd_per_hour) * shortfall_chance
    # The last of the slack is worth more than the on-demand price: each cold start that it pays for buys a machine's
    # whole lifetime on spot, and once the slack is gone the job cannot return to spot at all.
    restart_share = tiers[-2].restart_share
    saving = (tiers[-1].usd_per_hour - tiers[0].usd_per_hour) / max(restart_share, _TINY)
    return value + saving * min(shortfall_chance, _chance_above(slack_share, mean=restart_share))


def likely_usd_per_hour(job: JobState, outlooks: Sequence[Outlook]) -> float:
    """Returns what an hour of the remaining work will cost on average."""
    tiers, slack_share = _price_tiers(job, outlooks), _slack_share(job)
    usd, share_above = tiers[0].usd_per_hour, 1.0
    for tier, next_tier in pairwise(tiers):
        share_above = min(share_above, tier.lost_share * _chance_above(slack_share, mean=tier.lost_share))
        usd += (next_tier.usd_per_hour - tier.usd_per_hour) * share_above
    return usd


def _price_tiers(job: JobState, outlooks: Sequence[Outlook]) -> list[_Tier]:
    """Returns a tier for each spot zone that is cheaper than on-demand, cheapest first, and then one for on-demand."""
    on_demand_price = min(rental.usd_per_hour / rental.speed for rental in job.rentals if not rental.spot)
    zones = []
    for rental in job.rentals:
        if rental.spot:
            outlook, move = outlooks[rental.zone], job.move(job.region, rental.region)
            restart_h = rental.cold_start_h + job.rework_h / 2 * outlook.preemption_chance
            usd = rental.usd_per_hour * (outlook.lifetime_h + restart_h + move.hours) + rental.launch_usd + move.usd
            restart_share = outlook.preemptions_per_h * restart_h + MOVES_PER_REGION * move.hours / job.time_left_h
            usd_per_useful_hour = usd / (outlook.lifetime_h * rental.speed)
            zones.append(_Zone(usd_per_useful_hour, outlook.down_share, min(1.0, restart_share), rental.speed))

    tiers: list[_Tier] = []
    uncovered, restarting, slow = 1.0, 0.0, 0.0
    for price, down_share, restart_share, speed in sorted(
        zone for zone in zones if zone.usd_per_useful_hour < on_demand_price
    ):
        covered = uncovered * (1 - down_share) * (1 - SHARED_OUTAGE if tiers else 1)
        uncovered -= covered
        restarting += covered * restart_share
        slow += covered * (1 - speed)
        lost_share = min(1.0, max(0.0, uncovered + restarting + slow))
        tiers.append(_Tier(price, lost_share, restarting / max(1 - uncovered, _TINY)))
    return [*tiers, _Tier(on_demand_price, 0.0, 0.0)]


def _slack_share(job: JobState) -> float:
    return max(0.0, slack_h(job)) / job.time_left_h


def _chance_above(share: float, *, mean: float) -> float:
    """Returns the chance that an unknown share with this mean exceeds `share`, under a wide Beta(1, b) distribution."""
    mean = min(max(mean, _TINY), 1.0)
    return float(max(0.0, 1 - share) ** (TAIL * (1 - mean) / mean))
