"""Manages a machine's outbox: the local folder with the job's bundle, which SkyPilot copies to the new machine.

orch normally sends the bundle itself over SSH. With the copy, SkyPilot starts the job if orch is interrupted first. The
outbox is not a temporary folder, since SkyPilot's server outlives orch. It lasts as long as SkyPilot's launch.
"""

import contextlib
import shutil
import time
from pathlib import Path

from orchestrator.providers.packages import MACHINE_FILES
from orchestrator.system.cache import cache_dir

ARCHIVE = "bundle.tar.gz"
_MAX_AGE_S = 2 * 3600  # No launch takes this long, so an older outbox is abandoned.


def fill(machine_name: str, archive: bytes) -> Path:
    """Creates the machine's outbox, and returns the folder for SkyPilot to copy. It also removes abandoned outboxes."""
    for outbox in cache_dir("outboxes").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if time.time() - outbox.stat().st_mtime > _MAX_AGE_S:
                clear(outbox.name)
    clear(machine_name)
    _folder(machine_name).mkdir(mode=0o700)
    (workdir := _folder(machine_name) / "workdir").mkdir(mode=0o700)
    (workdir / ARCHIVE).touch(mode=0o600)
    (workdir / ARCHIVE).write_bytes(archive)
    shutil.copy(MACHINE_FILES / "begin.sh", workdir)
    return workdir


def blank_archive(machine_name: str) -> None:
    """Replaces the archive with an empty file, once every node has the bundle and its secrets need not be sent again.

    Deleting the file instead would make SkyPilot's copy fail.
    """
    with contextlib.suppress(FileNotFoundError):
        (empty := _folder(machine_name) / "empty").touch()
        empty.replace(_folder(machine_name) / "workdir" / ARCHIVE)


def exists(machine_name: str) -> bool:
    return _folder(machine_name).exists()


def clear(machine_name: str) -> None:
    shutil.rmtree(_folder(machine_name), ignore_errors=True)


def _folder(machine_name: str) -> Path:
    return cache_dir("outboxes") / machine_name
