"""Fill sequences with whole examples, leaving as little room as possible."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

import numpy as np

from orchestrator.data.prepared.shards import FlaggedTokens

_WINDOW_TOKENS = 1 << 21
_WINDOW_EXAMPLES = 50_000
_PAIRS_TRIED = 64  # This many lengths are tried in the search for two examples that fill a sequence exactly.


def pack_lengths(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Returns the indices of the examples in each sequence.

    It takes the better result of first-fit decreasing and of a variant that looks for exact fits. The variant nearly
    always needs fewer sequences, but only plain first-fit decreasing has a bound on its worst case.
    """
    return min(
        (_fill(lengths, capacity, seek_exact_fits=seek_exact_fits) for seek_exact_fits in (True, False)), key=len
    )


def _fill(lengths: Sequence[int], capacity: int, *, seek_exact_fits: bool) -> list[list[int]]:
    by_length: dict[int, deque[int]] = defaultdict(deque)
    for index, length in enumerate(lengths):
        by_length[length].append(index)
    sizes = sorted(by_length)  # These are the lengths that some unpacked example still has.

    def choose(room: int) -> int:
        """Returns the length of the next example for a sequence that has `room` tokens left."""
        fitting = bisect_right(sizes, room)
        if seek_exact_fits and room < capacity and sizes[fitting - 1] != room:
            leaving_room = bisect_right(sizes, room - sizes[0])
            for size in reversed(sizes[max(leaving_room - _PAIRS_TRIED, 0) : leaving_room]):
                if len(by_length.get(room - size, ())) > (room == 2 * size):
                    return size
        return sizes[fitting - 1]

    sequences = []
    while sizes:
        members, room = [], capacity
        while sizes and sizes[0] <= room:
            size = choose(room)
            members.append(by_length[size].popleft())
            room -= size
            if not by_length[size]:
                del sizes[bisect_right(sizes, size) - 1]
        sequences.append(sorted(members))
    return sequences


class Packer:
    """Packs a stream of examples one window at a time, so that memory does not grow with the data."""

    def __init__(self, seq_len: int) -> None:
        self._seq_len = seq_len
        self._window: list[FlaggedTokens] = []
        self._lengths: list[int] = []
        self._tokens = 0

    def add(self, example: FlaggedTokens, length: int) -> Iterator[FlaggedTokens]:
        """Takes an example with its number of tokens, and yields any sequences that are now finished."""
        if length == self._seq_len:
            yield example
            return
        self._window.append(example.copy())  # A view would keep its whole chunk in memory.
        self._lengths.append(length)
        self._tokens += length
        if self._tokens >= max(_WINDOW_TOKENS, 64 * self._seq_len) or len(self._window) >= _WINDOW_EXAMPLES:
            yield from self.flush()

    def flush(self) -> Iterator[FlaggedTokens]:
        window, lengths, self._window, self._lengths, self._tokens = self._window, self._lengths, [], [], 0
        for members in pack_lengths(lengths, self._seq_len):
            yield np.concatenate([window[index] for index in members])
