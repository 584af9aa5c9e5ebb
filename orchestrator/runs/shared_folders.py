"""Keeps `orch gc` from deleting an upload or prepared data that a launch is about to use.

A launch marks the folder and then checks whether `gc` holds its lease. `gc` takes its lease and then looks for marks.
So at least one of them sees the other.
"""

from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack

from orchestrator.runs import lease
from orchestrator.runs.clock import Clock
from orchestrator.runs.lease import AlreadySupervised
from orchestrator.runs.records import layout
from orchestrator.storage.base import Store

GRACE_S = 24 * 3600  # A launch has this long to store the run that uses the folders which it marked or uploaded.


_KEYS_PER_DELETION = 1000


def upload_protected(store: Store, prefixes: Collection[str], send: Callable[[], None]) -> None:
    """Marks shared folders as in use, waits for any `gc` to end, and calls `send` to upload what they lack.

    Once this returns, their contents are safe from `gc` for hours at least.
    """
    marked_at = None
    while marked_at is None or store.now() - marked_at > GRACE_S / 2:  # The loop repeats if this computer slept.
        marked_at = store.now()
        for prefix in prefixes:
            store.put(_mark_key(prefix), b"")
        while prefixes and lease.holder(store, layout.GC_LEASE, store.now()):
            Clock().sleep(0.5)
        send()


def unused_folders(store: Store, used: Collection[str]) -> dict[str, int]:
    """Returns the bytes of each shared folder that is not in `used`, and was neither marked nor written lately."""
    cutoff, marks = store.now() - GRACE_S, _recent_marks(store)
    prefixes = [f"{parent}{name}/" for parent in (layout.DATA, layout.UPLOADS) for name in store.folders(parent)]
    listings = {
        prefix: store.list(prefix) for prefix in prefixes if prefix not in used and _mark_key(prefix) not in marks
    }
    return {
        prefix: sum(entry.size for entry in entries)
        for prefix, entries in listings.items()
        if all(entry.modified_at < cutoff for entry in entries)
    }


def remove_unused(store: Store, prefixes: Iterable[str], find_unused: Callable[[], Collection[str]]) -> set[str]:
    """Deletes the folders in `prefixes` that `find_unused` still names once `gc` holds its lease.

    Returns the folders that were deleted completely.
    """
    removed = set[str]()
    with ExitStack() as stack:
        try:
            renew_lease = stack.enter_context(lease.held_for_deleting(store, layout.GC_LEASE))
        except AlreadySupervised:
            return removed  # Another `gc` is running.
        for prefix in set(prefixes) & set(find_unused()):
            for keys in deletion_batches(store, prefix):
                renew_lease()  # The lease lapses while this computer sleeps, and a launch then does not wait for `gc`.
                if _mark_key(prefix) in _recent_marks(store):
                    break
                store.delete(keys)
            else:
                removed.add(prefix)
    return removed


def deletion_batches(store: Store, prefix: str) -> list[list[str]]:
    """Returns a folder's keys in batches to delete. JSON comes first, since a manifest must not outlive its data."""
    keys = [entry.key for entry in store.list(prefix)]
    groups = [key for key in keys if key.endswith(".json")], [key for key in keys if not key.endswith(".json")]
    return [
        group[start : start + _KEYS_PER_DELETION]
        for group in groups
        for start in range(0, len(group), _KEYS_PER_DELETION)
    ]


def _recent_marks(store: Store) -> set[str]:
    return {entry.key for entry in store.list(layout.IN_USE_MARKS) if entry.modified_at >= store.now() - GRACE_S}


def _mark_key(prefix: str) -> str:
    return layout.IN_USE_MARKS + prefix.strip("_/")
