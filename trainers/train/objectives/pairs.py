"""Scores preference pairs, both with the weights in training and with the weights that the run began with.

A pair is two neighbouring examples: the chosen answer, then the rejected one. Its score is its log-ratio, which is the
log-probability of the chosen answer minus that of the rejected one.
"""

import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import xxhash

from orchestrator.checkpoints.catalog import latest_step
from orchestrator.data.prepared.reader import PackedSequence
from orchestrator.data.prepared.shards import digest
from orchestrator.messages.errors import OrchError
from orchestrator.runs.records.layout import RunKeys
from orchestrator.storage.base import Store
from orchestrator.system.threads import in_parallel
from trainers.session.session import Session
from trainers.train.batches import Example, MicroBatcher, unpack
from trainers.train.feed import BatchFeed
from trainers.train.hardware import Hardware, on_device
from trainers.train.length import End
from trainers.train.parallel.engine import Engine, evaluation_mode

Scores = dict[int, float]  # This maps the key of a pair to its log-ratio.
_FILE_ROW = np.dtype([("key", "<u8"), ("log_ratio", "<f8")])
_STORE_EVERY_S = 30.0
_BATCHES_TIMED = 9
_LEAST_PASSES_PER_STEP = 2.0  # A training step takes at least as long as this many forward passes.


def count_pairs(batch: Sequence[PackedSequence]) -> int:
    return sum(int(np.count_nonzero(sequence.positions == 0)) for sequence in batch) // 2


def log_ratios(examples: Sequence[Example], token_losses: torch.Tensor) -> torch.Tensor:
    """Returns the log-ratio of each pair. It is computed in fp64, because it is the difference of two long sums."""
    counts = np.array([np.count_nonzero(example.trained[1:]) for example in examples], np.int64)
    example_of_token = on_device(np.repeat(np.arange(len(examples)), counts), token_losses.device)
    zeros = token_losses.new_zeros(len(examples), dtype=torch.float64)
    example_losses = zeros.index_add(0, example_of_token, token_losses.double())
    return example_losses[1::2] - example_losses[::2]


class ReferenceScores:
    """The log-ratios that the starting weights give to a run's pairs.

    They are computed once and kept in the store, so no second model is ever held in memory. Each stored file is named
    by the hash of its content. A damaged file is ignored, and its pairs are scored again.
    """

    def __init__(self) -> None:
        self._scores: Scores = {}

    def look_up(self, examples: Sequence[Example], device: torch.device) -> torch.Tensor:
        return on_device(np.array([self._scores[key] for key in _pair_keys(examples)], np.float64), device)

    def load(self, session: Session, feed: BatchFeed, hardware: Hardware) -> bool:
        """Reads the stored scores, and returns whether they cover all of the run's pairs. This is collective."""
        if session.spec.is_bench_trial:  # A bench measures only speed, which is the same for any scores.
            self._scores = defaultdict(float)
            return True
        self._scores = _read_scores(session.retrying_store, session.spec.name)
        return not hardware.any(any(self._has_unscored_pair(batch) for _, batch in feed.every_batch()))

    def score_missing(
        self, session: Session, feed: BatchFeed, hardware: Hardware, engine: Engine, batcher: MicroBatcher
    ) -> End | None:
        """Scores and stores the pairs that have no score yet. This is collective, and must come before a restore.

        Whole batches are scored, so that no bit of a score depends on where an earlier attempt was interrupted. Under
        `train.steps: auto` it stops once there is no time to train on more, and returns the last step that is scored.
        """
        session.reporter.set_phase("scoring")
        unstored: Scores = {}
        stored_at = time.monotonic()

        def store() -> None:
            if unstored and hardware.rank == 0:
                content = np.array(list(unstored.items()), _FILE_ROW).tobytes()
                session.retrying_store.put(f"{RunKeys(session.spec.name).reference}{digest(content)}.bin", content)
                print(f"The starting weights have scored {len(self._scores):,} pairs.", flush=True)
            unstored.clear()

        end, clock = None, _ScoringClock(session, hardware)
        for step, batch in feed.every_batch():
            session.reporter.keep_alive()
            if hardware.any(self._has_unscored_pair(batch)):
                if end := clock.end_before(step):
                    break
                with clock.timing():
                    unstored |= (new_scores := self.score_batch(engine, batcher, hardware, batch))
                if not all(map(math.isfinite, new_scores.values())):
                    raise OrchError("The starting weights give a loss that is not finite. In fp16, try bf16.")
            if time.monotonic() - stored_at > _STORE_EVERY_S:
                store()
                stored_at = time.monotonic()
        store()
        return end

    def score_batch(
        self, engine: Engine, batcher: MicroBatcher, hardware: Hardware, batch: Sequence[PackedSequence]
    ) -> Scores:
        """Adds the scores of a global batch, and returns those that are new.

        This is collective, and the engine must still have its starting weights.
        """
        keys = [key for sequence in batch for key in _pair_keys(unpack(sequence))]
        index_of = {key: index for index, key in enumerate(keys)}  # A pair that occurs twice gets its mean score.
        sums_and_counts = torch.zeros((2, len(keys)), dtype=torch.float64, device=batcher.device)

        def record(examples: Sequence[Example], token_losses: torch.Tensor) -> torch.Tensor:
            indices = on_device(np.array([index_of[key] for key in _pair_keys(examples)], np.int64), batcher.device)
            ratios = log_ratios(examples, token_losses.detach())
            sums_and_counts.index_add_(1, indices, torch.stack([ratios, torch.ones_like(ratios)]))
            return token_losses.sum()

        with evaluation_mode(engine):
            for micro_batch in batcher.split(batch):
                engine.forward(replace(micro_batch, loss_function=partial(record, micro_batch.examples)))
        means = torch.div(*hardware.sum(sums_and_counts)).tolist()
        new_scores = {key: means[index] for key, index in index_of.items() if key not in self._scores}
        self._scores |= new_scores
        return new_scores

    def _has_unscored_pair(self, batch: Sequence[PackedSequence]) -> bool:
        return any(key not in self._scores for sequence in batch for key in _pair_keys(unpack(sequence)))


