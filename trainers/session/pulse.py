"""Signs of life during long work between steps, which the worker would otherwise take for a hang."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager

from orchestrator.storage.base import StoreError
from orchestrator.system.threads import start_thread
from trainers.session.failures import encodable, waiting_warning
from trainers.session.link import Link, Report
from trainers.session.saver import Saver

_EVERY_S = 0.5


class Pulse:
    def __init__(self, link: Link) -> None:
        self._link, self._sent_at = link, 0.0
        self._told: set[type] = set()

    def heartbeat(self) -> None:
        if time.monotonic() - self._sent_at > _EVERY_S:
            self._sent_at = time.monotonic()
            self._link.send(Report())

    def waits_for_store(self, error: StoreError) -> None:
        self.heartbeat()
        if type(error) not in self._told:
            self._told.add(type(error))
            self._link.send(Report(warning=encodable(waiting_warning(error))))

    @contextmanager
    def as_long_as(self, works: Callable[[], bool]) -> Iterator[None]:
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_EVERY_S):
                if works():
                    self.heartbeat()

        start_thread(watch)
        try:
            yield
        finally:
            done.set()

    def while_changing(self, measure: Callable[[], object]) -> AbstractContextManager[None]:
        seen = [measure()]

        def changed() -> bool:
            seen[:] = seen[-1], measure()
            return seen[0] != seen[1]

        return self.as_long_as(changed)

    def while_working(self, saver: Saver) -> AbstractContextManager[None]:
        # Retries end by their own limit.
        return self.while_changing(lambda: saver.moved_bytes if saver.error is None else time.monotonic())
