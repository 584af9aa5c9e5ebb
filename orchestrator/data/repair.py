"""Find the damaged files of prepared data in a store, and replace them from a good copy."""

from contextlib import suppress

from orchestrator.data import shards
from orchestrator.data.shards import ShardIndex
from orchestrator.runs.records import codec
from orchestrator.runs.records.training_inputs import DataInfo
from orchestrator.storage.base import Missing, Store
from orchestrator.system.threads import in_parallel

_READ_ALL_BYTES = 200_000_000


def damaged_files(store: Store, info: DataInfo, suspect: str = "") -> list[str]:
    """Of large data, only what is missing, has changed since its upload or is named in `suspect` is looked into."""
    prefix = shards.prefix(info.fingerprint)
    if (index := _index(store, prefix, info)) is None:
        return [shards.INDEX]
    entries = {entry.key.removeprefix(prefix): entry for entry in store.list(prefix)}
    is_large = shards.INFO in entries and sum(entry.size for entry in entries.values()) > _READ_ALL_BYTES

    def is_whole(name: str) -> bool:
        if name not in entries:
            return False
        if is_large and entries[name].modified_at <= entries[shards.INFO].modified_at and name not in suspect:
            return True
        return entries[name].size <= shards.MAX_FILE_BYTES and index.describes(name, store.get(prefix + name))

    return [name for name, whole in zip(index.names, in_parallel(is_whole, index.names), strict=True) if not whole]


def repair(store: Store, info: DataInfo, copy: Store, suspect: str = "") -> tuple[list[str], list[str]]:
    """`copy` holds the files at its top. Returns those that were replaced, and those that are still damaged."""
    prefix = shards.prefix(info.fingerprint)
    index = _index(copy, "", info) or _index(store, prefix, info)
    damaged, replaced = damaged_files(store, info, suspect), []
    if index and damaged and index != _index(store, prefix, info):
        codec.write(store, prefix + shards.INDEX, index)
        damaged, replaced = damaged_files(store, info, suspect), [shards.INDEX]
    for name in damaged:
        with suppress(Missing):
            if index and index.describes(name, content := copy.get(name)):
                store.put(prefix + name, content)
                replaced.append(name)
    return replaced, [name for name in damaged if name not in replaced]


def _index(store: Store, prefix: str, info: DataInfo) -> ShardIndex | None:
    index = codec.read_if_whole(store, prefix + shards.INDEX, ShardIndex)
    return index if index and index.fingerprint(info.seq_len) == info.fingerprint else None
