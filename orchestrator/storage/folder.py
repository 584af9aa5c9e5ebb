"""Implements a store in a folder on this computer."""

import copy
import os
import shutil
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from orchestrator.storage import permissions
from orchestrator.storage.base import Entry, Missing, Store, UnfinishedUpload, check_key, disk_errors
from orchestrator.storage.clock_skew import ClockSkew
from orchestrator.system.cache import PARTIAL_SUFFIX, replacing

_CREATE_TRIES = 100
_STAMP_RESOLUTION_S = 2.0  # FAT has the coarsest timestamps of any file system.


class FolderStore(Store):
    """Keeps each object in a file, which is written under a temporary name and then renamed into place."""

    def __init__(self, folder: str | Path) -> None:
        self._root = Path(os.path.abspath(os.path.expanduser(folder)))
        self.url = str(self._root)
        self._skew = ClockSkew()
        self._mode = 0o666  # New files get this mode, less what the umask or the folder's default ACL removes.

    def instance_id(self, entry: Entry) -> str:
        """Returns the inode of the object's folder, which survives a rename or a link, and which no copy shares."""
        with disk_errors(folder := (self._root / entry.key).parent):
            return str(folder.stat().st_ino)

    def restricted(self, closed_bits: int) -> "FolderStore":
        view = copy.copy(self)
        view._mode &= ~closed_bits
        return view

    def as_private_as(self, source: Path, folder: Path) -> "FolderStore":
        with disk_errors(source):
            return self.restricted(permissions.closed_bits(source, folder, self._root))

    def now(self) -> float:
        """Returns the file system's time, since a network drive stamps its files by its server's clock."""
        if self._skew.needs_sample():
            asked_at = time.time()
            with suppress(OSError), tempfile.TemporaryFile(dir=self._root, suffix=PARTIAL_SUFFIX) as file:
                self._skew.observe(os.fstat(file.fileno()).st_mtime, asked_at, _STAMP_RESOLUTION_S)
        return time.time() + self._skew.ahead_s

    def put(self, key: str, data: bytes | memoryview) -> None:
        with self._open_for_writing(key) as file:
            file.write(data)

    def put_file(self, key: str, path: Path) -> None:
        with disk_errors(path), path.open("rb") as source, self._open_for_writing(key) as file:
            shutil.copyfileobj(source, file, 1 << 20)

    @contextmanager
    def open(self, key: str) -> Iterator[BinaryIO]:
        path = self._root / check_key(key)
        with disk_errors(path):
            try:
                file = path.open("rb")
            except (FileNotFoundError, IsADirectoryError, NotADirectoryError) as error:
                raise Missing(f"{path} does not exist.") from error
            with file:
                yield file

    def list(self, prefix: str, after: str = "") -> Sequence[Entry]:
        with disk_errors(self._root / check_key(prefix, folder=True)):
            return sorted(entry for entry in self._walk(prefix, after) if not entry.key.endswith(PARTIAL_SUFFIX))

    def folders(self, prefix: str) -> Sequence[str]:
        with disk_errors(self._root / check_key(prefix, folder=True)):
            return sorted(
                child.name
                for child in self._scan(prefix)
                # As in a bucket, a folder exists only while it holds a finished write.
                if child.is_dir()
                and any(not entry.key.endswith(PARTIAL_SUFFIX) for entry in self._walk(f"{prefix}{child.name}/"))
            )

    def delete(self, keys: Iterable[str]) -> None:
        folders_to_prune = {}
        for key in keys:
            path = self._root / check_key(key)
            with disk_errors(path), suppress(FileNotFoundError, NotADirectoryError):
                if not path.is_dir():
                    path.unlink()
            folders_to_prune[path.parent] = path.parents[: key.count("/")]
        for parent, folders in folders_to_prune.items():
            _sync_folder(parent)  # A manifest is deleted before its data, and a power cut must not undo that order.
            with suppress(OSError):
                for folder in folders:
                    folder.rmdir()

    def unfinished(self, prefix: str) -> Sequence[UnfinishedUpload]:
        with disk_errors(self._root / check_key(prefix, folder=True)):
            return sorted(
                UnfinishedUpload(entry.key, entry.size, entry.key)
                for entry in self._walk(prefix)
                if entry.key.endswith(PARTIAL_SUFFIX)
            )

    def abort(self, uploads: Iterable[UnfinishedUpload]) -> None:
        self.delete(upload.upload_id for upload in uploads)

    def _scan(self, prefix: str) -> Sequence[os.DirEntry[str]]:
        try:
            return list(os.scandir(self._root / prefix))
        except FileNotFoundError:
            return []
        except NotADirectoryError:
            # A file such as .DS_Store has no children. It is an error only if the store itself is a file.
            if self._root.is_dir():
                return []
            raise

    def _walk(self, prefix: str, after: str = "") -> Iterator[Entry]:
        for child in self._scan(prefix):
            key = prefix + child.name
            if child.is_dir():
                # A folder whose keys all sort before `after` is skipped.
                if key + "/" >= after[: len(key) + 1]:
                    yield from self._walk(key + "/", after)
            elif key > after:
                with suppress(FileNotFoundError):
                    stat = child.stat()
                    yield Entry(key, stat.st_size, stat.st_mtime, f"{stat.st_ino}-{stat.st_mtime_ns}-{stat.st_size}")

    @contextmanager
    def _open_for_writing(self, key: str) -> Iterator[BinaryIO]:
        path, asked_at = self._root / check_key(key), time.time()
        with disk_errors(path), replacing(path) as partial, _create(partial, self._mode) as file:
            self._skew.observe(os.fstat(file.fileno()).st_mtime, asked_at, _STAMP_RESOLUTION_S)
            yield file
            file.flush()
            os.fsync(file.fileno())
        _sync_folder(path.parent)


def _create(path: Path, mode: int) -> BinaryIO:
    """Creates the file and its folders, retrying because another process's `delete` may remove the empty folders."""

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags, mode)

    for _ in range(_CREATE_TRIES):
        with suppress(FileNotFoundError):
            return open(path, "wb", opener=opener)
        with suppress(FileNotFoundError, FileExistsError):
            path.parent.mkdir(parents=True, exist_ok=True)
    return open(path, "wb", opener=opener)


def _sync_folder(folder: Path) -> None:
    # Windows and some network file systems cannot sync a folder, and the folder may have been removed already.
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
