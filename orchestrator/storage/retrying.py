"""Retries through a long spell in which a store is down, full or denying access, for callers that can only wait."""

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
_PAST_ANY_END = 2**62  # A range that stops at this byte reaches the end of any object.


def with_retries(call: Callable[[], T], retry_timeout_s: float, on_wait: OnWait = lambda error: None) -> T:
    """Calls `call` until it succeeds, with exponential backoff.

    The timeout runs from the first failure, and the last try is made when it ends. `on_wait` is called about twice a
    second during the pauses, so that the caller can show that it is alive.
    """
    deadline, pause_s = math.inf, _FIRST_PAUSE_S
    while True:
        try:
            return call()
        # A denial or a full store can pass too, when a key is renewed or a quota is raised.
        except (StoreUnavailable, StoreDenied, StoreFull) as error:
            now = time.monotonic()
            deadline = min(deadline, now + retry_timeout_s)
            if now >= deadline:
                raise
            while (left_s := min(now + pause_s, deadline) - time.monotonic()) > 0:
                on_wait(error)
                time.sleep(min(left_s, _TICK_S))
            pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


class RetryingStore(Store):
    """Wraps a store, and retries each operation and each read from a stream separately.

    A long transfer therefore keeps its progress, and the ranks of a job need not agree to try again.
    """

    def __init__(self, store: Store, retry_timeout_s: float, on_wait: OnWait) -> None:
        self._store, self._retry_timeout_s, self._on_wait, self.url = store, retry_timeout_s, on_wait, store.url

    def _retry(self, call: Callable[[], T]) -> T:
        return with_retries(call, self._retry_timeout_s, self._on_wait)

    def put(self, key: str, data: bytes | memoryview) -> None:
        self._retry(partial(self._store.put, key, data))

    def put_file(self, key: str, path: Path) -> None:
        self._retry(partial(self._store.put_file, key, path))

    def delete(self, keys: Iterable[str]) -> None:
        self._retry(partial(self._store.delete, tuple(keys)))

    def get(self, key: str, max_bytes: int | None = None) -> bytes:
        return self._retry(partial(self._store.get, key, max_bytes))

    def open(self, key: str) -> BinaryIO:
        def open_at(position: int) -> AbstractContextManager[BinaryIO]:
            return self._store.open_range(key, position, _PAST_ANY_END) if position else self._store.open(key)

        return cast(BinaryIO, _ResumingStream(open_at, 0, self._retry))

    def open_range(self, key: str, start: int, stop: int) -> BinaryIO:  # type: ignore[override]
        return cast(
            BinaryIO, _ResumingStream(lambda position: self._store.open_range(key, position, stop), start, self._retry)
        )

    def list(self, prefix: str, after: str = "") -> Sequence[Entry]:
        return self._retry(partial(self._store.list, prefix, after))

    def folders(self, prefix: str) -> Sequence[str]:
        return self._retry(partial(self._store.folders, prefix))

    def restricted(self, closed_bits: int) -> "RetryingStore":
        return RetryingStore(self._store.restricted(closed_bits), self._retry_timeout_s, self._on_wait)

    def now(self) -> float:
        return self._store.now()


class _ResumingStream(io.BufferedIOBase):
    """A stream that continues from the same byte after a failure. The object must never be overwritten."""

    def __init__(
        self,
        open_at: Callable[[int], AbstractContextManager[BinaryIO]],
        position: int,
        retry: Callable[[Callable[[], bytes]], bytes],
    ) -> None:
        self._open_at, self._position, self._retry = open_at, position, retry
        self._exit_stack = ExitStack()
        self._stream: BinaryIO | None = None
        self.read(0)  # A missing key fails here.

    def read(self, size: int | None = -1) -> bytes:
        data = self._retry(partial(self._read_once, -1 if size is None else size))
        self._position += len(data)
        return data

    def _read_once(self, size: int) -> bytes:
        # A failure closes the stream, whose context manager turns the failure into a StoreError.
        with self._exit_stack as exit_stack:
            stream, self._stream = self._stream, None
            if stream is None:
                stream = exit_stack.enter_context(self._open_at(self._position))
            data = stream.read(size)
            self._stream, self._exit_stack = stream, exit_stack.pop_all()
        return data

    def close(self) -> None:
        self._exit_stack.close()
        super().close()
