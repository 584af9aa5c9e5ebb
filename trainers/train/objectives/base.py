"""The interface through which the trainer uses an objective, without knowing which objective it is."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from orchestrator.data.prepared.reader import PackedSequence
from orchestrator.messages.errors import OrchError
from orchestrator.recipe.schema import Recipe
from trainers.session.session import Session
from trainers.train.batches import Example, LossFunction, MicroBatch, MicroBatcher
from trainers.train.feed import BatchFeed
from trainers.train.hardware import Hardware
from trainers.train.length import End
from trainers.train.modeling.base import Base
from trainers.train.parallel.engine import Engine

Batch = Sequence[PackedSequence]


class Learner(NamedTuple):
    """A rank's model and optimizer, with what runs batches through them."""

    engine: Engine
    batcher: MicroBatcher
    hardware: Hardware


class Interrupted(Exception):
    """The job was told to stop while it sampled. The weights are still those of the step before."""


class SamplingFailed(OrchError):
    """Every rank raises this together, as for a reward that failed. The weights are sound, and can be saved."""


class TrainingObjective(ABC):
    """A step's loss is the sum of `loss_function` over the micro-batches, divided by `count` of the global batch.

    Every rank calls each method at the same point, so those that take a whole batch or none may be collective.
    """

    # `load` sets this if `prepare` must run the weights that the run began with. A resumed run would not fetch them.
    needs_starting_weights = False
    # `prepare` sets this if it left out later steps, which the run's limits would not allow.
    prepared_until: End | None = None

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def load(self, session: Session, feed: BatchFeed, hardware: Hardware) -> None:  # noqa: B027
        """Reads what earlier attempts have stored for the objective. This runs before the model is built."""

    def prepare(self, session: Session, feed: BatchFeed, learner: Learner, base: Base) -> None:  # noqa: B027
        """Does the set-up that needs the model. This runs before a checkpoint is restored."""

    def answered(self, batch: Batch, step: int) -> Batch:
        """Returns the sequences to train on, given those that a step reads. Held-out rows are step 0."""
        return batch

    def begin_batch(self, batch: Batch, learner: Learner) -> Batch:
        """Works out what the loss needs of the whole batch, and returns the sequences that add to the loss."""
        return batch

    @abstractmethod
    def count(self, batch: Batch) -> int:
        """Returns how many items, such as tokens or pairs, the loss of this global batch is the mean over."""

    def loss_function(self, examples: Sequence[Example]) -> LossFunction | None:
        """Returns the function that turns the cross-entropy of these examples' trained tokens into their summed loss.

        None stands for the plain sum, which the model computes more quickly. A micro-batch may have no examples.
        """
        return None

    def with_loss(self, micro_batch: MicroBatch, batcher: MicroBatcher) -> MicroBatch:
        """Returns the micro-batch with all that its loss needs. It is called just before the forward pass."""
        return replace(micro_batch, loss_function=self.loss_function(micro_batch.examples))

    def held_out_loss(self, batch: Batch, learner: Learner) -> tuple[torch.Tensor | float, int]:
        """Returns this rank's share of the summed loss of held-out rows, and the count of the whole batch."""
        engine, batcher, _ = learner
        parts = batcher.split(self.begin_batch(batch := self.answered(batch, 0), learner))
        return sum(engine.forward(self.with_loss(part, batcher)).double() for part in parts), self.count(batch)

    def take_metrics(self, hardware: Hardware) -> dict[str, float]:
        """Returns what to log beside the loss, over all ranks' micro-batches since the previous call."""
        return {}

    def state(self) -> dict[str, Any]:
        """Returns the JSON that a checkpoint must hold for the objective to go on as if unbroken."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Takes up what `state` returned."""

    def close(self) -> None:  # noqa: B027
        """Ends the objective's own processes, and frees its memory."""


def create_objective(recipe: Recipe) -> TrainingObjective:
    objective_class: type[TrainingObjective] = pkgutil.resolve_name(recipe.training.objective.implementation)
    return objective_class(recipe)
