"""Moves a folder's files to and from a store with their hashes, for a script's checkpoints and for outputs."""

import hashlib
from pathlib import Path

import xxhash

from orchestrator.checkpoints.contents import Contents, printable_path, real_path
from orchestrator.checkpoints.integrity import read_with_retry, stream_file
from orchestrator.checkpoints.manifest import File
from orchestrator.messages.errors import OrchError
from orchestrator.storage.base import Store, StoreError
from orchestrator.system.threads import in_parallel


class UnstableFile(OrchError):
    """A file changed, vanished or could not be read while it was being stored."""


def put_contents(store: Store, prefix: str, contents: Contents, threads: int, *, all_or_none: bool) -> list[File]:
    """Uploads the files, and adds any that changes or cannot be read to `contents.left_out`.

    With `all_or_none` such a file raises instead, unless it lies in another folder that a link leads to.
    """

    def put(name: str) -> File | None:
        try:
            return _put(store, prefix, name, contents.files[name])
        except UnstableFile as error:
            path = real_path(contents.layout, name)
            if all_or_none and name not in contents.external:
                raise UnstableFile(
                    f"{printable_path(path)} {error}. Finish writing a checkpoint before saving it."
                ) from error
            contents.leave_out(path, f"it {error}")
            return None

    return [file for file in in_parallel(put, sorted(contents.files), threads) if file]


def _put(store: Store, prefix: str, name: str, path: Path) -> File:
    before = _file_signature(path)
    try:
        with path.open("rb") as file:
            digest, size = hashlib.file_digest(file, xxhash.xxh3_128), file.tell()
    except OSError as error:
        raise UnstableFile(f"cannot be read: {error.strerror}") from error
    try:
        store.put_file(prefix + name, path)
    except StoreError as error:
        if _file_signature(path) == before:
            raise
        raise UnstableFile("changed while it was being saved") from error
    if before is None or before[0] != size or _file_signature(path) != before:
        raise UnstableFile("changed while it was being saved")
    return File(name=name, size=size, xxh3=digest.hexdigest())


def _file_signature(path: Path) -> tuple[int, int, int] | None:
    try:
        stat = path.stat()
    except OSError:
        return None
    return stat.st_size, stat.st_mtime_ns, stat.st_ino


def fetch_file(store: Store, key: str, file: File, path: Path) -> None:
    """Downloads one file to `path`. Raises Damaged if it is missing or does not match its hash."""

    def fetch() -> None:
        with path.open("wb") as target:
            stream_file(store, key, file, target.write)

    read_with_retry(file.name, fetch)
