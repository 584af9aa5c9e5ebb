"""Examples in bulk, as they pass from tokenizing to packing."""

from array import array
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from orchestrator.data import shards
from orchestrator.data.shards import Words
from orchestrator.data.tally import Tally


class Chunk(NamedTuple):
    words: Words
    lengths: NDArray[np.uint32]
    starts_row: NDArray[np.bool_]  # The examples of one row are held out together.
    keys: NDArray[np.uint64]  # Of each example's row.
    tally: Tally

    def examples(self, together: int = 1) -> Iterator[Words]:
        """So many neighbours at a time, end to end."""
        ends = np.cumsum(self.lengths)[together - 1 :: together].tolist()
        return (self.words[start:end] for start, end in pairwise([0, *ends]))

    def only(self, wanted: NDArray[np.bool_]) -> "Chunk":
        words = self.words[np.repeat(wanted, self.lengths)]
        return Chunk(words, self.lengths[wanted], self.starts_row[wanted], self.keys[wanted], self.tally)


class ChunkBuilder:
    """Sets the flags of all examples at once, which costs far less than an array for each."""

    def __init__(self) -> None:
        self._ids, self._lengths, self._starts_row = array("I"), array("I"), list[bool]()
        self._runs = array("I")  # Untrained and trained stretches take turns.
        self._keys = array("Q")
        self.key = 0  # Of the row that is being added.

    def add(self, ids: Sequence[int] | Words, runs: Sequence[int], *, starts_row: bool) -> None:
        """`runs` are the lengths of the example's stretches, from an untrained one to a trained one."""
        if isinstance(ids, np.ndarray):
            self._ids.frombytes(ids.tobytes())
        else:
            self._ids.fromlist(ids)  # type: ignore[arg-type]
        self._lengths.append(len(ids))
        self._starts_row.append(starts_row)
        self._keys.append(self.key)
        self._runs.extend(runs)

    def add_marked(self, ids: Words, trained: NDArray[np.bool_], *, starts_row: bool) -> None:
        edges = np.flatnonzero(np.diff(trained, prepend=False)).tolist()
        runs = [end - start for start, end in pairwise([0, *edges, len(trained)])]
        self.add(ids, runs + [0] * (len(runs) % 2), starts_row=starts_row)

    def add_text(self, ids: Sequence[int] | Words, seq_len: int, *, starts_row: bool, each: bool = False) -> None:
        """In pieces that fit. One token left over would have no target. With `each`, every piece counts as a row."""
        for start in range(0, len(ids) - 1, seq_len):
            piece = ids[start : start + seq_len] if len(ids) > seq_len else ids
            if each:
                self.key = xxhash.xxh3_64_intdigest(np.asarray(piece).tobytes())
            self.add(piece, (0, len(piece)), starts_row=each or (starts_row and not start))

    def finish(self, tally: Tally) -> Chunk:
        lengths, flags = np.array(self._lengths, np.uint32), np.array([0, shards.TRAINED], np.uint32)
        words = np.array(self._ids, np.uint32) | np.repeat(np.tile(flags, len(self._runs) // 2), self._runs)
        starts = np.cumsum(lengths) - lengths
        words[starts] = words[starts] & shards.TOKEN | shards.START
        return Chunk(words, lengths, np.array(self._starts_row, np.bool_), np.array(self._keys, np.uint64), tally)
