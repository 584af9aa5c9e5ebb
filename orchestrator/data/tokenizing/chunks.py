"""A chunk holds many tokenized examples in a few arrays, as they pass from tokenizing to packing."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import compress, pairwise, repeat
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from orchestrator.data.images.loading import LoadedImage
from orchestrator.data.prepared import shards
from orchestrator.data.prepared.shards import FlaggedTokens
from orchestrator.data.tally import Tally


class Chunk(NamedTuple):
    """The examples of a batch of rows. `lengths`, `starts_row` and `keys` have one item for each example."""

    flagged_tokens: FlaggedTokens  # The examples lie end to end here, with the flags that `shards.py` defines.
    lengths: NDArray[np.uint32]
    # This marks each row's first example. A row's examples are held out together.
    starts_row: NDArray[np.bool_]
    keys: NDArray[np.uint64]  # This is the `row_key` of the example's row.
    tally: Tally
    attachments: Sequence[bytes] = ()  # This is empty, or has the JSON that is stored with each example.
    images: Sequence[tuple[LoadedImage, ...]] = ()  # This is empty, or has the images that each example shows.

    def examples(self, together: int = 1) -> Iterator[FlaggedTokens]:
        """Yields the examples. With `together` above 1, that many neighbours are joined, as the sides of a pair are."""
        ends = np.cumsum(self.lengths)[together - 1 :: together].tolist()
        return (self.flagged_tokens[start:end] for start, end in pairwise([0, *ends]))

    def with_images(self) -> Iterator[tuple[FlaggedTokens, tuple[LoadedImage, ...]]]:
        """Yields each example with the images that it shows."""
        return zip(self.examples(), self.images or repeat(()), strict=False)

    def select(self, wanted: NDArray[np.bool_]) -> "Chunk":
        """Returns a chunk of the examples that are marked in `wanted`."""
        flagged_tokens = self.flagged_tokens[np.repeat(wanted, self.lengths)]
        columns = self.lengths[wanted], self.starts_row[wanted], self.keys[wanted]
        attachments, images = list(compress(self.attachments, wanted)), list(compress(self.images, wanted))
        return Chunk(flagged_tokens, *columns, self.tally, attachments, images)


class ChunkBuilder:
    """Collects examples, and sets all their flags at once, which costs far less than an array for each example."""

    def __init__(self) -> None:
        self._ids, self._lengths, self._starts_row = array("I"), array("I"), list[bool]()
        self._span_lengths = array("I")  # These are the lengths of spans that are untrained and trained in turn.
        self._keys = array("Q")
        self.key = 0  # The caller sets this to the `row_key` of the row that it is adding.
        self.attachment = b""  # The caller sets this for every row or for none.
        self._attachments: list[bytes] = []
        self._images: dict[int, tuple[LoadedImage, ...]] = {}  # The keys are the numbers of examples.

    def add(self, ids: Sequence[int] | FlaggedTokens, span_lengths: Sequence[int], *, starts_row: bool) -> None:
        """Adds an example. `span_lengths` alternate, starting with an untrained span and ending with a trained one."""
        if isinstance(ids, np.ndarray):
            self._ids.frombytes(ids.tobytes())
        else:
            self._ids.fromlist(ids)  # type: ignore[arg-type]
        self._lengths.append(len(ids))
        self._starts_row.append(starts_row)
        self._keys.append(self.key)
        if self.attachment:
            self._attachments.append(self.attachment)
        self._span_lengths.extend(span_lengths)

    def show(self, images: tuple[LoadedImage, ...]) -> None:
        """Gives the last example its images."""
        if images:
            self._images[len(self._lengths) - 1] = images

    def add_marked(self, ids: FlaggedTokens, trained: NDArray[np.bool_], *, starts_row: bool) -> None:
        """Adds an example whose trained tokens are given as a mask."""
        edges = np.flatnonzero(np.diff(trained, prepend=False)).tolist()
        span_lengths = [end - start for start, end in pairwise([0, *edges, len(trained)])]
        self.add(ids, span_lengths + [0] * (len(span_lengths) % 2), starts_row=starts_row)

    def add_text(
        self, ids: Sequence[int] | FlaggedTokens, seq_len: int, *, starts_row: bool, pieces_are_rows: bool = False
    ) -> None:
        """Adds plain text, split into examples of up to `seq_len` tokens that are trained in full.

        A single token that is left over is dropped, since it has no target. With `pieces_are_rows`, each piece is held
        out or trained by itself, as a row is.
        """
        for start in range(0, len(ids) - 1, seq_len):
            piece = ids[start : start + seq_len] if len(ids) > seq_len else ids
            if pieces_are_rows:
                self.key = xxhash.xxh3_64_intdigest(np.asarray(piece).tobytes())
            self.add(piece, (0, len(piece)), starts_row=pieces_are_rows or (starts_row and not start))

    def finish(self, tally: Tally) -> Chunk:
        lengths, flags = np.array(self._lengths, np.uint32), np.array([0, shards.TRAINED_FLAG], np.uint32)
        flagged_tokens = np.array(self._ids, np.uint32) | np.repeat(
            np.tile(flags, len(self._span_lengths) // 2), self._span_lengths
        )
        starts = np.cumsum(lengths) - lengths
        flagged_tokens[starts] = flagged_tokens[starts] & shards.TOKEN_MASK | shards.START_FLAG
        starts_row, keys = np.array(self._starts_row, np.bool_), np.array(self._keys, np.uint64)
        images = [self._images.get(number, ()) for number in range(len(lengths))] if self._images else []
        return Chunk(flagged_tokens, lengths, starts_row, keys, tally, self._attachments, images)
