"""Run seeds on all cores: `python -m tests.simulation 0 10000`. With one seed, tell its story."""

import gc
import sys
from collections import Counter
from multiprocessing import Pool

from tests.simulation.scenario import Scenario


def run_seeds(seeds):
    tally = Counter()
    for seed in seeds:
        scenario = Scenario(seed)
        try:
            tally += scenario.run().seen
        except Exception as error:
            tally["failures"] += 1
            print(f"seed {seed}: {error!r}", flush=True)
    return tally


def main(first, last=None):
    if last is None:
        scenario = Scenario(first)
        try:
            return not scenario.run()
        finally:
            print(scenario.story())
    gc.freeze()
    with Pool() as pool:
        parts = (range(start, min(start + 100, last)) for start in range(first, last, 100))
        tally = sum(pool.imap_unordered(run_seeds, parts), Counter())
    failures = tally.pop("failures", 0)
    print(*(f"{count:7,} {name}" for name, count in sorted(tally.items())), f"{failures:7,} failures", sep="\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
