"""Splits a global batch into each rank's micro-batches. Every rank sees the whole batch, so none communicates."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from orchestrator.data.prepared.reader import PackedSequence
from orchestrator.data.prepared.shards import StoredImage
from orchestrator.runs.parallel_layout import ParallelLayout
from trainers.train.hardware import on_device
from trainers.train.images.loader import ImageLoader
from trainers.train.images.pixels import TowerInputs

# This takes the cross-entropy of each trained token, and returns the summed loss of a micro-batch.
LossFunction = Callable[[torch.Tensor], torch.Tensor]
# This returns a model's logits for a slice of a micro-batch's trained tokens.
Predictions = Callable[[slice], torch.Tensor]


class Example(NamedTuple):
    """The tokens of one example, with a mask of those that the loss counts."""

    tokens: NDArray[np.integer]
    trained: NDArray[np.bool_]
    attachment: Mapping[str, Any] = {}  # This is its sequence's.
    images: tuple[StoredImage, ...] = ()


@dataclass(frozen=True)
class MicroBatch:
    """The input of one forward pass.

    Packed examples lie end to end in one row. Otherwise each has its own row, which is padded on the right. Under
    context parallelism the tensors cover only this rank's stretch of the row, and `lengths` and `examples` all of it.
    """

    tokens: torch.Tensor  # The shape of this and of `positions` is [rows, length].
    positions: torch.Tensor
    lengths: tuple[int, ...]  # These are the examples' lengths.
    sources: torch.Tensor  # These positions in the flattened rows each predict a trained token.
    targets: torch.Tensor  # These are the tokens that `sources` predict.
    index: int  # This is the first example's index in the global batch. It seeds dropout, on whichever rank.
    examples: Sequence[Example] = ()  # They are in the order of `targets`, and padding examples are left out.
    loss_function: LossFunction | None = None  # None means the sum of the trained tokens' cross-entropy.
    other_targets: tuple[int, int] = (0, 0)  # Other ranks have this many of the row's targets before and after these.
    temperature: float = 1.0  # The logits are divided by this.
    teacher: Predictions | None = None  # With a teacher, a token's loss is the KL divergence from its prediction.
    load_image: Callable[[StoredImage], TowerInputs] | None = None


@dataclass(frozen=True)
class MicroBatcher:
    micro_batch_size: int
    device: torch.device
    layout: ParallelLayout
    rank: int  # This is the process's global rank.
    packed: bool = True  # The model can keep the examples of one row apart.
    multiple_of: int = 1  # A rank's part of each micro-batch is padded to a multiple of this many tokens.
    sides: int = 1  # This many neighbouring examples are scored together, and so share a micro-batch.
    images: ImageLoader | None = None

    def split(self, batch: Sequence[PackedSequence]) -> list[MicroBatch]:
        """Returns this rank's micro-batches. Empty ones give all ranks equally many, since a pass may be collective."""
        groups = list(self._groups(batch))
        data_ranks, own_data_rank = range(self.layout.data_parallel_size), self.layout.data_parallel_rank(self.rank)
        passes = max(sum(data_rank == owner for owner, _, _ in groups) for data_rank in data_ranks)
        micro_batches = [self.collate(examples, index) for owner, index, examples in groups if owner == own_data_rank]
        if self.images:
            self.images.expect(self._own_images(groups))
        return micro_batches + [
            replace(self.collate([_padding_example(2)], 0), examples=()) for _ in range(passes - len(micro_batches))
        ]

    def prefetch(self, batch: Sequence[PackedSequence]) -> None:
        """Starts loading this rank's first images of a batch that will be split later. Any thread may call it."""
        if self.images:
            self.images.start(self._own_images(self._groups(batch)))

    def _own_images(self, groups: Iterable[tuple[int, int, list[Example]]]) -> Iterator[StoredImage]:
        own = (examples for owner, _, examples in groups if owner == self.layout.data_parallel_rank(self.rank))
        return (image for examples in own for example in examples for image in example.images)

    def _groups(self, batch: Sequence[PackedSequence]) -> Iterator[tuple[int, int, list[Example]]]:
        """Yields each micro-batch of every rank as (data-parallel rank, index of its first example, examples)."""
        size = self.layout.data_parallel_size
        bounds = [-(-len(batch) * data_rank // size) for data_rank in range(size + 1)]
        index = 0
        for data_rank, (start, end) in enumerate(pairwise(bounds)):
            for first in range(start, end, self.micro_batch_size):
                sequences = batch[first : min(first + self.micro_batch_size, end)]
                examples = examples_of(sequences)
                for group in [examples] if self.packed else _group_by_length(examples, self.sides):
                    yield data_rank, index, group
                    index += len(group)

    def collate(self, examples: Sequence[Example], index: int) -> MicroBatch:
        lengths, real_examples = [len(example.tokens) for example in examples], examples
        if self.packed:
            if padding := -sum(lengths) % (self.multiple_of * self.layout.context_parallel):
                examples, lengths = [*examples, _padding_example(padding)], [*lengths, padding]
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
        sources, stretch = np.flatnonzero(trained) - 1, rows * width // self.layout.context_parallel
        start = stretch * self.layout.context_rank(self.rank)
        first, end = np.searchsorted(sources, (start, start + stretch)).tolist()
        return MicroBatch(
            tokens=self._tensor(tokens[start : start + stretch].reshape(rows, -1)),
            positions=self._tensor(positions[start : start + stretch].reshape(rows, -1)),
            lengths=tuple(lengths),
            sources=self._tensor(sources[first:end] - start),
            targets=self._tensor(tokens[sources[first:end] + 1]),
            index=index,
            examples=real_examples,
            other_targets=(first, len(sources) - end),
            load_image=self.images.get if self.images else None,
        )

    def _tensor(self, array: NDArray[np.int64]) -> torch.Tensor:
        return on_device(array, self.device)


def unpack(sequence: PackedSequence) -> list[Example]:
    """Splits a packed sequence into its examples."""
    starts = np.flatnonzero(sequence.positions[1:] == 0) + 1
    parts = zip(np.split(sequence.tokens, starts), np.split(sequence.trained, starts), strict=True)
    return [Example(*part, sequence.attachment, sequence.images.get(number, ())) for number, part in enumerate(parts)]


def examples_of(batch: Sequence[PackedSequence]) -> list[Example]:
    return [example for sequence in batch for example in unpack(sequence)]


def trained_tokens(batch: Sequence[PackedSequence]) -> int:
    return sum(int(sequence.trained.sum()) for sequence in batch)


def _padding_example(length: int) -> Example:
    """Returns a padding example, none of whose tokens are trained."""
    return Example(np.zeros(length, np.int64), np.zeros(length, np.bool_))


def _group_by_length(examples: list[Example], sides: int) -> Iterator[list[Example]]:
    """Yields groups of examples of similar length.

    Once padded, no group is larger than all the examples were packed.
    """
    token_budget = sum(len(example.tokens) for example in examples)
    units = [examples[start : start + sides] for start in range(0, len(examples), sides)]
    remaining = sorted(((max(len(side.tokens) for side in unit), unit) for unit in units), key=lambda entry: -entry[0])
    while remaining:
        count = max(1, token_budget // (sides * remaining[0][0]))
        yield [example for _, unit in remaining[:count] for example in unit]
        remaining = remaining[count:]
