"""Replays the deadline policy on the published cases, on other cases from the same trace, and on generated markets.

DIR/spot-h100 holds the traces. The other cases use seeds that played no part in choosing the policy's constants.
Their peer is the simplest policy that also keeps deadlines: the cheapest zone first, and on-demand in time.
"""

import sys
import time

import numpy as np
from harness import Figure, argument_parser, report, say

from orchestrator.policy.deadline import safety
from orchestrator.policy.deadline.capacity import Beliefs
from orchestrator.policy.deadline.choose import choose
from orchestrator.policy.deadline.job_state import Decision, JobState
from orchestrator.replay.compare import compare, totals
from orchestrator.replay.market import Case, Trace, Zone
from orchestrator.replay.playback import replay
from orchestrator.replay.traces import load

SEED = 90_000
DEADLINE_OVER_WORK = (1.05, 1.1, 1.15, 1.2, 1.2, 1.2, 1.3, 1.5, 2, 3)


def cheapest_first(job: JobState, _: Beliefs) -> Decision:
    """Implements the peer policy: the cheapest safe spot zone first, and on-demand when there is no time to wait."""
    if job.running:
        return Decision()
    spot = sorted(
        (rental for rental in job.rentals if rental.spot and safety.is_safe(job, rental)),
        key=lambda rental: rental.usd_per_hour,
    )
    rescue = () if safety.can_wait(job) else [rental for rental in safety.last_resort(job).launches if not rental.spot]
    return Decision((*spot, *rescue))


def random_case(random: np.random.Generator, trace: Trace, zones: list[str], sizes_gb: list[int]) -> Case:
    deadline_h = random.choice([30, 52, 75])
    work_h = deadline_h / random.choice(DEADLINE_OVER_WORK)
    start_h = random.integers((trace.hours - deadline_h) / trace.tick_h) * trace.tick_h
    figures = start_h, work_h, deadline_h, random.choice([0.1, 0.2, 0.3]), random.choice(sizes_gb)
    return Case("", tuple(zones), *map(float, figures))


def random_window_case(random: np.random.Generator, trace: Trace) -> tuple[Trace, Case]:
    """Returns the trace with a case that has random zones and a random window of time."""
    zones = random.choice([zone.name for zone in trace.zones], random.choice([2, 3, 4, 6, 8]), replace=False)
    return trace, random_case(random, trace, zones.tolist(), [0, 50, 50, 50, 200, 500, 1000, 2000])


def generated_case(random: np.random.Generator, uptime_range_h: tuple[float, float]) -> tuple[Trace, Case]:
    """Returns a generated market and a case on it.

    The market has log-normal periods with and without capacity, outages that a region's zones share, and prices that
    drift.
    """
    tick_h = float(random.choice([195, 300, 600])) / 3600
    ticks, on_demand = int(100 / tick_h), float(random.choice([3, 12, 33]))

    def availability(up_h: float, down_h: float) -> np.ndarray:
        """Returns whether there is capacity at each tick, given the median hours with and without it."""
        hours = random.lognormal(np.log([up_h, down_h]), random.uniform(1, 1.8), (2 * ticks, 2)).ravel()
        ends = np.cumsum(np.clip(np.round(hours / tick_h), 1, ticks))
        return np.searchsorted(ends, np.arange(ticks, 2 * ticks)) % 2 == 0

    zones, columns = [], []
    for region in range(random.integers(2, 5)):
        shared, share = availability(random.uniform(6, 40), random.uniform(0.5, 5)), random.uniform(0.2, 0.45)
        for zone in range(random.integers(1, 4)):
            up = shared & availability(
                *np.exp(random.uniform(np.log([uptime_range_h[0], 0.15]), np.log([uptime_range_h[1], 2])))
            )
            drift = np.exp(np.repeat(np.cumsum(random.normal(0, 0.03, ticks)), int(4 / tick_h))[:ticks])
            zones.append(Zone(f"{region}-{zone}", str(region), str(region // 2), on_demand))
            columns.append(np.where(up, on_demand * share * random.uniform(0.85, 1.15) * drift, np.nan))
    trace = Trace(tick_h, tuple(zones), np.array(columns).T)
    return trace, random_case(random, trace, [zone.name for zone in zones], [0, 50, 50, 200, 500])


def published_figures(trace: Trace, cases: list[Case]) -> list[Figure]:
    started = time.process_time()
    *groups, whole = totals([compare(trace, case, choose) for case in cases])
    return [
        Figure("published: deadlines missed", whole.missed, 0),
        Figure("published: cost / optimum", whole.usd / whole.published_usd["optimum"], 1.04),
        *(
            Figure(f"published, {group.group}: cost / SkyNomad", group.usd / group.published_usd["skynomad"], 1)
            for group in groups
        ),
        Figure("published: CPU seconds, with the optimum", time.process_time() - started, 60),
    ]


def held_out_figures(name: str, jobs: list[tuple[Trace, Case]]) -> list[Figure]:
    say(f"Replaying {len(jobs)} cases: {name}")
    comparisons = [compare(trace, case, choose) for trace, case in jobs]
    optimum = np.array([comparison.optimum_usd for comparison in comparisons])
    costs = {
        "cost": [comparison.result.usd for comparison in comparisons],
        "cheapest first": [replay(trace, case, cheapest_first).usd for trace, case in jobs],
        "on-demand": [comparison.on_demand_usd for comparison in comparisons],
    }
    return [
        Figure(f"{name}: deadlines missed", sum(not comparison.result.met_deadline for comparison in comparisons), 0),
        *(Figure(f"{name}: mean {policy} / optimum", float(np.mean(usd / optimum))) for policy, usd in costs.items()),
    ]


def main() -> None:
    options = argument_parser(__doc__).parse_args()
    if options.data is None:
        sys.exit("Give --data DIR, where DIR/spot-h100 holds the traces.")
    trace, cases = load(options.data / "spot-h100")
    random = np.random.default_rng(SEED)
    figures = published_figures(trace, cases)
    figures += held_out_figures("other zones", [random_window_case(random, trace) for _ in range(150)])
    figures += held_out_figures("steady market", [generated_case(random, (0.5, 8)) for _ in range(50)])
    figures += held_out_figures("flaky market", [generated_case(random, (0.15, 1.5)) for _ in range(50)])
    report(figures, options.json)


if __name__ == "__main__":
    main()
