"""Fetches renewed bucket keys for all of this machine's processes, and says when the job must stop without them."""

import os
import time
from contextlib import suppress
from pathlib import Path

from orchestrator.messages.errors import OrchError
from orchestrator.runs.records import codec
from orchestrator.runs.records.layout import AttemptKeys
from orchestrator.runs.records.messages import Renewal, renewal_key
from orchestrator.storage.base import Store
from orchestrator.storage.temporary_keys import RENEWED_FILE_VARIABLE, held_keys
from orchestrator.system.cache import replace_text
from orchestrator.system.threads import start_thread

_POLLS_PER_LIFETIME, _LONGEST_PAUSE_S, _PREPARATION_PAUSE_S = 40, 60.0, 5.0
_MIN_LEAD_S = 600.0  # A job that has just finished still has its result to store.

NOT_RENEWED_WARNING = "No supervisor has renewed the key to the bucket, so the job saves and stops before it expires."


def follow_renewals(store: Store, attempt: AttemptKeys, scratch: Path, *, prepares_data: bool) -> None:
    """Keeps the renewed keys in a file. Call it before starting any process, which finds the file by a variable."""
    if keys := held_keys():
        path = scratch / "renewed-keys"
        # A job at a cluster is sent its renewals, since its first keys may expire while it waits.
        with suppress(OSError, KeyError):
            replace_text(path, Path(os.environ[RENEWED_FILE_VARIABLE]).read_text(encoding="ascii"))
        os.environ[RENEWED_FILE_VARIABLE] = str(path)
        # After a slow set-up, the job would otherwise stop for a key that has already been replaced.
        if store.now() >= keys.renew_at:
            _fetch_renewal(store, attempt, path)
        start_thread(_poll_renewals, store, attempt, path, prepares_data)


def expires_soon(store_now: float, save_lead_s: float) -> bool:
    """Returns whether the job must stop now, in order to save before its bucket keys expire.

    A renewal is due after a third of a key's lifetime, so this is never true in the first half of that lifetime.
    """
    keys = held_keys()
    return bool(keys and store_now >= keys.expires_at - min(max(save_lead_s, _MIN_LEAD_S), keys.lifetime_s / 2))


def _fetch_renewal(store: Store, attempt: AttemptKeys, path: Path) -> None:
    with suppress(OrchError, OSError):
        replace_text(path, codec.read(store, renewal_key(attempt.run, attempt.attempt), Renewal).encrypted)


def _poll_renewals(store: Store, attempt: AttemptKeys, path: Path, prepares_data: bool) -> None:
    """Polls the store once a renewal is due. A data preparation always polls, since its keys are widened on request."""
    while keys := held_keys():
        if prepares_data or store.now() >= keys.renew_at:
            _fetch_renewal(store, attempt, path)
        longest_s = _PREPARATION_PAUSE_S if prepares_data else _LONGEST_PAUSE_S
        time.sleep(min(keys.lifetime_s / _POLLS_PER_LIFETIME, longest_s))
