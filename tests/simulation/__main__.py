"""Runs the simulation. `python -m tests.simulation 0 10000` runs a range of seeds on all cores.

With a single seed, it prints that run's timeline. After `auto`, the seeds are those of runs with `train.steps: auto`,
and after `cluster`, those of runs at a cluster.
"""

import gc
import sys
from collections import Counter
from functools import partial
from multiprocessing import Pool

from tests.simulation.auto_steps import AutoScenario
from tests.simulation.cluster import ClusterScenario
from tests.simulation.scenario import Scenario


def run_seeds(kind, seeds):
    """Runs each seed, prints those that fail, and returns a tally of what happened in all of them."""
    tally = Counter()
    for seed in seeds:
        scenario = kind(seed)
        try:
            tally += scenario.run().tally
        except Exception as error:
            tally["failures"] += 1
            print(f"seed {seed}: {error!r}", flush=True)
    return tally


def main(kind, first, last=None):
    if last is None:
        scenario = kind(first)
        try:
            return not scenario.run()
        finally:
            print(scenario.timeline())
    gc.freeze()
    with Pool() as pool:
        batches = (range(start, min(start + 100, last)) for start in range(first, last, 100))
        tally = sum(pool.imap_unordered(partial(run_seeds, kind), batches), Counter())
    failures = tally.pop("failures", 0)
    print(*(f"{count:7,} {name}" for name, count in sorted(tally.items())), f"{failures:7,} failures", sep="\n")
    return bool(failures)


if __name__ == "__main__":
    named_kind = {"auto": AutoScenario, "cluster": ClusterScenario}.get(sys.argv[1])
    sys.exit(main(named_kind or Scenario, *map(int, sys.argv[2 if named_kind else 1 :])))
