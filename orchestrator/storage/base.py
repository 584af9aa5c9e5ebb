"""What every store can do, and how it fails."""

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

MAX_KEY_BYTES = 1024  # S3's limit.

WRITE_GAP_S = 1.0  # R2 and GCS take one write a second to a key.


class StoreError(OrchError):
    pass


class Missing(StoreError):
    """The store answered, and has no such key."""


class StoreUnavailable(StoreError):
    """Slow, down or throttling, even after retries. Says nothing about what it holds."""


class StoreDenied(StoreError):
    """Wrong credentials, no permission or no such bucket."""


class StoreFull(StoreError):
    """The disk is full, or the bucket's quota is used up."""


class TooLarge(StoreError):
    """The object is longer than its reader allows."""


class Entry(NamedTuple):
    key: str
    size: int
    modified_at: float
    version: str  # Changes whenever the content does.


class Unfinished(NamedTuple):
    """A write that was begun and is invisible, but takes space until it is aborted."""

    key: str
    size: int
    upload: str


class OldVersion(NamedTuple):
    """What a bucket with versioning keeps, and bills, of an object that was deleted or overwritten."""

    key: str
    size: int
    id: str
    is_marker: bool = False  # A delete marker has no content. It hides the versions before it.


class Store(ABC):
    """Keys are relative and '/'-separated. Writes are atomic, and listings see finished writes.

    No operation is conditional, since some S3-compatible stores ignore or reject conditions.
    """

    url: str

    @abstractmethod
    def put(self, key: str, data: bytes | memoryview) -> None: ...

    @abstractmethod
    def put_file(self, key: str, path: Path) -> None:
        """Upload a file of any size without holding it in memory."""

    @abstractmethod
    def open(self, key: str) -> AbstractContextManager[BinaryIO]:
        """Stream an object. Raises Missing."""

    @abstractmethod
    def list(self, prefix: str, after: str = "") -> Sequence[Entry]:
        """Every object under a folder (`prefix` ends in '/') whose key sorts after `after`, in order."""

    @abstractmethod
    def folders(self, prefix: str) -> Sequence[str]:
        """The names of a folder's sub-folders, in order."""

    @abstractmethod
    def delete(self, keys: Iterable[str]) -> None:
        """Deletes the keys with all their versions, in no particular order. A key that is not there is no error."""

    @contextmanager
    def open_range(self, key: str, start: int, stop: int) -> Iterator[BinaryIO]:
        """Stream from `start`; read no further than `stop`. The stream ends early if the object does."""
        with self.open(key) as stream:
            stream.seek(start)
            yield stream

    def unfinished(self, prefix: str) -> Sequence[Unfinished]:
        """Writes under a folder that are still going on, or whose writer was killed."""
        return []

    def abort(self, uploads: Iterable[Unfinished]) -> None:
        """One that has ended meanwhile is no error."""
        return

    def old_versions(self, prefix: str) -> Sequence[OldVersion]:
        """Returns the old versions of every key that starts with `prefix`, which need not be a folder."""
        return []

    def delete_versions(self, versions: Sequence[OldVersion]) -> None:
        """Deletes what `old_versions` has just returned. Pass all of a key's, or a deleted object may reappear."""
        return

    def folders_with_versions(self) -> Sequence[str]:
        """Returns the top folders of a bucket that can list versions, including those that hold only old ones."""
        return []

    def instance_id(self, entry: Entry) -> str:
        """Returns a value that differs between an object and its copy, for an object that is never overwritten."""
        return f"{entry.modified_at:.3f}"

    def restricted(self, closed_bits: int) -> "Store":
        """Returns this store, writing files without these permission bits. A bucket's objects have none."""
        return self

    def as_private_as(self, source: Path, folder: Path) -> "Store":
        """Returns this store, writing files that nobody can read who cannot read `source`, which lies in `folder`."""
        return self

    def now(self) -> float:
        """The time by the store's clock, on which all records are kept. Never fails, and rarely makes a request."""
        return time.time()

    def with_retry_timeout(self, retry_timeout_s: float) -> "Store":
        """The same store, with each operation retried for about this long."""
        return self

    def get(self, key: str, max_bytes: int | None = None) -> bytes:
        with self.open(key) as stream:
            data = stream.read() if max_bytes is None else read_up_to(stream, max_bytes + 1)
        if max_bytes is not None and len(data) > max_bytes:
            raise TooLarge(f"{self.url}/{key} is over the limit of {max_bytes:,} bytes.")
        return data

    def get_file(self, key: str, path: Path) -> None:
        """The file appears whole or not at all."""
        with self.open(key) as stream, disk_errors(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as partial, partial.open("wb") as file:
                shutil.copyfileobj(stream, file, 1 << 20)


def check_key(key: str, *, folder: bool = False) -> str:
    """Refuse what would mean one thing in a bucket and another on a disk."""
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
    """Name a full disk and denied access as such."""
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
