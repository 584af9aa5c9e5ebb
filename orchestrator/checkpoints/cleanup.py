"""Finds and removes what killed attempts left in the store: uncommitted checkpoints and unfinished uploads."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from orchestrator.checkpoints.catalog import Catalog
from orchestrator.checkpoints.manifest import MANIFEST
from orchestrator.runs.records.layout import RunKeys
from orchestrator.storage.base import Store, UnfinishedUpload


@dataclass(frozen=True)
class UncommittedData:
    """Describes an uncommitted checkpoint, with its `keys`, or an unfinished multipart `upload`."""

    path: str
    bytes: int
    why: str
    keys: tuple[str, ...] = ()
    upload: UnfinishedUpload | None = None


def find_uncommitted_data(store: Store, run: str, dead_attempts: Collection[str]) -> list[UncommittedData]:
    """Lists the uncommitted data of attempts whose machines are confirmed gone. Any other may be about to commit."""
    return uncommitted_checkpoints(store, run, dead_attempts) + unfinished_uploads(store, run, dead_attempts)


def uncommitted_checkpoints(store: Store, run: str, dead_attempts: Collection[str]) -> list[UncommittedData]:
    if not dead_attempts:
        return []
    return [
        UncommittedData(
            location.path,
            sum(files.values()),
            "uncommitted checkpoint",
            tuple(location.prefix + name for name in files),
        )
        for location, files in sorted(Catalog(store, run).sizes.items())
        if location.attempt in dead_attempts and MANIFEST not in files
    ]


def unfinished_uploads(store: Store, run: str, dead_attempts: Collection[str]) -> list[UncommittedData]:
    if not dead_attempts:
        return []
    attempts = [RunKeys(run).attempt(attempt) for attempt in dead_attempts]
    folders = tuple(folder for keys in attempts for folder in (keys.root, keys.checkpoints))
    return [
        UncommittedData(upload.key, upload.size, "unfinished upload", upload=upload)
        for upload in store.unfinished(RunKeys(run).root)
        if upload.key.startswith(folders)
    ]


def remove_uncommitted_data(store: Store, garbage: Iterable[UncommittedData]) -> None:
    for item in garbage:
        store.delete(item.keys)
        store.abort([item.upload] if item.upload else [])
