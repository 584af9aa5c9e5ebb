"""Reads what a run's attempts printed."""

from collections.abc import Iterator

from orchestrator.runs.records.layout import RunKeys, attempt_ids
from orchestrator.runs.streams.chunks import read_stream
from orchestrator.storage.base import Store


def read_logs(store: Store, run: str, after: str = "") -> Iterator[tuple[str, str, str]]:
    """Yields whole lines, oldest first, as (cursor, attempt id, text).

    Pass the last cursor as `after` to get only what is new.
    """
    keys = RunKeys(run)
    last_attempt, _, last_offset = after.partition("/")
    for attempt in attempt_ids(store, run):
        if attempt >= last_attempt:
            offset = int(last_offset) if attempt == last_attempt else 0
            for end, data in read_stream(store, keys.attempt(attempt).logs, offset):
                yield f"{attempt}/{end:014d}", attempt, data.decode(errors="replace")
