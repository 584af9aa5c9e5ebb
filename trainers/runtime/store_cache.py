"""Keeps copies of the store's files on a node's disk, such as a checkpoint that is prefetched during installation."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from orchestrator.checkpoints.integrity import stream_file
from orchestrator.checkpoints.manifest import File, Manifest
from orchestrator.storage.base import Store
from orchestrator.storage.retrying import OnWait, RetryingStore
from orchestrator.system.cache import replacing
from orchestrator.system.threads import in_parallel


def download_cache(scratch: Path, rank: int) -> Path:
    """Returns the folder where a rank keeps the shards of data that it has read."""
    return scratch / f"downloads-{rank}"


def fill_once(folder: Path, fill: Callable[[Path], object]) -> Path:
    """Returns `folder`, after filling it unless another process on this node has already done so."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (done_marker := folder.with_suffix(".whole")).exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            done_marker.touch()
    return folder


class PrefetchedFiles:
    """Holds the checkpoint files that the prefetch process downloads before the restore."""

    def __init__(self, scratch: Path) -> None:
        self.folder, self._restoring = scratch / "copies", scratch / "restoring"

    def fetch(self, store: Store, manifest: Manifest, files: Sequence[File]) -> None:
        """Downloads files until the restore begins, which reads the rest itself.

        A copy appears only if its hash is right.
        """

        def copy(file: File) -> None:
            if self._restoring.exists():
                return
            path = self.folder / (key := manifest.key(file.name))
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as partial, partial.open("wb") as sink:
                stream_file(store, key, file, sink.write)

        in_parallel(copy, files)

    @contextmanager
    def restoring(self) -> Iterator[None]:
        """Wraps a restore, and deletes the copies afterwards. That is safe, as no rank leaves before all have read."""
        with suppress(OSError):
            self._restoring.touch()
        try:
            yield
        finally:
            shutil.rmtree(self.folder, ignore_errors=True)


class PrefetchedStore(RetryingStore):
    """Serves the first read of each range from a local copy, if there is one.

    A second read of the same range goes to the store, so a corrupt copy cannot make a sound checkpoint look damaged.
    """

    def __init__(self, store: Store, retry_timeout_s: float, on_wait: OnWait, copies: PrefetchedFiles) -> None:
        super().__init__(store, retry_timeout_s, on_wait)
        self._folder, self._already_read = copies.folder, set[tuple[str, int | None]]()

    def open(self, key: str) -> BinaryIO:
        return self._open_copy(key, None) or super().open(key)

    def open_range(self, key: str, start: int, stop: int) -> BinaryIO:  # type: ignore[override]
        return self._open_copy(key, start) or super().open_range(key, start, stop)

    def _open_copy(self, key: str, start: int | None) -> BinaryIO | None:
        with suppress(OSError):
            if (key, start) not in self._already_read:
                self._already_read.add((key, start))
                file = (self._folder / key).open("rb")
                file.seek(start or 0)
                return file
        return None
