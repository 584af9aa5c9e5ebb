"""The interface through which the trainer uses an objective, without knowing which objective it is."""

import pkgutil
from abc import ABC, abstractmethod
from collections.abc import Sequence

from orchestrator.data.prepared.reader import PackedSequence
from orchestrator.recipe.schema import Recipe
from trainers.session.session import Session
from trainers.train.batches import Example, LossFunction, MicroBatcher
from trainers.train.feed import BatchFeed
from trainers.train.hardware import Hardware
from trainers.train.length import End
from trainers.train.parallel.engine import Engine


class TrainingObjective(ABC):
    """A step's loss is the sum of `loss_function` over the micro-batches, divided by `count` of the global batch.

    Every rank calls each method at the same point, so `load`, `prepare` and `take_metrics` may be collective.
    """

    # `load` sets this if `prepare` must run the weights that the run began with. A resumed run would not fetch them.
    needs_starting_weights = False
    # `prepare` sets this if it left out later steps, which the run's limits would not allow.
    prepared_until: End | None = None

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def load(self, session: Session, feed: BatchFeed, hardware: Hardware) -> None:  # noqa: B027
        """Reads what earlier attempts have stored for the objective. This runs before the model is built."""

    def prepare(  # noqa: B027
        self, session: Session, feed: BatchFeed, hardware: Hardware, engine: Engine, batcher: MicroBatcher
    ) -> None:
        """Does the set-up that needs the model. This runs before a checkpoint is restored."""

    @abstractmethod
    def count(self, batch: Sequence[PackedSequence]) -> int:
        """Returns how many items, such as tokens or pairs, the loss of this global batch is the mean over."""

    @abstractmethod
    def loss_function(self, examples: Sequence[Example]) -> LossFunction | None:
        """Returns the function that turns the cross-entropy of these examples' trained tokens into their summed loss.

        None stands for the plain sum, which the model computes more quickly. A micro-batch may have no examples.
        """

    def take_metrics(self, hardware: Hardware) -> dict[str, float]:
        """Returns what to log beside the loss, over all ranks' micro-batches since the previous call."""
        return {}


def create_objective(recipe: Recipe) -> TrainingObjective:
    objective_class: type[TrainingObjective] = pkgutil.resolve_name(recipe.training.objective.implementation)
    return objective_class(recipe)
