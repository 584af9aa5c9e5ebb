"""Find the damaged files of prepared data in a store, and replace them from a good copy."""

from contextlib import suppress

from orchestrator.data.prepared import shards
from orchestrator.data.prepared.shards import ShardIndex
from orchestrator.runs.records import codec
from orchestrator.runs.records.training_inputs import DataInfo
from orchestrator.storage.base import Missing, Store
from orchestrator.system.threads import in_parallel

_READ_ALL_BYTES = 200_000_000  # Up to this size, every file of the data is downloaded and checked.


def damaged_files(store: Store, info: DataInfo, suspect: str = "") -> list[str]:
    """Returns the names of the files that are missing or damaged.

    In large data, a file is downloaded and checked only if it has changed since its upload, or if the text `suspect`
    has its name.
    """
    prefix = shards.prefix(info.fingerprint)
    if (index := _valid_index(store, prefix, info)) is None:
        return [shards.INDEX_FILE]
    entries = {entry.key.removeprefix(prefix): entry for entry in store.list(prefix)}
    is_large = shards.INFO_FILE in entries and sum(entry.size for entry in entries.values()) > _READ_ALL_BYTES

    def is_intact(name: str) -> bool:
        if name not in entries:
            return False
        if is_large and entries[name].modified_at <= entries[shards.INFO_FILE].modified_at and name not in suspect:
            return True
        return entries[name].size <= shards.MAX_FILE_BYTES and index.matches(name, store.get(prefix + name))

    return [name for name, intact in zip(index.names, in_parallel(is_intact, index.names), strict=True) if not intact]


def repair(store: Store, info: DataInfo, good_copy: Store, suspect: str = "") -> tuple[list[str], list[str]]:
    """Replaces damaged files with those of `good_copy`, which holds the files with no prefix.

    Returns the names of the files that were replaced, and of those that are still damaged.
    """
    prefix = shards.prefix(info.fingerprint)
    index = _valid_index(good_copy, "", info) or _valid_index(store, prefix, info)
    damaged, replaced = damaged_files(store, info, suspect), []
    if index and damaged and index != _valid_index(store, prefix, info):
        codec.write(store, prefix + shards.INDEX_FILE, index)
        damaged, replaced = damaged_files(store, info, suspect), [shards.INDEX_FILE]
    for name in damaged:
        with suppress(Missing):
            if index and index.matches(name, content := good_copy.get(name)):
                store.put(prefix + name, content)
                replaced.append(name)
    return replaced, [name for name in damaged if name not in replaced]


def _valid_index(store: Store, prefix: str, info: DataInfo) -> ShardIndex | None:
    """Returns the index under `prefix` if it can be read and has the data's fingerprint."""
    index = codec.read_if_intact(store, prefix + shards.INDEX_FILE, ShardIndex)
    return index if index and index.fingerprint(info.seq_len) == info.fingerprint else None
