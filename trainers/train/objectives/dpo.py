"""Direct preference optimisation (DPO) and its relatives, which learn to prefer a chosen answer to a rejected one.

A pair is two neighbouring examples: the chosen answer, then the rejected one.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch.nn.functional import logsigmoid

from orchestrator.recipe.schema import Recipe
from trainers.train.batches import Example, LossFunction, MicroBatch, MicroBatcher, examples_of
from trainers.train.hardware import Hardware, on_device
from trainers.train.objectives.base import Batch, Learner
from trainers.train.objectives.reference import ReferenceObjective, log_probs, mean_log_probs

_LEAST_LOSS = 1e-12  # The odds of an answer with no loss at all would be infinite.


class Dpo(ReferenceObjective):
    """The loss is the mean over the pairs of `dpo.loss`. The starting weights are the reference model."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self._beta, self._margins = recipe.dpo.beta_or_default, list[torch.Tensor]()

    def score(self, examples: Sequence[Example], token_losses: torch.Tensor) -> torch.Tensor:
        """Returns how much likelier each chosen answer is: in all for the sigmoid loss, and otherwise per token."""
        sides = (log_probs if self.recipe.dpo.loss == "sigmoid" else mean_log_probs)(examples, token_losses)
        return sides[::2] - sides[1::2]

    def count(self, batch: Batch) -> int:
        return sum(int(np.count_nonzero(sequence.positions == 0)) for sequence in batch) // 2

    def loss_function(self, examples: Sequence[Example]) -> LossFunction:
        return partial(self._loss, examples)

    def take_metrics(self, hardware: Hardware) -> dict[str, float]:
        margins, self._margins = torch.cat(self._margins), []
        sums = torch.stack([margins, margins > 0, torch.ones_like(margins)]).sum(1)
        total_margin, correct_pairs, pairs = hardware.sum(sums).tolist()
        return {"margin": total_margin / pairs, "accuracy": correct_pairs / pairs}

    def _loss(self, examples: Sequence[Example], token_losses: torch.Tensor) -> torch.Tensor:
        settings, leads = self.recipe.dpo, self.score(examples, token_losses)
        if self.recipe.training.objective.has_reference:
            leads = leads - self.reference.look_up(examples, token_losses.device)
        self._margins.append(self._beta * leads.detach())
        if settings.loss == "ipo":
            return (leads - 1 / (2 * self._beta)).square().sum().float()
        return -logsigmoid(self._beta * leads - settings.simpo_gamma * (settings.loss == "simpo")).sum().float()


class Orpo(Dpo):
    """The loss is the chosen text's mean cross-entropy, plus `beta` times the loss of the answers' odds ratio.

    As in TRL and in the authors' code, the cross-entropy includes the prompt.
    """

    _pairs_per_token = 0.0

    def begin_batch(self, batch: Batch, learner: Learner) -> Batch:
        self._pairs_per_token = self.count(batch) / sum(len(chosen.tokens) - 1 for chosen in examples_of(batch)[::2])
        return batch

    def with_loss(self, micro_batch: MicroBatch, batcher: MicroBatcher) -> MicroBatch:
        if examples := micro_batch.examples:
            micro_batch = batcher.collate(_with_chosen_prompts(examples), micro_batch.index)
        return replace(micro_batch, loss_function=partial(self._loss, examples))

    def _loss(self, examples: Sequence[Example], token_losses: torch.Tensor) -> torch.Tensor:
        widened = _with_chosen_prompts(examples)
        masks = [example.trained[1:][wide.trained[1:]] for example, wide in zip(examples, widened, strict=True)]
        answers = on_device(np.flatnonzero(np.concatenate([np.zeros(0, np.bool_), *masks])), token_losses.device)
        means = mean_log_probs(examples, token_losses[answers]).clamp(max=-_LEAST_LOSS)
        log_odds = means - (-means.expm1()).log()
        self._margins.append(self._beta * (means[::2] - means[1::2]).detach())
        likelihood = self._pairs_per_token * log_probs(widened, token_losses)[::2].sum()
        return -(likelihood + self._beta * logsigmoid(log_odds[::2] - log_odds[1::2]).sum()).float()


def _with_chosen_prompts(examples: Sequence[Example]) -> list[Example]:
    """Returns the pairs with every token of each chosen side trained."""
    return [
        example if index % 2 else example._replace(trained=np.ones_like(example.trained))
        for index, example in enumerate(examples)
    ]
