"""Keep `gc` from deleting an upload or prepared data that a launch is about to use.

A launch marks the folder and then looks for a collector. A collector takes its lease and then looks for marks.
So at least one of them sees the other.
"""

from collections.abc import Callable, Collection, Iterable
from contextlib import ExitStack

from orchestrator.runs import lease
from orchestrator.runs.clock import Clock
from orchestrator.runs.lease import Supervised
from orchestrator.runs.records import layout
from orchestrator.storage.base import Store

GRACE_S = 24 * 3600  # For a launch to store the run that uses what it has marked or sent.


_BATCH = 1000


def share(store: Store, prefixes: Collection[str], send: Callable[[], None]) -> None:
    """Once this returns, what `send` has stored or found under the prefixes stays for hours at least."""
    marked_at = None
    while marked_at is None or store.now() - marked_at > GRACE_S / 2:  # Again, if this computer slept.
        marked_at = store.now()
        for prefix in prefixes:
            store.put(_mark(prefix), b"")
        while prefixes and lease.holder(store, layout.COLLECTOR, store.now()):
            Clock().sleep(0.5)
        send()


def unused(store: Store, used: Collection[str]) -> dict[str, int]:
    """The shared folders, with their bytes, that are not in `used` and that no launch has wanted lately."""
    before, wanted = store.now() - GRACE_S, _wanted(store)
    prefixes = [f"{parent}{name}/" for parent in (layout.DATA, layout.UPLOADS) for name in store.folders(parent)]
    listings = {each: store.list(each) for each in prefixes if each not in used and _mark(each) not in wanted}
    return {
        prefix: sum(entry.size for entry in entries)
        for prefix, entries in listings.items()
        if all(entry.modified_at < before for entry in entries)
    }


def remove(store: Store, prefixes: Iterable[str], find_unused: Callable[[], Collection[str]]) -> set[str]:
    """Those that `find_unused` still names when no launch can begin to use them. Returns those that went whole."""
    removed = set[str]()
    with ExitStack() as stack:
        try:
            keep = stack.enter_context(lease.held_for_deleting(store, layout.COLLECTOR))
        except Supervised:
            return removed  # Another collector is at it.
        for prefix in set(prefixes) & set(find_unused()):
            for keys in deletions(store, prefix):
                keep()  # It lapses while this computer sleeps, and a launch then waits for nobody.
                if _mark(prefix) in _wanted(store):
                    break
                store.delete(keys)
            else:
                removed.add(prefix)
    return removed


def deletions(store: Store, prefix: str) -> list[list[str]]:
    """A folder's keys in batches. JSON first, since a manifest must not outlive the data that it promises."""
    keys = [entry.key for entry in store.list(prefix)]
    kinds = [key for key in keys if key.endswith(".json")], [key for key in keys if not key.endswith(".json")]
    return [kind[start : start + _BATCH] for kind in kinds for start in range(0, len(kind), _BATCH)]


def _wanted(store: Store) -> set[str]:
    return {entry.key for entry in store.list(layout.WANTED) if entry.modified_at >= store.now() - GRACE_S}


def _mark(prefix: str) -> str:
    return layout.WANTED + prefix.strip("_/")
