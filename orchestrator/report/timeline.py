"""Tells a run as one text for `orch logs`: each attempt's log, interleaved with the supervisor's events."""

import time
from collections.abc import Iterator

from orchestrator.runs.journal import load_any_spec, read_events
from orchestrator.runs.records.state import Event
from orchestrator.runs.status import read_status
from orchestrator.runs.streams.logs import read_logs
from orchestrator.storage.base import Store

_WORKER_SILENT_S = 60.0


class Timeline:
    """Reads a run's events and logs, and remembers how far it has read."""

    def __init__(self, store: Store, run: str) -> None:
        load_any_spec(store, run)
        self._store, self._run = store, run
        self._seq, self._log_key = 0, ""

    def is_active(self) -> bool:
        """Returns whether more text may come, because a supervisor or a worker is still active."""
        status = read_status(self._store, self._run)
        return status.supervised or status.silent_s < _WORKER_SILENT_S

    def read_new(self) -> Iterator[str]:
        """Yields the text that has been added since the last call."""
        events = read_events(self._store, self._run, self._seq)
        self._seq = events[-1].seq if events else self._seq
        events_shown = 0
        # An attempt's log follows the event that began it.
        start_index = {
            event.attempt.id: index
            for index, event in reversed(list(enumerate(events)))
            if event.attempt and not event.attempt.heartbeat and not event.attempt.ended
        }
        for key, attempt, text in read_logs(self._store, self._run, self._log_key):
            upto = max(events_shown, start_index.get(attempt, -1) + 1)
            yield from map(_event_line, events[events_shown:upto])
            events_shown, self._log_key = upto, key
            yield text
        yield from map(_event_line, events[events_shown:])


def _event_line(event: Event) -> str:
    # The worker's log already shows each checkpoint, at the right place.
    if not event.text or event.checkpoint_step is not None:
        return ""
    if event.lost:
        return f"[orch] {event.notice}\n"
    return f"[orch {time.strftime('%F %T', time.localtime(event.at))}] {event.notice}\n"
