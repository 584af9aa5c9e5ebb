"""The identity of a store, with which the names of its machines begin.

An address cannot serve as the identity: two services may have buckets of the same name, and one folder may have many
paths. The identity is an empty object with a random name. A copy of the store has an object of that name too, so
whatever distinguishes the object from its copies (`Store.instance_id`) is a part of the identity.
"""

import hashlib
import re

from orchestrator.runs.clock import Clock
from orchestrator.runs.records import layout
from orchestrator.storage.base import Store, StoreUnavailable

_NAME = re.compile(r"[0-9a-f]{12}")


def machine_prefix(store: Store, clock: Clock | None = None) -> str:
    """Returns the start of a new machine's name. A store that has no identity yet is given one."""
    if not (prefixes := own_prefixes(store)):
        clock = clock or Clock()
        store.put(f"{layout.IDENTITY}{clock.token()}{clock.token()}", b"")
        prefixes = own_prefixes(store)
    if not prefixes:
        raise StoreUnavailable(f"{store.url} does not list what was just written to {layout.IDENTITY}.")
    return prefixes[0]


def own_prefixes(store: Store) -> list[str]:
    """Returns the prefixes that only this store's machines have. There are several if its first launches raced."""
    listing = store.list(layout.IDENTITY)
    entries = (entry for entry in listing if _NAME.fullmatch(entry.key.removeprefix(layout.IDENTITY)))
    return [_prefix(f"{entry.key} {store.instance_id(entry)}") for entry in entries]


def address_prefix(store: Store) -> str:
    """Returns the prefix that orch 0.1.0 used. A bucket of the same name at another service has the same one."""
    return _prefix(store.url)


def prefix_of(machine_name: str) -> str:
    return machine_name[: machine_name.rfind("-") + 1]


def _prefix(text: str) -> str:
    return f"orch-{hashlib.sha256(text.encode()).hexdigest()[:6]}-"
