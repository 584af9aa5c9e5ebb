"""Writes event files under `<run>/tensorboard/` in the store, which TensorBoard reads as one run."""

import io
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from orchestrator.runs.records.layout import RunKeys
from orchestrator.runs.records.spec import RunSpec
from orchestrator.storage.base import Store, StoreError
from orchestrator.storage.retrying import with_retries

_EVENT_FILE_NAME = re.compile(r"events\.out\.tfevents\.(\d+)\.orch$")
# The interval between files is short at first, and then grows so that a run of weeks has few files.
_MIN_INTERVAL_S, _MAX_INTERVAL_S = 5.0, 300.0


class TensorBoard:
    """Writes each file once, and names it by its last step, so that the next attempt sees where to go on."""

    def __init__(self, store: Store, spec: RunSpec, scratch: Path) -> None:
        self._store, self._prefix = store, RunKeys(spec.name).root + "tensorboard/"
        names = (_EVENT_FILE_NAME.search(entry.key) for entry in store.list(self._prefix))
        self.last_step = self._step = max((int(name[1]) for name in names if name), default=-1)
        self._events: list[bytes] = []
        self._opened_at = time.monotonic()
        self._due_at = self._opened_at + _MIN_INTERVAL_S

    def add(self, step: int, at: float, values: Mapping[str, float]) -> None:
        summary = Summary(value=[Summary.Value(tag=name, simple_value=value) for name, value in values.items()])
        self._events.append(Event(wall_time=at, step=step, summary=summary).SerializeToString())
        self._step, now = step, time.monotonic()
        if now >= self._due_at:
            self._due_at = now + min(_MAX_INTERVAL_S, max(_MIN_INTERVAL_S, (now - self._opened_at) / 10))
            with suppress(StoreError):  # The events stay queued for the next file.
                self._write()

    def close(self) -> None:
        with_retries(self._write, _MAX_INTERVAL_S)

    def _write(self) -> None:
        if self._events:
            file = io.BytesIO()
            writer = RecordWriter(file)
            for event in (
                Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString(),
                *self._events,
            ):
                writer.write(event)
            self._store.put(f"{self._prefix}events.out.tfevents.{self._step:012d}.orch", file.getvalue())
            self._events.clear()
