"""Gives each tracker every step once and in order, on a thread that training never waits for.

A tracker knows the last step that it holds. The steps between that one and this attempt's first come from the run's
stored metrics, and steps that the tracker holds are not sent again when an attempt redoes them.
"""

import importlib
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Protocol

from orchestrator.runs.records.spec import RunSpec
from orchestrator.runs.streams.metrics import read_steps
from orchestrator.storage.base import Store
from orchestrator.storage.retrying import with_retries
from orchestrator.system.threads import start_thread

_Row = tuple[int, float, dict[str, float]]  # A row holds a step, its time and its metrics.
_MAX_WAITING_ROWS = 1_000_000
_CLASSES = {"tensorboard": "TensorBoard", "wandb": "Wandb"}


class Tracker(Protocol):
    last_step: int  # The tracker held the steps up to this one when it was opened. It is -1 if there were none.

    def add(self, step: int, at: float, values: Mapping[str, float]) -> None: ...
    def close(self) -> None: ...


class Trackers:
    """Feeds each of the recipe's trackers from a queue and a thread of its own."""

    def __init__(self, store: Store, spec: RunSpec, scratch: Path, warn: Callable[[str], None]) -> None:
        self._store, self._spec, self._scratch, self._warn = store, spec, scratch, warn
        self._feeds: dict[str, tuple[queue.Queue[_Row | None], threading.Thread]] = {}

    def add(self, step: int, at: float, values: Mapping[str, float]) -> None:
        for name in self._spec.recipe.trackers:
            rows, thread = self._feed(name)
            if thread.is_alive() and rows.qsize() < _MAX_WAITING_ROWS:
                rows.put((step, at, dict(values)))

    def close(self, timeout_s: float) -> None:
        feeds = [self._feed(name) for name in set(self._spec.recipe.trackers)]
        deadline = time.monotonic() + timeout_s
        for rows, _ in feeds:
            rows.put(None)
        for _, thread in feeds:
            thread.join(max(0.0, deadline - time.monotonic()))

    def _feed(self, name: str) -> tuple["queue.Queue[_Row | None]", threading.Thread]:
        if name not in self._feeds:
            rows: queue.Queue[_Row | None] = queue.Queue()
            self._feeds[name] = rows, start_thread(self._run, name, rows)
        return self._feeds[name]

    def _run(self, name: str, rows: "queue.Queue[_Row | None]") -> None:
        retry_timeout_s = self._spec.recipe.checkpoint.max_unsaved_minutes * 60
        try:
            tracker_class = getattr(importlib.import_module(f"trainers.trackers.{name}"), _CLASSES[name])
            tracker: Tracker = with_retries(
                lambda: tracker_class(self._store, self._spec, self._scratch), retry_timeout_s
            )
            stored = with_retries(
                lambda: list(read_steps(self._store, self._spec.name, tracker.last_step)), retry_timeout_s
            )
            for step, at, values in _one_row_per_step(
                _stored_then_live(stored, iter(rows.get, None)), tracker.last_step
            ):
                tracker.add(step, at, values)
            tracker.close()
        except ImportError as error:
            self._warn(f"{name} gets no metrics, since {error.name} is missing. It comes with the `trackers` extra.")
        except Exception as error:  # A tracker's failure must never fail the run.
            self._warn(f"{name} gets no more metrics: {error}")


def _stored_then_live(stored: list[_Row], live: Iterator[_Row]) -> Iterator[_Row]:
    first = next(live, None)
    yield from (row for row in stored if first is None or row[0] <= first[0])
    if first:
        yield first
        yield from live


def _one_row_per_step(rows: Iterator[_Row], last_step: int) -> Iterator[_Row]:
    """Yields one row for each step after `last_step`.

    A row is held until the next step, since its evaluation may follow.
    """
    held: _Row | None = None
    for step, at, values in rows:
        if held and step == held[0]:
            held[2].update(values)
        elif step > (held[0] if held else last_step):
            if held:
                yield held
            held = (step, at, values)
    if held:
        yield held
