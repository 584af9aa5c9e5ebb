"""Runs the passes of a training step or an evaluation. The loss is the mean over what the objective counts."""

import hashlib
from collections.abc import Iterable
from typing import NamedTuple

import torch

from trainers.train.batches import Example, unpack
from trainers.train.objectives.base import Batch, Learner, TrainingObjective
from trainers.train.parallel.engine import WEIGHTS_PREFIX, evaluation_mode

_PROBE_TOKENS = 32
_LARGEST_WEIGHT = 65504.0  # This is the largest value in fp16.


class HeldOutLoss(NamedTuple):
    mean: float
    items: int  # The mean is over this many of what the objective counts.


def accumulate_gradients(
    learner: Learner, batch: Batch, *, seed: int, step: int, objective: TrainingObjective
) -> torch.Tensor:
    """Returns this rank's share of the loss. The gradients are the same however the batch is split."""
    engine, batcher, _ = learner
    count = max(1, objective.count(batch))
    weight = batcher.layout.ranks / count  # The engine averages the ranks' gradients.
    micro_batches = batcher.split(objective.begin_batch(batch, learner))
    loss = torch.zeros((), device=batcher.device)
    stretch = f"/{context_rank}" if (context_rank := batcher.layout.context_rank(batcher.rank)) else ""
    for micro_batch in micro_batches:
        _seed_dropout(batcher.device, f"{seed}/{step}/{micro_batch.index}{stretch}")
        is_last = micro_batch is micro_batches[-1]
        loss += engine.accumulate(objective.with_loss(micro_batch, batcher), weight, last=is_last)
    return loss / count


def _seed_dropout(device: torch.device, position: str) -> None:
    """Seeds dropout from the position in the run, so that it is the same after a restore on any number of ranks."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(int.from_bytes(hashlib.sha256(position.encode()).digest()[:8]))


def evaluate(learner: Learner, batches: Iterable[Batch], objective: TrainingObjective) -> HeldOutLoss:
    """Returns the mean loss of the batches, over all ranks."""
    loss, count = torch.zeros((), dtype=torch.float64, device=learner.batcher.device), 0
    with evaluation_mode(learner.engine):
        for batch in batches:
            batch_loss, batch_count = objective.held_out_loss(batch, learner)
            loss, count = loss + batch_loss, count + batch_count
    return HeldOutLoss(float(learner.hardware.sum(loss)) / max(1, count), count)


def weights_are_healthy(learner: Learner, batch: Batch) -> bool:
    """Returns whether the weights give a finite loss on a few tokens, and are no larger than any real model's.

    The loss alone would not do: normalisation turns activations that overflow into zeros, whose loss is finite.
    """
    engine, batcher, hardware = learner
    tokens = unpack(batch[0])[0].tokens[:_PROBE_TOKENS]
    with evaluation_mode(engine):
        loss = engine.forward(batcher.collate([Example(tokens, tokens >= 0)], 0))
    weights = [piece.tensor for piece in engine.pieces() if piece.name.startswith(WEIGHTS_PREFIX)]
    largest = torch.stack([torch.stack(weight.aminmax()) for weight in weights]).abs().max() if weights else 0.0
    is_healthy = bool(loss.isfinite()) and bool(largest <= _LARGEST_WEIGHT)
    return not hardware.any(not is_healthy)
