"""Hold room on the scratch disk, so that a job which has filled it can still save and stop."""

import os
import shutil
import threading
from contextlib import suppress
from pathlib import Path

from orchestrator.system.threads import start_thread
from trainers.worker.progress import Progress

_BASE_BYTES, _STAGING_BYTES = 16_000_000, 2_000_000
_SAVE_MARGIN = 1.25
_MOST_SHARE = 0.1  # Of the free room: the rest is the job's.
_FULL_BYTES = 1_000_000
_LOOK_S = 1.0


class Reserve:
    """One part is for the save that a script writes when it is stopped, and one for setting that save aside."""

    def __init__(self, folder: Path, progress: Progress, *, for_script: bool) -> None:
        self._folder, self._progress = folder, progress
        self._for_save, self._for_staging = folder / "reserve-save", folder / "reserve-staging"
        self._released = threading.Event()
        if for_script:
            for file, n_bytes in ((self._for_staging, _STAGING_BYTES), (self._for_save, _BASE_BYTES)):
                with suppress(OSError):
                    file.write_bytes(bytes(self._affordable(n_bytes, 0)))
        start_thread(self._watch)

    def release_for_save(self) -> None:
        self._warn_if_full()
        self._released.set()
        with suppress(OSError):
            self._for_save.unlink()

    def release_all(self) -> None:
        """Once the job is dead, so that it cannot take this room too."""
        self.release_for_save()
        with suppress(OSError):
            self._for_staging.unlink()

    def _affordable(self, n_bytes: float, held_bytes: int) -> int:
        return int(min(n_bytes, _MOST_SHARE * (shutil.disk_usage(self._folder).free + held_bytes)))

    def _watch(self) -> None:
        while not self._released.wait(_LOOK_S):
            self._warn_if_full()
            with suppress(OSError), self._for_save.open("r+b") as file:
                held_bytes = os.fstat(file.fileno()).st_size
                wanted = self._affordable(
                    _BASE_BYTES + _SAVE_MARGIN * self._progress.heartbeat.checkpoint_bytes, held_bytes
                )
                if wanted > held_bytes and hasattr(os, "posix_fallocate"):
                    os.posix_fallocate(file.fileno(), 0, wanted)

    def _warn_if_full(self) -> None:
        with suppress(OSError):
            if shutil.disk_usage(self._folder).free < _FULL_BYTES:
                self._progress.warn(
                    f"The disk of {self._folder} is full, so what the job writes there fails. "
                    "Have it write less, or raise compute.disk_gb.",
                    "disk full",
                )
