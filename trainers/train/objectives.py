"""What a step's loss is, and what it is the mean over. Their traits are in orchestrator/recipe/training.py."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import xxhash
from torch.nn.functional import logsigmoid

from orchestrator.data.reader import Packed
from trainers.train.batches import Example, MicroBatch, MicroBatcher, trained_tokens, unpack
from trainers.train.engine import Engine, scoring
from trainers.train.hardware import Hardware, on_device

Reference = dict[int, float]  # By `pair_keys`: how much likelier the starting weights find the chosen side, in nats.


class NextToken:
    """The mean over the trained tokens."""

    def count(self, batch: Sequence[Packed]) -> int:
        return trained_tokens(batch)

    def passes(self, batcher: MicroBatcher, batch: Sequence[Packed]) -> list[MicroBatch]:
        return batcher.deal(batch)

    def figures(self, hardware: Hardware) -> dict[str, float]:
        """Collective. What else is worth logging of the passes since the last call."""
        return {}


NEXT_TOKEN = NextToken()


class Preference(NextToken):
    """DPO's sigmoid loss, as the mean over the pairs."""

    def __init__(self, beta: float, reference: Reference) -> None:
        self._beta, self.reference = beta, reference
        self._margins: list[torch.Tensor] = []

    def count(self, batch: Sequence[Packed]) -> int:
        return sum(int(np.count_nonzero(sequence.positions == 0)) for sequence in batch) // 2

    def passes(self, batcher: MicroBatcher, batch: Sequence[Packed]) -> list[MicroBatch]:
        return [replace(each, score=partial(self._loss, each.examples)) for each in batcher.deal(batch)]

    def figures(self, hardware: Hardware) -> dict[str, float]:
        margins, self._margins = torch.cat(self._margins), []
        sums = torch.stack([margins, margins > 0, torch.ones_like(margins)]).sum(1)
        margin, right, pairs = hardware.sum(sums).tolist()
        return {"margin": margin / pairs, "accuracy": right / pairs}

    def lacks(self, batch: Sequence[Packed]) -> bool:
        return any(key not in self.reference for sequence in batch for key in pair_keys(unpack(sequence)))

    def measure(self, engine: Engine, batcher: MicroBatcher, hardware: Hardware, batch: Sequence[Packed]) -> Reference:
        """Collective, and only while the engine has its starting weights. Returns what is new to the reference."""
        keys = [key for sequence in batch for key in pair_keys(unpack(sequence))]
        place = {key: at for at, key in enumerate(keys)}  # A pair may occur twice.
        found = torch.zeros((2, len(keys)), dtype=torch.float64, device=batcher.device)

        def note(examples: Sequence[Example], losses: torch.Tensor) -> torch.Tensor:
            places = on_device(np.array([place[key] for key in pair_keys(examples)], np.int64), batcher.device)
            leads = _leads(examples, losses.detach())
            found.index_add_(1, places, torch.stack([leads, torch.ones_like(leads)]))
            return losses.sum()

        with scoring(engine):
            for each in batcher.deal(batch):
                engine.forward(replace(each, score=partial(note, each.examples)))
        leads = torch.div(*hardware.sum(found)).tolist()
        new = {key: leads[at] for key, at in place.items() if key not in self.reference}
        self.reference |= new
        return new

    def _loss(self, examples: Sequence[Example], losses: torch.Tensor) -> torch.Tensor:
        before = on_device(np.array([self.reference[key] for key in pair_keys(examples)], np.float64), losses.device)
        margins = self._beta * (_leads(examples, losses) - before)
        self._margins.append(margins.detach())
        return -logsigmoid(margins).sum().float()


def pair_keys(examples: Sequence[Example]) -> list[int]:
    """By content, so that they hold for any order, packing and number of ranks."""
    sides = [each.tokens.astype("<i8").tobytes() + each.trained.tobytes() for each in examples]
    return [xxhash.xxh3_64_intdigest(b"|".join(pair)) for pair in zip(sides[::2], sides[1::2], strict=True)]


def _leads(examples: Sequence[Example], losses: torch.Tensor) -> torch.Tensor:
    """Each pair's log-probability of the chosen side, less the rejected one's. In fp64, as both are long sums."""
    counts = np.array([np.count_nonzero(example.trained[1:]) for example in examples], np.int64)
    owners = on_device(np.repeat(np.arange(len(examples)), counts), losses.device)
    sums = losses.new_zeros(len(examples), dtype=torch.float64).index_add(0, owners, losses.double())
    return sums[1::2] - sums[::2]
