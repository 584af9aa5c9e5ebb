"""Where an attempt keeps its files on a machine."""

import fcntl
import hashlib
import os
import shutil
from contextlib import suppress
from pathlib import Path

from orchestrator.system.cache import cache_dir

_ON_ANY_MACHINE = Path("/var/tmp/orch-checkpoints")  # The home folder differs between providers.


class Scratch:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.link, self.output, self.metrics_file = root / "link", root / "output", root / "metrics.jsonl"
        self.checkpoints = root / "checkpoints"
        self._lock: int | None = None

    def __truediv__(self, name: str) -> Path:
        return self.root / name

    def claim_checkpoints(self, store_url: str, run: str, *, owned: bool) -> None:
        """Move `checkpoints` to an empty folder with the same path in every attempt, where that can be had.

        Checkpoints hold their own path. When Lightning finds it changed, it stops updating `last.ckpt`.
        """
        with suppress(OSError):
            parent = cache_dir("checkpoints") if owned or "ORCH_CACHE" in os.environ else _ON_ANY_MACHINE
            parent.mkdir(exist_ok=True)
            if parent.stat().st_dev != self.root.stat().st_dev:
                return  # It may be a small disk, and hard links would not reach it.
            turn = _locked(parent, wait=True)
            try:
                for left_by_a_kill in parent.iterdir():
                    with suppress(OSError):
                        os.close(_locked(left_by_a_kill))
                        shutil.rmtree(left_by_a_kill)
                folder = parent.resolve() / hashlib.sha256(f"{store_url} {run}".encode()).hexdigest()[:16]
                folder.mkdir()
                self._lock, self.checkpoints = _locked(folder), folder
            finally:
                os.close(turn)

    def release_checkpoints(self) -> None:
        if self._lock is not None:
            shutil.rmtree(self.checkpoints, ignore_errors=True)
            os.close(self._lock)
            self._lock = None


def _locked(folder: Path, *, wait: bool = False) -> int:
    """The lock ends with its process, however that ends."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
