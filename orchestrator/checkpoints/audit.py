"""A run's checkpoints and their health, as users see them."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from orchestrator.checkpoints.catalog import survey
from orchestrator.checkpoints.integrity import verify
from orchestrator.checkpoints.manifest import MANIFEST
from orchestrator.messages.units import size
from orchestrator.runs.journal import load_spec
from orchestrator.runs.records.layout import RunKeys, attempt_number
from orchestrator.storage.base import Store


class Audited(NamedTuple):
    step: int
    attempt: int
    bytes: int
    path: str
    ok: bool
    problem: str | None
    milestone: bool


def audit(store: Store, run: str, *, rehash: bool, progress: Callable[[str], None]) -> list[Audited]:
    """Oldest first. Without `rehash`, only sizes are compared. Writes nothing."""
    found = survey(store, run)
    if not found and not store.list(RunKeys(run).root):
        load_spec(store, run)  # Which says that there is no such run, and what may have been meant.
    total, done, counting = sum(each.bytes for each in found), 0, threading.Lock()

    def on_read(count: int) -> None:
        nonlocal done
        with counting:
            done += count
            progress(f"Verified {size(min(done, total))} of {size(total)}")

    rows = []
    for each in found:
        problem = each.problem
        if rehash and each.manifest:
            problem = verify(store, each.manifest, on_read)
            if problem and not any(entry.key.endswith(MANIFEST) for entry in store.list(each.place.prefix)):
                continue  # The running job deleted it meanwhile, as it should.
        place, number = each.place, attempt_number(each.place.attempt)
        milestone = bool(each.manifest and each.manifest.milestone)
        rows.append(Audited(place.step, number, each.bytes, place.path, problem is None, problem, milestone))
    return rows
