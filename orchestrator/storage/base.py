"""Defines the contract that every store keeps, and the errors that a store raises."""

import errno
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import BinaryIO, NamedTuple

from orchestrator.messages.errors import OrchError
from orchestrator.system.cache import replacing
from orchestrator.text.expansion import read_up_to

MAX_KEY_BYTES = 1024  # S3 allows no longer key.

WRITE_GAP_S = 1.0  # R2 and GCS accept only one write a second to the same key.


class StoreError(OrchError):
    """An operation on a store failed. The subclasses tell apart the causes that callers treat differently."""


class Missing(StoreError):
    """The store answered, and has no such key."""


class StoreUnavailable(StoreError):
    """The store is slow, down or throttling, even after retries. This says nothing about whether a key exists."""


class StoreDenied(StoreError):
    """The credentials are wrong or lack a permission, or the bucket does not exist."""


class StoreFull(StoreError):
    """The disk is full, or the bucket's quota is used up."""


class TooLarge(StoreError):
    """The object is larger than the `max_bytes` that was passed to `Store.get`."""


class Entry(NamedTuple):
    """One object in a listing. Its size is in bytes, and its time is by the store's clock."""

    key: str
    size: int
    modified_at: float
    version: str  # This opaque value changes whenever the content does.


class UnfinishedUpload(NamedTuple):
    """A write that has begun and not ended. Listings do not show it, but it takes space until it is aborted."""

    key: str
    size: int
    upload_id: str  # This is a multipart upload's id in a bucket, and the partial file's key in a folder.


class OldVersion(NamedTuple):
    """A deleted or overwritten object that a bucket with versioning still keeps, and bills for."""

    key: str
    size: int
    id: str
    is_marker: bool = False  # A delete marker has no content. It hides the versions before it.


