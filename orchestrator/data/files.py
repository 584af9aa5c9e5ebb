"""One data file, wherever it is: on this computer, in a bucket or on the hub."""

import hashlib
import io
import tempfile
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import xxhash

from orchestrator.data.ranged import open_ranged
from orchestrator.files import hub
from orchestrator.messages.errors import InputError, no_such_data
from orchestrator.storage.base import Store
from orchestrator.system.cache import cache_dir

_SMALL_BYTES = 1_000_000  # A file of this size is fetched whole, however little of it is wanted.


class Source(ABC):
    name: str  # As messages show it.

    @abstractmethod
    def version(self) -> str:
        """Changes whenever the content does. May read the whole file."""

    @abstractmethod
    def size(self) -> int: ...

    @abstractmethod
    def _whole(self) -> Path: ...

    def _in_ranges(self) -> "io.BufferedReader[Any] | None":
        return None

    def _release(self) -> None:
        return

    def prefetch(self) -> None:
        self._whole()

    @contextmanager
    def open(self, few_rows: bool) -> Iterator["Path | io.BufferedReader[Any]"]:
        """With `few_rows`, only what is read of a remote file is fetched."""
        try:
            yield (self._in_ranges() if few_rows else None) or self._whole()
        finally:
            self._release()


class LocalFile(Source):
    def __init__(self, path: Path) -> None:
        self.name, self.path = str(path), path

    def version(self) -> str:
        """Not the time stamp, which copies keep and quick edits share. This reads several GB a second."""
        with disk_errors(self.path), self.path.open("rb") as file:
            return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()

    def size(self) -> int:
        with disk_errors(self.path):
            return self.path.stat().st_size

    def _whole(self) -> Path:
        return self.path


class BucketFile(Source):
    def __init__(self, store: Store, key: str, version: str, size: int) -> None:
        self.name, self._store, self._key, self._version, self._size = f"{store.url}/{key}", store, key, version, size
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._fetching = threading.Lock()

    def version(self) -> str:
        return self._version

    def size(self) -> int:
        return self._size

    def _whole(self) -> Path:
        with self._fetching:
            if self._folder is None:
                folder = tempfile.TemporaryDirectory(dir=cache_dir("data"), prefix="partial-")
                self._store.get_file(self._key, Path(folder.name, "download"))
                self._folder = folder
            return Path(self._folder.name, "download")

    def _in_ranges(self) -> "io.BufferedReader[Any]":
        def fetch(start: int, stop: int) -> bytes:
            with self._store.open_range(self._key, start, stop) as stream:
                return stream.read(stop - start)

        return open_ranged(self._size, fetch)

    def _release(self) -> None:
        if self._folder:
            self._folder.cleanup()
            self._folder = None


class HubFile(Source):
    """Its download stays in the hub's cache."""

    def __init__(self, found: hub.Repository, filename: str) -> None:
        self.name, self._found, self._filename = f"{found.repo}/{filename}", found, filename
        self._fetching = threading.Lock()

    def version(self) -> str:
        return self._found.commit

    def size(self) -> int:
        return hub.file_size(self._found, self._filename)

    def check_access(self) -> None:
        hub.check_access(self._found, self._filename)

    def _whole(self) -> Path:
        with self._fetching:
            return hub.download(self._found, self._filename)

    def _in_ranges(self) -> "io.BufferedReader[Any] | None":
        if hub.cached(self._found, self._filename) or self.size() <= _SMALL_BYTES:
            return None
        return open_ranged(self.size(), self._fetch)

    def _fetch(self, start: int, stop: int) -> bytes:
        if not hub.cached(self._found, self._filename):
            with suppress(hub.NoRanges):
                return hub.fetch_range(self._found, self._filename, start, stop - start)
        with self._whole().open("rb") as file:
            file.seek(start)
            return file.read(stop - start)


@contextmanager
def disk_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise InputError(no_such_data(Path(error.filename))) from error
    except OSError as error:
        raise InputError(f"{error.filename or path}: cannot read the data: {error.strerror}.") from error
