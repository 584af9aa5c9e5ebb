"""Walk architectures, and rewrite the planner's table and the manual's. With --check, only compare with them."""

import argparse
import gc
import os
import sys

os.environ.update(OMP_NUM_THREADS="1", ORCH_OFFLINE="1", HF_HUB_OFFLINE="1")

from tests.conformance import facts, forks, table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=facts.KINDS, help="Values of model_type. Default: all.")
    parser.add_argument("--check", action="store_true")
    given, wrong = parser.parse_args(), []
    gc.freeze()
    for name in given.names:
        kind, failures = name.partition("/")[0], forks.walk(name)
        verdict = forks.verdict(kind, failures)
        print(name, verdict or "passes", *(f"\n  {stage}: {why}" for stage, why in failures.items()), flush=True)
        if given.check or kind != name:
            wrong += [name] * (
                verdict != {key: each for key, each in table.read()[kind].items() if key in table.VERDICT}
            )
        else:
            scale = {"scale": found} if (found := facts.scale(kind)) > 1 else {}
            entries = {each: entry for each, entry in table.read().items() if each in facts.KINDS}
            table.write(entries | {kind: facts.facts(kind) | scale | verdict})
    sys.exit(f"The table is wrong about {', '.join(wrong)}." if wrong else 0)


main()
