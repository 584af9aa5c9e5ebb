"""Times `orch status` on MinIO over 1,000 runs, and over one run of 1,000 attempts and checkpoints.

The runs are written through the real journal, with no training. The peer is `orch status` of one short run.
"""

import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from harness import BUCKET, Figure, argument_parser, minio, report, say

from orchestrator.recipe.schema import Recipe
from orchestrator.runs.journal import Journal
from orchestrator.runs.lease import Lease
from orchestrator.runs.records import codec, layout
from orchestrator.runs.records.machines import Machine
from orchestrator.runs.records.messages import Heartbeat
from orchestrator.runs.records.offers import Candidate, Offer
from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.records.state import Attempt, Event
from orchestrator.storage.base import Store
from orchestrator.storage.open import open_store

COUNT = 1000
CANDIDATE = Candidate(offer=Offer(provider="runpod", region="NL", gpu="L40S", gpu_count=1, spot=True, usd_per_hour=0.4))


def write_run(store: Store, name: str, attempts: int) -> None:
    now = time.time()
    spec = RunSpec(recipe=Recipe(name=name), created_at=now, orch_version="0", candidates=(CANDIDATE,) * 20)
    codec.write(store, layout.RunKeys(name).spec, spec)
    with Lease(store, name) as lease:
        journal = Journal(lease)
        for number in range(1, attempts + 1):
            times = dict.fromkeys(("requested_at", "billed_from", "billed_until", "gone_at"), now)
            machine = Machine.model_validate({"name": f"m{number}", "offer": CANDIDATE.offer} | times)
            heartbeat = Heartbeat(count=1, at=now, started_at=now, step=number, checkpoint_step=number, loss=1.0)
            attempt = Attempt(
                id=layout.attempt_id(number, "t"), machine=machine.name, candidate=CANDIDATE, started_at=now
            )
            event = Event(
                attempt=attempt.replace(heartbeat=heartbeat, ended="preempted"), machine=machine, checkpoint_step=number
            )
            journal.record(event.replace(state="succeeded", verdict="succeeded") if number == attempts else event)


def status_s(url: str, *run: str) -> float:
    started = time.perf_counter()
    command = [sys.executable, "-m", "orchestrator", "status", *run, "--store", url, "--json"]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - started


def main() -> None:
    options = argument_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder, minio(Path(folder)) as env:
        os.environ.update(env)
        store = open_store(f"s3://{BUCKET}/runs")
        say("Writing the runs")
        with ThreadPoolExecutor(4) as pool:  # run0 is the one with many attempts, and the others have two.
            list(pool.map(lambda n: write_run(store, f"run{n}", 2 if n else COUNT), range(COUNT)))
        cold_s = status_s(store.url)  # This first listing writes the index, the cache of finished runs' status.
        rounds = [[status_s(store.url, *run) for run in (["run1"], [], ["run0"])] for _ in range(5)]
    one_s, all_s, long_s = (sorted(column)[2] for column in zip(*rounds, strict=True))
    figures = [
        Figure("one short run, s", one_s),
        Figure("1,000 runs, s", all_s, 2),
        Figure("1,000 runs over one short run", all_s / one_s),
        Figure("1,000 runs that no index has seen, s", cold_s, 2),
        Figure("a run of 1,000 attempts, s", long_s, 2),
        Figure("a run of 1,000 attempts over one short run", long_s / one_s),
    ]
    report(figures, options.json)


if __name__ == "__main__":
    main()
