"""Fill sequences with whole examples, leaving as little room as possible."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence

import numpy as np

from orchestrator.data.shards import Words

_WINDOW_TOKENS = 1 << 21
_WINDOW_EXAMPLES = 50_000
_PAIRS_TRIED = 64


def pack_lengths(lengths: Sequence[int], capacity: int) -> list[list[int]]:
    """Indices of the examples in each sequence: first-fit decreasing, and a variant that looks for exact fits.

    The variant nearly always needs fewer sequences, but only the plain one has a bound on its worst case.
    """
    return min((_fill(lengths, capacity, exactly=exactly) for exactly in (True, False)), key=len)


def _fill(lengths: Sequence[int], capacity: int, *, exactly: bool) -> list[list[int]]:
    waiting: dict[int, deque[int]] = defaultdict(deque)
    for index, length in enumerate(lengths):
        waiting[length].append(index)
    sizes = sorted(waiting)  # Those of which an example is left.

    def choose(room: int) -> int:
        fitting = bisect_right(sizes, room)
        if exactly and room < capacity and sizes[fitting - 1] != room:
            leaving_room = bisect_right(sizes, room - sizes[0])
            for size in reversed(sizes[max(leaving_room - _PAIRS_TRIED, 0) : leaving_room]):
                if len(waiting.get(room - size, ())) > (room == 2 * size):
                    return size
        return sizes[fitting - 1]

    sequences = []
    while sizes:
        members, room = [], capacity
        while sizes and sizes[0] <= room:
            size = choose(room)
            members.append(waiting[size].popleft())
            room -= size
            if not waiting[size]:
                del sizes[bisect_right(sizes, size) - 1]
        sequences.append(sorted(members))
    return sequences


class Packer:
    """Packs a stream in windows, so that memory does not grow with the data."""

    def __init__(self, seq_len: int) -> None:
        self._seq_len = seq_len
        self._window: list[Words] = []
        self._tokens = 0

    def add(self, example: Words) -> Iterator[Words]:
        if len(example) == self._seq_len:
            yield example
            return
        self._window.append(example.copy())  # A view would keep its whole chunk in memory.
        self._tokens += len(example)
        if self._tokens >= max(_WINDOW_TOKENS, 64 * self._seq_len) or len(self._window) >= _WINDOW_EXAMPLES:
            yield from self.flush()

    def flush(self) -> Iterator[Words]:
        window, self._window, self._tokens = self._window, [], 0
        for members in pack_lengths([len(example) for example in window], self._seq_len):
            yield np.concatenate([window[index] for index in members])
