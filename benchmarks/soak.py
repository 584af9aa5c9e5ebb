"""Kills a training job at random moments, and compares its final state with that of a run that was never interrupted.

    python benchmarks/soak.py [--kills 100] [--json]

The job is a small network with dropout and batch statistics on two ranks, with replicated weights and sharded Adam
moments (20 MB of state). It saves every third step to MinIO. The unbroken run never uses the checkpoint engine.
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

from harness import BUCKET, Figure, argument_parser, minio, report, say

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
    """Holds a rank's settings, and the shared memory in which it reports."""

    store: str | None  # The unbroken run has no store.
    attempt: str
    last_step: int
    width: int
    folder: str
    phase: "multiprocessing.sharedctypes.Synchronized[int]"
    # This is the highest step that any attempt saw committed.
    committed: "multiprocessing.sharedctypes.Synchronized[int]"
    # This is the step that the attempt restored, or -1 until that is known.
    restored: "multiprocessing.sharedctypes.Synchronized[int]"


def rank_main(job: Job, rank: int) -> None:
    from soak_job import train

    train(job, rank)


class Soak:
    """Starts, kills and finishes the attempts of one training job."""

    def __init__(self, store: str, folder: str, width: int) -> None:
        self.store, self.folder, self.width, self.attempts = store, folder, width, []
        # Ranks are forked from a process that has done the slow imports already, which makes a restart quick.
        self.processes = multiprocessing.get_context("forkserver")
        self.processes.set_forkserver_preload(["torch", "trainers.checkpoint.engine", "orchestrator.storage.s3"])
        self.committed = self.processes.RawValue("q", 0)

    @contextmanager
    def attempt(self, last_step: int, unbroken: bool = False) -> Iterator[tuple[Job, list]]:
        """Starts an attempt's ranks, kills them on exit, and checks that the attempt lost no committed step."""
        self.attempts.append(attempt_id(len(self.attempts) + 1, "soak"))
        shared = (self.processes.RawValue("q", STARTING), self.committed, self.processes.RawValue("q", -1))
        job = Job(None if unbroken else self.store, self.attempts[-1], last_step, self.width, self.folder, *shared)
        ranks = [self.processes.Process(target=rank_main, args=(job, rank)) for rank in range(RANKS)]
        committed_before = self.committed.value
        try:
            for process in ranks:
                process.start()
            yield job, ranks
        finally:
            for process in ranks:
                process.kill()
            for process in ranks:
                process.join()
        if not unbroken and 0 <= job.restored.value < committed_before:
            sys.exit(
                f"Step {committed_before} was committed, but the next attempt went on from step {job.restored.value}."
            )

    def kill_once(self, generator: random.Random, span_s: float | None) -> tuple[str, float]:
        """Kills an attempt within `span_s` of its restore's start, or after three commits if `span_s` is None.

        Returns the phase that it was in, and the seconds since its restore began.
        """
        with self.attempt(last_step=10**9) as (job, ranks):
            _wait(lambda: job.phase.value != STARTING, ranks)
            began = time.monotonic()
            limit_s = generator.uniform(0, span_s) if span_s else TIMEOUT_S
            _wait(lambda: time.monotonic() - began > limit_s or (not span_s and self.committed.value >= 9), ranks)
            generator.shuffle(ranks)
            return PHASES[job.phase.value], time.monotonic() - began

    def finish(self, last_step: int, unbroken: bool) -> list[str]:
        """Trains up to `last_step`, and returns the digest of each rank's state."""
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
    run, store, generator = Soak(store_url, folder, width), open_store(store_url), random.Random(seed)
    # The first attempt is timed up to its third commit. The others die within 1.5 times that, so in every phase.
    phase, span_s = run.kill_once(generator, None)
    phases = Counter([phase])
    for number in range(2, kills + 1):
        phases[run.kill_once(generator, 1.5 * span_s)[0]] += 1
        if number % 10 == 0:
            say(f"{number} kills, step {run.committed.value}")
    last_step = latest_step(store, RUN) + 7
    broken = run.finish(last_step, unbroken=False)
    say(f"Training {last_step} steps without a break")
    unbroken = run.finish(last_step, unbroken=True)
    uncommitted = find_uncommitted_data(store, RUN, run.attempts)
    remove_uncommitted_data(store, uncommitted)
    manifests = list_checkpoints(store, RUN)
    locations = {CheckpointLocation.of(entry.key) for entry in store.list(f"{RUN}/")} - {None}
    return [
        Figure("SIGKILLs", phases.total(), kills, at_least=True),
        Figure("ranks that end with other bits", sum(a != b for a, b in zip(broken, unbroken, strict=True)), 0),
        Figure("damaged checkpoints", sum(verify(store, manifest) is not None for manifest in manifests), 0),
        Figure("checkpoints left after gc", len(locations) + len(store.unfinished(f"{RUN}/")), KEEP),
        Figure("half-written or half-deleted checkpoints", sum(bool(data.keys) for data in uncommitted)),
        Figure("steps", last_step),
    ], phases


def main() -> None:
    parser = argument_parser(__doc__)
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
