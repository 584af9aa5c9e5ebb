"""SIGKILL a training job at random moments, and compare where it ends with a run that was never interrupted.

    python benchmarks/soak.py [--kills 100] [--json]

The job is a small network with dropout and batch statistics on two ranks, with replicated weights and sharded Adam
moments (20 MB of state). It saves every third step to MinIO. The unbroken run never touches the engine.
Exits 1 unless every rank ends with the same bits.
"""

import multiprocessing
import os
import random
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness import BUCKET, Figure, arguments, minio, report, say

from orchestrator.checkpoints.catalog import latest_step, list_checkpoints
from orchestrator.checkpoints.cleanup import find_uncommitted_data, remove_uncommitted_data
from orchestrator.checkpoints.integrity import verify
from orchestrator.checkpoints.manifest import CheckpointLocation
from orchestrator.runs.records.layout import attempt_id
from orchestrator.storage.open import open_store

RUN, RANKS, KEEP = "soak", 2, 2
PHASES = ("starting", "restoring", "between saves", "saving", "deleting old checkpoints")
STARTING, RESTORING, TRAINING, SAVING, DELETING = range(len(PHASES))
TIMEOUT_S = 1200


@dataclass
class Job:
    """What a rank is told, and the shared memory in which it reports."""

    store: str | None  # None for the unbroken run.
    attempt: str
    last_step: int
    width: int
    folder: str
    phase: "multiprocessing.sharedctypes.Synchronized[int]"
    committed: "multiprocessing.sharedctypes.Synchronized[int]"  # The highest step that any attempt saw committed.
    restored: "multiprocessing.sharedctypes.Synchronized[int]"  # -1 until known.


def rank_main(job: Job, rank: int) -> None:
    from soak_job import train

    train(job, rank)


class Soak:
    def __init__(self, store: str, folder: str, width: int) -> None:
        self.store, self.folder, self.width, self.attempts = store, folder, width, []
        # Ranks are forked from a process that has only imported torch, which makes a restart quick.
        self.processes = multiprocessing.get_context("forkserver")
        self.processes.set_forkserver_preload(["torch", "trainers.checkpoint", "orchestrator.storage.s3"])
        self.committed = self.processes.RawValue("q", 0)

    @contextmanager
    def attempt(self, last_step: int, unbroken: bool = False) -> Iterator[tuple[Job, list]]:
        self.attempts.append(attempt_id(len(self.attempts) + 1, "soak"))
        shared = (self.processes.RawValue("q", STARTING), self.committed, self.processes.RawValue("q", -1))
        job = Job(None if unbroken else self.store, self.attempts[-1], last_step, self.width, self.folder, *shared)
        ranks = [self.processes.Process(target=rank_main, args=(job, rank)) for rank in range(RANKS)]
        known = self.committed.value
        try:
            for process in ranks:
                process.start()
            yield job, ranks
        finally:
            for process in ranks:
                process.kill()
            for process in ranks:
                process.join()
        if not unbroken and 0 <= job.restored.value < known:
            sys.exit(f"Step {known} was committed, but the next attempt went on from step {job.restored.value}.")

    def kill_once(self, chance: random.Random, span_s: float | None) -> tuple[str, float]:
        """Kill within `span_s` of the restore's start, or else after three commits. Returns the phase and time."""
        with self.attempt(last_step=10**9) as (job, ranks):
            _wait(lambda: job.phase.value != STARTING, ranks)
            began = time.monotonic()
            limit_s = chance.uniform(0, span_s) if span_s else TIMEOUT_S
            _wait(lambda: time.monotonic() - began > limit_s or (not span_s and self.committed.value >= 9), ranks)
            chance.shuffle(ranks)
            return PHASES[job.phase.value], time.monotonic() - began

    def finish(self, last_step: int, unbroken: bool) -> list[str]:
        with self.attempt(last_step, unbroken) as (job, ranks):
            for process in ranks:
                process.join(TIMEOUT_S)
            if any(process.exitcode != 0 for process in ranks):
                sys.exit(f"Attempt {job.attempt} failed.")
        return [Path(self.folder, f"{job.attempt}.{rank}.digest").read_text() for rank in range(RANKS)]


def _wait(condition, ranks: list) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline or not all(process.is_alive() for process in ranks):
            sys.exit("A rank hung, or died before it was killed.")
        time.sleep(0.005)


def soak(store_url: str, folder: str, kills: int, seed: int, width: int) -> tuple[list[Figure], Counter]:
    run, store, chance = Soak(store_url, folder, width), open_store(store_url), random.Random(seed)
    # The first attempt is timed up to its third commit. The others die within that time, so at every stage of work.
    phase, span_s = run.kill_once(chance, None)
    phases = Counter([phase])
    for number in range(2, kills + 1):
        phases[run.kill_once(chance, 1.5 * span_s)[0]] += 1
        if number % 10 == 0:
            say(f"{number} kills, step {run.committed.value}")
    last_step = latest_step(store, RUN) + 7
    broken = run.finish(last_step, unbroken=False)
    say(f"Training {last_step} steps without a break")
    unbroken = run.finish(last_step, unbroken=True)
    torn = find_uncommitted_data(store, RUN, run.attempts)
    remove_uncommitted_data(store, torn)
    manifests = list_checkpoints(store, RUN)
    places = {CheckpointLocation.of(entry.key) for entry in store.list(f"{RUN}/")} - {None}
    return [
        Figure("SIGKILLs", phases.total(), kills, at_least=True),
        Figure("ranks that end with other bits", sum(a != b for a, b in zip(broken, unbroken, strict=True)), 0),
        Figure("damaged checkpoints", sum(verify(store, manifest) is not None for manifest in manifests), 0),
        Figure("checkpoints left after gc", len(places) + len(store.unfinished(f"{RUN}/")), KEEP),
        Figure("half-written or half-deleted checkpoints", sum(bool(leftover.keys) for leftover in torn)),
        Figure("steps", last_step),
    ], phases


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--width", type=int, default=896, help="of the network's layers")
    parser.add_argument("--folder", action="store_true", help="save to a folder instead of MinIO")
    options = parser.parse_args()
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo" if sys.platform == "linux" else "lo0")
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="orch-soak-"))
        if not options.folder:
            os.environ.update(stack.enter_context(minio(Path(scratch, "s3"))))
        store = str(Path(scratch, "store")) if options.folder else f"s3://{BUCKET}"
        figures, phases = soak(store, scratch, options.kills, options.seed, options.width)
    report(figures + [Figure(f"kills while {phase}", phases[phase]) for phase in PHASES[1:]], options.json)
    sys.exit(any(figure.met is False for figure in figures))


if __name__ == "__main__":
    main()
