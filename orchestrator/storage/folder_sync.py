"""Copies whole folders to and from a store, and hashes their content."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from itertools import filterfalse
from pathlib import Path

from orchestrator.storage.base import Missing, Store
from orchestrator.system.threads import in_parallel

CHECKSUMS = "SHA256SUMS"  # An exported model lists its checksums in this file, in the format that `sha256sum -c` reads.
MODEL_CARD = "README.md"  # An exported model's card is meant to be edited, so it has no checksum.


def is_junk_file(name: str) -> bool:
    """Returns whether this is a file that a file manager leaves in a folder that someone has opened."""
    return name in (".DS_Store", "Thumbs.db", "desktop.ini") or name.startswith("._")


def files_in(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file())


def folder_bytes(folder: Path) -> int:
    total = 0
    for path in files_in(folder):
        with suppress(FileNotFoundError):  # A download was renamed into place meanwhile.
            total += path.stat().st_size
    return total


def put_folder(
    store: Store, prefix: str, folder: Path, files: Sequence[Path] | None = None, *, keep_private: bool = False
) -> int:
    """Uploads `files`, or else all the folder's files, and returns their total size in bytes.

    A file is skipped if the store already has it at the same size, from an earlier try. With `keep_private`, a file's
    copy in a folder store can be read only by those who can read the file.
    """
    stored_sizes = {entry.key: entry.size for entry in store.list(prefix)}

    def put(file: Path) -> int:
        key, n_bytes = prefix + file.relative_to(folder).as_posix(), file.stat().st_size
        if stored_sizes.get(key) != n_bytes:
            (store.as_private_as(file, folder) if keep_private else store).put_file(key, file)
        return n_bytes

    return sum(in_parallel(put, files_in(folder) if files is None else files))


def content_digest(folder: Path, files: Sequence[Path]) -> str:
    """Returns a hash of the files' content and of their paths relative to `folder`."""
    digest = hashlib.sha256()
    for path in sorted(files):
        with path.open("rb") as file:
            digest.update(path.relative_to(folder).as_posix().encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:24]


def get_folder(store: Store, prefix: str, folder: Path) -> int:
    """Downloads everything under a prefix, and returns its size in bytes. Raises Missing if there is nothing."""
    entries = store.list(prefix)
    if not entries:
        raise Missing(f"{store.url}/{prefix} is empty.")
    root = folder.resolve()
    targets = [(root / entry.key.removeprefix(prefix)).resolve() for entry in entries]
    if not all(target.is_relative_to(root) for target in targets):
        raise Missing(f"{store.url}/{prefix} holds a key that leads out of its folder.")
    in_parallel(lambda pair: store.get_file(pair[0].key, pair[1]), zip(entries, targets, strict=True))
    return sum(entry.size for entry in entries)


def write_checksums(folder: Path) -> None:
    (folder / CHECKSUMS).write_bytes(_checksum_lines(folder))


def checksums_match(folder: Path) -> bool:
    return (folder / CHECKSUMS).is_file() and (folder / CHECKSUMS).read_bytes() == _checksum_lines(folder)


def _checksum_lines(folder: Path) -> bytes:
    def line(name: str) -> str:
        with (folder / name).open("rb") as file:
            return f"{hashlib.file_digest(file, 'sha256').hexdigest()}  {name}\n"

    names = sorted(
        path.name for path in folder.iterdir() if path.is_file() and path.name not in (CHECKSUMS, MODEL_CARD)
    )
    return "".join(in_parallel(line, filterfalse(is_junk_file, names))).encode()
