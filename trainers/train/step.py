"""Runs the passes of a training step or an evaluation. The loss is the mean over what the objective counts."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch

from orchestrator.data.prepared.reader import PackedSequence
from trainers.train.batches import Example, MicroBatch, MicroBatcher, unpack
from trainers.train.hardware import Hardware
from trainers.train.objectives.base import TrainingObjective
from trainers.train.parallel.engine import WEIGHTS_PREFIX, Engine, evaluation_mode

_PROBE_TOKENS = 32
_LARGEST_WEIGHT = 65504.0  # This is the largest value in fp16.


def accumulate_gradients(
    engine: Engine,
    batcher: MicroBatcher,
    batch: Sequence[PackedSequence],
    *,
    seed: int,
    step: int,
    objective: TrainingObjective,
) -> torch.Tensor:
    """Returns this rank's share of the loss. The gradients are the same however the batch is split."""
    count = max(1, objective.count(batch))
    weight = batcher.layout.ranks / count  # The engine averages the ranks' gradients.
    micro_batches = _micro_batches(objective, batcher, batch)
    loss = torch.zeros((), device=batcher.device)
    stretch = f"/{context_rank}" if (context_rank := batcher.layout.context_rank(batcher.rank)) else ""
    for micro_batch in micro_batches:
        _seed_dropout(batcher.device, f"{seed}/{step}/{micro_batch.index}{stretch}")
        loss += engine.accumulate(micro_batch, weight, last=micro_batch is micro_batches[-1])
    return loss / count


def _micro_batches(
    objective: TrainingObjective, batcher: MicroBatcher, batch: Sequence[PackedSequence]
) -> list[MicroBatch]:
    """Returns this rank's micro-batches, each with the objective's loss function."""
    return [replace(part, loss_function=objective.loss_function(part.examples)) for part in batcher.split(batch)]


def _seed_dropout(device: torch.device, position: str) -> None:
    """Seeds dropout from the position in the run, so that it is the same after a restore on any number of ranks."""
    generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
    generator.manual_seed(int.from_bytes(hashlib.sha256(position.encode()).digest()[:8]))


def evaluate(
    engine: Engine,
    batcher: MicroBatcher,
    hardware: Hardware,
    batches: Iterable[Sequence[PackedSequence]],
    objective: TrainingObjective,
) -> float:
    """Returns the mean loss of the batches, over all ranks."""
    loss, count = torch.zeros((), dtype=torch.float64, device=batcher.device), 0
    with evaluation_mode(engine):
        for batch in batches:
            count += objective.count(batch)
            for micro_batch in _micro_batches(objective, batcher, batch):
                loss += engine.forward(micro_batch)
    return float(hardware.sum(loss)) / max(1, count)


def weights_are_healthy(
    engine: Engine, batcher: MicroBatcher, hardware: Hardware, batch: Sequence[PackedSequence]
) -> bool:
    """Returns whether the weights give a finite loss on a few tokens, and are no larger than any real model's.

    The loss alone would not do: normalisation turns activations that overflow into zeros, whose loss is finite.
    """
    tokens = unpack(batch[0])[0].tokens[:_PROBE_TOKENS]
    with evaluation_mode(engine):
        loss = engine.forward(batcher.collate([Example(tokens, tokens >= 0)], 0))
    weights = [piece.tensor for piece in engine.pieces() if piece.name.startswith(WEIGHTS_PREFIX)]
    largest = torch.stack([torch.stack(weight.aminmax()) for weight in weights]).abs().max() if weights else 0.0
    is_healthy = bool(loss.isfinite()) and bool(largest <= _LARGEST_WEIGHT)
    return not hardware.any(not is_healthy)
