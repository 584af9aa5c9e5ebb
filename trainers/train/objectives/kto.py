"""Kahneman-Tversky optimisation (KTO), which learns from single answers that are labelled desirable or not."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from orchestrator.data.prepared.reader import PackedSequence
from orchestrator.recipe.schema import Recipe
from trainers.train.batches import Example, LossFunction
from trainers.train.hardware import Hardware, on_device
from trainers.train.objectives.base import Batch, Learner
from trainers.train.objectives.reference import ReferenceObjective, log_probs


class Kto(ReferenceObjective):
    """An answer's gain is its log-probability less the reference's. The loss wants desirable gains above a baseline.

    That baseline estimates the KL divergence from the reference, by the mean gain of each prompt with another's answer.
    """

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._kl, self._leads = 0.0, list[torch.Tensor]()

    def score(self, examples: Sequence[Example], token_losses: torch.Tensor) -> torch.Tensor:
        return log_probs(examples, token_losses)

    def to_score(self, batch: Batch) -> Batch:
        return [*batch, *self._mismatched(batch)]

    def begin_batch(self, batch: Batch, learner: Learner) -> Batch:
        self._kl = max(0.0, self.reference.mean_gain(learner, self._mismatched(batch)))
        return batch

    def count(self, batch: Batch) -> int:
        return len(batch)

    def loss_function(self, examples: Sequence[Example]) -> LossFunction:
        return partial(self._loss, examples)

    def take_metrics(self, hardware: Hardware) -> dict[str, float]:
        leads, self._leads = torch.cat(self._leads), []
        total_lead, correct, rows = hardware.sum(
            torch.stack([leads, leads > 0, torch.ones_like(leads)]).sum(1)
        ).tolist()
        return {"margin": total_lead / rows, "accuracy": correct / rows, "kl": self._kl}

    def _loss(self, examples: Sequence[Example], token_losses: torch.Tensor) -> torch.Tensor:
        settings, device = self.recipe.kto, token_losses.device
        labels = np.array([example.attachment["label"] for example in examples], np.bool_)
        signs = on_device(np.where(labels, 1.0, -1.0), device)
        weights = on_device(
            np.where(labels, settings.desirable_weight or 1.0, settings.undesirable_weight or 1.0), device
        )
        gains = self.score(examples, token_losses) - self.reference.look_up(examples, device)
        leads = settings.beta * signs * (gains - self._kl)
        self._leads.append(leads.detach())
        return (weights * (-leads).sigmoid()).sum().float()

    def _mismatched(self, batch: Batch) -> list[PackedSequence]:
        """Returns each row's prompt with the answer of the row before it, cut to the length of a sequence."""
        splits = [np.split(sequence.tokens, [np.argmax(sequence.trained)]) for sequence in batch]
        limit = self.recipe.sequence_tokens
        mismatched = (
            PackedSequence.of(prompt.tolist(), splits[index - 1][1][: limit - len(prompt)].tolist())
            for index, (prompt, _) in enumerate(splits)
        )
        return [replace(row, images=asked.images) for row, asked in zip(mismatched, batch, strict=True)]
