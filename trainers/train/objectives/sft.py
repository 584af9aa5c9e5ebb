"""Next-token prediction, which supervised fine-tuning (SFT) and pretraining both use."""

from trainers.train.batches import trained_tokens
from trainers.train.objectives.base import Batch, TrainingObjective


class Sft(TrainingObjective):
    """The loss is the mean cross-entropy of the trained tokens."""

    def count(self, batch: Batch) -> int:
        return trained_tokens(batch)
