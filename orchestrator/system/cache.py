"""Files on this computer: where orch keeps what it can make again, and how it replaces one."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

PARTIAL = ".orch-partial"


def cache_dir(topic: str) -> Path:
    """Returns a folder that only this user can open, since it holds copies of their data, code and logs."""
    root = Path(os.environ.get("ORCH_CACHE") or user_cache_path("orch"))
    top = root / topic.partition("/")[0]
    top.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(OSError):  # It may be another user's, or on a disk without permissions.
        if top.stat().st_mode & 0o077:
            top.chmod(0o700)
    (root / topic).mkdir(parents=True, exist_ok=True)
    return root / topic


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a file to write, which then takes the place of `path`. So that appears whole or not at all."""
    partial = path.with_name(f".{secrets.token_hex(6)}{PARTIAL}")
    try:
        yield partial
        partial.replace(path)
    finally:
        with suppress(OSError):
            partial.unlink()


def replace_text(path: Path, text: str) -> None:
    with replacing(path) as partial:
        partial.write_text(text, encoding="utf-8")
