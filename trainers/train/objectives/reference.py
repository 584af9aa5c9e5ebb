"""Scores rows both with the weights in training and with the weights that the run began with, which are the reference.

A row is one example, or the neighbouring examples of a pair. What its score is, the objective says.
"""

import math
import statistics
import time
from abc import abstractmethod
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import xxhash
from numpy.typing import NDArray

from orchestrator.checkpoints.catalog import latest_step
from orchestrator.data.prepared.shards import digest
from orchestrator.messages.errors import OrchError
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.layout import RunKeys
from orchestrator.storage.base import Store
from orchestrator.system.threads import in_parallel
from trainers.session.session import Session
from trainers.train.batches import Example, examples_of
from trainers.train.feed import BatchFeed
from trainers.train.hardware import Hardware, on_device
from trainers.train.length import End
from trainers.train.modeling.base import Base
from trainers.train.objectives.base import Batch, Learner, TrainingObjective
from trainers.train.parallel.engine import evaluation_mode

Scores = dict[int, float]  # This maps the key of a row to its score.
_FILE_ROW = np.dtype([("key", "<u8"), ("score", "<f8")])
_STORE_EVERY_S = 30.0
_BATCHES_TIMED = 9
_LEAST_PASSES_PER_STEP = 2.0  # A training step takes at least as long as this many forward passes.


def target_counts(examples: Sequence[Example]) -> NDArray[np.int64]:
    return np.array([np.count_nonzero(example.trained[1:]) for example in examples], np.int64)


def log_probs(examples: Sequence[Example], token_losses: torch.Tensor) -> torch.Tensor:
    """Returns each example's log-probability. It is in fp64, since losses take differences of these long sums."""
    example_of_token = on_device(np.repeat(np.arange(len(examples)), target_counts(examples)), token_losses.device)
    zeros = token_losses.new_zeros(len(examples), dtype=torch.float64)
    return -zeros.index_add(0, example_of_token, token_losses.double())


def mean_log_probs(examples: Sequence[Example], token_losses: torch.Tensor) -> torch.Tensor:
    return log_probs(examples, token_losses) / on_device(target_counts(examples).clip(min=1), token_losses.device)


