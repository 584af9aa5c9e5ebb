"""Append-only byte streams in a store, which carry logs and metrics.

A stream is a folder of immutable chunks, named `<end>-<start>` by their byte offsets. Each flush writes one chunk, of
level 0. Every 16th chunk of a level is merged with its 15 predecessors into one of the next level, so a byte is written
at most four times and a long stream is still a few dozen objects.
"""

import re
import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import zstandard

from orchestrator.runs.records.codec import DamagedRecord
from orchestrator.storage.base import Missing, Store, StoreError
from orchestrator.system.threads import in_parallel
from orchestrator.text.expansion import Expansion

_FAN_IN = 16
_TOP_LEVEL = 3
_SEALED_BYTES = 2_000_000  # A chunk this large is never merged again.
_MAX_CHUNK_BYTES = 256_000_000
_MAX_PENDING_BYTES = 64_000_000
_READ_TRIES = 4
_READ_THREADS = 8
_CHUNK_NAME = re.compile(r"(\d{14})-(\d{14})\.zst")


class _MergeableChunk(NamedTuple):
    """A chunk that the writer keeps in memory until it has been merged."""

    key: str
    start: int
    level: int
    data: bytes


class _Span(NamedTuple):
    """A stored chunk, with the range of the stream's bytes that it holds."""

    start: int
    end: int
    key: str
    stored_bytes: int


class StreamWriter:
    """The only writer of its stream. `append` never waits for the store, and may race with `flush`."""

    def __init__(self, store: Store, prefix: str) -> None:
        self._store, self._prefix = store, prefix
        self._pending = bytearray()
        self._end = 0
        self._mergeable: list[_MergeableChunk] = []
        self._appending, self._flushing = threading.Lock(), threading.Lock()
        self.uploaded_bytes = 0

    def append(self, data: bytes) -> bool:
        """Buffers data. Returns False if it was dropped, because the store has been down until the buffer filled."""
        with self._appending:
            if len(self._pending) + len(data) > _MAX_PENDING_BYTES:
                return False
            self._pending += data
            return True

    def flush(self) -> None:
        """Stores the buffered data. After a StoreError nothing is lost, since the next flush sends the data again."""
        with self._flushing:
            with self._appending:
                new_data = bytes(self._pending)
            if not new_data:
                return
            first_merged, level = len(self._mergeable), 0
            while first_merged >= _FAN_IN - 1 and self._mergeable[first_merged - _FAN_IN + 1].level == level:
                first_merged, level = first_merged - _FAN_IN + 1, level + 1
            parts = self._mergeable[first_merged:]
            start, end = parts[0].start if parts else self._end, self._end + len(new_data)
            data = b"".join([*(part.data for part in parts), new_data])
            key, compressed = f"{self._prefix}{end:014d}-{start:014d}.zst", zstandard.compress(data)
            self._store.put(key, compressed)

            self.uploaded_bytes += len(compressed)
            self._end = end
            sealed = level == _TOP_LEVEL or len(data) >= _SEALED_BYTES
            self._mergeable = (
                [] if sealed else [*self._mergeable[:first_merged], _MergeableChunk(key, start, level, data)]
            )
            with self._appending:
                del self._pending[: len(new_data)]
            if parts:
                with suppress(StoreError):  # Readers skip a merged chunk that could not be deleted.
                    self._store.delete([part.key for part in parts])


def read_stream(store: Store, prefix: str, offset: int = 0, *, in_memory: bool = False) -> Iterator[tuple[int, bytes]]:
    """Yields the bytes from `offset` on, in pieces that end where a flush did, each after the offset of its end.

    A caller that keeps the whole stream in memory must pass `in_memory`, which limits how far the stream may expand.
    """
    for tries_left in reversed(range(_READ_TRIES)):
        spans = _covering_spans(store, prefix, offset)
        max_bytes = Expansion(prefix, sum(span.stored_bytes for span in spans)).limit
        if in_memory and sum(span.end - span.start for span in spans) > max_bytes:
            raise DamagedRecord(
                f"{store.url}/{prefix} is damaged: it unpacks to over its limit of {max_bytes:,} bytes."
            )
        try:
            for span, data in zip(spans, _fetch(store, spans), strict=True):
                if span.start > offset and tries_left:
                    break  # The listing fell in the middle of a merge.
                yield span.end, data[max(0, offset - span.start) :]
                offset = span.end
            else:
                return
        except Missing:  # The chunk has been merged into another since the listing.
            if not tries_left:
                raise


def _covering_spans(store: Store, prefix: str, offset: int) -> list[_Span]:
    """Returns the fewest chunks that hold everything past `offset`."""
    entries = store.list(prefix, after=f"{prefix}{offset + 1:014d}")
    names = ((_CHUNK_NAME.fullmatch(entry.key.removeprefix(prefix)), entry) for entry in entries)
    spans = [_Span(int(name[2]), int(name[1]), entry.key, entry.size) for name, entry in names if name]
    cover: list[_Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if span.end > (cover[-1].end if cover else offset):
            cover.append(span)
    return cover


def _fetch(store: Store, spans: Sequence[_Span]) -> Iterator[bytes]:
    def unpack(span: _Span) -> bytes:
        compressed, size = store.get(span.key, _MAX_CHUNK_BYTES), span.end - span.start
        with suppress(zstandard.ZstdError):
            if size <= _MAX_CHUNK_BYTES and zstandard.frame_content_size(compressed) == size:
                return zstandard.decompress(compressed)
        raise DamagedRecord(f"{store.url}/{span.key} is damaged. Delete it to read the rest.")

    for first in range(0, len(spans), _READ_THREADS):
        batch = spans[first : first + _READ_THREADS]
        is_large = sum(span.end - span.start for span in batch) > _MAX_PENDING_BYTES
        yield from map(unpack, batch) if is_large else in_parallel(unpack, batch)
