"""Fetch renewed bucket keys for all of this machine's processes, and say when the job must stop without them."""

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

_LOOKS_IN_A_LIFETIME, _LONGEST_PAUSE_S, _PREPARATION_PAUSE_S = 40, 60.0, 5.0
_LEAST_LEAD_S = 600.0  # A job that has just finished still has its result to store.

NOT_RENEWED = "No supervisor has renewed the key to the bucket, so the job saves and stops before it expires."


def follow_renewals(store: Store, attempt: AttemptKeys, scratch: Path, *, prepares_data: bool) -> None:
    """Call it before starting any process, since each finds the renewed keys through its environment."""
    if keys := held_keys():
        os.environ[RENEWED_FILE_VARIABLE] = str(path := scratch / "renewed-keys")
        if store.now() >= keys.renew_at:  # After a slow set-up, the job would stop for a key that has been replaced.
            _fetch(store, attempt, path)
        start_thread(_follow, store, attempt, path, prepares_data)


def expires_soon(store_now: float, save_lead_s: float) -> bool:
    """A renewal is due a third of the way through a key's life, so this is never true in its first half."""
    keys = held_keys()
    return bool(keys and store_now >= keys.expires_at - min(max(save_lead_s, _LEAST_LEAD_S), keys.lifetime_s / 2))


def _fetch(store: Store, attempt: AttemptKeys, path: Path) -> None:
    with suppress(OrchError, OSError):
        replace_text(path, codec.read(store, renewal_key(attempt.run, attempt.attempt), Renewal).encrypted)


def _follow(store: Store, attempt: AttemptKeys, path: Path, prepares_data: bool) -> None:
    """The store is asked only once a renewal is due, except by a preparation, whose keys are widened on request."""
    while keys := held_keys():
        if prepares_data or store.now() >= keys.renew_at:
            _fetch(store, attempt, path)
        longest_s = _PREPARATION_PAUSE_S if prepares_data else _LONGEST_PAUSE_S
        time.sleep(min(keys.lifetime_s / _LOOKS_IN_A_LIFETIME, longest_s))
