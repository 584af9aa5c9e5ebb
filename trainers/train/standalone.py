"""Trains without a run, a store or a session, for checks, tests and benchmarks."""

import random
from collections.abc import Callable, Sequence

import numpy as np
import torch

from orchestrator.data.prepared.reader import PackedSequence
from orchestrator.data.prepared.shards import StoredImage
from orchestrator.evaluation.generation import Sampling
from orchestrator.recipe.schema import Recipe
from orchestrator.runs.records.offers import ExecutionConfig
from trainers.inference.engine import Question
from trainers.train.batches import MicroBatcher
from trainers.train.hardware import Hardware
from trainers.train.job import batcher_for, build_engine
from trainers.train.modeling.base import Base
from trainers.train.objectives.base import Learner, create_objective
from trainers.train.parallel.engine import OptimizerCounters
from trainers.train.sampling.samplers import TransformersSampler, rows_at_once
from trainers.train.step import accumulate_gradients

StateCopy = tuple[dict[str, torch.Tensor], OptimizerCounters]


class StandaloneTrainer:
    """An engine with its micro-batcher and objective, which takes steps on the batches that it is given."""

    def __init__(
        self,
        base: Base,
        recipe: Recipe,
        hardware: Hardware,
        execution: ExecutionConfig,
        read_image: Callable[[StoredImage], bytes] | None = None,
    ) -> None:
        self.hardware, self.execution = hardware, execution
        self.engine = build_engine(base, recipe, execution, hardware)
        self.batcher: MicroBatcher = batcher_for(self.engine, recipe, execution, hardware, read_image)
        self.objective = create_objective(recipe)

    @property
    def learner(self) -> Learner:
        return Learner(self.engine, self.batcher, self.hardware)

    def accumulate(self, batch: Sequence[PackedSequence], step: int = 1) -> float:
        """Accumulates the batch's gradients, and returns its loss."""
        rank_loss = accumulate_gradients(self.learner, batch, seed=0, step=step, objective=self.objective)
        return float(self.hardware.sum(rank_loss))

    def step(self, batch: Sequence[PackedSequence], step: int = 1, rate: float = 0.01) -> tuple[float, float]:
        """Takes one optimizer step, and returns the loss and the gradient's norm."""
        loss = self.accumulate(batch, step)
        self.engine.set_rate(rate)
        return loss, self.engine.update()

    def state(self) -> StateCopy:
        return {piece.name: piece.tensor.clone() for piece in self.engine.pieces()}, self.engine.counters()

    def restore(self, state: StateCopy) -> None:
        tensors, counters = state
        for piece in self.engine.pieces():
            piece.tensor.copy_(tensors[piece.name])
        self.engine.after_restore(counters)


def random_batch(
    sequences: int, seq_len: int, vocabulary: int, seed: int = 0, longest: int = 600
) -> list[PackedSequence]:
    """Returns full sequences of random examples of uneven length. The second half of each example is trained."""
    draw, batch = np.random.default_rng(seed), []
    for _ in range(sequences):
        lengths = draw.integers(max(2, longest // 10), longest + 1, seq_len)
        lengths = lengths[: np.searchsorted(lengths.cumsum(), seq_len) + 1]
        positions = np.concatenate([np.arange(length) for length in lengths])[:seq_len]
        trained = positions >= np.repeat(lengths // 2, lengths)[:seq_len]
        batch.append(PackedSequence(draw.integers(0, vocabulary, seq_len), trained, positions))
    return batch


def sampled_batch(learner: Learner, recipe: Recipe, draw: random.Random) -> list[PackedSequence]:
    """Returns a step's answers, of full length, to random prompts of full length. Each has a random advantage."""
    assert recipe.data and recipe.data.seq_len
    model, batcher = learner.engine.model, learner.batcher
    tokens = range(1, model.lm.config.get_text_config().vocab_size)
    prompts = [draw.choices(tokens, k=recipe.data.seq_len) for _ in range(recipe.batch_size)]
    questions = [Question(*entry) for entry in enumerate(prompt for prompt in prompts for _ in range(recipe.samples))]
    sampling = Sampling(max_new_tokens=recipe.new_tokens, temperature=1.0, stops=(0,))
    answers = TransformersSampler(model, rows_at_once(recipe, batcher)).sample(questions, sampling, lambda done: None)
    return [
        PackedSequence.of(question.tokens, answer.tokens, {"advantage": draw.gauss(), "sampler_log_prob": None})
        for question, answer in zip(questions, answers, strict=True)
    ]
