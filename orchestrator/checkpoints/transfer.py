"""Move a folder's files to and from a store with their hashes. For a script's checkpoints and for outputs."""

import hashlib
from pathlib import Path

import xxhash

from orchestrator.checkpoints.contents import Contents, path_in, shown
from orchestrator.checkpoints.integrity import pass_file, read_twice
from orchestrator.checkpoints.manifest import File
from orchestrator.messages.errors import OrchError
from orchestrator.storage.base import Store, StoreError
from orchestrator.system.threads import in_parallel


class Unsteady(OrchError):
    """A file changed, vanished or could not be read while it was being stored."""


def put_contents(store: Store, prefix: str, contents: Contents, threads: int, *, all_or_none: bool) -> list[File]:
    """An unsteady file joins `contents.left_out`. With `all_or_none` it raises, unless it is another folder's."""

    def put(name: str) -> File | None:
        try:
            return _put(store, prefix, name, contents.files[name])
        except Unsteady as error:
            path = path_in(contents.layout, name)
            if all_or_none and name not in contents.borrowed:
                raise Unsteady(f"{shown(path)} {error}. Finish writing a checkpoint before saving it.") from error
            contents.leave_out(path, f"it {error}")
            return None

    return [file for file in in_parallel(put, sorted(contents.files), threads) if file]


def _put(store: Store, prefix: str, name: str, path: Path) -> File:
    before = _stamp(path)
    try:
        with path.open("rb") as file:
            digest, size = hashlib.file_digest(file, xxhash.xxh3_128), file.tell()
    except OSError as error:
        raise Unsteady(f"cannot be read: {error.strerror}") from error
    try:
        store.put_file(prefix + name, path)
    except StoreError as error:
        if _stamp(path) == before:
            raise
        raise Unsteady("changed while it was being saved") from error
    if before is None or before[0] != size or _stamp(path) != before:
        raise Unsteady("changed while it was being saved")
    return File(name=name, size=size, xxh3=digest.hexdigest())


def _stamp(path: Path) -> tuple[int, int, int] | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns, stat.st_ino


def fetch_file(store: Store, key: str, file: File, path: Path) -> None:
    """Raises Damaged."""

    def fetch() -> None:
        with path.open("wb") as target:
            pass_file(store, key, file, target.write)

    read_twice(file.name, fetch)