class Store(ABC):
    """A mapping from keys to objects, which are strings of bytes.

    Keys are relative paths with '/' between the names (see `check_key`). A folder is a prefix that ends in '/', or ""
    for the whole store. Writes are atomic, and a listing shows every write that has finished.

    No operation is conditional, since some S3-compatible stores ignore or reject conditions. Any operation that reaches
    the store may raise a StoreError. A subclass implements the abstract methods, and overrides the others where it can
    do more than the default does.
    """

    url: str

    @abstractmethod
    def put(self, key: str, data: bytes | memoryview) -> None:
        """Writes an object, replacing any that has the same key.

        A reader sees the old content or the new, never a mix.
        """

    @abstractmethod
    def put_file(self, key: str, path: Path) -> None:
        """Writes a file of any size as `put` would, without holding the file in memory."""

    @abstractmethod
    def open(self, key: str) -> AbstractContextManager[BinaryIO]:
        """Opens an object as a stream. Raises Missing if there is no such key."""

    @abstractmethod
    def list(self, prefix: str, after: str = "") -> Sequence[Entry]:
        """Returns every object under the folder `prefix`, at any depth, whose key sorts after `after`.

        The entries are sorted by key. A folder that does not exist has no entries.
        """

    @abstractmethod
    def folders(self, prefix: str) -> Sequence[str]:
        """Returns the sorted names of the folders directly under `prefix`. A folder exists while it holds an object."""

    @abstractmethod
    def delete(self, keys: Iterable[str]) -> None:
        """Deletes the keys with all their versions, in no particular order. A missing key is not an error."""

    @contextmanager
    def open_range(self, key: str, start: int, stop: int) -> Iterator[BinaryIO]:
        """Opens an object as a stream that begins at byte `start`. Raises Missing if there is no such key.

        The caller must not read past byte `stop`, where the stream may or may not end. The stream ends early if the
        object does.
        """
        with self.open(key) as stream:
            stream.seek(start)
            yield stream

    def unfinished(self, prefix: str) -> Sequence[UnfinishedUpload]:
        """Returns the writes under a folder that are still going on, or whose writer was killed."""
        return []

    def abort(self, uploads: Iterable[UnfinishedUpload]) -> None:
        """Frees the space that unfinished writes take. A write that has ended in the meantime is not an error."""
        return

    def old_versions(self, prefix: str) -> Sequence[OldVersion]:
        """Returns the old versions of every key that starts with `prefix`, which need not be a folder."""
        return []

    def delete_versions(self, versions: Sequence[OldVersion]) -> None:
        """Deletes versions that `old_versions` has just returned.

        Pass all the old versions of a key together. If only its delete marker goes, a deleted object reappears.
        """
        return

    def folders_with_versions(self) -> Sequence[str]:
        """Returns the names of the top-level folders, including those that hold only old versions.

        The result is empty for a store that cannot list versions.
        """
        return []

    def instance_id(self, entry: Entry) -> str:
        """Returns a value that differs between an object and its copy, for an object that is never overwritten."""
        return f"{entry.modified_at:.3f}"

    def restricted(self, closed_bits: int) -> "Store":
        """Returns a view of this store that creates files without the permission bits `closed_bits`.

        A bucket ignores this, since its objects have no permission bits.
        """
        return self

    def as_private_as(self, source: Path, folder: Path) -> "Store":
        """Returns a view of this store whose new files can be read only by those who can read the file `source`.

        `folder` is the folder that the user named, in which `source` lies. A bucket ignores this.
        """
        return self

    def now(self) -> float:
        """Returns the time by the store's clock, which all stored times use.

        It never raises, and rarely makes a request.
        """
        return time.time()

    def with_retry_timeout(self, retry_timeout_s: float) -> "Store":
        """Returns a view of this store that retries each operation for about this long, if the store retries at all."""
        return self

    def get(self, key: str, max_bytes: int | None = None) -> bytes:
        """Returns an object's content. Raises Missing, or TooLarge if the object has more than `max_bytes`."""
        with self.open(key) as stream:
            data = stream.read() if max_bytes is None else read_up_to(stream, max_bytes + 1)
        if max_bytes is not None and len(data) > max_bytes:
            raise TooLarge(f"{self.url}/{key} is over the limit of {max_bytes:,} bytes.")
        return data

    def get_file(self, key: str, path: Path) -> None:
        """Downloads an object to a file, which appears whole or not at all. Raises Missing if there is no such key."""
        with self.open(key) as stream, disk_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as partial, partial.open("wb") as file:
                shutil.copyfileobj(stream, file, 1 << 20)


def check_key(key: str, *, folder: bool = False) -> str:
    """Returns the key, or raises StoreError if it would mean one thing in a bucket and another on a disk."""
    if folder and not key:
        return key
    names = key.removesuffix("/").split("/")
    if (
        key.endswith("/") != folder
        or any(name in ("", ".", "..") for name in names)
        or any(char in "\\\0" or "\ud800" <= char <= "\udfff" for char in key)
        or len(key.encode()) > MAX_KEY_BYTES
    ):
        raise StoreError(
            f"{key!r:.200} cannot be a {'folder' if folder else 'key'} in a store. Names must be UTF-8 without "
            f"backslashes, none may be empty, '.' or '..', and the limit is {MAX_KEY_BYTES:,} bytes."
        )
    return key


@contextmanager
def disk_errors(path: Path) -> Iterator[None]:
    """Turns an OSError from using `path` into the matching StoreError, such as StoreFull for a full disk."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise StoreFull(f"The disk is full: cannot write {path}. Free some space there.") from error
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST):
            raise StoreDenied(f"Access denied to {path}: {error.strerror}.") from error
        if error.errno in (errno.ENAMETOOLONG, errno.EISDIR, errno.EFBIG, errno.ENOENT):
            raise StoreError(f"Cannot use {path}: {error.strerror}.") from error
        raise StoreUnavailable(f"Cannot use {path}: {error.strerror}.") from error
