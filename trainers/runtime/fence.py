"""Keeps a worker from writing to the store when it has no right to.

A worker that was paused while its run was deleted writes nothing under that run's name. A standby writes nothing among
the checkpoints before its promotion. Every restore begins by writing a claim there, so that is where a standby's job
waits.
"""

import math
import time
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import BinaryIO

from orchestrator.runs.records import codec
from orchestrator.runs.records.identity import check_run_uid
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.records.messages import AttemptSpec
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Entry, Missing, Store, StoreError

# A check holds for this many heartbeats, which is far less than a cancel waits for a machine that does not answer.
_TRUSTED_HEARTBEATS = 5
_PROMOTION_POLL_S = 0.2


class Fence:
    """Decides whether one attempt may write to the store."""

    def __init__(self, spec: RunSpec, attempt: AttemptSpec) -> None:
        self._keys, self._run_uid = AttemptKeys(spec.name, attempt.id), spec.run_uid
        self._trusted_s = _TRUSTED_HEARTBEATS * attempt.heartbeat_s
        self._checked_at = -math.inf
        self._is_standby = attempt.standby

    def is_promoted(self, store: Store) -> bool:
        """Returns False for a standby until the supervisor promotes it, by storing its attempt's spec."""
        with suppress(StoreError):
            self._is_standby = self._is_standby and codec.read_if_intact(store, self._keys.spec, AttemptSpec) is None
        return not self._is_standby

    def await_promotion(self, store: Store) -> None:
        """Waits without a time limit, since the worker ends a standby's job that waits too long."""
        while not self.is_promoted(store):
            time.sleep(_PROMOTION_POLL_S)

    def before_write(self, store: Store, key: str) -> None:
        if key.startswith(self._keys.checkpoints):
            self.await_promotion(store)
        self.check_run_exists(store)

    def check_run_exists(self, store: Store) -> None:
        """Raises RunDeleted if the run is gone.

        The attempt's small spec is deleted with its run, so finding that spec is usually enough.
        """
        now = store.now()
        if 0 <= now - self._checked_at < self._trusted_s:
            return
        try:
            store.get(self._keys.spec)
        except Missing:
            check_run_uid(store, self._keys.run, self._run_uid)
        self._checked_at = now


class FencedStore(Store):
    """Wraps a store, so that every write and deletion first passes a Fence."""

    def __init__(self, store: Store, fence: Fence) -> None:
        self._store, self._fence, self.url = store, fence, store.url

    def put(self, key: str, data: bytes | memoryview) -> None:
        self._fence.before_write(self._store, key)
        self._store.put(key, data)

    def put_file(self, key: str, path: Path) -> None:
        self._fence.before_write(self._store, key)
        self._store.put_file(key, path)

    def delete(self, keys: Iterable[str]) -> None:
        self._fence.check_run_exists(self._store)
        self._store.delete(keys)

    def restricted(self, closed_bits: int) -> "FencedStore":
        return FencedStore(self._store.restricted(closed_bits), self._fence)

    def open(self, key: str) -> AbstractContextManager[BinaryIO]:
        return self._store.open(key)

    def open_range(self, key: str, start: int, stop: int) -> AbstractContextManager[BinaryIO]:  # type: ignore[override]
        return self._store.open_range(key, start, stop)

    def get(self, key: str, max_bytes: int | None = None) -> bytes:
        return self._store.get(key, max_bytes)

    def list(self, prefix: str, after: str = "") -> Sequence[Entry]:
        return self._store.list(prefix, after)

    def folders(self, prefix: str) -> Sequence[str]:
        return self._store.folders(prefix)

    def now(self) -> float:
        return self._store.now()

    def with_retry_timeout(self, retry_timeout_s: float) -> "FencedStore":
        return FencedStore(self._store.with_retry_timeout(retry_timeout_s), self._fence)
