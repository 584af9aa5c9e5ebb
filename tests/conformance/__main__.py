"""Tests architectures, and rewrites support.json and the manual's table. With --check, it only compares with them."""

import argparse
import gc
import os
import sys

os.environ.update(OMP_NUM_THREADS="1", ORCH_OFFLINE="1", HF_HUB_OFFLINE="1")

from tests.conformance import facts, runner, table


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=facts.KINDS, help="Values of model_type. Default: all.")
    parser.add_argument("--check", action="store_true")
    arguments, wrong = parser.parse_args(), []
    gc.freeze()
    for name in arguments.names:
        kind, failures = name.partition("/")[0], runner.run_stages(name)
        verdict = runner.verdict(kind, failures)
        print(name, verdict or "passes", *(f"\n  {stage}: {reason}" for stage, reason in failures.items()), flush=True)
        if arguments.check or kind != name:
            wrong += [name] * (
                verdict != {key: value for key, value in table.read()[kind].items() if key in table.VERDICT_KEYS}
            )
        else:
            scale = {"scale": ratio} if (ratio := facts.scale(kind)) > 1 else {}
            entries = {known: entry for known, entry in table.read().items() if known in facts.KINDS}
            table.write(entries | {kind: facts.facts(kind) | scale | verdict})
    sys.exit(f"The table is wrong about {', '.join(wrong)}." if wrong else 0)


main()
