"""Keep a worker from writing what is not its to write.

One that has slept through the deletion of its run writes nothing under that run's name. A spare writes nothing among
the checkpoints before its turn. Every restore begins by writing a claim there, so that is where a spare's job waits.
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

_TRUSTED_BEATS = 5  # Far less than a cancel waits for a machine that does not answer.
_TURN_LOOK_S = 0.2


class Fence:
    def __init__(self, spec: RunSpec, attempt: AttemptSpec) -> None:
        self._keys, self._run_uid = AttemptKeys(spec.name, attempt.id), spec.run_uid
        self._trusted_s = _TRUSTED_BEATS * attempt.heartbeat_s
        self._checked_at = -math.inf
        self._waits = attempt.standby

    def has_turn(self, store: Store) -> bool:
        with suppress(StoreError):
            self._waits = self._waits and codec.read_if_whole(store, self._keys.spec, AttemptSpec) is None
        return not self._waits

    def await_turn(self, store: Store) -> None:
        """The worker ends a spare's job that waits in vain."""
        while not self.has_turn(store):
            time.sleep(_TURN_LOOK_S)

    def admit(self, store: Store, key: str) -> None:
        if key.startswith(self._keys.checkpoints):
            self.await_turn(store)
        self.check(store)

    def check(self, store: Store) -> None:
        """Raises RunDeleted. The attempt's own small record goes with its run, so mostly that answers."""
        now = store.now()
        if 0 <= now - self._checked_at < self._trusted_s:
            return
        try:
            store.get(self._keys.spec)
        except Missing:
            check_run_uid(store, self._keys.run, self._run_uid)
        self._checked_at = now


class FencedStore(Store):
    def __init__(self, store: Store, fence: Fence) -> None:
        self._store, self._fence, self.url = store, fence, store.url

    def put(self, key: str, data: bytes | memoryview) -> None:
        self._fence.admit(self._store, key)
        self._store.put(key, data)

    def put_file(self, key: str, path: Path) -> None:
        self._fence.admit(self._store, key)
        self._store.put_file(key, path)

    def delete(self, keys: Iterable[str]) -> None:
        self._fence.check(self._store)
        self._store.delete(keys)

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
