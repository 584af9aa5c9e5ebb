"""Limits how much a file may grow as it is read, whether by compression, dictionaries or shared text."""

from collections.abc import Callable, Iterable, Iterator
from typing import IO, TypeVar

from orchestrator.messages.errors import InputError
from orchestrator.messages.units import size

T = TypeVar("T")

MAX_RATIO = 500  # Text compresses about 4 times, and rows that all repeat one long prompt about 100 times.
ALWAYS_ALLOWED_BYTES = 256_000_000
_LOOK_AHEAD_FROM_BYTES = 4_000_000


class Expansion:
    """Counts the bytes that one file expands to, and raises InputError once they pass its limit."""

    def __init__(self, name: str, stored_bytes: int, ratio: int | None = None) -> None:
        self.name, self.stored_bytes, self._ratio = name, stored_bytes, ratio or MAX_RATIO
        self.limit = max(ALWAYS_ALLOWED_BYTES, self._ratio * stored_bytes)
        self._total = 0

    def check(self, n_bytes: int) -> None:
        """Raises InputError if `n_bytes` is over the limit, without adding them to the count."""
        if n_bytes > self.limit:
            raise InputError(
                f"{self.name}: this file of {size(self.stored_bytes)} unpacks to over {size(self.limit)}. The limit is "
                f"{self._ratio:,} times a file's size, or {size(ALWAYS_ALLOWED_BYTES)} if that is more. "
                "If the data really repeats itself so much, save it as uncompressed JSONL."
            )

    def add(self, n_bytes: int) -> None:
        self._total += n_bytes
        self.check(self._total)

    def counted(self, pieces: Callable[[], Iterable[T]], size_of: Callable[[T], int], file: IO[bytes]) -> Iterator[T]:
        """Yields and counts the pieces, which `pieces` reads from the start of `file` each time it is called.

        If the first pieces expand too much, all are measured before any more are yielded. Measuring is many times
        quicker than tokenizing, so the refusal comes early.
        """
        before, is_measured = self._total, False
        for piece in pieces():
            self.add(size_of(piece))
            yielded_bytes = self._total - before
            if not is_measured and yielded_bytes > _LOOK_AHEAD_FROM_BYTES and yielded_bytes > self._ratio * file.tell():
                position, total, is_measured = file.tell(), before, True
                for measured_piece in pieces():
                    self.check(total := total + size_of(measured_piece))
                file.seek(position)
            yield piece


def read_up_to(stream: IO[bytes], limit: int) -> bytes:
    """Returns at most `limit` bytes. It reads in steps, since `read(limit)` allocates the whole limit at once."""
    chunks = []
    while limit > 0 and (chunk := stream.read(min(limit, 1 << 18))):
        chunks.append(chunk)
        limit -= len(chunk)
    return b"".join(chunks)
