"""The files of a model or a data set in an S3 bucket."""

import hashlib
import io
import tempfile
import threading
from collections.abc import Iterable
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from orchestrator.files.base import FileFilter, InputFile, Kind, Location
from orchestrator.messages.errors import InputError
from orchestrator.storage.base import Entry, Missing, Store, StoreDenied
from orchestrator.storage.open import open_store
from orchestrator.system.cache import cache_dir

if TYPE_CHECKING:
    from orchestrator.storage.s3 import S3Store

_RETRY_TIMEOUT_S = 15.0


def in_bucket(location: str) -> bool:
    return location.lower().startswith("s3://")


class BucketFile(InputFile):
    """A download stays in the cache under `cache_topic`. Without one, it is deleted once it has been read."""

    def __init__(self, store: Store, key: str, version: str, size: int, cache_topic: str | None = None) -> None:
        self.name = f"{store.url}/{key}"
        self._store, self._key, self._version, self._size, self._cache_topic = store, key, version, size, cache_topic
        self._temporary_folder: tempfile.TemporaryDirectory[str] | None = None
        self._fetch_lock = threading.Lock()

    def version(self) -> str:
        return self._version

    def size(self) -> int:
        return self._size

    def fetch(self) -> Path:
        if self._cache_topic:
            if not (path := cache_dir(self._cache_topic) / self._key).is_file():
                self._store.get_file(self._key, path)
            return path
        with self._fetch_lock:
            if self._temporary_folder is None:
                folder = tempfile.TemporaryDirectory(dir=cache_dir("data"), prefix="partial-")
                self._store.get_file(self._key, Path(folder.name, "download"))
                self._temporary_folder = folder
            return Path(self._temporary_folder.name, "download")

    def read_range(self, start: int, count: int) -> bytes:
        stop = min(start + count, self._size)
        if stop <= start:
            return b""
        with self._store.open_range(self._key, start, stop) as stream:
            return stream.read(stop - start)

    def _open_partly(self) -> "io.BufferedReader[Any]":
        from orchestrator.files.ranged import open_ranged

        return open_ranged(self._size, self.read_range)

    def _delete_temporary_copy(self) -> None:
        if self._temporary_folder:
            self._temporary_folder.cleanup()
            self._temporary_folder = None


class BucketLocation(Location):
    """A model is listed once in a process, and its downloads are cached. Neither holds for a data set."""

    def __init__(self, url: str, kind: Kind) -> None:
        self._url, self._kind = url, kind
        self._bucket, _, self._path = url[len("s3://") :].partition("/")

    def file_names(self) -> list[str]:
        return list(self._entries)

    def file(self, name: str) -> BucketFile:
        entry = self._entries[name]
        if self._kind == "dataset":
            return BucketFile(self._whole_bucket, entry.key, entry.version, entry.size)
        cache_topic = f"models/{listing_digest(self._entries.values())}"
        return BucketFile(open_store(self._url), entry.key, entry.version, entry.size, cache_topic)

    def single_file(self) -> BucketFile | None:
        store, key = self._whole_bucket, self._path
        if key and not key.endswith("/"):
            with suppress(Missing, StoreDenied):  # The key may be a folder, whose listing says what else is wrong.
                reply = store.call(key, lambda: store.client.head_object(Bucket=self._bucket, Key=key))
                return BucketFile(store, key, reply["ETag"], reply["ContentLength"])
        return None

    def pin(self, select: FileFilter) -> str:
        return listing_digest(self._entries[name] for name in select(self.file_names()))

    @cached_property
    def _whole_bucket(self) -> "S3Store":
        from orchestrator.storage.s3 import S3Store  # boto3 is slow to import.

        return S3Store(f"s3://{self._bucket}", _RETRY_TIMEOUT_S)

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        if self._kind == "model":
            return model_entries(self._url)
        folder = self._path.rstrip("/") + "/" if self._path else ""
        by_name = {entry.key.removeprefix(folder): entry for entry in self._whole_bucket.list(folder)}
        if not by_name:
            raise InputError(f"{self._url}: the bucket has no such object or folder that you may read.")
        return by_name


@cache
def model_entries(url: str) -> dict[str, Entry]:
    """Returns the objects at the top of a model's folder, by name. The bucket is asked once in a process."""
    by_name = {entry.key: entry for entry in open_store(url).list("") if "/" not in entry.key}
    if not by_name:
        raise InputError(f"{url} holds no files. Give the folder that has the model's config.json.")
    return by_name


def listing_digest(objects: Iterable[Entry]) -> str:
    """Returns a digest of the objects' names, sizes and versions. Stored runs hold it, so it must never change."""
    files = sorted((entry.key, entry.size, entry.version) for entry in objects)
    return hashlib.sha256(ascii(files).encode()).hexdigest()[:24]
