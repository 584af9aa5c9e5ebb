"""Deal a global batch to the ranks as micro-batches. Every rank sees the whole batch, so none has to ask."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from orchestrator.data.reader import Packed
from orchestrator.runs.parallel_layout import ParallelLayout
from trainers.train.hardware import on_device

LossFunction = Callable[[torch.Tensor], torch.Tensor]  # From each trained token's loss to the summed loss of a pass.


class Example(NamedTuple):
    tokens: NDArray[np.integer]
    trained: NDArray[np.bool_]


@dataclass(frozen=True)
class MicroBatch:
    """One forward pass: examples end to end in one row or, unpacked, one to a row and padded on the right."""

    tokens: torch.Tensor  # [rows, length]
    positions: torch.Tensor  # [rows, length]
    lengths: tuple[int, ...]  # Of the examples.
    sources: torch.Tensor  # Where, in the flattened rows, a trained token is predicted.
    targets: torch.Tensor  # Those tokens.
    index: int  # Of its first example in the global batch. It seeds dropout, whichever rank runs it.
    examples: Sequence[Example] = ()  # In the order of `targets`, without fillers.
    loss_function: LossFunction | None = None  # Without one, the loss is the sum of the trained tokens'.


@dataclass(frozen=True)
class MicroBatcher:
    micro_batch_size: int
    device: torch.device
    layout: ParallelLayout
    rank: int  # This is the process's global rank.
    packed: bool = True  # Whether the model can keep the examples of one row apart.
    multiple_of: int = 1  # Pad each pass to a multiple of this many tokens.
    sides: int = 1  # So many neighbouring examples are scored together, and so share a pass.

    def split(self, batch: Sequence[Packed]) -> list[MicroBatch]:
        """This rank's passes. All ranks make equally many, since each pass may be a collective."""
        groups = list(self._groups(batch))
        shares, own_share = range(self.layout.data_parallel_size), self.layout.data_parallel_rank(self.rank)
        passes = max(sum(share == owner for owner, _, _ in groups) for share in shares)
        mine = [self.collate(examples, index) for owner, index, examples in groups if owner == own_share]
        return mine + [replace(self.collate([_filler(2)], 0), examples=()) for _ in range(passes - len(mine))]

    def _groups(self, batch: Sequence[Packed]) -> Iterator[tuple[int, int, list[Example]]]:
        shares = self.layout.data_parallel_size
        bounds = [-(-len(batch) * share // shares) for share in range(shares + 1)]
        index = 0
        for share, (start, end) in enumerate(pairwise(bounds)):
            for first in range(start, end, self.micro_batch_size):
                sequences = batch[first : min(first + self.micro_batch_size, end)]
                examples = [example for sequence in sequences for example in unpack(sequence)]
                for group in [examples] if self.packed else _rectangles(examples, self.sides):
                    yield share, index, group
                    index += len(group)

    def collate(self, examples: Sequence[Example], index: int) -> MicroBatch:
        lengths, given = [len(example.tokens) for example in examples], examples
        if self.packed:
            if short := -sum(lengths) % self.multiple_of:
                examples, lengths = [*examples, _filler(short)], [*lengths, short]
            rows, width = 1, sum(lengths)
            starts = np.cumsum([0, *lengths[:-1]])
        else:
            rows, width = len(lengths), max(lengths) + -max(lengths) % self.multiple_of
            starts = np.arange(rows) * width
        tokens, positions = np.zeros((2, rows * width), np.int64)
        trained = np.zeros(rows * width, np.bool_)
        for start, length, example in zip(starts, lengths, examples, strict=True):
            tokens[start : start + length] = example.tokens
            trained[start + 1 : start + length] = example.trained[1:]
            span = length if self.packed else width
            positions[start : start + span] = np.arange(span)
        return MicroBatch(
            tokens=self._tensor(tokens.reshape(rows, width)),
            positions=self._tensor(positions.reshape(rows, width)),
            lengths=tuple(lengths),
            sources=self._tensor(np.flatnonzero(trained) - 1),
            targets=self._tensor(tokens[trained]),
            index=index,
            examples=given,
        )

    def _tensor(self, array: NDArray[np.int64]) -> torch.Tensor:
        return on_device(array, self.device)


def unpack(sequence: Packed) -> list[Example]:
    starts = np.flatnonzero(sequence.positions[1:] == 0) + 1
    return list(map(Example, np.split(sequence.tokens, starts), np.split(sequence.trained, starts)))


def trained_tokens(batch: Sequence[Packed]) -> int:
    return sum(int(sequence.trained.sum()) for sequence in batch)


def _filler(length: int) -> Example:
    return Example(np.zeros(length, np.int64), np.zeros(length, np.bool_))


def _rectangles(examples: list[Example], sides: int) -> Iterator[list[Example]]:
    """Groups of similar length that, once padded, take no more memory than the examples did packed."""
    budget = sum(len(example.tokens) for example in examples)
    units = [examples[start : start + sides] for start in range(0, len(examples), sides)]
    left = sorted(((max(len(each.tokens) for each in unit), unit) for unit in units), key=lambda found: -found[0])
    while left:
        count = max(1, budget // (sides * left[0][0]))
        yield [example for _, unit in left[:count] for example in unit]
        left = left[count:]
