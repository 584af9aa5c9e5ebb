"""A remote file that is fetched only where it is read."""

import io
from collections.abc import Callable
from typing import Any

_LEAST_BYTES, _MOST_BYTES = 1 << 16, 1 << 23


def open_ranged(size: int, fetch: Callable[[int, int], bytes]) -> "io.BufferedReader[Any]":
    """`fetch` gives the bytes from a start to a stop."""
    return io.BufferedReader(_Ranged(size, fetch))


class _Ranged(io.RawIOBase):
    def __init__(self, size: int, fetch: Callable[[int, int], bytes]) -> None:
        self._size, self._fetch = size, fetch
        self._at, self._start, self._block = 0, 0, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self._size)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        if self._at >= self._size:
            return 0
        end = self._start + len(self._block)
        if not self._start <= self._at < end:
            # Requests grow for as long as each follows on from the last.
            ahead = min(2 * len(self._block), _MOST_BYTES) if self._at == end else 0
            stop = min(self._size, self._at + max(len(buffer), ahead, _LEAST_BYTES))
            self._start, self._block = self._at, self._fetch(self._at, stop)
            if not self._block:
                raise OSError("the file is shorter than its listing says")
        part = memoryview(self._block)[self._at - self._start :][: len(buffer)]
        buffer[: len(part)] = part
        self._at += len(part)
        return len(part)
