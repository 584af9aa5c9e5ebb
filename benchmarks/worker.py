"""Measures the cost of the worker's reporting: reading a million steps from MinIO, and a session's share of a step.

The steps are written as a worker writes them at ten steps a second with a heartbeat every three seconds, over
three attempts. The peer is the same table as one uncompressed object.
"""

import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from harness import BUCKET, Figure, argument_parser, minio, report, say

from orchestrator.runs.records.layout import AttemptKeys, attempt_id
from orchestrator.runs.streams.metrics import MetricsWriter, read_metrics
from orchestrator.storage.base import Store
from orchestrator.storage.folder_sync import put_folder
from orchestrator.storage.open import open_store

STEPS, STEPS_PER_FLUSH, REPEATS = 1_000_000, 30, 5
ATTEMPTS = [range(1, 400_100), range(400_001, 700_100), range(700_001, STEPS + 1)]

# Each step sleeps as if a GPU worked, then meets the other rank as a gradient exchange would.
TIMED_LOOP = """
import sys, time, torch, torch.distributed as dist
from orch import Loop

def step_s(steps):
    times = []
    for _ in steps:
        times.append(time.perf_counter())
        time.sleep(0.02)
        dist.all_reduce(torch.ones(1))
    return float(torch.tensor(times, dtype=torch.float64).diff().median())

dist.init_process_group("gloo")
bare_s = step_s(range(300))
with Loop({"notes": {}}, every_steps=10**6) as loop:
    loop_s = step_s(loop.steps(300))
if dist.get_rank() == 0:
    open(sys.argv[1], "w").write(f"{bare_s} {loop_s}")
"""


def write_steps(store: Store) -> int:
    """Writes the metrics of all the steps, and returns how many bytes were uploaded."""
    generator, sent_bytes = random.Random(0), 0
    for number, steps in enumerate(ATTEMPTS, 1):
        writer = MetricsWriter(store, AttemptKeys("run", attempt_id(number, "aa")))
        for step in steps:
            step_s = generator.gauss(0.1, 0.001)
            values = {
                "loss": generator.random(),
                "learning_rate": 1 / step,
                "grad_norm": generator.random(),
                "tokens": 4096,
            }
            speed = {"step_s": step_s, "tokens_per_second": 4096 / step_s, "data_wait_s": generator.random() / 1000}
            writer.add(step, 1.8e9 + step / 10 + step_s, values | speed)
            if step % STEPS_PER_FLUSH == 0 or step == steps[-1]:
                writer.flush()
        sent_bytes += writer.uploaded_bytes
    return sent_bytes


def timed_s(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def reading_figures(folder: Path) -> list[Figure]:
    say("Writing a million steps")
    sent_bytes = write_steps(open_store(str(folder / "steps")))
    with minio(folder / "minio") as env:
        os.environ.update(env)
        store = open_store(f"s3://{BUCKET}/runs")
        put_folder(store, "run/", folder / "steps" / "run")
        metrics = read_metrics(store, "run")
        if not np.array_equal(metrics.step, np.arange(1, STEPS + 1)):
            sys.exit("The steps did not come back once each.")
        store.put("table", np.array(list(vars(metrics).values()), np.float64).tobytes())
        calls = (lambda: read_metrics(store, "run"), lambda: store.get("table"))
        rounds = [[timed_s(call) for call in calls] for _ in range(REPEATS)]
        entries = store.list("run/")
    read_s, peer_s = map(statistics.median, zip(*rounds, strict=True))
    return [
        Figure("read a million steps, s", read_s, 1.0),
        Figure("over one object of the same table", read_s / peer_s),
        Figure("objects", len(entries)),
        Figure("bytes sent over bytes stored", sent_bytes / sum(entry.size for entry in entries)),
    ]


def step_overhead_figures(folder: Path) -> list[Figure]:
    say("Timing steps on two ranks")
    work, result = folder / "work", folder / "result"
    work.mkdir()
    (work / "timed.py").write_text(TIMED_LOOP)
    (work / "timed.yaml").write_text(f"command: torchrun timed.py '{result}'")
    flags = ["--provider", "local", "--ranks", "2", "--store", str(folder / "store")]
    subprocess.run(
        [sys.executable, "-m", "orchestrator", "launch", str(work / "timed.yaml"), *flags],
        check=True,
        capture_output=True,
    )
    bare_s, loop_s = map(float, result.read_text().split())
    return [
        Figure("added to a step on two ranks, ms", (loop_s - bare_s) * 1000),
        Figure("a 20 ms step over a bare one", loop_s / bare_s),
    ]


def main() -> None:
    options = argument_parser(__doc__).parse_args()
    with tempfile.TemporaryDirectory() as folder:
        figures = reading_figures(Path(folder)) + step_overhead_figures(Path(folder))
    report(figures, options.json)


if __name__ == "__main__":
    main()
