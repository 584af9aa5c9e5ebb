"""Fills an export's folder with all of its files or with none."""

import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from orchestrator.messages.errors import InputError, OrchError
from orchestrator.storage.base import StoreError
from orchestrator.storage.folder_sync import is_junk_file

STAGING_PREFIX = ".orch-export-"
DISK_FULL_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_LOCK = "lock"


@contextmanager
def staging_folder(folder: Path) -> Iterator[Path]:
    """Yields a staging path for the block to create and fill. Its contents move to `folder` if the block succeeds."""
    existed = os.path.lexists(folder)
    try:
        _require_empty(folder)
        folder.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(folder)
        # The staging folder is inside the target, which may be a mount point or the only writable place.
        scratch = tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=folder.resolve(), ignore_cleanup_errors=True)
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Name another folder.") from error
    try:
        with scratch, FileLock(Path(scratch.name, _LOCK), timeout=1):
            staging = Path(scratch.name, "files")
            yield staging
            _require_empty(folder)
            for path in sorted(staging.iterdir()):
                path.rename(folder / path.name)
    except (OSError, StoreError) as error:
        cause = error.__cause__ if isinstance(error, StoreError) else error
        # An export writes nothing to the store, so the full disk is never the store's.
        if isinstance(cause, OSError) and cause.errno in DISK_FULL_ERRNOS:
            raise OrchError(
                f"The disk of {folder} is too full for the export: {os.strerror(cause.errno)}. "
                "The run is safely stored. Make room there, or name another folder."
            ) from error
        if isinstance(error, StoreError):
            raise
        raise OrchError(f"Cannot write to {folder}: {error.strerror}.") from error
    finally:
        if not existed:
            with suppress(OSError):  # This removes the folder only if it stayed empty.
                folder.rmdir()


def _remove_abandoned(folder: Path) -> None:
    """Removes the staging folders of exports that were killed. Raises InputError if another export is still running.

    A running export holds the lock in its staging folder.
    """
    for scratch in folder.glob(f"{STAGING_PREFIX}*"):
        try:
            FileLock(scratch / _LOCK, timeout=0).acquire().lock.release()
        except Timeout:
            raise InputError(f"Another export is writing to {folder}. Wait for it, or name another folder.") from None
        except OSError:  # On a full disk the lock cannot be made, so nobody holds it.
            pass
        shutil.rmtree(scratch, ignore_errors=True)


def _require_empty(folder: Path) -> None:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Name a new or empty folder.")
    if folder.exists() and not all(
        path.name.startswith(STAGING_PREFIX) or is_junk_file(path.name) for path in folder.iterdir()
    ):
        raise InputError(f"{folder} is not empty, and orch overwrites nothing. Name a new or empty folder.")
