"""What killed attempts left in the store: data that was never committed, and uploads that were never finished."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from orchestrator.checkpoints.catalog import Catalog
from orchestrator.checkpoints.manifest import MANIFEST
from orchestrator.runs.records.layout import RunKeys
from orchestrator.storage.base import Store, Unfinished


@dataclass(frozen=True)
class Leftover:
    path: str
    bytes: int
    why: str
    keys: tuple[str, ...] = ()
    upload: Unfinished | None = None


def leftovers(store: Store, run: str, dead_attempts: Collection[str]) -> list[Leftover]:
    """Only those of attempts whose machines are confirmed gone: any other may be about to commit. Only reads."""
    return uncommitted(store, run, dead_attempts) + unfinished_uploads(store, run, dead_attempts)


def uncommitted(store: Store, run: str, dead_attempts: Collection[str]) -> list[Leftover]:
    if not dead_attempts:
        return []
    return [
        Leftover(
            place.path, sum(files.values()), "uncommitted checkpoint", tuple(place.prefix + name for name in files)
        )
        for place, files in sorted(Catalog(store, run).sizes.items())
        if place.attempt in dead_attempts and MANIFEST not in files
    ]


def unfinished_uploads(store: Store, run: str, dead_attempts: Collection[str]) -> list[Leftover]:
    if not dead_attempts:
        return []
    attempts = [RunKeys(run).attempt(attempt) for attempt in dead_attempts]
    folders = tuple(folder for keys in attempts for folder in (keys.root, keys.checkpoints))
    return [
        Leftover(upload.key, upload.size, "unfinished upload", upload=upload)
        for upload in store.unfinished(RunKeys(run).root)
        if upload.key.startswith(folders)
    ]


def remove(store: Store, leftovers: Iterable[Leftover]) -> None:
    for leftover in leftovers:
        store.delete(leftover.keys)
        store.abort([leftover.upload] if leftover.upload else [])
