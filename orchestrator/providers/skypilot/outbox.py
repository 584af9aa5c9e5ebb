"""The folder that SkyPilot copies to a new machine, by which it starts the job if orch is interrupted first.

It is no temporary folder, since SkyPilot's server outlives orch. It lasts as long as SkyPilot's launch.
"""

import contextlib
import shutil
import time
from pathlib import Path

from orchestrator.providers.packages import MACHINE_FILES
from orchestrator.system.cache import cache_dir

ARCHIVE = "bundle.tar.gz"
_KEPT_S = 2 * 3600  # Longer than any launch.


def fill(machine_name: str, archive: bytes) -> Path:
    for old in cache_dir("outboxes").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if time.time() - old.stat().st_mtime > _KEPT_S:
                clear(old.name)
    clear(machine_name)
    _folder(machine_name).mkdir(mode=0o700)
    (workdir := _folder(machine_name) / "workdir").mkdir(mode=0o700)
    (workdir / ARCHIVE).touch(mode=0o600)
    (workdir / ARCHIVE).write_bytes(archive)
    shutil.copy(MACHINE_FILES / "begin.sh", workdir)
    return workdir


def withdraw(machine_name: str) -> None:
    """Once every node has the bundle, its secrets need not travel again. A file that vanished would fail the copy."""
    with contextlib.suppress(FileNotFoundError):
        (empty := _folder(machine_name) / "empty").touch()
        empty.replace(_folder(machine_name) / "workdir" / ARCHIVE)


def exists(machine_name: str) -> bool:
    return _folder(machine_name).exists()


def clear(machine_name: str) -> None:
    shutil.rmtree(_folder(machine_name), ignore_errors=True)


def _folder(machine_name: str) -> Path:
    return cache_dir("outboxes") / machine_name
