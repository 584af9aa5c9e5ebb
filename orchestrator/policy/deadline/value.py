"""What an hour of progress is worth now: the price of the dearest hour that the job will need.

Sort the zones by what a useful hour costs in each, and put on-demand on top. If the cheapest alone
will do, progress is worth its price. Each further rung counts by the chance that the rungs below it
lose more time than the job can spare.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from orchestrator.policy.deadline.capacity import Outlook
from orchestrator.policy.deadline.safety import slack_h
from orchestrator.policy.deadline.standing import Standing

SHARED_OUTAGE = 0.25  # The share of outages that zones have in common, beyond chance.
MOVES_PER_REGION = 3  # Depending on another region takes about this many transfers.
TAIL = 1.25  # How fast large losses of time become unlikely.
_TINY = 1e-9


@dataclass(frozen=True, slots=True)
class _Rung:
    usd_per_hour: float
    # If this zone and all cheaper ones were used:
    lost_share: float  # Of the time left.
    restart_share: float  # Of the time with a machine.


def progress_usd_per_hour(now: Standing, outlooks: Sequence[Outlook]) -> float:
    """The value of one more hour of the job's work."""
    rungs, standby = _ladder(now, outlooks), _spare_share(now)
    value, short = rungs[0].usd_per_hour, 1.0
    if len(rungs) == 1:
        return value
    for rung, above in pairwise(rungs):
        short = min(short, _chance_above(standby, mean=rung.lost_share))
        value += (above.usd_per_hour - rung.usd_per_hour) * short
    # The last of the slack is worth more than on-demand's price: each cold start that it pays for
    # buys a whole life on spot, and once it is gone the job cannot return to spot at all.
    restart_share = rungs[-2].restart_share
    saving = (rungs[-1].usd_per_hour - rungs[0].usd_per_hour) / max(restart_share, _TINY)
    return value + saving * min(short, _chance_above(standby, mean=restart_share))


def likely_usd_per_hour(now: Standing, outlooks: Sequence[Outlook]) -> float:
    """What an hour of the remaining work will cost on average."""
    rungs, standby = _ladder(now, outlooks), _spare_share(now)
    usd, passed_up = rungs[0].usd_per_hour, 1.0
    for rung, above in pairwise(rungs):
        passed_up = min(passed_up, rung.lost_share * _chance_above(standby, mean=rung.lost_share))
        usd += (above.usd_per_hour - rung.usd_per_hour) * passed_up
    return usd


def _ladder(now: Standing, outlooks: Sequence[Outlook]) -> list[_Rung]:
    on_demand = min(rental.usd_per_hour / rental.speed for rental in now.rentals if not rental.spot)
    zones = []
    for rental in now.rentals:
        if rental.spot:
            outlook, move = outlooks[rental.zone], now.move(now.region, rental.region)
            restart_h = rental.cold_start_h + now.rework_h / 2 * outlook.death_chance
            usd = rental.usd_per_hour * (outlook.life_h + restart_h + move.hours) + rental.launch_usd + move.usd
            restarts = outlook.deaths_per_h * restart_h + MOVES_PER_REGION * move.hours / now.time_left_h
            zones.append((usd / (outlook.life_h * rental.speed), outlook.down_share, min(1.0, restarts), rental.speed))

    rungs: list[_Rung] = []
    uncovered, restarting, slow = 1.0, 0.0, 0.0
    for price, down_share, restarts, speed in sorted(zone for zone in zones if zone[0] < on_demand):
        covered = uncovered * (1 - down_share) * (1 - SHARED_OUTAGE if rungs else 1)
        uncovered -= covered
        restarting += covered * restarts
        slow += covered * (1 - speed)
        lost_share = min(1.0, max(0.0, uncovered + restarting + slow))
        rungs.append(_Rung(price, lost_share, restarting / max(1 - uncovered, _TINY)))
    return [*rungs, _Rung(on_demand, 0.0, 0.0)]


def _spare_share(now: Standing) -> float:
    return max(0.0, slack_h(now)) / now.time_left_h


def _chance_above(share: float, *, mean: float) -> float:
    """The tail of a Beta(1, b) distribution: a wide guess at a share of which only the mean is known."""
    mean = min(max(mean, _TINY), 1.0)
    return float(max(0.0, 1 - share) ** (TAIL * (1 - mean) / mean))
