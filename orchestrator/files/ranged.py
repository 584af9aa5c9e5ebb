"""A remote file that is fetched only where it is read. Import this module late, since fsspec is slow to import."""

import io
from collections.abc import Callable
from typing import Any

from fsspec.spec import AbstractBufferedFile

_MIN_READ_AHEAD_BYTES, _MAX_READ_AHEAD_BYTES = 1 << 16, 1 << 23


def open_ranged(size: int, read_range: Callable[[int, int], bytes]) -> "io.BufferedReader[Any]":
    """Returns a seekable stream of `size` bytes. `read_range` takes a start and a count of bytes."""
    return io.BufferedReader(_RangedFile(size, read_range))


class _RangedFile(AbstractBufferedFile):  # type: ignore[misc]
    def __init__(self, size: int, read_range: Callable[[int, int], bytes]) -> None:
        self._read_range = read_range
        super().__init__(fs=None, path="", size=size, cache_type="readahead", block_size=_MIN_READ_AHEAD_BYTES)

    def _fetch_range(self, start: int, end: int) -> bytes:
        # The read-ahead doubles while each request follows on from the last, so that a long read takes few requests.
        is_sequential = 0 < start == self.cache.end
        doubled = min(2 * self.cache.blocksize, _MAX_READ_AHEAD_BYTES)
        self.cache.blocksize = doubled if is_sequential else _MIN_READ_AHEAD_BYTES
        if not (content := self._read_range(start, end - start)):
            raise OSError("the file is shorter than its listing says")
        return content
