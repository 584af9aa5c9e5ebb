"""Lists a run's checkpoints and their health, for `orch checkpoints`."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from orchestrator.checkpoints.catalog import inspect_checkpoints
from orchestrator.checkpoints.integrity import verify
from orchestrator.checkpoints.manifest import MANIFEST
from orchestrator.messages.units import size
from orchestrator.runs.journal import load_spec
from orchestrator.runs.records.layout import RunKeys, attempt_number
from orchestrator.storage.base import Store


class CheckpointHealth(NamedTuple):
    step: int
    attempt: int
    bytes: int
    path: str
    ok: bool
    problem: str | None
    milestone: bool


def audit_checkpoints(
    store: Store, run: str, *, rehash: bool, progress: Callable[[str], None]
) -> list[CheckpointHealth]:
    """Returns a row for each checkpoint, oldest first. Without `rehash` it compares only sizes. It writes nothing."""
    checkpoints = inspect_checkpoints(store, run)
    if not checkpoints and not store.list(RunKeys(run).root):
        # This raises an error that says that there is no such run, and suggests similar names.
        load_spec(store, run)
    total_bytes, done_bytes, lock = sum(checkpoint.bytes for checkpoint in checkpoints), 0, threading.Lock()

    def on_read(n_bytes: int) -> None:
        nonlocal done_bytes
        with lock:
            done_bytes += n_bytes
            progress(f"Verified {size(min(done_bytes, total_bytes))} of {size(total_bytes)}")

    rows = []
    for checkpoint in checkpoints:
        problem = checkpoint.problem
        if rehash and checkpoint.manifest:
            problem = verify(store, checkpoint.manifest, on_read)
            if problem and not any(entry.key.endswith(MANIFEST) for entry in store.list(checkpoint.location.prefix)):
                continue  # The running job's retention has deleted this checkpoint meanwhile.
        location, number = checkpoint.location, attempt_number(checkpoint.location.attempt)
        milestone = bool(checkpoint.manifest and checkpoint.manifest.milestone)
        rows.append(
            CheckpointHealth(
                location.step, number, checkpoint.bytes, location.path, problem is None, problem, milestone
            )
        )
    return rows
