"""Runs the real supervisor on a spot trace in simulated time, to measure what a deadline costs and whether it holds.

    python benchmarks/deadline.py --data DIR [--only NAME] [--json]

DIR/spot-h100 holds the trace, and its feasible `deadline` cases are run. The recipe saves every 10 minutes, a
preemption comes without notice, and transfers are free. Transfers are free for the optimum too, which also knows the
whole trace and never loses work.
"""

import sys
from dataclasses import replace
from math import pi, sin
from pathlib import Path

import numpy as np
from harness import Figure, argument_parser, report, say
from spot import SEED, generated_case, random_window_case

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from orchestrator.replay.market import Case, Trace
from orchestrator.replay.optimum import optimum_usd
from orchestrator.replay.traces import load
from tests.policy.deadline.live_market import Conditions, LiveRun

# Each key is a minimum ratio of the deadline to the work's length. Its value is the target for cost / optimum over the
# cases that reach that ratio, when the estimate of the speed is exact.
TARGETS = {1.15: 1.045, 1.10: 1.06, 1.0: 1.25}
CONDITIONS = {
    "exact": Conditions(),
    "hopeful": Conditions(estimate=0.7),
    "gloomy": Conditions(estimate=1.3),
    "slowing": Conditions(drift=lambda done: 1 + 0.1 * done),
    "swinging": Conditions(drift=lambda done: 1 - 0.05 * sin(4 * pi * done)),
    "sudden": Conditions(drift=lambda done: 1.1 if done > 0.5 else 1.0),
    "refused": Conditions(refused=0.5, droughts=0.25),
}
GENERATED_MARKETS_PER_KIND = 12
WINDOWS = 40


def measure(name: str, jobs: list[tuple[Trace, Case]], conditions: Conditions, quiet_s: float) -> list[dict]:
    say(f"Running {len(jobs)} cases: {name}")
    rows = []
    for seed, (trace, case) in enumerate(jobs):
        run = LiveRun(trace, case, conditions, seed).run(quiet_s)
        rows.append(
            {
                "deadline_over_work": round(case.deadline_h / case.work_h, 2),
                "usd": run.usd,
                "optimum_usd": optimum_usd(trace, replace(case, checkpoint_gb=0)),
                "spare_h": run.spare_h,
                "attempts": len(run.state.attempts),
                "on_demand_refusals": sum(not refusal.offer.spot for refusal in run.state.refusals),
            }
        )
    return rows


def figures(name: str, rows: list[dict]) -> list[Figure]:
    results = [Figure(f"{name}: deadlines missed", sum(row["spare_h"] < 0 for row in rows), 0)]
    for min_ratio, target in TARGETS.items():
        if chosen := [row for row in rows if row["deadline_over_work"] >= min_ratio]:
            ratio = sum(row["usd"] for row in chosen) / sum(row["optimum_usd"] for row in chosen)
            label = f"{len(chosen)} cases of {min_ratio:.2f} or more" if min_ratio > 1 else f"all {len(chosen)} cases"
            results.append(Figure(f"{name}, {label}: cost / optimum", ratio, target if name == "exact" else None))
    results.append(Figure(f"{name}: on-demand launches refused", sum(row["on_demand_refusals"] for row in rows)))
    return [*results, Figure(f"{name}: least hours to spare", min(row["spare_h"] for row in rows))]


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--only", choices=CONDITIONS, action="append", help="run just these conditions")
    parser.add_argument("--generated", action="store_true", help="generated markets in place of the trace")
    parser.add_argument("--windows", action="store_true", help="random windows and zones, to which nothing was fitted")
    parser.add_argument(
        "--quiet-minutes",
        type=float,
        default=5,
        help="between the supervisor's polls while a machine trains undisturbed; 0 for every 30 s, as otherwise",
    )
    options = parser.parse_args()
    random, label = np.random.default_rng(SEED), "generated, " if options.generated else "windows, " * options.windows
    if options.generated:
        jobs = [
            generated_case(random, uptime_range_h)
            for uptime_range_h in ((0.5, 8), (0.15, 1.5))
            for _ in range(GENERATED_MARKETS_PER_KIND)
        ]
    elif options.data:
        trace, cases = load(options.data / "spot-h100")
        jobs = [(trace, case) for case in cases if case.group == "deadline" and case.feasible]
        jobs = [random_window_case(random, trace) for _ in range(WINDOWS)] if options.windows else jobs
    else:
        sys.exit("Give --data DIR, where DIR/spot-h100 holds the traces.")
    rows = {
        label + name: measure(name, jobs, conditions, options.quiet_minutes * 60)
        for name, conditions in CONDITIONS.items()
        if name in (options.only or CONDITIONS)
    }
    report([figure for name in rows for figure in figures(name, rows[name])], options.json, cases=rows)


if __name__ == "__main__":
    main()
