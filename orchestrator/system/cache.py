"""The cache folder on this computer, and atomic replacement of local files."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

PARTIAL_SUFFIX = ".orch-partial"


def cache_dir(topic: str) -> Path:
    """Returns a folder that only this user can open, since it holds copies of their data, code and logs."""
    root = Path(os.environ.get("ORCH_CACHE") or user_cache_path("orch"))
    top = root / topic.partition("/")[0]
    top.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(OSError):  # The folder may be another user's, or on a disk without permissions.
        if top.stat().st_mode & 0o077:
            top.chmod(0o700)
    (root / topic).mkdir(parents=True, exist_ok=True)
    return root / topic


def nearest_existing(path: Path) -> Path:
    """Returns the path if it exists, or else the nearest folder above it that does."""
    return next(folder for folder in (path, *path.parents) if folder.exists())


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a temporary path to write, which then replaces `path`. So the file appears whole or not at all."""
    partial = path.with_name(f".{secrets.token_hex(6)}{PARTIAL_SUFFIX}")
    try:
        yield partial
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def replace_text(path: Path, text: str) -> None:
    """Writes a text file atomically."""
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
