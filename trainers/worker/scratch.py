"""Manages an attempt's files on a machine: where they are kept, and the disk space reserved for a last save."""

import fcntl
import hashlib
import os
import shutil
import threading
from contextlib import suppress
from pathlib import Path

from orchestrator.system.cache import cache_dir
from orchestrator.system.threads import start_thread
from trainers.worker.progress import Progress

# This path is the same on every machine, whereas the home folder differs between providers.
_SHARED_CHECKPOINTS_PARENT = Path("/var/tmp/orch-checkpoints")

_BASE_BYTES, _STAGING_BYTES = 16_000_000, 2_000_000
_SAVE_MARGIN = 1.25
# The reserve takes at most this share of the free space, and leaves the rest to the job.
_MAX_RESERVED_SHARE = 0.1
_FULL_BYTES = 1_000_000
_RESERVE_POLL_S = 1.0


class Scratch:
    """Names the files and folders under an attempt's scratch folder."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.link, self.output, self.metrics_file = root / "link", root / "output", root / "metrics.jsonl"
        self.checkpoints, self.overlay = root / "checkpoints", root / "venv"
        self._lock: int | None = None

    def __truediv__(self, name: str) -> Path:
        return self.root / name

    def claim_checkpoints(self, identity: str, run: str, *, owned: bool) -> None:
        """Points `checkpoints` at an empty folder that has the same path in every attempt, if that is possible.

        Checkpoints can contain their own path. When Lightning finds that the path has changed, it stops updating
        `last.ckpt`.
        """
        with suppress(OSError):
            parent = cache_dir("checkpoints") if owned or "ORCH_CACHE" in os.environ else _SHARED_CHECKPOINTS_PARENT
            parent.mkdir(exist_ok=True)
            if parent.stat().st_dev != self.root.stat().st_dev:
                return  # Another disk may be small, and hard links from the scratch folder would not reach it.
            parent_lock = _lock_folder(parent, wait=True)
            try:
                # A folder that nobody has locked was left by a worker that was killed.
                for stale_folder in parent.iterdir():
                    with suppress(OSError):
                        os.close(_lock_folder(stale_folder))
                        shutil.rmtree(stale_folder)
                folder = parent.resolve() / hashlib.sha256(f"{identity} {run}".encode()).hexdigest()[:16]
                folder.mkdir()
                self._lock, self.checkpoints = _lock_folder(folder), folder
            finally:
                os.close(parent_lock)

    def release_checkpoints(self) -> None:
        if self._lock is not None:
            shutil.rmtree(self.checkpoints, ignore_errors=True)
            os.close(self._lock)
            self._lock = None


def _lock_folder(folder: Path, *, wait: bool = False) -> int:
    """Locks a folder, and returns the descriptor that holds the lock. The lock ends when its process does."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


class DiskReserve:
    """Holds space on the scratch disk, so that a job which has filled the disk can still save and stop.

    One placeholder file makes room for the save that a script writes when it is stopped, and another for staging that
    save.
    """

    def __init__(self, folder: Path, progress: Progress, *, for_script: bool) -> None:
        self._folder, self._progress = folder, progress
        self._save_file, self._staging_file = folder / "reserve-save", folder / "reserve-staging"
        self._released = threading.Event()
        if for_script:
            for file, n_bytes in ((self._staging_file, _STAGING_BYTES), (self._save_file, _BASE_BYTES)):
                with suppress(OSError):
                    file.write_bytes(bytes(self._capped_bytes(n_bytes, 0)))
        start_thread(self._keep_growing)

    def release_for_save(self) -> None:
        self._warn_if_full()
        self._released.set()
        with suppress(OSError):
            self._save_file.unlink()

    def release_all(self) -> None:
        """Frees the staging space too. Call it once the job is dead, so that the job cannot take this space as well."""
        self.release_for_save()
        with suppress(OSError):
            self._staging_file.unlink()

    def _capped_bytes(self, n_bytes: float, held_bytes: int) -> int:
        return int(min(n_bytes, _MAX_RESERVED_SHARE * (shutil.disk_usage(self._folder).free + held_bytes)))

    def _keep_growing(self) -> None:
        """Grows the save's placeholder to fit the latest checkpoint, and warns if the disk is full."""
        while not self._released.wait(_RESERVE_POLL_S):
            self._warn_if_full()
            with suppress(OSError), self._save_file.open("r+b") as file:
                held_bytes = os.fstat(file.fileno()).st_size
                wanted_bytes = self._capped_bytes(
                    _BASE_BYTES + _SAVE_MARGIN * self._progress.heartbeat.checkpoint_bytes, held_bytes
                )
                if wanted_bytes > held_bytes and hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, wanted_bytes)

    def _warn_if_full(self) -> None:
        with suppress(OSError):
            if shutil.disk_usage(self._folder).free < _FULL_BYTES:
                self._progress.warn(
                    f"The disk of {self._folder} is full, so what the job writes there fails. "
                    "Have it write less, or raise compute.disk_gb.",
                    "disk full",
                )
