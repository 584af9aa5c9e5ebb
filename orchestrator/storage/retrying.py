"""Outlast a store that is down, full or closed to us, where there is nothing else to do meanwhile."""

import io
import math
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from pathlib import Path
from typing import BinaryIO, TypeVar, cast

from orchestrator.storage.base import Entry, Store, StoreDenied, StoreError, StoreFull, StoreUnavailable

T = TypeVar("T")
OnWait = Callable[[StoreError], object]

_FIRST_PAUSE_S, _LONGEST_PAUSE_S, _TICK_S = 0.5, 15.0, 0.5
_ANY_END = 2**62


def with_retries(call: Callable[[], T], retry_timeout_s: float, on_wait: OnWait = lambda error: None) -> T:
    """The patience runs from the first failure, and the last try is at its end. `on_wait` is a sign of life."""
    deadline, pause_s = math.inf, _FIRST_PAUSE_S
    while True:
        try:
            return call()
        except (StoreUnavailable, StoreDenied, StoreFull) as error:  # Keys are renewed and quotas raised, too.
            now = time.monotonic()
            deadline = min(deadline, now + retry_timeout_s)
            if now >= deadline:
                raise
            while (left_s := min(now + pause_s, deadline) - time.monotonic()) > 0:
                on_wait(error)
                time.sleep(min(left_s, _TICK_S))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


class RetryingStore(Store):
    """Each operation is patient by itself, so a long transfer loses nothing, and ranks need not agree to try again."""

    def __init__(self, store: Store, retry_timeout_s: float, on_wait: OnWait) -> None:
        self._store, self._retry_timeout_s, self._on_wait, self.url = store, retry_timeout_s, on_wait, store.url

    def _ask(self, call: Callable[[], T]) -> T:
        return with_retries(call, self._retry_timeout_s, self._on_wait)

    def put(self, key: str, data: bytes | memoryview) -> None:
        self._ask(partial(self._store.put, key, data))

    def put_file(self, key: str, path: Path) -> None:
        self._ask(partial(self._store.put_file, key, path))

    def delete(self, keys: Iterable[str]) -> None:
        self._ask(partial(self._store.delete, tuple(keys)))

    def get(self, key: str, max_bytes: int | None = None) -> bytes:
        return self._ask(partial(self._store.get, key, max_bytes))

    def open(self, key: str) -> BinaryIO:
        def source(at: int) -> AbstractContextManager[BinaryIO]:
            return self._store.open_range(key, at, _ANY_END) if at else self._store.open(key)

        return cast(BinaryIO, _Resuming(source, 0, self._ask))

    def open_range(self, key: str, start: int, stop: int) -> BinaryIO:  # type: ignore[override]
        return cast(BinaryIO, _Resuming(lambda at: self._store.open_range(key, at, stop), start, self._ask))

    def list(self, prefix: str, after: str = "") -> Sequence[Entry]:
        return self._ask(partial(self._store.list, prefix, after))

    def folders(self, prefix: str) -> Sequence[str]:
        return self._ask(partial(self._store.folders, prefix))

    def restricted(self, closed_bits: int) -> "RetryingStore":
        return RetryingStore(self._store.restricted(closed_bits), self._retry_timeout_s, self._on_wait)

    def now(self) -> float:
        return self._store.now()


class _Resuming(io.BufferedIOBase):
    """For an object that is never overwritten. After a failure it goes on from the same byte."""

    def __init__(
        self,
        source: Callable[[int], AbstractContextManager[BinaryIO]],
        position: int,
        ask: Callable[[Callable[[], bytes]], bytes],
    ) -> None:
        self._source, self._position, self._ask = source, position, ask
        self._opened = ExitStack()
        self._stream: BinaryIO | None = None
        self.read(0)  # A missing key fails here.

    def read(self, size: int | None = -1) -> bytes:
        data = self._ask(partial(self._try, -1 if size is None else size))
        self._position += len(data)
        return data

    def _try(self, size: int) -> bytes:
        with self._opened as opened:  # A failure closes it, and its store names the cause.
            stream, self._stream = self._stream, None
            if stream is None:
                stream = opened.enter_context(self._source(self._position))
            data = stream.read(size)
            self._stream, self._opened = stream, opened.pop_all()
        return data

    def close(self) -> None:
        self._opened.close()
        super().close()
