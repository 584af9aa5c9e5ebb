"""Direct preference optimisation (DPO), which learns to prefer a chosen answer to a rejected one."""

from collections.abc import Sequence
from functools import partial

import torch
from torch.nn.functional import logsigmoid

from orchestrator.data.prepared.reader import PackedSequence
from orchestrator.recipe.schema import Recipe
from trainers.session.session import Session
from trainers.train.batches import Example, LossFunction, MicroBatcher
from trainers.train.feed import BatchFeed
from trainers.train.hardware import Hardware
from trainers.train.objectives.base import TrainingObjective
from trainers.train.objectives.pairs import ReferenceScores, count_pairs, log_ratios
from trainers.train.parallel.engine import Engine


class Dpo(TrainingObjective):
    """The loss is DPO's sigmoid loss, as the mean over the pairs. The starting weights are the reference model."""

    def __init__(self, recipe: Recipe) -> None:
        super().__init__(recipe)
        self.reference = ReferenceScores()
        self._margins: list[torch.Tensor] = []

    def load(self, session: Session, feed: BatchFeed, hardware: Hardware) -> None:
        self.needs_starting_weights = not self.reference.load(session, feed, hardware)

    def prepare(
        self, session: Session, feed: BatchFeed, hardware: Hardware, engine: Engine, batcher: MicroBatcher
    ) -> None:
        if self.needs_starting_weights:
            self.prepared_until = self.reference.score_missing(session, feed, hardware, engine, batcher)

    def count(self, batch: Sequence[PackedSequence]) -> int:
        return count_pairs(batch)

    def loss_function(self, examples: Sequence[Example]) -> LossFunction:
        return partial(self._loss, examples)

    def take_metrics(self, hardware: Hardware) -> dict[str, float]:
        margins, self._margins = torch.cat(self._margins), []
        sums = torch.stack([margins, margins > 0, torch.ones_like(margins)]).sum(1)
        total_margin, correct_pairs, pairs = hardware.sum(sums).tolist()
        return {"margin": total_margin / pairs, "accuracy": correct_pairs / pairs}

    def _loss(self, examples: Sequence[Example], token_losses: torch.Tensor) -> torch.Tensor:
        reference_ratios = self.reference.look_up(examples, token_losses.device)
        margins = self.recipe.dpo.beta * (log_ratios(examples, token_losses) - reference_ratios)
        self._margins.append(margins.detach())
        return -logsigmoid(margins).sum().float()
