"""Tells the worker what a training process is doing: its status, its metrics, its transfers, and that it is alive."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

from orchestrator.runs.records.messages import Phase
from orchestrator.runs.records.offers import ExecutionConfig
from orchestrator.storage.base import StoreError
from orchestrator.storage.folder_sync import folder_bytes
from orchestrator.system.threads import start_thread
from trainers.runtime.ranks import distributed
from trainers.session.failures import json_safe, store_wait_warning
from trainers.session.link import Link, Report

_KEEP_ALIVE_EVERY_S = 0.5  # Signs of life are sent at most this often.
_COUNT_DOWNLOADS_EVERY_S = 30.0


def current_rank() -> int:
    """Returns this process's rank, even before the ranks have formed their process group."""
    dist = distributed()
    return int(dist.get_rank() if dist else os.environ.get("RANK", "0"))


class Reporter:
    """Sends a rank's reports over its link. Any rank may call any method, but only rank 0 sends status and metrics."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._alive_sent_at = 0.0
        self._warned_errors: set[type] = set()
        self._usage = _RankUsage()

    def send(self, report: Report) -> None:
        self._link.send(report)

    def warn(self, text: str) -> None:
        self.send(Report(warning=json_safe(text)))

    def set_status(self, **fields: Any) -> None:
        """Sets fields of the worker's heartbeat. The keywords must be names of Heartbeat's fields."""
        if current_rank() == 0:
            self.send(Report(status=fields))

    def set_phase(self, name: Phase) -> None:
        self.set_status(phase=name)

    def set_execution(self, execution: ExecutionConfig) -> None:
        """Reports the execution config as it was resolved on this machine."""
        self.set_status(execution=execution.model_dump())

    def set_initial_eval_loss(self, eval_loss: float) -> None:
        """Reports the held-out loss of the starting weights."""
        self.set_status(eval_loss_before=eval_loss)

    def set_result(self, step: int, eval_loss: float) -> None:
        """Reports that the run's result is this step, which need not be its last."""
        self.set_status(result_step=step, eval_loss=eval_loss)

    def report_step(self, step: int, metrics: Mapping[str, float], download_cache: Path) -> None:
        """Reports a finished step, any new peak of GPU memory, and how much this rank's download cache has grown."""
        if current_rank() == 0:
            self.send(Report(step=step, at=time.time(), values=dict(metrics), status=self._usage.new_peak()))
        if grown_bytes := self._usage.new_download_bytes(download_cache):
            self.add_downloaded_bytes(grown_bytes)

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Adds metrics to a step that has already been reported."""
        if current_rank() == 0:
            self.send(Report(step=step, at=time.time(), values=dict(metrics), late=True))

    def add_downloaded_bytes(self, n_bytes: int) -> None:
        self.send(Report(downloaded_bytes=n_bytes))

    def keep_alive(self) -> None:
        """Sends a sign of life. Call it during long work between steps, which would otherwise look like a hang."""
        if time.monotonic() - self._alive_sent_at > _KEEP_ALIVE_EVERY_S:
            self._alive_sent_at = time.monotonic()
            self.send(Report())

    def on_store_wait(self, error: StoreError) -> None:
        """Sends a sign of life while a store request is retried, and warns once for each type of error."""
        self.keep_alive()
        if type(error) not in self._warned_errors:
            self._warned_errors.add(type(error))
            self.warn(store_wait_warning(error))

    @contextmanager
    def alive_while(self, is_working: Callable[[], bool]) -> Iterator[None]:
        """Sends signs of life from a background thread during the block, whenever `is_working` returns True."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_KEEP_ALIVE_EVERY_S):
                if is_working():
                    self.keep_alive()

        start_thread(watch)
        try:
            yield
        finally:
            done.set()

    def alive_while_changing(self, measure: Callable[[], object]) -> AbstractContextManager[None]:
        """Sends signs of life during long work inside a library, for as long as the result of `measure` changes."""
        readings = [measure()]

        def has_changed() -> bool:
            readings[:] = readings[-1], measure()
            return readings[0] != readings[1]

        return self.alive_while(has_changed)


class _RankUsage:
    """Measures what a rank has used since it last reported: downloads, and GPU memory."""

    def __init__(self) -> None:
        self._cached_bytes, self._counted_at, self._peak_gib = 0, 0.0, 0.0

    def new_download_bytes(self, cache: Path) -> int:
        if time.monotonic() - self._counted_at <= _COUNT_DOWNLOADS_EVERY_S:
            return 0
        self._counted_at = time.monotonic()
        grown_bytes = max(0, folder_bytes(cache) - self._cached_bytes)
        self._cached_bytes += grown_bytes
        return grown_bytes

    def new_peak(self) -> dict[str, float]:
        """Returns the heartbeat's field for peak GPU memory if the peak has risen, and otherwise no fields."""
        torch: Any = sys.modules.get("torch")
        peak_gib = torch.cuda.max_memory_reserved() / 2**30 if torch and torch.cuda.is_initialized() else 0.0
        has_grown, self._peak_gib = peak_gib > self._peak_gib, max(peak_gib, self._peak_gib)
        return {"peak_gib_per_gpu": peak_gib} if has_grown else {}
