"""Append-only byte streams in a store, which logs and metrics travel in.

A stream is a folder of immutable chunks named `<end>-<start>` by their byte offsets. Each flush writes one
chunk. Every 16th also takes in its 15 predecessors of the same rank, so a byte is written at most four
times and a long stream is still a few dozen objects.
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
_TOP_RANK = 3
_SEALED_BYTES = 2_000_000  # A chunk this large is never merged again.
_MAX_CHUNK_BYTES = 256_000_000
_MAX_PENDING_BYTES = 64_000_000
_READ_TRIES = 4
_READ_THREADS = 8
_NAME = re.compile(r"(\d{14})-(\d{14})\.zst")


class _Written(NamedTuple):
    key: str
    start: int
    rank: int
    data: bytes


class _Span(NamedTuple):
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
        self._mergeable: list[_Written] = []
        self._appending, self._flushing = threading.Lock(), threading.Lock()
        self.uploaded_bytes = 0

    def append(self, data: bytes) -> bool:
        """False if it was dropped, because the store has been away for too long to keep more."""
        with self._appending:
            if len(self._pending) + len(data) > _MAX_PENDING_BYTES:
                return False
            self._pending += data
            return True

    def flush(self) -> None:
        """After a StoreError nothing is lost: the next flush sends it again."""
        with self._flushing:
            with self._appending:
                fresh = bytes(self._pending)
            if not fresh:
                return
            kept, rank = len(self._mergeable), 0
            while kept >= _FAN_IN - 1 and self._mergeable[kept - _FAN_IN + 1].rank == rank:
                kept, rank = kept - _FAN_IN + 1, rank + 1
            parts = self._mergeable[kept:]
            start, end = parts[0].start if parts else self._end, self._end + len(fresh)
            data = b"".join([*(part.data for part in parts), fresh])
            key, packed = f"{self._prefix}{end:014d}-{start:014d}.zst", zstandard.compress(data)
            self._store.put(key, packed)

            self.uploaded_bytes += len(packed)
            self._end = end
            sealed = rank == _TOP_RANK or len(data) >= _SEALED_BYTES
            self._mergeable = [] if sealed else [*self._mergeable[:kept], _Written(key, start, rank, data)]
            with self._appending:
                del self._pending[: len(fresh)]
            if parts:
                with suppress(StoreError):  # Readers skip a part that stays behind.
                    self._store.delete([part.key for part in parts])


def read_stream(store: Store, prefix: str, offset: int = 0, *, kept: bool = False) -> Iterator[tuple[int, bytes]]:
    """The bytes from `offset` on, in pieces that end where a flush did, each with the offset of its end.

    A stream that the caller keeps in memory must be read with `kept`, which limits how much it may expand.
    """
    for tries_left in reversed(range(_READ_TRIES)):
        spans = _cover(store, prefix, offset)
        most = Expansion(prefix, sum(span.stored_bytes for span in spans)).limit
        if kept and sum(span.end - span.start for span in spans) > most:
            raise DamagedRecord(f"{store.url}/{prefix} is damaged: it unpacks to over its limit of {most:,} bytes.")
        try:
            for span, data in zip(spans, _fetch(store, spans), strict=True):
                if span.start > offset and tries_left:
                    break  # The listing fell in the middle of a merge.
                yield span.end, data[max(0, offset - span.start) :]
                offset = span.end
            else:
                return
        except Missing:  # Merged since the listing.
            if not tries_left:
                raise


def _cover(store: Store, prefix: str, offset: int) -> list[_Span]:
    """The fewest chunks that hold everything past `offset`."""
    entries = store.list(prefix, after=f"{prefix}{offset + 1:014d}")
    names = ((_NAME.fullmatch(entry.key.removeprefix(prefix)), entry) for entry in entries)
    spans = [_Span(int(name[2]), int(name[1]), entry.key, entry.size) for name, entry in names if name]
    cover: list[_Span] = []
    for span in sorted(spans, key=lambda span: (span.start, -span.end)):
        if span.end > (cover[-1].end if cover else offset):
            cover.append(span)
    return cover


def _fetch(store: Store, spans: Sequence[_Span]) -> Iterator[bytes]:
    def unpack(span: _Span) -> bytes:
        packed, size = store.get(span.key, _MAX_CHUNK_BYTES), span.end - span.start
        with suppress(zstandard.ZstdError):
            if size <= _MAX_CHUNK_BYTES and zstandard.frame_content_size(packed) == size:
                return zstandard.decompress(packed)
        raise DamagedRecord(f"{store.url}/{span.key} is damaged. Delete it to read the rest.")

    for first in range(0, len(spans), _READ_THREADS):
        batch = spans[first : first + _READ_THREADS]
        is_large = sum(span.end - span.start for span in batch) > _MAX_PENDING_BYTES
        yield from map(unpack, batch) if is_large else in_parallel(unpack, batch)