class _ScoringClock:
    """Tells from the time that scoring takes how many steps a run with `train.steps: auto` could still train."""

    def __init__(self, session: Session, hardware: Hardware) -> None:
        self._session, self._hardware, self._is_limited = session, hardware, session.spec.recipe.train.has_auto_steps
        self._saved_step = (latest_step(session.retrying_store, session.spec.name) or 0) if self._is_limited else 0
        self._batches_s: deque[float] = deque(maxlen=_BATCHES_TIMED)

    @contextmanager
    def timing(self) -> Iterator[None]:
        began_at = time.monotonic()
        yield
        self._batches_s.append(time.monotonic() - began_at)

    def end_before(self, step: int) -> End | None:
        """Returns the end of the run if there is no time to train this step. This is collective."""
        if not self._is_limited or len(self._batches_s) < _BATCHES_TIMED or step <= self._saved_step + _BATCHES_TIMED:
            return None
        step_s = _LEAST_PASSES_PER_STEP * statistics.median(self._batches_s)
        ends_at = time.time() + (step - self._saved_step) * step_s
        passed = {limit.cause for limit in self._session.time_limits() if limit.ends_at < ends_at}
        for cause in ("budget", "deadline"):
            if self._hardware.any(self._hardware.rank == 0 and cause in passed):
                return End(step - 1, cause)
        return None


def _pair_keys(examples: Sequence[Example]) -> list[int]:
    """Returns a hash of each pair's content, which identifies the pair under any order, packing and number of ranks."""
    sides = [example.tokens.astype("<i8").tobytes() + example.trained.tobytes() for example in examples]
    return [xxhash.xxh3_64_intdigest(b"|".join(pair)) for pair in zip(sides[::2], sides[1::2], strict=True)]


def _read_scores(store: Store, run: str) -> Scores:
    paths = [entry.key for entry in store.list(RunKeys(run).reference) if entry.key.endswith(".bin")]
    files = zip(paths, in_parallel(store.get, paths), strict=True)
    undamaged = (content for path, content in files if path.endswith(f"/{digest(content)}.bin"))
    return {key: log_ratio for content in undamaged for key, log_ratio in np.frombuffer(content, _FILE_ROW).tolist()}
