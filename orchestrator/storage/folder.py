"""A store in a folder of this computer."""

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
from orchestrator.storage.base import Entry, Missing, Store, Unfinished, check_key, disk_errors
from orchestrator.storage.clock_skew import Skew
from orchestrator.system.cache import PARTIAL, replacing

_CREATE_TRIES = 100
_STAMP_RESOLUTION_S = 2.0  # FAT has the coarsest.


class FolderStore(Store):
    def __init__(self, folder: str | Path) -> None:
        self._root = Path(os.path.abspath(os.path.expanduser(folder)))
        self.url = str(self._root)
        self._skew = Skew()
        self._mode = 0o666  # Of new files, before the umask or the folder's default ACL narrows it.

    def instance_id(self, entry: Entry) -> str:
        """A folder keeps its inode when it is renamed or reached through a link, and no copy shares it."""
        with disk_errors(folder := (self._root / entry.key).parent):
            return str(folder.stat().st_ino)

    def restricted(self, closed_bits: int) -> "FolderStore":
        other = copy.copy(self)
        other._mode &= ~closed_bits
        return other

    def as_private_as(self, source: Path, folder: Path) -> "FolderStore":
        with disk_errors(source):
            return self.restricted(permissions.closed_bits(source, folder, self._root))

    def now(self) -> float:
        """A network drive stamps its files by its server's clock."""
        if self._skew.needs_asking():
            asked_at = time.time()
            with suppress(OSError), tempfile.TemporaryFile(dir=self._root, suffix=PARTIAL) as file:
                self._skew.saw(os.fstat(file.fileno()).st_mtime, asked_at, _STAMP_RESOLUTION_S)
        return time.time() + self._skew.ahead_s

    def put(self, key: str, data: bytes | memoryview) -> None:
        with self._writing(key) as file:
            file.write(data)

    def put_file(self, key: str, path: Path) -> None:
        with disk_errors(path), path.open("rb") as source, self._writing(key) as file:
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
            return sorted(entry for entry in self._walk(prefix, after) if not entry.key.endswith(PARTIAL))

    def folders(self, prefix: str) -> Sequence[str]:
        with disk_errors(self._root / check_key(prefix, folder=True)):
            return sorted(
                child.name
                for child in self._scan(prefix)
                # As in a bucket, a folder exists only while it holds a finished write.
                if child.is_dir() and any(not e.key.endswith(PARTIAL) for e in self._walk(f"{prefix}{child.name}/"))
            )

    def delete(self, keys: Iterable[str]) -> None:
        touched = {}
        for key in keys:
            path = self._root / check_key(key)
            with disk_errors(path), suppress(FileNotFoundError, NotADirectoryError):
                if not path.is_dir():
                    path.unlink()
            touched[path.parent] = path.parents[: key.count("/")]
        for parent, folders in touched.items():
            _sync_folder(parent)  # After a power cut, a manifest must not outlive its data.
            with suppress(OSError):
                for folder in folders:
                    folder.rmdir()

    def unfinished(self, prefix: str) -> Sequence[Unfinished]:
        with disk_errors(self._root / check_key(prefix, folder=True)):
            return sorted(Unfinished(e.key, e.size, e.key) for e in self._walk(prefix) if e.key.endswith(PARTIAL))

    def abort(self, uploads: Iterable[Unfinished]) -> None:
        self.delete(upload.upload for upload in uploads)

    def _scan(self, prefix: str) -> Sequence[os.DirEntry[str]]:
        try:
            return list(os.scandir(self._root / prefix))
        except FileNotFoundError:
            return []
        except NotADirectoryError:
            if self._root.is_dir():  # A stray file, such as .DS_Store, is no folder. The store itself must be one.
                return []
            raise

    def _walk(self, prefix: str, after: str = "") -> Iterator[Entry]:
        for child in self._scan(prefix):
            key = prefix + child.name
            if child.is_dir():
                if key + "/" >= after[: len(key) + 1]:
                    yield from self._walk(key + "/", after)
            elif key > after:
                with suppress(FileNotFoundError):
                    stat = child.stat()
                    yield Entry(key, stat.st_size, stat.st_mtime, f"{stat.st_ino}-{stat.st_mtime_ns}-{stat.st_size}")

    @contextmanager
    def _writing(self, key: str) -> Iterator[BinaryIO]:
        path, asked_at = self._root / check_key(key), time.time()
        with disk_errors(path), replacing(path) as partial, _create(partial, self._mode) as file:
            self._skew.saw(os.fstat(file.fileno()).st_mtime, asked_at, _STAMP_RESOLUTION_S)
            yield file
            file.flush()
            os.fsync(file.fileno())
        _sync_folder(path.parent)


def _create(path: Path, mode: int) -> BinaryIO:
    """Another process's delete may prune the folders, while they are still empty, under our feet."""

    def opener(name: str, flags: int) -> int:
        return os.open(name, flags, mode)

    for _ in range(_CREATE_TRIES):
        with suppress(FileNotFoundError):
            return open(path, "wb", opener=opener)
        with suppress(FileNotFoundError, FileExistsError):
            path.parent.mkdir(parents=True, exist_ok=True)
    return open(path, "wb", opener=opener)


def _sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network file systems cannot, and the folder may be pruned already.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
