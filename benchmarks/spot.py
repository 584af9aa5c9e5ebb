"""The deadline policy on the published cases, on other cases from the same trace, and on generated markets.

DIR/spot-h100 holds the traces. The other cases use seeds that played no part in choosing the policy's constants.
Their peer is the simplest policy that also keeps deadlines: the cheapest zone first, and on-demand in time.
"""

import sys
import time

import numpy as np
from harness import Figure, arguments, report, say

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


def cheapest_first(now: JobState, _: Beliefs) -> Decision:
    if now.running:
        return Decision()
    spot = sorted((r for r in now.rentals if r.spot and safety.is_safe(now, r)), key=lambda r: r.usd_per_hour)
    rescue = () if safety.can_wait(now) else [r for r in safety.last_resort(now).launches if not r.spot]
    return Decision((*spot, *rescue))


def random_case(random: np.random.Generator, trace: Trace, zones: list[str], sizes_gb: list[int]) -> Case:
    deadline_h = random.choice([30, 52, 75])
    work_h = deadline_h / random.choice(DEADLINE_OVER_WORK)
    start_h = random.integers((trace.hours - deadline_h) / trace.tick_h) * trace.tick_h
    figures = start_h, work_h, deadline_h, random.choice([0.1, 0.2, 0.3]), random.choice(sizes_gb)
    return Case("", tuple(zones), *map(float, figures))


def other_case(random: np.random.Generator, trace: Trace) -> tuple[Trace, Case]:
    zones = random.choice([zone.name for zone in trace.zones], random.choice([2, 3, 4, 6, 8]), replace=False)
    return trace, random_case(random, trace, zones.tolist(), [0, 50, 50, 50, 200, 500, 1000, 2000])


def generated_case(random: np.random.Generator, life_h: tuple[float, float]) -> tuple[Trace, Case]:
    """Log-normal spells, outages that a region's zones share, and prices that drift."""
    tick_h = float(random.choice([195, 300, 600])) / 3600
    ticks, on_demand = int(100 / tick_h), float(random.choice([3, 12, 33]))

    def spells(up_h: float, down_h: float) -> np.ndarray:
        hours = random.lognormal(np.log([up_h, down_h]), random.uniform(1, 1.8), (2 * ticks, 2)).ravel()
        ends = np.cumsum(np.clip(np.round(hours / tick_h), 1, ticks))
        return np.searchsorted(ends, np.arange(ticks, 2 * ticks)) % 2 == 0

    zones, columns = [], []
    for region in range(random.integers(2, 5)):
        shared, share = spells(random.uniform(6, 40), random.uniform(0.5, 5)), random.uniform(0.2, 0.45)
        for zone in range(random.integers(1, 4)):
            up = shared & spells(*np.exp(random.uniform(np.log([life_h[0], 0.15]), np.log([life_h[1], 2]))))
            drift = np.exp(np.repeat(np.cumsum(random.normal(0, 0.03, ticks)), int(4 / tick_h))[:ticks])
            zones.append(Zone(f"{region}-{zone}", str(region), str(region // 2), on_demand))
            columns.append(np.where(up, on_demand * share * random.uniform(0.85, 1.15) * drift, np.nan))
    trace = Trace(tick_h, tuple(zones), np.array(columns).T)
    return trace, random_case(random, trace, [zone.name for zone in zones], [0, 50, 50, 200, 500])


def published(trace: Trace, cases: list[Case]) -> list[Figure]:
    started = time.process_time()
    *groups, whole = totals([compare(trace, case, choose) for case in cases])
    return [
        Figure("published: deadlines missed", whole.missed, 0),
        Figure("published: cost / optimum", whole.usd / whole.published_usd["optimum"], 1.04),
        *(Figure(f"published, {g.group}: cost / SkyNomad", g.usd / g.published_usd["skynomad"], 1) for g in groups),
        Figure("published: CPU seconds, with the optimum", time.process_time() - started, 60),
    ]


def held_out(name: str, jobs: list[tuple[Trace, Case]]) -> list[Figure]:
    say(f"Replaying {len(jobs)} cases: {name}")
    ours = [compare(trace, case, choose) for trace, case in jobs]
    optimum = np.array([each.optimum_usd for each in ours])
    costs = {
        "cost": [each.result.usd for each in ours],
        "cheapest first": [replay(trace, case, cheapest_first).usd for trace, case in jobs],
        "on-demand": [each.on_demand_usd for each in ours],
    }
    return [
        Figure(f"{name}: deadlines missed", sum(not each.result.met_deadline for each in ours), 0),
        *(Figure(f"{name}: mean {who} / optimum", float(np.mean(usd / optimum))) for who, usd in costs.items()),
    ]


def main() -> None:
    options = arguments(__doc__).parse_args()
    if options.data is None:
        sys.exit("Give --data DIR, where DIR/spot-h100 holds the traces.")
    trace, cases = load(options.data / "spot-h100")
    random = np.random.default_rng(SEED)
    figures = published(trace, cases)
    figures += held_out("other zones", [other_case(random, trace) for _ in range(150)])
    figures += held_out("steady market", [generated_case(random, (0.5, 8)) for _ in range(50)])
    figures += held_out("flaky market", [generated_case(random, (0.15, 1.5)) for _ in range(50)])
    report(figures, options.json)


if __name__ == "__main__":
    main()
