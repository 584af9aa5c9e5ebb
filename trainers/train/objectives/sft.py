"""Next-token prediction, which supervised fine-tuning (SFT) and pretraining both use."""

from collections.abc import Sequence

from orchestrator.data.prepared.reader import PackedSequence
from trainers.train.batches import Example, trained_tokens
from trainers.train.objectives.base import TrainingObjective


class Sft(TrainingObjective):
    """The loss is the mean cross-entropy of the trained tokens."""

    def count(self, batch: Sequence[PackedSequence]) -> int:
        return trained_tokens(batch)

    def loss_function(self, examples: Sequence[Example]) -> None:
        return None