class ReferenceObjective(TrainingObjective):
    """An objective whose loss may compare each row's score with the reference's."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.reference = ReferenceScores(self)

    @abstractmethod
    def score(self, examples: Sequence[Example], token_losses: torch.Tensor) -> torch.Tensor:
        """Returns one number for each row."""

    def to_score(self, batch: Batch) -> Batch:
        """Returns all the sequences whose reference scores the loss of this batch needs."""
        return batch

    def load(self, session: Session, feed: BatchFeed, hardware: Hardware) -> None:
        has_reference = self.recipe.training.objective.has_reference
        self.needs_starting_weights = has_reference and not self.reference.load(session, feed, hardware)

    def prepare(self, session: Session, feed: BatchFeed, learner: Learner, base: Base) -> None:
        if self.needs_starting_weights:
            self.prepared_until = self.reference.score_missing(session, feed, learner)


class ReferenceScores:
    """The scores that the starting weights give to a run's rows.

    They are computed once and kept in the store, so no second model is ever held in memory. Each stored file is named
    by the hash of its content. A damaged file is ignored, and its rows are scored again.
    """

    def __init__(self, objective: ReferenceObjective) -> None:
        self._objective, self._sides = objective, objective.recipe.training.objective.sides
        self._scores: Scores = {}

    def look_up(self, examples: Sequence[Example], device: torch.device) -> torch.Tensor:
        return on_device(np.array([self._scores[key] for key in self._keys(examples)], np.float64), device)

    def mean_gain(self, learner: Learner, batch: Batch) -> float:
        """Returns by how much the present weights' scores exceed the reference's, on average. This is collective."""
        scores = self._present_scores(learner, batch)
        return statistics.fmean(scores[key] - self._scores[key] for key in self._keys(examples_of(batch)))

    def load(self, session: Session, feed: BatchFeed, hardware: Hardware) -> bool:
        """Reads the stored scores, and returns whether they cover all of the run's rows. This is collective."""
        if session.spec.is_bench_trial:  # A bench measures only speed, which is the same for any scores.
            self._scores = defaultdict(float)
            return True
        self._scores = _read_scores(session.retrying_store, session.spec.name)
        return not hardware.any(any(self._has_unscored_row(batch) for _, batch in feed.every_batch()))

    def score_missing(self, session: Session, feed: BatchFeed, learner: Learner) -> End | None:
        """Scores and stores the rows that have no score yet. This is collective, and must come before a restore.

        Whole batches are scored, so that no bit of a score depends on where an earlier attempt was interrupted. Under
        `train.steps: auto` it stops once there is no time to train on more, and returns the last step that is scored.
        """
        session.reporter.set_phase("scoring")
        hardware, rows = learner.hardware, "pairs" if self._sides > 1 else "answers"
        unstored: Scores = {}
        stored_at = time.monotonic()

        def store() -> None:
            if unstored and hardware.rank == 0:
                content = np.array(list(unstored.items()), _FILE_ROW).tobytes()
                session.retrying_store.put(f"{RunKeys(session.spec.name).reference}{digest(content)}.bin", content)
                print(
                    f"The starting weights have scored {len(self._scores):,} {rows}.",
                    flush=True,
                )
            unstored.clear()

        end, clock = None, _ScoringClock(session, hardware)
        for step, batch in feed.every_batch():
            session.reporter.keep_alive()
            if hardware.any(self._has_unscored_row(batch)):
                if end := clock.end_before(step):
                    break
                with clock.timing():
                    unstored |= (new_scores := self.score_batch(learner, batch))
                if not all(map(math.isfinite, new_scores.values())):
                    raise OrchError("The starting weights give a loss that is not finite. In fp16, try bf16.")
            if time.monotonic() - stored_at > _STORE_EVERY_S:
                store()
                stored_at = time.monotonic()
        store()
        return end

    def score_batch(self, learner: Learner, batch: Batch) -> Scores:
        """Adds the scores that a global batch needs, and returns those that are new.

        This is collective, and the engine must still have its starting weights.
        """
        scores = self._present_scores(learner, self._objective.to_score(batch))
        new_scores = {key: score for key, score in scores.items() if key not in self._scores}
        self._scores |= new_scores
        return new_scores

    def _present_scores(self, learner: Learner, batch: Batch) -> Scores:
        engine, batcher, hardware = learner
        keys = self._keys(examples_of(batch))
        index_of = {key: index for index, key in enumerate(keys)}  # A row that occurs twice gets its mean score.
        sums_and_counts = torch.zeros((2, len(keys)), dtype=torch.float64, device=batcher.device)

        def record(examples: Sequence[Example], token_losses: torch.Tensor) -> torch.Tensor:
            indices = on_device(np.array([index_of[key] for key in self._keys(examples)], np.int64), batcher.device)
            scores = self._objective.score(examples, token_losses.detach())
            sums_and_counts.index_add_(1, indices, torch.stack([scores, torch.ones_like(scores)]))
            return token_losses.sum()

        with evaluation_mode(engine):
            for micro_batch in batcher.split(batch):
                engine.forward(replace(micro_batch, loss_function=partial(record, micro_batch.examples)))
        means = torch.div(*hardware.sum(sums_and_counts)).tolist()
        return {key: means[index] for key, index in index_of.items()}

    def _has_unscored_row(self, batch: Batch) -> bool:
        return any(key not in self._scores for key in self._keys(examples_of(self._objective.to_score(batch))))

    def _keys(self, examples: Sequence[Example]) -> list[int]:
        """Returns a hash of each row's content, which identifies it under any order, packing and number of ranks."""
        parts = [
            b"".join(
                [one.tokens.astype("<i8").tobytes(), one.trained.tobytes(), *(i.hash.encode() for i in one.images)]
            )
            for one in examples
        ]
        sides = self._sides
        return [xxhash.xxh3_64_intdigest(b"|".join(parts[at : at + sides])) for at in range(0, len(parts), sides)]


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


def _read_scores(store: Store, run: str) -> Scores:
    paths = [entry.key for entry in store.list(RunKeys(run).reference) if entry.key.endswith(".bin")]
    files = zip(paths, in_parallel(store.get, paths), strict=True)
    undamaged = (content for path, content in files if path.endswith(f"/{digest(content)}.bin"))
    return {key: score for content in undamaged for key, score in np.frombuffer(content, _FILE_ROW).tolist()}
